"""What fxsum assumes of each private name of torch's. A new torch fails here first."""

import copy
import warnings

import pytest
import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from fxsum import _torch
from fxsum._utils.undo import applied, set_attribute

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


class Operators(_torch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(_torch.operator_name(op))
        return op(*args, **(kwargs or {}))


class Refusing(TorchFunctionMode):
    def __torch_function__(self, *args, **kwargs):
        raise AssertionError


def test_a_wrapper_has_a_layout_and_no_data():
    huge = _torch.make_wrapper(Wrapper, (2**20, 2**20), (1, 2**20), 3, None, torch.half)
    assert (huge.stride(), huge.storage_offset(), huge.data_ptr() < 8) == ((1, 2**20), 3, True)
    assert (huge.dtype, huge.device.type) == (torch.half, "cpu")
    _torch.reshape_in_place(huge, (4, 1), (1, 1), 0, 8)
    assert huge.shape == (4, 1)


def test_tensor_helpers():
    meta = torch.empty(4, device="meta")
    assert _torch.storage_identity(meta) == _torch.storage_identity(meta[1:])
    assert _torch.storage_identity(meta) != _torch.storage_identity(torch.empty_like(meta))
    assert _torch.is_view(meta[1:]) and not _torch.is_view(meta)
    assert type(_torch.make_subclass(nn.Parameter, meta)) is nn.Parameter
    for sparse, parts in ((torch.eye(3).to_sparse(), 2), (torch.eye(3).to_sparse_csr(), 3)):
        assert (_torch.stored_elements(sparse), len(_torch.sparse_parts(sparse))) == (3, parts)
    rows, sizes = _torch.pack_padded(torch.arange(4).view(2, 2), torch.tensor([2, 1]), False)
    assert _torch.pad_packed(rows, sizes, False, -1, 2)[0].tolist() == [[0, 1], [2, -1]]


def test_modes_can_be_set_aside():
    with Operators() as mode, Refusing():
        with _torch.no_modes():
            torch.ones(1)
        with applied(_torch.thread_state_set_aside):
            torch.ones(1)
        with _torch.no_function_modes():
            torch.zeros(1)
    assert mode.seen == ["aten::zeros"]


def test_autocast_and_functorch_state():
    with torch.autocast("cpu"):
        assert _torch.any_autocast_enabled()
        with _torch.no_autocast():
            assert not _torch.any_autocast_enabled()
    seen = []
    torch.vmap(lambda x: seen.append(_torch.under_functorch()) or x)(torch.ones(1))
    assert seen == [True] and not _torch.under_functorch()


def test_operators():
    assert _torch.operator_name(aten.mm) == _torch.schema_of(aten.mm.default).name == "aten::mm"
    assert _torch.operator_name(torch.mm) is None
    assert _torch.has_kernel(aten.matmul.default, "CompositeImplicitAutograd")
    x = torch.ones(2, 2)
    with Operators() as mode:
        _torch.decompose(aten.matmul.default, (x, x), {})
    assert mode.seen == ["aten::mm"]


def test_backward_nodes_carry_their_forward_numbers():
    x, seen = torch.ones(1, requires_grad=True), []
    number = _torch.next_sequence_number()
    y = x * 2
    y.grad_fn.register_prehook(lambda grads: seen.append(_torch.running_backward_node()))
    y.backward()
    assert seen == [number] and _torch.running_backward_node() is None


def test_appended_nodes_make_a_graph():
    graph = fx.Graph()
    x = _torch.append_node(graph, "x", "placeholder", "x", (), {})
    y = _torch.append_node(graph, "y", "call_function", torch.neg, (x,), {})
    assert (list(graph.nodes), len(graph.nodes), list(x.users)) == ([x, y], 2, [y])


def test_module_internals():
    layer = nn.ReLU()
    assert {
        _torch.PARAMETERS,
        _torch.BUFFERS,
        _torch.CHILDREN,
        *_torch.HOOKS,
    } <= _torch.MODULE_INTERNALS
    vars(layer)[_torch.CALL_OVERRIDE] = lambda x: "overridden"
    assert layer(torch.ones(1)) == "overridden"
    assert _torch.call_with_hooks(layer, -torch.ones(1)) == 0


def test_compiled_things_keep_their_originals():
    layer = nn.ReLU()
    wrapper = torch.compile(layer)
    assert getattr(wrapper, _torch.wrapped_module_name(wrapper)) is layer
    assert getattr(torch.compile(copy.copy), _torch.COMPILED_FROM) is not None
    assert _torch.compiler_is_loaded()


def test_a_silenced_graph_module(capfd):
    traced = fx.symbolic_trace(lambda x: x.view(7))
    _torch.silence_graph_module(traced)
    with pytest.raises(RuntimeError):
        traced(torch.ones(2))
    assert not capfd.readouterr().err


def test_script_modules_and_objects():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script = torch.jit.script(nn.Sequential(nn.Linear(2, 2)))
        packed = torch.ao.nn.quantized.Linear(2, 2)._packed_params
    zeroed = _torch.copy_script_module(script, lambda v: v * 0 if torch.is_tensor(v) else v)
    assert not zeroed(torch.ones(2)).any() and script(torch.ones(2)).any()
    [(_, handle)] = _torch.script_objects(packed)
    assert _torch.script_class_name(handle) == "LinearPackedParamsBase"


def test_native_code_can_be_refused_a_tensors_data():
    tensor = _torch.make_wrapper(Wrapper, (4,))
    _torch.refuse_data_access(tensor)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.Tensor.data_ptr(tensor)


def test_the_eager_stance_stops_compiling():
    graphs = []
    compiled = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with applied(lambda undo: set_attribute(undo, *_torch.eager_stance())):
        compiled(torch.ones(1))
    assert not graphs
    compiled(torch.ones(1))
    assert graphs


def test_registration_hooks():
    for what in "module", "parameter":
        with getattr(nn.modules.module, f"register_module_{what}_registration_hook")(print):
            assert print in _torch.registration_hooks(what).values()


@torch.library.custom_op("fxsum_contract::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@pytest.mark.parametrize(
    ("pattern", "call"),
    [
        (_torch.NO_KERNEL_FOR_DTYPE, lambda x: x.long().softmax(0)),
        (_torch.NO_META_KERNEL, lambda x: opaque(x.to("meta"))),
        (_torch.NO_META_KERNEL, lambda x: x.to("meta").sum().item()),
        (_torch.WANTS_INTEGERS, lambda x: x[x]),
        (_torch.WANTS_INTEGERS, lambda x: x.gather(0, x)),
        (_torch.WANTS_BOOLEANS, lambda x: x.masked_fill(x, 0)),
        (_torch.ABOUT_DTYPES, lambda x: x @ x.double()),
        (_torch.WANTS_AUTOGRAD, lambda x: x.sum().backward()),
    ],
)
def test_torchs_wording(pattern, call):
    with pytest.raises((RuntimeError, IndexError), match=pattern):
        call(torch.eye(2))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_torchs_wording_without_a_gpu():
    with pytest.raises((RuntimeError, AssertionError), match=_torch.WANTS_STAND_INS):
        torch.cuda.current_device()


def test_a_node_can_be_removed_again():
    graph = fx.Graph()
    x = _torch.append_node(graph, "x", "placeholder", "x", (), {})
    _torch.remove_node(_torch.append_node(graph, "y", "call_function", torch.neg, (x,), {}))
    assert (list(graph.nodes), len(graph.nodes), x.users) == ([x], 1, {})
