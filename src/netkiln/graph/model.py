"""`Model` and `Sequential`, and the answers to what users of Keras and PyTorch ask of them."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from netkiln.data.ports import in_order
from netkiln.errors import UsageError
from netkiln.graph import blueprint
from netkiln.graph.classes import classes_of, set_classes
from netkiln.graph.columns import by_argument_names
from netkiln.graph.cutting import back, front, visible_layers
from netkiln.graph.display import draw, summary
from netkiln.graph.graph import Graph, graph_of
from netkiln.graph.inputs import Input
from netkiln.graph.network import ModelBase, dry_run, network_of, on_store, run_model
from netkiln.graph.prediction import BATCH_SIZE
from netkiln.graph.state_dicts import load_arrays
from netkiln.graph.weights import Transfer, Weights, load_by_name, model_behind, move_toward
from netkiln.jit.step import Explanation, checked_seed, release_steps_on
from netkiln.module.composite import name_layers
from netkiln.module.layer import (
    Layer,
    Node,
    Run,
    checked_layer,
    checked_names,
    connect,
    inside_forward,
)
from netkiln.module.watching import Watcher
from netkiln.support.arguments import Choices, matching
from netkiln.support.attributes import Guarded, NoSuchAttribute
from netkiln.support.disk import PathLike, checked_path
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor, fill_masked
from netkiln.tensor.taps import dropped_losses
from netkiln.tensor.trace import is_tracing
from netkiln.tensor.variables import Variable

_WAYS = {
    "compile fit evaluate train_on_batch": "An nk.Trainer(model, loss) trains and scores it",
    "loss optimizer metrics": "Give it to a trainer: nk.Trainer(model, loss, optimizer)",
    "rate lr learning_rate": "The learning rate is the trainer's: trainer.rate = 1e-4",
    "stop_training": "Write trainer.stop()",
    "seed": "model.reset(seed) draws its weights anew",
    "add append": "Give all layers at once, or go on from it: nk.Sequential(model, layer)",
    "save save_weights": "Write nk.save(model, path)",
    "parameters named_parameters state_dict get_weights": "model.weights has them by name",
    "load_state_dict set_weights": "model.load_weights takes a dict of arrays by name",
    "train eval training": "It has no mode: a trainer runs it as in training, and predict does not",
    "predict_proba": "For probabilities, write nk.Sequential(model, nk.Softmax()).predict(x)",
    "register_forward_hook register_full_backward_hook": "Write model.activations(x)",
    "losses add_loss": "A layer calls scope.add_loss, and model.with_losses(x) gives those",
    "get_layer": "model.layers has them by name, and model.cut(name) is the model up to one",
    "trainable requires_grad requires_grad_ frozen": "Write model.freeze() or model.unfreeze()",
    "to cuda cpu device engine": "nk.settings chooses the engine and the device",
}
_REBUILD = "A model is fixed once it is built. Build another, which can load_weights from this one"


class MigrationHints(Guarded):
    """The base of a model that answers those names with the way that works."""

    _elsewhere, _takes_notes = _WAYS, True
    _fixed: ClassVar = {
        "name dtype inputs outputs layers": _REBUILD,
        "weights variables": "Write model.weights[name] = array, or model.load_weights(source)",
    }

    if not TYPE_CHECKING:  # a type checker would take any name for an attribute

        def __getattr__(self, name):
            if name in self._elsewhere:
                raise NoSuchAttribute(f"A model has no {name!r}. {self._elsewhere[name]}.")
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            if name in ("trainable", "requires_grad"):  # in a subclass too it would freeze nothing
                getattr(self, name)
            is_plain = type(self).__module__.startswith("netkiln.")
            if is_plain and isinstance(value, Layer) and name[0] != "_" and name not in self._fixed:
                raise NoSuchAttribute(f"The layer {name!r} would never run. {_REBUILD}.")
            super().__setattr__(name, value)


class Model(MigrationHints, ModelBase):
    """The layers between inputs and outputs, with their weights.

    As a layer of another model, a model shares its weights with it.

    Args:
        inputs, outputs: Each a node, or a list or dict of them.
        seed: Fixes the first weights. None draws one.
        dtype: That of the weights. None is float32, unless an input or a nested model is float64.

    >>> x = nk.Input(C=4)
    >>> model = nk.Model(x, nk.Add()(x, nk.Dense(4)(x)), seed=0)
    >>> list(model.weights), model.predict(np.ones((5, 4))).shape
    (['dense.kernel', 'dense.bias'], (5, 4))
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
        super().__init__(Graph.between(inputs, outputs, dtype), name, checked_seed(seed), {})
        self._network.provenance.check_columns()

    def __call__(self, *inputs: Any, training: bool = False) -> Any:
        """Apply the model to nodes, in a graph, or to tensors, in a compiled step."""
        values = self._in_order(inputs)
        if not all(isinstance(x, Tensor) for x in values):
            self._graph.check_order(values)
            return connect(self, values)
        return self._without_losses(Run(training), values)

    def with_losses(self, *inputs: Any, training: bool = False) -> tuple[Any, dict[str, Tensor]]:
        """In a step of your own: the outputs, and the mean of each loss that a layer adds, by name.

        Args:
            *inputs, training: Tensors, and the mode, as for calling the model.
        """
        values, run, added = self._in_order(inputs), Run(training), dict[str, Tensor]()
        if not all(isinstance(x, Tensor) for x in values):
            raise UsageError(
                "with_losses works on tensors, inside a compiled step. For arrays use "
                "trainer.evaluate."
            )
        outputs = self._run(run, values)
        for (name, _), x in run.losses.items():
            added[name] = fill_masked(x.mean()) + added.get(name, 0)
        return outputs, added

    def activations(
        self,
        x: Any,
        layers: str | Iterable[str] = "*",
        *,
        batch_size: int | None = BATCH_SIZE,
        training: bool = False,
    ) -> dict[str, Any]:
        """The output of each layer by its name in `summary`, from one compiled call.

        Inside a step it takes and gives tensors, for any of which `nk.grad` gives the gradient.

        Args:
            x, batch_size: As for `predict`.
            layers: Names, or patterns such as "conv*".
            training: Inside a step, whether the model runs as in training.

        >>> model = nk.Sequential(nk.Input(C=4), nk.Dense(8), nk.ReLU(), nk.Dense(2))
        >>> {name: x.shape for name, x in model.activations(np.ones((5, 4))).items()}
        {'dense': (5, 8), 'relu': (5, 8), 'dense_1': (5, 2)}
        """
        patterns = checked_names("layers", layers)
        if is_tracing() and all(isinstance(part, Tensor) for part in members(x)):
            run = Run(training, hooks=[watcher := Watcher(patterns)])
            self._without_losses(run, self._in_order([x]))
            return watcher.outputs(run.taps)
        if training:
            raise UsageError("On arrays a model runs as in predict. training= is for a step.")
        return cast(dict[str, Any], self._network.watcher(patterns).predict(x, batch_size))

    def _in_order(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return in_order(inputs[0], list(self._graph.inputs), "input")
        return members(inputs[0]) if len(inputs) == 1 else inputs

    def _without_losses(self, run: Run, values: Sequence[Tensor]) -> Any:
        """A pass after which a gradient for the weights is refused, if layers have added losses."""
        outputs = self._run(run, values)
        for name, _ in run.losses:
            dropped_losses().update((x.cell, name) for x in self._network.variables.values())
        return outputs

    def _run(self, run: Run, values: Sequence[Tensor]) -> Any:
        if inside_forward.get():
            raise UsageError(
                'Inside a layer, call a model as scope.layer("name", model)(x), so that its '
                "weights are trained and saved with the rest."
            )
        if len(values) == len(ports := self._network.ports):
            values = list(map(by_argument_names, ports, values))
        return run_model(self._store, run, *values)

    def __repr__(self) -> str:
        types = ", ".join(repr(port.type) for port in self._graph.ports)
        return f"{type(self).__name__}({types} -> {self._network.output_types})"

    def predict(self, x: Any, *, batch_size: int | None = BATCH_SIZE) -> Any:
        """The outputs for a batch, or for one bare example. Any number of threads may call it.

        Args:
            x: An array, or a dict or list of them. In place of one may stand `nk.Masked`, or a
                list of sequences, for which each output that has a variable axis is a list too.
            batch_size: How many examples to take at a time, or None for all. By default it is 256,
                fewer if memory is short, and all if they affect each other.
        """
        return self._network.predictor.predict(x, batch_size)

    def generate(
        self,
        x: Any,
        steps: int,
        *,
        end: int | Sequence[int] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        beams: int = 1,
        length_penalty: float = 1.0,
        seed: int | None = None,
    ) -> Any:
        """The ids of the tokens that follow a prompt, or a list of such arrays for a batch.

        The model gives the next token's logits at each step, and must be one that `Stream` could
        run. Its other inputs, such as a text to translate, are read whole. By default each token
        is the likeliest, and with `temperature`, `top_k` or `top_p` it is drawn.

        Args:
            x: As for `predict`. Prompts may differ in length.
            steps, end: The most new tokens, and the token, or several, that a row ends with.
            temperature: What the logits are divided by for a draw. 0 takes the likeliest.
            top_k, top_p: Draw from the k likeliest, and from the fewest that have p of their mass.
            beams, length_penalty: Follow so many sequences, and give the one with the highest log
                probability / length ** length_penalty.
            seed: Fixes the draws. None takes a fresh one.

        >>> model = nk.Sequential(nk.Input(T=None, dtype="int32"), nk.Embedding(9, 9))
        >>> model.weights["embedding.table"] = np.eye(9, k=1)  # each token predicts the next
        >>> model.generate([[0, 1], [5]], 3, end=7)
        [array([2, 3, 4]), array([6, 7])]
        """
        method = temperature, top_k, top_p, beams, length_penalty
        return self._network.generator.generate(x, steps, end, *method, seed)

    def warmup(
        self,
        batch_sizes: int | Iterable[int] = 1,
        *,
        masked: bool = False,
        **sizes: int | Iterable[int],
    ) -> None:
        """Compile `predict` ahead for all combinations of sizes: `warmup([1, 32], T=[50, 100])`.

        Args:
            batch_sizes, **sizes: One size or several, for the batch and for each variable axis.
            masked: Prepare for lists of sequences and right-padded `nk.Masked`, not for arrays.
        """
        self._network.predictor.warmup(batch_sizes, sizes, masked)

    def release(self) -> None:
        """Free the code and workspaces of `predict`, and of all trainers and steps on its weights.

        Weights and optimizer state stay. The rest comes back when it is next needed.
        """
        self._network.predictor.release()
        release_steps_on({x.cell for x in self._network.variables.values()})

    def explain(self, x: Any) -> Explanation:
        """The kernels that predicting the batch x runs, with the time in each."""
        return self._network.predictor.explain(x)

    def summary(self, **sizes: int) -> str:
        """A table of the layers in running order, with their output types, weights and FLOPs.

        FLOPs are those of predicting one example, whose variable axes have the size 100 unless
        `sizes` gives it: `summary(T=500)`. A notebook shows the table as HTML.
        """
        run = Run()
        outputs = members(dry_run(self._store, run))
        return summary(self._graph.ports, run.visits, outputs, sizes)

    def draw(self) -> Any:
        """The graph as a `graphviz.Digraph`. A notebook shows it, and `render` writes a file."""
        return draw(self._graph)

    @property
    def layers(self) -> Mapping[str, Layer]:
        """The layers by name, in running order."""
        return MappingProxyType(Choices("layer", visible_layers(self, self._store)))

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The labels that the scores along C stand for, or None. Assign a list to set them.

        They go into copies, files and exports, and on through a softmax, a sigmoid or a mean.

        >>> model = nk.Sequential(nk.Input(C=4), nk.Dense(2))
        >>> model.classes = ["cat", "dog"]
        >>> nk.Sequential(model, nk.Softmax()).classes
        ('cat', 'dog')
        """
        return classes_of(self._store) or None

    @classes.setter
    def classes(self, labels: Iterable[Any] | None) -> None:
        set_classes(self._store, labels)

    def cut(self, name: str | None = None, *, after: str | Iterable[str] | None = None) -> Model:
        """A part of the model, on the same weights, and with just the inputs that it needs.

        It takes any name of `summary`. A layer that is used several times is cut at its first use.

        Args:
            name: The layer that it ends with. None keeps the model's outputs.
            after: A layer, or several, whose outputs become its first inputs, under their names.

        >>> model = nk.Sequential(nk.Input(C=4), nk.Dense(8, name="hidden"), nk.Dense(2))
        >>> model.cut("hidden"), model.cut(after="hidden")
        (Model(float32(N, C=4) -> float32(N, C=8)), Model(float32(N, C=8) -> float32(N, C=2)))
        """
        if name is None and after is None:
            raise UsageError('Say where to cut: model.cut("name"), or model.cut(after="name").')
        part = self if name is None else front(self, name, Model)
        for start in () if after is None else reversed(checked_names("after", after)):
            part = back(part, start, Model)
        return part

    @property
    def weights(self) -> Weights:
        """Weights and state as arrays, by `<layer>.<weight>`. Assign to a key to set it."""
        return Weights(self._network.variables, self)

    @property
    def variables(self) -> Mapping[str, Variable]:
        """Weights and state as tensors, for use inside a compiled step."""
        return MappingProxyType(self._network.variables)

    def freeze(self, pattern: str = "*") -> None:
        """Keep optimizers off the weights, or layers, whose names fit a pattern such as "conv*".

        Running statistics that fit it stay as they are too.
        """
        self._set_frozen(pattern, True)

    def unfreeze(self, pattern: str = "*") -> None:
        """Undo `freeze` for the weights that fit a pattern."""
        self._set_frozen(pattern, False)

    def _set_frozen(self, pattern: str, frozen: bool) -> None:
        for name in matching(pattern, self._network.variables):
            self._network.variables[name].frozen = frozen

    def copy(self) -> Self:
        """The same model on weights of its own, with the same values."""
        return on_store(self, self._store.copy())

    def quantized(self, *, keep: str | None = None) -> Self:
        """A copy for prediction, whose products and tables have int8 weights. It cannot train.

        Args:
            keep: A pattern, as for `freeze`, of the weights or layers that keep their floats.

        >>> small = nk.Sequential(nk.Input(C=64), nk.Dense(8)).quantized()
        >>> small.weights["dense.kernel"].dtype, small.predict(np.ones((5, 64))).dtype
        (dtype('int8'), dtype('float32'))
        """
        return blueprint.quantize(self, keep)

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
        self._network.initialize(checked_seed(seed), set(self._network.variables.values()))
        self._network.provenance.forget()

    def move_toward(self, source: Model, rate: float | Tensor) -> None:
        """Set each weight to (1 - rate) * its own + rate * the source's, in or outside a step.

        Frozen weights and state move too, and state that is not a float is copied.
        """
        if not isinstance(source, Model):
            raise UsageError(f"move_toward takes a model, but got {source!r}.")
        own, other = self._network, network_of(source)
        own.provenance.check_alike(other.provenance)
        move_toward(own.variables, other.variables, rate)
        own.provenance.inherit(other.provenance, list(own.variables), is_blend=True)

    def load_weights(
        self, source: Model | Mapping[str, Any] | PathLike, *, strict: bool | None = None
    ) -> Transfer:
        """Copy the weights whose names and shapes fit. An error changes nothing.

        The result lists the names `loaded`, and gives the reason for each one `skipped`.

        Args:
            source: A model, a dict of arrays or a safetensors file. PyTorch's names, such as
                "fc.weight", are understood, and their arrays transposed.
            strict: Whether it is an error to skip anything, as it always is to skip everything.
                None is strict for a file and for PyTorch's names.
        """
        if isinstance(source, str | os.PathLike):
            return load_arrays(self._network, checked_path(source), strict)
        if not isinstance(source, Model | Mapping):
            raise UsageError(
                "load_weights takes a model, a dict of arrays or the path of a safetensors file, "
                f"but got {source!r}."
            )
        own, origin = self._network, model_behind(source) if isinstance(source, Weights) else source
        if not isinstance(origin, Model):
            return load_arrays(own, cast(Mapping[str, Any], source), strict)
        other = network_of(origin)
        found = other.variables if isinstance(source, Model) else source
        is_whole = own.provenance.is_replaced_by(other.provenance)
        own.provenance.check_alike(other.provenance, is_whole)
        transfer = load_by_name(own.variables, found, bool(strict))
        own.provenance.inherit(other.provenance, transfer.loaded)
        return transfer


class Sequential(Model):
    """A model that applies its layers in order.

    Args:
        *layers: An `Input`, or a model to go on from, and then the layers.

    >>> nk.Sequential(nk.Input(C=4), nk.Dense(8, activation="relu"), nk.Dense(2))
    Sequential(float32(N, C=4) -> float32(N, C=2))
    """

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
            inputs = graph_of(first).inputs
        keys = name_layers(chain)
        outputs: Any = inputs if chain else first
        for layer in chain:
            key = keys[id(layer)]
            if isinstance(layer, Model):
                graph_of(layer).check_order(members(outputs))
            outputs = connect(layer, members(outputs), key if isinstance(key, str) else "")
        super().__init__(inputs, outputs, seed=seed, dtype=dtype, name=name)


@functools.cache
def _own_attributes() -> set[str]:
    """The attributes that every model has. All others were added by a user or a subclass."""
    x = Input()
    return {*vars(Model(x, x)), *vars(Model), *vars(ModelBase)}
