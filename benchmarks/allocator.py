"""Holds the allocator to real traces, and its estimates to what nvidia-smi showed in fine-tunes.

Usage: python -m benchmarks.allocator FOLDER. `benchmarks.times` prints the same. Nothing is fitted.
"""

import sys
from itertools import pairwise
from pathlib import Path

from benchmarks.published_runs import fine_tune, mistral_rows, rows_of
from fxsum.simulate.allocator import Allocator
from fxsum.simulate.memory import CONTEXT_BYTES

GIB = 2**30


def replayed(path: Path) -> tuple[int, int]:
    """Return a trace's reserved bytes here, and how many of its blocks get another address."""
    rows = [(it["op"], int(it["addr"], 16) * 512, int(it["bytes"] or 0)) for it in rows_of(path)]
    allocator, addresses, moved = Allocator(), {}, 0
    # The state at the start: cut each segment at its live blocks, and free the gaps.
    live = {address: nbytes for op, address, nbytes in rows if op == "B"}
    allocator.segments = {address: nbytes for op, address, nbytes in rows if op == "S"}
    allocator.reserved_bytes = sum(allocator.segments.values())
    for start, size in allocator.segments.items():
        inside = [(at, at + nbytes) for at, nbytes in live.items() if start <= at < start + size]
        cuts = sorted({start, start + size, *(cut for block in inside for cut in block)})
        for address, end in pairwise(cuts):
            allocator.blocks[address] = end - address
            if address in live:
                addresses[address] = address
            else:
                allocator.free(address)
    for op, address, nbytes in rows:
        if op == "s":
            allocator.next_address = address  # which is CUDA's to choose
        elif op == "a":
            addresses[address] = allocator.allocate(nbytes)
            moved += addresses[address] != address
        elif op == "f":
            allocator.free(addresses.pop(address))
    return allocator.reserved_bytes, moved


def report(folder: Path) -> None:
    print(f"\n{'Allocator trace':<24}{'reserved':>16}{'replayed':>16}  other addresses")
    for row in rows_of(folder / "allocator" / "index.csv"):
        reserved, moved = replayed(folder / "allocator" / f"{row['trace']}.csv")
        print(f"{row['trace']:<24}{int(row['end_reserved']):16,}{reserved:16,}{moved:17}")
    print(f"\n{'Mistral 7B under Trainer, GiB':<30}allocated  peak  nvidia-smi  estimate   error")
    errors = []
    for row in mistral_rows(folder):
        found = fine_tune(folder / "configs" / "Mistral-7B-v0.1.json", row, gpu="a100")
        held, shown = (found.estimate.reserved_bytes + CONTEXT_BYTES) / GIB, row["nvidia_smi_gib"]
        title, error = f"{row['method']} on {row['gpus']}", held / float(shown) - 1
        peaks = f"{float(row['peak_allocated_gib']):9.1f}{found.training.peak_bytes / GIB:6.1f}"
        print(f"{title:<30}{peaks}{float(shown):12.1f}{held:10.1f}{error:+8.1%}")
        if row["gpus"] == "1":
            errors.append(abs(error))
    print(f"What nvidia-smi shows on one GPU: worst {max(errors):.1%}, target 10%")


if __name__ == "__main__":
    report(Path(sys.argv[1]))
