"""The data that `fit` takes, what stops it, its callbacks and its workers."""

import copy
import itertools
import os
import signal
import threading
import tracemalloc
from unittest.mock import Mock, call

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from comparisons import assert_close, assert_same_weights
from torch.utils.data import DataLoader, TensorDataset

import netkiln as nk
from netkiln import optim
from netkiln.callbacks import Callback, Checkpoint, EarlyStopping, TensorBoard

X = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
Y = X[:, :3].argmax(1)
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 40, 8)]


def classifier(optimizer=None, *layers):
    layers = *layers, nk.Dense(16, activation="relu"), nk.Dropout(0.1), nk.Dense(3)
    model = nk.Sequential(nk.Input(C=4), *layers, seed=0)
    optimizer = optimizer or optim.adam(0.03)
    return nk.Trainer(model, "cross_entropy", optimizer, metrics=["accuracy"], seed=0)


def regressor(optimizer, **options):
    """Its output is its bias, if the input is zero."""
    model = nk.Sequential(nk.Input(C=1), nk.Dense(1, init=0), dtype="float64")
    return nk.Trainer(model, options.pop("loss", "mse"), optimizer, seed=0, **options)


def test_every_kind_of_data_gives_the_same_run(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(X.astype(">f8")))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), batch_size=8)
    plain, cut = classifier(), {"batch_size": 8, "shuffle": False}
    expected = plain.fit(X, Y, epochs=2, validation=BATCHES, **cut)
    for arguments, options in (
        ((mapped, Y.astype("int8")), cut),
        (({"input": X}, {"output": Y.tolist()}), cut),
        ((loader,), {}),
        ((itertools.cycle(BATCHES),), {"steps_per_epoch": 5}),
    ):
        trainer = classifier()
        assert trainer.fit(*arguments, epochs=2, validation=loader, **options) == expected
        assert_same_weights(trainer.model.weights, plain.model.weights)
    stepped = classifier()
    for batch in 2 * BATCHES:
        stepped.step(*batch)
    assert stepped.steps == plain.steps == 10
    assert_close(
        stepped.model.weights["dense.kernel"], plain.model.weights["dense.kernel"], "float32"
    )


def test_steps_per_epoch_go_round_a_list():
    trainer, batches = regressor(optim.sgd(0)), [([[0.0]], [y]) for y in (1.0, 2.0, 3.0)]
    assert trainer.fit(batches, epochs=3, steps_per_epoch=2)["loss"] == [2.5, 5, 6.5]


def test_a_validation_share_is_apart_from_the_rest_and_the_same_in_each_fit():
    trainer, x, y = regressor(optim.sgd(0), loss="mae"), np.zeros((16, 1)), 2.0 ** np.arange(16)
    first, second = (trainer.fit(x, y, batch_size=4, validation=0.25) for _ in range(2))
    seen, held = round(first["loss"][0] * 12), round(first["val_loss"][0] * 4)
    assert first == second and seen ^ held == 2**16 - 1 and held.bit_count() == 4
    assert held not in (0xF, 0xF000)


@pytest.mark.parametrize("order", ["C", "F"])
def test_memory_does_not_grow_with_a_mapped_set_or_with_epochs(tmp_path, order):
    trainer = nk.Trainer(nk.Sequential(nk.Input(C=256), nk.Dense(1)), "mse", metrics=["r2"])

    def peak(rows, epochs):
        x = np.memmap(tmp_path / f"{rows}", "float64", "w+", shape=(rows, 256), order=order)
        tracemalloc.start()
        trainer.fit(x, x[:, 0], epochs=epochs, validation=0.2, progress=False)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1280, 1)
    small, index = peak(1280, 1), 3 * 8 * 12800
    assert peak(1280, 10) < 1.1 * small and peak(12800, 1) < 1.1 * small + index + 2**20


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_stops_fit_before_its_step(poison):
    x, trainer, expected = X.copy(), classifier(), classifier()
    x[25] = poison
    expected.fit(X, Y, batch_size=8)
    expected.fit(BATCHES[:3])
    trainer.fit(X, Y, batch_size=8)
    with pytest.raises(nk.DataError, match=r"^The loss is (nan|inf) at step 9, which was not"):
        trainer.fit(x, Y, batch_size=8, shuffle=False)
    with pytest.raises(nk.DataError, match="at step 9"):
        trainer.step(x[24:32], Y[24:32])
    assert_same_weights(trainer.model.weights, expected.model.weights)
    trainer.fit(X, Y, batch_size=8, shuffle=False)
    assert (trainer.epochs, trainer.steps) == (2, 10)


def test_skip_non_finite_lets_fit_go_on_without_that_batch():
    chain = optim.Optimizer(optim.SkipNonFinite(), optim.adam(0.03))
    trainer, expected = (classifier(chain, nk.BatchNorm()) for _ in range(2))
    bad = X[:8] * np.nan, Y[:8]
    assert trainer.fit([*BATCHES, bad]) == expected.fit(BATCHES)
    assert_same_weights(trainer.model.weights, expected.model.weights)
    with pytest.raises(nk.DataError, match="No step of this epoch, up to step 7"):
        trainer.fit([bad])


def rooted(optimizer=None):
    """Its loss is finite at a target of 0, and its gradient is not. Else the bias rises by 1."""

    def loss(output, y):
        return nk.ops.sqrt(y + (output - nk.ops.stop_gradient(output)) * (y == 0)) - output

    return regressor(optimizer or optim.sgd(1), loss=loss, metrics=["auc"])


def zero_at(step, count=260):
    return np.zeros((count, 1)), np.arange(1, count + 1) != step


@pytest.mark.parametrize("step", [1, 137, 260])
def test_a_gradient_that_is_not_finite_leaves_the_run_of_before_its_step(step):
    trainer, options = rooted(), {"batch_size": 1, "shuffle": False}
    with pytest.raises(nk.DataError, match=rf"'dense\..*in step {step}, .*SkipNonFinite"):
        trainer.fit(*zero_at(step), **options)
    assert trainer.model.weights["dense.bias"] == trainer.steps == step - 1
    assert trainer.fit(*zero_at(0), **options)["loss"] == [1 - 259 / 2]


def test_every_kind_of_fit_stops_just_before_a_gradient_that_is_not_finite(tmp_path):
    (x, y), saving = zero_at(138), Checkpoint(tmp_path / "run.nk", steps=46)
    for data, options in (
        ([zip(x[:, None], y[:, None])], {}),
        ((x, y), {"batch_size": 1, "shuffle": False, "callbacks": [saving]}),
        ((x, y), {"batch_size": 1, "workers": 2}),
    ):
        trainer = rooted()
        with pytest.raises(nk.DataError, match="would become nan in step"):
            trainer.fit(*data, **options)
        assert trainer.model.weights["dense.bias"] == trainer.steps
        assert trainer.steps == 137 or "workers" in options
    assert nk.load(saving.path).weights["dense.bias"] == 92


@pytest.mark.parametrize("is_share", [True, False])
def test_a_validation_loss_of_nan_is_an_error_that_takes_the_run_back(is_share):
    trainer, x = classifier(optim.Optimizer(optim.SkipNonFinite(), optim.adam())), X.copy()
    x[::4, 0], before = np.nan, dict(trainer.model.weights)
    with pytest.raises(nk.DataError, match="validation: Its loss is nan"):
        trainer.fit(x if is_share else X, Y, batch_size=1, validation=0.5 if is_share else (x, Y))
    assert_same_weights(trainer.model.weights, before)


@pytest.mark.parametrize("kind", [EarlyStopping, Checkpoint])
def test_a_score_that_does_not_exist_cannot_be_monitored(kind, tmp_path):
    trainer = regressor(optim.sgd(), loss="binary_cross_entropy", metrics=["auc"])
    callback = kind(*[tmp_path / "run.nk"][kind is EarlyStopping :], monitor="val_auc")
    with pytest.raises(nk.DataError, match="cannot rank epochs by 'val_auc', which is nan"):
        trainer.fit([[0.0], [1.0]], [0, 1], validation=([[0.0]], [1]), callbacks=[callback])


def test_where_no_position_counts_there_is_no_score_and_no_update():
    model = nk.Sequential(nk.Input(T=None, C=4), nk.Dense(1), seed=0)
    trainer = nk.Trainer(model, "mse", optim.adamw(0.1))
    x, y, nowhere = X.reshape(4, 10, 4), np.ones((4, 10)), np.zeros((4, 10), bool)
    trainer.step(x, y)
    before = dict(model.weights)
    trainer.step(x, nk.Masked(y, nowhere))
    for run in (trainer.fit, trainer.evaluate):
        for data, weight in ((nk.Masked(x, nowhere), y), None), ((x, y), np.zeros(4)):
            with pytest.raises(nk.DataError, match="No position counts"):
                run(*data, sample_weight=weight)
    assert_same_weights(model.weights, before)


def test_fit_keeps_no_copy_of_frozen_weights():
    layers = nk.Embedding(100_000, 16), nk.Dense(3)
    model = nk.Sequential(nk.Input(dtype="int32"), *layers)
    model.freeze("embedding")
    trainer = nk.Trainer(model, "cross_entropy")
    trainer.fit(Y, Y)
    tracemalloc.start()
    trainer.fit(Y, Y, epochs=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 16 * 4 / 2


def test_a_weight_that_is_infinite_on_purpose_is_no_fault():
    trainer = classifier()
    trainer.model.weights["dense_1.bias"] = [0, 0, -np.inf]
    assert np.isfinite(trainer.fit(X, Y % 2, batch_size=8)["loss"]).all()


def test_skip_non_finite_skips_a_loss_that_overflows_while_its_gradient_does_not():
    trainer = regressor(optim.Optimizer(optim.SkipNonFinite(), optim.sgd(0.5)))
    assert trainer.step([[0.0]], [1e200]) == np.inf and trainer.step([[0.0]], [3.0]) == 9
    assert trainer.model.weights["dense.bias"] == 3


def test_weights_as_pandas_holds_them():
    by_count = pd.Series({2: 5.0, 1: 1.0, 0: 0.5})  # as value_counts orders them
    column, trainer = pd.DataFrame({"weight": X[:, 0] ** 2}), classifier(optim.sgd(0))
    with nk.settings(engine="numpy"):
        held = copy.deepcopy(trainer).fit(X, Y, class_weight=by_count, sample_weight=column)
        assert held == trainer.fit(X, Y, class_weight=[0.5, 1, 5], sample_weight=X[:, 0] ** 2)


def drifting(**options):
    """The bias takes the values 1, 2, 3, ..., and the validation wants it at 3."""
    trainer = regressor(options.pop("optimizer", optim.sgd(1)), loss="mae")
    return trainer, trainer.fit([[0.0]], [100.0], validation=([[0.0]], [3.0]), **options)


@pytest.mark.parametrize(
    ("stopping", "epochs", "ran", "bias"),
    [
        (EarlyStopping(patience=2), 20, 5, 3),
        (EarlyStopping(patience=2), 4, 4, 3),
        (EarlyStopping(patience=2, restore_best=False), 20, 5, 5),
        (EarlyStopping(patience=3, min_delta=2), 20, 4, 3),
        (EarlyStopping("loss", patience=1, mode="max"), 20, 2, 1),
    ],
)
def test_early_stopping(stopping, epochs, ran, bias):
    trainer, history = drifting(epochs=epochs, callbacks=[stopping])
    assert len(history["loss"]) == trainer.epochs == ran
    assert trainer.model.weights["dense.bias"] == bias


def test_early_stopping_never_brings_back_the_weights_of_a_run_that_went_on_without_it():
    def interrupt(trainer, scores):
        raise KeyboardInterrupt

    trainer, data = regressor(optim.sgd(1), loss="mae"), ([[0.0]], [100.0])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(*data, validation=([[0.0]], [1.0]), callbacks=[EarlyStopping(), interrupt])
    trainer.fit(*data, epochs=9)
    trainer.fit(*data, epochs=9, validation=([[0.0]], [12.5]), callbacks=[EarlyStopping()])
    assert trainer.model.weights["dense.bias"] == 12


def test_training_on_averaged_weights_is_refused_since_it_would_be_undone():
    trainer, data = regressor(optim.Optimizer(optim.sgd(), optim.Average())), ([[0.0]], [1.0])
    trainer.step(*data)
    with trainer.updater.averaged(), pytest.raises(nk.UsageError, match="would undo it"):
        trainer.fit(*data)
    with pytest.raises(nk.UsageError, match="Train after the block"), trainer.updater.averaged():
        trainer.step(*data)


def test_checkpoints_by_epoch_and_of_the_best(tmp_path):
    every = Checkpoint(tmp_path / "{epoch:02d}.nk", epochs=2)
    drifting(epochs=5, callbacks=[every, Checkpoint(tmp_path / "best.nk", monitor="val_loss")])
    biases = {x.stem: nk.load(x).weights["dense.bias"] for x in tmp_path.iterdir()}
    assert biases == {"02": 2, "04": 4, "best": 3}


def test_a_best_epoch_that_was_not_written_does_not_bar_the_next(tmp_path, monkeypatch):
    trainer, best = drifting(epochs=2)[0], Checkpoint(tmp_path / "best.nk", monitor="val_loss")
    options = {"validation": ([[0.0]], [3.0]), "callbacks": [best]}
    with monkeypatch.context() as patch, pytest.raises(nk.FileError, match="No space"):
        patch.setattr(os, "fsync", Mock(side_effect=OSError(28, "No space left on device")))
        trainer.fit([[0.0]], [100.0], **options)
    trainer.fit([[0.0]], [100.0], **options)
    assert nk.load(best.path).weights["dense.bias"] == 4


def test_what_would_fail_after_an_epoch_fails_before_the_first_step(tmp_path):
    trainer = classifier(optim.adam(schedule=optim.Plateau()))
    with pytest.raises(nk.Error, match=r"^Plateau: Unknown score 'val_loss'"):
        trainer.fit(X, Y)
    with pytest.raises(nk.UsageError, match="is a folder"):
        trainer.fit(X, Y, validation=0.2, callbacks=[Checkpoint(tmp_path)])
    for save in (Checkpoint, trainer.save):
        with pytest.raises(nk.UsageError, match="names another format"):
            save(tmp_path / "run.onnx")
    with pytest.raises(nk.UsageError, match="nothing to plot"):
        classifier().history.plot()
    assert trainer.steps == 0


def test_each_epoch_is_reported_to_the_optimizer():
    chain = optim.Optimizer(optim.sgd(1), optim.Plateau(decay=0.5, patience=0))
    _, history = drifting(epochs=6, optimizer=chain)
    assert history["val_loss"] == [2, 1, 0, 1, 1.5, 1.75]


def test_own_callbacks_and_tensorboard():
    class Own(Callback):
        def on_fit_begin(self, trainer):
            seen.append("begin")

        def on_step_end(self, trainer, loss):
            seen.append(loss)

        def on_fit_end(self, trainer):
            seen.append("end")

    def at_epoch_end(trainer, scores):
        seen.append(scores)
        if trainer.epochs == 2:
            trainer.stop()

    seen, writer = [], Mock()
    drifting(epochs=9, callbacks=[Own(), at_epoch_end, TensorBoard(writer, steps=2)])
    scores = {"loss": 100, "val_loss": 2}, {"loss": 99, "val_loss": 1}
    assert seen == ["begin", 100, scores[0], 99, scores[1], "end"]
    assert writer.add_scalar.mock_calls == [
        *(call(name, value, 1) for name, value in scores[0].items()),
        call("step_loss", 99, 2),
        *(call(name, value, 2) for name, value in scores[1].items()),
    ]
    assert writer.flush.call_count == 2


def test_plot_has_a_panel_for_each_score():
    matplotlib.use("agg")
    history = nk.History({"loss": [3, 2], "$^$": [0, 1], "val_loss": [4, 5]})
    figure = history.plot()
    figure.canvas.draw()
    panels = {x.get_title(): [list(line.get_ydata()) for line in x.lines] for x in figure.axes}
    assert panels == {"loss": [[3, 2], [4, 5]], "$^$": [[0, 1]]}
    assert len(history.plot("loss").axes) == 1


def test_workers_lose_no_update_and_share_the_optimizer_with_plain_steps():
    trainer = regressor(optim.sgd(1), loss=lambda output, y: output * y, metrics=["auc"])
    x, y = np.zeros((2000, 1)), np.ones(2000)
    trainer.step(x[:1], y[:1])
    trainer.fit(x, y, batch_size=1, workers=4, epochs=2)
    assert trainer.model.weights["dense.bias"] == -4001 == -trainer.steps
    assert trainer.updater.state["dense.bias:step"].numpy() == 4001


def test_workers_learn_and_count_every_example():
    history = classifier().fit(X, Y, batch_size=8, workers=2, epochs=20, validation=(X, Y))
    assert history["val_accuracy"][-1] > 0.9
    y = np.arange(500.0)
    history = regressor(optim.sgd(0), loss="mae").fit(
        np.zeros((500, 1)), y, batch_size=1, workers=3
    )
    assert history["loss"] == [y.mean()]


def test_workers_take_an_iterable_that_fills_the_same_arrays_again():
    def batches():
        x, y = np.zeros((1, 1)), np.zeros(1)
        for y[0] in range(200):
            yield x, y

    assert regressor(optim.sgd(0), loss="mae").fit(batches(), workers=3)["loss"] == [99.5]


def test_errors_and_ctrl_c_end_all_workers():
    def interrupting():
        yield from BATCHES
        os.kill(os.getpid(), signal.SIGINT)
        yield from itertools.cycle(BATCHES)

    trainer, threads = classifier(), threading.active_count()
    with pytest.raises(nk.DataError, match="The loss is nan at step"):
        trainer.fit([*BATCHES, (X[:8] * np.nan, Y[:8])], workers=2)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(interrupting(), workers=2, progress=False)
    assert threading.active_count() == threads
    assert trainer.updater.state["dense.bias:step"].numpy() == trainer.steps


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((iter(BATCHES),), {"epochs": 2}, "x is an iterator, which serves only once"),
        ((X, Y), {"epochs": 2, "validation": iter(BATCHES)}, "validation is an iterator"),
        (([],), {}, "batches ran out after 0"),
        ((iter(BATCHES),), {"steps_per_epoch": 9}, "batches ran out after 5"),
        (([X, X],), {}, r"iterable of batches \(x, y\).*gave a ndarray"),
        ((BATCHES,), {"batch_size": 8}, "batch_size is for arrays"),
        ((BATCHES,), {"validation": 0.1}, "share for validation needs arrays"),
        ((iter(BATCHES),), {"class_weight": "balanced"}, "use up an iterator"),
        ((X, Y), {"steps_per_epoch": 2}, "steps_per_epoch is for iterables"),
        ((X, Y), {"validation": 0.001}, "leaves none for validation"),
        ((X, Y), {"validation": 20}, "validation must be .* below 1"),
        ((X, Y), {"callbacks": [EarlyStopping()]}, "^EarlyStopping: Unknown score 'val_loss'"),
        ((X, Y), {"callbacks": [EarlyStopping]}, "A callback is an object"),
        ((X, Y), {"workers": 0}, "workers must be"),
        (
            (X, Y),
            {"workers": 2, "callbacks": [TensorBoard(Mock(), steps=1)]},
            "TensorBoard by step",
        ),
        ((X, Y), {"truncate": 2}, r"^truncate: .*Input\(T=None"),
    ],
)
def test_mistakes_are_explained(arguments, options, message):
    with pytest.raises(nk.Error, match=message):
        classifier().fit(*arguments, **options)


@pytest.mark.parametrize("wrap", [nk.optim.Optimizer, lambda x: nk.optim.Only("*", x)])
def test_scores_reach_a_plugin_however_deep_in_the_chain(wrap):
    plateau = nk.optim.Plateau("loss", decay=0.5, patience=0, threshold=0.99)
    chain = nk.optim.Optimizer(nk.optim.sgd(2**-10), wrap(nk.optim.Optimizer(plateau)))
    trainer = nk.Trainer(nk.Sequential(nk.Input(C=2), nk.Dense(1), seed=0), "mse", chain)
    with nk.settings(engine="numpy"):
        trainer.fit(np.ones((4, 2)), np.full(4, 9.0), epochs=3)
        assert set(trainer.updater.current_rates().values()) == {2**-12}
