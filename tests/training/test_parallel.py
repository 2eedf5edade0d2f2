"""Several workers against one process on the same global batches."""

import copy
import itertools

import numpy as np
import pytest
from comparisons import assert_same_weights
from training_runs import DATA, new_trainer, state_of
from worker_threads import fit_all

import netkiln as nk
from netkiln import optim
from netkiln.training.parallel.shares import rows_among_first

X = np.random.default_rng(0).normal(size=(23, 4)).astype("float32")
Y = X[:, :3].argmax(1)
WEIGHTS = np.random.default_rng(1).uniform(0, 5, 23) * (np.arange(23) > 3)


@pytest.fixture(autouse=True)
def reference_engine():
    with nk.settings(engine="numpy"):
        yield


def classifier(optimizer=None, *, seed=0, dtype=None, layers=()):
    hidden = nk.Dense(8, activation="tanh")
    model = nk.Sequential(nk.Input(C=4), hidden, *layers, nk.Dense(3), seed=seed, dtype=dtype)
    optimizer = optimizer or optim.Optimizer(optim.ClipGlobalNorm(0.5), optim.adam(0.01))
    return nk.Trainer(
        model, "cross_entropy", optimizer, metrics=["accuracy", "f1", "auc"], seed=seed
    )


def copies(trainer, count):
    return [copy.deepcopy(trainer) for _ in range(count)]


def assert_like_one(workers, alone, tolerance=1e-5):
    for worker in workers:
        assert_same_weights(state_of(worker), state_of(workers[0]))
        assert worker.history == workers[0].history
    for name, expected in state_of(alone).items():
        np.testing.assert_allclose(state_of(workers[0])[name], expected, 0, tolerance, err_msg=name)
    assert list(workers[0].history) == list(alone.history)
    for name, expected in alone.history.items():
        assert workers[0].history[name] == pytest.approx(expected, abs=1e-5), name


def check_shared(trainer, size=2, **arguments):
    workers = copies(trainer, size)
    fit_all(workers, arguments)
    trainer.fit(**arguments)
    assert_like_one(workers, trainer)
    return workers


def shards(*ends, **arguments):
    spans = itertools.starmap(slice, itertools.pairwise((0, *ends)))
    return [{"x": X[span], "y": Y[span], **arguments} for span in spans]


def test_compiled_workers_give_the_weights_of_one_process():
    with nk.settings(engine="native"):
        check_shared(classifier(), x=X[:16], y=Y[:16], batch_size=8, epochs=3)


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 2},  # one of the three has no row in any step
        {"batch_size": 7, "validation": 0.3, "epochs": 2},
        {"batch_size": 8, "sample_weight": WEIGHTS, "shuffle": False},
        {"batch_size": 8, "class_weight": "balanced", "validation": (X[:2], [0, 1])},
    ],
)
def test_three_workers_cut_each_batch_between_them(arguments):
    check_shared(classifier(), 3, x=X, y=Y, **arguments)


def test_an_iterable_is_cut_too():
    batches = [(X[:9], Y[:9]), (X[9:10], Y[9:10]), (X[10:], Y[10:], WEIGHTS[10:])]
    check_shared(classifier(), x=batches, epochs=2, validation=batches)


def test_double_precision_is_kept_on_the_way():
    trainer = classifier(dtype="float64")
    assert_like_one(check_shared(trainer, x=X, y=Y, batch_size=9), trainer, 1e-12)


@pytest.mark.parametrize("as_batches", [False, True])
def test_each_output_is_divided_by_its_own_mass(as_batches):
    steps = nk.Input(T=None, C=4)
    hidden = nk.Dense(5, activation="tanh")(steps)
    outputs = {"tags": nk.Dense(3)(hidden), "sum": nk.Dense(1)(nk.GlobalMeanPool()(hidden))}
    outputs["unused"] = nk.Dense(2)(hidden)  # without a gradient, it must not even decay
    trainer = nk.Trainer(
        nk.Model(steps, outputs, seed=0),
        {"tags": "cross_entropy", "sum": "mse"},
        optim.adamw(0.01),
        loss_weights={"sum": 0.3},
        metrics={"sum": ["r2"]},
        seed=0,
    )
    cuts = [1, 3, 4, 15, 17]
    x, y = np.split(X, cuts), {"tags": np.split(Y, cuts), "sum": np.arange(6.0)}
    weights = {"sum": np.array([9, 1, 0, 2, 0.5, 1])}
    if as_batches:
        check_shared(trainer, x=[(x, y, weights)], epochs=2)
    else:
        check_shared(trainer, x=x, y=y, sample_weight=weights, batch_size=5, epochs=2)


def test_shards_of_five_two_and_no_rows_count_by_their_rows():
    model = nk.Sequential(nk.Input(C=1), nk.Dense(1, bias=False))
    model.weights["dense.kernel"] = [[0]]
    workers, x = copies(nk.Trainer(model, "mse", optim.sgd(0.01)), 3), np.arange(1.0, 8)[:, None]
    parts = [{"x": part, "y": 2 * part, "batch_size": 7} for part in (x[:0], x[:5], x[5:])]
    fit_all(workers, parts, sharded=True)
    for worker in workers:
        assert worker.model.weights["dense.kernel"].item() == pytest.approx(0.8)
        assert worker.history["loss"] == pytest.approx([80])


def test_uneven_shards_fill_each_batch_in_proportion():
    alone = classifier()
    workers = copies(alone, 3)
    parts = shards(15, 15, 20, batch_size=8, shuffle=False, epochs=2, class_weight="balanced")
    for part, span in zip(parts, (slice(0), slice(20, 22), slice(22, 23))):
        part["validation"] = X[span], Y[span]
    fit_all(workers, parts, sharded=True)
    rows = [*range(6), 15, 16, *range(6, 12), 17, 18, 12, 13, 14, 19]
    alone.fit(**parts[0] | {"x": X[rows], "y": Y[rows], "validation": (X[20:], Y[20:])})
    assert_like_one(workers, alone)


def test_a_shard_too_small_for_a_validation_share_trains_on_all_its_rows():
    workers = copies(classifier(), 3)
    fit_all(workers, shards(20, 21, 21, batch_size=1, validation=0.25), sharded=True)
    assert workers[2].steps == 16
    assert len(workers[2].history["val_loss"]) == 1


def test_iterables_of_different_lengths_end_with_the_longest():
    alone = classifier()
    workers, batches = copies(alone, 3), [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8, 12)]
    own = [batches[:1], iter(batches[1:]), []]
    fit_all(workers, [{"x": x} for x in own], sharded=True)
    alone.fit([(X[:8], Y[:8]), *batches[2:]])
    assert_like_one(workers, alone)


def test_every_row_is_taken_once_and_every_batch_is_full(rng):
    for size in (1, 2, 3, 17):
        counts = (rng.integers(1, 40, size) * (np.arange(size) % 3 != 1)).tolist()
        taken = np.arange(sum(counts) + 1)
        rows = np.array([[rows_among_first(n, counts, i) for i in range(size)] for n in taken])
        assert (rows.sum(1) == taken).all()
        assert (np.diff(rows, axis=0) >= 0).all()
        assert rows[-1].tolist() == counts
        assert abs(rows - np.outer(taken, counts) / sum(counts)).max() < 2


def test_all_start_from_the_first_workers_weights_seed_and_position():
    alone = classifier(seed=5)
    alone.fit(X, Y)
    alone.model.freeze("dense")
    workers = [copy.deepcopy(alone), classifier(seed=None)]
    fit_all(workers, {"x": X, "y": Y, "batch_size": 6})
    alone.fit(X, Y, batch_size=6)
    assert_like_one(workers, alone)


def test_what_a_callback_changes_on_the_first_worker_counts_for_all():
    def change(trainer, scores):
        trainer.rate /= 2
        trainer.model.weights["dense.bias"] = np.ones(8)
        trainer.model.freeze("dense")

    alone, arguments = classifier(), {"x": X, "y": Y, "epochs": 2}
    workers = copies(alone, 2)
    fit_all(workers, [arguments | {"callbacks": change}, arguments])
    alone.fit(**arguments, callbacks=change)
    assert_like_one(workers, alone)


def test_workers_draw_different_dropout():
    """With one row of ones each, a weight moves by the number of workers that kept its input."""
    model = nk.Sequential(nk.Input(C=200), nk.Dropout(0.5), nk.Dense(1, bias=False))
    model.weights["dense.kernel"] = np.zeros((200, 1))
    workers = copies(nk.Trainer(model, "mae", optim.sgd(1), seed=0), 2)
    fit_all(workers, {"x": np.ones((2, 200)), "y": np.ones(2)})
    kept, counts = np.unique(workers[0].model.weights["dense.kernel"], return_counts=True)
    assert kept.tolist() == [0, 1, 2]
    assert 75 < counts[1] < 125


def test_batch_statistics_are_averaged_by_rows():
    model = nk.Sequential(nk.Input(C=4), nk.BatchNorm(momentum=0.5), nk.Dense(3), seed=0)
    workers = copies(nk.Trainer(model, "cross_entropy"), 3)
    fit_all(workers, shards(0, 18, 23), sharded=True)
    variance = (18 * X[:18].var(0, ddof=1) + 5 * X[18:].var(0, ddof=1)) / 23
    for weights in (worker.model.weights for worker in workers):
        np.testing.assert_allclose(weights["batch_norm.mean"], X.mean(0), atol=1e-6)
        np.testing.assert_allclose(weights["batch_norm.variance"], variance, atol=1e-6)


def test_a_worker_with_one_row_goes_by_the_statistics_of_all():
    model = nk.Sequential(nk.Input(C=4), nk.BatchNorm(), nk.Dense(3), seed=0)
    workers = copies(nk.Trainer(model, "cross_entropy"), 2)
    with pytest.raises(nk.Error, match="normalizes over one value"):
        fit_all(copies(workers[0], 2), {"x": X, "y": Y, "batch_size": 2})
    fit_all(workers, {"x": X + 2000, "y": Y, "batch_size": 3})
    assert workers[0].history["loss"][0] < 3
    np.testing.assert_allclose(workers[1].model.weights["batch_norm.mean"], 2000, atol=1)


def test_a_step_that_one_worker_must_skip_is_skipped_by_all():
    x = X.copy()
    x[11] = np.nan
    chain = optim.Optimizer(optim.SkipNonFinite(), optim.adam(0.01))
    check_shared(classifier(chain), x=x, y=Y, batch_size=8, shuffle=False)
    workers = copies(classifier(chain, layers=[nk.BatchNorm()]), 2)
    clean = copies(workers[0], 2)
    fit_all(workers, {"x": x[:16], "y": Y[:16], "batch_size": 8, "shuffle": False})
    fit_all(clean, {"x": x[:8], "y": Y[:8], "shuffle": False})
    assert_same_weights(workers[1].model.weights, clean[0].model.weights)


def test_freezing_within_an_epoch_takes_effect():
    class Freeze(nk.callbacks.Callback):
        def on_step_end(self, trainer, loss):
            (trainer.model.freeze if trainer.steps % 2 else trainer.model.unfreeze)("dense")

    check_shared(classifier(), x=X, y=Y, batch_size=6, callbacks=[Freeze()])


def test_averaging_plain_descent_after_every_step_is_the_synchronous_step():
    alone = classifier(optim.sgd(0.3))
    workers = copies(alone, 3)
    arguments = {"x": X, "y": Y, "sample_weight": WEIGHTS, "batch_size": 11, "epochs": 2}
    fit_all(workers, arguments, average_every=1)
    alone.fit(**arguments)
    assert_like_one(workers, alone)


def test_averaging_gives_the_mean_of_separate_runs_by_their_rows():
    start = classifier()
    workers, (first, second) = copies(start, 3), copies(start, 2)
    parts = shards(15, 15, 20, batch_size=8, shuffle=False)
    fit_all(workers, parts, sharded=True, average_every=5)
    first.fit(**parts[0] | {"batch_size": 6})
    second.fit(**parts[2] | {"batch_size": 2})
    for name, value in state_of(workers[1]).items():
        expected = 0.75 * state_of(first)[name] + 0.25 * state_of(second)[name]
        np.testing.assert_allclose(value, expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("settings", [{}, {"average_every": 2}, {"sharded": True}], ids=str)
def test_a_checkpoint_within_an_epoch_goes_on_bit_for_bit(settings, tmp_path):
    unbroken, saving = (
        copies(new_trainer(), 2),
        nk.callbacks.Checkpoint(tmp_path / "{step}.nk", steps=5),
    )
    arguments = DATA | {"batch_size": 5 if settings.get("sharded") else 4}
    fit_all(unbroken, [arguments | {"epochs": 3, "callbacks": x} for x in (saving, ())], **settings)
    resumed = [nk.Trainer.load(tmp_path / "5.nk"), new_trainer()]
    fit_all(resumed, arguments | {"epochs": 2}, **settings)
    assert_same_weights(state_of(resumed[1]), state_of(unbroken[0]))
    for name, values in resumed[1].history.items():
        assert values == pytest.approx(unbroken[0].history[name][1:], abs=1e-12), name


def test_one_process_takes_over_a_checkpoint_of_several(tmp_path):
    alone, arguments = classifier(), {"x": X, "y": Y, "batch_size": 6}
    saving = nk.callbacks.Checkpoint(tmp_path / "run.nk", steps=3)
    fit_all(copies(alone, 2), arguments | {"callbacks": saving})
    resumed = nk.Trainer.load(tmp_path / "run.nk")
    assert resumed.steps == 3
    resumed.fit(**arguments)
    alone.fit(**arguments)
    assert_like_one([resumed], alone)


def test_early_stopping_agrees_and_only_the_first_worker_writes(tmp_path):
    def arguments(name):
        stopping = nk.callbacks.EarlyStopping(patience=2)
        callbacks = [stopping, nk.callbacks.Checkpoint(tmp_path / f"{name}.nk")]
        return {
            "x": X,
            "y": Y,
            "epochs": 30,
            "validation": (X, (Y + 1) % 3),
            "callbacks": callbacks,
        }

    alone = classifier()
    workers = copies(alone, 2)
    fit_all(workers, [arguments("first"), arguments("second")])
    assert [path.name for path in tmp_path.iterdir()] == ["first.nk"]
    alone.fit(**arguments("alone"))
    assert alone.epochs < 30
    assert_like_one(workers, alone)


@pytest.mark.parametrize("at_step", [True, False])
def test_one_worker_stops_all(at_step):
    losses = []

    class Stop(nk.callbacks.Callback):
        def on_step_end(self, trainer, loss):
            losses.append(loss)
            if at_step and trainer.steps == 6:
                trainer.stop()

        def on_epoch_end(self, trainer, scores):
            if not at_step:
                trainer.stop()

    alone, arguments = classifier(), {"x": X, "y": Y, "batch_size": 6, "epochs": 3}
    workers = copies(alone, 2)
    fit_all(workers, [arguments, arguments | {"callbacks": [Stop()]}])
    alone.fit(**arguments, callbacks=[Stop()])
    assert alone.steps == (6 if at_step else 4)
    assert losses[: alone.steps] == pytest.approx(losses[alone.steps :], abs=1e-5)
    assert_like_one(workers, alone)
    fit_all(workers, arguments | {"epochs": 1})
    alone.fit(**arguments | {"epochs": 1})
    assert_like_one(workers, alone)
