"""What an engine is started with, and the requests that it gets."""

from __future__ import annotations

from typing import NamedTuple

from fxsum.hardware.gpus import Gpu

MEMORY_UTILIZATION = 0.9
_LARGE_GIB = 70


class Settings(NamedTuple):
    gpu: Gpu
    seq: int
    generate: int
    cache_dtype: str
    memory_utilization: float
    max_batched_tokens: int
    max_sequences: int
    price: float | None = None  # of one GPU for an hour

    @property
    def length(self) -> int:
        """The tokens of a whole request."""
        return self.seq + self.generate


def default_limits(gpu: Gpu) -> tuple[int, int]:
    """Return the tokens and the sequences that `vllm serve` allows a step on a GPU.

    vLLM gives the higher ones to large GPUs except the A100, which is the one without FP8.
    """
    return (8192, 1024) if gpu.memory_gib >= _LARGE_GIB and gpu.float8_tflops else (2048, 256)
