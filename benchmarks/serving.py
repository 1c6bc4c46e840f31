"""Prints how far `fxsum.serving` is from others' runs of vLLM and TensorRT-LLM.

    python -m benchmarks.serving FOLDER [--cache FOLDER]

It takes 4 minutes, and needs scipy.

The folder has `serving_capacity.csv` (vLLM's start-up logs, from llm-d and others),
`serving_latency.csv` (aiconfigurator's sample of real runs), `serving_throughput.csv`
(TensorRT-LLM's performance overview), and `model_index.csv`, which leads to `configs/` or to the
sizes in `models.csv`.

The pool's constants come from the logs of Llama 3.1 8B, so its rows are not counted. The engine's
overheads are fitted to a sample of vLLM's rows, each time without the model that is then checked.
"""

import argparse
import csv
import pickle
import warnings
from collections import defaultdict
from functools import cache
from itertools import chain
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
GUESS = Overheads(step=5e-4, sequence=2e-5, launch=5e-5)
ROUNDS = 10  # of each client's requests in a run: a guess, as the rows do not say
SAMPLED = 3  # one row in so many is fitted to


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
            errors[models.config_of(row)].append(error)
    return errors


def latency_runs(models: Models, rows: list[dict], cache_dtype: str | None) -> list[tuple]:
    """Pair vLLM's rows with deployments. `cache_dtype` is that of the quantised models.

    The rows do not state it. Those on B200s run more requests than a cache of 16 bits has room
    for, and those on H100s queue just where it is full, so the default follows the GPU.
    """

    @cache
    def deployed(model, gpu, precision, isl, osl, layout):
        is_fp8 = precision and (cache_dtype == "fp8" if cache_dtype else gpu == "b200")
        return models.deployed(
            {"model": model, "gpu": gpu}, layout, QUANTIZE.get(precision),
            seq=int(isl), generate=int(osl), cache_dtype="fp8" if is_fp8 else None,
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
    """Fit the overheads to TPOT, in a few steps. A measured TTFT includes the run's first burst."""

    def errors(scales: numpy.ndarray) -> numpy.ndarray:
        overheads = Overheads(*(scales * GUESS).tolist())
        return numpy.log(ratios(runs, overheads)[:, 0])

    scales = least_squares(
        errors, [1] * len(GUESS), bounds=(0, numpy.inf), diff_step=0.2, max_nfev=5,
        loss="cauchy", f_scale=0.1,
    ).x  # fmt: skip
    return Overheads(*(float(f"{value:.2g}") for value in scales * GUESS))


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


def show_line(name: str, errors: list[float], target: str = "") -> None:
    sizes = list(map(abs, errors))
    figures = f"{median(sizes):.1%} | {fmean(sizes):.1%} | {median(errors):+.1%}"
    print(f"| {name} | {len(errors)} | {figures} | {target} |", flush=True)


def show(title: str, errors: dict[str, list[float]], target: str = "") -> None:
    show_line(f"**{title}**", list(chain(*errors.values())), target)
    for name in sorted(errors):
        show_line(name.removesuffix(".json"), errors[name])


def show_capacity(models: Models, rows: list[dict]) -> None:
    rows = [row for row in rows if "3.1-8B" not in row["model"]]
    show("Requests that the pool holds", capacity_errors(models, rows), "median 2%, mean 6%")
    newest = capacity_errors(models, [row for row in rows if row["vllm"] == "0.19.0"])
    show_line("only vLLM 0.19", list(chain(*newest.values())))


def is_doubtful(row: dict) -> bool:
    """Tell the rows that others contradict. They are counted, and then left out of a second sum.

    Llama 8B's rows prefill up to twice as fast as TensorRT-LLM does at most on that GPU, and
    gpt-oss's with 512 clients have the TPOT of its rows with 4 to 64.
    """
    is_crowded = row["model"] == "gpt-oss-120b" and row["concurrency"] == "512"
    return is_crowded or row["model"] == "Llama-3.1-8B-Instruct-FP8"


@cache
def prefilling(deployment: Deployment) -> Deployment:
    settings = deployment.settings._replace(generate=1)
    return Deployment(deployment.decoder, deployment.layout, settings)


def burst_seconds(deployment: Deployment, row: dict) -> float:
    """Return the mean TTFT of a run's first round, in which all the clients send together."""
    clients = int(row["concurrency"])
    return (clients + 1) / 2 / prefilling(deployment).at(clients).tokens_per_second


def show_latency(runs: list[tuple]) -> Overheads:
    sample = [run for run in runs if not is_doubtful(run[0])][::SAMPLED]
    overall, tables = fitted(sample), defaultdict(lambda: defaultdict(list))
    with_burst = []
    for name in sorted({row["model"] for row, _ in runs}):
        own = [run for run in runs if run[0]["model"] == name]
        others = [run for run in sample if run[0]["model"] != name]
        overheads = fitted(others) if len(others) < len(sample) else overall
        for (row, deployment), (tpot, ttft) in zip(own, ratios(own, overheads) - 1, strict=True):
            kind = "experts" if deployment.decoder.experts else "dense"
            burst = 1000 * burst_seconds(deployment, row) / float(row["ttft_ms"])
            with_burst.append((ttft + 1) * (1 - 1 / ROUNDS) + burst / ROUNDS - 1)
            for table, error in (kind, tpot), ("ttft", ttft):
                tables[table][name].append(error)
                if not is_doubtful(row):
                    tables[table, "sound"][name].append(error)
    for table, title, target in (
        ("dense", "TPOT of dense models under vLLM", "mean 11%"),
        ("experts", "TPOT of mixtures of experts under vLLM", "mean 20%"),
        ("ttft", "TTFT under vLLM", ""),
    ):
        show(title, tables[table], target)
        show_line("without the doubtful rows", list(chain(*tables[table, "sound"].values())))
    show_line(f"if one round in {ROUNDS} were a burst", with_burst)
    return overall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the traced models")
    parser.add_argument("--cache-dtype", choices=("auto", "fp8"), help="of vLLM's quantised rows")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    models = Models(given.folder, given.cache)
    print("| | rows | median error | mean error | bias | target |\n|---|---:|---:|---:|---:|---|")
    show_capacity(models, rows_of(given.folder / "serving_capacity.csv"))
    rows = rows_of(given.folder / "serving_latency.csv")
    overheads = show_latency(latency_runs(models, rows, given.cache_dtype))
    rows = rows_of(given.folder / "serving_throughput.csv")
    show("Throughput under TensorRT-LLM", throughput_errors(models, rows))
    print(f"\nFitted to all models: {overheads}\nIn use: {OVERHEADS}")


if __name__ == "__main__":
    main()
