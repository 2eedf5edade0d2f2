"""Layers as plain data: their shapes, weights and arithmetic, in no library's terms.

Shapes are those of one example, with channels last. Kernels are laid out (..., in, out).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

Shape = tuple[int, ...]
NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Layer:
    """The defaults describe an elementwise layer."""

    def output(self, shape: Shape) -> Shape:
        return shape

    def weights(self, shape: Shape) -> dict[str, Shape]:
        return {}

    def products(self, shape: Shape) -> int:
        """The multiply-adds of one example's forward pass."""
        return 0

    def input_gradient_products(self, shape: Shape) -> int:
        """The multiply-adds that the backward pass saves when the input needs no gradient."""
        return self.products(shape)


@dataclass(frozen=True)
class ReLU(Layer):
    """max(x, 0)."""


@dataclass(frozen=True)
class Rescale(Layer):
    """Any numbers to float32, times `factor`."""

    factor: float


@dataclass(frozen=True)
class Flatten(Layer):
    """An image to a vector, channels varying fastest."""

    def output(self, shape: Shape) -> Shape:
        return (math.prod(shape),)


@dataclass(frozen=True)
class Dense(Layer):
    """x @ kernel + bias, at every step of a sequence."""

    units: int

    def output(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.units)

    def weights(self, shape: Shape) -> dict[str, Shape]:
        return {"kernel": (shape[-1], self.units), "bias": (self.units,)}

    def products(self, shape: Shape) -> int:
        return math.prod(shape) * self.units


@dataclass(frozen=True)
class Conv(Layer):
    """A 2-D convolution with a square window, and `padding` zeros on every side."""

    filters: int
    window: int
    stride: int = 1
    padding: int = 0

    def output(self, shape: Shape) -> Shape:
        spare = (size + 2 * self.padding - self.window for size in shape[:-1])
        return (*(size // self.stride + 1 for size in spare), self.filters)

    def weights(self, shape: Shape) -> dict[str, Shape]:
        kernel = (self.window, self.window, shape[-1], self.filters)
        return {"kernel": kernel, "bias": (self.filters,)}

    def products(self, shape: Shape) -> int:
        return math.prod(self.output(shape)) * self.window**2 * shape[-1]


@dataclass(frozen=True)
class DepthwiseConv(Conv):
    """One filter for each channel."""

    def weights(self, shape: Shape) -> dict[str, Shape]:
        return super().weights((*shape[:-1], 1))

    def products(self, shape: Shape) -> int:
        return super().products((*shape[:-1], 1))


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Each channel of an image, normalised over the batch and the image."""

    def weights(self, shape: Shape) -> dict[str, Shape]:
        return {"gain": shape[-1:], "bias": shape[-1:]}


@dataclass(frozen=True)
class GlobalMeanPool(Layer):
    """The mean of each channel of an image."""

    def output(self, shape: Shape) -> Shape:
        return shape[-1:]


@dataclass(frozen=True)
class MaxPool(Layer):
    """The maximum of each square tile; rows and columns that fill no tile are dropped."""

    window: int

    def output(self, shape: Shape) -> Shape:
        return (*(size // self.window for size in shape[:-1]), shape[-1])


@dataclass(frozen=True)
class LSTM(Layer):
    """All hidden states of an LSTM, whose gates are ordered input, forget, cell, output."""

    units: int

    def output(self, shape: Shape) -> Shape:
        return (shape[0], self.units)

    def weights(self, shape: Shape) -> dict[str, Shape]:
        gates = 4 * self.units
        return {"kernel": (shape[-1], gates), "recurrent": (self.units, gates), "bias": (gates,)}

    def products(self, shape: Shape) -> int:
        steps, features = shape
        return steps * (features + self.units) * 4 * self.units

    def input_gradient_products(self, shape: Shape) -> int:
        return math.prod(shape) * 4 * self.units


@dataclass(frozen=True)
class LastStep(Layer):
    """The end of a sequence."""

    def output(self, shape: Shape) -> Shape:
        return shape[1:]


@dataclass(frozen=True)
class Euclidean(Layer):
    """The distances to `count` learned centers."""

    count: int

    def output(self, shape: Shape) -> Shape:
        return (self.count,)

    def weights(self, shape: Shape) -> dict[str, Shape]:
        return {"centers": (shape[-1], self.count)}

    def products(self, shape: Shape) -> int:
        return shape[-1] * self.count


@dataclass(frozen=True)
class Embedding(Layer):
    """A learned vector for each of `kinds` tokens."""

    kinds: int
    units: int

    def output(self, shape: Shape) -> Shape:
        return (*shape, self.units)

    def weights(self, shape: Shape) -> dict[str, Shape]:
        return {"table": (self.kinds, self.units)}


@dataclass(frozen=True)
class TransformerBlock(Layer):
    """x += out(causal_attention(qkv(norm1(x)))), then x += down(gelu(up(norm2(x)))).

    The norms are layer norms, GELU is the exact one, and `qkv` holds all queries, then all keys,
    then all values.
    """

    heads: int
    hidden: int

    def weights(self, shape: Shape) -> dict[str, Shape]:
        width = shape[-1]
        projections = {
            "qkv": (width, 3 * width),
            "out": (width, width),
            "up": (width, self.hidden),
            "down": (self.hidden, width),
        }
        shapes: dict[str, Shape] = {}
        for name, kernel in projections.items():
            shapes |= {f"{name}.kernel": kernel, f"{name}.bias": kernel[1:]}
        for name in ("norm1", "norm2"):
            shapes |= {f"{name}.gain": (width,), f"{name}.bias": (width,)}
        return shapes

    def products(self, shape: Shape) -> int:
        steps, width = shape
        causal_pairs = steps * (steps + 1) // 2
        return steps * width * (4 * width + 2 * self.hidden) + 2 * causal_pairs * width
