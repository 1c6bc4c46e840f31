"""Searches trace a shortened model. What it foretells is held to a trace of the whole one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsum
from fxsum.model.inputs import Arguments
from fxsum.model.shortening import shortened
from fxsum.plans.checking import checked
from fxsum.studies.trials import Job, Trials, figures_of
from tests.reference import small_llama, snapshot


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(64),
            nn.Linear(64, hidden),
            nn.Linear(hidden, 64),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Tower(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(map(Block, widths)), nn.Linear(64, 300)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Lopsided(Tower):
    """Its tenth block does more, which no shortened copy shows."""

    def forward(self, x):
        for number, block in enumerate(self.blocks):
            x = block(x.repeat(40, 1))[: len(x)].clone() if number == 9 else block(x)
        return x


class Counted(Tower):
    def forward(self, x):
        for number in range(12):
            x = self.blocks[number](x)
        return x


def trials_of(model, shape, **options):
    return Trials(lambda changes: Job(model, Arguments((fxsum.Spec(shape),), {}), checked(options)))


STEPS = st.fixed_dictionaries(
    {"mode": st.just("train")},
    optional={
        "optimizer": st.sampled_from(["adamw", "adamw-fused"]),
        "checkpointing": st.booleans(),
        "accumulation": st.just(2),
        "lora": st.just(4),
        "devices": st.just(4),
    },
)


@settings(max_examples=30)
@given(
    st.sampled_from([[256] * 12, [128] + [256] * 11, [128, 256] * 8, [256] * 11 + [128] * 1]),
    st.sampled_from([1, 512]),
    st.just({}) | STEPS,
    st.sampled_from(["ddp", "zero1", "fsdp"]),
)
def test_a_forecast_is_the_whole_models_peak(widths, rows, options, sharding):
    options = options | ({"sharding": sharding} if "devices" in options else {})
    trials = trials_of(Tower(widths), (rows, 64), **options)
    if forecast := trials.forecast({}):
        whole = figures_of(trials.report({}))
        assert forecast.peak_bytes == pytest.approx(whole.peak_bytes, rel=0.02)
        assert forecast.fixed_bytes == pytest.approx(whole.fixed_bytes, rel=0.002)
    else:
        assert widths[-1] != widths[-2]  # its last block is like no other


def test_shortening_leaves_the_model_alone():
    model = Tower([64] * 12)
    before = snapshot(model)
    assert len(shortened(model).model.blocks) == 3
    assert snapshot(model) == before and len(model.blocks) == 12


@pytest.fixture
def whole_traces(monkeypatch):
    traced, plain = [], Trials.report
    monkeypatch.setattr(Trials, "report", lambda *args: traced.append(args[1]) or plain(*args))
    return traced


def test_largest_traces_the_whole_model_twice(whole_traces):
    pytest.importorskip("transformers")
    model, step = small_llama(num_hidden_layers=12), {"mode": "train", "optimizer": "adamw"}
    sizes = fxsum.scaling(model, fxsum.Spec(("batch", 32), torch.long), **step)
    batch = sizes.largest("batch", memory=2**28)
    fits, too_large = (fxsum.analyze(model, (n, 32), **step).training for n in (batch, batch + 1))
    assert fits.peak_bytes <= 2**28 < too_large.peak_bytes
    assert len(whole_traces) == 2


def small_gpu(mib):
    return fxsum.Gpu(name="g", memory_gib=0.75 + mib / 1024, bandwidth_gb_s=1e3, float32_tflops=10)


def test_fit_traces_the_whole_model_once_for_each_way(whole_traces):
    fit = fxsum.fit(Tower([4096] * 12), (4096, 64), mode="train", gpu=small_gpu(400))
    assert fit.ways and len(whole_traces) == 1 + len(fit.ways)


def test_fit_spreads_the_batch_over_devices():
    with fxsum.empty_weights():
        model = Tower([2**18] * 12)
    step = {"mode": "train", "optimizer": "adamw-fused", "gpu": small_gpu(2048)}
    options, report = fxsum.fit(model, (1024, 64), **step).ways[-1]
    assert options["batch"] * options["devices"] * options.get("accumulation", 1) >= 1024
    assert report.estimate.fits and report.trainable_params == report.params


@pytest.mark.parametrize("kind", [Lopsided, Counted])
def test_a_shortened_model_that_misleads_or_fails(kind):
    model = kind([256] * 12)
    sizes = fxsum.scaling(model, fxsum.Spec(("batch", 64)))
    assert sizes.macs.terms == {(1,): fxsum.analyze(model, (1, 64)).macs}
    batch = sizes.largest("batch", memory=2**26)
    fits, too_large = (fxsum.analyze(model, (n, 64)).peak_bytes for n in (batch, batch + 1))
    assert fits <= 2**26 < too_large
    ways = fxsum.fit(model, (2**16, 64), gpu=small_gpu(100)).ways
    assert ways and all(way.report.estimate.fits for way in ways)


def test_a_search_corrects_an_input_once(monkeypatch):
    from fxsum.tracing import attempts

    runs, plain = [], attempts.Run
    monkeypatch.setattr(attempts, "Run", lambda *args: runs.append(None) or plain(*args))
    trials = trials_of(nn.Embedding(10, 4), (2, 3))
    counts = [trials.report({}) and len(runs) for _ in range(2)]
    assert counts == [2, 3]  # the first finds that the input holds integers
