"""Holds the allocator to real traces, and its estimates to what nvidia-smi showed in fine-tunes.

Usage: python -m benchmarks.allocator FOLDER. `benchmarks.times` prints the same. Nothing is fitted.
"""

import csv
import sys
from itertools import pairwise
from pathlib import Path

import numpy

import fxsum
from fxsum.simulate.allocator import Allocator
from fxsum.simulate.memory import CONTEXT_BYTES

GIB = 2**30
CONFIGS = {
    "mistralai/Mistral-7B-v0.1": "Mistral-7B-v0.1.json",
    "mistralai/Mixtral-8x7B-Instruct-v0.1": "Mixtral-8x7B-v0.1.json",
    "meta-llama/Meta-Llama-3-8B": "Meta-Llama-3.1-8B.json",
}


def rows_of(path: Path) -> list[dict]:
    return list(csv.DictReader(path.read_text().splitlines()))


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


def fine_tune(folder: Path, row: dict) -> fxsum.Report:
    """Analyse a row of finetune_peaks.csv."""
    import peft

    changes = {"attn_implementation": "flash_attention_2", "use_cache": False}
    config = folder / "configs" / CONFIGS[row["model"]]
    model = fxsum.build(config, config=changes, infer_inputs=False).model
    if row["lora_r"]:
        adapters = peft.LoraConfig(
            r=int(row["lora_r"]),
            lora_dropout=float(row["lora_dropout"]),
            target_modules=row["lora_targets"].split(),
        )
        with fxsum.empty_weights():
            model = peft.get_peft_model(model, adapters)
    gpus, seq, batch = (int(row[name]) for name in ("gpus", "seq", "micro_batch"))
    options = {"devices": gpus, "sharding": "fsdp"} if gpus > 1 else {}
    if row["method"] == "qlora-nf4":
        options |= {"quantize": "nf4", "autocast": "bf16"}
    return fxsum.analyze(
        model, fxsum.Spec((batch, seq), "long", fill=1), mode="train", checkpointing=True,
        optimizer="adamw-foreach", framework="transformers", gpu="a100",
        fused_loss=row["kernels"].endswith("liger"), **options,
    )  # fmt: skip


def report(folder: Path) -> None:
    print(f"\n{'Allocator trace':<24}{'reserved':>16}{'replayed':>16}  other addresses")
    for row in rows_of(folder / "allocator" / "index.csv"):
        reserved, moved = replayed(folder / "allocator" / f"{row['trace']}.csv")
        print(f"{row['trace']:<24}{int(row['end_reserved']):16,}{reserved:16,}{moved:17}")
    print(f"\n{'Mistral 7B under Trainer, GiB':<32}allocated  peak  nvidia-smi  estimate   error")
    errors = []
    for row in rows_of(folder / "finetune_peaks.csv"):
        if (row["model"], row["kernels"]) == ("mistralai/Mistral-7B-v0.1", "stock"):
            found, shown = fine_tune(folder, row), float(row["nvidia_smi_gib"])
            estimate = found.estimate
            held = min(estimate.reserved_bytes + CONTEXT_BYTES, estimate.usable_bytes) / GIB
            title = f"{row['method']}, {row['gpus']} GPUs"
            peaks = f"{float(row['peak_allocated_gib']):9.1f}{found.training.peak_bytes / GIB:6.1f}"
            print(f"{title:<32}{peaks}{shown:12.1f}{held:10.1f}{held / shown - 1:+8.1%}")
            if row["gpus"] == "1":
                errors.append(abs(held / shown - 1))
    median = numpy.median(errors)
    print(f"nvidia-smi on one GPU: median {median:.1%}, worst {max(errors):.1%}, target 10%")


if __name__ == "__main__":
    report(Path(sys.argv[1]))
