"""`plan`: its layouts use every GPU, fit, and are what `analyze` gives for their options."""

import json

import pytest

import fxsum
from fxsum.cli import main
from tests.simulate.test_layouts import call, llama

GPU = fxsum.Gpu("small", 1.4, 1000, 20, bfloat16_tflops=100, gpus_per_machine=2)


@pytest.fixture(scope="module")
def model():
    return llama()


def test_the_ways_are_whole_layouts_that_fit(model):
    found = fxsum.plan(model, kwargs=call(), gpu=GPU, gpus=8, global_batch=16)
    seconds = [report.estimate.seconds for _, report in found.ways]
    assert found.considered > 20 and len(seconds) == 3 and seconds == sorted(seconds)
    for options, report in found.ways:
        axes = "devices", "tensor_parallel", "context_parallel", "pipeline_parallel"
        assert options[axes[0]] * options[axes[1]] * options[axes[2]] * options[axes[3]] == 8
        assert options["batch"] * options["accumulation"] * options["devices"] == 16
        assert report.estimate.fits
    options = dict(found.ways[0].options)
    ids = fxsum.Spec((options.pop("batch"), 2048), "long")
    inputs = call() | {"input_ids": ids, "labels": ids}
    assert fxsum.analyze(model, kwargs=inputs, gpu=GPU, **options) == found.ways[0].report


def test_an_option_fixes_its_axis_and_too_few_gpus_get_more(model):
    fixed = {
        "tensor_parallel": 1,
        "pipeline_parallel": 1,
        "sharding": "fsdp",
        "checkpointing": True,
    }
    found = fxsum.plan(model, kwargs=call(), gpu=GPU, gpus=1, global_batch=64, **fixed)
    assert not found.ways and f"are {found.fewest_gpus}:" in str(found)
    step = {"mode": "train", "optimizer": "adamw", "gpu": GPU, "accumulation": 2, **fixed}
    counts = found.fewest_gpus, found.fewest_gpus // 2
    enough, fewer = (fxsum.analyze(model, kwargs=call(), devices=n, **step) for n in counts)
    assert enough.estimate.fits and not fewer.estimate.fits


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"gpus": None}, "plan needs gpus="),
        ({"gpus": 10**9}, "past the limit"),
        ({"price": 2}, "needs the tokens"),
        ({"tokens": -1}, "is no amount"),
        ({"accumulation": 2}, "follows from"),
        ({"tensor_parallel": 3, "gpus": 6}, "heads"),
        ({"tensor_parallel": 2, "gpus": 3}, "do not divide"),
    ],
)
def test_bad_input(model, changes, words):
    with pytest.raises(fxsum.FxsumError, match=words):
        fxsum.plan(model, kwargs=call(), **{"gpu": GPU, "gpus": 8, "global_batch": 8} | changes)


def test_the_commands_flags_give_its_figures(capsys, tmp_path):
    pytest.importorskip("transformers")
    model = ["transformers:llama", "--set", "num_hidden_layers=4", "--seq", "1k", "--gpu", "a100"]
    run = "--gpus 4 --global-batch 4 --tensor-parallel 1 --tokens 1B --price $2".split()
    assert main(["plan", *model, *run, "-o", str(tmp_path / "plan.json")]) == 0
    flags = capsys.readouterr().out.splitlines()[2].partition(" --")[2]
    best = json.loads((tmp_path / "plan.json").read_text())["ways"][0]
    assert best["days"] == pytest.approx(1e9 / 4096 * best["seconds"] / 86_400)
    assert best["cost"] == pytest.approx(best["days"] * 24 * 4 * 2)
    assert main([*model, *f"--{flags}".split(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["estimate"]["seconds"] == best["seconds"]


def test_a_small_convolutional_net_is_only_replicated(capsys):
    pytest.importorskip("torchvision")
    line = "plan torchvision:resnet18 --gpu a100 --gpus 2 --global-batch 128 --json"
    assert main(line.split()) == 0
    best = json.loads(capsys.readouterr().out)["ways"][0]["options"]
    assert (best["devices"], best["batch"], best["pipeline_parallel"]) == (2, 64, 1)
