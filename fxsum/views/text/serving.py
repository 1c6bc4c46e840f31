"""The answer of `serving` as text, Markdown, csv and json."""

from __future__ import annotations

import csv
import io
import json
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, astuple, fields
from typing import Any, NamedTuple

from fxsum._utils.units import format_bytes, format_rate, format_seconds
from fxsum.errors import named, printable
from fxsum.simulate.engine.deployment import Deployment, Load
from fxsum.simulate.engine.layout import Layout
from fxsum.simulate.engine.search import Limits, Ranked
from fxsum.views.text.exports import markdown_table, markdown_text
from fxsum.views.text.grid import Column, Page, plain

_WIDTH, _LABEL_WIDTH = 80, 10
_CAVEAT = "Estimates for evenly spread clients; bursts lengthen TTFT. To run it:"
_AXES = {
    "tensor_parallel": "TP",
    "expert_parallel": "EP",
    "pipeline_parallel": "PP",
    "devices": "DP",
}
# vLLM quantises to these as it loads a model. Any other format needs a checkpoint that has it.
_ON_LOADING = {"fp8": "fp8", "nf4": "bitsandbytes"}


class Answer(NamedTuple):
    deployment: Deployment
    limits: Limits
    ranking: Sequence[Ranked]  # empty without limits
    notes: Sequence[str]
    source: str  # the model's name for vLLM
    quantize: str | None


def loads_of(answer: Answer) -> list[Load]:
    """Double the clients until they queue. Add the most that run, and the most within limits."""
    deployment = answer.deployment
    if not deployment.fits:
        return []
    most, replicas = deployment.most_running, deployment.layout.devices
    counts = {replicas << power for power in range((most // replicas).bit_length() + 1)}
    counts |= {most, *(each.load.concurrency for each in answer.ranking[:1])}
    return list(map(deployment.at, sorted(counts)))


def layout_name(layout: Layout) -> str:
    """Name a layout as "TP 8, PP 2"."""
    axes = [f"{_AXES[name]} {count}" for name, count in layout._asdict().items() if count > 1]
    return ", ".join(axes) or "1 GPU"


def _flags(answer: Answer) -> Iterator[str]:
    layout, settings = answer.deployment.layout, answer.deployment.settings
    yield f"--max-model-len {settings.length}"
    yield f"--dtype {answer.deployment.decoder.dtype}"
    if answer.quantize in _ON_LOADING:
        yield f"--quantization {_ON_LOADING[answer.quantize]}"
    if settings.cache_dtype != answer.deployment.decoder.dtype:
        yield f"--kv-cache-dtype {settings.cache_dtype}"
    counts = layout.tensor_parallel, layout.pipeline_parallel, layout.devices
    for axis, count in zip(("tensor", "pipeline", "data"), counts, strict=True):
        if count > 1:
            yield f"--{axis}-parallel-size {count}"
    if layout.expert_parallel > 1:
        yield "--enable-expert-parallel"
    yield f"--gpu-memory-utilization {settings.memory_utilization:g}"
    yield f"--max-num-batched-tokens {settings.max_batched_tokens}"
    yield f"--max-num-seqs {settings.max_sequences}"


def command_of(answer: Answer, width: int | None = None) -> str:
    """Return the call of `vllm serve`, on lines of at most `width` where that is given."""
    lines = [f"vllm serve {shlex.quote(printable(answer.source))}"]
    for flag in _flags(answer):
        if width and len(lines[-1]) + len(flag) + 3 > width:
            lines.append(" ")
        lines[-1] += f" {flag}"
    return " \\\n".join(lines)


def shortfall_of(deployment: Deployment) -> str:
    """Say why a request does not fit, and what might make it."""
    pool, settings = deployment.pool, deployment.settings
    remedies = ["more GPUs"]
    if pool.nbytes:
        remedies.append(f"a shorter {named('seq')}")
        if settings.cache_dtype != "fp8":
            remedies.append(named("cache_dtype", "fp8"))
        cause = (
            f"its cache takes {format_bytes(pool.request_bytes)} of each GPU, and the pool has "
            f"{format_bytes(pool.nbytes)}"
        )
    else:
        if not deployment.decoder.is_quantised:
            remedies.append(named("quantize", "fp8"))
        cause = (
            f"the weights and a step take {format_bytes(pool.taken_bytes)} of each GPU, and the "
            f"engine may use {format_bytes(pool.allowed_bytes)}"
        )
    return (
        f"A request of {settings.length:,} tokens does not fit on {deployment.layout.gpus} × "
        f"{settings.gpu.name}: {cause}. Try {' or '.join(remedies)}."
    )


def _heading(deployment: Deployment) -> str:
    layout, settings = deployment.layout, deployment.settings
    axes = f" ({layout_name(layout)})" if layout.gpus > 1 else ""
    return f"{deployment.decoder.name} on {layout.gpus} × {settings.gpu.name}{axes}"


def _facts(answer: Answer) -> Iterator[tuple[str, str]]:
    deployment = answer.deployment
    pool, settings = deployment.pool, deployment.settings
    cache = f"{format_bytes(pool.request_bytes)} of {settings.cache_dtype} cache"
    yield "Request", f"{settings.seq:,} tokens in and {settings.generate:,} out; up to {cache}"
    sizes = pool.weight_bytes, pool.activation_bytes, pool.outside_bytes
    each = "{} of weights, {} for a step, {} outside torch"
    yield "Each GPU", each.format(*map(format_bytes, sizes))
    if pool.nbytes:
        held = (
            f"{format_bytes(pool.nbytes)}, for {format_rate(pool.max_concurrency)} whole requests"
        )
        if deployment.room > pool.max_concurrency:
            held += f", or {deployment.room:,} of mixed ages"
        yield "Pool", held
    if answer.quantize and answer.quantize not in _ON_LOADING:
        yield "Note", f"vLLM needs a checkpoint that is in {answer.quantize} already."
    for note in answer.notes:
        yield "Note", note


def _load_rows(loads: Sequence[Load], gpus: Sequence[int]) -> list[list[str]]:
    """Return the headings, and a row for each load on its count of GPUs."""
    columns = {
        "Clients": [f"{load.concurrency:,}" for load in loads],
        "TTFT": [format_seconds(load.ttft_seconds) for load in loads],
        "TPOT": [format_seconds(load.tpot_seconds) for load in loads],
        "Tokens/s": [format_rate(load.tokens_per_second) for load in loads],
    }
    if max(gpus) > 1:
        shares = zip(loads, gpus, strict=True)
        columns["Each GPU"] = [format_rate(load.tokens_per_second / n) for load, n in shares]
    if loads[0].cost_per_million_tokens is not None:
        columns["Cost/1M"] = [format_rate(load.cost_per_million_tokens or 0) for load in loads]
    columns["Bound by"] = [load.bound for load in loads]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def verdict_of(answer: Answer) -> str:
    """Say whether any layout is within the limits."""
    limits = zip(("TTFT", "TPOT"), answer.limits, strict=True)
    wanted = " and ".join(f"{name} of {format_seconds(most)}" for name, most in limits if most)
    if answer.ranking[0].is_within:
        return f"The most clients within a {wanted}:"
    return f"No layout that was tried reaches a {wanted}, even for one client:"


def _tables(answer: Answer) -> Iterator[tuple[str, list[list[str]]]]:
    """Yield the table over concurrency and that of layouts, each after its caption."""
    if loads := loads_of(answer):
        yield "", _load_rows(loads, [answer.deployment.layout.gpus] * len(loads))
    if answer.ranking:
        shown = [each for each in answer.ranking if each.is_within] or answer.ranking
        layouts = [each.deployment.layout for each in shown]
        rows = _load_rows([each.load for each in shown], [layout.gpus for layout in layouts])
        names = ["Layout", *map(layout_name, layouts)]
        yield verdict_of(answer), [[name, *row] for name, row in zip(names, rows, strict=True)]


def _is_number(heading: str) -> bool:
    return heading not in ("Layout", "Bound by")


def as_text(answer: Answer) -> str:
    page = Page(None)

    def wrapped(text: str, label: str = "") -> str:
        start = label.ljust(_LABEL_WIDTH) if label else ""
        return textwrap.fill(
            printable(text), _WIDTH, break_on_hyphens=False,
            initial_indent=start, subsequent_indent=" " * len(start),
        )  # fmt: skip

    blocks = [wrapped(_heading(answer.deployment))]
    blocks.append("\n".join(wrapped(text, label) for label, text in _facts(answer)))
    for caption, rows in _tables(answer):
        columns = [Column(list(cells), _is_number(cells[0])) for cells in zip(*rows, strict=True)]
        table = plain(page.grid(columns, page.widths(columns)))
        blocks.append(f"{wrapped(caption)}\n{table}" if caption else table)
    if answer.deployment.fits:
        blocks.append(f"{_CAVEAT}\n{command_of(answer, _WIDTH)}")
    else:
        blocks.append(wrapped(shortfall_of(answer.deployment)))
    return page.safe("\n\n".join(blocks)) + "\n"


def as_markdown(answer: Answer) -> str:
    blocks = [f"**{markdown_text(_heading(answer.deployment))}**"]
    blocks.append(
        "\n".join(f"- **{name}**: {markdown_text(text)}" for name, text in _facts(answer))
    )
    for caption, rows in _tables(answer):
        blocks += caption, markdown_table(rows, list(map(_is_number, rows[0])))
    if answer.deployment.fits:
        blocks += _CAVEAT, textwrap.indent(command_of(answer, _WIDTH), "    ")
    else:
        blocks.append(markdown_text(shortfall_of(answer.deployment)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_csv(answer: Answer) -> str:
    out = io.StringIO()
    csv.writer(out).writerows([[f.name for f in fields(Load)], *map(astuple, loads_of(answer))])
    return out.getvalue()


def ranking_records(answer: Answer) -> list[dict[str, Any]]:
    return [
        {
            "options": each.deployment.layout._asdict(),
            "gpus": each.deployment.layout.gpus,
            "within_limits": each.is_within,
            "tokens_per_second_per_gpu": each.tokens_per_gpu,
            **asdict(each.load),
        }
        for each in answer.ranking
    ]


def as_json(answer: Answer) -> str:
    deployment, pool = answer.deployment, answer.deployment.pool
    data = {
        "model": deployment.decoder.name,
        **deployment.settings._asdict(),
        "gpu": deployment.settings.gpu.name,
        "dtype": deployment.decoder.dtype,
        "quantize": answer.quantize,
        "options": deployment.layout._asdict(),
        "gpus": deployment.layout.gpus,
        "fits": deployment.fits,
        "weight_bytes": pool.weight_bytes,
        "activation_bytes": pool.activation_bytes,
        "pool_bytes": pool.nbytes,
        "request_bytes": pool.request_bytes,
        "max_concurrency": pool.max_concurrency,
        "loads": list(map(asdict, loads_of(answer))),
        "ranking": ranking_records(answer),
        "command": command_of(answer),
        "notes": [*answer.notes] if deployment.fits else [*answer.notes, shortfall_of(deployment)],
    }
    return json.dumps(data) + "\n"


FORMATS: dict[str, Callable[[Answer], str]] = {
    "txt": as_text,
    "md": as_markdown,
    "csv": as_csv,
    "json": as_json,
}
