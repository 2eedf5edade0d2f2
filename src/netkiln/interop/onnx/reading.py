"""From an ONNX file to plain values. This is all of the import that needs the onnx package."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from netkiln.errors import FormatError
from netkiln.interop.onnx.dtypes import dtype_of
from netkiln.interop.onnx.source import (
    PRODUCER,
    TABLES,
    WEIGHT_MARK,
    Declared,
    Graph,
    Step,
    Unreadable,
)
from netkiln.ir.graph import Array
from netkiln.serialization.kinds import checked
from netkiln.support.disk import explained

MAX_DEPTH = 16
MAX_BYTES = 2**31
"""Protobuf's own limit. Larger models keep their weights as external data."""


def read(path: Path) -> tuple[Graph, int]:
    """The graph, and its version of the standard operators."""
    with explained(f"Cannot read {str(path)!r}"):
        if path.stat().st_size > MAX_BYTES:
            raise FormatError(f"It has more than {MAX_BYTES:,} bytes, which no ONNX file has.")
        data = path.read_bytes()
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise FormatError(
            f"It is cut short, damaged, nested more than {MAX_DEPTH} deep or no ONNX file: {error}."
        ) from None
    if not model.graph.output or not model.opset_import:
        raise FormatError("It lacks a graph or its opset, so it is cut short or no ONNX file.")
    standard = [x.version for x in model.opset_import if x.domain in ("", "ai.onnx")]
    opset = max(standard, default=0)
    graph = _graph(model.graph, path.parent, depth=0)
    marked = frozenset(x.name for x in model.graph.initializer if x.doc_string == WEIGHT_MARK)
    # A tool that rewrites a graph may keep the producer and drop the marks.
    is_own = model.producer_name == PRODUCER and bool(marked)
    tables = json.loads(next((x.value for x in model.metadata_props if x.key == TABLES), "{}"))
    checked(f"Its metadata {TABLES!r}", tables, dict[str, dict[str, Any]])
    inputs = [_with_columns(x, tables.get(x.name, {})) for x in graph.inputs]
    return graph._replace(inputs=inputs, weights=marked if is_own else None), opset


def _with_columns(x: Declared, table: dict[str, Any]) -> Declared:
    """Categories arrive as ids, which no table holds."""
    columns = table.get("columns") or []
    checked(f"The columns of {x.name!r}", columns, [str | int | float | bool])
    fits = "categories" not in table and (x.sizes or [])[-1:] == [len(columns)]
    return x._replace(columns=tuple(columns)) if fits else x


def _graph(graph: onnx.GraphProto, folder: Path, depth: int) -> Graph:
    if depth > MAX_DEPTH:
        raise FormatError(f"Its graphs are nested more than {MAX_DEPTH} deep.")
    # Protobuf gives bytes for a text that is not UTF-8.
    if not all(x.name and isinstance(x.name, str) for x in [*graph.input, *graph.output]):
        raise FormatError("An input or an output of it has no name.")
    initializers = {x.name: _array(x, folder) for x in graph.initializer}
    for sparse in graph.sparse_initializer:
        initializers[sparse.values.name] = Unreadable("Sparse tensors are not supported.")
    return Graph(
        [_declared(x) for x in graph.input if x.name not in initializers],
        initializers,
        [_step(node, folder, depth) for node in graph.node],
        [x.name for x in graph.output],
    )


def _declared(value: onnx.ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        return Declared(value.name, Unreadable("Only tensors are supported."), None)
    sizes = [x.dim_value if x.dim_value > 0 else x.dim_param for x in tensor.shape.dim]
    try:
        dtype: str | Unreadable = dtype_of(tensor.elem_type)
    except FormatError as error:
        dtype = Unreadable(str(error))
    return Declared(value.name, dtype, sizes if tensor.HasField("shape") else None)


def _step(node: onnx.NodeProto, folder: Path, depth: int) -> Step:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, onnx.TensorProto):
            return _array(value, folder)
        if isinstance(value, onnx.GraphProto):
            return _graph(value, folder, depth + 1)
        if isinstance(value, int | float):
            return value
        return Unreadable(f"An attribute that is a {type(value).__name__} is not supported.")

    names = [node.name, node.op_type, *node.input, *node.output, *(x.name for x in node.attribute)]
    checked("The names in a node", names, list[str])
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    if any(x.ref_attr_name for x in node.attribute):
        raise FormatError(f"The node {node.name!r} refers to a function that it is not part of.")
    attributes = {x.name: plain(helper.get_attribute_value(x)) for x in node.attribute}
    return Step(node.name, kind, list(node.input), list(node.output), attributes)


def _array(tensor: onnx.TensorProto, folder: Path) -> Array | Unreadable:
    try:
        dtype = dtype_of(tensor.data_type)
    except FormatError as error:
        return Unreadable(str(error))
    if min(tensor.dims, default=0) < 0:
        raise FormatError(f"The tensor {tensor.name!r} has the shape {list(tensor.dims)}.")
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _external(tensor, folder).reshape(tensor.dims).astype(dtype, copy=False)
        return numpy_helper.to_array(tensor).astype(dtype, copy=False)
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError(
            f"The values of {tensor.name!r} do not fit its shape {list(tensor.dims)}: {error}."
        ) from None


def _external(tensor: onnx.TensorProto, folder: Path) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, home = entries.get("location", ""), Path(os.path.realpath(folder))
    file = Path(os.path.realpath(home / location))
    if not file.is_relative_to(home):
        raise FormatError(
            f"The data of {tensor.name!r} lies in {location!r}, outside the model's folder, and "
            "is not read. If that is a link, put a copy of the file in its place."
        )
    dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims)
    offset, needed = int(entries.get("offset", 0)), count * dtype.itemsize
    with explained(f"Cannot read {str(file)!r}, which holds the data of {tensor.name!r}"):
        available = file.stat().st_size - offset if offset >= 0 else 0
        if not file.is_file() or needed > available or needed != int(entries.get("length", needed)):
            raise FormatError(
                f"{tensor.name!r} needs {needed:,} bytes of {location!r} from byte {offset:,} on, "
                "but that file is cut short or does not belong to this model."
            )
        return np.fromfile(file, dtype, count, offset=offset)
