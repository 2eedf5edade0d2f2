"""`nk.lbfgs`, against SciPy, scikit-learn and closed forms."""

import numpy as np
import pytest
from scipy import optimize
from sklearn.linear_model import LogisticRegression

import netkiln as nk
from netkiln.training import lbfgs


@pytest.fixture
def on_numpy():
    with nk.settings(engine="numpy"):
        yield


def rosenbrock():
    w = nk.Weight([-1.2, 1, 0.5], "C", dtype="float64")

    @nk.compile()
    def loss():
        a, b = nk.ops.slice(w, "C", stop=-1), nk.ops.slice(w, "C", start=1)
        return (100 * (b - a**2) ** 2 + (1 - a) ** 2).sum()

    return w, loss


def test_it_takes_the_steps_of_scipy(on_numpy):
    w, loss = rosenbrock()
    options = {"jac": optimize.rosen_der, "options": {"maxiter": 12, "maxcor": 20}}
    expected = optimize.minimize(optimize.rosen, w.numpy(), method="L-BFGS-B", **options)
    history = nk.lbfgs(w, loss, iterations=12)
    np.testing.assert_allclose(w.numpy(), expected.x, rtol=1e-8)
    assert len(history["loss"]) == 13 and history["loss"][-1] == loss()


@pytest.mark.parametrize(("dtype", "error"), [("float32", 5e-3), ("float64", 1e-6)])
def test_a_named_loss_reaches_the_optimum_and_spares_frozen_weights(dtype, error, rng, on_numpy):
    x, y, weights = rng.normal(size=(60, 3)), rng.integers(0, 2, 60), rng.random(60)
    layers = nk.Dense(2, name="fixed"), nk.Dropout(0.5), nk.Dense(1, name="head")
    model = nk.Sequential(nk.Input(C=3), *layers, seed=0, dtype=dtype)
    model.freeze("fixed")
    features = model.cut("fixed").predict(x)
    nk.lbfgs(model, "binary_cross_entropy", x, y, weights)
    assert np.array_equal(model.cut("fixed").predict(x), features)
    expected = LogisticRegression(C=np.inf, tol=1e-12).fit(features.astype(float), y, weights)
    np.testing.assert_allclose(model.weights["head.kernel"], expected.coef_.T, atol=error)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 2e-3), ("float64", 1e-4)])
def test_a_physics_informed_network_solves_its_equation(dtype, error):
    layers = nk.Dense(12, activation="tanh"), nk.Dense(1)
    model = nk.Sequential(nk.Input(C=1), *layers, seed=0, dtype=dtype)

    @nk.compile(x="N C")
    def loss(x):  # u'' = -pi^2 sin(pi x), with u = 0 at both ends
        u = x * (1 - x) * model(x)
        curvature = nk.grad(nk.grad(u.sum(), x).sum(), x)
        return ((curvature + np.pi**2 * nk.ops.sin(np.pi * x)) ** 2).mean()

    x = np.linspace(0, 1, 32, dtype=dtype)[:, None]
    nk.lbfgs(model, loss, x, iterations=300)
    assert abs(x * (1 - x) * model.predict(x) - np.sin(np.pi * x)).max() < error


@pytest.mark.parametrize("is_checked", [False, True])
def test_it_steps_back_from_where_the_loss_is_not_finite(is_checked, on_numpy):
    w = nk.Weight(0.3, dtype="float64")

    @nk.compile()
    def loss():  # its first step is of length 1
        if is_checked:
            nk.ops.check(w > 0, "w must be positive.")
        return 100 * w - nk.ops.log(w)

    nk.lbfgs(w, loss)
    assert w.numpy() == pytest.approx(0.01)


def test_ctrl_c_leaves_the_best_weights(on_numpy, monkeypatch):
    (w, loss), values, at = rosenbrock(), [], lbfgs._Search.at

    def interrupted(search, point):
        values.append(at(search, point))
        if len(values) > 3 and values[-1][0] > values[-2][0]:  # at a trial that is worse
            raise KeyboardInterrupt
        return values[-1]

    monkeypatch.setattr(lbfgs._Search, "at", interrupted)
    with pytest.raises(KeyboardInterrupt):
        nk.lbfgs(w, loss)
    assert loss() == min(value for value, _ in values) < values[-1][0]


def test_what_it_cannot_minimize_is_refused(on_numpy):
    model, x = nk.Sequential(nk.Input(C=1), nk.Dense(1), nk.BatchNorm()), np.eye(3, 1)
    before = dict(model.weights)
    for arguments, message in [
        (("mse", x, x * np.nan), "not finite"),
        ((nk.compile(x="N C")(lambda x: model(x, training=True).mean()), x), "writes to"),
        ((nk.compile(x="N C")(lambda x: model(x)), x), "without axes"),
        ((nk.compile(x="N C")(lambda x: x.sum()), x), "no gradient"),
        ((nk.compile(x="N C")(lambda x: model(x).sum()),), r"arguments \(x\)"),
    ]:
        with pytest.raises(nk.Error, match=message):
            nk.lbfgs(model, *arguments)
    model.freeze()
    with pytest.raises(nk.UsageError, match="frozen"):
        nk.lbfgs(model, "mse", x, x)
    assert all(np.array_equal(x, before[name]) for name, x in model.weights.items())


def test_a_memory_that_cannot_be_had_is_refused():
    model = nk.Sequential(nk.Input(C=1), nk.Dense(1))
    with nk.settings(engine="numpy"), pytest.raises(nk.UsageError, match="Lower memory"):
        nk.lbfgs(model, "mse", np.ones((2, 1)), np.ones(2), memory=10**9)
