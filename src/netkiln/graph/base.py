"""The inner half of a model: its calls, the store of its weights, and running them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from netkiln.data.axes import BATCH
from netkiln.data.frames import Names
from netkiln.data.ports import in_order
from netkiln.errors import UsageError
from netkiln.graph.columns import reordered, survey
from netkiln.graph.inputs import Input, input_tensor, port_of
from netkiln.graph.precision import wide_uses
from netkiln.graph.prediction import Predictor
from netkiln.graph.weights import Weights
from netkiln.graph.wiring import calls_between, name_inputs
from netkiln.ir.dtypes import FLOATS, dtype_name
from netkiln.ir.sizes import symbol
from netkiln.layers.shaping import OUTER
from netkiln.module.composite import stores_within
from netkiln.module.layer import (
    BoundLayer,
    Call,
    Context,
    Node,
    Run,
    Scope,
    connect,
    context_of,
    inside_forward,
    unwrapped,
)
from netkiln.module.naming import name_layers
from netkiln.module.store import Key, Store, is_abstract, is_private
from netkiln.support.trees import map_members, members
from netkiln.tensor.core import Tensor, placeholder
from netkiln.tensor.trace import active, tracing
from netkiln.tensor.variables import Variable


class Graph(BoundLayer):
    """Layers wired together, as one layer. `_wire` and then `_build` make one.

    Cutting, saving and drawing work on this, and `Model` offers them to users.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def _wire(self, inputs: Any, outputs: Any, dtype: Any, name: str | None) -> None:
        super().__init__(name=name)
        self.inputs: tuple[Input, ...] = tuple(_all_of(Input, "inputs", inputs))
        self.outputs = map_members(lambda node: node, outputs)
        self._calls = calls_between(self.inputs, _all_of(Node, "outputs", outputs))
        keys = name_layers(call.layer for call in self._calls)
        self._keys = {call: keys[id(call.layer)] for call in self._calls}
        found = [x.dtype for x in self.inputs] + [store.dtype for store in self._nested_stores()]
        self.dtype = dtype_name(dtype or ("float64" if "float64" in found else "float32"))
        if self.dtype not in FLOATS:
            raise UsageError(f"The dtype of a model is float32 or float64, not {self.dtype}.")
        names = inputs if isinstance(inputs, Mapping) else name_inputs(self.inputs)
        self._wide_uses = wide_uses(self._calls)
        self._wide = {node for _, node in self._wide_uses}
        self._ports = [
            port_of(k, x, self.dtype, x in self._wide) for k, x in zip(names, self.inputs)
        ]

    def _nested_stores(self) -> list[Store]:
        return stores_within(call.layer for call in self._calls)

    def _build(self, given: dict[Key, Store], seed: int) -> None:
        """Run in both modes, so that the layers ask for all of their weights, then draw those."""
        self._store, run = Store(self, self.dtype, children=given), Run(training=True)
        for store in self._nested_stores():
            run.adopt(store)
        self._training_outputs = outputs = self._dry_run(run)
        if run.asked_mode:
            outputs = self._dry_run(Run(stores=run.stores))
        self._output_types = map_members(lambda y: y.type, outputs)
        self._by_row = all(y.extents.get(BATCH) == symbol(BATCH) for y in members(outputs))
        new = [store for _, store in self._store.walk() if not store.sealed]
        for store in new:
            store.sealed = True
        self._attach(self._store)
        fresh = {x for store in new for x, _ in store.declared.values()}
        if fresh and not is_abstract():
            self._draw(seed, fresh)

    def _attach(self, store: Store) -> None:
        self._store, store.layer = store, self
        self._ports = list(map(copy.copy, self._ports))  # a copy of a model has names of its own
        for index, port in enumerate(self._ports):
            port.find_columns = functools.partial(_columns, store, index)
        self._variables = {name: x for name, (x, _) in store.by_name().items()}
        self._predictor = Predictor(self._infer, self._ports, self._by_row)

    def _dry_run(self, run: Run) -> Any:
        with tracing():
            return self._run(run, *(placeholder(port.type) for port in self._ports))

    def _run(self, run: Run, *inputs: Tensor) -> Any:
        return self.forward(Scope(Context(self._store, run)), *inputs)

    def _infer(self, *inputs: Tensor) -> Any:
        return self._run(Run(), *inputs)

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        ports = self._ports
        if len(inputs) != len(ports):
            wanted = ", ".join(port.name for port in ports)
            raise UsageError(f"The model takes the inputs ({wanted}), but got {len(inputs)}.")
        # Further axes are repeated over, so layers that pick axes by default must not see them.
        own = {"C", *(axis for port in ports for axis in port.type.axes)}
        hidden = {axis: axis + OUTER for x in inputs for axis in x.axes if axis not in own}
        shown = {new: old for old, new in hidden.items()}
        given: dict[Node, Tensor] = {
            node: _renamed(input_tensor(port, x, scope.dtype), hidden)
            for node, port, x in zip(self.inputs, ports, inputs)
        }
        results: dict[Call, list[Tensor]] = {}

        def value(node: Node, user: Call | None = None) -> Tensor:
            x = results[node.call][node.index] if node.call else given[node]
            is_widened = x.dtype == "float64" != node.type.dtype and node in self._wide
            return (
                x.astype(scope.dtype) if is_widened and (user, node) not in self._wide_uses else x
            )

        changes = self._changes(context_of(scope).store)
        for call in self._calls:
            layer, orders = changes.get(call, (call.layer, {}))
            operands = [value(node, call) for node in call.inputs]
            for place, order in orders.items():
                axis = unwrapped(layer)._ports[place].axis_of(len(order))
                operands[place] = reordered(operands[place], axis, order)
            results[call] = members(
                context_of(scope).child(self._keys[call], layer).apply(layer, *operands)
            )
        return map_members(lambda node: _batch_first(_renamed(value(node), shown)), self.outputs)

    def _changes(self, store: Store) -> Mapping[Call, Any]:
        """What the names of columns ask for. Steps are traced again if training changes that."""
        if not (found := survey(store, model=self)).may_change:
            return {}
        assumption = lambda: survey(store, model=self).changes, found.changes
        active("A model").assumptions.append(assumption)
        return found.changes

    def _check_names(self) -> None:
        for conflict in survey(self._store).conflicts:
            raise UsageError(conflict)

    def _check_order(self, nodes: Sequence[Any]) -> None:
        for port, x in zip(self._ports, nodes):
            if port.reader and isinstance(x, Input) and x._reader:
                port.reader.check_order(x._reader, port.label)

    def __call__(self, *inputs: Any, training: bool = False) -> Any:
        """Apply the model to nodes, in a graph, or to tensors, in a compiled step."""
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            inputs = tuple(in_order(inputs[0], [port.name for port in self._ports], "input"))
        values = members(inputs[0]) if len(inputs) == 1 else inputs
        if not all(isinstance(x, Tensor) for x in values):
            self._check_order(values)
            return connect(self, values)
        if inside_forward.get():
            raise UsageError(
                'Inside a layer, call a model as scope.layer("name", model)(x), so that its '
                "weights are trained and saved with the rest."
            )
        return self._run(Run(training), *values)

    def __repr__(self) -> str:
        types = ", ".join(repr(port.type) for port in self._ports)
        return f"{type(self).__name__}({types} -> {self._output_types})"

    def _on(self, store: Store) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._attach(store)
        return twin

    def _draw(self, seed: int, chosen: set[Variable]) -> None:
        declared = sorted(self._store.by_name().items(), key=lambda item: is_private(item[0]))
        Weights(self._variables).update(
            {
                name: init(np.random.default_rng([seed, index]), x.cell.shape)
                for index, (name, (x, init)) in enumerate(declared)
                if x in chosen
            }
        )


def _columns(store: Store, index: int) -> Names:
    return survey(store).columns[index]


def _all_of(kind: type, what: str, given: Any) -> list[Any]:
    parts = members(given)
    if not parts or not all(isinstance(part, kind) for part in parts):
        raise UsageError(
            f"The {what} of a model are an nk.{kind.__name__}, or a list or dict of them, but got "
            f"{given!r}."
        )
    return parts


def _renamed(x: Tensor, names: Mapping[str, str]) -> Tensor:
    present = {old: new for old, new in names.items() if old in x.axes}
    return x.rename(**present) if present else x


def _batch_first(x: Tensor) -> Tensor:
    return x.transpose(BATCH, ...) if BATCH in x.axes else x
