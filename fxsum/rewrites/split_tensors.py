"""What tensor-parallel frameworks keep split although the model's own code takes it whole."""

from __future__ import annotations

from math import prod

from fxsum.dag.kernels import Collective, Kernel, collective
from fxsum.rewrites.heads import heads_of
from fxsum.rewrites.timeline import Edits, made_in, retimed, spans_of
from fxsum.shape_prop.record import Record
from fxsum.tracing.trace import Trace

_LOSS_SUMS = 3  # for each token: the largest logit, the target's, and the sum of exponentials
_FLOAT32_BYTES = 4


def _is_gather(operation: Record) -> bool:
    details = (kernel.detail for kernel in operation.kernels)
    return any(
        isinstance(it, Collective) and (it.kind, it.axis) == ("all_gather", "tensor")
        for it in details
    )


def _share(kernel: Kernel, devices: int) -> Kernel:
    return kernel._replace(
        flops=kernel.flops // devices,
        read_bytes=kernel.read_bytes // devices,
        written_bytes=kernel.written_bytes // devices,
    )


def _after(trace: Trace, gather: Record) -> list[Record]:
    """List a gather, and the operations that work on all of its result."""
    found, elements = {gather.number: gather}, prod(gather.outputs[0].shape)
    for operation in trace.operations[gather.number - len(trace.inputs) :]:
        sizes = (prod(it.tensor.shape) for it in operation.operands if it.source in found)
        if not operation.macs and any(2 * size > elements for size in sizes):
            found[operation.number] = operation
    return list(found.values())


def with_split_loss(trace: Trace, devices: int) -> Trace:
    """Return the trace with its cross entropy on each device's own part of the vocabulary."""
    sizes: dict[int, int] = {}
    for gather in (it for head in heads_of(trace) for it in head.between if _is_gather(it)):
        *rows, classes = gather.outputs[0].shape
        for operation in _after(trace, gather):
            for span in spans_of(operation):
                made = made_in(trace, *span)
                sizes |= {it: size // devices for it, size in made if size > prod(rows) * classes}
            operation.saved_bytes //= devices
            operation.activation_bytes //= devices
            operation.flops //= devices
            operation.backward_flops //= devices
            operation.kernels = tuple(_share(it, devices) for it in operation.kernels)
            operation.backward_kernels = tuple(
                _share(it, devices) for it in operation.backward_kernels
            )
        # Its result stands for the device's own logits, and so does its gradient.
        sums = collective("all_reduce", prod(rows) * _FLOAT32_BYTES, devices, axis="tensor")
        gather.kernels, gather.backward_kernels = (sums,) * _LOSS_SUMS, ()
    return retimed(trace, Edits(sizes=sizes)) if sizes else trace


def with_regathering(trace: Trace, devices: int) -> Trace:
    """Return the trace with only a device's part of a gathered sequence saved, as in Megatron."""
    takers: dict[int, list[Record]] = {}
    for operation in trace.operations:
        for operand in operation.operands:
            takers.setdefault(operand.born, []).append(operation)
    sizes: dict[int, int] = {}
    for gather in filter(_is_gather, trace.operations):
        whole, part = gather.outputs[0], gather.operands[0].tensor
        if whole.shape[-1] == part.shape[-1]:
            sizes |= {it: part.nbytes for it, _ in made_in(trace, gather.start, gather.stop)}
            savers = (it for it in takers.get(gather.number, ()) if it.saved_bytes >= whole.nbytes)
            if saver := next(savers, None):
                saver.saved_bytes -= whole.nbytes - part.nbytes
                # It runs beside the product for the input's gradient.
                again = collective(
                    "all_gather", whole.nbytes, devices, overlaps=True, axis="tensor"
                )
                gather.backward_kernels += (again,)
    return retimed(trace, Edits(sizes=sizes)) if sizes else trace
