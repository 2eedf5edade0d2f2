"""`Model` and `Sequential`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, cast

from netkiln.errors import UsageError
from netkiln.graph import blueprint, seen
from netkiln.graph.base import Graph
from netkiln.graph.cutting import cut, visible_layers
from netkiln.graph.drawing import draw
from netkiln.graph.hints import MigrationHints
from netkiln.graph.inputs import Input
from netkiln.graph.prediction import BATCH_SIZE
from netkiln.graph.transfer import Transfer, load_by_name, move_toward
from netkiln.graph.weights import Weights
from netkiln.jit.explanation import Explanation
from netkiln.jit.step import checked_seed, release_steps_on
from netkiln.module.layer import (
    Layer,
    Node,
    Run,
    checked_layer,
    connect,
)
from netkiln.module.naming import name_layers
from netkiln.support.arguments import Choices, matching
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable


class Model(MigrationHints, Graph):
    """The layers between `inputs` and `outputs` (each a node, list or dict), with their weights.

    `seed` fixes the first weights. `dtype` is float32, unless an input or a nested model is
    float64. As a layer of another model, a model shares its weights with it.
    """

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
        self._check_names()

    def predict(self, x: Any, *, batch_size: int | None = BATCH_SIZE) -> Any:
        """The outputs for an array, or for a dict or list of them. One bare example is allowed.

        In place of an array stands `nk.Masked`, or a list of sequences, for which each output that
        has a variable axis is a list too. It works through 256 examples at a time, fewer if memory
        is short, and all at once if they affect each other. `batch_size` sets that, and None is
        all. Any number of threads may call it at once.
        """
        return self._predictor.predict(x, batch_size)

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
        return draw(self)

    @property
    def layers(self) -> Mapping[str, Layer]:
        """The layers by name, in running order."""
        return MappingProxyType(Choices("layer", visible_layers(self, self._store)))

    def cut(self, name: str) -> Model:
        """The model up to a layer, on the same weights, and with just the inputs that it needs.

        A name such as "encoder.dense" reaches into a nested model or a `Compose`. A layer that is
        used several times is cut at its first use.
        """
        return cut(self, name, Model)

    @property
    def weights(self) -> Weights:
        """Weights and state as arrays, by `<layer>.<weight>`. Assign to a key to set it."""
        return Weights(self._variables, self)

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

    def __reduce__(self) -> tuple[Any, ...]:
        added = {key: x for key, x in vars(self).items() if key not in _own_attributes()}
        return *blueprint.pickled(self), added or None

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
        """Draw all weights anew, as a model built with this seed has them, and forget all data."""
        self._draw(checked_seed(seed), set(self._variables.values()))
        seen.forget(self)

    def move_toward(self, source: Model, rate: float | Tensor) -> None:
        """Set each weight to (1 - rate) * its own + rate * the source's, in or outside a step.

        Frozen weights and state move too, and state that is not a float is copied.
        """
        if not isinstance(source, Model):
            raise UsageError(f"move_toward takes a model, but got {source!r}.")
        seen.check_alike(self, source)
        move_toward(self._variables, source._variables, rate)
        seen.inherit(self, source, list(self._variables), is_blend=True)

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
        origin = source._owner if isinstance(source, Weights) else source
        if not isinstance(origin, Model):
            return load_by_name(self._variables, cast(Mapping[str, Any], source), strict)
        seen.check_alike(self, origin)
        found = source._variables if isinstance(source, Model) else source
        transfer = load_by_name(self._variables, found, strict)
        seen.inherit(self, origin, transfer.loaded)
        return transfer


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
            if isinstance(layer, Graph):
                layer._check_order(members(outputs))
            outputs = connect(layer, members(outputs), key if isinstance(key, str) else "")
        super().__init__(inputs, outputs, seed=seed, dtype=dtype, name=name)


@functools.cache
def _own_attributes() -> set[str]:
    """All others were added by a user or a subclass."""
    x = Input()
    return {*vars(Model(x, x)), *vars(Model), *vars(Graph)}
