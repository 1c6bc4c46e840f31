"""Samples of a batch that influence each other."""

from __future__ import annotations

from collections.abc import Iterator

from fxsum._utils.units import format_shape
from fxsum.checks.mistakes.axes import Axis, Fate, covered_dims, has_own_dim
from fxsum.checks.mistakes.registry import Forward, mistake
from fxsum.dag.roles import role_of
from fxsum.shape_prop.record import Operand, Record
from fxsum.tracing.trace import Trace


@mistake("mixes-batch")
def mixes_batch(forward: Forward) -> Iterator[tuple[Record, str]]:
    """Find a result with a row for each sample, where each row depends on other samples too.

    The batch may be any axis of the first input, so none of them may stay independent.
    """
    trace = forward.trace
    port = _main_input(trace)
    if port is None or forward.is_rewritten:
        return
    shape = trace.inputs[port].operand.tensor.shape
    if len(shape) < 2 or shape[0] < 2 or 0 in shape:
        return
    if shape[1] == 1 and len(shape) < 4:
        return  # it may be a batch of one, with the sequence first
    batch, ends = Axis(trace, port, 0, forward.is_training), _ends(forward)
    rows = ends if batch.is_folded else [end for end in ends if end.tensor.shape[:1] == shape[:1]]
    mixed = [end for end in rows if _is_mixed(batch, end)]
    if not mixed or any(
        _may_be_the_batch(Axis(trace, port, dim, forward.is_training), mixed)
        for dim in range(1, len(shape))
        if shape[dim] > 1
    ):
        return
    if found := _culprit(trace, batch, mixed[0]):
        culprit, remedy = found
        yield culprit, f"the {shape[0]:,} samples of the batch influence each other: {remedy}"


def _main_input(trace: Trace) -> int | None:
    roles = (role_of(port.path, port.operand.tensor.dtype) for port in trace.inputs)
    return next((at for at, role in enumerate(roles) if role in ("data", "tokens")), None)


def _ends(forward: Forward) -> list[Operand]:
    """List the outputs, and what the losses are given."""
    outputs = [port.operand for port in forward.trace.outputs]
    if all(output.tensor.shape for output in outputs):
        return outputs
    labels = (
        label
        for label in forward.by_label
        if label in ("mean", "sum") or "loss" in label or "cross_entropy" in label
    )
    losses = (it for it in forward.labelled(labels) if it.outputs and not it.outputs[0].shape)
    return outputs + [loss.operands[0] for loss in losses]


def _is_mixed(batch: Axis, end: Operand) -> bool:
    state = batch.of(end)
    if isinstance(state, int):  # a reshape may have dealt the samples out over the rows
        covered = covered_dims(end.tensor.shape, state, batch.size)
        return len(covered) > 1 and covered[0] == 0
    return state is Fate.MIXED


def _may_be_the_batch(axis: Axis, ends: list[Operand]) -> bool:
    for end in ends:
        state, shape = axis.of(end), end.tensor.shape
        if isinstance(state, int) and len(covered_dims(shape, state, axis.size)) == 1:
            return True
        if state in (Fate.UNKNOWN, Fate.PAIRED) and axis.size in shape[1:] and not axis.is_features:
            return True
    return False


def _culprit(trace: Trace, batch: Axis, end: Operand) -> tuple[Record, str] | None:
    """Walk back from a mixed result to the operation at fault, and say what it does."""
    operand, mixer = end, None
    while batch.of(operand) in (Fate.MIXED, Fate.POOLED):
        if (mixer := trace.operation(operand.source)) is None:
            return None
        states = {batch.of(each): each for each in reversed(mixer.operands)}
        intact = (each for state, each in states.items() if isinstance(state, int))
        earlier = states.get(Fate.MIXED) or states.get(Fate.POOLED) or next(intact, None)
        if earlier is None:
            return None
        operand = earlier
    reshape = None
    while isinstance(step := batch.of(operand), int) and not has_own_dim(
        operand.tensor.shape, step, batch.size
    ):
        if (reshape := trace.operation(operand.source)) is None:
            return None
        operand = next(each for each in reshape.operands if isinstance(batch.of(each), int))
    if reshape is not None:
        shapes = map(format_shape, (operand.tensor.shape, reshape.outputs[0].shape))
        return reshape, (
            f"{reshape.label} from {' to '.join(shapes)} puts several in one row. It only cuts "
            "the elements anew; to move a dimension, call transpose or permute first."
        )
    if mixer is None:
        return None
    if mixer.family in ("attention", "recurrent", "linear") or mixer.label == "attention":
        layer = mixer.label if mixer.family == "recurrent" else "attention"
        return mixer, (
            f"{layer} takes the batch for its sequence. Pass batch_first=True, or transpose "
            "its input."
        )
    return mixer, f"{mixer.label} runs along the batch. Pass it another dim, such as -1."
