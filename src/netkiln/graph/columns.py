"""Following column names through a model, to the layers that have names of their own.

An input's names are those of its `Input`, or of a `Standardize` or a nested model that it leads to.
If there are none, it learns those of the first frame that it is trained on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, cast

from netkiln import ops
from netkiln.data.frames import Names, are_places, displaced
from netkiln.data.ports import InputPort
from netkiln.data.tables import places_of
from netkiln.graph.graph import Graph, graph_of
from netkiln.init import fixed
from netkiln.jit.columns import names_of
from netkiln.layers.dense import Dropout
from netkiln.layers.merging import Concat
from netkiln.layers.normalization import Norm
from netkiln.layers.values import Clip, L2Normalize, Rescale, Standardize, StopGradient, reordered
from netkiln.module.composite import Compose, Recompute, name_layers
from netkiln.module.layer import Call, Layer, Node, Preprocessor, own_store
from netkiln.module.store import WeightStore
from netkiln.support.arguments import listing
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import active

Order: TypeAlias = tuple[int, ...]
"""For each column that a layer expects, its place among those that it gets."""
Rewrites: TypeAlias = dict[Call, tuple[Layer, dict[int, Order]]]
"""The layer to run in place of a call's own, and how to reorder its inputs first."""

_IN_PLACE = Standardize, Rescale, Clip, L2Normalize, StopGradient, Dropout, Norm


class NodeColumns(NamedTuple):
    """What is known of the columns of a node."""

    names: Names = ()
    source: int | None = None
    """The input whose columns they still are."""
    is_sure: bool = True
    """False behind a layer that may have made other columns of them, as a `Lambda` may."""
    origin: int | None = None
    """Behind such a layer, the input whose columns they were."""


@dataclass
class ColumnMap:
    """The column names of one model's inputs and outputs, and what follows from them."""

    columns: list[Names]
    """Those of each input."""
    linked: list[list[tuple[WeightStore, int]]]
    """For each input, the inputs that learn names with it: itself, and those that it leads to."""
    shared: dict[tuple[WeightStore, int], list[int]] = field(default_factory=dict)
    """The inputs of nested models that several of its inputs lead to, each with those."""
    likely: dict[int, Names] = field(default_factory=dict)
    """By input, the names of a layer that it reaches through one that may change the columns."""
    outputs: list[NodeColumns] = field(default_factory=list)
    rewrites: Rewrites = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)
    may_change: bool = False
    """Whether names that are yet to be learned could add to `rewrites`."""


def trace_columns(
    store: WeightStore,
    known: dict[WeightStore, ColumnMap] | None = None,
    graph: Graph | None = None,
) -> ColumnMap:
    """The column names of a graph on this store, by default its own. `known` caches nested ones."""
    known = {} if known is None else known
    if store not in known:
        graph = graph or graph_of(store.layer)
        own = [
            (x.reader and x.reader.columns) or store.columns.get(x.name, ()) for x in graph.ports
        ]
        found = ColumnMap(own, [[(store, index)] for index in range(len(own))])
        _Propagation(found, known, finds_names=True).through(graph, store)
        # A model that several inputs share, as in a siamese pair, may get other names from each.
        uses = Counter(x for linked in found.linked for x in linked)
        for index, linked in enumerate(found.linked):
            for x in linked:
                if uses[x] > 1:
                    found.shared.setdefault(x, []).append(index)
        fitting = (x for x in found.likely.items() if graph.ports[x[0]].axis_of(len(x[1])))
        found.likely = dict(fitting)
        found.linked = [[x for x in linked if uses[x] == 1] for linked in found.linked]
        found.rewrites, found.conflicts = {}, []
        _Propagation(found, known, finds_names=False).through(graph, store)
        known[store] = found
    return known[store]


def rewrites_for(graph: Graph, store: WeightStore) -> Rewrites:
    """The changes that column names ask of a pass. Steps are traced again if those change."""
    if not (found := trace_columns(store, graph=graph)).may_change:
        return {}
    guard = lambda: trace_columns(store, graph=graph).rewrites, found.rewrites
    active("A model").assumptions.append(guard)
    return found.rewrites


def in_own_order(x: Tensor, layer: Layer, place: int, order: Order) -> Tensor:
    """The columns of x in the order that a nested model, or a layer's centers, expect."""
    axis = graph_of(layer).ports[place].axis_of(len(order)) if own_store(layer) else "C"
    return _taken(x, cast(str, axis), order)


def by_argument_names(port: InputPort, x: Tensor) -> Tensor:
    """A tensor that a step made of a frame, with the columns that the port knows, in its order."""
    if not (found := names_of(x)):
        return x

    def wanted() -> tuple[Names, Names]:
        return port.columns, port.find_likely_columns()

    names, likely = now = wanted()
    active("A model").assumptions.append((wanted, now))
    places = places_of(names or likely, found, port.label, strict=bool(names))
    return _taken(x, x.axes[-1], places) if places else x


def _taken(x: Tensor, axis: str, order: Sequence[int]) -> Tensor:
    return ops.take(x, ops.constant(order, "Place", "int32"), axis).rename(Place=axis)


@dataclass
class _Propagation:
    """One pass that carries names from a graph's inputs to its outputs."""

    found: ColumnMap
    known: dict[WeightStore, ColumnMap]
    finds_names: bool
    """Whether inputs without names take those of the layers that they reach."""

    def through(self, graph: Graph, store: WeightStore) -> None:
        starts: Iterable[Node] = graph.inputs.values()
        given = {x: NodeColumns(self.found.columns[i], i) for i, x in enumerate(starts)}
        results: dict[Call, Sequence[NodeColumns]] = {}

        def flow(node: Node) -> NodeColumns:
            return _at(results[node.call], node.index) if node.call else given[node]

        for call, key in graph.calls.items():
            orders: dict[int, Order] = {}
            child, flows = store.children.get(key), list(map(flow, call.inputs))
            layer, results[call] = self._layer(call.layer, child, flows, orders.__setitem__)
            if orders or layer is not call.layer:
                self.found.rewrites[call] = layer, orders
        self.found.outputs = [
            NodeColumns(store.targets[i], is_sure=False) if i in store.targets else flow(node)
            for i, node in enumerate(members(graph.outputs))
        ]

    def _layer(
        self,
        layer: Layer,
        store: WeightStore | None,
        flows: Sequence[NodeColumns],
        reorder: Callable[[int, Order], None] | None,
    ) -> tuple[Layer, Sequence[NodeColumns]]:
        """The layer to run in its place, and the columns of its outputs."""
        if isinstance(layer, Recompute):
            inner, flows = self._layer(layer.layer, store, flows, reorder)
            return layer if inner is layer.layer else replace(layer, layer=inner), flows
        if isinstance(layer, Compose):
            keys, parts = name_layers(layer.layers), []
            for part in layer.layers:
                child = store and store.children.get(keys[id(part)])
                part, flows = self._layer(part, child, flows, None)
                parts.append(part)
            is_same = all(a is b for a, b in zip(parts, layer.layers))
            return layer if is_same else replace(layer, layers=tuple(parts)), flows
        if own := own_store(layer):
            return layer, self._model(store or own, flows, reorder)
        if isinstance(layer, Concat) and layer.axis == "C" and all(x.names for x in flows):
            names = tuple(name for x in flows for name in x.names)
            return layer, [NodeColumns(names, None, all(x.is_sure for x in flows))]
        if len(flows) != 1:
            return layer, ()
        if isinstance(layer, Standardize) and layer.columns:
            return self._standardize(layer, flows[0])
        if isinstance(init := getattr(layer, "init", None), fixed) and init.columns:
            self._arrange(flows[0], init.columns, f"The init of {type(layer).__name__}", 0, reorder)
        if isinstance(layer, _IN_PLACE):
            return layer, flows
        is_weightless = isinstance(layer, Preprocessor) or (store and not store.by_name())
        behind = NodeColumns(flows[0].names, is_sure=False, origin=_origin(flows[0]))
        return layer, [behind] if is_weightless else ()

    def _standardize(
        self, layer: Standardize, flow: NodeColumns
    ) -> tuple[Layer, Sequence[NodeColumns]]:
        own = layer.columns or ()
        names = self._meet(flow, own)
        if names != own and _is_reordering(names, own):
            return reordered(layer, names), [flow]
        if names and names != own and flow.is_sure and not are_places(names):
            self.found.conflicts.append(
                f"Standardize has the statistics of the columns {listing(own)}, but gets "
                f"{listing(names)}. Measure it on these, or on an array to go by place."
            )
        return layer, [flow._replace(names=names or own)]

    def _model(
        self,
        store: WeightStore,
        flows: Sequence[NodeColumns],
        reorder: Callable[[int, Order], None] | None,
    ) -> Sequence[NodeColumns]:
        ports = graph_of(store.layer).ports
        inner, sources = trace_columns(store, self.known), dict[int | None, int | None]()
        origins = sources.copy()
        for index, (port, flow, own) in enumerate(zip(ports, flows, inner.columns)):
            what = f"{port.label} of a nested model"
            if self._arrange(flow, own, what, index, None if port.reader else reorder):
                sources[index], origins[index] = flow.source, _origin(flow)
                if self.finds_names and flow.source is not None:
                    linked = self.found.linked[flow.source]
                    linked += [x for x in inner.linked[index] if x not in linked]
                if index in inner.likely and (origin := _origin(flow)) is not None:
                    self._note_likely(origin, inner.likely[index])
        return [
            x._replace(
                names=x.names or (flows[x.source].names if x.source is not None else ()),
                source=sources.get(x.source),
                origin=origins.get(_origin(x)),
            )
            for x in inner.outputs
        ]

    def _arrange(
        self,
        flow: NodeColumns,
        own: Names,
        what: str,
        index: int,
        reorder: Callable[[int, Order], None] | None,
    ) -> bool:
        """Bring columns into the order of weights that know `own`. Say if they are so already."""
        names = self._meet(flow, own)
        if not own or names == own:
            return True
        if _is_reordering(names, own) and reorder:
            reorder(index, tuple(map(names.index, own)))
        elif len(names) == len(own) and displaced(names, own):
            self.found.conflicts.append(
                f"{what} has the columns {listing(own)}, but gets {listing(names)}. List them in "
                "the same order."
            )
        return False

    def _note_likely(self, origin: int, names: Names) -> None:
        if self.finds_names and names:
            self.found.likely.setdefault(origin, names)

    def _meet(self, flow: NodeColumns, own: Names) -> Names:
        """The names that arrive at a layer which has `own`."""
        self.found.may_change = True
        if self.finds_names and flow.source is not None:
            columns = self.found.columns
            columns[flow.source] = columns[flow.source] or own
            return columns[flow.source]
        if flow.origin is not None:
            self._note_likely(flow.origin, own)
        return flow.names


def _origin(flow: NodeColumns) -> int | None:
    return flow.origin if flow.source is None else flow.source


def _at(flows: Sequence[NodeColumns], index: int) -> NodeColumns:
    return flows[index] if index < len(flows) else NodeColumns()


def _is_reordering(names: Names, own: Names) -> bool:
    return len(names) == len(own) and set(names) == set(own)
