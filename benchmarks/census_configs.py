"""Configs for the classes of diffusers whose defaults cannot be built or cannot run.

The census falls back on these. They are sizes that fit together, and no published model's.
"""

_PATCHES = {"in_channels": 4, "patch_size": 2}
_VIDEO = _PATCHES | {"out_channels": 4, "num_layers": 2}
_HUNYUAN = _PATCHES | {"activation_fn": "gelu-approximate", "hidden_size": 16 * 88}
_FACTORS = {"short_factor": [1.0] * 48, "long_factor": [1.0] * 48}

COMPLETIONS = {
    "AudioLDM2ProjectionModel": {
        "text_encoder_dim": 512,
        "text_encoder_1_dim": 1024,
        "langauge_model_dim": 768,
    },
    "AutoencoderKLHunyuanImage": {
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 16,
        "block_out_channels": [32, 64, 64],
        "layers_per_block": 1,
        "spatial_compression_ratio": 4,
        "sample_size": 64,
    },
    "ControlNetUnionModel": {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    "CosmosControlNetModel": {"num_attention_heads": 16},
    "DreamLiteTransformer2DModel": {"in_channels": 64, "cross_attention_dim": 128},
    "EasyAnimateTransformer3DModel": _VIDEO | {"text_embed_dim": 64, "mmdit_layers": 2},
    "HiDreamImageTransformer2DModel": {
        "patch_size": 2,
        "caption_channels": [64, 64],
        "llama_layers": [0, 1],
        "num_layers": 1,
        "num_single_layers": 1,
        "axes_dims_rope": [64, 32, 32],
    },
    "HunyuanDiT2DControlNetModel": _HUNYUAN,
    "HunyuanDiT2DModel": _HUNYUAN,
    "HunyuanVideoFramepackTransformer3DModel": {
        "has_image_proj": True,
        "has_clean_x_embedder": True,
    },
    "LatteTransformer3DModel": _VIDEO
    | {"norm_type": "ada_norm_single", "caption_channels": 64, "cross_attention_dim": 16 * 88},
    "LuminaNextDiT2DModel": {"ffn_dim_multiplier": 1, "num_kv_heads": 8},
    "OmniGenTransformer2DModel": {"rope_scaling": _FACTORS},
    "StableAudioProjectionModel": {
        "text_encoder_dim": 768,
        "conditioning_dim": 768,
        "min_value": 0,
        "max_value": 512,
    },
    "Transformer2DModel": {"in_channels": 64},
    "TransformerTemporalModel": {"in_channels": 64},
    "UNet1DModel": {"extra_in_channels": 64},
}
