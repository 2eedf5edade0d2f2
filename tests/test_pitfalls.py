"""Faults that other libraries have had, each on the small input that shows it.

Those of one part of the library stand with its tests: a fully masked row (tensor/test_masks), a
resumed run (training/test_resuming), distances far from the origin (layers/test_distance), the
number of compilations, forks and subnormals (native, optim/test_plugins), time limits
(rl/test_targets), and uneven partitions (training/test_parallel, spark/test_estimator).
"""

import numpy as np
import pytest
from comparisons import assert_close, assert_same_weights

import netkiln as nk


def test_a_convolution_and_a_stride_keep_the_padding_out():
    layers = nk.Conv(1, 3, padding="same", init=1, bias=False), nk.MaxPool(2)
    pooled = nk.Sequential(nk.Input(T=None, C=1), *layers)
    model, x = nk.Sequential(pooled, nk.GlobalMeanPool()), np.c_[[-1, -2, -3, -4, 9, 9]]
    padded = nk.Masked(x, x[:, 0] < 0)
    assert model.predict(x[:4]) == model.predict(padded) == -5
    assert pooled.predict(padded)[:, 0].tolist() == [-3, -7, 0]
    assert model.predict(x) == pytest.approx(5.6667, abs=1e-4)


@pytest.mark.parametrize(
    ("sizes", "means"),
    [
        ({"H": 2, "W": 3, "C": 4}, np.array([10, 11, 12, 13])),
        ({"C": 2, "H": 3, "W": 4}, np.array([5.5, 17.5])),
        ({"H": 8, "W": 8, "C": 8}, 252 + np.arange(8)),
        ({"C": 8, "H": 8, "W": 8}, 31.5 + 64 * np.arange(8)),
    ],
)
def test_the_declared_layout_holds_in_training_too(sizes, means):
    shape = tuple(sizes.values())
    model = nk.Sequential(nk.Input(**sizes), nk.GlobalMeanPool(), nk.Dense(1, init=0))
    image = np.arange(np.prod(shape)).reshape(1, *shape)
    nk.Trainer(model, "mse", nk.optim.sgd(0.5)).fit(image, [1], progress=False)
    assert_close(model.weights["dense.kernel"][:, 0], means, "float32")


@pytest.mark.parametrize("bad", [3, -1])
def test_a_label_or_an_id_out_of_range_is_named_with_its_array(bad):
    ids = nk.Input(name="word", dtype="int32")
    logits = nk.Embedding(3, 3, init=nk.init.fixed([[1, 2, 3]] * 3))(ids)
    model = nk.Model(ids, {"tag": logits})
    trainer, before = nk.Trainer(model, "cross_entropy"), dict(model.weights)
    for x, y, name in [([2], [bad], "tag"), ([bad], [2], "word")]:
        with pytest.raises(nk.DataError, match=rf"0\.\.2, but is {bad}\. .* for '{name}'"):
            trainer.step(x, y)
    assert_same_weights(model.weights, before)
    assert trainer.step([2], [2]) == pytest.approx(0.407606, abs=1e-6)


@pytest.mark.filterwarnings("error")
def test_views_are_read_rightly_and_never_written():
    a = np.arange(12, dtype="float32").reshape(3, 4)
    views = a[::-1, ::2], np.asfortranarray(a[:, :2]), np.broadcast_to(a[1, :2], (3, 2))
    model = nk.Sequential(nk.Input(C=2), nk.Dense(1, init=nk.init.fixed([[1], [10]])))
    trainer = nk.Trainer(model, "mse", nk.optim.sgd(0))
    for x, y in zip(
        (*views, views[0].copy()), ([108, 64, 20], [10, 54, 98], [54] * 3, [108, 64, 20])
    ):
        before = x.copy()
        assert model.predict(x)[:, 0].tolist() == y
        assert trainer.step(x, np.float32(y)) == 0
        np.testing.assert_array_equal(x, before)
    np.testing.assert_array_equal(a.ravel(), np.arange(12))


@pytest.mark.parametrize("batch_size", [1, 2, 5, 8])
def test_a_short_last_batch_is_predicted_and_scored_like_the_rest(batch_size):
    model, x = nk.Sequential(nk.Input(C=1), nk.Dense(1, init=1)), np.c_[[1, 1, 1, 1, 4]]
    with nk.settings(engine="numpy"):
        np.testing.assert_array_equal(model.predict(x, batch_size=batch_size), x)
        scores = nk.Trainer(model, "mse").evaluate(x, np.zeros(5), batch_size=batch_size)
    assert scores == {"loss": 4}


@pytest.mark.parametrize("steps_before", [0, 5])
def test_neither_decay_nor_momentum_moves_a_frozen_weight(steps_before):
    model = nk.Sequential(nk.Input(C=1), nk.Dense(1, init=1, bias_init=1))
    trainer = nk.Trainer(model, "mse", nk.optim.adamw(0.1, weight_decay=0.1))
    for _ in range(steps_before):
        trainer.step([[1]], [9])
    model.freeze("dense.kernel")
    before = dict(model.weights)
    for _ in range(10):
        trainer.step([[1]], [9])
    assert model.weights["dense.kernel"].tobytes() == before["dense.kernel"].tobytes()
    assert model.weights["dense.bias"] > before["dense.bias"] + 0.5
