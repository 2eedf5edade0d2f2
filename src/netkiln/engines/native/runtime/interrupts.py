"""How a compiled loop hears Ctrl-C, for which Python would wait until the call has ended.

The loop takes the signal from Python before any handler has run, and undoes the call's writes. So
a handler never sees half of a call.
"""

from __future__ import annotations

import ctypes
import functools
import threading

import numpy as np

from netkiln.ir.graph import Array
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
