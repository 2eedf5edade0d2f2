"""Raw tables: what `TableEncoder` makes of them, however they are held, and class labels."""

import datetime as dt
import io
import json
import pickle
from decimal import Decimal

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from comparisons import assert_close

import netkiln as nk

ROWS = 400


@pytest.fixture(autouse=True)
def _interpreted():
    with nk.settings(engine="numpy"):
        yield


def table(seed=0):
    rng = np.random.default_rng(seed)
    hours = pd.to_timedelta(rng.integers(0, 20_000, ROWS), "h")
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=ROWS).round(3),
            "rooms": rng.integers(1, 6, ROWS),
            "city": rng.choice(["Oslo", "Lima", "São Paulo"], ROWS),
            "street": [f"street {x}" for x in rng.integers(0, 60, ROWS)],
            "lift": rng.random(ROWS) < 0.3,
            "listed": pd.Timestamp("2020-01-01") + hours,
            "sold": (pd.Timestamp("2021-01-01", tz="UTC") + hours).tz_convert("Europe/Oslo"),
            "walk": pd.to_timedelta(rng.integers(0, 200_000, ROWS), "s"),
            "country": "here",
        }
    )
    for name in ("size", "city", "listed", "sold", "walk"):
        frame[name] = frame[name].where(rng.random(ROWS) > 0.1)
    return frame


def features(frame, later=None, **options):
    return nk.TableEncoder(frame, **options).compact.predict(frame if later is None else later)


def as_text(frame):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False)), dtype=str, keep_default_na=False)


def network(frame):
    model = nk.Sequential(nk.TableEncoder(frame), nk.Dense(3), nk.Softmax(), seed=0)
    name = "embed_categories.table"
    model.weights[name] = np.random.default_rng(0).normal(size=model.weights[name].shape)
    model.classes = ["cheap", "fair", "dear"]
    return model


FORMS = {
    "polars": pl.from_pandas,
    "arrow": lambda x: pl.from_pandas(x).to_arrow(),
    "nullable": lambda x: x.convert_dtypes(),
    "arrow in pandas": lambda x: x.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda x: x.astype(object),
    "text": as_text,
    "categorical": lambda x: x.astype({"city": "category", "street": "category"}),
    "enum": lambda x: pl.from_pandas(x).cast({"city": pl.Categorical, "rooms": pl.UInt8}),
    "other zone": lambda x: x.assign(sold=x["sold"].dt.tz_convert("Asia/Tokyo").dt.as_unit("ns")),
    "decimals": lambda x: x.assign(size=[Decimal(str(value)) for value in x["size"]]),
    "columns": lambda x: pl.from_pandas(x).to_dict(as_series=False),
    "records": lambda x: x.to_dict("records"),
    "array": lambda x: x.to_numpy(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_the_same_however_it_is_held(form):
    frame = table()
    other, expected = FORMS[form](frame), features(frame)
    np.testing.assert_array_equal(features(other), expected)
    np.testing.assert_array_equal(features(frame, other), expected)


def test_an_encoder_of_an_array_takes_a_frame_by_place():
    np.testing.assert_array_equal(features(table().to_numpy(), table()), features(table()))


def test_each_kind_gives_its_features():
    frame = table()
    encoder = nk.TableEncoder(frame)
    assert encoder.left_out == {"country": "it has one value"}
    assert encoder.counts == (5, 1 + (frame["street"].value_counts() > 1).sum())
    parts = encoder.parts.predict(frame)
    numbers, cycles, gaps = np.split(parts["numbers"], [6, 6 + 2 * 12], 1)
    np.testing.assert_array_equal(gaps, frame[["size", "listed", "sold", "walk"]].isna())
    cities = ["", "Lima", "Oslo", "São Paulo"]
    assert parts["ids"][:, 0].tolist() == [1 + cities.index(x) for x in frame["city"].fillna("")]
    known = frame["size"].notna()
    assert np.corrcoef(numbers[known, 0], frame["size"][known])[0, 1] > 0.99
    assert numbers[known, 0].std() == pytest.approx(1, abs=1e-5) and not numbers[~known, 0].any()
    angle = 2 * np.pi * frame["listed"].dt.hour / 24
    expected = np.nan_to_num([np.cos(angle), np.sin(angle), np.cos(2 * angle)]).T
    np.testing.assert_allclose(cycles[:, :3], expected, atol=1e-5)
    joined = encoder.predict(frame)
    np.testing.assert_array_equal(joined[:, :34], parts["numbers"])
    np.testing.assert_array_equal(joined[:, 34:38], np.eye(5)[parts["ids"][:, 0].astype(int), 1:])
    assert joined.shape == (ROWS, 34 + 4 + 8)


def test_offsets_and_outliers_leave_the_other_values_their_digits(rng):
    x = rng.normal(size=1000)
    plain = features({"x": x})
    assert_close(features({"x": 1.7e9 + x}), plain, "float32")
    assert_close(features({"x": 1e-200 * x}), plain, "float32")
    wild = features({"x": np.r_[x, 1e300, -1e30, np.inf, -np.inf]})
    assert (
        abs(wild[:1000] - plain).max() < 1.5 and np.corrcoef(wild[:1000].T, plain.T)[0, 1] > 0.999
    )
    assert abs(wild).max() < 15 and np.sign(wild[1000:, 0]).tolist() == [1, -1, 1, -1]
    assert abs(features({"x": x}, {"x": [np.inf, -1e308, np.nan]})).max() < 5


def test_unseen_and_rare_categories_share_the_id_zero():
    frame = {"x": ["a", "a", "b", "b", "b", "c", 5, "a"]}
    assert features(frame)[:, 0].tolist() == [1, 1, 2, 2, 2, 0, 0, 1]
    assert features(frame, {"x": ["b", "c", "z", None]})[:, 0].tolist() == [2, 0, 0, 0]
    assert features(frame, {"x": ["c", "z"]}, kinds={"x": "category"})[:, 0].tolist() == [4, 0]


def test_a_number_is_one_category_in_every_spelling():
    for codes in (["007", "010"] * 2, pd.Series([7, 10] * 2, dtype="category")):
        expected = features({"x": codes})[:2]
        assert set(expected[:, 0]) == {1, 2}
        for later in ([7, 10], np.float32([7, 10]), ["7.0", "10"]):
            np.testing.assert_array_equal(features({"x": codes}, {"x": later}), expected)
    shares = {"x": [0.1, 0.2] * 2}
    found = features(shares, {"x": np.float32([0.2, 0.3])}, kinds={"x": "category"})
    assert found[:, 0].tolist() == [2, 0]


def test_a_time_is_one_category_in_every_unit_and_spelling():
    days = pd.Series(pd.to_datetime(["2020-01-01", "2020-01-03"] * 2))
    for times in (days, days.dt.tz_localize("Asia/Tokyo"), days - pd.Timestamp("2019-12-31")):
        for later in (times, times.dt.as_unit("s"), times.astype(str), times.astype(object)):
            found = features({"x": times}, {"x": later}, kinds={"x": "category"})
            assert found[:, 0].tolist() == [1, 2, 1, 2]


def test_long_codes_keep_their_digits_beside_a_gap():
    codes = [2**60 + 1, 2**60 + 2, None] * 2
    columns = pl.Series(codes), pl.Series(codes).to_arrow(), pd.Series(codes, dtype="Int64")
    for column in (*columns, pd.Series(codes, dtype=object).astype("category")):
        for pair in ((column, codes), (codes, column)):
            found = features(*({"x": x} for x in pair), kinds={"x": "category"})
            assert found[:, 0].tolist() == [2, 3, 1] * 2


@pytest.mark.parametrize("form", ["${:,}.50", "{},5", "{}%", "3/14/{}", "14 Mar {}", "{:,}"])
def test_numbers_and_dates_that_are_read_as_words_are_reported(form):
    texts = [form.format(x) for x in range(970, 1002)] * 3
    with pytest.warns(UserWarning, match="read as mere words: 'x'") as caught:
        nk.TableEncoder({"x": texts})
    assert caught[0].filename == __file__


def test_a_word_among_many_numbers_is_a_gap(rng):
    values = rng.normal(size=50).round(2)
    words = {"x": ["unknown", " n/a", *map(str, values)]}
    np.testing.assert_array_equal(features(words), features({"x": [None, None, *values]}))


def test_ids_and_free_text_are_left_out_and_reported(rng):
    frame = pd.DataFrame(
        {
            "row": rng.permutation(2 * ROWS)[:ROWS],
            "customer_id": rng.integers(10**12, size=ROWS),
            "code": pd.Series([f"A{x}" for x in range(ROWS)], dtype="category"),
            "note": [None if x % 3 else f"note {x % 390}" for x in range(ROWS)],
            "tags": [["a", "b"]] * ROWS,
            "population": rng.permutation(10**6)[:ROWS],
            "step": np.arange(ROWS) * 1.0,
        }
    )
    with pytest.warns(
        UserWarning, match="left out: 'row' .*'customer_id' .*'code' .*'note' .*'tags"
    ):
        encoder = nk.TableEncoder(frame)
    assert encoder.predict(frame[["population", "step"]]).shape == (ROWS, 2)
    kept = nk.TableEncoder(frame[["row", "code"]], kinds={"row": "number", "code": "unused"})
    assert kept.predict(frame).shape == features(frame[["row"]]).shape == (ROWS, 1)


def test_ids_are_left_out_of_oversampled_rows_too():
    frame = table().assign(row=range(ROWS), who=[f"p{x}" for x in range(ROWS)])
    frame = frame.iloc[np.r_[:ROWS, np.arange(60).repeat(9)]]
    with pytest.warns(UserWarning, match="left out: 'row' .*'who'"):
        assert list(nk.TableEncoder(frame).left_out) == ["country", "row", "who"]
    assert nk.TableEncoder(frame[["who", "city"]]).counts == (61, 5)


@pytest.mark.filterwarnings("ignore:These columns are left out")
@pytest.mark.parametrize("dtype", ["int64", "float64", "str"])
def test_times_and_prices_are_kept_though_they_never_repeat(dtype, rng):
    rows = rng.permutation(ROWS)[:300]
    measures = {"built": 1600 + rows, "stamp": 1_700_000_000 + 10 * rows, "fare": 5 * rows}
    measures |= dict.fromkeys(["t", "Day", "unit_price", "monthsSince", "price_index"], rows)
    ids = dict.fromkeys(["X", "Unnamed: 0", "patient", "day_id"], rows) | {"no": 70_000 + rows}
    ids["userID"] = np.r_[rows[1:], rows[1]] * 1001
    frame = pd.DataFrame(measures | ids).astype(dtype)
    frame["case"] = frame["X"].where(rows > 20)
    assert list(nk.TableEncoder(frame).left_out) == [*ids, "case"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(columns="rooms"), "needs 'rooms', which the data lacks"),
        (lambda x: x.assign(size="large"), "column 'size', must hold numbers, .* text 'large'"),
        (lambda x: x.assign(listed=5), "column 'listed', must hold dates, but has the number 5"),
        (lambda x: x.assign(sold=x["listed"]), "column 'sold', .* Give it its time zone"),
        (lambda x: x.assign(listed=x["sold"]), "column 'listed', .* Take the time zone off"),
        (lambda x: x.assign(city=1), "column 'city', .* not their ids"),
        (lambda x: x.assign(size=1j), "column 'size', holds complex"),
        (lambda x: x.to_numpy()[:, :3], "3 columns without names, but needs 9"),
        (lambda x: x.to_dict("list") | {"rooms": [1]}, "column 'rooms', has 1 values"),
    ],
)
def test_what_cannot_be_read_is_named(change, message):
    with pytest.raises(nk.Error, match=message):
        features(table(), change(table()))


@pytest.mark.parametrize(
    ("data", "kinds", "message"),
    [
        ({"x": [1, 1]}, {}, "no column to learn from. 'x': it has one value"),
        ({"x": []}, {}, "has no rows"),
        (np.arange(5), {}, "must have rows and columns"),
        ({"x": [1, 2], "y": [1, 2, 3]}, {}, "'y', has 3 values"),
        ({"x": [1, 2]}, {"y": "number"}, "kinds names 'y'"),
        ({"x": [1, 2]}, {"x": "float"}, "not 'float'"),
        ({"x": [1, 2]}, ["x"], "kinds is a dict"),
        ({"x": ["a", "b"]}, {"x": "number"}, "must hold numbers"),
        ({"x": ["2020-01-01", "2020-01-01T10:00Z"]}, {}, "with and without a time zone"),
        (pd.DataFrame([[1, 2], [3, 4]], columns=["x", "x"]), {}, "'x', which the data has twice"),
    ],
)
def test_what_cannot_be_learned_from_is_named(data, kinds, message):
    with pytest.raises(nk.Error, match=message):
        nk.TableEncoder(data, kinds=kinds)


def test_an_input_takes_kinds_by_hand():
    x = nk.Input(columns={"a": ["u", "v"], "b": "date", "c": "duration", "d": "unused"})
    row = {"a": "v", "b": dt.date(1970, 1, 2), "c": dt.time(0, 1)}
    assert nk.Model(x, x).predict(row).tolist() == [2, 86400, 60, 0]


def test_an_id_out_of_range_is_an_error():
    with pytest.raises(nk.DataError, match="below its count, but is 3"):
        nk.Sequential(nk.Input(C=2), nk.EmbedCategories([3, 50])).predict([3, 1])


def test_a_model_learns_from_a_raw_frame_in_native_code():
    frame, later = table(), table(1)

    def target(x):
        return x["street"].str[-1].astype(int) / 3 + x["size"].fillna(2)

    with nk.settings(engine="native"):
        model = nk.Sequential(nk.TableEncoder(frame), nk.Dense(1), seed=0)
        trainer = nk.Trainer(model, "mse", nk.optim.adam(0.02), seed=0)
        trainer.fit(frame, target(frame), epochs=20, batch_size=50, progress=False)
        found = model.predict(later)
    assert np.mean((found[:, 0] - target(later)) ** 2) < 0.1 * target(later).var()
    assert_close(model.predict(later), found, "float32")
    assert_close(model.predict(later.iloc[3]), found[3], "float32")


def test_the_encoding_and_the_classes_go_wherever_the_model_goes(tmp_path):
    model, later = network(table()), table(1)
    for name in ("model.nk", "model.onnx"):
        nk.save(model, tmp_path / name)
    twins = [nk.load(path) for path in tmp_path.glob("model.*")]
    twins += [model.copy(), pickle.loads(pickle.dumps(model))]
    twins += [nk.Ensemble([model, model.copy()]), nk.Sequential(model, nk.Rescale(1))]
    for twin in twins:
        assert twin.classes == ("cheap", "fair", "dear")
        assert_close(twin.predict(later), model.predict(later), "float32")
    assert model.quantized().classes == model.classes
    assert nk.Sequential(model, nk.Dense(3)).classes is model.cut("scale_columns").classes is None


def test_classes_must_fit():
    model, other = (nk.Sequential(nk.Input(C=2), nk.Dense(2)) for _ in range(2))
    for labels, message in [("ab", "is a list"), ([1, 1], "repeats 1"), ([1, 2, 3], "3 labels")]:
        with pytest.raises(nk.UsageError, match=message):
            model.classes = labels
    model.classes, other.classes = np.array([1, 2]), [2, 1]
    with pytest.raises(nk.UsageError, match="same classes, in one order"):
        nk.Ensemble([model, other])
    model.classes = None
    assert model.classes is None and other.copy().classes == (2, 1)


def test_models_with_other_vocabularies_do_not_mix():
    a, b = (nk.TableEncoder({"x": 2 * list(text)}) for text in ("ab", "bc"))
    with pytest.raises(nk.UsageError, match="other categories"):
        a(b.inputs[0])
    with pytest.raises(nk.UsageError, match="must be alike"):
        nk.Ensemble([a, b])


def test_onnx_runtime_takes_the_raw_columns(tmp_path):
    frame, later = (x.rename(columns={"rooms": "input"}) for x in (table(), table(1)))
    model, later.loc[0, "city"], later.loc[1, "size"] = network(frame), "Kyiv", np.inf
    nk.save(model, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    times = later.assign(
        listed=later["listed"] - pd.Timestamp(0), sold=later["sold"] - pd.Timestamp(0, tz="UTC")
    )
    seconds = {x: times[x].dt.total_seconds() for x in ("listed", "sold", "walk")}
    feed = {
        x.name: seconds.get(x.name, later[x.name]).to_numpy(object if "string" in x.type else float)
        for x in session.get_inputs()
    }
    assert list(feed) == list(frame.columns[:-1])
    assert_close(session.run(None, feed)[0], model.predict(later), "float32")
    notes = session.get_modelmeta().custom_metadata_map
    assert json.loads(notes["netkiln.classes"]) == list(model.classes)
