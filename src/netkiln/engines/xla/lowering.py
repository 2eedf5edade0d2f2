"""The rule of each primitive in JAX. It runs while JAX traces, with 64-bit types switched on."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from netkiln.engines.base import INTERRUPTED
from netkiln.engines.rounding import gains_by_rounding
from netkiln.engines.xla import interrupts, windows
from netkiln.engines.xla.functions import FUNCTIONS
from netkiln.engines.xla.interrupts import Pace
from netkiln.engines.xla.rearranging import along_channels, as_loop
from netkiln.ir import primitives as p
from netkiln.ir.along import Argsort, Cumsum
from netkiln.ir.control import has_while, original
from netkiln.ir.convolutions import Convolution, Pooling, as_convolution, as_pooling
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, Program, Region, ordered
from netkiln.ir.sizes import Size, evaluate

Arrays = Sequence[Array]


def scope_of(origin: str) -> str:
    """The name under which XLA's profiles and dumps show the work of a layer."""
    return "nk_" + re.sub(r"[^A-Za-z0-9]", "_", origin)


class Lowering:
    def __init__(self, sizes: Mapping[str, int], precision: str, on_cpu: bool) -> None:
        self.sizes, self.on_cpu, self.rounds = sizes, on_cpu, precision == "bfloat16"
        self.precision = lax.Precision.HIGH if precision == "tf32" else lax.Precision.HIGHEST
        self.pace: Pace | None = None
        """It passes through every loop and branch of a program that has a `While`."""

    def size(self, size: Size) -> int:
        return evaluate(size, self.sizes)

    def type(self, x: Node) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(tuple(map(self.size, x.shape)), x.dtype)

    def step(
        self, program: Program, written: Arrays, read: Arrays, arguments: Arrays, status: Array
    ) -> tuple[Arrays, Arrays, Array]:
        """The next values of the state that is written, the results, and the status.

        XLA cannot leave early, so each update selects its old value unless the status is 0.
        """
        values = dict(zip(program.updates, written)) | dict(zip(program.arguments, arguments))
        values |= zip((x for x in program.state if x not in program.updates), read)
        if has_while(program.roots):
            self.pace = interrupts.FIRST_PACE
            self.run([x for x in ordered(program.roots) if isinstance(x.op, p.MultiResult)], values)
            is_interrupted = (status == 0) & interrupts.has_stopped(self.pace)
            status = lax.select(is_interrupted, np.int32(INTERRUPTED), status)
        self.run(program.checks, values)
        for number, check in enumerate(program.checks, 1):
            status = lax.select((status == 0) & ~values[check], np.int32(number), status)
        holds, updates = status == 0, {}
        for old, new in sorted(program.updates.items(), key=lambda pair: pair[1].serial):
            self.run([new], values)
            with jax.named_scope(scope_of(new.origin)):
                updates[old] = self.gated(holds, new, old, values)
            # Later readers take the selected value, so that the old one can be overwritten.
            if new.operands:
                values[new] = updates[old]
        self.run(program.results, values)
        return [updates[x] for x in program.updates], [values[x] for x in program.results], status

    def gated(self, holds: Array, new: Node, old: Node, values: dict[Node, Any]) -> Any:
        """The new value if the condition holds, else the old. A scatter chooses just its rows."""
        if new is old:
            return values[old]
        if not isinstance(new.op, p.Scatter) or original(new) is not old:
            return lax.select(holds, values[new], values[old])
        base, indices, rows, valid = new.operands
        before = self.gated(holds, base, old, values)
        return self.scatter(new.op, before, values[indices], values[rows], values[valid] & holds)

    def run(self, roots: Iterable[Node], values: dict[Node, Any]) -> None:
        """Add what the roots need to `values`. An operator needs nothing within its pattern."""
        pending, needed = list(roots), dict[Node, Convolution | Pooling | None]()
        while pending:
            if (node := pending.pop()) not in values and node not in needed:
                found = as_convolution(node) or as_pooling(node) if node.dtype in FLOATS else None
                needed[node] = found
                pending += found.operands if found else node.operands
        for node, found in sorted(needed.items(), key=lambda pair: pair[0].serial):
            with jax.named_scope(scope_of(node.origin)):
                values[node] = (
                    self.own_operator(node, found, values) if found else self.evaluate(node, values)
                )

    def call(self, region: Region, arguments: Arrays) -> list[Array]:
        values = dict(zip(region.parameters, arguments))
        self.run(region.results, values)
        return [values[x] for x in region.results]

    def paced(self, region: Region, arguments: Arrays, pace: Pace | None) -> tuple[Arrays, Any]:
        self.pace = pace
        return self.call(region, arguments), self.pace

    def evaluate(self, node: Node, values: dict[Node, Any]) -> Any:
        if twin := along_channels(node) or (as_loop(node, self.size) if self.on_cpu else None):
            self.run([twin], values)
            return values[twin]
        shape, operands = tuple(map(self.size, node.shape)), [values[x] for x in node.operands]
        x: Any = operands[0] if operands else None
        match node.op:
            case p.Constant(value):
                return value
            case p.SizeOf(size):
                return np.array(self.size(size), "int64")
            case p.Iota():
                return lax.iota(node.dtype, *shape)
            case p.Elementwise(function):
                return FUNCTIONS[function](*operands)
            case p.Cast(dtype):
                return lax.convert_element_type(x, dtype)
            case p.Broadcast(_, axes):
                moved = lax.transpose(x, sorted(range(len(axes)), key=axes.__getitem__))
                return lax.broadcast_in_dim(moved, shape, sorted(axes))
            case p.Reshape():
                return lax.reshape(x, shape)
            case p.Slice(axis, start, step):
                first, last = _ends(self.size(start), step, shape[axis])
                return _directed(lax.slice_in_dim(x, first, last + 1, abs(step), axis), axis, step)
            case p.Pad(axis, start, step, _, fill):
                first, last = _ends(self.size(start), step, x.shape[axis])
                padding = [(0, 0, 0)] * len(shape)
                padding[axis] = first, shape[axis] - 1 - last, abs(step) - 1
                return lax.pad(_directed(x, axis, step), x.dtype.type(fill), padding)
            case p.Concat(axis):
                return lax.concatenate(operands, axis)
            case p.Windows(sliding, fill):
                return windows.patches(x, windows.slides(sliding, self.sizes), fill)
            case p.OverlapAdd(sliding):
                return windows.overlap_add(x, windows.slides(sliding, self.sizes), self.type(node))
            case p.Reduce(function, axes):
                start = x.dtype.type(p.identity(function, node.dtype))
                return lax.reduce(x, start, FUNCTIONS[function], axes)
            case p.Contract() as product:
                if self.rounds and gains_by_rounding(node, self.size):
                    operands = [lax.convert_element_type(y, jnp.bfloat16) for y in operands]
                return self.contract(product, node.dtype, *operands)
            case Argsort(axis, reverse):
                return jnp.argsort(x, axis, stable=True, descending=reverse).astype(node.dtype)
            case Cumsum(axis, reverse):
                terms = lax.convert_element_type(x, "float64") if node.dtype in FLOATS else x
                return lax.cumsum(terms, axis, reverse).astype(node.dtype)
            case p.Gather(batch):
                return _batched(_gather, batch)(*operands)
            case p.Scatter() as scatter:
                return self.scatter(scatter, *operands)
            case p.StopGradient():
                return x
            case p.Barrier():
                return lax.optimization_barrier(operands)[0]
            case p.Result(index):
                return x[index]
            case p.Recompute(body):
                return self.call(body, operands)
            case p.Scan() as scan:
                return self.scan(scan, operands)
            case p.While() as loop:
                return self.repeat(loop, operands)
            case p.Cond() as cond:
                branches = (
                    functools.partial(self.paced, region, operands) for region in cond.branches
                )
                results, self.pace = lax.cond(x, *branches, self.pace)
                return results
        raise NotImplementedError(node.op)

    def own_operator(
        self, node: Node, found: Convolution | Pooling, values: Mapping[Node, Array]
    ) -> Array:
        if isinstance(found, Convolution):
            product, precision = node, self.precision
            while not isinstance(product.op, p.Contract):
                (product,) = product.operands
            if self.rounds and gains_by_rounding(product, self.size):
                # JAX cannot transpose a convolution from bfloat16 to float32, but TF32 holds those.
                values = {x: lax.reduce_precision(values[x], 8, 7) for x in found.operands}
                precision = lax.Precision.HIGH
            return windows.convolution(found, values, self.type(node), self.sizes, precision)
        assert isinstance(node.op, p.Reduce)
        sliding = windows.slides(found.sliding.windows, self.sizes)
        pooled = windows.pool(values[found.image], node.op.function, sliding, found.sliding.fill)
        return lax.transpose(pooled, found.order)

    def contract(self, op: p.Contract, dtype: str, a: Array, b: Array) -> Array:
        left, right = op.left, op.right
        if op.result and op.result[0] not in left:  # so that the result needs no transposition
            a, b, left, right = b, a, right, left
        paired = [x for x in op.result if x in left and x in right]
        summed = [x for x in left if x not in op.result]
        axes: Any = [
            [[side.index(x) for x in own] for side in (left, right)] for own in (summed, paired)
        ]
        labels = paired + [x for x in (*left, *right) if x not in (*paired, *summed)]
        product = lax.dot_general(a, b, axes, self.precision, dtype)
        return lax.transpose(product, [labels.index(x) for x in op.result])

    def scatter(self, op: p.Scatter, base: Array, *others: Array) -> Array:
        write = _batched(functools.partial(_scatter, op.function), op.batch)
        written = write(lax.transpose(base, op.order), *others)
        return lax.transpose(written, [op.order.index(axis) for axis in range(base.ndim)])

    def scan(self, op: p.Scan, operands: Arrays) -> list[Array]:
        first, shared = operands[: op.carries], operands[op.carries + op.sequences :]
        sequences = operands[op.carries : op.carries + op.sequences]

        def advance(
            state: tuple[Arrays, Any], current: Arrays
        ) -> tuple[tuple[Arrays, Any], Arrays]:
            results, pace = self.paced(op.body, [*state[0], *current, *shared], state[1])
            return (results[: op.carries], pace), results[op.carries :]

        length = self.size(op.length)
        (last, self.pace), outputs = lax.scan(
            advance, (first, self.pace), sequences, length, op.reverse
        )
        return [*last, *outputs]

    def repeat(self, op: p.While, operands: Arrays) -> Arrays:
        def goes_on(state: tuple[Arrays, Any]) -> Array:
            return state[0][0] & ~interrupts.has_stopped(state[1])

        def turn(state: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
            results, pace = self.paced(op.body, [*state[0], *operands[op.carries :]], state[1])
            return results, interrupts.after_a_turn(pace)

        last, self.pace = lax.while_loop(goes_on, turn, (operands[: op.carries], self.pace))
        return last


def _ends(start: int, step: int, count: int) -> list[int]:
    return sorted([start, start + (count - 1) * step])


def _directed(x: Array, axis: int, step: int) -> Array:
    return x if step > 0 else lax.rev(x, [axis])


def _batched(function: Callable[..., Array], axes: int) -> Callable[..., Array]:
    return _batched(jax.vmap(function), axes - 1) if axes else function


def _clamped(indices: Array, size: int) -> Array:
    return lax.clamp(np.int64(0), lax.convert_element_type(indices, "int64"), np.int64(size - 1))


def _gather(x: Array, indices: Array) -> Array:
    return jnp.asarray(x).at[_clamped(indices, len(x))].get(mode="promise_in_bounds")


def _scatter(function: str, base: Array, indices: Array, values: Array, valid: Array) -> Array:
    """An index past the end writes nothing."""
    if function == "add" and base.dtype == "float32" and indices.size > 2**16:  # loses no term
        wide = _scatter(function, base.astype("float64"), indices, values.astype("float64"), valid)
        return wide.astype("float32")
    size = len(base)
    places = jnp.where(valid, _clamped(indices, size), size).ravel()
    values = jnp.reshape(values, (len(places), *base.shape[1:]))
    if function == "set" and len(places) > 1:  # XLA does not promise which of several values stays
        order = jnp.argsort(places, stable=True)
        places, values = places[order], values[order]
        places = jnp.where(places == jnp.append(places[1:], size), size, places)
    method = {"maximum": "max", "minimum": "min"}.get(function, function)
    written: Array = getattr(jnp.asarray(base).at[places], method)(values, mode="drop")
    return written
