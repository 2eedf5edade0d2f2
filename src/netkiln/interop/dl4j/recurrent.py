"""DL4J's recurrent layers as steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from netkiln.interop.dl4j.configs import Config, Step, Unsupported
from netkiln.ir.graph import Array
from netkiln.layers.recurrent import LSTM, RNN, Bidirectional, Recurrent
from netkiln.layers.shaping import Permute
from netkiln.layers.time import RepeatTime
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer


def _on_steps(config: Config, layer: Layer) -> Step:
    return Step(layer, config.axes(1), {"C": config["nin"]})


def _repeat(config: Config) -> Step:
    return Step(Compose(RepeatTime(config["n"]), Permute(" ".join(config.axes(1)))), ("C",))


def _simple_rnn(config: Config) -> Step:
    if config.get("hasLayerNorm"):
        raise Unsupported("SimpleRnn with layer normalization")
    units, bias = config["nout"], config.get("useBias", True)
    config.parameter("kernel", (config["nin"], units), "F")
    config.parameter("recurrent", (units, units), "F")
    if bias:
        config.parameter("bias", (units,), role="bias")
    return _on_steps(config, RNN(units, activation=config.named_activation(), bias=bias))


def _lstm(config: Config, *, peephole: bool = False) -> Step:
    units = config["nout"]

    def reordered(x: Array) -> Array:
        candidate, forget, output, input = np.split(x[..., : 4 * units], 4, -1)
        return np.concatenate([input, forget, candidate, output], -1)

    def recurrent(x: Array) -> dict[str, Array]:
        names = (f"{gate}_peephole" for gate in ("forget", "output", "input"))
        return {"recurrent": reordered(x), **dict(zip(names, x[:, 4 * units :].T))}

    config.parameter("kernel", (config["nin"], 4 * units), "F", convert=reordered)
    config.block((units, 4 * units + 3 * peephole), "F", "weight", recurrent)
    config.parameter("bias", (4 * units,), role="bias", convert=reordered)
    gate = (
        config.named_activation("gateActivationFn") if config.get("gateActivationFn") else "sigmoid"
    )
    layer = LSTM(
        units, activation=config.named_activation(), gate_activation=gate, peephole=peephole
    )
    return _on_steps(config, layer)


def _graves_bidirectional(config: Config) -> Step:
    data = {config.kind: config._fields}
    step, _ = (_lstm(config.child(data, x), peephole=True) for x in ("forward.", "backward."))
    assert isinstance(step.layer, Recurrent)
    return step._replace(layer=Bidirectional(step.layer, merge="add"))


LAYERS: dict[str, Callable[[Config], Step]] = {
    "gravesbidirectionallstm": _graves_bidirectional,
    "graveslstm": partial(_lstm, peephole=True),
    "lstm": _lstm,
    "repeatvector": _repeat,
    "simplernn": _simple_rnn,
}
