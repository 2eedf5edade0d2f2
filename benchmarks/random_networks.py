"""Seeded random networks of odd sizes, to find the cliffs that the fixed workloads miss."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

from benchmarks import layers as spec
from benchmarks.workloads import Workload

MAX_TRAIN_FLOPS = 6e9
"""A draw with more work is drawn again, to keep a run short."""


def random_workloads(count: int, seed: int = 0) -> list[Workload]:
    """The families take turns. Batches run from 1 to 1,024, evenly in the logarithm."""
    rng, found = random.Random(seed), list[Workload]()
    families = [_dense, _convolutional, _recurrent, _convolutional, _attention]
    while len(found) < count:
        family: Callable[[random.Random, str, int], Workload] = families[len(found) % len(families)]
        batch = _size(rng, 1, 1024)
        workload = family(rng, f"{len(found)} {family.__name__[1:]}, batch {batch}", batch)
        if workload.train_flops() <= MAX_TRAIN_FLOPS:
            found.append(workload)
    return found


def _size(rng: random.Random, low: int, high: int) -> int:
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def _dense(rng: random.Random, name: str, batch: int) -> Workload:
    stack: list[spec.Layer] = []
    for _ in range(rng.randint(1, 4)):
        stack += [spec.Dense(_size(rng, 10, 1500)), spec.ReLU()]
    return Workload(
        name, {"C": _size(rng, 3, 2000)}, [*stack, spec.Dense(_size(rng, 2, 100))], batch
    )


def _convolutional(rng: random.Random, name: str, batch: int) -> Workload:
    axes = {"H": rng.randint(12, 64), "W": rng.randint(12, 64), "C": rng.choice([1, 3, 4, 7])}
    shape: spec.Shape = tuple(axes.values())
    stack: list[spec.Layer] = []
    for depth in range(rng.randint(2, 4)):
        window = rng.choice([size for size in (1, 3, 3, 5) if size <= min(shape[:2])])
        stride, padding = rng.choice([1, 1, 2]), rng.choice([0, window // 2])
        if window == 1:
            stride = 1  # PyTorch 2.13 can hang in the kernel gradient of a strided 1x1 convolution
        filters = _size(rng, 6, 130)
        block: list[spec.Layer] = [spec.Conv(filters, window, stride, padding)]
        if depth and window > 1 and rng.random() < 0.5:
            block = [spec.DepthwiseConv(shape[-1], window, stride, padding), spec.Conv(filters, 1)]
        for layer in block:
            shape = layer.output(shape)
        if min(shape[:2]) >= 3 and rng.random() < 0.5:
            block.append(spec.BatchNorm())
        block.append(spec.ReLU())
        if min(shape[:2]) >= 6 and rng.random() < 0.4:
            block.append(spec.MaxPool(2))
            shape = block[-1].output(shape)
        stack += block
    head = rng.choice([spec.Flatten(), spec.GlobalMeanPool()])
    return Workload(name, axes, [*stack, head, spec.Dense(_size(rng, 2, 100))], batch)


def _recurrent(rng: random.Random, name: str, batch: int) -> Workload:
    stack: list[spec.Layer] = [spec.LSTM(_size(rng, 10, 400)) for _ in range(rng.randint(1, 2))]
    masked = rng.random() < 0.5
    stack += [spec.LastStep()] * (not masked) + [spec.Dense(_size(rng, 2, 100))]
    axes = {"T": _size(rng, 5, 150), "C": _size(rng, 1, 200)}
    return Workload(name + ", masked" * masked, axes, stack, batch, masked=masked)


def _attention(rng: random.Random, name: str, batch: int) -> Workload:
    heads, kinds, masked = rng.randint(1, 6), _size(rng, 10, 1000), rng.random() < 0.5
    width = heads * _size(rng, 6, 50)
    blocks = [spec.TransformerBlock(heads, _size(rng, width, 4 * width))] * rng.randint(1, 2)
    stack = [spec.Embedding(kinds, width), *blocks, spec.Dense(_size(rng, 2, 300))]
    axes = {"T": _size(rng, 5, 300)}
    return Workload(name + ", masked" * masked, axes, stack, batch, "int32", masked)
