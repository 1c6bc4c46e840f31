"""From the options that a user gave to a `Plan`, or to an error that names the one at fault."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fxsum.errors import FxsumError, named, train_mode
from fxsum.plans.frameworks import FRAMEWORKS
from fxsum.plans.mesh import Mesh
from fxsum.plans.options import OPTIONS, refuse_unknown
from fxsum.plans.plan import Plan

_MOST_DEVICES = 2**20
_MOST_TURNS = 2**20  # of a micro-batch through a pipeline's chunk, in one step


def _refuse(option: str, problem: str) -> FxsumError:
    return FxsumError(f"{named(option)} {problem}", option=option)


def _check_mode(chosen: Mapping[str, Any]) -> None:
    is_training = chosen.get("mode") == "train"
    for name, value in chosen.items():
        needs_training = OPTIONS[name].needs_training and value not in (False, "torch")
        needs_training |= name == "sharding" and value in ("zero1", "zero2")
        needs_training |= name == "pipeline_parallel" and value > 1
        if needs_training and not is_training:
            message = f"{named(name)} describes a training step. Pass {train_mode()} with it."
            raise FxsumError(message, option=name, got=value)
    for name, what in ("context", "a decoding step"), ("generate", "a generation"):
        if name in chosen and is_training:
            raise _refuse(name, f"describes {what}. Pass it without {train_mode()}.")
        if name in chosen and chosen.get("context_parallel", 1) > 1:
            raise _refuse(
                "context_parallel", f"cannot split {what}. Pass it without {named(name)}."
            )


def _check_partners(chosen: Mapping[str, Any]) -> None:
    """Refuse an option that means nothing without another."""
    for name, partners, example in (
        ("sharding", ("devices", "context_parallel"), 8),
        ("tensor_parallel_plan", ("tensor_parallel",), 2),
        ("sequence_parallel", ("tensor_parallel",), 2),
    ):
        if chosen.get(name) and chosen.keys().isdisjoint(partners):
            partner = named(partners[0], example)
            raise _refuse(name, f"needs the number of devices. Pass one such as {partner}.")


def _check_layout(options: Mapping[str, Any]) -> None:
    mesh, batches, chunks = Mesh.of(options), options["accumulation"], options["virtual_stages"]
    if mesh.size > _MOST_DEVICES:
        raise _refuse("devices", f"gives {mesh.size:,} GPUs, past the limit of {_MOST_DEVICES:,}.")
    if mesh.stage % mesh.expert:
        raise _refuse(
            "expert_parallel",
            f"takes {mesh.expert} of the {mesh.stage} devices in a stage, and must divide those. "
            f"Pass more, such as {named('devices', mesh.expert)}.",
        )
    if chunks > 1 and options["schedule"] != "interleaved":
        raise _refuse("virtual_stages", f"needs {named('schedule', 'interleaved')}.")
    if mesh.pipeline > 1 and batches * chunks * mesh.pipeline > _MOST_TURNS:
        raise _refuse(
            "accumulation", f"times the pipeline's chunks is past the limit of {_MOST_TURNS:,}."
        )
    rounds = max(batches // mesh.pipeline, 1)
    if mesh.pipeline > 1 and options["schedule"] == "interleaved" and batches % rounds:
        raise _refuse(
            "accumulation",
            f"gives {batches} micro-batches, which the interleaved schedule cannot divide into "
            f"{rounds} rounds. Pass a multiple of the {mesh.pipeline} stages.",
        )


def _implied(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that follow from the framework and from other options."""
    framework = FRAMEWORKS[chosen.get("framework", "torch")]
    found = {name: OPTIONS[name].check(name, value) for name, value in framework.defaults.items()}
    if chosen.get("devices", 1) * chosen.get("context_parallel", 1) > 1:
        found["sharding"] = framework.shardings[0]
    if chosen.get("virtual_stages", 1) > 1:
        found["schedule"] = "interleaved"
    elif chosen.get("schedule") == "interleaved":
        found["virtual_stages"] = 2
    return found


def checked(given: Mapping[str, Any]) -> Plan:
    """Return the plan that some options describe."""
    refuse_unknown(given, OPTIONS)
    chosen = {
        name: OPTIONS[name].check(name, value)
        for name, value in given.items()
        if value is not None or name == "mode"
    }
    _check_mode(chosen)
    _check_partners(chosen)
    options: dict[str, Any] = {name: option.default for name, option in OPTIONS.items()}
    options |= _implied(chosen) | chosen
    options["sequence_parallel"] &= options["tensor_parallel"] > 1
    _check_layout(options)
    is_always_sharded = "sharding" in FRAMEWORKS[options["framework"]].defaults
    if Mesh.of(options).replicas == 1 and not is_always_sharded:
        options["sharding"] = None
    if options["pipeline_parallel"] == 1:
        options |= {"schedule": "1f1b", "virtual_stages": 1}
    return Plan.of(options)
