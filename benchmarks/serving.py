"""Prints how far `fxsum.serving` is from others' runs of vLLM and TensorRT-LLM.

    python -m benchmarks.serving FOLDER [--cache FOLDER]

The folder has `serving_capacity.csv` (vLLM's start-up logs, from llm-d and others),
`serving_latency.csv` (aiconfigurator's sample of real runs), `serving_throughput.csv`
(TensorRT-LLM's performance overview), and `model_index.csv`, which leads to `configs/` or to the
sizes in `models.csv`.

The pool's constants come from the logs of Llama 3.1 8B, so its rows are not counted. The engine's
overheads are fitted to vLLM's dense rows, each time without the model that is then checked.
"""

import argparse
import csv
import pickle
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import fmean, median

import numpy
from scipy.optimize import least_squares

import fxsum
from fxsum.hardware.gpus import as_gpu
from fxsum.simulate.engine.clock import OVERHEADS, Overheads
from fxsum.simulate.engine.deployment import Deployment
from fxsum.simulate.engine.layout import Layout, fault_of
from fxsum.studies.serving.options import settings_of
from fxsum.studies.serving.tracing import traced

QUANTIZE = {"fp8": "fp8", "fp4": "nvfp4", "int4": "int4"}
NAMED_FORMATS = {"fp8": "fp8", "w8a8": "int8", "w4a16": "int4", "int4": "int4", "nvfp4": "nvfp4"}
# The rows of models.csv, as one of transformers' architectures.
SIZES = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "intermediate_size": "ffn",
    "vocab_size": "vocab",
}
ARCHITECTURES = {
    "CodeLlama-7b-hf": ("llama", {}),
    "Gemma-2-27b": ("gemma2", {"head_dim": 128}),
    "Gemma-3-12b-it": ("gemma3_text", {"sliding_window": 1024}),
    "Gemma-3-4b-it": ("gemma3_text", {"sliding_window": 1024}),
    "phi-2": ("phi", {}),
    "phi-4": ("llama", {"head_dim": 128}),
}
PROBES = Overheads(1e-3, 1e-6, 1e-5, 1e-2)  # about each overhead's size, for its slope


def rows_of(path: Path) -> list[dict]:
    return list(csv.DictReader(path.read_text().splitlines()))


class Models:
    """Traces each model once for each precision."""

    def __init__(self, folder: Path, kept: Path | None) -> None:
        self._folder, self._kept = folder, kept
        self._index = {row["model"]: row["config"] for row in rows_of(folder / "model_index.csv")}
        self._sizes = {row["model"]: row for row in rows_of(folder / "models.csv")}
        self._decoder = cache(self._traced)

    def config_of(self, row: dict) -> str:
        return Path(self._index.get(row["model"], "").removeprefix("models.csv:")).name

    def _built(self, config: str):
        if config in self._sizes:
            kind, more = ARCHITECTURES[config]
            sizes = {key: int(self._sizes[config][column]) for key, column in SIZES.items()}
            sizes.setdefault("head_dim", 256 if "gemma" in kind else None)
            sizes = {key: value for key, value in (sizes | more).items() if value}
            return fxsum.build(f"transformers:{kind}", config=sizes, infer_inputs=False).model
        return fxsum.build(self._folder / "configs" / config, infer_inputs=False).model

    def _traced(self, config: str, dtype: str | None, quantize: str | None):
        path = self._kept and self._kept / f"{config}-{dtype}-{quantize}.pickle"
        if path and path.exists():
            return pickle.loads(path.read_bytes())
        model = self._built(config)
        own = getattr(model.config, "quantization_config", None)
        # A row calls any checkpoint of four bits "fp4", and MXFP4 is gpt-oss's only form.
        keeps_own = own and (quantize != "nvfp4" or "mxfp4" in str(own))
        options = dtype and fxsum.spec.as_dtype(dtype, "dtype"), None if keeps_own else quantize
        decoder = traced(model, as_gpu("h100"), *options).decoder
        if path:
            path.write_bytes(pickle.dumps(decoder))
        return decoder

    def deployed(self, row: dict, layout: Layout, quantize=None, dtype=None, **options):
        """Return a row's deployment, or None if its model is unknown or its layout impossible."""
        if not (config := self.config_of(row)):
            return None
        decoder = self._decoder(config, dtype, quantize)
        options = {name: value for name, value in options.items() if value}
        options = {"gpu": as_gpu(row["gpu"]), "cache_dtype": decoder.dtype} | options
        if fault_of(decoder, layout):
            return None
        return Deployment(decoder, layout, settings_of(options))


def capacity_errors(models: Models, rows: list[dict]) -> dict[str, list[float]]:
    errors = defaultdict(list)
    for row in rows:
        if not row["max_concurrency"] or row["speculative"]:
            continue
        named = (NAMED_FORMATS[key] for key in NAMED_FORMATS if key in row["model"].lower())
        deployment = models.deployed(
            row,
            Layout(int(row["tp"]), pipeline_parallel=int(row["pp"] or 1)),
            next(named, "fp8" if row["quantization"] == "fp8" else None),
            "float32" if row["dtype"] == "float32" else None,
            seq=int(row["max_model_len"]) - 1,
            generate=1,
            cache_dtype="fp8" if row["kv_cache_dtype"] == "fp8" else None,
            memory_utilization=float(row["gpu_memory_utilization"]),
            max_batched_tokens=int(row["max_num_batched_tokens"] or 0),
            max_sequences=int(row["max_num_seqs"] or 0),
        )
        if deployment:
            error = deployment.pool.max_concurrency / float(row["max_concurrency"]) - 1
            errors[models.config_of(row), row["vllm"] == "0.19.0"].append(error)
    return errors


def latency_runs(models: Models, rows: list[dict], cache_dtype: str | None) -> list[tuple]:
    """Pair vLLM's rows with deployments. `cache_dtype` is that of the quantised models."""

    @cache
    def deployed(model, gpu, precision, isl, osl, layout):
        return models.deployed(
            {"model": model, "gpu": gpu}, layout, QUANTIZE.get(precision),
            seq=int(isl), generate=int(osl), cache_dtype=precision and cache_dtype,
        )  # fmt: skip

    runs = []
    for row in rows:
        if row["engine"] != "vllm" or not row["concurrency"]:
            continue
        tensor, spread = int(row["tp"]), int(row["moe_ep"])
        if row["attention_dp"] not in ("", "1") or spread * int(row["moe_tp"]) not in (1, tensor):
            continue  # the count of GPUs is in doubt
        keys = (row[key] for key in ("model", "gpu", "precision", "isl", "osl"))
        deployment = deployed(*keys, Layout(tensor, spread))
        if deployment and deployment.fits:
            runs.append((row, deployment))
    return runs


def ratios(runs: list[tuple], overheads: Overheads) -> numpy.ndarray:
    """Return each run's estimated TPOT and TTFT over the measured ones."""
    loads = ((row, each.at(int(row["concurrency"]), overheads)) for row, each in runs)
    return 1000 * numpy.array(
        [
            (load.tpot_seconds / float(row["tpot_ms"]), load.ttft_seconds / float(row["ttft_ms"]))
            for row, load in loads
        ]
    )


def fitted(runs: list[tuple]) -> Overheads:
    """Fit a step's overheads to TPOT and then a request's to TTFT. Both are nearly linear."""

    def fit(start: Overheads, names: tuple[str, ...], column: int) -> Overheads:
        base = ratios(runs, start)[:, column]
        probes = (start._replace(**{name: getattr(PROBES, name)}) for name in names)
        slopes = numpy.array([ratios(runs, probe)[:, column] - base for probe in probes])
        scales = least_squares(
            lambda scales: base + scales @ slopes - 1,
            [1] * len(names), bounds=(0, numpy.inf), loss="soft_l1", f_scale=0.05,
        ).x  # fmt: skip
        found = zip(names, scales, strict=True)
        return start._replace(**{n: float(f"{s * getattr(PROBES, n):.2g}") for n, s in found})

    return fit(fit(Overheads(0, 0, 0, 0), ("step", "kernel", "sequence"), 0), ("request",), 1)


def throughput_errors(models: Models, rows: list[dict]) -> dict[str, list[float]]:
    """TensorRT-LLM's checkpoints have an FP8 cache, and all its requests are queued at once."""
    errors = defaultdict(list)
    for row in rows:
        deployment = models.deployed(
            row, Layout(int(row["tp"])), QUANTIZE[row["precision"]],
            seq=int(row["isl"]), generate=int(row["osl"]), cache_dtype="fp8",
        )  # fmt: skip
        if deployment and deployment.fits:
            rate = deployment.at(int(row["requests"])).tokens_per_second
            errors[row["model"]].append(rate / float(row["output_tokens_s_total"]) - 1)
    return errors


def show(title: str, errors: dict[str, list[float]], target: str = "") -> None:
    def line(name: str, values: list[float], last: str) -> None:
        sizes = list(map(abs, values))
        figures = (
            f"{len(values)} | {median(sizes):.1%} | {fmean(sizes):.1%} | {median(values):+.1%}"
        )
        print(f"| {name} | {figures} | {last} |", flush=True)

    line(f"**{title}**", [error for values in errors.values() for error in values], target)
    for name, values in sorted(errors.items()):
        line(name.removesuffix(".json"), values, "")


def show_capacity(models: Models, rows: list[dict]) -> None:
    found = capacity_errors(models, rows)
    left_out = {key: errors for key, errors in found.items() if "3.1-8B" not in key[0]}
    for title, is_reference in ("vLLM 0.19", True), ("other versions", False):
        errors = {name: each for (name, flag), each in left_out.items() if flag == is_reference}
        show(f"Requests that the pool holds, {title}", errors, "median 2%, mean 6%")


def show_latency(runs: list[tuple]) -> Overheads:
    dense = [run for run in runs if not run[1].decoder.experts]
    overall, errors = fitted(dense), defaultdict(dict)
    for name in sorted({row["model"] for row, _ in runs}):
        own = [run for run in runs if run[0]["model"] == name]
        others = [run for run in dense if run[0]["model"] != name]
        is_dense = len(others) < len(dense)
        tpot, ttft = (ratios(own, fitted(others) if is_dense else overall) - 1).T.tolist()
        errors[is_dense][name], errors["ttft"][name] = tpot, ttft
    show("TPOT of dense models under vLLM", errors[True], "mean 11%")
    show("TPOT of mixtures of experts under vLLM", errors[False], "mean 20%")
    show("TTFT under vLLM", errors["ttft"])
    return overall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the traced models")
    parser.add_argument("--cache-dtype", help="of quantised models under vLLM, which is unstated")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    models = Models(given.folder, given.cache)
    print("| | rows | median error | mean error | bias | target |\n|---|---:|---:|---:|---:|---|")
    show_capacity(models, rows_of(given.folder / "serving_capacity.csv"))
    rows = rows_of(given.folder / "serving_latency.csv")
    overheads = show_latency(latency_runs(models, rows, given.cache_dtype))
    rows = rows_of(given.folder / "serving_throughput.csv")
    show("Throughput under TensorRT-LLM", throughput_errors(models, rows))
    print(f"\nFitted to all dense models: {overheads}\nIn use: {OVERHEADS}")


if __name__ == "__main__":
    main()
