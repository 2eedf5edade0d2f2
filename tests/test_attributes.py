"""An assignment takes effect, or is an error that names the way out."""

import pickle

import numpy as np
import pytest

import netkiln as nk

X = np.random.default_rng(0).normal(size=(40, 3))


def model():
    return nk.Sequential(nk.Input(C=3), nk.Dropout(0.5), nk.Dense(1), seed=0)


@pytest.mark.parametrize(
    ("name", "way_out"),
    [
        ("learning_rate", "trainer.rate ="),
        ("lr", "trainer.rate ="),
        ("learning_rte", "trainer.rate ="),
        ("rates", "Did you mean 'rate'"),
        ("loss", "another nk.Trainer"),
        ("optimizer", "another nk.Trainer"),
        ("model", "another nk.Trainer"),
        ("updater", "another nk.Trainer"),
        ("epochs", "epochs= to fit"),
        ("batch_size", "argument of fit"),
        ("momentum", "What can be set is: history, rate, seed"),
    ],
)
def test_a_trainer_refuses_what_it_would_ignore(name, way_out):
    trainer = nk.Trainer(model(), "mse")
    before = dict(vars(trainer))
    with pytest.raises(nk.UsageError, match=way_out):
        setattr(trainer, name, 0)
    assert vars(trainer) == before


@pytest.mark.parametrize(
    ("name", "value", "way_out"),
    [
        ("frozen", True, "model.freeze"),
        ("trainible", False, "model.freeze"),
        ("training", False, "no mode"),
        ("stop_training", True, "trainer.stop"),
        ("dtype", "float64", "Build another"),
        ("layers", {}, "Build another"),
        ("head", nk.Dense(2), "never run"),
        ("weights", {}, "load_weights"),
    ],
)
def test_a_model_refuses_what_it_would_ignore(name, value, way_out):
    with pytest.raises(nk.UsageError, match=way_out):
        setattr(model(), name, value)


def test_a_new_seed_gives_the_run_of_that_seed():
    changed, born = nk.Trainer(model(), "mse", seed=1), nk.Trainer(model(), "mse", seed=2)
    changed.gradients(X, X[:, 0])
    changed.seed = 2
    assert changed.fit(X, X[:, 0]) == born.fit(X, X[:, 0])


def test_notes_on_a_model_and_the_attributes_of_a_subclass_are_kept():
    noted = model()
    noted.labels = ["cat", "dog"]
    assert pickle.loads(pickle.dumps(noted)).labels == ["cat", "dog"]

    class Mine(nk.Trainer):
        def __init__(self, model, loss):
            super().__init__(model, loss)
            self.loss, self.count = loss, 0

    mine = Mine(noted, "mse")
    mine.count += 1
    assert (mine.loss, mine.count) == ("mse", 1)
    with pytest.raises(nk.UsageError, match="another nk"):
        mine.model = model()
