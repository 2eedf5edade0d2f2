"""Counts and positions beyond 32 bits, on tensors that are never stored."""

import numpy as np
import pytest
from tensor_oracles import close, compiled

import netkiln as nk
from netkiln import ops
from netkiln.ops.random import wraps

ROWS = 47_000
"""Its square is just above 2**31."""


@pytest.fixture(autouse=True)
def native():
    with nk.settings(engine="native"):
        yield


def test_a_mean_over_more_pairs_than_int32_counts():
    def function(x):
        distances = abs(x - x.rename(N="M"))
        return distances.mean(), distances.count()

    mean, count = compiled(function, "N")(np.linspace(0, 1, ROWS, dtype="float32"))
    assert count == ROWS**2
    close(mean, (ROWS + 1) / (3 * ROWS), 1e-5)


def test_masked_counts_and_sums_of_bools():
    def function(x):
        pairs = x + x.rename(N="M")
        return pairs.count(), (ops.unmask(x) >= -ops.unmask(x).rename(N="M")).sum()

    x = nk.Masked(np.ones(ROWS, "float32"), np.arange(ROWS) > 0)
    assert compiled(function, "N")(x) == ((ROWS - 1) ** 2, ROWS**2)


def test_positions_are_as_wide_as_in_numpy():
    def function(x):
        return ops.positions(x, "N") ** 2, ops.arange("K", 3) << 40, x.argmax("N") * ROWS

    squares, shifted, best = compiled(function, "N")(np.arange(ROWS, dtype="float32"))
    assert (squares[-1], shifted[-1], best) == ((ROWS - 1) ** 2, 2**41, (ROWS - 1) * ROWS)


def test_the_key_of_random_draws_changes_when_their_counter_wraps():
    step = compiled(lambda x: wraps({"N": x.extents["N"], "K": 2**30}), "N")
    assert step(np.zeros(9)).tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2]
