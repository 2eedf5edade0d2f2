"""Paths, and writing a file so that it is either whole or not there."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from netkiln.errors import FileError, MissingFileError, UsageError

PathLike: TypeAlias = str | os.PathLike[str]


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise UsageError(f"Expected the path of a file, but got {path!r}.")
    return Path(os.path.expanduser(os.fsdecode(path)))


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turn the system's errors in a block into the library's. `failure` starts the message."""
    try:
        yield
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(error.errno or errno.EIO, f"{failure}: {error.strerror or error}.") from None


def make_folder(path: Path) -> None:
    with explained(f"Cannot make the folder {str(path)!r}"):
        path.mkdir(parents=True, exist_ok=True)


def append_whole(path: Path, data: bytes) -> int:
    """Add all the data to a file or, on a failure, none. It gives the file's new size."""
    with explained(f"Cannot add to {str(path)!r}"), open(path, "ab", buffering=0) as file:
        size, rest = file.tell(), memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except BaseException:
            file.truncate(size)
            raise
    return size + len(data)


def write_whole(path: Path, data: bytes) -> None:
    """Write a temporary file, sync it and rename it, so that any failure leaves an earlier file."""
    write_together({path: data})


def write_together(files: Mapping[Path, bytes]) -> None:
    """The same for files that belong together: none is renamed until all are written."""
    with ExitStack() as stack:
        for path, data in files.items():
            stack.enter_context(_replacing(path, data))


@contextmanager
def _replacing(path: Path, data: bytes) -> Iterator[None]:
    """The file gets the data at the end of the block, unless that fails."""
    failure = f"Cannot write {str(path)!r}, so nothing has changed"
    with explained(failure):
        target = Path(os.path.realpath(path))  # a link stays a link
        if target.exists() and not target.is_file():
            raise OSError(errno.EEXIST, "It is a folder or a device, not a file")
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        with explained(failure), open(temporary, "xb") as file:
            with suppress(OSError):  # no earlier file, or a disk without permissions
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield
        with explained(failure):
            os.replace(temporary, target)
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # not every system can sync a folder, which makes the rename last
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
