"""Time fxsum and its peers side by side on the models of tests/zoo.py.

    python -m benchmarks.speed [MODEL ...] [--tools TOOL ...] [--runs 3]

Each measurement is a fresh fork of a process that has imported every library. It runs the tool on a
tiny other model and builds the model. So "first" is a model's first call with imports warm, and
"again" the call after it. Times are by the clock, on one thread, the least of the runs.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import logging
import os
import re
import resource
import signal
import statistics
import time
import warnings
from functools import partial

import torch
import torchinfo
import torchlens
import torchview
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import fxsum
from tests import zoo

MOST_REAL_PARAMETERS = 200_000_000
SECONDS_ALLOWED = 120
MADV_POPULATE_WRITE = 23


def run_fxsum(model, args, kwargs):
    return str(fxsum.analyze(model, args=args, kwargs=kwargs))


def run_torchinfo(model, args, kwargs):
    # It takes tensors by position or by name but not both, and only measures the former.
    data = list(args) or kwargs
    return str(torchinfo.summary(model, input_data=data, verbose=0))


def run_flop_counter(model, args, kwargs):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(*args, **kwargs)
    return counter.get_table()


def run_torchview(model, args, kwargs):
    device = next(model.parameters()).device
    return torchview.draw_graph(model, list(args) or kwargs, device=device).visual_graph.source


def run_torchlens(model, args, kwargs):
    return str(torchlens.trace(model, list(args), kwargs))


TOOLS = {
    "fxsum": (run_fxsum, None),
    "torchinfo-meta": (run_torchinfo, "meta"),
    "torchinfo-cpu": (run_torchinfo, "cpu"),
    "FlopCounterMode": (run_flop_counter, "meta"),
    "torchview": (run_torchview, "meta"),
    "torchlens": (run_torchlens, "cpu"),
}


def inputs_for(device, args, kwargs):
    """A peer's inputs: on its device, with no mask (whose values meta lacks) and no bare number."""
    if device is None:
        return args, kwargs
    if device == "meta":
        kwargs = {name: value for name, value in kwargs.items() if name != "attention_mask"}
    args = [torch.tensor([each]) if isinstance(each, int) else each for each in args]
    return tree_map_only(torch.Tensor, lambda each: each.to(device), (args, kwargs))


def in_a_fork(work):
    """The json that `work` returns in a child process, or None if it fails."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        signal.alarm(SECONDS_ALLOWED * 6)
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_ALLOWED, SECONDS_ALLOWED))
        with contextlib.suppress(BaseException), open(os.devnull, "w") as null:
            os.dup2(null.fileno(), 1), os.dup2(null.fileno(), 2)
            os.write(writing, json.dumps(work()).encode())
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text) if text else None


def resident_mib(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def unshare_memory():
    """A fork copies each page at its first write, which a process of its own would not pay for."""
    with open("/proc/self/smaps") as smaps:
        regions = re.findall(r"(?ms)^(\w+)-(\w+) rw-p.*?^Anonymous: +(\d+)", smaps.read())
    for start, end, used in regions:
        address, size = int(start, 16), int(end, 16) - int(start, 16)
        if 2 * 1024 * int(used) > size:
            ctypes.CDLL(None).madvise(*map(ctypes.c_size_t, (address, size)), MADV_POPULATE_WRITE)


def measure(tool, name):
    run, device = TOOLS[tool]
    unshare_memory()
    warm_up(tool)
    before = resident_mib("VmRSS")
    model, args, kwargs = zoo.build(name, device=device or "meta")
    args, kwargs = inputs_for(device, args, kwargs)
    times = []
    for _ in range(2):
        start = time.perf_counter()
        run(model, args, kwargs)
        times.append(time.perf_counter() - start)
    return {"first": times[0], "again": times[1], "mib": resident_mib("VmHWM") - before}


def warm_up(tool):
    run, device = TOOLS[tool]
    layers = nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(2, 2)
    model = nn.Sequential(*layers).eval().to(device or "meta")
    run(model, *inputs_for(device, (torch.ones(1, 1, 1, 1),), {}))


def best_of(runs, tools, name):
    """Each tool's least figures, if it runs. The tools take turns, as a machine's speed drifts."""
    found = {tool: [] for tool in tools}
    for _ in range(runs):
        for tool, results in found.items():
            # One run is enough if it fails, or is so slow that noise does not matter.
            if not results or (results[0] and results[0]["first"] < 2):
                results.append(in_a_fork(partial(measure, tool, name)))
    return {
        tool: {key: min(each[key] for each in results) for key in results[0]}
        for tool, results in found.items()
        if all(results)
    }


def print_ratios(results, tools):
    print("\n| peer | models it runs | first call | least | repeated call | median added MiB |")
    print("|---|---|---|---|---|---|")
    for tool in tools:
        rows = [row for row in results.values() if row[tool]]
        if rows:
            first, again = (
                [row[tool][key] / row["fxsum"][key] for row in rows] for key in ("first", "again")
            )
            mib = statistics.median(row[tool]["mib"] for row in rows)
            mean = statistics.geometric_mean
            print(
                f"| {tool} | {len(rows)} | {mean(first):.1f}× | {min(first):.1f}× "
                f"| {mean(again):.1f}× | {mib:,.0f} |"
            )
    rows = [row for name, row in results.items() if name != "nn_lstm" and row.get("torchinfo-meta")]
    if ratios := [row["torchinfo-meta"]["first"] / row["fxsum"]["first"] for row in rows]:
        print(f"\nWithout nn_lstm, torchinfo on meta: {statistics.geometric_mean(ratios):.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=list(zoo.ZOO))
    parser.add_argument("--tools", nargs="+", default=list(TOOLS), choices=TOOLS)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    tools = list(dict.fromkeys(["fxsum", *options.tools]))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    # torchlens wraps torch's functions for the rest of a process, so it warms up in its forks.
    for tool in set(tools) - {"torchlens"}:
        warm_up(tool)
    print(f"| first call, ms | {' | '.join(tools)} |\n|{'---|' * (len(tools) + 1)}")
    results = {}
    for name in options.models:
        is_small = (
            sum(each.numel() for each in zoo.build(name)[0].parameters()) <= MOST_REAL_PARAMETERS
        )
        gc.collect()
        gc.freeze()  # or a collection in a fork would copy the whole heap
        able = [tool for tool in tools if is_small or TOOLS[tool][1] != "cpu"]
        row = results[name] = dict.fromkeys(tools) | best_of(options.runs, able, name)
        cells = [f"{1000 * each['first']:,.0f}" if each else "–" for each in row.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print_ratios(results, tools)


if __name__ == "__main__":
    main()
