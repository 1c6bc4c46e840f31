"""Sequence parallelism: inside the blocks, a device has only its part of the sequence.

A module of a block that has matrices is a region. Its input is gathered, and its output is summed
and split in one step. Norms, dropout and residuals lie between the regions.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

from torch import Tensor, nn

from fxsum._utils.trees import replaced
from fxsum.errors import FxsumError, named
from fxsum.model.blocks import named_blocks
from fxsum.what_if.parallel.exchanges import Exchanges, exchanged


def _with_first(value: Any, is_wanted: Callable[[Tensor], bool], change: Any) -> Any:
    """Change the first tensor of some kind in nested values, wherever it stands."""
    changed: dict[int, Tensor] = {}

    def replace(tensor: Tensor) -> Tensor:
        if not changed and is_wanted(tensor):
            changed[id(tensor)] = change(tensor)
        return changed.get(id(tensor), tensor)

    return replaced(value, Tensor, replace) if isinstance(value, Tensor | tuple | list) else value


def around_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Give a module's calls to `wrapper(call, *args, **kwargs)`, outside its class's `__call__`.

    transformers checkpoints in there, so a new `forward` would be inside the checkpoint.
    """
    kind: Any = type(module)

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(kind.__call__, self), *args, **kwargs)

    module.__class__ = type(
        kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__}
    )


def _is_hidden(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() > 1


def _token_dim(hidden: Tensor) -> int:
    """Return the longest dimension but that of the features."""
    return max(range(hidden.dim() - 1), key=hidden.shape.__getitem__)


class SequenceSplitter:
    """`spread` are the modules with experts on other devices, which take a part as it is."""

    def __init__(
        self, root: nn.Module, exchanges: Exchanges, spread: Collection[nn.Module]
    ) -> None:
        self._exchanges, self._group, self._spread = exchanges, exchanges.group, spread
        self._parts: dict[str, tuple[int, int]] = {}  # a device's tokens, and their dimension
        self._ends: list[tuple[str, nn.Module, nn.Module]] = []
        blocks = named_blocks(root)
        if not blocks:
            raise FxsumError(
                f"{named('sequence_parallel')} needs repeated blocks in a ModuleList or a "
                "Sequential, and this model has none.",
                option="sequence_parallel",
            )
        for chain, names in groupby(blocks, lambda name: name.rpartition(".")[0]):
            members = [blocks[name] for name in names]
            for block in members:
                self._add_regions(chain, block)
            self._ends.append((chain, members[0], members[-1]))

    def split_at_the_ends(self) -> None:
        """Split the sequence before each first block, and gather it after each last one.

        Call it after checkpointing, so that a checkpoint keeps only a part.
        """
        for chain, first, last in self._ends:
            around_call(first, partial(self._entering, chain))
            around_call(last, partial(self._leaving, chain))

    def _add_regions(self, chain: str, holder: nn.Module, has_experts: bool = False) -> None:
        for child in holder.children():
            inner = list(child.modules())
            if child in self._spread or not any(it.dim() > 1 for it in child.parameters()):
                continue
            routes = any(module in self._spread for module in inner)
            if routes or isinstance(child, nn.ModuleList | nn.ModuleDict):
                self._add_regions(chain, child, routes)
                continue
            styles = [style for it in inner if (style := self._exchanges.styles.get(it))]
            if has_experts and not styles:  # a router takes the device's own tokens
                continue
            shares = any(style.before == "shared" for style in styles)
            sums = any(style.after == "sum" for style in styles)
            way_in = "gather and share" if shares else "gather"
            way_out = "sum and split" if sums else "split"
            # A lone column or row layer has a split tensor on its other side.
            is_lone = len(styles) == 1 and styles[0] == self._exchanges.styles.get(child)
            if is_lone and styles[0].splits == "outputs" and not styles[0].after:
                way_out = ""
            if is_lone and styles[0].splits == "inputs" and not styles[0].before:
                way_in = ""
            vars(child)["forward"] = partial(self._region, chain, way_in, way_out, child.forward)

    def _is_part(self, chain: str, devices: int, tensor: Tensor) -> bool:
        """Whether a tensor has a row of features for each token of so many devices."""
        rows = self._parts[chain][0] * devices
        return _is_hidden(tensor) and prod(tensor.shape[:-1]) == rows

    def _resized(self, chain: str, way: str, tensor: Tensor) -> Tensor:
        dim, devices = min(self._parts[chain][1], tensor.dim() - 2), self._group.devices
        size = tensor.shape[dim] * devices if "gather" in way else tensor.shape[dim] // devices
        return exchanged(tensor, self._group, way, dim, size)

    def _entering(self, chain: str, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        def split(hidden: Tensor) -> Tensor:
            dim, devices = _token_dim(hidden), self._group.devices
            if hidden.shape[dim] % devices:
                raise FxsumError(
                    f"{named('sequence_parallel')} cannot split {hidden.shape[dim]:,} tokens "
                    f"evenly over {devices} devices.",
                    option="sequence_parallel",
                )
            self._parts[chain] = prod(hidden.shape[:-1]) // devices, dim
            return self._resized(chain, "split", hidden)

        args, kwargs = _with_first((args, kwargs), _is_hidden, split)
        return plain(*args, **kwargs)

    def _leaving(self, chain: str, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = plain(*args, **kwargs)
        gather = partial(self._resized, chain, "gather")
        return _with_first(result, partial(self._is_part, chain, 1), gather)

    def _region(
        self, chain: str, way_in: str, way_out: str, plain: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        gathered: dict[int, Tensor] = {}

        def gather(tensor: Tensor) -> Tensor:
            if way_in and id(tensor) not in gathered and self._is_part(chain, 1, tensor):
                gathered[id(tensor)] = self._resized(chain, way_in, tensor)
            return gathered.get(id(tensor), tensor)

        args = tuple(gather(it) if isinstance(it, Tensor) else it for it in args)
        kwargs = {key: gather(it) if isinstance(it, Tensor) else it for key, it in kwargs.items()}
        gathered.clear()
        with self._exchanges.region():
            result = plain(*args, **kwargs)
        is_whole = partial(self._is_part, chain, self._group.devices)
        split = partial(self._resized, chain, way_out)
        return _with_first(result, is_whole, split) if way_out else result
