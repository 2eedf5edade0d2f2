"""Rules for the modules that hold other modules, and for those on tables."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterator

from netkiln.errors import FormatError
from netkiln.interop.bigdl.builder import Activity, Builder, Rule, axis_at, place, table, tensor
from netkiln.interop.bigdl.layers import Function, Select
from netkiln.interop.bigdl.modules import WRAPPER, Module
from netkiln.interop.bigdl.schema import CLASSES
from netkiln.layers import merging
from netkiln.layers.resizing import Slice
from netkiln.layers.shaping import FoldTime, UnfoldTime
from netkiln.module.layer import Layer, Node

WHOLE_OUTPUT = -1
MAX_PIECES = 1000
GRAPHS = ("Graph", "StaticGraph", "DynamicGraph")
DISTRIBUTED = ("TimeDistributed", "InternalTimeDistributed")
PARTS = {
    **dict.fromkeys(DISTRIBUTED, ("layer",)),
    "BiRecurrent": ("birnn",),
    "MapTable": ("module",),
    "Scale": ("cmul", "cadd"),
}
"""The kinds whose work is done by these attributes, and not by their children."""


def parts(module: Module) -> list[Module]:
    if module.kind not in PARTS:
        return module.children
    found = [module.get(key, default=None) for key in PARTS[module.kind]]
    found = found if all(found) else module.children[:1]
    if not found or not all(isinstance(part, Module) for part in found):
        raise FormatError(f"{module} lacks the module that does its work.")
    return found


def flattened(x: Activity) -> Iterator[Node]:
    if isinstance(x, list):
        for item in x:
            yield from flattened(item)
    else:
        yield x


def alike(b: Builder, x: Activity) -> list[Node]:
    """The tensors of a table, with the names that the first gives its axes."""
    axes = " ".join(tensor(table(x)[0]).type.axes)
    return [b.named(item, axes) for item in table(x)]


def _chain(b: Builder, m: Module, x: Activity) -> Activity:
    for part in parts(m):
        x = b.apply(part, x)
    return x


def nodes_of(graph: Module) -> dict[str, Module]:
    nodes, ends = {x.name: x for x in graph.children}, graph.get("outputNames")
    sources = (name for node in graph.children for name in node.message.sources)
    if (
        len(nodes) < len(graph.children)
        or not {*graph.get("inputNames"), *ends, *sources} <= nodes.keys()
    ):
        raise FormatError("Two of its nodes have one name, or it names a node that it lacks.")
    return nodes


def _graph(b: Builder, m: Module, x: Activity) -> Activity:
    nodes, starts, ends = nodes_of(m), m.get("inputNames"), m.get("outputNames")
    sources = {name: list(node.message.sources) for name, node in nodes.items()}
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError:
        raise FormatError("Its nodes form a loop, which is not supported.") from None
    given = dict(zip(starts, [x] if len(starts) == 1 else table(x, len(starts))))
    outputs: dict[str, Activity] = {}
    for name in order:
        edges = m.get(f"{name}_edges", default=None, kind=CLASSES["Table"])
        items = {edge.key: edge.value.int for edge in edges.entries} if edges else {}
        inputs = [_item(outputs[s], items.get(s, WHOLE_OUTPUT)) for s in sources[name]]
        if not inputs and name not in given:
            raise FormatError(f"Its node {nodes[name]} has no input.")
        outputs[name] = b.apply(nodes[name], _one_or_table(inputs or [given[name]]))
    return _one_or_table([outputs[name] for name in ends])


def _one_or_table(items: list[Activity]) -> Activity:
    return items[0] if len(items) == 1 else items


def _item(x: Activity, number: int) -> Activity:
    items = x if isinstance(x, list) else [x]
    return x if number == WHOLE_OUTPUT else items[place(number, len(items))]


def _distributed(b: Builder, m: Module, x: Activity) -> Activity:
    def as_steps(node: Node, front: str) -> Node:
        """The axes after the first ones, under names that leave T free."""
        rest = node.type.axes[len(front.split()) :]
        if "T" in rest or "N" in rest:
            rest = tuple(b.usual_axes(len(rest) + 1).replace("T", "W").split()[1:])
        return b.named(node, " ".join([front, *rest]))

    rows = b.aid(FoldTime(), as_steps(tensor(x), "N T"))
    return b.aid(UnfoldTime(), as_steps(tensor(_chain(b, m, rows)), "N"))


def _join(b: Builder, m: Module, x: Activity) -> Activity:
    items = alike(b, x)
    axis = axis_at(items[0], m.get("dimension"), m.get("nInputDims", default=0))
    return b.add(merging.Concat(axis), *items)


def _branches(b: Builder, m: Module, x: Activity) -> Activity:
    return [b.apply(child, x) for child in m.children]


def _merge(layer: Layer) -> Rule:
    return lambda b, m, x: b.add(layer, *alike(b, x))


def _select(b: Builder, m: Module, x: Activity) -> Activity:
    """Unlike everywhere else in BigDL, -1 is the item before the last."""
    items, number = table(x), m.get("index", "dimension")
    return items[place(number - 1 if number < 0 else number, len(items))]


def _narrow(b: Builder, m: Module, x: Activity) -> Activity:
    items, length = table(x), m.get("length")
    start = place(m.get("offset"), len(items))
    return items[start : start + length if length >= 0 else len(items) + length + 1]


def _cutter(cuts: Callable[[Module, str, int], list[Layer]]) -> Rule:
    def rule(b: Builder, m: Module, x: Activity) -> Activity:
        axis = axis_at(x, m.get("dimension"), m.get("nInputDims", default=0))
        return [b.add(cut, x) for cut in cuts(m, axis, fixed_size(tensor(x), axis))]

    return rule


def _pieces(m: Module, axis: str, size: int) -> list[Layer]:
    if size > MAX_PIECES:
        raise FormatError(f"It splits into {size:,} parts, but the limit is {MAX_PIECES:,}.")
    keeps_axis = m.get("keepDim", default=False)
    return [Slice(axis, i, i + 1) if keeps_axis else Select(axis, i) for i in range(size)]


def fixed_size(x: Node, axis: str) -> int:
    size = x.type.sizes[axis]
    if size is None:
        raise FormatError(
            f"It needs the size of {axis} in {x.type}, which the file does not hold. Give the "
            'sizes of the input, as in nk.load(path, inputs="N C=3 H=224 W=224").'
        )
    return size


RULES: dict[str, Rule] = {
    **dict.fromkeys([WRAPPER, "Sequential", "BiRecurrent", "Scale"], _chain),
    **dict.fromkeys(GRAPHS, _graph),
    **dict.fromkeys(DISTRIBUTED, _distributed),
    **dict.fromkeys(["CAddTable", "InternalCAddTable"], _merge(merging.Add())),
    **dict.fromkeys(["CMulTable", "InternalCMulTable"], _merge(merging.Multiply())),
    "CSubTable": _merge(merging.Subtract()),
    "CDivTable": _merge(Function("divide")),
    "CMaxTable": _merge(merging.Max()),
    "CMinTable": _merge(Function("minimum")),
    "CAveTable": _merge(merging.Mean()),
    "ConcatTable": _branches,
    "Concat": lambda b, m, x: _join(b, m, _branches(b, m, x)),
    "ParallelTable": lambda b, m, x: list(map(b.apply, m.children, table(x, len(m.children)))),
    "MapTable": lambda b, m, x: [_chain(b, m, item) for item in table(x)],
    "JoinTable": _join,
    "SelectTable": _select,
    "NarrowTable": _narrow,
    "FlattenTable": lambda b, m, x: list(flattened(x)),
    "SplitTable": _cutter(_pieces),
    "BifurcateSplitTable": _cutter(
        lambda m, axis, size: [Slice(axis, 0, size // 2), Slice(axis, size // 2)]
    ),
}
