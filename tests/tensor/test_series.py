import numpy as np
import pytest

import netkiln as nk
from netkiln.jit.queues import BatchedCalls


def noisy_total():
    total = nk.Weight(0.0)

    @nk.compile(x="N", seed=3)
    def step(x):
        nk.ops.check(x >= 0, "x is {x}", x=x)
        total.assign(0.5 * total + (x * nk.ops.uniform(x)).sum())

    return step, total


def test_a_series_leaves_what_the_same_calls_leave_one_by_one(rng):
    batches = [rng.random(size, "float32") for size in [6] * 150 + [7, 5] + [6] * 9]
    (plain, want), (step, got), series = noisy_total(), noisy_total(), BatchedCalls()
    for batch in batches:
        plain(batch)
        series.add(step, [batch])
    series.flush()
    assert (got.numpy(), step.calls) == (want.numpy(), plain.calls)


def test_a_failed_check_names_the_value_of_its_own_call():
    (step, _), series = noisy_total(), BatchedCalls()
    with pytest.raises(nk.DataError, match="x is -7"):
        for value in [*range(100), -7, 1, -8]:
            series.add(step, [np.full(6, value, "float32")])
        series.flush()
