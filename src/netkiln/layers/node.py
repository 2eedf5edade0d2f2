"""The graph that calling layers builds, before a model gives it weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from netkiln.tensor.types import TensorType

if TYPE_CHECKING:
    from netkiln.layers.base import Layer

_serials = itertools.count()


class Node:
    """A place in a graph: an input, or an output of a layer. `type` has its axes and sizes."""

    def __init__(self, type: TensorType, call: Call | None = None, index: int = 0) -> None:
        self.type, self.call, self.index = type, call, index

    def __repr__(self) -> str:
        return f"Node({self.type})"


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a layer. Inputs exist before it, so `serial` is an order to run calls in."""

    layer: Layer
    inputs: tuple[Node, ...]
    serial: int = field(default_factory=lambda: next(_serials))


def leaves(outputs: Any) -> list[Any]:
    """The parts of one value, a tuple or list of them, or a dict of them."""
    if isinstance(outputs, Mapping):
        return list(outputs.values())
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def arranged(like: Any, parts: Sequence[Any]) -> Any:
    """The inverse of `leaves`."""
    if isinstance(like, Mapping):
        return dict(zip(like, parts))
    if isinstance(like, list | tuple):
        return list(parts) if isinstance(like, list) else tuple(parts)
    return parts[0]


def map_leaves(function: Callable[[Any], Any], outputs: Any) -> Any:
    return arranged(outputs, [function(x) for x in leaves(outputs)])
