"""Model types, config files and folders."""

import json

import pytest
import torch

import fxsum
from fxsum import FxsumError

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 100,
    "torch_dtype": "bfloat16",
    "note": "café",
}
UNET = {
    "_class_name": "UNet2DModel",
    "sample_size": 16,
    "block_out_channels": [32],
    "down_block_types": ["DownBlock2D"],
    "up_block_types": ["UpBlock2D"],
}
REMOTE_CODE = """
import pathlib, torch, transformers
pathlib.Path({marker!r}).touch()
class TinyConfig(transformers.PreTrainedConfig):
    model_type = "tiny-remote"
class TinyModel(transformers.PreTrainedModel):
    config_class = TinyConfig
    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(10, config.width)
    def forward(self, input_ids):
        return self.embed(input_ids)
"""


def llama_params(layers=2, width=32):
    return 2 * 100 * width + width + layers * (4 * width * width + 3 * width * 48 + 2 * width)


def params(name, **options):
    model = fxsum.build(name, infer_inputs=False, **options).model
    return sum(parameter.numel() for parameter in model.parameters())


def folder_with(tmp_path, config, name="config.json"):
    path = tmp_path / "my model" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(config if isinstance(config, str) else json.dumps(config))
    return tmp_path / "my model"


@pytest.mark.parametrize(
    ("name", "cls", "count"),
    [
        ("llama", "LlamaForCausalLM", 6_738_415_616),
        ("GPT2", "GPT2LMHeadModel", 124_439_808),
        ("bert", "BertModel", 109_482_240),
        ("t5", "T5ForConditionalGeneration", 60_506_624),
        ("BertForMaskedLM", "BertForMaskedLM", 109_514_298),
    ],
)
def test_a_model_type_gets_the_head_it_is_used_with(name, cls, count):
    model = fxsum.build(f"transformers:{name}", infer_inputs=False).model
    assert type(model).__name__ == cls
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_is_read_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "Config.JSON"
    text = json.dumps(LLAMA, indent=2, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline=newline)
    assert params(path) == llama_params()


def test_a_folder_gives_the_configs_dtype_and_the_length_asked_for(tmp_path):
    model, args, kwargs = fxsum.build(folder_with(tmp_path, LLAMA), batch=3, seq=7)
    assert model.dtype == torch.bfloat16
    assert fxsum.analyze(model, args=args, kwargs=kwargs).outputs[0].shape == (3, 7, 100)


def test_overrides_reach_the_values_derived_from_them(tmp_path):
    folder = folder_with(tmp_path, LLAMA)
    assert params(folder, config={"hidden_size": 64}) == llama_params(width=64)
    assert fxsum.build(folder, config={"dtype": "float16"}).model.dtype == torch.float16


def test_a_new_depth_resizes_the_list_of_layer_types(tmp_path):
    qwen = LLAMA | {"model_type": "qwen2", "architectures": None, "num_key_value_heads": 4}
    folder = folder_with(tmp_path, qwen | {"layer_types": ["full_attention"] * 2})
    model = fxsum.build(folder, config={"num_hidden_layers": 5}).model
    assert len(model.model.layers) == 5


def test_a_head_that_the_config_unties_has_its_own_weights(tmp_path):
    t5 = {"model_type": "t5", "vocab_size": 100, "d_model": 8, "num_layers": 1}
    tied = params(folder_with(tmp_path, t5))
    assert params(folder_with(tmp_path, t5 | {"tie_word_embeddings": False})) == tied + 100 * 8


def test_an_override_may_use_an_alias_or_a_nested_key():
    assert (
        fxsum.build("transformers:gpt2", config={"num_hidden_layers": 1}).model.config.n_layer == 1
    )
    nested = {"text_config.num_hidden_layers": 1, "text_config.hidden_size": 64}
    model = fxsum.build("transformers:llava", config=nested, infer_inputs=False).model
    [layer] = model.model.language_model.layers
    assert layer.self_attn.q_proj.weight.shape == (64, 64)


@pytest.mark.parametrize(
    ("name", "key", "meant"),
    [
        ("transformers:llama", "num_hiden_layers", "num_hidden_layers"),
        ("transformers:llava", "num_hidden_layers", "text_config.num_hidden_layers"),
        ("transformers:llava", "text_config.hiden_size", "hidden_size"),
        ("diffusers:UNet2DModel", "in_chanels", "in_channels"),
    ],
)
def test_a_misspelt_override_is_not_ignored(name, key, meant):
    with pytest.raises(FxsumError, match=f"has no setting .* Did you mean '{meant}'"):
        fxsum.build(name, config={key: 1})


def test_settings_that_need_a_gpu_are_dropped(tmp_path):
    config = LLAMA | {
        "attn_implementation": "flash_attention_2",
        "quantization_config": {"quant_method": "awq", "bits": 4},
    }
    assert params(folder_with(tmp_path, config)) == llama_params()


@pytest.mark.parametrize("named", ["LLaMAForCausalLM", "BertModel", "pipeline"])
def test_a_class_that_does_not_fit_gives_way_to_the_model_type(tmp_path, named):
    with pytest.warns(UserWarning, match="This is LlamaForCausalLM"):
        assert params(folder_with(tmp_path, LLAMA | {"architectures": [named]})) == llama_params()


def test_diffusers_configs_and_pipelines(tmp_path):
    import diffusers

    expected = sum(each.numel() for each in diffusers.UNet2DModel.from_config(UNET).parameters())
    folder = folder_with(tmp_path, UNET, "unet/config.json")
    assert params(folder / "unet") == expected
    assert fxsum.build(folder / "unet").kwargs["sample"].shape == (1, 3, 16, 16)
    index = {"_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet2DModel"]}
    with pytest.warns(UserWarning, match="its unet alone"):
        assert params(folder_with(tmp_path, index, "model_index.json")) == expected


def test_a_config_of_timm(tmp_path):
    config = {
        "architecture": "resnet18",
        "num_classes": 10,
        "pretrained_cfg": {"input_size": [3, 96, 96]},
    }
    folder = folder_with(tmp_path, config)
    assert params(folder) == 11_689_512 - 990 * 513
    assert fxsum.build(folder).args[0].shape == (1, 3, 96, 96)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "is empty"),
        ('{\n"model_type": "llama",\n}', "not valid JSON: .* line [23], column"),
        ("[1]", "JSON list"),
        ({"hidden_size": 3}, "no model_type"),
        ({"model_type": "lama"}, "Did you mean 'llama'.*pip install --upgrade transformers"),
        ({"model_type": ["llama"]}, "does not know"),
        (LLAMA | {"hidden_size": "wide"}, "not a valid config.*hidden_size"),
        (LLAMA | {"num_attention_heads": 5}, "not a valid config"),
        (LLAMA | {"hidden_act": "nope"}, "cannot be built.*nope"),
        (UNET | {"down_block_types": ["Nope"]}, "cannot be built.*Nope"),
        ({"_class_name": "UNet9D"}, "no model class 'UNet9D'"),
    ],
)
def test_a_broken_config_gets_one_line(tmp_path, config, message):
    with pytest.raises(FxsumError, match=message) as caught:
        fxsum.build(folder_with(tmp_path, config))
    assert "\n" not in str(caught.value)


def test_a_saved_report_and_an_empty_folder_are_not_models(tmp_path):
    with pytest.raises(FxsumError, match=r"no config\.json"):
        fxsum.build(tmp_path)
    fxsum.analyze(torch.nn.Linear(2, 2), (1, 2)).save(tmp_path / "report.json")
    with pytest.raises(FxsumError, match=r"is a saved report.*fxsum\.load"):
        fxsum.build(tmp_path / "report.json")


@pytest.mark.parametrize("model_type", ["tiny-remote", "llama"])
def test_a_folders_own_code_runs_only_when_trusted(tmp_path, monkeypatch, model_type):
    import transformers.dynamic_module_utils as dynamic

    monkeypatch.setattr(dynamic, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    marker = tmp_path / "ran"
    auto_map = {"AutoConfig": "tiny.TinyConfig", "AutoModel": "tiny.TinyModel"}
    config = {"model_type": model_type, "architectures": ["TinyModel"], "auto_map": auto_map}
    folder = folder_with(tmp_path, config | {"width": 6})
    (folder / "tiny.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    with pytest.raises(FxsumError, match="--trust-remote-code"):
        fxsum.build(folder)
    assert not marker.exists()
    assert params(folder, trust_remote_code=True) == 60
    assert marker.exists()


@pytest.mark.parametrize("setting", [{"dtype": "fp16"}, {"torch_dtype": "torch.float16"}])
@pytest.mark.parametrize("saved", ["dtype", "torch_dtype"])
def test_the_dtype_is_set_in_any_spelling(tmp_path, setting, saved):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA).replace("torch_dtype", saved))
    assert fxsum.build(tmp_path, config=setting, infer_inputs=False).model.dtype == torch.float16
