"""Applies the rewrites that a plan asks for, in order."""

from __future__ import annotations

from fxsum.costs.registry import Prices
from fxsum.memory.cache import written_out_attention
from fxsum.plans.plan import Plan
from fxsum.rewrites.compiled import as_compiled
from fxsum.rewrites.fused_loss import with_fused_loss
from fxsum.rewrites.split_tensors import with_regathering, with_split_loss
from fxsum.tracing.trace import Trace
from fxsum.what_if.parallel.context import refusal


def _check_rings(trace: Trace) -> None:
    """Refuse a trace under context parallelism in which attention saw only one device's keys."""
    whole = (it for it in trace.operations if it.family == "attention")
    alone = [it for it in whole if all(kernel.family != "collective" for kernel in it.kernels)]
    alone += [it for scores, it in written_out_attention(trace) if scores.macs]
    for operation in alone[:1]:
        raise refusal(
            f"needs attention that runs as one kernel, and {operation.module or trace.name} writes "
            "it out. Use scaled_dot_product_attention there."
        )


def rewritten(trace: Trace, plan: Plan, prices: Prices) -> Trace:
    """Return an annotated trace as it is under a plan. The old one is useless afterwards."""
    devices = plan.mesh.tensor
    if plan.mesh.context > 1:
        _check_rings(trace)
    if plan.is_fused:
        trace = as_compiled(trace, prices)
    if devices > 1 and plan.framework.splits_vocabulary:
        trace = with_split_loss(trace, devices)
    if plan.fused_loss:
        trace = with_fused_loss(trace)
    if plan.sequence_parallel and plan.framework.regathers_sequence:
        trace = with_regathering(trace, devices)
    return trace
