"""Finding convolutions and pooling among windows, for back ends with operators of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node

MAX_WINDOW_AXES = 3

Labels: TypeAlias = Sequence[int]


class Labelled(NamedTuple):
    """An array, with a label for each of its axes."""

    node: Node
    labels: Labels


class Convolution(NamedTuple):
    """`output` is the product of `kernel` and the windows of `image`, summed over the taps.

    The part that is `wanted` is computed from the other two: the output as said, and the image or
    the kernel as the transpose of that linear map, which is its gradient.
    """

    wanted: Literal["output", "image", "kernel"]
    sliding: p.Windows
    image: Labelled
    kernel: Labelled
    output: Labelled
    taps: Labels

    @property
    def operands(self) -> list[Node]:
        parts = {"image": self.image, "kernel": self.kernel, "output": self.output}
        return [part.node for name, part in parts.items() if name != self.wanted]

    @property
    def space(self) -> Labels:
        return [self.image.labels[window.axis] for window in self.sliding.windows]

    @property
    def batch(self) -> Labels:
        return [x for x in self.image.labels if x not in (*self.kernel.labels, *self.space)]

    @property
    def groups(self) -> Labels:
        return [x for x in self.image.labels if x in self.kernel.labels and x in self.output.labels]

    @property
    def inputs(self) -> Labels:
        return [x for x in self.image.labels if x not in self.output.labels]

    @property
    def outputs(self) -> Labels:
        return [x for x in self.kernel.labels if x not in (*self.image.labels, *self.taps)]


class Pooling(NamedTuple):
    """A reduction of just the taps of windows. Axis i of the result is `order[i]` of the image."""

    sliding: p.Windows
    image: Node
    order: Sequence[int]

    @property
    def operands(self) -> list[Node]:
        return [self.image]


def as_convolution(node: Node) -> Convolution | None:
    return next((x for x in _candidates(node) if _is_usual(x.sliding) and _has_roles(x)), None)


def as_pooling(node: Node) -> Pooling | None:
    if not isinstance(node.op, p.Reduce):
        return None
    patches, labels = _unmoved(node.operands[0], range(node.operands[0].rank))
    if not isinstance(patches.op, p.Windows) or not _is_usual(patches.op):
        return None
    (image,) = patches.operands
    if set(labels[image.rank :]) != set(node.op.axes):
        return None
    return Pooling(patches.op, image, sorted(range(image.rank), key=labels.__getitem__))


def _unmoved(x: Node, labels: Labels) -> Labelled:
    """Look through a transposition."""
    if isinstance(x.op, p.Broadcast) and len(x.op.axes) == x.rank:
        return Labelled(x.operands[0], [labels[axis] for axis in x.op.axes])
    return Labelled(x, labels)


def _candidates(node: Node) -> list[Convolution]:
    found = []
    match node.op:
        case p.Contract(left, right, result):
            sides, own = list(map(Labelled, node.operands, (left, right))), Labelled(node, result)
            for first, other in (sides, sides[::-1]):
                patches, labels = _unmoved(*first)
                if isinstance(patches.op, p.Windows):
                    (source,) = patches.operands
                    image, taps = Labelled(source, labels[: source.rank]), labels[source.rank :]
                    found.append(Convolution("output", patches.op, image, other, own, taps))
                    found.append(Convolution("kernel", patches.op, image, own, other, taps))
        case p.OverlapAdd(windows):
            terms, places = _unmoved(node.operands[0], range(node.operands[0].rank))
            if isinstance(terms.op, p.Contract):
                labels = [label for _, label in sorted(zip(places, terms.op.result))]
                image, taps = Labelled(node, labels[: node.rank]), labels[node.rank :]
                a, b = map(Labelled, terms.operands, (terms.op.left, terms.op.right))
                found.append(Convolution("image", p.Windows(windows), image, a, b, taps))
                found.append(Convolution("image", p.Windows(windows), image, b, a, taps))
    return found


def _is_usual(sliding: p.Windows) -> bool:
    windows = sliding.windows
    return len({window.axis for window in windows}) == len(windows) <= MAX_WINDOW_AXES


def _has_roles(x: Convolution) -> bool:
    """Whether only the kernel has the taps, and it is the same at every position."""
    return set(x.taps).isdisjoint(x.output.labels) and set(x.space).isdisjoint(x.kernel.labels)
