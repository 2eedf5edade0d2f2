"""Letting Ctrl-C wait for the end of a few statements that belong together."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Hold:
    """Inside `with hold:` the first Ctrl-C waits for the end of the block. A second does not."""

    def __init__(self, handler: Any = None) -> None:
        self._handler, self._depth = handler, 0
        self._waiting: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._waiting and not self._depth:
            self._deliver(*self._waiting)

    def receive(self, *event: Any) -> None:
        if self._depth and not self._waiting:
            self._waiting = event
        else:
            self._deliver(*event)

    def _deliver(self, *event: Any) -> None:
        self._waiting = ()
        signal.signal(signal.SIGINT, self._handler)  # its exception may cut short the clean-up
        self._handler(*event)
        signal.signal(signal.SIGINT, self.receive)


@contextmanager
def holding_interrupts() -> Iterator[Hold]:
    """The program's own handler still gets every signal. Only the main thread receives any."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield Hold()
        return
    hold = Hold(handler)
    try:
        signal.signal(signal.SIGINT, hold.receive)
        yield hold
    finally:
        signal.signal(signal.SIGINT, handler)
