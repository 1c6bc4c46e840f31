"""`Layouts`: the answer of `plan`, and its table."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fxsum._utils.units import format_bytes, format_count, format_seconds
from fxsum.errors import printable
from fxsum.plans.options import OPTIONS
from fxsum.report import measurements_of
from fxsum.studies.ways import Way
from fxsum.views.outline.cells import format_share
from fxsum.views.text.ways import spelt, text_table

_DAY_SECONDS, _HOUR_SECONDS = 86_400, 3_600


@dataclass(frozen=True, repr=False)
class Layouts:
    """The best layouts of a training step on some GPUs. Made by `plan`.

    `ways` are those that fit, the fastest first, each with its `options` and its `report`. If there
    is none, `fewest_gpus` is the first doubling of the GPUs on which one does, or None.
    """

    ways: tuple[Way, ...]
    considered: int
    fewest_gpus: int | None
    _question: Question = field(compare=False)

    def __repr__(self) -> str:
        return described(self, as_flags=False)


@dataclass(frozen=True)
class Question:
    """What was asked for."""

    gpu: str
    gpus: int
    global_batch: int
    tokens: int | None  # to train on
    price: float | None  # of a GPU for an hour
    on_more: Way | None = None  # the layout on the fewest GPUs


def _shown(layouts: Layouts) -> tuple[list[Way], int]:
    """Return the ways to show, and the GPUs that they are for."""
    asked = layouts._question
    if asked.on_more and layouts.fewest_gpus:
        return [asked.on_more], layouts.fewest_gpus
    return list(layouts.ways), asked.gpus


def records_of(layouts: Layouts) -> list[dict[str, Any]]:
    """Return each way's figures unrounded, with None for those that were not asked for."""
    asked, (ways, gpus), found = layouts._question, _shown(layouts), []
    for options, report in ways:
        whole, estimate = measurements_of(report), report.estimate
        assert estimate is not None and estimate.seconds
        each = (whole.tokens or 0) * options["context_parallel"] // options["batch"]
        rate = asked.global_batch * each / estimate.seconds
        seconds = asked.tokens / rate if asked.tokens and rate else None
        found.append(
            {
                "gpus": gpus,
                "memory_bytes": estimate.memory_bytes,
                "seconds": estimate.seconds,
                "mfu": estimate.mfu,
                "tokens_per_second": rate or None,
                "days": seconds and seconds / _DAY_SECONDS,
                "cost": seconds and asked.price and seconds / _HOUR_SECONDS * gpus * asked.price,
                "exact": report.exact,
                "options": options,
            }
        )
    return found


_COLUMNS: dict[str, tuple[str, Any]] = {
    "memory_bytes": ("Needs", format_bytes),
    "seconds": ("Step", format_seconds),
    "mfu": ("MFU", format_share),
    "tokens_per_second": ("Tokens/s", lambda rate: format_count(round(rate))),
    "days": ("Days", lambda days: f"{days:,.3g}" if days < 1000 else f"{days:,.0f}"),
    "cost": ("Cost", lambda cost: f"{cost:,.0f}" if cost >= 100 else f"{cost:.2f}"),
}


def rows_of(layouts: Layouts, as_flags: bool) -> list[list[str]]:
    """Return the table of ways, with its headings first. Options at their defaults are left out."""
    records = records_of(layouts)
    columns = [name for name in _COLUMNS if all(record[name] for record in records)]
    rows = [[*(_COLUMNS[name][0] for name in columns), "With"]]
    for record in records:
        options = record["options"]
        shown = {
            name: value
            for name, value in options.items()
            if name == "batch" or value != OPTIONS[name].default
        }
        if options["devices"] * options["context_parallel"] == 1:
            del shown["sharding"]
        words = spelt(shown, as_flags) + ("" if record["exact"] else " (not exact)")
        rows.append([*(_COLUMNS[name][1](record[name]) for name in columns), words])
    return rows


def verdict_of(layouts: Layouts) -> str:
    asked = layouts._question
    where = f"{asked.gpus:,} × {printable(asked.gpu)}"
    if layouts.ways:
        return f"The fastest of {layouts.considered:,} layouts on {where}, by estimate:"
    if layouts.fewest_gpus:
        fewest = f"{layouts.fewest_gpus:,}"
        return f"No layout fits on {where}. By doubling them, the fewest that do are {fewest}:"
    return (
        f"No layout fits on {where}, nor on more of them. Shorten the sequence, or enlarge the "
        "global batch so that more devices can share it."
    )


def described(layouts: Layouts, as_flags: bool) -> str:
    rows = rows_of(layouts, as_flags)
    return f"{verdict_of(layouts)}\n{text_table(rows) if rows[1:] else ''}".rstrip()
