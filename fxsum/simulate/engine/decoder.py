"""`Decoder`: a language model as an engine runs it, whatever the length and the batch."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from fxsum.dag.caches import CacheKind
from fxsum.dag.kernels import Packing

Split = Literal["columns", "rows", "whole"]
ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}


class Linear(NamedTuple):
    """A product with weights. An engine joins those that share their input, as q, k and v do."""

    inner: int
    columns: int
    packing: Packing
    split: Split  # by tensor parallelism
    kv_columns: int = 0  # those of `columns` that are keys or values, which are split by head
    kv_heads: int = 1

    @property
    def nbytes(self) -> int:
        return round(self.inner * self.columns * self.packing.element_bytes)


class Mixture(NamedTuple):
    """One layer's routed experts."""

    among: int
    picks: int
    hidden: int
    ffn: int  # that of a gated expert with as many weights
    packing: Packing

    @property
    def nbytes(self) -> int:
        return round(3 * self.among * self.hidden * self.ffn * self.packing.element_bytes)


class Attention(NamedTuple):
    """Attention over a cache. The widths are those of one head."""

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    kind: CacheKind = "full"
    limit: int | None = None  # the tokens in a window or a chunk, or those that an indexer selects
    latent_width: int = 0  # what a latent cache stores for a token
    latent_values: int = 0  # the part of that which is read as values
    stride: int = 1  # the tokens that a compressed cache keeps one entry for


class Indexer(NamedTuple):
    """Scores every cached token, to select those that sparse attention reads."""

    heads: int
    width: int
    stride: int = 1


class Scan(NamedTuple):
    """A recurrent layer's update of its state."""

    state_bytes: int
    width: int  # of its output


class AllReduce(NamedTuple):
    """The place where tensor parallelism sums the devices' results."""


Part: TypeAlias = Linear | Mixture | Attention | Indexer | Scan | AllReduce


class Cache(NamedTuple):
    """What one layer keeps for a sequence."""

    kind: CacheKind
    elements: int  # for each token
    heads: int = 1  # among which tensor parallelism splits it
    limit: int | None = None
    fixed_bytes: int = 0  # a recurrent state, or for each token an indexer's keys
    stride: int = 1


class Layer(NamedTuple):
    parts: tuple[Part, ...]
    caches: tuple[Cache, ...]


class Decoder(NamedTuple):
    name: str
    dtype: str
    hidden: int
    layers: tuple[Layer, ...]
    head: Linear
    table_bytes: int  # of the embeddings, which are split by vocabulary
    is_tied: bool  # the head's weight is among those
    tower_bytes: int  # of matrices that text does not pass through, such as a vision tower's
    other_bytes: int  # of norms and biases, which every device holds
    distinct_share: float  # of the parts' bytes; below 1 where layers share their weights

    @property
    def parts(self) -> list[Part]:
        return [part for layer in self.layers for part in layer.parts]

    @property
    def is_quantised(self) -> bool:
        return any(part.packing.format for part in self.parts if isinstance(part, Linear | Mixture))

    @property
    def is_sparse(self) -> bool:
        """Whether attention selects among the cached tokens, or reads a compressed cache."""
        strided = (part for part in self.parts if isinstance(part, Attention) and part.stride > 1)
        return any(strided) or any(isinstance(part, Indexer) for part in self.parts)

    @property
    def experts(self) -> int:
        """The fewest experts in a layer that has any; 0 for a dense model."""
        return min((part.among for part in self.parts if isinstance(part, Mixture)), default=0)
