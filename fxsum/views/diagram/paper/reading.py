"""Reads a report's operations as a list of single layers, with no reshapes, masks or constants."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

from fxsum._utils.units import format_shape
from fxsum.dag.measurements import Measurements
from fxsum.views.diagram.paper.layers import Layer, pruned, targets_of
from fxsum.views.diagram.paper.naming import layer_of
from fxsum.views.diagram.streams import Streams, is_float, name_of


class Reader:
    """Turns the operations in `span` into layers. What enters and leaves the span are its ends."""

    def __init__(self, measurements: Measurements, span: range, labels: dict[str, str]) -> None:
        self.measurements, self.streams = measurements, Streams(measurements)
        self.nodes, self._sources = measurements.nodes, measurements.graph.pred
        self._span, self._labels = span, labels
        self.weights = {weight.name: weight for weight in measurements.weights}
        self._paths: list[tuple[int, ...]] = []
        for number, call in enumerate(measurements.calls):
            self._paths.append((*(() if call.parent is None else self._paths[call.parent]), number))
        self.conditioning = 0  # the inputs that scale or shift the data, as bits
        self._layers: list[Layer] = []
        self._makers: dict[int, list[Layer]] = {}  # the layers whose results each node holds
        self._concatenations: dict[frozenset[Layer], Layer] = {}

    def layers(self) -> list[Layer]:
        graph, span = self.measurements.graph, self._span
        entering = {source for node in span for source in self._sources[node] if source not in span}
        entering.update(root for root in self.streams.roots if root in span)
        for number in sorted(entering):
            if self.streams.origins[number]:
                self._add(number, self._input(number))
        results: dict[Layer, str] = {}
        for number in span:
            node = self.nodes[number]
            if node["kind"] == "operation" and number not in entering:
                self._read(number)
            leaves = node["kind"] == "output" or any(later not in span for later in graph[number])
            if leaves and not node["is_cache"] and not self._is_cached(number):
                for maker in self._feeding(number) if node["kind"] == "output" else ():
                    results.setdefault(maker, node["name"])
                for maker in self._makers.get(number, ()):
                    results.setdefault(maker, "")
        return self._with_outputs(results)

    def _is_cached(self, number: int) -> bool:
        outside = [later for later in self.measurements.graph[number] if later not in self._span]
        return bool(outside) and all(self.nodes[later]["is_cache"] for later in outside)

    def _with_outputs(self, results: dict[Layer, str]) -> list[Layer]:
        """End the layers in the last results. One that leads to another is a hidden state."""
        results = results or dict.fromkeys(self._layers[-1:], "")
        outputs = [Layer("output", name, sources=[maker]) for maker, name in results.items()]
        layers = pruned(self._layers + outputs)
        targets = targets_of(layers)
        hidden = {output for output in outputs if targets[output.sources[0]][1:]}
        for output in outputs:
            name = output.name if len(outputs) - len(hidden) > 1 else ""
            output.text = self._labels.get(output.name or "output", _spoken(name))
        return [layer for layer in layers if layer not in hidden]

    def names_of(self, origins: int) -> str:
        """List the inputs in a set of origins, by their labels."""
        inputs = self.measurements.inputs
        names = [node["name"] for at, node in enumerate(inputs) if origins >> at & 1]
        shown = [name for name in names if "mask" not in name] or names
        return ", ".join(self._labels.get(name, _spoken(name)) for name in shown[:3])

    def _input(self, number: int) -> Layer:
        node = self.nodes[number]
        shape = node["outputs"][0].shape
        name = node["name"] if node["kind"] == "input" else ""
        layer = Layer("input", _spoken(name), [number], extent=shape[1:])
        layer.text = layer.name
        if is_float(node) and shape[1:]:
            if len(shape) == 3 and shape[0] <= 4 < min(shape[1:]) and name[-1:].isdigit():
                shape = (1, *shape)  # one of a list of images, as detectors take them
            is_channels_last = shape[1] == shape[-2] != shape[-1] or shape[-1] <= 4 < shape[1]
            is_image = len(shape) > 3 and not is_channels_last
            layer.channels = shape[1] if is_image else shape[-1]
            layer.extent = shape[2:] if is_image else shape[1:-1]
            size = format_shape((*layer.extent, layer.channels))
            if len(shape) == 3 and self._is_sequence_first(shape):
                size = format_shape(shape[::2])
            is_named = len(self.measurements.inputs) > 1 and len(name) > 1
            layer.text = f"{layer.name}, {size}" if is_named else size
        if name in self._labels:
            layer.name = layer.text = self._labels[name]
        return layer

    def _is_sequence_first(self, shape: tuple[int, ...]) -> bool:
        """Whether an input's second axis is the batch of an attention or of a recurrent layer."""
        for node in self.nodes:
            if node["family"] == "attention" and node["inputs"][0].shape[::2] == shape[1::-1]:
                return True
            if node["family"] == "recurrent" and node["outputs"][-1].shape[1:2] == shape[1:2]:
                return shape[0] != shape[1]
        return False

    def _add(self, number: int, layer: Layer) -> None:
        self._layers.append(layer)
        self._makers[number] = [layer]

    def _feeding(self, number: int, skipped: Sequence[int] = ()) -> list[Layer]:
        """Return the layers whose data a node takes, or failing those, the inputs that it reads."""
        sources = [source for source in sorted(self._sources[number]) if source not in skipped]
        data = [source for source in sources if self.streams.is_data[source]]
        makers = (layer for source in data or sources for layer in self._makers.get(source, ()))
        return list(dict.fromkeys(makers))

    def _read(self, number: int) -> None:
        node, streams = self.nodes[number], self.streams
        conditions = streams.conditions(number)
        # `view_as` and its like take only a shape or a dtype from their second operand.
        models = list(self._sources[number])[1:] if name_of(node).endswith("_as") else []
        self._makers[number] = sources = self._feeding(number, conditions + models)
        if not (streams.is_data[number] and sources):
            return
        layer = layer_of(node, self.weights, len(sources))
        if layer is None and conditions:
            is_shift = name_of(node) in ("add", "sub")
            layer = Layer("modulation", "shift" if is_shift else "scale")
        layer = layer or self._with_a_constant(number)
        if layer is None:
            return
        if conditions:
            layer.aside = self.names_of(streams.origins[conditions[0]])
            self.conditioning |= streams.origins[conditions[0]]
        if layer.kind == "recurrent":  # the sequence comes before the initial state
            sources.sort(key=lambda source: source.kind == "recurrent")
        layer.nodes, layer.sources = [number], sources
        layer.path = self._paths[node["call"] or 0]
        if not layer.channels:
            _inherit_shape(layer, node["outputs"][0].shape)
        if layer.kind == "concatenate":
            # A dense block concatenates all that it has, which is the last result and one more.
            earlier = self._concatenations.get(frozenset(sources[:-1]))
            self._concatenations[frozenset(sources)] = layer
            layer.sources = [earlier, sources[-1]] if earlier else sources
        self._add(number, layer)

    def _with_a_constant(self, number: int) -> Layer | None:
        """Name the operations on one stream that still matter to a reader."""
        node, name = self.nodes[number], name_of(self.nodes[number])
        constants = [s for s in self._sources[number] if not self.streams.is_data[s]]
        if self.streams.adds_positions(number):
            tables = [self.weights.get(n) for s in constants for n in self.nodes[s]["weights"]]
            tokens = node["outputs"][0].shape[-2]
            is_short = any(
                table and table.shape[0] < tokens and table.shape[2:] == () for table in tables
            )
            return Layer("add", "+", aside="token types" if is_short else "positions")
        if name in ("add", "mul") and any(
            "randn" in self.nodes[s]["name"] for s in self._sources[number]
        ):
            return (
                Layer("add", "+", aside="noise")
                if name == "add"
                else Layer("multiply", "×", aside="noise")
            )
        if name == "cat" and any(self.nodes[n]["weights"] for n in (number, *constants)):
            more = prod(node["outputs"][0].shape[1:-1]) - max(
                (prod(tensor.shape[1:-1]) for tensor in node["inputs"]), default=0
            )
            return Layer("concatenate", "‖", aside="class token" if more == 1 else "learnt tokens")
        if name == "add" and constants and node["call"]:
            call = self.measurements.calls[node["call"]]
            if number == call.stop - 1 and self._has_constant_root(range(call.start, call.stop)):
                return Layer("norm", "frozen batch norm")
        if name in ("getitem", "select") and node["inputs"] and node["outputs"]:
            given, made = node["inputs"][0].shape, node["outputs"][0].shape
            if len(given) == 3 and made == given[::2] and given[1] > 3 and is_float(node):
                return Layer("pool", "take one token")
        return None

    def _has_constant_root(self, numbers: Iterable[int]) -> bool:
        return any(
            self.nodes[n]["name"] == "rsqrt" and not self.streams.origins[n] for n in numbers
        )


def _spoken(name: str) -> str:
    return name.rpartition(".")[2].replace("_", " ")


def _inherit_shape(layer: Layer, shape: tuple[int, ...]) -> None:
    """Find the channels of an output, which are on the axis where its first source has them."""
    source = layer.sources[0]
    if len(shape) < 3:
        layer.channels = shape[-1] if shape else 1
        # Tokens that were flattened into the batch are still there.
        is_flattened = shape[:1] == (prod(source.extent),) and shape[0] > 1
        layer.extent = source.extent if is_flattened else ()
        return
    is_first = shape[2:] == source.extent or shape[1] == source.channels != shape[-1]
    is_last = shape[1:-1] == source.extent and shape[2:] != source.extent
    if is_first and not is_last:
        layer.channels, layer.extent = shape[1], shape[2:]
    else:
        layer.channels, layer.extent = shape[-1], shape[1:-1]
