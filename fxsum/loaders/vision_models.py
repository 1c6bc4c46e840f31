"""Models of torchvision and timm, by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fxsum._utils.signatures import named_parameters
from fxsum.errors import FxsumError, did_you_mean
from fxsum.loaders.libraries import construct, require
from fxsum.loaders.request import Request
from fxsum.spec import Spec

_LOADS_WEIGHTS = ("weights", "weights_backbone", "pretrained", "pretrained_backbone")
_FLOW_SIZE = (520, 960)  # that of torchvision's published figures


def _refuse_weights(request: Request) -> None:
    for key in (*_LOADS_WEIGHTS, "checkpoint_path"):
        if request.config.get(key):
            raise FxsumError(f"fxsum builds models without weights. Leave {key} out.")


def torchvision_model(name: str, request: Request) -> Any:
    models = require("torchvision", request.name).models
    known = models.list_models()
    if name.lower() not in known:
        hint = did_you_mean(name.lower(), known) or " torchvision.models.list_models() lists them."
        raise FxsumError(f"torchvision has no model named {name!r}.{hint}")
    _refuse_weights(request)
    builder = models.get_model_builder(name)
    # Detectors and segmenters download a backbone unless told not to.
    options = {key: None for key in named_parameters(builder) if key in _LOADS_WEIGHTS}
    model = construct(lambda: builder(**options | dict(request.config)), request.name)
    published = getattr(models.get_model_weights(name), "DEFAULT", None)
    request.example = (
        _torchvision_inputs(model, published and published.transforms(), request),
        {},
    )
    return model.eval()


def _torchvision_inputs(model: Any, transforms: Any, request: Request) -> tuple[Any, ...]:
    """The size that the default weights were published at."""
    batch, task = request.batch or 1, type(model).__module__.split(".")[2]
    if task == "detection":
        side = model.transform.min_size[-1]
        return ([Spec((3, side, side)) for _ in range(batch)],)
    if task == "optical_flow":
        return (Spec((batch, 3, *_FLOW_SIZE)),) * 2
    sides = getattr(transforms, "crop_size", None) or getattr(transforms, "resize_size", None)
    # A vision transformer is built for one size, which need not be that of its best weights.
    sides = [model.image_size] if hasattr(model, "image_size") else sides or [224]
    frames = [getattr(getattr(model, "pos_encoding", None), "temporal_size", 8) * 2]
    shape = (batch, 3, *(frames if task == "video" else ()), sides[0], sides[-1])
    return (Spec(shape),)


def timm_model(name: str, request: Request, saved: Mapping[str, Any] | None = None) -> Any:
    """`saved` holds the arguments that a config.json gives."""
    timm = require("timm", request.name)
    architecture, _, tag = name.lower().partition(".")
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture, timm.list_models()) or " timm.list_models() lists them."
        raise FxsumError(f"timm has no model named {name!r}.{hint}")
    if tag:
        tagged = timm.list_models(f"{architecture}.*", include_tags=True)
        if name.lower() not in map(str.lower, tagged):
            raise FxsumError(
                f"timm has no tag {tag!r} for {architecture}."
                + (did_you_mean(name, tagged) or " Leave the tag out.")
            )
        name = next(tagged_name for tagged_name in tagged if tagged_name.lower() == name.lower())
    _refuse_weights(request)
    options = {**(saved or {}), **request.config, "pretrained": False}
    model = construct(lambda: timm.create_model(name if tag else architecture, **options), name)
    channels, *size = model.pretrained_cfg["input_size"]
    given = options.get("img_size") or size
    size = [given, given] if isinstance(given, int) else given
    shape = (request.batch or 1, options.get("in_chans") or channels, *size)
    request.example = ((Spec(shape),), {})
    return model.eval()


def timm_model_from(config: Mapping[str, Any], request: Request) -> Any:
    """The model that a config.json in timm's own format describes."""
    pretrained = config.get("pretrained_cfg") or config
    saved = dict(config.get("model_args") or {})
    for key in (*_LOADS_WEIGHTS, "checkpoint_path", "pretrained_cfg"):
        saved.pop(key, None)
    if "num_classes" in config:
        saved.setdefault("num_classes", config["num_classes"])
    saved["pretrained_cfg_overlay"] = {
        key: tuple(value) if isinstance(value, list) else value
        for key in ("input_size", "fixed_input_size", "num_classes")
        if (value := pretrained.get(key)) is not None
    }
    return timm_model(str(config["architecture"]), request, saved)
