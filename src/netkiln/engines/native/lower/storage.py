"""Which values get a buffer, and which are worked out wherever they are read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from netkiln.engines.native import tuning
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node
from netkiln.ir.quantization import is_levels, is_quantized
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import Shape, Size, product

VIEWS = (p.Broadcast, p.Reshape, p.Slice, p.Windows, p.Barrier)
FREE = (*VIEWS, p.Parameter, p.Constant, p.SizeOf, p.Iota, p.MultiResult, p.Result)
POINTWISE = (p.Elementwise, p.Cast, p.Pad, p.Gather)
_ONE_INSTRUCTION = ("add", "subtract", "multiply", "negative")


class Merge(p.Reshape):
    """A reshape that divides its index, where another would make a contiguous copy."""


def laid_out(x: Node) -> Node:
    """x, read from a contiguous buffer in the order of its axes."""
    return build.reshape(build.reshape(x, (product(x.shape),)), x.shape)


def stored_nodes(nodes: Sequence[Node], roots: Iterable[Node], forced: Iterable[Node]) -> set[Node]:
    """The nodes that a kernel computes into a buffer. Fusion later drops most of these buffers.

    A value is stored rather than computed twice, unless it is larger than all that it is computed
    from, as a pairwise difference is, or costs less to work out than to load.
    """
    inflated = _inflated(nodes)
    stored = set(forced)
    uses = Counter(roots)
    depths: Counter[Node] = Counter()
    reread: set[Node] = set()
    overlapped = {x.operands[0] for x in nodes if isinstance(x.op, p.OverlapAdd)}
    for node in reversed(nodes):
        if isinstance(node.op, POINTWISE):
            shared = uses[node] > 1 and node not in inflated and not _is_rescaled(node)
            shared &= not (is_levels(node) or is_quantized(node))  # bytes are faster to read
            if shared or node in reread or depths[node] > tuning.MAX_INLINE_DEPTH:
                stored.add(node)
        elif not isinstance(node.op, FREE):
            # The taps of a transposed convolution join its contraction's sum.
            joins = isinstance(node.op, p.Contract) and node in overlapped and uses[node] == 1
            if not joins:
                stored.add(node)
        if isinstance(node.op, VIEWS) and depths[node] > 2 * tuning.MAX_INLINE_DEPTH:
            stored.add(node)
        inline = node not in stored
        operands = node.operands[:1] if isinstance(node.op, p.Barrier) else node.operands
        for x in dict.fromkeys(operands):
            uses[x] += uses[node] if inline and not isinstance(node.op, p.MultiResult) else 1
            depths[x] = max(depths[x], 1 + depths[node] * inline)
            if (inline and node in reread) or _rereads(node, x):
                reread.add(x)
    return stored


def flattened(nodes: Iterable[Node]) -> set[Node]:
    """The values whose axes a reshape merges. They need a contiguous buffer."""
    return {
        node.operands[0]
        for node in nodes
        if type(node.op) is p.Reshape
        and any(len(old) > 1 for old, _ in reshape_groups(node.operands[0].shape, node.shape))
    }


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of old and new axes that hold the same elements. Axes of size 1 are in none."""
    sides = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    ends: list[dict[Size, int]] = [
        {product(shape[: axis + 1]): count for count, axis in enumerate(axes[:-1], 1)}
        for shape, axes in zip((old, new), sides)
    ]
    cuts = [(0, 0), *((count, ends[1][size]) for size, count in ends[0].items() if size in ends[1])]
    cuts.append((len(sides[0]), len(sides[1])))
    return [(sides[0][a:c], sides[1][b:d]) for (a, b), (c, d) in pairwise(cuts)]


def _is_rescaled(node: Node) -> bool:
    """Whether it is one instruction on one array and a number."""
    is_cheap = isinstance(node.op, p.Elementwise) and node.op.function in _ONE_INSTRUCTION
    return is_cheap and sum(literal(x) is None for x in node.operands) == 1


def _inflated(nodes: Iterable[Node]) -> Collection[Node]:
    found: set[Node] = set()
    for node in nodes:
        repeats = isinstance(node.op, p.Broadcast) and _rereads(node, node.operands[0])
        inherits = isinstance(node.op, (*VIEWS, p.Elementwise, p.Cast))
        if repeats or isinstance(node.op, p.Windows) or (inherits and found >= set(node.operands)):
            found.add(node)
    return found


def _rereads(node: Node, x: Node) -> bool:
    """Whether computing the node reads an element of its operand x more than once."""
    match node.op:
        case p.Broadcast(shape, axes):
            return any(size != 1 for axis, size in enumerate(shape) if axis not in axes)
        case p.Windows(windows):
            return any((w.taps - 1) * w.dilation >= w.stride for w in windows)
        case p.Contract(left, right) as op:
            sizes = op.sizes(*node.operands)
            others = [
                set(sizes) - set(own) for own, y in zip((left, right), node.operands) if y is x
            ]
            return any(sizes[label] != 1 for labels in others for label in labels)
        case p.Scan(carries=carries) | p.While(carries=carries):
            return x in node.operands[carries:]
        case p.Gather():
            return not is_quantized(x)  # a table stays in bytes
        case p.Cond():
            return True
        case p.Scatter():
            return x in node.operands[1::2]
    return False
