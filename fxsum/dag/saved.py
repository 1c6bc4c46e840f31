"""The json form of a report. Files of every earlier version stay readable."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from math import prod
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args, get_origin, get_type_hints

from fxsum.dag.graph import edges_of, graph_of
from fxsum.dag.measurements import Measurements
from fxsum.dag.migrations import migrated
from fxsum.dag.records import (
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
)
from fxsum.errors import FxsumError
from fxsum.options import OPTIONS

FORMAT = "fxsum-report"
VERSION = 2

Json: TypeAlias = dict[str, Any]
_Reader: TypeAlias = Callable[[Any], Any]


def to_data(measurements: Measurements) -> Json:
    """Return a report as plain data. A tensor is known by its place in "tensors"."""
    tensors: dict[TensorInfo, int] = {}

    def refer(nested: Nested) -> Any:
        if isinstance(nested, TensorInfo):
            return tensors.setdefault(nested, len(tensors))
        return None if nested is None else [refer(item) for item in nested]

    nodes = [
        {name: node[name] for name in Node.__annotations__}  # type: ignore[literal-required]
        | {"inputs": refer(node["inputs"]), "outputs": refer(node["outputs"])}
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
        "settings": dict(measurements.settings),
        "inactive_params": measurements.inactive_params,
        "tokens": measurements.tokens,
        "peak": measurements.peak and asdict(measurements.peak),
        "training": measurements.training and asdict(measurements.training),
        "generation": measurements.generation and asdict(measurements.generation),
        "profile": [asdict(high) for high in measurements.profile],
        "notes": [asdict(note) for note in measurements.notes],
        "modules": [module._asdict() for module in measurements.modules.values()],
        "weights": [weight._asdict() for weight in measurements.weights],
        "calls": calls,
        "tensors": [tensor._asdict() for tensor in tensors],
        "nodes": nodes,
        "edges": edges,
    }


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
        _require(type(version) is int and version > 0, "it has no format version")
        return _from_data(migrated(data))
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FxsumError(f"{file} is damaged: {fault}. Save the report again.") from error


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _exactly(kind: Any) -> _Reader:
    def read(value: Any) -> Any:
        if type(value) is not kind or (kind is int and not 0 <= value < 10**100):
            raise ValueError(f"{value!r:.40} stands where a valid {kind.__name__} should")
        return value

    return read


_a_list, _a_dict, _an_int = _exactly(list), _exactly(dict), _exactly(int)


def _reader(hint: Any, special: dict[Any, _Reader]) -> _Reader:
    """Make a function that checks a json value against a record's type, and converts it."""
    arguments = get_args(hint)
    if hint in special:
        return special[hint]
    if hint in (int, str, bool):
        return _exactly(hint)
    if get_origin(hint) is Literal:

        def read_word(value: Any) -> Any:
            _require(value in arguments, f"{value!r:.40} is not a known word")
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


def _from_data(data: Json) -> Measurements:
    tensors = _reader(tuple[TensorInfo, ...], {})(data["tensors"])

    def tensor(value: Any) -> Any:
        _require(_an_int(value) < len(tensors), "a tensor is missing")
        return tensors[value]

    def nested(value: Any) -> Nested:
        if isinstance(value, list):
            return tuple(map(nested, value))
        return None if value is None else tensor(value)

    hints = get_type_hints(ModuleCall)
    special: dict[Any, _Reader] = {
        TensorInfo: tensor,
        hints["args"]: nested,
        hints["result"]: nested,
    }

    def entry(key: str, hint: Any) -> Any:
        return _reader(hint, special)(data[key])

    nodes, edges = list(entry("nodes", tuple[Node, ...])), []
    for source, target, carried in entry("edges", tuple[tuple[int, ...], ...]):
        _require(max(source, target) < len(nodes), "an edge has lost its node")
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
        peak=entry("peak", Peak | None),
        step=entry("training", Training | None),
        generation=entry("generation", Generation | None),
        profile=entry("profile", tuple[StepPeak, ...]),
    )
    _check_modules(measurements)
    _check_calls(measurements)
    _check_nodes(measurements)
    _require(data["totals"] == totals_of(measurements), "its totals are not the sums of its parts")
    _require(measurements.step == measurements.training, "its step is not the sum of its parts")
    _check_weights(measurements)
    _check_memory(measurements)
    return measurements


def _setting(name: str, value: Any) -> Any:
    option = OPTIONS[name]
    return None if value is None and option.default is None else _exactly(option.saved_as)(value)


def _check_modules(measurements: Measurements) -> None:
    known: set[str | None] = set()
    for name, module in measurements.modules.items():
        is_root = not known and (name, module.parent) == ("", None)
        _require(is_root or module.parent in known, f"the module {name!r} has no parent")
        known.add(name)
    _require(known, "it has no modules")
    users: list[str] = [record.module for record in measurements.calls]
    users += [record.module for record in measurements.weights]
    users += [node["module"] for node in measurements.nodes]
    _require(known.issuperset(users), "a module is missing")


def _check_calls(measurements: Measurements) -> None:
    calls = measurements.calls
    reached: dict[int, int] = {}  # by call, where its latest child stopped
    for number, call in enumerate(calls):
        if call.parent is None:
            _require(number == 0, f"call {number} has no parent")
            start, stop = 0, sum(node["kind"] != "parameter" for node in measurements.nodes)
        else:
            _require(call.parent < number, f"call {number} has no parent")
            start, stop = reached[call.parent], calls[call.parent].stop
            reached[call.parent] = call.stop
        _require(start <= call.start <= call.stop <= stop, f"call {number} is out of place")
        reached[number] = call.start


def _check_nodes(measurements: Measurements) -> None:
    kinds = [node["kind"] for node in measurements.nodes]
    order = ("input", "operation", "output", "parameter")
    _require(kinds == sorted(kinds, key=order.index), "its nodes are out of order")
    for node in measurements.inputs + measurements.outputs:
        _require(node["outputs"], f"the {node['kind']} {node['name']!r} has no tensor")
    for source, target in measurements.graph.edges:
        is_forward = source < target or kinds[source] == "parameter"
        _require(is_forward and kinds[target] != "parameter", "an edge runs backwards")


def _check_weights(measurements: Measurements) -> None:
    parameters = [weight for weight in measurements.weights if not weight.is_buffer]
    whole = measurements.totals
    sums = (
        sum(weight.numel for weight in parameters),
        sum(weight.numel for weight in parameters if weight.trainable),
        sum(weight.nbytes for weight in parameters),
    )
    fault = "its weights are not those of its nodes"
    _require(sums == (whole.params, whole.trainable_params, whole.param_bytes), fault)
    _require(all(weight.numel == prod(weight.shape) for weight in measurements.weights), fault)


def _check_memory(measurements: Measurements) -> None:
    step, peak, settings = measurements.step, measurements.peak, measurements.settings
    whole, fault = measurements.totals, "its training step contradicts its nodes"
    is_partial = any(note.code == "partial" for note in measurements.notes)
    _require(is_partial or (step is None) == (settings["mode"] != "train"), fault)
    if peak is not None and measurements.generation is not None:
        _require(measurements.generation.peak_bytes >= peak.total, "its generation is too small")
    if step is None or peak is None:
        return
    _require(step.peak is None or step.peak.total == step.peak_bytes, fault)
    _require(step.peak_bytes >= step.param_bytes + step.optimizer_bytes, fault)
    if settings["devices"] == 1:
        _require(step.param_bytes == whole.param_bytes and step.peak_bytes >= peak.total, fault)
        _require(step.grad_bytes <= step.peak_bytes - step.param_bytes, fault)
