"""How a loop in XLA hears Ctrl-C: every so many turns it asks Python whether to stop."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import io_callback

SECONDS = 0.1
"""The time to aim at between two questions."""


class Pace(NamedTuple):
    left: Any
    """The turns until the next question."""
    period: Any
    """The turns since the last. Zero means that all loops stop."""


FIRST_PACE = Pace(np.int32(4), np.int32(4))


class _Listener:
    """All threads share it. A call that is stopped for another's sake starts again."""

    has_heard = False
    asked_at = 0.0


def has_stopped(pace: Pace) -> jax.Array:
    return lax.eq(pace.period, np.int32(0))


def after_a_turn(pace: Pace) -> Pace:
    def ask() -> Pace:
        period = io_callback(_next_period, jax.ShapeDtypeStruct((), "int32"), pace.period)
        return Pace(period, period)

    asks: Pace = lax.cond(pace.left == 1, ask, lambda: Pace(pace.left - 1, pace.period))
    return asks


def _next_period(period: Any) -> Any:
    earlier, _Listener.asked_at = _Listener.asked_at, time.perf_counter()
    growth = min(8, SECONDS / max(_Listener.asked_at - earlier, 1e-6))
    return np.int32(0 if _Listener.has_heard else np.clip(int(period) * growth, 1, 2**20))


@contextmanager
def listening() -> Iterator[None]:
    """Ctrl-C stops the loops that run in this block, and reaches its handler at the end."""
    handler = signal.getsignal(signal.SIGINT)
    _Listener.asked_at = time.perf_counter()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def hear(*_: object) -> None:
        _Listener.has_heard = True

    try:
        signal.signal(signal.SIGINT, hear)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if _Listener.has_heard:
            _Listener.has_heard = False
            signal.raise_signal(signal.SIGINT)
