"""Giving a traced graph the names of its module, and building the layers that carry them.

A `Linear` or a convolution is one layer, whose kernel lies as netkiln's own do, and a batch norm is
a `BatchNorm`. Any other parameter or buffer is a layer of its own, with the name and the order of
axes that it has in the `state_dict`.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from netkiln.interop.onnx.batching import Batching
from netkiln.interop.onnx.building import LayerBuilder
from netkiln.interop.onnx.loading import without_sorting
from netkiln.interop.onnx.source import Flowing, GraphDef, Known, NodeDef
from netkiln.interop.pytorch.tracing import OPSET, STOP, Trace
from netkiln.ir.graph import Array
from netkiln.layers.dense import Dropout
from netkiln.layers.normalization import BatchNorm
from netkiln.layers.values import StopGradient
from netkiln.module.composite import claim
from netkiln.module.store import ITSELF, joined

PREFIX = "module."
"""What the names of a traced module's weights start with."""
_WITH_KERNEL = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORM_NAMES = ("scale", "bias", "mean", "variance")


class Named(NamedTuple):
    graph: GraphDef
    loose: set[str]
    """The parameters and float buffers that get a layer of their own."""
    buffers: set[str]
    stops: set[str]
    """The steps through which no gradient flows."""
    norms: dict[str, str]
    """The name of each batch norm's layer, by that of its running mean."""
    own_names: dict[str, str]
    """The model's name for each weight whose name changes."""


def named(trace: Trace, module: nn.Module) -> Named:
    arrays = {PREFIX + k: x.numpy() for k, x in module.state_dict().items() if hasattr(x, "numpy")}
    parts = dict(module.named_modules(remove_duplicate=False))
    graph, same = _without_copies(without_sorting(trace.graph))
    taps = [(name, same.get(value, value)) for name, value in trace.taps]
    steps = _with_dropout(_with_linears(graph, arrays, {x for _, x in taps}), parts)
    steps, own_names, norms = _with_names(steps, taps, parts, arrays)
    stops = {step.name for step in steps if step.kind == STOP}
    steps = [step._replace(kind="Identity") if step.kind == STOP else step for step in steps]
    read = {name for step in steps for name in step.reads()} | {*graph.outputs}
    used = {k: x for k, x in arrays.items() if k in read}
    loose = {k for k, x in used.items() if k not in own_names and x.dtype.kind == "f"}
    in_norms = {x for step in steps if step.kind == "BatchNormalization" for x in step.inputs}
    graph = GraphDef(
        [x for x in graph.inputs if x.name not in arrays],
        used,
        steps,
        graph.outputs,
        weights=frozenset(loose | (own_names.keys() - in_norms)),
    )
    buffers = {PREFIX + name for name, _ in module.named_buffers()}
    return Named(graph, loose, buffers, stops, norms, own_names)


def _without_copies(graph: GraphDef) -> tuple[GraphDef, dict[str, str]]:
    """The graph without Identity nodes, and the tensor that each stood for."""
    same, steps = dict[str, str](), []
    inner = {x for step in graph.steps for x in step.reads() if x not in step.inputs}
    for step in graph.steps:
        step = step._replace(inputs=[same.get(x, x) for x in step.inputs])
        if step.kind == "Identity" and step.outputs[0] not in inner:
            same[step.outputs[0]] = step.inputs[0]
        else:
            steps.append(step)
    return graph._replace(steps=steps, outputs=[same.get(x, x) for x in graph.outputs]), same


def _with_linears(graph: GraphDef, arrays: Mapping[str, Array], taps: set[str]) -> list[NodeDef]:
    """The steps, with one Gemm for each x @ weight.T + bias, whatever the rank of x."""
    makers = {x: step for step in graph.steps for x in step.outputs}
    uses = Counter([*taps, *(x for step in graph.steps for x in step.reads())])
    steps = []
    for step in graph.steps:
        first, second = (*step.inputs, "", "")[:2]
        maker = makers.get(second)
        if maker and (step.kind, maker.kind) == ("MatMul", "Transpose"):
            weight = maker.inputs[0]
            if np.ndim(arrays.get(weight, 0)) == 2:
                step = NodeDef(step.name, "Gemm", [first, weight], step.outputs, {"transB": 1})
        elif maker and (step.kind, maker.kind, len(maker.inputs)) == ("Add", "Gemm", 2):
            is_bias = (
                np.shape(arrays.get(first, 0)) == np.shape(arrays.get(maker.inputs[1], ()))[:1]
            )
            if is_bias and uses[second] == 1 and maker.attributes == {"transB": 1}:
                step = maker._replace(inputs=[*maker.inputs, first], outputs=step.outputs)
        makers |= dict.fromkeys(step.outputs, step)
        steps.append(step)
    return graph._replace(steps=steps).needed_steps()


def _with_dropout(steps: Sequence[NodeDef], parts: Mapping[str, nn.Module]) -> list[NodeDef]:
    """The exporter turns off the dropout of attention, and omits that between recurrent layers."""
    makers = {x: step for step in steps for x in step.outputs}
    found = []
    for step in steps:
        if step.kind == "Dropout":
            rate = float(makers[step.inputs[1]].attributes["value"])
            step = step._replace(inputs=step.inputs[:1], attributes=_dropping(rate))
        elif step.kind in ("RNN", "GRU", "LSTM"):
            weight = step.inputs[1]
            while weight in makers and makers[weight].inputs:
                weight = makers[weight].inputs[0]
            owner, key = _owner(weight)
            if (rate := getattr(parts.get(owner), "dropout", 0)) and key != "weight_ih_l0":
                dropped, name = f"{step.name} dropped", f"{step.name}/Dropout"
                found.append(NodeDef(name, "Dropout", step.inputs[:1], [dropped], _dropping(rate)))
                step = step._replace(inputs=[dropped, *step.inputs[1:]])
        found.append(step)
    return found


def _dropping(rate: float) -> dict[str, Any]:
    return {"ratio": rate, "training_mode": True}


def _with_names(
    steps: Sequence[NodeDef],
    taps: Sequence[tuple[str, str]],
    parts: Mapping[str, nn.Module],
    arrays: Mapping[str, Array],
) -> tuple[list[NodeDef], dict[str, str], dict[str, str]]:
    """The steps, of which one has the name of each sub-module and gives its result.

    Also the model's names for the weights that those steps hold, and the names of batch norms.
    """
    taken, seen = {*parts, *(name.removeprefix(PREFIX) for name in arrays)}, set[str]()
    ending, readers = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name, value in taps:
        ending[value].append(claim(name, taken) if name in seen else name)
        seen.add(name)
    for step in steps:
        for x in step.reads() if step.kind != "Shape" else ():
            readers[x].append(step.kind)
    found, own_names, norms = list[NodeDef](), dict[str, str](), dict[str, str]()
    for step in steps:
        inner, last = _dotted(step.name), ending[step.outputs[0]]
        is_last = bool(last) and not any(step.outputs[1:]) and _is_within(inner, last[0])
        name = last.pop(0) if is_last else claim(inner, taken)
        weights = {x: _owner(x) for x in step.inputs[1:] if x in arrays}
        if step.kind == "BatchNormalization" and step.inputs[3] in weights:
            if all({*readers[x]} == {step.kind} for x in weights):
                owner = weights[step.inputs[3]][0]
                own = name if name == owner else joined(owner, step.kind)
                own = norms.setdefault(step.inputs[3], own)
                pairs = zip(step.inputs[1:], _NORM_NAMES)
                own_names |= {x: f"{own}.{key}" for x, key in pairs if x in weights}
        elif step.kind == "Conv" or (step.kind == "Gemm" and step.attributes.get("transB")):
            usual = [(name, "weight"), (name, "bias")][: len(step.inputs) - 1]
            is_alone = all(len(readers[x]) == 1 for x in weights)
            if (
                isinstance(parts.get(name), _WITH_KERNEL)
                and [*weights.values()] == usual
                and is_alone
            ):
                own_names |= {x: f"{name}.{key}" for x, key in zip(weights, ("kernel", "bias"))}
        # Each module that ends here gets a step, and the last of them gives the tensor.
        chains = {x: [*(f"{x} {key}" for key in ending[x]), x] for x in step.outputs}
        found.append(step._replace(name=name, outputs=[chains[x][0] for x in step.outputs]))
        for x, chain in chains.items():
            links = zip(ending[x], chain, chain[1:])
            found += (NodeDef(key, "Identity", [a], [b], {}) for key, a, b in links)
    return found, own_names, norms


def _owner(weight: str) -> tuple[str, str]:
    owner, _, key = weight.removeprefix(PREFIX).rpartition(".")
    return owner, key


def _dotted(scoped: str) -> str:
    """The exporter's "/module/layer1/layer1.0/Add" gives layer1.0.Add."""
    words = scoped.strip("/").split("/")
    kept = (a for a, b in zip(words, [*words[1:], ""]) if not b.startswith(f"{a}."))
    return ".".join(kept).removeprefix(PREFIX)


def _is_within(step: str, module: str) -> bool:
    """Whether a step is the module's own. The exporter numbers calls, and skips containers."""
    scope, name = (re.sub(r"_\d+$", "", x) for x in (step.rpartition(".")[0], module))
    return scope.rpartition(".")[2] == name.rpartition(".")[2]


class ModuleBuilder(LayerBuilder):
    """It makes netkiln's own layers of dropout and `detach`, and one of each batch norm."""

    def __init__(self, found: Named, inputs: Mapping[str, Flowing], batching: Batching) -> None:
        super().__init__(OPSET, inputs, batching)
        self._found, self._norms = found, dict[str, BatchNorm]()
        self.uses.update([*found.loose] * 2)  # as if shared, so that `tie` gets them

    def tie(self, source: str, value: Known, role: str) -> Flowing:
        if source not in self.tied:
            kind = "state" if source in self._found.buffers else "weight"
            self.tied[source] = self.alone(source.removeprefix(PREFIX), value, ITSELF, kind)
        return self.tied[source]

    def layer(self, step: NodeDef, operands: list[Any], **options: Any) -> list[Flowing | None]:
        x = operands[0] if operands else None
        if isinstance(x, Flowing) and len(step.outputs) == 1:
            if step.kind == "Dropout":
                dropout = Dropout(round(step.attributes["ratio"], 7), name=self.name_for(step))
                return [x._replace(node=dropout(x.node))]
            if step.kind == "Identity" and step.name in self._found.stops:
                return [x._replace(node=StopGradient(name=self.name_for(step))(x.node))]
        return super().layer(step, operands, **options)

    def norm_for(self, step: NodeDef, constants: Sequence[Known], **_: bool) -> BatchNorm:
        mean = step.inputs[3]
        if mean not in self._norms:
            scale, bias = (x in self._found.own_names for x in step.inputs[1:3])
            step = step._replace(name=self._found.norms.get(mean, step.name))
            self._norms[mean] = super().norm_for(step, constants, scale=scale, bias=bias)
        return self._norms[mean]
