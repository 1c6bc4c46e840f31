"""Every way from a model's copy back to the original is cut."""

import functools
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import fxsum
from tests.holding import leaves_no_trace
from tests.reference import Fn, Products, snapshot


class Remembering(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


def through_an_object(layer):
    holder = types.SimpleNamespace(calls={"next": [layer.forward]})
    return lambda x: holder.calls["next"][0](x)


def through_a_keyword(layer):
    return lambda x, *, inner=layer.forward: inner(x)


def through_a_method(layer):
    plain = layer.forward
    return types.MethodType(lambda self, x: plain(x), layer)


def through_a_weak_method(layer):
    reference = weakref.WeakMethod(layer.forward)
    return lambda x: reference()(x)


WAYS = [
    through_an_object,
    through_a_keyword,
    through_a_method,
    through_a_weak_method,
    weakref.proxy,
    lambda layer: functools.lru_cache(layer.forward),
    lambda layer: functools.partial(through_an_object(layer)),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_way_back(way, mode):
    layer = Remembering(4, 4)
    model = Fn(lambda self, x: self.calls[0](x), layer=layer, calls=[way(layer)])
    with leaves_no_trace(model):
        assert fxsum.analyze(model, (2, 4), mode=mode).macs == 32


def test_a_replaced_forward_and_a_loss_keep_their_lists():
    model, outputs, history = nn.Sequential(nn.Linear(4, 4)), [], []
    plain = model[0].forward
    model[0].forward = lambda x: outputs.append(plain(x)) or outputs[-1]

    def loss(output):
        history.append(output.sum().item())
        return output.sum()

    with leaves_no_trace(model):
        assert fxsum.analyze(model, (2, 4), mode="train", loss=loss).exact
    assert outputs == history == []


TEACHER, CACHE, LATEST = Remembering(4, 4), {"old": 1}, None


class Student(nn.Linear):
    helper, seen = Remembering(4, 4), []

    def forward(self, x):
        global LATEST
        self.seen.append(x)
        CACHE["new"] = type(self).table = x
        return super().forward(self.taught(x))

    def taught(self, x):
        return self.helper(TEACHER(x)) + TEACHER.last


def test_globals_and_class_attributes():
    model = Student(4, 4)
    with leaves_no_trace(model, TEACHER, Student.helper):
        assert fxsum.analyze(model, (2, 4)).macs == 3 * 32
    assert (CACHE, Student.seen, hasattr(Student, "table")) == ({"old": 1}, [], False)


def test_a_rebound_global_and_a_closure():
    last, log = None, [1]

    def step(x):
        global LATEST
        nonlocal last
        LATEST = last = x + 1
        log.append({"x": x})

    with leaves_no_trace():
        fxsum.analyze(step, (2,))
    assert (LATEST, last, log) == (None, None, [1])


def test_a_module_in_another_file_is_put_back(monkeypatch):
    other = types.ModuleType("other")
    other.judge = nn.Sequential(Remembering(4, 4), nn.BatchNorm1d(4))
    monkeypatch.setitem(sys.modules, "other", other)
    before = snapshot(other.judge)
    assert fxsum.analyze(lambda x: other.judge(x), (2, 4), mode="train").macs == 32
    assert snapshot(other.judge) == before


def test_a_hook_for_all_modules_keeps_no_fake_tensor():
    outputs = []
    with nn.modules.module.register_module_forward_hook(lambda m, i, out: outputs.append(out)):
        fxsum.analyze(nn.Linear(4, 4), (2, 4))
    assert outputs == []


def small_flux(blocks=2):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=8, num_layers=blocks, num_single_layers=blocks, attention_head_dim=8,
        num_attention_heads=2, joint_attention_dim=16, pooled_projection_dim=16,
        axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    shapes = {
        "hidden_states": (1, 4, 8), "encoder_hidden_states": (1, 4, 16), "timestep": (1,),
        "pooled_projections": (1, 16), "img_ids": (4, 3), "txt_ids": (4, 3),
    }  # fmt: skip
    return model.eval(), {name: torch.rand(shape) for name, shape in shapes.items()}


def test_diffusers_step_cache():
    model, inputs = small_flux()
    model.enable_cache(sys.modules["diffusers"].FirstBlockCacheConfig(threshold=0.2))

    def sample():
        with model.cache_context("cond"):
            return [model(**inputs).sample for _ in range(3)]

    with leaves_no_trace(model):
        macs = fxsum.analyze(sample, args=()).macs
    with (
        torch.no_grad(),
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        Products() as real,
    ):
        sample()
    assert macs == real.macs
