"""The arguments of a traced call, with fake tensors in them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.signatures import positional_names
from fxsum._utils.trees import replaced, tensors_by_path
from fxsum.dag.roles import is_cache_path, is_mask
from fxsum.errors import FxsumError
from fxsum.fake.history import Source
from fxsum.fake.layout import Layout
from fxsum.fake.tensor import Fake
from fxsum.fake.wrappers import rebuilt_over
from fxsum.model.copying import Copier
from fxsum.model.inputs import Arguments, dtype_by_name
from fxsum.model.subject import Subject
from fxsum.shape_prop.record import operand_of
from fxsum.spec import Spec
from fxsum.tracing.recorder import Recorder
from fxsum.tracing.trace import Port


def _random_indices(layout: Layout, below: int) -> Tensor:
    generator = torch.Generator().manual_seed(layout.numel)
    return torch.randint(below, layout.shape, generator=generator, dtype=layout.dtype)


def _invented(layout: Layout, is_other: bool) -> Tensor:
    """Make ones; or else small numbers that are none, to see whether the values matter."""
    return (
        _random_indices(layout, 96) + 2
        if is_other
        else torch.ones(layout.shape, dtype=layout.dtype)
    )


class Inputs:
    """Makes the fake inputs of one run, and puts them into its graph."""

    def __init__(
        self, subject: Subject, recorder: Recorder, has_other_values: bool = False
    ) -> None:
        self.ports: list[Port] = []
        self.blocks: dict[int, Literal["inputs", "cache"]] = {}
        self.has_arrays = False
        self._has_other_values = (
            has_other_values  # than ones, in the integer inputs that state none
        )
        self._subject, self._recorder, self._converter = subject, recorder, recorder.converter
        self._guessed: list[weakref.ref[Fake]] = []  # those whose dtype was guessed

    def copied(
        self,
        arguments: Arguments,
        floating: torch.dtype,
        corrected: Mapping[int, torch.dtype],
        arrays_as_tensors: bool,
    ) -> Arguments:
        """Copy the arguments. A shape's dtype is guessed as `floating`, unless `corrected`."""
        names = positional_names(self._subject.entry, len(arguments.args))
        name = ""

        def fake_of(given: Tensor | Spec) -> Any:
            if isinstance(given, Tensor) and given.layout is torch.jagged:
                return rebuilt_over(given, copier.copy_now)
            if isinstance(given, Tensor):
                return self._held(self._converter.make(given, self._recorder.kernels.timeline))
            dtype = given.dtype or corrected.get(len(self._guessed))
            fake = self._from_spec(given, dtype or dtype_by_name(name) or floating, name)
            if given.dtype is None:
                self._guessed.append(weakref.ref(fake))
            return fake

        def array_of(array: numpy.ndarray[Any, Any]) -> Any:
            self.has_arrays = True
            return torch.as_tensor(array.copy()) if arrays_as_tensors else array

        copier = Copier(fake_of, self._subject.copier)
        copies = []
        for name, value in (*zip(names, arguments.args, strict=True), *arguments.kwargs.items()):
            if any(isinstance(leaf, numpy.ndarray) for leaf in _torch.tree_leaves(value)):
                value = replaced(value, numpy.ndarray, array_of)
            copies.append(copier.copy(value, name))
        keywords = dict(zip(arguments.kwargs, copies[len(names) :], strict=True))
        copier.close()
        return Arguments(tuple(copies[: len(names)]), keywords)

    def _from_spec(self, spec: Spec, dtype: torch.dtype, name: str) -> Fake:
        shape = tuple(size for size in spec.shape if isinstance(size, int))
        if shape != spec.shape:
            raise FxsumError(
                f"The shape {spec.shape} has a named dimension. Pass a number for it, or call "
                "fxsum.scaling, which takes names."
            )
        layout = self._converter.layouts.dense(shape, self._converter.cast(dtype))
        if spec.fill is not None or dtype.is_floating_point or dtype.is_complex:
            return self.filled(layout, spec.fill)
        if spec.below is not None:
            source = Source(layout, partial(_random_indices, layout, spec.below))
            source.drawn = True
        elif dtype is torch.bool or is_mask(name):
            return self.filled(layout, 1)
        else:
            source = Source(layout, partial(_invented, layout, self._has_other_values))
            source.invented = True
        return self._held(self._converter.given(source, self._recorder.kernels.timeline))

    def filled(self, layout: Layout, fill: float | None) -> Fake:
        """Make an input that holds `fill` everywhere, or has no values."""
        fetch = (
            None if fill is None else partial(torch.full, layout.shape, fill, dtype=layout.dtype)
        )
        return self._held(
            self._converter.given(Source(layout, fetch), self._recorder.kernels.timeline)
        )

    def _held(self, fake: Fake) -> Fake:
        self.blocks[fake.fx_storage.block] = "inputs"
        return fake

    def add_to_graph(self, arguments: Arguments) -> None:
        """Give each tensor among the arguments its node."""
        guesses = {id(reference()): number for number, reference in enumerate(self._guessed)}
        first_ports: dict[int, int] = {}
        names = positional_names(self._subject.entry, len(arguments.args))
        for name, value in (*zip(names, arguments.args, strict=True), *arguments.kwargs.items()):
            for path, tensor in tensors_by_path(value, name):
                fake, number = self._converter.adopt(tensor), len(self.ports)
                storage = fake.fx_storage
                if storage.resident is None:
                    self.blocks[storage.block] = "cache" if is_cache_path(name) else "inputs"
                    storage.born = storage.writer = number
                # A tensor that is passed twice, as ids that are labels too, flows from the first.
                fake.fx_source = first_ports.setdefault(id(fake), number)
                self._recorder.propagator.add_input(path, fake, number)
                self.ports.append(Port(path, operand_of(fake), guess=guesses.get(id(fake))))
        self._recorder.kernels.node = len(self.ports)
        self._recorder.readings.allow_for(port.operand.tensor.shape for port in self.ports)
