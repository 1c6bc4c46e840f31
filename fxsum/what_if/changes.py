"""Applies the options that change the model, in the order that users apply them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from fxsum.errors import FxsumError, named
from fxsum.fake.conversion import Converter
from fxsum.fake.storage import Storage, Timeline
from fxsum.fake.tensor import Fake
from fxsum.model.blocks import repeated_blocks
from fxsum.model.subject import Subject
from fxsum.what_if import tensor_parallel
from fxsum.what_if.buffers import Buffers
from fxsum.what_if.checkpointing import checkpoint_blocks
from fxsum.what_if.collectives import Group
from fxsum.what_if.fsdp import Fsdp, Policy, policy_of
from fxsum.what_if.lora import add_adapters
from fxsum.what_if.offloading import follow_offloading
from fxsum.what_if.quantisation import quantise
from fxsum.what_if.weights import resident_of

# What each way of data parallelism sends in a step: its gradients, and then its updated weights.
_SENT = {
    "ddp": ("all_reduce",),
    "zero1": ("all_reduce", "all_gather"),
    "zero2": ("reduce_scatter", "all_gather"),
}


def autocast_of(options: Mapping[str, Any]) -> torch.dtype | None:
    """Return the dtype to autocast to. Under FSDP the option is its mixed precision instead."""
    return None if options["sharding"] == "fsdp" and options["devices"] > 1 else options["autocast"]


class Changes:
    """Changes the copy of a model as the options say, and keeps what the trace needs of that."""

    def __init__(
        self, subject: Subject, converter: Converter, timeline: Timeline, options: Mapping[str, Any]
    ) -> None:
        root, split_over = subject.root, options["tensor_parallel"]
        self.buffers = Buffers(timeline, subject.dtensors)
        self.fsdp: Fsdp | None = None
        self.settings: dict[str, Any] = {}  # those that follow from how the user spread the model
        self.end_forward: Callable[[], None] = lambda: None
        self._buckets: Storage | None = None
        splits = []
        if split_over > 1:
            plan = options["tensor_parallel_plan"]
            splits = tensor_parallel.split_weights(root, converter, split_over, plan)
        packed, self.unknown_method = quantise(subject, timeline, options)
        self.is_quantised = packed > 0
        if options["quantize"] and not packed:
            raise FxsumError(
                named("quantize", options["quantize"]) + " needs linear layers or experts that are "
                "not quantised already, and this model has none.",
                option="quantize",
            )
        if options["lora"]:
            add_adapters(root, options["lora"], converter)
            subject.name_modules()
        tensor_parallel.add_collectives(splits, Group(split_over, split_over))
        if options["checkpointing"]:
            checkpoint_blocks(root)
        is_training = options["mode"] == "train"
        self.is_offloaded = follow_offloading(subject.modules.values(), self.buffers, is_training)
        self._spread(subject, converter, options)

    def _spread(self, subject: Subject, converter: Converter, options: Mapping[str, Any]) -> None:
        devices, sharding, root = options["devices"], options["sharding"], subject.root
        group = Group(devices, devices * options["tensor_parallel"])
        policies = {module: policy_of(unit) for module, unit in subject.copier.sharded.items()}
        if policies:
            if devices > 1:
                message = named("devices") + " cannot change a model that is under FSDP already."
                raise FxsumError(message, option="devices")
            self.is_offloaded |= any(policy.offloads for policy in policies.values())
            first = max(policies.values(), key=lambda policy: policy.group.devices)
            self.settings = {"devices": first.group.devices * first.replicas, "sharding": "fsdp"}
        elif devices > 1 and sharding == "fsdp":
            # Gradients are sent in the dtype of the weights' shards.
            master = next(
                (weight.dtype for weight in root.parameters() if weight.requires_grad), None
            )
            policy = Policy(group, options["autocast"], master if options["autocast"] else None)
            outer = [root] if subject.entry is root else list(root.children())
            policies = dict.fromkeys([*repeated_blocks(root), *outer], policy)
        elif devices > 1 and options["mode"] == "train":
            weights = (weight for weight in root.parameters() if isinstance(weight, Fake))
            nbytes = sum(resident_of(weight).nbytes for weight in weights if weight.requires_grad)
            if sharding != "zero2":
                self._buckets = self.buffers.new(nbytes, "temporaries")
            self.end_forward = partial(_send_all, group, _SENT[sharding], nbytes)
        if policies:
            self.fsdp = Fsdp(root, policies, converter, self.buffers)


def _send_all(group: Group, kinds: tuple[str, ...], nbytes: int) -> None:
    for kind in kinds:
        group.send(kind, nbytes)
