"""`trace`'s module, with weights loaded, computes what the model does."""

import copy

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import Fn, small_llama, snapshot


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.head.weight, self.norm = self.table.weight, nn.BatchNorm1d(4)
        self.scale, self.sum = torch.rand(4), nn.Parameter(torch.rand(3))
        self.register_buffer("shift", torch.rand(4), persistent=False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens):
        self.calls.add_(1)
        x = self.norm(self.table(tokens)) * self.scale + self.shift
        out = torch.zeros(5, 18, device=x.device)
        out[:, :9] = self.head(x) + torch.arange(9) * torch.tensor([2.0])
        out[:, 9:].add_(x.sum(1, keepdim=True)).mul_(self.calls)
        first, second = out[:, :9], out[:, 9:]
        first.relu_()
        return out + second.sum()


def loaded(model, *args):
    traced = fxsum.trace(model, *args)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    traced.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return copy.deepcopy(traced)  # only now, as torch 2.9's copy makes every buffer persistent


@pytest.mark.parametrize(
    ("make", "given"),
    [
        (Busy, torch.arange(5)),
        (lambda: nn.TransformerEncoderLayer(8, 2, batch_first=True), torch.rand(2, 3, 8)),
        (lambda: Fn(lambda s, x: s.r(x)[0], r=nn.LSTM(4, 4)), torch.rand(2, 3, 4)),
        (lambda: Fn(lambda s, x: s.m(x).logits, m=small_llama()), torch.arange(6)[None]),
    ],
)
def test_real_and_meta_inputs(make, given):
    model = make().eval()
    before = snapshot(model)
    results = loaded(model, given)(given), fxsum.trace(model, given)(given.to("meta"))
    assert snapshot(model) == before
    torch.testing.assert_close(results[0], model(given))
    assert results[1].is_meta and results[1].shape == results[0].shape


def test_buffers_are_copies():
    model = Busy().eval()
    traced = fxsum.trace(model, torch.arange(5))
    traced.load_state_dict(dict(model.named_parameters(remove_duplicate=False)), False, True)
    result = traced(torch.arange(5))
    assert model.calls == 0
    torch.testing.assert_close(result, model(torch.arange(5)))


@pytest.mark.parametrize("make", [Busy, small_llama])
def test_a_dag_node_has_its_fx_name(make):
    model = make()
    tokens = torch.arange(5).view((5,) if isinstance(model, Busy) else (1, 5))
    by_name = {node.name: node.meta["fxsum"] for node in fxsum.trace(model, tokens).graph.nodes}
    for _, node in fxsum.analyze(model, tokens).graph.nodes(data=True):
        record = by_name[node["fx_name"]]
        assert (record.macs, record.params) == (node["macs"], node["params"])
        assert node["kind"] != "operation" or record.outputs == node["outputs"]
