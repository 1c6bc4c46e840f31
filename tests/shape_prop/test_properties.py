"""Random models and operands, against real CPU runs."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsum
from fxsum._utils.units import format_bytes, format_count, parse_bytes, parse_count
from tests.reference import real_peak, real_run

small = st.integers(1, 3)


class Branches(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return torch.cat([x + branch(x) for branch in self.branches], 1)


class OverPositions(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = self.layer(x.flatten(2).mT)
        return (y[0] if isinstance(y, tuple) else y).mT.unflatten(2, x.shape[2:])


class Strided(nn.Module):
    def forward(self, x):
        return x.mT[:, :, ::2]


@st.composite
def models(draw):
    channels = first = draw(st.sampled_from([2, 4, 6]))
    layers = []
    for _ in range(draw(st.integers(1, 6))):
        kind, width = draw(st.integers(0, 9)), 2 * draw(small)
        kernel, stride, groups = draw(small), draw(small), draw(st.integers(1, 2))
        if kind == 0:
            layer = nn.Conv2d(
                channels, width, kernel, stride, kernel, draw(st.integers(1, 2)), groups
            )
        elif kind == 1:
            layer = nn.ConvTranspose2d(channels, width, kernel, min(stride, 2), groups=groups)
        elif kind == 2:
            shared = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
            layer, width = Branches(shared, nn.Sequential(shared, nn.GELU(), shared)), 2 * channels
        elif kind == 3:
            layer = OverPositions(nn.Linear(channels, width))
        elif kind == 4:
            layer = OverPositions(
                nn.GRU(channels, width // 2, bidirectional=True, batch_first=True)
            )
        else:
            width = channels
            layer = [
                OverPositions(nn.TransformerEncoderLayer(channels, 2, 8, batch_first=True)),
                nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True)),
                nn.MaxPool2d(kernel, stride, kernel // 2),
                nn.AdaptiveAvgPool2d((kernel, stride)),
                Strided(),
            ][kind - 5]
        layers.append(layer)
        channels = width
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    x = torch.rand(
        draw(small), first, draw(st.integers(3, 7)), draw(st.integers(3, 7)), dtype=dtype
    )
    form = draw(st.sampled_from([torch.contiguous_format, torch.channels_last]))
    return nn.Sequential(*layers).to(dtype).eval(), x.contiguous(memory_format=form)


@settings(max_examples=150)
@given(models())
def test_random_models(drawn):
    model, x = drawn
    report = fxsum.analyze(model, x)
    macs, output = real_run(model, x)
    assert report.outputs == (fxsum.Spec(output.shape, output.dtype),)
    assert (report.macs, report.exact) == (macs, True)
    assert report.params == sum(each.numel() for each in model.parameters())
    assert sum(report.modules[str(n)].macs for n in range(len(model))) == macs


@st.composite
def operands(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 5]), max_size=4))
    order = draw(st.permutations(range(len(shape))))
    dtype = draw(st.sampled_from([torch.bool, torch.int32, torch.float16, torch.float32]))
    return torch.ones(shape, dtype=dtype).permute(order)


OPERATIONS = [
    torch.add, torch.sub, torch.div, torch.eq, torch.Tensor.mul_, torch.matmul, torch.maximum,
    lambda a, b: torch.where(a > 0, b, 1.5), lambda a, b: a.sum(-1), lambda a, b: a.mean(),
    lambda a, b: a.amax((0, -1), True), lambda a, b: torch.cat([a, b], -1), lambda a, b: a.clone(),
    lambda a, b: a.softmax(0), lambda a, b: a.to(b.dtype), lambda a, b: a.cumsum(0),
    lambda a, b: F.gelu(a), lambda a, b: a.any(0), lambda a, b: a.expand_as(b) * 2,
    lambda a, b: a.view(-1, *b.shape[:1]), lambda a, b: a.transpose(-1, 1), lambda a, b: a.t(),
    lambda a, b: a.permute(-1, 0), lambda a, b: a[..., -2], lambda a, b: a[3::2, :-1],
    lambda a, b: a.roll((1, 2), (0, -1)), lambda a, b: a.reshape(2, -1), lambda a, b: a[4:1],
    lambda a, b: a.unsqueeze(b.dim() - 2), lambda a, b: a.expand(-1, *b.shape[1:]),
    lambda a, b: a.fill_(2), lambda a, b: a[:1].neg(), lambda a, b: a[..., :1, :].sin(),
]  # fmt: skip


@settings(max_examples=1100)
@given(st.sampled_from(OPERATIONS), operands(), operands())
def test_shape_rules_agree_with_real_kernels(operation, a, b):
    def described(tensor):
        strides = [
            step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
        ]
        return tensor.shape, tensor.dtype, strides, tensor.storage_offset()

    seen = []
    try:
        expected = described(operation(a.clone(), b))
    except (RuntimeError, IndexError) as error:
        if "implemented" not in str(error):  # on the CPU; a GPU may have the kernel
            with pytest.raises(fxsum.TraceError):
                fxsum.analyze(lambda a, b: operation(a, b), a, b)
    else:
        fxsum.analyze(lambda a, b: seen.append(described(operation(a, b))), a, b)
        assert seen == [expected]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_lifetimes_are_pythons(program):
    class Program(nn.Module):
        def forward(self, x):
            slots = [x] * 6
            for kind, source, target in program:
                value = slots[source]
                slots[target] = (
                    (value[1:], value * 2, value.repeat(2), None)[kind]
                    if value is not None
                    else None
                )
            return slots[0]

    x = torch.ones(100)
    assert fxsum.analyze(Program(), x).peak_bytes == real_peak(Program(), x)


@given(st.integers(0, 10**18))
def test_rounded_numbers_read_back(number):
    assert parse_count(format_count(number)) == pytest.approx(number, rel=0.006)
    assert parse_bytes(format_bytes(number)) == pytest.approx(number, rel=0.006)
