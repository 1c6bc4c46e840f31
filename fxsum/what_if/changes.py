"""Applies the options that change the model, in the order that users apply them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from fxsum.errors import FxsumError, named
from fxsum.fake.conversion import Converter
from fxsum.fake.storage import Storage, Timeline
from fxsum.fake.tensor import Fake
from fxsum.model.blocks import repeated_blocks
from fxsum.model.descriptions import container_kind
from fxsum.model.subject import Subject
from fxsum.plans.mesh import SENT, Group
from fxsum.plans.plan import Plan
from fxsum.what_if.buffers import Buffers
from fxsum.what_if.checkpointing import checkpoint_blocks, checkpoint_selectively
from fxsum.what_if.lora import add_adapters, has_adapters, prepare_for_qlora
from fxsum.what_if.offloading import follow_offloading
from fxsum.what_if.parallel.collectives import send
from fxsum.what_if.parallel.context import split_inputs
from fxsum.what_if.parallel.exchanges import Exchanges, Split
from fxsum.what_if.parallel.experts import ExpertSpreader, find_experts
from fxsum.what_if.parallel.fsdp import Fsdp, Policy, policy_of
from fxsum.what_if.parallel.plans import Pair
from fxsum.what_if.parallel.sequence import SequenceSplitter
from fxsum.what_if.parallel.splitting import Splitter
from fxsum.what_if.quantisation import quantise
from fxsum.what_if.weights import resident_of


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
        root, mesh = subject.root, plan.mesh
        self.buffers = Buffers(timeline, subject.dtensors)
        self.fsdp: Fsdp | None = None
        self.settings: dict[str, Any] = {}  # those that follow from how the user spread the model
        self.remarks: dict[Any, str] = {}  # findings, with their details
        self.split, self.unplanned = "", dict[str, str]()
        self.end_forward: Callable[[], None] = lambda: None
        self._buckets: Storage | None = None
        experts = find_experts(root) if mesh.expert > 1 else {}
        splits = self._split(subject, converter, plan, pairs, experts) if mesh.tensor > 1 else []
        if experts:
            ExpertSpreader(root, experts, converter, Group(mesh.expert, mesh.expert, "expert"))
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
        exchanges = Exchanges(splits, Group(mesh.tensor, mesh.tensor, "tensor"))
        sequence = SequenceSplitter(root, exchanges, experts) if plan.sequence_parallel else None
        if plan.checkpointing == "selective":
            checkpoint_selectively(root)
        elif plan.checkpointing:
            checkpoint_blocks(root)
        if sequence:
            sequence.split_at_the_ends()
        if mesh.context > 1:
            split_inputs(subject, mesh.context)
        modules_now = subject.modules.values()
        self.is_offloaded = follow_offloading(modules_now, self.buffers, plan.is_training)
        self._replicate(subject, converter, plan, experts)

    def _split(
        self,
        subject: Subject,
        converter: Converter,
        plan: Plan,
        pairs: Sequence[Pair] | None,
        experts: Mapping[nn.Module, nn.Module],
    ) -> list[Split]:
        splitter = Splitter(subject.root, converter, plan, pairs, experts)
        self.split, unplanned = splitter.description, splitter.unplanned
        modules = subject.modules.items()
        self.unplanned = {
            name: unplanned[module] for name, module in modules if module in unplanned
        }
        if splitter.left_whole:
            self.remarks["unsplit"] = splitter.left_whole
        return splitter.splits

    def _replicate(
        self, subject: Subject, converter: Converter, plan: Plan, experts: Collection[nn.Module]
    ) -> None:
        """Add data parallelism: the user's own FSDP, or the plan's sharding."""
        mesh, root = plan.mesh, subject.root
        policies = {module: policy_of(unit) for module, unit in subject.copier.sharded.items()}
        if policies:
            if mesh.replicas > 1:
                message = named("devices") + " cannot change a model that is under FSDP already."
                raise FxsumError(message, option="devices")
            self.is_offloaded |= any(policy.offloads for policy in policies.values())
            first = max(policies.values(), key=lambda policy: policy.group.devices)
            devices = first.group.devices * first.replicas.devices
            self.settings = {"devices": devices, "sharding": "fsdp"}
        elif mesh.shards_weights:
            policies = _policies(subject, plan, experts)
        elif mesh.sharding and plan.is_training:
            trained = [it for it in root.parameters() if isinstance(it, Fake) and it.requires_grad]
            sent = Counter[Group]()
            for resident in map(resident_of, trained):
                sent[mesh.holders(resident.is_expert)[0]] += resident.nbytes
            if mesh.sharding != "zero2":
                self._buckets = self.buffers.new(sent.total(), "temporaries")
            self.end_forward = partial(_send_all, sent, SENT[mesh.sharding])
        if policies:
            reduces_once = not (plan.framework.syncs_each_micro_batch or mesh.is_zero)
            self.fsdp = Fsdp(root, policies, converter, self.buffers, reduces_once)


def _policies(
    subject: Subject, plan: Plan, experts: Collection[nn.Module]
) -> dict[nn.Module, Policy]:
    """Make FSDP's units: each repeated block, each layer of spread experts, and the rest."""
    mesh, root = plan.mesh, subject.root
    shards, replicas = mesh.holders()
    policy = Policy(shards, plan.autocast, replicas=replicas)
    if plan.autocast:
        # Gradients are sent in the dtype of the weights' shards.
        own = (weight.dtype for weight in root.parameters() if weight.requires_grad)
        upcasts = plan.framework.has_float32_shards and not mesh.is_zero
        master = torch.float32 if upcasts else next(own, None)
        policy = policy._replace(reduce_dtype=master, shard_dtype=master if upcasts else None)
    outer = [root] if subject.entry is root else list(root.children())
    units = [*repeated_blocks(root), *(module for module in outer if list(module.parameters()))]
    shards, replicas = mesh.holders(of_experts=True)
    of_experts = policy._replace(group=shards, replicas=replicas, casts_inputs=False)
    spread = [
        unit
        for module in experts
        for unit in (module.children() if container_kind(module) else [module])
    ]
    return dict.fromkeys(units, policy) | dict.fromkeys(spread, of_experts)


def _send_all(sent: Mapping[Group, int], kinds: Mapping[Any, bool]) -> None:
    for group, nbytes in sent.items():
        for kind, is_once in kinds.items():
            send(group, kind, nbytes, is_once=is_once)
