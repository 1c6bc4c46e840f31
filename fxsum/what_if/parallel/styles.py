"""The ways in which a plan can split a layer, by transformers' and torch's names."""

from __future__ import annotations

from typing import Any, NamedTuple

from fxsum.errors import FxsumError, bad_option


class Style(NamedTuple):
    splits: str = ""  # a layer's "outputs" or "inputs"; for an embedding its rows are its inputs
    before: str = ""  # its input is "shared" by all devices, or they "split" it
    after: str = ""  # its outputs are to "sum" or to "gather"


COLUMNS, ROWS = Style("outputs", "shared"), Style("inputs", "", "sum")
# These two need no partner, as the tensors on both sides of the layer are whole.
COLUMNS_ALONE, ROWS_ALONE = Style("outputs", "shared", "gather"), Style("inputs", "split", "sum")
SUMMED = Style("", "shared", "sum")
_NAMES = {
    COLUMNS: "colwise packed_colwise unit_colwise",
    ROWS: "rowwise packed_rowwise unit_rowwise embedding_rowwise",
    COLUMNS_ALONE: "colwise_gather_output colwise_rep embedding_colwise",
    ROWS_ALONE: "rowwise_split_input rowwise_rep",
    Style("outputs"): "local_colwise",
    Style("inputs"): "local_rowwise local_packed_rowwise",
    SUMMED: "moe_tp_experts",
    Style(after="sum"): "gather all_reduce",
    # Experts are split in one way, whatever a plan says of their weights and their router.
    Style(): """
        replicate replicated_with_grad_allreduce mla_kv_a_proj local local_params sequence
        sequence_parallel grouped_gemm ep_router ep_dispatch_experts
        """,
}
_STYLES = {name: style for style, names in _NAMES.items() for name in names.split()}


def style_of(given: Any) -> Style:
    """Read a style's name, or one of torch's `ParallelStyle`s."""
    name = (
        given if isinstance(given, str) else type(given).__name__.removesuffix("Parallel").lower()
    )
    if name not in _STYLES:
        raise _unknown(name)
    style = _STYLES[name]
    # torch's own styles say where the input and the output lie.
    if style is COLUMNS and any(at.is_replicate() for at in getattr(given, "output_layouts", ())):
        return COLUMNS_ALONE
    if style is ROWS and any(at.is_replicate() for at in getattr(given, "input_layouts", ())):
        return ROWS_ALONE
    return style


def _unknown(name: str) -> FxsumError:
    error = bad_option("tensor_parallel_plan", name, "is no style", f"one of {', '.join(_STYLES)}")
    error.option = "tensor_parallel"
    return error
