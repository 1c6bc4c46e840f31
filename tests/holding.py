"""Holds a report to a real run."""

import gc
import sys
import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import fxsum
from fxsum import _torch
from tests.reference import real_run, snapshot


def check(model, *args, **kwargs):
    """Shapes, dtypes and MACs are a real run's, and the model is left alone."""
    before = snapshot(model.eval())
    report = fxsum.analyze(model, args=args, kwargs=kwargs)
    assert snapshot(model) == before
    macs, result = real_run(model, *args, **kwargs)
    real = [(tuple(t.shape), t.dtype) for t in tree_leaves(result) if torch.is_tensor(t)]
    assert [(spec.shape, spec.dtype) for spec in report.outputs] == real
    assert report.macs == macs
    assert report.params == sum(p.numel() for p in model.parameters())
    assert report.exact, report.notes
    return report


def node_sums(traced):
    """The sums of the costs that a user's pass reads from `fxsum.trace`'s nodes."""
    records = [node.meta["fxsum"] for node in traced.graph.nodes]
    names = ("params", "trainable_params", "param_bytes", "macs", "flops", "activation_bytes")
    return {name: sum(getattr(record, name) for record in records) for name in names}


@contextmanager
def leaves_no_trace(*models):
    """No module of these runs inside the block, and no new fake tensor outlives it."""
    originals, ran = {id(module) for model in models for module in model.modules()}, []
    made = []

    def make_wrapper(*args, plain=_torch.make_wrapper, **kwargs):
        made.append(weakref.ref(fake := plain(*args, **kwargs)))
        return fake

    def watch(frame, event, argument):
        is_forward = event == "call" and frame.f_code.co_name == "forward"
        if is_forward and id(frame.f_locals.get("self")) in originals:
            ran.append(frame.f_code)

    with mock.patch.object(_torch, "make_wrapper", make_wrapper):
        sys.setprofile(watch)
        try:
            yield
        finally:
            sys.setprofile(None)
    gc.collect()
    assert not ran
    assert made and not [fake() for fake in made if fake() is not None]
