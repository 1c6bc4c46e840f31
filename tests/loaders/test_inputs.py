"""Inputs that are worked out from a signature and a config."""

import pytest
import torch

import fxsum
from fxsum import FxsumError, Spec

ONE_LAYER = {"num_hidden_layers": 1}
TOWERS = {"text_config.num_hidden_layers": 1, "vision_config.num_hidden_layers": 2}
QWEN = {"text_config.num_hidden_layers": 1, "vision_config.depth": 1}
QWEN |= {"text_config.hidden_size": 3584, "text_config.num_attention_heads": 28}
QWEN |= {"text_config.num_key_value_heads": 4}
SMALL_UNET = {
    "block_out_channels": [32],
    "down_block_types": ["CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D"],
    "cross_attention_dim": 48,
    "sample_size": 8,
}


def run(name, **options):
    model, args, kwargs = fxsum.build(name, **options)
    shapes = {name: tuple(each.shape) for name, each in kwargs.items() if hasattr(each, "shape")}
    return fxsum.analyze(model, args=args, kwargs=kwargs), shapes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("bert", ONE_LAYER, {"input_ids": (2, 128), "attention_mask": (2, 128)}),
        ("t5", {"num_layers": 1}, {"input_ids": (2, 128), "decoder_input_ids": (2, 128)}),
        ("vit", ONE_LAYER | {"image_size": 64}, {"pixel_values": (2, 3, 64, 64)}),
        ("videomae", ONE_LAYER, {"pixel_values": (2, 16, 3, 224, 224)}),
        ("clip", TOWERS, {"input_ids": (2, 77), "pixel_values": (2, 3, 224, 224)}),
        ("whisper", {}, {"input_features": (2, 80, 3000), "decoder_input_ids": (2, 128)}),
        ("wav2vec2", ONE_LAYER, {"input_values": (2, 6 * 16_000)}),
        ("siglip2_vision_model", ONE_LAYER, {"pixel_values": (2, 256, 3 * 16 * 16)}),
        ("llava", TOWERS, {"input_ids": (2, 24 * 24 + 128), "pixel_values": (2, 3, 336, 336)}),
        ("qwen2_vl", QWEN, {"input_ids": (2, 256 + 128), "pixel_values": (2048, 3 * 2 * 14 * 14)}),
    ],
)
def test_each_kind_of_model_gets_its_processors_layout(model_type, config, expected):
    report, shapes = run(f"transformers:{model_type}", batch=2, config=config)
    assert shapes.items() >= expected.items()
    assert report.exact


def test_seq_counts_an_images_tokens_and_a_short_one_leaves_the_image_out():
    report, shapes = run("transformers:llava", config=TOWERS, seq=600)
    assert shapes["input_ids"] == (1, 600)
    assert report.modules["model.vision_tower"].macs > 0
    with pytest.warns(UserWarning, match="gets no image input"):
        report, shapes = run("transformers:llava", config=TOWERS, seq=16)
    assert report.modules["model.vision_tower"].macs == 0


def test_long_text_is_described_and_not_allocated():
    built = fxsum.build("transformers:llama", config=ONE_LAYER, batch=10**5, seq=10**6)
    assert built.kwargs["input_ids"] == Spec((10**5, 10**6), torch.long, fill=1)


def test_more_tokens_than_learnt_positions_are_warned_of():
    with pytest.warns(UserWarning, match="has learnt 1024 positions"):
        fxsum.build("transformers:gpt2", config=ONE_LAYER, seq=1025)


def test_given_inputs_that_suffice_get_nothing_added():
    built = fxsum.build("transformers:bert", config=ONE_LAYER, args=[Spec((3, 9), "long")])
    assert built[1:] == ((Spec((3, 9), "long"),), {})


def test_missing_inputs_follow_the_given_ones():
    _, shapes = run("transformers:t5", config={"num_layers": 1}, args=[Spec((3, 9), "long")])
    assert shapes == {"attention_mask": (3, 9), "decoder_input_ids": (3, 9)}
    report, shapes = run("diffusers:UNet2DConditionModel", config=SMALL_UNET, args=[(3, 4, 6, 10)])
    assert shapes == {"timestep": (3,), "encoder_hidden_states": (3, 77, 48)}
    assert report.outputs[0].shape == (3, 4, 6, 10)


def test_conditioning_follows_the_config():
    xl = {"addition_embed_type": "text_time", "addition_time_embed_dim": 256}
    xl |= {"projection_class_embeddings_input_dim": 2816}
    built = fxsum.build("diffusers:UNet2DConditionModel", config=SMALL_UNET | xl)
    assert built.kwargs["added_cond_kwargs"] == {
        "text_embeds": Spec((1, 1280)),
        "time_ids": Spec((1, 6)),
    }
    flux = {"num_layers": 1, "num_single_layers": 1, "guidance_embeds": True}
    _, shapes = run("diffusers:FluxTransformer2DModel", config=flux, seq=512)
    assert shapes["guidance"] == (1,)
    assert (shapes["txt_ids"], shapes["img_ids"]) == ((512, 3), (4096, 3))


def test_a_width_under_an_unknown_name_is_learnt_from_the_layer_that_reads_it():
    config = {"depth": 1, "context_in_dim": 24}
    _, shapes = run("diffusers:PRXTransformer2DModel", config=config)
    assert shapes["encoder_hidden_states"] == (1, 77, 24)


def test_inputs_that_cannot_be_worked_out_are_named(tmp_path):
    (tmp_path / "odd.py").write_text(
        "import torch, transformers\n"
        "class Odd(transformers.PreTrainedModel):\n"
        "    def forward(self, atoms, bonds, charge=None):\n"
        "        return atoms @ bonds\n"
        "odd = Odd(transformers.PreTrainedConfig())\n"
    )
    with pytest.raises(FxsumError, match="needs atoms, bonds and may take charge") as caught:
        fxsum.build(f"{tmp_path}/odd.py:odd")
    assert "kwargs={'atoms': fxsum.Spec(" in str(caught.value)
    assert "-i atoms=" in str(caught.value)
    report, _ = run(f"{tmp_path}/odd.py:odd", kwargs={"atoms": Spec((2, 3)), "bonds": Spec((3, 4))})
    assert report.macs == 24
