"""What each argument name means across the models of diffusers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from fxsum.loaders.inputs.conditioning import SOUND_STEPS, Conditioning
from fxsum.loaders.inputs.guesses import Inputs
from fxsum.spec import Spec

_IMAGE_TOKENS = 257  # what CLIP's ViT-L and ViT-H make of a picture
_CHANNELS = (
    "audio_acoustic_hidden_dim",
    "in_channels",
    "in_visual_dim",
    "in_dim",
    "io_channels",
    "audio_channels",
    "embedding_dim",
)
_TEXT_WIDTHS = (
    "encoder_hid_dim",
    "caption_channels",
    "joint_attention_dim",
    "text_embed_dim",
    "text_dim",
    "cross_attention_input_dim",
    "cross_attention_dim",
)

Maker = Callable[[Conditioning, str], Any]
_RULES: list[tuple[re.Pattern[str], Maker]] = []


def _argument(*patterns: str) -> Callable[[Maker], Maker]:
    """Register how to make the arguments whose names match. None leaves an argument out."""

    def register(maker: Maker) -> Maker:
        _RULES.append((re.compile("|".join(patterns)), maker))
        return maker

    return register


def usual_arguments(call: Conditioning) -> Inputs:
    """A value for each argument whose name is known. The first is the main input, whatever its."""
    found: Inputs = {}
    for place, name in enumerate(call.situation.takes):
        maker = next((candidate for names, candidate in _RULES if names.fullmatch(name)), None)
        found[name] = (maker or _main)(call, name) if maker or place == 0 else None
    return found


def _main(call: Conditioning, name: str) -> Any:
    is_latent = name in ("z", "latents")
    keys = ("latent_channels", *_CHANNELS) if is_latent else _CHANNELS
    shape = call.latent.shape(call.width(name, *(("hidden_size",) if "embeds" in name else keys)))
    # Some models take a list of samples, so that their sizes may differ.
    if re.search(r"^list\[", str(call.situation.takes[name].annotation), re.IGNORECASE):
        return [Spec(shape[1:])] * call.batch
    return Spec(shape)


@_argument(
    "timesteps?", "t", r"timestep_r(atio)?", "r_timestep", "decoder_noise_time", r"\w*seconds"
)
def _time(call: Conditioning, name: str) -> Any:
    if name == "timestep_r" and not call.is_wanted(name, "use_meanflow"):
        return None
    if "r_timestep" in call.situation.takes:
        return call.floats(call.latent.frames, fill=1)  # one for each frame
    return call.floats(fill=1)


@_argument("guidance", "ofs", "fps")
def _scalar(call: Conditioning, name: str) -> Any:
    keys = {"guidance": ("guidance_embeds",), "ofs": ("ofs_embed_dim",)}.get(name, ())
    return call.floats(fill=1) if call.is_wanted(name, *keys) else None


@_argument("encoder_hidden_states")
def _text(call: Conditioning, name: str) -> Any:
    if "cross_attention_dim" in call.config and not call.is_wanted(name, *_TEXT_WIDTHS):
        return None
    layers = call.stated("num_text_layers")
    return call.floats(call.tokens, *([layers] if layers else []), call.width(name, *_TEXT_WIDTHS))


@_argument(r"(text|source|lyric|audio_encoder|text_encoder)_hidden_states", "text_bth")
def _other_text(call: Conditioning, name: str) -> Any:
    return call.floats(call.tokens, call.width(name, "text_in_dim", "text_encoder_dim"))


@_argument(r"encoder_hidden_states_(2|t5)", "hidden_states_1")
def _second_text(call: Conditioning, name: str) -> Any:
    keys = ("text_embed_2_dim", "cross_attention_dim_t5", "text_embed_dim_t5", "caption_channels")
    if not call.is_wanted(name, *keys, "text_encoder_1_dim"):
        return None
    return call.floats(call.stated("text_len_t5") or call.tokens, call.width(name, *keys))


@_argument("encoder_hidden_states_llama3")
def _text_of_each_layer(call: Conditioning, name: str) -> Any:
    layers = 1 + max(call.config.get("llama_layers") or [0])
    return Spec((layers, call.batch, call.tokens, call.width(name)))


@_argument("text_encoder_layers")
def _text_for_each_block(call: Conditioning, name: str) -> Any:
    blocks = sum(call.stated(key) or 0 for key in ("num_layers", "num_single_layers"))
    return [call.floats(call.tokens, call.width(name, "text_encoder_dim"))] * blocks


@_argument("cap_feats")
def _captions(call: Conditioning, name: str) -> Any:
    return [Spec((call.tokens, call.width(name, "cap_feat_dim")))] * call.batch


@_argument("text_lens")
def _text_lengths(call: Conditioning, name: str) -> Any:
    return call.ids(fill=call.tokens)


@_argument(
    r"(encoder|text|lyric)_attention_mask(_2)?", "encoder_mask", r"text_embedding_mask(_t5)?"
)
def _text_mask(call: Conditioning, name: str) -> Any:
    if not call.masks_text and not call.is_wanted(name, "text_embed_2_dim", "text_len_t5"):
        return None
    tokens = call.stated("text_len_t5") if name.endswith("t5") else None
    return Spec((call.batch, tokens or call.tokens), torch.bool)


@_argument("attention_mask")
def _mask(call: Conditioning, name: str) -> Any:
    return call.ids(call.tokens) if call.is_wanted(name) else None


@_argument("target_input_ids")
def _token_ids(call: Conditioning, name: str) -> Any:
    return call.ids(call.tokens)


@_argument(r"pooled_\w+", "proj_embedding")
def _pooled(call: Conditioning, name: str) -> Any:
    if not call.is_wanted(name, "pooled_projection_dim", "text_emb_dim"):
        return None
    return call.floats(call.width(name, "pooled_projection_dim", "cond_embed_dim"))


@_argument("global_hidden_states", "clip_text_pooled", "image_embeddings")
def _one_token(call: Conditioning, name: str) -> Any:
    return call.floats(1, call.width(name))


@_argument("encoder_hidden_states_image", "image_embeds")
def _image_tokens(call: Conditioning, name: str) -> Any:
    keys = ("image_dim", "image_embed_dim", "image_proj_dim")
    return (
        call.floats(_IMAGE_TOKENS, call.width(name, *keys)) if call.is_wanted(name, *keys) else None
    )


@_argument("class_labels")
def _labels(call: Conditioning, name: str) -> Any:
    kind = call.config.get("class_embed_type")
    if kind in ("projection", "simple_projection", "identity"):
        return call.floats(call.width(name, "projection_class_embeddings_input_dim"))
    is_labelled = call.config.get("norm_type") == "ada_norm_zero" or kind == "timestep"
    return call.ids() if is_labelled or call.is_wanted(name, "num_class_embeds") else None


@_argument("timestep_cond")
def _guidance_embedding(call: Conditioning, name: str) -> Any:
    width = call.stated("time_cond_proj_dim")
    return width and call.floats(width)


@_argument("added_cond_kwargs")
def _added(call: Conditioning, name: str) -> Any:
    kinds = {call.config.get(key) for key in ("addition_embed_type", "encoder_hid_dim_type")}
    if "text_time" in kinds:
        # Sizes and crops are embedded one by one, and the pooled text fills the rest.
        total, each = (
            call.config["projection_class_embeddings_input_dim"],
            call.config["addition_time_embed_dim"],
        )
        count = 5 if total - 5 * each == 1280 else 6
        return {"text_embeds": call.floats(total - count * each), "time_ids": call.floats(count)}
    if kinds & {"image", "image_proj", "text_image", "text_image_proj"}:
        return {"image_embeds": call.floats(call.width("image_embeds", "encoder_hid_dim"))}
    if call.config.get("norm_type") == "ada_norm_single":
        return {"resolution": call.floats(2), "aspect_ratio": call.floats(1)}
    return None


@_argument(
    r"(original|target)_size", "crop_coords", "added_time_ids", "micro_conds", "image_meta_size"
)
def _sizes(call: Conditioning, name: str) -> Any:
    return call.floats({"added_time_ids": 3, "micro_conds": 5, "image_meta_size": 6}.get(name, 2))


@_argument("style")
def _style(call: Conditioning, name: str) -> Any:
    return call.ids(fill=0)


@_argument("img_ids", "txt_ids")
def _position_ids(call: Conditioning, name: str) -> Any:
    if call.latent.axes != "bnc":
        return None
    axes = call.config.get("axes_dims_rope") or range(3)
    return Spec((call.latent.positions if name == "img_ids" else call.tokens, len(axes)), fill=0)


@_argument("position_ids")
def _joint_position_ids(call: Conditioning, name: str) -> Any:
    return Spec((call.latent.positions + call.tokens, 3), fill=0)


@_argument("img_shapes")
def _image_shapes(call: Conditioning, name: str) -> Any:
    return [[(1, call.latent.height, call.latent.width)]] * call.batch


@_argument("num_frames", "height", "width")
def _extent(call: Conditioning, name: str) -> Any:
    return getattr(call.latent, name.removeprefix("num_"))


@_argument("visual_rope_pos", "text_rope_pos")
def _rope_positions(call: Conditioning, name: str) -> Any:
    if name == "text_rope_pos":
        return torch.arange(call.tokens)
    return [torch.arange(size) for size in call.patches]


@_argument("controlnet_cond")
def _control(call: Conditioning, name: str) -> Any:
    """A UNet's ControlNet shrinks a whole picture itself; a transformer's takes a latent."""
    prefix = "ctrl_" if "ctrl_conditioning_channels" in call.config else ""
    blocks = call.config.get(f"{prefix}conditioning_embedding_out_channels")
    if not blocks:
        return Spec(call.latent.shape(call.width(name, *_CHANNELS)))
    scale = 1 if call.config.get("use_simplified_condition_embedding") else 2 ** (len(blocks) - 1)
    *others, height, width = call.latent.shape(call.config[f"{prefix}conditioning_channels"])
    return Spec((*others, height * scale, width * scale))


@_argument("image_latents", "control_hidden_states")
def _second_latent(call: Conditioning, name: str) -> Any:
    return Spec(call.latent.shape(call.width(name, "vace_in_channels", *_CHANNELS)))


@_argument("conditioning_mask", "padding_mask")
def _latent_mask(call: Conditioning, name: str) -> Any:
    if name == "conditioning_mask":
        return Spec(call.latent.shape(1), fill=1)
    is_wanted = call.config.get("concat_padding_mask")
    return Spec((1, 1, call.latent.height, call.latent.width), fill=0) if is_wanted else None


@_argument("prior_token_id", "prior_token_drop")
def _prior(call: Conditioning, name: str) -> Any:
    _, rows, columns = call.patches
    return (
        call.ids(rows * columns) if name.endswith("id") else Spec((call.batch,), torch.bool, fill=0)
    )


@_argument("input_ids")
def _image_token_ids(call: Conditioning, name: str) -> Any:
    return call.ids(call.latent.height, call.latent.width)


@_argument("audio_hidden_states", "audio_num_frames")
def _sound(call: Conditioning, name: str) -> Any:
    if not call.is_wanted("audio_hidden_states"):
        return None
    if name == "audio_num_frames":
        return SOUND_STEPS
    return call.floats(SOUND_STEPS, call.width(name, "audio_in_channels"))


@_argument("context_latents")
def _context(call: Conditioning, name: str) -> Any:
    """What is joined to the latent, to make up the channels that the model takes."""
    own = call.stated(*_CHANNELS) or 0
    return (
        Spec(call.latent.shape(call.config["in_channels"] - own)) if call.is_wanted(name) else None
    )


@_argument("indices_latents")
def _frame_indices(call: Conditioning, name: str) -> Any:
    return torch.arange(call.latent.frames)


@_argument("image_rotary_emb")
def _rotations(call: Conditioning, name: str) -> Any:
    """The cosines and sines that some pipelines compute for their model."""
    keys = ("use_rotary_positional_embeddings", "time_position_encoding_type", "text_len_t5")
    if not any(call.config.get(key) for key in keys):
        return None
    frames, rows, columns = call.patches
    count = frames // (call.stated("patch_size_t") or 1) * rows * columns
    return (Spec((count, call.config["attention_head_dim"]), torch.float32),) * 2
