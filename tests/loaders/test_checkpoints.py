"""What people have on disk, against the libraries that load it."""

import json

import numpy
import pytest
import torch
from torch import nn

import fxsum
from fxsum.cli import main
from tests.reference import Fn, small_llama

transformers = pytest.importorskip("transformers")


def report_of(path, **options):
    model, args, kwargs = fxsum.build(path, **options)
    return fxsum.analyze(model, args=args, kwargs=kwargs)


def command(folder, *words):
    assert main([*map(str, words), "-o", f"{folder}/report.json"]) == 0
    return fxsum.load(folder / "report.json")


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_plain_arguments_and_a_context(tmp_path):
    small_llama().config.save_pretrained(tmp_path)
    kept = command(tmp_path, tmp_path, "--batch", 16, "--arg", "logits_to_keep=1")
    assert kept.outputs[0].shape == (16, 1, 500)
    steps = [
        command(tmp_path, tmp_path, "--context", 99, *more).macs
        for more in ([], ["-i", "use_cache=true"], ["--arg", "logits_to_keep=1"])
    ]
    assert len(set(steps)) == 1
    assert main([str(tmp_path), "--arg", "logits_to_kep=1"]) == 2


def test_an_encoder_decoder_generates_from_one_token(tmp_path):
    report = command(tmp_path, "transformers:t5", "--seq", 20, "--generate", 5)
    assert report.outputs[0].shape[:2] == (1, 1)


@pytest.mark.parametrize("is_zip", [True, False])
def test_tied_weights_in_a_state_dict(tmp_path, is_zip):
    model, path = small_llama(tie_word_embeddings=True), tmp_path / "model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=is_zip)
    assert report_of(path, unpickle=True).params == count(model)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
@pytest.mark.parametrize(
    "numbers, pattern",
    [(range(1, 13), "{}-of-12"), (range(12), "{:05}-of-00012"), (range(13), "{:02}-of-12")],
)
def test_shards(tmp_path, suffix, numbers, pattern):
    save = torch.save if suffix == "bin" else pytest.importorskip("safetensors.torch").save_file
    for number in numbers:
        save({f"w{number}": torch.ones(10)}, tmp_path / f"model-{pattern.format(number)}.{suffix}")
    named = tmp_path / f"model-{pattern.format(10)}.{suffix}"
    assert report_of(named, unpickle=True).params == 10 * len(numbers)
    (tmp_path / f"model-{pattern.format(3)}.{suffix}").unlink()
    with pytest.raises(fxsum.FxsumError, match="is missing"):
        report_of(named, unpickle=True)


def with_header(path, **tensors):
    keys = ("dtype", "shape", "data_offsets")
    header = json.dumps({name: dict(zip(keys, t, strict=True)) for name, t in tensors.items()})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode())
    return path


def test_values_of_under_a_byte(tmp_path):
    tensors = {"a": ("F4", [4, 8], [0, 16]), "b": ("F6_E2M3", [8], [16, 22])}
    report = report_of(with_header(tmp_path / "w.safetensors", **tensors))
    assert (report.params, report.param_bytes_by_dtype) == (40, {"f4": 16, "f6_e2m3": 6})


@pytest.mark.parametrize(
    "tensors",
    [
        {"w": ("F32", [4000, 4], [0, 64])},
        {"a": ("U8", [8], [0, 8]), "b": ("U8", [8], [4, 12])},
        {"w": ("U8", [-2, -2], [0, 4])},
    ],
)
def test_a_header_that_contradicts_itself(tmp_path, tensors):
    with pytest.raises(fxsum.FxsumError, match=r"damaged|cannot be read"):
        report_of(with_header(tmp_path / "w.safetensors", **tensors))


@pytest.mark.parametrize("task", [None, "CAUSAL_LM", "SEQ_CLS"])
def test_an_adapter_with_its_base(tmp_path, task):
    peft = pytest.importorskip("peft")
    small_llama(pad_token_id=0).save_pretrained(tmp_path / "base")
    head = "SequenceClassification" if task == "SEQ_CLS" else "CausalLM"
    base = getattr(transformers, f"AutoModelFor{head}").from_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type=task))
    adapted.save_pretrained(tmp_path / "adapter")
    report = command(tmp_path, tmp_path / "adapter", "--train")
    assert (report.trainable_params, report.params) == adapted.get_nb_trainable_parameters()
    assert report.training.loss == "the output loss"
    if task != "SEQ_CLS":
        assert command(tmp_path, tmp_path / "adapter", "--generate", 3).generation.macs > 0


def test_a_sentence_transformers_folder(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    encoder = transformers.BertModel(transformers.BertConfig(**sizes))
    encoder.save_pretrained(tmp_path)
    configs = {
        "Pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
        "Dense": {"in_features": 64, "out_features": 8},
        "Normalize": {},
    }
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in configs.items():
        (tmp_path / kind).mkdir()
        (tmp_path / kind / "config.json").write_text(json.dumps(config))
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    report = report_of(tmp_path, batch=3)
    assert (report.params, report.outputs[0].shape) == (count(encoder) + 65 * 8, (3, 8))


@pytest.mark.parametrize("architecture", ["llama", "novel"])
@pytest.mark.filterwarnings("ignore")
def test_a_gguf_file(tmp_path, architecture):
    gguf, model = pytest.importorskip("gguf"), small_llama()
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture)
    sizes = {"block_count": 3, "embedding_length": 64, "feed_forward_length": 160}
    sizes |= {"head_count": 4, "head_count_kv": 2, "vocab_size": 500}
    for key, size in sizes.items():
        getattr(writer, f"add_{key}")(size)
    names, nbytes = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3), 0
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q4_0" if weight.dim() > 1 else "F32"]
        data = gguf.quantize(numpy.ones(weight.shape, numpy.float32), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
        nbytes += data.nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    report = report_of(tmp_path)
    assert (report.params, report.param_bytes) == (count(model), nbytes)
    assert report.macs == (fxsum.analyze(model, (1, 128)).macs if architecture == "llama" else None)
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(fxsum.FxsumError, match="not a GGUF file"):
        report_of(tmp_path)


@pytest.mark.parametrize("states_dtype", [True, False])
def test_the_bytes_are_from_pretraineds(tmp_path, states_dtype):
    config = transformers.T5Config(d_model=64, d_ff=256, d_kv=16, num_layers=2, vocab_size=100)
    kind = transformers.T5ForConditionalGeneration
    kind(config).half().save_pretrained(tmp_path)
    if not states_dtype:
        edit_config(tmp_path, dtype=None)
    loaded = kind.from_pretrained(tmp_path)
    assert report_of(tmp_path).param_bytes == sum(weight.nbytes for weight in loaded.parameters())


def test_a_nested_dtype(tmp_path):
    text = small_llama().config.to_dict() | {"dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text}))
    assert list(report_of(tmp_path, infer_inputs=False).param_bytes_by_dtype) == ["bfloat16"]


def test_the_class_and_the_attention_are_from_pretraineds(tmp_path):
    small_llama().config.save_pretrained(tmp_path)
    layers = ["full_attention", "sliding_attention", "full_attention"]
    edit_config(tmp_path, model_type="mistral", layer_types=layers, attn_implementation="eager")
    config = fxsum.build(tmp_path).model.config
    assert type(config) is type(transformers.AutoConfig.from_pretrained(tmp_path))
    assert config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "key, value",
    [
        ("hidden_size", -4),
        ("num_attention_heads", 0),
        ("vocab_size", "many"),
        ("hidden_act", "novel"),
        ("num_hidden_layers", -1),
        ("dtype", "float17"),
    ],
)
def test_a_bad_value_is_named_by_its_key(tmp_path, key, value):
    small_llama().config.save_pretrained(tmp_path)
    edit_config(tmp_path, **{key: value})
    with pytest.raises(fxsum.FxsumError, match=key):
        fxsum.build(tmp_path)


def test_derived_sizes_of_an_exported_program(tmp_path):
    model = Fn(lambda m, *xs: sum(m.layer(x).sum() for x in xs), layer=nn.Linear(8, 8))
    batch, inputs = torch.export.Dim("batch"), [torch.ones(rows, 8) for rows in (4, 5, 11)]
    shapes = (({0: batch}, {0: batch + 1}, {0: 2 * batch + 3}),)
    path = tmp_path / "net.pt2"
    torch.export.save(torch.export.export(model, tuple(inputs), dynamic_shapes=shapes), path)
    assert report_of(path, batch=64).macs == (64 + 65 + 131) * 8 * 8
