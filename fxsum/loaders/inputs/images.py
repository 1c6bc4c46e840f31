"""The ways in which the processors of transformers lay out an image or a clip."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fxsum.loaders.inputs.guesses import Inputs, Situation
from fxsum.loaders.inputs.settings import Settings
from fxsum.spec import Spec

_USUAL_SIDE = 224
_DETECTION_SIDE = 640
# For a model that takes any number of patches.
_PATCHES_A_SIDE = 32


def image_layouts(situation: Situation) -> Iterator[Inputs]:
    """The likeliest first. Each is a whole set of arguments for one image a sample."""
    takes, settings = situation.takes, Settings(situation.model.config, "image")
    if takes.keys() & {"image_grid_thw", "grid_thw"}:
        yield from _patch_grids(situation, settings)
    elif takes.keys() & {"spatial_shapes", "pixel_position_ids", "flattened_patches"} or (
        "image_position_ids" in takes
    ):
        yield from _patch_lists(situation, settings)
    elif "target_sizes" in takes:
        yield from _patch_strips(situation, settings)
    elif "pixel_values" in takes:
        yield from _whole_images(situation, settings)
    elif "pixel_values_videos" in takes:
        frames = settings.size("num_frames", "frames_per_clip", default=8)
        shape = (situation.batch, frames, _channels(settings), *_sizes(situation, settings)[0])
        yield {"pixel_values_videos": Spec(shape)}


def _channels(settings: Settings) -> int:
    return settings.size("num_channels", "in_channels", "in_chans", default=3)


def _sizes(situation: Situation, settings: Settings) -> list[tuple[int, int]]:
    """Heights and widths to try: the config's own, and then usual ones."""
    is_detector = settings.get("num_queries") is not None
    stated = settings.get("image_size", "img_size", "input_size", "crop_size")
    for module in situation.model.modules():
        # A tower that timm built keeps its size in its own config.
        wrapped = getattr(module, "pretrained_cfg", {})
        if stated is None and (wrapped.get("fixed_input_size") or (wrapped and not is_detector)):
            stated = wrapped["input_size"]
    if isinstance(stated, dict):
        stated = [stated.get("height"), stated.get("width")]
    sides = list(stated) if isinstance(stated, list | tuple) else [stated]
    sizes = (
        [(sides[-2:][0], sides[-1])] if sides and all(type(side) is int for side in sides) else []
    )
    usual = [_DETECTION_SIDE] if is_detector else []
    usual += [_USUAL_SIDE, settings.size("patch_size", default=16) * _PATCHES_A_SIDE, 768]
    # The stated size may be that of one tile of the image.
    usual[-2:-2] = [4 * sizes[0][0]] if sizes else []
    return list(dict.fromkeys(sizes + [(side, side) for side in usual]))


def _whole_images(situation: Situation, settings: Settings) -> Iterator[Inputs]:
    batch, channels = situation.batch, _channels(settings)
    for height, width in _sizes(situation, settings):
        image = (channels, height, width)
        sizes = situation.accepted(image_sizes=torch.tensor([[height, width]] * batch))
        others = _other_images(situation, image)
        frames = settings.size("num_frames")
        if "aspect_ratio_ids" in situation.takes:
            tiles = settings.size("max_num_tiles", default=1)
            yield {
                "pixel_values": Spec((batch, 1, tiles, *image)),
                "aspect_ratio_ids": Spec((batch, 1), torch.long),
                "aspect_ratio_mask": Spec((batch, 1, tiles), torch.long),
            }
        if frames:
            yield {"pixel_values": Spec((batch, frames, *image))} | others
        if resolutions := settings.get("image_grid_pinpoints"):
            # The image is cut into tiles at the smallest resolution, after a thumbnail of it all.
            whole = min(resolutions, key=lambda size: size[0] * size[1])
            tiles = 1 + whole[0] // height * (whole[1] // width)
            sizes = {"image_sizes": torch.tensor([list(whole)] * batch)}
            yield {"pixel_values": Spec((batch, tiles, *image))} | sizes
        plain = {"pixel_values": Spec((batch, *image))} | others
        # A tower with no size of its own, such as Pixtral's, is told each image's.
        if sizes and settings.get("image_seq_length") is None:
            yield plain | sizes
        yield plain
        if sizes:
            yield plain | sizes
        # A list of images for each sample, in which one of all zeros is padding.
        yield {"pixel_values": Spec((batch, 1, *image), fill=1)} | others
        # The pair that a matcher compares.
        yield {"pixel_values": Spec((batch, 2, *image))} | others


def _other_images(situation: Situation, image: tuple[int, int, int]) -> Inputs:
    batch = situation.batch
    others: Inputs = {
        name: Spec((batch, *image))
        for name in situation.needs
        if name in ("prompt_pixel_values", "prompt_masks")
    }
    if "perceiver_embeddings" in situation.takes:
        others["image_attention_mask"] = Spec((batch, 1, 1), torch.long)
    if "high_res_pixel_values" in situation.takes:
        side = situation.model.config.high_res_vision_config.image_size
        others["high_res_pixel_values"] = Spec((batch, image[0], side, side))
    return others


def _patch_grids(situation: Situation, settings: Settings) -> Iterator[Inputs]:
    """All the batch's patches in one list, with each image's frames, rows and columns beside it."""
    batch, channels = situation.batch, _channels(settings)
    patch = settings.size("patch_size", "spatial_patch_size", default=14)
    frames = settings.size("temporal_patch_size", "patch_temporal", default=1)
    merge = settings.size("spatial_merge_size", "merge_size", "pooling_kernel_size", default=1)
    side = _PATCHES_A_SIDE // (2 * merge) * 2 * merge
    grid = torch.tensor([[1, side, side]] * batch)
    merges = torch.full((batch,), merge)
    others = situation.accepted(
        image_grid_thw=grid, grid_thw=grid, merge_sizes=merges, image_merge_sizes=merges
    )
    name = "pixel_values" if "pixel_values" in situation.takes else "hidden_states"
    count, area = batch * side * side, patch * patch
    shapes = [
        (count, channels * frames * area),
        (count, channels * area),
        (count, channels, patch, patch),
        (1, count, channels, patch, patch),
        (count, frames, patch, patch, channels),
    ]
    for shape in dict.fromkeys(shapes):
        yield {name: Spec(shape)} | others


def _patch_lists(situation: Situation, settings: Settings) -> Iterator[Inputs]:
    """Each image as a row of flat patches, with the place of each or the shape of the whole."""
    batch = situation.batch
    side = round(settings.size("num_patches", default=256) ** 0.5)
    side *= settings.size("pooling_kernel_size", default=1)
    places = (
        torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1).repeat(batch, 1, 1)
    )
    others = situation.accepted(
        spatial_shapes=torch.tensor([[side, side]] * batch),
        pixel_attention_mask=Spec((batch, side * side), torch.int32),
        pixel_position_ids=places,
        image_position_ids=places,
    )
    if "flattened_patches" in situation.takes:
        # The first two numbers of a patch are its row and its column.
        width = 2 + settings.size("patch_embed_hidden_size", default=768)
        yield {"flattened_patches": Spec((batch, side * side, width), fill=1)}
        return
    for patch in dict.fromkeys(settings.size(name) for name in ("patch_size", "model_patch_size")):
        if patch:
            yield {
                "pixel_values": Spec((batch, side * side, _channels(settings) * patch**2))
            } | others


def _patch_strips(situation: Situation, settings: Settings) -> Iterator[Inputs]:
    """All the batch's patches side by side in one strip, a patch high."""
    patch, side = settings.size("patch_size", default=14), _PATCHES_A_SIDE
    yield {
        "pixel_values": Spec(
            (1, _channels(settings), patch, situation.batch * side * side * patch)
        ),
        "target_sizes": torch.tensor([[side, side]] * situation.batch, dtype=torch.int32),
    }
