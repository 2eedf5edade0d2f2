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

from netkiln.interop.onnx.source import WEIGHT_MARK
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


class Graph:
    """A node goes to the outermost graph that has its inputs, so loops hold only what varies."""

    def __init__(self) -> None:
        self.label = ""
        """The layer that new nodes are named after."""
        self.initializers: dict[str, Array] = {}
        self.weights: set[str] = set()
        self._inputs: list[onnx.ValueInfoProto] = []
        self._symbols: dict[str, list[tuple[str, int]]] = {}
        """The inputs and the axes that have each variable size."""
        self._bodies: list[list[onnx.NodeProto]] = [[]]
        """The nodes of the top graph, and of each loop that is open."""
        self._depths: dict[str, int] = {}
        """For each name, the number of loops around it."""
        self._uses: Counter[str] = Counter()
        self._made: dict[tuple[Any, ...], str] = {}
        self._reshaped: dict[str, tuple[str, Shape]] = {}

    def claim(self, stem: str, depth: int = 0) -> str:
        name = stem
        while name in self._depths:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._depths[name] = depth
        return name

    def input(self, name: str, type: Type) -> Value:
        self._inputs.append(described(name, type))
        for axis, size in enumerate(type.shape):
            if not isinstance(size, int):
                self._symbols.setdefault(str(size), []).append((name, axis))
        return Value.plain(name, type)

    def fresh(self, kind: str, depth: int | None = None) -> str:
        """A new name, by default in the innermost open loop."""
        stem = f"{self.label}/{kind}" if self.label else kind
        return self.claim(stem, len(self._bodies) - 1 if depth is None else depth)

    def add(self, kind: str, inputs: Sequence[str], names: Sequence[str], **settings: Any) -> None:
        node = helper.make_node(kind, inputs, names, names[0], **settings)
        self._bodies[self._depths[names[0]]].append(node)

    def op(self, kind: str, *inputs: str, **settings: Any) -> str:
        """The result of a node, which is written only once."""
        key = kind, inputs, repr(settings)
        if key not in self._made:
            self._made[key] = self.fresh(kind, max(self._depths[name] for name in inputs))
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
    def loop(self) -> Iterator[list[onnx.NodeProto]]:
        self._bodies.append([])
        yield self._bodies[-1]
        self._bodies.pop()

    def finished(self, name: str, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.GraphProto:
        nodes, needed = pruned(self._bodies[0], outputs)
        arrays = [
            numpy_helper.from_array(x, k) for k, x in self.initializers.items() if k in needed
        ]
        for array in arrays:
            if array.name in self.weights:
                array.doc_string = WEIGHT_MARK
        return helper.make_graph(nodes, name, self._inputs, outputs, arrays)

    def sizes(self, sizes: Iterable[Size]) -> str:
        """A vector of sizes."""
        sizes = list(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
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
            return self._length(*self._symbols[atom][0])
        a, b = map(self._size, atom.operands)
        if atom.kind == "maximum":
            return self.op("Max", a, b)
        return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)  # Div rounds toward zero

    def _length(self, name: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", name), self.constant([axis]))

    def agreements(self) -> Iterator[tuple[str, str]]:
        """For sizes that inputs share, whether they do, and in words that they do not."""
        for size, (first, *others) in self._symbols.items():
            for other in others:
                holds = self.op("Equal", self._length(*first), self._length(*other))
                holds = self.op("Squeeze", holds, self.constant([0]))
                yield holds, f"{first[0]} and {other[0]} differ in the size of {size}"

    def count(self, size: Size, start: Size = 0, step: int = 1) -> str:
        """start, start + step, ... as `size` numbers."""
        return self.op("Range", *map(self.scalar, (start, start + size * step, step)))

    def cast(self, name: str, old: str, new: str) -> str:
        return name if old == new else self.op("Cast", name, to=element_type(new))

    def with_nans(self, name: str, witness: str) -> str:
        """NaN wherever the witness is. A runtime's maximum may pass over NaN, but no sum does."""
        return self.op("Where", self.op("IsNaN", witness), witness, name)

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
