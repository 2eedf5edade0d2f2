"""`nk.settings(debug_nans=True)` names the first layer that gives NaN."""

from dataclasses import dataclass

import numpy as np
import pytest

import netkiln as nk

X, Y = np.array([[1, -2], [0, 3]], "float32"), np.zeros((2, 2), "float32")


@pytest.fixture(autouse=True)
def _debugging():
    with nk.settings(engine="numpy", debug_nans=True):
        yield


@dataclass(frozen=True)
class Log(nk.Layer):
    def forward(self, scope, x):
        return nk.ops.log(x)


@dataclass(frozen=True)
class Leaky(nk.Layer):
    """Finite everywhere, but the branch that it drops gives the gradient NaN below zero."""

    def forward(self, scope, x):
        return nk.ops.where(x > 0, nk.ops.sqrt(x), 0)


@dataclass(frozen=True)
class RootOfWeight(nk.Layer):
    def forward(self, scope, x):
        return x + 0 * nk.ops.sqrt(scope.weight("w", 0, C=2))


@dataclass(frozen=True)
class Cell(nk.Recurrent):
    part: nk.Layer

    def step(self, scope, state, x):
        return (scope.layer("part", self.part)(scope.layer("mix", identity())(state + x)),) * 2


def identity(name=None):
    return nk.Dense(2, init=nk.init.fixed(np.eye(2)), name=name)


def around(*layers, **axes):
    return nk.Sequential(nk.Input(**axes, C=2), identity("first"), *layers, identity("last"))


@pytest.mark.parametrize("engine", ["numpy", "native", "jax"])
def test_the_first_layer_of_several_is_named_and_nothing_is_written(engine):
    trainer = nk.Trainer(around(nk.Compose(nk.Rescale(2), Log(), name="{b}"), Log()), "mse")
    message = r"^{b}.log: It is the first layer to give NaN. Its input runs from -4 to 6.$"
    with nk.settings(engine=engine), pytest.raises(nk.DataError, match=message):
        trainer.step(X, Y)
    assert trainer.steps == 0


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([Leaky(), nk.Tanh(), Leaky()], "^leaky_1: Its backward pass"),
        ([nk.Recompute(nk.Compose(Leaky(), identity()))], "^compose.leaky: Its backward pass"),
        ([RootOfWeight()], "^root_of_weight: Its backward pass"),
    ],
)
def test_nan_in_a_gradient_is_traced_to_its_layer(layers, message):
    with pytest.raises(nk.DataError, match=message):
        nk.Trainer(around(*layers), "mse").step(X, Y)


def test_of_two_layers_on_one_tensor_the_faulty_one_is_named():
    x = nk.Input(C=2)
    hidden = identity()(x)
    model = nk.Model(x, nk.Add()(nk.Tanh()(hidden), Leaky()(hidden), nk.Sigmoid()(hidden)))
    with pytest.raises(nk.DataError, match=r"^leaky: "):
        nk.Trainer(model, "mse").gradients(X, Y)


def test_nan_from_the_data_a_weight_or_the_loss_is_told_apart():
    model = around()
    with pytest.raises(nk.DataError, match=r"^first: Its input already holds NaN"):
        model.predict(X * np.nan)
    trainer = nk.Trainer(model, lambda y, target: nk.ops.where(y > 0, nk.ops.sqrt(y), 0).mean("C"))
    with pytest.raises(nk.DataError, match=r"^last: .* comes from the loss"):
        trainer.step(X, Y)
    model.weights["last.bias"] = [0, np.nan]
    with pytest.raises(nk.DataError, match=r"^last: .* its 'bias' holds NaN"):
        model.predict(X)


def test_layers_inside_a_loop_are_checked():
    with pytest.raises(nk.DataError, match=r"^cell.part: It is the first"):
        around(Cell(2, Log()), T=None).predict(X[None])
    with pytest.raises(nk.DataError, match=r"^cell: Its backward pass"):
        nk.Trainer(around(Cell(2, Leaky()), T=None), "mse").step(X[None], Y[None])


def test_nan_in_padding_is_no_fault_and_the_results_stay_the_same(rng):
    layers = nk.Conv(4, 2), nk.Bidirectional(nk.GRU(2)), nk.TransformerBlock(2, 4), nk.BatchNorm()
    model = nk.Sequential(nk.Input(T=None, C=2), Log(), *layers, nk.GlobalMaxPool(), seed=0)
    valid = np.arange(5) < np.array([[5], [3], [1]])
    x = nk.Masked(np.where(valid[..., None], rng.random((3, 5, 2)), np.nan), valid)
    trainer, y = nk.Trainer(model, "mse"), np.ones((3, 4))
    found = trainer.gradients(x, y)
    with nk.settings(debug_nans=False):
        for name, gradient in trainer.gradients(x, y).items():
            np.testing.assert_allclose(found[name], gradient, atol=1e-5, equal_nan=False)


def test_a_gradient_that_nobody_needs_is_no_fault():
    assert np.isfinite(
        nk.Trainer(nk.Sequential(nk.Input(C=2), Leaky(), identity()), "mse").step(X, Y)
    )


def test_the_setting_takes_effect_in_a_model_that_has_run_and_ends_with_its_block():
    model = around(Log())
    for _ in range(2):
        with nk.settings(debug_nans=False):
            assert np.isnan(model.predict(X)).any()
        with pytest.raises(nk.DataError, match=r"^log: "):
            model.predict(X)
