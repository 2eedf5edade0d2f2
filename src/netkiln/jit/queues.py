"""Queues that run the calls of a compiled function without waiting in Python for each result."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any, Self, SupportsInt, cast

import numpy as np

from netkiln.engines.base import CheckFailed, DeviceRunner
from netkiln.engines.native.runner import NativeRunner
from netkiln.errors import Error
from netkiln.ir.graph import Array
from netkiln.jit.step import Compiled, Step, compiled_of
from netkiln.ops.random import call_key

SECONDS = 0.002
MAX_LENGTH = 64
MAX_AHEAD = 16


def sweep(step: Compiled, arrays: Sequence[Array], count: int, number: int) -> None:
    """Call a step on each of the `count` equal parts of the arrays, in a loop of the native engine.

    The calls draw as those from `number` on. One that fails a check ends it, as it would in Python.
    """
    first = [x[: len(x) // count] for x in arrays]
    taken, code = step.look_up(first)
    if any(a is not b for a, b in zip(taken, first)):  # it has converted some, so all must be
        arrays = [argument.padded(x).values for argument, x in zip(step.arguments, arrays)]
        code = step.look_up([x[: len(x) // count] for x in arrays])[1]
    if code.traced.is_random:
        numbers: Any = np.arange(number, number + count, dtype="uint64")
        arrays = [*arrays, call_key(step.seed, numbers).T.ravel()]
    with step.turn(code):
        while count:
            try:
                return cast(NativeRunner, code.runner).sweep(arrays, count)
            except CheckFailed as failure:
                sizes, at = [len(x) // count for x in arrays], failure.call
                own = [x[at * size : (at + 1) * size] for x, size in zip(arrays, sizes)]
                code.fallback(failure, own).run(own)
                arrays, count = [x[(at + 1) * n :] for x, n in zip(arrays, sizes)], count - at - 1


class PendingCall:
    """A call that has its arrays and its random key, and is yet to run.

    It runs ahead of any counter, so it draws as the call of this `number`, or else as the next.
    """

    def __init__(self, step: Step | Compiled, values: Sequence[Any], number: int | None) -> None:
        self._compiled = compiled = compiled_of(step) if isinstance(step, Step) else step
        self.arrays, self._code = compiled.look_up(values)
        self.runner, self.turn = self._code.runner, compiled.turn(self._code)
        self._reserved: int | None = None
        if self._code.traced.is_random:
            if number is None:
                number = self._reserved = compiled.reserve_number()
            self.arrays.append(call_key(compiled.seed, number))

    def withdraw(self) -> None:
        """Give back the draws of a call that had no effect. The latest call must go first."""
        if self._reserved is not None:
            self._compiled.return_number(self._reserved)

    def run(self) -> None:
        with self.turn:
            self._code.run(self.arrays)


class BatchedCalls:
    """Collects short calls, and runs several at a time. Call `flush` after the last.

    Threads that each run steps of some microseconds would otherwise spend as long again in handing
    each other the GIL. A series grows until it takes about `SECONDS`.
    """

    def __init__(self) -> None:
        self._waiting: list[PendingCall] = []
        self._length = 1

    def add(self, step: Step | Compiled, values: Sequence[Any], number: int | None = None) -> None:
        self._waiting.append(PendingCall(step, values, number))
        if self._waiting[-1].runner is not self._waiting[0].runner:
            self._run(len(self._waiting) - 1)
        if len(self._waiting) >= self._length:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._run(len(self._waiting))

    def _run(self, count: int) -> None:
        calls, self._waiting, start = self._waiting, self._waiting[count:], perf_counter()
        try:
            with calls[0].turn:
                calls[0].runner.series([x.arrays for x in calls[:count]])
        except CheckFailed as failed:
            self._waiting = []
            _one_by_one(calls[failed.call :])
        fitting = int(SECONDS * count / max(perf_counter() - start, 1e-6))
        self._length = max(1, min(fitting, 2 * self._length, MAX_LENGTH))


class DeviceQueue:
    """Starts calls on a device, up to `MAX_AHEAD` before it waits. All end with the `with` block.

    A call that fails a check is noticed late, but it and all after it have written nothing.
    """

    def __init__(self) -> None:
        self._started: list[tuple[PendingCall, SupportsInt]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._started:  # a failure here came before whatever ends the block
            self._wait_for(len(self._started))

    def add(self, step: Step | Compiled, values: Sequence[Any], number: int | None = None) -> None:
        call = PendingCall(step, values, number)
        call.arrays = [x.copy() for x in call.arrays]  # the caller may fill them again
        after = self._started[-1][1] if self._started else None
        with call.turn:
            status = cast(DeviceRunner, call.runner).start(call.arrays, after)
        self._started.append((call, status))
        if len(self._started) >= MAX_AHEAD:
            self._wait_for(MAX_AHEAD // 2)  # the other half keeps the device busy

    def _wait_for(self, count: int) -> None:
        if not int(self._started[count - 1][1]):
            del self._started[:count]
            return
        failed, self._started = [x for x in self._started if int(x[1])], []
        _one_by_one([call for call, _ in failed])


def _one_by_one(void: Sequence[PendingCall]) -> None:
    """Run calls that had no effect, as the first failed a check. It may have been an assumption."""
    for done, call in enumerate(void):
        try:
            call.run()
        except Error as error:
            for later in reversed(void[done:]):
                later.withdraw()
            raise error from None
