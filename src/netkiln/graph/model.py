"""`Model` and `Sequential`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from netkiln.arguments import Choices, matching
from netkiln.errors import UsageError
from netkiln.graph import blueprint
from netkiln.graph.habits import Signposts
from netkiln.graph.inputs import Input, Port, in_order
from netkiln.graph.prediction import BATCH_SIZE, Predictor
from netkiln.graph.transfer import Transfer, load_by_name, move_toward
from netkiln.graph.weights import Weights
from netkiln.graph.wiring import calls_between, name_inputs
from netkiln.ir.graph import FLOATS
from netkiln.ir.sizes import symbol
from netkiln.layers.base import Layer, Run, Scope, checked_layer, connect, inside_forward
from netkiln.layers.composite import stores_within
from netkiln.layers.naming import name_layers
from netkiln.layers.node import Call, Node
from netkiln.layers.shaping import OUTER
from netkiln.layers.store import Key, Store, is_hollow
from netkiln.tensor.core import Tensor, placeholder
from netkiln.tensor.explanation import Explanation
from netkiln.tensor.step import checked_seed, release_steps_on
from netkiln.tensor.trace import tracing
from netkiln.tensor.trees import map_members, members
from netkiln.tensor.types import BATCH, dtype_name
from netkiln.tensor.variables import Variable


class Model(Signposts, Layer):
    """The layers between `inputs` and `outputs` (each a node, list or dict), with their weights.

    `seed` fixes the first weights. `dtype` is float32, unless an input or a nested model is
    float64. As a layer of another model, a model shares its weights with it.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        inputs: Input | Sequence[Input] | Mapping[str, Input],
        outputs: Node | Sequence[Node] | Mapping[str, Node],
        *,
        seed: int | None = None,
        dtype: Any = None,
        name: str | None = None,
    ) -> None:
        self._wire(inputs, outputs, dtype, name)
        self._build({}, checked_seed(seed))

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
        self._ports = [Port(name, x, self.dtype) for name, x in zip(names, self.inputs)]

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
        if not is_hollow():
            self._draw(seed, {x for store in new for x, _ in store.declared.values()})

    def _attach(self, store: Store) -> None:
        self._store, store.layer = store, self
        self._variables = {name: x for name, (x, _) in store.by_name().items()}
        self._predictor = Predictor(self._infer, self._ports, self._by_row)

    def _dry_run(self, run: Run) -> Any:
        with tracing():
            return self._run(run, *(placeholder(port.type) for port in self._ports))

    def _run(self, run: Run, *inputs: Tensor) -> Any:
        return self.forward(Scope(self._store, run), *inputs)

    def _infer(self, *inputs: Tensor) -> Any:
        return self._run(Run(), *inputs)

    def _own_store(self) -> Store:
        return self._store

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
            node: _renamed(port.tensor(x, scope.dtype), hidden)
            for node, port, x in zip(self.inputs, ports, inputs)
        }
        results: dict[Call, list[Tensor]] = {}

        def value(node: Node) -> Tensor:
            return results[node.call][node.index] if node.call else given[node]

        for call in self._calls:
            inner = scope._child(self._keys[call], call.layer)
            results[call] = members(inner._apply(call.layer, *map(value, call.inputs)))
        return map_members(lambda node: _batch_first(_renamed(value(node), shown)), self.outputs)

    def __call__(self, *inputs: Any, training: bool = False) -> Any:
        """Apply the model to nodes, in a graph, or to tensors, in a compiled step."""
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            inputs = tuple(in_order(inputs[0], [port.name for port in self._ports], "input"))
        values = members(inputs[0]) if len(inputs) == 1 else inputs
        if not all(isinstance(x, Tensor) for x in values):
            for port, x in zip(self._ports, values):
                if port.reader and isinstance(x, Input) and x._reader:
                    port.reader.check_order(x._reader, port.label)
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

    def predict(self, x: Any, *, batch_size: int | None = BATCH_SIZE) -> Any:
        """The outputs for an array, or for a dict or list of them. One bare example is allowed.

        In place of an array stands `nk.Masked`, or a list of sequences, for which each output that
        has a variable axis is a list too. It works through `batch_size` examples at a time, or
        through all at once for None. Any number of threads may call it at once.
        """
        return self._predictor(x, batch_size)

    def warmup(
        self,
        batch_sizes: int | Iterable[int] = 1,
        *,
        masked: bool = False,
        **sizes: int | Iterable[int],
    ) -> None:
        """Compile `predict` ahead for all combinations of sizes: `warmup([1, 32], T=[50, 100])`.

        `masked` prepares for lists of sequences and right-padded `nk.Masked`, in place of arrays.
        """
        self._predictor.warmup(batch_sizes, sizes, masked)

    def release(self) -> None:
        """Free the code and workspaces of `predict`, and of all trainers and steps on its weights.

        Weights and optimizer state stay. The rest comes back when it is next needed.
        """
        self._predictor.release()
        release_steps_on({x.cell for x in self._variables.values()})

    def explain(self, x: Any) -> Explanation:
        """The kernels that predicting this batch runs, with the time in each."""
        return self._predictor.explain(x)

    def summary(self, **sizes: int) -> str:
        """A table of the layers in running order, with their output types, weights and FLOPs.

        FLOPs are those of predicting one example, whose variable axes have the size 100 unless it
        is given: `summary(T=500)`. A notebook shows the table as HTML.
        """
        from netkiln.graph.summary import summary  # rich is slow to import

        run = Run()
        outputs = members(self._dry_run(run))
        return summary(self._ports, run.visits, outputs, sizes)

    def draw(self) -> Any:
        """The graph as a `graphviz.Digraph`. A notebook shows it, and `render` writes a file."""
        from netkiln.graph.drawing import draw

        return draw(self)

    @property
    def layers(self) -> Mapping[str, Layer]:
        """The layers by name, in running order."""
        from netkiln.graph.cutting import visible_layers

        return MappingProxyType(Choices("layer", visible_layers(self, self._store)))

    def cut(self, name: str) -> Model:
        """The model up to a layer, on the same weights, and with just the inputs that it needs.

        A name such as "encoder.dense" reaches into a nested model or a `Compose`. A layer that is
        used several times is cut at its first use.
        """
        from netkiln.graph.cutting import cut

        return cut(self, name)

    @property
    def weights(self) -> Weights:
        """Weights and state as arrays, by `<layer>.<weight>`. Assign to a key to set it."""
        return Weights(self._variables)

    @property
    def variables(self) -> Mapping[str, Variable]:
        """Weights and state as tensors, for use inside a compiled step."""
        return MappingProxyType(self._variables)

    def freeze(self, pattern: str = "*") -> None:
        """Keep optimizers off the weights, or layers, whose names fit a pattern such as "conv*".

        Running statistics that fit it stay as they are too.
        """
        self._set_frozen(pattern, True)

    def unfreeze(self, pattern: str = "*") -> None:
        """Undo `freeze` for the weights that fit a pattern."""
        self._set_frozen(pattern, False)

    def _set_frozen(self, pattern: str, frozen: bool) -> None:
        for name in matching(pattern, self._variables):
            self._variables[name].frozen = frozen

    def copy(self) -> Self:
        """The same model on weights of its own, with the same values."""
        return self._on(self._store.copy())

    def _on(self, store: Store) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._attach(store)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return blueprint.pickled(self)

    def _saved(self) -> tuple[type, dict[str, Any]]:
        if type(self).forward is not Model.forward:
            raise UsageError(
                f"Cannot save {type(self).__name__}: it overrides forward, and a file holds only a "
                "model's graph. Move that code into an nk.Layer."
            )
        return Sequential if isinstance(self, Sequential) else Model, blueprint.blueprint(self)

    @classmethod
    def _from_saved(cls, **fields: Any) -> Self:
        return blueprint.built(cls, **fields)

    def reset(self, seed: int | None = None) -> None:
        """Draw all weights anew, as a model built with this seed has them."""
        self._draw(checked_seed(seed), set(self._variables.values()))

    def _draw(self, seed: int, chosen: set[Variable]) -> None:
        self.weights.update(
            {
                name: init(np.random.default_rng([seed, index]), x.cell.shape)
                for index, (name, (x, init)) in enumerate(self._store.by_name().items())
                if x in chosen
            }
        )

    def move_toward(self, source: Model, rate: float | Tensor) -> None:
        """Set each weight to (1 - rate) * its own + rate * the source's, in or outside a step.

        Frozen weights and state move too, and state that is not a float is copied.
        """
        if not isinstance(source, Model):
            raise UsageError(f"move_toward takes a model, but got {source!r}.")
        move_toward(self._variables, source._variables, rate)

    def load_weights(self, source: Model | Mapping[str, Any], *, strict: bool = False) -> Transfer:
        """Copy the weights of a model, or a dict of arrays, whose names and shapes fit.

        The result lists the names `loaded`, and gives the reason for each one `skipped`. It is an
        error if nothing fits, or with `strict` if anything is skipped. An error changes nothing.
        """
        if not isinstance(source, Model | Mapping):
            raise UsageError(
                f"load_weights takes a model or a dict of arrays, but got {source!r}. Open a file "
                "with nk.load first."
            )
        found = source._variables if isinstance(source, Model) else source
        return load_by_name(self._variables, found, strict)


class Sequential(Model):
    """A model that applies its layers in order, to an `Input` or to another model's outputs."""

    def __init__(
        self,
        *layers: Input | Layer,
        seed: int | None = None,
        dtype: Any = None,
        name: str | None = None,
    ) -> None:
        first = layers[0] if layers else None
        if not isinstance(first, Input | Model):
            raise UsageError(
                "Sequential takes an nk.Input or a model, then the layers, each as an argument of "
                f"its own. It got {first!r} first."
            )
        chain = [checked_layer(layer) for layer in layers[isinstance(first, Input) :]]
        inputs: Any = [first]
        if isinstance(first, Model):
            inputs = {port.name: node for port, node in zip(first._ports, first.inputs)}
        keys = name_layers(chain)
        outputs: Any = inputs if chain else first
        for layer in chain:
            key = keys[id(layer)]
            outputs = connect(layer, members(outputs), key if isinstance(key, str) else "")
        super().__init__(inputs, outputs, seed=seed, dtype=dtype, name=name)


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
