"""Locks that survive a fork. A child has only the thread that forked, so nobody else frees one."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

_locks: WeakSet[Any] = WeakSet()


def new_lock() -> threading.Lock:
    """A lock that a child finds free, whoever held it."""
    lock = threading.Lock()
    _locks.add(lock)
    return lock


def new_reentrant_lock() -> threading.RLock:
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def held_across_forks(lock: threading.RLock) -> threading.RLock:
    """Make a fork wait for a lock, so that the child finds what it guards at rest."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def in_each_child(function: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # noqa: SLF001  # as the standard library does for its own


in_each_child(_free_locks)
