"""The command's jobs. Each is a row of `JOBS`, and a module here with a function `run`."""

from __future__ import annotations

from typing import NamedTuple

from fxsum.cli.flags import (
    BUDGET_FLAGS,
    ENGINE_FLAGS,
    MODEL_FLAGS,
    OPTION_FLAGS,
    PRINT_FLAGS,
    VIEW_OPTIONS,
)


class Job(NamedTuple):
    arguments: str  # as its usage line shows them
    purpose: str
    flags: tuple[str, ...]  # the keys in `FLAGS` of those that it takes
    explained: tuple[str, ...]  # those that its help explains; it only lists the others
    examples: tuple[str, ...]
    saves: str = "txt, md or json"  # the suffixes of -o
    models: int | None = 1  # None for two or more


_REPORTS = "json, csv, md, tex, txt, html, dot, svg, png, pdf, graphml, pickle or trace.json"
_MEASURING = (*MODEL_FLAGS, *OPTION_FLAGS)
JOBS = {
    "summary": Job(
        "MODEL",
        "the layers, and what they cost",
        (
            *_MEASURING,
            "largest_batch",
            "fit",
            "watch",
            *PRINT_FLAGS,
            "plot",
            "table",
            *VIEW_OPTIONS,
            *BUDGET_FLAGS,
        ),
        ("inputs", "batch", "seq", "dtype", "mode", "gpu", "fit", "outputs", "depth"),
        (
            "models.py:Net -i 1x3x224x224 -o net.svg --style paper",
            "timm:convnext_tiny --batch 32 --train --optimizer adamw --gpu t4 --fit",
        ),
        _REPORTS,
    ),
    "check": Job(
        "MODEL",
        "its mistakes, and what it wastes",
        (*_MEASURING, "ignore", "watch", *PRINT_FLAGS, *BUDGET_FLAGS),
        ("inputs", "batch", "mode", "gpu", "ignore", "watch", "outputs"),
        ("models.py:Net -i 8x3x224x224 --train --gpu a100 --ignore discarded",),
    ),
    "profile": Job(
        "MODEL",
        "the times of a real run",
        (*_MEASURING, "watch", *PRINT_FLAGS, "plot", "table", *VIEW_OPTIONS),
        ("inputs", "batch", "dtype", "mode", "gpu", "outputs", "sort"),
        ("torchvision:resnet18 --batch 8 --sort measured_seconds",),
        _REPORTS,
    ),
    "diff": Job(
        "BEFORE AFTER",
        "what changed between two models",
        (*_MEASURING, *PRINT_FLAGS, "fold", "rounded", "width", *BUDGET_FLAGS, "max_growth"),
        ("outputs", "markdown", "max_growth", *BUDGET_FLAGS),
        (
            "torchvision:resnet18 torchvision:resnet34 --markdown",
            "base.json models.py:Net --max-growth memory=5% --strict",
        ),
        models=2,
    ),
    "compare": Job(
        "MODEL MODEL...",
        "a table with a row for each model",
        (*_MEASURING, *PRINT_FLAGS, "columns", *BUDGET_FLAGS),
        ("gpu", "columns", "outputs", "markdown"),
        ("torchvision:resnet50 timm:convnext_tiny --gpu a100 -o table.tex",),
        "txt, md, tex, csv or json",
        models=None,
    ),
    "plan": Job(
        "MODEL",
        "the fastest layouts for training on a cluster",
        (*_MEASURING, "gpus", "global_batch", "tokens", "price", *PRINT_FLAGS),
        ("gpu", "gpus", "seq", "global_batch", "tokens", "price", "framework", "outputs"),
        ("transformers:llama --gpu h100 --gpus 64 --seq 4k --global-batch 512 --tokens 2T",),
        "txt, md, csv or json",
    ),
    "serving": Job(
        "MODEL",
        "latency and throughput under an engine",
        (
            *("seq", "config", "trust_remote_code", "unpickle", "dtype", "quantize", "generate"),
            *("gpu", "devices", "tensor_parallel", "expert_parallel", "pipeline_parallel"),
            *ENGINE_FLAGS,
            "price",
            *PRINT_FLAGS,
        ),
        ("gpu", "seq", "generate", "quantize", "cache_dtype", "max_ttft", "max_tpot", "price"),
        (
            "hf:Qwen/Qwen3-32B --gpu h100 --seq 8k --generate 1k --price 2.5",
            "hf:openai/gpt-oss-120b --gpu b200 --seq 2k --generate 512 --max-tpot 20ms -o plot.png",
        ),
        "txt, md, csv or json, or the plot as pdf, svg or png",
    ),
}
