"""What each argument name means in the models of diffusers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from fxsum.loaders.inputs.guesses import Inputs, Situation
from fxsum.loaders.inputs.latents import Latent
from fxsum.spec import Spec

_TEXT_LENGTH = 77
_IMAGE_TOKENS = 257  # what CLIP's ViT-L and ViT-H make of a picture
# Widths that no model has, so that an error's message shows which input it is about.
_UNKNOWN_WIDTHS = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)
_CHANNELS = ("in_channels", "in_visual_dim", "in_dim", "io_channels", "audio_channels")
_TEXT_WIDTHS = (
    "encoder_hid_dim",
    "caption_channels",
    "joint_attention_dim",
    "text_embed_dim",
    "text_dim",
    "cross_attention_input_dim",
    "cross_attention_dim",
)

Maker = Callable[["Conditioning", str], Any]
_RULES: list[tuple[re.Pattern[str], Maker]] = []


def _argument(*patterns: str) -> Callable[[Maker], Maker]:
    """Register how to make the arguments whose names match. None leaves an argument out."""

    def register(maker: Maker) -> Maker:
        _RULES.append((re.compile("|".join(patterns)), maker))
        return maker

    return register


class Conditioning:
    """One call's arguments, around one layout of the main input."""

    def __init__(self, situation: Situation, latent: Latent) -> None:
        self.situation, self.latent, self.batch = situation, latent, latent.batch
        self.config = situation.model.config
        self._widths: dict[str, int] = {}
        self._repaired: set[str] = set()

    def inputs(self) -> Inputs:
        found: Inputs = {}
        for place, name in enumerate(self.situation.takes):
            maker = next((each for names, each in _RULES if names.fullmatch(name)), None)
            value = (maker or _main)(self, name) if maker or place == 0 else None
            if value is not None:
                found[name] = value
        return found

    def stated(self, *keys: str) -> int | None:
        for key in keys:
            value = self.config.get(key)
            value = value[0] if isinstance(value, list | tuple) and value else value
            if type(value) is int and value > 0:
                return value
        return None

    def is_wanted(self, name: str, *keys: str) -> bool:
        """Whether an argument is required, or the config turns on the layers that read it."""
        return name in self.situation.needs or any(self.config.get(key) for key in keys)

    def width(self, name: str, *keys: str) -> int:
        unknown = _UNKNOWN_WIDTHS[len(self._widths) % len(_UNKNOWN_WIDTHS)]
        return self._widths.setdefault(name, self.stated(*keys) or unknown)

    def replace_width(self, mentioned: set[int], wanted: int) -> bool:
        for name, width in self._widths.items():
            if width in mentioned and width != wanted and name not in self._repaired:
                self._widths[name] = wanted
                self._repaired.add(name)
                return True
        return False

    @property
    def tokens(self) -> int:
        given = getattr(self.situation.given.get("encoder_hidden_states"), "shape", ())
        stated = self.stated("max_text_seq_length", "text_len", "num_embeddings")
        return int(given[1]) if len(given) > 2 else self.situation.length(stated or _TEXT_LENGTH)

    @property
    def patches(self) -> tuple[int, int, int]:
        return self.latent.in_patches(self.config.get("patch_size"))

    def floats(self, *shape: int, fill: float | None = None) -> Spec:
        return Spec((self.batch, *shape), fill=fill)

    def ids(self, *shape: int, fill: int | None = None) -> Spec:
        return Spec((self.batch, *shape), torch.long, fill=fill)


def _main(call: Conditioning, name: str) -> Any:
    shape = call.latent.shape(call.width(name, *_CHANNELS))
    # Some models take a list of samples, so that their sizes may differ.
    if re.search(r"^list\[", str(call.situation.takes[name].annotation), re.IGNORECASE):
        return [Spec(shape[1:])] * call.batch
    return Spec(shape)


@_argument(
    "timesteps?", "t", r"timestep_r(atio)?", "r_timestep", "decoder_noise_time", r"\w*seconds"
)
def _time(call: Conditioning, name: str) -> Any:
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
    if not call.is_wanted(
        name,
        *(
            ("text_embed_2_dim", "text_len_t5")
            if "attention_mask_2" in name or "embedding" in name
            else ()
        ),
    ):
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
    return call.floats(call.width(name, "pooled_projection_dim"))


@_argument("global_hidden_states", "clip_text_pooled", "image_embeddings")
def _one_token(call: Conditioning, name: str) -> Any:
    shape = () if "StableAudio3" in type(call.situation.model).__name__ else (1,)
    return call.floats(*shape, call.width(name))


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
