"""A .pt2 archive opens without unpickling or evaluating any of it."""

import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fxsum
from fxsum import FxsumError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.table = torch.ones(4)

    def forward(self, image, times, *, more):
        x = self.stem(image).mean((2, 3))
        with torch.no_grad():
            x = self.first(x)
        left, right = self.second(self.first(x) + self.table).chunk(2, -1)
        right = right.masked_fill(more["mask"], -torch.inf)
        return {"a": left.reshape(image.shape[0] * 2) * times, "b": right.max(-1).values}


PARAMS = (27 + 1) * 4 + 2 * 4 + 16 + 2 * 4
MACS = 6 * 6 * 27 * 4 + 3 * 16


def export(path, dynamic=False):
    args, kwargs = (torch.ones(2, 3, 8, 8), 3), {"more": {"mask": torch.ones(2, dtype=torch.bool)}}
    free = {"image": {0: torch.export.Dim("b")}, "times": None, "more": {"mask": None}}
    program = torch.export.export(
        Net().eval(), args, kwargs, dynamic_shapes=(dynamic and free) or None
    )
    torch.export.save(program, path)
    return path


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    return export(tmp_path_factory.mktemp("pt2") / "fixed.pt2")


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    return export(tmp_path_factory.mktemp("pt2") / "dynamic.pt2", dynamic=True)


def report_of(path, **options):
    model, args, kwargs = fxsum.build(path, **options)
    return fxsum.analyze(model, args=args, kwargs=kwargs)


def edited(source, target, member, edit):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(member) else old.read(name))
    return target


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_the_numbers_and_the_modules_are_the_originals(fixed):
    report = report_of(fixed)
    assert (report.params, report.macs, report.exact) == (PARAMS, 2 * MACS, True)
    assert report.modules["first"].macs == 2 * 2 * 16
    assert report.modules["stem.0"].macs == 2 * 6 * 6 * 27 * 4
    assert [each.shape for each in report.outputs] == [(4,), (2,)]
    assert type(fxsum.build(fixed).model.get_submodule("stem.1")).__name__ == "BatchNorm2d"


def test_only_a_free_dimension_can_be_changed(fixed, dynamic):
    assert report_of(dynamic, batch=7).macs == 7 * MACS
    with pytest.raises(FxsumError, match="fixed shape"):
        fxsum.build(fixed, batch=7)
    with pytest.raises(FxsumError, match="exported for image of shape any×3×8×8"):
        report_of(dynamic, args=[(2, 3, 9, 9), fxsum.Spec((2,), "bool")])


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_transformer_layer(tmp_path, decomposed, device):
    with torch.device(device):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        program = torch.export.export(layer, (torch.ones(1, 5, 8),))
    torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "x.pt2")
    report = report_of(tmp_path / "x.pt2")
    assert report.params == sum(each.numel() for each in layer.parameters())
    assert report.macs == 5 * (4 * 8 * 8 + 2 * 8 * 16) + 2 * 5 * 5 * 8


def test_an_export_without_weights_warns_that_it_has_lost_its_ties(tmp_path):
    with torch.device("meta"):
        pair = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        pair[1].weight = pair[0].weight
        torch.export.save(torch.export.export(pair, (torch.ones(2),)), tmp_path / "x.pt2")
    with pytest.warns(UserWarning, match="if it was tied, it counts twice"):
        fxsum.build(tmp_path / "x.pt2")


def test_pickled_sample_inputs_are_never_read(fixed, tmp_path):
    marker = tmp_path / "unpickled"
    member, payload = "sample_inputs/model.pt", pickle.dumps(Touches(marker))
    assert report_of(edited(fixed, tmp_path / "x.pt2", member, lambda _: payload)).params == PARAMS
    assert not marker.exists()


def test_sizes_and_guards_are_never_evaluated(dynamic, tmp_path):
    marker = tmp_path / "evaluated"
    code = f"open('{marker.as_posix()}', 'w')".encode()

    def edit(graph):
        assert b"Symbol(" in graph
        graph = graph.replace(b'"guards_code": [', b'"guards_code": ["' + code + b'"], "old": [')
        return graph.replace(b"Symbol(", code + b" and Symbol(")

    assert (
        report_of(edited(dynamic, tmp_path / "x.pt2", "models/model.json", edit)).params == PARAMS
    )
    assert not marker.exists()


@pytest.mark.parametrize("target", ["torch.load", "torch.ops.aten.save.default", "_operator.call"])
def test_a_graph_may_call_only_tensor_operators(fixed, tmp_path, target):
    def edit(graph):
        return graph.replace(b"torch.ops.aten.relu.default", target.encode())

    with pytest.raises(FxsumError, match=f"calls '{target}'.*--unpickle"):
        fxsum.build(edited(fixed, tmp_path / "x.pt2", "models/model.json", edit))


def test_a_pickled_weight_needs_the_flag(tmp_path):
    layer = nn.Linear(3, 5)
    layer.register_buffer("pair", TwoTensor(torch.ones(2), torch.ones(2)))
    torch.export.save(torch.export.export(layer, (torch.ones(2, 3),)), tmp_path / "x.pt2")
    with pytest.raises(FxsumError, match=r"keeps pair in a pickle.*--unpickle"):
        fxsum.build(tmp_path / "x.pt2")
    report = report_of(tmp_path / "x.pt2", unpickle=True)
    assert (report.params, report.macs) == (20, 30)


def test_a_damaged_archive(fixed, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(fixed.read_bytes()[:500])
    edited(fixed, tmp_path / "bad.pt2", "models/model.json", lambda graph: graph[:-9])
    torch.save({}, tmp_path / "saved.pt2")
    for name in ("cut", "bad", "saved"):
        with pytest.raises(FxsumError, match=r"Write one with torch\.export\.save"):
            fxsum.build(tmp_path / f"{name}.pt2")
