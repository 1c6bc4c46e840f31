"""Every device that a model names is taken as the CPU, so that `.cuda()` needs no GPU."""

from __future__ import annotations

from typing import Any

import torch

MOVES = frozenset({"cuda", "cpu", "xpu", "mtia", "pin_memory"})
# What a tensor on a GPU answers.
ON_A_GPU = {"is_cuda": True, "is_cpu": False, "device": torch.device("cuda", 0), "get_device": 0}
_CPU = torch.device("cpu")


def on_the_cpu(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], keep_meta: bool = False
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of the torch function `name`, with the CPU for every device."""

    def moved(device: Any) -> Any:
        return device if keep_meta and str(device) == "meta" else _CPU

    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": moved(kwargs["device"])}
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    if name == "to" and len(args) > 1 and isinstance(args[1], str | int | torch.device):
        args = (args[0], moved(args[1]), *args[2:])
    elif name == "type" and len(args) > 1 and ".cuda." in str(args[1]):
        legacy = args[1] if isinstance(args[1], str) else f"torch.{args[1].__name__}"
        args = (args[0], legacy.replace(".cuda", ""), *args[2:])
    return args, kwargs
