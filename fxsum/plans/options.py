"""The options of an analysis.

Each is declared once, in `AnalysisOptions`. Its keyword, its flag, its check and its field in a
saved report all follow from that. Nothing here imports torch until a dtype is checked.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypedDict

from fxsum._utils.numbers import whole_number
from fxsum.errors import FxsumError, bad_option, did_you_mean, either
from fxsum.plans.frameworks import FRAMEWORKS
from fxsum.spec import as_dtype, dtype_name

if TYPE_CHECKING:
    import os

    import torch

    from fxsum.hardware.gpus import Gpu

OptimizerFactory: TypeAlias = Callable[[list["torch.nn.Parameter"]], "torch.optim.Optimizer"]

OPTIMIZERS = (
    "sgd", "sgd-momentum", "adam", "adamw", "adam-fused", "adamw-fused", "adamw-foreach",
    "adamw8bit", "adafactor", "muon",
)  # fmt: skip
_TRAINERS_OPTIMIZERS = {
    "adamw_torch": "adamw-foreach",
    "adamw_torch_fused": "adamw-fused",
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw8bit"),
}
QUANTISATIONS = ("int8", "fp8", "int4", "nf4", "mxfp4", "nvfp4")
GROUPS = ("analysis", "with --train", "several devices")
SHARDINGS = ("ddp", "zero1", "zero2", "zero3", "fsdp", "hsdp")
SCHEDULES = ("1f1b", "gpipe", "interleaved")


@dataclass(frozen=True)
class Option:
    """All that there is to say about an option."""

    check: Callable[[str, Any], Any]  # from its name and a given value to the value to use
    help: str
    metavar: str = ""  # its flag takes a value of this name; "N" is a whole number
    constant: object = True  # or else its flag sets this
    word: str = ""  # and this word after the flag sets itself instead
    default: object = None
    saved_as: type = str
    needs_training: bool = False
    needs_input: bool = False
    is_layout: bool = False  # it says how the model is spread over devices

    @property
    def group(self) -> str:
        """The heading that its flag stands under in the help."""
        return GROUPS[2 if self.is_layout else self.needs_training]


def _one_of(choices: Iterable[str], option: str, value: object, more: str = "") -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices)
        raise bad_option(option, value, "is unknown", f"one of {listed}" + either(more, ""))
    return value.lower()


def _floating(option: str, value: object, only: tuple[str, ...] = ()) -> "torch.dtype":
    dtype = as_dtype(value, option)
    if not dtype.is_floating_point or (only and dtype_name(dtype) not in only):
        wanted = "torch.bfloat16 or torch.float16" if only else "a floating one, as torch.bfloat16"
        expected = either(wanted, wanted.replace("torch.", ""))
        raise bad_option(option, value, "is no dtype that a model runs in here", expected)
    return dtype


def _optimizer(option: str, value: Any) -> Any:
    if hasattr(value, "param_groups") and not isinstance(value, type):
        example = f"lambda parameters: torch.optim.{type(value).__name__}(parameters)"
        raise FxsumError(
            "optimizer= is an instance, whose state must stay as it is. Pass a function that makes "
            f"one, as in {example}.",
            option=option,
            expected="a name or a function",
            got=value,
        )
    more = ", or a function from parameters to an optimizer"
    if isinstance(value, str):
        value = _TRAINERS_OPTIMIZERS.get(value.lower(), value)
    return value if callable(value) else _one_of(OPTIMIZERS, option, value, more)


def _required(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a builtin
        return []
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return [each.name for each in named if each.default is each.empty]


def _loss(option: str, value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and value)):
        expected = "a function from the model's output to the loss, or an output's name"
        raise bad_option(option, value, "is no loss", expected)
    if callable(value) and len(needed := _required(getattr(value, "forward", value))) > 1:
        name = getattr(value, "__name__", None) or f"{type(value).__name__}()"
        raise FxsumError(
            f"loss= gets only the model's output, and {name} also needs its {needed[1]}. Pass a "
            f"function that has one, as in loss=lambda output: {name}(output, {needed[1]}). For "
            "classes, torch.zeros(batch, dtype=torch.long) will do.",
            option=option,
            got=value,
        )
    return value


def _flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise bad_option(option, value, "is not a flag", "True or False")
    return value


def _checkpointing(option: str, value: object) -> bool | str:
    if isinstance(value, str) and value.lower() == "selective":
        return "selective"
    if not isinstance(value, bool):
        expected = either('True, False or "selective"', "selective, or no value")
        raise bad_option(option, value, "is unknown", expected)
    return value


def _plan(option: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        pairs = (entry.partition("=") for entry in value.split(",") if entry.strip())
        value = {pattern.strip(): style.strip() for pattern, _, style in pairs}
    if not (
        isinstance(value, Mapping)
        and value
        and all(isinstance(key, str) and value[key] for key in value)
    ):
        expected = either("a dict from modules' names to styles", "NAME=STYLE,NAME=STYLE")
        raise bad_option(option, value, "is no plan", expected)
    return dict(value)


def _count(help: str, **more: Any) -> Option:
    """Declare a number of devices or stages."""
    return Option(whole_number, help, "N", default=1, saved_as=int, is_layout=True, **more)


class AnalysisOptions(TypedDict, total=False):
    """The keywords of `analyze`, `summary` and `scaling`."""

    mode: Annotated[
        Literal["eval", "train"],
        Option(
            partial(_one_of, ("eval", "train")),
            "a training step: forward and backward",
            constant="train",
            default="eval",
            needs_input=True,
        ),
    ]
    dtype: Annotated[
        "torch.dtype | str | None",
        Option(_floating, "as if the model were cast to it, such as bf16", "DTYPE"),
    ]
    autocast: Annotated[
        "torch.dtype | str | None",
        Option(
            partial(_floating, only=("bfloat16", "float16")),
            "as if under CUDA's autocast to bf16 or fp16",
            "DTYPE",
            needs_input=True,
        ),
    ]
    optimizer: Annotated[
        "str | OptimizerFactory | None",
        Option(_optimizer, ", ".join(OPTIMIZERS), "NAME", needs_training=True),
    ]
    framework: Annotated[
        Literal["torch", "transformers", "torchtitan", "megatron"] | None,
        Option(
            partial(_one_of, FRAMEWORKS),
            f"whose conventions the step follows: {', '.join(FRAMEWORKS)}",
            "NAME",
            default="torch",
            needs_training=True,
        ),
    ]
    loss: Annotated[
        str | Callable[[Any], Any] | None,
        Option(_loss, "the output that is the loss", "NAME", needs_training=True),
    ]
    accumulation: Annotated[
        int | None,
        Option(
            whole_number,
            "micro-batches for each optimizer step",
            "N",
            default=1,
            saved_as=int,
            needs_training=True,
        ),
    ]
    checkpointing: Annotated[
        bool | Literal["selective"] | None,
        Option(
            _checkpointing,
            "recompute each block in the backward pass; selective keeps its costly results",
            word="selective",
            default=False,
            saved_as=bool,
            needs_training=True,
        ),
    ]
    fused_loss: Annotated[
        bool | None,
        Option(
            _flag,
            "run the output layer and cross entropy in chunks",
            default=False,
            saved_as=bool,
            needs_training=True,
        ),
    ]
    compiled: Annotated[
        bool | None,
        Option(_flag, "as under torch.compile", default=False, saved_as=bool, needs_input=True),
    ]
    lora: Annotated[
        int | None,
        Option(whole_number, "freeze the model, and add adapters of rank N", "N", saved_as=int),
    ]
    quantize: Annotated[
        Literal["int8", "fp8", "int4", "nf4", "mxfp4", "nvfp4"] | None,
        Option(
            partial(_one_of, QUANTISATIONS),
            f"store the weights as {', '.join(QUANTISATIONS)}",
            "NAME",
        ),
    ]
    generate: Annotated[
        int | None,
        Option(whole_number, "a generation of N new tokens", "N", saved_as=int, needs_input=True),
    ]
    devices: Annotated[int | None, _count("show one device's share of N replicas or shards")]
    sharding: Annotated[
        Literal["ddp", "zero1", "zero2", "zero3", "fsdp", "hsdp"] | None,
        Option(
            partial(_one_of, SHARDINGS),
            f"{', '.join(SHARDINGS)}; for --devices",
            "NAME",
            is_layout=True,
        ),
    ]
    tensor_parallel: Annotated[int | None, _count("split each layer over N devices")]
    tensor_parallel_plan: Annotated[
        Mapping[str, Any] | str | None,
        Option(
            _plan,
            "a plan of your own, as blocks.*.up=colwise,blocks.*.down=rowwise",
            "PLAN",
            is_layout=True,
        ),
    ]
    sequence_parallel: Annotated[
        bool | None,
        Option(
            _flag,
            "split the sequence between tensor-parallel regions",
            default=False,
            saved_as=bool,
            is_layout=True,
        ),
    ]
    context_parallel: Annotated[int | None, _count("split the whole sequence over N devices")]
    expert_parallel: Annotated[int | None, _count("spread whole experts over N of the devices")]
    pipeline_parallel: Annotated[int | None, _count("cut the model into N stages")]
    schedule: Annotated[
        Literal["1f1b", "gpipe", "interleaved"] | None,
        Option(
            partial(_one_of, SCHEDULES),
            f"of a pipeline: {', '.join(SCHEDULES)}",
            "NAME",
            default="1f1b",
            is_layout=True,
        ),
    ]
    virtual_stages: Annotated[int | None, _count("the chunks for each device, if interleaved")]
    gpu: Annotated[
        "str | os.PathLike[str] | Gpu | None",
        Option(
            lambda option, value: value,  # `fxsum.hardware` lies above this file, and checks it
            "estimate the time and the fit on a GPU, such as h100, or on one in a json file",
            "NAME",
        ),
    ]
    context: Annotated[
        int | None,
        Option(
            partial(whole_number, least=0),
            "a decoding step after N cached tokens",
            "N",
            saved_as=int,
            needs_input=True,
        ),
    ]


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in AnalysisOptions.__annotations__.items()
}


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    names = ["args", "kwargs", *known]
    for name in given:
        if name not in names:
            raise FxsumError(
                f"{name}= is not an option of fxsum's.{did_you_mean(name, names)} To give it to "
                f"forward, pass kwargs={{{name!r}: ...}}. The options are {', '.join(names)}.",
                option=name,
            )
