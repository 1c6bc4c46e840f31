"""What diagrams learn from an operation's kernels. No other file of theirs reads a `Kernel`."""

from __future__ import annotations

from fxsum.dag.records import Node


def is_causal(node: Node) -> bool:
    """Whether a fused attention skips the masked half of its products."""
    return any(
        kernel.family == "attention" and kernel.macs < node["macs"] for kernel in node["kernels"]
    )


def window_of(node: Node) -> int:
    """Return the number of elements in a pooling's window, or 1 if it has no fixed one."""
    return max((kernel.window for kernel in node["kernels"]), default=1)


def buffer_bytes(node: Node) -> int:
    """Return what an elementwise operation reads besides its inputs: its buffers and weights."""
    read = max((kernel.read_bytes for kernel in node["kernels"]), default=0)
    return max(read - sum(tensor.nbytes for tensor in node["inputs"]), 0)
