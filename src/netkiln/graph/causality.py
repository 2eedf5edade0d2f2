"""Whether a traced model gives the same on parts of a sequence, or a batch, as on the whole.

The answer is read off the primitives, so it holds for users' layers as for ours. An axis runs
along time if its size depends on the symbol T. Nothing may reduce, shift or number such an axis,
but within `Scope.carry`, and for taking the last step. The same goes for N.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NoReturn

from netkiln.data.axes import BATCH
from netkiln.errors import UsageError
from netkiln.ir import primitives as p
from netkiln.ir.along import AlongAxis
from netkiln.ir.graph import Node, ordered
from netkiln.ir.sizes import Shape, Size, product, symbol, symbols_of
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import Trace

LENGTH = symbol("T")


def check_streamable(
    outputs: Sequence[Tensor],
    states: Iterable[Tensor],
    carried: Sequence[range],
    totals: Iterable[Node],
    trace: Trace,
) -> None:
    """Raise an error that names the first layer whose result would depend on the chunks.

    Args:
        carried, totals: The serials of the nodes made within `carry`, and its outputs without T.
    """
    walk = _AxisAnalysis("T", carried, trace.key)
    walk.ends.update(totals)
    try:
        walk.check([x.node for x in (*outputs, *states)])
    except _Mixes as found:
        _refuse(*found.args)
    for versions in trace.versions.values():
        if len(versions) > 1:
            _refuse(versions[1], "changes its variables at each call")
    for x in outputs:
        if any(walk.is_along(n) and (a, n) != ("T", LENGTH) for a, n in x.extents.items()):
            merges = [y for y in ordered([x.node]) if y in walk.strides and LENGTH not in y.shape]
            _refuse((merges or [x.node])[0], f"moves the steps out of T, as the output {x} shows")


def mixes_examples(outputs: Sequence[Tensor], trace: Trace) -> bool:
    """Whether an example's result may depend on the others in its batch, or on its place."""
    walk = _AxisAnalysis(BATCH, (), None)
    walk.minds_positions = not trace.draws  # draws go by position, but any one will do
    try:
        walk.check([y.node for y in outputs] + [x.node for y in outputs for x in y.factors])
    except _Mixes:
        return True
    return bool(walk.ends) or any(walk.strides.get(y.node, 1) != 1 for y in outputs)


class _Mixes(Exception):
    """A node, and what it does along the axis."""


class _AxisAnalysis:
    """Follows one axis through a program, and through the bodies of its loops and blocks."""

    def __init__(self, axis: str, carried: Sequence[range], key: Node | None) -> None:
        self.axis, self.length, self.carried, self.key = axis, symbol(axis), carried, key
        self.minds_positions = True
        self.strides: dict[Node, Size] = {}
        """For each node with an axis along time, the distance between two steps within it."""
        self.even: set[Node] = set()
        """Those that are only repeated along it, and so fit any stride."""
        self.ends: set[Node] = set()
        """Values that depend on the last step, and so on where a chunk ends."""
        self.inner: dict[Node, Sequence[Node]] = {}
        """The results of the body of each loop and block."""

    def check(self, roots: Sequence[Node]) -> None:
        nodes = ordered(roots)
        used = {*roots, *(x for node in nodes for x in _used_operands(node))}
        for node in nodes:
            if node in used:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        op, operands, mixed = node.op, _used_operands(node), mixed_sizes(node)
        mixed = () if self._moves_whole_batches(node) else mixed
        if self.key in operands:
            raise _Mixes(node, "draws random numbers at each call")
        if any(node.serial in span for span in self.carried):
            self._inherit_end(node, operands)
            return
        if isinstance(op, p.Iota | p.SizeOf) and self.is_along(op.size) and self.minds_positions:
            raise _Mixes(node, "uses the positions of the steps, or their number")
        if sum(map(self.is_along, node.shape)) > 1:
            raise _Mixes(node, "pairs each step with the others")
        if isinstance(op, p.Slice) and mixed == (self.length, 1) and op.start == self.length - 1:
            self.ends.add(node)
        elif any(map(self.is_along, mixed)):
            raise _Mixes(node, "mixes or moves the steps along T")
        if isinstance(op, p.MultiResult):
            self._enter(node, op)
        elif isinstance(op, p.Result):
            self._inherit(node, [self.inner[operands[0]][op.index]])
        else:
            self._inherit(node, operands)

    def _enter(self, node: Node, op: p.MultiResult) -> None:
        for parameter, operand in zip(op.body.parameters, node.operands):
            # A carry may hand on anything that the loop reads.
            sources = [operand] if isinstance(op, p.Recompute) else node.operands
            if not self.ends.isdisjoint(sources):
                self.ends.add(parameter)
            if operand in self.strides and any(map(self.is_along, parameter.shape)):
                self.strides[parameter] = self.strides[operand]
        self.check(op.body.results)
        self.inner[node] = op.body.results

    def _inherit_end(self, node: Node, sources: Sequence[Node]) -> None:
        if not self.ends.isdisjoint(sources):
            self.ends.add(node)
        if node in self.ends and any(map(self.is_along, node.shape)):
            raise _Mixes(node, "lets earlier steps see the last one")

    def _inherit(self, node: Node, sources: Sequence[Node]) -> None:
        self._inherit_end(node, sources)
        if not any(map(self.is_along, node.shape)):
            return
        varying = [x for x in sources if any(map(self.is_along, x.shape)) and x not in self.even]
        if not varying and not isinstance(node.op, p.Parameter | p.Result):
            self.even.add(node)
            return
        strides = {self.strides.get(x, 1) for x in varying}
        if len(strides) > 1:
            raise _Mixes(node, "pairs steps with other steps")
        stride = strides.pop() if strides else self.strides.get(node, 1)
        if isinstance(node.op, p.Reshape) and not self._keeps_axis(sources[0].shape, node.shape):
            overall, after = stride * self._after(sources[0].shape), self._after(node.shape)
            stride, size = overall // after, next(filter(self.is_along, node.shape))
            if stride * after != overall or size % (stride * self.length) != 0:
                raise _Mixes(node, "regroups the steps along T")
        self.strides[node] = stride

    def is_along(self, size: Size) -> bool:
        return self.axis in symbols_of(size)

    def _keeps_axis(self, old: Shape, new: Shape) -> bool:
        """Whether a reshape changes only later axes, whose formulas need not look alike."""
        end = list(map(self.is_along, old)).index(True) + 1
        return old[:end] == new[:end]

    def _moves_whole_batches(self, node: Node) -> bool:
        """As `Stack` and `Unstack` do, after which each place still belongs to one example."""
        op, sizes = node.op, [x.shape for x in (node, *node.operands)]
        if self.axis != BATCH or not isinstance(op, p.Concat | p.Slice):
            return False
        cuts = [shape[op.axis] for shape in sizes] + [getattr(op, "start", 0)]
        is_plain = all(self.strides.get(x, 1) == 1 for x in node.operands)
        return is_plain and getattr(op, "step", 1) == 1 and all(x % self.length == 0 for x in cuts)

    def _after(self, shape: Shape) -> Size:
        return product(shape[list(map(self.is_along, shape)).index(True) + 1 :])


def mixed_sizes(node: Node) -> Shape:
    """The sizes of the axes along which a result reads other places than its own."""
    op, first = node.op, node.operands[0].shape if node.operands else ()
    match op:
        case p.Reduce():
            return tuple(first[axis] for axis in op.axes)
        case p.Contract():
            sizes = op.sizes(*node.operands)
            return tuple(size for label, size in sizes.items() if label not in op.result)
        case p.Slice() | p.Pad() | p.Concat():
            return first[op.axis], node.shape[op.axis]
        case p.Windows() | p.OverlapAdd():
            return tuple(x.length for x in op.windows if not _is_pointwise(x))
        case AlongAxis():
            return (first[op.axis],)
        case p.Gather():
            return (first[op.batch],)
        case p.Scatter():
            return first[op.order[op.batch]], *node.operands[1].shape[op.batch :]
        case p.Scan():
            return (op.length,)
    return ()


def _is_pointwise(window: p.Window) -> bool:
    return (window.taps, window.stride, window.before, window.positions) == (1, 1, 0, window.length)


def _used_operands(node: Node) -> Sequence[Node]:
    """A loop is always given the numbers of its steps, but seldom reads them."""
    if not isinstance(node.op, p.Scan):
        return node.operands
    read = set(ordered(node.op.body.results))
    return [x for x, inner in zip(node.operands, node.op.body.parameters) if inner in read]


def _refuse(node: Node, fault: str) -> NoReturn:
    raise UsageError(
        f"The layer {node.origin!r} {fault}, so chunks would not give the result of the whole "
        "sequence. Steps may see earlier ones through recurrent layers, causal=True, "
        'padding="causal" with a stride of 1, or scope.carry. Otherwise pass whole sequences, or '
        "cut the model before that layer."
    ) from None
