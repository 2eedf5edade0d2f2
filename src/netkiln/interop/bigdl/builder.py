"""The graph of layers that grows as modules are applied to nodes.

Every node has its axes in BigDL's order. A rule that needs names for them asks for `named`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from netkiln.data.axes import BATCH
from netkiln.errors import FormatError
from netkiln.interop.bigdl.layers import Penalized, Rename, Strengths
from netkiln.interop.bigdl.modules import WRAPPER, Module
from netkiln.ir.graph import Array
from netkiln.module.composite import claim
from netkiln.module.layer import Layer, Node
from netkiln.ops.operands import blaming

Activity: TypeAlias = "Node | list[Activity]"
"""A tensor, or a table of activities."""
Rule: TypeAlias = Callable[["Builder", Module, Any], Activity]

USUAL_AXES = ("", "N", "N C", "N T C", "N C H W", "N C D H W", "N T C D H W")


def usual_axes(rank: int, channels_last: bool) -> str:
    if not 0 < rank < len(USUAL_AXES):
        raise FormatError(f"It needs a tensor of {rank} axes, but 1 to 6 are supported.")
    return "N H W C" if rank == 4 and channels_last else USUAL_AXES[rank]


class Builder:
    def __init__(self, root: Module, rules: Mapping[str, Rule]) -> None:
        self.weights: dict[str, Array] = {}
        self.frozen: list[str] = []
        self.channels_last = any(module.channels_last for module in root.walk())
        self._rules, self._names = rules, set[str]()
        self._shared: dict[Hashable, Layer] = {}
        self._open: list[Module] = []

    def apply(self, module: Module, x: Activity) -> Any:
        self._open.append(module)
        with blaming(repr(module)):
            y = self._rules[module.kind](self, module, x)
        self._open.pop()
        return y

    def add(self, layer: Layer, *inputs: Activity, **weights: Array) -> Node:
        """The layer that does the work of the current module, and is named after it."""
        strengths = {name: (self._open[-1].strengths(name),) for name in weights}
        return self.add_penalized(layer, inputs, weights, strengths)

    def add_penalized(
        self,
        layer: Layer,
        inputs: Sequence[Activity],
        weights: Mapping[str, Array],
        strengths: Mapping[str, Strengths],
    ) -> Node:
        """The same, with penalties from elsewhere. Each module that shares weights adds its own."""
        module = self._open[-1]
        key = layer, (weights and module.places()) or object()
        if key not in self._shared:
            wrapper = self._wrapper()
            is_minor = wrapper and not weights and wrapper.places()
            stem = (wrapper or module).name + (f"_{module.kind}" if is_minor else "")
            self._shared[key] = replace(layer, name=claim(stem, self._names))
            self.weights |= {f"{self._shared[key].name}.{k}": x for k, x in weights.items()}
        if not all(x.get("trainable", default=True) for x in self._open):
            self.frozen += (f"{self._shared[key].name}.{k}" for k in weights)
        layer, acting = self._shared[key], [x for x in strengths.items() if any(map(any, x[1]))]
        return self.aid(Penalized(layer, tuple(acting)) if acting else layer, *inputs)

    def aid(self, layer: Layer, *inputs: Activity) -> Node:
        """A layer that is no module of the file."""
        node: Node = layer(list(map(tensor, inputs)))
        return node

    def named(self, x: Activity, axes: str) -> Node:
        node = tensor(x)
        if len(node.type.axes) != len(axes.split()):
            raise FormatError(
                f"It takes a batch with the axes ({', '.join(axes.split())}), not {node.type}."
            )
        return node if " ".join(node.type.axes) == axes else self.aid(Rename(axes), node)

    def usual_axes(self, rank: int) -> str:
        return usual_axes(rank, self.channels_last)

    def _wrapper(self) -> Module | None:
        """The Keras-style layer that users know the current module by."""
        layers = (x for x in self._open if x.java_name not in ("Sequential", "Model"))
        return next(
            (x for x in layers if x.kind == WRAPPER and ".models." not in x.message.type), None
        )


def tensor(x: Activity) -> Node:
    if isinstance(x, list):
        raise FormatError(f"It takes one tensor, but gets a table of {len(x)}.")
    return x


def table(x: Activity, count: int | None = None) -> list[Activity]:
    if not isinstance(x, list) or not x or count not in (None, len(x)):
        found = f"a table of {len(x)}" if isinstance(x, list) else "one tensor"
        raise FormatError(f"It takes a table of {count or 'several'} inputs, but gets {found}.")
    return x


def place(number: int, count: int) -> int:
    """From BigDL's count, which starts at 1 or at -1 for the last, to one from 0."""
    if not 0 < abs(number) <= count:
        raise FormatError(f"It asks for number {number} of {count}, counted from 1.")
    return number - 1 if number > 0 else count + number


def axis_at(x: Activity, dimension: int, example_rank: int = 0) -> str:
    """The name of a dimension. If `example_rank` leaves out the batch, so does the count."""
    axes = tensor(x).type.axes
    is_shifted = dimension > 0 and 0 < example_rank == len(axes) - 1
    axis = axes[place(dimension + is_shifted, len(axes))]
    if axis == BATCH:
        raise FormatError(
            f"It works along the batch axis of {tensor(x).type}, so it was made for single "
            "examples, and would mix those of a batch."
        )
    return axis
