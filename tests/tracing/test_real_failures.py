"""What fails in a real run fails in a trace, and says where."""

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import Fn


def fails_in_both(step, match, **options):
    model = Fn(step, layer=nn.Linear(4, 4))
    with pytest.raises(RuntimeError):
        model(torch.ones(4, 4)).sum().backward()
    with pytest.raises(fxsum.TraceError, match=match) as caught:
        fxsum.analyze(model, (4, 4), mode="train", **options)
    return str(caught.value)


@pytest.mark.parametrize("options", [{}, {"accumulation": 2}, {"autocast": "bf16"}])
def test_a_saved_tensor_is_changed(options):
    def step(self, x):
        hidden = self.layer(x).relu()
        hidden[0] += x[0]
        return hidden

    message = fails_in_both(step, "changed in place", **options)
    assert "hidden = self.layer(x).relu()" in message and "hidden[0] += x[0]" in message


def test_an_optimizer_steps_before_the_second_backward_pass():
    critic = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(critic.parameters())

    def step(x):
        score = critic(x).sum()
        score.backward(retain_graph=True)
        optimizer.step()
        score.backward()

    with pytest.raises(fxsum.TraceError, match=r"changed it at .*optimizer\.step\(\)"):
        fxsum.analyze(step, (2, 4), mode="train")


def test_a_write_that_autograd_does_not_see_is_no_failure():
    def step(self, x):
        hidden = self.layer(x).relu()
        hidden.data.mul_(2)
        unused = hidden.tanh()
        unused += 1
        return hidden

    model = Fn(step, layer=nn.Linear(4, 4))
    model(torch.ones(2, 4)).sum().backward()
    assert fxsum.analyze(model, (2, 4), mode="train").training.backward_macs == 32


def test_a_tensor_of_inference_mode_is_saved():
    def step(self, x):
        with torch.inference_mode():
            x = x * 2
        return self.layer(x)

    fails_in_both(step, "inference_mode")


def test_numpy_takes_no_tensor_that_needs_a_gradient():
    fails_in_both(lambda self, x: self.layer(x).numpy(), "requires grad")


def test_overlapping_memory():
    fails_in_both(lambda self, x: x[1:].add_(x[:-1]), "shares some of its memory")
    fails_in_both(lambda self, x: x[:1].expand(4, 4).add_(1), "share their memory")


def test_no_hint_blames_the_shape_for_what_the_values_did():
    with pytest.raises(fxsum.TraceError) as caught:
        fxsum.analyze(
            lambda x: x.to_dense() if not x.is_sparse else x.view(-1), torch.eye(3).to_sparse()
        )
    assert "batch" not in str(caught.value)


def test_marking_a_sparse_tensor_as_coalesced_twice():
    def step(sparse, x):
        return sparse._coalesced_(True)._coalesced_(True) @ x

    assert fxsum.analyze(step, torch.eye(3).to_sparse(), torch.ones(3, 2)).macs == 3 * 2
