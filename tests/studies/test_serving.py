"""`serving` and its command: loads, layouts, outputs and refusals."""

import csv
import json
from functools import cache
from itertools import pairwise

import pytest
from torch import nn

import fxsum
from fxsum.cli import main
from fxsum.hardware.gpus import as_gpu
from fxsum.studies.serving.options import checked
from fxsum.studies.serving.study import served
from fxsum.studies.serving.tracing import traced
from tests.dag.test_what_it_keeps import language_model

SMALL = ["transformers:llama", "--set", "num_hidden_layers=2"]
REQUEST = ["--gpu", "a100", "--seq", "1k", "--generate", "64"]


@cache
def llama_70b():
    sizes = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    model = language_model("llama", **sizes, vocab_size=128256, max_position_embeddings=2**17)
    return traced(model, as_gpu("h100"), None, "fp8")


def serve(**options):
    return served(llama_70b(), checked({"gpu": "h100", "seq": 1024, "generate": 1024} | options))


@pytest.mark.parametrize(
    ("seq", "devices", "clients", "milliseconds"),
    [(1024, 2, 16, 19.74), (1024, 4, 4, 11.78), (8192, 4, 64, 53.49), (8192, 8, 16, 15.85)],
)
def test_published_runs(seq, devices, clients, milliseconds):
    """vLLM's TPOT for Llama 3.1 70B in FP8 on H100s, from ai-dynamo/aiconfigurator at 095f58a."""
    load = serve(seq=seq, tensor_parallel=devices).at(clients)
    assert 1000 * load.tpot_seconds == pytest.approx(milliseconds, rel=0.12)


@pytest.mark.parametrize("layout", [{}, {"devices": 3}, {"pipeline_parallel": 3}])
def test_loads_obey_littles_law_and_grow(layout):
    found = serve(tensor_parallel=2, price=3.6, generate=100, **layout)
    loads = [found.at(clients) for clients in (1, 2, 7, 50, 300, 5000)]
    for load in loads:
        seconds = load.ttft_seconds + 99 * load.tpot_seconds
        assert load.tokens_per_second * seconds == pytest.approx(100 * load.concurrency)
        each_second = load.cost_per_million_tokens * load.tokens_per_second / 1e6
        assert each_second == pytest.approx(found.gpus / 1000)
    for fewer, more in pairwise(loads):
        assert more.tokens_per_second > 0.999 * fewer.tokens_per_second
        assert more.tpot_seconds > 0.999 * fewer.tpot_seconds


def test_replicas_share_the_clients():
    one, three = serve(tensor_parallel=2).at(10), serve(tensor_parallel=2, devices=3).at(30)
    assert three.tokens_per_second == pytest.approx(3 * one.tokens_per_second)
    assert three.tpot_seconds == pytest.approx(one.tpot_seconds)


def test_clients_past_the_pool_only_wait():
    found = serve(seq=16384, tensor_parallel=2)
    full, crowded = (found.at(round(times * found.max_concurrency)) for times in (2, 4))
    assert (full.bound, full.tpot_seconds) == ("pool", crowded.tpot_seconds)
    assert crowded.ttft_seconds > 2 * full.ttft_seconds > 20 * found.at(1).ttft_seconds


def test_what_bounds_a_row():
    assert serve(tensor_parallel=2).at(1).bound == "weights"
    assert serve(tensor_parallel=2, generate=1).at(4).bound == "prefill"
    assert serve(tensor_parallel=2, max_sequences=4).at(5).bound == "max sequences"
    assert serve(gpu="b200", seq=16, generate=2**15, tensor_parallel=2).at(40).bound == "cache"


@pytest.mark.parametrize(
    ("gpu", "tensor", "stages"), [("h200", 1, 1), ("a100-40gb", 4, 1), ("dgx-spark", 1, 1)]
)
def test_the_fewest_gpus_that_fit(gpu, tensor, stages):
    """The weights are 68 GiB, which two cards of 39.5 cannot hold in nine tenths with a step."""
    options = serve(gpu=gpu).options
    assert (options["tensor_parallel"], options["pipeline_parallel"]) == (tensor, stages)


def test_stages_follow_once_a_machine_is_full():
    card = fxsum.Gpu("card", 24, 900, 30, bfloat16_tflops=100, gpus_per_machine=2)
    found = serve(gpu=card)
    assert (found.fits, found.options["tensor_parallel"], found.gpus) == (True, 2, 4)


def test_layouts_are_ranked_within_the_limits():
    found = serve(max_tpot=0.015, max_ttft=1)
    within = [row for row in found.ranking if row["within_limits"]]
    assert {row["gpus"] for row in within} == {4, 8}  # two GPUs take 17 ms for one client
    assert found.options == within[0]["options"]
    assert within[0]["tokens_per_second_per_gpu"] > within[1]["tokens_per_second_per_gpu"]
    clients = within[0]["concurrency"]
    assert found.at(clients).tpot_seconds <= 0.015 < found.at(clients + 1).tpot_seconds
    assert len(found.plot().axes[0].lines) == len(found.ranking) + 1
    assert "No layout that was tried" in str(serve(max_tpot=1e-4))


def test_a_request_that_does_not_fit():
    found = serve(seq=2**20, tensor_parallel=2)
    assert not found.fits
    assert found.records() == []
    assert "does not fit on 2 × h100" in str(found)
    with pytest.raises(fxsum.FxsumError, match="its cache takes 160 GiB"):
        found.at(1)
    assert serve(tensor_parallel=1, gpu="l4").pool_bytes == 0


def test_the_flags_for_vllm():
    found = serve(gpu="a100", tensor_parallel=2, devices=2, cache_dtype="fp8")
    assert found.command == (
        "vllm serve MODEL --max-model-len 2048 --dtype bfloat16 --kv-cache-dtype fp8 "
        "--tensor-parallel-size 2 --data-parallel-size 2 --gpu-memory-utilization 0.9 "
        "--max-num-batched-tokens 2048 --max-num-seqs 256"
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seq": 0}, "seq=0 is no count"),
        ({"seq": 2**40}, "past the limit"),
        ({"gpu": None}, "needs gpu="),
        ({"memory_utilization": 90}, "at most 1"),
        ({"price": float("nan")}, "out of range"),
        ({"cache_dtype": "int3"}, "no dtype of a cache"),
        ({"max_sequences": 64, "max_batched_tokens": 32}, "each sequence needs a token"),
        ({"tensor_parallel": 3}, "cannot split 64 heads"),
        ({"pipeline_parallel": 81}, "more than the 80 layers"),
        ({"expert_parallel": 2}, "has no experts"),
        ({"tensor_paralel": 2}, "Did you mean 'tensor_parallel'"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(fxsum.FxsumError, match=words):
        serve(**options)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.Conv2d(3, 8, 3), "a prompt of 13 tokens fails"),
        (lambda: nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9)), "neither attention nor"),
        (lambda: language_model("llama").model, "no head"),
        (lambda: language_model("bert"), "returns no cache"),
        (lambda: fxsum.build("transformers:t5", infer_inputs=False).model, "has an encoder"),
    ],
)
def test_a_model_that_is_no_decoder(make, words):
    pytest.importorskip("transformers")
    with pytest.raises(fxsum.FxsumError, match=f"cannot be served, as .*{words}"):
        fxsum.serving(make(), gpu="h100", seq=8, generate=8)


def test_a_name_stays_text():
    name = "a|b\x1b*$x$"
    found = serve(gpu=fxsum.Gpu(name, 200, 900, 30, bfloat16_tflops=100))
    assert r"a|b\x1b*$x$" in str(found)
    assert r"a\|b\\x1b\*\$x\$" in found.markdown()


def test_the_command_and_its_files(tmp_path, capsys):
    pytest.importorskip("transformers")
    paths = {suffix: tmp_path / f"out.{suffix}" for suffix in ("csv", "md", "svg", "txt")}
    outputs = [word for path in paths.values() for word in ("-o", str(path))]
    assert main(["serving", *SMALL, *REQUEST, "--price", "2", "--json", *outputs]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["request_bytes"] == 1088 * 2 * 2 * 4096 * 2
    rows = list(csv.DictReader(paths["csv"].read_text().splitlines()))
    assert [float(row["tpot_seconds"]) for row in rows] == [
        r["tpot_seconds"] for r in data["loads"]
    ]
    assert "| Clients | TTFT | TPOT | Tokens/s | Cost/1M | Bound by |" in paths["md"].read_text(
        "utf-8"
    )
    assert "vllm serve MODEL" in paths["txt"].read_text("utf-8")
    assert "<svg" in paths["svg"].read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["serving", *SMALL, *REQUEST, "--max-tpot", "0.01ms"], 1, "No layout"),
        (
            ["serving", *SMALL, *REQUEST, "--memory-utilization", "0.01", "--devices", "1"],
            1,
            "not fit",
        ),
        (["serving", *SMALL, *REQUEST[:4]], 2, "needs --generate"),
        (["serving", *SMALL, *REQUEST, "--max-ttft", "soon"], 2, "not a time"),
        (["serving", *SMALL, *REQUEST, "-o", "x.html"], 2, "cannot be saved"),
        ([*SMALL, "--seq", "8", "--generate", "2"], 0, "fxsum serving"),
    ],
)
def test_the_commands_status(words, status, said, capsys):
    pytest.importorskip("transformers")
    assert main(words) == status
    assert said in " ".join("".join(capsys.readouterr()).split())
