"""A row that a model was trained on never turns up in its validation share.

Each row is one-hot and the weights start at zero, so a weight tells whether its row was trained on,
and the validation loss is exactly 1 only if no row of the share was.
"""

import copy
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from worker_threads import fit_all

import netkiln as nk
from netkiln.data import keys
from netkiln.data.batches import Table
from netkiln.graph import sketches
from netkiln.graph.network import network_of

KEPT = Path(__file__).parents[1] / "formats" / "kept"
X = np.eye(200, dtype="float32")
REFUSED = r"never trained on.*validation=\(x, y\)"


def new_model(width=200):
    return nk.Sequential(nk.Input(C=width), nk.Dense(1, bias=False, init="zeros", name="table"))


def new_trainer(model, seed=None):
    return nk.Trainer(model, "mse", nk.optim.sgd(0.1), seed=seed)


def fit(model, x=X, validation=0.2, **options):
    """The validation loss of a trainer of its own."""
    history = new_trainer(model).fit(x, np.ones(len(x)), validation=validation, **options)
    return history["val_loss"][-1] if validation else None


def untouched(model):
    return set(np.flatnonzero(model.weights["table.kernel"] == 0))


def saved_and_loaded(model):
    nk.save(model, "model.nk")
    return nk.load("model.nk")


def restored(model, wrap=lambda x: x):
    nk.save(wrap(model), "model.nk")
    nk.restore(wrap(twin := new_model()), "model.nk")
    return twin


def loaded(source):
    (twin := new_model()).load_weights(source)
    return twin


def blended(model):
    (twin := new_model()).move_toward(model, 0.5)
    return twin


HEIRS = {
    "itself": lambda model: model,
    "copy": nk.Model.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "file": saved_and_loaded,
    "restore": restored,
    "loop": lambda model: restored(model, lambda x: {"net": x}),
    "nested": lambda model: nk.Sequential(model, nk.Rescale(1)),
    "cut": lambda model: model.cut("table"),
    "load_weights": loaded,
    "weights": lambda model: loaded(model.weights),
    "move_toward": blended,
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[2**20, 64], ids=["all rows marked", "some rows marked"])
def marks(request, monkeypatch):
    monkeypatch.setattr(sketches, "MAX_FINGERPRINTS", request.param)


@pytest.mark.parametrize("heir", HEIRS)
def test_whatever_has_the_weights_knows_their_rows(heir):
    fit(model := new_model())
    assert len(held := untouched(model)) == 40
    assert fit(twin := HEIRS[heir](model), validation=0.5) == 1 and untouched(twin) == held
    fit(model := new_model(), validation=None)
    with pytest.raises(nk.UsageError, match=REFUSED):
        fit(HEIRS[heir](model))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: X[:151],
        lambda x: X,
        lambda x: x[1:],
        lambda x: x[::3],
        lambda x: x[::-1],
        lambda x: np.concatenate([x, x[:70]]),
        lambda x: x.astype("float64"),
        lambda x: x.astype("int64"),
        lambda x: pd.DataFrame(x.astype(bool)),
    ],
)
def test_rows_may_come_and_go(change, marks):
    fit(model := new_model(), X[:150])
    assert fit(model, change(X[:150])) == 1
    assert fit(model, X) == 1


def test_a_share_can_shrink_but_not_grow_back(marks):
    model = new_model()
    for fraction, held in ((0.3, 60), (0.1, 20), (0.2, 20)):
        assert fit(model, validation=fraction) == 1 and len(untouched(model)) == held


def test_rows_that_are_new_after_a_fit_on_all_make_the_share():
    fit(model := new_model(), X[:100], validation=None)
    assert fit(model) == 1 and len(untouched(model)) == 40


def test_fine_tuning_on_other_rows_has_its_full_share(marks):
    fit(model := new_model(), X[:100], validation=None)
    assert fit(model, X[100:]) == 1 and len(untouched(model)) == 20


@pytest.mark.parametrize("size", [4, 50])
@pytest.mark.parametrize("by_step", [False, True])
def test_batches_count_as_training(size, by_step):
    trainer = new_trainer(model := new_model())
    batches = [(x, np.ones(size)) for x in np.split(X, 200 // size)]
    if by_step:
        for batch in batches:
            trainer.step(*batch)
    else:
        trainer.fit(batches)
    with pytest.raises(nk.UsageError, match=REFUSED):
        fit(model)


def test_a_trial_step_costs_only_its_own_rows():
    new_trainer(model := new_model()).step(X[:32], np.ones(32))
    assert fit(model) == 1 and len(untouched(model)) == 40


def test_calls_that_train_nothing_leave_no_record_and_reset_clears_it():
    trainer, bad = new_trainer(model := new_model()), np.ones((200, 3))
    for train in (trainer.fit, trainer.step):
        with pytest.raises(nk.Error):
            train(X, bad)
    trainer.fit(X, np.ones(200), epochs=0)
    trainer.evaluate(X, np.ones(200))
    assert fit(model) == 1 and len(untouched(model)) == 40
    fit(model, validation=None)
    model.reset()
    assert fit(model, validation=0.5) == 1 and len(untouched(model)) == 100


def test_a_frozen_body_learns_nothing_of_the_rows_of_its_heads():
    (body := new_model()).freeze()
    fit(nk.Sequential(body, nk.Dense(1)), validation=None)
    body.unfreeze()
    assert fit(body) == 1


def test_a_nested_model_knows_its_rows_beside_another_input():
    fit(body := new_model())
    rows, extra = nk.Input(C=200), nk.Input(C=1)
    trainer = new_trainer(nk.Model([rows, extra], nk.Add()(body(rows), nk.Rescale(0)(extra))))
    history = trainer.fit([X, np.arange(200.0)[:, None]], np.ones(200), validation=0.2)
    assert history["val_loss"] == [1]


def test_a_part_with_one_of_the_inputs_knows_its_rows():
    rows, extra, body = nk.Input(C=200), nk.Input(C=1), new_model()
    whole = nk.Model([rows, extra], nk.Add()(body(rows), nk.Rescale(0)(extra)))
    x = [X, np.arange(200.0)[:, None]]
    for _ in range(2):
        assert new_trainer(whole).fit(x, np.ones(200), validation=0.2)["val_loss"] == [1]
    assert fit(whole.cut("table")) == fit(body) == 1 and len(untouched(body)) >= 36


def test_a_model_that_mixes_its_rows_is_scored_on_all_at_once():
    centre = nk.Lambda(lambda x: x - x.mean("N"))
    model, x = nk.Sequential(nk.Input(C=1), centre, nk.Dense(1, init=1)), np.arange(512.0)[:, None]
    trainer = nk.Trainer(model, "mse", nk.optim.sgd(0))
    assert trainer.evaluate(x, x - 255.5)["loss"] == 0
    assert trainer.fit(x, x, validation=(x, x - 255.5))["val_loss"] == [0]


@pytest.mark.parametrize("copies", [2, 5])
def test_copies_of_a_row_stay_on_one_side(copies):
    assert fit(model := new_model(), np.tile(X, (copies, 1))) == 1
    assert len(untouched(model)) == 40


def test_many_copies_of_measurements_are_no_categories(rng):
    x = np.c_[X, rng.normal(size=(200, 2)) * 1e-20]
    assert fit(model := new_model(202), np.tile(x, (30, 1))) == 1
    assert len(untouched(model)) == 40


@pytest.mark.parametrize("values", [1, 2, 300])
def test_rows_with_few_distinct_features_are_on_both_sides(values, rng):
    x, y = rng.integers(values, size=(20_000, 1)), (rng.random(20_000) < 0.3).astype("float32")
    model = nk.Sequential(nk.Input(C=1), nk.Dense(1, bias=False, init="zeros"))
    trainer = nk.Trainer(model, "mae", nk.optim.sgd(0))
    first, again = (
        trainer.fit(x[order], y[order], batch_size=1, validation=0.99)
        for order in (slice(None), rng.permutation(20_000))
    )
    assert trainer.steps == 400 and first["val_loss"] == pytest.approx(again["val_loss"])
    assert first["loss"][0] == pytest.approx(0.3, abs=0.1)


def test_a_sequence_is_the_same_row_as_a_list_and_padded(rng):
    layers = nk.GlobalSumPool(), nk.Dense(1, bias=False, init="zeros", name="table")
    model = nk.Sequential(nk.Input(T=None, C=200), *layers)
    lengths = rng.integers(1, 4, 200)
    valid = np.arange(5) < lengths[:, None]
    padded = nk.Masked(np.where(valid[..., None], X[:, None], np.nan), valid)
    assert fit(model, [np.tile(x, (length, 1)) for x, length in zip(X, lengths)]) == 1
    held = untouched(model)
    new_trainer(model).fit(padded, np.ones(200), validation=0.2)
    assert untouched(model) == held and len(held) == 40


def test_the_record_is_bounded_and_forgets_no_row(rng, monkeypatch):
    monkeypatch.setattr(sketches, "MAX_FINGERPRINTS", 2**15)
    record, seen = (), rng.integers(2**62, size=(100, 1000), dtype="uint64")
    for own in seen:
        record = sketches.with_sketch(record, sketches.RowSketch.of(own))
    saved = sketches.as_json(record)
    assert len(record) < 8 and len(str(saved)) < 3.5 * 2**15
    for own in (record, sketches.from_json(saved)):
        assert sketches.may_hold(own, seen.ravel()).all()
        assert sketches.may_hold(own, rng.integers(2**60, size=10**4, dtype="uint64")).mean() < 1e-3


def plain_trainer(width=4):
    return new_trainer(nk.Sequential(nk.Input(C=width), nk.Dense(1, init="zeros")))


def share_loss(model, old, new):
    """It is 1 only if the share has none of the old rows."""
    x, y = np.concatenate([old, new]), np.r_[np.zeros(len(old)), np.ones(len(new))]
    trainer = nk.Trainer(model.copy(), "mse", nk.optim.sgd(0))
    return trainer.fit(x, y, batch_size=512, validation=0.1)["val_loss"][0]


@pytest.mark.parametrize("how", ["arrays", "list", "generator", "steps"])
def test_every_row_is_known_however_it_came(how, rng):
    x, trainer = rng.normal(size=(12_000, 4)), plain_trainer()
    old, new = x[: 4000 if how == "steps" else 10_000], x[10_000:]
    batches = [(rows, np.zeros(40)) for rows in old.reshape(-1, 40, 4)]
    if how == "steps":
        for batch in batches:
            trainer.step(*batch)
    elif how == "arrays":
        trainer.fit(old, np.zeros(len(old)), batch_size=512)
    else:
        trainer.fit(batches, epochs=2) if how == "list" else trainer.fit(iter(batches))
    for some in (old[-200:], old[::50], old[2000:]):
        assert share_loss(trainer.model, some, new) == 1


def test_false_hits_do_not_change_the_share_of_the_next_fit(rng):
    x, trainer = (
        rng.normal(size=(400_000, 4)),
        nk.Trainer(plain_trainer().model, "mse", nk.optim.sgd(0)),
    )
    first, again = (trainer.fit(x, x[:, 0], batch_size=4096, validation=0.5) for _ in "ab")
    assert first["val_loss"] == again["val_loss"]


@pytest.mark.parametrize("distinct", [20_000, 400])
def test_after_a_long_run_of_steps_no_row_passes_for_new(distinct, rng):
    x, last, trainer = rng.normal(size=(distinct, 4)), rng.normal(size=(400, 4)), plain_trainer()
    for rows in np.r_[np.resize(x, (20_000, 4)), last].reshape(-1, 40, 4):
        trainer.step(rows, np.zeros(40))
    with pytest.raises(nk.UsageError, match=REFUSED):
        share_loss(saved_and_loaded(trainer.model), last, x[:0])


class Passes:
    def __init__(self, passes):
        self.passes = iter(passes)

    def __iter__(self):
        return ((rows, np.zeros(40)) for rows in next(self.passes).reshape(-1, 40, 4))


def test_an_iterable_with_new_rows_in_each_pass_has_all_recorded(rng):
    (*passes, new), trainer = rng.normal(size=(5, 2000, 4)), plain_trainer()
    trainer.fit(Passes(passes), epochs=4)
    assert share_loss(trainer.model, passes[-1][-400:], new) == 1


def test_an_iterable_that_drops_its_last_rows_has_those_recorded_too(rng):
    (old, new), trainer = rng.normal(size=(2, 2020, 4)), plain_trainer()
    trainer.fit(Passes([old[:2000], old[20:], old[10:2010]]), epochs=3)
    assert share_loss(trainer.model, old[-200:], new[:30]) == 1


def test_an_iterable_that_turns_to_new_rows_late_leaves_no_share(rng):
    (old, late), trainer = rng.normal(size=(2, 2000, 4)), plain_trainer()
    trainer.fit(Passes([old, old, old, late, late]), epochs=5)
    with pytest.raises(nk.UsageError, match=REFUSED):
        share_loss(trainer.model, late, old[:0])


def test_a_checkpoint_within_an_iterable_knows_the_rows_so_far():
    batches = [(x, np.ones(10)) for x in np.split(X, 20)]
    new_trainer(new_model()).fit(batches, callbacks=nk.callbacks.Checkpoint("{step}.nk", steps=10))
    assert fit(nk.load("10.nk")) == 1


@pytest.mark.parametrize("encode", [lambda x: x[:, None], np.eye(100).__getitem__])
def test_every_category_is_trained_on(encode, rng):
    ids = rng.integers(100, size=2000)
    x, model = encode(ids), nk.Sequential(nk.Input(C=encode(ids).shape[1]), nk.Dense(1))
    trained = set()

    def spy(self, chosen, size=None, part=Table.part):
        trained.update(() if size else ids[chosen])
        return part(self, chosen, size)

    with mock.patch.object(Table, "part", spy):
        nk.Trainer(model, "mse", nk.optim.sgd(0)).fit(x, ids, validation=0.2)
    assert len(trained) == 100


@pytest.mark.parametrize(("width", "values"), [(1, 2), (6, 2), (1, 50), (2, 10)])
def test_another_draw_of_categories_has_a_share_and_the_same_draw_has_none(width, values, rng):
    first, second = rng.integers(values, size=(2, 2000, width))
    trainer = nk.Trainer(plain_trainer(width).model, "mse", nk.optim.sgd(0))
    trainer.fit(first, first.sum(1) % 2, batch_size=100)
    with pytest.raises(nk.UsageError, match=REFUSED):
        trainer.fit(first, first.sum(1) % 2, validation=0.2)
    scores = [trainer.fit(second, second.sum(1) % 2, batch_size=1, validation=0.2) for _ in "ab"]
    assert trainer.steps == 20 + 2 * 1600 and scores[0]["val_loss"] == scores[1]["val_loss"]


@pytest.mark.parametrize(("width", "values"), [(1, 2), (6, 2), (1, 50), (2, 10)])
@pytest.mark.parametrize("part", [slice(500), slice(1000), slice(1900), slice(None, None, 3)])
def test_a_part_of_a_draw_of_categories_is_no_new_draw(width, values, part, rng):
    x = rng.integers(values, size=(2000, width))
    y = x.sum(1) % 2
    trainer = nk.Trainer(plain_trainer(width).model, "mse", nk.optim.sgd(0))
    trainer.fit(x, y, batch_size=100, validation=0.25)
    steps, count = trainer.steps, len(x[part])
    trainer.fit(x[part], y[part], batch_size=1, validation=0.5)
    assert trainer.steps - steps > 0.65 * count  # it has only what was held out before
    trainer.fit(x, y, batch_size=100)
    with pytest.raises(nk.UsageError, match=REFUSED):
        trainer.fit(x[part], y[part], validation=0.2)


def test_long_rows_have_keys_of_their_own_in_any_dtype(rng):
    (port,) = network_of(nk.Sequential(nk.Input(H=70, W=70))).ports
    x = np.tile(rng.integers(255, size=4900), (100, 1))
    x[np.arange(100), 49 * np.arange(100) + 48] += 1
    found = [keys.hashed(port, x.astype(t).reshape(-1, 70, 70)) for t in ("u1", "i8", "f4", "f8")]
    assert len(set(found[0])) == 100 and (found[0] == np.array(found)).all()


def test_keys_are_those_that_saved_models_know():
    port = network_of(nk.Sequential(nk.Input(C=2))).ports[0]
    assert keys.combined([keys.hashed(port, np.array([[1.5, -2]]))]).tolist() == [
        1905100719018369042
    ]


OLD, ONES, OLD_ARGUMENTS = np.eye(40), np.ones(40), {"batch_size": 4, "validation": 0.25}


def old_untouched(model):
    return set(np.flatnonzero(model.weights["dense.kernel"] == 0))


def test_a_run_of_the_first_release_keeps_its_share():
    trainer = nk.Trainer.load(KEPT / "run-share-0.1.nk")
    held = old_untouched(trainer.model)
    assert trainer.fit(OLD, ONES, **OLD_ARGUMENTS)["val_loss"] == [1]
    for model in (saved_and_loaded(trainer.model), nk.load(KEPT / "run-share-0.1.nk")):
        assert fit(model, OLD, 0.5, batch_size=4) == 1
        assert fit(model, OLD[::-1], 0.25) == 1
        assert len(old_untouched(model)) >= 8 and old_untouched(model) <= held


def test_a_run_of_the_first_release_goes_on_within_its_epoch():
    trainer = nk.Trainer.load(KEPT / "run-share-within-epoch-0.1.nk")
    assert trainer.fit(OLD, ONES, **OLD_ARGUMENTS)["val_loss"] == [1] and trainer.steps == 16
    expected = nk.load(KEPT / "run-share-0.1.nk").weights["dense.kernel"]
    assert np.allclose(trainer.model.weights["dense.kernel"], expected, rtol=1e-6, atol=0)


def test_a_run_of_the_first_release_whose_share_is_unknown_is_refused():
    with pytest.raises(nk.UsageError, match=REFUSED):
        nk.Trainer.load(KEPT / "run-no-share-0.1.nk").fit(OLD, ONES, **OLD_ARGUMENTS)
    with pytest.raises(nk.UsageError, match="that run's rows"):
        fit(nk.load(KEPT / "run-share-0.1.nk"), OLD[::-1], **OLD_ARGUMENTS)


@pytest.mark.parametrize("name", ["run-share-0.1.nk", "run-share-within-epoch-0.1.nk"])
@pytest.mark.parametrize("change", [-3, -1, 1, 2, 5, 10])
def test_a_run_of_the_first_release_leaks_no_row_when_rows_come_and_go(name, change):
    x = np.concatenate([OLD, np.zeros((10, 40))])[: 40 + change]
    x[40:, min(old_untouched(nk.load(KEPT / name)))] = 1e-30 * np.arange(1, len(x[40:]) + 1)
    try:
        assert fit(nk.load(KEPT / name), x, **OLD_ARGUMENTS) == 1
    except nk.UsageError as error:
        assert "that run's rows" in str(error)


def noise():
    rng = np.random.default_rng(0)
    return rng.normal(size=(230, 20)).astype("float32"), rng.integers(2, size=230)


@pytest.mark.parametrize("name", ["run-by-heart-0.1.nk", "run-best-0.1.nk"])
@pytest.mark.parametrize("count", [200, 202, 230])
def test_the_scores_of_a_run_of_the_first_release_give_its_share_away(name, count):
    """Both had 200 rows. One knows them by heart, and the other has noted its validation loss."""
    (x, y), held = noise(), []
    order = np.random.default_rng(np.random.SeedSequence(7, spawn_key=(0, 0))).permutation(200)

    def spy(self, chosen, size=None, part=Table.part):
        held[:] = np.flatnonzero(chosen)
        return part(self, chosen, size)

    trainer = nk.Trainer(nk.load(KEPT / name), "cross_entropy", metrics=["auc"])
    with mock.patch.object(Table, "part", spy):
        trainer.fit(x[:count], y[:count], batch_size=16, validation=0.2)
    assert len(held) >= 36 and set(held) <= {*order[:40], *range(200, count)}


@pytest.mark.parametrize("rows", [np.arange(200)[::-1], np.arange(1, 200), np.r_[:100, 101:200]])
def test_a_run_of_the_first_release_that_knows_its_rows_by_heart_notices_that_they_moved(rows):
    (x, y), trainer = noise(), nk.Trainer.load(KEPT / "run-by-heart-0.1.nk")
    with pytest.raises(nk.UsageError, match="seem to have moved"):
        trainer.fit(x[rows], y[rows], batch_size=16, validation=0.2)


@pytest.mark.parametrize("part", [slice(8), slice(20), slice(20, None), slice(None, None, 2)])
def test_a_part_of_the_rows_of_a_run_of_the_first_release_is_not_taken_for_new(part):
    with pytest.raises(nk.UsageError, match=REFUSED):
        fit(nk.load(KEPT / "run-share-0.1.nk"), OLD[part], **OLD_ARGUMENTS)


def test_a_run_of_the_first_release_can_be_tuned_on_many_other_rows(rng):
    for count in (80, 400):
        x = rng.normal(size=(count, 40))
        assert np.isfinite(fit(nk.load(KEPT / "run-share-0.1.nk"), x / 9, **OLD_ARGUMENTS))


def test_workers_with_shards_agree_on_one_share_and_on_the_order_of_columns():
    frame = pd.DataFrame(X).rename(columns=str)
    shards = frame[:120], frame[80:].iloc[:, ::-1], frame[:0]  # 40 rows are in two of them
    workers = [new_trainer(new_model(), 0) for _ in shards]
    arguments = [{"x": x, "y": np.ones(len(x)), "validation": 0.2} for x in shards]
    with nk.settings(engine="numpy"):
        histories = fit_all(workers, arguments, sharded=True)
    for worker, history in zip(workers, histories):
        assert history["val_loss"] == [1] and 35 <= len(untouched(worker.model)) <= 45
        assert fit(worker.model, frame, 0.5) == 1
