"""The .nk container: a safetensors file of named parts, each with its JSON and its arrays."""

from __future__ import annotations

import errno
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from netkiln.errors import FormatError, UsageError
from netkiln.ir.graph import Array
from netkiln.serialization import Json, dumps, loads, reading
from netkiln.serialization.kinds import checked
from netkiln.support.disk import explained, write_whole

VERSION = 1
MAX_HEADER = 100_000_000  # what safetensors reads
VERSION_KEY, PARTS_KEY, CHECKSUM_KEY = "netkiln.version", "netkiln.parts", "netkiln.sha256"

_SIGNATURES = {
    b"PK\3\4": "a zip archive",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy file",
    b"version https://git-lfs": "a Git LFS pointer",
}


class Part(NamedTuple):
    """A part's JSON is decoded only by who needs it, so a model opens without its trainer."""

    data: Json
    arrays: Mapping[str, Array]


def write(path: Path, parts: Mapping[str, Part]) -> None:
    """The names of the parts have no slash, since an array is stored as `<part>/<name>`."""
    text = dumps({name: part.data for name, part in parts.items()})
    arrays = {
        f"{name}/{key}": np.require(array, array.dtype.newbyteorder("<"), "C")
        for name, part in parts.items()
        for key, array in part.arrays.items()
    }
    try:
        data = packed(text, arrays)
    except (safetensors.SafetensorError, UnicodeError) as error:
        raise UsageError(f"Cannot save these arrays or their names: {error}") from None
    write_whole(path, data)


def packed(text: str, arrays: dict[str, Array]) -> bytes:
    metadata = {VERSION_KEY: str(VERSION), PARTS_KEY: text, CHECKSUM_KEY: checksum(text, arrays)}
    data = memoryview(safetensors.numpy.save(arrays, metadata))
    # safetensors orders the metadata at random, and equal contents should give equal files.
    end = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(bytes(data[8:end])) | {"__metadata__": metadata}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, data[end:]])


def read(path: Path) -> dict[str, Part]:
    """The parts of a whole, unaltered file of a known version."""
    with reading(repr(str(path))):
        text, arrays = unpacked(path)
        return grouped(loads(text), arrays)


def grouped(data: Json, arrays: Mapping[str, Array]) -> dict[str, Part]:
    """The parts by name, from their JSON by name and their arrays as `<part>/<name>`."""
    own: dict[str, dict[str, Array]] = {name: {} for name in checked("Its JSON", data, dict)}
    for key, array in arrays.items():
        part, _, name = key.partition("/")
        if part not in own:
            raise FormatError(f"Its array {key!r} belongs to nothing that it describes.")
        own[part][name] = array
    return {name: Part(data[name], own[name]) for name in data}


def unpacked(path: Path) -> tuple[str, dict[str, Array]]:
    with explained(f"Cannot read {str(path)!r}"):
        if path.exists() and not path.is_file():
            raise OSError(errno.EISDIR, "It is a folder or a device, not a file")
        _check_start(path)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                _check_version(metadata.get(VERSION_KEY))
                names = file.keys()
                arrays = {name: file.get_tensor(name) for name in names}
        except safetensors.SafetensorError as error:
            raise FormatError(f"It is truncated or damaged ({error}).") from None
    text = metadata.get(PARTS_KEY, "")
    if checksum(text, arrays) != metadata.get(CHECKSUM_KEY):
        raise FormatError("It was altered or damaged after it was saved: its checksum is wrong.")
    return text, arrays


def checksum(text: str, arrays: Mapping[str, Array]) -> str:
    """It covers what the file means, and not how safetensors happens to lay it out."""
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.data)
    return digest.hexdigest()


def _check_start(path: Path) -> None:
    """Tell a foreign file from a truncated one, which safetensors does not."""
    with open(path, "rb") as file:
        start = file.read(32)
    header, size = int.from_bytes(start[:8], "little"), path.stat().st_size
    if size <= 8:
        raise FormatError(f"It is truncated, or no .nk file: it has only {size} bytes.")
    if start[8:9] != b"{" or header >= 2**32:
        kinds = [f", but {kind}" for mark, kind in _SIGNATURES.items() if start.startswith(mark)]
        raise FormatError(f"It is no .nk file{''.join(kinds)}.")
    if header > MAX_HEADER:
        raise FormatError(f"It declares a header of {header:,} bytes; the limit is {MAX_HEADER:,}.")
    if 8 + header > size:
        raise FormatError(f"It is truncated: it has {size:,} bytes, and its header {header:,}.")


def _check_version(version: str | None) -> None:
    if version is None:
        raise FormatError("It is a safetensors file, but no .nk file: it describes no model.")
    if version != str(VERSION):
        raise FormatError(
            f"It has the format version {version[:20]}, and this netkiln reads up to {VERSION}. "
            "Upgrade to a newer netkiln."
        )
