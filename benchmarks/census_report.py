"""Reading the census's results, and judging them."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read_records(path: Path) -> dict[str, Record]:
    """The latest record of each model."""
    records = {}
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        try:
            record = json.loads(line)
        except json.JSONDecodeError:
            continue  # cut short when a run was stopped; the model is taken again
        records[record["name"]] = record
    return records


def uncounted(record: Record) -> list[str]:
    return [message for code, message in record.get("notes", ()) if "uncounted" in code]


def differences(record: Record) -> list[str]:
    """Where the trace and the real run part."""
    if "real" not in record:
        return []
    ours, real = record.get("cut_down", record), record["real"]
    found = [
        f"{key} {ours[key]}, real {real[key]}"
        for key in ("params", "macs")
        if ours[key] != real[key]
    ]
    # fxsum also lists the tensors inside a cache, so the real ones are a subsequence of its own.
    remaining = iter(ours["outputs"])
    if not all(shape in remaining for shape in real["outputs"]):
        found.append(f"outputs {ours['outputs'][:6]}, real {real['outputs'][:6]}")
    return found


def disagrees(record: Record) -> bool:
    """A report that says it is inexact has made no claim to the real run's numbers."""
    return bool(differences(record)) and record.get("cut_down", record)["exact"]


def misses_published(record: Record) -> bool:
    if "published" not in record:
        return False
    row = record["published"]
    # The table is rounded to 0.001 G, which for the smallest models is more than 1%.
    is_near = abs(record["macs"] - row["macs"]) <= max(0.01 * row["macs"], 500_000)
    return not is_near or row["params"] not in (
        record["params"],
        record["params"] - row["auxiliary"],
    )


def has_failed(record: Record) -> bool:
    return bool(
        not record["traced"]
        or uncounted(record)
        or disagrees(record)
        or misses_published(record)
        or "real_error" in record
    )


def _row(library: str, records: list[Record]) -> str:
    traced = [each for each in records if each["traced"]]
    compared = [each for each in traced if "real" in each]
    cells = (
        library,
        len(records),
        f"{len(traced)} ({len(traced) / len(records):.1%})",
        sum(each["exact"] for each in traced),
        sum(bool(uncounted(each)) for each in traced),
        len(compared),
        sum(not differences(each) for each in compared),
        sum(bool(differences(each)) and not disagrees(each) for each in compared),
        sum(disagrees(each) for each in compared),
        f"{statistics.median(each['seconds'] for each in traced):.2f}" if traced else "",
    )
    return f"| {' | '.join(map(str, cells))} |"


def print_report(records: list[Record], details: bool) -> None:
    libraries: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        libraries[record["name"].partition(":")[0]].append(record)
    print(
        "| Library | Models | Traced | Exact | With an uncounted operation | Run for real | Equal "
        "| Differs, marked inexact | Disagrees | Median seconds |"
    )
    print("|---|" + "--:|" * 9)
    for library, own in libraries.items():
        print(_row(library, own))
    if published := [each for each in records if "published" in each]:
        matching = sum(not misses_published(each) for each in published)
        print(f"\n{matching} of {len(published)} torchvision classifiers match its table.")
    if partly := sum("gets no" in "".join(each.get("cautions", ())) for each in records):
        print(f"{partly} models were traced without their image or sound input.")
    if cut_down := sum("cut_down" in each and "real" in each for each in records):
        print(f"{cut_down} of the real runs were of a cut-down config.")
    if completed := sum(bool(each.get("completed")) for each in records):
        print(f"{completed} classes of diffusers were given a config.")
    if "transformers" in libraries:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        names = {f"transformers:{name}" for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
        causal = [each for each in records if each["name"] in names]
        failed = [each["name"].partition(":")[2] for each in causal if not each["traced"]]
        print(
            f"{len(causal) - len(failed)} of {len(causal)} causal language models trace.", *failed
        )
    if details:
        for record in records:
            for remark in _remarks(record):
                print(f"{record['name']}: {remark}")


def _remarks(record: Record) -> list[str]:
    remarks = [f"uncounted: {each}" for each in uncounted(record)]
    kind = "disagrees" if disagrees(record) else "differs, marked inexact"
    remarks += [f"{kind}: {each}" for each in differences(record)]
    if misses_published(record):
        remarks.append(f"{record['params']} and {record['macs']}, published {record['published']}")
    return remarks + [f"{key}: {record[key]}" for key in ("error", "real_error") if key in record]
