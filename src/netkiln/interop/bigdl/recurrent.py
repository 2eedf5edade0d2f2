"""The rule for `Recurrent`, whose weights lie scattered over the graph of its cell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from netkiln.errors import FormatError
from netkiln.interop.bigdl.builder import Activity, Builder, Rule
from netkiln.interop.bigdl.layers import Strengths
from netkiln.interop.bigdl.modules import WRAPPER, Module
from netkiln.interop.bigdl.structure import GRAPHS, nodes_of
from netkiln.interop.bigdl.values import ELEMENTWISE, UNCHANGED, linear_weights
from netkiln.ir.graph import Array
from netkiln.layers.activations import Activation
from netkiln.layers.recurrent import GRU, LSTM, RNN
from netkiln.module.layer import Layer

KINDS = ("Recurrent", "InternalRecurrent")
BLOCKS = {"RnnCell": [0], "LSTM": [0, 2, 1, 3], "GRU": [0, 1, 2]}
"""For each cell, where our blocks lie among BigDL's. Its LSTM has the candidate second."""
NAMED = {"Tanh": "tanh", "Sigmoid": "sigmoid", "ReLU": "relu", **dict.fromkeys(UNCHANGED, "linear")}


def objections(m: Module) -> Iterator[str]:
    """What is not supported in a recurrent module."""
    cell, inputs = m.get("topology"), m.get("preTopology", default=None)
    if m.get("bnorm", default=False):
        yield f"{m} with batch normalization"
    if inputs and inputs.get("maskZero", default=False):
        yield f"{m} with maskZero"
    if cell.kind not in BLOCKS:
        yield repr(cell)
    for key in ("activation", "innerActivation"):
        function = _unwrapped(cell.get(key, default=None))
        if function and function.kind not in NAMED and function.kind not in ELEMENTWISE:
            yield f"{function} as the activation of {cell}"


def _recurrent(b: Builder, m: Module, x: Activity) -> Activity:
    cell, inputs = m.get("topology"), m.get("preTopology", default=None)
    from_input, from_state = _linears(cell)
    if inputs:
        from_input = [part for part in inputs.walk() if part.kind == "Linear"]
    units, order = cell.get("hiddenSize", "outputSize"), BLOCKS[cell.kind]
    (kernel, bias), (recurrent, more) = _joined(from_input), _joined(from_state)
    weights = {"kernel": kernel, "recurrent": recurrent}
    if any(array.shape[-1] != len(order) * units for array in weights.values()):
        raise FormatError(f"The weights of its cell do not fit {units} units.")
    if any(part.get("withBias", default=True) for part in (*from_input, *from_state)):
        weights["bias"] = bias + more
    for name, array in weights.items():
        blocks = np.split(array, len(order), axis=-1)
        weights[name] = np.concatenate([blocks[index] for index in order], axis=-1)

    def by_gate(linears: Sequence[Module], name: str) -> Strengths:
        each = [x.strengths(name) for x in linears for _ in range(x.get("outputSize") // units)]
        return tuple(each[index] for index in order) if len(each) == len(order) else ()

    strengths = {
        name: by_gate(from_state if name == "recurrent" else from_input, name) for name in weights
    }
    layer = _layer(cell, units, "bias" in weights)
    return b.add_penalized(layer, [b.named(x, "N T C")], weights, strengths)


def _layer(cell: Module, units: int, bias: bool) -> Layer:
    outer = _activation(cell.get("activation", default=None), "tanh")
    gate = _activation(cell.get("innerActivation", default=None), "sigmoid")
    if cell.kind == "RnnCell":
        return RNN(units, activation=outer, bias=bias)
    if cell.kind == "LSTM":
        return LSTM(units, activation=outer, gate_activation=gate, bias=bias)
    return GRU(units, activation=outer, gate_activation=gate, bias=bias, reset_after=False)


def _unwrapped(m: Module | None) -> Module | None:
    while m and m.kind == WRAPPER:
        (m,) = m.children
    return m


def _activation(given: Module | None, default: str) -> Activation:
    m = _unwrapped(given)
    return default if m is None else NAMED.get(m.kind) or ELEMENTWISE[m.kind](m)


def _linears(cell: Module) -> tuple[list[Module], list[Module]]:
    """The Linears on the input and those on the state, in the order of their blocks.

    They meet in sums whose second operand is the state's: one for all gates, and in a GRU another
    for the candidate. With dropout each gate has its own, and a JoinTable puts them side by side.
    """
    graph = next((part for part in cell.get("cell").walk() if part.kind in GRAPHS), None)
    nodes = nodes_of(graph) if graph else {}

    def behind(name: str) -> list[Module]:
        node = nodes[name]
        found = [nodes[x] for x in node.message.sources] if node.kind == "JoinTable" else [node]
        return [part for part in found if part.kind == "Linear"]

    pairs = [list(map(behind, x.message.sources)) for x in nodes.values() if x.kind == "CAddTable"]
    pairs = [pair for pair in pairs if len(pair) == 2 and pair[1]]
    if not pairs:
        raise FormatError(f"The graph of its cell {cell} has a form that is not supported.")
    pairs.sort(key=lambda pair: -sum(part.get("outputSize") for part in pair[1]))
    return [x for pair in pairs for x in pair[0]], [x for pair in pairs for x in pair[1]]


def _joined(linears: Sequence[Module]) -> tuple[Array, Array]:
    parts = list(map(linear_weights, linears))
    if len({len(part["kernel"]) for part in parts}) != 1:
        raise FormatError("Its cell lacks a Linear, or has some that take different inputs.")
    biases = [part.get("bias", np.zeros(part["kernel"].shape[1])) for part in parts]
    return np.hstack([part["kernel"] for part in parts]), np.hstack(biases)


RULES: dict[str, Rule] = dict.fromkeys(KINDS, _recurrent)
