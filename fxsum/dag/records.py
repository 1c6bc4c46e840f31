"""The plain records that a report is made of. None holds a tensor or needs torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, TypeVar

from fxsum._utils.units import format_shape
from fxsum.dag.kernels import Family, Kernel

NO_ARGUMENTS: Mapping[str, Any] = {}
NodeKind = Literal["input", "operation", "parameter", "output"]


class TensorInfo(NamedTuple):
    """A tensor's description. `dtype` is torch's name without the prefix, as in "float32"."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int

    def __str__(self) -> str:
        return f"{format_shape(self.shape)} {self.dtype}"


# Sequences and mappings become plain tuples of their values; whatever else is no tensor, None.
Nested: TypeAlias = "TensorInfo | tuple[Nested, ...] | None"


def tensors_in(nested: Nested) -> Iterator[TensorInfo]:
    """Yield the tensors of a nested value, depth first."""
    if isinstance(nested, TensorInfo):
        yield nested
    elif nested is not None:
        for item in nested:
            yield from tensors_in(item)


class Weight(NamedTuple):
    """One distinct parameter or buffer."""

    name: str  # qualified, under its first owner
    module: str
    shape: tuple[int, ...]  # the logical one, for a quantised weight
    dtype: str
    numel: int
    nbytes: int
    trainable: bool
    is_buffer: bool
    aliases: tuple[str, ...] = ()  # its qualified names in other modules, when tied


class ModuleInfo(NamedTuple):
    """One distinct module, called or not. A module held under two names has the first."""

    name: str
    type: str
    parent: str | None
    kernel: tuple[int, ...] | None = None
    arguments: str = ""  # its plain settings, as "in_features=8, out_features=4"
    # A `Sequential` is a "chain", and a `ModuleList` or a `ModuleDict` a "list".
    container: Literal["", "chain", "list"] = ""


class ModuleCall(NamedTuple):
    """One call of a module. Calls are listed as they began, so the root's is number 0."""

    module: str
    parent: int | None  # the call that made it; containers such as ModuleList are never called
    start: int  # its operations, its children's included, are the nodes in range(start, stop)
    stop: int
    args: tuple[Nested, ...]
    kwargs: tuple[Nested, ...]
    result: Nested
    # Python never called it, but a matrix product used its weights, as MultiheadAttention's
    # `out_proj` or a layer inside TorchScript.
    implied: bool = False
    result_is_mapping: bool = False
    source: str = ""  # the file and line that made the call


class Node(TypedDict):
    """The attributes of a node of the DAG.

    Nodes are numbered from 0: the inputs, the operations as they ran, the outputs, and last one
    "parameter" node for each parameter that no operation of its own module uses. An edge has
    `tensors`, a `TensorInfo` for each tensor between its nodes, and `tensor`, the first of those.
    """

    kind: NodeKind
    name: str  # "conv2d", "add", "attention"; an input's, output's or parameter's own name
    family: Family
    module: str
    call: int | None  # the innermost module call; None for all but operations
    inputs: tuple[TensorInfo, ...]  # the operands that are no parameters or buffers
    outputs: tuple[TensorInfo, ...]
    weights: tuple[str, ...]  # the names of the parameters among its operands
    function: str  # the one that `forward` called to run it; "" if `forward` ran it itself
    source: str  # the file and line of the model's own code that led to it
    # Those that are no tensors, such as a stride, by the operator's names for them. For a cached
    # output, the tokens in its "window" or "chunk". Twins share one dict.
    arguments: Mapping[str, Any]
    is_cache: bool  # an input or output that belongs to the key-value cache or the recurrent state
    params: int
    trainable_params: int
    param_bytes: int
    macs: int
    flops: int
    activation_bytes: int
    backward_macs: int
    backward_flops: int
    saved_bytes: int
    live_bytes: int  # the most storage alive during an operation, weights included; never summed
    kernels: tuple[Kernel, ...]
    backward_kernels: tuple[Kernel, ...]
    moved_bytes: int  # that this device sends in collectives, forward and backward
    seconds: float  # estimated for a GPU, forward and backward; 0 with none
    measured_seconds: float  # its part of a real run; 0 unless `profile` made the report
    bound: str  # by "compute", "memory", "launches" or "links"; "" with no GPU


class Experts(NamedTuple):
    """One layer's experts: a router `picks` some `among` them for each token."""

    router: int  # the node that chooses
    picks: int
    among: int
    weights: tuple[int, ...]  # those of all the experts, by their places in the report's


class Work(NamedTuple):
    """The kernels of one pass, each with how often it runs."""

    eager: tuple[tuple[Kernel, int], ...]
    fused: tuple[tuple[Kernel, int], ...]  # as a compiler would leave them
    calls: int  # of torch functions, from Python


@dataclass(frozen=True, slots=True)
class Totals:
    """Sums over nodes of the DAG."""

    params: int = 0
    trainable_params: int = 0
    param_bytes: int = 0
    macs: int = 0
    flops: int = 0
    activation_bytes: int = 0
    backward_macs: int = 0
    backward_flops: int = 0
    saved_bytes: int = 0
    seconds: float = 0.0
    measured_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class ModuleTotals(Totals):
    """A module's sums, and the input pixels along each axis that one of its outputs sees."""

    receptive_field: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Note:
    """A remark on a report. `place` is a module's qualified name, "" for the whole model."""

    code: str
    place: str
    message: str
    inexact: bool = False
    source: str = ""  # the file and line of the model's own code, for a mistake

    def __str__(self) -> str:
        return _placed(self.source, self.place, self.message)


# The codes of the notes that say the model is wrong, and not only how it was counted.
MISTAKES = (
    "broadcast", "double-softmax", "dropout-in-eval", "mixes-batch", "discarded", "warning",
    "unregistered", "out-of-range",
)  # fmt: skip
REMARKS = ("uncalled", "unused", "no-gradient", "no-loss", "frozen", "unsplit")  # and yet exact
WASTE = (
    "unfused-attention", "large-logits", "float32-products", "unaligned", "host-sync",
    "bias-before-norm", "linear-chain",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Advice:
    """Waste, and an estimate of what the change would save. With no GPU the seconds are 0."""

    code: str
    place: str
    source: str
    message: str
    saved_bytes: int  # of the peak
    saved_seconds: float

    def __str__(self) -> str:
        return _placed(self.source, self.place, self.message)


def _placed(source: str, module: str, message: str) -> str:
    where = " in ".join(filter(None, (source, module)))
    return f"{where}: {message}" if where else message


@dataclass(frozen=True, slots=True)
class PeakTensor:
    """A tensor that is alive at a peak. Memory of no known shape is given as a row of uint8."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    module: str
    source: str  # the line that made it; for a weight or an input, the first that used it
    kind: str  # such as "weights", "activations" or "gradients"


@dataclass(frozen=True, slots=True)
class Measured:
    """What a real run took."""

    device: str
    seconds: float
    peak_bytes: int


_Listed = TypeVar("_Listed", bound="_HasTensors")


class _HasTensors:
    """A peak's largest tensors follow from the events, so they are not among its fields."""

    tensors: tuple[PeakTensor, ...] = ()

    def _with_tensors(self: _Listed, tensors: tuple[PeakTensor, ...]) -> _Listed:
        listed = copy(self)
        vars(listed)["tensors"] = tensors
        return listed


@dataclass(frozen=True)
class Peak(_HasTensors):
    """Where the forward pass holds the most memory, and the bytes that make it up."""

    module: str
    weights: int
    buffers: int
    inputs: int
    activations: int
    cache: int

    @property
    def total(self) -> int:
        return self.weights + self.buffers + self.inputs + self.activations + self.cache


Phase = Literal["forward", "backward", "optimizer"]


@dataclass(frozen=True)
class StepPeak(_HasTensors):
    """A high point of a training step's memory, and the bytes that are alive then."""

    phase: Phase
    module: str
    weights: int  # buffers too
    gradients: int
    optimizer_state: int
    activations: int  # what the forward pass made or was given, and what is recomputed
    temporaries: int  # all else of the backward pass and of the optimizer

    @property
    def total(self) -> int:
        held = self.weights + self.gradients + self.optimizer_state
        return held + self.activations + self.temporaries


STEP_KINDS = ("weights", "gradients", "optimizer_state", "activations", "temporaries")


@dataclass(frozen=True, slots=True)
class Training:
    """One training step. With several devices the bytes are an estimate of one device's."""

    backward_macs: int
    backward_flops: int
    saved_bytes: int
    param_bytes: int
    grad_bytes: int
    optimizer_bytes: int
    peak_bytes: int
    peak: StepPeak | None = None  # a report that fxsum 0.1 saved has neither this nor `loss`
    loss: str = ""  # in words
    recomputed_macs: int | None = None  # among `backward_macs`; None if fxsum 0.2 saved it


@dataclass(frozen=True, slots=True)
class Generation:
    """A generation. The work is that of the steps after the prefill, and the peak that of all."""

    macs: int
    flops: int
    cache_bytes: int  # at the end
    peak_bytes: int
    cache_bytes_per_token: int  # what one more token of one sequence adds at the end


class Chunk(NamedTuple):
    """Consecutive layers that a pipeline's stage runs in one turn."""

    nodes: tuple[int, ...]  # its operations, as pairs of a start and a stop
    sent_bytes: int  # to the next chunk, for one micro-batch
    seconds: tuple[float, ...] = (0.0, 0.0, 0.0)  # on a GPU: forward, backward, and that send


class Stage(NamedTuple):
    """What each device of a pipeline's stage holds, runs and sends."""

    chunks: tuple[Chunk, ...]
    blocks: int
    param_bytes: int
    peak_bytes: int
    update_share: float  # its optimizer's work, over that of the report's `update`
    # What data parallelism adds to a micro-batch's two passes, and after the last one.
    forward: tuple[Kernel, ...]
    backward: tuple[Kernel, ...]
    after: tuple[Kernel, ...]
    tail_seconds: float = 0.0  # on a GPU, from its last turn to the end of its update


@dataclass(frozen=True, slots=True)
class Causes:
    """The busiest stage's seconds by their cause. Traffic counts as far as it is exposed."""

    compute: float = 0.0
    tensor_traffic: float = 0.0
    context_traffic: float = 0.0
    expert_traffic: float = 0.0
    pipeline_traffic: float = 0.0
    data_traffic: float = 0.0
    bubble: float = 0.0
    optimizer: float = 0.0


class DecodingStep(NamedTuple):
    """A traced step of a generation."""

    share: float  # how many of the generation's steps it stands for
    work: Work


@dataclass(frozen=True, slots=True)
class Estimate:
    """An estimate for one GPU. The times are of the whole call, step or generation."""

    gpu: str
    memory_bytes: int  # the least GPU memory in which it runs, CUDA's context included
    usable_bytes: int
    fits: bool
    seconds: float | None = None  # in eager PyTorch; None if there was no input
    compiled_seconds: float | None = None  # with elementwise work fused, and no wait for Python
    utilisation: float | None = None  # the share of the GPU's peak rate in eager PyTorch
    first_token_seconds: float | None = None
    compiled_first_token_seconds: float | None = None
    peak_tflops: float | None = None  # the GPU's highest rate for the dtypes that are used
    bandwidth_gb_s: float | None = None
    mfu: float | None = None  # the model's own FLOPs over `seconds` and `peak_tflops`
    bubble: float | None = None  # the share of a step in which a pipeline's busiest stage waits
    causes: Causes | None = None  # with several devices
    reserved_bytes: int | None = None  # by torch's caching allocator, with room to spare
    expandable_segments: bool = False  # that setting of the allocator's was on
