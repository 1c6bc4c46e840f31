"""Our tables of CUDA's autocast rules, against torch's own on fake CUDA tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import fxsum
from fxsum._utils.undo import applied
from fxsum.tracing.overrides import autocast
from tests.reference import Fn

FUNCTIONS = {
    "linear": lambda x, y: F.linear(x, y),
    "matmul": lambda x, y: x @ y,
    "einsum": lambda x, y: torch.einsum("ab,bc->ac", x, y),
    "softmax": lambda x, y: F.softmax(x, -1),
    "softmax method": lambda x, y: x.softmax(-1),
    "softmax with dtype": lambda x, y: F.softmax(x, -1, dtype=torch.bfloat16),
    "special softmax": lambda x, y: torch.special.softmax(x, -1),
    "softmax by keyword": lambda x, y: torch.softmax(input=x, dim=0),
    "arccos": lambda x, y: x.arccos(),
    "linalg matmul": lambda x, y: torch.linalg.matmul(x, y),
    "softmin": lambda x, y: F.softmin(x, -1),
    "layer_norm": lambda x, y: F.layer_norm(x, (4,)),
    "group_norm": lambda x, y: F.group_norm(x, 2),
    "normalize": lambda x, y: F.normalize(x),
    "norm": lambda x, y: x.norm(dim=0),
    "pow": lambda x, y: x**2,
    "reflected pow": lambda x, y: 2**x,
    "reciprocal": lambda x, y: 1 / x,
    "square": lambda x, y: x.square(),
    "sum": lambda x, y: x.sum(0),
    "mean": lambda x, y: x.mean(0),
    "gelu": lambda x, y: F.gelu(x),
    "in place": lambda x, y: x.exp_(),
    "addcmul": lambda x, y: torch.addcmul(x, x, y),
    "interpolate": lambda x, y: F.interpolate(x.unsqueeze(0), scale_factor=2),
    "cross_entropy": lambda x, y: F.cross_entropy(x, y.argmax(0)),
    "mse_loss": lambda x, y: F.mse_loss(x, x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dtypes_are_cudas(name, dtype):
    function = FUNCTIONS[name]
    with FakeTensorMode(), applied(autocast.Autocast(torch.bfloat16, print).turn_on):
        x, y = (torch.empty(4, 4, dtype=each, device="cuda") for each in (dtype, torch.float32))
        expected = function(x, y).dtype
    report = fxsum.analyze(function, fxsum.Spec((4, 4), dtype), (4, 4), autocast=torch.bfloat16)
    assert report.outputs[0].dtype is expected


def test_every_operator_with_a_rule_is_in_a_table():
    theirs = {
        name.partition("::")[2].partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")
    }
    ours = autocast.LOWER | autocast.FLOAT32 | autocast.FLOAT32_RESULT | autocast.WIDEST
    on_gpus_only = {
        name for name in theirs if "cudnn" in name or "fused" in name or "flash" in name
    }
    assert theirs - on_gpus_only - ours == {"binary_cross_entropy"}  # which CUDA refuses


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.filterwarnings("ignore")
def test_a_model_can_turn_it_off(device):
    def forward(self, x):
        with torch.autocast(device, enabled=False):
            exact = self.layer(x)
        return exact, self.layer(x)

    report = fxsum.analyze(Fn(forward, layer=nn.Linear(4, 4)), (2, 4), autocast=torch.float16)
    assert [each.dtype for each in report.outputs] == [torch.float32, torch.float16]


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "nms"])
def test_torchvisions_operators(name):
    operator = getattr(pytest.importorskip("torchvision").ops, name)
    boxes = torch.tensor([[0.0, 0, 0, 4, 4]])
    args = (torch.rand(1, 4, 8, 8).bfloat16(), boxes, 2)
    if name == "nms":
        args = (boxes[:, 1:], torch.ones(1).bfloat16(), 0.5)
    output = fxsum.analyze(operator, args=args, autocast=torch.bfloat16).outputs[0]
    assert output.dtype is (torch.int64 if name == "nms" else torch.bfloat16)


def test_a_models_own_region_counts():
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            product = self.layer(x)
            return product, product.softmax(-1)

    report = fxsum.analyze(Fn(forward, layer=nn.Linear(4, 4)), (2, 4))
    assert [output.dtype for output in report.outputs] == [torch.bfloat16, torch.float32]
    assert not torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        nn.RMSNorm(32),
        nn.LayerNorm(32),
        nn.Softmax(-1),
        Fn(lambda x: F.cross_entropy(x, torch.zeros(8, dtype=torch.long, device=x.device))),
    ],
)
@pytest.mark.parametrize("half", [None, torch.bfloat16])
@pytest.mark.skipif(
    not torch.version.cuda or (torch.__version__ < "2.13" and not torch.cuda.is_available()),
    reason="autograd on fake CUDA tensors needs a CUDA build, and in an older one a driver",
)
def test_saved_bytes_are_cudas(layer, half):
    saved = {}

    def pack(tensor):
        if not isinstance(tensor, nn.Parameter):
            saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    weights = dict(layer.named_parameters())
    with FakeTensorMode(), applied(autocast.Autocast(half, print).turn_on), hooks:
        on_gpu = {name: nn.Parameter(torch.empty(32, device="cuda")) for name in weights}
        x = torch.empty(8, 32, device="cuda", dtype=half, requires_grad=True)
        _kept = torch.func.functional_call(layer.train(), on_gpu, x)
    x = torch.rand(8, 32, dtype=half, requires_grad=True)
    report = fxsum.analyze(layer, x, mode="train", autocast=half)
    assert report.training.saved_bytes == sum(saved.values())
