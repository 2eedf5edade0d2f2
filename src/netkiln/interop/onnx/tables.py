"""Tables in ONNX files: an input for each raw column, and metadata on columns and classes."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import TensorProto, helper

from netkiln.data.axes import BATCH
from netkiln.data.mixed import CATEGORY, MixedReader
from netkiln.data.ports import InputPort
from netkiln.errors import UsageError
from netkiln.graph.graph import graph_of
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.interop.onnx.source import CLASSES, TABLES
from netkiln.serialization.kinds import checked
from netkiln.support.trees import members

ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2
MATRIX_MARK = "netkiln: the table as numbers"


def raw_columns(ports: Sequence[InputPort]) -> list[str]:
    """The names of the inputs that stand for columns. A table of numbers stays one matrix."""
    names = [str(name) for x in ports if (reader := _mixed(x)) for name in reader.needed]
    if "" in names or len(set(names)) < len(names):
        raise UsageError(
            "An ONNX file has an input for each column of a table, so each needs a name of its "
            "own, and only one nk.Input may read it. Rename the columns."
        )
    return names


def add_tables(
    exported: onnx.ModelProto,
    model: Model,
    ports: Mapping[str, InputPort],
    claim: Callable[[str], str],
) -> None:
    """Give a finished graph, whose inputs have these names, raw columns and metadata."""
    for name, port in ports.items():
        if reader := _mixed(port):
            _split(exported, name, reader, claim)
    tables = {name: x for name, port in ports.items() if (x := _described(port))}
    notes = {TABLES: tables, CLASSES: model.classes}
    helper.set_model_props(exported, {k: json.dumps(x, default=str) for k, x in notes.items() if x})


def _mixed(port: InputPort) -> MixedReader | None:
    reader = port.reader
    return reader if isinstance(reader, MixedReader) and not reader.is_numeric else None


def _described(port: InputPort) -> dict[str, Any]:
    settings = port.reader.settings if port.reader else {}
    if isinstance(port.reader, MixedReader):  # JSON would make text of a name that is a number
        gaps = settings.get("missing", {})
        words = {"missing": [gaps.get(name, ()) for name in port.columns]} if gaps else {}
        settings = {"kinds": list(settings["columns"].values()), **words}
        settings["axes"] = " ".join(port.type.axes)
    return settings | ({"columns": port.columns} if port.columns else {})


def _split(
    exported: onnx.ModelProto, name: str, reader: MixedReader, claim: Callable[[str], str]
) -> None:
    """Replace the input of this name by its columns, and by the nodes that make it of them."""
    graph, nodes = exported.graph, list[onnx.NodeProto]()
    place = [x.name for x in graph.input].index(name)
    matrix = graph.input[place].type.tensor_type
    shape = [x.dim_param or x.dim_value for x in matrix.shape.dim[:-1]]

    def op(kind: str, *inputs: str, **settings: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [claim(f"{name}/{kind}")], **settings))
        return str(nodes[-1].output[0])

    last, columns, inputs = op("Constant", value_ints=[-1]), {}, []
    for column in reader.needed:
        value, is_text = str(column), reader.kinds[column] == CATEGORY
        kind = TensorProto.STRING if is_text else TensorProto.DOUBLE
        inputs.append(helper.make_tensor_value_info(value, kind, shape))
        if is_text:
            ids = reader.vocabularies[column].spellings
            table = {"keys_strings": list(ids), "values_int64s": list(ids.values())}
            value = op("LabelEncoder", value, domain=ML_DOMAIN, default_int64=0, **table)
        columns[column] = op("Unsqueeze", op("Cast", value, to=matrix.elem_type), last)
    if len(columns) < len(reader.columns):
        zeros = op("ConstantOfShape", op("Shape", columns[reader.needed[0]]))
        columns = dict.fromkeys(reader.columns, op("Cast", zeros, to=matrix.elem_type)) | columns
    nodes.append(helper.make_node("Concat", list(columns.values()), [name], axis=-1))
    graph.value_info.append(graph.input[place])
    graph.value_info[-1].doc_string = MATRIX_MARK
    _replace(graph.input, [*graph.input[:place], *inputs, *graph.input[place + 1 :]])
    _replace(graph.node, [*nodes, *graph.node])
    if reader.vocabularies and all(x.domain != ML_DOMAIN for x in exported.opset_import):
        exported.opset_import.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))


def _replace(field: Any, items: list[Any]) -> None:
    count = len(field)
    field.extend(items)
    del field[:count]


def join_raw_columns(graph: onnx.GraphProto) -> None:
    """Undo `_split`, as a model's own input reads tables."""
    for matrix in [x for x in graph.value_info if x.doc_string == MATRIX_MARK]:
        front, nodes = {matrix.name}, []
        for node in reversed(graph.node):
            if front.isdisjoint(node.output):
                nodes.append(node)
            else:
                front.update(node.input)
        inputs = {matrix.name if x.name in front else x.name: x for x in graph.input}
        _replace(graph.input, list((inputs | {matrix.name: matrix}).values()))
        _replace(graph.node, nodes[::-1])


def table_axes(notes: Mapping[str, str]) -> dict[str, str] | None:
    """The axes of the inputs that read raw tables, which so need not be guessed."""
    tables = json.loads(notes.get(TABLES, "{}"))
    return {key: x["axes"] for key, x in tables.items() if "axes" in x} or None


def with_tables(model: Model, notes: Mapping[str, str]) -> Model:
    """The imported model with the tables and the classes of the file's metadata."""
    tables, inputs = json.loads(notes.get(TABLES, "{}")), dict(graph_of(model).inputs)
    tabular = (key for key, x in inputs.items() if x.type.axes[-1] == "C")
    mixed = {key: tables[key] for key in tabular if "kinds" in tables.get(key, {})}
    if mixed:
        inputs = {key: _input(x, mixed.get(key)) for key, x in inputs.items()}
        model = Model(inputs, model(*inputs.values()), seed=0, dtype=model.dtype)
    if CLASSES in notes and len(members(model.outputs)) == 1:  # states and masks are outputs too
        model.classes = checked(f"Its metadata {CLASSES!r}", json.loads(notes[CLASSES]), list)
    return model


def _input(x: Input, table: Mapping[str, Any] | None) -> Input:
    sizes: dict[str, Any] = {axis: size for axis, size in x.type.sizes.items() if axis != BATCH}
    if table:
        words = zip(table["columns"], table.get("missing", ()))
        sizes["columns"] = dict(zip(table["columns"], table["kinds"], strict=True))
        sizes["missing"] = {name: own for name, own in words if own} or None
    return Input(dtype=x.dtype, name=x.name, **sizes)
