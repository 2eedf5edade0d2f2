"""The uses of windows that ONNX has operators for: convolutions, their transposes, and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from netkiln.interop.onnx.export.functions import widened
from netkiln.interop.onnx.export.graph import Graph, Value
from netkiln.ir import primitives as p
from netkiln.ir.convolutions import Convolution, Labels, as_convolution, as_pooling
from netkiln.ir.graph import Node
from netkiln.ir.sizes import Size, evaluate, maximum, product, symbols_of

_LARGE_SIZE = 2**20

Values = Mapping[Node, Value]


def own_operator(g: Graph, node: Node, values: Values) -> Value | None:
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


def padded(g: Graph, x: Value, axis: int, before: Size, after: Size, fill: float) -> Value:
    if before == after == 0:
        return x
    order, wide = x.order, widened(x.dtype)
    pads = g.sizes(margin if a == axis else 0 for margin in (before, after) for a in order)
    name = g.op("Pad", g.cast(g.dense(x, order), x.dtype, wide), pads, g.constant(fill, wide))
    shape = p.replaced(x.shape, axis, before + x.shape[axis] + after)
    return Value(g.cast(name, wide, x.dtype), order, shape, x.dtype)


def covered(g: Graph, x: Value, window: p.Window, fill: float) -> Value:
    """x padded so far that every tap of every window lies inside."""
    after = maximum(window.reach - window.before - window.length, 0)
    return padded(g, x, window.axis, window.before, after, fill)


def _axes(labels: Labels, joined: Sequence[Labels], single: Labels) -> list[list[int]]:
    """The groups of axes that make an operator's two leading axes, then its spatial ones."""
    return [[labels.index(x) for x in group] for group in (*joined, *([x] for x in single))]


def _convolution(g: Graph, found: Convolution, values: Values) -> Value:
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


def _transposed(g: Graph, found: Convolution, values: Values) -> Value | None:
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


def _pooled(g: Graph, node: Node, values: Values, kind: str, fill: float) -> Value | None:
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
    if kind == "MaxPool":  # squares, as infinities of both signs would add up to NaN
        name = g.with_nans(g.op(kind, image, **settings), mean(g.op("Mul", image, image)))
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
    g: Graph, x: Value, op: p.Windows, own_fill: float, *, is_pool: bool
) -> tuple[Value, dict[str, Any]]:
    """The operator's input and settings. Padding that it cannot do by itself is done before."""
    margins = []
    for window in op.windows:
        pair = _fixed_margins(window)
        too_wide = pair is not None and is_pool and max(pair) >= window.taps
        if pair is None or too_wide or (any(pair) and op.fill != own_fill):
            x, pair = covered(g, x, window, op.fill), (0, 0)
            bounds = 0, window.reach, x.order.index(window.axis)
            name = g.op("Slice", g.dense(x, x.order), *(g.sizes([size]) for size in bounds))
            x = Value(name, x.order, p.replaced(x.shape, window.axis, window.reach), x.dtype)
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
