"""How a compiled loop hears Ctrl-C, for which Python would wait until the call has ended.

The loop takes the signal from Python before any handler has run, and undoes the call's writes. So
a handler never sees half of a call.
"""

from __future__ import annotations

import ctypes
import functools
import signal
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from netkiln.config import Settings
from netkiln.engines.base import INTERRUPTED, Cell, CheckFailed
from netkiln.engines.native.runner import Calls, NativeRunner
from netkiln.ir.graph import Array, Program
from netkiln.support import forks

_FUNCTIONS = (
    "PyThread_get_thread_ident",
    "PyGILState_Ensure",
    "PyOS_InterruptOccurred",
    "PyGILState_Release",
)


@functools.cache
def interrupt_hook() -> Array:
    """The main thread, which alone gets signals, and the functions through which it asks."""
    addresses = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _FUNCTIONS)
    words = np.array([threading.main_thread().ident, *addresses], "uint64")
    forks.in_each_child(lambda: words.put(0, threading.get_ident()))
    return words


class LoopingRunner(NativeRunner):
    """Runs a program whose loops may take any time."""

    def __init__(
        self, program: Program, state: Sequence[Cell], sizes: Mapping[str, int], settings: Settings
    ) -> None:
        super().__init__(program, state, sizes, settings)
        self.bindings[-1] = interrupt_hook().ctypes.data

    def run(self, calls: Calls, ticks: Array | None) -> None:
        """If the program's handler of Ctrl-C raises nothing, the call starts again."""
        done = 0
        while True:
            try:
                return super().run(calls[done:], ticks)
            except CheckFailed as failed:
                done += failed.call
                if failed.index + 1 != INTERRUPTED:
                    raise CheckFailed(failed.index, done) from None
            signal.raise_signal(signal.SIGINT)
