"""Second opinions from real CPU runs, which share no code with fxsum."""

import copy
import subprocess
import sys
import textwrap
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten


class Fn(nn.Module):
    """A module around a function, which gets the module first if it has members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.has_members = function, bool(members)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(*((self, *args) if self.has_members else args), **kwargs)


@contextmanager
def plain_kernels():
    fast_path = torch.backends.mha.get_fastpath_enabled()
    mkldnn = torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        torch.backends.mkldnn.enabled = mkldnn


def _counter():
    # The products that FlopCounterMode takes as free.
    missing = {
        aten.mv: lambda matrix, vector, **_: 2 * matrix.numel(),
        aten.addmv: lambda bias, matrix, vector, **_: 2 * matrix.numel(),
        aten.dot: lambda left, right, **_: 2 * left.numel(),
        aten.vdot: lambda left, right, **_: 2 * left.numel(),
        aten.addbmm: lambda bias, left, right, **_: 2 * left.numel() * right[-1],
    }
    return FlopCounterMode(display=False, custom_mapping=missing)


def real_run(model, *args, **kwargs):
    """The MACs and the result of a real call with no fused kernel."""
    with plain_kernels(), sdpa_kernel(SDPBackend.MATH), torch.no_grad(), _counter() as counter:
        result = model(*args, **kwargs)
    return counter.get_total_flops() // 2, result


def real_backward_macs(model, *args):
    with plain_kernels(), sdpa_kernel(SDPBackend.MATH):
        loss = loss_of(copy.deepcopy(model).train()(*args))
        with _counter() as counter:
            loss.backward()
    return counter.get_total_flops() // 2


def loss_of(result):
    if getattr(result, "loss", None) is not None:
        return result.loss
    return next(leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)).sum()


class LiveStorage(TorchDispatchMode):
    """The most bytes of real storage alive at once."""

    def __init__(self, *held):
        super().__init__()
        self.live = self.peak = 0
        self.seen = weakref.WeakSet()
        self.add(held)

    def add(self, value):
        for leaf in tree_leaves(value):
            if torch.is_tensor(leaf) and (storage := leaf.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def free(self, nbytes):
        self.live -= nbytes

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.add(result)
        return result


class LiveStep(TorchDispatchMode):
    """The storages alive at the peak of a real step, by kind. Set `phase` as the step goes on."""

    def __init__(self, model, optimizer, *inputs):
        super().__init__()
        self.phase, self.model, self.optimizer = "forward", model, optimizer
        self.alive, self.numbers, self.kinds = {}, weakref.WeakKeyDictionary(), []
        self.live, self.high = 0, (0, "", {})
        self.add([*model.parameters(), *model.buffers()], "weights")
        self.add(list(optimizer.state.values()), "optimizer_state")
        self.add(inputs, "activations")

    def add(self, value, kind):
        for leaf in filter(torch.is_tensor, tree_leaves(value)):
            if (storage := leaf.untyped_storage()) not in self.numbers:
                number = self.numbers[storage] = len(self.kinds)
                self.kinds.append(kind)
                self.alive[number] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, number)
        if self.live > self.high[0]:
            self.high = self.live, self.phase, dict(self.alive)

    def free(self, number):
        self.live -= self.alive.pop(number)

    def mark_gradients(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                self.kinds[self.numbers[parameter.grad.untyped_storage()]] = "gradients"

    def parts(self):
        found = Counter()
        for number, nbytes in self.high[2].items():
            found[self.kinds[number]] += nbytes
        return found

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_recomputed = self.phase == "backward" and torch.is_grad_enabled()
        self.add(
            result, "activations" if self.phase == "forward" or is_recomputed else "temporaries"
        )
        return result


def real_step_peak(model, loss, optimizer, *inputs, micro_batches=1):
    """Take two real steps on `loss(model)`, and return the second one's tracker."""
    for _ in range(2):
        tracker = LiveStep(model.train(), optimizer, *inputs)
        with plain_kernels(), tracker:
            for _ in range(micro_batches):
                tracker.phase = "forward"
                value = loss(model)
                tracker.phase = "backward"
                value.backward()
                tracker.mark_gradients()
            tracker.phase = "optimizer"
            optimizer.step()
            optimizer.zero_grad()
    return tracker


def _autocast(dtype):
    return torch.autocast("cpu", dtype) if dtype else nullcontext()


def real_peak(model, *args, autocast=None, **kwargs):
    tracker = LiveStorage(list(model.parameters()), list(model.buffers()), args, kwargs)
    with plain_kernels(), torch.no_grad(), tracker, _autocast(autocast):
        model.eval()(*args, **kwargs)
    return tracker.peak


def real_training_peak(model, *args, autocast=None, **kwargs):
    """That of the second step with AdamW, up to the end of the backward pass."""
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    loss_of(model(*args, **kwargs)).backward()
    optimizer.step()
    optimizer.zero_grad()
    state = list(optimizer.state.values())
    tracker = LiveStorage(list(model.parameters()), list(model.buffers()), state, args, kwargs)
    with plain_kernels(), tracker:
        with _autocast(autocast):
            result = model(*args, **kwargs)
        loss_of(result).backward()
    return tracker.peak


def snapshot(model):
    """All of a model that a summary might disturb, in a form that compares with ==."""

    def frozen(value):
        if isinstance(value, nn.parameter.UninitializedTensorMixin):
            return id(value), type(value)
        if torch.is_tensor(value):
            grad = frozen(value.grad) if value.is_leaf else None
            values = None if value.is_meta else str(value.detach().to_dense().tolist())
            return id(value), type(value), value.requires_grad, values, grad
        if isinstance(value, dict):
            return [(key, frozen(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [frozen(item) for item in value]
        return value if isinstance(value, int | float | str | None) else id(value)

    return [
        (name, type(module), module.training, frozen(vars(module)), frozen(list(module.buffers())))
        for name, module in model.named_modules()
    ]


def small_llama(**config):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 500,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | config))


def peak_mib():
    """This process's peak memory, on Linux. `ru_maxrss` would start at its parent's."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


def in_a_process(code, seconds=240):
    """What a program prints, for one that may kill or hang the process that runs it."""
    program = "import torch, fxsum\nfrom torch import nn\n" + textwrap.dedent(code)
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=seconds
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@contextmanager
def pretend_ranks(count=4):
    """A device mesh on torch's fake process group, which opens no socket."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield torch.distributed.device_mesh.init_device_mesh("cpu", (count,))
    finally:
        torch.distributed.destroy_process_group()


def real_grad_bytes(parameters):
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    parts = (
        part
        for grad in grads
        for part in ((grad._indices(), grad._values()) if grad.is_sparse else (grad,))
    )
    return sum(part.nbytes for part in parts)


def real_step(model, *args):
    """The MACs of a real step's forward and backward pass, and the gradients' bytes."""
    model = copy.deepcopy(model).train()
    with plain_kernels(), sdpa_kernel(SDPBackend.MATH):
        with Products() as forward:
            loss = loss_of(model(*args))
        with Products() as backward:
            loss.backward()
    return forward.macs, backward.macs, real_grad_bytes(model.parameters())


class Products(TorchDispatchMode):
    """Counts matrix products. FlopCounterMode's hooks break `autograd.grad`."""

    macs = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        left = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}.get(op.overloadpacket.__name__)
        if left is not None:
            self.macs += result.numel() * args[left].shape[-1]
        return result
