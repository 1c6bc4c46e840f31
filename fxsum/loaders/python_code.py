"""A class, a function or an instance in the user's own code."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from fxsum._utils import process
from fxsum._utils.signatures import named_parameters, required_parameters, takes_any_keyword
from fxsum._utils.undo import applied
from fxsum.errors import FxsumError, did_you_mean
from fxsum.loaders.libraries import building, check_keys, construct, failing_as
from fxsum.loaders.request import Request, typed


def is_importable(module: str) -> bool:
    """Whether the top package exists, in the working folder too. Runs none of its code."""
    top = module.partition(".")[0]
    with _searching(os.getcwd()):
        return top in sys.modules or importlib.util.find_spec(top) is not None


def object_in_module(module: str, attribute: str, request: Request) -> Any:
    with _searching(os.getcwd()), _forgetting_weightless_modules():
        with _importing(module):
            imported = importlib.import_module(module)
        return _model_from(imported, module, attribute, request)


def object_in_file(path: Path, attribute: str, request: Request) -> Any:
    """The file is run afresh each time, so that two versions of one name can be compared."""
    if not os.path.isfile(path):
        near = did_you_mean(path.name, [sibling.name for sibling in path.parent.glob("*.py")])
        raise FxsumError(f"There is no file named '{path}'.{near}")
    file = path.absolute()
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    package = ".".join(file.parent.relative_to(root).parts)
    name = f"{package}.{file.stem}".lstrip(".")
    while name in sys.modules:
        name += "_"
    module = ModuleType(name)
    module.__file__, module.__package__ = str(file), package
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, origin=str(file))
    # Dataclasses, `inspect` and transformers look a class's module up by name.
    sys.modules[name] = module
    try:
        with _searching(str(root), str(file.parent)), _forgetting_weightless_modules(root):
            with _importing(str(path)):
                code = compile(file.read_bytes(), str(file), "exec", dont_inherit=True)
                exec(code, vars(module))
            return _model_from(module, str(path), attribute, request)
    finally:
        sys.modules.pop(name, None)


def _searching(*folders: str) -> AbstractContextManager[None]:
    return applied(partial(process.folders_searched, folders))


@contextmanager
def _importing(label: str) -> Iterator[None]:
    as_a_script = applied(partial(process.script_isolated, label))
    with as_a_script, failing_as(f"{label} failed on import"), building(label):
        yield


@contextmanager
def _forgetting_weightless_modules(beside: Path | None = None) -> Iterator[None]:
    """A later `import` must not hand the user a model that was made without its weights.

    The neighbours of a file go too: another folder may have a `layers.py` of its own.
    """
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            members = getattr(sys.modules[name], "__dict__", {})
            if _is_neighbour(name, members, beside) or any(
                map(_is_weightless, [*members.values()])
            ):
                module = sys.modules.pop(name)
                parent, _, leaf = name.rpartition(".")
                if getattr(sys.modules.get(parent), "__dict__", {}).get(leaf) is module:
                    delattr(sys.modules[parent], leaf)


def _is_weightless(member: Any) -> bool:
    # By type, since `isinstance` wakes a lazy module or a deprecated alias.
    return issubclass(type(member), nn.Module) and any(
        parameter.is_meta for parameter in member.parameters()
    )


def _is_neighbour(name: str, members: Mapping[str, Any], folder: Path | None) -> bool:
    file = members.get("__file__")
    if folder is None or not isinstance(file, str) or not file.endswith(".py"):
        return False
    # By the package's name, since a virtual environment may lie below the folder too.
    top = folder / name.partition(".")[0]
    return Path(file).with_suffix("").is_relative_to(top) and "site-packages" not in top.parts


def _is_model(member: Any) -> bool:
    return isinstance(member, nn.Module) or (
        isinstance(member, type) and issubclass(member, nn.Module)
    )


def _models_in(module: ModuleType) -> list[str]:
    return [
        name
        for name, member in vars(module).items()
        if _is_model(member)
        and (isinstance(member, nn.Module) or member.__module__ == module.__name__)
    ]


def _model_from(module: ModuleType, label: str, attribute: str, request: Request) -> Any:
    models = _models_in(module)
    listed = f" Its models are: {', '.join(models)}." if models else ""
    if not attribute:
        if len(models) != 1:
            raise FxsumError(
                f"Say which class, function or instance to build, as in {label}:Name.{listed}"
            )
        attribute = models[0]
    found: Any = module
    for part in attribute.split("."):
        with failing_as(f"{request.name} failed on import"):
            if not hasattr(found, part):
                public = [name for name in dir(found) if not name.startswith("_")]
                hint = did_you_mean(part, public) or listed
                raise FxsumError(f"{label} has nothing named {attribute!r}.{hint}")
            found = getattr(found, part)
    if isinstance(found, nn.Module) or isinstance(getattr(found, "__self__", None), nn.Module):
        request.refuse_config("is already built")
        return found
    if not callable(found):
        raise FxsumError(
            f"{request.name} is a {type(found).__name__}, not a model. Name an nn.Module's class, "
            f"an instance, or a function that returns one.{listed}"
        )
    return _called(found, request)


def _called(maker: Any, request: Request) -> Any:
    missing = [name for name in required_parameters(maker) if name not in request.config]
    if missing and not inspect.isclass(maker) and not request.config:
        if request.args or request.kwargs:
            return maker  # no factory: the function is itself what is to be measured
        raise FxsumError(
            f"{request.name} needs {', '.join(missing)}. If it returns a model, set that with "
            + typed("config={...}")
            + "; if it is the computation itself, give its inputs with "
            + typed("args=")
            + "."
        )
    if not takes_any_keyword(maker):
        check_keys(request.config, named_parameters(maker), request.name)
    if missing:
        raise FxsumError(
            f"The constructor of {request.name} needs {', '.join(missing)}. "
            f"Set each with "
            + typed("config={...}")
            + f", as in --set {missing[0]}=64. For an object such as a "
            "config, name a function that builds the model."
        )
    made = construct(lambda: maker(**request.config), request.name)
    if not callable(made):
        raise FxsumError(
            f"{request.name} returned a {type(made).__name__}, not a model. Name an nn.Module's "
            "class, an instance, or a function that returns one."
        )
    return made
