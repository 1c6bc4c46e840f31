"""The options of an analysis, checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypedDict

import torch

from fxsum.dag.records import Settings
from fxsum.errors import FxsumError, did_you_mean
from fxsum.memory.training import OPTIMIZERS, SHARDED, OptimizerFactory
from fxsum.spec import as_dtype, dtype_name


class AnalysisOptions(TypedDict, total=False):
    mode: Literal["eval", "train"]
    dtype: torch.dtype | str | None
    autocast: torch.dtype | str | None
    optimizer: str | OptimizerFactory | None
    devices: int | None
    sharding: Literal["ddp", "zero1", "zero2", "fsdp"] | None
    context: int | None


@dataclass(frozen=True)
class Options:
    settings: Settings
    dtype: torch.dtype | None
    autocast: torch.dtype | None
    optimizer: str | OptimizerFactory | None
    checks_large_indices: bool = False  # slower, for a search that must not pass a table's end


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    names = ["args", "kwargs", *known]
    for name in given:
        if name not in names:
            raise FxsumError(
                f"{name}= is not an option of fxsum's.{did_you_mean(name, names)} To give it to "
                f"forward, pass kwargs={{{name!r}: ...}}. The options are {', '.join(names)}."
            )


def _one_of(option: str, value: object, choices: Iterable[str], more: str = "") -> str:
    name = value.lower() if isinstance(value, str) else None
    if name is None or name not in choices:
        listed = ", ".join(f'"{each}"' for each in choices)
        raise FxsumError(f"{option}={value!r} is unknown. Pass one of {listed}{more}.")
    return name


def _count(option: str, value: object, least: int) -> int | None:
    if value is None:
        return None
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise FxsumError(f"{option}={value!r} is no count. Pass a whole number of {least} or more.")
    return int(value)


def _floating(option: str, value: object, allowed: tuple[torch.dtype, ...] = ()) -> Any:
    if value is None:
        return None
    dtype = as_dtype(value)
    if not dtype.is_floating_point or (allowed and dtype not in allowed):
        wanted = (
            "torch.bfloat16 or torch.float16" if allowed else "a floating one, as torch.bfloat16"
        )
        raise FxsumError(f"{option}={dtype} is no dtype that a model runs in here. Pass {wanted}.")
    return dtype


def checked(given: Mapping[str, Any]) -> Options:
    refuse_unknown(given, AnalysisOptions.__annotations__)
    mode = _one_of("mode", given.get("mode", "eval"), ("eval", "train"))
    dtype = _floating("dtype", given.get("dtype"))
    autocast = _floating("autocast", given.get("autocast"), (torch.bfloat16, torch.float16))
    devices, context = (
        _count("devices", given.get("devices"), 1),
        _count("context", given.get("context"), 0),
    )
    optimizer, sharding = given.get("optimizer"), given.get("sharding")
    if isinstance(optimizer, torch.optim.Optimizer):
        raise FxsumError(
            "optimizer= is an instance, whose state must stay as it is. Pass a function that makes "
            f"one, as in lambda parameters: torch.optim.{type(optimizer).__name__}(parameters)."
        )
    if optimizer is not None and not callable(optimizer):
        more = ", or a function from parameters to an optimizer"
        optimizer = _one_of("optimizer", optimizer, OPTIMIZERS, more)
    if sharding is not None:
        sharding = _one_of("sharding", sharding, SHARDED)
    for option in ("optimizer", "devices", "sharding"):
        if given.get(option) is not None and mode != "train":
            raise FxsumError(f'{option}= describes a training step. Pass mode="train" with it.')
    if sharding is not None and devices is None:
        raise FxsumError("sharding= needs the number of devices. Pass one such as devices=8.")
    if context is not None and mode == "train":
        raise FxsumError('context= describes a decoding step. Pass it without mode="train".')
    optimizer_name = optimizer
    if callable(optimizer):
        optimizer_name = optimizer.__name__ if isinstance(optimizer, type) else "custom"
    settings = Settings(
        mode=mode,
        dtype=dtype and dtype_name(dtype),
        autocast=autocast and dtype_name(autocast),
        optimizer=optimizer_name,
        devices=devices or 1,
        sharding=sharding or ("ddp" if (devices or 1) > 1 else None),
        context=context,
    )
    return Options(settings, dtype, autocast, optimizer)
