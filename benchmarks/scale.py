"""How fxsum's own time and memory grow: with layers, with training, at start-up and over calls.

python -m benchmarks.scale
"""

import gc
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from itertools import product

import torch
from torch import nn

import fxsum
from benchmarks.speed import in_a_fork, resident_mib
from tests import zoo

# At exit, dynamo imports tabulate if it is there, which only the speed benchmark needs.
RESNET = """
import sys; sys.modules["tabulate"] = None
import torch, {library}
from torch import nn
from benchmarks.resnet import resnet50
with torch.device("meta"):
    model = resnet50()
{library}.summary(model, {arguments})
"""
TORCHVISION = RESNET.replace("benchmarks.resnet", "torchvision.models")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(64), nn.Linear(64, 64)

    def forward(self, x):
        return x + self.linear(self.norm(x)).relu()


def seconds(work, runs=3):
    times = []
    for _ in range(runs):
        gc.collect()
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def layers(count, **options):
    with torch.device("meta"):
        model = nn.Sequential(*(Block() for _ in range(count)))

    def everything():
        report = fxsum.analyze(model, (8, 64), **options)
        return str(report), report.table(), report.diagram().pipe("svg")

    before = resident_mib("VmRSS")
    # Each size is timed over as long a stretch, or the short one would find the quieter moments.
    times = [seconds(everything, runs=1) for _ in range(20_000 // max(count, 1000))]
    return statistics.mean(times), resident_mib("VmHWM") - before


def long_loop():
    cell = nn.GRUCell(8, 8)

    def loop(x):
        state = None
        for _ in range(100_000):
            state = cell(x, state)
        return state

    before = resident_mib("VmRSS")
    return seconds(lambda: str(fxsum.analyze(loop, (1, 8))), 1), resident_mib("VmHWM") - before


def process_seconds(programs, runs=5):
    """The least for each program. They take turns, and have bytecode as installed packages do."""
    times = {label: [] for label in programs}
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    for _ in range(runs):
        for label, program in programs.items():
            start, command = time.perf_counter(), [sys.executable, "-c", program]
            subprocess.run(command, check=True, capture_output=True, env=environment)
            times[label].append(time.perf_counter() - start)
    return {label: min(each) for label, each in times.items()}


def growth_over_calls():
    model = nn.Sequential(*(Block() for _ in range(10)))
    sizes = []
    for calls in (100, 1000):
        for batch in range(calls):
            str(fxsum.analyze(model, (batch + 1, 64)))
        gc.collect()
        sizes.append(resident_mib("VmRSS"))
    return sizes[1] - sizes[0]


def main():
    torch.set_num_threads(1)
    layers(2)
    layers(2, mode="train")
    for mode, count in product(("eval", "train"), (1000, 10_000)):
        taken, mib = in_a_fork(partial(layers, count, mode=mode))
        print(f"{count:,} blocks, {mode}, with all three views: {taken:.2f} s, {mib:.0f} MiB")
    print("100,000 GRUCell steps: {:.1f} s, {:.0f} MiB".format(*in_a_fork(long_loop)))
    print(f"1,000 calls add {in_a_fork(growth_over_calls):.1f} MiB")

    model = zoo.build("llama3_70b")[0]
    training = {"mode": "train", "optimizer": "adamw"}
    for shape, options in (
        ((1, 128), {}),
        ((1, 8192), {}),
        ((64, 8192), {}),
        ((1, 8192), training),
        ((1, 8192), {"dtype": "bf16", "gpu": "h100"}),
        ((1, 8192), {"generate": 512}),
        ((1, 8192), {"generate": 512, "tensor_parallel": 4}),
        ((1, 8192), training | {"checkpointing": True, "devices": 64, "sharding": "fsdp"}),
    ):
        taken = seconds(lambda s=shape, o=options: str(fxsum.analyze(model, s, s, **o)))
        print(f"llama3_70b at {shape} {options or ''}: {taken:.2f} s")

    timed_import = "import torch, time; t = time.time(); import fxsum; print(time.time() - t)"
    taken = float(subprocess.check_output([sys.executable, "-c", timed_import]))
    print(f"import fxsum after torch: {1000 * taken:.0f} ms")
    programs = {"that imports torch": "import torch"}
    calls = {"fxsum": "(1, 3, 224, 224)", "torchinfo": "(1, 3, 224, 224), device='meta'"}
    for label, program in (("plain PyTorch", RESNET), ("torchvision", TORCHVISION)):
        for library, arguments in calls.items():
            text = program.format(library=library, arguments=arguments)
            programs[f"with {library} on ResNet-50 from {label}"] = text
    for label, taken in process_seconds(programs).items():
        print(f"a process {label}: {taken:.2f} s")


if __name__ == "__main__":
    main()
