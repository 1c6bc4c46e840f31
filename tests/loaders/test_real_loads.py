"""A tiny checkpoint's folder gives what transformers and peft really load from it."""

import json

import pytest
import torch

import fxsum
from tests.reference import small_llama

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "dtype": "bfloat16",
}  # fmt: skip
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


def tiny(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MIXTURES.get(kind, {}))
    return transformers.AutoModelForCausalLM.from_config(config)


def opened(folder, **options):
    return fxsum.analyze(fxsum.build(folder, infer_inputs=False).model, **options)


def with_files(folder, kind="llama", config=None, **files):
    saved = SIZES | MIXTURES.get(kind, {}) | {"model_type": kind} | (config or {})
    for stem, content in {"config": saved, **files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def trainable(model):
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize("kind", MIXTURES)
def test_lora_adapts_what_peft_does(kind):
    got = fxsum.analyze(tiny(kind), lora=4).trainable_params
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    assert got == trainable(peft.get_peft_model(tiny(kind), config))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_bitsandbytes_packs_the_layers_that_it_really_does(tmp_path, kind):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    tiny(kind).save_pretrained(tmp_path)
    asked = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    real = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=asked, device_map="cpu"
    )
    packed = {name for name, it in real.named_modules() if type(it) is bitsandbytes.nn.Linear4bit}
    plain, report = opened(tmp_path), opened(tmp_path, quantize="nf4")
    leaves = [name for name, module in real.named_modules() if not list(module.children())]
    assert packed == {name for name in leaves if report.modules[name] != plain.modules[name]}


def test_an_adapter_with_more_tokens(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    real = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    real.resize_token_embeddings(300, mean_resizing=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"])
    real = peft.get_peft_model(real, config)
    real.save_pretrained(tmp_path / "adapter")
    report = opened(tmp_path / "adapter")
    assert report.params == sum(weight.numel() for weight in real.parameters())
    assert report.trainable_params == trainable(real)


def test_an_adapter_for_classes(tmp_path):
    small_llama().save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    real = load(tmp_path / "base", num_labels=7)
    real = peft.get_peft_model(real, peft.LoraConfig(task_type="SEQ_CLS"))
    real.save_pretrained(tmp_path / "adapter")
    report = opened(tmp_path / "adapter")
    assert report.params == sum(weight.numel() for weight in real.parameters())
    assert report.trainable_params == trainable(real)


def test_the_adapters_of_a_quantised_base_train(tmp_path):
    stated = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    base = str(with_files(tmp_path, config={"quantization_config": stated}))
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], base_model_name_or_path=base)
    config.task_type = "CAUSAL_LM"
    config.save_pretrained(tmp_path / "adapter")
    model, _, kwargs = fxsum.build(tmp_path / "adapter", seq=8)
    report = fxsum.analyze(model, kwargs=kwargs, mode="train", framework="transformers")
    assert report.training.grad_bytes == 4 * 2 * 4 * (128 + 128)
    assert set(report.param_bytes_by_dtype) == {"float32", "fp4"} and not report.notes


COUNT = 128 * 128


@pytest.mark.parametrize(
    "config, files, nbytes",
    [
        ({}, {"hf_quant_config": {"quantization": {"quant_algo": "FP8"}}}, COUNT + 4),
        ({}, {"hf_quant_config": {"quantization": {"quant_algo": "NVFP4"}}}, COUNT * 9 // 16 + 4),
        ({}, {"quantize_config": {"bits": 4, "group_size": 128}}, COUNT // 2 + 320 + 512),
        ({"quantization": {"bits": 4, "group_size": 64}}, {}, COUNT // 2 + COUNT // 64 * 4),
    ],
)
def test_quantisation_is_read_where_it_is_stated(tmp_path, config, files, nbytes):
    report = opened(with_files(tmp_path, config=config, **files))
    assert report.modules["model.layers.0.mlp.up_proj"].param_bytes == nbytes


def test_a_rule_for_one_expert_applies_to_the_stack(tmp_path):
    skipped = [f"model.layers.0.mlp.experts.1.{part}_proj" for part in ("gate", "up", "down")]
    stated = {"quant_method": "fp8", "modules_to_not_convert": skipped}
    report = opened(with_files(tmp_path, "qwen3_moe", {"quantization_config": stated}))
    matrix = 64 * 128
    nbytes = report.modules["model.layers.0.mlp.experts"].param_bytes
    assert nbytes == 3 * 2 * matrix + 9 * (matrix + 4)


def test_quantisation_can_be_dropped(tmp_path):
    with_files(tmp_path, quantize_config={"bits": 4})
    model = fxsum.build(tmp_path, config={"quantization_config": None}).model
    assert set(fxsum.analyze(model).param_bytes_by_dtype) == {"bfloat16"}


def test_mistral_with_layer_types(tmp_path):
    types = ["sliding_attention", "full_attention"]
    stated = {"layer_types": types, "architectures": ["MistralForCausalLM"]}
    config = transformers.AutoConfig.from_pretrained(with_files(tmp_path, "mistral", stated))
    real = transformers.AutoModelForCausalLM.from_config(config)
    assert type(fxsum.build(tmp_path).model) is type(real)


def test_flash_attention_needs_no_package_and_no_mask(tmp_path):
    with_files(tmp_path, "mistral", {"sliding_window": 64})
    chosen = {"attn_implementation": "flash_attention_2"}
    model, _, kwargs = fxsum.build(tmp_path, seq=4096, config=chosen)
    nodes = fxsum.analyze(model, kwargs=kwargs).graph.nodes.values()
    shapes = [tensor.shape for node in nodes for tensor in node["outputs"]]
    assert "attention" in [node["name"] for node in nodes]
    assert not [shape for shape in shapes if shape[-2:] == (4096, 4096)]


def test_a_missing_shard_among_those_numbered_from_zero(tmp_path):
    from safetensors.torch import save_file

    for number in (1, 2):
        name = f"model-0000{number}-of-00002.safetensors"
        save_file({f"w{number}": torch.ones(2)}, tmp_path / name)
    names = {f"w{n}": f"model-0000{n}-of-00002.safetensors" for n in range(3)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    with pytest.raises(fxsum.FxsumError, match="model-00000-of-00002"):
        fxsum.build(tmp_path / "model-00001-of-00002.safetensors")


def test_a_header_that_is_longer_than_its_file(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}}).encode()
    (tmp_path / "a.safetensors").write_bytes((len(header) + 50).to_bytes(8, "little") + header)
    with pytest.raises(fxsum.FxsumError, match="header"):
        fxsum.build(tmp_path / "a.safetensors")
