"""What an operator's schema and tags say about it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from fxsum import _torch
from fxsum._utils.random_state import own_torch_generator

# They take only a shape and a dtype from their first operand.
_SHAPE_ONLY = (
    "_like",
    "::new_empty",
    "::new_empty_strided",
    "::new_zeros",
    "::new_ones",
    "::new_full",
)
_OVERWRITING = frozenset(
    f"aten::{name}" for name in ("fill_", "zero_", "copy_", "normal_", "uniform_", "bernoulli_")
)
_UNTAGGED_ELEMENTWISE = frozenset(
    f"aten::{name}"
    for name in """
    gelu gelu_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward hardtanh
    hardtanh_backward leaky_relu leaky_relu_backward elu elu_backward softplus softplus_backward
    mish mish_backward silu_backward floor_divide rsub complex polar _prelu_kernel
    softshrink_backward hardshrink_backward __and__ __or__ __xor__
    """.split()
)


@dataclass(frozen=True, slots=True, eq=False)
class Traits:
    name: str
    parameters: dict[str, tuple[int, Any]]  # by name, each one's position and entry in the schema
    written: tuple[tuple[int, str], ...]  # the position and name of each argument it writes to
    takes_device: bool
    has_out: bool
    is_mutable: bool
    is_view: bool
    is_elementwise: bool
    is_random: bool
    is_composite: bool
    needs_values: bool  # its result or its output's shape depends on its operands' values
    ignores_first: bool
    overwrites_first: bool


def _is_elementwise(op: _torch.OpOverload, name: str) -> bool:
    namespace, _, short = name.partition("::")
    # The in-place form of an operator often lacks its tags.
    plain = short if short.endswith("__") else short.removesuffix("_")
    if torch.Tag.pointwise in op.tags or f"{namespace}::{plain}" in _UNTAGGED_ELEMENTWISE:
        return True
    packet = getattr(getattr(torch.ops, namespace), plain, None) if plain != short else None
    return packet is not None and any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
    )


@lru_cache(maxsize=4096)
def traits_of(op: _torch.OpOverload) -> Traits:
    schema = _torch.schema_of(op)
    name, tags, arguments = schema.name, op.tags, schema.arguments
    parameters = {argument.name: (at, argument) for at, argument in enumerate(arguments)}
    is_random = torch.Tag.nondeterministic_seeded in tags
    reshapes, is_mutable = torch.Tag.inplace_view in tags, schema.is_mutable
    writable = parameters.items() if is_mutable and not reshapes else ()
    return Traits(
        name=name,
        parameters=parameters,
        written=tuple(
            (position, key)
            for key, (position, argument) in writable
            if argument.alias_info is not None and argument.alias_info.is_write
        ),
        takes_device="device" in parameters and parameters["device"][1].kwarg_only,
        has_out=is_mutable and any(argument.is_out for argument in arguments),
        is_mutable=is_mutable,
        is_view=op.is_view or reshapes,
        is_elementwise=not is_random and _is_elementwise(op, name),
        is_random=is_random,
        is_composite=_torch.has_kernel(op, "CompositeImplicitAutograd")
        and not any(_torch.has_kernel(op, key) for key in ("CPU", "CompositeExplicitAutograd")),
        needs_values=torch.Tag.data_dependent_output in tags
        or torch.Tag.dynamic_output_shape in tags,
        ignores_first=name.startswith("aten::") and name.endswith(_SHAPE_ONLY),
        overwrites_first=name in _OVERWRITING,
    )


def unlisted_writes(name: str, args: tuple[Any, ...]) -> tuple[tuple[int, str], ...]:
    """Return the arguments that an operator writes to although its schema does not say so."""
    if name == "aten::native_batch_norm" and args[5]:
        return (3, "running_mean"), (4, "running_var")
    if name == "aten::batch_norm_update_stats":
        return (1, "running_mean"), (2, "running_var")
    return ()


def drawing_from(
    generator: torch.Generator, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[_torch.OpOverload, tuple[Any, ...], dict[str, Any]]:
    """Return the overload and arguments that make a random operator draw from `generator`."""
    wanted = {argument.name for argument in _torch.schema_of(op).arguments} | {"generator"}
    for name in op.overloadpacket.overloads():
        overload: _torch.OpOverload = getattr(op.overloadpacket, name)
        if {argument.name for argument in _torch.schema_of(overload).arguments} == wanted:
            return overload, args, kwargs | {"generator": generator}
    raise NotImplementedError(f"{op} takes no generator")


def run_with_own_draws(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator for real. If this thread has a generator of its own, draw from that."""
    generator = own_torch_generator() if traits_of(op).is_random else None
    if generator is not None and torch.Generator not in map(type, (*args, *kwargs.values())):
        places = [leaf.device for leaf in args if isinstance(leaf, torch.Tensor)]
        if all(
            place.type == "cpu" for place in (*places, kwargs.get("device") or generator.device)
        ):
            with suppress(NotImplementedError):
                op, args, kwargs = drawing_from(generator, op, args, kwargs)
    return op(*args, **kwargs)


_library = torch.library.Library("fxsum", "FRAGMENT")


def define(schema: str) -> None:
    """Declare an operator of fxsum's own."""
    if not hasattr(torch.ops.fxsum, schema.partition("(")[0]):
        _library.define(schema)


def implement(name: str, function: Callable[..., object]) -> None:
    """Say how such an operator's values are computed, for when `forward` reads some behind it."""
    _library.impl(name, function, "CPU", allow_override=True)
