"""Expert parallelism: a device holds some of the experts, and gets as many tokens as it sends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum._utils.trees import replaced, tensors_by_path
from fxsum.errors import FxsumError, named
from fxsum.fake.conversion import Converter
from fxsum.fake.tensor import Fake, alias_of
from fxsum.plans.mesh import Group
from fxsum.what_if.layers import expert_weights, own_layers
from fxsum.what_if.parallel.collectives import send
from fxsum.what_if.weights import new_weight, replace_weights, resident_of


class _Trip(torch.autograd.Function):
    """Sends tokens to their experts' devices and the results back, and so their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Any, group: Group, nbytes: int) -> Any:
        ctx.group, ctx.nbytes = group, nbytes
        _Trip.backward(ctx, None)
        return alias_of(x) if isinstance(x, Fake) else x

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        for _ in "there", "back":
            send(ctx.group, "all_to_all", ctx.nbytes, overlaps=False)
        return grads[0], None, None


def _refusal(problem: str) -> FxsumError:
    return FxsumError(f"{named('expert_parallel')} {problem}", option="expert_parallel")


def find_experts(root: nn.Module) -> dict[nn.Module, nn.Module]:
    """Return each module that stacks or lists experts, with the module that routes to them."""
    layers = {layer.name: layer for layer in own_layers(root)}
    found = {}
    for name, (_, module, _) in layers.items():
        parent, _, key = name.rpartition(".")
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict) and "expert" in key
        if name and (list(expert_weights(module)) or (is_list and "shared" not in key)):
            found[module] = layers[parent].module
    if not found:
        raise _refusal("needs stacked experts, or a ModuleList named experts. This model has none.")
    return found


class ExpertSpreader:
    """Leaves the first device with its experts."""

    def __init__(
        self,
        root: nn.Module,
        experts: dict[nn.Module, nn.Module],
        converter: Converter,
        group: Group,
    ) -> None:
        self._group, self._converter = group, converter
        self._routed_bytes = 0  # of the tokens that listed experts got in the running layer
        parts: dict[int, Fake] = {}
        for module, router in experts.items():
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                self._spread_list(list(module.children()), router)
            else:
                parts |= self._spread_stack(module)
        replace_weights(root, parts)

    def _share_of(self, count: int) -> int:
        if count % self._group.devices:
            raise _refusal(f"cannot spread {count} experts evenly over {self._group.devices}.")
        return count // self._group.devices

    def _spread_stack(self, module: nn.Module) -> dict[int, Fake]:
        count, parts = vars(module)["num_experts"], {}
        own = vars(module)["num_experts"] = self._share_of(count)
        for weight in vars(module)[_torch.PARAMETERS].values():
            if isinstance(weight, Fake) and weight.shape[:1] == (count,):
                shape = own, *weight.shape[1:]
                part = new_weight(self._converter, shape, weight.dtype, weight.requires_grad)
                resident_of(part).shape, resident_of(part).is_expert = tuple(weight.shape), True
                parts[id(weight)] = part
        vars(module)["forward"] = partial(self._run_stack, own, module.forward)
        return parts

    def _run_stack(self, own: int, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tokens, *others = (tensor for _, tensor in tensors_by_path((args, kwargs)))
        choices = next((tensor for tensor in others if not tensor.is_floating_point()), None)
        rows = tokens.numel() // tokens.shape[-1] if choices is None else choices.numel()

        def among_own(tensor: Tensor) -> Tensor:
            return tensor.remainder(own) if tensor is choices else tensor

        args, kwargs = replaced((args, kwargs), Tensor, among_own)
        nbytes = rows * tokens.shape[-1] * tokens.element_size()
        return self._after_a_trip(plain(*args, **kwargs), nbytes)

    def _spread_list(self, experts: list[nn.Module], router: nn.Module) -> None:
        """Every expert still runs, which is the work of a device's own on all their tokens."""
        own = self._share_of(len(experts))
        for number, expert in enumerate(experts):
            vars(expert)["forward"] = partial(self._run_listed, expert.forward)
            for weight in expert.parameters():
                if isinstance(weight, Fake):
                    resident_of(weight).is_expert = True
                    if number >= own:
                        _move_away(weight)
        vars(router)["forward"] = partial(self._run_router, router.forward)

    def _run_listed(self, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _, tokens = next(tensors_by_path((args, kwargs)))
        self._routed_bytes += tokens.numel() * tokens.element_size()
        return plain(*args, **kwargs)

    def _run_router(self, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._routed_bytes = 0
        result = plain(*args, **kwargs)
        return self._after_a_trip(result, self._routed_bytes)

    def _after_a_trip(self, result: Any, nbytes: int) -> Any:
        first, *others = result if type(result) is tuple else (result,)
        first = _Trip.apply(first, self._group, nbytes)
        return (first, *others) if type(result) is tuple else first


def _move_away(weight: Fake) -> None:
    """Count no bytes for a weight of another device, nor for its gradient."""
    resident_of(weight).nbytes = 0
    if weight.requires_grad:
        weight.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
            lambda done: done.grad.fx_storage.empty()
        )
