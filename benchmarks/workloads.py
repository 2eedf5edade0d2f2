"""The networks that are measured, and the seeded weights and batch that every library gets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.layers import (
    LSTM,
    Conv,
    Dense,
    Embedding,
    Euclidean,
    Flatten,
    LastStep,
    Layer,
    MaxPool,
    ReLU,
    Rescale,
    Shape,
    TransformerBlock,
)

Array = NDArray[Any]
Weights = dict[str, Array]
LEARNING_RATE = 1e-3


class Stage(NamedTuple):
    """A layer with its weights' values."""

    layer: Layer
    weights: Weights


@dataclass(frozen=True)
class Problem:
    """All that a library needs to build a workload."""

    axes: dict[str, int]
    stages: list[Stage]
    x: Array
    labels: Array
    valid: Array | None = None
    """The steps of each sequence that count. Padding lies on the right."""


@dataclass(frozen=True)
class Workload:
    """A classifier, trained with Adam on the mean cross-entropy of one batch, in float32."""

    name: str
    axes: dict[str, int]
    layers: Sequence[Layer]
    batch: int
    dtype: str = "float32"
    masked: bool = False
    """Each sequence has half to all of the steps. The layers are causal, and label every step."""

    @property
    def shapes(self) -> list[Shape]:
        """The input of each layer, then the output of the last."""
        first = tuple(self.axes.values())
        return list(accumulate(self.layers, lambda shape, step: step.output(shape), initial=first))

    def inference_flops(self) -> int:
        """The operations in one example's products, two for each multiply-add."""
        return 2 * sum(layer.products(shape) for layer, shape in zip(self.layers, self.shapes))

    def train_flops(self) -> int:
        """Each product has two gradients of its own cost, but the data needs no gradient."""
        skipped = next(
            layer.input_gradient_products(shape)
            for layer, shape in zip(self.layers, self.shapes)
            if layer.weights(shape)
        )
        return self.batch * (3 * self.inference_flops() - 2 * skipped)

    def draw(self, seed: int = 0) -> Problem:
        rng = np.random.default_rng(seed)
        shapes = self.shapes
        stages = [
            Stage(layer, {k: _weight(rng, k, size) for k, size in layer.weights(shape).items()})
            for layer, shape in zip(self.layers, shapes)
        ]
        *positions, classes = shapes[-1]
        labels = rng.integers(classes, size=(self.batch, *positions))
        x, valid = self._input(rng, (self.batch, *shapes[0])), None
        if self.masked:
            steps = self.axes["T"]
            valid = np.arange(steps) < rng.integers(steps // 2 + 1, steps + 1, (self.batch, 1))
        return Problem(self.axes, stages, x, labels, valid)

    def _input(self, rng: np.random.Generator, shape: Shape) -> Array:
        if self.dtype == "float32":
            return rng.standard_normal(shape, dtype=np.float32)
        first = self.layers[0]
        limit = first.kinds if isinstance(first, Embedding) else 256
        return rng.integers(limit, size=shape).astype(self.dtype)


def _weight(rng: np.random.Generator, name: str, shape: Shape) -> Array:
    """Glorot-uniform kernels. Biases and gains are random too, so that dropping one shows."""
    if len(shape) == 1:
        values = rng.uniform(-0.1, 0.1, shape) + (1 if name.endswith("gain") else 0)
    else:
        limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
        values = rng.uniform(-limit, limit, shape)
    return values.astype(np.float32)


def pool_before_relu(stages: Sequence[Stage]) -> list[Stage]:
    """The same function with less work, as a careful user of a peer would write it."""
    ordered = list(stages)
    for i in range(1, len(ordered)):
        if isinstance(ordered[i - 1].layer, ReLU) and isinstance(ordered[i].layer, MaxPool):
            ordered[i - 1], ordered[i] = ordered[i], ordered[i - 1]
    return ordered


def _mlp(*units: int) -> list[Layer]:
    *hidden, last = units
    return [*(layer for count in hidden for layer in (Dense(count), ReLU())), Dense(last)]


_NATURE = [
    Rescale(1 / 255),
    *(Conv(32, 8, stride=4), ReLU()),
    *(Conv(64, 4, stride=2), ReLU()),
    *(Conv(64, 3), ReLU()),
    *(Flatten(), *_mlp(512, 6)),
]
_LENET = [
    *(Conv(32, 3), ReLU(), MaxPool(2)),
    *(Conv(64, 3), ReLU(), MaxPool(2)),
    *(Flatten(), *_mlp(128, 10)),
]
_BLOCK = TransformerBlock(heads=4, hidden=512)
_TRANSFORMER = [Embedding(256, 128), _BLOCK, _BLOCK, Dense(256)]

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp-tiny", {"C": 8}, _mlp(64, 64, 4), batch=64),
        Workload("mlp-rl", {"C": 17}, _mlp(256, 256, 6), batch=256),
        Workload("mlp-wide", {"C": 784}, _mlp(1024, 1024, 10), batch=256),
        Workload("nature", {"H": 84, "W": 84, "C": 4}, _NATURE, batch=32, dtype="uint8"),
        Workload("lenet", {"H": 28, "W": 28, "C": 1}, _LENET, batch=64),
        Workload("lstm", {"T": 64, "C": 32}, [LSTM(128), LastStep(), Dense(10)], batch=32),
        Workload(
            "euclid", {"C": 64}, [Dense(128), ReLU(), Euclidean(1024), Rescale(-1)], batch=256
        ),
        Workload("transformer", {"T": 64}, _TRANSFORMER, batch=16, dtype="int32"),
    )
}
