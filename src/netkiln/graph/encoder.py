"""`TableEncoder`: a model from a raw table to features, measured on the training rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from netkiln.data import profiles
from netkiln.data.cells import DATE, NUMBER, ZONED_DATE, Cells
from netkiln.data.frames import as_python
from netkiln.data.mixed import CATEGORY, KINDS, UNUSED, by_place
from netkiln.data.profiles import Profile, profile
from netkiln.data.tables import Record
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.graph.graph import graph_of
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.layers.shaping import Slice
from netkiln.layers.tables import EmbedCategories, ScaleColumns
from netkiln.support.arguments import listing
from netkiln.support.warning import warn

DAY = 86400.0
PERIODS = DAY, 7 * DAY, 365.2425 * DAY
LINEAR_WITHIN = 3
"""In median distances from the median. Further out, the scale turns logarithmic."""
FARTHEST = 1000
"""In those spreads: where even a training value is clipped."""
MOST_GAIN = 3.0
"""A column that seldom varies is not blown up to a deviation of 1."""
_WHAT = "The table"


class TableEncoder(Model):
    """A model from a raw data frame to features (N, C), which it learns from the training rows.

    Numbers are scaled robustly, gaps are flagged, dates give their cycles, and categories become
    one-hot or learned vectors. Ids and free text are left out, with a warning.

    Args:
        data: The training rows, without their targets: a frame, a dict of columns or an array.
        kinds: For some columns, what they are: "number", "category", "date", "zoned date",
            "duration" or "unused". The others are told by their values.
        dtype, name: As for any model.
        **sizes: Axes before the columns, as for `Input`. With `T=48` it takes windows of 48 rows.

    >>> flats = {"city": ["Oslo", "Lima", "Oslo", "Lima"], "rooms": [2, None, 3, 1]}
    >>> model = nk.Sequential(nk.TableEncoder(flats), nk.Dense(1))
    >>> model.predict({"city": ["Pune"], "rooms": [4]}).shape
    (1, 1)
    """

    left_out: dict[Any, str]
    """The columns that it does not read, each with the reason."""

    def __init__(
        self,
        data: Any,
        *,
        kinds: Mapping[Any, str] | None = None,
        dtype: Any = None,
        name: str | None = None,
        **sizes: Any,
    ) -> None:
        columns, gaps, left_out, scale, counts = _measured(data, {} if kinds is None else kinds)
        x = Input(columns=columns, missing=gaps or None, **sizes)
        super().__init__(
            x, EmbedCategories(tuple(counts))(scale(x)), seed=0, dtype=dtype, name=name
        )
        self.left_out = left_out
        if notable := [f"{k!r} ({x})" for k, x in left_out.items() if x != profiles.CONSTANT]:
            warn(
                f"These columns are left out: {_first_ten(notable)}. To keep one, or to "
                'drop it silently, name it in kinds= as a "number", a "category" or "unused".'
            )

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of ids of each column of categories. Id 0 is any rare or unknown value."""
        return tuple(self.outputs.call.layer.counts)

    @property
    def compact(self) -> Model:
        """The model before `nk.EmbedCategories(counts)`: the scaled numbers, then the ids."""
        return self.cut("scale_columns")

    @property
    def parts(self) -> Model:
        """The same apart, as a dict of "numbers" and "ids". One without a column is absent."""
        (both,) = self.outputs.call.inputs
        size = both.type.sizes["C"]
        spans = {"numbers": (0, size - len(self.counts)), "ids": (size - len(self.counts), size)}
        outputs = {key: Slice("C", a, b)(both) for key, (a, b) in spans.items() if a < b}
        return Model(dict(graph_of(self).inputs), outputs, seed=0, dtype=self.dtype)


def _measured(
    data: Any, kinds: Mapping[Any, str]
) -> tuple[dict[Any, Any], dict[Any, Any], dict[Any, str], ScaleColumns, list[int]]:
    """The `columns` and `missing` of the input, what is left out, the layer, and the counts."""
    columns, words, left_out = dict[Any, Any](), dict[Any, Any](), dict[Any, str]()
    numbers, cycles, gaps, counts, misread = [], list[Any](), [], {}, []
    for place, (name, found) in enumerate(_profiles(data, kinds)):
        columns[name] = found.categories or found.kind
        if found.reason:
            left_out[name] = found.reason
        if found.misread:
            misread.append(f"{name!r} ({found.misread!r})")
        if found.gaps:
            words[name] = found.gaps
        if found.kind == CATEGORY:
            counts[place] = len(found.categories) + 1
        elif found.kind != UNUSED and found.numbers is not None:
            finite = found.numbers[np.isfinite(found.numbers)]
            numbers.append((place, *_scale(finite)))
            if np.isnan(found.numbers).any():
                gaps.append(place)
            if found.kind in (DATE, ZONED_DATE):
                cycles += [(place, *x) for x in _cycles(finite)]
    if misread:
        warn(
            "These columns have numbers or dates in a format that is read as mere words: "
            f"{_first_ten(misread)}. Convert them, as with pandas.to_numeric or to_datetime, or "
            'name them in kinds= as a "category" or "unused".'
        )
    if not numbers and not counts:
        reasons = "; ".join(f"{name!r}: {x}" for name, x in list(left_out.items())[:5])
        raise DataError(f"{_WHAT} has no column to learn from. {reasons}")
    scale = ScaleColumns(tuple(numbers), tuple(cycles), tuple(gaps), tuple(counts))
    return columns, words, left_out, scale, list(counts.values())


def _first_ten(texts: list[str]) -> str:
    return ", ".join(texts[:10]) + (f" and {len(texts) - 10} more" if texts[10:] else "")


def _profiles(data: Any, kinds: Mapping[Any, str]) -> Iterator[tuple[Any, Profile]]:
    """One column at a time, so that the table is never copied whole."""
    parts, record = by_place(data, _WHAT), Record.of(data, ())
    names = list(map(as_python, record.names if record else range(len(parts))))
    if strange := [name for name in names if not isinstance(name, str | int | float)]:
        raise UsageError(
            f"A column is named by a string or a number, not {strange[0]!r}. Rename it."
        )
    if not isinstance(kinds, Mapping):
        raise UsageError(f'kinds is a dict, such as {{"zip": "category"}}, not {kinds!r}.')
    if strange := [name for name in kinds if name not in names]:
        raise UsageError(f"kinds names {listing(strange)}, but the columns are {listing(names)}.")
    if strange := [kind for kind in kinds.values() if kind not in (CATEGORY, *KINDS)]:
        raise UsageError(f"The kinds are {listing((CATEGORY, *KINDS))}, not {strange[0]!r}.")
    copied = profiles.copied_ids(_columns(names, parts), kinds)
    for name, cells in _columns(names, parts):
        found = copied.get(name) or profile(name, cells, kinds.get(name))
        if found.reason == profiles.ROW_NUMBERS and len(names) == 1:  # then it is meant
            found = Profile(NUMBER, numbers=found.numbers)
        yield name, found


def _columns(names: list[Any], parts: list[Any]) -> Iterator[tuple[Any, Cells]]:
    for name, column in zip(names, parts):
        what = f"{_WHAT}, in column {name!r},"
        if isinstance(column, str) or not hasattr(column, "__len__"):
            raise ShapeError(
                f"{_WHAT} must have rows and columns, but is just one of them. Pass a frame."
            )
        if not len(column):
            raise DataError(f"{what} has no rows. Pass the training rows.")
        if len(column) != len(parts[0]):
            raise ShapeError(f"{what} has {len(column)} values, but {names[0]!r} {len(parts[0])}.")
        yield name, Cells(column, what)


def _scale(values: Array) -> tuple[float, ...]:
    """The bounds, center, spread and gain of finite numbers, as `ScaleColumns` takes them."""
    values = np.clip(values, -1e300, 1e300) if len(values) else np.zeros(1)
    center = float(np.median(values))
    distances = abs(values[values != center] - center)  # of many columns, most values are 0
    spread = LINEAR_WITHIN * (float(np.median(distances)) if len(distances) else 1.0)
    room = max(float(np.ptp(values)), spread / LINEAR_WITHIN) / 2
    low = max(float(values.min()) - room, center - FARTHEST * spread)
    high = min(float(values.max()) + room, center + FARTHEST * spread)
    deviation = float(np.arcsinh((values.clip(low, high) - center) / spread).std())
    return low, high, center, spread, 1 / max(deviation, 1 / MOST_GAIN)


def _cycles(seconds: Array) -> Iterator[tuple[float, float]]:
    """Two harmonics of each period that the dates span, and within which they vary."""
    for period in PERIODS if len(seconds) else ():
        if np.ptp(seconds) >= 0.9 * period and np.ptp(seconds % period):
            yield from ((period / harmonic, shift) for harmonic in (1, 2) for shift in (0.0, 0.25))
