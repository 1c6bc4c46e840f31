"""Finds routers and their experts, to tell how many parameters one token does not use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from fxsum.costs.routers import Router, routers
from fxsum.dag.records import Experts, ModuleInfo, Weight
from fxsum.fake.storage import Resident
from fxsum.shape_prop.record import Record
from fxsum.tracing.trace import Trace

_LEVELS = 3  # experts are in the router's module, or in one or two above it
# The weights of each expert; or as one entry, tensors that hold all the experts.
Group = list[list[Resident]]


class _Bond(NamedTuple):
    """How the data ties a router to some layers."""

    feeds: bool  # its choice selects their input or their weights
    meets: bool  # its choice and their output come together, or Python reads it
    is_chain: bool  # one works on another's output, which experts do not


class _Finder:
    """Finds the experts of a router: the nearest n alike layers that its choice affects."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._modules, self._weights = trace, trace.modules, trace.weights
        modules, weights = trace.modules, trace.weights
        self._children: dict[str | None, list[ModuleInfo]] = {}
        for module in modules.values():
            self._children.setdefault(module.parent, []).append(module)
        self._own: dict[str, list[Resident]] = {}
        for resident, weight in weights.items():
            if not weight.is_buffer:
                self._own.setdefault(weight.module, []).append(resident)

    def of(self, router: Router) -> list[Weight]:
        name: str | None = self._trace.operations[router.node - len(self._trace.inputs)].module
        for _ in range(_LEVELS):
            if name is None:
                break
            groups = [group for module in self._family(name) for group in self._in(module, router)]
            bonds = [(group, self._bond(group, router, name)) for group in groups]
            bonds = [(group, bond) for group, bond in bonds if bond.meets and not bond.is_chain]
            # Beside experts that are fed by the router, the others are shared ones.
            found = [group for group, bond in bonds if bond.feeds] or [group for group, _ in bonds]
            if found:
                return [
                    self._weights[resident]
                    for group in found
                    for held in group
                    for resident in held
                ]
            name = self._modules[name].parent
        return []

    def _family(self, name: str) -> list[str]:
        names = [name]
        for parent in names:
            names += [child.name for child in self._children.get(parent, ())]
        return names

    def _under(self, module: str) -> list[Resident]:
        return [resident for name in self._family(module) for resident in self._own.get(name, ())]

    def _in(self, module: str, router: Router) -> Iterator[Group]:
        """Yield what may be the experts, among a module's own parameters and its children."""
        own = [
            resident for resident in self._own.get(module, ()) if self._is_after(resident, router)
        ]
        stacks = [resident for resident in own if self._is_stack(resident, router.among)]
        if stacks:
            rows = self._weights[stacks[0]].shape[:1]
            vectors = [
                resident
                for resident in self._under(module)
                if self._weights[resident].shape[:-1] == rows
            ]
            yield [stacks + [vector for vector in vectors if self._is_after(vector, router)]]
        alike: dict[object, Group] = {}
        for resident in own:
            alike.setdefault(self._weights[resident].shape, []).append([resident])
        children = self._children.get(module, [])
        for child in children if len(children) >= router.among else ():
            held = self._under(child.name)
            if held and all(self._is_after(resident, router) for resident in held):
                alike.setdefault(child.type, []).append(held)
        yield from (group for group in alike.values() if len(group) == router.among)

    def _users(self, resident: Resident) -> list[Record]:
        return list(filter(None, map(self._trace.operation, self._trace.users.get(resident, ()))))

    def _is_after(self, resident: Resident, router: Router) -> bool:
        return all(
            user.number > router.node or user.family == "view" for user in self._users(resident)
        )

    def _is_stack(self, resident: Resident, count: int) -> bool:
        """Whether one tensor holds all experts' matrices, as it is or as the call views it."""
        weight, users = self._weights[resident], self._users(resident)
        if len(weight.shape) < 2 or any(user.family == "convolution" for user in users):
            return False
        views = [view.shape for user in users if user.family == "view" for view in user.outputs]
        # Some of a router's choices may be to skip the experts.
        is_stacked = len(weight.shape) == 3 and count / 2 < weight.shape[0] <= count
        is_stacked |= any(len(view) == 3 and view[0] == count for view in views)
        return is_stacked or any(
            len(view) > 1 and prod(view) * count == weight.numel for view in views
        )

    def _bond(self, group: Group, router: Router, host: str) -> _Bond:
        """Follow the data from the router to the end of the host module's call."""
        trace, first = self._trace, len(self._trace.inputs)
        call = trace.calls[trace.operations[router.node - first].call]
        while call.parent is not None and call.module.startswith(f"{host}." if host else ""):
            call = trace.calls[call.parent]
        expert_of = {resident: number for number, held in enumerate(group) for resident in held}
        chosen = {router.node}
        behind: dict[int, set[int]] = {}  # for a node, the experts that its data went through
        feeds = meets = is_chain = False
        for node in range(router.node + 1, call.stop):
            operands = trace.operations[node - first].operands
            steered = [
                operand
                for operand in operands
                if operand.source in chosen or operand.writer in chosen
            ]
            earlier = {expert for operand in operands for expert in behind.get(operand.source, ())}
            own = {
                expert_of[operand.resident] for operand in operands if operand.resident in expert_of
            }
            if steered:
                chosen.add(node)
                feeds |= bool(own)
                meets |= bool(own or earlier)
            if any(operand.tensor.dtype in ("int64", "bool") for operand in steered):
                earlier = set()  # rows picked from a tensor that other experts wrote their rows to
            is_chain |= len(own) == 1 and bool(earlier - own)
            if own or earlier:
                behind[node] = own | earlier
        return _Bond(feeds, meets or not chosen.isdisjoint(trace.read_by_python), is_chain)


def experts_of(trace: Trace) -> tuple[Experts, ...]:
    """Find each router that has experts."""
    found = routers(trace)
    if not found:
        return ()
    finder = _Finder(trace)
    places = {weight.name: place for place, weight in enumerate(trace.weights.values())}
    layers = (
        Experts(*router, tuple(places[weight.name] for weight in finder.of(router)))
        for router in found
    )
    return tuple(layer for layer in layers if layer.weights)


def inactive_params(experts: Iterable[Experts], weights: Sequence[Weight]) -> int:
    """Count the expert parameters that one token skips: (n − k)/n for each top-k router."""
    idle = {
        place: weights[place].numel * (layer.among - layer.picks) // layer.among
        for layer in experts
        for place in layer.weights
    }
    return sum(idle.values())
