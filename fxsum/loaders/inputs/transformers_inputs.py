"""Inputs for the models of transformers, from the signature of `forward` and the config."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from torch import nn

from fxsum._utils.signatures import named_parameters
from fxsum.errors import TraceError
from fxsum.loaders.inputs.audio import audio_layouts
from fxsum.loaders.inputs.guesses import Guess, Inputs, Situation
from fxsum.loaders.inputs.images import image_layouts
from fxsum.loaders.inputs.settings import Settings
from fxsum.loaders.inputs.text import Placeholders, companions, text_inputs

_MEDIA: dict[str, Callable[[Situation], Iterator[Inputs]]] = {
    "image": image_layouts,
    "audio": audio_layouts,
}
_PLAIN_TEXT = {"input_ids", "attention_mask"}


@dataclass(frozen=True)
class _Medium:
    """One way to pass an image or a recording, and the tokens that stand for it in the text."""

    kind: str
    inputs: Inputs
    placeholders: Placeholders | None = None


def transformers_guesses(situation: Situation) -> Iterator[Guess]:
    """With every kind of input that the model takes; failing that, with fewer."""
    layouts = {
        kind: found for kind, layouts_of in _MEDIA.items() if (found := list(layouts_of(situation)))
    }
    options = [ways for kind in layouts if (ways := _media(situation, kind, layouts[kind]))]
    read = [
        kind
        for kind, word in (("image", "pixel_values"), ("audio", "input_features"))
        if kind in layouts or any(word in name for name in situation.takes)
    ]
    choices = [
        options,
        *([option] for option in options if len(options) > 1),
        *([[]] if options else []),
    ]
    for chosen in choices:
        for media in product(*chosen):
            marks = [medium.placeholders for medium in media if medium.placeholders]
            left_out = [kind for kind in read if kind not in {medium.kind for medium in media}]
            for text in text_inputs(situation, marks):
                inputs = text | {
                    name: value for medium in media for name, value in medium.inputs.items()
                }
                inputs |= companions(situation, inputs)
                is_sure = not layouts and inputs.keys() == _PLAIN_TEXT and _is_plain(situation)
                guess = Guess(inputs, is_sure, _caution(situation, left_out))
                yield guess
                # Some configs, such as a hybrid's with no attention layer, run only without one.
                if "use_cache" in situation.takes and _is_about_the_cache(guess.failure):
                    yield Guess(inputs | {"use_cache": False}, caution=guess.caution)


def _is_plain(situation: Situation) -> bool:
    """Whether it is an ordinary language model, for which a trial would only double the time."""
    config = situation.model.config
    layers = getattr(config, "layer_types", None) or ["full_attention"]
    is_ordinary = hasattr(config, "num_hidden_layers") and "full_attention" in layers
    is_ordinary &= not hasattr(config, "num_codebooks")
    return bool(situation.model.can_generate()) and is_ordinary and not situation.given


def _is_about_the_cache(failure: TraceError | None) -> bool:
    error = failure and failure.__cause__
    frames = traceback.extract_tb(error.__traceback__) if error else ()
    return any(frame.filename.endswith("cache_utils.py") for frame in frames)


def _caution(situation: Situation, left_out: list[str]) -> str:
    if not left_out:
        return ""
    return (
        f"{situation.request.name} gets no {' or '.join(left_out)} input, since fxsum found none "
        "that fits the call. The part that reads it is in the parameters but not in the compute."
    )


def _media(situation: Situation, kind: str, layouts: list[Inputs]) -> list[_Medium]:
    """A language model reads a medium through placeholders, as many as its tower gives features."""
    config = situation.model.config
    token = Settings(config, "text").get(f"{kind}_token_id", f"{kind}_token_index")
    method = f"get_{kind}_features"
    # An outer model may pass its arguments on to an inner one, whose signature names more of them.
    owners = (module for module in situation.model.modules() if hasattr(module, method))
    owner = max(
        owners, key=lambda module: len(named_parameters(getattr(module, method))), default=None
    )
    if owner is None:
        towers = (getattr(module, f"{kind}_tower", None) for module in situation.model.modules())
        owner, method = next((tower for tower in towers if tower is not None), None), "forward"
    is_ours = "input_ids" in situation.takes and "input_ids" not in situation.given
    if type(token) is not int or owner is None or not is_ours:
        return [_Medium(kind, layout) for layout in layouts]
    for layout in layouts:
        layout = layout | {name: situation.given[name] for name in layout.keys() & situation.given}
        if count := _feature_count(owner, method, layout):
            # Gemma 3n pads a tower's features to a fixed number.
            length = getattr(config, f"{kind}_soft_tokens_per_image", count // situation.batch)
            return [_Medium(kind, layout, Placeholders(kind, token, length))]
    return []


class _Tower(nn.Module):
    """Calls a model's `get_image_features` or `get_audio_features`, or else the tower itself."""

    def __init__(self, owner: nn.Module, method: str) -> None:
        super().__init__()
        self.owner, self.method = owner, method

    def forward(self, **inputs: Any) -> Any:
        found = getattr(self.owner, self.method)(**inputs)
        return found[0] if self.method == "forward" else getattr(found, "pooler_output", found)


def _feature_count(owner: nn.Module, method: str, layout: Inputs) -> int:
    """How many vectors a tower makes of the whole batch; 0 if the layout is not its own."""
    from fxsum.api import analyze

    takes = list(named_parameters(getattr(owner, method)))
    inputs = {name: value for name, value in layout.items() if name in takes}
    # The tower may have its own name for a mask.
    masks = [value for name, value in layout.items() if "mask" in name and name not in takes]
    if method != "forward":
        inputs |= zip([name for name in takes if "mask" in name], masks, strict=False)
    try:
        report = analyze(_Tower(owner, method), kwargs=inputs)
    except TraceError:
        return 0
    return sum(prod(map(int, output.shape[:-1])) for output in report.outputs)
