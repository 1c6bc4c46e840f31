"""Finds routers and their experts, to tell how many parameters one token does not use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from fxsum.records import ModuleInfo, Node, Weight
from fxsum.tracing.fake import Storage
from fxsum.tracing.run import Run

_TOP_ONE = ("argmax", "max")
_LOOK_BACK = 24  # operations between a router's scores and its choice


def _choices(run: Run, weights: dict[Storage, Weight]) -> Iterator[tuple[int, int, int, bool]]:
    """Each pick of some among learnt scores: its index, how many, of how many, and if by argmax."""
    operations = run.recorder.operations
    for index, operation in enumerate(operations):
        name = operation.function.name
        if name not in ("topk", *_TOP_ONE) or not operation.outputs or not operation.operands:
            continue
        scores, picked = operation.operands[0].tensor.shape, operation.outputs[-1]
        if picked.dtype != "int64" or not scores or picked.shape[: len(scores) - 1] != scores[:-1]:
            continue
        count = picked.shape[-1] if len(picked.shape) == len(scores) else 1
        recent = operations[max(index - _LOOK_BACK, 0) : index]
        if count < scores[-1] and any(
            each.resident in weights
            and len(each.tensor.shape) == 2
            and scores[-1] in each.tensor.shape
            for earlier in recent
            for each in earlier.operands
        ):
            yield index, count, scores[-1], name in _TOP_ONE


class _Experts:
    def __init__(
        self,
        modules: dict[str, ModuleInfo],
        weights: dict[Storage, Weight],
        users: dict[Storage, list[int]],
        nodes: list[Node],
    ) -> None:
        self._users, self._nodes = users, nodes
        self._children: dict[str | None, list[ModuleInfo]] = {}
        for module in modules.values():
            self._children.setdefault(module.parent, []).append(module)
        self._own: dict[str, list[tuple[Storage, Weight]]] = {}
        for storage, weight in weights.items():
            if not weight.is_buffer:
                self._own.setdefault(weight.module, []).append((storage, weight))

    def _family(self, name: str) -> list[str]:
        names = [name]
        for each in names:
            names += [child.name for child in self._children.get(each, ())]
        return names

    def _weights_under(self, name: str) -> list[tuple[Storage, Weight]]:
        return [each for module in self._family(name) for each in self._own.get(module, ())]

    def _is_stack(self, storage: Storage, weight: Weight, count: int) -> bool:
        """All experts' matrices in one tensor, as it is or as the call views it."""
        users = [self._nodes[number] for number in self._users.get(storage, ())]
        views = [
            each.shape for node in users if node["family"] == "view" for each in node["outputs"]
        ]
        return any(
            len(shape) == 3 and shape[0] == count for shape in (weight.shape, *views)
        ) and all(node["family"] != "convolution" for node in users)

    def under(self, name: str, count: int, router: int) -> list[Weight]:
        """The weights of `count` experts in a module, none of them used before the router."""
        found: dict[Storage, Weight] = {}
        for module in self._family(name):
            own = self._own.get(module, [])
            stacks = [each for each in own if self._is_stack(*each, count)]
            if stacks:  # with their biases
                stacks += [
                    each
                    for each in own
                    if each[1].shape[:1] == (count,) and len(each[1].shape) == 2
                ]
            found.update(each for each in stacks if self._is_after(each[0], router))
            children = self._children.get(module, [])
            kind, alike = (
                Counter(each.type for each in children).most_common(1)[0] if children else ("", 0)
            )
            if alike == count:
                held = [self._weights_under(each.name) for each in children if each.type == kind]
                everything = [each for expert in held for each in expert]
                if all(held) and all(self._is_after(storage, router) for storage, _ in everything):
                    found.update(everything)
        return list(found.values())

    def _is_after(self, storage: Storage, router: int) -> bool:
        users = self._users.get(storage, ())
        return all(number > router or self._nodes[number]["family"] == "view" for number in users)


def inactive_params(
    run: Run,
    modules: dict[str, ModuleInfo],
    weights: dict[Storage, Weight],
    users: dict[Storage, list[int]],
    nodes: list[Node],
) -> int:
    """A router picks k of n by their scores. Its experts are the nearest n alike that run later."""
    picks: dict[tuple[int, int], tuple[int, int]] = {}  # by call and n: the router's node, and k
    argmaxed: dict[tuple[int, int], set[int]] = {}
    for index, count, among, is_argmax in _choices(run, weights):
        key = run.recorder.operations[index].call, among
        if is_argmax:  # a top two may be written as two of them, the second over masked scores
            scores = argmaxed.setdefault(key, set())
            scores.add(run.recorder.operations[index].operands[0].born)
            count = min(len(scores), among)
        picks[key] = index + len(run.inputs), count
    if not picks:
        return 0
    experts = _Experts(modules, weights, users, nodes)
    idle: dict[str, int] = {}
    for (_, among), (router, count) in picks.items():
        name: str | None = nodes[router]["module"]
        for _ in range(3):  # the router's module, or one or two above it
            found = [] if name is None else experts.under(name, among, router)
            if found or name is None:
                idle.update({each.name: each.numel * (among - count) // among for each in found})
                break
            name = modules[name].parent
    return sum(idle.values())
