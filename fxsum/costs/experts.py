"""Finds routers and their experts, to tell how many parameters one token does not use."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from fxsum.costs.routers import Router, routers
from fxsum.dag.records import ModuleInfo, Node, Weight
from fxsum.fake.tensor import Storage
from fxsum.tracing.run import Run

_LEVELS = 3  # experts are in the router's module, or in one or two above it
# The weights of each expert; or as one entry, tensors that hold all the experts.
Group = list[list[Storage]]


class _Bond(NamedTuple):
    """How the data ties a router to some layers."""

    feeds: bool  # its choice selects their input or their weights
    meets: bool  # its choice and their output come together, or Python reads it
    is_chain: bool  # one works on another's output, which experts do not


class _Experts:
    def __init__(
        self,
        run: Run,
        modules: dict[str, ModuleInfo],
        weights: dict[Storage, Weight],
        users: dict[Storage, list[int]],
        nodes: list[Node],
    ) -> None:
        self._run, self._modules = run, modules
        self._weights, self._users, self._nodes = weights, users, nodes
        self._children: dict[str | None, list[ModuleInfo]] = {}
        for module in modules.values():
            self._children.setdefault(module.parent, []).append(module)
        self._own: dict[str, list[Storage]] = {}
        for storage, weight in weights.items():
            if not weight.is_buffer:
                self._own.setdefault(weight.module, []).append(storage)

    def of(self, router: Router) -> list[Weight]:
        name: str | None = self._nodes[router.node]["module"]
        for _ in range(_LEVELS):
            if name is None:
                break
            groups = [each for module in self._family(name) for each in self._in(module, router)]
            bonds = [(group, self._bond(group, router, name)) for group in groups]
            bonds = [(group, bond) for group, bond in bonds if bond.meets and not bond.is_chain]
            # Beside experts that are fed by the router, the others are shared ones.
            found = [group for group, bond in bonds if bond.feeds] or [group for group, _ in bonds]
            if found:
                return [self._weights[each] for group in found for held in group for each in held]
            name = self._modules[name].parent
        return []

    def _family(self, name: str) -> list[str]:
        names = [name]
        for each in names:
            names += [child.name for child in self._children.get(each, ())]
        return names

    def _under(self, module: str) -> list[Storage]:
        return [each for name in self._family(module) for each in self._own.get(name, ())]

    def _in(self, module: str, router: Router) -> Iterator[Group]:
        """What may be the experts, among a module's own parameters and its children."""
        own = [each for each in self._own.get(module, ()) if self._is_after(each, router)]
        stacks = [each for each in own if self._is_stack(each, router.among)]
        if stacks:
            rows = self._weights[stacks[0]].shape[:1]
            vectors = [
                each for each in self._under(module) if self._weights[each].shape[:-1] == rows
            ]
            yield [stacks + [each for each in vectors if self._is_after(each, router)]]
        alike: dict[object, Group] = {}
        for storage in own:
            alike.setdefault(self._weights[storage].shape, []).append([storage])
        children = self._children.get(module, [])
        for child in children if len(children) >= router.among else ():
            held = self._under(child.name)
            if held and all(self._is_after(each, router) for each in held):
                alike.setdefault(child.type, []).append(held)
        yield from (group for group in alike.values() if len(group) == router.among)

    def _is_after(self, storage: Storage, router: Router) -> bool:
        users = self._users.get(storage, ())
        return all(each > router.node or self._nodes[each]["family"] == "view" for each in users)

    def _is_stack(self, storage: Storage, count: int) -> bool:
        """All experts' matrices in one tensor, as it is, or as the call views or slices it."""
        weight = self._weights[storage]
        users = [self._nodes[number] for number in self._users.get(storage, ())]
        if len(weight.shape) < 2 or any(node["family"] == "convolution" for node in users):
            return False
        views = [
            each.shape for node in users if node["family"] == "view" for each in node["outputs"]
        ]
        # Some of a router's choices may be to skip the experts.
        is_stacked = len(weight.shape) == 3 and count / 2 < weight.shape[0] <= count
        is_stacked |= any(len(each) == 3 and each[0] == count for each in views)
        return is_stacked or any(
            len(each) > 1 and prod(each) * count == weight.numel for each in views
        )

    def _bond(self, group: Group, router: Router, host: str) -> _Bond:
        """Follows the data from the router to the end of the host module's call."""
        recorder, first = self._run.recorder, len(self._run.inputs)
        call = recorder.scopes.calls[recorder.operations[router.node - first].call]
        while call.parent is not None and call.module.startswith(f"{host}." if host else ""):
            call = recorder.scopes.calls[call.parent]
        expert_of = {storage: number for number, held in enumerate(group) for storage in held}
        chosen = {router.node}
        behind: dict[int, set[int]] = {}  # for a node, the experts that its data went through
        feeds = meets = is_chain = False
        for node in range(router.node + 1, call.stop):
            operands = recorder.operations[node - first].operands
            steered = [each for each in operands if each.source in chosen or each.writer in chosen]
            earlier = {expert for each in operands for expert in behind.get(each.source, ())}
            own = {expert_of[each.resident] for each in operands if each.resident in expert_of}
            if steered:
                chosen.add(node)
                feeds |= bool(own)
                meets |= bool(own or earlier)
            if any(each.tensor.dtype in ("int64", "bool") for each in steered):
                earlier = set()  # rows picked from a tensor that other experts wrote their rows to
            is_chain |= len(own) == 1 and bool(earlier - own)
            if own or earlier:
                behind[node] = own | earlier
        return _Bond(feeds, meets or not chosen.isdisjoint(recorder.read_by_python), is_chain)


def inactive_params(
    run: Run,
    modules: dict[str, ModuleInfo],
    weights: dict[Storage, Weight],
    users: dict[Storage, list[int]],
    nodes: list[Node],
) -> int:
    """A router picks k of n. Its experts are the nearest n alike that its choice bears on."""
    found = routers(run, weights)
    if not found:
        return 0
    experts = _Experts(run, modules, weights, users, nodes)
    idle = {
        weight.name: weight.numel * (router.among - router.picks) // router.among
        for router in found
        for weight in experts.of(router)
    }
    return sum(idle.values())
