"""The front and the back of a layer that runs others in its `forward`, as `Model.cut` makes them.

Code cannot be entered or left halfway, so all of it is traced, and what no result needs is dropped.
"""

from __future__ import annotations

import glob
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from netkiln.data.axes import TensorType, checked_type
from netkiln.ir import build
from netkiln.module.layer import Hook, Layer, Scope, checked_layer, checked_name, context_of
from netkiln.module.store import WeightStore, joined
from netkiln.module.watching import Watcher, out_of_reach, output_names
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

    def _run(self, scope: Scope, hook: Hook, *inputs: Tensor) -> Any:
        context = context_of(scope)
        context.run.hooks.append(hook)
        try:
            return context.child(_UNNAMED, self.layer).apply(self.layer, *inputs)
        finally:
            context.run.hooks.pop()


@dataclass(frozen=True)
class Front(_Half):
    """What a sub-layer gives at its first use. Losses that are added after it do not count."""

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        trace, wanted = active("A layer"), joined(context_of(scope).path, self.path)
        watcher, start, seen = Watcher([glob.escape(wanted)]), len(trace.taps), []

        def hook(path: str, outputs: Any) -> Any:
            seen.extend([outputs] if path == wanted else [])
            return watcher(path, outputs)

        self._run(scope, hook, *inputs)
        made = trace.taps[start:]
        taps = watcher.taps(made)
        end = [x.watcher for x in made].index(watcher)
        trace.taps[start + end :] = [x for x in made[end:] if x.watcher not in (None, watcher)]
        return arranged(seen[0], [taps[name].value for name in output_names(wanted, seen[0])])


@dataclass(frozen=True)
class Back(_Half):
    """A layer that takes the `count` outputs of a sub-layer's first use as its first inputs.

    Its own inputs follow. If nothing else needs those, `unused` has the axes, shape and dtype of
    each instead.
    """

    count: int = 1
    unused: tuple[tuple[Any, ...], ...] = ()

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        trace, wanted = active("A layer"), joined(context_of(scope).path, self.path)
        given, body = list(inputs[: whole_number("count", self.count)]), trace.tensors
        own = inputs[self.count :] or [_zeros(TensorType(*x), given[0]) for x in self.unused]
        take_back = _mark(trace)

        def hook(path: str, outputs: Any) -> Any:
            if path != wanted or not given:
                return outputs
            if trace.tensors is not body:
                raise out_of_reach(self.path)
            if self.unused:
                take_back()
            parts = [given.pop(0).transpose(..., *x.axes) for x in members(outputs)]
            return arranged(outputs, parts)

        return self._run(scope, hook, *own)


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
