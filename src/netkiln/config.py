"""Where programs run: the engine, the thread count, the CPU target and the device."""

from __future__ import annotations

import functools
import os
import warnings
from contextlib import AbstractContextManager
from contextvars import ContextVar, Token
from typing import NamedTuple

from netkiln.errors import UsageError
from netkiln.support import forks, limits
from netkiln.support.arguments import true_or_false

ENGINES = ("native", "numpy", "jax")
TARGETS = ("host", "avx512", "avx2", "sse2", "neon")
DEVICES = ("auto", "cpu", "gpu")
PRECISIONS = ("float32", "tf32")
MAX_THREADS = 256


class Settings(NamedTuple):
    """The settings in force."""

    engine: str
    threads: int
    target: str
    device: str = "auto"
    precision: str = "float32"
    debug_nans: bool = False


_override: ContextVar[Settings | None] = ContextVar("netkiln.settings", default=None)


def current() -> Settings:
    return _override.get() or _from_environment()


class _Block(AbstractContextManager[Settings]):
    def __init__(self, chosen: Settings) -> None:
        self._chosen, self._is_used = chosen, False
        self._tokens: list[Token[Settings | None]] = []

    def __enter__(self) -> Settings:
        self._tokens.append(_override.set(self._chosen))
        self._is_used = True
        return self._chosen

    def __exit__(self, *error: object) -> None:
        _override.reset(self._tokens.pop())

    def __del__(self) -> None:
        if not self._is_used:
            message = "nk.settings(...) alone changes nothing. Write `with nk.settings(...):`."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def settings(
    *,
    engine: str | None = None,
    threads: int | None = None,
    target: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    debug_nans: bool | None = None,
) -> AbstractContextManager[Settings]:
    """Choose, for this thread and the length of a `with` block, where programs run.

    `engine` is "native", "numpy" or "jax". `target` is "host" (the widest vectors of this CPU) or a
    narrower instruction set: "avx512", "avx2", "sse2" or "neon". For "jax", `device` is "auto" (a
    GPU if there is one), "gpu" or "cpu", and `precision="tf32"` lets a GPU round the factors of
    float32 products to 10 bits. With `debug_nans`, a call in which a layer gives NaN, in its output
    or its gradient, raises an error that names the first such layer.

    The defaults come from NETKILN_ENGINE, NETKILN_THREADS, NETKILN_TARGET, NETKILN_DEVICE,
    NETKILN_PRECISION and NETKILN_DEBUG_NANS (1 or 0), which a process reads once.
    """
    now = current()
    chosen = Settings(
        now.engine if engine is None else engine,
        now.threads if threads is None else threads,
        now.target if target is None else target,
        now.device if device is None else device,
        now.precision if precision is None else precision,
        now.debug_nans if debug_nans is None else debug_nans,
    )
    return _Block(_validated(chosen, device))


@functools.cache
def _from_environment() -> Settings:
    threads = os.environ.get("NETKILN_THREADS") or str(_cores_to_use())
    if not threads.strip().isdecimal():
        raise UsageError(f"NETKILN_THREADS must be a whole number, but is {threads!r}.")
    engine = os.environ.get("NETKILN_ENGINE") or "native"
    target = os.environ.get("NETKILN_TARGET") or "host"
    device = os.environ.get("NETKILN_DEVICE") or "auto"
    precision = os.environ.get("NETKILN_PRECISION") or "float32"
    debug_nans = os.environ.get("NETKILN_DEBUG_NANS") or "0"
    if debug_nans not in ("0", "1"):
        raise UsageError(f"NETKILN_DEBUG_NANS must be 1 or 0, but is {debug_nans!r}.")
    chosen = Settings(engine, int(threads), target, device, precision, debug_nans == "1")
    return _validated(chosen, device)


def _cores_to_use() -> int:
    """joblib, torchrun and batch schedulers share out the cores through OMP_NUM_THREADS."""
    share = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    is_given = share.isdecimal() and int(share) > 0
    return min(limits.usable_cores(), int(share) if is_given else MAX_THREADS, MAX_THREADS)


forks.in_each_child(_from_environment.cache_clear)  # a worker may be given fewer cores


def _validated(chosen: Settings, asked_device: str | None) -> Settings:
    named = {"engine": ENGINES, "target": TARGETS, "device": DEVICES, "precision": PRECISIONS}
    for name, choices in named.items():
        if (value := getattr(chosen, name)) not in choices:
            raise UsageError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")
    if asked_device == "gpu" and chosen.engine != "jax":
        raise UsageError(
            f'The device "gpu" needs the engine "jax", but the engine is {chosen.engine!r}. Set '
            'engine="jax" or NETKILN_ENGINE=jax too.'
        )
    true_or_false("debug_nans", chosen.debug_nans)
    if not isinstance(chosen.threads, int) or not 1 <= chosen.threads <= MAX_THREADS:
        raise UsageError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, but is {chosen.threads!r}."
        )
    return chosen
