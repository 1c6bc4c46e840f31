"""Logits that are held whole, although only their loss is wanted."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import ceil, prod

from fxsum._utils.units import format_shape
from fxsum.checks.waste.registry import Dag, Edit, Waste, waste
from fxsum.dag.records import Phase
from fxsum.errors import either

_BETWEEN = frozenset("to float contiguous reshape mul div tanh log_softmax".split())
_FEWEST_CLASSES = 4096
_LEAST_SHARE = 0.05  # of the peak, for the logits and the loss's copies of them
_COPIES = 3  # log-probabilities, and a gradient for each of the two
_FEWEST_CHUNKS = 8


@waste("large-logits")
def large_logits(dag: Dag) -> Iterator[Waste]:
    """Find a linear layer whose result goes to cross entropy, and is much of a step's peak."""
    measurements = dag.measurements
    if measurements.step is None or measurements.settings.get("fused_loss"):
        return
    for number in dag.named("cross_entropy", "nll_loss"):
        chain, logits = dag.back_through(number, _BETWEEN), dag.nodes[number]["inputs"][0]
        layer = dag.nodes[chain[-1]]
        if layer["family"] != "linear" or not (shape := layer["outputs"][0].shape):
            continue
        is_large = _COPIES * logits.nbytes >= _LEAST_SHARE * measurements.step.peak_bytes
        if is_large and shape[-1] >= _FEWEST_CLASSES:
            option = either("fused_loss=True", "--fused-loss")
            message = (
                f"the loss holds all {format_shape(shape)} logits. Run the last layer and the "
                f"loss in chunks, as Liger does; {option} measures that."
            )
            yield Waste(chain[-1], message, partial(_chunk, dag, chain))


def _chunk(dag: Dag, chain: list[int], edit: Edit) -> None:
    layer = dag.nodes[chain[-1]]
    logits = layer["outputs"][0]
    count = prod(logits.shape)
    fewest = min(count, prod(dag.nodes[chain[0]]["inputs"][0].shape))
    chunks = max(ceil(logits.shape[-1] * count / layer["macs"]), _FEWEST_CHUNKS)

    def one_chunk(nbytes: int, phase: Phase) -> int:
        return nbytes // chunks if nbytes >= fewest else nbytes

    def of_the_layer(nbytes: int, phase: Phase) -> int:
        return nbytes // chunks if (nbytes, phase) == (logits.nbytes, "forward") else nbytes

    edit.sizes |= dict.fromkeys(chain, one_chunk) | {chain[-1]: of_the_layer}
