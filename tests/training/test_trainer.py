import numpy as np
import pandas as pd
import pytest
from comparisons import assert_close, assert_same_weights

import netkiln as nk

X = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
Y = X[:, :3].argmax(1)


def classifier(seed=0, optimizer=None):
    layers = nk.Dense(16, activation="relu"), nk.Dropout(0.1), nk.Dense(3)
    model = nk.Sequential(nk.Input(C=4), *layers, seed=0)
    optimizer = optimizer or nk.optim.adam(0.03)
    return nk.Trainer(model, "cross_entropy", optimizer, metrics=["accuracy"], seed=seed)


def regressor(loss="mse", **options):
    return nk.Trainer(nk.Sequential(nk.Input(C=1), nk.Dense(1, init=0)), loss, **options)


def test_fit_learns_and_reports_each_epoch():
    trainer = classifier()
    history = trainer.fit(X, Y, epochs=20, batch_size=8, validation=(X[:7], Y[:7]))
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert {len(values) for values in history.values()} == {20}
    assert history["loss"][-1] < history["loss"][0] / 3
    last = {name: history[f"val_{name}"][-1] for name in ("loss", "accuracy")}
    assert trainer.evaluate(X[:7], Y[:7]) == last
    accuracy = (trainer.model.predict(X).argmax(1) == Y).mean()
    assert trainer.evaluate(X, Y, batch_size=7)["accuracy"] == accuracy > 0.9
    with pytest.raises(nk.Error, match="Did you mean 'val_accuracy'"):
        history["val_acuracy"]


def test_a_seed_gives_the_same_bits_however_the_epochs_are_split():
    whole, split, other = classifier(), classifier(), classifier(seed=1)
    losses = whole.fit(X, Y, epochs=3, batch_size=8)["loss"]
    assert [split.fit(X, Y, batch_size=8)["loss"][0] for _ in range(3)] == losses
    assert_same_weights(split.model.weights, whole.model.weights)
    assert other.fit(X, Y, epochs=3, batch_size=8)["loss"] != losses


def test_each_epoch_visits_every_example_once_in_a_new_order():
    seen, count = nk.Weight(np.zeros(8), "K", dtype="float64"), nk.Weight(0.0)

    def recorder(output, target):
        seen.assign(nk.ops.where(nk.ops.arange("K", 8) == count, target.sum(), seen))
        count.assign(count + 1)
        return output

    regressor(recorder, seed=0).fit(np.ones((4, 1)), np.arange(4), epochs=2, batch_size=1)
    first, second = seen.numpy().reshape(2, 4).tolist()
    assert sorted(first) == sorted(second) == [0, 1, 2, 3] and first != second


def test_a_short_last_batch_counts_by_its_size():
    trainer, x, y = regressor(optimizer=nk.optim.sgd(0)), np.zeros((5, 1)), [1, 1, 1, 1, 4]
    for size in (1, 2, 5, 8):
        assert trainer.fit(x, y, batch_size=size)["loss"] == pytest.approx([4])
        assert trainer.evaluate(x, y, batch_size=size) == pytest.approx({"loss": 4})


def test_gradients_are_those_of_the_next_step_and_change_nothing():
    trainer = classifier(optimizer=nk.optim.sgd(0.5))
    trainer.step(X, Y)
    trainer.rate = 1
    before = dict(trainer.model.weights)
    gradients = trainer.gradients(X, Y)
    trainer.explain(X, Y), trainer.evaluate(X, Y)
    assert_same_weights(trainer.model.weights, before)
    assert type(trainer.step(X, Y)) is float
    for name, gradient in gradients.items():
        assert_close(before[name] - trainer.model.weights[name], gradient, "float32")


def test_freezing_takes_effect_in_an_existing_trainer():
    trainer, x, y = regressor(), [[1.0]], [1.0]
    trainer.step(x, y)
    trainer.model.freeze("dense.kernel")
    before = dict(trainer.model.weights)
    trainer.step(x, y)
    assert trainer.model.weights["dense.kernel"] == before["dense.kernel"]
    assert trainer.model.weights["dense.bias"] > before["dense.bias"]
    assert list(trainer.gradients(x, y)) == ["dense.bias"]


def test_targets_as_users_hold_them():
    trainer = classifier()
    expected = trainer.evaluate(X, Y)
    for y in (Y[:, None], Y.tolist(), Y.astype("u1"), Y.astype("f8"), pd.Series(Y), Y.astype("O")):
        assert trainer.evaluate(pd.DataFrame(X, dtype="f8"), y) == pytest.approx(expected, rel=1e-6)


def test_a_flat_target_for_one_output_is_not_broadcast():
    trainer = regressor()
    trainer.model.weights["dense.kernel"] = [[1]]
    x, y = np.float32([[1], [2], [3]]), np.float32([1, 2, 6])
    assert trainer.evaluate(x, y) == trainer.evaluate(x, y[:, None]) == {"loss": 3}


def test_own_losses_and_metrics_on_some_of_several_outputs():
    def absolute(output, target):
        return abs(output - target)

    source = nk.Input(C=1)
    model = nk.Model(source, {name: nk.Dense(1, init=1)(source) for name in "abc"})
    trainer = nk.Trainer(model, {"a": absolute, "c": "mse"}, metrics={"c": [absolute]})
    scores = trainer.evaluate([[1.0], [2.0]], {"c": [4.0, 3.0], "a": [0.0, 0.0]})
    assert scores == {"loss": 1.5 + 5, "a_loss": 1.5, "c_loss": 5, "c_absolute": 2}


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    trainer = regressor(optimizer=nk.optim.sgd(0))
    trainer.fit([[1.0]], [2.0], progress=False)
    assert capsys.readouterr() == ("", "")
    trainer.fit([[1.0]], [2.0], epochs=2)
    out, err = capsys.readouterr()
    assert out == "" and ("epoch 2/2  loss 4" in err if terminal else err == "")


def spoiled(value):
    return np.array([*Y[:-1], value])


@pytest.fixture(scope="module")
def trained():
    trainer = classifier()
    trainer.step(X, Y)
    return trainer


@pytest.mark.parametrize("method", ["step", "gradients", "evaluate", "fit"])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, spoiled(3), r"^cross_entropy: A label must be a whole number in 0\.\.2, but is 3"),
        (X, spoiled(-1), r"0\.\.2, but is -1"),
        (X, spoiled(2**32), "but is 4294967296"),
        (X, spoiled(0.5), r"but is 0\.5"),
        (X, spoiled(np.nan), "but is nan"),
        (X, np.eye(4)[Y], r"shape of the output, .*C=3.*C=4"),
        (X, 2 * np.eye(3)[Y], "must sum to 1, but sum to 2"),
        (X, Y[:, None, None], r"target must have the axes .* shape \(40, 1, 1\)"),
        (X, Y[:-1], "target has 39 examples, but 'input' has 40"),
        (X, Y.astype(str), "target must hold real numbers"),
        (X, None, "target y is missing"),
        (X[:0], Y[:0], "'input' is empty"),
        (X[:, :3], Y, r"'input' must be float32\(N, C=4\), but has the shape \(40, 3\)"),
        ({"x": X}, Y, "'input' is missing, 'x' is unknown"),
    ],
)
def test_bad_data_is_refused_and_the_weights_stay(trained, method, x, y, message):
    before = dict(trained.model.weights)
    with pytest.raises(nk.Error, match=message):
        getattr(trained, method)(x, y)
    assert_same_weights(trained.model.weights, before)


def test_a_fit_that_meets_bad_data_late_leaves_no_trace():
    trainer, untouched = classifier(), classifier()
    with pytest.raises(nk.DataError):
        trainer.fit(X, spoiled(3), batch_size=8, shuffle=False)
    with pytest.raises(nk.DataError, match=r"^validation: .*but is 3"):
        trainer.fit(X, Y, batch_size=8, validation=(X, spoiled(3)))
    assert trainer.fit(X, Y, batch_size=8) == untouched.fit(X, Y, batch_size=8)
    assert_same_weights(trainer.model.weights, untouched.model.weights)


SOURCE = nk.Input(C=4)


@pytest.mark.parametrize(
    "layers",
    [
        [nk.Dense(3), nk.Softmax()],
        [nk.Dense(3, activation="softmax")],
        [nk.Dense(3, activation=nk.ops.softmax), nk.Flatten()],
        [nk.Dense(3, activation=lambda x: nk.ops.exp(x) / nk.ops.exp(x).sum("C"))],
        [nk.Sequential(SOURCE, nk.Softmax())],
    ],
)
def test_a_softmax_under_cross_entropy_is_refused_with_the_fix(layers):
    model = nk.Sequential(SOURCE, *layers)
    message = r"takes logits.*softmax.*nk\.Sequential\(model, nk\.Softmax\(\)\)"
    with pytest.raises(nk.UsageError, match=message):
        nk.Trainer(model, "cross_entropy")
    with pytest.raises(nk.UsageError, match=message):
        nk.compile(x="N C", y="N")(lambda x, y: nk.losses.cross_entropy(model(x), y))(X, Y)


@pytest.mark.parametrize(
    "ending",
    [
        [nk.Softmax(), nk.LastStep()],
        [nk.LastStep(), nk.Softmax(), nk.Dropout(0.1)],
        [nk.LastStep(), nk.Recompute(nk.Softmax())],
    ],
    ids=repr,
)
def test_a_softmax_is_refused_behind_layers_that_keep_its_probabilities(ending):
    model = nk.Sequential(nk.Input(T=None, C=3), nk.Dense(2), *ending)
    with pytest.raises(nk.UsageError, match="takes logits"):
        nk.Trainer(model, "cross_entropy")


def test_a_softmax_inside_the_network_is_allowed():
    model = nk.Sequential(SOURCE, nk.Softmax(), nk.Dense(3, init=0), nk.LogSoftmax())
    assert nk.Trainer(model, "cross_entropy").evaluate(X, Y)["loss"] == pytest.approx(np.log(3))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: regressor("crossentropy"), "Unknown loss .* Did you mean 'cross_entropy'"),
        (lambda: regressor({"head": "mse"}), "Unknown output 'head'"),
        (lambda: regressor(metrics=["acc"]), "Unknown metric 'acc'.*'accuracy'"),
        (lambda: regressor(metrics=["mse", "mse"]), "Two results are named 'mse'"),
        (lambda: regressor(optimizer="adamm"), "Did you mean 'adam'"),
        (lambda: regressor(optimizer=nk.optim.adam), r"such as nk\.optim\.adam\(1e-3\)"),
        (lambda: nk.Trainer(nk.Dense(2), "mse"), r"needs an nk\.Model"),
        (lambda: regressor().fit([[1]], [1], batch_size=0), "batch_size must be"),
        (lambda: regressor().fit([[1]], [1], epochs=1.5), "epochs must be"),
        (lambda: regressor().fit([[1]], [1], validation=X), "validation is a pair"),
        (lambda: regressor().fit([[1]], [1], validation=(X, Y)), "^validation: The input"),
        (lambda: regressor().step([[1]], [[1, 2]]), r"^mse: .*C=1.*C=2.*Nothing is broadcast"),
        (lambda: nk.Trainer(nk.Sequential(SOURCE), "mse").step(X, Y), "Nothing is broadcast"),
        (lambda: regressor("cross_entropy"), "two or more classes.*binary_cross_entropy"),
        (lambda: regressor(lambda output, y: 1.0).step([[1]], [1]), "must return a tensor"),
        (lambda: regressor(lambda a, b: np.mean(a - b)).step([[1]], [1]), r"with nk\.ops"),
        (lambda: nk.losses.mse(X, X), r"works on tensors.*trainer\.evaluate"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(nk.Error, match=message):
        mistake()
