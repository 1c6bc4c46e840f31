"""`Plan`: the checked options of one analysis, for everything below the public functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from fxsum.spec import dtype_name

if TYPE_CHECKING:
    import torch

# A plan as a report keeps it: each option as a word, a number, a bool or None.
Settings: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Framework:
    """The conventions of a training loop."""

    name: str
    fuses_adam: bool = False  # "adam" and "adamw" are the fused kernels
    passes_labels: bool = False  # and keeps nothing of the output but its loss
    has_float32_shards: bool = False  # under FSDP with autocast, whatever the model is in
    syncs_each_micro_batch: bool = True  # under FSDP
    has_float32_table_moments: bool = False  # for embeddings, in 8-bit Adam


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
    )
}


@dataclass(frozen=True)
class Mesh:
    """The devices along each axis of a layout."""

    data: int = 1
    tensor: int = 1
    sharding: str | None = None  # what the data axis splits

    @property
    def size(self) -> int:
        return self.data * self.tensor

    @property
    def shards_weights(self) -> bool:
        return self.data > 1 and self.sharding in ("fsdp", "zero3")

    @property
    def is_zero(self) -> bool:
        """Whether the optimizer is DeepSpeed's, which steps float32 copies of its shards."""
        return self.data > 1 and str(self.sharding).startswith("zero")


@dataclass(frozen=True)
class Plan:
    """What to measure. `options.AnalysisOptions` says what each field means."""

    mode: str
    dtype: torch.dtype | None
    autocast: torch.dtype | None
    optimizer: str | Callable[..., Any] | None
    loss: str | Callable[[Any], Any] | None
    accumulation: int
    checkpointing: bool | Literal["selective"]
    fused_loss: bool
    compiled: bool
    lora: int | None
    quantize: str | None
    generate: int | None
    context: int | None
    tensor_parallel_plan: Mapping[str, Any] | None
    gpu: Any
    mesh: Mesh
    framework: Framework

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Plan:
        """Make a plan of a checked value for every option."""
        own: dict[str, Any] = {field.name: options.get(field.name) for field in fields(cls)}
        own["mesh"] = Mesh(options["devices"], options["tensor_parallel"], options["sharding"])
        own["framework"] = FRAMEWORKS[options["framework"]]
        if own["framework"].fuses_adam and own["optimizer"] in ("adam", "adamw"):
            own["optimizer"] = f"{own['optimizer']}-fused"
        return cls(**own)

    @property
    def is_training(self) -> bool:
        return self.mode == "train"

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """The dtype to autocast to. Under FSDP the option is its mixed precision instead."""
        return None if self.mesh.shards_weights else self.autocast

    @property
    def settings(self) -> Settings:
        """The options as a report keeps them. An estimate sets the GPU's name."""
        options = vars(self) | {
            "devices": self.mesh.data,
            "sharding": self.mesh.sharding,
            "tensor_parallel": self.mesh.tensor,
            "framework": self.framework.name,
            "gpu": None,
        }
        return {name: _saved(value) for name, value in options.items() if name != "mesh"}


def _saved(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if callable(value) or isinstance(value, Mapping):
        return value.__name__ if isinstance(value, type) else "custom"
    return dtype_name(value)
