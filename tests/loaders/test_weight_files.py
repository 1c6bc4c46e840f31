"""Safetensors headers and pickled checkpoints."""

import json
import tempfile
from math import prod
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import fxsum
from fxsum import FxsumError


def report_of(path, **options):
    model, args, kwargs = fxsum.build(path, **options)
    return fxsum.analyze(model, args=args, kwargs=kwargs)


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 2).half())


PARAMS = (27 + 1) * 4 + 2 * 4 + 10


def test_the_header_alone_is_enough(tmp_path):
    path = tmp_path / "my model.safetensors"
    save_file(network().state_dict(), path, metadata={"format": "pt"})
    data = path.read_bytes()
    path.write_bytes(data[: 8 + int.from_bytes(data[:8], "little")])
    for name in (path, tmp_path):
        report = report_of(name)
        assert (report.params, report.macs) == (PARAMS, None)
        assert report.param_bytes == 4 * (PARAMS - 10) + 2 * 10
        assert report.buffer_bytes == 2 * 4 * 4 + 8
        assert report.modules["2"].params == 10


def test_shards_by_index_by_folder_or_by_any_one(tmp_path):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    save_file({"layers.10.weight": torch.ones(2, 3)}, tmp_path / names[0])
    save_file({"layers.2.weight": torch.ones(5)}, tmp_path / names[1])
    assert report_of(tmp_path).params == report_of(tmp_path / names[1]).params == 11
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict(zip("ab", names, strict=True))}))
    assert list(report_of(index).modules) == ["", "layers", "layers.2", "layers.10"]
    (tmp_path / names[1]).unlink()
    for name in (index, tmp_path, tmp_path / names[0]):
        with pytest.raises(FxsumError, match=f"{names[1]} is missing"):
            fxsum.build(name)


PARTS = st.sampled_from(["a", "a_", "0", "", "training", "forward", "weight", "_modules", "é b"])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.dictionaries(
        st.lists(PARTS, min_size=1, max_size=3).map(".".join),
        st.lists(st.integers(0, 4), max_size=3),
        min_size=1,
    ),
    st.sampled_from([torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.bool, torch.float64]),
)
def test_every_tensor_counts_whatever_its_name(shapes, dtype):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.safetensors")
        save_file({name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()}, path)
        report = report_of(path)
    assert report.params == sum(map(prod, shapes.values()))
    assert report.param_bytes == report.params * dtype.itemsize


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a safetensors file"),
        (b"<html>Not found</html>", "not a safetensors file"),
        (b"\x40" + bytes(7) + b'{"a": {"dt', "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_file(tmp_path, data, message):
    (tmp_path / "x.safetensors").write_bytes(data)
    with pytest.raises(FxsumError, match=message):
        fxsum.build(tmp_path / "x.safetensors")


@pytest.mark.parametrize("saved", [network(), network().state_dict(), {"model": network()}])
def test_a_pickle_opens_only_with_the_flag(tmp_path, monkeypatch, saved):
    torch.save(saved, tmp_path / "x.pth")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
        with pytest.raises(FxsumError, match="--unpickle"):
            fxsum.build(tmp_path / "x.pth")
    assert report_of(tmp_path / "x.pth", unpickle=True).params == PARAMS


def test_an_unknown_suffix_lists_the_known_ones(tmp_path):
    (tmp_path / "x.onnx").touch()
    with pytest.raises(FxsumError, match=r"cannot open.*\.safetensors"):
        fxsum.build(tmp_path / "x.onnx")
