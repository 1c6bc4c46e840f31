"""Opening a .pt2 archive without running anything that it brings.

`torch.export.load` unpickles the sample inputs of every archive, and some weights and constants;
it also evaluates the text of symbolic sizes and guards as Python. The graph and each tensor's
description are plain JSON, and they are all that fxsum needs.
"""

from __future__ import annotations

import inspect
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxsum._utils.units import format_shape
from fxsum.errors import FxsumError
from fxsum.loaders.files.checkpoint import free_name, module_at
from fxsum.loaders.files.exported_graph import (
    DTYPES,
    Graph,
    Json,
    Replayed,
    UnsupportedError,
    module_stack,
    only_item,
)
from fxsum.loaders.libraries import failing_as
from fxsum.loaders.request import Request, typed
from fxsum.spec import Spec

_SCHEMA = 8
_NAME_FIELDS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}


def exported_model(path: Path, request: Request) -> nn.Module:
    request.refuse_config("is an exported graph")
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive, path, request)
    except UnsupportedError as error:
        if request.unpickle:
            return _unpickled(path, request)
        raise FxsumError(
            f"{path} {error}, so only torch.export.load can open it. That unpickles, which can "
            f"run any code. If you trust the file, pass " + typed("unpickle=True") + "."
        ) from error
    except (FxsumError, PermissionError):
        raise
    except Exception as error:  # zipfile, zlib, json and torch each have their own
        raise FxsumError(
            f"{path} is not a .pt2 archive, or is damaged. Write one with torch.export.save."
        ) from error


def _unpickled(path: Path, request: Request) -> nn.Module:
    with failing_as(f"torch.export.load cannot open {path}"):
        program = torch.export.load(path)
        request.example = program.example_inputs
        return program.module()


def _read(archive: zipfile.ZipFile, path: Path, request: Request) -> nn.Module:
    # Every member lies under one folder, named after the file as it was first saved.
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    graphs = sorted(name for name in members if re.fullmatch(r"models/[^/]+\.json", name))
    if "serialized_exported_program.json" in archive.namelist():
        raise UnsupportedError("is in the format of torch 2.7 and earlier")
    if not graphs:
        raise FxsumError(
            f"{path} holds no exported graph; a compiled package or the output of torch.save has "
            "none. Write one with torch.export.save."
        )
    member = "models/model.json" if "models/model.json" in graphs else graphs[0]
    program = json.loads(archive.read(members[member]))
    if program["schema_version"]["major"] != _SCHEMA:
        raise UnsupportedError("is in a version of the format that fxsum does not read")
    payloads: Json = {}
    for kind in ("weights", "constants"):
        listing = f"data/{kind}/{Path(member).stem}_{kind}_config.json"
        if listing not in members:
            raise UnsupportedError(f"keeps its {kind} in a pickle")
        for name, payload in json.loads(archive.read(members[listing]))["config"].items():
            if payload["use_pickle"]:
                raise UnsupportedError(f"keeps {name} in a pickle")
            stored = archive.getinfo(members[f"data/{kind}/{payload['path_name']}"]).file_size
            payloads[name] = payload | {"stored": stored}
    return _assembled(program["graph_module"], program["range_constraints"], payloads, request)


def _nodes(graph: Json) -> Iterator[Json]:
    for node in graph["nodes"]:
        yield node
        for entry in node["inputs"]:
            if "as_graph" in entry["arg"]:
                yield from _nodes(entry["arg"]["as_graph"]["graph"])


def _assembled(program: Json, ranges: Json, payloads: Json, request: Request) -> nn.Module:
    types = {
        path: kind for node in _nodes(program["graph"]) for _, path, kind in module_stack(node)
    }
    graph = Graph(program["graph"])
    specs = [only_item(spec) for spec in program["signature"]["input_specs"]]
    inputs = {
        name: _sizes_of(name, program["graph"])
        for name, (kind, _) in zip(graph.inputs, specs, strict=True)
        if kind == "user_input" and name
    }
    outputs = ["user_output" in spec for spec in program["signature"]["output_specs"]]
    weights: dict[str, str] = {}
    signature = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in inputs]
    )

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values = dict(signature.bind(*args, **kwargs).arguments)
        for name, value in values.items():
            _check_shape(name, value, inputs[name])
        for name, qualified in weights.items():
            owner, _, leaf = qualified.rpartition(".")
            values[name] = getattr(module_at(self, owner, make), leaf)
        results = graph.run(self, values)
        kept = [result for result, is_kept in zip(results, outputs, strict=True) if is_kept]
        return kept[0] if len(kept) == 1 else tuple(kept)

    def make(path: str) -> nn.Module:
        return type(_class_name(types.get(path, "Module")), (Replayed,), {})()  # type: ignore[no-any-return]

    own = inspect.Parameter("the_model", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = signature.replace(parameters=[own, *signature.parameters.values()])  # type: ignore[attr-defined]
    root: nn.Module = type(
        _class_name(types.get("", "Model")), (nn.Module,), {"forward": forward}
    )()
    for path in types:
        module_at(root, path, make)
    made: dict[object, torch.Tensor] = {}
    for kind, spec in specs:
        if kind in _NAME_FIELDS:
            qualified = spec[_NAME_FIELDS[kind]]
            path, _, leaf = qualified.rpartition(".")
            owner = module_at(root, path, make)
            leaf = free_name(owner, leaf)
            tensor = _weight(qualified, payloads[qualified], made)
            if kind == "buffer":
                owner.register_buffer(leaf, tensor)
            else:
                setattr(owner, leaf, tensor)
            weights[spec["arg"]["name"]] = f"{path}.{leaf}"
        elif kind not in ("user_input", "constant_input"):
            raise UnsupportedError(f"takes a {kind.replace('_', ' ')}")
    _warn_of_lost_ties(specs, payloads, graph, request)
    request.example = (_example(inputs, program["graph"], ranges, request), {})
    return root


def _warn_of_lost_ties(
    specs: list[tuple[str, Json]], payloads: Json, graph: Graph, request: Request
) -> None:
    """Export reads a tied weight under one name, and only shared storage links it to the other."""
    for kind, spec in specs:
        is_unused = kind == "parameter" and spec["arg"]["name"] not in graph.last_use
        if is_unused and not payloads[spec["parameter_name"]]["stored"]:
            request.cautions.append(
                f"{request.name} was exported without weights, so it does not record which are "
                f"tied. {spec['parameter_name']} is never read; if it was tied, it counts twice."
            )
            return


def _class_name(qualified: str) -> str:
    name = qualified.rpartition(".")[2]
    return name if name.isidentifier() else "Module"


def _weight(name: str, payload: Json, made: dict[object, torch.Tensor]) -> torch.Tensor:
    """Tied weights are one view of one stored file, and become one tensor."""
    meta = payload["tensor_meta"]
    # The weights of a model that was exported on the meta device all share one empty file.
    view = json.dumps([meta["sizes"], meta["strides"], meta["storage_offset"], meta["dtype"]])
    key = (payload["path_name"], view, payload["is_param"]) if payload["stored"] else name
    if key not in made:
        sizes, strides = ([size["as_int"] for size in meta[part]] for part in ("sizes", "strides"))
        tensor = torch.empty_strided(sizes, strides, dtype=DTYPES[meta["dtype"]], device="meta")
        made[key] = nn.Parameter(tensor, meta["requires_grad"]) if payload["is_param"] else tensor
    return made[key]


def _sizes_of(name: str, graph: Json) -> list[Json] | None:
    return graph["tensor_values"][name]["sizes"] if name in graph["tensor_values"] else None


def _check_shape(name: str, value: Any, sizes: list[Json] | None) -> None:
    """Sizes that were fixed at export are written into the graph, and others would miscount."""
    if sizes is None or not isinstance(value, torch.Tensor):
        return
    wanted = [size.get("as_int", "any") for size in sizes]
    if len(wanted) != value.dim() or any(
        size not in ("any", actual) for size, actual in zip(wanted, value.shape, strict=True)
    ):
        raise FxsumError(
            f"The graph was exported for {name} of shape {format_shape(wanted)} and got "
            f"{format_shape(value.shape)}. Export it again with that shape, or with dynamic_shapes."
        )


def _linear(expression: str) -> tuple[str, int, int]:
    """Read an input's size as its symbol, a factor and an offset, which is all export allows."""
    symbol = re.search(r"Symbol\('(\w+)'", expression)
    factor = re.search(r"Mul\(Integer\((-?\d+)\)", expression)
    offset = re.search(r"^Add\(.*, Integer\((-?\d+)\)\)$", expression)
    name = symbol[1] if symbol else expression
    return name, int(factor[1]) if factor else 1, int(offset[1]) if offset else 0


def _solved(expression: str, size: int, chosen: dict[str, int], option: str) -> str:
    """Choose the value of a size's symbol that gives it that size, and return the symbol."""
    symbol, factor, offset = _linear(expression)
    chosen[symbol], remainder = divmod(size - offset, factor)
    if remainder or chosen[symbol] < 1:
        raise FxsumError(
            f"The graph was exported for a {option} of {factor}·n{offset:+}, which {size:,} is not."
        )
    return symbol


def _example(
    inputs: dict[str, list[Json] | None], graph: Json, ranges: Json, request: Request
) -> tuple[Any, ...]:
    """The shapes that it was exported with. `batch` and `seq` set the first input's free sizes."""
    first = next((sizes for sizes in inputs.values() if sizes), [])
    chosen: dict[str, int] = {}
    for axis, (option, size) in enumerate((("batch", request.batch), ("seq", request.seq))):
        exported = first[axis] if axis < len(first) else {}
        if size is None or exported.get("as_int") == size:
            continue
        if "as_expr" not in exported:
            raise FxsumError(
                f"{request.name} was exported with a fixed shape, so {option} cannot be set. "
                "Export it again at that size, or with dynamic_shapes."
            )
        symbol = _solved(exported["as_expr"]["expr_str"], size, chosen, option)
        most = ranges.get(symbol, {}).get("max_val")
        if most is not None and size > most:
            request.cautions.append(
                f"{request.name} was exported for a {option} of at most {most:,}, and would refuse "
                f"{size:,}. The numbers are those of a graph without that limit."
            )
    request.uses_seq = True

    def size_of(size: Json) -> int:
        if "as_int" in size:
            return int(size["as_int"])
        symbol, factor, offset = _linear(size["as_expr"]["expr_str"])
        if symbol in chosen:
            return factor * chosen[symbol] + offset
        return int(size["as_expr"]["hint"]["as_int"])

    return tuple(
        size_of(graph["sym_int_values"][name])
        if sizes is None
        else Spec(map(size_of, sizes), DTYPES[graph["tensor_values"][name]["dtype"]])
        for name, sizes in inputs.items()
    )
