"""`Layer`, which is configuration, and `Scope`, through which it reaches its model's weights."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from netkiln import serialization
from netkiln.data.axes import TensorType, checked_type
from netkiln.errors import FormatError, ShapeError, UsageError
from netkiln.init import Init, resolve
from netkiln.ir.dtypes import dtype_name
from netkiln.ir.graph import next_serial
from netkiln.module.node import Call, Folds, Node
from netkiln.module.store import Declared, Key, Store, abstract_init, abstract_variable, joined
from netkiln.ops.labels import labelled
from netkiln.serialization.equality import ByValue
from netkiln.support.arguments import true_or_false, whole_number
from netkiln.support.trees import arranged, map_members, members
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import active, tracing
from netkiln.tensor.variables import Variable, Weight

V = TypeVar("V", bound=Variable)

inside_forward: ContextVar[bool] = ContextVar("netkiln.inside_forward", default=False)
_signatures: WeakKeyDictionary[type, inspect.Signature] = WeakKeyDictionary()


@dataclass(frozen=True)
class Layer(ByValue):
    """A frozen dataclass with one `forward`. Calling it on nodes gives a node.

    Layers compare by value, but share by identity: one object used twice in a model has one set
    of weights, and two equal objects have two.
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

    def forward(self, scope: Scope, *inputs: Any, **unused: Any) -> Any:
        """From tensors to a tensor, or to a tuple or dict of them."""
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
        """The type, or the tuple or dict of types, that it gives for inputs of these types."""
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
        """The layer that `to_json` described. A model in it gets fresh weights."""
        layer = serialization.from_json(text)
        if not isinstance(layer, cls):
            raise FormatError(f"The JSON holds a {type(layer).__name__}, not a {cls.__name__}.")
        return layer

    def _own_store(self) -> Store | None:
        """The weights that it brings into a model. Only another model has any."""
        return None

    def _owner(self) -> Layer:
        """The layer whose weights it runs on: itself, unless it is only a wrapper."""
        return self

    def _given_name(self) -> str | None:
        return self.name


@dataclass(frozen=True)
class Preprocessor(Layer):
    """A layer that never owns weights or state. Asking its scope for any is an error."""


class Visit(NamedTuple):
    """A layer that ran, with the types that it gave."""

    path: str
    store: Store
    outputs: tuple[TensorType, ...]
    start: int
    """Below the serial of every IR node that it made."""


@dataclass
class Run:
    """What the scopes of one pass through a model have in common."""

    training: bool = False
    asked_mode: bool = False
    """Whether a layer has looked at `training`. If none has, both modes run alike."""
    types_only: bool = False
    """Whether the variables that it makes are thrown away, and so need no memory."""
    stores: dict[int, Store] = field(default_factory=dict)
    """By the identity of their layer, which each store keeps alive."""
    visits: list[Visit] = field(default_factory=list)
    folds: Folds = field(default_factory=dict)

    def adopt(self, root: Store) -> None:
        for _, store in root.walk():
            self.stores.setdefault(id(store.layer), store)


class Scope:
    """What a layer's `forward` is given: its weights, its state, its sub-layers and the mode."""

    def __init__(self, store: Store, run: Run, path: str = "") -> None:
        self._store, self._run, self._path = store, run, path
        self._preprocessor = store.layer if isinstance(store.layer, Preprocessor) else None

    @property
    def training(self) -> bool:
        """Whether the model is being trained, rather than used."""
        self._run.asked_mode = True
        return self._run.training

    @property
    def dtype(self) -> str:
        """The dtype of the model's weights."""
        return self._store.dtype

    def weight(self, name: str, init: Init = "glorot_uniform", **sizes: int) -> Weight:
        """The layer's weight of this name, with these axes. It is made on first use."""
        if "shape" in sizes or (isinstance(init, tuple) and not sizes):
            raise UsageError(f"A weight takes its sizes by axis name: weight({name!r}, C=3, K=8).")
        return self._declare(Weight, name, init, self.dtype, sizes)

    def state(self, name: str, init: Init = 0, *, dtype: Any = None, **sizes: int) -> Variable:
        """A variable that no optimizer touches. Read its `value`, and write it with `set`.

        Its `frozen` says whether `model.freeze` has asked that training leave it alone.
        """
        return self._declare(Variable, name, init, dtype_name(dtype or self.dtype), sizes)

    def layer(self, name: str, layer: Layer) -> Callable[..., Any]:
        """A sub-layer as a function on tensors. Its weights are named after `name`.

        A name that is used again, as in a loop, stands for the same weights.
        """
        return functools.partial(self._child(checked_name(name), layer)._apply, layer)

    def _declare(
        self, kind: type[V], name: str, init: Init, dtype: str, sizes: Mapping[str, int]
    ) -> V:
        if self._preprocessor is not None:
            raise UsageError(
                f"{type(self._preprocessor).__name__} is a preprocessor, which never owns weights "
                f"or state, but {name!r} was asked for in it. Derive it from nk.Layer."
            )
        shape = tuple(whole_number(f"{axis} of {name!r}", size) for axis, size in sizes.items())
        store, wanted = self._store, TensorType(tuple(sizes), shape, dtype)
        if checked_name(name) not in store.declared:
            if store.sealed:
                raise UsageError(
                    f"{name!r} was not asked for when the model was built. A layer must ask for "
                    "the same weights each time it runs."
                )
            with abstract_init() if self._run.types_only else nullcontext():
                new = abstract_variable(kind, wanted, joined(self._path, name))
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

    def _child(self, key: Key, layer: Layer) -> Scope:
        parent, run = self._store, self._run
        layer = checked_layer(layer)._owner()
        store = parent.children.get(key)
        if store is None and parent.sealed:
            store = Store(layer, parent.dtype, sealed=True)
        elif store is None:
            store = layer._own_store() or run.stores.get(id(layer)) or Store(layer, parent.dtype)
            parent.children[key] = store
            run.adopt(store)
        elif type(store.layer) is not type(layer):
            raise UsageError(f"{store.layer} and {layer} are both named {key!r}. Rename one.")
        child = Scope(store, run, joined(self._path, key))
        child._preprocessor = self._preprocessor or child._preprocessor
        return child

    def _apply(self, layer: Layer, *inputs: Tensor) -> Any:
        token, start, finder = inside_forward.set(True), next_serial(), active("A layer").nan_finder
        try:
            with labelled(self._path):
                _check_inputs(layer._owner(), inputs)
                outputs = layer.forward(self, *(finder.entering(inputs) if finder else inputs))
                parts = members(outputs)
                if not parts or not all(isinstance(x, Tensor) for x in parts):
                    raise UsageError(
                        f"forward must return a tensor, or a tuple or dict of them: {outputs!r}."
                    )
                if finder:
                    variables = {name: x for name, (x, _) in self._store.by_name().items()}
                    finder.leaving(inputs, variables, parts)
        finally:
            inside_forward.reset(token)
        types = tuple(x.type for x in parts)
        self._run.visits.append(Visit(self._path, self._store, types, start))
        return outputs


def connect(layer: Layer, inputs: Sequence[Any], label: str = "") -> Any:
    """The nodes that a layer gives on these. It runs on throwaway weights to find their types."""
    label = label or layer._given_name() or repr(layer)
    for x in inputs:
        if not isinstance(x, Node):
            raise UsageError(
                f"{label} is called on nodes, such as an nk.Input, but got a {type(x).__name__}. "
                'Arrays go to model.predict(x), and tensors to scope.layer("name", layer)(x).'
            )
    wide = any(x.type.dtype == "float64" for x in inputs)
    store = layer._own_store() or Store(layer._owner(), "float64" if wide else "float32")
    folds = {key: fold for x in inputs if x.call for key, fold in x.call.folds.items()}
    run = Run(types_only=True, folds=folds)
    with tracing():
        outputs = Scope(store, run, label)._apply(layer, *(x._placeholder() for x in inputs))
        call = Call(layer, tuple(inputs), run.folds)
        nodes = [Node(x.type, call, i, x.node.shape) for i, x in enumerate(members(outputs))]
    return arranged(outputs, nodes)


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(f"A name must be a string that is not empty, but is {name!r}.")
    return name


def checked_layer(layer: object) -> Layer:
    if isinstance(layer, type) and issubclass(layer, Layer):
        raise UsageError(f"Expected a layer, but got its class. Write {layer.__name__}(...).")
    if not isinstance(layer, Layer):
        way_out = " A function on tensors goes into nk.Lambda." * inspect.isroutine(layer)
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
