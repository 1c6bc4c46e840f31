"""What holds for all seven."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from fxsum import FxsumError, TraceError
from fxsum.compat import (
    dnn_printer,
    megengine,
    model_info,
    model_summary,
    paddle,
    torchinfo,
    torchsummary,
)
from tests.compat.models import Net, printed
from tests.zoo import build

RUNNING = {
    "torchinfo": lambda model, shape: torchinfo.summary(model, (2, *shape), device="cuda"),
    "torchsummary": lambda model, shape: torchsummary.summary(model, shape),
    "dnn_printer": lambda model, shape: dnn_printer.DNN_printer(model, shape, device="cuda:1"),
    "model_summary": lambda model, shape: model_summary.summary(model, input_shape=shape),
    "paddle": lambda model, shape: paddle.summary(model, (2, *shape)),
    "megengine": lambda model, shape: megengine.module_stats(model, input_shapes=(2, *shape)),
}
TOOLS = {**RUNNING, "model_info": lambda model, shape: model_info.model_info(model)}
each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
each_running_tool = pytest.mark.parametrize("tool", RUNNING.values(), ids=RUNNING)


@pytest.fixture(scope="module")
def llama():
    return build("llama2_7b")[0]


@each_tool
@pytest.mark.filterwarnings("ignore:total_flops leaves out")
def test_a_meta_model_of_billions_of_parameters(tool, llama):
    assert "6738415616" in "".join(printed(tool, llama, (128,))).replace(",", "")


def test_sizes_beyond_64_bits():
    lines = printed(torchsummary.summary, nn.Linear(2**20, 2**20, device="meta"), (2**20,), 2**50)
    assert f"Input size (MB): {2**52}.00" in lines


@each_tool
def test_training_goes_on_as_if_it_had_not_been_called(tool):
    def train(model, look):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            loss = model(torch.randn(4, 8)).square().sum()
            look(model, (8,))
            loss.backward()
            look(model, (8,))
            optimizer.step()
        return model.state_dict(), [each.training for each in model.modules()]

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout().eval())
    expected = train(copy.deepcopy(model), lambda *_: None)
    torch.testing.assert_close(train(model, tool), expected, rtol=0, atol=0)


@each_running_tool
def test_a_guess_is_warned_of_at_the_callers_line(tool):
    model = Net(lambda m, x: m.fc(x) if x.sum() > 0 else m.fc(-x), fc=nn.Linear(8, 2))
    with pytest.warns(UserWarning, match="not exact") as caught:
        lines = printed(tool, model, (8,))
    assert [each.filename for each in caught] == [__file__]
    assert "exact" not in "".join(lines)


@each_tool
def test_an_exact_summary_warns_of_nothing(tool):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tool(nn.Linear(8, 2), (8,))
    assert caught == []


@each_running_tool
def test_a_failure_names_its_module_and_survives_pickling(tool):
    with pytest.raises(TraceError) as caught:
        tool(nn.Sequential(nn.Linear(8, 4), nn.Linear(5, 2)), (8,))
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, RuntimeError)
    assert (error.module, str(error), error.partial.macs) == ("1", str(caught.value), 2 * 8 * 4)


@each_tool
def test_a_class_is_no_model(tool):
    with pytest.raises(FxsumError, match="the class Linear"):
        tool(nn.Linear, (8,))


@each_running_tool
def test_control_characters_in_names_are_spelled_out(tool):
    model = nn.Sequential(type("Odd\x1b[2J{0}", (nn.Linear,), {})(8, 2))
    assert "Odd\\x1b[2J{0}" in "".join(printed(tool, model, (8,)))


@each_tool
def test_a_compiled_model_is_read_through_its_wrapper(tool):
    model = torch.compile(nn.Sequential(nn.Linear(8, 37)), backend="eager")
    assert "333" in "".join(printed(tool, model, (8,)))
