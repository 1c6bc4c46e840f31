"""Models of diffusers in which an argument does not mean what its name does elsewhere.

Each entry gives only the arguments that differ; None leaves one out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

import torch

from fxsum.loaders.inputs.conditioning import SOUND_STEPS, Conditioning
from fxsum.loaders.inputs.guesses import Inputs
from fxsum.spec import Spec


def _text_for_each_frame(call: Conditioning) -> Inputs:
    shape = (call.batch * call.latent.frames, call.tokens, call.config["cross_attention_dim"])
    return {"encoder_hidden_states": Spec(shape)}


def _union(call: Conditioning) -> Inputs:
    scale = 2 ** (len(call.config["conditioning_embedding_out_channels"]) - 1)
    picture = call.floats(3, call.latent.height * scale, call.latent.width * scale)
    kinds = call.floats(call.config["num_control_type"])
    return {"controlnet_cond": [picture], "control_type": kinds, "control_type_idx": [0]}


def _lumina(call: Conditioning) -> Inputs:
    _, rows, columns = call.patches
    pairs = call.config["hidden_size"] // call.config["num_attention_heads"] // 2
    rotations = Spec((rows, columns, pairs), torch.complex64)
    return {"image_rotary_emb": rotations, "cross_attention_kwargs": {}}


def _wan_animate(call: Conditioning) -> Inputs:
    """The first frame is the reference picture, and a latent frame stands for four of the face."""
    moving, side = call.latent.frames - 1, call.config["motion_encoder_size"]
    pose = replace(call.latent, frames=moving).shape(call.config["latent_channels"])
    face = call.floats(3, 4 * moving - 3, side, side)
    return {"pose_hidden_states": Spec(pose), "face_pixel_values": face}


def _framepack(call: Conditioning) -> Inputs:
    inputs: Inputs = {} if call.config["has_image_proj"] else {"image_embeds": call.floats(1, 1)}
    for name, frames in (("clean", 2), ("history_2x", 2), ("history_4x", 16)):
        if call.config["has_clean_x_embedder"]:
            shape = replace(call.latent, frames=frames).shape(call.config["in_channels"])
            inputs |= {
                f"latents_{name}": Spec(shape),
                f"indices_latents_{name}": torch.arange(frames),
            }
    return inputs


def _cosmos_control(call: Conditioning) -> Inputs:
    """Two of each count of channels are the masks, which the model joins on."""
    return {
        "controls_latents": Spec(call.latent.shape(call.config["in_channels"] - 2)),
        "latents": Spec(call.latent.shape(call.config["latent_channels"] - 2)),
        "condition_mask": Spec(call.latent.shape(1), fill=0),
        "padding_mask": Spec((1, 1, call.latent.height, call.latent.width), fill=0),
    }


def _ideogram(call: Conditioning) -> Inputs:
    """Text and image share one sequence."""
    length = call.tokens + call.latent.positions
    roles = torch.tensor([3] * call.tokens + [2] * call.latent.positions)
    return {
        "hidden_states": call.floats(length, call.config["in_channels"]),
        "encoder_hidden_states": call.floats(length, call.config["llm_features_dim"]),
        "position_ids": call.ids(length, 3),
        "segment_ids": call.ids(length),
        "indicator": roles.repeat(call.batch, 1),
    }


def _minimax(call: Conditioning) -> Inputs:
    """Picture, text and sound are scattered into one sequence."""
    has_sound = "audio_indices" in call.situation.takes
    lengths = [prod(call.patches), call.tokens, SOUND_STEPS * has_sound]
    picture, text, sound = torch.arange(sum(lengths)).split(lengths)
    width = call.config["in_channels"] * prod(call.config["patch_size"])
    return call.situation.accepted(
        hidden_states=call.floats(lengths[0], width),
        timestep=Spec((1,), fill=1),
        timestep_indices=Spec((sum(lengths),), torch.long, fill=0),
        token_tags=torch.arange(3).repeat_interleave(torch.tensor(lengths)),
        position_ids=Spec((sum(lengths), 3), fill=0),
        video_indices=picture,
        image_indices=picture,
        text_indices=text,
        audio_indices=sound,
        pdd_step_index=0,
    )


def _qwen_image_21(call: Conditioning) -> Inputs:
    slots = [False] * call.tokens + [True] * (call.latent.positions // 4)
    return {"img_mask": torch.tensor(slots).repeat(call.batch, 1)}


def _joy_image(call: Conditioning) -> Inputs:
    patches = call.floats(
        prod(call.patches), call.config["in_channels"], *call.config["patch_size"]
    )
    return {"hidden_states": patches, "shape_list": [[call.patches]] * call.batch}


def _kandinsky(call: Conditioning) -> Inputs:
    """With `visual_cond`, a second latent and a mask are joined to the first."""
    own = call.config["in_visual_dim"]
    shape = replace(call.latent, axes="bfhwc").shape(
        2 * own + 1 if call.config["visual_cond"] else own
    )
    return {"hidden_states": Spec(shape)}


def _spectrogram_decoder(call: Conditioning) -> Inputs:
    return {
        "encodings_and_masks": [
            (call.floats(call.tokens, call.config["d_model"]), call.ids(call.tokens))
        ],
        "decoder_input_tokens": call.floats(
            call.config["targets_length"], call.config["input_dims"]
        ),
    }


def _reference_audio(call: Conditioning) -> Inputs:
    return {
        "refer_audio_acoustic_hidden_states_packed": call.floats(
            SOUND_STEPS, call.config["timbre_hidden_dim"]
        ),
        "refer_audio_order_mask": torch.arange(call.batch),
    }


def _music_layers(call: Conditioning) -> Inputs:
    width = call.config["num_condition_layers"] * call.config["condition_hidden_dim"]
    return {"hidden_states": call.floats(call.tokens, width)}


def _omnigen(call: Conditioning) -> Inputs:
    """Text, the time step and the image's patches share one sequence."""
    length = call.tokens + 1 + prod(call.patches)
    return {
        "input_ids": call.ids(call.tokens),
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": call.floats(length, length, fill=1),
        "position_ids": call.ids(length),
    }


def _sana_world(call: Conditioning) -> Inputs:
    frames = call.latent.frames
    return {
        "timestep": call.floats(1, frames, fill=1),
        "encoder_hidden_states": call.floats(1, call.tokens, call.config["caption_channels"]),
        "encoder_attention_mask": call.ids(call.tokens),
        "camera_conditions": call.floats(frames, 20),
        "chunk_plucker": Spec(call.latent.shape(call.config["chunk_plucker_channels"])),
    }


EXCEPTIONS: dict[str, Callable[[Conditioning], Inputs]] = {
    "AceStepConditionEncoder": _reference_audio,
    "AnyFlowFARTransformer3DModel": lambda call: {"chunk_partition": [1] * call.latent.frames},
    "BriaFibo2Transformer2DModel": lambda call: {
        "encoder_hidden_states": call.floats(
            1 + len(call.config["injection_layer_ids"]), call.tokens, call.config["cap_feat_dim"]
        )
    },
    "ControlNetUnionModel": _union,
    "CosmosControlNetModel": _cosmos_control,
    "HunyuanVideoFramepackTransformer3DModel": _framepack,
    "Ideogram4Transformer2DModel": _ideogram,
    "JoyImageEditPlusTransformer3DModel": _joy_image,
    "Kandinsky5Transformer3DModel": _kandinsky,
    "Kandinsky6SRLatentUpscalerBank": lambda call: {"scale": call.config["scales"][0]},
    "Kandinsky6Transformer3DModel": _kandinsky,
    "LTX2TextConnectors": lambda call: {
        "text_encoder_hidden_states": call.floats(
            call.situation.length(1024),
            call.config["caption_channels"] * call.config["text_proj_in_factor"],
        ),
        "attention_mask": call.ids(call.situation.length(1024)),
    },
    "LuminaNextDiT2DModel": _lumina,
    "MiniMaxH3ImageTransformer2DModel": _minimax,
    "MiniMaxH3Transformer3DModel": _minimax,
    "MiniMaxMusic3ConditionEncoder": _music_layers,
    "MiniMaxMusic3Transformer1DModel": lambda call: {
        "encoder_hidden_states": call.floats(call.latent.positions, call.config["condition_dim"])
    },
    "OmniGenTransformer2DModel": _omnigen,
    "PH3ImageTextConnector": lambda call: {
        "hidden_states": (call.floats(call.tokens, call.config["text_hidden_size"]),)
        * (1 + max(call.config["hidden_state_indices"]))
    },
    "QwenImage21Transformer2DModel": _qwen_image_21,
    "SanaWMTransformer3DModel": _sana_world,
    "SparseControlNetModel": _text_for_each_frame,
    "StableAudio3DiTModel": lambda call: {
        "global_hidden_states": call.floats(call.width("global"))
    },
    "T5FilmDecoder": _spectrogram_decoder,
    "UNetMotionModel": _text_for_each_frame,
    "WanAnimateTransformer3DModel": _wan_animate,
}
