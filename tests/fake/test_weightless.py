"""`empty_weights` builds without weights, and keeps what `forward` reads."""

import sys
import threading

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import in_a_process


class Huge(nn.Module):
    def __init__(self, n=2**20):
        super().__init__()
        self.layer = nn.Linear(n, n, device="cuda")
        self.table = nn.Parameter(torch.randn(n, n) * 0.02)
        self.legacy = nn.Parameter(torch.Tensor(n, n))
        self.register_buffer("mask", torch.ones(n, n).tril())
        self.register_buffer("distances", torch.arange(n)[:, None] - torch.arange(n))
        self.register_buffer("stride", torch.tensor(3))
        self.rates = torch.linspace(0, 1, 3).tolist()
        small = nn.Parameter(torch.zeros(4))
        self.first = self.second = small
        small.requires_grad = False
        nn.init.trunc_normal_(self.table)
        self.first.data = torch.ones(4)

    def forward(self, x):
        return self.layer(x[:: self.stride.item()])


def test_weights_are_meta_and_small_values_stay():
    state = torch.get_rng_state()
    with fxsum.empty_weights():
        model = Huge()
    assert torch.get_rng_state().equal(state)
    assert all(type(each) is nn.Parameter and each.is_meta for each in model.parameters())
    assert model.first is model.second and not model.first.requires_grad
    assert model.rates == [0, 0.5, 1]
    report = fxsum.analyze(model, (6, 2**20))
    assert (report.params, report.macs, report.exact) == (3 * 2**40 + 2**20 + 4, 2 * 2**40, True)


def test_existing_weights_and_other_threads_are_left_alone():
    existing, made = nn.Linear(2, 2), []
    with fxsum.empty_weights():
        head = nn.Linear(2, 2)
        head.weight = existing.weight
        thread = threading.Thread(target=lambda: made.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
    assert head.bias.is_meta
    assert not (existing.weight.is_meta or made[0].weight.is_meta or nn.Linear(2, 2).weight.is_meta)


def test_constructors_that_read_values():
    models = pytest.importorskip("torchvision.models")
    with fxsum.empty_weights():
        model = models.regnet_y_400mf()
    assert fxsum.analyze(model).params == 4_344_144


def test_two_parameters_over_one_tensor_stay_tied():
    with fxsum.empty_weights():
        shared = torch.randn(4, 4)
        model = nn.ParameterList([nn.Parameter(shared), nn.Parameter(shared)])
    assert fxsum.analyze(model).params == 16


def test_reading_a_weight_is_explained():
    with pytest.raises(RuntimeError, match="Build that part outside"), fxsum.empty_weights():
        nn.Linear(4, 4).weight.std().item()


def test_views_of_one_table_stay_tied():
    for size in 32, 4096:
        with fxsum.empty_weights():
            table = torch.randn(size, 2048)
            model = nn.ParameterList([nn.Parameter(table), nn.Parameter(table.t())])
        assert fxsum.analyze(model).params == size * 2048


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(2048, 2048), lambda: torch.empty(256, 256).uniform_()]
)
def test_a_random_table_keeps_its_values(draw):
    links = (draw() < 0.01).nonzero()
    torch.manual_seed(0)
    with fxsum.empty_weights():
        assert (draw() < 0.01).nonzero().equal(links)


def chosen_by_weight():
    layer, keep = nn.Linear(64, 32, bias=False), torch.zeros(32, dtype=torch.bool)
    keep[layer.weight.abs().sum(1).topk(8).indices] = True
    return layer, keep


def written_through_a_view():
    layer, keep = nn.Linear(64, 32, bias=False), torch.zeros(32)
    keep[:8] += layer.weight.detach()[:8, 0]
    return layer, keep


def initialised_as_a_weight():
    layer, keep = nn.Linear(64, 32, bias=False), torch.zeros(32)
    layer.gate = nn.Parameter(keep)
    nn.init.ones_(layer.gate)
    return layer, keep


@pytest.mark.parametrize(
    "make", [chosen_by_weight, written_through_a_view, initialised_as_a_weight]
)
def test_a_value_that_came_from_a_weight_is_never_stale(make):
    with fxsum.empty_weights():
        layer, keep = make()
        with pytest.raises(fxsum.FxsumError, match="empty_weights"):
            keep.sum().item()
    assert not fxsum.analyze(lambda x: x @ layer.weight[keep != 0].T, (4, 64)).exact


@pytest.mark.parametrize(
    "read",
    [
        lambda weight: weight.detach().cpu().numpy(),
        lambda weight: weight.tolist(),
        lambda weight: weight.nonzero(),
        lambda weight: weight[weight > 0],
        lambda weight: bool(weight.sum() > 0),
    ],
)
def test_a_constructor_that_reads_a_weight_is_told_why_it_cannot(read):
    with pytest.raises(fxsum.FxsumError, match="empty_weights"), fxsum.empty_weights():
        read(nn.Linear(16, 16).weight)


def test_the_first_meta_kernel_of_a_process_leaves_torch_compile_sound():
    """It imports dynamo, which takes note of `torch.cuda`'s functions."""
    printed = in_a_process("""
        with fxsum.empty_weights():
            weight = nn.Parameter(torch.randn(8192, 8192) * 0.02)
        shifted = lambda x: x + 1 if torch.cuda.is_available() else x - 1
        result = torch.compile(shifted, backend="eager", fullgraph=True)(torch.zeros(1))
        print(weight.is_meta, torch.equal(result, shifted(torch.zeros(1))))
    """)
    assert printed.split() == ["True", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_weights_of_a_tables_size_take_no_memory():
    """Each is real for a moment. They would take 3 GiB."""
    printed = in_a_process("""
        torch.ones(1, device="meta") * 2  # which imports much
        def mapped():
            return int(open("/proc/self/statm").read().split()[0]) * 4096
        torch.set_num_threads(1)
        before = mapped()
        with fxsum.empty_weights():
            weights = nn.ParameterList()
            for _ in range(200):
                weights.append(nn.Parameter(torch.ones(1024, 4096) * 0.1))
            table = torch.ones(1024, 1024).tril()
        print(mapped() - before < 2**30, table.sum().item() == 1024 * 1025 // 2)
    """)
    assert printed.split() == ["True", "True"]


@pytest.mark.parametrize("square", [torch.eye, lambda side: torch.ones(side).diag()])
def test_a_large_matrix_from_a_short_side_has_no_values(square):
    with fxsum.empty_weights():
        assert square(4096).is_meta and not square(1024).is_meta
