"""`generation.peak_bytes` against the peaks that the Qwen team measured on one A100.

Usage: python benchmarks/generation_peaks.py FOLDER, which holds qwen_generation.csv and configs/.
"""

import csv
import sys
from pathlib import Path
from statistics import median

import fxsum

NEW_TOKENS = 2048
QUANTIZE = {"BF16": None, "AWQ": "int4"}


def main(folder: Path) -> None:
    errors: dict[str, list[float]] = {name: [] for name in QUANTIZE}
    for row in csv.DictReader((folder / "qwen_generation.csv").read_text().splitlines()):
        if (row["engine"], row["gpus"]) != ("transformers", "1") or row[
            "quantisation"
        ] not in errors:
            continue
        config = folder / "configs" / f"{row['model']}.json"
        model, _, inputs = fxsum.build(config, seq=int(row["prompt"]))
        quantize = QUANTIZE[row["quantisation"]]
        report = fxsum.analyze(model, kwargs=inputs, generate=NEW_TOKENS, quantize=quantize)
        ours, theirs = report.generation.peak_bytes / 2**30, float(row["peak_gib"])
        errors[row["quantisation"]].append(abs(ours / theirs - 1))
        print(
            f"{row['model']:<14}{row['quantisation']:<6}{row['prompt']:>6}{ours:8.2f}{theirs:8.2f}"
        )
    for name, found in (errors | {"both": [*errors["BF16"], *errors["AWQ"]]}).items():
        print(
            f"{name}: {len(found)} peaks, median error {median(found):.2%}, worst {max(found):.0%}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
