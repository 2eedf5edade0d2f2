"""An ONNX graph while it is written: names, constants, sizes, and the views that cost no node."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from netkiln.ir.graph import Array, Type
from netkiln.ir.sizes import Atom, Shape, Size, product, terms_of


class Value(NamedTuple):
    """An array of the IR, held by an ONNX tensor whose axis i is its axis `axes[i]`.

    It repeats along the others. Transposing and repeating wait until an operator needs them, so
    a chain of convolutions stays channels-first, and a bias is never expanded.
    """

    name: str
    axes: tuple[int, ...]
    shape: Shape
    dtype: str

    @staticmethod
    def plain(name: str, type: Type) -> Value:
        return Value(name, tuple(range(len(type.shape))), *type)

    @property
    def order(self) -> tuple[int, ...]:
        """All axes, in the order that is the cheapest to get."""
        every = tuple(range(len(self.shape)))
        return self.axes if len(self.axes) == len(every) else every


def element_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def described(name: str, type: Type) -> onnx.ValueInfoProto:
    sizes = [size if isinstance(size, int) else str(size) for size in type.shape]
    return helper.make_tensor_value_info(name, element_type(type.dtype), sizes)


class Scope(NamedTuple):
    """The top of the graph, or the body of a loop."""

    name: str
    nodes: list[onnx.NodeProto]


class Graph:
    """Nodes go to the innermost open loop, but constants and sizes always to the top."""

    def __init__(self) -> None:
        self.label = ""
        """The layer that new nodes are named after."""
        self.initializers: dict[str, Array] = {}
        self.symbols: dict[str, tuple[str, int]] = {}
        """The input and the axis that each variable size is read from."""
        self._scopes = [Scope("", [])]
        self._taken: set[str] = set()
        self._uses: Counter[str] = Counter()
        self._made: dict[tuple[Any, ...], str] = {}
        self._reshaped: dict[str, tuple[str, Shape]] = {}

    def claim(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name

    def fresh(self, kind: str) -> str:
        return self.claim(f"{self.label}/{kind}" if self.label else kind)

    def add(self, kind: str, inputs: Sequence[str], outputs: Sequence[str], **settings: Any) -> None:
        node = helper.make_node(kind, inputs, outputs, outputs[0], **settings)
        self._scopes[-1].nodes.append(node)

    def op(self, kind: str, *inputs: str, **settings: Any) -> str:
        """The result of a node, which is written once in each scope."""
        key = kind, inputs, repr(settings), self._scopes[-1].name
        if key not in self._made:
            self._made[key] = self.fresh(kind)
            self.add(kind, inputs, [self._made[key]], **settings)
        return self._made[key]

    def constant(self, value: Any, dtype: str = "int64") -> str:
        array = np.asarray(value, dtype)
        key = dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = self.claim("constant")
            self.initializers[self._made[key]] = array
        return self._made[key]

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        try:
            yield
        finally:
            self._scopes.pop()

    def finished(
        self,
        name: str,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.GraphProto:
        nodes, needed = pruned(self._scopes[0].nodes, outputs)
        arrays = [numpy_helper.from_array(x, k) for k, x in self.initializers.items() if k in needed]
        return helper.make_graph(nodes, name, inputs, outputs, arrays)

    def sizes(self, sizes: Iterable[Size]) -> str:
        """A vector of sizes."""
        sizes = list(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        with self.inside(self._scopes[0]):
            parts = list(map(self._size, sizes))
            return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def scalar(self, size: Size) -> str:
        if isinstance(size, int):
            return self.constant(size)
        return self.op("Squeeze", self.sizes([size]), self.constant([0]))

    def _size(self, size: Size) -> str:
        terms = []
        for atoms, factor in terms_of(size).items():
            factors = list(map(self._atom, atoms))
            factors += [self.constant([factor])] * (factor != 1 or not atoms)
            terms.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.op, "Add"), terms)

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "symbol":
            name, axis = self.symbols[atom]
            return self.op("Gather", self.op("Shape", name), self.constant([axis]))
        a, b = map(self._size, atom.operands)
        return self.op("Max", a, b) if atom.kind == "maximum" else self.floor_divide(a, b)

    def floor_divide(self, a: str, b: str) -> str:
        """Div alone rounds toward zero."""
        return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)

    def count(self, size: Size, start: Size = 0, step: int = 1) -> str:
        """start, start + step, ... as `size` numbers."""
        return self.op("Range", *map(self.scalar, (start, start + size * step, step)))

    def cast(self, name: str, old: str, new: str) -> str:
        return name if old == new else self.op("Cast", name, to=element_type(new))

    def reshape(self, name: str, old: Iterable[Size], new: Iterable[Size]) -> str:
        name, old = self._reshaped.get(name, (name, tuple(old)))
        new = tuple(new)
        if old == new:
            return name
        variable = [size for size in new if not isinstance(size, int)]
        wanted = [-1 if [size] == variable else size for size in new]
        result = self.op("Reshape", name, self.sizes(wanted))
        self._reshaped[result] = name, old
        return result

    def aligned(self, x: Value, order: Sequence[int]) -> str:
        """x with its axes in an order, and a size of one, or no axis in front, where it repeats."""
        present = [axis for axis in order if axis in x.axes]
        name = x.name
        if tuple(present) != x.axes:
            name = self.op("Transpose", name, perm=[x.axes.index(axis) for axis in present])
        rest = order[order.index(present[0]) :] if present else []
        gaps = [place for place, axis in enumerate(rest) if axis not in x.axes]
        return self.op("Unsqueeze", name, self.constant(gaps)) if gaps else name

    def dense(self, x: Value, order: Sequence[int] | None = None) -> str:
        """All of x, with its axes in an order, by default their own."""
        order = range(len(x.shape)) if order is None else order
        name = self.aligned(x, order)
        if len(x.axes) == len(order):
            return name
        return self.op("Expand", name, self.sizes(1 if a in x.axes else x.shape[a] for a in order))

    def grouped(self, x: Value, groups: Sequence[Sequence[int]]) -> str:
        """All of x, with each group of its axes joined into one."""
        order = [axis for group in groups for axis in group]
        joined = [product(x.shape[axis] for axis in group) for group in groups]
        return self.reshape(self.dense(x, order), (x.shape[axis] for axis in order), joined)

    def ungrouped(self, name: str, groups: Sequence[Sequence[int]], type: Type) -> Value:
        """The inverse of `grouped`."""
        order = tuple(axis for group in groups for axis in group)
        joined = [product(type.shape[axis] for axis in group) for group in groups]
        return Value(self.reshape(name, joined, (type.shape[a] for a in order)), order, *type)


def pruned(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[onnx.ValueInfoProto]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs need, and every name that those read."""
    needed, kept = {output.name for output in outputs}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(node.input)
            for setting in node.attribute:
                needed |= pruned(setting.g.node, setting.g.output)[1]
    return kept[::-1], needed
