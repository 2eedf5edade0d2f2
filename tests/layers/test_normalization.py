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
    model.weights["batch_norm.mean"] = peer.running_mean.fill_(0.5).numpy()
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
    peer, rows = torch.nn.BatchNorm1d(3, momentum=1).double(), torch.tensor(x[valid])
    rows.requires_grad_()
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


def test_the_start_of_the_statistics_counts_for_nothing(rng, tmp_path):
    model = nk.Sequential(nk.Input(C=2), nk.BatchNorm(), dtype="float64")
    batches, shares = rng.normal(2000, 10, (3, 8, 2)), [0.81, 0.9, 1]
    for x in batches:
        training_pass(model, "N C")(x)
        nk.Trainer(model.copy(), "mse").save(tmp_path / "trainer.nk")
        model = nk.Trainer.load(tmp_path / "trainer.nk").model
    assert_close(statistics(model)["mean"], np.average(batches.mean(1), 0, shares))
    assert_close(statistics(model)["variance"], np.average(batches.var(1, ddof=1), 0, shares))
    assert [name[11:] for name in model.weights] == ["scale", "bias", "mean", "variance"]


def far_from_zero(rng, rows=128):
    x = rng.normal(2000, 10, (rows, 3)).astype("float32")
    model = nk.Sequential(nk.Input(C=3), nk.Dense(8), nk.BatchNorm(), nk.Dense(1), seed=0)
    return nk.Trainer(model, "mse", nk.optim.adam(0.01), seed=0), x, (x[:, :1] - 2000) / 10


@pytest.mark.parametrize("way", ["arrays", "one more row", "generator"])
def test_evaluate_agrees_with_a_short_run_behind_weights_that_move(rng, way):
    trainer, x, y = far_from_zero(rng, 128 + (way == "one more row"))
    batches = [(x[i : i + 32], y[i : i + 32]) for i in range(0, 128, 32)] * 10
    if way == "generator":
        trainer.fit(iter(batches), progress=False)
    else:
        trainer.fit(x, y, epochs=10, progress=False)
    in_training = ((training_pass(trainer.model.copy(), "N C")(x) - y) ** 2).mean()
    assert trainer.evaluate(x, y)["loss"] == pytest.approx(in_training, abs=0.02)


def test_a_step_of_ones_own_leaves_the_statistics_of_the_new_weights(rng):
    trainer, x, y = far_from_zero(rng)
    model, hidden = trainer.model, trainer.model.cut("dense")

    @nk.compile(x="N C", y="N C")
    def step(x, y):
        trainer.updater.minimize(nk.losses.mse(model(x, training=True), y))

    for _ in range(10):
        step(x, y)
    inputs = hidden.predict(x)
    assert (abs(statistics(model)["mean"] - inputs.mean(0)) < 0.2 * inputs.std(0)).all()


def tame(rng, rows, optimizer=None):
    x = rng.normal(size=(rows, 2)).astype("float32")
    model = nk.Sequential(nk.Input(C=2), nk.Dense(8), nk.BatchNorm(), nk.Dense(1), seed=0)
    return nk.Trainer(model, "mse", optimizer or nk.optim.adam(0.01), seed=0), x, x[:, :1]


def in_batches(x, y, size=32):
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]


def mean_is_off_by(model, x):
    """In standard deviations, in the worst channel."""
    inputs = model.cut("dense").predict(x)
    return (abs(statistics(model)["mean"] - inputs.mean(0)) / inputs.std(0)).max()


@pytest.mark.parametrize("kind", [list, iter])
def test_a_short_last_batch_does_not_decide_the_statistics(rng, kind):
    trainer, x, y = tame(rng, 642)
    x[-2:] = [[2, 2], [2.01, 2.01]]
    trainer.fit(kind(in_batches(x, y) * 3), progress=False)
    assert mean_is_off_by(trainer.model, x) < 0.4
    variance = trainer.model.cut("dense").predict(x).var(0)
    assert statistics(trainer.model)["variance"] == pytest.approx(variance, rel=0.3)


@pytest.mark.parametrize("way", ["arrays", "list", "iterator", "step"])
def test_a_step_on_a_few_other_rows_moves_statistics_by_the_momentum(rng, way):
    trainer, x, y = tame(rng, 640)
    trainer.fit(x, y, epochs=2, progress=False)
    trainer.rate, before = 0, statistics(trainer.model)["mean"]
    few = x[:8] + 2, y[:8]
    if way == "step":
        trainer.step(*few)
    else:
        data = {"arrays": few, "list": [[few]], "iterator": [iter([few])]}[way]
        trainer.fit(*data, progress=False)
    expected = 0.9 * before + 0.1 * trainer.model.cut("dense").predict(few[0]).mean(0)
    assert_close(statistics(trainer.model)["mean"], expected, "float32")


def test_many_short_fits_leave_the_statistics_of_one_long_one(rng):
    trainer, x, y = far_from_zero(rng)
    other = far_from_zero(rng)[0]
    trainer.fit(x, y, epochs=3, progress=False)
    for _ in range(3):
        other.fit(x, y, progress=False)
    assert_same_weights(dict(other.model.weights), dict(trainer.model.weights))


def test_statistics_stand_for_all_of_the_ordered_rows(rng):
    trainer, x, y = tame(rng, 3200, nk.optim.sgd(0))
    x[:, 1] += np.linspace(0, 6, len(x))
    trainer.fit(x, y, shuffle=False, progress=False)
    assert mean_is_off_by(trainer.model, x) < 0.1


def test_batches_of_unlike_rows_are_not_taken_for_moving_weights(rng):
    trainer, x, y = tame(rng, 1280, nk.optim.sgd(0))
    x[:, 1] += np.arange(len(x)) // 32 % 4
    trainer.fit(iter(in_batches(x, y)), progress=False)
    assert mean_is_off_by(trainer.model, x) < 0.2


def test_a_skipped_batch_is_not_measured(rng):
    chain = nk.optim.Optimizer(nk.optim.SkipNonFinite(), nk.optim.adam(0.01))
    trainer, x, y = tame(rng, 128, chain)
    x[5, 1] = 1e18
    trainer.fit(x, y, shuffle=False, progress=False)
    assert trainer.updater.skipped == 1
    assert mean_is_off_by(trainer.model, x[32:]) < 1e-3


def test_averaged_weights_have_statistics_of_their_own(rng):
    start, x, y = far_from_zero(rng)
    chain = nk.optim.Optimizer(nk.optim.adam(0.03), nk.optim.Average(0.9))
    trainer = nk.Trainer(start.model, "mse", chain, seed=0)
    trainer.fit(x, y, epochs=3, progress=False)
    before = dict(trainer.model.weights)
    with trainer.updater.averaged():
        assert mean_is_off_by(trainer.model, x) < 0.01
    assert_same_weights(dict(trainer.model.weights), before)


def test_a_lone_row_pulls_on_no_weight_before_the_norm(rng):
    trainer, x, y = far_from_zero(rng)
    trainer.fit(x, y, progress=False)
    gradients = trainer.gradients(x[:1], y[:1])
    assert not gradients["dense.kernel"].any() and gradients["batch_norm.scale"].any()


def test_a_last_row_joins_others_and_counts_once(rng):
    trainer, x, y = far_from_zero(rng, 9)
    trainer.rate, step = 0, training_pass(trainer.model.copy(), "N C")
    outputs = np.vstack([step(part) for part in np.split(x, [4, 7])])
    history = trainer.fit(x, y, batch_size=4, shuffle=False, progress=False)
    assert trainer.steps == 3
    assert history["loss"] == pytest.approx([((outputs - y) ** 2).mean()], rel=1e-3)


@pytest.mark.parametrize("epochs_before", [0, 1])
def test_assigned_statistics_just_move_by_the_momentum(rng, epochs_before):
    trainer, x, y = far_from_zero(rng)
    trainer.fit(x, y, epochs=epochs_before, progress=False)
    trainer.model.weights["batch_norm.mean"] = np.full(8, 5.0)
    for _ in range(2):
        before, inputs = statistics(trainer.model), trainer.model.cut("dense").predict(x)
        trainer.fit(x, y, batch_size=128, progress=False)
        expected = 0.9 * before["mean"] + 0.1 * inputs.mean(0)
        assert_close(statistics(trainer.model)["mean"], expected, "float32")


def test_a_lone_row_after_sound_batches_goes_by_the_statistics_and_leaves_them(rng):
    model = nk.Sequential(nk.Input(C=2), nk.BatchNorm())
    model.weights.update({"batch_norm.scale": [2, 3], "batch_norm.bias": [1, -1]})
    step, x = training_pass(model, "N C"), rng.normal(5, 2, (8, 2))
    step(x)
    assert_close(step(x[:1]), [[1, -1]], "float32")  # new statistics may be stale
    for _ in range(30):
        step(x)
    before = statistics(model)
    assert_close(step(x[:1]), model.predict(x[:1]), "float32")
    assert_same_weights(statistics(model), before)


@pytest.mark.parametrize("epochs_before", [0, 1])
def test_batch_norm_at_a_batch_size_of_one_is_refused(rng, epochs_before):
    trainer, x, y = far_from_zero(rng)
    trainer.fit(x, y, epochs=epochs_before, progress=False)
    before = dict(trainer.model.weights)
    with pytest.raises(nk.DataError, match=r"batch_norm: It normalizes over one value"):
        trainer.fit(x, y, batch_size=1, progress=False)
    assert_same_weights(dict(trainer.model.weights), before)
    with pytest.raises(nk.DataError, match=r"batch_norm: It normalizes over one value"):
        trainer.fit(list(zip(x[:, None], y[:, None])), progress=False)


@pytest.mark.parametrize(
    "layer",
    [
        nk.LayerNorm(),
        nk.RMSNorm(),
        nk.GroupNorm(1),
        nk.Softmax(),
        nk.LogSoftmax(),
        nk.Cosine(1),
        nk.L2Normalize(),
    ],
    ids=repr,
)
def test_training_through_a_normalization_of_one_value_is_refused(rng, layer):
    model, x = nk.Sequential(nk.Input(C=2), nk.Dense(1), layer), rng.normal(size=(4, 2))
    assert model.predict(x).shape == (4, 1)
    with pytest.raises(nk.ShapeError, match="normalizes over one value"):
        nk.Trainer(model, "mse").step(x, x[:, 0])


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
    trainer.step(x + 1, y)
    assert_close(statistics(model)["mean"], x.mean(0) + 0.1 / 0.19, "float32")


def test_only_a_training_step_moves_the_statistics_and_only_once(rng):
    model = nk.Sequential(nk.Input(C=3), nk.Recompute(nk.BatchNorm()), seed=0)
    trainer = nk.Trainer(model, loss="mse", optimizer=nk.optim.sgd(0.01))
    x, before = rng.normal(5, 2, (7, 3)), dict(model.weights)
    trainer.evaluate(x, x)
    trainer.gradients(x, x)
    assert_same_weights(dict(model.weights), before)
    trainer.step(x, x)
    trainer.step(x + 1, x)
    (mean,) = (value for name, value in model.weights.items() if name.endswith(".mean"))
    assert_close(mean, x.mean(0) + 0.1 / 0.19, "float32")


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
