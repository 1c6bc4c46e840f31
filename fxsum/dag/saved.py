"""The json form of a report. Files of every earlier version stay readable."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args, get_origin, get_type_hints

from fxsum.dag import consistency
from fxsum.dag.consistency import require
from fxsum.dag.graph import edges_of, graph_of
from fxsum.dag.kernels import Collective, Detail, Kernel
from fxsum.dag.measurements import Measurements
from fxsum.dag.migrations import migrated
from fxsum.dag.records import (
    DecodingStep,
    Estimate,
    Generation,
    ModuleCall,
    ModuleInfo,
    Nested,
    Node,
    Note,
    Peak,
    StepPeak,
    TensorInfo,
    Training,
    Weight,
    Work,
)
from fxsum.errors import FxsumError
from fxsum.options import OPTIONS

FORMAT = "fxsum-report"
VERSION = 3

Json: TypeAlias = dict[str, Any]
_Reader: TypeAlias = Callable[[Any], Any]


def to_data(measurements: Measurements) -> Json:
    """Return a report as plain data. A tensor is known by its place in "tensors"."""
    tensors: dict[TensorInfo, int] = {}

    def refer(nested: Nested) -> Any:
        if isinstance(nested, TensorInfo):
            return tensors.setdefault(nested, len(tensors))
        return None if nested is None else [refer(item) for item in nested]

    kernels: dict[Kernel, int] = {}

    def number(kernel: Kernel) -> int:
        return kernels.setdefault(kernel, len(kernels))

    def counted(pairs: Iterable[tuple[Kernel, int]]) -> list[list[int]]:
        return [[number(kernel), count] for kernel, count in pairs]

    steps = [
        {"share": share, "eager": counted(eager), "fused": counted(fused), "calls": calls}
        for share, (eager, fused, calls) in measurements.steps
    ]
    update = counted(measurements.update)
    nodes = [
        {name: node[name] for name in Node.__annotations__}  # type: ignore[literal-required]
        | {"inputs": refer(node["inputs"]), "outputs": refer(node["outputs"])}
        | {"kernels": list(map(number, node["kernels"]))}
        | {"backward_kernels": list(map(number, node["backward_kernels"]))}
        for node in measurements.nodes
    ]
    calls = [
        call._asdict() | {name: refer(getattr(call, name)) for name in ("args", "kwargs", "result")}
        for call in measurements.calls
    ]
    edges = [[*ends, refer(tensor)] for *ends, tensor in edges_of(measurements.graph)]
    return {
        "format": FORMAT,
        "version": VERSION,
        "name": measurements.name,
        "totals": totals_of(measurements),
        "settings": {name: measurements.settings[name] for name in OPTIONS},
        "inactive_params": measurements.inactive_params,
        "tokens": measurements.tokens,
        "split": measurements.split,
        "peak": measurements.peak and asdict(measurements.peak),
        "training": measurements.training and asdict(measurements.training),
        "generation": measurements.generation and asdict(measurements.generation),
        "estimate": measurements.estimate and asdict(measurements.estimate),
        "steps": steps,
        "update": update,
        "profile": [asdict(high) for high in measurements.profile],
        "notes": [asdict(note) for note in measurements.notes],
        "modules": [module._asdict() for module in measurements.modules.values()],
        "weights": [weight._asdict() for weight in measurements.weights],
        "calls": calls,
        "tensors": [tensor._asdict() for tensor in tensors],
        "kernels": list(map(_kernel_data, kernels)),
        "nodes": nodes,
        "edges": edges,
    }


def _stated(record: Kernel | Detail) -> Json:
    """Return the fields that differ from their defaults."""
    defaults = record._field_defaults.items()
    return dict(pair for pair in record._asdict().items() if pair not in defaults)


def _kernel_data(kernel: Kernel) -> Json:
    data = _stated(kernel._replace(detail=None))
    if kernel.detail is not None:
        data[type(kernel.detail).__name__.lower()] = _stated(kernel.detail)
    return data


def totals_of(measurements: Measurements) -> Json:
    """Return `Report`'s own numbers, for other programs to read and for `load` to check."""
    whole, peak = measurements.totals, measurements.peak
    of_call = {
        "macs": whole.macs,
        "flops": whole.flops,
        "activation_bytes": whole.activation_bytes,
        "peak_bytes": peak and peak.total,
        "cache_bytes": measurements.cache_bytes,
    }
    return {
        "params": whole.params,
        "trainable_params": whole.trainable_params,
        "active_params": measurements.active_params,
        "param_bytes": whole.param_bytes,
        "buffer_bytes": measurements.buffer_bytes,
        **(of_call if measurements.traced else dict.fromkeys(of_call)),
        "exact": measurements.exact,
    }


def to_json(measurements: Measurements) -> str:
    """Write a report as json with one record a line, so that it reads well in a diff."""
    entries = []
    for key, value in to_data(measurements).items():
        if isinstance(value, list) and value:
            text = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        else:
            text = json.dumps(value)
        entries.append(f' "{key}": {text}')
    return "{\n" + ",\n".join(entries) + "\n}\n"


def as_path(path: object) -> Path:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or "\0" in name:
        raise FxsumError(f"{path!r} is not a path. Pass one such as 'report.json'.")
    return Path(os.path.expanduser(name))


def read(path: str | os.PathLike[str]) -> Measurements:
    """Read a saved report, or raise an error that says what is wrong with the file."""
    file = as_path(path)
    remedy = 'Pass a file that Report.save("name.json") wrote.'
    try:
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise FxsumError(f"Cannot read {file}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise FxsumError(f"{file} is damaged or is not json ({error}). {remedy}") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise FxsumError(f"{file} is not an fxsum report. {remedy}")
    version = data.get("version")
    if type(version) is int and version > VERSION:
        raise FxsumError(
            f"{file} has format version {version}, from a newer fxsum; this one reads up to "
            f"version {VERSION}. Upgrade fxsum to read it."
        )
    try:
        require(type(version) is int and version > 0, "it has no format version")
        return _from_data(migrated(data))
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FxsumError(f"{file} is damaged: {fault}. Save the report again.") from error


def _exactly(kind: Any) -> _Reader:
    def read(value: Any) -> Any:
        value = float(value) if kind is float and type(value) is int and value < 10**100 else value
        if type(value) is not kind or (kind in (int, float) and not 0 <= value < 10**100):
            raise ValueError(f"{value!r:.40} stands where a valid {kind.__name__} should")
        return value

    return read


_a_list, _a_dict, _an_int = _exactly(list), _exactly(dict), _exactly(int)


def _reader(hint: Any, special: dict[Any, _Reader]) -> _Reader:
    """Make a function that checks a json value against a record's type, and converts it."""
    arguments = get_args(hint)
    if hint in special:
        return special[hint]
    if hint in (int, float, str, bool):
        return _exactly(hint)
    if get_origin(hint) is Literal:

        def read_word(value: Any) -> Any:
            require(value in arguments, f"{value!r:.40} is not a known word")
            return value

        return read_word
    if get_origin(hint) is tuple:
        item = _reader(arguments[0], special)
        return lambda value: tuple(map(item, _a_list(value)))
    if type(None) in arguments:
        present = _reader(arguments[0], special)
        return lambda value: None if value is None else present(value)
    fields = {name: _reader(field, special) for name, field in get_type_hints(hint).items()}
    return lambda value: hint(**{name: read(_a_dict(value)[name]) for name, read in fields.items()})


def _kernel_reader() -> _Reader:
    common = _reader(Kernel, {get_type_hints(Kernel)["detail"]: lambda detail: detail})
    details = {kind.__name__.lower(): (kind, _reader(kind, {})) for kind in get_args(Detail)}

    def read(value: Any) -> Any:
        detail = None
        for key in details.keys() & _a_dict(value).keys():
            kind, read_detail = details[key]
            detail = read_detail(kind._field_defaults | _a_dict(value[key]))
        require(not isinstance(detail, Collective) or detail.devices > 0, "a group is empty")
        return common(Kernel._field_defaults | value | {"detail": detail})

    return read


def _from_data(data: Json) -> Measurements:
    tensors = _reader(tuple[TensorInfo, ...], {})(data["tensors"])

    def tensor(value: Any) -> Any:
        require(_an_int(value) < len(tensors), "a tensor is missing")
        return tensors[value]

    kernels = _reader(tuple[Kernel, ...], {Kernel: _kernel_reader()})(data["kernels"])

    def kernel(value: Any) -> Any:
        require(_an_int(value) < len(kernels), "a kernel is missing")
        return kernels[value]

    def counted(pairs: Any) -> tuple[tuple[Kernel, int], ...]:
        return tuple((kernel(number), _an_int(count)) for number, count in _a_list(pairs))

    def step(value: Any) -> DecodingStep:
        work = Work(counted(value["eager"]), counted(value["fused"]), _an_int(value["calls"]))
        return DecodingStep(_exactly(float)(value["share"]), work)

    def nested(value: Any) -> Nested:
        if isinstance(value, list):
            return tuple(map(nested, value))
        return None if value is None else tensor(value)

    hints = get_type_hints(ModuleCall)
    special: dict[Any, _Reader] = {
        TensorInfo: tensor,
        Kernel: kernel,
        DecodingStep: step,
        hints["args"]: nested,
        hints["result"]: nested,
    }

    def entry(key: str, hint: Any) -> Any:
        return _reader(hint, special)(data[key])

    nodes, edges = list(entry("nodes", tuple[Node, ...])), []
    for source, target, carried in entry("edges", tuple[tuple[int, ...], ...]):
        require(max(source, target) < len(nodes), "an edge has lost its node")
        edges.append((source, target, tensor(carried)))
    measurements = Measurements(
        name=entry("name", str),
        settings={name: _setting(name, _a_dict(data["settings"])[name]) for name in OPTIONS},
        graph=graph_of(nodes, edges),
        modules={module.name: module for module in entry("modules", tuple[ModuleInfo, ...])},
        calls=entry("calls", tuple[ModuleCall, ...]),
        weights=entry("weights", tuple[Weight, ...]),
        notes=entry("notes", tuple[Note, ...]),
        inactive_params=entry("inactive_params", int),
        tokens=entry("tokens", int | None),
        split=entry("split", str),
        peak=entry("peak", Peak | None),
        step=entry("training", Training | None),
        generation=entry("generation", Generation | None),
        estimate=entry("estimate", Estimate | None),
        steps=entry("steps", tuple[DecodingStep, ...]),
        update=counted(data["update"]),
        profile=entry("profile", tuple[StepPeak, ...]),
    )
    consistency.check(measurements)
    require(data["totals"] == totals_of(measurements), "its totals are not the sums of its parts")
    consistency.check_bytes(measurements)
    return measurements


def _setting(name: str, value: Any) -> Any:
    option = OPTIONS[name]
    return None if value is None and option.default is None else _exactly(option.saved_as)(value)
