"""The zip of a DL4J model, with its arrays and its normalizer, which is (x - shift) / scale.

No entry is inflated before its size is known.
"""

from __future__ import annotations

import errno
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from netkiln.errors import FormatError
from netkiln.interop.dl4j.configs import Unsupported
from netkiln.interop.importing import strided
from netkiln.ir.graph import Array
from netkiln.layers.values import Standardize
from netkiln.serialization import MAX_TEXT, loads, reading
from netkiln.support.disk import explained

CONFIGURATION, PARAMETERS = "configuration.json", "coefficients.bin"
STATE, NORMALIZER = "updaterState.bin", "normalizer.bin"

MAX_INFLATED = 8 * 2**30
MAX_ENTRY = {CONFIGURATION: MAX_TEXT, NORMALIZER: MAX_TEXT}
MAX_DEPTH = 64
MAX_RANK = 32

_ENCRYPTED = 1
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError
_DIRECTORY_RECORD = b"PK\1\2"
_COUNTS = {"HEAP": "i", "DIRECT": "i", "JAVACPP": "i", "LONG_SHAPE": "q", "MIXED_DATA_TYPES": "q"}
_DTYPES = {
    "INT": ">i4",
    "LONG": ">i8",
    "HALF": ">f2",
    "BFLOAT16": ">u2",
    "FLOAT": ">f4",
    "DOUBLE": ">f8",
}


class Entry:
    """A reader of what Java's DataOutputStream wrote."""

    def __init__(self, name: str, stream: IO[bytes], size: int) -> None:
        self._name, self._stream, self.left = name, stream, size

    def take(self, count: int) -> bytes:
        if not 0 <= count <= self.left or len(data := self._stream.read(count)) < count:
            raise FormatError(f"Its {self._name} is truncated.")
        self.left -= count
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f">{code}", self.take(struct.calcsize(f">{code}")))[0]

    def string(self) -> str:
        return self.take(self.number("H")).decode(errors="replace")

    def array(self, sizes: Collection[int] | None = None) -> Array:
        """An ND4J array, which must have one of the `sizes` if they are given."""
        header = self._buffer(2 * MAX_RANK + 4)
        rank, *layout = header.tolist() or [0]
        if header.dtype.kind != "i" or len(layout) != 2 * rank + 3:
            raise FormatError(f"Its {self._name} holds no ND4J array.")
        shape, strides = layout[:rank], layout[rank : 2 * rank]
        size = math.prod(shape)
        if sizes is not None and size not in sizes:
            raise FormatError(
                f"Its configuration needs {min(sizes):,} values in {self._name}, but there are "
                f"{size:,}."
            )
        data = self._buffer(size)
        if min([0, *shape, *strides]) < 0 or data.size != size:
            raise FormatError(f"Its {self._name} holds {data.size:,} values in the shape {shape}.")
        if sum(length != 1 for length in shape) <= 1:
            return data.reshape(shape)  # a view is written compactly, but keeps its strides
        if (view := strided(data, shape, strides)) is None:
            raise FormatError(f"The strides {strides} in its {self._name} do not fit {shape}.")
        return view

    def _buffer(self, most: int) -> Array:
        mode = self.string()
        if mode not in _COUNTS:
            raise FormatError(f"Its {self._name} holds no ND4J array.")
        count, kind = self.number(_COUNTS[mode]), self.string()
        if kind not in _DTYPES:
            raise FormatError(f"Its {self._name} has values of the unknown type {kind[:20]!r}.")
        if count > most:
            raise FormatError(f"Its {self._name} has {count:,} values where {most:,} belong.")
        dtype = np.dtype(_DTYPES[kind])
        values = np.frombuffer(self.take(count * dtype.itemsize), dtype)
        return (values.astype("uint32") << 16).view("float32") if kind == "BFLOAT16" else values


class Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file, self._entries = file, {x.filename: x for x in file.infolist()}
        total = sum(x.file_size for x in file.infolist())
        if total > MAX_INFLATED:
            raise FormatError(f"It inflates to {total:,} bytes; the limit is {MAX_INFLATED:,}.")
        # The directory has no checksum, and damage there could hide an optional entry.
        for x in file.infolist():
            if (x.CRC and not x.file_size) or _DIRECTORY_RECORD in x.extra + x.comment:
                raise zipfile.BadZipFile(f"the directory is wrong about {x.filename!r}")
            if x.flag_bits & _ENCRYPTED:
                raise FormatError(
                    f"Its entry {x.filename!r} is encrypted. Unpack it, and zip it anew."
                )
            file.open(x).close()  # compares the name with the entry's own

    def has(self, name: str) -> bool:
        return name in self._entries and self._entries[name].file_size > 0

    @contextmanager
    def entry(self, name: str) -> Iterator[Entry]:
        """The block must read all of it, since only then does the zip's checksum count."""
        if not self.has(name):
            raise FormatError(
                f"It is a zip archive, but no DL4J model: it has no {name}. If it is from PyTorch "
                "or Keras, export the model as ONNX there, and load that."
            )
        found, limit = self._entries[name], MAX_ENTRY.get(name, MAX_INFLATED)
        if found.file_size > limit:
            raise FormatError(
                f"Its {name} inflates to {found.file_size:,} bytes; the limit is {limit:,}."
            )
        if found.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"Its {name} is packed by another method than DL4J's, deflate.")
        with self._file.open(found) as stream:
            entry = Entry(name, stream, found.file_size)
            yield entry
        if entry.left:
            raise FormatError(f"Its {name} has {entry.left:,} bytes after its end.")

    def configuration(self) -> Any:
        with self.entry(CONFIGURATION) as entry:
            data = entry.take(entry.left)
        try:
            text = data.decode()
        except UnicodeDecodeError:  # old releases wrote in the platform's encoding
            text = data.decode("latin-1")
        level = [configuration := loads(text)]
        for _ in range(MAX_DEPTH):
            groups = (x.values() if isinstance(x, dict) else x for x in level if x)
            level = [x for group in groups for x in group if isinstance(x, dict | list)]
        if level:
            raise FormatError(f"Its configuration is nested more than {MAX_DEPTH} deep.")
        return configuration

    def vector(self, name: str, sizes: Collection[int]) -> Array:
        if 0 in sizes and not self.has(name):
            return np.zeros(0, "float32")
        with self.entry(name) as entry:
            return entry.array(sizes).reshape(-1)


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    """Any exception in the block becomes a FormatError that names the file."""
    with reading(repr(str(path))), explained(f"Cannot read {str(path)!r}"):
        if path.exists() and not path.is_file():
            raise OSError(errno.EISDIR, "It is a folder or a device, not a file")
        try:
            with zipfile.ZipFile(path) as file:
                yield Archive(file)
        except _DAMAGE as error:
            raise FormatError(f"It is truncated or damaged, or no zip archive ({error}).") from None


Bounds: TypeAlias = tuple[float, ...]
"""The range of a min-max scaling. It is empty for standardizing."""

FLOOR = 1e-5
NO_STRATEGY, STANDARDIZE, MIN_MAX = range(3)
VGG_MEANS = (123.68, 116.779, 103.939)


class Affine(NamedTuple):
    shift: Array
    scale: Array

    def layer(self) -> Standardize:
        return Standardize(self.shift.squeeze(), self.scale.squeeze())

    def inverse(self) -> Affine:
        return Affine(-self.shift / self.scale, 1 / self.scale)


class Normalizer(NamedTuple):
    """By the positions of the network's inputs and outputs."""

    inputs: Mapping[int, Affine] = {}
    outputs: Mapping[int, Affine] = {}
    is_partial: bool = False
    """Whether it may leave some inputs as they are."""


def read_normalizer(entry: Entry) -> Normalizer:
    if entry.left < 12 or entry.take(12) != b"\0\x0aNORMALIZER" or entry.number("i") != 1:
        raise Unsupported("a serialised Java object, which is never opened")
    kind = entry.string()
    if kind == "IMAGE_MIN_MAX":
        bounds, brightest = _bounds(entry), entry.number("d")
        return Normalizer({0: _scaling(np.array(0.0), np.array(brightest), bounds)})
    if kind == "IMAGE_VGG16":
        return Normalizer({0: Affine(np.array(VGG_MEANS), np.array(1.0))})
    if kind == "MULTI_HYBRID":
        return _hybrid(entry)
    if kind.removeprefix("MULTI_") not in ("STANDARDIZE", "MIN_MAX"):
        raise Unsupported(entry.string()[:200] if kind == "CUSTOM" else kind[:40])
    has_labels = entry.number("?")
    counts = (entry.number("i"), entry.number("i")) if "MULTI" in kind else (1, 1)
    bounds = _bounds(entry) if "MIN_MAX" in kind else ()
    inputs, outputs = (
        {position: _scaling(*_statistics(entry), bounds) for position in range(count)}
        for count in (counts[0], counts[1] * has_labels)
    )
    return Normalizer(inputs, outputs)


def _hybrid(entry: Entry) -> Normalizer:
    """It holds statistics, usual strategies and exceptions, each for inputs and then outputs."""

    def table(read: Callable[[], Any]) -> dict[int, Any]:
        return {entry.number("i"): read() for _ in range(entry.number("i"))}

    def statistics() -> tuple[Array, Array]:
        entry.number("i")  # their kind, which the strategy tells as well
        return _statistics(entry)

    def strategy() -> Bounds | None:
        if (number := entry.number("i")) not in (NO_STRATEGY, STANDARDIZE, MIN_MAX):
            raise Unsupported(f"MULTI_HYBRID with the strategy number {number}")
        return _bounds(entry) if number == MIN_MAX else () if number == STANDARDIZE else None

    def scalings(
        found: Mapping[int, tuple[Array, Array]], usual: Bounds | None
    ) -> dict[int, Affine]:
        own = table(strategy)
        chosen = {position: own.get(position, usual) for position in found}
        return {
            k: _scaling(*found[k], bounds) for k, bounds in chosen.items() if bounds is not None
        }

    inputs, outputs = table(statistics), table(statistics)
    for_inputs, for_outputs = strategy(), strategy()
    return Normalizer(scalings(inputs, for_inputs), scalings(outputs, for_outputs), is_partial=True)


def _bounds(entry: Entry) -> Bounds:
    low, high = entry.number("d"), entry.number("d")
    if not 0 < abs(high - low) < np.inf:
        raise FormatError(f"Its normalizer scales to the range from {low} to {high}.")
    return low, high


def _statistics(entry: Entry) -> tuple[Array, Array]:
    """The mean and the deviation, or the least and the greatest values."""
    first, second = (entry.array().reshape(-1) for _ in range(2))
    if first.size != second.size or not np.isfinite([first, second]).all():
        raise FormatError("The statistics of its normalizer are not finite, or not of one size.")
    return first.astype("float64"), second.astype("float64")


def _scaling(first: Array, second: Array, bounds: Bounds) -> Affine:
    if not bounds:
        return Affine(first, np.where(second == 0, FLOOR, second))
    scale = np.maximum(second - first, FLOOR) / (bounds[1] - bounds[0])
    return Affine(first - bounds[0] * scale, scale)
