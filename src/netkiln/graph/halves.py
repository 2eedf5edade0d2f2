"""The front and the back of a layer that runs others in its `forward`, as `Model.cut` makes them.

Code cannot be entered or left halfway, so all of it is traced, and what no result needs is dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from netkiln.data.axes import TensorType, checked_type
from netkiln.errors import UsageError
from netkiln.ir import build
from netkiln.module.layer import Hook, Layer, Scope, checked_layer, checked_name, context_of
from netkiln.module.store import WeightStore, joined
from netkiln.module.watching import Watcher, out_of_reach
from netkiln.support.arguments import whole_number
from netkiln.support.trees import arranged, members
from netkiln.tensor.core import Tensor, masked_by
from netkiln.tensor.trace import Trace, active

__all__ = ["Back", "Front"]

_UNNAMED = 0
"""The key of the whole layer, whose weights so keep their names."""


@dataclass(frozen=True)
class _Half(Layer):
    layer: Layer
    path: str
    """The name of a sub-layer within it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_layer(self.layer)
        checked_name(self.path)

    def store_around(self, whole: WeightStore) -> WeightStore:
        return WeightStore(self, whole.dtype, children={_UNNAMED: whole}, sealed=True)

    def _run(self, scope: Scope, at_path: Hook, *inputs: Tensor) -> tuple[Any, Any]:
        """The whole layer's outputs, and the sub-layer's first. The hook sees only that one."""
        context, seen = context_of(scope), []

        def hook(path: str, outputs: Any) -> Any:
            if path != joined(context.path, self.path):
                return outputs
            seen.append(outputs)
            return at_path(path, outputs)

        context.run.hooks.append(hook)
        try:
            outputs = context.child(_UNNAMED, self.layer).apply(self.layer, *inputs)
        finally:
            context.run.hooks.pop()
        if not seen:
            raise UsageError(
                f"Its sub-layer {self.path!r} does not run in every mode, so a model cannot be cut "
                "there. Name the layer that runs it."
            )
        return outputs, seen[0]


@dataclass(frozen=True)
class Front(_Half):
    """What a sub-layer gives at its first use. Losses that are added after it do not count."""

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        trace, watcher = active("A layer"), Watcher(["*"])
        start = len(trace.taps)
        _, first = self._run(scope, watcher, *inputs)
        made = trace.taps[start:]
        taps = list(watcher.taps(made).values())
        end = [x.watcher for x in made].index(watcher)
        trace.taps[start + end :] = [x for x in made[end:] if x.watcher not in (None, watcher)]
        return arranged(first, [x.value for x in taps[: len(members(first))]])


@dataclass(frozen=True)
class Back(_Half):
    """A layer that takes the `count` outputs of a sub-layer's first use as its first inputs.

    Its own inputs follow. If nothing else needs those, `unused` has the axes, shape and dtype of
    each instead.
    """

    count: int = 1
    unused: tuple[tuple[Any, ...], ...] = field(default=(), repr=False)

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        trace = active("A layer")
        given, body = list(inputs[: whole_number("count", self.count)]), trace.tensors
        own = inputs[self.count :] or [_zeros(TensorType(*x), given[0]) for x in self.unused]
        take_back = _mark(trace)

        def replace(path: str, outputs: Any) -> Any:
            if not given:
                return outputs
            if trace.tensors is not body:
                raise out_of_reach(path)
            if self.unused:
                take_back()
            parts = [given.pop(0).transpose(..., *x.axes) for x in members(outputs)]
            return arranged(outputs, parts)

        return self._run(scope, replace, *own)[0]


def _zeros(type: TensorType, like: Tensor) -> Tensor:
    """With the sizes of `like` where they vary, and as much of its mask as fits."""
    type = checked_type(type)
    shape = tuple(size or like.node.shape[like.index(axis)] for axis, size in type.sizes.items())
    zeros = Tensor(build.full(shape, 0, type.dtype), type.axes)
    return masked_by(zeros, [x for x in like.factors if x.extents.items() <= zeros.extents.items()])


def _mark(trace: Trace) -> Callable[[], None]:
    """A function that takes back the writes, checks, losses and prints from now on."""
    lists: list[list[Any]] = [trace.checks, trace.taps, trace.printouts]
    lengths, versions = list(map(len, lists)), {k: len(x) for k, x in trace.versions.items()}

    def take_back() -> None:
        for items, length in zip(lists, lengths):
            del items[length:]
        for cell, values in trace.versions.items():
            del values[versions.get(cell, 1) :]

    return take_back
