"""The training loops whose conventions fxsum knows, as rows of one table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Framework:
    """The conventions of a training loop."""

    name: str
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of options that are not given
    shardings: tuple[str, ...] = ("ddp", "zero1", "fsdp")  # that it has; the first is its default
    fuses_adam: bool = False  # "adam" and "adamw" are the fused kernels
    fuses_kernels: bool = False  # norms, activations and cross entropy, as a compiler would
    has_own_layers: bool = False  # so a model's own branches for torch.compile do not apply
    passes_labels: bool = False  # and keeps nothing of the output but its loss
    has_float32_shards: bool = False  # under FSDP with autocast, whatever the model is in
    has_float32_gradients: bool = False  # in one buffer, with float32 master weights
    has_float32_table_moments: bool = False  # for embeddings, in 8-bit Adam
    syncs_each_micro_batch: bool = True  # under FSDP
    overlaps_gradients: bool = True  # it sends them while the backward pass goes on
    splits_vocabulary: bool = False  # of the tables and the loss, under tensor parallelism
    regathers_sequence: bool = False  # it saves a device's part, and gathers again for backward
    keeps_receive_buffers: bool = True  # one for each micro-batch of a pipeline, as torch does
    has_even_stages: bool = False  # of a pipeline, where the blocks divide evenly


FRAMEWORKS = {
    row.name: row
    for row in (
        Framework("torch"),
        Framework(
            "transformers",
            fuses_adam=True,
            passes_labels=True,
            has_float32_shards=True,
            syncs_each_micro_batch=False,
            has_float32_table_moments=True,
        ),
        Framework(
            "torchtitan",
            defaults={
                "optimizer": "adamw",
                "autocast": "bf16",
                "sharding": "fsdp",
                "sequence_parallel": True,
            },
            shardings=("fsdp", "hsdp"),
            fuses_adam=True,
            passes_labels=True,
            has_float32_shards=True,
            has_own_layers=True,
            splits_vocabulary=True,
        ),
        Framework(
            "megatron",
            defaults={"optimizer": "adamw", "dtype": "bf16", "sequence_parallel": True},
            shardings=("ddp", "zero1"),
            fuses_adam=True,
            fuses_kernels=True,
            passes_labels=True,
            has_float32_gradients=True,
            overlaps_gradients=False,
            has_own_layers=True,
            splits_vocabulary=True,
            regathers_sequence=True,
            keeps_receive_buffers=False,
            has_even_stages=True,
        ),
    )
}
