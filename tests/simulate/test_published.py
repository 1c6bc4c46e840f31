"""Times that others measured on real GPUs. No constant was fitted to any of these rows."""

import pytest

import fxsum
from fxsum.dag import kernels
from fxsum.hardware.gpus import GPUS
from fxsum.simulate.kernels import seconds_of


# huggingface/pytorch-image-models at aa4b585, results/: 1,024 images under float16 autocast.
@pytest.mark.parametrize(
    "name, milliseconds",
    [("efficientnet_b0", 116.41), ("resnet101", 368.164), ("vit_base_patch16_224", 342.132)],
)
def test_inference_on_an_rtx_4090(name, milliseconds):
    pytest.importorskip("timm")
    model = fxsum.build(f"timm:{name}").model
    report = fxsum.analyze(model, (1024, 3, 224, 224), autocast="fp16", gpu="rtx4090")
    assert 1000 * report.estimate.seconds == pytest.approx(milliseconds, rel=0.15)


def tokens_a_second(family, config, batch, **options):
    pytest.importorskip("transformers")
    config = config | {"attn_implementation": "flash_attention_2", "use_cache": False}
    model = fxsum.build(f"transformers:{family}", config=config, infer_inputs=False).model
    report = fxsum.analyze(model, (batch, 4096), mode="train", gpu="a100", **options)
    return batch * 4096 / report.estimate.seconds


def test_mistral_7b_under_trainer():
    """foundation-model-stack/fms-acceleration at 876e2ed: a full fine-tune on one A100."""
    step = {"dtype": "bf16", "optimizer": "adamw-foreach", "framework": "transformers"}
    speed = tokens_a_second("mistral", {}, 4, **step, checkpointing=True)
    assert speed == pytest.approx(3062.694, rel=0.1)


def test_llama_2_13b_under_fsdp():
    """pytorch/torchtitan at b5bcd76: 64 A100s."""
    config = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40}
    config |= {"num_attention_heads": 40, "num_key_value_heads": 40}
    step = {"autocast": "bf16", "optimizer": "adamw-fused", "devices": 64, "sharding": "fsdp"}
    assert tokens_a_second("llama", config, 2, **step) == pytest.approx(2162, rel=0.15)


# ai-dynamo/aiconfigurator at 095f58a: vLLM's kernels.
@pytest.mark.parametrize("gpu, microseconds", [("h100", 2959), ("h200", 3098), ("b200", 1520)])
def test_a_product_with_fp8_blocks(gpu, microseconds):
    kernel = kernels.product(8192, 51200, 5120, packing=kernels.Packing("fp8", 1, "fp8"))
    assert 1e6 * seconds_of([kernel], GPUS[gpu]) == pytest.approx(microseconds, rel=0.2)


@pytest.mark.parametrize("gpu, microseconds", [("h100", 258.7), ("b200", 113.5), ("l40s", 978.2)])
def test_mixtrals_experts_for_one_token(gpu, microseconds):
    layer = kernels.expert_layer(1, 4096, 14336, experts=8, top_k=2)
    assert 1e6 * seconds_of(layer, GPUS[gpu]) == pytest.approx(microseconds, rel=0.2)
