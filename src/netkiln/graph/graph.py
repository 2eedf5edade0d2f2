"""The graph of a model as an immutable value: its inputs, its calls of layers and its outputs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from netkiln.data.ports import InputPort
from netkiln.data.rounding import EXACT_UP_TO
from netkiln.errors import UsageError
from netkiln.graph.inputs import Input, port_of, reader_of
from netkiln.ir.dtypes import FLOATS, dtype_name
from netkiln.layers.embedding import Embedding
from netkiln.layers.tables import ScaleColumns
from netkiln.layers.values import LARGE_OFFSET, Rescale, Standardize, has_large_offset
from netkiln.module.composite import Compose, claim, distinct_names, name_layers, stores_within
from netkiln.module.layer import BoundLayer, Call, Layer, Node, own_store, unwrapped
from netkiln.module.store import Key
from netkiln.support.trees import map_members, members


@dataclass(frozen=True, eq=False)
class Graph:
    """Layers wired together, without weights."""

    inputs: Mapping[str, Input]
    calls: Mapping[Call, Key]
    """In running order, each with the name of its layer."""
    outputs: Any
    """A node, or a tuple or dict of them."""
    dtype: str

    @staticmethod
    def between(inputs: Any, outputs: Any, dtype: Any) -> Graph:
        """The graph that leads from a user's inputs to the outputs, with names for all parts."""
        starts = _all_of(Input, "inputs", inputs)
        calls = calls_behind(_all_of(Node, "outputs", outputs), starts)
        layers = [call.layer for call in calls]
        keys, found = name_layers(layers), [x.dtype for x in (*starts, *stores_within(layers))]
        dtype = dtype_name(dtype or ("float64" if "float64" in found else "float32"))
        if dtype not in FLOATS:
            raise UsageError(f"The dtype of a model is float32 or float64, not {dtype}.")
        return Graph(
            dict(zip(inputs if isinstance(inputs, Mapping) else _input_names(starts), starts)),
            {call: keys[id(call.layer)] for call in calls},
            map_members(lambda node: node, outputs),
            dtype,
        )

    @functools.cached_property
    def ports(self) -> list[InputPort]:
        """How arrays enter each input."""
        return [port_of(name, x, self.dtype, x in self.wide) for name, x in self.inputs.items()]

    @functools.cached_property
    def wide_uses(self) -> set[tuple[Call, Node]]:
        """Each call that needs an input in float64, as large ids or ahead of a large offset."""
        uses: set[tuple[Call, Node]] = set()
        awaited: set[Call | None] = set()
        for call in reversed(list(self.calls)):
            for place, node in enumerate(call.inputs):
                if _needs_digits(call, call.layer, place, call in awaited):
                    uses.add((call, node))
                    awaited.add(node.call)
        return uses

    @functools.cached_property
    def wide(self) -> set[Node]:
        """The nodes that stay float64 in a float32 model."""
        return {node for _, node in self.wide_uses}

    @functools.cached_property
    def restoring(self) -> set[Call]:
        """The calls that add a large offset on the way to an output, which so is float64."""
        raw: set[Call | None] = {None}  # no weights lie between these and the inputs
        for call in self.calls:
            if _is_weightless(call) and any(x.call in raw for x in call.inputs):
                raw.add(call)
        found, last = set[Call](), {node.call for node in members(self.outputs)}
        for call in reversed(list(self.calls)):
            if call not in last or not _is_weightless(call):
                continue
            if not _shifts(call, unwrapped(call.layer)):
                last |= {node.call for node in call.inputs}
            elif _adds_offset(call, is_raw=call in raw):
                found.add(call)
        return found

    @functools.cached_property
    def widened(self) -> set[Call]:
        """The calls whose results are float64 only because their inputs are."""
        return {call for call, _ in self.wide_uses} - self.restoring

    def check_order(self, nodes: Iterable[Any]) -> None:
        """Refuse inputs that list the same columns or categories as its own in another order."""
        for port, x in zip(self.ports, nodes):
            if port.reader and isinstance(x, Input) and (reader := reader_of(x)):
                port.reader.check_order(reader, port.label)


class GraphLayer(BoundLayer):
    """A layer that runs a graph. `Model` is the only kind."""

    _graph: Graph


def graph_of(model: Layer) -> Graph:
    """The graph of a model, wrapped or not."""
    return cast(GraphLayer, unwrapped(model))._graph  # noqa: SLF001


def calls_behind(outputs: Iterable[Node], inputs: Sequence[Input] | None = None) -> list[Call]:
    """The calls that the outputs need, in the order of their making, and from just these inputs."""
    found: set[Call] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node.call is None and inputs is not None and node not in inputs:
            raise UsageError(f"The outputs depend on {node}, which is not among the inputs.")
        if node.call is not None and node.call not in found:
            found.add(node.call)
            pending += node.call.inputs
    return sorted(found, key=lambda call: call.serial)


def _all_of(kind: type, what: str, given: Any) -> list[Any]:
    parts = members(given)
    if not parts or not all(isinstance(part, kind) for part in parts):
        raise UsageError(
            f"The {what} of a model are an nk.{kind.__name__}, or a list or dict of them, but got "
            f"{given!r}."
        )
    return parts


def _input_names(inputs: Sequence[Input]) -> list[str]:
    if len(set(inputs)) < len(inputs):
        raise UsageError("The same Input stands twice among the inputs.")
    taken = distinct_names("inputs", (x.name for x in inputs))
    return [x.name or claim("input", taken) for x in inputs]


def _is_weightless(call: Call) -> bool:
    return id(unwrapped(call.layer)) in call.weightless


def _shifts(call: Call, layer: Layer) -> bool:
    """Whether a layer of this call adds or takes off an offset that float32 has no room for."""
    if isinstance(layer, Standardize | Rescale):
        return has_large_offset(layer)
    return bool(call.weightless.get(id(layer)))


def _adds_offset(call: Call, is_raw: bool) -> bool:
    """Whether a large shift gives large values. On raw data, a negative one is taken to centre."""
    layer = unwrapped(call.layer)
    if isinstance(layer, Standardize):
        return not is_raw
    offset = call.weightless[id(layer)]
    if isinstance(layer, Rescale):
        offset = layer.offset / (layer.scale or 1)
    return (offset if is_raw else abs(offset)) > LARGE_OFFSET


def _needs_digits(call: Call, layer: Layer, place: int, is_awaited: bool) -> bool:
    """Whether a layer's input must be unrounded. `is_awaited` says that its result must be."""
    layer = unwrapped(layer)
    if isinstance(layer, Embedding):
        return layer.count > EXACT_UP_TO
    if isinstance(layer, ScaleColumns):
        return True
    if isinstance(layer, Compose):
        for part in layer.layers[:0:-1]:
            is_awaited = _needs_digits(call, part, 0, is_awaited)
        if not layer.layers:
            return is_awaited
        return _needs_digits(call, layer.layers[0], place, is_awaited)
    if own_store(layer):
        return graph_of(layer).ports[place].is_wide
    return _shifts(call, layer) or (is_awaited and id(layer) in call.weightless)
