"""Writes BigDL files byte by byte, so that the reader's schema is checked as well."""

import hashlib
import itertools
import struct
from dataclasses import dataclass, field

import numpy as np

_ids = itertools.count(1)


@dataclass(eq=False)
class Module:
    kind: str
    children: list
    parameters: list
    name: str
    sources: list
    attributes: dict
    shapes: list = field(default_factory=list)
    """Those that it declares for its inputs, without the batch."""
    id: int = field(default_factory=lambda: next(_ids))


def module(kind, *children, parameters=(), name="", sources=(), **attributes):
    return Module(kind, list(children), list(parameters), name, list(sources), attributes)


def graph(inputs, outputs, *nodes, **edges):
    return module("StaticGraph", *nodes[::-1], inputNames=inputs, outputNames=outputs, **edges)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def wire(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def packed(number, values):
    return wire(number, b"".join(map(varint, values)))


class Writer:
    """All tensors lie in one storage, column by column, as views into a trained model do."""

    def __init__(self, dtype, legacy):
        self.dtype, self.legacy = np.dtype(dtype), legacy
        self.numbers, self.offsets = [np.nan], {}

    def tensor(self, array):
        if id(array) not in self.offsets:
            self.offsets[id(array)] = len(self.numbers) + 1
            self.numbers += list(array.ravel("F"))
        strides = np.cumprod([1, *array.shape[:-1]]).tolist()
        offset = wire(4, self.offsets[id(array)])
        return packed(2, array.shape) + packed(3, strides) + offset + wire(8, wire(9, 77))

    def value(self, value):
        match value:
            case None:
                return wire(1, 13)
            case bool() | float() | int() | str():
                return wire({bool: 8, float: 6, int: 3, str: 7}[type(value)], value)
            case ("format", code):
                return wire(16, code)
            case ("regularizer", l1, l2):
                return wire(9, wire(2, struct.pack("<2d", l1, l2)))
            case [str(), *_]:
                return wire(15, b"".join(wire(7, x) for x in value))
            case [Module(), *_]:
                return wire(15, b"".join(wire(13, self.module(x)) for x in value))
            case list():
                return wire(15, packed(3, value))
            case dict():
                return wire(14, self.entries(2, value))
            case Module():
                return wire(13, self.module(value))
        return wire(10, value if isinstance(value, bytes) else self.tensor(value))

    def entries(self, number, values):
        pairs = (wire(1, key) + wire(2, self.value(value)) for key, value in values.items())
        return b"".join(wire(number, pair) for pair in pairs)

    def module(self, m):
        kind = m.kind if m.kind.startswith("com.") else f"com.intel.analytics.bigdl.nn.{m.kind}"
        numbers = (3, 4) if self.legacy else itertools.repeat(16)
        shapes = [packed(3, [-1, *shape]) for shape in m.shapes]
        shapes = [wire(4, shape) for shape in shapes] if shapes[1:] else shapes
        parts = [
            wire(1, m.name),
            *(wire(2, self.module(child)) for child in m.children),
            *(wire(5, source) for source in m.sources),
            wire(7, kind),
            self.entries(8, m.attributes),
            wire(11, f"{m.id:x}"),
            *[wire(13, b"".join(shapes))] * bool(shapes),
            wire(15, bool(m.parameters) and not self.legacy),
            *(wire(number, self.tensor(x)) for number, x in zip(numbers, m.parameters)),
        ]
        return b"".join(parts)


def write(root, path, dtype="float64", legacy=False, weights=None):
    """`weights` is the path of a separate weight file."""
    writer = Writer(dtype, legacy)
    data, is_wide = writer.module(root), dtype == "float64"
    numbers = np.array(writer.numbers, dtype)
    if weights is None:
        storage = wire(8, wire(2 + is_wide, numbers.tobytes()) + wire(9, 77))
        data += writer.entries(8, {"global_storage": {"5": storage}})
    else:
        body = struct.pack(">5i", 3721, 1, 77, is_wide, len(numbers)) + numbers.byteswap().tobytes()
        weights.write_bytes(body + struct.pack(">i", 16) + hashlib.md5(body).digest())
    path.write_bytes(data)
    return path
