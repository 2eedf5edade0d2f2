"""An ONNX file as a model. This is all of the import that needs the onnx package."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from netkiln.data.axes import BATCH
from netkiln.errors import FormatError, UsageError
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.interop.importing import Inputs, Mask, give_weights
from netkiln.interop.onnx import batching as batches
from netkiln.interop.onnx.batching import Batching
from netkiln.interop.onnx.building import LayerBuilder
from netkiln.interop.onnx.converting import Converter
from netkiln.interop.onnx.layer import UNIT
from netkiln.interop.onnx.source import (
    PRODUCER,
    TABLES,
    WEIGHT_MARK,
    Flowing,
    GraphDef,
    InputDef,
    NodeDef,
    Unreadable,
    dtype_of,
)
from netkiln.interop.onnx.tables import join_raw_columns, table_axes, with_tables
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.module.store import abstract_init
from netkiln.serialization import reading
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import look_up
from netkiln.support.disk import explained

USUAL_MASK = "attention_mask"


def load_onnx(path: Path, inputs: Inputs = None, mask: Mask = None) -> Model:
    with reading(repr(str(path))):
        graph, opset, notes = read(path)
        graph = without_sorting(graph)
    mask, inputs = mask_among(graph, mask), table_axes(notes) if inputs is None else inputs
    graph, names = batches.described(_with_steps_of(mask, graph) if mask else graph, inputs)
    *better, last = batches.candidates(graph, names)
    make = functools.partial(LayerBuilder, opset)
    with reading(repr(str(path))):
        if not graph.inputs:
            raise FormatError("Its graph has no inputs.")
        for batching in better:
            with suppress(FormatError):
                model, outputs = model_from(graph, names, batching, make, mask)
                if _keeps_its_meaning(model, list(outputs.values()), graph, batching):
                    return with_tables(model, notes)
        return with_tables(model_from(graph, names, last, make, mask)[0], notes)


def mask_among(
    graph: GraphDef, given: Mask, example: Mapping[str, Any] = {}
) -> str | Literal[False]:
    """The input that marks the steps of the sequences, if there is one."""
    inputs = {x.name: x for x in graph.inputs}
    if given is None:
        # Floats may be added to the scores, and a decoder's steps are not its encoder's.
        usual = inputs.get(USUAL_MASK)
        has_marks = set(np.unique(example.get(USUAL_MASK, 0))) in ({1}, {0, 1})
        is_plain = (
            usual and len(usual.sizes or ()) == 2 and (has_marks or usual.dtype not in FLOATS)
        )
        return USUAL_MASK if is_plain and not any("decoder" in x for x in inputs) else False
    if given is not False and len(sizes := look_up("input", given, inputs).sizes or ()) != 2:
        raise UsageError(
            f"A mask has a batch and a time axis, but the input {given!r} has {len(sizes)} axes."
        )
    return given


def _with_steps_of(mask: str, graph: GraphDef) -> GraphDef:
    """With one name for the length of the mask and of the ids, which a file may well not give."""
    if any(word in x.name for x in graph.inputs for word in ("past", "cache", "decoder")):
        return graph
    steps = next(x.sizes[1] for x in graph.inputs if x.name == mask and x.sizes) or "steps"

    def shared(x: InputDef) -> InputDef:
        sizes = x.sizes or []
        is_along = len(sizes) == 2 or (len(sizes) == 3 and len(graph.inputs) == 2)
        if not (is_along and isinstance(sizes[1], str) and isinstance(steps, str)):
            return x
        return x._replace(sizes=[sizes[0], steps, *sizes[2:]])

    return graph._replace(inputs=list(map(shared, graph.inputs)))


def _by_name(outputs: Mapping[str, Flowing]) -> Any:
    nodes = {name: y.node for name, y in outputs.items()}
    return nodes if len(nodes) > 1 else next(iter(nodes.values()))


def model_from(
    graph: GraphDef,
    names: Mapping[str, tuple[str, ...]],
    batching: Batching,
    make: Callable[[Mapping[str, Flowing], Batching], LayerBuilder],
    mask: str | Literal[False],
    arrange: Callable[[Mapping[str, Flowing]], Any] = _by_name,
) -> tuple[Model, dict[str, Flowing]]:
    inputs = batches.make_inputs(graph, names, batching)
    with abstract_init():
        builder = make(inputs, batching)
        if mask in inputs:
            builder.mask_by(str(mask))
        converter = Converter(graph, builder)
        outputs = converter.outputs()
        if converter.problems:
            raise FormatError(_listed(converter.problems))
        is_wide = any(array.dtype == "float64" for array in builder.arrays.values())
        model = Model(
            {name: x.node for name, x in inputs.items() if isinstance(x.node, Input)},
            arrange(outputs),
            dtype="float64" if is_wide else None,
        )
    network_of(model).store.columns |= {x.name: x.columns for x in graph.inputs if x.columns}
    give_weights(model, {k: x for k, x in builder.arrays.items() if k in model.variables})
    return model, outputs


def _keeps_its_meaning(
    model: Model, outputs: Sequence[Flowing], graph: GraphDef, batching: Batching
) -> bool:
    """Whether taking the first axis for the batch, which nobody asked for, changes no result."""
    size = batches.batch_size(graph.inputs[0], {})
    if size is not None and any(y.axes[:1] not in ((BATCH,), (UNIT,)) for y in outputs):
        return False
    return batching is Batching.UNIT or not batches.is_no_batch(model, size)


def _listed(problems: Sequence[tuple[str, str, str]]) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for kind, name, reason in problems:
        groups.setdefault((kind, reason), []).append(repr(name))
    lines = [f"  {kind} {', '.join(names)}: {reason}" for (kind, reason), names in groups.items()]
    return "\n".join(["These parts of it cannot be imported:", *lines])


_RECURRENT = ("RNN", "GRU", "LSTM")
_BETWEEN = ("Cast", "Concat", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
"""What else PyTorch does to a packed batch and to its states."""


def without_sorting(graph: GraphDef) -> GraphDef:
    """The graph without PyTorch's sorting of a batch by length, around its recurrent layers.

    Their rows do not meet, so the sorting changes no result. Without it the first axis is a batch.
    """
    for step in graph.steps:
        if step.kind == "TopK" and len(step.outputs) == len(step.inputs) == 2:
            graph = _without(step, graph) or graph
    return graph


def _without(sort: NodeDef, graph: GraphDef) -> GraphDef | None:
    """None unless all that is sorted by this step is only packed, and then put back."""
    makers = {name: step for step in graph.steps for name in step.outputs}

    def comes_from(name: str, *kinds: str) -> str | None:
        """What it was made of by a chain of these kinds, casts aside."""
        maker = makers.get(name)
        if not maker or not maker.inputs or maker.kind not in ("Cast", *kinds[:1]):
            return None if kinds else name
        return comes_from(maker.inputs[0], *kinds[maker.kind != "Cast" :])

    def is_inverse(name: str) -> bool:
        maker = makers.get(comes_from(name) or name)
        if not maker or maker.kind not in ("Scatter", "ScatterElements") or len(maker.inputs) != 3:
            return False
        return comes_from(maker.inputs[1]) == order and counts(maker.inputs[2])

    def counts(name: str) -> bool:
        """0, 1, 2, ..., which is a constant where the size of the batch is fixed."""
        known = makers[name].attributes.get("value") if name in makers else None
        if isinstance(known, np.ndarray):
            return np.array_equal(known, range(known.size))
        return bool(comes_from(name, "Range"))

    (lengths, count), (values, order) = sort.inputs, sort.outputs
    is_whole = comes_from(lengths) in (
        comes_from(count, "Gather", "Shape"),
        comes_from(count, "Reshape", "Gather", "Shape"),
    )
    steps, is_sorted, is_packed = [], {values}, False
    for step in graph.steps:
        if step is sort:
            step = NodeDef(step.name, "Identity", [lengths], [values], {})
        elif (
            step.kind == "Gather"
            and len(step.inputs) == 2
            and ((sorts := comes_from(step.inputs[1]) == order) or is_inverse(step.inputs[1]))
        ):
            if sorts == (step.inputs[0] in is_sorted):
                return None
            is_sorted.update(step.outputs if sorts else ())
            step = NodeDef(step.name, "Identity", step.inputs[:1], step.outputs, {})
        elif step.kind != "Shape" and not is_sorted.isdisjoint(step.reads()):
            takes_both = len(step.inputs) > 4 and {step.inputs[0], step.inputs[4]} <= is_sorted
            if step.kind not in _BETWEEN and not (step.kind in _RECURRENT and takes_both):
                return None
            is_packed |= step.kind in _RECURRENT
            is_sorted.update(filter(None, step.outputs))
        steps.append(step)
    lean = graph._replace(steps=steps)
    reads = {*lean.outputs, *(name for step in lean.needed_steps() for name in step.reads())}
    is_restored = is_sorted.isdisjoint(graph.outputs) and order not in reads
    return lean if is_whole and is_packed and is_restored else None


MAX_DEPTH = 16
MAX_BYTES = 2**31
"""Protobuf's own limit. Larger models keep their weights as external data."""


def read(path: Path) -> tuple[GraphDef, int, dict[str, str]]:
    """The graph, its version of the standard operators, and the file's metadata."""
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
    join_raw_columns(model.graph)
    graph = graph_def(model.graph, path.parent)
    marked = frozenset(x.name for x in model.graph.initializer if x.doc_string == WEIGHT_MARK)
    # A tool that rewrites a graph may keep the producer and drop the marks.
    is_own = model.producer_name == PRODUCER and bool(marked)
    notes = {x.key: x.value for x in model.metadata_props}
    tables = json.loads(notes.get(TABLES, "{}"))
    checked(f"Its metadata {TABLES!r}", tables, dict[str, dict[str, Any]])
    inputs = [_with_columns(x, tables.get(x.name, {})) for x in graph.inputs]
    return graph._replace(inputs=inputs, weights=marked if is_own else None), opset, notes


def _with_columns(x: InputDef, table: dict[str, Any]) -> InputDef:
    """Categories arrive as ids, which no table holds."""
    columns = table.get("columns") or []
    checked(f"The columns of {x.name!r}", columns, [str | int | float | bool])
    fits = "categories" not in table and (x.sizes or [])[-1:] == [len(columns)]
    return x._replace(columns=tuple(columns)) if fits else x


def graph_def(graph: onnx.GraphProto, folder: Path, depth: int = 0) -> GraphDef:
    if depth > MAX_DEPTH:
        raise FormatError(f"Its graphs are nested more than {MAX_DEPTH} deep.")
    # Protobuf gives bytes for a text that is not UTF-8.
    if not all(x.name and isinstance(x.name, str) for x in [*graph.input, *graph.output]):
        raise FormatError("An input or an output of it has no name.")
    initializers = {x.name: _array(x, folder) for x in graph.initializer}
    for sparse in graph.sparse_initializer:
        initializers[sparse.values.name] = Unreadable("Sparse tensors are not supported.")
    return GraphDef(
        [_declared(x) for x in graph.input if x.name not in initializers],
        initializers,
        [_step(node, folder, depth) for node in graph.node],
        [x.name for x in graph.output],
    )


def _declared(value: onnx.ValueInfoProto) -> InputDef:
    tensor = value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        return InputDef(value.name, Unreadable("Only tensors are supported."), None)
    sizes = [x.dim_value if x.dim_value > 0 else x.dim_param for x in tensor.shape.dim]
    try:
        dtype: str | Unreadable = dtype_of(tensor.elem_type)
    except FormatError as error:
        dtype = Unreadable(str(error))
    return InputDef(value.name, dtype, sizes if tensor.HasField("shape") else None)


def _step(node: onnx.NodeProto, folder: Path, depth: int) -> NodeDef:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, onnx.TensorProto):
            return _array(value, folder)
        if isinstance(value, onnx.GraphProto):
            return graph_def(value, folder, depth + 1)
        if isinstance(value, int | float):
            return value
        return Unreadable(f"An attribute that is a {type(value).__name__} is not supported.")

    names = [node.name, node.op_type, *node.input, *node.output, *(x.name for x in node.attribute)]
    checked("The names in a node", names, list[str])
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    if any(x.ref_attr_name for x in node.attribute):
        raise FormatError(f"The node {node.name!r} refers to a function that it is not part of.")
    attributes = {x.name: plain(helper.get_attribute_value(x)) for x in node.attribute}
    return NodeDef(node.name, kind, list(node.input), list(node.output), attributes)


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
