"""Ctrl-C at any moment reaches the caller, and leaves the process as it was."""

import gc
import random
import sys
import threading
import warnings
from contextlib import suppress

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import snapshot

C = torch._C


@pytest.fixture(autouse=True)
def no_collections():
    """One may start at any moment, and other libraries' finalizers would swallow an interrupt."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    yield
    gc.set_threshold(*thresholds)


def process_state():
    return (
        (gc.isenabled(), sys.getrecursionlimit(), list(warnings.filters)),
        (random.getstate(), random.random, torch.manual_seed, threading.Thread.start),
        torch.get_rng_state().tolist(),
        (C._len_torch_function_stack(), C._len_torch_dispatch_stack()),
        (C._is_torch_function_enabled(), C._get_graph_executor_optimize()),
        (str(C._dispatch_tls_local_include_set()), str(C._dispatch_tls_local_exclude_set())),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")),
        C._autograd._top_saved_tensors_default_hooks(True),
        len(nn.modules.module._global_parameter_registration_hooks),
    )


def run_until(moment, work):
    """Raise KeyboardInterrupt at one of the moments at which Python looks for signals.

    Those are the start of a Python function and the return of a builtin. Returns how many passed.
    """
    passed = 0

    def count(frame, event, argument):
        nonlocal passed
        # Closing a generator runs no instruction that looks for signals.
        is_closing = event == "call" and frame.f_code.co_flags & 0x20
        # Once torch.compile has run, each module has a finalizer of dynamo's, which we cannot help.
        is_spared = is_closing or "_dynamo" in frame.f_code.co_filename
        if event in ("call", "c_return") and not is_spared and argument is not sys.setprofile:
            passed += 1
            if passed == moment:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return passed


class Net(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        self.logged = y.sum().item()
        return y


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "train"}, {"mode": "train", "autocast": "float16", "optimizer": "adam"}],
    ids=["eval", "train", "autocast"],
)
def test_interrupts_at_random_moments(options):
    model = Net(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())

    def work():
        return fxsum.analyze(model, (2, 4), **options)

    expected, _ = work(), gc.collect()
    before, total = (process_state(), snapshot(model)), run_until(0, work)
    edges = [*range(1, 120), *range(total - 120, total)]  # where the state is set and put back
    for moment in [*edges, *random.Random(0).sample(range(1, total), 250)]:
        try:
            assert run_until(moment, work) < moment, f"the interrupt at {moment} was swallowed"
        except KeyboardInterrupt:
            assert (process_state(), snapshot(model)) == before, moment
        assert process_state() == before[0], moment
    gc.collect()
    assert process_state() == before[0]
    assert work() == expected


def test_interrupts_inside_empty_weights():
    def work():
        with fxsum.empty_weights():
            nn.Sequential(nn.Linear(4, 4), nn.Linear(256, 256))

    work()
    before, total = process_state(), run_until(0, work)
    edges = [*range(1, 120), *range(total - 120, total)]
    for moment in [*edges, *random.Random(0).sample(range(1, total), 400)]:
        with suppress(KeyboardInterrupt):
            assert run_until(moment, work) < moment, f"the interrupt at {moment} was swallowed"
        assert process_state() == before, moment
