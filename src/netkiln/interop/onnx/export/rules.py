"""How each primitive is written in ONNX: as a convolution or a pooling, or else by its rule."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, helper

from netkiln.interop.importing import common_start
from netkiln.interop.onnx.export import emitter
from netkiln.interop.onnx.export.emitter import Emitter, View, described, pruned, widened
from netkiln.ir import primitives as p
from netkiln.ir.along import Argsort, Cumsum
from netkiln.ir.convolutions import Convolution, Labels, as_convolution, as_pooling
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, Primitive, Region, Type, ordered
from netkiln.ir.quantization import ByteContract
from netkiln.ir.sizes import Size, evaluate, maximum, product, symbols_of

_LARGE_SIZE = 2**20

Views = Mapping[Node, View]


def own_operator(g: Emitter, node: Node, values: Views) -> View | None:
    """The node as one operator, if it fits one. Runtimes have these in float32 only."""
    if node.dtype != "float32":
        return None
    match node.op:
        case p.Contract() | p.OverlapAdd() if found := as_convolution(node):
            if found.wanted == "kernel" or symbols_of(*found.kernel.node.shape):
                return None
            return (_convolution if found.wanted == "output" else _transposed)(g, found, values)
        case p.Reduce("maximum"):
            return _pooled(g, node, values, "MaxPool", -math.inf)
        case p.Reduce("add") if mean := _pooled(g, node, values, "AveragePool", 0):
            return mean._replace(name=g.op("Mul", mean.name, g.constant(_count(node), node.dtype)))
        case p.Elementwise("divide") if _is_mean(*node.operands):
            return _pooled(g, node.operands[0], values, "AveragePool", 0)
    return None


def padded(g: Emitter, x: View, axis: int, before: Size, after: Size, fill: float) -> View:
    if before == after == 0:
        return x
    order, wide = x.order, widened(x.dtype)
    pads = g.sizes(margin if a == axis else 0 for margin in (before, after) for a in order)
    name = g.op("Pad", g.cast(g.dense(x, order), x.dtype, wide), pads, g.constant(fill, wide))
    shape = p.replaced(x.shape, axis, before + x.shape[axis] + after)
    return View(g.cast(name, wide, x.dtype), order, shape, x.dtype)


def covered(g: Emitter, x: View, window: p.Window, fill: float) -> View:
    """x padded so far that every tap of every window lies inside."""
    after = maximum(window.reach - window.before - window.length, 0)
    return padded(g, x, window.axis, window.before, after, fill)


def _axes(labels: Labels, joined: Sequence[Labels], single: Labels) -> list[list[int]]:
    """The groups of axes that make an operator's two leading axes, then its spatial ones."""
    return [[labels.index(x) for x in group] for group in (*joined, *([x] for x in single))]


def _convolution(g: Emitter, found: Convolution, values: Views) -> View:
    (source, image), (weights, own), (node, result) = found.image, found.kernel, found.output
    batch, groups, inputs, outputs = found.batch, found.groups, found.inputs, found.outputs
    x, settings = _slid(g, values[source], found.sliding, 0, is_pool=False)
    name = g.op(
        "Conv",
        g.grouped(x, _axes(image, [batch, [*groups, *inputs]], found.space)),
        g.grouped(values[weights], _axes(own, [[*groups, *outputs], inputs], found.taps)),
        group=product(weights.shape[own.index(label)] for label in groups),
        **settings,
    )
    return g.ungrouped(name, _axes(result, [batch, [*groups, *outputs]], found.space), node.type)


def _transposed(g: Emitter, found: Convolution, values: Views) -> View | None:
    """It runs from the convolution's output to its image."""
    (source, image), (weights, own), (node, result) = found.output, found.kernel, found.image
    batch, groups, inputs, outputs = found.batch, found.groups, found.outputs, found.inputs
    x, kernel, windows = values[source], values[weights], found.sliding.windows
    space, taps = found.space, found.taps
    befores = [w.before for w in windows if isinstance(w.before, int)]
    ends = [w.reach - w.before - w.length for w in windows]
    afters = [end for end, w in zip(ends, windows) if isinstance(end, int) and end > -w.stride]
    if not len(befores) == len(afters) == len(windows):
        return None
    name = g.op(
        "ConvTranspose",
        g.grouped(x, _axes(image, [batch, [*groups, *inputs]], space)),
        g.grouped(kernel, _axes(own, [[*groups, *inputs], outputs], taps)),
        group=product(kernel.shape[own.index(label)] for label in groups),
        pads=[*befores, *(max(after, 0) for after in afters)],
        output_padding=[max(-after, 0) for after in afters],
        **_settings(windows),
    )
    return g.ungrouped(name, _axes(result, [batch, [*groups, *outputs]], space), node.type)


def _pooled(g: Emitter, node: Node, values: Views, kind: str, fill: float) -> View | None:
    if (found := as_pooling(node)) is None:
        return None
    windows, source = found.sliding.windows, found.image
    if any(window.dilation > 1 for window in windows):
        return None
    x, settings = _slid(g, values[source], found.sliding, fill, is_pool=True)
    del settings["dilations"]  # which AveragePool does not have yet
    space = [window.axis for window in windows]
    others = [axis for axis in x.order if axis not in space]
    joined = [others[:-1], others[-1:]] if len(others) > 1 else [others, []]
    image = g.grouped(x, _axes(range(source.rank), joined, space))
    mean = functools.partial(g.op, "AveragePool", count_include_pad=1, **settings)
    if kind == "MaxPool":
        largest = g.op(kind, image, **settings)
        # A runtime's maximum may pass over NaN, and no mean does. These operators keep its layout.
        is_signed = source.op != p.Elementwise("relu")  # infinities of both signs would give NaN
        witness = g.op("Tanh", mean(g.op("Mul", image, image) if is_signed else image))
        name = g.op("Add", largest, g.op("Mul", witness, g.constant(0, node.dtype)))
    else:
        name = mean(image)
    return g.ungrouped(name, _axes(found.order, joined, space), node.type)


def _count(total: Node) -> Size:
    assert isinstance(total.op, p.Reduce)
    return product(total.operands[0].shape[axis] for axis in total.op.axes)


def _is_mean(total: Node, divisor: Node) -> bool:
    if not isinstance(total.op, p.Reduce) or total.op.function != "add":
        return False
    while isinstance(divisor.op, p.Broadcast | p.Cast):
        (divisor,) = divisor.operands
    match divisor.op:
        case p.Constant(value):
            return value.tolist() == _count(total)  # type: ignore[no-any-return]
        case p.SizeOf(size):
            return size == _count(total)
    return False


def _settings(windows: Sequence[p.Window]) -> dict[str, Any]:
    return {
        "kernel_shape": [window.taps for window in windows],
        "strides": [window.stride for window in windows],
        "dilations": [window.dilation for window in windows],
    }


def _slid(
    g: Emitter, x: View, op: p.Windows, own_fill: float, *, is_pool: bool
) -> tuple[View, dict[str, Any]]:
    """The operator's input and settings. Padding that it cannot do by itself is done before."""
    margins = []
    for window in op.windows:
        pair = _fixed_margins(window)
        too_wide = pair is not None and is_pool and max(pair) >= window.taps
        if pair is None or too_wide or (any(pair) and op.fill != own_fill):
            x, pair = covered(g, x, window, op.fill), (0, 0)
            bounds = 0, window.reach, x.order.index(window.axis)
            name = g.op("Slice", g.dense(x, x.order), *(g.sizes([size]) for size in bounds))
            x = View(name, x.order, p.replaced(x.shape, window.axis, window.reach), x.dtype)
        margins.append(pair)
    return x, {"pads": [n for side in zip(*margins) for n in side], **_settings(op.windows)}


def _fixed_margins(window: p.Window) -> tuple[int, int] | None:
    """The padding that gives just these windows at every length, if there is one."""
    before, span = window.before, (window.taps - 1) * window.dilation + 1
    if not isinstance(before, int):
        return None
    lacking = window.reach - before - window.length
    least = max(evaluate(lacking, dict.fromkeys(symbols_of(lacking), _LARGE_SIZE)), 0)
    for after in (before, *range(least, least + window.stride)):
        if (window.length + before + after - span) // window.stride + 1 == window.positions:
            return before, after
    return None


REDUCTIONS = {"add": "ReduceSum", "maximum": "ReduceMax", "minimum": "ReduceMin"}


def translate(g: Emitter, roots: Sequence[Node], given: Mapping[Node, View]) -> list[View]:
    """Write what the roots need, given the values of the parameters."""
    values: dict[Node, Any] = dict(given)
    for node in ordered(roots):
        if node not in values:
            g.label = node.origin.partition(" (")[0] or g.label
            operands = (values[x] for x in node.operands)
            rule = RULES[type(node.op)]
            values[node] = own_operator(g, node, values) or rule(g, node.op, node.type, *operands)
    return [values[x] for x in roots]


def _elementwise(g: Emitter, op: p.Elementwise, type: Type, *operands: View) -> View:
    used = {axis for x in operands for axis in x.axes}
    widest = max((x.axes for x in operands), key=len)
    order = widest if len(widest) == len(used) else tuple(sorted(used))
    names = (g.aligned(x, order) for x in operands)
    return View(emitter.apply(g, op.function, operands[-1].dtype, *names), order, *type)


def _cast(g: Emitter, op: p.Cast, type: Type, x: View) -> View:
    return View(emitter.cast(g, x.name, x.dtype, op.dtype), x.axes, *type)


def _broadcast(g: Emitter, op: p.Broadcast, type: Type, x: View) -> View:
    return View(x.name, tuple(op.axes[axis] for axis in x.axes), *type)


def _reshape(g: Emitter, op: p.Reshape, type: Type, x: View) -> View:
    """If the axes that change lie side by side in x, the others keep the order that they have."""
    front = common_start(x.shape, op.shape)
    back = common_start(x.shape[front:][::-1], op.shape[front:][::-1])
    old, new = (range(front, len(shape) - back) for shape in (x.shape, op.shape))
    order = x.order
    place = order.index(front) if old else order.index(front - 1) + 1 if front else 0
    if order[place : place + len(old)] != tuple(old):
        order, place = tuple(range(len(x.shape))), front
    moved = [axis + (len(new) - len(old)) * (axis >= front) for axis in order]
    axes = (*moved[:place], *new, *moved[place + len(old) :])
    name = g.reshape(g.dense(x, order), (x.shape[a] for a in order), (op.shape[a] for a in axes))
    return View(name, axes, *type)


def _slice(g: Emitter, op: p.Slice, type: Type, x: View) -> View:
    if op.axis not in x.axes:
        return View(x.name, x.axes, *type)
    place, last = x.axes.index(op.axis), op.start + (op.size - 1) * op.step
    # Going down, the end counts from the back, as only that can name the place before the first.
    end = last + 1 if op.step > 0 else last - 1 - x.shape[op.axis]
    bounds = (g.sizes([size]) for size in (op.start, end, place, op.step))
    return View(g.op("Slice", x.name, *bounds), x.axes, *type)


def _pad(g: Emitter, op: p.Pad, type: Type, x: View) -> View:
    length = x.shape[op.axis]
    if op.step == 1:
        return padded(g, x, op.axis, op.start, op.size - op.start - length, op.fill)
    places = View(g.count(length, op.start, op.step), (op.axis,), x.shape, "int64")
    return _scattered(g, x, places, op.axis, op.size, op.fill, "none")


def _scattered(
    g: Emitter, x: View, places: View, axis: int, size: Size, fill: float, reduction: str
) -> View:
    """Put each element of x at its place along an axis of `size`, into `fill`."""
    shape, wide = p.replaced(x.shape, axis, size), widened(x.dtype)
    start = g.op("Expand", g.constant(fill, wide), g.sizes(shape))
    updates = g.cast(g.dense(x), x.dtype, wide)
    name = g.op("ScatterElements", start, g.dense(places), updates, axis=axis, reduction=reduction)
    return View.plain(g.cast(name, wide, x.dtype), Type(shape, x.dtype))


def _concat(g: Emitter, op: p.Concat, type: Type, *parts: View) -> View:
    order = parts[0].order
    name = g.op("Concat", *(g.dense(x, order) for x in parts), axis=order.index(op.axis))
    return View(name, order, *type)


def _tap_places(g: Emitter, window: p.Window) -> str:
    """(positions, taps): where each tap lies on the padded axis."""
    starts = g.op("Unsqueeze", g.count(window.positions, 0, window.stride), g.constant([1]))
    return g.op("Add", starts, g.constant([tap * window.dilation for tap in range(window.taps)]))


def _windows(g: Emitter, op: p.Windows, type: Type, x: View) -> View:
    for window in op.windows:
        x = covered(g, x, window, op.fill)
        order, after = x.order, x.order.index(window.axis) + 1
        name = g.op("Gather", g.dense(x, order), _tap_places(g, window), axis=after - 1)
        shape = (*p.replaced(x.shape, window.axis, window.positions), window.taps)
        x = View(name, (*order[:after], len(order), *order[after:]), shape, x.dtype)
    return x


def _overlap_add(g: Emitter, op: p.OverlapAdd, type: Type, x: View) -> View:
    for window in reversed(op.windows):
        axis, taps = window.axis, len(x.shape) - 1
        groups = [[a, taps] if a == axis else [a] for a in range(taps)]
        shape = p.replaced(x.shape[:-1], axis, window.positions * window.taps)
        flat = View.plain(g.grouped(x, groups), Type(shape, x.dtype))
        places = g.op("Reshape", _tap_places(g, window), g.constant([-1]))
        room = maximum(window.reach, window.before + window.length)
        whole = _scattered(g, flat, View(places, (axis,), shape, "int64"), axis, room, 0, "add")
        kept = Type(p.replaced(shape, axis, window.length), x.dtype)
        x = _slice(g, p.Slice(axis, window.before, 1, window.length), kept, whole)
    return x


def _reduce(g: Emitter, op: p.Reduce, type: Type, x: View) -> View:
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
    return View(name, tuple(kept.index(axis) for axis in x.order if axis in kept), *type)


def _exact_sum(g: Emitter, x: str, places: str) -> str:
    """In two halves, since ONNX Runtime adds int64 as floats."""
    word = g.constant(2**32)
    low = g.op("Mod", x, word)
    halves = g.op("Div", g.op("Sub", x, low), word), low
    high, low = (g.op("ReduceSum", half, places, keepdims=0) for half in halves)
    return g.op("Add", g.op("Mul", high, word), low)


def _contract(g: Emitter, op: p.Contract, type: Type, left: View, right: View) -> View:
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


def _argsort(g: Emitter, op: Argsort, type: Type, x: View) -> View:
    """TopK is stable, but has no order for NaN, which a second pass therefore moves."""

    def places(keys: str) -> str:
        found, count = [g.fresh("TopK"), g.fresh("TopK")], g.sizes([x.shape[op.axis]])
        g.add("TopK", [keys, count], found, axis=op.axis, largest=int(op.reverse))
        return found[1]

    values = g.cast(g.dense(x), x.dtype, widened(x.dtype))
    if x.dtype in FLOATS:
        is_nan, pick = (
            g.op("IsNaN", values),
            functools.partial(g.op, "GatherElements", axis=op.axis),
        )
        first = places(g.op("Where", is_nan, g.constant(0, x.dtype), values))
        name = pick(first, places(pick(g.cast(is_nan, "bool", "int32"), first)))
    else:
        name = places(values)
    return View.plain(g.cast(name, "int64", type.dtype), type)


def _cumsum(g: Emitter, op: Cumsum, type: Type, x: View) -> View:
    wide = "float64" if x.dtype in FLOATS else x.dtype
    terms = g.cast(g.dense(x), x.dtype, wide)
    name = g.op("CumSum", terms, g.constant(op.axis), reverse=int(op.reverse))
    return View.plain(g.cast(name, wide, x.dtype), type)


def _clamped(g: Emitter, indices: View, size: Size) -> View:
    name = g.cast(indices.name, indices.dtype, "int64")
    name = emitter.apply(g, "maximum", "int64", name, g.constant(0))
    name = emitter.apply(g, "minimum", "int64", name, g.scalar(size - 1))
    return indices._replace(name=name, dtype="int64")


def _gather(g: Emitter, op: p.Gather, type: Type, x: View, indices: View) -> View:
    places = g.dense(_clamped(g, indices, x.shape[op.batch]))
    if not op.batch:
        return View.plain(g.op("Gather", g.dense(x), places), type)
    places = g.op("Unsqueeze", places, g.constant([-1]))
    return View.plain(g.op("GatherND", g.dense(x), places, batch_dims=op.batch), type)


def _scatter(
    g: Emitter, op: p.Scatter, type: Type, base: View, indices: View, x: View, valid: View
) -> View:
    """Values that are not to be written go to a spare row."""
    axis, count, wide = op.batch, len(indices.shape), widened(type.dtype)
    singles, size = [[a] for a in range(len(x.shape))], type.shape[op.order[axis]]
    groups = [*singles[:axis], list(range(axis, count)), *singles[count:]]
    rows, spare = groups[: axis + 1], g.scalar(size)
    whole = tuple(type.shape[a] for a in op.order)
    shape = p.replaced(whole, axis, product(indices.shape[axis:]))

    def written(start: str, updates: str, reduction: str) -> str:
        places = g.dense(View(at, tuple(range(axis + 1)), shape, "int64"))
        return g.op("ScatterElements", start, places, updates, axis=axis, reduction=reduction)

    at = g.op("Where", g.grouped(valid, rows), g.grouped(_clamped(g, indices, size), rows), spare)
    if op.function == "set":  # ONNX does not promise which of several values stays
        numbers = g.dense(View(g.count(shape[axis]), (axis,), shape[: axis + 1], "int64"))
        none = g.op("Expand", g.constant(-1), g.sizes((*whole[:axis], size + 1)))
        last = g.op("ScatterElements", none, at, numbers, axis=axis, reduction="max")
        stays = g.op("Equal", g.op("GatherElements", last, at, axis=axis), numbers)
        at = g.op("Where", stays, at, spare)
    start = g.cast(g.dense(base, op.order), type.dtype, wide)
    margins = [int(a == len(whole) + axis) for a in range(2 * len(whole))]
    start = g.op("Pad", start, g.constant(margins))
    updates = g.cast(g.grouped(x, groups), type.dtype, wide)
    name = written(start, updates, "none" if op.function == "set" else op.function[:3])
    if op.function in ("maximum", "minimum") and type.dtype in FLOATS:
        name = g.with_nans(name, written(g.op("Abs", start), g.op("Abs", updates), "add"))
    name = g.op("Slice", name, g.constant([0]), g.sizes([size]), g.constant([axis]))
    return View(g.cast(name, wide, type.dtype), op.order, *type)


def _scan(g: Emitter, op: p.Scan, type: Type, *operands: View) -> list[View]:
    """The body reads the values that every step sees from the graph around it."""
    count = op.carries + op.sequences
    inputs = [g.dense(x) for x in operands[:count]]
    types = [x.type for x in op.body.parameters[:count]]
    if not op.sequences:  # ONNX counts the steps by a sequence
        inputs.append(g.count(op.length))
        types.append(Type((), "int64"))
    with g.loop() as nodes:
        steps = [View.plain(g.fresh("step"), type) for type in types]
        body = _subgraph(g, nodes, op.body, [*steps[:count], *operands[count:]], steps)
    sequences, stacked = len(inputs) - op.carries, len(op.body.results) - op.carries
    results = [View.plain(g.fresh("Scan"), type) for type in op.result_types()]
    g.add(
        "Scan",
        inputs,
        [x.name for x in results],
        body=body,
        num_scan_inputs=sequences,
        scan_input_directions=[1] * sequences if op.reverse else None,
        scan_output_directions=[1] * stacked if op.reverse and stacked else None,
    )
    return results


def _while(g: Emitter, op: p.While, type: Type, *operands: View) -> list[View]:
    """ONNX has a counter and a condition of its own, ahead of the carries."""
    inputs, types = [g.dense(x) for x in operands[: op.carries]], op.result_types()
    with g.loop() as nodes:
        given = [View.plain(g.fresh("carry"), x) for x in (Type((), "int64"), types[0], *types)]
        region = Region(op.body.parameters, (op.body.results[0], *op.body.results))
        body = _subgraph(g, nodes, region, [*given[2:], *operands[op.carries :]], given)
    results = [View.plain(g.fresh("Loop"), x) for x in types]
    g.add("Loop", ["", inputs[0], *inputs], [x.name for x in results], body=body)
    return results


def _cond(g: Emitter, op: p.Cond, type: Type, *operands: View) -> list[View]:
    bodies = {}
    for key, region in zip(("then_branch", "else_branch"), op.branches):
        with g.loop() as nodes:
            # With names of the branch's own, its work stays in it.
            own = [x._replace(name=g.fresh("operand")) for x in operands]
            for x, copy in zip(operands, own):
                g.add("Identity", [x.name], [copy.name])
            bodies[key] = _subgraph(g, nodes, region, own, [])
    results = [View.plain(g.fresh("If"), x) for x in op.result_types()]
    g.add("If", [g.dense(operands[0])], [x.name for x in results], **bodies)
    return results


def _subgraph(
    g: Emitter,
    nodes: list[NodeProto],
    region: Region,
    values: Sequence[View],
    inputs: Sequence[View],
) -> GraphProto:
    """The region on these values, as the body that is open and whose `nodes` are given."""
    outputs = [described(g.fresh("next"), x.type) for x in region.results]
    for output, x in zip(
        outputs, translate(g, region.results, dict(zip(region.parameters, values)))
    ):
        g.add("Identity", [g.dense(x)], [output.name])
    parameters = [described(x.name, Type(x.shape, x.dtype)) for x in inputs]
    return helper.make_graph(pruned(nodes, outputs)[0], g.fresh("body"), parameters, outputs)


def _recompute(g: Emitter, op: p.Recompute, type: Type, *operands: View) -> list[View]:
    return translate(g, op.body.results, dict(zip(op.body.parameters, operands)))


def _iota(g: Emitter, op: p.Iota, type: Type) -> View:
    return View.plain(g.cast(g.count(op.size), "int64", type.dtype), type)


RULES: dict[type[Primitive], Callable[..., Any]] = {
    p.Constant: lambda g, op, type: View.plain(g.constant(op.value, type.dtype), type),
    p.SizeOf: lambda g, op, type: View.plain(g.scalar(op.size), type),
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
    ByteContract: _contract,
    Argsort: _argsort,
    Cumsum: _cumsum,
    p.Gather: _gather,
    p.Scatter: _scatter,
    p.StopGradient: lambda g, op, type, x, *heirs: x,
    p.Barrier: lambda g, op, type, x, *others: x,
    p.Result: lambda g, op, type, results: results[op.index],
    p.Scan: _scan,
    p.While: _while,
    p.Cond: _cond,
    p.Recompute: _recompute,
}
"""Each takes the graph, the primitive, the result's type and the operands."""
