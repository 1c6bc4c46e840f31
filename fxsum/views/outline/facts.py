"""The heading over a view, and the totals and notes under it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Note
from fxsum.errors import printable
from fxsum.views.outline.cells import format_figure

_INPUTS_LISTED = 6


class Fact(NamedTuple):
    """A labelled line, made of phrases that each stay whole when it wraps."""

    label: str
    phrases: list[str]

    @property
    def text(self) -> str:
        return ", ".join(self.phrases)


def setting_phrases(measurements: Measurements) -> list[str]:
    """The inputs and the options that the figures hold for."""
    if not measurements.traced:
        return ["no input"]
    settings = measurements.settings
    inputs = [
        node for node in measurements.inputs if not (settings["context"] and node["is_cache"])
    ]
    phrases = [
        f"{printable(node['name'])} {node['outputs'][0]}" for node in inputs[:_INPUTS_LISTED]
    ]
    if len(inputs) > _INPUTS_LISTED:
        phrases.append(f"{len(inputs) - _INPUTS_LISTED} more inputs")
    phrases.append(f"{settings['mode']} mode")
    if settings["dtype"]:
        phrases.append(f"as {settings['dtype']}")
    if settings["autocast"]:
        phrases.append(f"autocast to {settings['autocast']}")
    if settings["context"]:
        phrases.append(f"after {settings['context']:,} cached tokens")
    return phrases


def is_partial(measurements: Measurements) -> bool:
    return any(note.code == "partial" for note in measurements.notes)


def warning(measurements: Measurements) -> str:
    """Why the figures cannot be taken as they stand, if they cannot."""
    if is_partial(measurements):
        return "Partial: forward failed, and the figures cover what ran before that."
    return (
        "" if measurements.exact else "Not exact: the report's notes say what can change a figure."
    )


def remarks(measurements: Measurements, *, each: bool = False) -> list[tuple[str, str]]:
    """The notes as labels and texts, inexact ones first. Unless `each`, a code has one entry."""
    groups: dict[object, list[Note]] = defaultdict(list)
    for at, note in enumerate(sorted(measurements.notes, key=lambda note: not note.inexact)):
        if note.code != "partial":  # the warning says it
            groups[at if each else (note.code, note.inexact)].append(note)
    found = []
    for first, *rest in groups.values():
        text = str(first)
        if rest:
            text = f"({len(rest) + 1:,} alike) {text}"
        found.append(("Inexact" if first.inexact else "Note", printable(" ".join(text.split()))))
    return found


def totals(measurements: Measurements, rounded: bool = True) -> list[Fact]:
    """The totals that apply to a report, and no others."""

    def count(number: int) -> str:
        return format_figure("count", number, rounded)

    def size(number: int) -> str:
        return format_figure("_bytes", number, rounded) + ("" if rounded else " B")

    def sizes(named: Iterable[tuple[str, int]]) -> list[str]:
        return [f"{name} {size(number)}" for name, number in named if number]

    whole, peak, training = measurements.totals, measurements.peak, measurements.training
    params = [f"{whole.params:,}"]
    if whole.params:
        words = {whole.params: "all", 0: "none"}
        params.append(
            f"{words.get(whole.trainable_params, f'{whole.trainable_params:,}')} trainable"
        )
    if measurements.inactive_params:
        params.append(f"{count(measurements.active_params)} active for each token")
    facts = [Fact("Parameters", params)]

    if measurements.traced:
        compute = [f"{count(whole.macs)} MACs", f"{count(whole.flops)} FLOPs"]
        if measurements.flops_per_token is not None:
            compute.append(f"{count(measurements.flops_per_token)} FLOPs for each token")
        facts.append(Fact("Compute", compute))

    by_dtype = measurements.param_bytes_by_dtype.items()
    memory = sizes((f"{dtype} weights", number) for dtype, number in by_dtype)
    memory += sizes([("buffers", measurements.buffer_bytes), ("cache", measurements.cache_bytes)])
    memory += [f"{phrase} in all" for phrase in sizes([("activations", whole.activation_bytes)])]
    facts.append(Fact("Memory", memory))

    if peak is not None:
        held = ("weights", "buffers", "inputs", "activations", "cache")
        makeup = sizes((name, getattr(peak, name)) for name in held)
        place = f" in {printable(peak.module)}" if peak.module else ""
        if makeup:
            makeup[0] = f"{size(peak.total)}{place}: {makeup[0]}"
        facts.append(Fact("Forward peak" if training else "Peak", makeup))

    if training is not None:
        settings = measurements.settings
        backward = [
            f"{count(training.backward_macs)} MACs",
            f"{count(training.backward_flops)} FLOPs",
        ]
        step = [f"peak {size(training.peak_bytes)}"]
        step += sizes(
            [
                ("weights", training.param_bytes),
                ("gradients", training.grad_bytes),
                (
                    f"{printable(settings['optimizer'] or 'optimizer')} state",
                    training.optimizer_bytes,
                ),
                ("saved for backward", training.saved_bytes),
            ]
        )
        if settings["devices"] > 1:
            sharding = f" with {settings['sharding']}" if settings["sharding"] else ""
            step[0] = f"estimate for one of {settings['devices']} devices{sharding}: {step[0]}"
        facts += [Fact("Backward", backward), Fact("Training step", step)]
    return [fact for fact in facts if fact.phrases]
