"""Stand-ins for the few names of torch's that no mode sees, and that fail in a trace.

They change what all threads share, so they are put in only after a run has failed on one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fxsum import _torch
from fxsum.process import shared_between_threads

NEEDED = re.compile("no NVIDIA driver|not compiled with CUDA|torch.cuda.* not available|CausalBias")
_LEGACY_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()


def _new_mask(kind: type[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    with _torch.no_modes():
        return torch.empty(0).as_subclass(kind)


@contextmanager
@shared_between_threads
@contextmanager
def standing_in() -> Iterator[None]:
    from unittest.mock import patch  # these two are slow to import

    from torch.nn.attention.bias import CausalBias

    with ExitStack() as stack:
        stack.enter_context(patch.object(CausalBias, "__new__", staticmethod(_new_mask)))
        if not torch.cuda.is_available():
            names: dict[str, Any] = dict.fromkeys(
                ("synchronize", "set_device"), lambda *_, **__: None
            )
            names |= {f"{each}Tensor": getattr(torch, f"{each}Tensor") for each in _LEGACY_TYPES}
            stack.enter_context(patch.multiple(torch.cuda, current_device=lambda: 0, **names))
        yield
