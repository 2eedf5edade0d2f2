import numpy as np
import pytest

import netkiln as nk

SHAPE, FAN_IN, FAN_OUT = (3, 3, 40, 100), 360, 900


@pytest.mark.parametrize(
    ("init", "mean", "variance", "is_uniform"),
    [
        (nk.init.glorot_uniform(), 0, 2 / (FAN_IN + FAN_OUT), True),
        (nk.init.glorot_normal(gain=2), 0, 8 / (FAN_IN + FAN_OUT), False),
        (nk.init.he_uniform(), 0, 2 / FAN_IN, True),
        (nk.init.he_normal(), 0, 2 / FAN_IN, False),
        (nk.init.uniform(1, 4), 2.5, 0.75, True),
        (nk.init.normal(-1, 0.5), -1, 0.25, False),
    ],
    ids=repr,
)
def test_distribution(rng, init, mean, variance, is_uniform):
    standard = (init(rng, SHAPE) - mean) / variance**0.5
    assert standard.shape == SHAPE
    assert (standard.mean(), standard.var()) == pytest.approx((0, 1), abs=0.03)
    assert (np.abs(standard).max() <= 3**0.5) == is_uniform


@pytest.mark.parametrize("shape", [(7, 3), (3, 7), (2, 2, 3, 5)])
def test_orthogonal(rng, shape):
    matrix = nk.init.orthogonal(2)(rng, shape).reshape(-1, shape[-1])
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2)


def test_kernels_start_glorot_uniform_and_biases_at_zero_unless_told_otherwise():
    ramp = nk.Dense(2, init=lambda rng, shape: np.arange(200).reshape(shape), bias_init=0.5)
    weights = nk.Sequential(nk.Input(C=50), nk.Dense(100), ramp, seed=0).weights
    assert np.abs(weights["dense.kernel"]).max() == pytest.approx((6 / 150) ** 0.5, rel=0.01)
    assert not weights["dense.bias"].any()
    assert weights["dense_1.kernel"][3].tolist() == [6, 7]
    assert weights["dense_1.bias"].tolist() == [0.5, 0.5]


def test_bad_initializers_are_refused():
    with pytest.raises(nk.UsageError, match=r"high of init\.uniform"):
        nk.init.uniform(1, -1)
    with pytest.raises(nk.UsageError, match=r"Write he_normal\("):
        nk.Dense(2, init=nk.init.he_normal)
    with pytest.raises(nk.ShapeError, match=r"'dense\.kernel' has the shape \(3, 2\)"):
        nk.Sequential(nk.Input(C=3), nk.Dense(2, init=lambda rng, shape: np.ones(2)))
