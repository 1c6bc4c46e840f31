"""A device's share by arithmetic: against traced data parallelism, a real pipeline and formulas."""

from dataclasses import astuple

import pytest
import torch

import fxsum
from fxsum.model.inputs import Arguments
from fxsum.plans.checking import checked
from fxsum.report import measurements_of
from fxsum.simulate.cluster.layouts import Layout
from fxsum.studies.trials import Job, Trials
from tests.reference import small_llama
from tests.what_if import gloo_worker
from tests.what_if.test_distributed import first_ranks_result

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}


def llama(**sizes):
    with fxsum.empty_weights():
        return small_llama(**SIZES | sizes).bfloat16()


def call(seq=2048):
    ids = fxsum.Spec((1, seq), torch.long)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def step(model=None, seq=2048, **options):
    return fxsum.analyze(model or llama(), kwargs=call(seq), mode="train", gpu="h100", **options)


@pytest.mark.parametrize("seq", [256, 8192])
@pytest.mark.parametrize(
    "options",
    [
        {"sharding": "ddp", "accumulation": 2},
        {"sharding": "zero1"},
        {"sharding": "zero2"},
        {"sharding": "fsdp"},
        {"sharding": "hsdp", "framework": "torchtitan", "checkpointing": True},
        {"sharding": "fsdp", "framework": "transformers", "autocast": "bf16", "accumulation": 3},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_arithmetic_matches_the_traced_sharding(options, seq):
    model, options = llama(vocab_size=8000), {"optimizer": "adamw", "devices": 16, **options}
    plan = checked({"mode": "train", "gpu": "h100", **options})
    trials = Trials(lambda changes: Job(model, Arguments((), call(seq)), plan))
    layout, traced = Layout(trials.replica({}), plan), trials.report({})
    assert layout.peak_bytes(0) == pytest.approx(traced.training.peak_bytes, rel=0.05)
    assert layout.load(0).stored == pytest.approx(traced.training.param_bytes, rel=0.001)
    if (
        seq > 1024
    ):  # with less, the time is Python's, and FSDP's own calls are not in the arithmetic
        assert layout.seconds() == pytest.approx(traced.estimate.seconds, rel=0.05)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its real pipeline aborts under gloo")
def test_two_stages_are_as_in_a_real_pipeline(tmp_path):
    real = first_ranks_result("pipeline", tmp_path, ranks=2)
    for name, ranks in zip(("gpipe", "1f1b"), real, strict=True):
        layout = {"accumulation": 4, "pipeline_parallel": 2, "schedule": name}
        report = fxsum.analyze(
            gloo_worker.stack(), (256, 64), mode="train", loss=torch.sum, **layout
        )
        stages, (weights, peaks) = measurements_of(report).stages, zip(*ranks, strict=True)
        assert tuple(stage.param_bytes for stage in stages) == weights
        assert tuple(stage.peak_bytes for stage in stages) == pytest.approx(peaks, rel=0.05)


def test_a_heavy_head_takes_blocks_from_its_stage():
    stages = measurements_of(step(llama(vocab_size=60_000), pipeline_parallel=2)).stages
    assert stages[0].blocks > stages[1].blocks
    even = step(llama(vocab_size=60_000), pipeline_parallel=2, framework="megatron")
    assert [stage.blocks for stage in measurements_of(even).stages] == [4, 4]


def test_both_ends_hold_a_tied_table():
    tied, untied = (
        measurements_of(step(llama(tie_word_embeddings=tie), pipeline_parallel=2)).stages
        for tie in (True, False)
    )
    assert [stage.param_bytes for stage in tied] == [stage.param_bytes for stage in untied]


def test_megatron_holds_six_bytes_and_a_share_of_twelve():
    report = step(framework="megatron", devices=4, sharding="zero1")
    training, params = report.training, report.params
    assert (training.param_bytes, training.grad_bytes) == (2 * params, 4 * params)
    assert training.optimizer_bytes == pytest.approx(12 * params / 4, rel=0.001)


def test_interleaving_shrinks_the_bubble_and_the_causes_add_up():
    layout = {"pipeline_parallel": 4, "accumulation": 8, "devices": 2, "tensor_parallel": 2}
    plain, interleaved = (step(virtual_stages=v, seq=8192, **layout).estimate for v in (1, 2))
    assert interleaved.bubble < 0.7 * plain.bubble
    for estimate in plain, interleaved, step(devices=4, sharding="fsdp").estimate:
        assert sum(astuple(estimate.causes)) == pytest.approx(estimate.seconds)
    assert (
        min(plain.causes.tensor_traffic, plain.causes.pipeline_traffic, plain.causes.data_traffic)
        > 0
    )


def test_a_pipeline_saves_loads_and_draws(tmp_path):
    report = step(pipeline_parallel=4, accumulation=8, devices=2, framework="torchtitan")
    report.save(tmp_path / "report.json")
    loaded = fxsum.load(tmp_path / "report.json")
    assert loaded == report and loaded.on("h100") == report
    assert "3: " in str(loaded) and "bubble" in str(loaded)
    bars = loaded.plot("pipeline").axes[0].collections
    assert [len(stage.get_paths()) for stage in bars] == [2 * 8 + 1] * 4


@pytest.mark.parametrize(
    "options, words",
    [
        ({"pipeline_parallel": 16}, "cannot divide 8 repeated blocks"),
        ({"pipeline_parallel": 4, "virtual_stages": 2, "accumulation": 9}, "2 rounds"),
        ({"pipeline_parallel": 2, "virtual_stages": 2, "schedule": "gpipe"}, "interleaved"),
        ({"pipeline_parallel": 2, "accumulation": 10**9}, "past the limit"),
        ({"expert_parallel": 4, "devices": 2}, "must divide"),
        ({"expert_parallel": 2, "devices": 2}, "has none"),
        ({"context_parallel": 3}, "2,048 tokens evenly over 3"),
        ({"sequence_parallel": True}, "tensor_parallel=2"),
    ],
)
def test_a_layout_that_cannot_work(options, words):
    with pytest.raises(fxsum.FxsumError, match=words):
        step(**options)


def test_a_count_of_one_changes_nothing():
    names = "context_parallel", "expert_parallel", "pipeline_parallel", "virtual_stages"
    assert step(**dict.fromkeys(names, 1)) == step()
