"""`Trainer.step`, and a step of one's own, keep batch norms up to date."""

import numpy as np
import pytest

import netkiln as nk


def test_evaluate_agrees_with_steps_behind_weights_that_move(rng):
    x = rng.normal(2000, 10, (128, 2)).astype("float32")
    y = (x[:, 0] - 2000) / 10
    model = nk.Sequential(nk.Input(C=2), nk.Dense(8), nk.BatchNorm(), nk.Dense(1), seed=0)
    trainer = nk.Trainer(model, "mse", nk.optim.adam(0.03), seed=0)
    for start in [0, 32, 64, 96] * 10:
        trainer.step(x[start : start + 32], y[start : start + 32])
    assert trainer.evaluate(x, y)["loss"] < 0.1


def far_from_zero(rng, wrap=lambda x: x):
    x = rng.normal(2000, 10, (128, 2)).astype("float32")
    model = nk.Sequential(nk.Input(C=2), nk.Dense(8), wrap(nk.BatchNorm()), nk.Dense(1), seed=0)
    return model, x, (x[:, :1] - 2000) / 10


@pytest.mark.parametrize("how", ["plain", "recomputed", "in a loop"])
def test_predict_agrees_with_steps_of_ones_own(how, rng):
    model, x, y = far_from_zero(rng, nk.Recompute if how == "recomputed" else lambda x: x)
    updater = nk.optim.adam(0.03).bind(model)

    @nk.compile(x="N C", y="N C")
    def step(x, y):
        def update(*_):
            updater.minimize(((model(x, training=True) - y) ** 2).mean())

        nk.ops.fori_loop(0, 2, update) if how == "in a loop" else update()

    for start in [0, 32, 64, 96] * (5 if how == "in a loop" else 10):
        step(x[start : start + 32], y[start : start + 32])
    assert ((model.predict(x) - y) ** 2).mean() < 0.2


def test_a_step_of_ones_own_leaves_the_statistics_of_the_new_weights_or_if_skipped_the_old(rng):
    model, x, y = far_from_zero(rng)
    updater = nk.optim.Optimizer(nk.optim.SkipNonFinite(), nk.optim.adam(0.03)).bind(model)

    @nk.compile(x="N C", y="N C")
    def step(x, y):
        updater.minimize(((model(x, training=True) - y) ** 2).mean())

    for targets in (y, y * np.nan):
        step(x, targets)
        hidden = model.cut("dense").predict(x)
        np.testing.assert_allclose(model.weights["batch_norm.mean"], hidden.mean(0), rtol=1e-5)
    assert updater.skipped == 1


def test_steps_of_one_row_after_another_are_refused(rng):
    x = rng.normal(size=(32, 2))
    model = nk.Sequential(nk.Input(C=2), nk.Dense(8), nk.BatchNorm(), nk.Dense(2), seed=0)
    trainer = nk.Trainer(model, "mse", seed=0)
    for rows in (32, 1, 32, 1):
        trainer.step(x[:rows], x[:rows])
    with pytest.raises(nk.DataError, match="batch_norm"):
        trainer.step(x[:1], x[:1])
    assert trainer.steps == 4
