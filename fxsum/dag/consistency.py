"""Checks that the parts of a saved report agree with each other."""

from __future__ import annotations

from math import prod

from fxsum.dag.measurements import Measurements


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def check(measurements: Measurements) -> None:
    """Raise a ValueError that names the first contradiction."""
    _check_modules(measurements)
    _check_calls(measurements)
    _check_nodes(measurements)
    require(measurements.step == measurements.training, "its step is not the sum of its parts")


def check_bytes(measurements: Measurements) -> None:
    """Do the same for the weights and the memory, once the nodes are known to be sound."""
    _check_weights(measurements)
    _check_memory(measurements)


def _check_modules(measurements: Measurements) -> None:
    known: set[str | None] = set()
    for name, module in measurements.modules.items():
        is_root = not known and (name, module.parent) == ("", None)
        require(is_root or module.parent in known, f"the module {name!r} has no parent")
        known.add(name)
    require(known, "it has no modules")
    users: list[str] = [record.module for record in measurements.calls]
    users += [record.module for record in measurements.weights]
    users += [node["module"] for node in measurements.nodes]
    require(known.issuperset(users), "a module is missing")


def _check_calls(measurements: Measurements) -> None:
    calls = measurements.calls
    reached: dict[int, int] = {}  # by call, where its latest child stopped
    for number, call in enumerate(calls):
        if call.parent is None:
            require(number == 0, f"call {number} has no parent")
            start, stop = 0, sum(node["kind"] != "parameter" for node in measurements.nodes)
        else:
            require(call.parent < number, f"call {number} has no parent")
            start, stop = reached[call.parent], calls[call.parent].stop
            reached[call.parent] = call.stop
        require(start <= call.start <= call.stop <= stop, f"call {number} is out of place")
        reached[number] = call.start


def _check_nodes(measurements: Measurements) -> None:
    kinds = [node["kind"] for node in measurements.nodes]
    order = ("input", "operation", "output", "parameter")
    require(kinds == sorted(kinds, key=order.index), "its nodes are out of order")
    for node in measurements.inputs + measurements.outputs:
        require(node["outputs"], f"the {node['kind']} {node['name']!r} has no tensor")
    for source, target in measurements.graph.edges:
        is_forward = source < target or kinds[source] == "parameter"
        require(is_forward and kinds[target] != "parameter", "an edge runs backwards")


def _check_weights(measurements: Measurements) -> None:
    parameters = [weight for weight in measurements.weights if not weight.is_buffer]
    whole = measurements.totals
    sums = (
        sum(weight.numel for weight in parameters),
        sum(weight.numel for weight in parameters if weight.trainable),
        sum(weight.nbytes for weight in parameters),
    )
    fault = "its weights are not those of its nodes"
    require(sums == (whole.params, whole.trainable_params, whole.param_bytes), fault)
    for layer in measurements.experts:
        is_known = all(place < len(measurements.weights) for place in layer.weights)
        is_sound = layer.router < len(measurements.nodes) and 0 < layer.picks <= layer.among
        require(is_known and is_sound, "its experts are not those of its nodes")
    require(all(weight.numel == prod(weight.shape) for weight in measurements.weights), fault)


def _check_memory(measurements: Measurements) -> None:
    step, peak, settings = measurements.step, measurements.peak, measurements.settings
    whole, fault = measurements.totals, "its training step contradicts its nodes"
    is_partial = any(note.code == "partial" for note in measurements.notes)
    require(is_partial or (step is None) == (settings["mode"] != "train"), fault)
    if peak is not None and measurements.generation is not None:
        require(measurements.generation.peak_bytes >= peak.total, "its generation is too small")
    if step is None or peak is None:
        return
    require(step.peak is None or step.peak.total == step.peak_bytes, fault)
    require(step.peak_bytes >= step.param_bytes + step.optimizer_bytes, fault)
    if stages := measurements.stages:
        require(all(len(it.seconds) == 3 for stage in stages for it in stage.chunks), fault)
        chunks = [chunk.nodes for stage in stages for chunk in stage.chunks]
        fault = "its stages are not those of its settings"
        require(len(stages) == settings["pipeline_parallel"], fault)
        require(all(len(stage.chunks) == settings["virtual_stages"] for stage in stages), fault)
        require(
            all(len(it) == 2 and it[0] <= it[1] <= len(measurements.nodes) for it in chunks), fault
        )
    elif settings["devices"] == 1 and not settings["sharding"]:
        require(step.param_bytes == whole.param_bytes and step.peak_bytes >= peak.total, fault)
        # A hook may drop each gradient before the next is made.
        require(step.grad_bytes <= step.peak_bytes * len(measurements.weights), fault)
