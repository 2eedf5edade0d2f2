"""The normalizer that a zip may hold. Each kind is (x - shift) / scale."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from netkiln.errors import FormatError
from netkiln.formats.dl4j.archive import Entry
from netkiln.ir.graph import Array
from netkiln.layers.standardize import Standardize

FLOOR = 1e-5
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


def read_normalizer(entry: Entry) -> Normalizer:
    if entry.left < 12 or entry.take(12) != b"\0\x0aNORMALIZER" or entry.number("i") != 1:
        raise _unsupported("a serialised Java object, which is never opened")
    kind = entry.string()
    if kind == "IMAGE_MIN_MAX":
        low, high, brightest = (entry.number("d") for _ in range(3))
        return Normalizer({0: _onto(np.array(0.0), np.array(brightest), low, high)})
    if kind == "IMAGE_VGG16":
        return Normalizer({0: Scaling(np.array(VGG_MEANS), np.array(1.0))})
    if kind.removeprefix("MULTI_") not in ("STANDARDIZE", "MIN_MAX"):
        raise _unsupported(f"of the kind {kind[:40]}, which netkiln does not support")
    has_labels = entry.number("?")
    inputs, outputs = (entry.number("i"), entry.number("i")) if "MULTI" in kind else (1, 1)
    bounds = [entry.number("d"), entry.number("d")] if "MIN_MAX" in kind else []

    def scaling() -> Scaling:
        first, second = (entry.array().astype("float64").reshape(-1) for _ in range(2))
        if bounds:
            return _onto(first, np.maximum(second - first, FLOOR), *bounds)
        return Scaling(first, np.where(second == 0, FLOOR, second))

    return Normalizer(*({i: scaling() for i in range(n)} for n in (inputs, outputs * has_labels)))


def _onto(least: Array, span: Array, low: float, high: float) -> Scaling:
    scale = span / (high - low)
    return Scaling(least - low * scale, scale)


def _unsupported(what: str) -> FormatError:
    return FormatError(
        f"Its normalizer is {what}. Load the network alone with nk.dl4j.load(path, "
        "normalize=False), and scale the data yourself."
    )
