"""Where programs run: the engine, the thread count and the CPU target."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from netkiln.errors import UsageError

ENGINES = ("native", "numpy")
TARGETS = ("host", "avx512", "avx2", "sse2", "neon")
MAX_THREADS = 256


class Settings(NamedTuple):
    """The settings in force."""

    engine: str
    threads: int
    target: str


_override: ContextVar[Settings | None] = ContextVar("netkiln.settings", default=None)


def current() -> Settings:
    return _override.get() or _from_environment()


@contextmanager
def settings(
    *, engine: str | None = None, threads: int | None = None, target: str | None = None
) -> Iterator[Settings]:
    """Choose, for this thread and the length of a `with` block, where programs run.

    `engine` is "native" or "numpy". `target` is "host" (the widest vectors of this CPU) or a
    narrower instruction set: "avx512", "avx2", "sse2" or "neon". The defaults come from
    NETKILN_ENGINE, NETKILN_THREADS and NETKILN_TARGET, which are read once.
    """
    now = current()
    chosen = Settings(
        now.engine if engine is None else engine,
        now.threads if threads is None else threads,
        now.target if target is None else target,
    )
    token = _override.set(_validated(chosen))
    try:
        yield chosen
    finally:
        _override.reset(token)


@functools.cache
def _from_environment() -> Settings:
    threads = os.environ.get("NETKILN_THREADS") or str(min(_usable_cores(), MAX_THREADS))
    if not threads.strip().isdecimal():
        raise UsageError(f"NETKILN_THREADS must be a whole number, but is {threads!r}.")
    engine = os.environ.get("NETKILN_ENGINE") or "native"
    return _validated(Settings(engine, int(threads), os.environ.get("NETKILN_TARGET") or "host"))


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _validated(chosen: Settings) -> Settings:
    if chosen.engine not in ENGINES:
        raise UsageError(f"Unknown engine {chosen.engine!r}. Choose from {', '.join(ENGINES)}.")
    if chosen.target not in TARGETS:
        raise UsageError(f"Unknown target {chosen.target!r}. Choose from {', '.join(TARGETS)}.")
    if not isinstance(chosen.threads, int) or not 1 <= chosen.threads <= MAX_THREADS:
        raise UsageError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, but is {chosen.threads!r}."
        )
    return chosen
