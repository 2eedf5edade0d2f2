"""What every engine shares with its callers."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, SupportsInt

import numpy as np

from netkiln.ir.graph import Array
from netkiln.support import forks

CACHE_LINE = 64

INTERRUPTED = -1
"""The status of a call whose loop heard Ctrl-C. It has written nothing."""


def aligned_empty(shape: tuple[int, ...], dtype: str, *, zeroed: bool = False) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = (np.zeros if zeroed else np.empty)(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


class Guards:
    """Counts the changes to what traces and runners assume, so that calls look only then."""

    changes = 0


class Replica(Protocol):
    """The value of a cell in the memory of a device."""

    is_newer: bool
    """Whether a program has written it since the host last had the same value."""

    def fetch(self) -> Array: ...

    def copy(self) -> Replica: ...


RESIDENCE = forks.held_across_forks(threading.RLock())
"""Held while a value is written, moves between host and device, or is given to a device's call."""


class Cell:
    """The value of one variable: in the host's memory and, while a device uses it, there too."""

    def __init__(self, value: Array) -> None:
        self.dtype: str = value.dtype.name
        self.replica: Replica | None = None
        self.version = object()
        """Replaced at each write to the host's memory, so that packed copies are made anew."""
        # Zeros from the system cost nothing until they are used.
        is_zero = not any(value.strides) and not any(value.flat[:1].tobytes())
        self._memory, self._is_lent = aligned_empty(value.shape, self.dtype, zeroed=is_zero), False
        if not is_zero:
            self._memory[...] = value

    @property
    def shape(self) -> tuple[int, ...]:
        return self._memory.shape

    @property
    def array(self) -> Array:
        """The host's memory, to read and write in place. Taking it ends a stay on a device.

        It never moves, so compiled code may keep its address until `Guards.changes` grows.
        """
        with RESIDENCE:
            memory = self._fresh()
            self.replica, self._is_lent, self.version = None, True, object()
            return memory

    @array.setter
    def array(self, memory: Array) -> None:
        self.replica, self._memory, self.version = None, memory, object()

    def read(self) -> Array:
        return self._fresh().copy()

    def item(self) -> Any:
        return (self._memory if self.replica is None else self._fresh()).item()

    def write(self, value: Array) -> None:
        with RESIDENCE:
            self._memory[...], self.replica, self.version = value, None, object()

    def remember(self) -> Callable[[], Array]:
        """A function that gives the value of this moment. Until then a copy stays where it is."""
        if (replica := self.replica) and replica.is_newer:
            return replica.copy().fetch
        return self.read().view

    def settle(self, replica: Replica) -> None:
        """Let a device hold the value. Whoever took `array` before must take it again."""
        Guards.changes += self._is_lent
        self.replica, self._is_lent = replica, False

    def _fresh(self) -> Array:
        if self.replica is not None:
            with RESIDENCE:
                if (replica := self.replica) and replica.is_newer:
                    self._memory[...] = replica.fetch()
                    replica.is_newer = False
        return self._memory

    def __reduce__(self) -> tuple[type[Cell], tuple[Array]]:
        return Cell, (self._fresh(),)


class CheckFailed(Exception):
    """The program's check of this index did not hold, and that call wrote nothing."""

    def __init__(self, index: int, call: int = 0) -> None:
        self.index, self.call = index, call


def call_each(run: Callable[[Sequence[Array]], object], calls: Iterable[Sequence[Array]]) -> None:
    """A series as single calls. A failed check says which call it was."""
    for number, arguments in enumerate(calls):
        try:
            run(arguments)
        except CheckFailed as failed:
            raise CheckFailed(failed.index, number) from None


class KernelProfile(NamedTuple):
    """One kernel: where it came from, what is fused in it, how it is tiled, what it costs.

    `seconds` is NaN where an engine cannot tell the costs of its kernels apart.
    """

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


def repeatedly() -> Iterator[int]:
    """Count the calls of a profile: at least 3, and up to 200 within a fifth of a second."""
    deadline = time.perf_counter() + 0.2
    return itertools.takewhile(lambda n: n < 3 or time.perf_counter() < deadline, range(200))


class Runner(Protocol):
    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        """Run on contiguous, aligned arrays of exactly the program's types; update the state."""

    def series(self, calls: Sequence[Sequence[Array]]) -> None:
        """Run once for each of one or more sets of arguments, for the updates alone."""

    def profile(self, arguments: Sequence[Array]) -> Profile:
        """Time the program on a copy of the state."""

    def stage_texts(self, stages: Sequence[str]) -> tuple[str, dict[str, str]]:
        """What the program is compiled for, and the text of those stages that this engine has."""


class DeviceRunner(Runner, Protocol):
    """A runner whose calls go on while Python does."""

    def start(self, arguments: Sequence[Array], after: SupportsInt | None) -> SupportsInt:
        """Begin a call for the updates alone, on arrays that nobody writes, and give its status.

        `int(status)` waits, and is 0, or one more than the index of the check that failed. Unless
        the status `after` is 0, the call writes nothing and repeats that status.
        """
