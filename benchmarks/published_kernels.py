"""Reads the single kernels and collectives that others have timed, as runs of one pass."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.published_runs import Run, rows_of
from fxsum.dag import kernels
from fxsum.dag.kernels import Packing
from fxsum.simulate.passes import Pass

PACKINGS = {
    "bfloat16": None,
    "fp8": Packing("fp8", 1, "fp8"),
    "fp8_block": Packing("fp8", 1, "fp8"),
    "nvfp4": Packing("nvfp4", 9 / 16, "fp4"),
}


def run_of(table: str, family: object, row: dict, *run: kernels.Kernel) -> Run:
    passes = [Pass([(kernel, 1) for kernel in run])]
    return Run(table, str(family), row["gpu"], float(row["us"]) * 1e-6, passes, row)


def numbers(row: dict, names: str) -> list[int]:
    return [int(row[name]) for name in names.split()]


def products(folder: Path) -> Iterator[Run]:
    """Leave out `fp8_block`, which ran outside a CUDA graph and waited for Python."""
    for row in rows_of(folder / "kernels_gemm.csv"):
        if row["dtype"] != "fp8_block":
            m, n, k = numbers(row, "m n k")
            kernel = kernels.product(m, n, k, packing=PACKINGS[row["dtype"]])
            table = "product" if row["dtype"] == "bfloat16" else "quantised product"
            yield run_of(table, (n, k), row, kernel)


def attention(folder: Path) -> Iterator[Run]:
    for row in rows_of(folder / "kernels_attention.csv"):
        batch, new, cached = numbers(row, "batch new_tokens cached_tokens")
        heads, kv_heads, width = numbers(row, "heads kv_heads head_dim")
        sizes = {"heads": heads, "kv_heads": kv_heads, "key_width": width}
        kernel = kernels.attention(batch, new, new + cached, **sizes, cache_dtype=row["kv_dtype"])
        table = "attention" if row["kv_dtype"] == "bfloat16" else "fp8 attention"
        yield run_of(table, (heads, kv_heads, batch), row, kernel)


def experts(folder: Path) -> Iterator[Run]:
    """Take the rows whose routing is random, as the estimate's is, or visits every expert."""
    for row in rows_of(folder / "kernels_moe.csv"):
        tokens, hidden, ffn = numbers(row, "tokens hidden expert_ffn")
        count, top_k, tp, ep = numbers(row, "experts top_k tp ep")
        if tokens * top_k >= 4 * count if row["routing"] == "balanced" else ep == 1:
            sizes = {"experts": count, "top_k": top_k, "devices": ep}
            packing = PACKINGS[row["dtype"]]
            layer = kernels.expert_layer(tokens, hidden, ffn // tp, **sizes, packing=packing)
            yield run_of("experts", (hidden, ffn), row, *layer)


def collectives(folder: Path) -> Iterator[Run]:
    """Leave out eight L40S, whose host is broken, and vidur's rows that wait for Python."""
    for row in rows_of(folder / "collectives.csv"):
        devices, nbytes = numbers(row, "gpus bytes")
        local = int(row["gpus_per_node"] or devices)
        kind = "send" if row["op"] == "send_recv" else row["op"]
        is_launch_bound = row["source"] == "vidur" and kind != "send" and nbytes < 2**21
        has_other_network = local < devices and row["gpu"] == "a100"  # it reaches 8 GB/s
        if not ((row["gpu"], devices) == ("l40s", 8) or is_launch_bound or has_other_network):
            reach = devices if local == devices else devices * 8 // local
            is_direct = row["library"].startswith("vllm")
            kernel = kernels.collective(kind, nbytes, devices, reach, is_direct=is_direct)
            yield run_of("collective", nbytes.bit_length(), row, kernel)


def collectives_across_machines(folder: Path) -> Iterator[Run]:
    """The bandwidths are bus bandwidths, as the rows of one machine show."""
    kinds = {
        "AllReduce": "all_reduce",
        "AllGather": "all_gather",
        "ReduceScatter": "reduce_scatter",
    }
    for row in rows_of(folder / "collectives_multinode.csv"):
        kernel = kernels.collective(kinds[row["op"]], 2**28, int(row["gpus"]))
        microseconds = kernel.moved_bytes / float(row["gb_s"]) / 1000
        yield run_of("network", row["nodes"], row | {"gpu": "h100", "us": microseconds}, kernel)


def kernels_in(folder: Path) -> list[Run]:
    tables = products, attention, experts, collectives, collectives_across_machines
    return [run for table in tables for run in table(folder)]
