"""How each primitive is written in ONNX, in a form that is right for any use of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import helper

from netkiln.interop.onnx.export import functions
from netkiln.interop.onnx.export.functions import widened
from netkiln.interop.onnx.export.graph import Graph, Value, described, pruned
from netkiln.interop.onnx.export.windows import covered, own_operator, padded
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, Primitive, Type, ordered
from netkiln.ir.sizes import Shape, Size, maximum, product

REDUCTIONS = {"add": "ReduceSum", "maximum": "ReduceMax", "minimum": "ReduceMin"}


def translate(g: Graph, roots: Sequence[Node], given: Mapping[Node, Value]) -> list[Value]:
    """Write what the roots need, given the values of the parameters."""
    values: dict[Node, Any] = dict(given)
    for node in ordered(roots):
        if node not in values:
            g.label = node.origin.partition(" (")[0] or g.label
            operands = (values[x] for x in node.operands)
            rule = RULES[type(node.op)]
            values[node] = own_operator(g, node, values) or rule(g, node.op, node.type, *operands)
    return [values[x] for x in roots]


def _elementwise(g: Graph, op: p.Elementwise, type: Type, *operands: Value) -> Value:
    used = {axis for x in operands for axis in x.axes}
    widest = max((x.axes for x in operands), key=len)
    order = widest if len(widest) == len(used) else tuple(sorted(used))
    names = (g.aligned(x, order) for x in operands)
    return Value(functions.apply(g, op.function, operands[-1].dtype, *names), order, *type)


def _cast(g: Graph, op: p.Cast, type: Type, x: Value) -> Value:
    return Value(functions.cast(g, x.name, x.dtype, op.dtype), x.axes, *type)


def _broadcast(g: Graph, op: p.Broadcast, type: Type, x: Value) -> Value:
    return Value(x.name, tuple(op.axes[axis] for axis in x.axes), *type)


def _reshape(g: Graph, op: p.Reshape, type: Type, x: Value) -> Value:
    """If the axes that change lie side by side in x, the others keep the order that they have."""
    front = _common_start(x.shape, op.shape)
    back = _common_start(x.shape[front:][::-1], op.shape[front:][::-1])
    old, new = (range(front, len(shape) - back) for shape in (x.shape, op.shape))
    order = x.order
    place = order.index(front) if old else order.index(front - 1) + 1 if front else 0
    if order[place : place + len(old)] != tuple(old):
        order, place = tuple(range(len(x.shape))), front
    moved = [axis + (len(new) - len(old)) * (axis >= front) for axis in order]
    axes = (*moved[:place], *new, *moved[place + len(old) :])
    name = g.reshape(g.dense(x, order), (x.shape[a] for a in order), (op.shape[a] for a in axes))
    return Value(name, axes, *type)


def _common_start(a: Shape, b: Shape) -> int:
    return next((i for i, (m, n) in enumerate(zip(a, b)) if m != n), min(len(a), len(b)))


def _slice(g: Graph, op: p.Slice, type: Type, x: Value) -> Value:
    if op.axis not in x.axes:
        return Value(x.name, x.axes, *type)
    place, last = x.axes.index(op.axis), op.start + (op.size - 1) * op.step
    # Going down, the end counts from the back, as only that can name the place before the first.
    end = last + 1 if op.step > 0 else last - 1 - x.shape[op.axis]
    bounds = (g.sizes([size]) for size in (op.start, end, place, op.step))
    return Value(g.op("Slice", x.name, *bounds), x.axes, *type)


def _pad(g: Graph, op: p.Pad, type: Type, x: Value) -> Value:
    length = x.shape[op.axis]
    if op.step == 1:
        return padded(g, x, op.axis, op.start, op.size - op.start - length, op.fill)
    places = Value(g.count(length, op.start, op.step), (op.axis,), x.shape, "int64")
    return _scattered(g, x, places, op.axis, op.size, op.fill, "none")


def _scattered(
    g: Graph, x: Value, places: Value, axis: int, size: Size, fill: float, reduction: str
) -> Value:
    """Put each element of x at its place along an axis of `size`, into `fill`."""
    shape, wide = p.replaced(x.shape, axis, size), widened(x.dtype)
    start = g.op("Expand", g.constant(fill, wide), g.sizes(shape))
    updates = g.cast(g.dense(x), x.dtype, wide)
    name = g.op("ScatterElements", start, g.dense(places), updates, axis=axis, reduction=reduction)
    return Value.plain(g.cast(name, wide, x.dtype), Type(shape, x.dtype))


def _concat(g: Graph, op: p.Concat, type: Type, *parts: Value) -> Value:
    order = parts[0].order
    name = g.op("Concat", *(g.dense(x, order) for x in parts), axis=order.index(op.axis))
    return Value(name, order, *type)


def _tap_places(g: Graph, window: p.Window) -> str:
    """(positions, taps): where each tap lies on the padded axis."""
    starts = g.op("Unsqueeze", g.count(window.positions, 0, window.stride), g.constant([1]))
    return g.op("Add", starts, g.constant([tap * window.dilation for tap in range(window.taps)]))


def _windows(g: Graph, op: p.Windows, type: Type, x: Value) -> Value:
    for window in op.windows:
        x = covered(g, x, window, op.fill)
        order, after = x.order, x.order.index(window.axis) + 1
        name = g.op("Gather", g.dense(x, order), _tap_places(g, window), axis=after - 1)
        shape = (*p.replaced(x.shape, window.axis, window.positions), window.taps)
        x = Value(name, (*order[:after], len(order), *order[after:]), shape, x.dtype)
    return x


def _overlap_add(g: Graph, op: p.OverlapAdd, type: Type, x: Value) -> Value:
    for window in reversed(op.windows):
        axis, taps = window.axis, len(x.shape) - 1
        groups = [[a, taps] if a == axis else [a] for a in range(taps)]
        shape = p.replaced(x.shape[:-1], axis, window.positions * window.taps)
        flat = Value.plain(g.grouped(x, groups), Type(shape, x.dtype))
        places = g.op("Reshape", _tap_places(g, window), g.constant([-1]))
        room = maximum(window.reach, window.before + window.length)
        whole = _scattered(g, flat, Value(places, (axis,), shape, "int64"), axis, room, 0, "add")
        kept = Type(p.replaced(shape, axis, window.length), x.dtype)
        x = _slice(g, p.Slice(axis, window.before, 1, window.length), kept, whole)
    return x


def _reduce(g: Graph, op: p.Reduce, type: Type, x: Value) -> Value:
    if not op.axes:
        return x
    wide, kept = widened(x.dtype), [a for a in range(len(x.shape)) if a not in op.axes]
    places = g.constant(sorted(map(x.order.index, op.axes)))
    operand = g.cast(g.dense(x, x.order), x.dtype, wide)
    if (op.function, wide) == ("add", "int64"):
        name = _exact_sum(g, operand, places)
    else:
        name = g.op(REDUCTIONS[op.function], operand, places, keepdims=0)
    if op.function != "add" and x.dtype in FLOATS:
        name = g.with_nans(name, g.op("ReduceL1", operand, places, keepdims=0))
    name = g.cast(name, wide, x.dtype)
    return Value(name, tuple(kept.index(axis) for axis in x.order if axis in kept), *type)


def _exact_sum(g: Graph, x: str, places: str) -> str:
    """In two halves, since ONNX Runtime adds int64 as floats."""
    word = g.constant(2**32)
    low = g.op("Mod", x, word)
    halves = g.op("Div", g.op("Sub", x, low), word), low
    high, low = (g.op("ReduceSum", half, places, keepdims=0) for half in halves)
    return g.op("Add", g.op("Mul", high, word), low)


def _contract(g: Graph, op: p.Contract, type: Type, left: Value, right: Value) -> Value:
    labels = [op.left[axis] for axis in left.order]
    pairs = [[label] for label in labels if label in op.right and label in op.result]
    summed = [label for label in labels if label not in op.result]
    rows = [label for label in labels if label not in op.right]
    columns = [op.right[axis] for axis in right.order if op.right[axis] not in op.left]
    outer = [*pairs, rows] if pairs or not rows else [[label] for label in rows]

    def axes(own: Sequence[int], *groups: Sequence[int]) -> list[list[int]]:
        return [[own.index(label) for label in group] for group in groups]

    wide = widened(type.dtype)
    a = g.cast(g.grouped(left, axes(op.left, *outer, summed)), type.dtype, wide)
    b = g.cast(g.grouped(right, axes(op.right, *pairs, summed, columns)), type.dtype, wide)
    name = g.cast(g.op("MatMul", a, b), wide, type.dtype)
    return g.ungrouped(name, axes(op.result, *outer, columns), type)


def _clamped(g: Graph, indices: Value, size: Size) -> Value:
    name = g.cast(indices.name, indices.dtype, "int64")
    name = functions.apply(g, "maximum", "int64", name, g.constant(0))
    name = functions.apply(g, "minimum", "int64", name, g.scalar(size - 1))
    return indices._replace(name=name, dtype="int64")


def _gather(g: Graph, op: p.Gather, type: Type, x: Value, indices: Value) -> Value:
    places = g.dense(_clamped(g, indices, x.shape[op.batch]))
    if not op.batch:
        return Value.plain(g.op("Gather", g.dense(x), places), type)
    places = g.op("Unsqueeze", places, g.constant([-1]))
    return Value.plain(g.op("GatherND", g.dense(x), places, batch_dims=op.batch), type)


def _scatter_add(g: Graph, op: p.ScatterAdd, type: Type, x: Value, indices: Value) -> Value:
    singles, count = [[axis] for axis in range(len(x.shape))], len(indices.shape)
    groups = [*singles[: op.batch], list(range(op.batch, count)), *singles[count:]]
    places = g.grouped(_clamped(g, indices, op.size), groups[: op.batch + 1])
    shape = p.replaced(type.shape, op.batch, product(indices.shape[op.batch :]))
    flat = Value.plain(g.grouped(x, groups), Type(shape, x.dtype))
    spread = Value(places, tuple(range(op.batch + 1)), shape, "int64")
    return _scattered(g, flat, spread, op.batch, op.size, 0, "add")


def _scan(g: Graph, op: p.Scan, type: Type, *operands: Value) -> list[Value]:
    """The body reads the values that every step sees from the graph around it."""
    count = op.carries + op.sequences
    inputs = [g.dense(x) for x in operands[:count]]
    types = [x.type for x in op.body.parameters[:count]]
    if not op.sequences:  # ONNX counts the steps by a sequence
        inputs.append(g.count(op.length))
        types.append(Type((), "int64"))
    with g.loop() as nodes:
        steps = [Value.plain(g.fresh("step"), type) for type in types]
        outputs = [described(g.fresh("next"), x.type) for x in op.body.results]
        given = dict(zip(op.body.parameters, [*steps[:count], *operands[count:]]))
        for output, value in zip(outputs, translate(g, op.body.results, given)):
            g.add("Identity", [g.dense(value)], [output.name])
    parameters = [described(x.name, type) for x, type in zip(steps, types)]
    sequences, stacked = len(inputs) - op.carries, len(outputs) - op.carries
    results = [Value.plain(g.fresh("Scan"), type) for type in op.result_types()]
    g.add(
        "Scan",
        inputs,
        [x.name for x in results],
        body=helper.make_graph(pruned(nodes, outputs)[0], g.fresh("body"), parameters, outputs),
        num_scan_inputs=sequences,
        scan_input_directions=[1] * sequences if op.reverse else None,
        scan_output_directions=[1] * stacked if op.reverse and stacked else None,
    )
    return results


def _recompute(g: Graph, op: p.Recompute, type: Type, *operands: Value) -> list[Value]:
    return translate(g, op.body.results, dict(zip(op.body.parameters, operands)))


def _iota(g: Graph, op: p.Iota, type: Type) -> Value:
    return Value.plain(g.cast(g.count(op.size), "int64", type.dtype), type)


RULES: dict[type[Primitive], Callable[..., Any]] = {
    p.Constant: lambda g, op, type: Value.plain(g.constant(op.value, type.dtype), type),
    p.SizeOf: lambda g, op, type: Value.plain(g.scalar(op.size), type),
    p.Iota: _iota,
    p.Elementwise: _elementwise,
    p.Cast: _cast,
    p.Broadcast: _broadcast,
    p.Reshape: _reshape,
    p.Slice: _slice,
    p.Pad: _pad,
    p.Concat: _concat,
    p.Windows: _windows,
    p.OverlapAdd: _overlap_add,
    p.Reduce: _reduce,
    p.Contract: _contract,
    p.Gather: _gather,
    p.ScatterAdd: _scatter_add,
    p.StopGradient: lambda g, op, type, x: x,
    p.Barrier: lambda g, op, type, x, *others: x,
    p.Result: lambda g, op, type, results: results[op.index],
    p.Scan: _scan,
    p.Recompute: _recompute,
}
"""Each takes the graph, the primitive, the result's type and the operands."""
