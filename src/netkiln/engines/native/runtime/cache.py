"""Object code on disk. The cache only ever saves time: any trouble with it counts as a miss."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import platformdirs

HASHED = ("engines", "ir")
"""The packages whose source is part of each key: all code that shapes the output."""
MAX_BYTES = 256 * 2**20
_DIGEST_BYTES = 32
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.code")
_USER = os.getuid() if hasattr(os, "getuid") else None
"""On Windows, the access rights of the user's own folder keep others out."""

_room: dict[Path, int] = {}
"""The bytes that this process may add to a folder before it measures it again."""


class CachedCode(NamedTuple):
    code: bytes
    facts: dict[str, Any]


def _compiler_digest() -> bytes | None:
    """None where the source is no plain files, as in a zip file or a frozen program."""
    root = Path(__file__).parents[3]
    sources = sorted(x for package in HASHED for x in (root / package).rglob("*.py"))
    digest = hashlib.sha256(f"{llvmlite.__version__} {sys.version} {_USER}".encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.digest() if sources else None


# Taken now, so that a process that outlives an upgrade files no old code under the new digest.
_COMPILER = _compiler_digest()


def cached(description: str, make: Callable[[], CachedCode]) -> CachedCode:
    """`description` must determine the entry, given this compiler."""
    folder = _folder()
    if folder is None or _COMPILER is None:
        return make()
    path = folder / f"{hashlib.sha256(_COMPILER + description.encode()).hexdigest()}.code"
    with contextlib.suppress(OSError):
        if entry := _read(path):
            return entry
    entry = make()
    with contextlib.suppress(OSError):
        _write(path, entry)
    return entry


def _folder() -> Path | None:
    """None for a user without a home, as containers often have."""
    with contextlib.suppress(RuntimeError, KeyError, OSError):
        if chosen := os.environ.get("NETKILN_CACHE"):
            return Path(chosen).expanduser()
        if (usual := platformdirs.user_cache_path("netkiln")).is_absolute():
            return usual
    return None


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> CachedCode | None:
    never_wait = getattr(os, "O_NONBLOCK", 0)  # opening a named pipe would
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | never_wait)) as file:
        if not _is_trusted(os.fstat(file.fileno())):
            return None
        checksum, payload = file.read(_DIGEST_BYTES), file.read()
    if checksum != _checksum(path, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    facts, _, code = payload.partition(b"\n")
    return CachedCode(code, json.loads(facts))


def _is_trusted(status: os.stat_result) -> bool:
    """The file holds code, so nobody else may have been able to write it."""
    others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    is_own = _USER is None or (status.st_uid == _USER and not others_write)
    return is_own and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES


def _write(path: Path, entry: CachedCode) -> None:
    folder = path.parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    payload = json.dumps(entry.facts).encode() + b"\n" + entry.code
    _room[folder] = _room.get(folder, 0) - _DIGEST_BYTES - len(payload)
    # Should the process die half way, the draft is an old entry like any other, and is evicted.
    draft = folder / f"{secrets.token_hex(32)}.code"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_checksum(path, payload) + payload)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    if _room[folder] < 0:
        _room[folder] = MAX_BYTES // 100
        _evict(folder, MAX_BYTES - 10 * _room[folder])


def _evict(folder: Path, keep_bytes: int) -> None:
    """Drop the entries that were used longest ago. Other processes may be doing the same."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            if _OWN_NAME.fullmatch(entry.name) and _USER in (None, entry.stat().st_uid):
                entries.append((entry.stat(), entry.path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        keep_bytes -= status.st_size
        if keep_bytes < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
