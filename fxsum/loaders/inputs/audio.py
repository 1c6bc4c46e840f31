"""The ways in which the processors of transformers lay out sound."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from fxsum.loaders.inputs.guesses import Inputs, Situation, width_read_by
from fxsum.loaders.inputs.settings import Settings
from fxsum.spec import Spec

_SECONDS = 6  # a whole number of frames for every usual hop
_FRAMES_A_SECOND = 100
_CODES_A_SECOND = 12
_BINS = (
    "num_mel_bins",
    "num_mel_channels",
    "feature_projection_input_dim",
    "input_feat_per_channel",
    "input_feat_size",
    "feature_size",
    "input_dim",
)
_MASKS = ("input_features_mask", "feature_attention_mask", "audio_mel_mask")


def audio_layouts(situation: Situation) -> Iterator[Inputs]:
    """The likeliest first. Each is a whole set of arguments for one recording a sample."""
    settings = Settings(situation.model.config, "audio")
    has_wave = "input_values" in situation.takes
    if situation.takes.keys() & {"input_features", "audio_mel"}:
        wave = next(_waveforms(situation, settings)) if "input_values" in situation.needs else {}
        yield from (wave | layout for layout in _spectrograms(situation, settings))
    elif has_wave:
        yield from _waveforms(situation, settings)
    elif "latents" in situation.needs:  # a codec's decoder
        frames = _length(situation, _SECONDS * _CODES_A_SECOND)
        for width in _first_width(situation.model):
            yield {"latents": Spec((situation.batch, width, frames))}
            yield {"latents": Spec((situation.batch, frames, width))}


def _length(situation: Situation, default: int) -> int:
    """`seq` counts tokens wherever there are any, and else samples or frames."""
    has_tokens = situation.takes.keys() & {"input_ids", "decoder_input_ids"}
    return default if has_tokens else situation.length(default)


def _waveforms(situation: Situation, settings: Settings) -> Iterator[Inputs]:
    batch, bins = situation.batch, settings.size("num_mel_bins")
    if bins and (frames := settings.size("max_length")):
        yield {"input_values": Spec((batch, frames, bins))}  # a spectrogram, despite the name
    rate = settings.size("sampling_rate", "sample_rate", default=16_000)
    samples = _length(situation, _SECONDS * rate)
    flat, with_channels = (
        (batch, samples),
        (batch, settings.size("audio_channels", default=1), samples),
    )
    # wav2vec 2.0 and its kin take bare samples; codecs take channels.
    shapes = (flat, with_channels) if settings.get("conv_kernel") else (with_channels, flat)
    for shape in shapes:
        yield {"input_values": Spec(shape)}
    if mask := situation.accepted(padding_mask=Spec(flat, torch.long)):
        for shape in shapes:
            yield {"input_values": Spec(shape)} | mask


def _spectrograms(situation: Situation, settings: Settings) -> Iterator[Inputs]:
    batch, name = (
        situation.batch,
        "audio_mel" if "audio_mel" in situation.takes else "input_features",
    )
    # Whisper's encoder, which many models borrow, takes exactly twice its positions.
    fixed = 2 * settings.size("max_source_positions")
    free = _length(situation, _SECONDS * _FRAMES_A_SECOND)
    stated = [settings.size(key) for key in _BINS if settings.size(key)]
    for bins in dict.fromkeys([*stated, 80, 128, *_first_width(situation.model)]):
        layouts = [((batch, bins, fixed), fixed)] if fixed else []
        layouts += [((batch, free, bins), free), ((batch, bins, free), free)]
        for shape, frames in [*layouts, ((batch, 1, free, bins), free)]:
            masks = {mask: Spec((batch, frames), torch.bool) for mask in _MASKS}
            yield {name: Spec(shape)} | situation.accepted(**masks)


def _first_width(model: nn.Module) -> list[int]:
    """Some processors stack neighbouring frames, and only the first layer shows how many."""
    towers = [
        layer for name, layer in model.named_modules() if "audio" in name or "encoder" in name
    ]
    layers = (nn.Linear, nn.LayerNorm, nn.Conv1d)
    firsts = (
        next((module for module in owner.modules() if isinstance(module, layers)), None)
        for owner in [model, *towers[:1]]
    )
    return [width for first in firsts if first is not None and (width := width_read_by(first))]
