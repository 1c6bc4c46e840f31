"""Applies the options that change the model, in the order that users apply them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fxsum.errors import FxsumError, named
from fxsum.fake.conversion import Converter
from fxsum.fake.storage import Storage, Timeline
from fxsum.fake.tensor import Fake
from fxsum.model.blocks import repeated_blocks
from fxsum.model.subject import Subject
from fxsum.plans import Plan
from fxsum.what_if.buffers import Buffers
from fxsum.what_if.checkpointing import checkpoint_blocks, checkpoint_selectively
from fxsum.what_if.lora import add_adapters, has_adapters, prepare_for_qlora
from fxsum.what_if.offloading import follow_offloading
from fxsum.what_if.parallel.collectives import Group
from fxsum.what_if.parallel.exchanges import add_collectives
from fxsum.what_if.parallel.fsdp import Fsdp, Policy, policy_of
from fxsum.what_if.parallel.plans import Pair
from fxsum.what_if.parallel.splitting import Splitter
from fxsum.what_if.quantisation import quantise
from fxsum.what_if.weights import resident_of

# What each way of data parallelism sends: its gradients, and then its updated weights. Each comes
# with whether it is sent only once in a step, after the last micro-batch.
_SENT = {
    "ddp": {"all_reduce": True},
    "zero1": {"all_reduce": True, "all_gather": True},
    "zero2": {"reduce_scatter": False, "all_gather": True},
}


class Changes:
    """Changes the copy of a model as a plan says, and keeps what the trace needs of that."""

    def __init__(
        self,
        subject: Subject,
        converter: Converter,
        timeline: Timeline,
        plan: Plan,
        pairs: Sequence[Pair] | None,
    ) -> None:
        root, split_over = subject.root, plan.mesh.tensor
        self.buffers = Buffers(timeline, subject.dtensors)
        self.fsdp: Fsdp | None = None
        self.settings: dict[str, Any] = {}  # those that follow from how the user spread the model
        self.remarks: dict[Any, str] = {}  # findings, with their details
        self.split, self.unplanned = "", dict[str, str]()
        self.end_forward: Callable[[], None] = lambda: None
        self._buckets: Storage | None = None
        splits = []
        if split_over > 1:
            splitter = Splitter(root, converter, split_over, plan.tensor_parallel_plan, pairs)
            splits, self.split = splitter.splits, splitter.description
            modules = subject.modules.items()
            self.unplanned = {
                name: splitter.unplanned[module]
                for name, module in modules
                if module in splitter.unplanned
            }
            if splitter.left_whole:
                self.remarks["unsplit"] = splitter.left_whole
        quantised = quantise(subject, timeline, plan)
        if quantised.unknown_method:
            self.remarks["quantisation"] = quantised.unknown_method
        if plan.lora:
            if not add_adapters(root, plan.lora, converter, subject.is_function):
                self.remarks["no-peft"] = ""
            subject.name_modules()
        if quantised.weights and plan.is_training:
            if not has_adapters(root):
                self.remarks["frozen"] = ""
            elif quantised.is_bitsandbytes:
                prepare_for_qlora(root, converter)
        add_collectives(splits, Group(split_over, split_over))
        if plan.checkpointing == "selective":
            checkpoint_selectively(root)
        elif plan.checkpointing:
            checkpoint_blocks(root)
        modules_now = subject.modules.values()
        self.is_offloaded = follow_offloading(modules_now, self.buffers, plan.is_training)
        self._spread(subject, converter, plan)

    def _spread(self, subject: Subject, converter: Converter, plan: Plan) -> None:
        mesh, root = plan.mesh, subject.root
        group = Group(mesh.data, mesh.size)
        policies = {module: policy_of(unit) for module, unit in subject.copier.sharded.items()}
        if policies:
            if mesh.data > 1:
                message = named("devices") + " cannot change a model that is under FSDP already."
                raise FxsumError(message, option="devices")
            self.is_offloaded |= any(policy.offloads for policy in policies.values())
            first = max(policies.values(), key=lambda policy: policy.group.devices)
            self.settings = {"devices": first.group.devices * first.replicas, "sharding": "fsdp"}
        elif mesh.shards_weights:
            policy = Policy(group, plan.autocast)
            if plan.autocast:
                # Gradients are sent in the dtype of the weights' shards.
                own = (weight.dtype for weight in root.parameters() if weight.requires_grad)
                upcasts = plan.framework.has_float32_shards and not mesh.is_zero
                master = torch.float32 if upcasts else next(own, None)
                policy = policy._replace(
                    reduce_dtype=master, shard_dtype=master if upcasts else None
                )
            outer = [root] if subject.entry is root else list(root.children())
            outer = [module for module in outer if list(module.parameters())]
            policies = dict.fromkeys([*repeated_blocks(root), *outer], policy)
        elif mesh.data > 1 and plan.is_training:
            weights = (weight for weight in root.parameters() if isinstance(weight, Fake))
            nbytes = sum(resident_of(weight).nbytes for weight in weights if weight.requires_grad)
            if mesh.sharding != "zero2":
                self._buckets = self.buffers.new(nbytes, "temporaries")
            self.end_forward = partial(_send_all, group, _SENT[str(mesh.sharding)], nbytes)
        if policies:
            reduces_once = not (plan.framework.syncs_each_micro_batch or mesh.is_zero)
            self.fsdp = Fsdp(root, policies, converter, self.buffers, reduces_once)


def _send_all(group: Group, kinds: dict[str, bool], nbytes: int) -> None:
    for kind, is_once in kinds.items():
        group.send(kind, nbytes, is_once)
