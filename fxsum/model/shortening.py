"""A model with only the first few of its repeated blocks, which is quick to trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from torch import nn

from fxsum import _torch
from fxsum.model.blocks import named_blocks

_MOST_KEPT = 0.6  # of the blocks; a longer copy would save too little


class Shortened(NamedTuple):
    """`model` shares its blocks and weights with the original, so only ever trace it."""

    model: nn.Module
    stand_ins: list[str]  # for each of the original's blocks in order, the one that stands for it

    @property
    def repeats(self) -> Counter[str]:
        return Counter(self.stand_ins)


def _build(block: nn.Module) -> tuple[object, ...]:
    """Return a key for a block's layers, weights and switches, such as the kind of attention."""
    return tuple(
        (
            type(module),
            *(
                getattr(weight, "shape", None)
                for weight in vars(module)[_torch.PARAMETERS].values()
            ),
            *(value for value in vars(module).values() if value is None or type(value) is bool),
        )
        for module in block.modules()
    )


def _stand_ins(builds: Sequence[object]) -> list[int]:
    """Choose for each block one among the first few that stands for it.

    The first and the last stand only for themselves, as their inputs and outputs live otherwise.
    """
    inner = {build: place for place, build in reversed(list(enumerate(builds[:-1]))[1:])}
    last = builds.index(builds[-1], max(inner.values(), default=0) + 1)
    later = (inner[build] for build in builds[last:-1])
    return [*range(last), *later, last]


def _without(module: nn.Module, prefix: str, dropped: set[str], holders: set[str]) -> nn.Module:
    """Copy a module and those inside it that hold dropped blocks, and share all the others."""
    children = {
        key: _without(child, f"{prefix}{key}.", dropped, holders)
        if f"{prefix}{key}" in holders
        else child
        for key, child in vars(module)[_torch.CHILDREN].items()
        if f"{prefix}{key}" not in dropped
    }
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | {_torch.CHILDREN: children})
    return copy


def shortened(model: object) -> Shortened | None:
    """Cut each list of blocks after the last one that is needed, or return None if few would go."""
    if not isinstance(model, nn.Module):
        return None
    modules, blocks = dict(model.named_modules()), named_blocks(model)
    stand_ins: list[str] = []
    dropped: set[str] = set()
    for _, group in groupby(blocks, lambda name: name.rpartition(".")[0]):
        names = list(group)
        places = _stand_ins([_build(blocks[name]) for name in names]) if names[1:] else [0]
        stand_ins += [names[place] for place in places]
        dropped.update(names[places[-1] + 1 :])
    holders = {name.rsplit(".", up)[0] for name in dropped for up in range(1, name.count(".") + 1)}
    # A finalizer or a `forward` of the instance's own would act on the original.
    copied = (modules[name] for name in ("", *holders))
    is_plain = not any(hasattr(it, "__del__") or "forward" in vars(it) for it in copied)
    if not is_plain or len(blocks) - len(dropped) > _MOST_KEPT * len(blocks) or not dropped:
        return None
    return Shortened(_without(model, "", dropped, holders), stand_ins)
