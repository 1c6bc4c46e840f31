"""The GPU memory that a call needs."""

from __future__ import annotations

from fxsum.dag.measurements import Measurements

# The allowance: for the CUDA context and workspaces, and a share of what comes and goes for the
# allocator's rounding and fragmentation.
_CONTEXT_BYTES, _ALLOCATOR_SHARE = 768 * 2**20, 0.1


def with_allowance(peak_bytes: int, weight_bytes: int) -> int:
    return peak_bytes + _CONTEXT_BYTES + int(_ALLOCATOR_SHARE * max(peak_bytes - weight_bytes, 0))


def memory_needed(measurements: Measurements) -> int:
    """Return the peak of the whole call with the allowance; with no call, that of the weights."""
    weights = (measurements.step or measurements.totals).param_bytes
    return with_allowance(measurements.memory_bytes or weights + measurements.buffer_bytes, weights)
