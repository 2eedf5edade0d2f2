"""Following the names of columns through a model, to the layers that know them too.

An input's names are those of its `Input`, or of a `Standardize` or a nested model that it leads to.
If there are none, it learns those of the first frame that it is trained on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from netkiln import ops
from netkiln.data.frames import Names, are_places, displaced
from netkiln.layers.dropout import Dropout
from netkiln.layers.merging import Concat
from netkiln.layers.normalization import Norm
from netkiln.layers.standardize import Standardize
from netkiln.layers.values import Clip, L2Normalize, Rescale, StopGradient
from netkiln.module.composite import Compose, Recompute
from netkiln.module.layer import (
    Call,
    Layer,
    Node,
    Preprocessor,
    own_store,
)
from netkiln.module.naming import name_layers
from netkiln.module.store import Store
from netkiln.support.arguments import listing
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor

Order: TypeAlias = tuple[int, ...]
"""For each column that a layer expects, its place among those that it gets."""

_IN_PLACE = Standardize, Rescale, Clip, L2Normalize, StopGradient, Dropout, Norm


class Flow(NamedTuple):
    """What is known of the columns of a node."""

    names: Names = ()
    source: int | None = None
    """The input whose columns they still are."""
    is_sure: bool = True
    """False behind a layer that may have made other columns of them, as a `Lambda` may."""


@dataclass
class Survey:
    """The names in one model."""

    columns: list[Names]
    """Those of each input."""
    homes: list[list[tuple[Store, int]]]
    """For each input, the inputs that learn names with it: itself, and those that it leads to."""
    outputs: list[Flow] = field(default_factory=list)
    changes: dict[Call, tuple[Layer, dict[int, Order]]] = field(default_factory=dict)
    """The layer to run in place of a call's own, and how to reorder its inputs first."""
    conflicts: list[str] = field(default_factory=list)
    may_change: bool = False
    """Whether names that are yet to be learned could add to `changes`."""


def survey(store: Store, known: dict[Store, Survey] | None = None, model: Any = None) -> Survey:
    """That of a model on this store, by default its own. `known` has those of nested ones."""
    known = {} if known is None else known
    if store not in known:
        model = model or store.layer
        own = [
            (x.reader and x.reader.columns) or store.columns.get(x.name, ()) for x in model._ports
        ]
        found = Survey(own, [[(store, index)] for index in range(len(own))])
        _Walk(found, known, finds_names=True).through(model, store)
        # A model that several inputs share, as in a siamese pair, may get other names from each.
        uses = Counter(home for homes in found.homes for home in homes)
        found.homes = [[home for home in homes if uses[home] == 1] for homes in found.homes]
        found.changes, found.conflicts = {}, []
        _Walk(found, known, finds_names=False).through(model, store)
        known[store] = found
    return known[store]


def reordered(x: Tensor, axis: str, order: Order) -> Tensor:
    places = ops.constant(order, "Place", "int32")
    return ops.take(x, places, axis).rename(Place=axis)


@dataclass
class _Walk:
    found: Survey
    known: dict[Store, Survey]
    finds_names: bool
    """Whether inputs without names take those of the layers that they reach."""

    def through(self, model: Any, store: Store) -> None:
        given = {x: Flow(self.found.columns[i], i) for i, x in enumerate(model.inputs)}
        results: dict[Call, Sequence[Flow]] = {}

        def flow(node: Node) -> Flow:
            return _at(results[node.call], node.index) if node.call else given[node]

        for call in model._calls:
            orders: dict[int, Order] = {}
            child, flows = store.children.get(model._keys[call]), list(map(flow, call.inputs))
            layer, results[call] = self._layer(call.layer, child, flows, orders.__setitem__)
            if orders or layer is not call.layer:
                self.found.changes[call] = layer, orders
        self.found.outputs = [
            Flow(store.targets[i], is_sure=False) if i in store.targets else flow(node)
            for i, node in enumerate(members(model.outputs))
        ]

    def _layer(
        self,
        layer: Layer,
        store: Store | None,
        flows: Sequence[Flow],
        reorder: Callable[[int, Order], None] | None,
    ) -> tuple[Layer, Sequence[Flow]]:
        """The layer to run in its place, and the flows of its outputs."""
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
            return layer, [Flow(names, None, all(x.is_sure for x in flows))]
        if len(flows) != 1:
            return layer, ()
        if isinstance(layer, Standardize) and layer.columns:
            return self._standardize(layer, flows[0])
        if isinstance(layer, _IN_PLACE):
            return layer, flows
        is_weightless = isinstance(layer, Preprocessor) or (store and not store.by_name())
        return layer, [Flow(flows[0].names, is_sure=False)] if is_weightless else ()

    def _standardize(self, layer: Standardize, flow: Flow) -> tuple[Layer, Sequence[Flow]]:
        own = layer.columns or ()
        names = self._meet(flow, own)
        if names != own and _is_reordering(names, own):
            return layer._in_order(names), [flow]
        if names and names != own and flow.is_sure and not are_places(names):
            self.found.conflicts.append(
                f"Standardize has the statistics of the columns {listing(own)}, but gets "
                f"{listing(names)}. Measure it on these, or on an array to go by place."
            )
        return layer, [flow._replace(names=names or own)]

    def _model(
        self, store: Store, flows: Sequence[Flow], reorder: Callable[[int, Order], None] | None
    ) -> Sequence[Flow]:
        model: Any = store.layer
        inner, sources = survey(store, self.known), dict[int | None, int | None]()
        for index, (port, flow, own) in enumerate(zip(model._ports, flows, inner.columns)):
            names = self._meet(flow, own)
            if not own or names == own:
                sources[index] = flow.source
                if self.finds_names and flow.source is not None:
                    homes = self.found.homes[flow.source]
                    homes += [x for x in inner.homes[index] if x not in homes]
            elif _is_reordering(names, own) and reorder and not port.reader:
                reorder(index, tuple(map(names.index, own)))
            elif len(names) == len(own) and displaced(names, own):
                self.found.conflicts.append(
                    f"{port.label} of a nested model has the columns {listing(own)}, but gets "
                    f"{listing(names)}. List them in the same order."
                )
        return [
            x._replace(
                names=x.names or (flows[x.source].names if x.source is not None else ()),
                source=sources.get(x.source),
            )
            for x in inner.outputs
        ]

    def _meet(self, flow: Flow, own: Names) -> Names:
        """The names that arrive at a layer which has `own`."""
        self.found.may_change = True
        if self.finds_names and flow.source is not None:
            columns = self.found.columns
            columns[flow.source] = columns[flow.source] or own
            return columns[flow.source]
        return flow.names


def _at(flows: Sequence[Flow], index: int) -> Flow:
    return flows[index] if index < len(flows) else Flow()


def _is_reordering(names: Names, own: Names) -> bool:
    return len(names) == len(own) and set(names) == set(own)
