"""Tensors that are more than tensors: subclasses, wrappers, sparse and jagged ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from tests.reference import Fn, real_grad_bytes

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


def test_torchvisions_tensor_classes():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    from torchvision.transforms import v2

    boxes = tv_tensors.BoundingBoxes([[0, 0, 9, 9]], format="XYXY", canvas_size=(32, 32))
    inputs = tv_tensors.Image(torch.rand(3, 32, 32)), tv_tensors.Mask(torch.ones(1, 32, 32)), boxes
    model = v2.Compose([v2.Resize((64, 64)), v2.CenterCrop(48), v2.ToDtype(torch.float64)])
    report = fxsum.analyze(model, *inputs)
    real = [(tuple(tensor.shape), tensor.dtype) for tensor in model(*inputs)]
    assert [(spec.shape, spec.dtype) for spec in report.outputs] == real
    assert report.exact


class Signal(torch.Tensor):
    def halved(self):
        return self[..., : self.shape[-1] // 2]


def test_a_subclass_keeps_its_methods_through_operations():
    model = Fn(lambda self, x: self.layer((x * x * x).halved()).halved(), layer=nn.Linear(4, 6))
    report = fxsum.analyze(model, torch.ones(3, 8).as_subclass(Signal), mode="train")
    assert (report.outputs[0].shape, report.macs, report.training.backward_macs) == ((3, 3), 72, 72)


def test_a_back_end_that_is_chosen_by_type():
    def step(self, x):
        assert {type(tensor).__module__.partition(".")[0] for tensor in (x, self.mix)} == {"torch"}
        return x @ self.mix

    assert fxsum.analyze(Fn(step, mix=nn.Parameter(torch.ones(4, 5))), (3, 4)).macs == 60


class Factored(torch.Tensor):
    """A matrix that is kept as the product of two thin ones."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, left, right):
        matrix = torch.Tensor._make_wrapper_subclass(cls, (len(left), right.shape[1]))
        matrix.left, matrix.right = left, right
        return matrix

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is aten.detach.default:
            return cls(args[0].left, args[0].right)
        if op is aten.t.default:
            return cls(args[0].right.T, args[0].left.T)
        if op is aten.mm.default:
            return args[0] @ args[1].left @ args[1].right
        raise NotImplementedError(op)


@pytest.mark.parametrize(
    "use", [F.linear, lambda x, weight: x @ weight.t()], ids=["linear", "view"]
)
def test_a_factored_weight(use):
    weight = nn.Parameter(Factored(torch.ones(48, 2), torch.ones(2, 64)), requires_grad=False)
    model = Fn(lambda self, x: use(x, self.weight), weight=weight)
    report = fxsum.analyze(model, (8, 64))
    assert (report.macs, report.param_bytes, report.exact) == (
        8 * 2 * (64 + 48),
        4 * 2 * (64 + 48),
        True,
    )
    assert not fxsum.analyze(model, torch.ones(8, 64, requires_grad=True), mode="train").exact


def test_a_wrapper_whose_dispatch_fails_is_noted():
    weight = nn.Parameter(Factored(torch.ones(48, 2), torch.ones(2, 64)), requires_grad=False)
    report = fxsum.analyze(Fn(lambda self, x: self.weight @ x, weight=weight), (64,))
    assert not report.exact and "Factored" in report.notes[0].message


def test_a_two_of_four_sparse_weight():
    kept, places = torch.zeros(64, 32, dtype=torch.half), torch.zeros(64, 4, dtype=torch.int16)
    kind = torch.sparse.SparseSemiStructuredTensorCUTLASS
    layer = nn.Linear(64, 64, bias=False)
    layer.weight = nn.Parameter(kind(torch.Size((64, 64)), kept, places, None, None, None), False)
    report = fxsum.analyze(layer, (8, 64))
    assert (report.macs, report.exact) == (8 * kept.numel(), True)


def test_a_sparse_matrix_that_is_rebuilt_from_its_parts():
    def step(links, x):
        links = links.to_sparse_csr()
        parts = links.crow_indices(), links.col_indices(), links.values() * 2
        return torch.sparse_csr_tensor(*parts, links.size()) @ x

    report = fxsum.analyze(step, torch.ones(6, 6).triu().to_sparse(), (6, 8))
    assert (report.macs, report.exact) == (21 * 8, True)


def test_learnt_values_of_a_sparse_matrix_get_their_gradient():
    def step(self, x):
        return torch.sparse.mm(torch.sparse_coo_tensor(self.edges, self.strengths, (3, 3)), x)

    model = Fn(step, edges=torch.tensor([[0, 1], [1, 2]]), strengths=nn.Parameter(torch.ones(2)))
    report = fxsum.analyze(model, (3, 5), mode="train")
    assert (report.macs, report.training.grad_bytes) == (2 * 5, 2 * 4)


@pytest.mark.parametrize("product", [torch.sparse.mm, torch.matmul])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_product_of_two_sparse_matrices(product, layout):
    left, right = (torch.rand(size) < 0.3 for size in ((7, 9), (9, 5)))
    operands = (matrix.float().to_sparse(layout=layout) for matrix in (left, right))
    meetings = (left.float() @ right.float()).sum()
    report = fxsum.analyze(lambda a, b: product(a, b), *operands)
    assert (report.macs, report.exact) == (meetings, True)


TABLES = {
    "embedding": lambda rows, width: nn.Embedding(rows, width, sparse=True),
    "bag": lambda rows, width: nn.EmbeddingBag(rows, width, mode="sum", sparse=True),
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("uses", [1, 2])
def test_sparse_gradients(kind, uses):
    def step(self, ids):
        return sum(self.table(ids + use) for use in range(uses))

    model, ids = Fn(step, table=TABLES[kind](1000, 16)), torch.arange(0, 64, 2).view(8, 4)
    real = copy.deepcopy(model)
    real(ids).sum().backward()
    report = fxsum.analyze(model, ids, mode="train")
    assert (report.training.grad_bytes, report.exact) == (real_grad_bytes(real.parameters()), True)


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    ("optimizer", "copies"), [("sgd", 0), (torch.optim.SparseAdam, 2), (torch.optim.Adagrad, 1)]
)
def test_sparse_gradients_at_a_recommenders_size(kind, optimizer, copies):
    with fxsum.empty_weights():
        table = TABLES[kind](10**8, 128)
    ids = fxsum.Spec((65536, 26), below=10**8)
    step = fxsum.analyze(table, ids, mode="train", optimizer=optimizer).training
    assert step.grad_bytes == 65536 * 26 * (8 + 128 * 4)
    assert step.optimizer_bytes // step.param_bytes == copies


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.ones(n, 8) for n in lengths], layout=torch.jagged)


def attending(self, x):
    heads = self.layer(x).relu().unflatten(-1, (2, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(-2)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_jagged_input(mode):
    report = fxsum.analyze(Fn(attending, layer=nn.Linear(8, 16)), jagged(3, 5), mode=mode)
    assert (report.macs, report.exact) == (8 * 8 * 16 + 2 * 16 * (3 * 3 + 5 * 5), True)
    assert (report.inputs[0].shape, report.outputs[0].shape) == ((8, 8), (8, 16))
    assert mode == "eval" or report.training.grad_bytes == report.param_bytes


def test_a_jagged_tensor_that_forward_makes():
    def step(self, rows, offsets):
        return self.layer(torch.nested.nested_tensor_from_jagged(rows, offsets)).values()

    model, inputs = Fn(step, layer=nn.Linear(8, 4)), (torch.ones(7, 8), torch.tensor([0, 2, 7]))
    report = fxsum.analyze(model, *inputs)
    assert (report.macs, report.outputs[0].shape) == (7 * 8 * 4, model(*inputs).shape)


class Tagged(torch.Tensor):
    """Hands a deep copy of its attributes on to each result, as MONAI's MetaTensor does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            vars(result).update(copy.deepcopy(vars(args[0])))
        return result


def test_a_subclass_that_hands_its_attributes_on():
    x = torch.ones(3, 8).as_subclass(Tagged)
    x.width = 2
    model = Fn(lambda self, x: (y := self.layer(x))[:, : y.width], layer=nn.Linear(8, 4))
    report = fxsum.analyze(model, x)
    assert (report.outputs[0].shape, report.macs, report.exact) == ((3, 2), 96, True)


def test_a_subclass_keeps_its_own_answers():
    class Batch(torch.Tensor):
        def dim(self):
            return len(self.shape) - 1

    report = fxsum.analyze(lambda x: torch.zeros(x.dim()), torch.ones(2, 4, 6).as_subclass(Batch))
    assert report.outputs[0].shape == (2,)


def test_a_layer_that_forward_casts_says_its_new_dtype():
    def forward(self, x):
        self.layer.half()
        return self.layer(x.to(self.layer.weight.dtype))

    model = Fn(forward, layer=nn.Linear(8, 8))
    assert fxsum.analyze(model, (2, 8)).outputs[0].dtype is torch.float16
    assert model.layer.weight.dtype is torch.float32


def test_a_weight_that_forward_casts_twice_has_the_real_dtype_and_size():
    def forward(self, x):
        self.layer.half()
        return self.layer.weight.float(), x[:, : self.layer.weight.element_size()]

    model = Fn(forward, layer=nn.Linear(8, 8))
    outputs = fxsum.analyze(model, (2, 8)).outputs
    real = model(torch.ones(2, 8))
    assert [(each.shape, each.dtype) for each in outputs] == [
        (each.shape, each.dtype) for each in real
    ]


def test_a_shallow_copy_of_a_tensor_shares_its_memory():
    copied = fxsum.analyze(lambda x: copy.copy(x) @ x.T, (2, 8))
    plain = fxsum.analyze(lambda x: x @ x.T, (2, 8))
    assert copied.macs == 2 * 8 * 2
    assert copied.activation_bytes == plain.activation_bytes
