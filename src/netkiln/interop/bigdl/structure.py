"""Rules for the BigDL modules that hold other modules, or that rearrange tables and axes."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Callable, Iterator, Sequence

from netkiln.data.axes import BATCH
from netkiln.errors import FormatError
from netkiln.interop.bigdl.builder import Activity, Builder, Rule, axis_at, place, table, tensor
from netkiln.interop.bigdl.layers import Function, Reshape, Select
from netkiln.interop.bigdl.modules import CLASSES, WRAPPER, Module
from netkiln.layers import merging
from netkiln.layers.convolution import GlobalMaxPool, GlobalMeanPool, GlobalSumPool
from netkiln.layers.recurrent import LastStep
from netkiln.layers.shaping import (
    Flatten,
    FoldTime,
    Pad,
    Permute,
    Slice,
    Unflatten,
    UnfoldTime,
    Upsample,
)
from netkiln.module.layer import Layer, Node
from netkiln.support.trees import members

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


def _select_item(b: Builder, m: Module, x: Activity) -> Activity:
    """Unlike everywhere else in BigDL, -1 is the item before the last."""
    items, number = table(x), m.get("index", "dimension")
    return items[place(number - 1 if number < 0 else number, len(items))]


def _narrow_table(b: Builder, m: Module, x: Activity) -> Activity:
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


WITHOUT_BATCH = 1
"""Reshape's batchMode for a size that covers the whole input."""


def _example_size(x: Activity) -> int:
    """The number of elements in an example, or 0 if it varies."""
    return math.prod(size or 0 for size in tensor(x).type.shape[1:])


def _reshaped(b: Builder, x: Activity, sizes: Sequence[int]) -> Node:
    axes, count = tensor(x).type.axes, _example_size(x)
    if min(sizes, default=-2) < -1 or sizes.count(-1) > 1 or 0 in sizes[len(axes) :]:
        raise FormatError(f"It reshapes {tensor(x).type} to {list(sizes)}.")
    if count and axes[0] == BATCH and axes[1:] and list(sizes) in ([0, -1], [0, count]):
        return b.add(Flatten(" ".join(axes[1:])), x)
    return b.add(Reshape(b.usual_axes(len(sizes)), tuple(sizes)), x)


def _reshape(b: Builder, m: Module, x: Activity) -> Activity:
    if m.get("batchMode") == WITHOUT_BATCH:
        raise FormatError("It has batchMode=false, so it takes no batch of any other size.")
    return _reshaped(b, x, [0, *m.get("size", kind=list[int])])


def _infer_reshape(b: Builder, m: Module, x: Activity) -> Activity:
    sizes = m.get("size", kind=list[int])
    if m.get("batchMode") and 0 in sizes:
        raise FormatError("A size of 0 is not supported with batchMode=true.")
    return _reshaped(b, x, [0, *sizes] if m.get("batchMode") else sizes)


def _view(b: Builder, m: Module, x: Activity) -> Activity:
    """What the sizes do not cover becomes the batch."""
    sizes = m.get("sizes")
    if sizes[:1] == [-1] and len(sizes) > 1 and not m.get("numInputDims", default=0):
        return _reshaped(b, x, sizes)
    keeps_batch = -1 in sizes or _example_size(x) in (0, math.prod(sizes))
    return _reshaped(b, x, [0 if keeps_batch else -1, *sizes])


def _transpose(b: Builder, m: Module, x: Activity) -> Activity:
    axes = list(tensor(x).type.axes)
    for index in range(m.get("size", kind=int)):
        pair = m.get(f"permutation_{index}", kind=list[int])
        if len(pair) != 2:
            raise FormatError(f"It swaps the dimensions {pair}, which are not two.")
        i, j = (place(number, len(axes)) for number in pair)
        axes[i], axes[j] = axes[j], axes[i]
    return b.add(Permute(" ".join(axes)), x)


def _from_zero(number: int) -> int:
    return number - 1 if number > 0 else number


def _select(b: Builder, m: Module, x: Activity) -> Activity:
    axis, index = axis_at(x, m.get("dimension")), _from_zero(m.get("index"))
    return b.add(LastStep() if (axis, index) == ("T", -1) else Select(axis, index), x)


def _narrow(b: Builder, m: Module, x: Activity) -> Activity:
    axis, start = axis_at(x, m.get("dimension")), _from_zero(m.get("offset"))
    length, size = m.get("length"), tensor(x).type.sizes[axis]
    if size is not None and start % size + length > size:
        raise FormatError(f"It takes {length} places from number {start + 1} of only {size}.")
    return b.add(Slice(axis, start, (start + length if length > 0 else length + 1) or None), x)


def _squeeze(b: Builder, m: Module, x: Activity) -> Activity:
    """The dimensions go one after the other, and one of another size stays."""
    node, shift = tensor(x), int(m.get("batchMode"))
    numbers = [number + shift for number in m.get("dims", default=None) or () if number > 0]
    for number in numbers or range(len(node.type.axes), 1, -1):
        index = place(number, len(node.type.axes))
        if node.type.shape[index] == 1:
            node = b.add(Select(node.type.axes[index], 0), node)
    return node


def _new_axis(x: Activity, dimension: int) -> Unflatten:
    """It adds an axis of size 1, which comes last in its `sizes`."""
    axes = tensor(x).type.axes
    if dimension == 1:
        raise FormatError("It adds an axis before the batch, so it was made for single examples.")
    before = axes[place(dimension - 1, len(axes))]
    name = next((axis for axis in "CTHWD" if axis not in axes), "K")
    return Unflatten(sizes=[(before, None), (name, 1)], axis=before)


def _unsqueeze(b: Builder, m: Module, x: Activity) -> Activity:
    numbers, example_rank = members(m.get("pos", kind=list[int] | int)), m.get("numInputDims")
    if len(numbers) != 1 or numbers[0] <= 0:
        raise FormatError(f"Only one position from 1 up is supported, but it has {numbers}.")
    shift = len(tensor(x).type.axes) - example_rank if example_rank > 0 else 0
    return b.add(_new_axis(x, numbers[0] + shift), x)


def _replicate(b: Builder, m: Module, x: Activity) -> Activity:
    layer = _new_axis(x, m.get("dim") + (len(tensor(x).type.axes) > m.get("nDim")))
    return b.add(Upsample(m.get("nFeatures"), axes=layer.sizes[-1][0]), b.aid(layer, x))


def _reduction(layer: Callable[[Module, str], Layer]) -> Rule:
    def rule(b: Builder, m: Module, x: Activity) -> Activity:
        axes = tensor(x).type.axes
        dimension = m.get("dimension", "dim")
        if dimension < 0 and m.kind != "Max":  # Sum and Mean shift these past the batch too
            dimension = place(dimension, len(axes)) + 1
        axis = axis_at(x, dimension, m.get("nInputDims", "numInputDims"))
        y = b.add(layer(m, axis), x)
        keeps_axis = not m.get("squeeze", default=True)
        return b.aid(_new_axis(y, axes.index(axis) + 1), y) if keeps_axis else y

    return rule


def _sum(m: Module, axis: str) -> Layer:
    return GlobalMeanPool(axis) if m.get("sizeAverage") else GlobalSumPool(axis)


def _padding(b: Builder, m: Module, x: Activity) -> Activity:
    if m.get("nIndex") != 1:
        raise FormatError("Padding in the middle of an axis is not supported.")
    is_batch = len(tensor(x).type.axes) != m.get("nInputDim")
    axis, pad = axis_at(x, m.get("dim") + is_batch), m.get("pad")
    return b.add(Pad(((max(-pad, 0), max(pad, 0)),), fill=m.get("value"), axes=axis), x)


def _zero_padding(b: Builder, m: Module, x: Activity) -> Activity:
    margins = (m.get("padTop"), m.get("padBottom")), (m.get("padLeft"), m.get("padRight"))
    return b.add(Pad(margins), b.named(x, "N C H W"))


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
    "SelectTable": _select_item,
    "NarrowTable": _narrow_table,
    "FlattenTable": lambda b, m, x: list(flattened(x)),
    "SplitTable": _cutter(_pieces),
    "BifurcateSplitTable": _cutter(
        lambda m, axis, size: [Slice(axis, 0, size // 2), Slice(axis, size // 2)]
    ),
    "Reshape": _reshape,
    "InferReshape": _infer_reshape,
    "View": _view,
    "Transpose": _transpose,
    "Select": _select,
    "Narrow": _narrow,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Replicate": _replicate,
    "Reverse": lambda b, m, x: b.add(Slice(axis_at(x, m.get("dim")), step=-1), x),
    "Sum": _reduction(_sum),
    "Mean": _reduction(lambda m, axis: GlobalMeanPool(axis)),
    "Max": _reduction(lambda m, axis: GlobalMaxPool(axis)),
    "Padding": _padding,
    "SpatialZeroPadding": _zero_padding,
}
