"""Quantised weights: their bytes by each format's layout, and QLoRA against bitsandbytes."""

import copy
import json

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import real_step_peak, small_llama

transformers = pytest.importorskip("transformers")

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
LAYER = "model.layers.0.mlp.up_proj"
ROWS, COLUMNS = 512, 256
COUNT = ROWS * COLUMNS


@pytest.mark.parametrize(
    "name, nbytes",
    [
        ("int8", COUNT + 4 * ROWS),
        ("fp8", COUNT + 4 * 4 * 2),
        ("int4", COUNT // 2 + COUNT // 128 * 5 // 2),
        ("nf4", COUNT // 2 + COUNT // 64 + 4 * COUNT // 64 // 256),
        ("mxfp4", COUNT // 2 + COUNT // 32),
        ("nvfp4", COUNT // 2 + COUNT // 16 + 4),
    ],
)
def test_only_the_bytes_change(name, nbytes):
    model = small_llama(**WIDE).half()
    plain, packed = (fxsum.analyze(model, (1, 16), quantize=way) for way in (None, name))
    assert (packed.params, packed.macs, packed.flops) == (plain.params, plain.macs, plain.flops)
    assert packed.modules[LAYER].param_bytes == nbytes
    assert packed.modules["lm_head"] == plain.modules["lm_head"]
    assert packed.peak.weights == packed.param_bytes and name in packed.param_bytes_by_dtype
    assert all(weight.requires_grad for weight in model.parameters())


def _compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}}


def report_of(folder, quantisation, config=None):
    config = config or small_llama(**WIDE).config.to_dict()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return fxsum.analyze(fxsum.build(folder, infer_inputs=False).model)


@pytest.mark.parametrize(
    "config, nbytes",
    [
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, COUNT + COUNT // 32 * 3 + 1024),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, COUNT // 2 + ROWS * 5 // 2 + 1024),
        ({"quant_method": "gptq", "dynamic": {r"-:.*\.mlp": {}}}, 2 * COUNT),
        ({"quant_method": "AWQ", "w_bit": 4, "q_group_size": 64}, COUNT // 2 + COUNT // 128 * 5),
        ({"quant_method": "awq", "modules_to_not_convert": ["mlp"]}, 2 * COUNT),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.mlp"]}, 2 * COUNT),
        ({"quant_method": "fp8", "modules_to_not_convert": ["up", "layers.1"]}, COUNT + 4),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, COUNT // 2 + COUNT // 16),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, COUNT + 4 * ROWS),
        (_compressed(num_bits=4, strategy="group", group_size=32), COUNT // 2 + COUNT // 16),
        (_compressed(num_bits=8, strategy="channel", type="float"), COUNT + 2 * ROWS),
        (_compressed(num_bits=4) | {"ignore": ["re:.*up_proj$"]}, 2 * COUNT),
    ],
)
def test_a_config_applies_by_itself(tmp_path, config, nbytes):
    report = report_of(tmp_path, config)
    assert (report.modules[LAYER].param_bytes, report.exact) == (nbytes, True)


def test_the_published_size_of_gpt_oss_20b(tmp_path):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    report = report_of(tmp_path, {"quant_method": "mxfp4"}, config)
    assert report.param_bytes == 13_761_264_768  # the total_size of its safetensors index


def test_an_unknown_method_is_inexact_in_the_file_too(tmp_path):
    report_of(tmp_path, {"quant_method": "novel"}).save(tmp_path / "report.json")
    loaded = fxsum.load(tmp_path / "report.json")
    assert not loaded.exact and "'novel'" in loaded.notes[0].message


@pytest.mark.parametrize("change", [{"bits": 0}, {"group_size": "x"}])
def test_a_bad_value_is_named(tmp_path, change):
    with pytest.raises(fxsum.FxsumError, match=f"its {next(iter(change))} is"):
        report_of(tmp_path, {"quant_method": "gptq"} | change)


def test_nothing_to_quantise():
    with pytest.raises(fxsum.FxsumError, match="linear layers"):
        fxsum.analyze(nn.Conv2d(3, 3, 3), quantize="int8")


@pytest.mark.filterwarnings("ignore")
def test_qlora_is_bitsandbytes():
    bitsandbytes, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
    model, ids = small_llama(**WIDE).bfloat16(), torch.ones(1, 256, dtype=torch.long)
    real = copy.deepcopy(model)
    for name, layer in list(real.model.named_modules()):
        if isinstance(layer, nn.Linear):
            sizes = layer.in_features, layer.out_features
            packed = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4")
            packed.load_state_dict(layer.state_dict())
            real.model.set_submodule(name, packed.to("cpu"))
    real.is_loaded_in_4bit = True
    real = peft.prepare_model_for_kbit_training(real, use_gradient_checkpointing=False)
    real = peft.get_peft_model(real, peft.LoraConfig(r=8, target_modules="all-linear"))
    states = [weight.quant_state for weight in real.parameters() if hasattr(weight, "quant_state")]
    scales = [(state.absmax, state.state2.absmax) for state in states]
    given = {"input_ids": ids, "labels": ids, "use_cache": False}
    optimizer = torch.optim.AdamW([w for w in real.parameters() if w.requires_grad], fused=True)
    tracker = real_step_peak(real, lambda net: net(**given).loss, optimizer, ids, scales)
    options = {"mode": "train", "framework": "transformers", "lora": 8, "quantize": "nf4"}
    step = fxsum.analyze(model, kwargs=given, optimizer="adamw", **options).training
    assert step.peak_bytes == pytest.approx(tracker.high[0], rel=0.02)


def test_qlora_leaves_torchs_attention_alone():
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    step = {"mode": "train", "dtype": "bf16", "quantize": "nf4", "lora": 4}
    report = fxsum.analyze(layer, (2, 8, 64), **step)
    assert report.modules["self_attn"].param_bytes >= 4 * 4 * 64 * 65  # all in float32
    assert report.modules["linear1"].param_bytes < 64 * 256
