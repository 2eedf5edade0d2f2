"""The expression for one element of a node, in terms of the buffers that it is computed from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.kernels import Kernel, Reduction
from netkiln.engines.native.lower.storage import reshape_groups
from netkiln.engines.native.lower.words import WordContract, Words
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node
from netkiln.ir.sizes import Shape, Size, coefficient, row_major, substitute, symbol, total

Reader: TypeAlias = Callable[[Shape], Expr]


def loop_axes(shape: Shape, prefix: str) -> tuple[dict[str, Size], Shape]:
    """A loop for each axis that is longer than one, and the position that they run through."""
    names = [f"{prefix}{axis}" for axis in range(len(shape))]
    position = tuple(0 if size == 1 else symbol(name) for name, size in zip(names, shape))
    return {name: size for name, size in zip(names, shape) if size != 1}, position


def unravel(flat: Size, shape: Shape) -> Shape:
    """Written so that the quotients cancel when it is multiplied by contiguous strides."""
    quotients = [flat // stride for stride in row_major(shape)]
    return tuple(q - size * outer for q, size, outer in zip(quotients, shape, [0, *quotients]))


class Indexer:
    """`readers` holds the nodes that are in memory already. All others are worked out in place."""

    def __init__(self, lookups: Iterator[int]) -> None:
        self.readers: dict[Node, Reader] = {}
        self.known: dict[tuple[Node, Shape], Expr] = {}
        self.lookups = lookups

    def read(self, node: Node, at: Shape) -> Expr:
        if node in self.readers:
            return self.readers[node](at)
        if (node, at) not in self.known:
            self.known[node, at] = self.compute(node, at)
        return self.known[node, at]

    def compute(self, node: Node, at: Shape) -> Expr:
        x = node.operands[0] if node.operands else node
        match node.op:
            case p.Constant(value):
                return e.literal(value.item(), node.dtype)
            case p.SizeOf(size):
                return Expr("index", node.dtype, None, (size,))
            case p.Iota():
                return Expr("index", node.dtype, None, at)
            case p.Elementwise(function):
                return e.apply(function, *(self.read(y, at) for y in node.operands))
            case p.Cast(dtype):
                return Expr("apply", dtype, "cast", (), self.read(x, at))
            case p.Barrier():
                return self.read(x, at)
            case p.Broadcast(_, axes):
                return self.read(x, tuple(at[axis] for axis in axes))
            case p.Reshape():
                return self.read(x, _before_reshape(at, x.shape, node.shape))
            case p.Slice(axis, start, step):
                return self.read(x, p.replaced(at, axis, start + step * at[axis]))
            case p.Pad(axis, start, step, _, fill):
                distance = (at[axis] - start) * (1 if step > 0 else -1)
                index, conditions = _on_grid(distance, abs(step), x.shape[axis])
                inside = self.read(x, p.replaced(at, axis, index))
                return e.guard(conditions, inside, e.literal(fill, x.dtype))
            case p.Windows(windows):
                position = list(at[: x.rank])
                for window, tap in zip(windows, at[x.rank :]):
                    position[window.axis] = at[window.axis] * window.stride + tap * window.dilation
                return self.read(x, tuple(position))
            case Words() as op:
                return op.element(node, at, self.read)
            case p.Gather(batch):
                end = node.operands[1].rank
                found = self.read(node.operands[1], at[:end])
                return self.look_up(
                    found, x.shape[batch], lambda i: self.read(x, (*at[:batch], i, *at[end:]))
                )
        raise NotImplementedError(node.op)

    def look_up(self, index: Expr, length: Size, body: Callable[[Size], Expr]) -> Expr:
        name = f"l{next(self.lookups)}"
        value = body(symbol(name))
        return Expr("lookup", value.dtype, name, (length,), index, value)

    def reduction(self, node: Node, at: Shape) -> Reduction:
        x = node.operands[0]
        match node.op:
            case p.Reduce(function, reduced):
                axes, inner = loop_axes(tuple(x.shape[axis] for axis in reduced), "r")
                sources = iter(at), iter(inner)
                position = tuple(next(sources[axis in reduced]) for axis in range(x.rank))
                return Reduction(function, axes, self.read(x, position))
            case p.Contract(left, right, result) as op:
                summed = {k: s for k, s in op.sizes(*node.operands).items() if k not in result}
                axes, inner = loop_axes(tuple(summed.values()), "r")
                index = dict(zip((*result, *summed), at + inner))
                a = self.read(x, tuple(index[label] for label in left))
                b = self.read(node.operands[1], tuple(index[label] for label in right))
                function = op.function if isinstance(op, WordContract) else "multiply"
                return Reduction("add", axes, Expr("apply", node.dtype, function, (), a, b))
            case p.OverlapAdd(windows):
                return self.overlap_add(x, windows, at)
        raise NotImplementedError(node.op)

    def overlap_add(self, x: Node, windows: Sequence[p.Window], at: Shape) -> Reduction:
        """A sum over the taps that lie at this place. The others are skipped, not multiplied."""
        joins = isinstance(x.op, p.Contract) and x not in self.readers
        # Where windows do not overlap, the place tells the tap. A contraction's weights would then
        # differ from place to place and be packed anew for each, so it searches all the same.
        told = [not joins and w.dilation == 1 and w.taps <= w.stride for w in windows]
        axes, taps = loop_axes(tuple(1 if t else w.taps for t, w in zip(told, windows)), "w")
        position, conditions = list(at), []
        for window, tap, is_told in zip(windows, taps, told):
            place = at[window.axis] + window.before
            if is_told:
                tap = place % window.stride
                if window.taps < window.stride:
                    conditions.append(window.taps - 1 - tap)
                index = place // window.stride
                conditions += [window.positions - 1 - index]
            else:
                distance = place - tap * window.dilation
                index, on_grid = _on_grid(distance, window.stride, window.positions)
                conditions += on_grid
            position[window.axis] = index
            position.append(tap)
        if joins:
            _, inner, term = self.reduction(x, tuple(position))
            axes |= inner
        else:
            term = self.read(x, tuple(position))
        return Reduction("add", axes, e.guard(conditions, term, e.literal(0, x.dtype)))


def unrolled(reduction: Reduction) -> Expr:
    """A reduction over a few terms as one expression, which can fuse like any other."""
    counts = [size for size in reduction.axes.values() if isinstance(size, int)]
    result = None
    for point in itertools.product(*map(range, counts)):
        change = e.substitution(dict(zip(reduction.axes, point, strict=True)))
        term = e.transformed([reduction.term], change)[reduction.term]
        result = term if result is None else e.apply(reduction.function, result, term)
    assert result is not None
    return result


def _on_grid(distance: Size, step: int, count: Size) -> tuple[Size, list[Size]]:
    """Which of `count` points, `step` apart, lies at this distance, and the conditions for it."""
    index = distance // step
    return index, [distance, count - 1 - index, index * step - distance]


def _before_reshape(at: Shape, old: Shape, new: Shape) -> Shape:
    position: list[Size] = [0] * len(old)
    for sources, results in reshape_groups(old, new):
        strides = row_major(tuple(new[axis] for axis in results))
        flat = total(at[axis] * stride for axis, stride in zip(results, strides))
        for axis, index in zip(sources, unravel(flat, tuple(old[axis] for axis in sources))):
            position[axis] = index
    return tuple(position)


def without_idle_guards(kernel: Kernel) -> Kernel:
    """Drop the bounds checks that hold at every point of the kernel."""
    axes = {**kernel.axes, **(kernel.reduction.axes if kernel.reduction else {})}

    def pruned(x: Expr) -> Expr:
        if x.op != "guard":
            return x
        return e.guard([c for c in x.indices if not _always_holds(c, axes)], *x.operands)

    return kernel.changed(pruned)


def _always_holds(condition: Size, axes: Mapping[str, Size]) -> bool:
    """A linear condition is lowest at a corner of the loops."""
    for axis, extent in axes.items():
        slope = coefficient(condition, axis)
        if not isinstance(slope, int):
            return False
        condition = substitute(condition, {axis: 0 if slope >= 0 else extent - 1})
    return isinstance(condition, int) and condition >= 0
