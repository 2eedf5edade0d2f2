"""Running statistics, freezing, masks and precision of the normalization layers."""

import numpy as np
import pytest
import torch
from comparisons import assert_close, assert_same_weights, randomize

import netkiln as nk


def statistics(model):
    return {name: model.weights[f"batch_norm.{name}"] for name in ("mean", "variance")}


def training_pass(model, axes):
    return nk.compile(x=axes)(lambda x: model(x, training=True))


def test_running_statistics_and_prediction_match_pytorch(rng):
    model = nk.Sequential(nk.Input(C=3, H=5, W=2), nk.BatchNorm(momentum=0.3), dtype="float64")
    peer, step = torch.nn.BatchNorm2d(3, momentum=0.3).double(), training_pass(model, "N C H W")
    for _ in range(3):
        x = rng.normal(2, 3, (3, 3, 5, 2))
        assert_close(step(x), peer(torch.tensor(x)).detach())
    assert_close(model.predict(x), peer.eval()(torch.tensor(x)).detach())
    assert_close(statistics(model)["mean"], peer.running_mean)
    assert_close(statistics(model)["variance"], peer.running_var)


def test_batch_statistics_see_valid_positions_only(rng):
    model = nk.Sequential(nk.Input(T=None, C=3), nk.BatchNorm(), dtype="float64")

    @nk.compile(x="N T C", valid="N T")
    def step(x, valid):
        y = model(nk.ops.mask(x, valid), training=True)
        return y, nk.grad((y**3).sum(), x)

    x, valid = rng.normal(size=(3, 4, 3)), np.array([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]]) > 0
    x[~valid] = np.nan
    peer, rows = torch.nn.BatchNorm1d(3).double(), torch.tensor(x[valid], requires_grad=True)
    expected = peer(rows)
    (expected**3).sum().backward()
    y, gradient = step(x, valid)
    assert_close(y[valid], expected.detach())
    assert_close(gradient[valid], rows.grad)
    assert not y[~valid].any() and not gradient[~valid].any()
    assert_close(statistics(model)["mean"], peer.running_mean)
    assert_close(statistics(model)["variance"], peer.running_var)

    before = statistics(model)
    assert not np.any(step(x, np.zeros_like(valid)))
    assert_same_weights(statistics(model), before)


def test_a_batch_of_one_value_says_nothing_about_the_variance():
    model = nk.Sequential(nk.Input(C=2), nk.BatchNorm())
    assert training_pass(model, "N C")([[10.0, -20]]).tolist() == [[0, 0]]
    assert_close(statistics(model)["mean"], [1, -2], "float32")
    assert statistics(model)["variance"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("layer", "pattern"),
    [
        (nk.BatchNorm(), "batch_norm"),
        (nk.BatchNorm(), "*.mean"),
        (nk.BatchNorm(scale=False, bias=False), "batch_norm"),
    ],
)
def test_frozen_statistics_are_used_and_kept_in_an_existing_trainer(rng, tmp_path, layer, pattern):
    model = nk.Sequential(nk.Input(C=3), layer, nk.Dense(1), seed=0)
    trainer = nk.Trainer(model, loss="mse", optimizer=nk.optim.sgd(0.01))
    x, y = rng.normal(5, 2, (7, 3)), rng.normal(size=(7, 1))
    trainer.step(x, y)
    model.freeze(pattern)
    nk.save(model, tmp_path / "model.nk")
    for twin in (model.copy(), nk.load(tmp_path / "model.nk")):
        assert twin.variables["batch_norm.mean"].frozen
    before, predicted = statistics(model), model.predict(x)
    assert trainer.step(x, y) == pytest.approx(((predicted - y) ** 2).mean(), rel=1e-5)
    assert_same_weights(statistics(model), before)
    model.unfreeze(pattern)
    trainer.step(x, y)
    assert_close(statistics(model)["mean"], 0.9 * before["mean"] + 0.1 * x.mean(0), "float32")


def test_only_a_training_step_moves_the_statistics_and_only_once(rng):
    model = nk.Sequential(nk.Input(C=3), nk.Recompute(nk.BatchNorm()), seed=0)
    trainer = nk.Trainer(model, loss="mse", optimizer=nk.optim.sgd(0.01))
    x, before = rng.normal(5, 2, (7, 3)), dict(model.weights)
    trainer.evaluate(x, x)
    trainer.gradients(x, x)
    assert_same_weights(dict(model.weights), before)
    trainer.step(x, x)
    (mean,) = (value for name, value in model.weights.items() if name.endswith(".mean"))
    assert_close(mean, 0.1 * x.mean(0), "float32")


def test_the_variance_survives_a_large_mean(rng):
    source, x = nk.Input(C=32), rng.normal(10_000, 1, (24, 32)).astype("float32")
    layers = nk.LayerNorm(), nk.GroupNorm(1), nk.BatchNorm()
    step = training_pass(nk.Model(source, [layer(source) for layer in layers]), "N C")
    exact = x.astype("float64")
    for y, axis in zip(step(x), (1, 1, 0), strict=True):
        expected = (exact - exact.mean(axis, keepdims=True)) / exact.std(axis, keepdims=True)
        np.testing.assert_allclose(y, expected, atol=0.01)


def test_group_norm_over_time_ignores_the_padding(rng):
    model = randomize(nk.Sequential(nk.Input(T=None, C=6), nk.GroupNorm(2), dtype="float64"), rng)
    x, valid = rng.normal(size=(2, 5, 6)), np.array([[0, 1, 0, 1, 1], [1, 1, 0, 0, 0]]) > 0
    x[~valid] = np.nan
    weights = [torch.tensor(value) for value in model.weights.values()]
    for y, row, kept in zip(model.predict(nk.Masked(x, valid)), x, valid, strict=True):
        expected = torch.nn.functional.group_norm(torch.tensor(row[kept].T[None]), 2, *weights)
        assert_close(y[kept], expected[0].T)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.LayerNorm(eps=0), "eps of LayerNorm must be above 0"),
        (lambda: nk.RMSNorm(""), "axes of RMSNorm must name an axis"),
        (lambda: nk.GroupNorm(0), "groups of GroupNorm .* 0"),
        (lambda: nk.BatchNorm(momentum=1.5), "momentum of BatchNorm must be at most 1"),
        (lambda: nk.GroupNorm(2, name="g")(nk.Input(C=5)), "^g: The 5 channels .* into 2 groups"),
        (lambda: nk.BatchNorm(name="b")(nk.Input(T=5)), "^b: Expected an axis C"),
        (lambda: nk.LayerNorm("T", name="n")(nk.Input(T=None)), "^n: .*T .* no fixed size"),
    ],
)
def test_bad_settings_and_inputs_are_named(make, message):
    with pytest.raises(nk.Error, match=message):
        make()
