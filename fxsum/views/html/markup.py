"""The pieces of HTML that the page and the notebook share."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from html import escape
from importlib.resources import files

from fxsum.dag.measurements import Measurements
from fxsum.errors import printable
from fxsum.views.options import View
from fxsum.views.outline import facts


@cache
def asset(name: str) -> str:
    return files("fxsum.views.html").joinpath("assets").joinpath(name).read_text(encoding="utf-8")


def heading_html(measurements: Measurements) -> str:
    name = escape(printable(measurements.name))
    setting = escape(", ".join(facts.setting_phrases(measurements)))
    warning = facts.warning(measurements)
    return f'<div class="fxsum-heading"><b>{name}</b> <span>{setting}</span></div>' + (
        f'<div class="fxsum-warning">{warning}</div>' if warning else ""
    )


def _labelled(entries: Iterable[tuple[str, str]]) -> str:
    items = "".join(f"<b>{label}</b><span>{escape(text)}</span>" for label, text in entries)
    return f'<div class="fxsum-facts">{items}</div>' if items else ""


def facts_html(measurements: Measurements, view: View) -> str:
    entries = [(fact.label, fact.text) for fact in facts.totals(measurements, view.rounded)]
    return _labelled([("Whole model", ""), *entries] if view.focus else entries)


def notes_html(measurements: Measurements) -> str:
    brief, every = facts.remarks(measurements), facts.remarks(measurements, each=True)
    if brief == every:
        return _labelled(brief)
    summary = f"<summary>All {len(every):,} notes</summary>"
    return f"{_labelled(brief)}<details>{summary}{_labelled(every)}</details>"
