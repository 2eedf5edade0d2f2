"""Where the names of columns were seen, they decide."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from comparisons import assert_close, assert_same_weights

import netkiln as nk

KEPT = Path(__file__).parents[1] / "formats" / "kept"
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"age": RNG.normal(4, 1, 12), "pay": RNG.normal(-3, 2, 12)})
SWAPPED, ARRAY, Y = FRAME[["pay", "age"]], FRAME.to_numpy(), RNG.normal(size=(12, 2))
SCALED = (ARRAY - ARRAY.mean(0)) / ARRAY.std(0)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_trainer(**table):
    layers = nk.Dense(3, name="hidden"), nk.Dense(2)
    return nk.Trainer(nk.Sequential(nk.Input(C=2, **table), *layers, seed=0), "mse", seed=0)


def fitted(x=FRAME, y=Y):
    (trainer := new_trainer()).fit(x, y)
    return trainer


def reloaded(model):
    nk.save(model, "model.nk")
    return nk.load("model.nk")


def restored(model):
    nk.save({"net": model}, "run.nk")
    nk.restore({"net": (twin := new_trainer().model)}, "run.nk")
    return twin


def loaded(model):
    (twin := new_trainer().model).load_weights(model)
    return twin


@pytest.mark.parametrize(
    "data",
    [
        SWAPPED,
        SWAPPED.assign(city="Oslo"),
        pl.from_pandas(SWAPPED),
        pa.Table.from_pandas(SWAPPED),
        np.array(SWAPPED.to_records(index=False)),
        SWAPPED.to_dict("list"),
        SWAPPED.to_dict("records"),
        list(SWAPPED.itertuples()),
        [row for _, row in SWAPPED.iterrows()],
        {"input": SWAPPED},
        pd.DataFrame(ARRAY),
    ],
)
def test_a_fitted_model_takes_any_table_by_name(data):
    trainer = fitted()
    assert_close(trainer.model.predict(data), trainer.model.predict(ARRAY), "float32")
    assert trainer.evaluate(data, Y) == trainer.evaluate(ARRAY, Y)


def test_one_row_goes_by_name_and_rows_by_place():
    model = fitted().model
    for row in (SWAPPED.iloc[3], SWAPPED.iloc[3].to_dict()):
        assert np.array_equal(model.predict(row), model.predict(ARRAY[3]))
    assert np.array_equal(model.predict(SWAPPED[::-1]), model.predict(ARRAY[::-1]))


@pytest.mark.parametrize("table", [{}, {"columns": ["age", "pay"]}])
def test_a_masked_frame_goes_by_name_with_its_mask(table):
    (trainer := new_trainer(**table)).fit(nk.Masked(FRAME, np.ones(12, bool)), Y)
    valid = np.arange(24).reshape(12, 2) % 3 > 0
    expected = trainer.model.predict(nk.Masked(ARRAY, valid))
    assert np.array_equal(trainer.model.predict(nk.Masked(SWAPPED, valid[:, ::-1])), expected)


def test_a_model_can_be_cut_inside_a_step():
    model = fitted().model
    hidden = nk.compile(x="N C")(lambda x: model.cut("hidden")(x))
    assert_close(hidden(ARRAY.astype("float32")), model.cut("hidden").predict(SWAPPED), "float32")


def test_other_names_are_refused():
    with pytest.raises(nk.UsageError, match=r"needs 'pay'.*pass an array"):
        fitted().model.predict(FRAME.rename(columns={"pay": "rent"}))


@pytest.mark.parametrize(
    "train",
    [
        lambda t, a, b: [t.step(a, Y), t.step(b, Y)],
        lambda t, a, b: [t.fit(a, Y), t.fit(b, Y, validation=(b, Y))],
        lambda t, a, b: t.fit([(a, Y), (b, Y)], validation=(b, Y)),
        lambda t, a, b: t.fit(iter([(a, Y), (b, Y)]), validation=[(b, Y)]),
        lambda t, a, b: [t.evaluate(b, Y)["loss"] > 0, t.fit(a, Y, validation=(b, Y))],
    ],
)
def test_the_first_frame_that_is_trained_on_sets_the_order(train):
    named, plain = new_trainer(), new_trainer()
    assert train(named, FRAME, SWAPPED) == train(plain, ARRAY, ARRAY)
    assert_same_weights(named.model.weights, plain.model.weights)


def test_a_failed_call_teaches_no_names_and_reset_forgets_them():
    trainer = new_trainer()
    for train in (trainer.fit, trainer.step):
        with pytest.raises(nk.Error):
            train(SWAPPED, Y[:5])
    trainer.fit(FRAME, Y)
    assert np.array_equal(trainer.model.predict(SWAPPED), trainer.model.predict(ARRAY))
    trainer.model.reset()
    assert np.array_equal(trainer.model.predict(SWAPPED), trainer.model.predict(ARRAY[:, ::-1]))


@pytest.mark.parametrize(
    "heir",
    [
        nk.Model.copy,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        reloaded,
        restored,
        loaded,
        lambda model: nk.Sequential(model, nk.Softmax()),
        lambda model: nk.Sequential(nk.Input(C=2), nk.Compose(nk.Dropout(0.1), model)),
        lambda model: reloaded(nk.Sequential(model, nk.Softmax()).copy()),
        lambda model: model.cut("hidden"),
    ],
)
def test_names_stay_with_the_weights(heir):
    model = heir(fitted().model)
    assert np.array_equal(model.predict(SWAPPED), model.predict(ARRAY))


def test_parts_learn_with_the_whole_but_copies_do_not():
    inner = new_trainer().model
    outer = nk.Sequential(inner, nk.Dense(2))
    cut, twin = outer.cut("hidden"), outer.copy()
    nk.Trainer(outer, "mse").fit(FRAME, Y)
    for model in (inner, cut):
        assert np.array_equal(model.predict(SWAPPED), model.predict(ARRAY))
    assert np.array_equal(twin.predict(SWAPPED), twin.predict(ARRAY[:, ::-1]))


def test_the_inputs_of_a_siamese_pair_keep_their_own_names():
    shared, inputs = new_trainer().model, [nk.Input(C=2), nk.Input(C=2)]
    pair = nk.Model(inputs, nk.Add()(*map(shared, inputs)))
    nk.Trainer(pair, "mse").fit([FRAME, FRAME.add_suffix("2")], Y)
    expected = pair.predict([ARRAY, ARRAY])
    assert np.array_equal(pair.predict([SWAPPED, SWAPPED.add_suffix("2")]), expected)


def test_a_row_teaches_its_names_but_a_series_of_dates_does_not():
    (trainer := new_trainer()).step(FRAME.iloc[0], Y[0])
    assert np.array_equal(trainer.model.predict(SWAPPED), trainer.model.predict(ARRAY))
    series = pd.Series(ARRAY[:, 0], pd.date_range("2020-01-01", periods=12))
    windows = [series[i : i + 2] for i in range(10)]
    (trainer := new_trainer()).fit(windows, Y[:10])
    assert np.array_equal(trainer.model.predict(windows), trainer.model.predict(np.array(windows)))


def test_a_nested_model_gets_its_columns_in_its_own_order():
    inner = fitted().model
    outer = nk.Sequential(nk.Input(columns=["pay", "age"]), inner)
    for model in (outer, reloaded(outer), copy.deepcopy(outer)):
        assert_close(model.predict(FRAME), inner.predict(ARRAY), "float32")


@pytest.mark.parametrize("setting", ["columns", "categories"])
def test_declared_orders_must_agree_in_a_sequential(setting):
    inner = nk.Sequential(nk.Input(**{setting: ["a", "b"]}), nk.Rescale(2))
    with pytest.raises(nk.UsageError, match="same order"):
        nk.Sequential(nk.Input(**{setting: ["b", "a"]}), inner)


def test_sequences_of_frames_and_streams_go_by_name():
    model = nk.Sequential(nk.Input(T=None, C=2), nk.GRU(2), seed=0)
    nk.Trainer(model, "mse").fit([FRAME[:5], SWAPPED[5:]], [Y[:5], Y[5:]])
    expected = model.predict(ARRAY)
    assert_close(model.predict([SWAPPED, FRAME])[0], expected, "float32")
    stream = nk.Stream(model)
    assert_close(stream.feed(SWAPPED[:4]), expected[:4], "float32")
    assert_close(stream.step(SWAPPED.iloc[4]), expected[4], "float32")


def test_target_frames_go_by_name():
    targets = pd.DataFrame(Y, columns=["low", "high"])
    trainer = fitted(ARRAY, targets)
    expected = trainer.evaluate(ARRAY, Y)
    for model in (trainer.model, reloaded(trainer.model), nk.Sequential(trainer.model)):
        assert nk.Trainer(model, "mse").evaluate(ARRAY, targets[["high", "low"]]) == expected
    with pytest.raises(nk.UsageError, match="needs 'low'"):
        trainer.evaluate(ARRAY, targets.rename(columns={"low": "mid"}))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: nk.Compose(nk.Rescale(1), nk.Recompute(x)),
        lambda x: nk.Compose(nk.Lambda(lambda y: y + 0), x),
    ],
)
@pytest.mark.parametrize(
    "layer",
    [nk.Standardize.from_data(FRAME), nk.Standardize(FRAME.mean(), SWAPPED.std(ddof=0))],
)
def test_each_column_gets_its_own_statistics(wrap, layer):
    model = nk.Sequential(nk.Input(columns=["pay", "age"]), wrap(layer))
    assert_close(model.predict(FRAME), SCALED[:, ::-1], "float32")


def test_a_plain_input_takes_the_names_of_its_statistics():
    model = nk.Sequential(nk.Input(C=2), nk.Standardize.from_data(FRAME))
    for twin in (model, reloaded(model), nk.Model.from_json(model.to_json())):
        assert_close(twin.predict(SWAPPED), SCALED, "float32")
    with pytest.raises(nk.UsageError, match="statistics of the columns 'age', 'pay'"):
        nk.Sequential(nk.Input(columns=["age", "rent"]), nk.Standardize.from_data(FRAME))


def test_statistics_follow_joined_inputs_and_names_that_are_learned_later():
    pay, age = nk.Input(columns=["pay"]), nk.Input(columns=["age"])
    model = nk.Model([pay, age], nk.Standardize.from_data(FRAME)(nk.Concat()(pay, age)))
    assert_close(model.predict(FRAME), SCALED[:, ::-1], "float32")
    layers = nk.Lambda(lambda x: x + 0), nk.Standardize.from_data(FRAME, name="z"), nk.Dense(2)
    model = nk.Sequential(nk.Input(C=2), *layers)
    (scaled := model.cut("z")).predict(ARRAY)
    nk.Trainer(model, "mse").fit(SWAPPED, Y)
    assert_close(scaled.predict(FRAME), SCALED[:, ::-1], "float32")


@pytest.mark.parametrize("setting", ["columns", "categories"])
def test_weights_do_not_move_to_another_order(setting):
    source, target = (new_trainer(**{setting: names}).model for names in (["a", "b"], ["b", "a"]))
    source.reset(1)
    before = dict(target.weights)
    nk.save(source, "model.nk")
    nk.save({"net": source}, "run.nk")
    for move in (
        lambda: nk.restore(target, "model.nk"),
        lambda: nk.restore({"net": target}, "run.nk"),
        lambda: target.load_weights(source),
        lambda: target.load_weights(source.weights),
        lambda: target.move_toward(source, 1),
    ):
        with pytest.raises(nk.Error, match=f"{setting} 'b', 'a', but"):
            move()
    assert_same_weights(target.weights, before)
    target.load_weights(dict(source.weights))
    assert_same_weights(target.weights, source.weights)


def test_a_file_of_the_first_release_opens_and_is_checked_too():
    row = {"age": 30, "pay": 4000, "city": "Lima"}
    assert_close(nk.load(KEPT / "table-0.1.nk").predict(row), [-2.3680468], "float32")
    numbers, city = (
        nk.Input(columns=["age", "pay"]),
        nk.Input(name="city", categories=["Lima", "Oslo"]),
    )
    model = nk.Model([numbers, city], nk.Dense(1)(nk.Concat()(numbers, nk.OneHot(2)(city))))
    with pytest.raises(nk.FormatError, match="categories 'Lima', 'Oslo'"):
        nk.restore(model, KEPT / "table-0.1.nk")


def test_an_export_lists_the_names():
    onnx = pytest.importorskip("onnx")
    nk.save(fitted().model, "model.onnx")
    metadata = {x.key: x.value for x in onnx.load("model.onnx").metadata_props}
    assert json.loads(metadata["netkiln.inputs"]) == {"input": {"columns": ["age", "pay"]}}


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: nk.Sequential(nk.Input(C=2), x)])
def test_names_reach_a_plain_input_through_a_lambda(wrap):
    layers = nk.Lambda(lambda x: x * 2), nk.Standardize.from_data(FRAME * 2)
    model = nk.Sequential(nk.Input(C=2), *map(wrap, layers))
    for data in (SWAPPED, FRAME.add_prefix("raw_"), ARRAY):
        assert_close(model.predict(data), SCALED, "float32")


@pytest.mark.parametrize("second", [FRAME, SWAPPED])
def test_a_shared_model_learns_the_names_that_all_of_its_inputs_bring(second):
    tower, inputs = new_trainer().model, [nk.Input(C=2), nk.Input(C=2)]
    pair = nk.Model(inputs, nk.Subtract()(*map(tower, inputs)))
    nk.Trainer(pair, "mse").fit([FRAME, second[::-1]], Y)
    assert np.array_equal(tower.predict(SWAPPED), tower.predict(ARRAY))
    for model in (pair, reloaded(pair)):
        assert abs(model.predict([FRAME, FRAME])).max() < 1e-5


@pytest.mark.parametrize("table", [{}, {"columns": ["pay", "age"]}])
def test_centers_keep_the_names_of_their_frame(table):
    layer = nk.Euclidean(2, init=nk.init.kmeans(FRAME[:2], 2))
    model = nk.Sequential(nk.Input(C=2, **table), layer)
    for twin in (model, reloaded(model)):
        assert twin.predict(SWAPPED[:2]).min(1).max() < 1e-5


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: nk.Sequential(nk.Input(C=2), x)])
@pytest.mark.parametrize("move", [lambda x, _: nk.restore(x, "model.nk"), nk.Model.load_weights])
def test_names_from_training_are_replaced_with_the_weights(wrap, move):
    source, target = wrap(new_trainer().model), wrap(new_trainer().model)
    nk.Trainer(source, "mse").fit(FRAME, pd.DataFrame(Y, columns=["a", "b"]))
    nk.Trainer(target, "mse").fit(SWAPPED, pd.DataFrame(Y, columns=["b", "a"]))
    nk.save(source, "model.nk")
    move(target, source)
    for data in (SWAPPED, ARRAY):
        assert np.array_equal(target.predict(data), source.predict(ARRAY))
