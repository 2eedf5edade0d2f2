"""From the cells of a table to features: scaled numbers, cycles of dates, and categories."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.layers.common import as_float
from netkiln.layers.values import MAX_SHOWN
from netkiln.module.layer import Layer, Preprocessor, Scope
from netkiln.module.tables import set_sparse
from netkiln.support.arguments import Count, whole_number
from netkiln.tensor.core import Tensor

SPARSE_FROM = 1024
"""A table of so many rows is trained sparsely, or a step's time would grow with the data."""


@dataclass(frozen=True)
class ScaleColumns(Preprocessor):
    """Bounded features of a table's cells, along C and in the order of the arguments.

    `nk.TableEncoder` measures these. Each entry starts with the place of its column.

    Args:
        numbers: (place, low, high, center, spread, gain) gives gain * asinh((x - center) / spread),
            with x clipped to low..high, and 0 for NaN.
        cycles: (place, period, shift) gives cos(2 pi (x / period - shift)), and 0 for NaN.
        gaps: Each place gives 1 for NaN, and else 0.
        ids: Each place gives its column as it is.

    >>> layer = nk.ScaleColumns(numbers=[(0, -9, 9, 0, 1, 1)], gaps=[0])
    >>> nk.Sequential(nk.Input(C=1), layer).predict([[np.nan], [np.inf]]).round(1)
    array([[0. , 1. ],
           [2.9, 0. ]], dtype=float32)
    """

    numbers: tuple[tuple[float, ...], ...] = ()
    cycles: tuple[tuple[float, ...], ...] = ()
    gaps: tuple[int, ...] = ()
    ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting, size in (("numbers", 6), ("cycles", 3)):
            if any(np.shape(x) != (size,) for x in getattr(self, setting)):
                raise UsageError(f"Each of the {setting} of ScaleColumns has {size} values.")
        if not (self.numbers or self.cycles or self.gaps or self.ids):
            raise UsageError("ScaleColumns needs at least one feature.")

    def __repr__(self) -> str:
        is_short = len(self.numbers + self.cycles + self.gaps + self.ids) <= MAX_SHOWN
        return super().__repr__() if is_short else "ScaleColumns(...)"

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, parts = x.astype("float64"), []  # offsets and dates are rounded only once they are small
        if self.numbers:
            cells, (low, high, center, spread, gain) = _entries(x, self.numbers)
            cells = ops.minimum(ops.maximum(ops.where(~ops.isnan(cells), cells, center), low), high)
            parts.append(_asinh(((cells - center) / spread).astype(scope.dtype)))
            parts[-1] = parts[-1] * gain.astype(scope.dtype)
        if self.cycles:
            cells, (period, shift) = _entries(x, self.cycles)
            turns = ops.where(ops.isfinite(cells), cells, 0) / period - shift
            wave = ops.cos(2 * math.pi * (turns - ops.floor(turns)).astype(scope.dtype))
            parts.append(ops.where(ops.isfinite(cells), wave, 0))
        if self.gaps:
            parts.append(ops.isnan(_columns(x, self.gaps)).astype(scope.dtype))
        if self.ids:
            parts.append(_columns(x, self.ids).astype(scope.dtype))
        return ops.concat(parts, "C")


@dataclass(frozen=True)
class EmbedCategories(Layer):
    """Replace the ids in the last columns of C by vectors, and keep the columns before them.

    The one-hot vectors come first, in which id 0 is all zeros. The other columns share a `table`,
    which starts at zero, so an id that was never trained on says nothing.

    Args:
        counts: The number of ids in each of those columns.
        units: The size of a learned vector.
        one_hot: A column with up to so many ids besides 0 is one-hot.

    >>> layer = nk.EmbedCategories([3, 500], units=2)
    >>> nk.Sequential(nk.Input(C=3), layer).predict([0.5, 2, 417]).tolist()
    [0.5, 0.0, 1.0, 0.0, 0.0]
    """

    counts: tuple[int, ...]
    _: KW_ONLY
    units: Count = 8
    one_hot: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("one_hot of EmbedCategories", self.one_hot, 0)
        for count in self.counts:
            whole_number("A count of EmbedCategories", count, 2)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, first = as_float(scope, x), x.size("C") - len(self.counts)
        if first < 0:
            raise ShapeError(f"It needs {len(self.counts)} columns of ids, but got {x}.")
        if not self.counts:
            return x
        counts = dict(enumerate(self.counts, first))
        ids, ends = _columns(x, tuple(counts)), ops.constant(self.counts, "C", x.dtype)
        holds = (ids >= 0) & (ids < ends) & (ids == ops.floor(ids))
        ops.check(holds, "An id must be a whole number below its count, but is {id}.", id=ids)
        parts = [ops.slice(x, "C", 0, first)] if first else []
        small = {place: count for place, count in counts.items() if count <= self.one_hot + 1}
        if slots := [(place, id) for place, count in small.items() for id in range(1, count)]:
            cells, (wanted,) = _entries(x, tuple(slots))
            parts.append((cells == wanted).astype(x.dtype))
        if large := {place: count for place, count in counts.items() if place not in small}:
            *starts, total = np.cumsum([0, *large.values()]).tolist()
            rows = _columns(x, tuple(large)).astype("int32") + ops.constant(starts, "C", "int32")
            table = scope.weight("table", 0, Vocabulary=total, Unit=self.units)
            set_sparse(table, total >= SPARSE_FROM)
            parts.append(ops.take(table, rows, "Vocabulary").merge(C="C Unit"))
        return ops.concat(parts, "C")


def _entries(x: Tensor, entries: tuple[tuple[float, ...], ...]) -> tuple[Tensor, list[Tensor]]:
    """The column of each entry, and each further value of the entries along C."""
    places, *others = zip(*entries)
    return _columns(x, places), [ops.constant(values, "C", x.dtype) for values in others]


def _columns(x: Tensor, places: tuple[int, ...]) -> Tensor:
    if not 0 <= min(places) <= max(places) < x.size("C"):
        raise ShapeError(f"It reads the columns {min(places)} to {max(places)}, but got {x}.")
    if places == tuple(range(start := int(places[0]), start + len(places))):
        return ops.slice(x, "C", start, start + len(places))
    taken = ops.take(x, ops.constant(places, "Place", "int32"), "C")
    return taken.rename(Place="C").transpose(*x.axes)


def _asinh(x: Tensor) -> Tensor:
    side = ops.where(x < 0, ops.full_like(x, -1), 1)  # `sign` would leave no slope at zero
    return side * ops.log(side * x + ops.sqrt(x * x + 1))
