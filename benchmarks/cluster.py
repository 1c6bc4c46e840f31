"""Holds the figures of cluster layouts to published training runs.

Usage: python -m benchmarks.cluster FOLDER [simumax|sweep|runs]. FOLDER has train_runs.csv,
train_ultrascale.csv, models.csv, model_index.csv and configs/.
"""

import csv
import sys
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median

import numpy

import fxsum
from fxsum.hardware.gpus import GPUS
from fxsum.model.inputs import Arguments
from fxsum.plans.checking import checked
from fxsum.simulate.cluster.layouts import Layout
from fxsum.studies.trials import Job, Trials

GIB = 2**30
CLOCKS = [0.6, 0.63, 0.66, 0.69, 0.72, 0.75, 0.78, 0.81, 0.84]
# torchtitan's H100 has 96 GB of HBM2e. The playbook's cluster has EFA, whose latency is from its
# own table of collectives.
TITANS_H100 = replace(GPUS["h100"], name="h100-96gb", memory_gib=93.1, bandwidth_gb_s=2400)
PLAYBOOKS_H100 = replace(GPUS["h100"], network_microseconds=340)
B300 = replace(GPUS["b200"], name="b300", memory_gib=GPUS["gb300"].memory_gib)
DEEPSEEK_V2 = {
    "n_routed_experts": 160, "n_shared_experts": 2, "num_experts_per_tok": 6,
    "moe_intermediate_size": 1536, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "first_k_dense_replace": 1,
}  # fmt: skip


@cache
def rows_of(folder, name):
    return list(csv.DictReader((folder / name).read_text().splitlines()))


@cache
def model_named(folder, name, layers=""):
    """Build a row's model from its config or its sizes, in bfloat16 and not quantised."""
    index = {row["model"]: row["config"] for row in rows_of(folder, "model_index.csv")}
    source = index.get(name, f"models.csv:{name}")
    if not source.startswith("models.csv:"):
        config = {"quantization_config": None}
        return fxsum.build(folder / source, config=config, infer_inputs=False).model
    (row,) = (it for it in rows_of(folder, "models.csv") if it["model"] == source[11:])
    sizes = {
        "num_hidden_layers": layers or row["layers"], "hidden_size": row["hidden"],
        "num_attention_heads": row["heads"], "num_key_value_heads": row["kv_heads"],
        "intermediate_size": row["ffn"], "vocab_size": row["vocab"],
    }  # fmt: skip
    config = {key: int(size) for key, size in sizes.items()}
    config |= {"tie_word_embeddings": row["tied"] == "1", "dtype": "bfloat16"}
    kind, more = ("deepseek_v2", DEEPSEEK_V2) if "deepseek" in name else ("llama", {})
    return fxsum.build(f"transformers:{kind}", config=config | more, infer_inputs=False).model


def tokens(batch, seq):
    return {"input_ids": fxsum.Spec((batch, seq), "long")}


@cache
def replica_of(model, batch, seq, traced):
    """Trace what one replica runs, on a shortened model."""
    job = Job(model, Arguments((), tokens(batch, seq)), checked(dict(traced)))
    return Trials(lambda changes: job).replica({})


def laid_out(model, batch, seq, options):
    """Return a layout's needed bytes and seconds, by the arithmetic that `plan` ranks with."""
    stage = options["devices"] * options["tensor_parallel"] * options["context_parallel"]
    alone = {"pipeline_parallel": 1, "virtual_stages": 1, "accumulation": 1}
    for_experts = -(-options["expert_parallel"] * options["devices"] // stage)
    alone["devices"] = max(min(options["devices"], 2), for_experts)
    replica = replica_of(model, batch, seq, tuple((options | alone).items()))
    layout = Layout(replica, checked(options))
    peak = max(map(layout.peak_bytes, range(options["pipeline_parallel"])))
    return peak + replica.overhead_bytes, layout.seconds()


def options_of(row, framework, gpu):
    """Read a row's layout. Megatron-Bridge's `dp` leaves out some devices, so it is worked out."""
    counts = {name: int(row.get(name) or 1) for name in ("tp", "pp", "vp", "cp", "ep")}
    devices = int(row["gpus"]) // (counts["tp"] * counts["pp"] * counts["cp"])
    batch = int(row["micro_batch"] or 1)
    return batch, {
        "mode": "train", "framework": framework, "gpu": gpu, "devices": devices,
        "tensor_parallel": counts["tp"], "context_parallel": counts["cp"],
        "expert_parallel": counts["ep"], "pipeline_parallel": counts["pp"],
        "virtual_stages": counts["vp"],
        "accumulation": max(int(row["global_batch"]) // (devices * batch), 1),
    }  # fmt: skip


def spread(errors):
    sizes = numpy.abs(errors)
    return f"median {median(sizes):.1%}, most {max(sizes):.1%}, mean sign {numpy.mean(errors):+.1%}"


def simumax(folder):
    """The B200's sustained clock is fitted here, so each model is predicted from the other's."""
    peaks, speeds = [], defaultdict(list)
    for row in (row for row in rows_of(folder, "train_runs.csv") if row["source"] == "simumax"):
        batch, options = options_of(row, "megatron", "b200")
        model = model_named(folder, row["model"], row["layers"])
        inputs = tokens(batch, int(row["seq"]))
        report = fxsum.analyze(model, kwargs=inputs, sharding="zero1", **options)
        peaks.append(report.training.peak_bytes / GIB / float(row["peak_allocated_gib"]) - 1)
        gpus = (replace(GPUS["b200"], sustained_clock=clock) for clock in CLOCKS)
        seconds = numpy.array([report.on(gpu).estimate.seconds for gpu in gpus])
        speeds[row["model"]].append(float(row["step_s"]) / seconds - 1)
        speed = float(row["step_s"]) / report.estimate.seconds - 1
        print(f"  {row['note'][:48]:<50}peak {peaks[-1]:+6.1%}  speed {speed:+6.1%}")

    def best(rows):
        return numpy.abs(rows).mean(axis=0).argmin()

    left_out = []
    for model, rows in speeds.items():
        others = [row for other in speeds if other != model for row in speeds[other]]
        left_out += [row[best(others)] for row in rows]
    clock = CLOCKS[best([row for rows in speeds.values() for row in rows])]
    print(f"SimuMax, {len(peaks)} runs: peak {spread(peaks)}; speed {spread(left_out)}")
    print(f"  The B200's sustained clock that fits all is {clock}.")


def ranks(values):
    return numpy.argsort(numpy.argsort(values))


def sweep(folder):
    """Rank the layouts that ran, for each model and number of GPUs."""
    groups = defaultdict(list)
    for row in rows_of(folder, "train_ultrascale.csv"):
        if row["status"] == "ok" and row["tokens_s_gpu"]:
            batch, options = options_of(row, "megatron", PLAYBOOKS_H100)
            options["sharding"] = "zero1" if row["zero"] == "1" else "ddp"
            try:
                needed, seconds = laid_out(model_named(folder, row["model"]), batch, 4096, options)
            except fxsum.FxsumError:
                groups["refused"].append(row)
                continue
            fits = needed <= PLAYBOOKS_H100.memory_bytes
            groups[row["model"], int(row["gpus"])].append(
                (-seconds, fits, float(row["tokens_s_gpu"]))
            )
    refused, correlations, picks, unfit = len(groups.pop("refused", ())), [], [], 0
    for key, rows in sorted(groups.items()):
        unfit += sum(not fits for _, fits, _ in rows)
        if len(rows) >= 5:
            estimated, _, measured = zip(*rows, strict=True)
            correlations.append(numpy.corrcoef(ranks(estimated), ranks(measured))[0, 1])
            picks.append(max(rows, key=lambda it: (it[1], it[0]))[2] / max(measured))
            print(f"  {key}: {len(rows)} layouts, {correlations[-1]:.2f}, pick {picks[-1]:.0%}")
    print(
        f"Ultra-scale sweep, {len(picks)} groups of {sum(map(len, groups.values()))} runs: rank "
        f"correlation median {median(correlations):.2f}, least {min(correlations):.2f}; first pick "
        f"median {median(picks):.0%}, least {min(picks):.0%}; {unfit} said not to fit, "
        f"{refused} refused"
    )


def published_run(folder, row):
    """Return the share of memory that a run needs, and its speed's error.

    Where recomputation is not stated, it is the least that fits. Llama 3's own trainer is closest
    to Megatron, and its paper gives each chunk one layer.
    """
    is_llama3 = row["source"] == "llama3-paper"
    is_megatron = is_llama3 or ("megatron" in row["source"] and "fsdp" not in row["sharding"])
    gpu = (GPUS | {"h100-96gb-hbm2e-500w": TITANS_H100, "b300": B300})[row["gpu"]]
    batch, options = options_of(row, "megatron" if is_megatron else "torchtitan", gpu)
    options |= {"sharding": "zero1"} if is_megatron else {"compiled": row["compiled"] != "0"}
    if not row["vp"] and options["pipeline_parallel"] > 1:
        options["virtual_stages"] = 8 if is_llama3 else 2
    stated = {"none": [False], "full": [True], "selective-op": ["selective"]}
    for checkpointing in stated.get(row["checkpointing"], [False, "selective", True]):
        model, seq = model_named(folder, row["model"]), int(row["seq"])
        needed, seconds = laid_out(model, batch, seq, options | {"checkpointing": checkpointing})
        if needed <= gpu.memory_bytes:
            break
    rate = int(row["global_batch"]) * seq / seconds / int(row["gpus"])
    measured = float(row["tokens_s_gpu"] or 0)
    if is_llama3:  # the paper gives TFLOP/s, which are taken as MFU counts them
        config, weights = model.config, sum(it.numel() for it in model.parameters())
        attention = 12 * config.num_hidden_layers * config.hidden_size * seq
        measured = float(row["tflops_gpu"]) * 1e12 / (6 * weights + attention)
    error = rate / measured - 1 if measured else None
    return needed / gpu.memory_bytes, error if row["precision"].startswith("bf16") else None


def runs(folder):
    """Only runs in bfloat16 count for speed, as fxsum does not train in narrower formats."""
    for source in "torchtitan", "megatron-bridge", "llama3":
        rows = [
            row for row in rows_of(folder, "train_runs.csv") if row["source"].startswith(source)
        ]
        distinct = {
            tuple(list(row.values())[1:18]): row for row in rows if row["task"] == "pretrain"
        }
        results, skipped = [], 0
        for row in distinct.values():
            name = " ".join(
                f"{key}={row[key]}" for key in list(row)[1:18] if row[key] not in ("", "1")
            )
            try:
                results.append(published_run(folder, row))
            except fxsum.FxsumError as error:
                skipped += 1
                print(f"  left out: {name}: {str(error)[:120]}")
                continue
            if results[-1][0] > 1:
                print(f"  needs {results[-1][0]:.0%}: {name}")
        errors = [error for _, error in results if error is not None]
        print(
            f"{source}: {sum(share > 1 for share, _ in results)} of {len(results)} said not to "
            f"fit, {skipped} left out"
            + (f"; speed of {len(errors)}: {spread(errors)}" if errors else "")
        )


if __name__ == "__main__":
    for table in sys.argv[2:] or ("simumax", "sweep", "runs"):
        globals()[table](Path(sys.argv[1]))
