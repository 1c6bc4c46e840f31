"""`fused_loss`: the output layer and cross entropy run on one chunk of rows at a time.

Each chunk is differentiated at once, as in Liger Kernel's fused_linear_cross_entropy.py. So the
work is the plain step's, nothing of the logits is saved, and one chunk of them is alive.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import filterfalse, takewhile
from math import ceil, prod

from fxsum.dag.kernels import Product
from fxsum.errors import FxsumError, either, named
from fxsum.rewrites.heads import Head, heads_of
from fxsum.rewrites.timeline import Edits, ends_of, made_in, retimed, spans_of
from fxsum.shape_prop.record import BackwardStep, Record
from fxsum.tracing.trace import Trace

_FEWEST_CHUNKS = 8  # torchtune's default


def _chunks(head: Head) -> int:
    """Count the chunks: so many that one is no larger than the layer's input, as Liger has it."""
    product = head.products[0]
    *rows, classes = product.outputs[0].shape
    features = max(it.detail.inner for it in product.kernels if isinstance(it.detail, Product))
    return max(min(max(ceil(classes / features), _FEWEST_CHUNKS), prod(rows)), 1)


def _readers(trace: Trace, head: Head, elements: int) -> list[Record]:
    """List the operations on the logits: those that lead to the loss, and such as a z-loss."""
    wide = {operation.number for operation in (*head.products, *head.between)}
    found = []
    for operation in trace.operations[head.products[0].number - len(trace.inputs) :]:
        taken = (each for each in operation.operands if each.source in wide)
        if not any(prod(each.tensor.shape) >= elements for each in taken):
            continue
        if operation.macs:
            raise FxsumError(
                named("fused_loss") + " cannot split the logits into chunks, as "
                f"{operation.module or operation.label} multiplies them again. Leave it out.",
                option="fused_loss",
            )
        wide.add(operation.number)
        found.append(operation)
    return found


def _has_no_product(step: BackwardStep) -> bool:
    return not any(call.name.endswith("mm") for call in step.operators)


def _logits(trace: Trace, head: Head, readers: list[Record], elements: int) -> Iterator[int]:
    """Yield the blocks that hold the logits, what is computed from them, and their gradients."""
    spans = [span for reader in readers for span in spans_of(reader)]
    for product in head.products:
        # A weight's cast or gradient can have the logits' size, so these are told by their order.
        own = made_in(trace, product.start, product.stop)
        yield from [block for block, nbytes in own if nbytes == product.outputs[0].nbytes][-1:]
        steps = takewhile(_has_no_product, product.backward)
        shape = product.outputs[0].shape
        copies = (it for it in steps if it.operators and it.operators[-1].outputs)
        spans += [(it.start, it.stop) for it in copies if it.operators[-1].output.shape == shape]
    others = {*trace.buffer_kinds, *(trace.step.gradient_blocks if trace.step else ())}
    made = (event for span in spans for event in made_in(trace, *span))
    yield from (block for block, nbytes in made if nbytes >= elements and block not in others)


def _gradients(trace: Trace, head: Head) -> Iterator[int]:
    """Yield the blocks of the layer's gradients, which are there before the first chunk."""
    for product in head.products:
        for step in filterfalse(_has_no_product, product.backward):
            yield from [block for block, _ in made_in(trace, step.start, step.stop)][-1:]


def with_fused_loss(trace: Trace) -> Trace:
    """Return the trace of the same step with its logits in chunks."""
    heads = heads_of(trace)
    if not heads:
        example = either(" or pass loss=lambda output: F.cross_entropy(output, targets)", "")
        raise FxsumError(
            named("fused_loss") + " needs a linear layer whose result goes into cross entropy, "
            f"and this step has none. Give the model its labels{example}.",
            option="fused_loss",
        )
    edits, ends = Edits(), ends_of(trace)
    for head in heads:
        taken = (head.products[0].outputs[0], head.loss.operands[0].tensor)
        elements, chunks = min(prod(tensor.shape) for tensor in taken), _chunks(head)
        readers = _readers(trace, head, elements)
        parts = (*head.products, *readers)
        end = max(stop for operation in parts for _, stop in spans_of(operation))
        for block in _logits(trace, head, readers, elements):
            edits.sizes[block] = ceil(trace.timeline[block][1] / chunks)
            if ends.get(block, end) >= end:  # the model returns it
                edits.ends[block] = end
        first = min((it.start for reader in readers for it in reader.backward), default=end)
        edits.starts |= dict.fromkeys(_gradients(trace, head), first)
        for operation in readers:
            operation.saved_bytes = 0
    return retimed(trace, edits)
