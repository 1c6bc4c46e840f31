"""The heading over a view, and the totals and notes under it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fxsum._utils.units import format_rate, format_seconds
from fxsum.checks.waste import waste_in
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import MISTAKES, STEP_KINDS, Estimate, Generation, Note, Training
from fxsum.errors import either, printable
from fxsum.plans.mesh import Mesh
from fxsum.plans.plan import is_fused
from fxsum.simulate.memory import CONTEXT_BYTES
from fxsum.views.outline.cells import format_figure, format_share
from fxsum.views.outline.devices import cause_phrases, layout_phrases, moved_bytes, stage_phrases

_NEAR_THE_LIMIT = 0.05  # of the GPU's memory
_INPUTS_LISTED = 6
PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
}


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
    return phrases + option_phrases(measurements)


def option_phrases(measurements: Measurements) -> list[str]:
    """The mode, and each other option that was used."""
    settings = measurements.settings
    phrases = [f"{settings['mode']} mode"]
    if settings["framework"] != "torch":
        phrases.append(f"as {printable(settings['framework'])} trains")
    if settings["dtype"]:
        phrases.append(f"as {settings['dtype']}")
    if settings["autocast"]:
        phrases.append(f"autocast to {settings['autocast']}")
    if settings["quantize"]:
        phrases.append(f"quantised to {settings['quantize']}")
    if settings["generate"]:
        phrases.append(f"the prefill for {settings['generate']:,} new tokens")
    if settings["lora"]:
        phrases.append(f"LoRA of rank {settings['lora']}")
    if settings["checkpointing"]:
        is_selective = settings["checkpointing"] == "selective"
        phrases.append("selective checkpointing" if is_selective else "checkpointing")
    if settings["fused_loss"]:
        phrases.append("fused loss")
    if settings["compiled"]:
        phrases.append("compiled")
    if settings["accumulation"] > 1:
        phrases.append(f"accumulation over {settings['accumulation']:,} micro-batches")
    phrases += layout_phrases(measurements)
    if settings["gpu"]:
        phrases.append(f"on {printable(settings['gpu'])}")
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
    """The notes as labels and texts: mistakes, then inexact ones, then the others.

    Unless `each`, a code has one entry, and a mistake one for each line.
    """
    groups: dict[object, list[Note]] = defaultdict(list)
    notes = sorted(
        measurements.notes, key=lambda note: (note.code not in MISTAKES, not note.inexact)
    )
    for at, note in enumerate(notes):
        if note.code != "partial":  # the warning says it
            groups[at if each else (note.code, note.inexact, note.source)].append(note)
    found = []
    for first, *rest in groups.values():
        text = str(first)
        if rest:
            text = f"({len(rest) + 1:,} alike) {text}"
        label = "Mistake" if first.code in MISTAKES else "Inexact" if first.inexact else "Note"
        found.append((label, printable(" ".join(text.split()))))
    return found


def advice(measurements: Measurements) -> list[tuple[str, str]]:
    """The one entry that names the kinds of waste, if there is any. It prices none."""
    codes = [code for code, found in waste_in(measurements).items() if next(found, None)]
    where = either("report.advice", "fxsum check")
    return [("Advice", f"{', '.join(codes)}; {where} has the details.")] if codes else []


@dataclass(frozen=True)
class _Figures:
    """Writes numbers, rounded or with every digit."""

    rounded: bool

    def count(self, number: int) -> str:
        return format_figure("count", number, self.rounded)

    def size(self, number: int) -> str:
        return format_figure("_bytes", number, self.rounded) + ("" if self.rounded else " B")

    def sizes(self, named: Iterable[tuple[str, int]]) -> list[str]:
        return [f"{name} {self.size(number)}" for name, number in named if number]


def _step_facts(measurements: Measurements, step: Training, figures: _Figures) -> Iterator[Fact]:
    settings, peak = measurements.settings, step.peak
    yield Fact("Loss", [printable(step.loss)] if step.loss else [])
    work = [
        f"{figures.count(step.backward_macs)} MACs",
        f"{figures.count(step.backward_flops)} FLOPs",
    ]
    kept = [("saved for it", step.saved_bytes), ("gradients", step.grad_bytes)]
    yield Fact("Backward", work + figures.sizes(kept))
    name = printable(settings["optimizer"] or "")
    state = figures.sizes([(f"{name} state".lstrip(), step.optimizer_bytes)])
    yield Fact("Optimizer", state or ([name] if name else []))
    parts = [f"peak {figures.size(step.peak_bytes)}"]
    if peak is None:
        parts += figures.sizes([("weights", step.param_bytes)])
    elif peak.total:
        place = f" at {printable(peak.module)}" if peak.module else ""
        first, *rest = figures.sizes(
            (kind.replace("_", " "), getattr(peak, kind)) for kind in STEP_KINDS
        )
        parts = [f"{parts[0]} in {PHASES[peak.phase]}{place}: {first}", *rest]
    mesh = Mesh.of(settings)
    if mesh.replicas * mesh.pipeline > 1:
        sharding = f" with {settings['sharding']}" if settings["sharding"] else ""
        parts[0] = f"estimate for one of {mesh.size:,} devices{sharding}: {parts[0]}"
    yield Fact("Training step", parts)
    yield Fact("Stages", stage_phrases(measurements, figures.size))


def _generation_facts(
    measurements: Measurements, generation: Generation, figures: _Figures
) -> Iterator[Fact]:
    work = [f"{figures.count(generation.macs)} MACs", f"{figures.count(generation.flops)} FLOPs"]
    yield Fact("Generation", [work[0], f"{work[1]} after the prefill"] if generation.flops else [])
    cache = [
        (generation.cache_bytes_per_token, "for each token"),
        (generation.cache_bytes, "at the end"),
    ]
    yield Fact("Cache", [f"{figures.size(nbytes)} {when}" for nbytes, when in cache if nbytes])
    is_early = measurements.peak is not None and measurements.peak.total == generation.peak_bytes
    when = "in the prefill" if is_early else "as it decodes"
    yield Fact("Peak", [f"{figures.size(generation.peak_bytes)} {when}"])


def _times(label: str, measurements: Measurements, seconds: float, first: float | None) -> Fact:
    """Say how long it takes, and how many samples or tokens a second that is."""
    phrases, settings = [f"about {format_seconds(seconds)}"], measurements.settings
    batch = measurements.batch or 0
    if first is not None:
        phrases.append(f"{format_seconds(first)} to the first token")
        if further := settings["generate"] - 1:
            phrases.append(f"{format_seconds((seconds - first) / further)} for each further one")
        phrases.append(f"{format_rate(batch * settings['generate'] / seconds)} tokens/s")
    elif batch:
        count = (measurements.tokens or batch) * settings["accumulation"]
        unit = "tokens/s" if measurements.tokens else "samples/s"
        mesh = Mesh.of(settings)
        split = mesh.tensor * mesh.pipeline * (1 if measurements.tokens else mesh.context)
        whose = f" for each {split} devices" if split > 1 else " a device"
        rate = f"{format_rate(count / seconds)} {unit}"
        phrases.append(rate + whose if mesh.replicas > 1 else rate)
    return Fact(label, phrases)


def _margin(measurements: Measurements, estimate: Estimate, figures: _Figures) -> Iterator[str]:
    """Say what the memory that is needed rests on, and near the limit how near it is."""
    if estimate.expandable_segments:
        yield "with expandable segments"
    elif measurements.events is None and measurements.traced and estimate.reserved_bytes:
        yield "without fragmentation, which this older report cannot tell"
    spare = estimate.usable_bytes - estimate.memory_bytes
    if abs(spare) <= _NEAR_THE_LIMIT * estimate.usable_bytes:
        side = "to spare" if estimate.fits else "too much"
        yield f"a close call with {figures.size(abs(spare))} {side}"
    tensors = (measurements.memory_bytes or estimate.memory_bytes) + CONTEXT_BYTES
    if tensors <= estimate.usable_bytes and not (estimate.fits or estimate.expandable_segments):
        yield "for fragments that expandable_segments may avoid"


def _estimate_facts(
    measurements: Measurements, estimate: Estimate, figures: _Figures
) -> Iterator[Fact]:
    verdict = "fits" if estimate.fits else "does not fit"
    what = "" if measurements.traced else "for the weights alone, "
    step = measurements.training
    if step is not None and not (
        measurements.settings["optimizer"] or step.optimizer_bytes or measurements.update
    ):
        what = "with no optimizer, "
    needed, usable = figures.size(estimate.memory_bytes), figures.size(estimate.usable_bytes)
    yield Fact(
        "Estimate",
        [
            f"{what}{verdict} on {printable(estimate.gpu)}: needs {needed} of {usable}",
            *_margin(measurements, estimate, figures),
        ],
    )
    if estimate.seconds and estimate.compiled_seconds:
        label = "Fused" if is_fused(measurements.settings) else "Eager"
        label = "Compiled" if measurements.settings["compiled"] else label
        own = _times(label, measurements, estimate.seconds, estimate.first_token_seconds)
        if estimate.mfu is not None:
            own.phrases.append(f"{format_share(estimate.mfu)} MFU")
        yield own
        if label == "Eager":
            first = estimate.compiled_first_token_seconds
            yield _times("Compiled", measurements, estimate.compiled_seconds, first)
        yield Fact("Time goes to", cause_phrases(estimate))


def totals(measurements: Measurements, rounded: bool = True) -> list[Fact]:
    """The totals that apply to a report, and no others."""
    figures = _Figures(rounded)
    count, size, sizes = figures.count, figures.size, figures.sizes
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
    generation = measurements.generation
    cache = 0 if generation else measurements.cache_bytes
    memory += sizes([("buffers", measurements.buffer_bytes), ("cache", cache)])
    memory += [f"{phrase} in all" for phrase in sizes([("activations", whole.activation_bytes)])]
    facts.append(Fact("Memory", memory))

    if generation is not None:
        facts += _generation_facts(measurements, generation, figures)
    elif peak is not None:
        held = ("weights", "buffers", "inputs", "activations", "cache")
        makeup = sizes((name, getattr(peak, name)) for name in held)
        place = f" in {printable(peak.module)}" if peak.module else ""
        if makeup:
            makeup[0] = f"{size(peak.total)}{place}: {makeup[0]}"
        facts.append(Fact("Forward peak" if training else "Peak", makeup))

    if training is not None:
        facts += _step_facts(measurements, training, figures)
    if moved := moved_bytes(measurements):
        facts.append(
            Fact(
                "Collectives",
                [f"each device sends {size(moved)}" + " in the prefill" * bool(generation)],
            )
        )
    if measurements.estimate is not None:
        facts += _estimate_facts(measurements, measurements.estimate, figures)
    if (real := measurements.measured) is not None:
        took = f"{format_seconds(real.seconds)} on {printable(real.device)}"
        facts.append(Fact("Measured", [took, f"peak {size(real.peak_bytes)}"]))
    return [fact for fact in facts if fact.phrases]
