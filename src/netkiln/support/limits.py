"""The cores and the memory that this process may use, which in a container are not the host's."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from netkiln.errors import UsageError

ROOT = Path("/")
ALWAYS_FITS_BYTES = 32 * 2**20


class TooLarge(UsageError):
    """There is no memory for something, of which about the share `fitting` would fit."""

    fitting = 0.5


def usable_cores() -> int:
    """Those of the affinity mask, or fewer if a control group rations CPU time."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        first_version = [*_words(group / "cpu.cfs_quota_us"), *_words(group / "cpu.cfs_period_us")]
        match _words(group / "cpu.max") or first_version:
            case [quota, period] if quota.isdecimal():
                cores.append(math.ceil(int(quota) / int(period)))
    return min(cores)


def require_memory(size: int, what: str, way_out: str) -> None:
    """Most systems grant nearly any allocation, and end the process once it touches too much."""
    if size > ALWAYS_FITS_BYTES and size > (free := free_memory()):
        error = TooLarge(f"{what} takes {_gib(size)}, but only {_gib(free)} are free. {way_out}")
        error.fitting = free / size
        raise error


@contextlib.contextmanager
def room_for(size: int, what: str, way_out: str) -> Iterator[None]:
    """Refuse the allocation in a `with` block if it cannot be touched, or if the system does."""
    require_memory(size, what, way_out)
    try:
        yield
    except MemoryError:
        raise TooLarge(f"{what} takes {_gib(size)}, which the system refuses. {way_out}") from None


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"


def free_memory() -> int:
    """The most bytes that could be touched now without the system ending the process.

    Windows needs no figure: it refuses an allocation that it could not back.
    """
    free = [sys.maxsize]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        host = _table(ROOT / "proc/meminfo")
        if "MemAvailable:" in host:
            free.append(1024 * (host["MemAvailable:"] + host.get("SwapFree:", 0)))
        else:
            free.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _control_groups("memory"):
        match _words(group / "memory.max") or _words(group / "memory.limit_in_bytes"):
            case [limit] if limit.isdecimal():
                usage = _table(group / "memory.stat")  # cached files give way, so they do not count
                free.append(int(limit) - usage.get("total_rss", usage.get("anon", 0)))
    return min(free)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in both versions of cgroups.

    A container sees its own group at the top, whatever path the kernel reports.
    """
    for line in _lines(ROOT / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = ROOT / "sys/fs/cgroup" / (controllers and controller)
            group = PurePosixPath(path.lstrip("/"))
            yield from (top / x for x in (group, *group.parents))


def _table(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, _lines(path))}


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []
