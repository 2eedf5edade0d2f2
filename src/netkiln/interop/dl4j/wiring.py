"""From steps to nodes: the types of the inputs, which a file does not state, and the calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from netkiln.data.axes import BATCH
from netkiln.errors import FormatError
from netkiln.interop.dl4j.configs import Names, Step
from netkiln.interop.dl4j.functions import Shaped
from netkiln.interop.dl4j.network import Network, Vertex
from netkiln.interop.dl4j.vertices import ELEMENTWISE
from netkiln.layers.embedding import Embedding
from netkiln.layers.global_pools import GlobalSumPool
from netkiln.layers.merging import Concat
from netkiln.layers.shaping import Flatten, FoldTime, Permute, Unflatten, UnfoldTime
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer, Node, connect
from netkiln.module.naming import claim
from netkiln.support.trees import members


class Flow(NamedTuple):
    """Where DL4J folds time into the batch, T stays an axis here, which layers repeat over."""

    node: Node
    hidden: bool = False
    """Whether it has such an axis T, right after N."""
    folded: bool = False
    """Whether time had to be folded after all."""

    @property
    def axes(self) -> Names:
        return self.node.type.axes[1 + self.hidden :]


def input_sizes(network: Network, name: str, axes: Names | None = None) -> dict[str, int | None]:
    """What the first steps after an input tell of its axes and their sizes."""
    consumers: dict[str, list[Vertex]] = {}
    for vertex in network.vertices:
        for source in vertex.inputs:
            consumers.setdefault(source, []).append(vertex)
    found = list(_first_steps(consumers, name))
    shaped = sorted((x for x, _, alike in found if x.axes and alike), key=lambda x: not x.strict)
    axes = axes or next((x.axes for x in shaped), None) or ("C",)
    sizes: dict[str, int | None] = dict.fromkeys(axes)
    for step, channels, alike in reversed(found):
        if step.passes != len(axes) and (step.strict or step.axes == axes):
            known = step.sizes if alike and step.axes == axes else {"C": step.sizes.get("C")}
            fixed = {k: x for k, x in known.items() if x and k in axes and (channels or k != "C")}
            sizes |= fixed if step is found[0][0] else {k: fixed[k] for k in fixed if k == "C"}
    return sizes


def _first_steps(
    consumers: Mapping[str, Sequence[Vertex]], name: str
) -> Iterator[tuple[Step, bool, bool]]:
    """Each with whether it still sees the input's channels, and whether its axes."""
    queue, seen = [(name, True, True)], set()
    for source, had_channels, was_alike in queue:
        for vertex in consumers.get(source, ()):
            if vertex.name in seen:
                continue
            seen.add(vertex.name)
            channels, alike = had_channels, was_alike
            for step in vertex.steps:
                if step.others and (place := vertex.inputs.index(source)):
                    step = step._replace(sizes=step.others[place - 1])
                yield step, channels, alike
                if step.keeps == "nothing":
                    break
                channels = channels and step.keeps == "channels"
                alike = alike and not step.axes
            else:
                queue.append((vertex.name, channels, alike))


class Wiring:
    """It names what it adds after the layer that needs it, as in "dense_input"."""

    def __init__(self, network: Network) -> None:
        self._taken = {vertex.name for vertex in network.vertices}

    def call(self, layer: Layer, name: str, label: str, *flows: Flow, piece: int = 0) -> Flow:
        key = claim(f"{name}_{label}".lstrip("_"), self._taken) if label else name
        nodes = connect(replace(layer, name=key), [flow.node for flow in flows], key)
        return flows[0]._replace(node=members(nodes)[piece])

    def vertex(self, vertex: Vertex, flows: Sequence[Flow]) -> Flow:
        own = [index for index, step in enumerate(vertex.steps) if not step.label]
        for index, step in enumerate(vertex.steps):
            label = step.label or ("" if index == own[-1] else "part")
            flows = [self._step(step, vertex, label, flows)]
        return flows[0]

    def rows(self, flow: Flow, name: str) -> Flow:
        """With the batch as DL4J has it."""
        if not flow.hidden:
            return flow
        return Flow(self.call(FoldTime(time_major=True), name, "rows", flow).node, folded=True)

    def steps(self, flow: Flow, name: str) -> Flow:
        """As the sequences that DL4J's rows stand for, so that each example has its own target."""
        if not flow.hidden:
            return flow
        return Flow(self.call(Permute(" ".join([*flow.axes, "T"])), name, "steps", flow).node)

    def _step(self, step: Step, vertex: Vertex, label: str, flows: Sequence[Flow]) -> Flow:
        name = vertex.name
        if step.passes == len(flows[0].axes):
            return flows[0]
        if step.time == "rows" or len({flow.hidden for flow in flows}) > 1:
            flows = [self.rows(flow, name) for flow in flows]
        first = flows[0]
        if step.time == "unfold":
            first = self._with_time(first, name)
        elif step.strict:
            first = self._fitted(first, step, name)
        layer = step.layer
        if step.time == "fold":
            layer = Permute("T C")
        elif layer is not None and not isinstance(layer, Layer):
            layer = layer(first.axes)
        if layer is None:
            return first
        flows = [first, *flows[1:]]
        for place, sizes in enumerate(step.others, 1):
            flows[place] = self._fitted(flows[place], step._replace(sizes=sizes), name)
        if isinstance(layer, (Concat, *ELEMENTWISE.values())):
            flows[1:] = (self._shaped(flow, first.axes, {}, name) for flow in flows[1:])
        if type(layer) in ELEMENTWISE.values():
            layer, flows = self._broadcast(layer, flows, name)
        result = self.call(layer, name, label, *flows, piece=vertex.piece)
        return result._replace(hidden=True) if step.time == "fold" else result

    def _with_time(self, flow: Flow, name: str) -> Flow:
        """Rows that were never folded are sequences of one step."""
        if flow.folded:
            flow = self.call(UnfoldTime(time_major=True), name, "steps", flow)
        elif "T" not in flow.node.type.axes:
            flow = self.call(Unflatten(C=None, T=1), name, "steps", flow)
        return Flow(flow.node)

    def _fitted(self, flow: Flow, step: Step, name: str) -> Flow:
        """With the axes of a step. Early files leave out preprocessors that they need."""
        axes = step.axes or flow.axes
        if isinstance(step.layer, Embedding) and len(flow.axes) == 2:
            return flow  # ids as (1, T)
        if axes == ("C",) and "T" in flow.axes:
            axes = flow.axes if flow.axes[1:] else axes
        elif axes == ("C",) and flow.axes[1:]:
            flow = self.call(Flatten(" ".join(flow.axes)), name, "flat", flow)
        elif len(axes) == 2 and len(flow.axes) == 1:
            flow = self.call(Permute(" ".join(axes)), name, "order", self._with_time(flow, name))
        return self._shaped(flow, axes, step.sizes, name)

    def _shaped(self, flow: Flow, axes: Names, sizes: Mapping[str, int], name: str) -> Flow:
        """A size that may vary is fixed, and so checked at each call."""
        given = dict(zip(axes, flow.node.type.shape[1 + flow.hidden :]))
        channels = given.get("C") and sizes.get("C")
        if len(flow.axes) != len(axes) or (channels and channels != given["C"]):
            wanted = ", ".join(f"{x}={sizes[x]}" if x in sizes else x for x in axes)
            raise FormatError(f"{name!r} takes (N, {wanted}), but gets {flow.node.type}.")
        fixed = {axis: None if given[axis] else sizes.get(axis) for axis in axes}
        if axes == flow.axes and not any(fixed.values()):
            return flow
        return self.call(Shaped(tuple(fixed.items())), name, "shape", flow)

    def _broadcast(self, layer: Layer, flows: list[Flow], name: str) -> tuple[Layer, list[Flow]]:
        """DL4J repeats an axis of size one, where these layers repeat a missing one."""
        axes = flows[0].node.type.axes
        wide = {k for flow in flows for k, size in flow.node.type.sizes.items() if size != 1}
        ones = [
            [k for k, size in x.node.type.sizes.items() if size == 1 and k in wide] for x in flows
        ]
        if not any(ones):
            return layer, flows
        return Compose(layer, Permute(" ".join(x for x in axes if x != BATCH))), [
            self.call(GlobalSumPool(" ".join(dropped)), name, "squeeze", flow) if dropped else flow
            for flow, dropped in zip(flows, ones)
        ]
