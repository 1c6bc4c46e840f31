"""The formats that quantised weights are stored in, and the bytes that each takes."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

from fxsum.dag.kernels import ComputeFormat

WHOLE = 2**62  # as a side of a block: all rows, or all columns


@dataclass(frozen=True)
class Format:
    """Values of some bits each, and for each block of them a scale and perhaps a zero."""

    name: str
    bits: int
    block: tuple[int, int]  # in output features and input features
    scale_bytes: float
    has_zeros: bool = False
    has_group_index: bool = False  # an int32 for each input feature, which says its group
    matrix_bytes: int = 0  # of a scale for the whole matrix, besides
    unpacks: bool = False  # its kernel first writes the whole matrix out in the compute dtype
    compute_format: ComputeFormat = ""  # what is multiplied, if not the activations' dtype

    def stored_bytes(self, outputs: int, inputs: int) -> int:
        blocks = ceil(outputs / self.block[0]) * ceil(inputs / self.block[1])
        each_block = self.scale_bytes + self.has_zeros * self.bits / 8
        rest = 4 * inputs * self.has_group_index + self.matrix_bytes
        return ceil(outputs * inputs * self.bits / 8) + ceil(blocks * each_block) + rest


def four_bit(name: str, is_nested: bool) -> Format:
    """Return bitsandbytes' format. Nested, its scales are bytes with a scale for each 256."""
    return Format(name, 4, (1, 64), 1 + 4 / 256 if is_nested else 4, unpacks=True)


FORMATS = {
    "int8": Format("int8", 8, (1, WHOLE), 4),
    "fp8": Format("fp8", 8, (128, 128), 4, compute_format="fp8"),
    "int4": Format("int4", 4, (1, 128), 2, has_zeros=True),
    "nf4": four_bit("nf4", is_nested=True),
    "mxfp4": Format("mxfp4", 4, (1, 32), 1),
    "nvfp4": Format("nvfp4", 4, (1, 16), 1, matrix_bytes=4, compute_format="fp4"),
}
