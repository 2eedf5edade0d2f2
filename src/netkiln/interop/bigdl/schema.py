"""The fields of BigDL's protobuf messages that are read. The library skips all others."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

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
        8 bool bool, 9 regularizer bytes, 10 tensor Tensor, 13 module Module, 14 table Table,
        15 array Array, 16 format int32, 18 shape Shape""",
    "Array": """3 ints int32*, 4 longs int64*, 5 floats float*, 6 doubles double*,
        7 strings string*, 8 bools bool*, 10 tensors Tensor*, 13 modules Module*""",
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
