"""`Plan`: the checked options of one analysis, for everything below the public functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from fxsum.plans.frameworks import FRAMEWORKS, Framework
from fxsum.plans.mesh import Mesh
from fxsum.spec import dtype_name

if TYPE_CHECKING:
    import torch

# A plan as a report keeps it: each option as a word, a number, a bool or None.
Settings: TypeAlias = Mapping[str, Any]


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
    sequence_parallel: bool
    schedule: str
    virtual_stages: int
    gpu: Any
    mesh: Mesh
    framework: Framework

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Plan:
        """Make a plan of a checked value for every option."""
        own: dict[str, Any] = {each.name: options.get(each.name) for each in fields(cls)}
        own["mesh"] = Mesh.of(options)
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
    def is_fused(self) -> bool:
        """Whether the work between products is fused, by a compiler or in a framework's kernels."""
        return self.compiled or self.framework.fuses_kernels

    @property
    def is_staged(self) -> bool:
        """Whether one replica is traced, and each device's share follows by arithmetic."""
        return self.mesh.pipeline > 1 or self.framework.has_float32_gradients

    def for_one_replica(self) -> Plan:
        """Return the plan of one micro-batch through all stages, with no data parallelism."""
        is_mixed = self.mesh.shards_weights and self.autocast is not None
        return replace(
            self,
            mesh=replace(self.mesh, pipeline=1, sharding=None),
            accumulation=1,
            dtype=self.autocast if is_mixed else self.dtype,
            autocast=self.autocast_dtype,
        )

    @property
    def settings(self) -> Settings:
        """The options as a report keeps them. An estimate sets the GPU's name."""
        options = vars(self) | {
            "devices": self.mesh.data,
            "sharding": self.mesh.sharding,
            "tensor_parallel": self.mesh.tensor,
            "context_parallel": self.mesh.context,
            "expert_parallel": self.mesh.expert,
            "pipeline_parallel": self.mesh.pipeline,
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


def is_fused(settings: Settings) -> bool:
    """Return `Plan.is_fused` for the settings of a report."""
    framework = FRAMEWORKS.get(settings["framework"])
    return bool(settings["compiled"] or (framework and framework.fuses_kernels))
