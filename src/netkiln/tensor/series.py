"""Short steps, run several at a time without a return to Python in between."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from netkiln.engines.base import CheckFailed
from netkiln.ir.graph import Array
from netkiln.tensor.random import call_key
from netkiln.tensor.step import Step, _Call

SECONDS = 0.002
MAX_LENGTH = 64


class Series:
    """Collects calls whose results nobody reads. Call `flush` after the last.

    Threads that each run steps of some microseconds would otherwise spend as long again in handing
    each other the GIL. A series grows until it takes about `SECONDS`.
    """

    def __init__(self) -> None:
        self._target: tuple[Step, _Call] | None = None
        self._waiting: list[list[Array]] = []
        self._length = 1

    def add(self, step: Step, values: Sequence[Any]) -> None:
        arrays, call = step._look_up(values)
        if self._target is None or self._target[1] is not call:
            self.flush()
            self._target = step, call
        self._waiting.append(arrays)
        if len(self._waiting) >= self._length:
            self.flush()

    def flush(self) -> None:
        if self._target is None or not self._waiting:
            return
        step, (traced, sizes, runner) = self._target
        calls, self._waiting = self._waiting, []
        if traced.is_random:
            with step._running:
                first, step.calls = step.calls, step.calls + len(calls)
            for number, arrays in enumerate(calls, first):
                arrays.append(call_key(step.seed, number))
        start = perf_counter()
        try:
            with step._running if traced.takes_turns else nullcontext():
                runner.series(calls)
        except CheckFailed as failed:
            raise traced.failure(failed.index, calls[failed.call], sizes) from None
        fitting = int(SECONDS * len(calls) / max(perf_counter() - start, 1e-6))
        self._length = max(1, min(fitting, 2 * self._length, MAX_LENGTH))
