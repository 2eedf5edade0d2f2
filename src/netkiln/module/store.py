"""Where a model keeps the variables of its layers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from netkiln.data.axes import TensorType
from netkiln.data.frames import Names
from netkiln.errors import UsageError
from netkiln.init import Initializer
from netkiln.module.settings import Setting
from netkiln.module.tables import is_sparse, set_sparse
from netkiln.support import limits
from netkiln.tensor.variables import Variable, set_trained_on, trained_on

Key: TypeAlias = str | int
"""A sub-layer's name. A number stands for a nested model whose layers keep their own names."""

ITSELF = "."
"""The name of a weight that is all there is to its layer, and so goes by the layer's name."""

V = TypeVar("V", bound=Variable)

_abstract: ContextVar[bool] = ContextVar("netkiln.abstract", default=False)


@contextmanager
def abstract_init() -> Iterator[None]:
    """Build models whose variables have types but no memory and no values, as a loader does."""
    token = _abstract.set(True)
    try:
        yield
    finally:
        _abstract.reset(token)


def is_abstract() -> bool:
    return _abstract.get()


def abstract_variable(kind: type[V], type: TensorType, name: str) -> V:
    """A variable of zeros, which inside `abstract_init` take no memory."""
    zeros = np.broadcast_to(np.zeros((), type.dtype), [size or 1 for size in type.shape])
    if not is_abstract():
        with limits.room_for(zeros.nbytes, f"{name!r}, which is {type},", "Use smaller sizes."):
            return kind(zeros, type.axes, dtype=type.dtype, name=name)
    variable = kind(np.zeros((1,) * zeros.ndim), type.axes, dtype=type.dtype, name=name)
    variable.cell.array = zeros
    return variable


def joined(path: str, key: Key) -> str:
    if isinstance(key, int):
        return path
    if path and f"{key}.".startswith(f"{ITSELF}."):  # or a part of it, as its int8 scale is
        return path + key.removeprefix(ITSELF)
    return f"{path}.{key}" if path else key


def is_private(name: str) -> bool:
    """Whether a variable is a layer's bookkeeping for another, as "mean#mass" is for "mean".

    Such state is saved and copied, but not listed. It is zero where a file lacks it.
    """
    return name.endswith("#mass")


class Declared(NamedTuple):
    variable: Variable
    init: Initializer


@dataclass(eq=False)
class WeightStore:
    """The variables of one layer object, and the stores of its sub-layers.

    To share weights is to share a store. Once its model is built it is sealed, and gains no
    more of either.
    """

    layer: Any
    dtype: str
    declared: dict[str, Declared] = field(default_factory=dict)
    children: dict[Key, WeightStore] = field(default_factory=dict)
    sealed: bool = False
    settings: dict[str, Setting] = field(default_factory=dict)
    columns: dict[str, Names] = field(default_factory=dict)
    """In a model's store: the column names from training, by input. Its cuts share them."""
    targets: dict[int, Names] = field(default_factory=dict)
    """Those of its targets, by the place of the output."""
    classes: Names = ()
    """In a model's store: the labels that its scores stand for, if they were set on it."""
    regularizers: tuple[Any, ...] = ()
    """The wrappers around its layer that say how these weights train."""

    def walk(
        self, path: str = "", seen: set[WeightStore] | None = None
    ) -> Iterator[tuple[str, WeightStore]]:
        """Every store from this one down, once, under the first path that leads to it."""
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            yield path, self
            for key, child in self.children.items():
                yield from child.walk(joined(path, key), seen)

    def by_name(self) -> dict[str, Declared]:
        """Every variable from this store down."""
        found: dict[str, Declared] = {}
        for path, store in self.walk():
            for key, declared in store.declared.items():
                name = joined(path, key)
                if found.setdefault(name, declared) is not declared:
                    raise UsageError(f"Two weights are named {name!r}. Rename one's layer.")
        return found

    def settings_by_name(self) -> dict[str, Setting]:
        """Every setting from this store down."""
        return {
            joined(path, k): x for path, store in self.walk() for k, x in store.settings.items()
        }

    def twin(self) -> WeightStore:
        """Another store of the same variables, with column names of its own."""
        return replace(self, columns=dict(self.columns), targets=dict(self.targets))

    def copy(self) -> WeightStore:
        """New variables with the same values, shared among the layers as these are."""
        copies = {store: store.twin() for _, store in self.walk()}
        for store, copy in copies.items():
            copy.declared = {k: Declared(_copy(x), init) for k, (x, init) in store.declared.items()}
            copy.settings = {k: x.fresh() for k, x in store.settings.items()}
            copy.children = {key: copies[child] for key, child in store.children.items()}
        return copies[self]


def _copy(x: Variable) -> Variable:
    copy = type(x)(x.numpy(), x.axes, dtype=x.dtype, name=x.name)
    if x.frozen:
        copy.frozen = True
    set_trained_on(copy, trained_on(x))
    set_sparse(copy, is_sparse(x))
    return copy
