"""Persistent worker threads. They spin in native code while there is work, and sleep here."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading

from netkiln.engines.base import aligned_empty
from netkiln.engines.native.codegen import teamwork
from netkiln.engines.native.interface import SCRATCH_BYTES
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.runtime.cache import Entry, cached
from netkiln.engines.native.target import resolve
from netkiln.support import forks

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_teams: dict[int, Team] = {}
forks.in_each_child(_teams.clear)  # a child has none of its parent's threads


def team_of(threads: int) -> Team:
    if threads not in _teams:
        with jit.LOCK:
            _teams[threads] = _teams.get(threads) or Team(threads)
    return _teams[threads]


@functools.cache
def _library() -> jit.Library:
    target = resolve("host")
    entry = cached(
        f"team {target}",
        lambda: Entry(jit.compile_object(teamwork.generate_team(target), target), {}),
    )
    return jit.Library(entry.code, target)


@functools.cache
def yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Team:
    """Serves one call at a time: hold `lock`, and run between `wake` and `rest`."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        words = aligned_empty((teamwork.SHARES + threads * teamwork.SHARE_WORDS,), "int64")
        words[:] = 0
        words[teamwork.LAUNCH] = _library().address("launch")
        words[teamwork.THREADS], words[teamwork.YIELD] = threads, yield_address()
        self.memory, self.words = words, words.data
        self.work = _WORK(_library().address("work"))
        self.sleepers: list[threading.Lock] = []
        # Where no more threads can start, the caller takes the shares of the missing workers.
        with contextlib.suppress(RuntimeError):
            for index in range(1, 1 if sys.is_finalizing() else threads):
                name = f"netkiln-{index}"
                threading.Thread(target=self.serve, args=(index,), name=name, daemon=True).start()

    def wake(self) -> None:
        self.words[teamwork.BUSY] = 1
        while self.sleepers:
            self.sleepers.pop().release()

    def rest(self) -> None:
        self.words[teamwork.BUSY] = 0

    def serve(self, index: int) -> None:
        scratch, alarm = aligned_empty((SCRATCH_BYTES,), "uint8"), threading.Lock()
        alarm.acquire()
        arguments = self.memory.ctypes.data, index, scratch.ctypes.data
        while True:
            self.work(*arguments)
            # Missing a wake-up here is harmless: the others take this worker's share for one call.
            if not self.words[teamwork.BUSY]:
                self.sleepers.append(alarm)
                alarm.acquire()
