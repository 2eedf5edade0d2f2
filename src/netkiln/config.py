"""Settings: where programs run, and what is checked and printed on the way."""

from __future__ import annotations

import functools
import os
import warnings
from contextlib import AbstractContextManager
from contextvars import ContextVar, Token
from typing import Any, NamedTuple

from netkiln.errors import UsageError
from netkiln.support import forks, limits
from netkiln.support.arguments import true_or_false

ENGINES = ("native", "numpy", "jax")
TARGETS = ("host", "avx512", "avx2", "sse2", "neon")
DEVICES = ("auto", "cpu", "gpu")
PRECISIONS = ("float32", "bfloat16", "tf32")
PASSES = (
    "lower fuse hoist block skip group chain parallelize layout "
    "split overwrite tile keep partition fork journal allocate"
)
STAGES = ("ir", *PASSES.split(), "llvm", "asm", "hlo")
MAX_THREADS = 256


class Dump:
    """The stages to print. No two are equal, so each block prints what has run before it too."""

    def __init__(self, text: str) -> None:
        self.stages = text.replace(",", " ").split() if isinstance(text, str) else [text]
        self.printed: set[int] = set()
        for stage in self.stages:
            if stage not in STAGES:
                raise UsageError(
                    f"Unknown stage {stage!r} to dump. Choose from {', '.join(STAGES)}, and join "
                    'several in one string, as in "ir,fuse".'
                )


class Settings(NamedTuple):
    """The settings in force."""

    engine: str
    threads: int
    target: str
    device: str = "auto"
    precision: str = "float32"
    debug_nans: bool = False
    dump: Dump | None = None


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
    dump: str | None = None,
) -> AbstractContextManager[Settings]:
    """Choose how programs run, for this thread and the length of a `with` block.

    None keeps a setting as it is. The defaults come from NETKILN_ENGINE, NETKILN_THREADS and so on,
    which a process reads once.

    Args:
        engine: "native", "numpy" or "jax".
        threads: How many the native engine may use; at first, all the cores of the process.
        target: "host" (the widest vectors of this CPU), "avx512", "avx2", "sse2" or "neon".
        device: For "jax": "auto" (a GPU if there is one), "gpu" or "cpu".
        precision: "bfloat16" lets large float32 products round their factors to 7 bits, where the
            hardware gains by it. For "jax", "tf32" lets a GPU round them to 10.
        debug_nans: Raise an error that names the first layer whose output or gradient is NaN.
        dump: Stages of the compiler to print for each program that runs, as in "ir,fuse,llvm,asm".

    >>> with nk.settings(dump="fuse"):
    ...     _ = nk.compile(x="N")(lambda x: 2 * x + 1)(np.ones(3, "float32"))
    ==== fuse (native, N from 3 to 3) ====
    for i0 < N:
        array1[i0] = ((2.0 * array0[i0]) + 1.0)
    """
    given = zip(Settings._fields, (engine, threads, target, device, precision, debug_nans, dump))
    return _Block(_changed(current(), {name: x for name, x in given if x is not None}))


@functools.cache
def _from_environment() -> Settings:
    texts = {name: os.environ.get(f"NETKILN_{name.upper()}") for name in Settings._fields}
    given: dict[str, Any] = {name: text for name, text in texts.items() if text}
    threads = given.get("threads") or str(_cores_to_use())
    if not threads.strip().isdecimal():
        raise UsageError(f"NETKILN_THREADS must be a whole number, but is {threads!r}.")
    if (debug_nans := given.get("debug_nans", "0")) not in ("0", "1"):
        raise UsageError(f"NETKILN_DEBUG_NANS must be 1 or 0, but is {debug_nans!r}.")
    given |= {"threads": int(threads), "debug_nans": debug_nans == "1"}
    return _changed(Settings("native", 1, "host"), given)


def _cores_to_use() -> int:
    """joblib, torchrun and batch schedulers share out the cores through OMP_NUM_THREADS."""
    share = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    is_given = share.isdecimal() and int(share) > 0
    return min(limits.usable_cores(), int(share) if is_given else MAX_THREADS, MAX_THREADS)


forks.in_each_child(_from_environment.cache_clear)  # a worker may be given fewer cores


def _changed(old: Settings, given: dict[str, Any]) -> Settings:
    chosen = old._replace(**given)
    if "dump" in given:
        chosen = chosen._replace(dump=None if given["dump"] == "" else Dump(given["dump"]))
    named = {"engine": ENGINES, "target": TARGETS, "device": DEVICES, "precision": PRECISIONS}
    for name, choices in named.items():
        if (value := getattr(chosen, name)) not in choices:
            raise UsageError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")
    if given.get("device") == "gpu" and chosen.engine != "jax":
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
