"""`Trainer.step` keeps batch norms up to date."""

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


def test_steps_of_one_row_after_another_are_refused(rng):
    x = rng.normal(size=(32, 2))
    model = nk.Sequential(nk.Input(C=2), nk.Dense(8), nk.BatchNorm(), nk.Dense(2), seed=0)
    trainer = nk.Trainer(model, "mse", seed=0)
    for rows in (32, 1, 32, 1):
        trainer.step(x[:rows], x[:rows])
    with pytest.raises(nk.DataError, match="batch_norm"):
        trainer.step(x[:1], x[:1])
    assert trainer.steps == 4
