"""DL4J's recurrent layers as steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from netkiln.formats.dl4j.source import Source, Step, Unsupported
from netkiln.ir.graph import Array
from netkiln.layers.base import Layer
from netkiln.layers.composite import Compose
from netkiln.layers.recurrent import LSTM, RNN, Bidirectional, Recurrent
from netkiln.layers.shaping import Permute
from netkiln.layers.time import RepeatTime


def _on_steps(source: Source, layer: Layer) -> Step:
    return Step(layer, source._axes(1), {"C": source["nin"]})


def _repeat(source: Source) -> Step:
    return Step(Compose(RepeatTime(source["n"]), Permute(" ".join(source._axes(1)))), ("C",))


def _simple_rnn(source: Source) -> Step:
    if source.get("hasLayerNorm"):
        raise Unsupported("SimpleRnn with layer normalization")
    units, bias = source["nout"], source.get("useBias", True)
    source.parameter("kernel", (source["nin"], units), "F")
    source.parameter("recurrent", (units, units), "F")
    if bias:
        source.parameter("bias", (units,), role="bias")
    return _on_steps(source, RNN(units, activation=source._activation(), bias=bias))


def _lstm(source: Source, *, peephole: bool = False) -> Step:
    units = source["nout"]

    def reordered(x: Array) -> Array:
        candidate, forget, output, input = np.split(x[..., : 4 * units], 4, -1)
        return np.concatenate([input, forget, candidate, output], -1)

    def recurrent(x: Array) -> dict[str, Array]:
        names = (f"{gate}_peephole" for gate in ("forget", "output", "input"))
        return {"recurrent": reordered(x), **dict(zip(names, x[:, 4 * units :].T))}

    source.parameter("kernel", (source["nin"], 4 * units), "F", convert=reordered)
    source._block((units, 4 * units + 3 * peephole), "F", "weight", recurrent)
    source.parameter("bias", (4 * units,), role="bias", convert=reordered)
    gate = source._activation("gateActivationFn") if source.get("gateActivationFn") else "sigmoid"
    layer = LSTM(units, activation=source._activation(), gate_activation=gate, peephole=peephole)
    return _on_steps(source, layer)


def _graves_bidirectional(source: Source) -> Step:
    data = {source.kind: source._fields}
    step, _ = (_lstm(source._child(data, x), peephole=True) for x in ("forward.", "backward."))
    assert isinstance(step.layer, Recurrent)
    return step._replace(layer=Bidirectional(step.layer, merge="add"))


LAYERS: dict[str, Callable[[Source], Step]] = {
    "gravesbidirectionallstm": _graves_bidirectional,
    "graveslstm": partial(_lstm, peephole=True),
    "lstm": _lstm,
    "repeatvector": _repeat,
    "simplernn": _simple_rnn,
}
