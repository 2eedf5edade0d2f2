"""`Layer`, the `Node` that calling one gives, and the `Scope` through which it reaches weights."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np

from netkiln import serialization
from netkiln.data.axes import TensorType, checked_type
from netkiln.engines.base import Cell
from netkiln.errors import FormatError, ShapeError, UsageError
from netkiln.init import Init, resolve
from netkiln.ir import build
from netkiln.ir.dtypes import dtype_name
from netkiln.ir.graph import next_serial
from netkiln.ir.sizes import Shape, Size
from netkiln.module.offsets import large_offsets
from netkiln.module.quantized import dequantized
from netkiln.module.recurrence import Advance, carry
from netkiln.module.settings import Setting
from netkiln.module.store import (
    Declared,
    Key,
    WeightStore,
    abstract_init,
    abstract_variable,
    joined,
)
from netkiln.ops.operands import labelled
from netkiln.serialization.equality import ByValue
from netkiln.support.arguments import check_rules, real_number, true_or_false, whole_number
from netkiln.support.trees import arranged, map_members, members
from netkiln.tensor.core import Tensor, as_tensor, floating, placeholder
from netkiln.tensor.nans import nan_guard
from netkiln.tensor.taps import Tap
from netkiln.tensor.trace import active, tracing
from netkiln.tensor.variables import Variable, Weight

V = TypeVar("V", bound=Variable)
Folds: TypeAlias = dict[tuple[Size, bool], dict[str, Size]]
"""The sizes of N and T that `FoldTime` merged, by their product and whether T runs slowest."""
Hook: TypeAlias = Callable[[str, Any], Any]
"""From a layer's name and its outputs to the outputs that the pass goes on with."""
LossKey: TypeAlias = tuple[str, int]
"""The name of an added loss, and how many of that name came before it in the pass."""

inside_forward: ContextVar[bool] = ContextVar("netkiln.inside_forward", default=False)
_signatures: WeakKeyDictionary[type, inspect.Signature] = WeakKeyDictionary()


@dataclass(frozen=True)
class Layer(ByValue):
    """A frozen dataclass with one `forward`. Calling it on nodes gives a node.

    Layers compare by value, but share by identity: one object used twice in a model has one set
    of weights, and two equal objects have two.

    Args:
        name: What its weights are named after. None numbers it by its class: dense, dense_1, ...

    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class Gain(nk.Layer):
    ...     def forward(self, scope, x):
    ...         return x * scope.weight("gain", 2.0, C=x.size("C"))
    >>> nk.Sequential(nk.Input(C=2), Gain()).predict([1, 3])
    array([2., 6.], dtype=float32)
    """

    name: str | None = field(default=None, kw_only=True)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A dataclass makes its own repr unless the class itself has one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        if self.name is not None:
            checked_name(self.name)
        for setting in fields(self):
            value = _hashable(getattr(self, setting.name))
            object.__setattr__(self, setting.name, value)
            if setting.type in (bool, "bool"):
                true_or_false(f"{setting.name} of {type(self).__name__}", value)
        check_rules(self)

    def forward(self, scope: Scope, *inputs: Any, **unused: Any) -> Any:
        """The layer's formula, from tensors to a tensor, or to a tuple or dict of them.

        Args:
            scope: Gives the layer's weights, state and sub-layers.
            *inputs: A tensor for each node that the layer is called on.
            **unused: Never passed. It lets a subclass name its inputs freely.
        """
        raise UsageError(f"{type(self).__name__} must define forward(self, scope, x).")

    def __call__(self, *inputs: Any) -> Any:
        return connect(self, members(inputs[0]) if len(inputs) == 1 else inputs)

    def __repr__(self) -> str:
        shown = []
        for setting in sorted(fields(self), key=lambda x: (x.kw_only, x.name == "name")):
            value = getattr(self, setting.name)
            if setting.repr and repr(value) != repr(setting.default):
                is_required = setting.default is MISSING and not setting.kw_only
                shown.append(repr(value) if is_required else f"{setting.name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def output_type(self, *input_types: TensorType | Node) -> Any:
        """The type, or the tuple or dict of types, that it gives for inputs of `input_types`."""
        nodes = [Node(checked_type(x)) if isinstance(x, TensorType) else x for x in input_types]
        for x in nodes:
            if not isinstance(x, Node):
                raise UsageError(f"output_type takes an nk.TensorType or an nk.Input, not {x!r}.")
        return map_members(lambda node: node.type, connect(self, nodes))

    def to_json(self) -> str:
        """Its class and settings as text that any later release reads. It holds no weights."""
        return serialization.to_json(self)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The layer that a `text` of `to_json` describes. A model in it gets fresh weights."""
        layer = serialization.from_json(text)
        if not isinstance(layer, cls):
            raise FormatError(f"The JSON holds a {type(layer).__name__}, not a {cls.__name__}.")
        return layer


@dataclass(frozen=True)
class Preprocessor(Layer):
    """A layer that never owns weights or state. Asking its scope for any is an error."""


class TypedLayer(Layer):
    """A layer whose file states its dtypes, so that a model never widens them."""


@dataclass(frozen=True)
class Wrapper(Layer):
    """A layer that runs another in a special way, on that one's weights and under its name."""

    layer: Layer


class BoundLayer(Layer):
    """A layer that brings its own weights into any model that uses it. Only a model does."""

    _store: WeightStore


def unwrapped(layer: Layer) -> Layer:
    """The layer whose weights this one runs on: itself, unless it is a `Wrapper`."""
    return unwrapped(layer.layer) if isinstance(layer, Wrapper) else layer


def given_name(layer: Layer) -> str | None:
    """The name that the user gave a layer, or the one that it wraps."""
    return layer.name or (given_name(layer.layer) if isinstance(layer, Wrapper) else None)


def own_store(layer: Layer) -> WeightStore | None:
    """The weights of a model, wrapped or not, and None for any other layer."""
    layer = unwrapped(layer)
    return layer._store if isinstance(layer, BoundLayer) else None  # noqa: SLF001


class Node:
    """A place in a graph: an `Input`, or an output of a layer, which calling the layer gives.

    Args:
        type: Its axes, sizes and dtype.
        call, index: The use of a layer that gives it, and which output it is. None for an input.
        shape: Its sizes as formulas of those of the graph's inputs. None makes each its own.
    """

    def __init__(
        self, type: TensorType, call: Call | None = None, index: int = 0, shape: Shape | None = None
    ) -> None:
        self.type, self.call, self.index, self._shape = type, call, index, shape

    def __repr__(self) -> str:
        return f"Node({self.type})"

    def _has_no_operators(self, *operands: Any) -> NoReturn:
        raise UsageError(
            f"{self} is a place in a graph, which only layers take. Write nk.Add()(a, b), or "
            "compute on tensors: nk.Lambda(lambda x: 2 * x)(a)."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _has_no_operators
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __neg__ = __abs__ = _has_no_operators


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a layer in a graph. Its inputs exist before it, so `serial` is a running order."""

    layer: Layer
    inputs: tuple[Node, ...]
    folds: Folds
    weightless: Mapping[int, float]
    """The layer and its parts, by identity, if they have no weights: each with its large offset."""
    serial: int = field(default_factory=itertools.count().__next__)


def placeholder_for(node: Node) -> Tensor:
    """A tensor of a node's type and shape, without a value."""
    if (shape := node._shape) is None:  # noqa: SLF001
        return placeholder(node.type)
    return Tensor(build.parameter(shape, node.type.dtype), node.type.axes)


class Visit(NamedTuple):
    """A layer that ran, with the tensors that it took and gave."""

    path: str
    store: WeightStore
    inputs: Sequence[Tensor]
    results: Sequence[Tensor]
    start: int
    """Below the serial of every IR node that it made."""

    @property
    def outputs(self) -> tuple[TensorType, ...]:
        return tuple(x.type for x in self.results)


@dataclass
class Run:
    """What the scopes of one pass through a model have in common."""

    training: bool = False
    asked_mode: bool = False
    """Whether a layer has looked at `training`. If none has, both modes run alike."""
    types_only: bool = False
    """Whether the variables that it makes are thrown away, and so need no memory."""
    stores: dict[int, WeightStore] = field(default_factory=dict)
    """By the identity of their layer, which each store keeps alive."""
    visits: list[Visit] = field(default_factory=list)
    folds: Folds = field(default_factory=dict)
    keeps_digits: bool = False
    """Whether data stays float64 until its differences have been taken."""
    stand_ins: dict[Cell, Weight] = field(default_factory=dict)
    """What layers read in place of some weights."""
    hooks: list[Hook] = field(default_factory=list)
    """The last one is called first."""
    taps: list[Tap] = field(default_factory=list)
    """Once the pass has ended: the losses that layers have added, and what hooks have tapped."""

    @property
    def losses(self) -> dict[LossKey, Tensor]:
        found, counts = dict[LossKey, Tensor](), Counter[str]()
        for name, value, *_ in (x for x in self.taps if x.watcher is None):
            found[name, counts[name]] = value
            counts[name] += 1
        return found

    def adopt(self, root: WeightStore) -> None:
        for _, store in root.walk():
            self.stores.setdefault(id(store.layer), store)


class Scope:
    """What a layer's `forward` is given: its weights, its state, its sub-layers and the mode.

    Args:
        context: Where the layer stands in its model. Only the library makes scopes.
    """

    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def training(self) -> bool:
        """Whether the model is being trained, rather than used."""
        self._context.run.asked_mode = True
        return self._context.run.training

    @property
    def dtype(self) -> str:
        """The dtype of the model's weights."""
        return self._context.store.dtype

    def weight(self, name: str, init: Init = "glorot_uniform", **sizes: int) -> Weight:
        """The layer's weight of this name. It is made on first use.

        Args:
            name: Its name within the layer.
            init: An initializer, the name of one, or a constant.
            **sizes: Its axes in order, with their sizes, as in `C=3, K=8`.
        """
        if "shape" in sizes or (isinstance(init, tuple) and not sizes):
            raise UsageError(f"A weight takes its sizes by axis name: weight({name!r}, C=3, K=8).")
        if (quantized := dequantized(self._context.store, name, sizes)) is not None:
            return quantized
        weight = self._context.declare(Weight, name, init, self.dtype, sizes)
        return self._context.run.stand_ins.get(weight.cell, weight)

    def state(self, name: str, init: Init = 0, *, dtype: Any = None, **sizes: int) -> Variable:
        """A variable that no optimizer touches. Read its `value`, and write it with `set`.

        Its `frozen` says whether `model.freeze` has asked that training leave it alone.

        Args:
            name, init, **sizes: As for `weight`.
            dtype: None is the model's.
        """
        return self._context.declare(Variable, name, init, dtype_name(dtype or self.dtype), sizes)

    def setting(
        self, name: str, value: float, *, least: float = -math.inf, below: float = math.inf
    ) -> Tensor:
        """A float64 scalar that `trainer.settings` can change without compiling again.

        Args:
            name, value: Its name within the layer, and the number that it begins with.
            least, below: The range of the numbers that it may be given.
        """
        store, value = self._context.store, real_number(name, value, least, below=below)
        if checked_name(name) not in store.settings and not store.sealed:
            store.settings[name] = Setting(value, joined(self._context.path, name), least, below)
        setting = store.settings.get(name)
        # Sub-layers with different numbers may take turns under one name.
        if setting is None or setting.initial != value:
            return as_tensor(value, "float64")
        return setting.in_force().value

    def carry(self, function: Advance, initial: Any, x: Tensor) -> Any:
        """The output of `state, output = function(state, x)`, where x may be a chunk along T.

        A whole sequence starts from `initial`. In a stream, a generation or truncated training, a
        chunk starts from the state that the one before it left. It is up to the function that
        chunks then give what the whole does.

        Args:
            function: It gives the next state, arranged like the first, and the layer's output.
            initial: A tensor or a number, or a tuple or dict of them. Each example gets a copy.
            x: The sequence, or the chunk of it.
        """
        return carry(self._context.path, function, initial, x)

    def add_loss(self, name: str, values: Tensor) -> None:
        """Have a trainer add the mean of some values to its loss, and report it as `<name>_loss`.

        Args:
            name: Its key in `loss_weights`. Losses of one name, from any layers, are summed.
            values: One for each row or step, which masks and sample weights apply to, or a scalar.

        >>> class Sparse(nk.Layer):
        ...     def forward(self, scope, x):
        ...         scope.add_loss("activity", abs(x).sum("C"))
        ...         return x
        >>> nk.Trainer(nk.Sequential(nk.Input(C=2), Sparse())).evaluate(np.array([[1.0, -2.0]]))
        {'loss': 3.0, 'activity_loss': 3.0}
        """
        if not isinstance(values, Tensor):
            raise UsageError(f'A loss is a tensor, as in add_loss("kl", x), but got {values!r}.')
        values = floating(+values)  # a variable's value at this point
        active("add_loss").taps.append(Tap(checked_name(name), values))

    def layer(self, name: str, layer: Layer) -> Callable[..., Any]:
        """A sub-layer as a function on tensors. Its weights are named after `name`.

        A name that is used again, as in a loop, stands for the same weights.
        """
        return functools.partial(self._context.child(checked_name(name), layer).apply, layer)


def context_of(scope: Scope) -> Context:
    return scope._context  # noqa: SLF001


class Context:
    """Where a layer stands in one pass through a model: its store and path. `Scope` wraps it."""

    def __init__(self, store: WeightStore, run: Run, path: str = "") -> None:
        self.store, self.run, self.path = store, run, path
        self.is_named = True
        """Whether the path is its own, rather than that of the layer around it."""
        self.preprocessor = store.layer if isinstance(store.layer, Preprocessor) else None

    def declare(
        self, kind: type[V], name: str, init: Init, dtype: str, sizes: Mapping[str, int]
    ) -> V:
        if self.preprocessor is not None:
            raise UsageError(
                f"{type(self.preprocessor).__name__} is a preprocessor, which never owns weights "
                f"or state, but {name!r} was asked for in it. Derive it from nk.Layer."
            )
        shape = tuple(whole_number(f"{axis} of {name!r}", size) for axis, size in sizes.items())
        store, wanted = self.store, TensorType(tuple(sizes), shape, dtype)
        if checked_name(name) not in store.declared:
            if store.sealed:
                raise UsageError(
                    f"{name!r} was not asked for when the model was built. A layer must ask for "
                    "the same weights each time it runs."
                )
            with abstract_init() if self.run.types_only else nullcontext():
                new = abstract_variable(kind, wanted, joined(self.path, name))
            store.declared[name] = Declared(new, resolve(init))
        variable = store.declared[name].variable
        if type(variable) is not kind:
            raise UsageError(f"{name!r} is both a weight and a state. Rename one.")
        if variable.type != wanted:
            raise ShapeError(
                f"{name!r} is {variable.type}, but this input needs {wanted}. Every use of one "
                "layer object shares its weights; make a second layer for inputs of another size."
            )
        return variable

    def child(self, key: Key, layer: Layer) -> Context:
        parent, run = self.store, self.run
        layer = unwrapped(checked_layer(layer))
        store = parent.children.get(key)
        if store is None and parent.sealed:
            store = WeightStore(layer, parent.dtype, sealed=True)
        elif store is None:
            store = (
                own_store(layer) or run.stores.get(id(layer)) or WeightStore(layer, parent.dtype)
            )
            parent.children[key] = store
            run.adopt(store)
        elif type(store.layer) is not type(layer):
            raise UsageError(f"{store.layer} and {layer} are both named {key!r}. Rename one.")
        child = Context(store, run, joined(self.path, key))
        child.preprocessor = self.preprocessor or child.preprocessor
        child.is_named = isinstance(key, str)
        return child

    def apply(self, layer: Layer, *inputs: Tensor) -> Any:
        token, start, guard = inside_forward.set(True), next_serial(), nan_guard()
        try:
            with labelled(self.path):
                _check_inputs(unwrapped(layer), inputs)
                given = guard.entering(inputs) if guard else inputs
                outputs = layer.forward(Scope(self), *given)
                parts = members(outputs)
                if not parts or not all(isinstance(x, Tensor) for x in parts):
                    raise UsageError(
                        f"forward must return a tensor, or a tuple or dict of them: {outputs!r}."
                    )
                if guard:
                    variables = {name: x for name, (x, _) in self.store.by_name().items()}
                    guard.leaving(inputs, variables, parts)
                for hook in reversed(self.run.hooks) if self.is_named else ():
                    outputs = hook(self.path, outputs)
        finally:
            inside_forward.reset(token)
        self.run.visits.append(Visit(self.path, self.store, inputs, parts, start))
        return outputs


def connect(layer: Layer, inputs: Sequence[Any], label: str = "") -> Any:
    """The nodes that a layer gives on these. It runs on throwaway weights to find their types."""
    label = label or given_name(layer) or repr(layer)
    for x in inputs:
        if not isinstance(x, Node):
            raise UsageError(
                f"{label} is called on nodes, such as an nk.Input, but got a {type(x).__name__}. "
                'Arrays go to model.predict(x), and tensors to scope.layer("name", layer)(x).'
            )
    wide = any(x.type.dtype == "float64" for x in inputs)
    store = own_store(layer) or WeightStore(unwrapped(layer), "float64" if wide else "float32")
    folds = {key: fold for x in inputs if x.call for key, fold in x.call.folds.items()}
    run = Run(types_only=True, folds=folds)
    with tracing():
        outputs = Context(store, run, label).apply(layer, *map(placeholder_for, inputs))
        call = Call(layer, tuple(inputs), run.folds, _weightless(run.visits, members(outputs)))
        nodes = [Node(x.type, call, i, x.node.shape) for i, x in enumerate(members(outputs))]
    return arranged(outputs, nodes)


def _weightless(visits: Sequence[Visit], outputs: Sequence[Tensor]) -> dict[int, float]:
    bare = [x for x in visits if not (x.store.by_name() or isinstance(x.store.layer, TypedLayer))]
    offsets = large_offsets(y.node for y in outputs) if bare else {}
    return {id(x.store.layer): offsets.get(x.path, 0.0) for x in bare}


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(f"A name must be a string that is not empty, but is {name!r}.")
    return name


def checked_names(what: str, given: object) -> tuple[str, ...]:
    """One name, or several."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    names = tuple(map(checked_name, cast(Iterable[object], given) if is_several else [given]))
    if not names:
        raise UsageError(f"{what} is empty. Give the name of at least one layer.")
    return names


def checked_layer(layer: object) -> Layer:
    if isinstance(layer, type) and issubclass(layer, Layer):
        raise UsageError(f"Expected a layer, but got its class. Write {layer.__name__}(...).")
    if not isinstance(layer, Layer):
        way_out = " A function on tensors goes into nk.Lambda." if inspect.isroutine(layer) else ""
        raise UsageError(f"Expected a layer, but got {layer!r}.{way_out}")
    return layer


def _check_inputs(layer: Layer, inputs: Sequence[object]) -> None:
    if type(layer) not in _signatures:
        _signatures[type(layer)] = inspect.signature(layer.forward)
    signature = _signatures[type(layer)]
    try:
        signature.bind(None, *inputs)
    except TypeError:
        names = list(signature.parameters)
        message = f"It takes the inputs ({', '.join(names[1:])}), but got {len(inputs)}."
        if len(names) == len(inputs) and "scope" not in names:
            message = (
                f"Its forward lacks the scope. Write forward(self, scope, {', '.join(names)})."
            )
        raise UsageError(message) from None
    for x in inputs:
        if not isinstance(x, Tensor):
            raise UsageError(f"A sub-layer is called on tensors, but got a {type(x).__name__}.")


def _hashable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_hashable, value))
    return value.item() if isinstance(value, np.generic) else value
