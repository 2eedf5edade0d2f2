"""What workers tell each other besides gradients. It holds no code, so reading it runs none."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from netkiln import errors
from netkiln.checkpoint.variables import prefixed, under
from netkiln.errors import Diverged
from netkiln.ir.graph import Array

_KINDS: dict[str, type[errors.Error]] = {
    kind.__name__: kind
    for kind in (
        Diverged,
        errors.DataError,
        errors.ShapeError,
        errors.UsageError,
        errors.FormatError,
        errors.FileError,
    )
}


class Message(NamedTuple):
    """A value that JSON can hold, and arrays by name."""

    value: Any = None
    arrays: Mapping[str, Array] = {}

    def packed(self) -> bytes:
        arrays = {name: np.asarray(x, order="C") for name, x in self.arrays.items()}
        text = np.frombuffer(json.dumps(self.value).encode(), "uint8")
        return safetensors.numpy.save({"value": text} | prefixed("arrays/", arrays))

    def checksum(self) -> int:
        found = zlib.crc32(json.dumps(self.value).encode())
        for array in self.arrays.values():
            found = zlib.crc32(np.ascontiguousarray(array).data, found)
        return found

    @staticmethod
    def unpacked(data: bytes) -> Message:
        parts = safetensors.numpy.load(data)
        return Message(json.loads(parts["value"].tobytes()), under("arrays/", parts))


def describe_failure(error: BaseException, rank: int, size: int) -> str:
    kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), None)
    cause = str(error) if isinstance(error, errors.Error) else repr(error)
    return json.dumps([kind, f"Worker {rank} of {size} failed: {cause}"])


def described_failure(description: str | bytes) -> errors.Error:
    """It keeps its kind, so that every worker undoes the same work and catches the same error."""
    kind, message = json.loads(description)
    return _KINDS.get(kind, errors.WorkerError)(message)
