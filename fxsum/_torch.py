"""Every private name of torch's that fxsum relies on. test_torch_contract.py pins each."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import itemgetter
from types import FrameType, FunctionType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Undo: TypeAlias = list[Callable[[], object]]  # as in `_utils.undo`, which lies above this file

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "tree_leaves", "tree_map_only"]

_C: Any = torch._C

# Tensors

make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
make_subclass: Callable[..., Any] = Tensor._make_subclass
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
# Native code that asks for the tensor's memory then raises an error, and gets no null pointer.
refuse_data_access: Callable[[Tensor], None] = _C._set_throw_on_mutable_data_ptr
pack_padded: Callable[..., tuple[Tensor, Tensor]] = torch._pack_padded_sequence
pad_packed: Callable[..., tuple[Tensor, Tensor]] = torch._pad_packed_sequence


# A number for a tensor's storage. Unlike `data_ptr()`, it works on meta too.
storage_identity: Callable[[Tensor], int] = _C._storage_address


def place_in_file(tensor: Tensor) -> object:
    """Tell apart the storages of tensors that `torch.load` has put on meta."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None) or storage_identity(tensor)


def stored_elements(sparse: Tensor) -> int:
    return (sparse._values() if sparse.is_sparse else sparse.values()).numel()


def sparse_parts(sparse: Tensor) -> tuple[Tensor, ...]:
    if sparse.is_sparse:
        return sparse._indices(), sparse._values()
    if sparse.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sparse.crow_indices(), sparse.col_indices(), sparse.values()
    return sparse.ccol_indices(), sparse.row_indices(), sparse.values()


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def with_lazy_signs(tensor: Tensor, signs: tuple[bool, bool]) -> Tensor:
    """Mark a new view as conjugated or negated, as `conj()` does in place of copying."""
    _C._set_conj(tensor, signs[0])
    _C._set_neg(tensor, signs[1])
    return tensor


def version_of(tensor: Tensor) -> int:
    """Return autograd's count of the writes to a tensor and to its views."""
    return tensor._version


def gradient_hooks(tensor: Tensor) -> tuple[dict[int, Any] | None, dict[int, Any] | None]:
    """Return the hooks that get a tensor's gradient, and those that run once it is added up."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def reshape_in_place(
    wrapper: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, nbytes: int
) -> None:
    """Change what a wrapper reports, as `unsqueeze_` or `resize_` would."""
    meta = _C.DispatchKeySet(_C.DispatchKey.Meta)
    with no_modes(), _C._AutoDispatchBelowADInplaceOrView(), _C._PreserveDispatchKeyGuard():
        _C._dispatch_tls_set_dispatch_key_included(meta.highestPriorityTypeId(), True)
        room = make_wrapper(type(wrapper), (max(nbytes, 1),), dtype=torch.uint8)
        storage = Tensor.untyped_storage(room)
        torch.ops.aten.set_.source_Storage_storage_offset(wrapper, storage, offset, shape, strides)
        refuse_data_access(wrapper)


# Modes

no_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
no_subclass_functions: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
with_function_modes: Callable[[], AbstractContextManager[None]] = _C._EnableTorchFunction
no_autocast: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
under_functorch: Callable[[], bool] = _C._are_functorch_transforms_active


class no_modes:
    """Inside, torch calls on real and meta tensors run as if fxsum were not there."""

    def __enter__(self) -> None:
        self._guards = (_C.DisableTorchFunction(), _C._DisableTorchDispatch(), no_autocast())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


class FunctionMode(TorchFunctionMode):
    """A function mode that can be left even if Ctrl-C struck while torch had it off the stack."""

    def __enter__(self) -> FunctionMode:
        _C._push_on_torch_function_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        if _C._len_torch_function_stack():
            _C._pop_torch_function_stack()


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that neither imports dynamo nor sets flags that all threads share."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> DispatchMode:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        _C._pop_torch_dispatch_stack(None)


inference_mode: Callable[[bool], AbstractContextManager[None]] = _C._InferenceMode


count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def selective_checkpoints() -> list[Any]:
    """List the dispatch modes of selective checkpointing, which have `policy_fn` and `storage`."""
    modes = map(_C._get_dispatch_stack_at, range(count_dispatch_modes()))
    return [mode for mode in modes if hasattr(mode, "policy_fn") and hasattr(mode, "storage")]


def _mode_stacks() -> tuple[list[Any], list[Any]]:
    functions = [_C._get_function_stack_at(n) for n in range(_C._len_torch_function_stack())]
    return functions, [_C._get_dispatch_stack_at(n) for n in range(_C._len_torch_dispatch_stack())]


def _set_mode_stacks(function_modes: list[Any], dispatch_modes: list[Any]) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    while _C._len_torch_dispatch_stack():
        _C._pop_torch_dispatch_stack(None)
    for mode in function_modes:
        _C._push_on_torch_function_stack(mode)
    for mode in dispatch_modes:
        _C._push_on_torch_dispatch_stack(mode)


# Autocast's key for a device that torch no longer has rules for. No tensor carries it.
_SPARE_KEY = _C.DispatchKey.AutocastIPU


def intercept_autocast(handle: Callable[..., Any]) -> list[torch.library.Library]:
    """Send each operator that CUDA's autocast has a rule for to `handle`, inside `intercepting`.

    That holds for as long as the libraries that this returns are kept.
    """
    others, operators = (torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel, _SPARE_KEY.name)
    for qualified in _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        space, _, name = qualified.partition("::")
        if space == "aten":
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            operators.impl(name, partial(handle, operator), _SPARE_KEY.name)
    return [others, operators]


def intercepting(work: Callable[[], Any]) -> Any:
    """Call `work` with `intercept_autocast`'s handler in place of every device's autocast."""
    with _C._PreserveDispatchKeyGuard(), no_autocast():
        _C._dispatch_tls_set_dispatch_key_included(_SPARE_KEY, True)
        _C._dispatch_tls_set_dispatch_key_excluded(_SPARE_KEY, False)
        return work()


def _hold(undo: Undo, guard: Any) -> None:
    undo.append(partial(guard.__exit__, None, None, None))
    guard.__enter__()


def switches_kept(undo: Undo) -> None:
    """Afterwards, put back the dispatch keys and the switch of torch functions."""
    _hold(undo, _C._PreserveDispatchKeyGuard())
    _hold(undo, _C._EnableTorchFunction())


def modes_kept(undo: Undo) -> None:
    """Afterwards, put this thread's stacks of function modes and dispatch modes back."""
    undo.append(partial(_set_mode_stacks, *_mode_stacks()))


def thread_state_set_aside(undo: Undo) -> None:
    """Give this thread torch's default state, and afterwards put back all that it had.

    A default device or a FakeTensorMode around a call must not reach the trace. And an interrupt
    can cut off any `with` block inside, so nothing is left to those.
    """
    _hold(undo, _C._InferenceMode(False))  # which also restores the grad mode
    switches_kept(undo)
    _hold(undo, no_autocast())
    modes_kept(undo)
    _set_mode_stacks([], [])
    undo.append(partial(_C._set_graph_executor_optimize, _C._get_graph_executor_optimize()))
    _C._set_graph_executor_optimize(False)
    hooks, caches_casts = saved_tensor_hooks(), torch.is_autocast_cache_enabled()
    dtypes = {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda")}

    def restore() -> None:
        while saved_tensor_hooks() not in (hooks, None):
            pop_saved_tensor_hooks()
        torch.set_autocast_cache_enabled(caches_casts)
        for device, dtype in dtypes.items():
            torch.set_autocast_dtype(device, dtype)

    undo.append(restore)


def may_have_been_disabled(region: Any) -> bool:
    """Whether a `torch.autocast` is off, and torch would have turned it off for want of a GPU."""
    lacks_gpu: Callable[[], bool] = torch.cuda.amp.common.amp_definitely_not_available
    return region.device == "cuda" and not region._enabled and lacks_gpu()


# Where `torch.amp.custom_fwd` finds the function that casts its inputs.
CUSTOM_FORWARD_CAST = torch.amp.autocast_mode, "_cast"


def is_torchs_check(frame: FrameType) -> bool:
    """Whether a frame is that of `torch._check` or one of its kin."""
    return frame.f_globals is vars(torch) and frame.f_code.co_name.startswith("_check")


set_onednn_enabled: Callable[[bool], None] = _C._set_mkldnn_enabled


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def eager_stance() -> tuple[object, str, object]:
    """Return the module, the attribute and the value that `set_stance("force_eager")` sets."""
    from torch._dynamo import eval_frame

    return eval_frame, "_stance", eval_frame.DynamoStance("force_eager")


# Operators


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def operator_name(operator: object) -> str | None:
    """Such as "aten::mm", for an overload, a packet or the result of `custom_op`."""
    operator = getattr(operator, "_opoverload", operator)
    if isinstance(operator, OpOverload):
        return operator._schema.name
    return operator._qualified_op_name if isinstance(operator, OpOverloadPacket) else None


def has_kernel(operator: OpOverload, key: str) -> bool:
    try:
        return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))
    except RuntimeError:  # TorchScript's own operators are not in the dispatcher
        return False


def decompose(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the C++ composite that eager mode runs, not a Python decomposition."""
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


# The operators that CUDA runs where fxsum runs its own.
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention.default
EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention.default
FUSED_RMS_NORM = torch.ops.aten._fused_rms_norm.default

# Autograd

next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr


saved_tensor_hooks: Callable[[], Any] = partial(_C._autograd._top_saved_tensors_default_hooks, True)


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


# An older torch shows a saved tensor only by unpacking it, which runs the hooks that packed it.
SHOWS_PACKED = hasattr(_C._autograd.SavedTensor, "data")


def saved_by(node: Any) -> list[Any]:
    """List what an autograd node keeps: its saved tensors, or what hooks packed them into."""
    prefix = "_raw_saved_" if SHOWS_PACKED else "_saved_"
    names = [name for name in dir(type(node)) if name.startswith(prefix)]
    try:
        held = tree_leaves([getattr(node, name) for name in names])
    except RuntimeError:  # a backward pass has freed them
        return []
    return [saved.data for saved in held if saved is not None] if SHOWS_PACKED else held


safe_softmax: Callable[[Tensor, int], Tensor] = torch._safe_softmax


ACCUMULATING = 2**64 - 1  # the number of every node that adds to a leaf's gradient
OPTIMIZER_HOOKS = (
    sys.modules["torch.optim.optimizer"],
    "_global_optimizer_pre_hooks",
    "_global_optimizer_post_hooks",
)


def is_checkpoints_hook(pack: object) -> bool:
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def pop_saved_tensor_hooks() -> None:
    _C._autograd._pop_saved_tensors_default_hooks()


def running_backward_node() -> int | None:
    """Return the number that the running autograd node got in the forward pass."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


# fx


_new_node, _init_node = _C._NodeBase.__new__, _C._NodeBase.__init__


def append_node(
    graph: fx.Graph, name: str, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> fx.Node:
    """Append a node whose name is known to be unique. `create_node` takes far longer."""
    node = _new_node(fx.Node)
    _init_node(node, graph, name, op, target, None)
    node._update_args_kwargs(args, kwargs)
    graph._insert(node)
    graph._len += 1
    return node  # type: ignore[no-any-return]


def remove_node(node: fx.Node) -> None:
    """Take back `append_node`."""
    node._update_args_kwargs((), {})
    node._remove_from_list()
    node.graph._len -= 1


def unlink_nodes(graph: fx.Graph) -> None:
    """Leave the nodes to be freed by their reference counts. The graph is useless afterwards."""
    for node in list(graph.nodes):
        node.users.clear()
        node._remove_from_list()
        set_link(node, "_prev", graph._root)
        set_link(node, "_next", graph._root)


set_link = object.__setattr__

# Modules

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_INTERNALS = frozenset(vars(nn.Module()))
# Tables that no call reads, or that only mark hooks by their unique ids. Modules can share them.
SIDE_TABLES = frozenset(name for name in MODULE_INTERNALS if "hooks" in name and name not in HOOKS)
# When set, `Module.__call__` calls this in place of the hooks and `forward`.
CALL_OVERRIDE = "_compiled_call_impl"
call_with_hooks: Callable[..., Any] = nn.Module._call_impl


def registration_hooks(what: str) -> dict[Any, Any]:
    """Return the global hooks that run when any module is given a "module" or a "parameter"."""
    return getattr(nn.modules.module, f"_global_{what}_registration_hooks")  # type: ignore[no-any-return]


own_hooks = itemgetter(*HOOKS)  # from a module's attributes
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Return the names of a module's own buffers that are not persistent."""
    names: set[str] = vars(module).get("_non_persistent_buffers_set", set())
    return names


def wrapped_module_name(module: nn.Module) -> str | None:
    """Name the child that a wrapper such as DataParallel or torch.compile hands its work to."""
    children = module._modules
    if "module" in children and isinstance(module, _PARALLEL):
        return "module"
    return "_orig_mod" if "_orig_mod" in children else None


def is_sharding_hook(hook: object) -> bool:
    """Whether it is one of FSDP2's, which gather and free weights over a process group."""
    owner = getattr(hook, "__self__", hook)
    home = getattr(getattr(owner, "func", owner), "__module__", None) or ""
    return home.startswith("torch.distributed.fsdp.")


def is_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor" and hasattr(value, "_local_tensor")


def local_part(dtensor: Any) -> Any:
    return dtensor._local_tensor


def dtensor_over(local: Tensor, spec: Any, like: Tensor) -> Tensor:
    """Make a DTensor of the class of `like`, which is a parameter if that is."""
    made: Any = type(like)(local, spec, requires_grad=like.requires_grad)  # type: ignore[call-overload]
    made._is_param = isinstance(like, nn.Parameter)
    return made  # type: ignore[no-any-return]


def spec_of_dtensor(dtensor: Any) -> Any:
    return dtensor._spec


def is_fsdp_class(kind: type) -> bool:
    return hasattr(kind, "_get_fsdp_state")


class FsdpUnit(NamedTuple):
    """What `fully_shard` was told of a module. Modules that it got as one list share a `key`."""

    key: int
    shards: int  # the devices that share a weight
    reach: int  # those of its whole mesh
    replicas: int
    policy: Any  # a `MixedPrecisionPolicy`
    reshards_to: int | None  # the devices that share a weight after forward; None if unstated
    forward_prefetch: tuple[int, ...]  # other units' keys
    backward_prefetch: tuple[int, ...]
    offloads: bool
    gathered: dict[int, Any]  # by each weight's id, its shape and DTensor spec once it is gathered


def fsdp_unit(module: nn.Module) -> FsdpUnit | None:
    """Describe a module that `fully_shard` has wrapped, or return None for any other."""
    if not is_fsdp_class(type(module)):
        return None
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None)
    groups = list(filter(None, [state._fsdp_param_group] if groups is None else groups))
    weights = [weight for group in groups for weight in group.fsdp_params]
    forward = tuple(map(id, state._states_to_forward_prefetch))
    backward = tuple(map(id, state._states_to_backward_prefetch))
    unit = FsdpUnit(id(state), 1, 1, 1, state._mp_policy, None, forward, backward, False, {})
    if not weights:
        return unit
    mesh, after = groups[0].mesh_info, groups[0].post_forward_mesh_info
    replicas = getattr(mesh, "replicate_mesh_size", 1)
    gathered = {
        id(weight.sharded_param): (
            tuple(weight._orig_size),
            getattr(weight, "_unsharded_dtensor_spec", None) or getattr(weight, "_tp_spec", None),
        )
        for weight in weights
    }
    return unit._replace(
        shards=getattr(mesh, "shard_mesh_size", 1),
        reach=weights[0].sharded_param.device_mesh.size() // replicas,
        replicas=replicas,
        reshards_to=None
        if state._auto_reshard_after_forward
        else getattr(after, "shard_mesh_size", 1),
        offloads=weights[0].offload_to_cpu,
        gathered=gathered,
    )


def group_size(group: Any) -> int:
    """Return the size of a process group, given as a collective's operator takes it."""
    distributed: Any = torch.distributed
    if isinstance(group, str):
        group = distributed.distributed_c10d._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = distributed.ProcessGroup.unbox(group)
    return int(group.size())


def is_in_torchs_fake_mode() -> bool:
    """Whether torch's own FakeTensorMode is on, as while DTensor works out a result's layout."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def silence_graph_module(module: fx.GraphModule) -> None:
    """Keep a GraphModule from printing its failures to stderr."""
    vars(module)["_wrapped_call"] = nn.Module.__call__


def copy_script_module(
    module: torch.jit.ScriptModule, replace: Callable[[Any], Any]
) -> torch.jit.ScriptModule:
    """Copy a TorchScript module and its children, passing each attribute through `replace`."""

    def copied(original: Any) -> Any:
        duplicate = copy.copy(original)
        children = dict(_C.ModuleDict(original).items())
        attributes = _C._jit_debug_module_iterators(original)["named_attributes"]
        for name, value in attributes:
            new = copied(children[name]) if name in children else replace(value)
            if new is not value:
                duplicate.setattr(name, new)
        return duplicate

    script: torch.jit.ScriptModule = torch.jit._recursive.wrap_cpp_module(copied(module._c))
    return script


def script_objects(module: nn.Module) -> list[tuple[str, torch.ScriptObject]]:
    """Return the attributes that are C++ objects, as packed quantised weights are."""
    attributes: Any = vars(module).items()
    if isinstance(module, torch.jit.ScriptModule):
        attributes = _C._jit_debug_module_iterators(module._c)["named_attributes"]
    return [(name, value) for name, value in attributes if type(value) is torch.ScriptObject]


def script_class_name(value: torch.ScriptObject) -> str:
    return str(value._type().name())  # type: ignore[attr-defined]


# The attribute in which the result of `torch.compile` keeps the function that it was given.
COMPILED_FROM = "_torchdynamo_orig_callable"


def _enter_by_copy(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For older torch: call a copy of the function whose own check for overrides says no."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    space = func.__globals__ | dict.fromkeys(checks, lambda *_: False)
    inner = FunctionType(func.__code__, space, func.__name__, func.__defaults__, func.__closure__)
    inner.__kwdefaults__ = func.__kwdefaults__
    return inner(*args, **kwargs)


enter_function = getattr(torch.overrides, "redispatch_function", _enter_by_copy)


# Wording. Where torch's errors have no types of their own, these patterns tell them apart.

NO_KERNEL_FOR_DTYPE = re.compile("implemented")
NO_META_KERNEL = re.compile("no fake impl|get_ctx|data-dependent|meta tensor")
WANTS_INTEGERS = re.compile(r"\b(indices|index|Long|long|int64|integers?)\b")
WANTS_BOOLEANS = re.compile(r"\b[Bb]ool(ean)?\b")
ABOUT_DTYPES = re.compile(r"dtype|[Tt]ype|[Ff]loat|not implemented for|not supported")
WANTS_AUTOGRAD = re.compile("does not require grad")
WANTS_STAND_INS = re.compile(
    "cuda|nvidia|gpu|triton|dummy base class|CausalBias|backward on CPU", re.IGNORECASE
)
FLEX_DEVICE_CHECK = "_validate_device"  # in flex attention's module; it refuses to train on the CPU
WANTS_NO_SAVED_HOOKS = re.compile("saved tensor hooks")
WANTS_FORWARD_DERIVATIVE = re.compile("jvp function|forward mode AD")
ABOUT_META = re.compile("meta", re.IGNORECASE)
