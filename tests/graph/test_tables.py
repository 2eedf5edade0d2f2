"""Inputs that take columns by name, and categories."""

import json
import pickle

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from comparisons import assert_same_weights

import netkiln as nk

CITIES = ["Oslo", "Lima", "other"]
DATA = {
    "city": ["Lima", "Oslo", "Lima", "other"],
    "note": ["not", "used", None, "at all"],
    "rooms": [1, 2, 3, 4],
    "area": [0.5, 1.5, 2.5, 3.5],
}
NUMBERS, IDS = np.float32([DATA["area"], DATA["rooms"]]).T, np.int32([1, 0, 1, 2])
EXPECTED = np.hstack([NUMBERS, np.eye(3)[IDS]]).tolist()
TABLES = {
    "dict": dict,
    "records": lambda x: [dict(zip(x, row)) for row in zip(*x.values())],
    "pandas": lambda x: pd.DataFrame(x, index=[7, 5, 5, 0]),
    "pandas nullable": lambda x: pd.DataFrame(x).convert_dtypes(),
    "pandas categorical": lambda x: pd.DataFrame(x).astype("category"),
    "pandas arrow": lambda x: pd.DataFrame(x).convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.DataFrame,
    "polars categorical": lambda x: pl.DataFrame(x).cast({"city": pl.Categorical}),
    "arrow": pa.table,
    "structured": lambda x: pd.DataFrame(x).to_records(),
}
every_table = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)


@pytest.fixture(autouse=True)
def _interpreted():
    with nk.settings(engine="numpy"):
        yield


def features():
    numbers = nk.Input(columns=["area", "rooms"])
    city = nk.Input(name="city", categories=CITIES)
    return nk.Model([numbers, city], nk.Concat()(numbers, nk.OneHot(3)(city)))


def lenient():
    numbers = nk.Input(columns=["area", "rooms"], missing={"rooms": -2, "area": -1, "more": 0})
    city = nk.Input(name="city", categories=CITIES, unknown="other", missing="Oslo")
    return nk.Model([numbers, city], nk.Concat()(numbers, nk.OneHot(3)(city)))


GAPS = {"city": ["Rome", None, "Lima", "Lima"], "rooms": [1, 2, None, 4], "area": [1, 2, 3, None]}
FILLED = [[1, 1, 0, 0, 1], [2, 2, 1, 0, 0], [3, -2, 0, 1, 0], [-1, 4, 0, 1, 0]]


@every_table
def test_columns_go_by_name(table):
    assert features().predict(table(DATA), batch_size=3).tolist() == EXPECTED


@every_table
def test_stand_ins_for_unknown_and_missing_values(table):
    assert lenient().predict(table(GAPS)).tolist() == FILLED


@every_table
@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        ({"city": ["Lima", "Rome"] * 2}, "'city' has the unknown value 'Rome'.*'Oslo'.*unknown="),
        ({"city": ["Lima", None] * 2}, "'city' has a missing value.*missing="),
        ({"rooms": [1, 2, None, 4]}, r"'rooms', has a missing value at \[2\].*missing="),
        ({"rooms": list("abcd")}, "'rooms', must hold real numbers"),
    ],
)
def test_without_a_stand_in_they_are_errors(table, spoiled, message):
    with pytest.raises(nk.DataError, match=message):
        features().predict(table(DATA | spoiled))


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, dict])
def test_training_on_a_table_is_training_on_its_numbers(table):
    def run(numbers, city, x):
        joined = nk.Concat()(numbers, nk.Embedding(3, 2)(city))
        model = nk.Model([numbers, city], nk.Dense(1)(joined), seed=0)
        trainer, y = nk.Trainer(model, "mse", seed=0), [3, 1, 4, 1]
        history = trainer.fit(x, y, batch_size=3, validation=(x, y), progress=False)
        streamed = trainer.fit([(x, y)], progress=False)
        return (history, streamed, trainer.step(x, y), trainer.evaluate(x, y)), model.weights

    named = nk.Input(columns=["area", "rooms"]), nk.Input(name="city", categories=CITIES)
    scores, weights = run(*named, table(DATA))
    expected, expected_weights = run(nk.Input(C=2), nk.Input(dtype="int32"), [NUMBERS, IDS])
    assert scores == expected
    assert_same_weights(weights, expected_weights)


def test_one_row_gives_one_result():
    frame = pd.DataFrame(DATA)
    for row in (frame.iloc[1], frame.iloc[1].to_dict(), frame.to_records()[1], [[1.5, 2], "Oslo"]):
        assert features().predict(row).tolist() == EXPECTED[1]
    assert lenient().predict({"area": None, "rooms": 4, "city": "Lima"}).tolist() == FILLED[3]


def test_values_without_names_go_by_place_under_the_same_rules():
    for x in ([NUMBERS, DATA["city"]], {"input": pd.DataFrame(DATA), "city": DATA["city"]}):
        assert features().predict(x).tolist() == EXPECTED
    strict = nk.Sequential(nk.Input(columns=["a", "b"]), nk.Dense(1))
    x = np.float32([[1, 2], [3, np.nan]])
    for call in (strict.predict, lambda x: nk.Trainer(strict, "mse").step(x, np.ones(2))):
        with pytest.raises(nk.DataError, match=r"missing value at \[1, 1\]"):
            call(x)
    for missing in (9, np.array([8, 9]), pd.Series({"b": 9, "a": 8})):
        filling = nk.Sequential(nk.Input(columns=["a", "b"], missing=missing))
        assert filling.predict(x).tolist() == [[1, 2], [3, 9]]


def test_numbers_as_categories_are_never_taken_for_ids():
    model = nk.Sequential(nk.Input(name="n", categories=np.array([2, 0, 1]), missing=0))
    for x in (np.int32([0, 1, 2]), [0.0, 1, 2], pd.Series([np.nan, 1, 2], index=list("xyz"))):
        assert model.predict(x).tolist() == [1, 2, 0]
    both = nk.Sequential(nk.Input(columns=["to", "from"], categories=CITIES))
    assert both.predict({"from": ["Oslo"], "to": ["Lima"]}).tolist() == [[1, 0]]
    assert both.predict(np.array([["Lima", "Oslo"]])).tolist() == [[1, 0]]


def test_sequences_of_rows_and_of_words():
    frame = pd.DataFrame(DATA)
    rows = nk.Sequential(nk.Input(T=None, columns=["area", "rooms"]), nk.GlobalSumPool())
    for x in ([frame, frame[:1]], [NUMBERS, NUMBERS[:1]]):
        assert rows.predict(x).tolist() == [[8, 10], [0.5, 1]]
    assert rows.predict(frame).tolist() == [8, 10]
    words = nk.Input(T=None, name="text", categories=["a", "b", 7])
    counts, text = nk.Sequential(words, nk.OneHot(3), nk.GlobalSumPool()), [["b", "a", "b"], []]
    for x in (text, pd.DataFrame({"text": text}), pl.DataFrame({"text": text})):
        assert counts.predict(x).tolist() == [[1, 2, 0], [0, 0, 0]]
    assert counts.predict(nk.Masked([[7, 99]], [[1, 0]])).tolist() == [[0, 0, 1]]
    recurrent = nk.Sequential(words, nk.Embedding(3, 2), nk.RNN(2))
    stream = nk.Stream(recurrent)
    steps = [stream.step(word) for word in text[0]]
    np.testing.assert_allclose(steps, recurrent.predict(text[0]), rtol=1e-5)


def test_plain_inputs_and_targets_take_a_frame_by_their_names():
    rooms, area = nk.Input(name="rooms"), nk.Input(name="area")
    total = nk.Add()(rooms, area)
    model = nk.Model([area, rooms], {"rooms": total, "area": nk.Subtract()(rooms, area)})
    assert model.predict(pl.DataFrame(DATA))["area"].tolist() == [0.5] * 4
    numbers = nk.Input(columns=["area"])
    heads = {name: nk.Dense(1, init=k)(numbers) for name, k in [("rooms", 0), ("area", 1)]}
    frame = pd.DataFrame(DATA)
    scores = nk.Trainer(nk.Model(numbers, heads), "mse").evaluate(frame, frame)
    assert scores == {"loss": 7.5, "rooms_loss": 7.5, "area_loss": 0}


def test_the_rules_stay_with_the_model(tmp_path):
    model = lenient()
    nk.save(model, tmp_path / "model.nk")
    twins = nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(model)), model.copy()
    for twin in (*twins, model.cut("concat"), nk.Sequential(model, nk.Rescale(1))):
        twin.warmup(4)
        assert list(map(repr, twin.inputs)) == list(map(repr, model.inputs))
        assert twin.predict(GAPS).tolist() == FILLED


def test_an_onnx_file_takes_numbers_and_ids_and_says_what_they_mean(tmp_path):
    nk.save(lenient(), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    numbers = np.float32([GAPS["area"], GAPS["rooms"]]).T
    assert (
        session.run(None, {"input": numbers, "city": np.int32([2, 0, 1, 1])})[0].tolist() == FILLED
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["netkiln.inputs"]) == {
        "input": {"columns": ["area", "rooms"], "missing": [-1, -2]},
        "city": {"categories": CITIES, "missing": "Oslo", "unknown": "other"},
    }


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pd.DataFrame(DATA).drop(columns="area"), "'input' needs 'area'.*It has: 'city'"),
        (pl.DataFrame(DATA).drop("city"), "'city' needs 'city'"),
        (pd.DataFrame(DATA)[["area", "area", "rooms", "city"]], "'area', which the data has twice"),
        (DATA | {"rooms": [1]}, r"'rooms', has the shape \(1,\), but 'area' has \(4,\)"),
        (DATA | {"city": ["Oslo"]}, "'city' has 1 examples"),
        (DATA | {"city": [{}] * 4}, "strings or numbers, but holds a dict"),
        (DATA | {"area": [1e300] * 4}, "'area', must hold float32"),
        ([NUMBERS, IDS], "unknown value 1"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(x, message):
    with pytest.raises(nk.Error, match=message):
        features().predict(x)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": "area"}, "is a list"),
        ({"categories": {"a", "b"}}, "whose order counts"),
        ({"columns": []}, "is empty"),
        ({"categories": ["a", "b", "a"]}, "repeats 'a'"),
        ({"categories": pd.Series(["a", None]).unique()}, "one is nan"),
        ({"categories": ["a"], "unknown": "b"}, "'b' is not among the categories"),
        ({"columns": ["a"], "unknown": 0}, "is for categories="),
        ({"C": 1, "missing": 0}, "missing= for those or columns="),
        ({"columns": ["a"], "missing": [1, 2]}, "each of the 1 columns"),
        ({"columns": ["a"], "missing": {"b": 1}}, "needs 'a'"),
        ({"columns": ["a"], "missing": "mean"}, "finite number"),
        ({"columns": ["a"], "missing": 0, "dtype": "int32"}, "fills floats"),
        ({"columns": ["a"], "C": 2}, "last axis, C=1"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(nk.UsageError, match=message):
        nk.Input(**settings)


def test_filling_keeps_the_order_of_the_axes():
    steps = nk.Input(T=None, columns=["a", "b"], missing=[7, 9])
    x, filled = [[[1, np.nan], [np.nan, 4], [5, 6]]], [[[1, 9], [7, 4], [5, 6]]]
    assert nk.Sequential(steps).predict(np.array(x)).tolist() == filled
    fixed = nk.Input(T=3, columns=["a", "b"], missing=[7, 9])
    assert nk.Sequential(fixed, nk.Flatten()).predict(np.array(x)).tolist() == [[1, 9, 7, 4, 5, 6]]


def test_the_medians_of_polars_fill_by_name():
    medians = pl.DataFrame({"b": [8, 10], "a": [7, 7]}).median()
    model = nk.Sequential(nk.Input(columns=["a", "b"], missing=medians))
    assert model.predict({"a": None, "b": None}).tolist() == [7, 9]


def test_a_named_tuple_goes_by_name():
    rows = list(pd.DataFrame(DATA)[["rooms", "area", "city"]].itertuples(index=False))
    assert features().predict(rows[0]).tolist() == EXPECTED[0]
    assert features().predict(rows).tolist() == EXPECTED
    numbers = nk.Sequential(nk.Input(columns=["area", "rooms"]))
    assert numbers.predict(rows).tolist() == NUMBERS.tolist()


def test_a_stand_in_hides_no_slip():
    codes = nk.Sequential(nk.Input(name="zip", categories=[150, 151, "other"], unknown="other"))
    assert codes.predict([151, 7, "other"]).tolist() == [1, 2, 2]
    with pytest.raises(nk.DataError, match="the str '150', but its categories are 150"):
        codes.predict(["150"])
    with pytest.raises(nk.DataError, match="not their ids"):
        lenient().predict([NUMBERS, IDS])
    words = nk.Sequential(nk.Input(T=None, name="text", categories=["a", "?"], unknown="?"))
    assert words.predict(["a", "a b"]).tolist() == [0, 1]
    assert words.predict(["b", "c d"]).tolist() == [1, 1]
    with pytest.raises(nk.DataError, match="Split each text"):
        words.predict(pd.DataFrame({"text": ["b", "a b"]}))
    with pytest.raises(nk.UsageError, match="is a list, whose order counts"):
        nk.Input(categories={"a": 1, "b": 0})


@pytest.mark.parametrize("setting", ["columns", "categories"])
def test_a_nested_model_gets_its_own_order(setting):
    inner = nk.Sequential(nk.Input(**{setting: ["a", "b"]}))
    assert inner(nk.Input(**{setting: ["other a", "other b"]})).type == inner.inputs[0].type
    with pytest.raises(nk.UsageError, match="same order"):
        inner(nk.Input(**{setting: ["b", "a"]}))


def test_a_large_id_is_not_rounded_by_a_float_beside_it():
    model, large = nk.Sequential(nk.Input(C=2, dtype="int64")), 2**53 + 1
    assert model.predict(pd.DataFrame({"a": [large], "b": [2]})).tolist() == [[large, 2]]
    for x in (pd.DataFrame({"a": [large], "b": [2.0]}), [[large, 2.0]]):
        with pytest.raises(nk.DataError, match="may have been rounded"):
            model.predict(x)
