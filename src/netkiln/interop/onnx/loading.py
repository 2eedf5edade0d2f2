"""An ONNX file as a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from netkiln.data.axes import BATCH
from netkiln.errors import FormatError
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.interop.importing import Inputs, give_weights
from netkiln.interop.onnx import batching as batches
from netkiln.interop.onnx.batching import Batching
from netkiln.interop.onnx.building import Builder
from netkiln.interop.onnx.converting import Converter
from netkiln.interop.onnx.layer import UNIT
from netkiln.interop.onnx.packing import without_sorting
from netkiln.interop.onnx.reading import read
from netkiln.interop.onnx.source import Flowing, Graph
from netkiln.module.store import abstract_init
from netkiln.serialization import reading
from netkiln.support.trees import members


def load_onnx(path: Path, inputs: Inputs = None) -> Model:
    with reading(repr(str(path))):
        graph, opset = read(path)
        graph = without_sorting(graph)
    graph, names = batches.described(graph, inputs)
    *better, last = batches.candidates(graph, names)
    with reading(repr(str(path))):
        if not graph.inputs:
            raise FormatError("Its graph has no inputs.")
        for batching in better:
            with suppress(FormatError):
                model, outputs = _model(graph, opset, names, batching)
                if _keeps_its_meaning(model, outputs, graph, batching):
                    return model
        return _model(graph, opset, names, last)[0]


def _model(
    graph: Graph, opset: int, names: Mapping[str, tuple[str, ...]], batching: Batching
) -> tuple[Model, list[Flowing]]:
    inputs = batches.make_inputs(graph, names, batching)
    with abstract_init():
        builder = Builder(opset, inputs, batching)
        converter = Converter(graph, builder)
        outputs = converter.outputs()
        if converter.problems:
            raise FormatError(_listed(converter.problems))
        is_wide = any(array.dtype == "float64" for array in builder.arrays.values())
        nodes = {name: y.node for name, y in outputs.items()}
        model = Model(
            {name: x.node for name, x in inputs.items() if isinstance(x.node, Input)},
            nodes if len(nodes) > 1 else members(nodes)[0],
            dtype="float64" if is_wide else None,
        )
    network_of(model).store.columns |= {x.name: x.columns for x in graph.inputs if x.columns}
    give_weights(model, {k: x for k, x in builder.arrays.items() if k in model.variables})
    return model, list(outputs.values())


def _keeps_its_meaning(
    model: Model, outputs: Sequence[Flowing], graph: Graph, batching: Batching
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
