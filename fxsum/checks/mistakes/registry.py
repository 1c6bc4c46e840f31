"""The rules for mistakes, and the view of a trace that they share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TypeAlias

from fxsum._utils.frames import spelt
from fxsum.dag.records import Note
from fxsum.plans.plan import Settings
from fxsum.shape_prop.record import Operand, Record
from fxsum.tracing.trace import Trace

_CASTS = frozenset({"aten::_to_copy", "aten::clone", "aten::_unsafe_view", "aten::view"})


class Forward:
    """A traced forward pass, with the indices that let a rule skip most of its operations."""

    def __init__(self, trace: Trace, settings: Settings) -> None:
        self.trace, self.is_training = trace, settings["mode"] == "train"
        # Such what-ifs put operations of fxsum's own between the model's.
        self.is_rewritten = any(
            name.endswith("_parallel") and type(count) is int and count > 1
            for name, count in settings.items()
        )
        self.by_label: dict[str, list[Record]] = defaultdict(list)
        for operation in trace.operations:
            self.by_label[operation.label].append(operation)

    def labelled(self, labels: Iterable[str]) -> list[Record]:
        """Return the operations with any of some labels."""
        return [operation for label in labels for operation in self.by_label.get(label, ())]

    @cached_property
    def takers(self) -> dict[int, list[Record]]:
        """The operations that take each operation's results."""
        takers = defaultdict(list)
        for operation in self.trace.operations:
            for source in {operand.source for operand in operation.operands}:
                takers[source].append(operation)
        return takers

    def origin(self, operand: Operand) -> Operand:
        """Follow an operand back through views, copies and casts."""
        while operand.writer <= operand.source:
            maker = self.trace.operation(operand.source)
            if maker is None or not maker.operands or not _keeps_values(maker):
                break
            operand = maker.operands[0]
        return operand

    def maker(self, operand: Operand) -> Record | None:
        """Return the operation that computed an operand's values."""
        origin = self.origin(operand)
        return self.trace.operation(max(origin.source, origin.writer))


def _keeps_values(operation: Record) -> bool:
    return operation.family == "view" or all(call.name in _CASTS for call in operation.operators)


# A rule yields each operation at fault, with what is wrong and what to write instead.
Rule: TypeAlias = Callable[[Forward], Iterable[tuple[Record, str]]]
_RULES: dict[str, Rule] = {}


def mistake(code: str) -> Callable[[Rule], Rule]:
    """Register the rule that gives the notes of a code."""

    def register(rule: Rule) -> Rule:
        _RULES[code] = rule
        return rule

    return register


def mistakes_in(trace: Trace, settings: Settings) -> Iterator[Note]:
    """Yield a note for each mistake in an annotated trace, once for a line that many layers run."""
    forward = Forward(trace, settings)
    for code, rule in _RULES.items():
        notes: dict[tuple[str, str], Note] = {}
        for operation, message in rule(forward):
            source = spelt(operation.place)
            note = Note(code, operation.module, message, source=source)
            notes.setdefault((source, message), note)
        yield from notes.values()
