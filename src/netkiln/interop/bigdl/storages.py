"""The flat arrays that hold a model's numbers, and the tensors that are views of them."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.errors import FormatError
from netkiln.interop.importing import strided
from netkiln.ir.graph import Array
from netkiln.support.disk import explained

MAGIC, DIGEST_BYTES = 3721, 16
FILE_DTYPES = {0: ">f4", 1: ">f8", 2: ">u2", 3: "?", 5: ">i4", 6: ">i2", 7: ">i8", 9: "i1"}


def embedded(tensors: Iterable[Any]) -> dict[int, Array]:
    """The storages inside a model file, by their ids."""
    found = {}
    for storage in (tensor.storage for tensor in tensors):
        if storage.floats or storage.doubles:
            dtype = "float32" if storage.floats else "float64"
            found[storage.id] = np.array(storage.floats or storage.doubles, dtype)
    return found


def beside(model: Path) -> dict[int, Array]:
    """The storages of the weight file that goes with a model file, if there is one."""
    path = next((path for path in weight_files(model) if path.is_file()), None)
    if path is None:
        return {}
    with explained(f"Cannot read {str(path)!r}"):
        data = memoryview(path.read_bytes())
    body, digest = data[: -4 - DIGEST_BYTES], data[-DIGEST_BYTES:]
    if body[:4] != struct.pack(">i", MAGIC):
        raise FormatError(f"{path.name!r} beside it is not a BigDL weight file.")
    if hashlib.md5(body, usedforsecurity=False).digest() != digest:
        raise FormatError(f"Its weight file {path.name!r} is truncated or damaged. Copy it again.")
    found, place = {}, 4

    def take(size: int) -> memoryview:
        nonlocal place
        if (place := place + size) > len(body):
            raise FormatError(f"Its weight file {path.name!r} holds less than it declares.")
        return body[place - size : place]

    for _ in range(int.from_bytes(take(4), "big")):
        key, code, count = struct.unpack(">iiI", take(12))
        if code not in FILE_DTYPES:
            raise FormatError(f"Its weight file {path.name!r} holds text or quantized weights.")
        dtype = np.dtype(FILE_DTYPES[code])
        found[key] = np.frombuffer(take(count * dtype.itemsize), dtype)
    return found


def weight_files(model: Path) -> list[Path]:
    """BigDL lets the writer choose the name; these are the customary ones."""
    own = [model.with_suffix(suffix) for suffix in (".bin", ".weight", ".weights")]
    return [model.with_name("weight"), *own] if model.name == "module" else own


def view(tensor: Any, storages: Mapping[int, Array], what: str) -> Array:
    """The elements of a tensor, once they are known to lie inside its storage."""
    storage = storages.get(tensor.storage.id)
    if storage is None:
        raise FormatError(
            f"The numbers of {what} are not in the file. If it is whole, put its weight file "
            'beside it: "x.bin" for "x.model", or "weight" for "module".'
        )
    found = strided(storage[tensor.offset - 1 :], tensor.size, tensor.stride)
    if found is None or tensor.offset < 1:
        raise FormatError(
            f"A tensor of {what} has the shape {tuple(tensor.size)} at the offset {tensor.offset}, "
            f"which does not fit the {storage.size} numbers that are stored for it."
        )
    return found
