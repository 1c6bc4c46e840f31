"""Traces the runs that others have timed on GPUs, and keeps each one's kernels for `times.py`."""

import csv
import pickle
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import fxsum
from fxsum.report import measurements_of
from fxsum.simulate.passes import Pass, passes_of

NEW_TOKENS = 2048
QUANTIZE = {"BF16": None, "GPTQ-Int8": "int8", "GPTQ-Int4": "int4", "AWQ": "int4"}
MODELS_A_FAMILY = 6  # of timm's, which has 179 ViTs


class Run(NamedTuple):
    table: str
    family: str  # rows of one family are left out of a fit together
    gpu: str
    seconds: float
    passes: list[Pass]
    row: dict
    is_training: bool = False
    served_tokens: int = 0


def rows_of(path: Path) -> list[dict]:
    return list(csv.DictReader(path.read_text().splitlines()))


def passes_in(report: fxsum.Report) -> list[list[Pass]]:
    """Return the passes of a call, eager and compiled."""
    both = passes_of(measurements_of(report))
    return [[each for each in passes if each.repeats and each.kernels] for passes in both]


def traced(model, *inputs, **options) -> list[list[Pass]]:
    return passes_in(fxsum.analyze(model, *inputs, **options))


def family_of(model: str) -> str:
    """Return the first word of a timm name, without its version or its publisher's prefix."""
    name = re.sub(r"^(tf|dm|legacy|gluon)_", "", model)
    return re.match(r"[a-z]+?(?=v?\d|_|$)", name)[0]


def timm_sample(rows: list[dict]) -> list[str]:
    families = defaultdict(list)
    for name in sorted({row["model"] for row in rows}):
        families[family_of(name)].append(name)
    draw = random.Random(0).sample
    return [n for names in families.values() for n in draw(names, min(len(names), MODELS_A_FAMILY))]


@lru_cache(maxsize=3)
def timm_model(name: str, mode: str, gpu: str):
    """Build a model with the settings that its rows show, where the source does not state them.

    Inference ran with `--fast-norm`: without it, models whose norms get float16 come out 20% to
    90% too slow on both GPUs, and with it they are like the rest. The same holds for `--reparam`
    on the RTX 4090. The training runs are from before fused attention.
    """
    import timm.utils

    timm.layers.set_fused_attn(mode == "eval")
    timm.layers.set_fast_norm(mode == "eval")
    with fxsum.empty_weights():
        model = timm.create_model(name)
        return timm.utils.reparameterize_model(model.eval(), True) if gpu == "rtx4090" else model


@lru_cache(maxsize=8)
def timm_passes(name: str, mode: str, gpu: str, layout: str, size: int, batch: int):
    model = timm_model(name, mode, gpu)
    form = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    images = torch.empty(batch, 3, size, size, device="meta").to(memory_format=form)
    for weight in model.parameters():
        if weight.dim() == 4:
            weight.data = weight.data.to(memory_format=form)
    options = {"mode": "train", "optimizer": "sgd"} if mode == "train" else {}
    torch.set_float32_matmul_precision("high")
    try:
        return traced(model, images, autocast="fp16", **options)
    finally:
        torch.set_float32_matmul_precision("highest")


def timm_runs(folder: Path, part: slice) -> Iterator[Run]:
    rows = rows_of(folder / "timm_times.csv")
    for name in timm_sample(rows)[part]:
        for row in sorted(
            (row for row in rows if row["model"] == name), key=itemgetter("mode", "gpu")
        ):
            sizes = int(row["image_size"]), int(row["batch"])
            try:
                both = timm_passes(name, row["mode"], row["gpu"], row["layout"], *sizes)
            except (fxsum.FxsumError, RuntimeError) as error:
                print(f"{name} is left out: {str(error)[:80]}", file=sys.stderr)
                continue
            passes, seconds = both[row["execution"] == "compiled"], float(row["ms"]) / 1000
            is_training = row["mode"] == "train"
            yield Run("timm", family_of(name), row["gpu"], seconds, passes, row, is_training)


@lru_cache
def transformer_passes(config: Path, mode: str, batch: int, seq: int):
    changes = {"attn_implementation": "eager"}
    if config.stem.startswith("bert"):
        head = "BertForPreTraining" if mode == "train" else "BertForSequenceClassification"
        changes["architectures"] = [head]
    model = fxsum.build(config, config=changes, infer_inputs=False).model
    return traced(model, fxsum.Spec((batch, seq), "long", fill=1), mode=mode)[0]


def transformer_runs(folder: Path) -> Iterator[Run]:
    for row in rows_of(folder / "transformer_times.csv"):
        name, sizes = row["model"], (int(row["batch"]), int(row["seq"]))
        passes = transformer_passes(folder / "configs" / f"{name}.json", row["mode"], *sizes)
        seconds = float(row["ms"]) / 1000
        yield Run("transformers", name, row["gpu"], seconds, passes, row, row["mode"] == "train")


@lru_cache
def generation_passes(config: Path, prompt: int, quantize: str | None, gpus: int):
    model, _, inputs = fxsum.build(config, seq=prompt)
    options = {"generate": NEW_TOKENS, "quantize": quantize, "tensor_parallel": gpus}
    return traced(model, kwargs=inputs, **options)


def generation_runs(folder: Path) -> Iterator[Run]:
    """Of transformers' `generate` only short prompts: that release copied keys for each head."""
    for row in rows_of(folder / "qwen_generation.csv"):
        name, is_served, gpus = row["model"], row["engine"] == "vllm", int(row["gpus"])
        if is_served or (gpus, row["quantisation"], row["prompt"]) == (1, "BF16", "1"):
            config, quantize = folder / "configs" / f"{name}.json", QUANTIZE[row["quantisation"]]
            passes = generation_passes(config, int(row["prompt"]), quantize, gpus)[is_served]
            seconds, tokens = NEW_TOKENS / float(row["tokens_per_second"]), NEW_TOKENS * is_served
            yield Run("generation", name, "a100", seconds, passes, row, served_tokens=tokens)


class MptBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.first_norm, self.norm = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.qkv(self.first_norm(x)).chunk(3, -1)
        parts = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        attended = functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Mpt(nn.Module):
    """A GPT with learnt positions and a tied head, which returns its loss."""

    def __init__(self, sizes: dict, seq: int) -> None:
        super().__init__()
        width, heads, layers = (int(sizes[name]) for name in ("hidden", "heads", "layers"))
        self.tokens = nn.Embedding(int(sizes["vocab"]), width)
        self.positions, self.norm = nn.Embedding(seq, width), nn.LayerNorm(width)
        self.blocks = nn.Sequential(*(MptBlock(width, heads) for _ in range(layers)))

    def forward(self, ids):
        x = self.blocks(self.tokens(ids) + self.positions.weight)
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def mpt_runs(folder: Path) -> Iterator[Run]:
    sizes = {row["model"]: row for row in rows_of(folder / "models.csv")}
    for row in rows_of(folder / "train_runs.csv"):
        is_bfloat16 = "bf16" in row["precision"]
        if (
            row["source"] == "llm-foundry"
            and row["sharding"].endswith("full_shard")
            and is_bfloat16
        ):
            gpus, seq, batch = (int(row[name]) for name in ("gpus", "seq", "micro_batch"))
            repeats = int(row["global_batch"]) // (gpus * batch)
            with fxsum.empty_weights():
                model = Mpt(sizes[row["model"]], seq)
            passes, _ = traced(
                model, fxsum.Spec((batch, seq), "long"), mode="train", optimizer="adamw",
                autocast="bf16", devices=gpus, sharding="fsdp", accumulation=repeats,
                checkpointing=row["checkpointing"] == "full",
            )  # fmt: skip
            seconds = repeats * batch * seq / float(row["tokens_s_gpu"])
            yield Run("mpt", row["model"], row["gpu"], seconds, passes, row, is_training=True)


def mistral_rows(folder: Path) -> list[dict]:
    wanted = ["fms", "mistralai/Mistral-7B-v0.1", "stock"]
    rows = rows_of(folder / "finetune_peaks.csv")
    return [row for row in rows if [row["source"], row["model"], row["kernels"]] == wanted]


def fine_tune(config: Path, row: dict, **options) -> fxsum.Report:
    """Analyse a row of finetune_peaks.csv."""
    import peft

    changes = {"attn_implementation": "flash_attention_2", "use_cache": False}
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
    if gpus > 1:
        options |= {"devices": gpus, "sharding": "fsdp"}
    if row["method"] == "qlora-nf4":
        options |= {"quantize": "nf4", "autocast": "bf16"}
    return fxsum.analyze(
        model, fxsum.Spec((batch, seq), "long", fill=1), mode="train", checkpointing=True,
        optimizer="adamw-foreach", framework="transformers", **options,
    )  # fmt: skip


def mistral_runs(folder: Path) -> Iterator[Run]:
    for row in mistral_rows(folder):
        passes, _ = passes_in(fine_tune(folder / "configs" / "Mistral-7B-v0.1.json", row))
        seconds = int(row["micro_batch"]) * int(row["seq"]) / float(row["tokens_s_gpu"])
        yield Run("mistral", "mistral", row["gpu"], seconds, passes, row, is_training=True)


def runs_in(folder: Path, cache: Path, parts: int = 8) -> list[Run]:
    """Return all runs. Those of each part are traced once, and then read from `cache`."""
    cache.mkdir(parents=True, exist_ok=True)
    sources = {
        "mistral": mistral_runs,
        "mpt": mpt_runs,
        "transformers": transformer_runs,
        "generation": generation_runs,
        **{f"timm{at}": partial(timm_runs, part=slice(at, None, parts)) for at in range(parts)},
    }
    runs = []
    for name, source in sources.items():
        path = cache / f"{name}.pickle"
        if not path.exists():
            print(f"Tracing {name}", file=sys.stderr)
            path.write_bytes(pickle.dumps(list(source(folder))))
        runs += pickle.loads(path.read_bytes())
    return runs
