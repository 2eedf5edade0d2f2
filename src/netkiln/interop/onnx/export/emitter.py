"""An ONNX graph while it is written: names, sizes, views that cost no node, and functions.

Elementwise functions and casts get the meaning that they have in the IR.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from netkiln.interop.onnx.source import WEIGHT_MARK
from netkiln.ir.dtypes import DTYPE_TABLE, FLOATS, INTEGERS
from netkiln.ir.graph import Array, Type
from netkiln.ir.primitives import COMPARISONS
from netkiln.ir.sizes import Atom, Shape, Size, product, terms_of


class View(NamedTuple):
    """An array of the IR, held by an ONNX tensor whose axis i is its axis `axes[i]`.

    It repeats along the others. Transposing and repeating wait until an operator needs them, so
    a chain of convolutions stays channels-first, and a bias is never expanded.
    """

    name: str
    axes: tuple[int, ...]
    shape: Shape
    dtype: str

    @staticmethod
    def plain(name: str, type: Type) -> View:
        return View(name, tuple(range(len(type.shape))), *type)

    @property
    def order(self) -> tuple[int, ...]:
        """All axes, in the order that is the cheapest to get."""
        every = tuple(range(len(self.shape)))
        return self.axes if len(self.axes) == len(every) else every


def element_type(dtype: str) -> int:
    """Shifts go through uint64, which is no dtype of the IR."""
    return onnx.TensorProto.UINT64 if dtype == "uint64" else DTYPE_TABLE[dtype].onnx


def described(name: str, type: Type) -> onnx.ValueInfoProto:
    sizes = [size if isinstance(size, int) else str(size) for size in type.shape]
    return helper.make_tensor_value_info(name, element_type(type.dtype), sizes)


class Emitter:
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

    def input(self, name: str, type: Type) -> View:
        self._inputs.append(described(name, type))
        for axis, size in enumerate(type.shape):
            if not isinstance(size, int):
                self._symbols.setdefault(str(size), []).append((name, axis))
        return View.plain(name, type)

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
            if factor != 1 or not atoms:
                factors.append(self.constant([factor]))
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

    def aligned(self, x: View, order: Sequence[int]) -> str:
        """x with its axes in an order, and a size of one, or no axis in front, where it repeats."""
        present = [axis for axis in order if axis in x.axes]
        name = x.name
        if tuple(present) != x.axes:
            name = self.op("Transpose", name, perm=[x.axes.index(axis) for axis in present])
        rest = order[order.index(present[0]) :] if present else []
        gaps = [place for place, axis in enumerate(rest) if axis not in x.axes]
        return self.op("Unsqueeze", name, self.constant(gaps)) if gaps else name

    def dense(self, x: View, order: Sequence[int] | None = None) -> str:
        """All of x, with its axes in an order, by default their own."""
        order = range(len(x.shape)) if order is None else order
        name = self.aligned(x, order)
        if len(x.axes) == len(order):
            return name
        return self.op("Expand", name, self.sizes(1 if a in x.axes else x.shape[a] for a in order))

    def grouped(self, x: View, groups: Sequence[Sequence[int]]) -> str:
        """All of x, with each group of its axes joined into one."""
        order = [axis for group in groups for axis in group]
        joined = [product(x.shape[axis] for axis in group) for group in groups]
        return self.reshape(self.dense(x, order), (x.shape[axis] for axis in order), joined)

    def ungrouped(self, name: str, groups: Sequence[Sequence[int]], type: Type) -> View:
        """The inverse of `grouped`."""
        order = tuple(axis for group in groups for axis in group)
        joined = [product(type.shape[axis] for axis in group) for group in groups]
        return View(self.reshape(name, joined, (type.shape[a] for a in order)), order, *type)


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


Function = Callable[..., str]
"""It takes the graph, the operands' dtype, and the operands."""

LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not", "maximum": "Or", "minimum": "And"}
ERF_TERMS, ERF_LIMIT = 110, 6.0
"""Beyond the limit erf is 1 in float64, and up to it this many terms of its series converge."""


def widened(dtype: str) -> str:
    """A dtype that holds the same values, and for which runtimes have every operator."""
    return {"bool": "int32", "uint8": "int32", "uint32": "int64"}.get(dtype, dtype)


def apply(g: Emitter, function: str, dtype: str, *operands: str) -> str:
    if dtype == "bool" and function in LOGIC:
        return g.op(LOGIC[function], *operands)
    wide, first = widened(dtype), int(function == "where")
    values = [*operands[:first], *(g.cast(x, dtype, wide) for x in operands[first:])]
    if function.startswith("shift"):
        values[1] = g.op("Mod", values[1], g.constant(8 * np.dtype(dtype).itemsize, wide))
    result = FUNCTIONS[function](g, wide, *values)
    return result if function in COMPARISONS else g.cast(result, wide, dtype)


def cast(g: Emitter, x: str, old: str, new: str) -> str:
    if old not in FLOATS or new not in INTEGERS:
        return g.cast(x, old, new)
    # ONNX leaves NaN and values out of range undefined.
    low, high, wide = np.iinfo(new).min, np.iinfo(new).max, widened(new)
    finite = g.op("Where", g.op("Equal", x, x), x, g.constant(0, old))
    inside = g.cast(g.op("Max", finite, g.constant(low, old)), old, wide)
    fits = g.op("Less", finite, g.constant(high, old))
    return g.cast(g.op("Where", fits, inside, g.constant(high, wide)), wide, new)


def _own(kind: str) -> Function:
    return lambda g, dtype, *operands: g.op(kind, *operands)


def _extreme(kind: str, comparison: str, g: Emitter, dtype: str, a: str, b: str) -> str:
    """ONNX Runtime's Max and Min misjudge int64 beyond 2**31."""
    return g.op("Where", g.op(comparison, a, b), a, b) if dtype == "int64" else g.op(kind, a, b)


def _sign(g: Emitter, dtype: str, x: str) -> str:
    if dtype != "int64":
        return g.op("Sign", x)
    above, below = (g.op(kind, x, g.constant(0)) for kind in ("Greater", "Less"))
    return g.op("Sub", g.cast(above, "bool", dtype), g.cast(below, "bool", dtype))


def _root(g: Emitter, dtype: str, x: str) -> str:
    """Guarded, so that whoever trains the file gets the same gradient at zero."""
    zero, one = (g.constant(number, dtype) for number in (0, 1))
    is_zero = g.op("Equal", x, zero)
    return g.op("Where", is_zero, zero, g.op("Sqrt", g.op("Where", is_zero, one, x)))


def _twice_sign(g: Emitter, dtype: str, x: str) -> str:
    zero, two, minus_two = (g.constant(number, dtype) for number in (0, 2, -2))
    signed = g.op("Where", g.op("Less", x, zero), minus_two, two)
    return g.op("Where", g.op("Equal", x, zero), zero, signed)


def _floor_divide(g: Emitter, dtype: str, a: str, b: str) -> str:
    # The lowest integer divided by -1 traps, as division by 0 does; both are products instead.
    is_product = g.op("Or", *(g.op("Equal", b, g.constant(k, dtype)) for k in (0, -1)))
    divisor = g.op("Where", is_product, g.constant(1, dtype), b)
    truncated = g.op("Div", a, divisor)
    rest = g.op("Sub", a, g.op("Mul", truncated, divisor))
    rounded_up = g.op("Not", g.op("Equal", rest, g.op("Mod", a, divisor)))
    quotient = g.op("Sub", truncated, g.cast(rounded_up, "bool", dtype))
    return g.op("Where", is_product, g.op("Mul", a, b), quotient)


def _shift(direction: str, g: Emitter, dtype: str, a: str, count: str) -> str:
    """BitShift is for unsigned integers only."""
    bits, count = g.cast(a, dtype, "uint64"), g.cast(count, dtype, "uint64")
    return g.cast(g.op("BitShift", bits, count, direction=direction), "uint64", dtype)


def _shift_right(g: Emitter, dtype: str, a: str, count: str) -> str:
    sign = g.op("Neg", g.cast(g.op("Less", a, g.constant(0, dtype)), "bool", dtype))
    return g.op("BitwiseXor", _shift("RIGHT", g, dtype, g.op("BitwiseXor", a, sign), count), sign)


def _expm1(g: Emitter, dtype: str, x: str) -> str:
    """tanh(x / 2) * (exp(x) + 1), which keeps its digits near zero."""
    half = g.op("Tanh", g.op("Mul", x, g.constant(0.5, dtype)))
    return g.op("Mul", half, g.op("Add", g.op("Exp", x), g.constant(1, dtype)))


def _log1p(g: Emitter, dtype: str, x: str) -> str:
    """log(1 + x), scaled by how much of x the sum has kept."""
    one = g.constant(1, dtype)
    total = g.op("Add", x, one)
    kept, log = g.op("Sub", total, one), g.op("Log", total)
    scaled = g.op("Where", g.op("Equal", kept, x), log, g.op("Mul", log, g.op("Div", x, kept)))
    return g.op("Where", g.op("Equal", total, one), x, scaled)


def _erf(g: Emitter, dtype: str, x: str) -> str:
    """Runtimes have Erf in float32 only, so float64 sums a series whose terms are all positive."""
    if dtype == "float32":
        return g.op("Erf", x)
    number = functools.partial(g.constant, dtype=dtype)
    x = g.op("Min", g.op("Max", x, number(-ERF_LIMIT)), number(ERF_LIMIT))
    square, total = g.op("Mul", x, x), number(1)
    for n in range(ERF_TERMS, 0, -1):
        ratio = g.op("Mul", square, number(2 / (2 * n + 1)))
        total = g.op("Add", g.op("Mul", total, ratio), number(1))
    front = g.op("Mul", g.op("Exp", g.op("Neg", square)), number(2 / math.sqrt(math.pi)))
    return g.op("Mul", g.op("Mul", x, front), total)


_SAME_NAME = "add abs sqrt exp log relu tanh sigmoid sin cos floor round where equal less"
FUNCTIONS: dict[str, Function] = {
    **{name: _own(name.capitalize()) for name in _SAME_NAME.split()},
    **{name: _own(f"Bitwise{name.capitalize()}") for name in ("and", "or", "xor", "not")},
    "subtract": _own("Sub"),
    "multiply": _own("Mul"),
    "divide": _own("Div"),
    "negative": _own("Neg"),
    "power": _own("Pow"),
    "fmod": lambda g, dtype, a, b: g.op("Mod", a, b, fmod=1),
    "less_equal": _own("LessOrEqual"),
    "not_equal": lambda g, dtype, a, b: g.op("Not", g.op("Equal", a, b)),
    "maximum": functools.partial(_extreme, "Max", "Greater"),
    "minimum": functools.partial(_extreme, "Min", "Less"),
    "sign": _sign,
    "root": _root,
    "twice_sign": _twice_sign,
    "floor_divide": _floor_divide,
    "shift_left": functools.partial(_shift, "LEFT"),
    "shift_right": _shift_right,
    "expm1": _expm1,
    "log1p": _log1p,
    "erf": _erf,
}
