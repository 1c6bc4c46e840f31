"""Awkward layers, against real runs or formulas."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils import parametrizations, prune, rnn

import fxsum
from tests.holding import check
from tests.reference import Fn, real_backward_macs

pytestmark = pytest.mark.filterwarnings("ignore")
rand = torch.rand


PRODUCTS = {
    "vector @ vector": (torch.matmul, (5,), (5,)),
    "matrix @ vector": (torch.matmul, (3, 5), (5,)),
    "vector @ batch": (torch.matmul, (5,), (2, 5, 3)),
    "broadcast": (torch.matmul, (2, 1, 3, 5), (4, 5, 6)),
    "reflected": (torch.Tensor.__rmatmul__, (5, 2), (3, 5)),
    "vdot": (torch.vdot, (5,), (5,)),
    "inner": (torch.inner, (2, 3, 5), (4, 5)),
    "tensordot": (torch.tensordot, (2, 3, 4), (3, 4, 5)),
    "einsum of three": (lambda *t: torch.einsum("ab,bc,cd->ad", *t), (2, 3), (3, 4), (4, 5)),
    "multi_dot": (lambda *t: torch.linalg.multi_dot(t), (2, 30), (30, 4), (4, 50)),
    "matrix_power": (lambda m: torch.linalg.matrix_power(m, 5), (4, 4)),
    "addmv": (torch.addmv, (3,), (3, 5), (5,)),
    "addbmm": (torch.addbmm, (3, 4), (2, 3, 5), (2, 5, 4)),
    "baddbmm": (torch.baddbmm, (1, 3, 4), (2, 3, 5), (2, 5, 4)),
    "out=": (lambda a, b: torch.mm(a, b, out=torch.empty(0)), (3, 5), (5, 2)),
    "vmap": (torch.vmap(torch.mm), (2, 3, 5), (2, 5, 4)),
    "operator": (torch.ops.aten.linear.default, (2, 3, 5), (4, 5)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_matrix_products(name):
    function, *shapes = PRODUCTS[name]
    assert check(Fn(function), *map(rand, shapes)).macs > 0


def test_products_that_pytorchs_counter_misses():
    def macs(function, *args):
        report = fxsum.analyze(function, *args)
        assert report.exact
        return report.macs

    assert macs(torch.linalg.vecdot, (7, 5), (7, 5)) == 35
    assert macs(lambda c, a, b: c.addmm_(a, b), (3, 2), (3, 5), (5, 2)) == 30
    int8 = fxsum.Spec((32, 32), torch.int8)
    assert macs(torch._int_mm, int8, int8) == 32**3
    offsets = torch.tensor([4, 16], dtype=torch.int32)
    assert macs(lambda x, w: torch._grouped_mm(x, w, offsets), (16, 8), (2, 8, 4)) == 16 * 8 * 4
    assert macs(torch.sparse.mm, torch.eye(6).to_sparse(), (6, 10**9)) == 6 * 10**9
    assert macs(torch.matmul, torch.eye(6).to_sparse_csr(), (6, 4)) == 24


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "LazyConv"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_convolutions(rank, kind, batch):
    channels = (6,) if kind == "LazyConv" else (4, 6)
    layer = getattr(nn, f"{kind}{rank}d")(*channels, 3, stride=2, padding=1, dilation=2, groups=2)
    check(layer, rand(*batch, 4, *[7] * rank))


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "circular"])
def test_same_padding(padding_mode):
    check(nn.Conv2d(3, 4, 4, padding="same", padding_mode=padding_mode), rand(1, 3, 9, 9))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM, "projected"])
@pytest.mark.parametrize("form", ["time first", "batch first", "unbatched", "packed"])
def test_recurrent_layers(kind, form):
    for layers, bidirectional, bias in itertools.product((1, 3), (False, True), (False, True)):
        options = {"bidirectional": bidirectional, "bias": bias, "batch_first": "first" in form}
        if kind == "projected":
            layer = nn.LSTM(5, 8, layers, proj_size=3, **options)
        else:
            layer = kind(5, 8, layers, **options)
        data = rand(6, 5) if form == "unbatched" else rand(6, 4, 5)
        if form == "packed":
            data = rnn.pack_padded_sequence(data, [2, 6, 1, 4], enforce_sorted=False)
        check(layer, data)
        if form != "packed":
            training = fxsum.analyze(layer, data, mode="train").training
            assert training.backward_macs == real_backward_macs(layer, data)


@pytest.mark.parametrize("cell", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_recurrent_cells(cell):
    check(cell(5, 8), rand(3, 5))


def test_padding_a_packed_sequence():
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        padded, found = rnn.pad_packed_sequence(self.lstm(packed)[0], True, total_length=9)
        return padded[:, : found[0]], found

    check(Fn(forward, lstm=nn.LSTM(5, 8)), rand(3, 7, 5), torch.tensor([3, 6, 1]))


@pytest.mark.parametrize(
    "options", [{}, {"kdim": 6, "vdim": 10}, {"add_bias_kv": True, "add_zero_attn": True}]
)
@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention(options, need_weights):
    layer = nn.MultiheadAttention(8, 2, **options)
    key, value = rand(7, 2, options.get("kdim", 8)), rand(7, 2, options.get("vdim", 8))
    padding = torch.zeros(2, 7, dtype=torch.bool)
    report = check(layer, rand(5, 2, 8), key, value, padding, need_weights)
    assert report.modules["out_proj"].macs == 5 * 2 * 8 * 8
    assert not report.notes


def test_encoder_with_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    padding = torch.tensor([[False] * 3 + [True] * 2] * 2)
    check(encoder, rand(2, 5, 8), src_key_padding_mask=padding)


@pytest.mark.parametrize(
    "shapes",
    [((5, 8), (7, 8), (7, 4)), ((2, 3, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8)), [(2, 2, 3, 5, 8)] * 3],
)
def test_attention_shapes(shapes):
    check(Fn(F.scaled_dot_product_attention), *map(rand, shapes))


@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention(compiled):
    attend = torch.compile(flex_attention) if compiled else flex_attention

    def forward(q):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256, device=q.device)
        return attend(q, q, q, lambda score, b, h, i, j: score + i - j, mask)

    report = fxsum.analyze(Fn(forward), (2, 4, 256, 16))
    assert (report.macs, report.exact) == (2 * 2 * 4 * 256 * 256 * 16, True)
    trained = Fn(lambda m, x: forward(x * m.scale), scale=nn.Parameter(torch.ones(16)))
    step = fxsum.analyze(trained, (2, 4, 256, 16), mode="train")
    assert (step.training.backward_macs, step.notes) == (2 * report.macs, ())


@pytest.mark.parametrize(("sign", "width"), [(1, 8), (-1, 2)])
def test_cond(sign, width):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.a(x).sum(), lambda x: self.b(x).sum(), (x,))

    report = fxsum.analyze(Fn(forward, a=nn.Linear(4, 8), b=nn.Linear(4, 2)), sign * rand(3, 4))
    assert (report.macs, report.exact) == (3 * 4 * width, True)


def test_while_loop():
    def forward(x):
        start = (torch.tensor(0), x)
        return torch.while_loop(lambda n, x: n < 5, lambda n, x: (n + 1, x @ x), start)[1]

    report = fxsum.analyze(forward, (4, 4))
    assert (report.macs, report.exact) == (5 * 64, True)


@pytest.mark.parametrize(
    "compute",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda layer: prune.ln_structured(layer, "weight", 0.5, 2, 0),
    ],
)
def test_computed_weights(compute):
    check(nn.Sequential(compute(nn.Linear(6, 4))), rand(2, 6))


def test_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(6, 4)), config)
    assert check(model, rand(3, 6)).trainable_params == 2 * (6 + 4)


def test_parameter_containers():
    weights = nn.ParameterList([rand(4, 4), rand(4, 4)])
    named = nn.ParameterDict({"used": rand(4, 2), "spare": rand(9)})
    model = Fn(lambda m, x: x @ m.w[0] @ m.w[1] @ m.d["used"], w=weights, d=named)
    assert [str(note) for note in check(model, rand(3, 4)).notes] == ["d: never used: d.spare."]


def test_views_of_one_storage():
    flat = torch.zeros(20)
    parts = {"a": flat[:8], "b": flat[8:], "again": flat[:8], "turned": flat[:8].view(2, 4).T}
    for device in ("cpu", "meta"):
        model = (
            nn.ParameterDict(parts)
            if device == "cpu"
            else nn.ParameterDict(
                {"a": torch.zeros(8, device="meta"), "b": torch.zeros(12, device="meta")}
            )
        )
        assert fxsum.analyze(model).params == 20


def test_modules_in_a_plain_list_are_counted_and_named():
    model = Fn(lambda m, x: m.layers[0](x), layers=[nn.Linear(4, 2)])
    report = fxsum.analyze(model, (3, 4))
    assert (report.params, report.macs) == (10, 24)
    assert [note.code for note in report.notes] == ["unregistered"]


def test_lazy_norm_and_no_input():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    assert not fxsum.analyze(model).exact
    assert check(model, rand(3, 6)).flops == 2 * 72 + 12 + 2 * 12


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.float8_e4m3fn]
)
def test_dtypes(dtype):
    model = Fn(lambda m, x: x.float() @ m.w.to(torch.float32), w=nn.Parameter(rand(4, 2).to(dtype)))
    assert check(model, rand(3, 4)).param_bytes == 8 * dtype.itemsize


def test_sparse_tensors_made_and_kept():
    def forward(self, x, edges):
        made = torch.sparse_coo_tensor(edges, x[:3, 0], (5, 5)).coalesce()
        return self.kept.t() @ torch.sparse.mm(made, x), made.values()

    model = Fn(forward, kept=nn.Parameter(torch.eye(5).to_sparse()))
    report = fxsum.analyze(model, (5, 4), torch.tensor([[0, 1, 2], [1, 2, 3]]))
    assert [each.shape for each in report.outputs] == [(5, 4), (3,)]
    assert (report.macs, report.params, report.exact) == ((3 + 5) * 4, 25, True)


def test_sparse_embedding_trains():
    report = fxsum.analyze(nn.Embedding(1000, 8, sparse=True), (2, 5), mode="train")
    assert report.training.grad_bytes == 10 * (8 * 4 + 8)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("make", [nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_dynamic_quantisation(make, dtype):
    model = nn.Sequential(make(6, 8))
    data = rand(3, 6) if "Cell" in make.__name__ else rand(3, 2, 6)
    quantised = torch.ao.quantization.quantize_dynamic(model, {make}, dtype)
    report, plain = fxsum.analyze(quantised, data), check(model, data)
    assert (report.params, report.macs, report.outputs) == (plain.params, plain.macs, plain.outputs)
    assert report.exact


def test_static_quantisation():
    models = pytest.importorskip("torchvision.models.quantization")
    report = fxsum.analyze(models.resnet18(quantize=True), (1000, 3, 224, 224))
    assert report.macs == 1000 * 1_814_073_344
    assert report.params == 11_689_512 - 4_800  # each batch norm became one bias
    assert report.param_bytes < 12e6
    assert report.exact


def test_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 32, bias=False))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    report = fxsum.analyze(model, (3, 64))
    assert (report.params, report.macs) == (64 * 32, 3 * 64 * 32)
    assert 64 * 32 < report.param_bytes < 2 * 64 * 32
