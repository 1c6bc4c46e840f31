"""`Part`: a piece of a model that a view shows as one row or one box."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, TypeAlias

from fxsum.dag.measurements import SUMMED
from fxsum.views.outline.repeats import range_label

# The values of SUMMED, in its order. A `Totals` for each part would double the cost of a view.
Figures: TypeAlias = tuple[int, ...]
AT = {name: position for position, name in enumerate(SUMMED)}
PARAMS, MACS = AT["params"], AT["macs"]  # all figures before MACS measure parameters
NOTHING: Figures = (0,) * len(SUMMED)
# Repeats may differ in these, as where the first saves a tensor that all use. A run shows the mean.
AVERAGED = ("backward_macs", "backward_flops", "saved_bytes", "seconds", "measured_seconds")
_NAMES_LISTED = 4
_LONGEST_LIST = 20


def whole(figure: Any) -> Any:
    """Round a mean of counts. Any other figure stays as it is."""
    return round(figure) if type(figure) is Fraction else figure


def averaged(repeats: Sequence[Figures]) -> Figures:
    """Return the first repeat's figures, with the mean of all in place of those that vary."""
    figures: list[Any] = list(repeats[0])
    for at in map(AT.__getitem__, AVERAGED):
        column = [repeat[at] for repeat in repeats]
        if len(set(column)) > 1:
            total = sum(column)
            figures[at] = (
                total / len(column) if type(total) is float else Fraction(total, len(column))
            )
    return tuple(figures)


def added(figures: Iterable[Figures]) -> Figures:
    return tuple(map(sum, zip(NOTHING, *figures, strict=True)))


@dataclass(slots=True, eq=False)
class Part:
    """A module's call, an uncalled module, an operation, a parameter, or several of these.

    A run is `count` consecutive repeats of the same parts. A bundle is adjacent parts that share a
    row to save room. Both have `members`, and their figures are the sums over them.
    """

    kind: Literal["module", "operation", "parameter", "run", "bundle"]
    label: str  # relative to the module that it is shown under
    type: str
    module: str
    figures: Figures
    span: range = range(0)  # its operations' nodes
    held: Sequence[int] = ()  # its parameter nodes
    call: int | None = None
    members: Sequence[Part] = ()
    count: int = 1

    @property
    def period(self) -> Sequence[Part]:
        """The members of a run's first repeat."""
        return self.members[: len(self.members) // self.count]

    @property
    def each(self) -> Figures:
        """The figures of one repeat of a run."""
        length = len(self.members) // self.count
        starts = range(0, len(self.members), length)
        return averaged([added(m.figures for m in self.members[at : at + length]) for at in starts])

    @property
    def shares_weights(self) -> bool:
        """Whether this is a run whose repeats all reuse the parameters of the first."""
        return (
            self.count > 1
            and 0 < sum(m.figures[PARAMS] for m in self.period) == self.figures[PARAMS]
        )

    @property
    def is_functional(self) -> bool:
        """Whether this part contains only operations, and no modules or parameters."""
        if not self.members:
            return self.kind == "operation"
        return all(member.is_functional for member in self.period)

    @property
    def is_minor(self) -> bool:
        """Whether this part contains only operations with neither parameters nor MACs."""
        return not (self.figures[PARAMS] or self.figures[MACS]) and self.is_functional

    def pieces(self) -> Iterator[Part]:
        """Yield the modules, operations and parameters in a run or bundle, or else this part."""
        if not self.members:
            yield self
        for member in self.members:
            yield from member.pieces()

    def first_pieces(self) -> list[Part]:
        """Return its `pieces`, or for a run those of the first repeat."""
        return [piece for member in self.period or [self] for piece in member.pieces()]


def listed(names: Iterable[str]) -> str:
    """Join the first few distinct names with commas, and end with "…" if there are more."""
    distinct = list(dict.fromkeys(names))
    shown = distinct[:_NAMES_LISTED]
    while len(shown) > 1 and len(", ".join(shown)) > _LONGEST_LIST:
        shown.pop()
    return ", ".join(shown) + (", …" if len(shown) < len(distinct) else "")


def runs_of(members: Sequence[Part], period: int) -> list[Part]:
    """Fold repeats of `period` parts into a run, split where their parameter counts differ."""
    repeats = [members[at : at + period] for at in range(0, len(members), period)]
    owned = [added(part.figures for part in repeat)[:MACS] for repeat in repeats]
    if not any(map(any, owned[1:])):
        return [_run_of(members, len(repeats))]
    parts: list[Part] = []
    for _, group in groupby(zip(owned, repeats, strict=True), itemgetter(0)):
        alike = [part for _, repeat in group for part in repeat]
        parts += [_run_of(alike, len(alike) // period)] if len(alike) > period else alike
    return parts


def _run_of(members: Sequence[Part], count: int) -> Part:
    period = members[: len(members) // count]
    modules = [member for member in period if member.kind != "operation"]
    if modules:
        label = range_label([member.label for member in members if member.kind != "operation"])
    else:
        label = listed(member.label for member in period)
    first = (modules or period)[0]
    types = listed(member.type for member in modules or period)
    if len(modules) > 1:
        types = f"({types})" if "," in types and "…" not in types else f"({len(modules)} layers)"
    figures = added(member.figures for member in members)
    return Part("run", label, types, first.module, figures, members=members, count=count)


def bundle_of(members: Sequence[Part], function: str = "") -> Part:
    """Combine adjacent parts into one row or box, named after the `function` that ran them."""
    if len(members) == 1:
        return members[0]
    pieces = [piece for member in members for piece in member.pieces()]
    labels = [piece.label for piece in pieces if piece.kind != "operation"]
    if labels:
        label, size = range_label(labels), f"({len(labels)} layer{'s' * (len(labels) > 1)})"
    else:
        label, size = (
            function or listed(piece.label for piece in pieces),
            f"({len(pieces)} functions)",
        )
    figures = added(member.figures for member in members)
    return Part("bundle", label, size, pieces[0].module, figures, members=members)
