"""Attention that is written out, and so holds its scores."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod

from fxsum.checks.waste.registry import Dag, Edit, Waste, waste
from fxsum.dag import kernels
from fxsum.dag.records import Node, Phase

# What fused attention can do between its products: scale, mask, cast and drop.
_BETWEEN = frozenset(
    "mul div add masked_fill where to float half bfloat16 type type_as dropout contiguous".split()
    + "reshape clone".split()
)
_FEWEST_TOKENS = 32  # with fewer, the scores are no larger than the queries
_DTYPES = ("float32", *kernels.HALVES)
_BACKWARD_SHARE = 2.5  # of the forward kernel's work, as it computes the scores again


def _is_product(node: Node) -> bool:
    return node["family"] == "linear" and not node["weights"] and len(node["inputs"]) > 1


@waste("unfused-attention")
def unfused_attention(dag: Dag) -> Iterator[Waste]:
    """Find a product, a softmax and a product, whose scores the model does not return."""
    for number in dag.named("softmax"):
        node = dag.nodes[number]
        scores = node["outputs"][0]
        if len(scores.shape) < 2 or min(scores.shape[-2:]) < _FEWEST_TOKENS:
            continue
        if node["arguments"].get("dim") not in (-1, len(scores.shape) - 1):
            continue
        before, after = dag.back_through(number, _BETWEEN), _on_to_a_product(dag, number)
        if not after or not _is_product(dag.nodes[before[-1]]):
            continue
        if dag.nodes[after[-1]]["outputs"][0].dtype in _DTYPES:
            message = (
                "attention is written out, so it holds a score for each pair of tokens. Call "
                "F.scaled_dot_product_attention, or nn.MultiheadAttention with need_weights=False."
            )
            yield Waste(number, message, partial(_fuse, dag, number, [*before[::-1], *after]))


def _on_to_a_product(dag: Dag, softmax: int) -> list[int]:
    """List the nodes from a softmax to the product that it weights; none if it has other uses."""
    found, products = [softmax], []
    for number in found:
        for taker in dag.takers[number]:
            node = dag.nodes[taker]
            if _is_product(node):
                products.append(taker)
            elif node["family"] == "view" or node["name"] in _BETWEEN or not dag.takers[taker]:
                if node["kind"] == "output":
                    return []
                found += [] if taker in found else [taker]
            else:
                return []
    return [*found[1:], *products] if len(products) == 1 else []


def _fuse(dag: Dag, softmax: int, chain: list[int], edit: Edit) -> None:
    *heads, queries, keys = shape = dag.nodes[softmax]["outputs"][0].shape
    first, last, count = dag.nodes[chain[0]], dag.nodes[chain[-1]], prod(shape)
    forward = kernels.attention(
        1, queries, keys, last["outputs"][0].dtype, heads=prod(heads), kv_heads=prod(heads),
        key_width=max(first["macs"] // count, 1), value_width=max(last["macs"] // count, 1),
        is_causal=False,
    )  # fmt: skip
    backward = forward._replace(
        name="attention_backward",
        macs=round(_BACKWARD_SHARE * forward.macs),
        read_bytes=forward.read_bytes + 2 * forward.written_bytes,
        written_bytes=forward.read_bytes,
    )

    def without_scores(nbytes: int, phase: Phase) -> int:
        return 0 if nbytes in (count, 2 * count, 4 * count) else nbytes

    for number in chain:
        edit.kernels[number], edit.sizes[number] = ((), ()), without_scores
    edit.kernels[chain[-1]] = [forward], [backward] if last["backward_kernels"] else []
    if last["outputs"][0].nbytes in (2 * count, 4 * count):  # its result is as large as the scores
        del edit.sizes[chain[-1]]
