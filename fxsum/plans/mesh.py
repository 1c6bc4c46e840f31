"""`Mesh`: how many devices each kind of parallelism has, and where they lie."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    pass

Axis = Literal["data", "tensor", "context", "expert", "pipeline"]

# What each way of data parallelism sends, if it keeps whole weights: gradients, and then updated
# weights. Each comes with whether it is sent only once in a step, after the last micro-batch.
SENT: dict[str, dict[Literal["all_reduce", "all_gather", "reduce_scatter"], bool]] = {
    "ddp": {"all_reduce": True},
    "zero1": {"all_reduce": True, "all_gather": True},
    "zero2": {"reduce_scatter": False, "all_gather": True},
}


class Group(NamedTuple):
    """Some devices that communicate. `reach` counts the consecutive ones that they lie among."""

    devices: int
    reach: int
    axis: Axis = "data"


@dataclass(frozen=True)
class Mesh:
    """The devices along each axis of a layout. Neighbours differ along the first."""

    tensor: int = 1
    context: int = 1
    data: int = 1
    pipeline: int = 1
    expert: int = 1  # no axis of its own: so many of a stage's devices share out the experts
    sharding: str | None = None  # what the replicas split
    machine: int = 8  # the devices in one

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Mesh:
        names = "tensor_parallel", "context_parallel", "devices", "pipeline_parallel"
        return cls(*map(options.__getitem__, (*names, "expert_parallel", "sharding")))

    @property
    def replicas(self) -> int:
        """The devices that have the same part of the model, and add up their gradients."""
        return self.data * self.context

    @property
    def stage(self) -> int:
        """The devices of one pipeline stage."""
        return self.tensor * self.replicas

    @property
    def size(self) -> int:
        return self.stage * self.pipeline

    @property
    def shards_weights(self) -> bool:
        return self.sharding in ("fsdp", "hsdp", "zero3")

    @property
    def is_zero(self) -> bool:
        """Whether the optimizer is DeepSpeed's, which steps float32 copies of its shards."""
        return str(self.sharding).startswith("zero")

    def holders(self, of_experts: bool = False) -> tuple[Group, Group]:
        """Return the devices that split a weight's state, and those that each have that split."""
        count = self.stage // self.expert if of_experts else self.replicas
        if self.sharding != "hsdp":
            return Group(count, self.stage), Group(1, 1)
        inside = gcd(count, max(self.machine * count // self.stage, 1))
        return Group(inside, min(self.machine, self.stage)), Group(count // inside, self.stage)
