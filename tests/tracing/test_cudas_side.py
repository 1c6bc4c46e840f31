"""The reference is CUDA, whichever machine fxsum runs on."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from tests.reference import Fn, real_peak, small_llama

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")
IS_ON = True


@pytest.mark.parametrize(
    "is_on_gpu",
    [lambda x: x.is_cuda, lambda x: x.device.type == "cuda", lambda x: torch.cuda.is_available()],
)
def test_a_branch_on_the_device(is_on_gpu):
    def step(self, x):
        return self.layer(x) if is_on_gpu(x) else x

    def needing_a_package(self, x):
        if is_on_gpu(x):
            import a_cuda_extension  # noqa: F401
        return self.layer(self.layer(x))

    assert fxsum.analyze(Fn(step, layer=nn.Linear(4, 4)), (2, 4)).macs == 32
    assert fxsum.analyze(Fn(needing_a_package, layer=nn.Linear(4, 4)), (2, 4)).macs == 64


@functools.cache
def has_gpu():
    return torch.cuda.is_available()


def test_no_cache_keeps_the_pretence():
    answers = []
    fxsum.analyze(lambda x: answers.append(has_gpu()), (1,))
    assert answers == [torch.cuda.is_available()]


def test_autocast_as_a_decorator():
    @torch.autocast("cuda", torch.bfloat16)
    def lowered(self, x):
        return self.layer(x)

    @torch.autocast("cuda", enabled=IS_ON)
    def by_default(self, x):
        return self.layer(x)

    @torch.autocast("cuda", enabled=False)
    def kept(self, x):
        return self.layer(x)

    def dtype_of(step, **options):
        report = fxsum.analyze(Fn(step, layer=nn.Linear(4, 4)), (2, 4), **options)
        assert report.exact
        return report.outputs[0].dtype

    assert (dtype_of(lowered), dtype_of(by_default)) == (torch.bfloat16, torch.float16)
    assert dtype_of(kept, autocast="bf16") is torch.float32


def test_a_stored_autocast_region():
    def step(self, x):
        with self.region:
            return self.layer(x)

    model = Fn(step, layer=nn.Linear(4, 4), region=torch.autocast("cuda", torch.bfloat16))
    report = fxsum.analyze(model, (2, 4))
    assert (report.outputs[0].dtype, report.exact) == (torch.bfloat16, torch.cuda.is_available())


def test_custom_fwd_casts_its_inputs():
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

    report = fxsum.analyze(lambda x: Double.apply(x @ x), (4, 4), autocast="bf16")
    assert report.outputs[0].dtype is torch.float32


def test_autocast_without_its_cache():
    def step(self, x):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return self.layers(x)

    model = Fn(step, layers=nn.Sequential(*(nn.Linear(128, 128) for _ in range(8))))
    x = torch.ones(2, 128)
    assert fxsum.analyze(model, x).peak_bytes == pytest.approx(real_peak(model, x), rel=0.01)


@pytest.mark.parametrize(("keys", "padded"), [(64, 0), (61, 64)])
def test_each_call_pads_an_unaligned_mask(keys, padded):
    def saved(has_mask):
        def step(self, x, mask):
            x = x * self.scale
            return [
                F.scaled_dot_product_attention(x, x, x, mask if has_mask else None) for _ in "abc"
            ]

        model = Fn(step, scale=nn.Parameter(torch.ones(())))
        return fxsum.analyze(
            model, (2, 2, keys, 8), torch.ones(2, 1, keys, keys), mode="train"
        ).training.saved_bytes

    assert saved(True) - saved(False) == 4 * 2 * keys * (3 * padded or keys)


def test_a_learnt_bias_has_a_gradient_for_each_sample():
    bias = nn.Parameter(torch.ones(1, 2, 256, 256))
    model = Fn(lambda self, x: F.scaled_dot_product_attention(x, x, x, self.bias), bias=bias)
    peak = fxsum.analyze(model, (16, 2, 256, 8), mode="train").training.peak
    assert peak.temporaries > 16 * bias.nbytes


def test_grouped_queries_in_float32_follow_torchs_version():
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key, enable_gqa=True)

    holds_scores = fxsum.analyze(attend, (1, 4, 512, 8), (1, 2, 512, 8)).peak_bytes > 16 * 512**2
    assert holds_scores == (torch.__version__ < "2.14")


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_the_same_figures_beside_another_accelerator(device, monkeypatch):
    attention = pytest.importorskip("transformers.integrations.sdpa_attention")
    model, mask = small_llama(), torch.tensor([[0] + [1] * 31])

    def step():
        return fxsum.analyze(model, (1, 32), kwargs={"attention_mask": mask}, mode="train")

    expected = step()
    monkeypatch.setattr(attention, f"_is_torch_{device}_available", True)
    assert step() == expected
    assert getattr(attention, f"_is_torch_{device}_available")
