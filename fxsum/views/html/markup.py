"""The pieces of HTML that the page and the notebook share."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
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
    """Return the totals, less those of `verdict_html`."""
    totals = facts.totals(replace(measurements, estimate=None), view.rounded)
    entries = [(fact.label, fact.text) for fact in totals]
    return _labelled([("Whole model", ""), *entries] if view.focus else entries)


def verdict_html(measurements: Measurements, view: View) -> str:
    """Return the fit and the times: the totals that only a report with a GPU has."""
    if measurements.estimate is None:
        return ""
    others = facts.totals(replace(measurements, estimate=None), view.rounded)
    totals = facts.totals(measurements, view.rounded)
    return _labelled((fact.label, fact.text) for fact in totals if fact not in others)


def notes_html(measurements: Measurements) -> str:
    brief, every = facts.remarks(measurements), facts.remarks(measurements, each=True)
    advice = facts.advice(measurements)
    if brief == every:
        return _labelled(brief + advice)
    summary = f"<summary>All {len(every):,} notes</summary>"
    return f"{_labelled(brief + advice)}<details>{summary}{_labelled(every)}</details>"
