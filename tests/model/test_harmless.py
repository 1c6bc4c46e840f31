"""Whatever happens, the model, the inputs and the process stay as they were."""

import array
import functools
import gc
import io
import itertools
import queue
import random
import sys
import threading
import tracemalloc
import warnings
import weakref
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

import fxsum
from tests.reference import Fn, pretend_ranks, small_llama, snapshot

COLLECTED = {}


def process_state():
    return (
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        gc.isenabled(),
        sys.getrecursionlimit(),
        list(warnings.filters),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        type(torch.ones(1)),
    )


class Meddler(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.ending = ending
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4).eval()
        self.history, self.stats, self.plain = [], SimpleNamespace(calls=0), torch.zeros(4)
        self.generator = torch.Generator().manual_seed(1)
        self.layer.register_forward_hook(lambda m, i, out: self.history.append(out))
        self.layer.register_forward_hook(lambda m, i, out: COLLECTED.update(layer=out))
        self.handle = self.norm.register_forward_pre_hook(lambda m, i: None)
        self.layer.weight.grad = torch.ones(4, 4)

    def forward(self, x, log):
        self.stats.calls += 1
        self.plain += 1
        self.handle.remove()
        self.layer.weight.data.mul_(0)
        self.layer.bias.data = torch.zeros(4)
        self.layer.bias.requires_grad_(False)
        self.extra = nn.Linear(2, 2)
        self.generator.manual_seed(2)
        log["seen"].append(x.add_(1))
        random.random(), numpy.random.rand(), torch.manual_seed(5)
        x = self.norm(self.layer(x))
        if self.ending:
            raise self.ending
        return x


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("options", [{}, {"mode": "train", "autocast": torch.bfloat16}])
def test_nothing_changes(ending, options):
    model, x, log = Meddler(ending), torch.zeros(3, 4), {"seen": []}
    fxsum.analyze(nn.Linear(1, 1), (1, 1), **options)  # imports may add warning filters
    before = snapshot(model), process_state()
    if ending is None:
        fxsum.analyze(model, x, log, **options)
    else:
        with pytest.raises(fxsum.TraceError if ending is ValueError else ending):
            fxsum.analyze(model, x, log, **options)
    assert (snapshot(model), process_state()) == before
    assert (model.stats.calls, model.generator.initial_seed()) == (0, 1)
    assert (x.sum(), log, COLLECTED) == (0, {"seen": []}, {})


def test_a_scripted_module_keeps_its_attributes():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.last = 0, torch.zeros(2)

        def forward(self, x):
            self.calls += 1
            self.last = x + 1
            return self.last

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = torch.jit.script(nn.Sequential(Counter()))
    fxsum.analyze(model, (2,))
    inner = next(model.children())
    assert (inner.calls, inner.last.tolist(), inner.training) == (0, [0, 0], True)


def test_the_callers_cache_is_not_extended():
    pytest.importorskip("transformers")
    model, ids = small_llama().eval(), torch.ones(1, 5, dtype=torch.long)
    cache = model(ids).past_key_values
    report = fxsum.analyze(model, ids[:, :1], kwargs={"past_key_values": cache})
    assert cache.get_seq_length() == 5
    assert report.cache_bytes == 3 * 2 * 6 * 32 * 4


def test_a_table_that_forward_caches_outside_the_model_goes_on_working():
    table = functools.cache(lambda n: torch.arange(n).float().cumsum(0))
    model = Fn(lambda m, x: (m.layer(x + table(4)), table(4)), layer=nn.Linear(4, 4))
    assert [fxsum.analyze(model, (1, 4)).macs for _ in range(2)] == [16, 16]
    assert table(4).tolist() == [0, 1, 3, 6]
    assert model(torch.zeros(4))[0].equal(model.layer(torch.tensor([0.0, 1, 3, 6])))


@functools.lru_cache
def noise(n):
    return torch.rand(n)


def test_a_cache_beside_the_model_is_left_empty():
    first, second = (fxsum.analyze(lambda x: x + noise(4), (4,)) for _ in range(2))
    assert first == second
    assert type(noise(4)) is torch.Tensor


def test_a_leaked_activation_never_passes_for_real():
    leaked = queue.SimpleQueue()
    fxsum.analyze(lambda x: leaked.put(x * 2), (4,))
    with pytest.raises(fxsum.FxsumError, match="has no values"):
        leaked.get() + 1


def test_threads():
    both_inside, made = threading.Barrier(3, timeout=60), []

    def forward(self, x):
        both_inside.wait()
        both_inside.wait()
        return self.layer(x)

    model = Fn(forward, layer=nn.Linear(4, 2))
    before, macs = process_state(), {}

    def analyze(batch):
        macs[batch] = fxsum.analyze(model, (batch, 4)).macs

    threads = [threading.Thread(target=analyze, args=(batch,)) for batch in (1, 2)]
    for thread in threads:
        thread.start()
    both_inside.wait()
    made.append(model.layer(torch.ones(4)).sum().item())
    both_inside.wait()
    for thread in threads:
        thread.join()
    assert macs == {1: 8, 2: 16}
    assert made == [pytest.approx((model.layer.weight.sum() + model.layer.bias.sum()).item())]
    assert process_state() == before


@pytest.mark.parametrize(
    "around",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        fxsum.empty_weights,
        torch._subclasses.FakeTensorMode,
    ],
)
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_the_callers_settings_change_no_number(around, mode):
    model = Fn(lambda m, x: m.layer(x)[: torch.tensor(2).item()], layer=nn.Linear(4, 2))
    expected = fxsum.analyze(model, (3, 4), mode=mode)
    with around():
        report = fxsum.analyze(model, (3, 4), mode=mode)
    assert report == expected


def test_repeated_calls_keep_no_memory():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))

    def traced_after(calls):
        for number in range(calls):
            str(fxsum.analyze(model, (number % 10 + 1, 4), mode=("eval", "train")[number % 2]))
        gc.collect()
        sys._clear_type_cache()  # it holds on to up to 4,096 attribute names
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        warm = traced_after(30)
        assert traced_after(100) - warm < 20_000
    finally:
        tracemalloc.stop()


class Store:
    pass


class Closing:
    closed = 0

    def __init__(self):
        self.seen = []

    def __del__(self):
        Closing.closed += 1


MISSING = Store()


def test_objects_that_the_model_holds():
    class Holder(nn.Linear):
        def forward(self, x):
            assert self.default is MISSING
            self.store.last = self.local.last = x
            self.closing.seen.append(x), self.weight.log.append(x)
            self.optimizer.zero_grad()
            next(self.steps), [each.random() for each in self.generators]
            return super().forward(x)

    def generators():
        return [random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)]

    model = Holder(2, 2)
    model.default, model.store, model.closing = MISSING, Store(), Closing()
    model.local, model.steps, model.generators = threading.local(), itertools.count(), generators()
    model.optimizer = torch.optim.SGD(model.parameters())
    model.weight.log, model.weight.grad = [], torch.ones(2, 2)
    seen = Store()

    def once(module, args, result):
        seen.result = result
        handle.remove()

    handle = model.register_forward_hook(once)
    before = snapshot(model)
    assert fxsum.analyze(model, (1, 2)).macs == 4
    gc.collect()
    assert snapshot(model) == before
    assert vars(model.store) == vars(model.local) == vars(seen) == {}
    assert (model.closing.seen, Closing.closed, model.weight.log) == ([], 0, [])
    assert next(model.steps) == 0
    assert [each.random() for each in model.generators] == [each.random() for each in generators()]


def test_objects_that_keep_their_state_in_c():
    class Holder(nn.Linear):
        __slots__ = ("slot",)

        def forward(self, x):
            self.bytes[0] = self.array[0] = self.masked[0] = 1
            self.text.write("x"), self.log(x), self.slot.append(x), self.weak.clear()
            next(iter(self.members)).last = x
            return super().forward(x) * next(self.rates) * next(self.cycle)

    model, member = Holder(2, 2), Store()
    model.bytes, model.array, model.text = bytearray(1), array.array("i", [0]), io.StringIO()
    model.masked, model.history, model.slot = numpy.ma.zeros(1), [], []
    model.log, model.members = model.history.append, {member}
    model.weak = weakref.WeakKeyDictionary({member: 1})
    model.rates, model.cycle = iter([1, 2]), itertools.cycle([torch.ones(2), None])
    fxsum.analyze(model, (1, 2))
    assert (model.bytes[0], model.array[0], model.masked[0], model.text.getvalue()) == (0, 0, 0, "")
    assert (model.history, model.slot, vars(member), len(model.weak)) == ([], [], {}, 1)
    assert next(model.rates) == 1 and next(model.cycle) is not None


def test_an_array_too_large_to_copy_cannot_be_written():
    model = Fn(lambda self, x: self.table.fill(1), table=numpy.zeros(2**27, numpy.uint8))
    with pytest.raises(fxsum.TraceError, match="read-only"):
        fxsum.analyze(model, (1,))


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_model_under_fsdp_takes_its_next_step(mode):
    from torch.distributed.fsdp import fully_shard

    with pretend_ranks() as mesh:
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        for unit in *model, model:
            fully_shard(unit, mesh=mesh)
        for _ in range(2):
            report = fxsum.analyze(model, (4, 64), mode=mode)
            model(torch.randn(4, 64)).sum().backward()
    assert (report.macs, report.exact) == (2 * 4 * 64 * 64, True)
    assert all(parameter.grad is not None for parameter in model.parameters())


class Detector(nn.Linear):
    def train(self, trainer=None, **options):
        raise AssertionError("a training job starts here")


class Evaluator(nn.Linear):
    def eval(self, loader):
        raise AssertionError("an evaluation starts here")


class Exporting(nn.Linear):
    def eval(self):
        self.rows = 1
        return self

    def forward(self, x):
        return super().forward(x[: getattr(self, "rows", None)])


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_train_or_eval_method_that_starts_a_job_is_not_called(mode):
    for model in Detector(8, 8), Evaluator(8, 8), nn.Sequential(Detector(8, 8)):
        assert fxsum.analyze(model, (2, 8), mode=mode).macs == 2 * 8 * 8
    assert fxsum.analyze(Exporting(8, 8), (2, 8), mode=mode).macs == (1 + (mode == "train")) * 64


def test_a_compiled_function_among_the_attributes():
    model = Fn(lambda self, x: x + self.make(0).random(), make=numpy.random.default_rng)
    assert fxsum.analyze(model, (3,)).flops == 3
