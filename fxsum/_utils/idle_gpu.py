"""What stands in for `torch.cuda`'s names on a machine that has no GPU."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

_LEGACY_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
_WITHOUT_EFFECT = """
    synchronize set_device set_stream empty_cache reset_peak_memory_stats reset_max_memory_allocated
    """.split()
_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved".split()
# Code that chooses a kernel by the GPU is told of an A100. Its bandwidth is left unknown, so that
# no figure hangs on a library's tuning for one card.
_PROPERTIES = SimpleNamespace(
    name="NVIDIA A100", major=8, minor=0, multi_processor_count=108, total_memory=80 * 2**30,
    warp_size=32, is_integrated=0, memory_clock_rate=0, memory_bus_width=0,
)  # fmt: skip


class Idle:
    """A stream, an event or a context. Tensors without data have nothing to wait for."""

    cuda_stream = priority = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Idle:
        return self

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    __exit__ = synchronize = record = wait = wait_event = wait_stream = _nothing

    def record_event(self, event: Idle | None = None) -> Idle:
        return event or Idle()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Idle) -> float:
        return 0.0


def _giving(answer: object) -> Any:
    return lambda *args, **kwargs: answer


def cuda_names() -> dict[str, Any]:
    """Return the stand-ins, by the names that they replace in `torch.cuda`."""
    import torch

    return {
        **dict.fromkeys(("Stream", "Event", "stream", "device"), Idle),
        **dict.fromkeys(("current_stream", "default_stream"), _giving(Idle())),
        **dict.fromkeys(_WITHOUT_EFFECT, _giving(None)),
        **dict.fromkeys(_ZERO, _giving(0)),
        **{f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _LEGACY_TYPES},
        "is_current_stream_capturing": _giving(False),
        "is_bf16_supported": _giving(True),
        "get_device_capability": _giving((_PROPERTIES.major, _PROPERTIES.minor)),
        "get_device_name": _giving(_PROPERTIES.name),
        "get_device_properties": _giving(_PROPERTIES),
    }
