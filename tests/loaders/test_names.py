"""Library models by name, and names that are wrong."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fxsum
from fxsum import FxsumError, Spec


def analyzed(name, **options):
    model, args, kwargs = fxsum.build(name, **options)
    return fxsum.analyze(model, args=args, kwargs=kwargs)


def test_resnet50_has_its_published_numbers_and_no_weights():
    built = fxsum.build("torchvision:resnet50")
    assert built._fields == ("model", "args", "kwargs")
    assert all(parameter.is_meta for parameter in built.model.parameters())
    report = fxsum.analyze(built.model, args=built.args, kwargs=built.kwargs)
    assert (report.params, report.macs) == (25_557_032, 4_089_184_256)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("torchvision:inception_v3", [(2, 3, 299, 299)]),
        ("torchvision:efficientnet_b1", [(2, 3, 240, 240)]),
        ("torchvision:r3d_18", [(2, 3, 16, 112, 112)]),
        ("torchvision:lraspp_mobilenet_v3_large", [(2, 3, 520, 520)]),
        ("torchvision:raft_small", [(2, 3, 520, 960)] * 2),
        ("TorchVision: ResNet18 ", [(2, 3, 224, 224)]),
        ("timm:efficientnet_b2", [(2, 3, 256, 256)]),
        ("timm:resnet18.a3_in1k", [(2, 3, 160, 160)]),
    ],
)
def test_the_input_has_the_published_size(name, shapes):
    assert [each.shape for each in fxsum.build(name, batch=2).args] == shapes


def test_a_detector_gets_a_list_of_images_and_downloads_no_backbone(monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail())
    [images] = fxsum.build("torchvision:ssd300_vgg16", batch=2).args
    assert [each.shape for each in images] == [(3, 300, 300)] * 2


def test_constructor_arguments_change_the_model_and_its_input():
    report = analyzed("torchvision:resnet18", config={"num_classes": 10})
    assert report.params == 11_689_512 - 990 * 513
    report = analyzed("timm:vit_tiny_patch16_224", config={"img_size": 64, "in_chans": 1})
    assert report.inputs[0].shape == (1, 1, 64, 64)


def test_given_inputs_replace_the_published_ones():
    assert fxsum.build("timm:resnet18", args=[(4, 3, 64, 64)]).args == (Spec((4, 3, 64, 64)),)
    assert fxsum.build("timm:resnet18", args=[(4, 3, 64, 64)], batch=9).args[0].shape[0] == 9
    assert fxsum.build("timm:resnet18", infer_inputs=False)[1:] == ((), {})


def test_a_huge_batch_costs_nothing():
    report = analyzed("torchvision:resnet50", batch=10**6)
    assert report.macs == 4_089_184_256 * 10**6


def test_the_random_state_is_kept():
    state = torch.get_rng_state()
    fxsum.build("torchvision:squeezenet1_1")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("torchvision:resnet5O", {}, "Did you mean 'resnet50'"),
        ("timm:convnext_tinny", {}, "Did you mean 'convnext_tiny'"),
        ("timm:resnet18.a1_in1", {}, "Did you mean 'resnet18.a1_in1k'"),
        ("transformers:lama", {}, "Did you mean 'llama'"),
        ("transformers:openai/gpt2", {}, "write hf:openai/gpt2"),
        ("diffusers:UNet2dCondition", {}, "Did you mean 'UNet2DConditionModel'"),
        ("diffusers:DDPMScheduler", {}, "is not a model"),
        ("torchvison:resnet18", {}, "Did you mean 'torchvision:'"),
        ("openai-community/gpt2", {}, "write hf:openai-community/gpt2"),
        ("resnet50", {}, "torchvision:resnet50"),
        ("", {}, "empty"),
        ("hf:", {}, "hf:owner/name"),
        (r"C:\models\my net.py:Net", {}, r"no file named 'C:\\models\\my net.py'"),
        (r"C:\models\config.json", {}, "no file or folder"),
        ("torchvision:resnet18", {"config": {"weights": "DEFAULT"}}, "without weights"),
        ("timm:resnet18", {"config": {"pretrained": True}}, "without weights"),
        ("timm:resnet18", {"config": {"num_clases": 3}}, "num_clases"),
        ("timm:resnet18", {"seq": 8}, "no sequence"),
        ("timm:resnet18", {"batch": 0}, "batch=0"),
        ("timm:resnet18", {"batch": True}, "batch=True"),
        ("timm:resnet18", {"args": torch.ones(1)}, "args must be a tuple"),
        ("timm:resnet18", {"config": "a=1"}, "config must be a dict"),
        (torch.nn.ReLU(), {}, "fxsum.analyze"),
    ],
)
def test_bad_input_says_what_to_pass(name, options, message):
    with pytest.raises(FxsumError, match=message):
        fxsum.build(name, **options)


@pytest.mark.parametrize("library", ["torchvision", "timm", "transformers", "diffusers"])
def test_a_missing_library_comes_with_its_install_command(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(FxsumError, match=f"not installed. Install it with: pip install {library}$"):
        fxsum.build(f"{library}:anything")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(["", "timm:", "torchvision:", "no_such_"]), st.text(max_size=300))
def test_any_text_fails_as_an_fxsum_error(prefix, text):
    with pytest.raises(FxsumError):
        fxsum.build(f"{prefix}?{text}")


def test_the_libraries_print_nothing():
    names = ["torchvision:googlenet", "transformers:pe_video", "diffusers:AutoencoderTiny"]
    code = f"import fxsum\nfor name in {names}: fxsum.build(name, infer_inputs=False)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("", "")
