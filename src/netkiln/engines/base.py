"""What every engine shares with its callers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from netkiln.ir.graph import Array

CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: str) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


class Cell:
    """The memory of one variable. It never moves, so compiled code may keep its address."""

    def __init__(self, value: Array) -> None:
        self.dtype: str = value.dtype.name
        self.array = aligned_empty(value.shape, self.dtype)
        self.write(value)

    def read(self) -> Array:
        return self.array.copy()

    def write(self, value: Array) -> None:
        self.array[...] = value

    def __reduce__(self) -> tuple[type[Cell], tuple[Array]]:
        return Cell, (self.array,)


class CheckFailed(Exception):
    """The program's check of this index did not hold, and that call wrote nothing."""

    def __init__(self, index: int, call: int = 0) -> None:
        self.index, self.call = index, call


class KernelProfile(NamedTuple):
    """One kernel: where it came from, what is fused in it, how it is tiled, what it costs."""

    origin: str
    work: str
    schedule: str
    flops: int
    pieces: int
    seconds: float


class Profile(NamedTuple):
    engine: str
    workspace_bytes: int
    kernels: tuple[KernelProfile, ...]
    seconds: float


class Runner(Protocol):
    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        """Run on contiguous, aligned arrays of exactly the program's types; update the state."""

    def series(self, calls: Sequence[Sequence[Array]]) -> None:
        """Run once for each of one or more sets of arguments, for the updates alone."""

    def profile(self, arguments: Sequence[Array]) -> Profile:
        """Time the program on a copy of the state."""
