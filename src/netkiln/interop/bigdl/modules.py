"""A BigDL file as a tree of modules: its protobuf messages, and the arrays that tensors view."""

from __future__ import annotations

import hashlib
import math
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from netkiln.errors import FormatError
from netkiln.interop.importing import strided
from netkiln.ir.graph import Array
from netkiln.serialization.kinds import by_key, checked
from netkiln.support.disk import explained

# Each field is "number name type", with a star if it repeats. An enum is read as its number, and
# a map as the list of entries that it is on the wire.
MESSAGES = {
    "Module": """1 name string, 2 children Module*, 3 weight Tensor, 4 bias Tensor,
        5 sources string*, 7 type string, 8 attributes Entry*, 11 postfix string,
        13 input_shape Shape, 15 has_parameters bool, 16 parameters Tensor*""",
    "Tensor": """2 size int32*, 3 stride int32*, 4 offset int32, 7 is_scalar bool,
        8 storage Storage""",
    "Storage": "2 floats float*, 3 doubles double*, 9 id int32",
    "Entry": "1 key string, 2 value Value",
    "Table": "2 entries Entry*",
    "Value": """3 int int32, 4 long int64, 5 float float, 6 double double, 7 string string,
        8 bool bool, 9 regularizer Regularizer, 10 tensor Tensor, 13 module Module, 14 table Table,
        15 array Array, 16 format int32, 18 shape Shape""",
    "Array": """3 ints int32*, 4 longs int64*, 5 floats float*, 6 doubles double*,
        7 strings string*, 8 bools bool*, 10 tensors Tensor*, 13 modules Module*""",
    "Regularizer": "2 strengths double*",
    "Shape": "3 sizes int32*, 4 parts Shape*",
}


def _classes() -> dict[str, Any]:
    """They are declared as proto2, which tells a zero from an absent value in every field."""
    file = descriptor_pb2.FileDescriptorProto(name="bigdl.proto", package="bigdl")
    for message, fields in MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, name, kind in map(str.split, fields.split(",")):
            label = "LABEL_REPEATED" if kind.endswith("*") else "LABEL_OPTIONAL"
            field = described.field.add(name=name, number=int(number), label=label)
            if (kind := kind.removesuffix("*")) in MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".bigdl.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(f"bigdl.{name}") for name in MESSAGES}
    return {name: message_factory.GetMessageClass(x) for name, x in found.items()}


CLASSES = _classes()


MAGIC, DIGEST_BYTES = 3721, 16
FILE_DTYPES = {0: ">f4", 1: ">f8", 2: ">u2", 3: "?", 5: ">i4", 6: ">i2", 7: ">i8", 9: "i1"}


def embedded_storages(tensors: Iterable[Any]) -> dict[int, Array]:
    """The storages inside a model file, by their ids."""
    found = {}
    for storage in (tensor.storage for tensor in tensors):
        if storage.floats or storage.doubles:
            dtype = "float32" if storage.floats else "float64"
            found[storage.id] = np.array(storage.floats or storage.doubles, dtype)
    return found


def storages_beside(model: Path) -> dict[int, Array]:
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


def tensor_view(tensor: Any, storages: Mapping[int, Array], what: str) -> Array:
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


MAX_DEPTH = 40
MAX_BYTES = 2**31
"""What a protobuf message can hold."""
JAVA_STREAM = b"\xac\xed\x00\x05"
WRAPPER = "a Keras-style layer"
"""The kind of a module whose one child does all of its work."""

_OWN_CLASS = re.compile(
    r"com\.intel\.analytics\.(bigdl(\.dllib)?\.nn|.*\.keras\.layers\.internal)\.\w+"
)
_WRAPPER_CLASS = re.compile(r"com\.intel\.analytics\.(.*\.keras|.*\.nn\.internal|zoo\.models)\..*")
_REQUIRED = object()
_PACKED = "nInputPlane nOutputPlane kW kH dW dH padW padH adjW adjH nGroup"
"""What SpatialFullConvolution writes as the one array "intParams"."""


class Module:
    """`kind` is the bare name of one of BigDL's own classes, or the full name of any other."""

    def __init__(self, message: Any, arrays: dict[int, Array], depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise FormatError(f"Its modules are nested more than {MAX_DEPTH} deep.")
        # Protobuf gives bytes for a text that is not UTF-8.
        keys = (entry.key for entry in message.attributes)
        names = [message.type, message.name, message.postfix, *message.sources, *keys]
        checked("The names in a module", names, list[str])
        self.message, self._arrays, self._depth = message, arrays, depth
        self.java_name: str = message.type.rpartition(".")[2]
        self.name: str = message.name or self.java_name + message.postfix
        self.children = [Module(child, arrays, depth + 1) for child in message.children]
        self.kind: str = self.java_name if _OWN_CLASS.fullmatch(message.type) else message.type
        self.attributes = {entry.key: _value(entry.value) for entry in message.attributes}
        for key, value in self.attributes.items():
            if isinstance(value, CLASSES["Module"]):
                self.attributes[key] = Module(value, arrays, depth + 1)
        self.attributes |= zip(_PACKED.split(), self.get("intParams", default=()))
        if self.java_name == "KerasIdentityWrapper" and not self.children:
            self.children = [self.get("layer")]
        if _WRAPPER_CLASS.fullmatch(self.kind) and len(self.children) == 1:
            self.kind = WRAPPER
        legacy = [x for x in (message.weight, message.bias) if _has_elements(x)]
        self.tensors = list(message.parameters) if message.has_parameters else legacy
        others = (x for x in self.attributes.values() if isinstance(x, CLASSES["Tensor"]))
        arrays |= embedded_storages([*self.tensors, *others])  # a tensor may carry its numbers

    def __repr__(self) -> str:
        return f"{self.name!r} ({self.java_name if self.kind == WRAPPER else self.kind})"

    def get(self, *keys: str, default: Any = _REQUIRED, kind: Any = object) -> Any:
        """A setting, under any of its names. With a default of None it may be null."""
        key = next((key for key in keys if key in self.attributes), None)
        if key is None and default is _REQUIRED:
            raise FormatError(f"It lacks the attribute {keys[0]!r}.")
        if key is None or (default is None and self.attributes[key] is None):
            return default
        return checked(
            f"The attribute {key!r} of {self}", self.attributes[key], KINDS.get(key, kind)
        )

    def pair(self, stem: str) -> tuple[int, int]:
        """A setting for the height and the width."""
        return self.get(f"{stem}H"), self.get(f"{stem}W")

    @property
    def channels_last(self) -> bool:
        return bool(self.get("format", "dataFormat", default=0) == 1)

    def parameters(self, **shapes: tuple[int, ...] | None) -> dict[str, Array]:
        """Its weights in order, under these names and in these shapes. None marks an absent one."""
        wanted = {name: shape for name, shape in shapes.items() if shape is not None}
        found = [tensor_view(x, self._arrays, repr(self)) for x in self.tensors]
        if [x.size for x in found] != list(map(math.prod, wanted.values())):
            raise FormatError(
                f"Its settings call for parameters of the shapes {list(wanted.values())}, but it "
                f"has {[x.shape for x in found]}."
            )
        return {name: x.reshape(shape) for (name, shape), x in zip(wanted.items(), found)}

    def array(self, key: str) -> Array | None:
        """An attribute that is a tensor, unless it is empty."""
        tensor = self.get(key, default=None)
        is_there = tensor is not None and _has_elements(tensor)
        return tensor_view(tensor, self._arrays, repr(self)) if is_there else None

    def strengths(self, weight: str) -> tuple[float, float]:
        """Those of the L1 and the L2 penalty on its "bias", or on its weight of any other name."""
        key = "bRegularizer" if weight == "bias" else "wRegularizer"
        found = self.get(key, default=None)
        given = [*found.strengths, 0.0, 0.0] if found else [0.0, 0.0]
        return given[0], given[1]

    def branches(self) -> list[Module]:
        """The Keras-style layers that a Merge runs on its inputs before it joins them."""
        found = self.get("layers", default=None) if self.java_name == "Merge" else None
        found = checked(f"The layers of {self}", found or [], [CLASSES["Module"]])
        return [Module(branch, self._arrays, self._depth + 1) for branch in found]

    def walk(self) -> Iterator[Module]:
        """Itself, and every module among its children and attributes."""
        yield self
        named = (part for part in self.attributes.values() if isinstance(part, Module))
        for part in dict.fromkeys([*self.children, *named]):
            yield from part.walk()

    def places(self) -> tuple[tuple[int, ...], ...]:
        """Where its numbers lie. Modules that agree in this share their weights."""
        found = []
        for module in self.walk():
            state = [module.get(key, default=None) for key in ("runningMean", "runningVar")]
            tensors = filter(_has_elements, filter(None, [*module.tensors, *state]))
            found += [(x.storage.id, x.offset, *x.stride) for x in tensors]
        return tuple(found)


KINDS = by_key(
    {
        bool: """affine biasRes bnorm ceilMode ceil_mode countIncludePad divide globalPooling
            isSplitInput keepDim maskZero noBias sizeAverage squeeze trainable withBias""",
        int: """adjH adjW dH dW dilationH dilationW dim dimension hiddenSize index inputFrameSize
            inputSize inputSize1 inputSize2 kH kW kernelH kernelW length nDim nFeatures nGroup
            nIndex nInputDim nInputDims nInputPlane nOutput nOutputPlane norm numInputDims offset
            outputFrameSize outputSize pad padBottom padH padLeft padRight padTop padW strideH
            strideW""",
        float: """alpha beta constant constant_scalar eps initP k lambda maskValue maxNorm maxV
            maxValue minV minValue momentum negval normType p paddingValue power scalar shift th v
            value""",
        bool | float: "batchMode scale",
        list[int]: "dims heightCrop intParams sizes widthCrop",
        list[str]: "inputNames outputNames",
        Module: """activation birnn cadd cell cmul innerActivation layer module preTopology
            topology""",
        CLASSES["Regularizer"]: "bRegularizer wRegularizer",
        CLASSES["Tensor"]: "runningMean runningVar",
    }
)


def read(path: Path) -> tuple[Module, str]:
    """The outermost module of a file, and the dtype of its numbers."""
    with explained(f"Cannot read {str(path)!r}"), open(path, "rb") as file:
        if file.read(len(JAVA_STREAM)) == JAVA_STREAM:
            raise FormatError(
                "It is a Java-serialised object, which is never opened. Load it in BigDL, and "
                "write it with saveModule (saveModel in Python)."
            )
        file.seek(0)
        data = file.read() if path.stat().st_size < MAX_BYTES else b""
    try:
        message = CLASSES["Module"].FromString(data)
    except DecodeError:
        message = CLASSES["Module"]()
    if not isinstance(message.type, str) or not message.type:
        raise FormatError(
            f"It is truncated, damaged, nested more than {MAX_DEPTH} deep, or not a BigDL model."
        )
    tables = [entry.value.table for entry in message.attributes if entry.key == "global_storage"]
    tensors = [entry.value.tensor for table in tables for entry in table.entries]
    arrays = embedded_storages(tensors)
    root = Module(message, arrays)
    arrays |= {} if tables or arrays else storages_beside(path)
    return root, "float64" if any(x.dtype.name == "float64" for x in arrays.values()) else "float32"


def _has_elements(tensor: Any) -> bool:
    return bool(tensor.HasField("storage") and (tensor.size or tensor.is_scalar))


def _value(message: Any) -> Any:
    """Whichever field is set, since the stated type may be missing."""
    for field, value in message.ListFields():
        if field.name == "array":
            return next((list(items) for _, items in value.ListFields()), [])
        return value
    return None
