"""`summary`, `analyze` and `trace`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import fx

from fxsum.errors import FxsumError
from fxsum.model.inputs import arguments_of
from fxsum.pipeline import graph_module_of, report_of
from fxsum.plans.checking import checked
from fxsum.plans.options import AnalysisOptions, refuse_unknown
from fxsum.report import Report
from fxsum.views.options import TreeOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

Model: TypeAlias = "Callable[..., Any] | torch.export.ExportedProgram"


class SummaryOptions(AnalysisOptions, TreeOptions, total=False):
    pass


def analyze(
    model: Model,
    /,
    *inputs: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[AnalysisOptions],
) -> Report:
    """Measure one call of a module, a bound method or a function, without allocating it.

    Each of `inputs` is one argument of `forward`, where a tuple of ints is a shape. `args` and
    `kwargs` reach `forward` as they are. A `Spec` may stand wherever a tensor may. With no input,
    only parameters and buffers are counted. The model and the inputs are left as they were.

    Options:
        mode: "eval" for an inference call; "train" for a forward and a backward pass.
        dtype: as if the model and its floating inputs had been cast to it.
        autocast: as if under `torch.autocast("cuda", dtype)`.
        optimizer: a name such as "adamw", or a function from parameters to an optimizer.
        framework: "torch", "transformers", "torchtitan" or "megatron", for a step's conventions.
        loss: a function from the model's output to the loss, or an output's name.
        accumulation: the micro-batches for each optimizer step.
        checkpointing: True to recompute each repeated block in the backward pass, or "selective"
            to keep the results of its attention and of half its products.
        fused_loss: True to run the output layer and cross entropy in chunks.
        compiled: True for the memory and the time under `torch.compile`.
        lora: the rank of adapters on every linear layer, with all else frozen.
        quantize: "int8", "fp8", "int4", "nf4", "mxfp4" or "nvfp4", for the weights.
        generate: a number of new tokens, which makes the call the prefill of a generation.
        devices, sharding: a count, and "ddp", "zero1", "zero2", "zero3", "fsdp" or "hsdp".
        tensor_parallel: the devices that each layer is split over, by the model's own plan or by
            `tensor_parallel_plan`, a dict from modules' names to styles such as "colwise".
        sequence_parallel: True to split the sequence between tensor-parallel regions.
        context_parallel, expert_parallel: the devices that share a sequence, and the experts.
        pipeline_parallel: a count of stages, whose micro-batches are `accumulation`.
        schedule, virtual_stages: "1f1b", "gpipe" or "interleaved"; the chunks for each device.
        gpu: a name such as "h100", or a `Gpu`, for an estimate of the time and the fit.
        context: the tokens already in the cache, which makes the call a decoding step.

    Raises:
        TraceError: if `forward` fails.
        FxsumError: for any other bad input.
    """
    return report_of(model, arguments_of(inputs, args, kwargs), checked(options))


def summary(
    model: Model,
    /,
    *inputs: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[SummaryOptions],
) -> Report:
    """Show the report that `analyze` gives, and return it. Takes `Report.tree`'s options too."""
    refuse_unknown(options, SummaryOptions.__annotations__)
    given: dict[str, Any] = dict(options)
    view = {name: given.pop(name) for name in TreeOptions.__annotations__ if name in given}
    report = analyze(model, *inputs, args=args, kwargs=kwargs, **given)
    report.show(**view)
    return report


def trace(
    model: Model,
    /,
    *inputs: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    mode: Literal["eval", "train"] = "eval",
    dtype: torch.dtype | str | None = None,
    **unknown: None,
) -> fx.GraphModule:
    """Return the forward pass as a GraphModule, specialised to the inputs' shapes.

    It takes the input tensors depth first and holds the parameters on meta; once they are loaded,
    it runs on real tensors. Each node has `meta["fxsum"]`, whose `params`, `macs`, `flops` and
    `activation_bytes` sum to the report's. A node that gives tensors has `meta["tensor_meta"]`, and
    an operation `meta["nn_module_stack"]`.
    """
    refuse_unknown(unknown, ("mode", "dtype"))
    arguments = arguments_of(inputs, args, kwargs)
    if arguments is None:
        raise FxsumError("trace needs an input. Pass one, such as the shape (1, 3, 224, 224).")
    return graph_module_of(model, arguments, checked({"mode": mode, "dtype": dtype}))
