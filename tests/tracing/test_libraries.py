"""Other libraries' operators, weight classes and hooks."""

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import snapshot

pytestmark = pytest.mark.filterwarnings("ignore")
TORCHS_NAMES = """
    dequantize dequantize_4bit quantize_per_block quantized_add quantized_lstm linear softmax pow
    layer_norm embedding tensor tensor_split size numel item cuda nms roi_align lstm_cell sum
    scaled_dot_product_attention adaptive_avg_pool2d ctc_loss topk
    """.split()


@pytest.mark.parametrize("name", TORCHS_NAMES)
def test_an_operator_is_not_taken_for_torchs_of_that_name(name):
    @torch.library.custom_op(f"fxsum_namesakes::{name}", mutates_args=())
    def namesake(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (x @ weight).double()

    namesake.register_fake(lambda x, weight: x.new_empty(len(x), weight.shape[1]).double())
    fxsum.register_cost(namesake)(lambda call: fxsum.Cost(macs=60, flops=125))
    for autocast in (None, torch.bfloat16):
        report = fxsum.analyze(lambda x, w: namesake(x, w), (3, 4), (4, 5), autocast=autocast)
        assert report.outputs == (fxsum.Spec((3, 5), torch.float64),)
        assert (report.macs, report.flops, report.exact) == (60, 125, True)
        assert report.peak_bytes == (12 + 20) * 4 + 15 * 8


def test_decomposed_quantisation_keeps_its_dtype():
    pytest.importorskip("torch.ao.quantization.fx._decomposed")

    def quantise(x):
        return torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.1, 0, -128, 127, torch.int8)

    report = fxsum.analyze(quantise, (3, 4))
    assert (report.outputs[0].dtype, report.activation_bytes) == (torch.int8, 12)


class Packed(nn.Parameter):
    pass


class Scales:
    def __init__(self):
        self.values, self.is_repacked = torch.ones(2), False


class Repacking(nn.Module):
    """It reads its weight through an alias, and changes an object that the weight carries."""

    def __init__(self):
        super().__init__()
        self.weight = Packed(torch.ones(4, 2, dtype=torch.int8), requires_grad=False)
        self.weight.scales, self.alias = Scales(), self.weight.data

    def forward(self, x):
        scales = self.weight.scales
        scales.values, scales.is_repacked = scales.values.flip(0), True
        return x @ self.alias.to(x.dtype), scales.values


def test_an_alias_of_a_weight_of_its_own_class_is_that_weight():
    report = fxsum.analyze(Repacking(), (3, 4))
    assert (report.peak.weights, report.peak.buffers, report.notes) == (8, 0, ())


def test_an_object_that_a_weight_carries_is_left_alone():
    model = Repacking()
    values = model.weight.scales.values
    fxsum.analyze(model, (3, 4))
    assert model.weight.scales.values is values and not model.weight.scales.is_repacked


def test_a_cast_leaves_what_a_weight_carries():
    report = fxsum.analyze(Repacking(), (3, 4), dtype=torch.bfloat16)
    assert [each.dtype for each in report.outputs] == [torch.bfloat16, torch.float32]


# Each with the bytes of its 128×64 weight, and of its scales: one for 64 weights, or for a row.
BITSANDBYTES = {
    "4 bits": (lambda layers: layers.LinearNF4(128, 64, False, None, False), 4096, 128 * 4),
    "8 bits": (lambda layers: layers.Linear8bitLt(128, 64, False, False), 8192, 64 * 4),
}


@pytest.mark.parametrize("name", BITSANDBYTES)
def test_bitsandbytes(name):
    make, weight_bytes, scale_bytes = BITSANDBYTES[name]
    quantised = make(pytest.importorskip("bitsandbytes").nn).to("cpu")
    model = nn.Sequential(nn.Linear(16, 128, bias=False), quantised)
    before, first, second = snapshot(model), 16 * 128, 128 * 64
    for options in ({}, {"dtype": torch.bfloat16}):
        report = fxsum.analyze(model, (3, 16), **options)
        assert (report.params, report.macs) == (first + second, 3 * (first + second))
        assert (report.exact, report.notes) == (True, ())
    step = fxsum.analyze(model, (3, 16), mode="train")
    assert (step.peak.weights, step.peak.buffers) == (4 * first + weight_bytes, scale_bytes)
    # One product for the first layer's gradient, and one to pass through the frozen layer.
    assert step.training.backward_macs == 3 * (first + second)
    assert step.training.grad_bytes == 4 * first
    assert snapshot(model) == before
    model(torch.rand(3, 16)).sum().backward()


@pytest.mark.parametrize("is_chained", [False, True])
def test_offloaded_weights_stay_on_disk(tmp_path, is_chained):
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 2, bias=False))
    accelerate.disk_offload(model, tmp_path / "weights", "cpu")
    if is_chained:
        accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.ModelHook(), append=True)
    data = torch.rand(3, 4)
    expected = model(data)
    (tmp_path / "weights").rename(tmp_path / "away")
    report = fxsum.analyze(model, data, mode="train")
    assert (report.params, report.macs, report.training.grad_bytes) == (48, 3 * 48, 4 * 48)
    assert ([note.code for note in report.notes], report.exact) == (["offloaded"], False)
    (tmp_path / "away").rename(tmp_path / "weights")
    assert model(data).equal(expected) and model[0].weight.is_meta
