"""Tensors that layers hand out beside their results: the losses that they add, and their outputs.

A pass through a model takes those that were made in it from the trace. `scan` stacks the ones of
its cell, and no other loop or branch lets any out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from netkiln.engines.base import Cell
from netkiln.errors import UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import active, once_per_trace


class Tap(NamedTuple):
    name: str
    value: Tensor
    watcher: object = None
    """Who asked for this output. None marks a loss."""
    probe: Tensor | None = None
    """A tensor with the axes of an output, at which the gradient for that output arrives."""

    def changed(self, change: Callable[[Tensor], Tensor]) -> Tap:
        """The same with other names for its axes."""
        probe = None if self.probe is None else change(self.probe)
        return self._replace(value=change(self.value), probe=probe)


def tap_output(name: str, x: Tensor, watcher: object) -> Tensor:
    """Hand out x. Whatever goes on from the result, and nothing else, adds to its gradient."""
    trace, probe = active("A layer"), None
    if x.dtype in FLOATS and trace.in_scan:  # the stack of all steps is not what the loop reads
        probe = Tensor(build.zeros_like(x.node), x.axes)
        x = Tensor(build.apply("add", x.node, probe.node), x.axes, x.factors, x.zeroed)
    elif x.dtype in FLOATS:
        probe = x = on_own_node(x)
    trace.taps.append(Tap(name, x, watcher, probe))
    return x


def on_own_node(x: Tensor) -> Tensor:
    if x.dtype not in FLOATS:
        return x
    same = p.Broadcast(x.node.shape, tuple(range(x.node.rank)))
    return Tensor(same(x.node), x.axes, x.factors, x.zeroed)


def refuse_losses(taps: Iterable[Tap], where: str) -> None:
    for tap in taps:
        if tap.watcher is None:
            raise UsageError(
                f"The loss {tap.name!r} is added inside {where}, from which it cannot reach a "
                "trainer. Return it as a carry or a result, and add it outside."
            )


@once_per_trace
def probes() -> dict[Node, tuple[Node, tuple[int, ...]]]:
    """For the outputs that a user holds: each one's probe, and the places of that one's axes."""
    return {}


@once_per_trace
def dropped_losses() -> dict[Cell, str]:
    """The weights of the models that have run while nobody took their losses, and one's name."""
    return {}
