"""From a BigDL file to a model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from netkiln.checkpoint.variables import set_frozen
from netkiln.data.axes import BATCH
from netkiln.errors import FormatError
from netkiln.graph.model import Model
from netkiln.interop.bigdl import containers, model_in, recurrent, shapes, values, windows
from netkiln.interop.bigdl.builder import Builder
from netkiln.interop.bigdl.inputs import in_tables, inputs_of, needs_of
from netkiln.interop.bigdl.modules import WRAPPER, Module, read
from netkiln.interop.importing import Inputs, give_weights, warn_of_left_out
from netkiln.module.layer import Node
from netkiln.module.store import abstract_init
from netkiln.serialization import reading
from netkiln.support.trees import members

RULES = containers.RULES | recurrent.RULES | shapes.RULES | values.RULES | windows.RULES


def load_bigdl(path: Path, inputs: Inputs = None) -> Model:
    """`path` is a model file, or the folder of one."""
    source = model_in(path) or path
    with reading(repr(str(source))):
        root, dtype = read(source)
        if unsupported := list(dict.fromkeys(_unsupported(root))):
            raise FormatError(f"These parts are not supported: {', '.join(unsupported)}.")
        b = Builder(root, RULES)
        needs = needs_of(root, b.channels_last)
        ports = inputs_of(needs, inputs)
        with abstract_init():
            results = containers.flattened(b.apply(root, in_tables(needs, members(ports))))
            outputs = [_as_output(b, y) for y in results]
            model = Model(ports, outputs if len(outputs) > 1 else outputs[0], dtype=dtype)
        give_weights(model, {k: x for k, x in b.weights.items() if k in model.variables})
        set_frozen(model.variables, b.frozen)
        left_out = ", ".join(dict.fromkeys(_for_training_only(root)))
    warn_of_left_out("BigDL", left_out)
    return model


def _unsupported(m: Module) -> Iterator[str]:
    if m.kind not in RULES:
        yield repr(m)
    elif m.kind in recurrent.KINDS:
        yield from recurrent.objections(m)
    elif m.kind in containers.DISTRIBUTED and m.get("maskZero", default=False):
        yield f"{m} with maskZero"
    for part in containers.parts(m):
        yield from _unsupported(part)


def _for_training_only(root: Module) -> Iterator[str]:
    for m in root.walk():
        if m.kind != WRAPPER and any(m.get(key) for key in m.attributes if "Regularizer" in key):
            yield f"the regularizer of {m}"
        if m.kind in recurrent.BLOCKS and m.get("p", default=0):
            yield f"the dropout inside {m}"
        if m.get("shouldScaleGradByFreq", default=False):
            yield f"the scaling by frequency of {m}"


def _as_output(b: Builder, y: Node) -> Node:
    """Models put N first, and losses look for C, so these must be where BigDL has them."""
    axes = y.type.axes
    return y if axes[0] == BATCH and len(axes) != 2 else b.named(y, b.usual_axes(len(axes)))
