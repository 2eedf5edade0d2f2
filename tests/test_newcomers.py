"""The slips of those who come from Keras, PyTorch or NumPy. Each is answered with the way out."""

from dataclasses import dataclass

import numpy as np
import pytest

import netkiln as nk

X, Y = np.ones((4, 2)), [0, 1, 0, 1]


@pytest.fixture(autouse=True)
def _interpreted():
    with nk.settings(engine="numpy"):
        yield


def model(*layers, **sizes):
    return nk.Sequential(nk.Input(**sizes, C=2), *layers, nk.Dense(2))


def trainer(*arguments, **settings):
    return nk.Trainer(model(), "cross_entropy", *arguments, **settings)


@dataclass(frozen=True)
class Own(nk.Layer):
    function: object

    def forward(self, scope, x):
        return self.function(scope, x)


class Scopeless(nk.Layer):
    def forward(self, x):
        return x


class Sign(nk.optim.Plugin):
    def delta(self, delta, update):
        return np.sign(delta)


SLIPS = [
    (lambda: model().fit(X, Y), r"no 'fit'\. An nk\.Trainer"),
    (lambda: model().save("model.nk"), r"nk\.save\(model, path\)"),
    (lambda: setattr(model(), "trainable", False), r"model\.freeze\(\)"),
    (lambda: model().layers[-1], "Unknown layer -1.*'dense'"),
    (lambda: model(nk.ops.relu), r"goes into nk\.Lambda"),
    (lambda: nk.Input(C=1) + nk.Input(C=1), r"nk\.Add\(\)"),
    (lambda: 2 * nk.Input(C=1), r"nk\.Lambda"),
    (lambda: model(nk.Lambda(np.exp, name="mine")), r"^mine: .*nk\.ops"),
    (lambda: model(nk.Lambda(lambda x: x.sum(dim=1))), "'dim'.*name the axes"),
    (lambda: model(nk.Lambda(lambda x: x.shape)), r"'shape'.*x\.size"),
    (lambda: trainer(nk.optim.Optimizer(Sign())), r"^Sign: .*nk\.ops"),
    (lambda: nk.compile(x="N C")(lambda x: x.item())(X), "'item'.*no value"),
    (lambda: nk.compile(x="N C")(model().predict)(X), "^The tensor .* has no value"),
    (lambda: model(Scopeless()), r"forward\(self, scope, x\)"),
    (lambda: model(Own(lambda scope, x: scope.weight("w", (2, 3)))), "sizes by axis name"),
    (lambda: model(Own(lambda scope, x: scope.weight("w", shape=(2,)))), "sizes by axis name"),
    (lambda: nk.Dense(2, init=lambda shape: 0), r"function of \(rng, shape\)"),
    (lambda: nk.Dense(2, activation="ReLU"), "Did you mean 'relu'"),
    (lambda: trainer(metrics=["acc"]), "Did you mean 'accuracy'"),
    (lambda: nk.Trainer(model(), "sparse_categorical_crossentropy"), "mean 'cross_entropy'"),
    (lambda: trainer(nk.optim.Adam(1e-3)), r"adam\(1e-3\).*only one stage"),
    (lambda: trainer().fit(X, Y, class_weight={"cat": 2}), "key 'cat', but the classes are 0..1"),
    (lambda: trainer().fit(X, Y, shuffle="no"), "shuffle must be True or False"),
    (lambda: trainer().fit(X, list("abab")), r"holds text.*np\.unique"),
    (lambda: trainer().fit(X, Y, callbacks=nk.callbacks.EarlyStopping()), "needs validation="),
    (lambda: nk.Trainer(model(nk.GRU(2), T=3), "mse").fit(np.ones((4, 3, 2)), Y), "LastStep"),
]


@pytest.mark.parametrize(("slip", "message"), SLIPS)
def test_a_slip_is_answered(slip, message):
    with pytest.raises(nk.Error, match=message):
        slip()


def test_other_faults_stay_what_they_are():
    assert not hasattr(model(), "fit")
    with pytest.raises(AttributeError, match="'Sequential' object has no attribute 'nothing'"):
        _ = model().nothing
    with pytest.raises(TypeError, match="has no len"):
        model(nk.Lambda(lambda x: len(3)))
    assert model().layers.get("nothing") is None and 0 not in model().layers


def test_settings_without_a_block_warn():
    with pytest.warns(RuntimeWarning, match="changes nothing"):
        nk.settings(debug_nans=True)
