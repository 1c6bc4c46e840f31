"""The inputs and options of a saved report, for measuring a live model in the same way."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError, flag_of
from fxsum.hardware.gpus import as_gpu
from fxsum.plans.options import OPTIMIZERS, OPTIONS
from fxsum.spec import Spec


def options_like(saved: Measurements, given: dict[str, Any]) -> dict[str, Any]:
    """Return a saved report's options, with those that were `given` in their place."""
    own = {name: value for name, value in saved.settings.items() if value != OPTIONS[name].default}
    if saved.settings["mode"] == "train":
        own["framework"] = saved.settings["framework"]
    if "mode" in given:
        own = {name: value for name, value in own.items() if name not in ("generate", "context")}
    elif "generate" in given or "context" in given:
        own = {
            n: value for n, value in own.items() if n != "mode" and not OPTIONS[n].needs_training
        }
    if gpu := own.pop("gpu", None):
        with suppress(FxsumError):  # it was one of the user's own, and no budget rests on it
            own["gpu"] = as_gpu(gpu)
    for name, value in own.items():
        if name not in given and (
            value == "custom" or (name == "optimizer" and value not in OPTIMIZERS)
        ):
            raise FxsumError(
                f"The saved report has its own {name}, which its file does not hold. Pass "
                f"{flag_of(name)}, or save a report of both sides."
            )
    return own | given


def inputs_like(saved: Measurements, model: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return a saved report's inputs: by name if the model takes the first, else in order."""
    from fxsum._utils.signatures import base_model, named_parameters

    found: dict[str, Any] = {}
    for node in saved.inputs:
        if node["is_cache"] and saved.settings["context"]:
            continue
        (name, *inner), (shape, dtype, _) = node["name"].split("."), node["outputs"][0]
        spec = Spec(shape, None if "float" in dtype else dtype)  # a model's floats are its own
        if not inner:
            found[name] = spec
        elif inner[0].isdigit() and not inner[1:]:
            found.setdefault(name, []).append(spec)
        elif not saved.settings["context"]:
            raise FxsumError(
                f"The saved report's input {name} is a structure that its file does not hold. Pass "
                "the inputs with -i, or save a report of both sides."
            )
    takes = named_parameters(base_model(model))
    return ([], found) if next(iter(found), None) in takes else (list(found.values()), {})
