"""A run with every kind of state, for tests that break it off and go on."""

import numpy as np
from comparisons import assert_same_weights

import netkiln as nk
from netkiln import optim

X = np.random.default_rng(0).normal(size=(10, 4)).astype("float32")
Y = (X[:, 0] > 0).astype(int)
DATA = {"x": X, "y": Y, "batch_size": 4, "validation": (X[:4], 1 - Y[:4])}


def new_trainer(metrics=("accuracy", "auc")):
    layers = nk.Dense(8), nk.BatchNorm(), nk.ReLU(), nk.Dropout(0.3), nk.Dense(2)
    model = nk.Sequential(nk.Input(C=4), *layers, seed=0)
    chain = optim.Optimizer(optim.adam(0.05), optim.Cosine(20), optim.Plateau(patience=1))
    return nk.Trainer(model, "cross_entropy", chain, metrics=metrics, seed=1)


def state_of(trainer):
    state = {name: x.numpy() for name, x in trainer.updater.state.items()}
    return {**trainer.model.weights, **state, "position": np.array([trainer.epochs, trainer.steps])}


def assert_same_run(trainer, expected):
    """Equal state, and equal scores in the epochs of the trainer's latest fit."""
    assert_same_weights(state_of(trainer), state_of(expected))
    for name, values in trainer.history.items():
        assert values == expected.history[name][len(expected.history[name]) - len(values) :], name
