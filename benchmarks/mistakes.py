"""List the mistakes that fxsum finds in a seeded sample of the census's models, at a batch of 3.

    python benchmarks/mistakes.py --library timm --count 150

The last lines count the models, and give the share of a report's time that the rules take.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

from census import LIBRARIES, names_in
from census_configs import COMPLETIONS

import fxsum
from fxsum.assembly import notes
from fxsum.dag.records import MISTAKES
from fxsum.loaders.libraries import quiet

_BATCH = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=LIBRARIES, required=True)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", choices=("eval", "train"), default="eval")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with quiet():
        names = names_in(options.library)
    random.Random(options.seed).shuffle(names)
    rules, spent, shares, flagged = notes.mistakes_in, [0.0], [], 0

    def timed(*given: Any) -> Iterator[Any]:
        start = time.process_time()
        found = list(rules(*given))
        spent[0] = time.process_time() - start
        return iter(found)

    notes.mistakes_in = timed
    for name in names[: options.count]:
        try:
            with quiet():
                config = COMPLETIONS.get(name.removeprefix("diffusers:"))
                model, args, kwargs = fxsum.build(name, batch=_BATCH, config=config)
            start = time.process_time()
            report = fxsum.analyze(model, args=args, kwargs=kwargs, mode=options.mode)
        except fxsum.FxsumError:
            continue
        if report.macs is not None:
            shares.append(spent[0] / (time.process_time() - start))
            found = [note for note in report.notes if note.code in MISTAKES]
            flagged += bool(found)
            for note in found:
                print(name, note.code, note, flush=True)
    print(f"{len(shares)} models traced, {flagged} with a mistake")
    print(f"the rules' share: median {statistics.median(shares):.1%}, most {max(shares):.1%}")


if __name__ == "__main__":
    main()
