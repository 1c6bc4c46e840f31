"""Distributed wrappers and shards, against real process groups."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import fxsum
from fxsum import _torch
from tests.what_if import gloo_worker

ROOT = Path(__file__).parents[2]


def first_ranks_result(job, folder, ranks):
    command = [sys.executable, "-m", gloo_worker.__name__, job, str(folder), str(ranks)]
    with ExitStack() as stack:
        workers = []
        for rank in range(ranks):
            worker = subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, cwd=ROOT)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        printed = workers[0].communicate(timeout=120)[0]
    return json.loads(printed.splitlines()[-1])


def test_distributed_data_parallel(tmp_path):
    macs, still_trains = first_ranks_result("ddp", tmp_path, ranks=1)
    assert macs == 3 * 48
    assert still_trains


def test_shards_are_those_of_real_fsdp2(tmp_path):
    options = {"mode": "train", "optimizer": "adamw", "devices": 2, "sharding": "fsdp"}
    ours = fxsum.analyze(gloo_worker.make_model(), (3, 10), **options).training
    real = first_ranks_result("fsdp", tmp_path, ranks=2)
    assert [ours.param_bytes, ours.grad_bytes, ours.optimizer_bytes] == real


@pytest.mark.skipif(
    not _torch.has_kernel(torch.ops.c10d.allreduce_.default, "Meta"),
    reason="an older torch cannot give an in-place collective's shapes, and fxsum refuses it",
)
def test_no_collective_of_a_real_group_runs(tmp_path):
    assert first_ranks_result("alone", tmp_path, ranks=2) == 2 * 3 * 4 * 4
