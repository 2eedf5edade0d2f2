"""Windows in JAX: as convolutions and pooling where they fit those, and else as arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from netkiln.engines.xla.functions import FUNCTIONS
from netkiln.ir import primitives as p
from netkiln.ir.convolutions import Convolution, Labelled, Labels
from netkiln.ir.graph import Node
from netkiln.ir.sizes import evaluate

MAX_SLICED_TAPS = 16
"""Up to here each tap is a slice, which XLA fuses well. More would take long to compile."""


class SizedWindow(NamedTuple):
    """A `Window` whose sizes are known. A negative margin is cut off."""

    axis: int
    positions: int
    taps: int
    stride: int
    dilation: int
    margins: tuple[int, int]


def slides(windows: Sequence[p.Window], sizes: Mapping[str, int]) -> list[SizedWindow]:
    found = []
    for w in windows:
        margins = evaluate(w.before, sizes), evaluate(w.reach - w.before - w.length, sizes)
        count = evaluate(w.positions, sizes)
        found.append(SizedWindow(w.axis, count, w.taps, w.stride, w.dilation, margins))
    return found


def patches(x: Array, sliding: Sequence[SizedWindow], fill: float) -> Array:
    """Each axis of taps is made beside its positions, and one transposition moves them all."""
    axes = list(range(x.ndim))
    for slide in sliding:
        axis, (_, positions, taps, stride, dilation, _) = axes.index(slide.axis), slide
        x = _covered(x, [slide._replace(axis=axis)], fill)
        if stride == taps and dilation == 1:
            x = x.reshape(*x.shape[:axis], positions, taps, *x.shape[axis + 1 :])
        elif taps <= MAX_SLICED_TAPS:
            starts, span = range(0, taps * dilation, dilation), (positions - 1) * stride + 1
            parts = [lax.slice_in_dim(x, start, start + span, stride, axis) for start in starts]
            x = lax.concatenate([lax.expand_dims(part, [axis + 1]) for part in parts], axis + 1)
        else:
            places = np.add.outer(stride * np.arange(positions), dilation * np.arange(taps))
            x = x.take(places, axis, mode="clip")
        axes.insert(axis + 1, len(axes))
    return lax.transpose(x, [axes.index(axis) for axis in range(x.ndim)])


def overlap_add(x: Array, sliding: Sequence[SizedWindow], like: ShapeDtypeStruct) -> Array:
    return _transposed(lambda image: patches(image, sliding, 0), like, x)


def pool(x: Array, function: str, sliding: Sequence[SizedWindow], fill: float) -> Array:
    neutral = p.identity(function, x.dtype.name)
    x, margins = _with_margins(x, sliding, fill, neutral)
    per_axis: list[Any] = [(1, 1, (0, 0), 1)] * x.ndim
    for slide, margin in zip(sliding, margins):
        per_axis[slide.axis] = slide.taps, slide.stride, margin, slide.dilation
    taps, strides, padding, dilations = zip(*per_axis)
    start, combine = x.dtype.type(neutral), FUNCTIONS[function]
    pooled: Array = lax.reduce_window(x, start, combine, taps, strides, padding, None, dilations)
    return pooled


def convolution(
    found: Convolution,
    values: Mapping[Node, Array],
    like: ShapeDtypeStruct,
    sizes: Mapping[str, int],
    precision: lax.Precision,
) -> Array:
    """The part that is wanted, which has the type `like`."""
    sliding, count = slides(found.sliding.windows, sizes), len(found.taps)
    space, taps = ([[label] for label in labels] for labels in (found.space, found.taps))
    batch, groups, inputs, outputs = found.batch, found.groups, found.inputs, found.outputs
    channels_last = (0, count + 1, *range(1, count + 1))
    layouts = lax.ConvDimensionNumbers(
        channels_last, (count + 1, count, *range(count)), channels_last
    )

    def forward(image: Array, kernel: Array) -> Array:
        group_count = math.prod(image.shape[found.image.labels.index(x)] for x in groups)
        image, margins = _with_margins(image, sliding, found.sliding.fill, 0)
        output = lax.conv_general_dilated(
            _joined(image, found.image.labels, [batch, *space, [*groups, *inputs]]),
            _joined(kernel, found.kernel.labels, [*taps, inputs, [*groups, *outputs]]),
            [slide.stride for slide in sliding],
            margins,
            rhs_dilation=[slide.dilation for slide in sliding],
            dimension_numbers=layouts,
            feature_group_count=group_count,
            precision=precision,
        )
        return _parted(output, [*batch, *found.space, *groups, *outputs], found.output, sizes)

    if found.wanted == "output":
        return forward(values[found.image.node], values[found.kernel.node])
    output = values[found.output.node]
    if found.wanted == "image":
        return _transposed(lambda image: forward(image, values[found.kernel.node]), like, output)
    return _transposed(lambda kernel: forward(values[found.image.node], kernel), like, output)


def _transposed(linear: Callable[[Array], Array], like: ShapeDtypeStruct, x: Array) -> Array:
    result: Array = jax.linear_transpose(linear, like)(x)[0]
    return result


def _covered(x: Array, sliding: Sequence[SizedWindow], fill: float) -> Array:
    """x padded and cut to just what the windows reach."""
    margins = {slide.axis: slide.margins for slide in sliding if any(slide.margins)}
    padding = [(*margins.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
    return lax.pad(x, x.dtype.type(fill), padding) if margins else x


def _with_margins(
    x: Array, sliding: Sequence[SizedWindow], fill: float, own_fill: float
) -> tuple[Array, list[tuple[int, int]]]:
    """An operator's input and padding. What it cannot pad or ignore by itself is done before."""
    margins = [(slide.margins[0], max(slide.margins[1], 0)) for slide in sliding]
    is_plain = all(slide.margins[0] >= 0 and slide.margins[1] > -slide.stride for slide in sliding)
    if is_plain and (fill == own_fill or not any(map(any, margins))):
        return x, margins
    return _covered(x, sliding, fill), [(0, 0)] * len(sliding)


def _joined(x: Array, labels: Labels, groups: Sequence[Labels]) -> Array:
    """x with one axis for each group of labels."""
    axes = [[labels.index(label) for label in group] for group in groups]
    shape = [math.prod(x.shape[axis] for axis in group) for group in axes]
    return lax.reshape(lax.transpose(x, [axis for group in axes for axis in group]), shape)


def _parted(x: Array, order: Labels, part: Labelled, sizes: Mapping[str, int]) -> Array:
    """The inverse of `_joined`, for groups whose labels follow each other in this order."""
    shape = [evaluate(part.node.shape[part.labels.index(label)], sizes) for label in order]
    return lax.transpose(lax.reshape(x, shape), [order.index(label) for label in part.labels])
