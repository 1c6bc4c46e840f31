"""Budgets, --strict and the largest batch, on a Linear(100, 50) whose figures are plain."""

import json

import pytest

import fxsum

LINEAR = "models.py:linear -i 2x100"
WEIGHT_BYTES, SAMPLE_BYTES = 4 * 5050, 4 * (100 + 50)


@pytest.mark.parametrize(
    ("flag", "figure"),
    [
        ("--max-params", 5050),
        ("--max-macs", 2 * 100 * 50),
        ("--max-flops", 2 * 2 * 100 * 50 + 2 * 50),
        ("--max-memory", WEIGHT_BYTES + 2 * SAMPLE_BYTES),
    ],
)
def test_a_budget_holds_to_the_last_digit(command, flag, figure):
    within = command(f"{LINEAR} {flag} {figure} --strict")
    over = command(f"{LINEAR} {flag} {figure - 1}")
    assert (within.status, within.err, over.status) == (0, "", 1)
    assert over.out == within.out and f"{figure:,}" in over.err and flag in over.err


def test_units(command):
    line = "models.py:linear -i 1700000x100 --max-memory"  # 1,020,020,200 bytes
    assert [command(f"{line} {size}").status for size in ("1GB", "1GiB", "1gib")] == [1, 0, 0]
    counts = ("7B", "30m", "5.05k", "5K", "0")
    assert [command(f"{LINEAR} --max-params {n}").status for n in counts] == [0, 0, 0, 1, 1]


def test_every_broken_budget_is_named_and_the_outputs_are_still_made(command):
    ran = command(f"{LINEAR} --max-params 1 --max-macs 1 --max-memory 1GB --json -o r.json")
    assert ran.status == 1 and ran.err.count("over budget") == 2
    assert json.loads(ran.out)["totals"]["params"] == fxsum.load("r.json").params == 5050


def test_training_is_held_to_the_whole_steps_peak(command):
    line = f"{LINEAR} --train --optimizer adamw-fused -o r.json --max-memory"
    assert command(f"{line} {4 * WEIGHT_BYTES}").status == 1  # weights, gradients, two moments
    assert command(f"{line} {5 * WEIGHT_BYTES}").status == 0
    assert fxsum.load("r.json").peak_bytes < 2 * WEIGHT_BYTES
    assert command(f"r.json --max-memory {4 * WEIGHT_BYTES}").status == 1


@pytest.mark.parametrize("flag", ["--max-macs", "--max-flops", "--max-memory"])
def test_a_missing_figure_does_not_pass(command, flag):
    assert f"{flag} cannot be checked" in command(f"models.py:linear {flag} 1e15").error


def test_an_inexact_report_warns_and_fails_under_strict(command):
    line = "models.py:Branching -i 1x8"
    assert command(line)[::2] == (0, "")
    warned, strict = command(f"{line} --max-macs 1G"), command(f"{line} --strict")
    assert warned.status == 0 and "not exact" in warned.err and "--strict" in warned.err
    assert strict.status == 1 and "not exact" in strict.err


def test_a_diff_holds_the_second_to_the_budget_and_both_to_strict(command):
    assert command("diff models.py:Tokens models.py:linear --max-params 6k").status == 0
    assert command("diff models.py:linear models.py:Tokens --max-params 6k").status == 1
    command("models.py:Branching -i 1x8 -o rough.json")
    assert command(f"diff rough.json {LINEAR} --strict").status == 1
    assert command(f"diff {LINEAR} rough.json --strict").status == 1


@pytest.mark.parametrize("batch", [1, 2, 17, 123_456])
@pytest.mark.parametrize("spare", [0, SAMPLE_BYTES - 1])
def test_the_largest_batch(command, batch, spare):
    memory = WEIGHT_BYTES + batch * SAMPLE_BYTES + spare
    data = command(f"{LINEAR} --largest-batch {memory} --json").data
    assert (data["largest_batch"], data["totals"]["macs"]) == (batch, batch * 5000)


def test_no_batch_fits(command):
    ran = command(f"{LINEAR} --largest-batch 20kB")
    assert ran.status == 1 and ran.out.endswith("Largest batch in 20kB: 0\n")


def test_the_largest_batch_of_a_model_that_refuses_one_sample(command):
    line = "models.py:normed -i 2x100 --train --optimizer sgd"
    batch = command(f"{line} --largest-batch 1MiB --json").data["largest_batch"]
    statuses = [command(f"{line} --batch {n} --max-memory 1MiB").status for n in (batch, batch + 1)]
    assert statuses == [0, 1]


def test_a_failure_is_not_taken_for_a_full_memory(command, folder):
    (folder / "fixed.py").write_text("def flat(x):\n    return x.view(1, 8)")
    assert "With a batch of" in command("fixed.py:flat -i 1x8 --largest-batch 1GB").error


def test_a_budget_on_compute_counts_the_whole_step(command):
    step = 3 * 2 * (2 * 100 * 50)  # each micro-batch's product, and its weights' gradient
    line = f"{LINEAR} --train --accumulation 3 --max-macs"
    assert [command(f"{line} {most}").status for most in (step, step - 1)] == [0, 1]


def test_a_budget_on_compute_counts_the_whole_generation(command):
    sizes = "--set n_layer=1 --set n_embd=8 --set n_head=1"
    command(f"transformers:gpt2 {sizes} --seq 4 --generate 9 -o r.json")
    report = fxsum.load("r.json")
    whole = report.flops + report.generation.flops
    assert [command(f"r.json --max-flops {n}").status for n in (whole, whole - 1)] == [0, 1]


GROWN = "diff base.json models.py:Net --set width=20 --max-growth"  # a quarter wider


@pytest.mark.parametrize(
    ("limits", "broken"),
    [
        ("macs=25%", []),
        ("macs=24.99%", ["macs grew by 25.00%"]),
        ("params=30%,memory=0%", ["memory grew"]),
        ("'Params = 1 %' --max-growth flops=1%", ["params grew", "flops grew"]),
        ("seconds=100% --gpu t4", []),
    ],
)
def test_growth_is_held_to_its_limit(command, limits, broken):
    command("models.py:Net -i 2x3x32x32 -o base.json")
    ran = command(f"{GROWN} {limits}")
    assert (ran.status, ran.err.count("over budget")) == (bool(broken), len(broken))
    assert all(words in ran.err for words in broken) and "conv" in ran.out


def test_a_slower_model_fails_on_the_saved_reports_gpu_and_a_faster_one_passes(command):
    command("models.py:Net -i 64x3x224x224 --gpu t4 -o base.json")
    slower = command(f"{GROWN} seconds=5%")
    assert "seconds grew" in slower.err and "Est. time" in slower.out
    assert command(GROWN.replace("20", "8") + " seconds=0%").status == 0


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("memory=5", "like memory=5%"),
        ("memory=-5%", "like memory=5%"),
        ("memry=5%", "Did you mean"),
        ("seconds=5%", "--gpu"),
    ],
)
def test_a_limit_on_growth_that_cannot_be_checked_is_refused(command, limit, words):
    command("models.py:Net -i 2x3x32x32 -o base.json")
    assert words in command(f"{GROWN} {limit}").error
