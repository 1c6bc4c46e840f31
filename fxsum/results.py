"""`Report`: the public face of an analysis."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

from fxsum.records import Note, Peak, Totals, Training
from fxsum.report.measurements import Measurements
from fxsum.spec import Spec, spec_of

if TYPE_CHECKING:
    import networkx as nx


class Report:
    """What a model holds and what one call of it costs. Made by `analyze`, `summary` or `load`."""

    def __init__(self, measurements: Measurements) -> None:
        self._measurements = measurements

    def _if_traced(self, number: int) -> int | None:
        return number if self._measurements.traced else None

    @property
    def params(self) -> int:
        """Elements of each distinct parameter, called or not."""
        return self._measurements.totals.params

    @property
    def trainable_params(self) -> int:
        """The part of `params` that requires a gradient."""
        return self._measurements.totals.trainable_params

    @property
    def active_params(self) -> int:
        """`params`, less the experts that a router does not pick for one token."""
        return self._measurements.active_params

    @property
    def param_bytes(self) -> int:
        """The storage of the parameters."""
        return self._measurements.totals.param_bytes

    @property
    def param_bytes_by_dtype(self) -> dict[str, int]:
        """`param_bytes` by the dtype's name, the largest share first."""
        return self._measurements.param_bytes_by_dtype

    @property
    def buffer_bytes(self) -> int:
        """The storage of the registered buffers."""
        return self._measurements.buffer_bytes

    @property
    def macs(self) -> int | None:
        """Multiply-accumulates of matrix products, for the whole batch."""
        return self._if_traced(self._measurements.totals.macs)

    @property
    def flops(self) -> int | None:
        """Twice `macs`, plus all other arithmetic."""
        return self._if_traced(self._measurements.totals.flops)

    @property
    def flops_per_token(self) -> int | None:
        """`flops` over the tokens in the batch; None if the model takes no tokens."""
        tokens = self._measurements.tokens
        return self._measurements.totals.flops // tokens if tokens else None

    @property
    def activation_bytes(self) -> int | None:
        """New storage that the operations' outputs take, summed over the call."""
        return self._if_traced(self._measurements.totals.activation_bytes)

    @property
    def peak_bytes(self) -> int | None:
        """The most tensor storage alive at once in the forward pass, weights included."""
        return None if self.peak is None else self.peak.total

    @property
    def peak(self) -> Peak | None:
        """The module where `peak_bytes` falls, and what it is made of."""
        return self._measurements.peak

    @property
    def cache_bytes(self) -> int | None:
        """The key-value cache or recurrent state that the call returns."""
        return self._if_traced(self._measurements.cache_bytes)

    @property
    def training(self) -> Training | None:
        """The cost of a training step, with `mode="train"`."""
        return self._measurements.training

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """The input tensors, depth first."""
        return tuple(spec_of(node["outputs"][0]) for node in self._measurements.inputs)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """The output tensors, depth first."""
        return tuple(spec_of(node["outputs"][0]) for node in self._measurements.outputs)

    @property
    def modules(self) -> Mapping[str, Totals]:
        """Each module's sums, children included, by qualified name. The root's name is ""."""
        return MappingProxyType(self._measurements.module_totals)

    @property
    def graph(self) -> nx.DiGraph[int]:
        """The operations and the tensors between them. Every total is a sum over its nodes."""
        return self._measurements.graph

    @property
    def notes(self) -> tuple[Note, ...]:
        """Remarks, each with a `code`, a `place` and a `message`."""
        return self._measurements.notes

    @property
    def exact(self) -> bool:
        """False if a drawn value steered the run or an operation went uncounted."""
        return self._measurements.exact


def measurements_of(report: Report) -> Measurements:
    """The data behind a report, for fxsum's own layers."""
    return report._measurements
