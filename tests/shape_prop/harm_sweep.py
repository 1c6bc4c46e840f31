"""Traces torch's own samples of modules and operators, and prints those that changed a tensor.

It runs in a process of its own, because importing torch's test tables changes global flags.
"""

import itertools
import json
import sys
import warnings
from unittest import mock

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

import fxsum

SAMPLES = 4  # of each module and operator


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def bits(tensors):
    dense = (tensor.detach().to_dense().resolve_conj().clone().contiguous() for tensor in tensors)
    values = [tensor.flatten().view(torch.uint8).tolist() for tensor in dense if tensor.numel()]
    return values, [(tensor.shape, tensor.is_leaf and tensor.grad is None) for tensor in tensors]


class Reading(nn.Module):
    """Holds a call's tensors, as a model holds weights, and reads a value of each result."""

    def __init__(self, call, args, kwargs):
        super().__init__()
        self.call, self.args, self.kwargs = call, args, kwargs

    def forward(self, x):
        results = tensors_in(self.call(*self.args, **self.kwargs))
        self.logged = [result.detach().to_dense().sum().item() for result in results]
        return results


def module_cases():
    for info in module_db:
        samples = info.module_inputs_func(info, "cpu", torch.float32, True, training=True)
        for sample in samples[:: max(len(samples) // SAMPLES, 1)]:
            if sample.forward_input is not None:
                made, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs)
                yield info.name, Reading(module, given.args, given.kwargs)


def operator_cases():
    for info in op_db:
        if torch.float32 in info.supported_dtypes("cpu"):
            forms = filter(None, [info.op, info.inplace_variant])
            for form in forms:
                needs_grad = info.supports_autograd and form is info.op
                samples = info.sample_inputs("cpu", torch.float32, requires_grad=needs_grad)
                for sample in itertools.islice(samples, None if "norm" in info.name else SAMPLES):
                    yield info.name, Reading(form, (sample.input, *sample.args), sample.kwargs)


def main(kind):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    traced, harmed = set(), set()
    for name, model in module_cases() if kind == "modules" else operator_cases():
        held = tensors_in([model.args, model.kwargs, [*model.parameters()], [*model.buffers()]])
        held = [tensor for tensor in held if not nn.parameter.is_lazy(tensor)]
        before = bits(held)
        try:
            fxsum.analyze(model, (1,), mode="train")
            traced.add(name)
        except fxsum.FxsumError:
            pass
        if bits(held) != before:
            harmed.add(name)
    print(json.dumps({"traced": len(traced), "harmed": sorted(harmed)}))


if __name__ == "__main__":
    # torch's samplers search the stack for a unittest case, slowly, and there is none.
    with mock.patch("inspect.stack", list):
        main(sys.argv[1])
