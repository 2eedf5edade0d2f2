"""Which values of a float32 model stay float64, as large ids or ahead of a large offset."""

from __future__ import annotations

from collections.abc import Sequence

from netkiln.layers import dropout, global_pools, merging, time
from netkiln.layers.embedding import Embedding
from netkiln.layers.standardize import Standardize
from netkiln.layers.values import Rescale
from netkiln.module.composite import Compose
from netkiln.module.layer import (
    Call,
    Layer,
    Node,
    Preprocessor,
    own_store,
    unwrapped,
)

_WITHOUT_WEIGHTS = {module.__name__ for module in (dropout, global_pools, merging, time)}
_EXACT_IDS = 2**24


def wide_uses(calls: Sequence[Call]) -> set[tuple[Call, Node]]:
    """Each call that must get one of its inputs unrounded, with that input."""
    uses: set[tuple[Call, Node]] = set()
    awaited: set[Call | None] = set()
    for call in reversed(calls):
        for place, node in enumerate(call.inputs):
            if _needs_digits(call.layer, place, call in awaited):
                uses.add((call, node))
                awaited.add(node.call)
    return uses


def _needs_digits(layer: Layer, place: int, is_awaited: bool) -> bool:
    """`is_awaited` says that a later layer needs the digits of its result."""
    layer = unwrapped(layer)
    if isinstance(layer, Standardize | Rescale) and layer._has_large_offset:
        return True
    if isinstance(layer, Embedding):
        return layer.count > _EXACT_IDS
    if isinstance(layer, Compose):
        for part in layer.layers[:0:-1]:
            is_awaited = _needs_digits(part, 0, is_awaited)
        return _needs_digits(layer.layers[0], place, is_awaited) if layer.layers else is_awaited
    if own_store(layer):
        return bool(layer._ports[place].is_wide)  # type: ignore[attr-defined]
    return is_awaited and (
        isinstance(layer, Preprocessor) or type(layer).__module__ in _WITHOUT_WEIGHTS
    )
