"""A fixed sample of the census, through its own command, and the judgement that it applies."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SAMPLE = [
    "torchvision:googlenet",
    "torchvision:mobilenet_v3_small",
    "torchvision:regnet_y_400mf",
    "timm:levit_128s",
    "timm:mobilevit_xxs",
    "timm:xcit_nano_12_p8_224",
    "transformers:electra",
    "transformers:encodec",
    "transformers:mixtral",
    "transformers:segformer",
    "diffusers:PH3ImageTextConnector",
    "diffusers:Transformer2DModel",
    "diffusers:VQModel",
]


def census(*arguments):
    command = [sys.executable, BENCHMARKS / "census.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import census_report

    return census_report


@pytest.mark.skipif(sys.platform != "linux", reason="the workers are forked")
def test_the_sample_equals_its_real_runs_and_finished_models_are_not_redone(tmp_path, judge):
    results = tmp_path / "results.jsonl"
    done = {"name": "timm:resnet18", "traced": False, "error": "from an earlier run"}
    results.write_text(json.dumps(done) + "\n")
    output = census("run", results, "--only", f"^({'|'.join([*SAMPLE, done['name']])})$")
    records = judge.read_records(results)
    assert records.pop(done["name"]) == done
    assert sorted(records) == sorted(SAMPLE)
    for record in records.values():
        assert record["traced"] and "real" in record, record
        assert not judge.has_failed(record) and not judge.differences(record), record
    assert "3 of 3 torchvision classifiers match" in output


@pytest.mark.parametrize("wrong", [{"macs": 7}, {"params": 7}, {"outputs": [[2, 1]]}])
def test_any_difference_from_the_real_run_is_a_failure(judge, wrong):
    real = {"params": 1, "macs": 2, "outputs": [[1, 2]]}
    record = {"traced": True, "exact": True, "real": real} | real
    assert not judge.has_failed(record)
    assert judge.has_failed(record | wrong)
