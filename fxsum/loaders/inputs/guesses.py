"""Trying guessed inputs on the model until some run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import nn

from fxsum._utils.signatures import named_parameters, required_parameters
from fxsum._utils.trees import replaced
from fxsum._utils.units import format_shape
from fxsum.errors import FxsumError, TraceError
from fxsum.loaders.request import Request, typed
from fxsum.report import measurements_of
from fxsum.spec import Spec

Inputs = dict[str, Any]

_MOST_GUESSES = 60
# Arguments that steer a call and are no data.
_SWITCHES = ("use_", "output_", "return_", "cache", "past_key_", "labels", "logits_", "mm_encoder")


@dataclass
class Guess:
    inputs: Inputs
    is_sure: bool = False  # no trial is needed
    caution: str = ""
    failure: TraceError | None = None  # set by the trial, for the guesser to learn from


@dataclass
class Situation:
    """A model, and what the user said about its inputs."""

    model: Any
    request: Request
    given: Inputs
    takes: Mapping[str, Any] = field(init=False)
    needs: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.takes = named_parameters(self.model)
        self.needs = required_parameters(self.model)

    @property
    def batch(self) -> int:
        shapes = map(self.given_shape, self.given)
        sizes = (shape[0] for shape in shapes if len(shape) > 1 and isinstance(shape[0], int))
        return self.request.batch or next(sizes, 1)

    def given_shape(self, name: str) -> tuple[Any, ...]:
        """The shape of an input that the user gave; empty for any other."""
        return tuple(getattr(self.given.get(name), "shape", ()))

    def length(self, default: int) -> int:
        """The sequence length that was asked for, or else `default`."""
        self.request.uses_seq = True
        return self.request.seq or default

    def accepted(self, **inputs: Any) -> Inputs:
        """Those of some inputs that `forward` has an argument for."""
        return {name: value for name, value in inputs.items() if name in self.takes}


def width_read_by(layer: nn.Module) -> int | None:
    """The features or channels that a linear, convolution or normalisation layer takes."""
    is_leaf = all(name == "parametrizations" for name, _ in layer.named_children())
    for name in ("in_features", "in_channels", "num_channels"):
        if type(width := getattr(layer, name, None)) is int and is_leaf:
            return width
    weight: Any = getattr(layer, "weight", None)
    return weight.shape[0] if isinstance(weight, torch.Tensor) and weight.dim() == 1 else None


def failure_of(model: Any, inputs: Inputs) -> TraceError | None:
    """Why the model does not run on some inputs; None if it does."""
    from fxsum.api import analyze

    try:
        report = analyze(model, kwargs=inputs)
    except TraceError as error:
        return error
    return None if report.outputs else TraceError("forward returns no tensor.")


def first_that_runs(
    situation: Situation, guesses: Callable[[Situation], Iterator[Guess]]
) -> Inputs:
    """The given inputs if they are enough, and otherwise with the first guess that helps."""
    model, given = situation.model, situation.given
    # A named dimension is for `fxsum.scaling`, and cannot be tried.
    if any(
        isinstance(size, str) for value in given.values() for size in getattr(value, "shape", ())
    ):
        return given
    if given and failure_of(model, given) is None:
        return given
    furthest: Guess | None = None
    for guess in islice(_guarded(guesses(situation)), _MOST_GUESSES):
        guess.inputs = replaced(guess.inputs, Spec, _with_stated_fill)
        inputs: Inputs = guess.inputs | given
        if not inputs or not set(situation.needs) <= inputs.keys():
            continue
        guess.failure = None if guess.is_sure else failure_of(model, inputs)
        if guess.failure is None:
            if guess.caution:
                situation.request.cautions.append(guess.caution)
            return inputs
        if furthest is None or progress(guess.failure) > progress(furthest.failure):
            furthest = guess
    if given:
        # The analysis will say what is wrong with them, which is what the user needs to know.
        return (furthest.inputs if furthest else {}) | given
    raise FxsumError(_explanation(situation, furthest)) from (
        furthest.failure if furthest else None
    )


def _with_stated_fill(spec: Spec) -> Spec:
    """Say that a loader's integer input holds ones, which are as good as any token ids."""
    is_whole = spec.dtype is not None and not (
        spec.dtype.is_floating_point or spec.dtype.is_complex
    )
    return Spec(spec.shape, spec.dtype, fill=1) if is_whole and spec.fill is None else spec


def _guarded(guesses: Iterator[Guess]) -> Iterator[Guess]:
    """A config may hold a value of any type, which ends the guesses that are built on it."""
    try:
        yield from guesses
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, FxsumError):
        return


def progress(failure: TraceError | None) -> int:
    """How many operations ran before a failure."""
    nodes = measurements_of(failure.partial).nodes if failure and failure.partial else ()
    return sum(node["kind"] == "operation" for node in nodes)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return _shown(list(value.values()))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return format_shape(value.shape) if hasattr(value, "shape") else repr(value)


def _explanation(situation: Situation, furthest: Guess | None) -> str:
    needs = situation.needs
    optional = [name for name in situation.takes if name not in needs]
    optional = [name for name in optional if not name.startswith(_SWITCHES)]
    parts = [f"needs {', '.join(needs)}"] if needs else []
    parts += [f"may take {', '.join(optional)}"] if optional else []
    if not parts:
        return (
            f"{situation.request.name} has no forward of its own, so there is nothing to call. "
            f"Count its parameters with " + typed("infer_inputs=False") + "."
        )
    first = [*needs, *optional][0]
    is_picture = "pixel" in first or first == "sample"
    shape = (1, 128) if "ids" in first else (1, 3, 224, 224) if is_picture else (1, 64, 512)
    dtype = "long" if "ids" in first else "float32"
    example = typed(
        f"kwargs={{{first!r}: fxsum.Spec({shape}, {dtype!r})}}",
        f"-i {first}={'x'.join(map(str, shape))}:{dtype}",
    )
    lines = [
        f"fxsum cannot work out the inputs of {situation.request.name}. "
        f"{type(situation.model).__name__}.forward {' and '.join(parts)}.",
        "  Give each by name with its own shape, as in " + example + ",",
        "  or count the parameters alone with " + typed("infer_inputs=False") + ".",
    ]
    if furthest is not None:
        tried = ", ".join(f"{name} {_shown(value)}" for name, value in furthest.inputs.items())
        lines += [
            f"  With {tried}: {str(furthest.failure).splitlines()[0]}",
            "  If the config is at fault, change it with " + typed("config={...}") + ".",
        ]
    return "\n".join(lines)
