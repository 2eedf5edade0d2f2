"""The primitives and their type rules. Every size is at least one."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from netkiln.ir.dtypes import DTYPES, FLOATS, INTEGERS, extreme
from netkiln.ir.graph import Array, Node, Primitive, Region, Type
from netkiln.ir.sizes import Shape, Size, product, total

NUMBERS = (*INTEGERS, *FLOATS)
BITS = ("bool", *INTEGERS)

ELEMENTWISE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["add", "subtract", "multiply", "negative", "abs", "sign"], NUMBERS),
    **dict.fromkeys(["floor_divide", "shift_left", "shift_right"], INTEGERS),
    **dict.fromkeys(["divide", "power", "sqrt", "exp", "expm1", "log", "log1p"], FLOATS),
    **dict.fromkeys(["relu", "tanh", "sigmoid", "erf", "sin", "cos", "floor", "round"], FLOATS),
    "fmod": FLOATS,  # the exact remainder, with the sign of the dividend
    "root": FLOATS,  # as "sqrt", but with a gradient of zero at zero
    "twice_sign": FLOATS,  # 0 at zero, else 2 with the sign bit of its operand
    **dict.fromkeys(["and", "or", "xor", "not"], BITS),
    **dict.fromkeys(["maximum", "minimum", "where"], DTYPES),
    **dict.fromkeys(["equal", "not_equal", "less", "less_equal"], DTYPES),
}
"""The elementwise functions, each with the dtypes that it takes."""

COMPARISONS = ("equal", "not_equal", "less", "less_equal")
REDUCTIONS = ("add", "maximum", "minimum")


def replaced(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def identity(function: str, dtype: str) -> float:
    """The value that a reduction starts from."""
    return 0 if function == "add" else extreme(dtype, highest=function == "minimum")


@dataclass(frozen=True, eq=False)
class Parameter(Primitive):
    """A value that comes from outside a program or region."""

    type: Type

    def infer(self, *operands: Node) -> Type:
        return self.type


@dataclass(frozen=True)
class Constant(Primitive):
    value: Array = field(compare=False, repr=False)
    digest: str = field(init=False)
    type: Type = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        content = hashlib.sha256(self.value.tobytes()).hexdigest()
        object.__setattr__(self, "digest", f"{self.value.dtype.char}{self.value.shape}{content}")
        object.__setattr__(self, "type", Type(self.value.shape, self.value.dtype.name))

    def infer(self, *operands: Node) -> Type:
        return self.type


@dataclass(frozen=True)
class SizeOf(Primitive):
    """A symbolic size as a scalar."""

    size: Size

    def infer(self, *operands: Node) -> Type:
        return Type((), "int64")


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, ..., size - 1."""

    size: Size
    dtype: str = "int32"

    def infer(self, *operands: Node) -> Type:
        return Type((self.size,), self.dtype)


@dataclass(frozen=True)
class Elementwise(Primitive):
    """A function from `ELEMENTWISE`, on operands of one shape.

    `maximum`, `minimum` and `relu` pass NaN on. An integer divided by zero is zero, and a shift
    counts modulo the width of its dtype.
    """

    function: str

    def infer(self, *operands: Node) -> Type:
        shape, dtype = operands[-1].shape, operands[-1].dtype
        for x in operands:
            is_condition = self.function == "where" and x is operands[0]
            assert x.shape == shape and (is_condition or x.dtype == dtype), (self, operands)
        assert dtype in ELEMENTWISE[self.function], (self, operands)
        return Type(shape, "bool" if self.function in COMPARISONS else dtype)


FUNCTIONS = {function: Elementwise(function) for function in ELEMENTWISE}


@dataclass(frozen=True)
class Cast(Primitive):
    """Floats become integers by truncation, saturating, with NaN as zero. Integers wrap."""

    dtype: str

    def infer(self, *operands: Node) -> Type:
        return Type(operands[0].shape, self.dtype)


@dataclass(frozen=True)
class Broadcast(Primitive):
    """Move axis i to `axes[i]`, and repeat along the other axes of `shape`. Also transposes."""

    shape: Shape
    axes: tuple[int, ...]

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        assert tuple([self.shape[axis] for axis in self.axes]) == x.shape, (self, x)
        return Type(self.shape, x.dtype)


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: Shape

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        gap = product(self.shape) - product(x.shape)
        assert gap == 0 or not isinstance(gap, int), (self, x)
        return Type(self.shape, x.dtype)


@dataclass(frozen=True)
class Slice(Primitive):
    """result[i] = x[start + i * step] along one axis. The step may be negative."""

    axis: int
    start: Size
    step: int
    size: Size

    def infer(self, *operands: Node) -> Type:
        return Type(replaced(operands[0].shape, self.axis, self.size), operands[0].dtype)


@dataclass(frozen=True)
class Pad(Primitive):
    """result[start + i * step] = x[i] along one axis, and `fill` elsewhere."""

    axis: int
    start: Size
    step: int
    size: Size
    fill: float = 0

    def infer(self, *operands: Node) -> Type:
        return Type(replaced(operands[0].shape, self.axis, self.size), operands[0].dtype)


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def infer(self, *operands: Node) -> Type:
        assert len({(replaced(x.shape, self.axis, 1), x.dtype) for x in operands}) == 1, operands
        size = total(x.shape[self.axis] for x in operands)
        return Type(replaced(operands[0].shape, self.axis, size), operands[0].dtype)


class Window(NamedTuple):
    """Tap t of window p lies at p * stride + t * dilation - before, on an axis of `length`."""

    axis: int
    length: Size
    positions: Size
    taps: int
    stride: int
    dilation: int
    before: Size

    @property
    def reach(self) -> Size:
        """The length that the windows cover, padding included."""
        return (self.positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Windows(Primitive):
    """Sliding windows: each axis counts positions, and one axis of taps is appended for each.

    Taps outside the operand read `fill`. A convolution is a contraction of windows, and pooling
    is a reduction of them.
    """

    windows: tuple[Window, ...]
    fill: float = 0

    def infer(self, *operands: Node) -> Type:
        shape = operands[0].shape
        for window in self.windows:
            assert shape[window.axis] == window.length, (self, operands)
            shape = (*replaced(shape, window.axis, window.positions), window.taps)
        return Type(shape, operands[0].dtype)


@dataclass(frozen=True)
class OverlapAdd(Primitive):
    """The transpose of `Windows`: add each tap to the place where it lies."""

    windows: tuple[Window, ...]

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        shape = x.shape[: x.rank - len(self.windows)]
        for window, taps in zip(self.windows, x.shape[len(shape) :]):
            assert (shape[window.axis], taps) == (window.positions, window.taps), (self, x)
            shape = replaced(shape, window.axis, window.length)
        return Type(shape, x.dtype)


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combine the elements along `axes` with a function from `REDUCTIONS`."""

    function: str
    axes: tuple[int, ...]

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        assert self.function in REDUCTIONS and x.dtype in ELEMENTWISE[self.function], (self, x)
        return Type(tuple(s for axis, s in enumerate(x.shape) if axis not in self.axes), x.dtype)


@dataclass(frozen=True)
class Contract(Primitive):
    """An einsum of two operands, in which every label stands in at least two of the three lists."""

    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]

    def sizes(self, left: Node, right: Node) -> dict[int, Size]:
        return dict(zip(self.left + self.right, left.shape + right.shape, strict=True))

    def infer(self, *operands: Node) -> Type:
        left, right = operands
        sizes = self.sizes(left, right)
        assert left.dtype == right.dtype and left.dtype in NUMBERS, operands
        assert tuple(sizes[label] for label in self.left) == left.shape, (self, operands)
        assert set(self.left) ^ set(self.right) <= set(self.result), self
        return Type(tuple(sizes[label] for label in self.result), left.dtype)


@dataclass(frozen=True)
class Gather(Primitive):
    """result[b..., i..., r...] = x[b..., indices[b..., i...], r...], with `batch` axes b.

    Indices are clamped, so that no program reads outside an array. A check reports them.
    """

    batch: int

    def infer(self, *operands: Node) -> Type:
        x, indices = operands
        assert x.shape[: self.batch] == indices.shape[: self.batch], operands
        assert indices.dtype in INTEGERS, operands
        return Type(indices.shape + x.shape[self.batch + 1 :], x.dtype)


@dataclass(frozen=True)
class Scatter(Primitive):
    """`base`, with `values` written where `Gather(batch)` would read them at `indices`.

    The operands are base, indices, values and valid. `order` lists the axes of the base as that
    gather has them. `valid` has the shape of the indices, and where it is false nothing is written.
    `function` is one of `REDUCTIONS`, which combines a value with what lies there, or "set". Of
    values that are set at one place, the last stays.
    """

    function: str
    batch: int
    order: tuple[int, ...]

    def infer(self, *operands: Node) -> Type:
        base, indices, values, valid = operands
        shape = tuple(base.shape[axis] for axis in self.order)
        assert shape[: self.batch] == indices.shape[: self.batch], operands
        assert values.type == (indices.shape + shape[self.batch + 1 :], base.dtype), operands
        assert indices.dtype in INTEGERS and valid.type == (indices.shape, "bool"), operands
        assert self.function == "set" or base.dtype in ELEMENTWISE[self.function], operands
        return base.type


@dataclass(frozen=True)
class StopGradient(Primitive):
    """The first operand, which gets no gradient. A second, of its type, gets it instead."""

    def infer(self, *operands: Node) -> Type:
        return operands[0].type


@dataclass(frozen=True)
class Barrier(Primitive):
    """The first operand, once the others exist. Work on it is not merged with work on that one."""

    def infer(self, *operands: Node) -> Type:
        return operands[0].type


class MultiResult(Primitive):
    """A primitive whose node is no array: `Result` picks each of its values."""

    body: Region
    """It has one parameter for each operand."""

    def result_types(self) -> list[Type]:
        raise NotImplementedError

    @cached_property
    def types(self) -> list[Type]:
        return self.result_types()

    def infer(self, *operands: Node) -> Type:
        return Type((), "results")

    def results(self, *operands: Node) -> list[Node]:
        node = self(*operands)
        return [Result(index)(node) for index in range(len(self.types))]


@dataclass(frozen=True)
class Result(Primitive):
    index: int

    def infer(self, *operands: Node) -> Type:
        assert isinstance(operands[0].op, MultiResult)
        return operands[0].op.types[self.index]


@dataclass(frozen=True)
class Scan(MultiResult):
    """Run `body` for each of `length` steps, last to first if `reverse`.

    The operands are `carries` first values, then `sequences` arrays whose first axis is the step,
    then values that every step sees. The body takes them in that order, one step of each sequence,
    and gives the next carries, then any outputs. The results are the last carries, then each
    output stacked along a new first axis.
    """

    body: Region
    length: Size
    carries: int
    sequences: int
    reverse: bool = False

    def result_types(self) -> list[Type]:
        last, outputs = self.body.results[: self.carries], self.body.results[self.carries :]
        return [x.type for x in last] + [Type((self.length, *x.shape), x.dtype) for x in outputs]

    def infer(self, *operands: Node) -> Type:
        for index, (x, inner) in enumerate(zip(operands, self.body.parameters, strict=True)):
            steps = (self.length,) if 0 <= index - self.carries < self.sequences else ()
            assert x.type == Type(steps + inner.shape, inner.dtype), (index, x, inner)
        assert [x.type for x in operands[: self.carries]] == self.result_types()[: self.carries]
        return super().infer()


@dataclass(frozen=True)
class While(MultiResult):
    """Run `body` as long as the first carry, a bool, holds.

    The operands are `carries` first values, then values that every turn sees. The body gives the
    next carries, and the results are the last. Only a loop that `is_counted` has a gradient.
    """

    body: Region
    carries: int
    is_counted: bool

    def result_types(self) -> list[Type]:
        return [x.type for x in self.body.results]

    def infer(self, *operands: Node) -> Type:
        assert [x.type for x in operands] == [x.type for x in self.body.parameters], operands
        assert [x.type for x in operands[: self.carries]] == self.result_types(), operands
        assert operands[0].type == ((), "bool"), operands
        return super().infer()


@dataclass(frozen=True)
class Cond(MultiResult):
    """The first half of the results of `body` if the first operand holds, else the second half.

    Only the half that is given is computed.
    """

    body: Region

    @property
    def branches(self) -> tuple[Region, Region]:
        parameters, results = self.body.parameters, self.body.results
        half = len(results) // 2
        return Region(parameters, results[:half]), Region(parameters, results[half:])

    def result_types(self) -> list[Type]:
        return [x.type for x in self.branches[0].results]

    def infer(self, *operands: Node) -> Type:
        assert [x.type for x in operands] == [x.type for x in self.body.parameters], operands
        assert [x.type for x in self.branches[1].results] == self.result_types(), operands
        assert operands[0].type == ((), "bool"), operands
        return super().infer()


@dataclass(frozen=True)
class Recompute(MultiResult):
    """Call `body`. Its gradient runs the body again instead of keeping its intermediate values."""

    body: Region

    def result_types(self) -> list[Type]:
        return [x.type for x in self.body.results]

    def infer(self, *operands: Node) -> Type:
        assert [x.type for x in operands] == [x.type for x in self.body.parameters], operands
        return super().infer()
