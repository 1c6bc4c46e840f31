"""Holds fxsum to torch's own samples of operators and modules, and prints what differs.

It runs in a process of its own, because importing torch's test tables changes global flags.
"""

import copy
import itertools
import json
import warnings
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

import fxsum

SAMPLES = 3  # of each operator and module


def samples(listed):
    listed = list(listed)
    return listed[:: max(len(listed) // SAMPLES, 1)][:SAMPLES]


def good_calls():
    for info in op_db:
        dtypes = info.supported_dtypes("cpu")
        dtype = next((kind for kind in (torch.float32, torch.int64) if kind in dtypes), None)
        if dtype is not None:
            for sample in samples(itertools.islice(info.sample_inputs("cpu", dtype), 60)):
                yield info.name, info.op, (sample.input, *sample.args), sample.kwargs
    for info in module_db:
        for sample in samples(info.module_inputs_func(info, "cpu", torch.float32, False, False)):
            if (given := sample.forward_input) is not None:
                made = sample.constructor_input
                module = info.module_cls(*made.args, **made.kwargs).eval()
                yield info.name, module, given.args, given.kwargs


def bad_calls():
    for info in op_db:
        for error in info.error_inputs("cpu") if info.error_inputs_func else ():
            sample = error.sample_input
            yield info.name, info.op, (sample.input, *sample.args), sample.kwargs


def analyze(function, args, kwargs):
    return fxsum.analyze(lambda args, kwargs: function(*args, **kwargs), args=(args, kwargs))


def real_outputs(function, args, kwargs):
    """The shapes and dtypes of a real call's tensors, or None if it fails."""
    try:
        result = function(*args, **kwargs)
    except Exception:
        return None
    return [
        (tuple(leaf.shape), leaf.dtype) for leaf in tree_leaves(result) if torch.is_tensor(leaf)
    ]


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    found = {
        "wrong": set(),
        "refused": set(),
        "uncounted": set(),
        "accepted": [],
        "good": 0,
        "bad": 0,
    }
    for name, function, args, kwargs in good_calls():
        found["good"] += 1
        try:
            report = analyze(function, args, kwargs)
        except fxsum.FxsumError:
            report = None
        real = real_outputs(
            copy.deepcopy(function) if name.startswith("nn.") else function, args, kwargs
        )
        if real is not None and report is None:
            found["refused"].add(name)
        elif real is not None:
            if [(spec.shape, spec.dtype) for spec in report.outputs] != real:
                found["wrong"].add(name)
            notes = (note for note in report.notes if note.code == "uncounted")
            found["uncounted"].update(note.message.split()[0] for note in notes)
    for name, function, args, kwargs in bad_calls():
        if real_outputs(function, args, kwargs) is None:
            found["bad"] += 1
            try:
                analyze(function, args, kwargs)
                found["accepted"].append(name)
            except fxsum.FxsumError:
                pass
    print(json.dumps(found, default=sorted))


if __name__ == "__main__":
    # torch's samplers search the stack for a unittest case, slowly, and there is none.
    with mock.patch("inspect.stack", list):
        main()
