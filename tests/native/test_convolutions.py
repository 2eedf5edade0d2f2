"""Convolutions that do less work give what the plain sums give."""

import numpy as np
import pytest

import netkiln as nk

ops = nk.ops


def block(x, w, b):
    y = ops.relu(ops.dot(ops.windows(x, {"H": 3, "W": 3}), w, "KH KW C") + b)
    pooled = ops.windows(y, {"H": 2, "W": 2}, stride=2).max("KH KW")
    return pooled, *nk.grad(ops.sin(pooled).sum(), [w, b])


def convolution(x, w):
    return ops.dot(ops.windows(x, {"H": 3, "W": 3}), w, "KH KW C")


AXES = {"x": "N H W C", "w": "KH KW C O"}


def drawn(batch, side, channels, filters):
    random = np.random.default_rng(0)
    shapes = (batch, side, side, channels), (3, 3, channels, filters), (filters,)
    x, w, b = (random.standard_normal(shape, "float32") for shape in shapes)
    return x, w / np.float32(3 * channels**0.5), b


def assert_agrees(step, arguments, share):
    with nk.settings(engine="numpy"):
        expected = step(*(x.astype(float) for x in arguments))
    for found, wanted in zip(step(*arguments), expected):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=share * abs(wanted).max())


@pytest.mark.parametrize(("channels", "sign"), [(1, "where"), (3, "where"), (16, "lookup")])
def test_a_first_layer_with_pooling_stores_nothing_of_full_size(channels, sign):
    step, arguments = nk.compile(**AXES, b="O")(block), drawn(16, 26, channels, 32)
    explained = step.explain(*arguments)
    assert explained.workspace_bytes < 16 * 24 * 24 * 32 * 4
    assert any(f"{sign} multiply)" in x.work for x in explained.kernels)
    assert_agrees(step, arguments, 1e-5)


def test_ties_and_nan_go_to_the_same_winner():
    step, (x, w, b) = nk.compile(**AXES, b="O")(block), drawn(4, 10, 16, 8)
    x, w = np.sign(x).astype("float32"), np.sign(w).astype("float32")
    assert_agrees(step, (x, w, b.round()), 1e-5)
    x[1, 4, 4, 0] = np.nan
    assert np.isnan(step(x, w, b)[0]).sum() == 2 * 2 * 8


@pytest.mark.parametrize("batch", [2, 21])
def test_winograd_multiplies_less_and_keeps_the_digits(batch):
    step, arguments = nk.compile(**AXES)(convolution), drawn(batch, 34, 64, 64)[:2]
    explained = step.explain(*arguments)
    assert sum(x.flops for x in explained.kernels) < 0.5 * batch * 32 * 32 * 9 * 64 * 64 * 2
    assert explained.workspace_bytes < 5 * 2**20
    assert_agrees(step, arguments, 1e-6)


def test_winograd_reads_nothing_outside_a_results_own_window():
    step, (x, w, _) = nk.compile(**AXES)(convolution), drawn(2, 34, 64, 64)
    before = step(x, w)
    x[0, 10, 21, 5] = np.nan
    after = step(x, w)
    assert np.isnan(after[0, 8:11, 19:22]).all()
    after[0, 8:11, 19:22] = before[0, 8:11, 19:22]
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize(("side", "channels", "filters"), [(33, 64, 64), (34, 3, 64), (34, 64, 16)])
def test_odd_sides_and_few_channels_keep_the_plain_sum(side, channels, filters):
    step = nk.compile(**AXES)(convolution)
    assert not any(
        "subtract" in x.work for x in step.explain(*drawn(2, side, channels, filters)[:2]).kernels
    )
