"""A training step as people run it, against real CPU runs."""

import copy
import re
from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import vector_to_parameters

import fxsum
from tests.reference import Fn, LiveStorage, real_grad_bytes, real_peak, real_step_peak, snapshot

MiB = 2**20


def step_of(model, *inputs, **options):
    return fxsum.analyze(model, *inputs, mode="train", **options).training


def assert_parts_are_real(peak, tracker):
    real, ours = tracker.parts(), asdict(peak)
    assert ours.pop("phase") == tracker.high[1]
    del ours["module"]
    assert ours == {kind: pytest.approx(real[kind], abs=0.01 * peak.total) for kind in ours}


def stack(width=64, depth=4):
    blocks = [
        nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        for _ in range(depth)
    ]
    return nn.Sequential(*blocks)


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, fused=True),
    "adamw-fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "adamw": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "adafactor": torch.optim.Adafactor,
    torch.optim.AdamW: lambda weights: torch.optim.AdamW(weights, foreach=True),
    torch.optim.RMSprop: lambda weights: torch.optim.RMSprop(weights, foreach=True),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("rows, micro_batches", [(1, 1), (1024, 1), (256, 3)])
def test_the_parts_of_the_peak(optimizer, rows, micro_batches):
    model, x = stack(), torch.rand(rows, 64)
    step = step_of(model, x, optimizer=optimizer, loss=torch.mean, accumulation=micro_batches)
    real = OPTIMIZERS[optimizer](list(model.parameters()))
    tracker = real_step_peak(model, lambda m: m(x).mean(), real, x, micro_batches=micro_batches)
    assert step.peak.total == step.peak_bytes == pytest.approx(tracker.high[0], rel=0.005)
    assert_parts_are_real(step.peak, tracker)


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 1.0)
        return super().forward(x)


class Binary(nn.Linear):
    def forward(self, x):
        whole, self.weight.data = self.weight.data, self.weight.data.sign()
        wide = super().forward(x).repeat(1, 8)  # the peak, with both weights alive
        self.weight.data = whole
        return wide[:, : self.out_features].clone()


@pytest.mark.parametrize("layer", [MaxNorm, Binary])
def test_weights_that_forward_points_at_new_memory(layer):
    model, x = nn.Sequential(layer(64, 256), layer(256, 128), layer(128, 64)), torch.rand(32, 64)
    assert fxsum.analyze(model, x).peak_bytes == real_peak(model, x)
    report = fxsum.analyze(model, x, mode="train", optimizer="adamw-fused", loss=torch.mean)
    real = OPTIMIZERS["adamw-fused"](list(model.parameters()))
    tracker = real_step_peak(model, lambda m: m(x).mean(), real, x)
    assert report.training.peak_bytes == pytest.approx(tracker.high[0], rel=0.005)
    assert report.training.grad_bytes == sum(weight.nbytes for weight in model.parameters())
    assert not report.notes


def test_parameters_over_one_memory_each_have_a_gradient():
    def forward(self, x):
        vector_to_parameters(self.first.weight.detach().repeat(2, 1).flatten(), self.parameters())
        return self.second(self.first(x))

    layers = {name: nn.Linear(8, 8, bias=False) for name in ("first", "second")}
    sliced, shared = Fn(forward, **layers), nn.Sequential(*copy.deepcopy(layers).values())
    shared[1].weight.data = shared[0].weight.data
    for model in sliced, shared:
        report = fxsum.analyze(model, (2, 8), mode="train")
        assert (report.training.grad_bytes, report.notes) == (2 * 8 * 8 * 4, ())


def test_the_text_lists_parts_that_add_up(capsys):
    fxsum.summary(
        stack(), (64, 64), mode="train", optimizer="adamw-fused", rounded=False, width=300
    )
    text = capsys.readouterr().out
    assert "adamw-fused state" in text and "the sum of the output" in text
    line = text.partition("Training step")[2]
    peak, *parts = (int(size.replace(",", "")) for size in re.findall(r"([\d,]+) B\b", line))
    assert (peak, len(parts)) == (sum(parts), 5)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="came with torch 2.9")
def test_muon_takes_the_hidden_matrices():
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 16), nn.Linear(16, 100, bias=False))
    others = 2 * 100 * 16 + 16
    assert step_of(model, (2, 8), optimizer="muon").optimizer_bytes == 4 * (256 + 2 * others + 3)


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_optimizers_in_8_bits(library):
    kind = pytest.importorskip(f"{library}.optim").AdamW8bit
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 256))
    matrices, biases = 512 * 768, 768
    expected = 2 * (matrices + 4 * matrices // 256) + 2 * 4 * biases
    assert step_of(model, (2, 512), optimizer="adamw8bit").optimizer_bytes == expected
    # Theirs also keep two tables of 256 floats.
    assert step_of(model, (2, 512), optimizer=kind).optimizer_bytes == pytest.approx(expected, 0.01)


def test_accumulation_costs_one_micro_batch():
    one, many = (fxsum.analyze(stack(), (8, 64), mode="train", accumulation=n) for n in (1, 4))
    assert (one.modules, one.peak) == (many.modules, many.peak)


def test_a_scalar_output_is_the_loss():
    def forward(self, x, targets):
        logits = self.head(x)
        return logits, F.cross_entropy(logits, targets)

    model = Fn(forward, head=nn.Linear(64, 16000))
    inputs = torch.ones(512, 64), torch.ones(512, dtype=torch.long)
    with LiveStorage(list(model.parameters()), inputs) as tracker:
        outputs = model(*inputs)
        outputs[1].backward()
    step = step_of(model, *inputs)
    assert (step.loss, step.peak_bytes) == ("the output 1", pytest.approx(tracker.peak, rel=0.001))


@pytest.mark.parametrize("gather", [lambda a, b: (a, b), lambda a, b: {"a": a.sum(), "b": b.sum()}])
def test_every_tower_trains(gather):
    model = Fn(lambda m, x: gather(m.a(x), m.b(x)), a=nn.Linear(64, 4), b=nn.Linear(64, 32))
    report = fxsum.analyze(model, (8, 64), mode="train")
    assert (report.training.backward_macs, report.training.grad_bytes) == (
        8 * 64 * 36,
        report.param_bytes,
    )
    assert not report.notes


def test_a_given_loss_counts_and_keeps_the_names():
    model = Fn(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(64, 4), b=nn.Linear(64, 32))
    report = fxsum.analyze(model, (8, 64), mode="train", loss=lambda out: (out[0] @ out[0].T).sum())
    assert list(report.modules) == ["", "a", "b"]
    assert report.macs == 8 * 64 * 36 + 8 * 4 * 8
    assert [note.message for note in report.notes] == [
        "the loss gives no gradient to b.weight, b.bias."
    ]


@pytest.mark.parametrize(
    "options, words",
    [
        ({"loss": lambda y: y}, "no scalar, but 2×4"),
        ({"loss": lambda y: y.sum().detach()}, "no gradient"),
        ({"loss": lambda y: 1.0}, "a float"),
        ({"loss": "los"}, "names no output"),
        ({"loss": 3}, "is no loss"),
        ({"checkpointing": True}, "repeated blocks"),
        ({"checkpointing": 1}, "True, False or"),
        ({"lora": 4}, "nn.Linear"),
        ({"accumulation": 0}, "accumulation"),
    ],
)
def test_senseless_options(options, words):
    with pytest.raises(fxsum.FxsumError, match=words) as raised:
        step_of(nn.Sequential(nn.LayerNorm(4), nn.ReLU()), (2, 4), **options)
    assert raised.value.option in options


def _gan():
    maker, critic = stack(depth=2), stack(depth=1)
    first, second = (torch.optim.Adam(net.parameters(), foreach=True) for net in (maker, critic))
    schedule = torch.optim.lr_scheduler.StepLR(first, 1)

    def step(x):
        second.zero_grad()
        critic(maker(x).detach()).mean().backward()
        second.step()
        first.zero_grad()
        loss = critic(maker(x)).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(maker.parameters(), 1.0)
        first.step()
        schedule.step()
        return loss

    return step, nn.ModuleList([maker, critic]), [first, second]


def _plain(use_closure=False):
    model = stack()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(x):
        if use_closure:
            optimizer.step(lambda: model(x).sum().backward())
        else:
            model(x).sum().backward()
            optimizer.step()
        optimizer.zero_grad()

    return step, model, [optimizer]


@pytest.mark.parametrize("make", [_gan, _plain, lambda: _plain(use_closure=True)])
@pytest.mark.parametrize("rows", [2, 512])
@pytest.mark.parametrize("has_state", [False, True])
def test_a_function_that_takes_the_whole_step(make, rows, has_state):
    (step, model, optimizers), x = make(), torch.rand(rows, 64)
    if has_state:
        step(x)
    before = snapshot(model), [str(optimizer.state_dict()) for optimizer in optimizers]
    report = fxsum.analyze(step, x, mode="train")
    assert before == (snapshot(model), [str(optimizer.state_dict()) for optimizer in optimizers])
    step(x)
    state = [list(optimizer.state.values()) for optimizer in optimizers]
    held = [(weight, weight.grad) for weight in model.parameters()]
    tracker = LiveStorage(held, state, x)
    del held
    with tracker:
        step(x)
    assert report.exact
    assert report.training.peak_bytes == pytest.approx(tracker.peak, rel=0.01)
    assert report.training.optimizer_bytes == pytest.approx(2 * report.param_bytes, rel=0.001)
    assert report.training.grad_bytes == report.param_bytes
    assert 1.5 * report.macs < report.training.backward_macs + report.macs < 3 * report.macs


class _Hidden:
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())


def test_an_optimizer_that_cannot_be_copied_never_steps():
    def step(x):
        _Hidden.model(x).sum().backward()
        _Hidden.optimizer.step()

    _Hidden.model(torch.ones(4)).sum().backward()
    with pytest.raises(fxsum.FxsumError, match="real parameters"):
        step_of(step, (2, 4))
    assert not _Hidden.optimizer.state


@pytest.mark.parametrize("option", [{"optimizer": "sgd"}, {"lora": 2}, {"accumulation": 2}])
def test_options_that_a_step_function_settles_itself(option):
    with pytest.raises(fxsum.FxsumError, match=next(iter(option))):
        step_of(_plain()[0], (2, 64), **option)


def test_checkpointing_of_any_repeated_blocks():
    model, x = stack(depth=6), torch.rand(512, 64)
    step = step_of(model, x, optimizer="adamw", checkpointing=True, loss=torch.sum)

    def loss(model):
        y = x
        for block in model:
            y = torch.utils.checkpoint.checkpoint(block, y, use_reentrant=False)
        return y.sum()

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    assert_parts_are_real(step.peak, real_step_peak(model, loss, optimizer, x))
    assert step.saved_bytes == 6 * x.nbytes


def test_lora_is_pefts():
    peft = pytest.importorskip("peft")
    model = stack().bfloat16()
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    theirs = peft.get_peft_model(copy.deepcopy(model), config)
    ours, real = (
        fxsum.analyze(net, (8, 64), mode="train", **options)
        for net, options in ((model, {"lora": 4}), (theirs, {}))
    )
    assert ours.modules[""] == real.modules[""]
    assert ours.training.peak_bytes == real.training.peak_bytes
    assert all(weight.requires_grad for weight in model.parameters())


def _under_hooks(hooks):
    def forward(self, x):
        with hooks():
            return self.layers(x)

    return Fn(forward, layers=stack(depth=8))


def test_a_models_own_hooks():
    def halved():
        return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float)

    def forward(self, x):
        with halved():
            return (x + self.shift).sin()

    model = Fn(forward, shift=nn.Parameter(torch.zeros(64)))
    assert step_of(model, (512, 64)).saved_bytes == 512 * 64 * 2


@pytest.mark.parametrize("pinned", [False, True])
def test_what_is_saved_on_the_cpu_leaves_the_device(pinned):
    model = _under_hooks(lambda: torch.autograd.graph.save_on_cpu(pinned))
    step, plain = (step_of(net, (4096, 64)) for net in (model, model.layers))
    wide = 4096 * 256 * 4
    assert (step.saved_bytes, step.backward_macs) == (0, plain.backward_macs)
    # GELU's backward holds its input, its gradient and its result.
    assert 3 * wide < step.peak_bytes < 4.5 * wide < plain.peak_bytes / 4


def test_gradients_of_weights_that_no_module_lists():
    layers = [nn.Linear(8, 8), nn.Linear(8, 8)]
    model = Fn(lambda self, x: self.layers[1](self.layers[0](x)), layers=layers)
    step = step_of(model, (2, 8), optimizer="adam")
    model(torch.randn(2, 8)).sum().backward()
    assert step.grad_bytes == real_grad_bytes(nn.ModuleList(layers).parameters())


def _five_dimensions(self, x):
    return F.scaled_dot_product_attention(*[x + self.shift] * 3)


# What autograd saved on fake CUDA tensors, with the kernel that torch's sdp_utils.cpp picks.
NORMED = nn.Sequential(nn.Linear(8, 2048), nn.RMSNorm(2048), nn.Linear(2048, 8))
ON_CUDA = [
    (nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True), (8, 512, 1024), None, 296),
    (NORMED, (4096, 8), "bf16", 32),
    (Fn(_five_dimensions, shift=nn.Parameter(torch.ones(()))), (1, 1, 16, 4096, 64), "bf16", 1072),
]


@pytest.mark.parametrize("model, shape, dtype, mebibytes", ON_CUDA)
def test_what_cuda_saves(model, shape, dtype, mebibytes):
    assert step_of(model, shape, dtype=dtype).saved_bytes == pytest.approx(mebibytes * MiB, 0.01)


def test_accumulation_gives_no_gradient_to_a_weight_that_gets_none():
    model = Fn(lambda self, x: self.used(x), used=nn.Linear(8, 8), unused=nn.Linear(64, 64))
    step = step_of(model, (2, 8), accumulation=2)
    assert step.grad_bytes == 4 * (8 * 8 + 8) and step.peak.gradients <= step.grad_bytes
