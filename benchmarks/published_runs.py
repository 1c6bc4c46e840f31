"""Traces the runs that others have timed on GPUs, and keeps each one's kernels for `times.py`."""

import csv
import pickle
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

import fxsum
from fxsum.report import measurements_of
from fxsum.simulate.fusion import work_of

NEW_TOKENS = 2048
QUANTIZE = {"BF16": None, "GPTQ-Int8": "int8", "GPTQ-Int4": "int4", "AWQ": "int4"}


class Run(NamedTuple):
    table: str
    model: str
    family: str
    gpu: str
    is_compiled: bool
    seconds: float
    passes: list  # of (how many times, Work)
    row: dict


def rows_of(path: Path) -> list[dict]:
    return list(csv.DictReader(path.read_text().splitlines()))


def family_of(model: str) -> str:
    """Return the first word of a timm name, without its version or its publisher's prefix."""
    name = re.sub(r"^(tf|dm|legacy|gluon)_", "", model)
    return re.match(r"[a-z]+?(?=v?\d|_|$)", name)[0]


@lru_cache(maxsize=2)
def timm_model(name: str, is_fused: bool):
    import timm

    timm.layers.set_fused_attn(is_fused)
    with fxsum.empty_weights():
        return timm.create_model(name)


@lru_cache(maxsize=8)
def timm_work(name: str, mode: str, layout: str, size: int, batch: int):
    model = timm_model(name, mode == "eval")  # the training runs are from before fused attention
    form = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    images = torch.empty(batch, 3, size, size, device="meta").to(memory_format=form)
    for weight in model.parameters():
        if weight.dim() == 4:
            weight.data = weight.data.to(memory_format=form)
    options = {"mode": "train", "optimizer": "sgd"} if mode == "train" else {}
    return work_of(measurements_of(fxsum.analyze(model, images, autocast="fp16", **options)))


def timm_runs(folder: Path, part: slice) -> Iterator[Run]:
    rows = rows_of(folder / "timm_times.csv")
    for name in sorted({row["model"] for row in rows})[part]:
        for row in sorted((row for row in rows if row["model"] == name), key=lambda r: r["mode"]):
            sizes = int(row["image_size"]), int(row["batch"])
            try:
                work = timm_work(name, row["mode"], row["layout"], *sizes)
            except (fxsum.FxsumError, RuntimeError) as error:
                print(f"{name} is left out: {str(error)[:80]}", file=sys.stderr)
                break
            is_compiled, seconds = row["execution"] == "compiled", float(row["ms"]) / 1000
            yield Run(
                "timm", name, family_of(name), row["gpu"], is_compiled, seconds, [(1, work)], row
            )


@lru_cache
def transformer_work(config: Path, mode: str, batch: int, seq: int):
    changes = {"attn_implementation": "eager"}
    if config.stem.startswith("bert"):
        head = "BertForPreTraining" if mode == "train" else "BertForSequenceClassification"
        changes["architectures"] = [head]
    model = fxsum.build(config, config=changes, infer_inputs=False).model
    ids = fxsum.Spec((batch, seq), "long", fill=1)
    return work_of(measurements_of(fxsum.analyze(model, ids, mode=mode)))


def transformer_runs(folder: Path) -> Iterator[Run]:
    for row in rows_of(folder / "transformer_times.csv"):
        name, sizes = row["model"], (int(row["batch"]), int(row["seq"]))
        work = transformer_work(folder / "configs" / f"{name}.json", row["mode"], *sizes)
        seconds = float(row["ms"]) / 1000
        yield Run("transformers", name, name, row["gpu"], False, seconds, [(1, work)], row)


@lru_cache
def generation_passes(config: Path, prompt: int, quantize: str | None, gpus: int):
    model, _, inputs = fxsum.build(config, seq=prompt)
    options = {"generate": NEW_TOKENS, "quantize": quantize}
    options |= {"tensor_parallel": gpus} if gpus > 1 else {}
    measurements = measurements_of(fxsum.analyze(model, kwargs=inputs, **options))
    return [(1, work_of(measurements)), *((step.share, step.work) for step in measurements.steps)]


def generation_runs(folder: Path) -> Iterator[Run]:
    for row in rows_of(folder / "qwen_generation.csv"):
        name, is_served, gpus = row["model"], row["engine"] == "vllm", int(row["gpus"])
        if is_served or (gpus, row["quantisation"]) == (1, "BF16"):
            config, quantize = folder / "configs" / f"{name}.json", QUANTIZE[row["quantisation"]]
            passes = generation_passes(config, int(row["prompt"]), quantize, gpus)
            seconds = NEW_TOKENS / float(row["tokens_per_second"])
            yield Run("generation", name, name, "a100", is_served, seconds, passes, row)


def runs_in(folder: Path, cache: Path, parts: int = 8) -> list[Run]:
    """Return all runs. Those of each part are traced once, and then read from `cache`."""
    cache.mkdir(parents=True, exist_ok=True)
    sources = {"transformers": transformer_runs(folder), "generation": generation_runs(folder)}
    sources |= {f"timm{at}": timm_runs(folder, slice(at, None, parts)) for at in range(parts)}
    runs = []
    for name, source in sources.items():
        path = cache / f"{name}.pickle"
        if not path.exists():
            print(f"Tracing {name}", file=sys.stderr)
            path.write_bytes(pickle.dumps(list(source)))
        runs += pickle.loads(path.read_bytes())
    return runs
