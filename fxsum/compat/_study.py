"""One report, read by module and by call."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import nn

from fxsum import _torch
from fxsum.api import analyze
from fxsum.compat._errors import Kind, failure, refusal
from fxsum.compat._inputs import check_model
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import ModuleCall, Weight
from fxsum.errors import TraceError, printable
from fxsum.report import Report, measurements_of
from fxsum.spec import Spec

Mode = Literal["eval", "train"]
_NOTES_QUOTED = 3


class Study:
    """A report beside the user's modules, which are only read. Names are the report's."""

    def __init__(self, model: nn.Module, report: Report) -> None:
        self.data: Measurements = measurements_of(report)
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self._names = {id(module): name for name, module in self.modules.items()}
        self._held: dict[str, dict[str, Weight]] = {}

    @cached_property
    def parameters(self) -> list[Weight]:
        """Under distinct names, which packed and unregistered ones do not have in the report."""
        parameters = []
        uses: Counter[str] = Counter()
        for weight in self.data.weights:
            if not weight.is_buffer:
                earlier = uses[weight.name]
                uses[weight.name] += 1
                parameters.append(
                    weight._replace(name=f"{weight.name}_{earlier}") if earlier else weight
                )
        return parameters

    @cached_property
    def calls(self) -> list[ModuleCall]:
        """Those that Python made, and so a hook would have seen, in the order that they ended."""
        ended: list[int] = []
        running: list[int] = []
        for number, call in enumerate(self.data.calls):
            if not call.implied:
                while running and running[-1] != call.parent:
                    ended.append(running.pop())
                running.append(number)
        return [self.data.calls[number] for number in ended + running[::-1]]

    @cached_property
    def _macs_before(self) -> list[int]:
        return [0, *accumulate(node["macs"] for node in self.data.nodes)]

    def macs(self, call: ModuleCall) -> int:
        """With those of the calls that it made."""
        return self._macs_before[call.stop] - self._macs_before[call.start]

    def class_name(self, name: str) -> str:
        return printable(self.data.modules[name].type)

    def children(self, name: str) -> list[tuple[str, str]]:
        """Each child's attribute and its name, which for a shared one is under its first parent."""
        members = vars(self.modules[name])[_torch.CHILDREN].items()
        return [(key, self._names[id(child)]) for key, child in members if child is not None]

    def descendants(
        self, name: str, enters: Callable[[str], bool] = lambda name: True
    ) -> Iterator[tuple[tuple[str, ...], str]]:
        """The module and those below it, once each and parents first, with the way to each."""
        seen: set[str] = set()
        pending: list[tuple[tuple[str, ...], str]] = [((), name)]
        while pending:
            path, name = pending.pop()
            if name not in seen and (not path or enters(name)):
                seen.add(name)
                yield path, name
                pending += [((*path, key), child) for key, child in self.children(name)[::-1]]

    @cached_property
    def _own(self) -> dict[str, dict[str, Weight]]:
        own: dict[str, dict[str, Weight]] = {}
        for weight in self.parameters:
            own.setdefault(weight.module, {})[weight.name.rpartition(".")[2]] = weight
            for module, _, key in (alias.rpartition(".") for alias in weight.aliases):
                own.setdefault(module, {})[key] = weight
        # A tied weight is listed with its first owner's, so it may be out of order in the others.
        for name in own.keys() & self.modules.keys():
            keys = vars(self.modules[name])[_torch.PARAMETERS].keys()
            own[name] = {key: own[name][key] for key in keys if key in own[name]} | own[name]
        return own

    def own(self, name: str) -> dict[str, Weight]:
        """A module's own parameters by attribute, tied ones included."""
        return self._own.get(name, {})

    def held(self, name: str) -> dict[str, Weight]:
        """The distinct parameters of a module and of all below it, by their names from there."""
        if name not in self._held:
            names: dict[Weight, str] = {}
            for path, below in self.descendants(name):
                for key, weight in self.own(below).items():
                    names.setdefault(weight, ".".join((*path, key)))
            self._held[name] = {key: weight for weight, key in names.items()}
        return self._held[name]


def count(weights: Iterable[Weight]) -> int:
    return sum(weight.numel for weight in weights)


def size(weights: Iterable[Weight]) -> int:
    return sum(weight.nbytes for weight in weights)


def current_mode(model: nn.Module) -> tuple[Mode, ...]:
    """For the tools that run a model as they find it. Few can train without their targets."""
    return ("train", "eval") if getattr(model, "training", False) else ("eval",)


def _with_floats(args: Sequence[Any]) -> list[Sequence[Any]]:
    """The originals make float32 inputs. Where those fail, fxsum works out what the model takes."""
    is_open = [isinstance(arg, Spec) and arg.dtype is None for arg in args]
    if not any(is_open):
        return [args]
    floats = [
        Spec(arg.shape, torch.float32, fill=arg.fill) if flag else arg
        for arg, flag in zip(args, is_open, strict=True)
    ]
    return [floats, args]


def _first_report(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], modes: Sequence[Mode]
) -> Report:
    *attempts, last = [(given, mode) for mode in modes for given in _with_floats(args)]
    for given, mode in attempts:
        try:
            return analyze(model, args=given, kwargs=kwargs, mode=mode)
        except TraceError:
            continue
    return analyze(model, args=last[0], kwargs=kwargs, mode=last[1])


def study(
    model: nn.Module,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    modes: Sequence[Mode] = ("eval",),
    fails_with: Kind | None = None,
) -> Study:
    """Call it straight from the public function, so that a warning points at the user's line.

    With no `args` nothing runs. Of `modes`, the first that the model runs in is used.
    """
    check_model(model)
    if not args and not kwargs:
        modes = ["eval"]  # the one mode in which fxsum takes a call without arguments
    try:
        report = analyze(model) if args is None else _first_report(model, args, kwargs or {}, modes)
    except TraceError as error:
        raise failure(error, fails_with) from error.__cause__
    if args is not None and report.macs is None:
        raise refusal(fails_with or TypeError, "forward needs an input. Pass a tensor or a shape.")
    doubts = [str(note) for note in report.notes if note.inexact]
    if doubts:
        more = " fxsum.analyze(...).notes has the rest." if len(doubts) > _NOTES_QUOTED else ""
        quoted = printable(" ".join(doubts[:_NOTES_QUOTED]))
        warnings.warn(f"This summary is not exact. {quoted}{more}", stacklevel=3)
    return Study(model, report)
