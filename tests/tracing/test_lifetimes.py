"""Weights that `forward` drops, and tensors that a step keeps, against real CPU runs."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fxsum
from tests.reference import Fn, LiveStorage, real_peak


def layers(count=4):
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(count)))


def rolling(self, x):
    for name in "first", "second", "third":
        setattr(self, name, getattr(self, name).roll(1, 0))
    return x


def copying(self, x):
    for _ in range(4):
        x = copy.deepcopy(self.layers)(x)
    return x


def renewing(self, x):
    for layer in self.layers:
        layer.weight = nn.Parameter(layer.weight * 2)
    return self.layers(x)


def buffers():
    return {name: nn.Buffer(torch.zeros(512, 128)) for name in ("first", "second", "third")}


MODELS = {
    "rebound buffers": lambda: Fn(rolling, **buffers()),
    "cast down": lambda: Fn(lambda m, x: m.layers.bfloat16()(x.bfloat16()), layers=layers()),
    "cast up": lambda: Fn(lambda m, x: m.layers.double()(x.double()), layers=layers()),
    "deep copies": lambda: Fn(copying, layers=layers()),
    "rebound parameters": lambda: Fn(renewing, layers=layers()),
    "conjugate": lambda: Fn(lambda x: torch.fft.fft(x).conj().real),
    "adjoint product": lambda: Fn(lambda x: (y := torch.fft.fft(x)).mH @ y),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rows", [2, 1024])
def test_the_peak_of_a_call(name, rows):
    x = torch.ones(rows, 128)
    report = fxsum.analyze(MODELS[name](), x)
    assert report.peak_bytes == pytest.approx(real_peak(MODELS[name](), x), rel=0.01)
    assert min(report.peak.weights, report.peak.buffers) >= 0


def test_a_deep_copys_work_is_the_originals():
    report = fxsum.analyze(MODELS["deep copies"](), (1, 128))
    assert report.modules["layers.0"].macs == 4 * 128 * 128


def second_steps_peak(model, x):
    with LiveStorage(list(model.parameters()), list(model.buffers()), x) as live:
        for _ in range(2):
            live.peak = live.live
            model(x).sum().backward()
            model.zero_grad()
    return live.peak


def step_of(model, x):
    return fxsum.analyze(model, x, mode="train", loss=torch.sum)


def keeping(self, x):
    hidden = self.layers(x)
    self.last = {"map": hidden.repeat(1, 16)}
    return hidden


def tapped():
    model, taps = layers(), {}
    model[1].register_forward_hook(lambda m, args, out: taps.update(out=out.detach().repeat(1, 16)))
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: Fn(keeping, layers=layers()),
        tapped,
        lambda: Fn(lambda m, x: m.layers(rolling(m, x)), layers=layers(), **buffers()),
    ],
)
def test_the_peak_of_a_step_under_way(make):
    x = torch.ones(256, 128)
    peak = step_of(make(), x).training.peak_bytes
    assert peak == pytest.approx(second_steps_peak(make(), x), rel=0.01)


def test_a_model_that_its_user_resets_between_steps():
    def carrying(self, x):
        self.state = self.layers(x + getattr(self, "state", 0)).tanh()
        return self.state

    assert step_of(Fn(carrying, layers=layers(1)), (2, 128)).training.backward_macs == 2 * 128**2


def test_an_optimizer_in_each_gradients_hook():
    model, x = layers(8), torch.ones(2, 128)
    optimizers = {
        weight: torch.optim.Adam([weight], foreach=False) for weight in model.parameters()
    }

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    report = step_of(model, x)
    assert not any(optimizer.state for optimizer in optimizers.values())
    assert (report.notes, report.training.grad_bytes) == ((), report.param_bytes)
    assert report.training.peak_bytes == pytest.approx(second_steps_peak(model, x), rel=0.02)


def test_a_hook_on_a_gradient_counts():
    model, seen = layers(1), []
    model[0].weight.register_hook(lambda grad: seen.append(grad.repeat(64, 1)))
    assert step_of(model, (2, 128)).training.peak_bytes > 64 * 4 * 128**2
    assert seen == []


@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [
        ("bf16", "_scaled_dot_product_flash_attention"),
        (None, "_scaled_dot_product_efficient_attention"),
    ],
)
def test_a_selective_checkpoint_sees_cudas_attention(dtype, kernel):
    def step_keeping(*operators):
        def block(self, x):
            return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)).tanh()

        contexts = functools.partial(create_selective_checkpoint_contexts, list(operators))
        model = Fn(
            lambda self, x: checkpoint(self.block, x, use_reentrant=False, context_fn=contexts),
            block=Fn(block, qkv=nn.Linear(16, 48)),
        )
        return fxsum.analyze(model, (1, 2, 64, 16), mode="train", dtype=dtype).training

    kept, plain = step_keeping(getattr(torch.ops.aten, kernel).default), step_keeping()
    assert plain.backward_macs - kept.backward_macs == 2 * 2 * 64 * 64 * 16
    assert kept.saved_bytes - plain.saved_bytes == 2 * 64 * (16 * (2 if dtype else 4) + 4)


def test_timms_checkpointed_vit():
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_tiny_patch16_224", depth=3, img_size=64, num_classes=10)
    x = torch.ones(16, 3, 64, 64)
    step = fxsum.analyze(model, x, mode="train", checkpointing=True, loss=torch.sum).training
    model.set_grad_checkpointing()
    assert step.peak_bytes == pytest.approx(second_steps_peak(model, x), rel=0.005)
