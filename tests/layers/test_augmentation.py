"""Augmenting layers, against NumPy, SciPy and PyTorch."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch_networks import run_onnx

import netkiln as nk

IMAGE = {"H": 4, "W": 5, "C": 1}
ALL = nk.RandomFlip(), nk.RandomShift(1), nk.Mixup(1), nk.Cutout(2), nk.GaussianNoise(0.5)


@pytest.fixture(autouse=True)
def on_numpy():
    with nk.settings(engine="numpy"):
        yield


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=False)


def in_training(layer, x, axes="N H W C", **sizes):
    model = nk.Sequential(nk.Input(**(sizes or IMAGE)), layer)
    return nk.compile(x=axes, seed=0)(lambda x: model(x, training=True))(x)


def shifted(x, down, right, fill):
    return np.pad(x, [(1, 1), (1, 1), (0, 0)], constant_values=fill)[down:, right:][:4, :5]


def blanked(x, top, left):
    x = x.copy()
    x[max(top - 1, 0) : top + 1, max(left - 1, 0) : left + 2] = 0
    return x


PICTURE = np.arange(1, 21, dtype="float32").reshape(4, 5, 1)
OUTCOMES = {
    nk.RandomFlip(): [PICTURE, PICTURE[:, ::-1]],
    nk.RandomFlip("H W"): [PICTURE[::a, ::b] for a in (1, -1) for b in (1, -1)],
    nk.RandomShift(1, fill=-1): [shifted(PICTURE, a, b, -1) for a, b in np.ndindex(3, 3)],
    nk.RandomCrop((3, 2)): [PICTURE[a : a + 3, b : b + 2] for a, b in np.ndindex(2, 4)],
    nk.Cutout((2, 3)): [blanked(PICTURE, a, b) for a, b in np.ndindex(4, 5)],
}


@pytest.mark.parametrize("layer", OUTCOMES, ids=repr)
def test_each_example_gets_one_of_the_outcomes_with_equal_chances(layer):
    y = in_training(layer, np.stack([PICTURE] * 1000))
    counts = [(y == outcome).all((1, 2, 3)).sum() for outcome in OUTCOMES[layer]]
    assert sum(counts) == 1000 and stats.chisquare(counts).pvalue > 0.001


def test_noise_is_normal():
    y = in_training(nk.GaussianNoise(0.5), np.ones((200, 4, 5, 1), "float32"))
    assert stats.kstest(y.ravel(), "norm", (1, 0.5)).pvalue > 0.001


@pytest.mark.parametrize(
    "layer", [nk.RandomFlip("T"), nk.RandomShift(2), nk.RandomCrop(2), nk.Cutout(2)], ids=repr
)
def test_padding_changes_nothing(layer, rng):
    x, valid = rng.normal(size=(30, 4, 1)), np.tile(np.arange(7) < 4, (30, 1))
    padded = np.pad(x, [(0, 0), (0, 3), (0, 0)], constant_values=np.nan)
    whole = nk.Compose(layer, nk.LSTM(2), nk.LastStep())
    model = nk.Sequential(nk.Input(T=None, C=1), whole, seed=0)
    results = [
        nk.compile(x="N T? C", seed=0)(lambda x: model(x, training=True))(given)
        for given in (x, nk.Masked(padded, valid), nk.Masked(np.roll(padded, 3, 1), valid[:, ::-1]))
    ]
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])
    assert_close(model.predict(nk.Masked(padded, valid)), model.predict(x))


def test_the_share_of_mixup_follows_the_beta_distribution():
    alpha = 0.4
    model = nk.Sequential(nk.Input(C=1), nk.Mixup(alpha), nk.Dense(1, bias=False, init=1))
    trainer, x = nk.Trainer(model, "mse", nk.optim.sgd(0), seed=0), np.array([[1.0], [-1.0]])
    # The outputs are 2 s - 1 and its opposite.
    with nk.settings(engine="native"):
        shares = (1 + np.sqrt([trainer.step(x, np.zeros(2)) for _ in range(3000)])) / 2
    assert stats.kstest(shares, lambda s: 2 * stats.beta.cdf(s, alpha, alpha) - 1).pvalue > 0.001


@dataclass(frozen=True)
class Keeping(nk.Layer):
    def forward(self, scope, x):
        batch = scope.state("batch", Row=5, C=3)
        if scope.training:
            batch.set(nk.ops.take(x, nk.ops.arange("Row", 5), "N"))
        return x


@pytest.mark.parametrize("weighted", [False, True])
def test_mixup_mixes_class_ids_as_it_mixes_the_inputs(weighted):
    """Each input is its own label as a vector, so a mixed input is the right target."""
    labels, table = np.array([0, 1, 2, 2, 1]), [1.0, 2.0, 5.0] if weighted else None
    x = np.eye(3, dtype="float32")[labels]
    model = nk.Sequential(nk.Input(C=3), nk.Mixup(2), Keeping(), nk.Dense(3), seed=0)
    kernel = torch.tensor(model.weights["dense.kernel"], requires_grad=True)
    trainer = nk.Trainer(model, "cross_entropy", nk.optim.sgd(1), seed=0)
    history = trainer.fit(x, labels, shuffle=False, class_weight=table)
    mixed = torch.tensor(model.weights["keeping.batch"])
    assert 0.5 < mixed[0, 0] < 0.99 and mixed.sum(0).tolist() == pytest.approx([1, 2, 2])
    loss = F.cross_entropy(mixed @ kernel, mixed, table and torch.tensor(table))
    loss.backward()
    assert_close(model.weights["dense.kernel"], (kernel - kernel.grad).detach())
    assert history["loss"] == pytest.approx([loss.item() * (5 / 15 if weighted else 1)])


def test_a_target_with_the_axes_of_the_input_moves_with_it(rng):
    """The identity has no loss just where each target has moved as its input has."""
    block = nk.Recompute(nk.Compose(nk.RandomShift(2, fill=9), nk.Conv(1, 1, init=1)))
    layers = nk.RandomFlip("H W"), block
    trainer = nk.Trainer(nk.Sequential(nk.Input(**IMAGE), *layers), "mse", nk.optim.sgd(0), seed=0)
    x, known = rng.normal(size=(16, 4, 5, 1)), rng.random((16, 4, 5)) < 0.7
    spoiled = np.where(known[..., None], x, 7)
    assert trainer.step(x, x) == 0 and trainer.step(x, x + 1) == pytest.approx(1)
    assert trainer.step(x, nk.Masked(spoiled, known)) == 0
    assert trainer.step(x, spoiled, sample_weight=known) == 0
    layers = nk.RandomFlip("T"), nk.RandomShift(1), nk.Dense(1, init=1)
    trainer = nk.Trainer(nk.Sequential(nk.Input(T=None, C=1), *layers), "mse", seed=0)
    rows = [rng.normal(size=(n, 1)) for n in (5, 2, 3, 4, 4, 2)]
    assert trainer.step(rows, rows) == 0


def test_only_the_outputs_behind_a_layer_follow_it(rng):
    x, images = nk.Input(**IMAGE), rng.normal(size=(8, 4, 5, 1))
    model = nk.Model(x, [nk.Conv(1, 1, init=1)(y) for y in (x, nk.RandomFlip()(x))])
    assert nk.Trainer(model, "mse", seed=0).step(images, [images, images]) == 0


def test_mixed_sequences_keep_their_lengths_and_ignore_padding(rng):
    layers = nk.Mixup(2), nk.RandomFlip("T"), nk.Dense(1)
    x, valid = rng.normal(size=(4, 5, 1)), np.arange(5) < np.array([[5], [2], [3], [4]])
    losses = []
    for fill in (0, np.nan):
        trainer = nk.Trainer(nk.Sequential(nk.Input(T=None, C=1), *layers, seed=0), "mse", seed=0)
        given = nk.Masked(np.where(valid[..., None], x, fill), valid)
        losses.append([trainer.step(given, given) for _ in range(3)])
    assert losses[0] == losses[1] and np.isfinite(losses).all()
    trainer = nk.Trainer(nk.Sequential(nk.Input(T=None, C=1), *layers, seed=0), "mse", seed=0)
    assert [trainer.step(given, given.values) for _ in range(3)] == losses[0]


def test_it_is_off_in_prediction_validation_and_exports(rng, tmp_path):
    x, y = rng.normal(size=(32, 4, 5, 1)).astype("float32") + 3, rng.integers(0, 2, 32)
    back = nk.Conv(2, 3, padding="valid"), nk.BatchNorm(), nk.Dense(2)
    model = nk.Sequential(nk.Input(**IMAGE), *ALL, *back, seed=0)
    trainer = nk.Trainer(model, "cross_entropy", metrics=["accuracy"], seed=0)
    history = trainer.fit(x, y, epochs=2, validation=(x, y))
    (plain := nk.Sequential(nk.Input(**IMAGE), *back)).load_weights(model, strict=True)
    assert np.array_equal(model.predict(x), plain.predict(x))
    assert history["val_loss"][-1] == nk.Trainer(plain, "cross_entropy").evaluate(x, y)["loss"]
    nk.save(model, tmp_path / "model.onnx")
    assert_close(run_onnx(tmp_path / "model.onnx", {"input": x})[0], plain.predict(x))


def test_a_batch_norm_keeps_the_statistics_that_its_weights_have_learned_by(rng):
    """A blend of a linear function's examples is one too. Clean statistics would shrink it."""
    x = rng.normal(size=(2048, 1))
    layers = nk.Mixup(100), nk.Dense(1, init=1), nk.BatchNorm(), nk.Dense(1, init=1)
    model = nk.Sequential(nk.Input(C=1), *layers)
    nk.Trainer(model, "mse", nk.optim.sgd(0.1), seed=0).fit(x, x, epochs=3, batch_size=256)
    assert np.ptp(model.predict([[0], [1]])) == pytest.approx(1, abs=0.05)


def test_a_native_run_repeats_resumes_and_agrees_with_the_reference(rng, tmp_path):
    x, y = rng.normal(size=(16, 4, 5, 1)), rng.integers(0, 2, 16)

    def run(epochs, seed=0):
        model = nk.Sequential(nk.Input(**IMAGE), *ALL, nk.RandomCrop(3), nk.Dense(2), seed=0)
        trainer = nk.Trainer(model, "cross_entropy", nk.optim.sgd(0.1), seed=seed)
        trainer.fit(x, y, epochs=epochs, batch_size=8, shuffle=False)
        return trainer

    expected, other = (run(2, seed).model.weights["dense.kernel"] for seed in (0, 1))
    with nk.settings(engine="native"):
        run(1).save(tmp_path / "run.nk")
        (resumed := nk.Trainer.load(tmp_path / "run.nk")).fit(x, y, batch_size=8, shuffle=False)
        whole = run(2).model.weights["dense.kernel"]
    assert np.array_equal(resumed.model.weights["dense.kernel"], whole)
    assert_close(whole, expected)
    assert abs(other - expected).max() > 0.01


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ([nk.RandomCrop(2)], (2, 2, 1), "would not match"),
        ([nk.RandomShift(1), nk.MaxPool(2)], (2, 2, 1), "cannot follow"),
        ([nk.Mixup(), nk.Mixup()], (4, 5, 1), "mixes its examples once"),
        ([nk.RandomCrop(5)], (5, 5, 1), "cannot cut 5 places along H"),
    ],
)
def test_targets_that_cannot_follow_are_refused(layers, shape, message):
    with pytest.raises(nk.Error, match=message):
        model = nk.Sequential(nk.Input(**IMAGE), *layers, nk.Conv(1, 1))
        nk.Trainer(model, "mse").step(np.ones((2, 4, 5, 1)), np.ones((2, *shape)))


def test_a_target_cannot_follow_two_branches_with_their_own_draws():
    x, flip, images = nk.Input(**IMAGE), nk.RandomFlip(), np.ones((2, 4, 5, 1))
    both = nk.Concat()(flip(x), flip(x))
    nk.Trainer(nk.Model(x, nk.Dense(1)(both)), "mse").step(images, np.ones(2))
    with pytest.raises(nk.UsageError, match="cannot follow both"):
        nk.Trainer(nk.Model(x, nk.Conv(1, 1)(both)), "mse").step(images, images)


def test_mixup_needs_a_trainer():
    with pytest.raises(nk.UsageError, match="mix the targets"):
        in_training(nk.Mixup(), np.ones((2, 4, 5, 1)))
