"""Object code on disk. The cache only ever saves time: any trouble with it counts as a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import platformdirs

MAX_BYTES = 256 * 2**20
_DIGEST_BYTES = 32


class Entry(NamedTuple):
    code: bytes
    facts: dict[str, Any]


def cached(description: str, make: Callable[[], Entry]) -> Entry:
    """`description` must determine the entry, given this compiler."""
    key = hashlib.sha256(_compiler_digest() + description.encode()).hexdigest()
    folder = Path(os.environ.get("NETKILN_CACHE") or platformdirs.user_cache_dir("netkiln"))
    path = folder / f"{key}.code"
    with contextlib.suppress(OSError):
        if entry := _read(path):
            return entry
    entry = make()
    with contextlib.suppress(OSError):
        _write(path, entry)
    return entry


@functools.cache
def _compiler_digest() -> bytes:
    digest = hashlib.sha256(f"{llvmlite.__version__} {sys.version}".encode())
    engine = Path(__file__).parents[1]
    for source in sorted([*engine.rglob("*.py"), *(engine.parents[1] / "ir").glob("*.py")]):
        digest.update(source.read_bytes())
    return digest.digest()


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> Entry | None:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        # The file holds code, so nobody else may have been able to write it.
        others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or others_write):
            return None
        checksum, payload = file.read(_DIGEST_BYTES), file.read()
    if checksum != _checksum(path, payload):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    facts, _, code = payload.partition(b"\n")
    return Entry(code, json.loads(facts))


def _write(path: Path, entry: Entry) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    payload = json.dumps(entry.facts).encode() + b"\n" + entry.code
    # Should this stop half way, the file is an old entry like any other, and is evicted in time.
    handle, draft = tempfile.mkstemp(".code", dir=path.parent)
    with os.fdopen(handle, "wb") as file:
        file.write(_checksum(path, payload) + payload)
    os.replace(draft, path)
    _evict(path.parent)


def _evict(folder: Path) -> None:
    """Drop the entries that were used longest ago."""
    entries = [(x.stat(), x.path) for x in os.scandir(folder) if x.name.endswith(".code")]
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size
        if kept > MAX_BYTES:
            os.unlink(path)
