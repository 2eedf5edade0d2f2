"""The two forms in which a network gets each number: nearly as it is, and as its rank."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from netkiln.graph.graph import graph_of
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model, Sequential
from netkiln.ir.graph import Array
from netkiln.layers.merging import Concat
from netkiln.layers.shaping import Slice
from netkiln.layers.tabular import QuantileTransform

LINEAR_WITHIN = 3.0
"""In standard deviations."""
LEAST_SPREAD = 0.3
"""In those of the encoder, so that a column which seldom varies is not blown up."""
RANKED_ROWS = 100_000


def straightened(compact: Model, x: Array) -> Model:
    """An encoder's `compact`, which gave x, with numbers that stay linear further into their tails.

    Targets often follow a long tail in a line, and the ranks keep the bulk apart. Beyond the range
    of the training rows, a number stands still.
    """
    scale, numbers = compact.outputs.call.layer, []
    for (place, _, _, center, spread, gain), column in zip(scale.numbers, x.T):
        spreads = np.sinh(column.astype("float64") / gain)
        low, high = (float(center + spread * end) for end in (spreads.min(), spreads.max()))
        wider = spread * max(LINEAR_WITHIN * float(spreads.std()), LEAST_SPREAD)
        numbers.append((place, low, high, center, wider, LINEAR_WITHIN))
    (table,) = graph_of(compact).inputs.values()
    return Model(table, replace(scale, numbers=tuple(numbers))(table), seed=0)


def ranking(x: Array, ids: int) -> Model:
    """The model that puts the ranks of the numbers before the columns of x, which end in ids."""
    features, count = Input(C=x.shape[1]), x.shape[1] - ids
    if not count:
        return Sequential(features, Slice("C", 0, None))
    ranks = QuantileTransform.from_data(x[:: len(x) // RANKED_ROWS + 1, :count])
    return Model(features, Concat()(ranks(Slice("C", 0, count)(features)), features))
