"""The ways in which the models of diffusers lay out their main input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fxsum.loaders.inputs.guesses import Situation

_LATENT_SIDE = 64
_LATENT_FRAMES = 5
_PIXEL_SIDE = 256
_PIXEL_FRAMES = 17
_OTHER_CLIPS = (22, 1)
_SAMPLES = 65_536
_STEPS = 256
_PACKED_BY = {"img_ids", "img_shapes", "video_coords", "position_ids"}


@dataclass(frozen=True)
class Latent:
    """`axes` orders batch, channels, frames, height and width; "n" is all positions in a row."""

    axes: str
    batch: int
    frames: int
    height: int
    width: int
    channels: int | None = None  # where the config's own number is not that of the input

    @property
    def positions(self) -> int:
        return self.frames * self.height * self.width

    def shape(self, channels: int) -> tuple[int, ...]:
        sizes = {"b": self.batch, "c": self.channels or channels, "n": self.positions}
        sizes |= {"f": self.frames, "h": self.height, "w": self.width}
        return tuple(sizes[axis] for axis in self.axes)

    def in_patches(self, patch: Any) -> tuple[int, int, int]:
        """Frames, rows and columns, for a patch size of one number or three."""
        time, *space = patch if isinstance(patch, list | tuple) else (1, patch or 1)
        return self.frames // time, self.height // space[0], self.width // space[-1]


def _orders(situation: Situation) -> list[str]:
    """Every order of axes, those first that the class's name and its layers point to."""
    name = type(situation.model).__name__
    convolutions = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    first = next(
        (module for module in situation.model.modules() if isinstance(module, convolutions)), None
    )
    video, flat = ["bcfhw", "bfchw", "bfhwc"], ["bnc", "bcn"]
    if situation.takes.keys() & _PACKED_BY:
        likely = ["bnc"]
    elif isinstance(first, nn.Conv3d) or any(word in name for word in ("3D", "Video", "Motion")):
        likely = video
    elif isinstance(first, nn.Conv1d) or "1D" in name:
        likely = flat[::-1]
    else:
        likely = ["bchw"] if first is not None or "2D" in name else flat
    if "proj_embedding" in situation.takes:
        likely = ["bc"]  # a prior works on one embedding
    return list(dict.fromkeys([*likely, "bchw", *video, *flat]))


def latents(situation: Situation) -> list[Latent]:
    """At the config's own size, or else a usual one."""
    config = situation.model.config
    is_autoencoder = hasattr(situation.model, "encode")
    stated = config.get("sample_size") or (_PIXEL_SIDE if is_autoencoder else _LATENT_SIDE)
    sides = list(stated) if isinstance(stated, list | tuple) else [stated]
    height = config.get("sample_height") or sides[0]
    width = config.get("sample_width") or sides[-1]
    frames = _PIXEL_FRAMES if is_autoencoder else config.get("video_length") or _LATENT_FRAMES
    if stated_frames := config.get("sample_frames"):
        frames = (stated_frames - 1) // (config.get("temporal_compression_ratio") or 1) + 1
    frames += -frames % (config.get("patch_size_t") or 1)
    found = []
    for axes in _orders(situation):
        if "n" not in axes:
            size = (frames if "f" in axes else 1, height, width)
        elif "num_frames" in situation.takes:
            size = (frames, height // 4, width // 4)
        elif situation.takes.keys() & _PACKED_BY:
            size = (1, height, width)
        else:
            steps = min(_STEPS, config.get("max_position_embeddings") or _STEPS)
            size = (1, 1, config.get("sample_size") or (_SAMPLES if is_autoencoder else steps))
        latent = Latent(axes, situation.batch, *size)
        found += _for_an_autoencoder(latent) if is_autoencoder else [latent]
    return found


def _for_an_autoencoder(latent: Latent) -> list[Latent]:
    """Its config may leave the channels unsaid, and says nothing of how many frames make a clip."""
    if "n" in latent.axes:
        sound = [replace(latent, channels=1), replace(latent, channels=2)]
        return [latent, *sound, replace(latent, axes="bn")]
    clips = [replace(latent, frames=count) for count in _OTHER_CLIPS if "f" in latent.axes]
    return [latent, replace(latent, channels=3), *clips]


def latents_like(shape: tuple[int, ...], situation: Situation) -> list[Latent]:
    """The readings of a shape that the user gave."""
    found = []
    for axes in _orders(situation):
        if len(axes) == len(shape):
            size = dict(zip(axes, shape, strict=True))
            count = size.get("n", 1)
            rows = next(side for side in range(int(count**0.5), 0, -1) if count % side == 0)
            plane = (size.get("h", rows), size.get("w", count // rows))
            found.append(Latent(axes, size["b"], size.get("f", 1), *plane))
    return found
