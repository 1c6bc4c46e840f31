"""The model under study, as a structural copy that is safe to run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from fxsum import _torch
from fxsum._utils import limits
from fxsum._utils.signatures import signature_of
from fxsum.dag.records import ModuleInfo
from fxsum.errors import FxsumError, named
from fxsum.fake.conversion import Converter
from fxsum.fake.history import Source
from fxsum.fake.tensor import Fake, FakeParameter
from fxsum.fake.wrappers import rebuilt_over
from fxsum.model.copying import Copier
from fxsum.model.descriptions import info_of, type_name
from fxsum.spec import Spec

_MODE_NAMES = ("mode", "training", "train", "flag", "is_training", "is_train")


def runnable(model: object) -> Callable[..., Any]:
    """Return the module or function to call, or raise an error that says what to pass."""
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, type):
        raise FxsumError(
            f"{model.__name__} is a class. Pass an instance; inside `with fxsum.empty_weights():` "
            "it takes no memory."
        )
    if not callable(model):
        hint = " fxsum.build(name) makes one from a name." if isinstance(model, str) else ""
        raise FxsumError(
            f"The model is a {type(model).__name__}. Pass a torch.nn.Module, one of its methods "
            f"or a function.{hint}"
        )
    return model


def _sets_its_own_mode(kind: type[nn.Module]) -> bool:
    return kind.train is not nn.Module.train or kind.eval is not nn.Module.eval


def _only_sets_the_mode(name: str, method: Callable[..., Any]) -> bool:
    """Whether a `train` or `eval` takes what torch's does. Others start a job of that name."""
    signature = signature_of(method)
    try:
        bound = signature.bind(*[True] * (name == "train"))
    except TypeError:
        return False
    taken = [signature.parameters[key] for key in bound.arguments]
    return all(
        flag.name in _MODE_NAMES or type(flag.default) is bool or flag.kind is flag.VAR_POSITIONAL
        for flag in taken
    )


class Subject:
    """`entry` is what to call, and `root` the module that holds all the weights."""

    def __init__(self, model: Callable[..., Any], converter: Converter) -> None:
        self._converter = converter
        self.dtensors: list[Tensor] = []  # over fake local tensors
        self.copier = Copier(self._stand_in)
        self.entry: Callable[..., Any] = self.copier.copy(model)
        owner = self.entry.__self__ if isinstance(self.entry, MethodType) else self.entry
        self.is_function = not isinstance(owner, nn.Module)
        self.root = owner if isinstance(owner, nn.Module) else self._holder()
        self.name = type_name(self.root)
        if self.entry is not self.root:
            own_name = getattr(getattr(model, "func", model), "__name__", type(model).__name__)
            if self.is_function:
                self.name = own_name
            elif own_name in ("forward", "__call__", "_wrapped_call_impl"):
                self.entry = self.root
            else:
                self.name += f".{own_name}"
        self.modules: dict[str, nn.Module] = {}
        self._parents: dict[str, str | None] = {}
        self.name_modules()
        for module in self.modules.values():
            kind = type(module)
            if issubclass(kind, nn.SyncBatchNorm) and kind.forward is nn.SyncBatchNorm.forward:
                # It insists on a GPU and on its peers, and counts as a plain batch norm does.
                vars(module)["forward"] = MethodType(nn.BatchNorm2d.forward, module)

    def close(self) -> None:
        """Close the copier, which refers back to this, so that the copy is freed at once."""
        self.copier.close()

    def _holder(self) -> nn.Module:
        """Make a root for a function, which holds the modules and parameters that it refers to."""
        holder = nn.Module()
        found = self.copier.found
        modules = [member for _, member in found if isinstance(member, nn.Module)]
        inner = {id(below) for module in modules for below in list(module.modules())[1:]}
        taken: set[str] = set()
        for label, member in found:
            if id(member) not in inner:
                name = label = label.strip("_").replace(".", "_") or "module"
                while name in taken:
                    name = f"{label}_{len(taken)}"
                    label = name
                taken.add(name)
                table = _torch.CHILDREN if isinstance(member, nn.Module) else _torch.PARAMETERS
                vars(holder)[table][name] = member
        return holder

    def name_modules(self) -> None:
        """Name the modules as `named_modules` does, without recursion."""
        self.modules.clear()
        seen: set[int] = set()
        pending: list[tuple[str, nn.Module, str | None, int]] = [("", self.root, None, 0)]
        while pending:
            name, module, parent, depth = pending.pop()
            if depth > limits.NESTING:
                raise limits.too_deep()
            if id(module) in seen:
                continue
            seen.add(id(module))
            self.modules[name], self._parents[name] = module, parent
            if children := module.__dict__[_torch.CHILDREN]:
                for key, child in reversed(children.items()):
                    if child is not None:
                        pending.append((f"{name}.{key}" if name else key, child, name, depth + 1))

    def infos(self) -> dict[str, ModuleInfo]:
        parents = self._parents
        infos = {
            name: info_of(module, name, parents[name]) for name, module in self.modules.items()
        }
        if self.is_function:
            infos[""] = ModuleInfo("", self.name, None)
        return infos

    def set_training(self, training: bool) -> None:
        """Set the mode, through a module's own `train` or `eval`, which may keep a norm frozen."""
        modules, has_own_method = self.modules.values(), False
        for module in modules:
            attributes = module.__dict__
            has_own_method |= "train" in attributes
            if "training" in attributes:
                attributes["training"] = training
            else:  # TorchScript keeps it elsewhere
                module.training = training
        # An exported program's module refuses `train()`, and has its mode built in anyway.
        if has_own_method:
            return
        kinds = set(filter(_sets_its_own_mode, set(map(type, modules))))
        own = [module for module in modules if type(module) in kinds]
        for module in own:
            for name in "train", "eval":
                if not _only_sets_the_mode(name, getattr(module, name)):
                    vars(module)[name] = MethodType(getattr(nn.Module, name), module)
        if own:
            self.root.train(True) if training else self.root.eval()

    def _stand_in(self, tensor: Tensor | Spec) -> Any:
        if type(tensor) is nn.Parameter or type(tensor) is Tensor:
            return self._converter.resident(tensor)
        if isinstance(tensor, Spec):
            return tensor
        if _torch.is_dtensor(tensor):
            return self._spread(tensor)
        if tensor.layout is torch.jagged:
            return rebuilt_over(tensor, self._converter.resident)
        if not is_lazy(tensor):
            return self._converter.resident(tensor)
        is_parameter = isinstance(tensor, UninitializedParameter)
        kind: Any = UninitializedParameter if is_parameter else UninitializedBuffer
        lazy = kind(tensor.requires_grad, dtype=self._converter.cast(tensor.dtype))
        vars(lazy)["materialize"] = partial(self._materialize, lazy)
        return lazy

    def _spread(self, dtensor: Any) -> Tensor:
        """Copy a DTensor around a fake local tensor. One of FSDP's is taken as it is gathered."""
        own = tuple(_torch.local_part(dtensor).shape), _torch.spec_of_dtensor(dtensor)
        shape, spec = self.copier.gathered.get(id(dtensor), own)
        dtype = self._converter.cast(dtensor.dtype)
        if spec is not None and dtype is not dtensor.dtype:
            raise FxsumError(named("dtype") + " cannot cast a DTensor.", option="dtype")
        kind = FakeParameter if isinstance(dtensor, nn.Parameter) else Fake
        layout = self._converter.layouts.dense(shape, dtype)
        local = self._converter.given(Source(layout, None), None, kind)
        local.requires_grad = dtensor.requires_grad
        assert local.fx_storage.resident is not None
        local.fx_storage.resident.shape = tuple(dtensor.shape)
        if spec is None:
            return local
        self.dtensors.append(_torch.dtensor_over(local, spec, dtensor))
        return self.dtensors[-1]

    def _materialize(self, lazy: Tensor, shape: Any, device: Any = None, dtype: Any = None) -> None:
        """Put a fake tensor in the place of a lazy one, which cannot turn into one."""
        with _torch.no_modes():
            layout = self._converter.layouts.dense(tuple(shape), dtype or lazy.dtype)
            is_parameter = isinstance(lazy, UninitializedParameter)
            fake = self._converter.given(
                Source(layout, None), None, FakeParameter if is_parameter else Fake
            )
            fake.requires_grad = lazy.requires_grad
        for module in self.modules.values():
            table = vars(module)[_torch.PARAMETERS if is_parameter else _torch.BUFFERS]
            for name, held in list(table.items()):
                if held is lazy:
                    table[name] = fake
