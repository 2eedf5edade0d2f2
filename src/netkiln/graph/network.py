"""A graph bound to a store of weights, and running it. `Model` is the public face of that."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from netkiln.data.axes import BATCH
from netkiln.data.rounding import Cancelling
from netkiln.errors import UsageError
from netkiln.graph.columns import in_own_order, rewrites_for, trace_columns
from netkiln.graph.generation import Generator
from netkiln.graph.graph import Graph, GraphLayer, graph_of
from netkiln.graph.inputs import input_tensor
from netkiln.graph.prediction import Predictor
from netkiln.graph.provenance import Provenance
from netkiln.graph.weights import Weights
from netkiln.ir.dtypes import FLOATS, itemsize
from netkiln.ir.sizes import symbol
from netkiln.layers.shaping import OUTER
from netkiln.module.composite import stores_within
from netkiln.module.imported_masks import as_imported
from netkiln.module.layer import Call, Context, LossKey, Node, Run, Scope, context_of
from netkiln.module.offsets import cancelling, has_magnitude_of
from netkiln.module.store import Key, WeightStore, is_abstract, is_private
from netkiln.module.watching import Watcher, batch_first
from netkiln.support.trees import map_members, members
from netkiln.tensor.core import Tensor, placeholder
from netkiln.tensor.trace import active, tracing
from netkiln.tensor.variables import Variable, Weight

M = TypeVar("M", bound="ModelBase")


@dataclass(eq=False)
class Network:
    """A graph with its weights. The `layer` of its store is the model that stands for it."""

    graph: Graph
    store: WeightStore
    output_types: Any
    training_outputs: Any
    """The outputs of a dry run in training mode, as tensors without values."""
    added_losses: dict[LossKey, Tensor]
    """Likewise, the losses that layers add in either mode."""
    by_row: bool
    """Whether every output has one row for each example."""
    cancelling: list[Cancelling]
    """What is subtracted from each input once it is rounded."""

    def __post_init__(self) -> None:
        self.ports = list(map(copy.copy, self.graph.ports))  # column names go with the store
        for index, port in enumerate(self.ports):
            port.find_columns = functools.partial(_columns, self.store, index)
            port.find_likely_columns = functools.partial(_likely_columns, self.store, index)
            port.cancelling = self.cancelling[index]
        self.variables = {name: x for name, (x, _) in self.store.by_name().items()}
        self.predictor = Predictor(self.infer, self.ports, self.by_row)
        self._watchers: dict[tuple[str, ...], Predictor] = {}
        self.provenance = Provenance(self.store, self.variables)

    @functools.cached_property
    def generator(self) -> Generator:
        return Generator(self.predictor)

    @staticmethod
    def build(graph: Graph, store: WeightStore, seed: int) -> Network:
        """Run in both modes, so that the layers ask for all of their weights, then draw those."""
        run = Run(training=True)
        for nested in stores_within(call.layer for call in graph.calls):
            run.adopt(nested)
        inputs = [placeholder(port.type) for port in graph.ports]
        with tracing() as trace:
            training_outputs = outputs = run_model(store, run, *inputs)
        cells = (x.cell for x, _ in store.by_name().values() if not isinstance(x, Weight))
        state = [node for cell in cells for node in trace.versions.get(cell, ())]
        cancelled = cancelling([x.node for x in inputs], [y.node for y in members(outputs)], state)
        other = Run(stores=run.stores)
        if run.asked_mode:
            outputs = dry_run(store, other)
        new = [x for _, x in store.walk() if not x.sealed]
        for x in new:
            x.sealed = True
        types = map_members(lambda y: y.type, outputs)
        added, by_row = run.losses | other.losses, _is_by_row(outputs)
        network = Network(graph, store, types, training_outputs, added, by_row, cancelled)
        fresh = {variable for x in new for variable, _ in x.declared.values()}
        if fresh and not is_abstract():
            network.initialize(seed, fresh)
        return network

    def initialize(self, seed: int, chosen: Collection[Variable]) -> None:
        """Draw the first values of some variables, each from a generator of its own."""
        declared = sorted(self.store.by_name().items(), key=lambda item: is_private(item[0]))
        Weights(self.variables).update(
            {
                name: init(np.random.default_rng([seed, index]), x.cell.shape)
                for index, (name, (x, init)) in enumerate(declared)
                if x in chosen
            }
        )

    def infer(self, *inputs: Tensor) -> Any:
        """The outputs in prediction mode. With `ports`, it is all that an export needs."""
        return map_members(as_imported, run_model(self.store, Run(), *inputs))

    def watcher(self, patterns: tuple[str, ...]) -> Predictor:
        """What predicts the outputs of the layers whose names fit the patterns."""

        def activations(*inputs: Tensor) -> dict[str, Tensor]:
            run = Run(hooks=[watcher := Watcher(patterns)])
            run_model(self.store, run, *inputs)
            return watcher.outputs(run.taps)

        if patterns not in self._watchers:
            with tracing():
                by_row = _is_by_row(activations(*(placeholder(x.type) for x in self.ports)))
            self._watchers[patterns] = Predictor(activations, self.ports, by_row)
        return self._watchers[patterns]


class ModelBase(GraphLayer):
    """A network as a layer. Cutting and loading make these, and `Model` adds the user's methods."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self, graph: Graph, name: str | None, seed: int, given: dict[Key, WeightStore]
    ) -> None:
        super().__init__(name=name)
        self.inputs, self.outputs = tuple(graph.inputs.values()), graph.outputs
        self.dtype = graph.dtype
        self._graph, self._store = graph, WeightStore(self, graph.dtype, children=given)
        self._network = Network.build(graph, self._store, seed)

    def _bind(self, store: WeightStore) -> Self:
        store.layer = self
        self._store, self._network = store, replace(self._network, store=store)
        return self

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        graph, context = self._graph, context_of(scope)
        if len(inputs) != len(graph.inputs):
            wanted = ", ".join(graph.inputs)
            raise UsageError(f"The model takes the inputs ({wanted}), but got {len(inputs)}.")
        # Further axes are repeated over, so layers that pick axes by default must not see them.
        own = {"C", *(axis for port in graph.ports for axis in port.type.axes)}
        hidden = {axis: axis + OUTER for x in inputs for axis in x.axes if axis not in own}
        shown = {new: old for old, new in hidden.items()}
        is_inner, unrounded = context.run.keeps_digits, self._unrounded(context.run, inputs)
        given: dict[Node, Tensor] = {
            node: _renamed(input_tensor(port, x, scope.dtype, node in unrounded), hidden)
            for node, port, x in zip(graph.inputs.values(), graph.ports, inputs)
        }
        if unrounded:
            context.run.keeps_digits = True
        results: dict[Call, list[Tensor]] = {}
        taps = active("A model").taps
        earlier = len(taps)

        def value(node: Node, user: Call | None = None) -> Tensor:
            x = results[node.call][node.index] if node.call else given[node]
            if node in unrounded and (user or is_inner):
                return x
            is_widened = x.dtype == "float64" != node.type.dtype
            is_widened = is_widened and (
                node in graph.wide or node.call in graph.widened or _follows(node, unrounded)
            )
            is_rounded = is_widened and (user, node) not in graph.wide_uses
            return x.astype(scope.dtype) if is_rounded and node.call not in graph.restoring else x

        rewrites = rewrites_for(graph, context.store)
        for call, key in graph.calls.items():
            layer, orders = rewrites.get(call, (call.layer, {}))
            operands = [value(node, call) for node in call.inputs]
            for place, order in orders.items():
                operands[place] = in_own_order(operands[place], layer, place, order)
            child = context.child(key, layer)
            if call in graph.restoring:  # it runs as in a float64 model
                child.store = replace(child.store, dtype="float64")
                operands = [x.astype("float64") if x.dtype in FLOATS else x for x in operands]
            results[call] = members(child.apply(layer, *operands))
            if large := [x.node for node, x in zip(call.inputs, operands) if node in unrounded]:
                later = (node for user in graph.calls for node in user.inputs)
                for node in (x for x in (*later, *members(graph.outputs)) if x.call is call):
                    if has_magnitude_of(large, results[call][node.index].node):
                        unrounded.add(node)
        taps[earlier:] = [tap.changed(lambda x: _renamed(x, shown)) for tap in taps[earlier:]]
        return map_members(lambda node: batch_first(_renamed(value(node), shown)), graph.outputs)

    def _unrounded(self, run: Run, inputs: Sequence[Tensor]) -> set[Node]:
        """The inputs that come with more digits than float32 has, and whose differences count."""
        network = vars(self).get("_network")  # there is none while it is built
        return {
            node
            for index, (node, x) in enumerate(zip(self._graph.inputs.values(), inputs))
            if itemsize(x.dtype) >= (8 if x.dtype in FLOATS else 4) and node.type.dtype != "float64"
            if run.keeps_digits or (network and network.cancelling[index].takes_digits)
        }


def network_of(model: ModelBase) -> Network:
    return model._network  # noqa: SLF001


def model_of(
    cls: type[M], graph: Graph, name: str | None, seed: int, given: dict[Key, WeightStore]
) -> M:
    """A model of a graph, whose layers take the stores `given` by name, or else get new weights.

    As in unpickling, the constructor of `cls` is passed by: a subclass's may take anything.
    """
    model = cls.__new__(cls)
    ModelBase.__init__(model, graph, name, seed, given)
    return model


def on_store(model: M, store: WeightStore) -> M:
    """A new model of the same class, graph and attributes, on other weights."""
    twin = type(model).__new__(type(model))
    vars(twin).update(vars(model))
    return rebind(twin, store)


def rebind(model: M, store: WeightStore) -> M:
    """Put a model that no user has seen yet on other weights."""
    return model._bind(store)  # noqa: SLF001


def run_model(store: WeightStore, run: Run, *inputs: Tensor) -> Any:
    """One pass through the model that a store belongs to. A subclass may override its `forward`."""
    taps = active("A model").taps
    earlier = len(taps)
    outputs = store.layer.forward(Scope(Context(store, run)), *inputs)
    run.taps, taps[earlier:] = taps[earlier:], []
    return outputs


def dry_run(store: WeightStore, run: Run) -> Any:
    """A pass on tensors without values."""
    with tracing():
        return run_model(store, run, *(placeholder(x.type) for x in graph_of(store.layer).ports))


def _columns(store: WeightStore, index: int) -> tuple[Any, ...]:
    return trace_columns(store).columns[index]


def _likely_columns(store: WeightStore, index: int) -> tuple[Any, ...]:
    found = trace_columns(store)
    return () if found.columns[index] else found.likely.get(index, ())


def _follows(node: Node, nodes: Collection[Node]) -> bool:
    """Whether it is one of these, or the result of a layer on one."""
    return node in nodes or bool(node.call and any(x in nodes for x in node.call.inputs))


def _renamed(x: Tensor, names: Mapping[str, str]) -> Tensor:
    present = {old: new for old, new in names.items() if old in x.axes}
    return x.rename(**present) if present else x


def _is_by_row(outputs: Any) -> bool:
    return all(y.extents.get(BATCH) == symbol(BATCH) for y in members(outputs))
