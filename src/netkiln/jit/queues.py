"""Calls whose results nobody reads, run without a stop in Python after each."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any, Self, SupportsInt, cast

from netkiln.engines.base import CheckFailed, DeviceRunner
from netkiln.errors import Error
from netkiln.jit.step import Request, Step

SECONDS = 0.002
MAX_LENGTH = 64
MAX_AHEAD = 16


class BatchedCalls:
    """Collects short calls, and runs several at a time. Call `flush` after the last.

    Threads that each run steps of some microseconds would otherwise spend as long again in handing
    each other the GIL. A series grows until it takes about `SECONDS`.
    """

    def __init__(self) -> None:
        self._waiting: list[Request] = []
        self._length = 1

    def add(self, step: Step, values: Sequence[Any]) -> None:
        self._waiting.append(Request(step, values))
        if self._waiting[-1].runner is not self._waiting[0].runner:
            self._run(len(self._waiting) - 1)
        if len(self._waiting) >= self._length:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._run(len(self._waiting))

    def _run(self, count: int) -> None:
        requests, self._waiting, start = self._waiting, self._waiting[count:], perf_counter()
        try:
            with requests[0].turn:
                requests[0].runner.series([x.arrays for x in requests[:count]])
        except CheckFailed as failed:
            self._waiting = []
            _one_by_one(requests[failed.call :])
        fitting = int(SECONDS * count / max(perf_counter() - start, 1e-6))
        self._length = max(1, min(fitting, 2 * self._length, MAX_LENGTH))


class DeviceQueue:
    """Starts calls on a device, up to `MAX_AHEAD` before it waits. All end with the `with` block.

    A call that fails a check is noticed late, but it and all after it have written nothing.
    """

    def __init__(self) -> None:
        self._started: list[tuple[Request, SupportsInt]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._started:  # a failure here came before whatever ends the block
            self._wait_for(len(self._started))

    def add(self, step: Step, values: Sequence[Any]) -> None:
        request = Request(step, values)
        request.arrays = [x.copy() for x in request.arrays]  # the caller may fill them again
        after = self._started[-1][1] if self._started else None
        with request.turn:
            status = cast(DeviceRunner, request.runner).start(request.arrays, after)
        self._started.append((request, status))
        if len(self._started) >= MAX_AHEAD:
            self._wait_for(MAX_AHEAD // 2)  # the other half keeps the device busy

    def _wait_for(self, count: int) -> None:
        if not int(self._started[count - 1][1]):
            del self._started[:count]
            return
        failed, self._started = [x for x in self._started if int(x[1])], []
        _one_by_one([request for request, _ in failed])


def _one_by_one(void: Sequence[Request]) -> None:
    """Run calls that had no effect, as the first failed a check. It may have been an assumption."""
    for done, request in enumerate(void):
        try:
            request.run()
        except Error as error:
            for later in reversed(void[done:]):
                later.withdraw()
            raise error from None
