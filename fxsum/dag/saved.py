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
    NO_ARGUMENTS,
    DecodingStep,
    Estimate,
    Experts,
    Generation,
    Measured,
    ModuleCall,
    ModuleInfo,
    Nested,
    Node,
    Note,
    Peak,
    Stage,
    StepPeak,
    TensorInfo,
    Training,
    Weight,
    Work,
)
from fxsum.dag.saved_events import events_data, events_from
from fxsum.errors import FxsumError
from fxsum.plans.options import OPTIONS

FORMAT = "fxsum-report"
VERSION = 3

Json: TypeAlias = dict[str, Any]
_Reader: TypeAlias = Callable[[Any], Any]
_compact = json.JSONEncoder(separators=(",", ":")).encode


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

    arguments: dict[str, int] = {}

    def node_data(node: Any) -> Json:
        data = {name: node[name] for name in Node.__annotations__}
        for name in "inputs", "outputs":
            data[name] = refer(node[name])
        for name in "kernels", "backward_kernels":
            data[name] = list(map(number, node[name]))
        if not node["measured_seconds"]:
            del data["measured_seconds"]
        if stated := data.pop("arguments"):
            data["arguments"] = arguments.setdefault(json.dumps(stated), len(arguments))
        return data

    steps = [
        {"share": share, "eager": counted(eager), "fused": counted(fused), "calls": calls}
        for share, (eager, fused, calls) in measurements.steps
    ]
    update, step = counted(measurements.update), measurements.training
    stages = [
        stage._asdict()
        | {"chunks": [chunk._asdict() for chunk in stage.chunks]}
        | {
            name: list(map(number, getattr(stage, name)))
            for name in ("forward", "backward", "after")
        }
        for stage in measurements.stages
    ]
    nodes = list(map(node_data, measurements.nodes))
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
        "experts": [layer._asdict() for layer in measurements.experts],
        "tokens": measurements.tokens,
        "split": measurements.split,
        "peak": measurements.peak and asdict(measurements.peak),
        "training": step and asdict(step),
        "generation": measurements.generation and asdict(measurements.generation),
        "estimate": measurements.estimate and asdict(measurements.estimate),
        "measured": measurements.measured and asdict(measurements.measured),
        "steps": steps,
        "update": update,
        "stages": stages,
        "profile": list(map(asdict, measurements.profile)),
        "notes": [asdict(note) for note in measurements.notes],
        "modules": list(map(_module_data, measurements.modules.values())),
        "weights": [weight._asdict() for weight in measurements.weights],
        "calls": calls,
        "tensors": [tensor._asdict() for tensor in tensors],
        "kernels": list(map(_kernel_data, kernels)),
        "arguments": list(map(json.loads, arguments)),
        "nodes": nodes,
        "edges": edges,
        "events": measurements.events and events_data(measurements.events),
    }


def _module_data(module: ModuleInfo) -> Json:
    data = module._asdict()
    if not module.container:
        del data["container"]
    return data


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
            text = "[\n  " + ",\n  ".join(map(_compact, value)) + "\n ]"
        else:
            text = _compact(value) if key == "events" else json.dumps(value)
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
    fields.pop("tensors", None)  # a peak's, which follow from the events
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

    arguments = [
        {name: tuple(it) if isinstance(it, list) else it for name, it in _a_dict(stated).items()}
        for stated in _a_list(data["arguments"])
    ]

    def stated(value: Any) -> Any:
        require(value is None or _an_int(value) < len(arguments), "some arguments are missing")
        return NO_ARGUMENTS if value is None else arguments[value]

    data["nodes"] = [{"arguments": None, "measured_seconds": 0.0} | node for node in data["nodes"]]
    data["notes"] = [{"source": ""} | note for note in data["notes"]]
    data = {"measured": None} | data
    data["modules"] = [{"container": ""} | module for module in data["modules"]]
    hints = get_type_hints(ModuleCall)
    special: dict[Any, _Reader] = {
        TensorInfo: tensor,
        Kernel: kernel,
        DecodingStep: step,
        get_type_hints(Node)["arguments"]: stated,
        hints["args"]: nested,
        hints["result"]: nested,
    }

    def entry(key: str, hint: Any) -> Any:
        return _reader(hint, special)(data[key])

    nodes, edges = list(entry("nodes", tuple[Node, ...])), []
    for source, target, carried in entry("edges", tuple[tuple[int, ...], ...]):
        require(max(source, target) < len(nodes), "an edge has lost its node")
        edges.append((source, target, tensor(carried)))
    numbers = [number for number, node in enumerate(nodes) if node["kind"] == "operation"] or [-1]
    operations = range(numbers[0], numbers[-1] + 1)
    measurements = Measurements(
        name=entry("name", str),
        settings={name: _setting(name, _a_dict(data["settings"])[name]) for name in OPTIONS},
        graph=graph_of(nodes, edges),
        modules={module.name: module for module in entry("modules", tuple[ModuleInfo, ...])},
        calls=entry("calls", tuple[ModuleCall, ...]),
        weights=entry("weights", tuple[Weight, ...]),
        notes=entry("notes", tuple[Note, ...]),
        inactive_params=entry("inactive_params", int),
        experts=entry("experts", tuple[Experts, ...]),
        events=None if data["events"] is None else events_from(data["events"], operations),
        tokens=entry("tokens", int | None),
        split=entry("split", str),
        peak=entry("peak", Peak | None),
        step=entry("training", Training | None),
        generation=entry("generation", Generation | None),
        estimate=entry("estimate", Estimate | None),
        measured=entry("measured", Measured | None),
        steps=entry("steps", tuple[DecodingStep, ...]),
        stages=entry("stages", tuple[Stage, ...]),
        update=counted(data["update"]),
        profile=entry("profile", tuple[StepPeak, ...]),
    )
    consistency.check(measurements)
    require(data["totals"] == totals_of(measurements), "its totals are not the sums of its parts")
    consistency.check_bytes(measurements)
    return measurements


def _setting(name: str, value: Any) -> Any:
    option = OPTIONS[name]
    if (value is None and option.default is None) or (option.word and value == option.word):
        return value
    return _exactly(option.saved_as)(value)
