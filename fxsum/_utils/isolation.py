"""Keeps the process as it was around a trace, and the trace free of the caller's settings."""

from fxsum import _torch
from fxsum._utils import process, random_state
from fxsum._utils.undo import under

isolated = under(
    process.collector_paused,
    process.deep_recursion,
    process.warnings_ignored,
    process.compiler_off,
    _torch.thread_state_set_aside,
    random_state.random_state_kept,
    random_state.entropy_counted,
)
