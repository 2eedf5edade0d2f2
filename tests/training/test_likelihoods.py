"""The quantile, Poisson and Gaussian losses, against scikit-learn, SciPy and PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparisons import assert_close
from scipy import stats
from sklearn import metrics as sk

import netkiln as nk
from netkiln import losses

RNG = np.random.default_rng(0)
OUTPUT, TARGET, WEIGHTS = RNG.normal(size=(20, 6)), RNG.poisson(2, (20, 6)), RNG.random(20)
LEVELS = 0.1, 0.5, 0.8
BAND = partial(losses.quantile, quantiles=LEVELS)


def passing(columns, loss, *layers, dtype="float64", **options):
    model = nk.Sequential(nk.Input(C=columns), nk.Dense(columns), *layers, dtype=dtype)
    model.weights["dense.kernel"] = np.eye(columns)
    return nk.Trainer(model, loss, nk.optim.sgd(0), **options)


@pytest.mark.parametrize("columns", [1, 2])
def test_quantiles_match_scikit_learn_and_errors_are_the_medians(columns):
    x, y, w = OUTPUT[:, : 3 * columns], TARGET[:, :columns].squeeze(), {"sample_weight": WEIGHTS}
    blocks = np.split(x, 3, axis=1)
    expected = {
        "loss": np.mean([sk.mean_pinball_loss(y, b, alpha=q, **w) for q, b in zip(LEVELS, blocks)]),
        "mae": sk.mean_absolute_error(y, blocks[1], **w),
        "r2": sk.r2_score(y, blocks[1], **w),
    }
    trainer = passing(3 * columns, BAND, metrics=["mae", "r2"])
    assert trainer.evaluate(x, y, batch_size=8, **w) == pytest.approx(expected)


def test_a_constant_learns_the_quantiles_and_resumes(tmp_path):
    y = np.random.default_rng(1).exponential(size=500)
    model = nk.Sequential(nk.Input(C=1), nk.Dense(3), seed=0)
    nk.Trainer(model, BAND, nk.optim.sgd(1.0), seed=0).save(tmp_path / "run.nk")
    trainer = nk.Trainer.load(tmp_path / "run.nk")
    trainer.fit(np.zeros((500, 1)), y, epochs=300, batch_size=500)
    assert trainer.model.predict([[0.0]])[0] == pytest.approx(np.quantile(y, LEVELS), abs=0.02)


def test_likelihoods_match_scipy_and_errors_are_the_means():
    scores = passing(6, "poisson", metrics=["mse", "poisson"]).evaluate(OUTPUT, TARGET)
    likelihood = -stats.poisson.logpmf(TARGET, np.exp(OUTPUT)).mean()
    error = sk.mean_squared_error(TARGET, np.exp(OUTPUT))
    assert scores == pytest.approx({"loss": likelihood, "mse": error, "poisson": likelihood})

    y, mean, deviation = TARGET[:, :3], OUTPUT[:, :3], np.exp(OUTPUT[:, 3:] / 2)
    scores = passing(6, "gaussian", metrics=["r2"]).evaluate(OUTPUT, y)
    likelihood = -stats.norm.logpdf(y, mean, deviation).mean()
    assert scores == pytest.approx({"loss": likelihood, "r2": sk.r2_score(y, mean)})


def test_large_counts_keep_their_digits_in_float32():
    x = np.log(np.float32([[1e7]]))
    loss = passing(1, "poisson", dtype="float32").evaluate(x, [1e7])["loss"]
    assert loss == pytest.approx(-stats.poisson.logpmf(1e7, np.exp(float(x[0, 0]))), 1e-5)


@pytest.mark.parametrize(
    ("loss", "columns", "peer"),
    [
        ("poisson", 6, F.poisson_nll_loss),
        ("gaussian", 3, lambda x, y: F.gaussian_nll_loss(x[:, :3], y, x[:, 3:].exp())),
    ],
)
def test_gradients_match_pytorch(loss, columns, peer):
    twin, y = torch.tensor(OUTPUT, requires_grad=True), TARGET[:, :columns]
    peer(twin, torch.tensor(y).double()).backward()
    gradients = passing(6, loss).gradients(OUTPUT, y)
    assert_close(gradients["dense.kernel"], OUTPUT.T @ twin.grad.numpy())


@pytest.mark.parametrize(
    ("loss", "layers", "metrics", "y", "message"),
    [
        (BAND, [], [], TARGET[:, :3], "a value for each quantile .* so C=9"),
        (partial(losses.quantile, quantiles=90), [], [], TARGET, "between 0 and 1"),
        (partial(losses.quantile, quantiles=[0.1, 0.9]), [], ["mae"], TARGET[:, :3], "Add 0.5"),
        ("gaussian", [], [], TARGET, "a mean and a log variance .* so C=12"),
        ("poisson", [], [], -TARGET, "A count must be from 0 up"),
        ("poisson", [nk.Lambda(nk.ops.softplus)], [], TARGET, "logarithm of the rate"),
        ("poisson", [nk.Lambda(nk.ops.exp)], [], TARGET, "logarithm of the rate"),
    ],
)
def test_misuse_is_named(loss, layers, metrics, y, message):
    with pytest.raises(nk.Error, match=message):
        passing(6, loss, *layers, metrics=metrics).evaluate(OUTPUT, y)
