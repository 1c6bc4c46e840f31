"""Run every architecture of torchvision, timm, transformers and diffusers, by name alone.

    python benchmarks/census.py run results.jsonl           # resumes where it stopped
    python benchmarks/census.py run results.jsonl --only '^transformers:' --redo failures
    python benchmarks/census.py report results.jsonl --details

Models run in forked workers with a cap on time and memory, so this needs Linux.
"""

from __future__ import annotations

import argparse
import gc
import json
import multiprocessing
import os
import re
import resource
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from census_configs import COMPLETIONS
from census_report import Record, has_failed, print_report, read_records

LIBRARIES = ("torchvision", "transformers", "diffusers", "timm")
# A fresh fork costs more than most traces, and an old worker hoards memory.
_MODELS_A_WORKER = 30


def names_in(library: str) -> list[str]:
    if library == "torchvision":
        import torchvision

        names = torchvision.models.list_models()
    elif library == "timm":
        import timm

        names = timm.list_models()
    elif library == "transformers":
        from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

        names = list(MODEL_MAPPING_NAMES)
    else:
        import diffusers

        classes = (getattr(diffusers, name, None) for name in dir(diffusers.models))
        names = [
            each.__name__
            for each in classes
            if isinstance(each, type) and diffusers.ModelMixin in each.__mro__[1:]
        ]
    return [f"{library}:{name}" for name in dict.fromkeys(names)]


def _described(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    if isinstance(value, dict):
        return {name: _described(each) for name, each in value.items()}
    return "x".join(map(str, value.shape)) if hasattr(value, "shape") else repr(value)


def _published(name: str, model: Any, report: Any) -> Record:
    """A torchvision classifier's row of the library's table, at the size that was traced."""
    import torchvision

    library, _, architecture = name.partition(":")
    models = torchvision.models
    if library != "torchvision" or architecture not in models.list_models(module=models):
        return {}
    side = report.inputs[0].shape[-1]
    rows = models.get_model_weights(architecture)
    row = next(each for each in [rows.DEFAULT, *rows] if each.transforms().crop_size[0] == side)
    heads = [each for each, _ in model.named_children() if each.lower().startswith("aux")]
    auxiliary = sum(report.modules[each].params for each in heads)
    return {
        "published": {
            "macs": round(row.meta["_ops"] * 1e9),
            "params": row.meta["num_params"],
            "auxiliary": auxiliary,
        }
    }


def _traced(name: str, **options: Any) -> tuple[Any, Any, Record]:
    import fxsum

    start = time.process_time()
    with warnings.catch_warnings(record=True) as cautions:
        warnings.simplefilter("always")
        built = fxsum.build(name, **options)
    middle = time.process_time()
    report = fxsum.analyze(built.model, args=built.args, kwargs=built.kwargs)
    record = {
        "traced": report.macs is not None,
        "class": type(built.model).__name__,
        "inputs": _described(built.kwargs or built.args),
        "cautions": [str(each.message) for each in cautions],
        "exact": report.exact,
        "notes": sorted({(note.code, note.message) for note in report.notes if note.inexact}),
        "params": report.params,
        "macs": report.macs,
        "outputs": [list(each.shape) for each in report.outputs],
        "build_seconds": round(middle - start, 2),
        "seconds": round(time.process_time() - middle, 2),
    }
    return built, report, record


def _error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def examine(name: str, most_params: float, most_macs: float) -> Iterator[Record]:
    """What is known of one model, in instalments: a real run may end the process."""
    from census_reference import real_model, real_run

    completion = COMPLETIONS.get(name.removeprefix("diffusers:"))
    try:
        built, report, record = _traced(name, config=completion)
    except Exception as error:
        yield {"error": _error(error)}
        return
    yield record | _published(name, built.model, report) | {"completed": bool(completion)}
    if not record["traced"]:
        return
    options: dict[str, Any] = {}
    if most_params and (record["params"] > most_params or record["macs"] > most_macs):
        for options in _smaller(name, built):
            options["config"] = (completion or {}) | options["config"]
            try:
                built, _, record = _traced(name, **options)
                break
            except Exception:
                continue  # not every config can be cut down
    if record["params"] > most_params or record["macs"] > most_macs:
        return
    if options:
        yield {"cut_down": {key: record[key] for key in ("params", "macs", "outputs", "exact")}}
    try:
        model = real_model(name, config=options.get("config", completion))
        yield {"real": real_run(model, built.args, built.kwargs)}
    except Exception as error:
        yield {"real_error": _error(error)}


def _smaller(name: str, built: Any) -> Iterator[dict[str, Any]]:
    """Options for `build` under which a model that is too large to run may be small enough."""
    if name.startswith("diffusers:"):
        yield _smaller_diffusion(built.model.config, built.kwargs)
    elif name.startswith("transformers:") and hasattr(built.model.config, "vocab_size"):
        yield from _smaller_language(built.model.config.to_dict())


def _smaller_diffusion(config: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    from fxsum import Spec

    depths = r"(num|n)_(single_|refiner_)?layers|depth|layers_per_block"
    fewer = {key: 1 for key in config if re.fullmatch(depths, key) and type(config[key]) is int}
    main, spec = next(iter(inputs.items()))
    if not isinstance(spec, Spec) or len(spec.shape) < 3:
        return {"config": fewer}
    shape = list(spec.shape)
    side = 32 if main == "sample" else 8
    for axis in (-2, -1) if len(shape) > 3 else (1,):
        shape[axis] = min(shape[axis], side if len(shape) > 3 else 64)
    return {"config": fewer, "kwargs": {main: Spec(shape, spec.dtype)}}


def _smaller_language(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    caps = {"num_hidden_layers": 4, "num_layers": 4, "n_layer": 4, "n_layers": 4}
    caps |= {"intermediate_size": 256, "moe_intermediate_size": 32, "ffn_dim": 256}
    smaller = {key: cap for key, cap in caps.items() if type(config.get(key)) is int}
    smaller = {key: min(cap, config[key]) for key, cap in smaller.items()}
    tokens = {key: 0 for key in ("pad_token_id", "bos_token_id", "eos_token_id") if config.get(key)}
    smaller |= tokens | {"vocab_size": 1024}
    widths = ("hidden_size", "num_attention_heads", "num_key_value_heads")
    if all(type(config.get(key)) is int for key in widths[:2]):
        fewer = {key: max(1, config[key] // 4) for key in widths if type(config.get(key)) is int}
        yield {"config": smaller | fewer, "seq": 16}
    yield {"config": smaller, "seq": 16}


def _work(names: list[str], options: argparse.Namespace, pipe: Any) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (int(options.memory * 2**30),) * 2)
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    for name in names:
        # Processor time, which a busy machine does not stretch. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, options.seconds)
        for instalment in examine(name, options.real_params, options.real_macs):
            pipe.send(instalment)
        pipe.send(None)
        gc.collect()


def in_worker(names: list[str], options: argparse.Namespace) -> Iterator[Record]:
    """A record for each name, up to and including the one that ends the worker."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(names, options, theirs), daemon=True)
    worker.start()
    theirs.close()
    try:
        for name in names:
            record: Record = {"name": name, "traced": False}
            try:
                while instalment := _received(ours, 5 * options.seconds):
                    record |= instalment
            except EOFError:
                stage = "real_error" if record["traced"] else "error"
                yield record | {stage: "Killed: over the cap on time or memory"}
                return
            yield record
    finally:
        worker.kill()
        worker.join()


def _received(pipe: Any, patience: float) -> Record | None:
    if not pipe.poll(patience):
        raise EOFError("the worker hangs")
    return pipe.recv()


def run(options: argparse.Namespace) -> None:
    # A few default configs name a backbone on the Hub. The census is of what needs no network.
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch

    from fxsum.loaders.libraries import quiet

    torch.set_num_threads(1)
    done = read_records(options.results)
    redo = {"none": lambda _: False, "failures": has_failed, "all": lambda _: True}[options.redo]
    with quiet():
        names = [name for library in options.library or LIBRARIES for name in names_in(library)]
        names = [name for name in names if re.search(options.only, name)][:: options.every]
        names = [name for name in names if name not in done or redo(done[name])]
        # Workers inherit what this imports on first use.
        list(examine("torchvision:squeezenet1_1", 1e9, 1e9))
        if any(name.startswith("transformers:") for name in names):
            list(examine("transformers:albert", 0, 0))
    gc.freeze()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    finished, start = 0, time.monotonic()
    while finished < len(names):
        for record in in_worker(names[finished : finished + _MODELS_A_WORKER], options):
            finished += 1
            with options.results.open("a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)
            outcome = "FAILED" if has_failed(record) else "ok"
            elapsed = time.monotonic() - start
            print(f"{finished}/{len(names)} {elapsed:.0f} s {record['name']} {outcome}", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("run", "report"))
    parser.add_argument("results", type=Path, help="a file of json lines, one for each model")
    parser.add_argument("--library", action="append", choices=LIBRARIES)
    parser.add_argument("--only", default="", help="a regular expression for the names")
    parser.add_argument("--every", type=int, default=1, help="take every nth name")
    parser.add_argument("--redo", choices=("none", "failures", "all"), default="none")
    parser.add_argument("--seconds", type=int, default=90, help="processor time for each model")
    parser.add_argument("--memory", type=float, default=11, help="address space, in GiB")
    parser.add_argument("--real-params", type=float, default=3e8, help="the most to run for real")
    parser.add_argument("--real-macs", type=float, default=3e10, help="likewise")
    parser.add_argument("--details", action="store_true", help="list each failure")
    options = parser.parse_args(argv)
    if options.action == "run":
        run(options)
    records = read_records(options.results).values()
    print_report(
        [each for each in records if re.search(options.only, each["name"])], options.details
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
