"""Networks for tables: ranks of numbers, their embedding, gated blocks, and the whole of those."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from netkiln import ops
from netkiln.data.arrays import clean
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.init import normal
from netkiln.ir.graph import Array
from netkiln.layers.common import as_float
from netkiln.layers.dense import Dense, dropped
from netkiln.layers.tables import EmbedCategories
from netkiln.module.layer import Layer, Preprocessor, Scope
from netkiln.support.arguments import Count, Probability, whole_number
from netkiln.tensor.core import Tensor

FEW_COLUMNS = 16
TIED = 1e-4
"""Edges that differ by a smaller share count as equal."""


@dataclass(frozen=True)
class QuantileTransform(Preprocessor):
    """The rank of each value in its column of C, from 0 to 1. `from_data` measures the edges.

    It is linear between the edges. Equal edges share their mean rank, and the ranks are then
    stretched, so that the least value has 0 and the greatest 1. A constant column gives 0.

    Args:
        edges: For each column, its quantiles at evenly spaced levels from 0 to 1.

    >>> layer = nk.QuantileTransform.from_data([[1], [10], [1000]], bins=2)
    >>> nk.Sequential(nk.Input(C=1), layer).predict([[-5], [10], [505]]).ravel().tolist()
    [0.0, 0.5, 0.75]
    """

    edges: Any

    def __post_init__(self) -> None:
        edges = clean(self.edges, "edges of QuantileTransform", "float64")
        if edges.ndim != 2 or edges.shape[1] < 2 or not edges.size:
            raise ShapeError(
                "QuantileTransform needs two or more edges for each column, but their shape is "
                f"{edges.shape}. QuantileTransform.from_data(x) measures them."
            )
        if not np.isfinite(edges).all() or (np.diff(edges) < 0).any():
            raise UsageError("The edges of QuantileTransform must be finite, and must not fall.")
        object.__setattr__(self, "edges", edges.tolist())
        super().__post_init__()

    @classmethod
    def from_data(cls, x: Any, bins: int = 64, *, name: str | None = None) -> Self:
        """The layer that spreads each column of x evenly from 0 to 1.

        Args:
            x, bins, name: Finite numbers (N, C), the number of intervals, and the layer's name.
        """
        values = clean(x, "The data of QuantileTransform", "float64")
        if values.ndim != 2 or not values.size or not np.isfinite(values).all():
            raise DataError(
                "The data of QuantileTransform must be rows of finite numbers. Its shape is "
                f"{values.shape}. nk.TableEncoder fills gaps."
            )
        levels = np.linspace(0, 1, whole_number("bins", bins) + 1)
        return cls(np.quantile(values, levels, axis=0, method="inverted_cdf").T, name=name)

    def __repr__(self) -> str:
        return super().__repr__() if np.size(self.edges) <= 16 else "QuantileTransform(...)"

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        x.index("C")
        ramps = np.array([_ramps(np.array(edges)) for edges in self.edges]).transpose(1, 2, 0)
        starts, slopes, heights = (ops.constant(values, "Bin C", x.dtype) for values in ramps)
        return (ops.clip((x - starts) * slopes, 0, 1) * heights).sum("Bin")


def _ramps(edges: Array) -> Array:
    """The start, slope and height of a ramp for each interval. That of an empty one is flat.

    The rank has no steps, as one engine's rounding would move a tied value across them.
    """
    is_wide = np.diff(edges) > TIED * np.minimum(abs(edges[1:]), np.ptp(edges)) + 1e-30
    groups = np.concatenate([[0], is_wide.cumsum()])
    ranks = np.bincount(groups, np.arange(len(edges))) / np.bincount(groups)
    ramps = np.zeros((3, len(is_wide)))
    ramps[:, is_wide] = (
        edges[:-1][is_wide],
        1 / np.diff(edges)[is_wide],
        np.diff(ranks) / (np.ptp(ranks) or 1),
    )
    return ramps


@dataclass(frozen=True)
class PiecewiseLinearEmbedding(Layer):
    """For each value from 0 to 1 along C, `units` learned functions that are linear in each bin.

    They start as straight lines through (0.5, 0), of the `slope` (C, units). Each bin adds a ramp
    of its own from `steps` (C, bins, units). `nk.QuantileTransform` gives such values.

    Args:
        units, bins: The number of functions of each column, and of bins, which are equally wide.

    >>> nk.PiecewiseLinearEmbedding(4)(nk.Input(C=10)).type
    float32(N, C=40)
    """

    units: Count
    bins: Count = 16

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, columns = as_float(scope, x), x.size("C")
        slope = scope.weight("slope", normal(0, 2), C=columns, Unit=self.units)
        steps = scope.weight("steps", 0, C=columns, Bin=self.bins, Unit=self.units)
        bins = ops.arange("Bin", self.bins).astype(x.dtype)
        # Ramps with a mean of zero do not move the level when they learn a shape.
        ramps = ops.clip(x * self.bins - bins, 0, 1) - (1 - (bins + 0.5) / self.bins)
        return ((x - 0.5) * slope + ops.dot(ramps, steps, "Bin")).merge(C="C Unit")


@dataclass(frozen=True)
class GatedBlock(Layer):
    """x + output(silu(gate(h)) * value(h)), with three dense layers as wide as C.

    h is x / sqrt(1 + mean(x^2)): small inputs keep their size, and large ones cannot blow the
    product up.

    Args:
        dropout: The rate of dropout on the product.

    >>> nk.GatedBlock(dropout=0.1)(nk.Input(C=64)).type
    float32(N, C=64)
    """

    dropout: Probability = 0.0

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, width = as_float(scope, x), x.size("C")

        def dense(name: str, x: Tensor, gain: float = 1, **options: Any) -> Tensor:
            layer = Dense(width, init=normal(0, gain * width**-0.5), flatten=False, **options)
            y: Tensor = scope.layer(name, layer)(x)
            return y

        h = x * (1 / ops.sqrt((x * x).mean("C") + 1))
        product = dense("gate", h, activation="silu") * dense("value", h, bias=False)
        return x + dense(
            "output", dropped(scope, product, "dropout", self.dropout), 0.5, bias=False
        )


@dataclass(frozen=True)
class TabularNetwork(Layer):
    """One member of `TabularClassifier`: embedded columns, a gain on each, then `GatedBlock`s.

    Along C it takes the ranks of the numbers, the scaled numbers, and then the ids of categories.
    A number's vector is the `PiecewiseLinearEmbedding` of its rank, plus itself times `slope`.

    Args:
        outputs: The size of C in the result, which starts at zero.
        counts: The number of ids in each column of categories.
        width, depth, dropout: The size and the number of the blocks, and their dropout.
        units, bins: The size of each column's vector, and the bins of a rank.

    >>> nk.TabularNetwork(3, counts=[5, 40])(nk.Input(C=2 * 7 + 2)).type
    float32(N, C=3)
    """

    outputs: Count
    counts: tuple[int, ...] = ()
    _: KW_ONLY
    width: Count = 64
    depth: Count = 2
    dropout: Probability = 0.0
    units: Count = 4
    bins: Count = 16

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, size = as_float(scope, x), x.size("C")
        count, is_odd = divmod(size - len(self.counts), 2)
        if count < 0 or is_odd:
            raise ShapeError(
                f"It takes as many ranks as numbers, then {len(self.counts)} ids, but got {x}."
            )
        vectors = []
        if count:
            ranks, numbers = (ops.slice(x, "C", start, start + count) for start in (0, count))
            curves = scope.layer("ranks", PiecewiseLinearEmbedding(self.units, self.bins))(ranks)
            lines = numbers * scope.weight("slope", normal(0, 0.5), C=count, Unit=self.units)
            vectors.append(curves + lines.merge(C="C Unit"))
        if self.counts:
            embedding = EmbedCategories(self.counts, units=self.units, one_hot=0)
            vectors.append(scope.layer("ids", embedding)(ops.slice(x, "C", 2 * count, size)))
        columns = count + len(self.counts)
        # Without this, one rate of Adam would move a wide table's first layer much further.
        narrowing = math.sqrt(min(FEW_COLUMNS / columns, 1))
        gains = scope.weight("gain", 1, C=columns).expand(Unit=self.units).merge(C="C Unit")
        start = normal(0, (min(columns, FEW_COLUMNS) * self.units) ** -0.5)
        h = ops.concat(vectors, "C") * (gains * narrowing)
        h = scope.layer("input", Dense(self.width, init=start, flatten=False))(h)
        for number in range(self.depth):
            h = scope.layer(f"block_{number}", GatedBlock(self.dropout))(h)
        # The vectors of ids start at zero, and by themselves would get no gradient through zeros.
        last = normal(0, 0 if count else self.width**-0.5)
        y: Tensor = scope.layer("output", Dense(self.outputs, init=last, flatten=False))(h)
        return y
