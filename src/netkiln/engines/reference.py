"""The NumPy engine: slow, short, and the definition of what each primitive means."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netkiln.engines.base import Cell, CheckFailed, Profile, call_each
from netkiln.ir import primitives as p
from netkiln.ir import sizes as symbolic
from netkiln.ir.along import Argsort, Cumsum
from netkiln.ir.dtypes import FLOATS, INTEGERS
from netkiln.ir.graph import Array, Node, Program, Region, ordered
from netkiln.support import forks

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": lambda a, b: a << (b & (8 * a.itemsize - 1)),
    "shift_right": lambda a, b: a >> (b & (8 * a.itemsize - 1)),
    "relu": lambda x: np.maximum(x, 0),
    "root": np.sqrt,
    "twice_sign": lambda x: np.where(x == 0, 0, np.copysign(2, x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[float]),
}
FUNCTIONS |= {name: getattr(np, name) for name in p.ELEMENTWISE if name not in FUNCTIONS}

_EVERY_LOCK = forks.new_lock()


class ReferenceRunner:
    def __init__(self, program: Program, state: Sequence[Cell], sizes: Mapping[str, int]) -> None:
        self.program, self.cells, self.sizes = program, dict(zip(program.state, state)), sizes

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        with _EVERY_LOCK if self.program.locks else contextlib.nullcontext():
            return self.run(arguments)

    def series(self, calls: Sequence[Sequence[Array]]) -> None:
        call_each(self, calls)

    def run(self, arguments: Sequence[Array]) -> list[Array]:
        values = self.values(self.program.roots, arguments)
        for index, check in enumerate(self.program.checks):
            if not values[check]:
                raise CheckFailed(index)
        for old, new in self.program.updates.items():
            self.cells[old].write(values[new])
        return [np.array(values[x], order="C") for x in self.program.results]

    def values(self, roots: Sequence[Node], arguments: Sequence[Array]) -> dict[Node, Array]:
        """The value of any nodes over the program's parameters. Changes nothing."""
        given = dict(zip(self.program.arguments, arguments))
        for x, cell in self.cells.items():
            # A copy outlives a write, and leaves a device its value. Frozen weights may be huge.
            given[x] = cell.read() if x in self.program.updates or cell.replica else cell.array
        with np.errstate(all="ignore"):
            return Interpreter(self.sizes).run(roots, given)

    def profile(self, arguments: Sequence[Array]) -> Profile:
        start = time.perf_counter()
        self.values(self.program.roots, arguments)
        return Profile("numpy", 0, (), time.perf_counter() - start)

    def stage_texts(self, stages: Sequence[str]) -> tuple[str, dict[str, str]]:
        return "numpy", {}


class Interpreter:
    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes

    def size(self, size: symbolic.Size) -> int:
        return symbolic.evaluate(size, self.sizes)

    def run(self, roots: Sequence[Node], given: Mapping[Node, Array]) -> dict[Node, Array]:
        values: dict[Node, Any] = dict(given)
        for node in ordered(roots):
            if node not in values:
                value = self.evaluate(node, [values[x] for x in node.operands])
                is_array = not isinstance(node.op, p.MultiResult)
                values[node] = np.asarray(value, node.dtype) if is_array else value
        return values

    def call(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        values = self.run(region.results, dict(zip(region.parameters, arguments)))
        return [values[x] for x in region.results]

    def evaluate(self, node: Node, operands: list[Any]) -> Any:
        shape = tuple(map(self.size, node.shape))
        x: Any = operands[0] if operands else None
        match node.op:
            case p.Constant(value):
                return value
            case p.SizeOf(size):
                return self.size(size)
            case p.Iota():
                return np.arange(*shape)
            case p.Elementwise(function):
                return FUNCTIONS[function](*operands)
            case p.Cast(dtype):
                return _cast(x, dtype)
            case p.Broadcast(_, axes):
                padded = x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
                return np.broadcast_to(np.moveaxis(padded, range(x.ndim), axes), shape)
            case p.Reshape():
                return x.reshape(shape)
            case p.Slice(axis, start, step):
                return x.take(self.size(start) + step * np.arange(shape[axis]), axis)
            case p.Pad(axis, start, step, _, fill):
                result = np.full(shape, fill, x.dtype)
                places = self.size(start) + step * np.arange(x.shape[axis])
                result[(slice(None),) * axis + (places,)] = x
                return result
            case p.Concat(axis):
                return np.concatenate(operands, axis)
            case p.Windows(windows, fill):
                result = np.full(shape, fill, x.dtype)
                for in_windows, in_array in self.taps(windows, x.ndim):
                    result[in_windows] = x[in_array]
                return result
            case p.OverlapAdd(windows):
                result = np.zeros(shape, x.dtype)
                for in_windows, in_array in self.taps(windows, len(shape)):
                    result[in_array] += x[in_windows]
                return result
            case p.Reduce(function, axes):
                wide = "float64" if x.dtype.name in FLOATS else x.dtype
                return FUNCTIONS[function].reduce(x, axes, wide)  # type: ignore[attr-defined]
            case p.Contract(left, right, labels):
                return np.einsum(x, left, operands[1], right, labels, optimize=True)
            case Argsort(axis, False):
                return np.argsort(x, axis, stable=True)
            case Argsort(axis, True):
                rising = np.argsort(np.flip(x, axis), axis, stable=True)
                return shape[axis] - 1 - np.flip(rising, axis)
            case Cumsum(axis, reverse):
                flips, wide = (
                    (axis,) if reverse else (),
                    "float64" if node.dtype in FLOATS else None,
                )
                return np.flip(np.cumsum(np.flip(x, flips), axis, wide), flips)
            case p.Gather(batch):
                return x[_places(operands[1], batch, x.shape[batch])]
            case p.Scatter() as scatter:
                return _scatter(scatter, *operands)
            case p.StopGradient() | p.Barrier():
                return x
            case p.Result(index):
                return x[index]
            case p.Recompute(body):
                return self.call(body, operands)
            case p.Cond() as cond:
                return self.call(cond.branches[0 if x else 1], operands)
            case p.While(body, carries):
                while operands[0]:
                    operands[:carries] = self.call(body, operands)
                return operands[:carries]
            case p.Scan() as scan:
                return self.scan(scan, operands)
        raise NotImplementedError(node.op)

    def taps(self, windows: Sequence[p.Window], rank: int) -> Iterator[tuple[Any, Any]]:
        """For each tap, the windows in which it lies inside the array, and where it lies."""
        for taps in itertools.product(*(range(window.taps) for window in windows)):
            in_windows, in_array = [slice(None)] * rank, [slice(None)] * rank
            for window, tap in zip(windows, taps):
                start, stride = tap * window.dilation - self.size(window.before), window.stride
                first = max(0, -(start // stride))
                end = min(
                    self.size(window.positions), -((start - self.size(window.length)) // stride)
                )
                end = max(first, end)
                in_windows[window.axis] = slice(first, end)
                in_array[window.axis] = slice(start + first * stride, start + end * stride, stride)
            yield (*in_windows, *taps), tuple(in_array)

    def scan(self, op: p.Scan, operands: list[Array]) -> list[Array]:
        carries, shared = operands[: op.carries], operands[op.carries + op.sequences :]
        sequences = operands[op.carries : op.carries + op.sequences]
        direction, outputs = -1 if op.reverse else 1, []
        for step in range(self.size(op.length))[::direction]:
            results = self.call(op.body, [*carries, *(x[step, ...] for x in sequences), *shared])
            carries = results[: op.carries]
            outputs.append(results[op.carries :])
        return carries + [np.stack(steps[::direction]) for steps in zip(*outputs)]


def _cast(x: Array, dtype: str) -> Array:
    if x.dtype.name in FLOATS and dtype in INTEGERS:
        limits, wide = np.iinfo(dtype), np.nan_to_num(x.astype("float64"))
        inside = np.maximum(wide, limits.min).astype(dtype)
        return np.where(wide >= limits.max, limits.max, inside)
    return x.astype(dtype)


def _places(indices: Array, batch: int, size: int) -> tuple[Array, ...]:
    grids = np.indices(indices.shape, sparse=True)[:batch]
    return (*grids, np.clip(indices.astype("int64"), 0, size - 1))


def _scatter(op: p.Scatter, base: Array, indices: Array, values: Array, valid: Array) -> Array:
    if op.function == "add" and base.dtype == "float32" and indices.size > 2**16:  # loses no term
        wide = _scatter(op, base.astype("float64"), indices, values.astype("float64"), valid)
        return wide.astype("float32")
    result = base.copy()
    view = result.transpose(op.order)
    every = _places(indices, op.batch, view.shape[op.batch])
    places, values = tuple(np.broadcast_to(x, valid.shape)[valid] for x in every), values[valid]
    if op.function == "set":  # NumPy does not promise which of several values stays
        flat = np.ravel_multi_index(places, view.shape[: op.batch + 1])
        last = len(flat) - 1 - np.unique(flat[::-1], return_index=True)[1]
        view[tuple(x[last] for x in places)] = values[last]
    else:
        FUNCTIONS[op.function].at(view, places, values)  # type: ignore[attr-defined]
    return result
