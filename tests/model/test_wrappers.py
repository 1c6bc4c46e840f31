"""Wrapped models, and inputs and outputs of any structure."""

import copy
from dataclasses import dataclass

import numpy
import pytest
import torch
from torch import nn

import fxsum
from tests.holding import check
from tests.reference import Fn, real_run, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")
rand = torch.rand


def _net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).eval()


def _compiled_in_place(model):
    model.compile(backend="eager")
    return model


WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "compile": lambda model: torch.compile(model, fullgraph=True),
    "compile in place": _compiled_in_place,
    "compiled function": lambda model: torch.compile(lambda x: model(x), fullgraph=True),
    "script": torch.jit.script,
    "jit.trace": lambda model: torch.jit.trace(model, rand(3, 4)),
    "symbolic_trace": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (rand(3, 4),)),
    "export, decomposed": lambda m: torch.export.export(m, (rand(3, 4),)).run_decompositions(),
    "exported module": lambda model: torch.export.export(model, (rand(3, 4),)).module(),
    "inference mode": lambda model: Fn(torch.inference_mode()(lambda m, x: m.net(x)), net=model),
    "script in inference mode": lambda model: Fn(
        torch.inference_mode()(lambda m, x: m.net(x)), net=torch.jit.script(model)
    ),
    "bound method": lambda model: model.forward,
    "closure": lambda model: lambda x: model(x),
    "default argument": lambda model: lambda x, net=model: net(x),
    "our own trace": lambda model: fxsum.trace(model, (3, 4)),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_wrappers(name, mode):
    model = _net()
    wrapped = WRAPPERS[name](model)
    before = snapshot(model)
    report = fxsum.analyze(wrapped, (3, 4), mode=mode)
    assert (report.params, report.macs, report.exact) == (40 + 16 + 18, 3 * (32 + 16), True)
    assert snapshot(model) == before
    if mode == "train" and "inference" not in name:
        assert report.training.backward_macs == 3 * (32 + 2 * 16)


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(8, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.GRU(8, 4)],
    ids=lambda layer: type(layer).__name__,
)
def test_scripted_fused_layers(layer):
    expected = real_run(layer.eval(), rand(2, 5, 8))[0]
    assert fxsum.analyze(torch.jit.script(nn.Sequential(layer)), (2, 5, 8)).macs == expected


@dataclass
class Batch:
    image: torch.Tensor
    scale: float


class Result:
    __slots__ = ("logits",)


def test_own_classes_in_and_out():
    def forward(self, batch):
        result = Result()
        result.logits = batch.image = self.head(batch.image) * batch.scale
        return result

    batch = Batch(fxsum.Spec((3, 4)), 2.0)
    report = fxsum.analyze(Fn(forward, head=nn.Linear(4, 2)), batch)
    assert report.inputs == (fxsum.Spec((3, 4), torch.float32),)
    assert report.outputs == (fxsum.Spec((3, 2), torch.float32),)
    assert batch.image == fxsum.Spec((3, 4))


def test_numpy_inputs():
    array, layer = numpy.ones((3, 4), numpy.float32), nn.Linear(4, 2)
    assert fxsum.analyze(layer, array).macs == 24
    assert fxsum.analyze(lambda x: layer(torch.from_numpy(x).mul_(2)), array).macs == 24
    assert (array == 1).all()


def test_a_tokenizers_batch():
    transformers = pytest.importorskip("transformers")
    batch = transformers.BatchEncoding({"input": torch.ones(2, 5, dtype=torch.long)})
    table = nn.Embedding(9, 4)
    assert fxsum.analyze(table, kwargs=batch).outputs[0].shape == (2, 5, 4)
    assert fxsum.analyze(lambda b: table(b.input), batch).outputs[0].shape == (2, 5, 4)


def test_cuda_without_a_gpu():
    def forward(self, x):
        x = x.cuda().to("cuda:1").to(0).type(torch.cuda.FloatTensor).pin_memory()
        x = (
            x
            + torch.ones(4, device="cuda")
            + torch.tensor([1.0], device="cuda")
            + self.plain.cuda()
        )
        return self.head.cuda()(x).cpu()

    report = fxsum.analyze(Fn(forward, head=nn.Linear(4, 2), plain=rand(4)), (3, 4))
    assert (report.macs, report.params) == (24, 10)


def test_gradients_inside_forward():
    def forces(self, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(self.energy(x).tanh().sum(), x, create_graph=True)[0]

    model = Fn(forces, energy=nn.Linear(4, 2))
    assert fxsum.analyze(model, (3, 4)).macs == 2 * 24
    assert fxsum.analyze(model, (3, 4), mode="train").training.grad_bytes == 40


def test_changing_a_tensors_layout_in_place():
    def forward(x):
        x = x.clone()
        x.unsqueeze_(0).transpose_(1, 2).squeeze_(0)
        y = torch.empty(0).resize_(2, 4).fill_(1)
        y.data = torch.cat([y, y])
        return y @ x, x.new_tensor([y.sum(), 1]), copy.deepcopy(y)

    check(Fn(forward), rand(3, 4))


def test_less_usual_arguments():
    def forward(x, pairs):
        rows, columns = zip(*pairs, strict=True)
        x = x + torch.randn(x.shape, generator=None)
        x[rows, columns] = 0
        return x[rows, :], torch.LongTensor([rows[0], 2]), torch.Tensor(2, 3)

    check(Fn(forward), rand(3, 4), torch.tensor([[0, 1], [2, 3]]))


def test_a_model_nested_200_deep():
    model = nn.Linear(4, 4)
    for _ in range(200):
        model = nn.Sequential(model)
    report = fxsum.analyze(model, (1, 4))
    assert (report.macs, len(report.modules)) == (16, 201)
    assert "Linear" in report.table()
