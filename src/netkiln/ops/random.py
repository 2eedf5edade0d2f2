"""Counter-based random numbers: a hash of the seed, the call, the call site and the element.

The hash is made of integer primitives, so every engine draws the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from netkiln.data.axes import axis_names, checked_size
from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS, dtype_name
from netkiln.ir.graph import Array, Node
from netkiln.ir.sizes import Size, product
from netkiln.ops.elementwise import cos, log, sqrt
from netkiln.ops.operands import on_tensors
from netkiln.ops.ordering import argsort
from netkiln.tensor.core import Tensor, floating
from netkiln.tensor.trace import active

_WORD = 2**64 - 1


def call_key(seed: int, call: int | Array) -> Array:
    """The two 32-bit words that one call of a step draws from (the SplitMix64 finaliser)."""
    state: Any = 0
    for word in (seed, call):
        state = (state + word + 0x9E3779B97F4A7C15) & _WORD
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _WORD
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _WORD
        state ^= state >> 31
    return np.array(divmod(state, 2**32), "uint32")


def mix(x: Tensor) -> Tensor:
    """A bijection of uint32 in which each bit changes about half of the result's."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def step_key(key: Node, step: Node) -> Node:
    """The key of one step of a loop."""
    number = Tensor(step, ()).astype("uint32")
    return mix(mix(Tensor(key, ("Word",)) + 0x85EBCA6B) ^ mix(number)).node


def wraps(extents: dict[str, Size]) -> Tensor:
    """How often a 32-bit count of the elements has wrapped: for each row only, which is cheap."""
    (axis, size), *inner = extents.items()
    stride = Tensor(p.SizeOf(product(length for _, length in inner))(), ())
    return (Tensor(p.Iota(size, "int64")(), [axis]) * stride >> 32).astype("uint32")


def bits(extents: dict[str, Size]) -> Tensor:
    trace, shape = active("A random draw"), tuple(extents.values())
    trace.draws += 1
    words = (build.reshape(p.Slice(0, index, 1, 1)(trace.key), ()) for index in range(2))
    first, second = (mix(Tensor(x, ()) + trace.draws * 0x9E3779B9 % 2**32) for x in words)
    counter = Tensor(build.flat_positions(shape, range(len(shape)), "int32"), tuple(extents))
    if build.index_dtype(product(shape)) == "int64":
        second += wraps(extents) * 0x9E3779B9
    return mix(mix(counter.astype("uint32") ^ first) + second)


@contextmanager
def drawing(key: Node) -> Iterator[None]:
    """Let the draws in a block follow from this key alone, wherever in a step the block stands."""
    trace = active("A random draw")
    outer, trace.key, trace.draws = (trace.key, trace.draws), key, 0
    try:
        yield
    finally:
        trace.key, trace.draws = outer


def unit_interval(words: Tensor, dtype: str) -> Tensor:
    """23 bits and a half are exact in float32."""
    return ((words >> 9).astype("int32").astype(dtype) + 0.5) * 2.0**-23


def gaussian(radius: Tensor, angle: Tensor) -> Tensor:
    """A standard normal draw from two uniform ones (Box and Muller)."""
    return sqrt(-2 * log(radius)) * cos(2 * math.pi * angle)


def uniform(like: Tensor | None = None, /, *, dtype: Any = None, **sizes: Size) -> Tensor:
    """Fresh draws strictly between 0 and 1.

    Args:
        like, sizes: A tensor whose axes and mask they get, and further axes such as C=3.
        dtype: "float32" or "float64". None is that of `like`, or else float32.
    """
    if not isinstance(like, Tensor | None):
        raise ShapeError(f"A draw takes a tensor to be like, or sizes such as C=3, not {like!r}.")
    extents = {} if like is None else like.extents
    axis_names([*extents, *sizes])
    extents |= {axis: checked_size(axis, size) for axis, size in sizes.items()}
    dtype = dtype_name(dtype or ("float32" if like is None else floating(like).dtype))
    if dtype not in FLOATS:
        raise ShapeError(f"Random draws are float32 or float64, not {dtype}.")
    draws = unit_interval(bits(extents), dtype)
    return Tensor(draws.node, draws.axes, () if like is None else like.factors)


def normal(like: Tensor | None = None, /, *, dtype: Any = None, **sizes: Size) -> Tensor:
    """Fresh draws from the standard normal distribution.

    Args:
        like, dtype, sizes: As for `uniform`.
    """
    return gaussian(*(uniform(like, dtype=dtype, **sizes) for _ in range(2)))


@on_tensors
def categorical(logits: Tensor, axis: str = "C") -> Tensor:
    """A fresh position along an axis, drawn with the probabilities softmax(logits)."""
    return (logits - log(-log(uniform(logits)))).argmax(axis)


def permutation(axis: str, size: Size) -> Tensor:
    """0, 1, ..., size - 1 along a new axis, in a fresh random order. `take` shuffles by it.

    >>> sorted(nk.compile()(lambda: nk.ops.permutation("N", 4))().tolist())
    [0, 1, 2, 3]
    """
    axis_names([axis])
    return argsort(bits({axis: checked_size(axis, size)}), axis)  # the hash gives no ties
