"""The normalizer that a zip may hold. Each kind is (x - shift) / scale."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netkiln.errors import FormatError
from netkiln.interop.dl4j.archive import Entry
from netkiln.interop.dl4j.configs import Unsupported
from netkiln.ir.graph import Array
from netkiln.layers.standardize import Standardize

Bounds: TypeAlias = tuple[float, ...]
"""The range of a min-max scaling. It is empty for standardizing."""

FLOOR = 1e-5
NO_STRATEGY, STANDARDIZE, MIN_MAX = range(3)
VGG_MEANS = (123.68, 116.779, 103.939)


class Scaling(NamedTuple):
    shift: Array
    scale: Array

    def layer(self) -> Standardize:
        return Standardize(self.shift.squeeze(), self.scale.squeeze())

    def inverse(self) -> Scaling:
        return Scaling(-self.shift / self.scale, 1 / self.scale)


class Normalizer(NamedTuple):
    """By the positions of the network's inputs and outputs."""

    inputs: Mapping[int, Scaling] = {}
    outputs: Mapping[int, Scaling] = {}
    is_partial: bool = False
    """Whether it may leave some inputs as they are."""


def read_normalizer(entry: Entry) -> Normalizer:
    if entry.left < 12 or entry.take(12) != b"\0\x0aNORMALIZER" or entry.number("i") != 1:
        raise Unsupported("a serialised Java object, which is never opened")
    kind = entry.string()
    if kind == "IMAGE_MIN_MAX":
        bounds, brightest = _bounds(entry), entry.number("d")
        return Normalizer({0: _scaling(np.array(0.0), np.array(brightest), bounds)})
    if kind == "IMAGE_VGG16":
        return Normalizer({0: Scaling(np.array(VGG_MEANS), np.array(1.0))})
    if kind == "MULTI_HYBRID":
        return _hybrid(entry)
    if kind.removeprefix("MULTI_") not in ("STANDARDIZE", "MIN_MAX"):
        raise Unsupported(entry.string()[:200] if kind == "CUSTOM" else kind[:40])
    has_labels = entry.number("?")
    counts = (entry.number("i"), entry.number("i")) if "MULTI" in kind else (1, 1)
    bounds = _bounds(entry) if "MIN_MAX" in kind else ()
    inputs, outputs = (
        {position: _scaling(*_statistics(entry), bounds) for position in range(count)}
        for count in (counts[0], counts[1] * has_labels)
    )
    return Normalizer(inputs, outputs)


def _hybrid(entry: Entry) -> Normalizer:
    """It holds statistics, usual strategies and exceptions, each for inputs and then outputs."""

    def table(read: Callable[[], Any]) -> dict[int, Any]:
        return {entry.number("i"): read() for _ in range(entry.number("i"))}

    def statistics() -> tuple[Array, Array]:
        entry.number("i")  # their kind, which the strategy tells as well
        return _statistics(entry)

    def strategy() -> Bounds | None:
        if (number := entry.number("i")) not in (NO_STRATEGY, STANDARDIZE, MIN_MAX):
            raise Unsupported(f"MULTI_HYBRID with the strategy number {number}")
        return _bounds(entry) if number == MIN_MAX else () if number == STANDARDIZE else None

    def scalings(
        found: Mapping[int, tuple[Array, Array]], usual: Bounds | None
    ) -> dict[int, Scaling]:
        own = table(strategy)
        chosen = {position: own.get(position, usual) for position in found}
        return {
            k: _scaling(*found[k], bounds) for k, bounds in chosen.items() if bounds is not None
        }

    inputs, outputs = table(statistics), table(statistics)
    for_inputs, for_outputs = strategy(), strategy()
    return Normalizer(scalings(inputs, for_inputs), scalings(outputs, for_outputs), is_partial=True)


def _bounds(entry: Entry) -> Bounds:
    low, high = entry.number("d"), entry.number("d")
    if not 0 < abs(high - low) < np.inf:
        raise FormatError(f"Its normalizer scales to the range from {low} to {high}.")
    return low, high


def _statistics(entry: Entry) -> tuple[Array, Array]:
    """The mean and the deviation, or the least and the greatest values."""
    first, second = (entry.array().reshape(-1) for _ in range(2))
    if first.size != second.size or not np.isfinite([first, second]).all():
        raise FormatError("The statistics of its normalizer are not finite, or not of one size.")
    return first.astype("float64"), second.astype("float64")


def _scaling(first: Array, second: Array, bounds: Bounds) -> Scaling:
    if not bounds:
        return Scaling(first, np.where(second == 0, FLOOR, second))
    scale = np.maximum(second - first, FLOOR) / (bounds[1] - bounds[0])
    return Scaling(first - bounds[0] * scale, scale)
