"""Peaks, training steps, caches and shards, against real CPU runs."""

from dataclasses import astuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsum
from tests.reference import (
    Fn,
    in_a_process,
    real_backward_macs,
    real_peak,
    real_training_peak,
    small_llama,
)


def _vision(name, size=64, **options):
    models = pytest.importorskip("torchvision.models")
    return getattr(models, name)(**options), torch.rand(4, 3, size, size)


def _vit():
    sizes = {"num_layers": 3, "num_heads": 4, "hidden_dim": 64, "mlp_dim": 128}
    model, x = _vision("VisionTransformer", image_size=64, patch_size=4, **sizes)
    return model.bfloat16(), x.bfloat16()  # CUDA's float32 kernel lays its output out otherwise


def _llama(**checkpointing):
    pytest.importorskip("transformers")
    model = small_llama()
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    return model, torch.randint(500, (2, 128))


def _convolutions():
    stages = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(3)]
    head = nn.Flatten(), nn.Linear(8 * 16 * 16, 64)
    return nn.Sequential(*sum(stages, ()), *head), torch.rand(16, 8, 16, 16)


MODELS = {
    "resnet18": lambda: _vision("resnet18"),
    "mobilenet_v3": lambda: _vision("mobilenet_v3_small", 96),
    "densenet": lambda: _vision("DenseNet", block_config=(2, 2), num_classes=10),
    "convnext": lambda: _vision("convnext_tiny", 32),
    "vit": _vit,
    "llama": _llama,
    "llama, checkpointed": lambda: _llama(use_reentrant=False),
    "llama, reentrant": lambda: _llama(use_reentrant=True),
    "convolutions": _convolutions,
    "lstm": lambda: (nn.LSTM(32, 64, 2), torch.rand(50, 16, 32)),
    "gru": lambda: (nn.GRU(32, 64, bidirectional=True), torch.rand(50, 16, 32)),
}


@pytest.mark.parametrize("name", MODELS)
def test_peaks(name):
    model, x = MODELS[name]()
    report = fxsum.analyze(model, x)
    assert report.peak_bytes == pytest.approx(real_peak(model, x), rel=0.02)
    assert report.peak.weights == sum(parameter.nbytes for parameter in model.parameters())
    assert report.peak.buffers == sum(buffer.nbytes for buffer in model.buffers())
    assert report.peak.inputs == x.nbytes
    assert max(live for _, live in report.graph.nodes(data="live_bytes")) == report.peak_bytes
    training = fxsum.analyze(model, x, mode="train", optimizer="adamw-fused").training
    assert training.peak_bytes == pytest.approx(real_training_peak(model, x), rel=0.02)


def test_peaks_with_autocast():
    model, x = _convolutions()
    half = {"autocast": torch.bfloat16}
    assert fxsum.analyze(model, x, **half).peak_bytes == pytest.approx(
        real_peak(model, x, **half), rel=0.02
    )
    training = fxsum.analyze(model, x, mode="train", optimizer="adamw-fused", **half).training
    assert training.peak_bytes == pytest.approx(real_training_peak(model, x, **half), rel=0.02)


def test_the_models_own_loss():
    model, ids = _llama()
    report = fxsum.analyze(
        model, ids, kwargs={"labels": ids}, mode="train", optimizer="adamw-fused"
    )
    expected = real_training_peak(model, ids, labels=ids)
    assert report.training.peak_bytes == pytest.approx(expected, rel=0.02)


def test_where_the_peak_falls():
    report = fxsum.analyze(nn.Sequential(nn.Linear(4, 100), nn.ReLU(), nn.Linear(100, 1)), (10, 4))
    assert astuple(report.peak) == ("1", 4 * 601, 0, 160, 2 * 4000, 0)


def test_dtype_is_as_if_cast():
    model, x = _convolutions()
    report = fxsum.analyze(model, x, dtype=torch.bfloat16)
    assert next(model.parameters()).dtype is torch.float32
    cast = fxsum.analyze(model.bfloat16(), x.bfloat16())
    assert (report.peak, report.activation_bytes) == (cast.peak, cast.activation_bytes)


def test_attention_with_dropout_grows_linearly():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    a, b, c = (
        fxsum.analyze(layer, (1, n, 32), mode="train").training.peak_bytes
        for n in (4096, 8192, 12288)
    )
    assert c - b == b - a


def _backward_macs(model, *inputs):
    return fxsum.analyze(model, *inputs, mode="train").training.backward_macs


@pytest.mark.parametrize("name", ["resnet18", "vit", "llama"])
def test_backward_macs(name):
    model, x = MODELS[name]()
    assert _backward_macs(model, x) == real_backward_macs(model, x)


def test_depthwise_backward_and_frozen_prefix():
    frozen = nn.Conv2d(8, 8, 1).requires_grad_(False)
    model = nn.Sequential(frozen, nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, groups=8))
    report = fxsum.analyze(model, (1, 8, 9, 9), mode="train")
    layers = [report.modules[name] for name in "012"]
    assert [each.backward_macs / each.macs for each in layers] == [0, 1, 2]
    assert [each.saved_bytes for each in layers] == [0, 8 * 81 * 4, 8 * 81 * 4]
    assert report.training.grad_bytes == 4 * report.trainable_params


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_counts_as_backward(reentrant):
    def forward(self, x):
        return checkpoint(self.block, self.stem(x), use_reentrant=reentrant)

    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    report = fxsum.analyze(Fn(forward, stem=nn.Linear(8, 8), block=block), (2, 8), mode="train")
    names = ("stem", "block.0", "block.2")
    assert [report.modules[name].backward_macs for name in names] == [128, 3 * 128, 3 * 128]
    assert report.macs == 3 * 128


def test_a_frozen_model_has_no_backward_pass():
    report = fxsum.analyze(
        nn.Linear(4, 4).requires_grad_(False), (1, 4), mode="train", optimizer="adam"
    )
    assert (report.training.backward_flops, report.training.optimizer_bytes) == (0, 0)


@pytest.mark.parametrize(
    "optimizer",
    [
        "sgd",
        "adam",
        "adamw",
        lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
        lambda parameters: torch.optim.Adam(parameters, amsgrad=True, foreach=True),
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        torch.optim.Adafactor,
        torch.optim.Adagrad,
        torch.optim.RMSprop,
    ],
)
def test_optimizer_state(optimizer):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    model[0].bias.requires_grad_(False)
    report = fxsum.analyze(model, (1, 8), mode="train", optimizer=optimizer)
    named = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    real = named.get(optimizer, optimizer)([p for p in model.parameters() if p.requires_grad])
    model(torch.ones(8)).sum().backward()
    real.step()
    state = [t for each in real.state.values() for t in each.values() if torch.is_tensor(t)]
    assert report.training.optimizer_bytes == sum(t.nbytes for t in state)
    assert report.exact


def test_each_sharding_splits_more():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))
    whole = 16 * 64 * 64 * 4
    steps = [
        fxsum.analyze(
            model, (1, 64), mode="train", optimizer="adam", devices=4, sharding=way
        ).training
        for way in ("ddp", "zero1", "zero2", "fsdp")
    ]
    shares = [(s.param_bytes, s.grad_bytes, s.optimizer_bytes - 16 * 4) for s in steps]
    expected = [(1, 1, 2), (1, 1, 0.5), (1, 0.25, 0.5), (0.25, 0.25, 0.5)]
    assert shares == [tuple(whole * each for each in row) for row in expected]
    peaks = [step.peak_bytes for step in steps]
    assert peaks == sorted(set(peaks), reverse=True)
    assert all(peak > sum(share) for peak, share in zip(peaks, shares, strict=True))


@pytest.mark.parametrize(
    "ending",
    [
        lambda x, y: (x.detach(), y),
        lambda x, y: torch.fft.fft(y),
        lambda x, y: torch.distributions.Normal(y, 1.0),
    ],
)
def test_the_loss_is_an_output_with_a_gradient(ending):
    model = Fn(lambda m, x: ending(x, m.layer(x)), layer=nn.Linear(4, 8))
    assert fxsum.analyze(model, (2, 4), mode="train").training.backward_macs == 2 * 4 * 8


def test_no_output_has_a_gradient():
    model = Fn(lambda m, x: m.layer(x).argmax(), layer=nn.Linear(4, 8))
    assert [note.code for note in fxsum.analyze(model, (2, 4), mode="train").notes] == ["no-loss"]


def test_an_optimizer_over_the_users_own_parameters_is_refused():
    model = nn.Linear(4, 4)
    for optimizer in (
        lambda _: torch.optim.Adam(model.parameters()),
        torch.optim.Adam([model.bias]),
    ):
        with pytest.raises(fxsum.FxsumError, match="lambda parameters"):
            fxsum.analyze(model, (1, 4), mode="train", optimizer=optimizer)


def test_the_first_peak_of_a_process_is_as_the_later_ones():
    """The first backward pass of a batch norm imports dynamo, while tensors are on the stack."""
    printed = in_a_process("""
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        print(*(fxsum.analyze(model, (2, 4), mode="train").training.peak_bytes for _ in "ab"))
    """)
    first, second = printed.split()
    assert first == second


def test_a_time_series_past_is_no_cache():
    def forecast(past_values):
        return past_values * 2

    peak = fxsum.analyze(forecast, (4, 8)).peak
    assert (peak.inputs, peak.cache) == (4 * 4 * 8, 0)
