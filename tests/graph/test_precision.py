"""Values are centred before they are rounded, and a fraction is its category in any precision."""

import numpy as np
import pandas as pd
import pytest
from comparisons import assert_close

import netkiln as nk

TIMES = 1_700_000_000 + np.arange(0, 50, 10)[:, None]
SCALED = np.arange(-2, 3)[:, None] / 2**0.5
CENTRE = nk.Standardize.from_data(TIMES)


@pytest.mark.parametrize(
    "data",
    [TIMES, TIMES.astype("int32"), TIMES.astype("float64"), TIMES.tolist(), pd.DataFrame(TIMES)],
)
@pytest.mark.parametrize("dtype", [None, "int64", "float64"])
def test_a_large_offset_is_taken_off_first(data, dtype):
    layer = nk.Standardize.from_data(data)
    found = nk.Sequential(nk.Input(C=1, dtype=dtype), layer, dtype="float32").predict(data)
    assert found.dtype == "float32"
    assert_close(found, SCALED, "float32")


@pytest.mark.parametrize(
    "layers",
    [
        [nk.Rescale(200**-0.5, -1_700_000_020 * 200**-0.5)],
        [nk.Flatten(), nk.Clip(0), nk.Lambda(lambda x: x + 0), CENTRE],
        [nk.Compose(nk.Rescale(1), nk.Recompute(CENTRE), nk.Rescale(1))],
        [nk.RepeatTime(2), nk.LastStep(), nk.Dropout(0.1), CENTRE],
        [nk.Flatten(), nk.Sequential(nk.Input(C=1), CENTRE)],
    ],
)
def test_the_digits_last_until_then(layers):
    assert_close(nk.Sequential(nk.Input(C=1), *layers).predict(TIMES), SCALED, "float32")


def test_other_branches_and_usual_data_stay_float32():
    times, small = nk.Input(columns=["time"], missing=0), nk.Input(columns=["size"])
    joined = nk.Concat()(times, nk.Dense(1, init="zeros")(small))
    centred = nk.Standardize([1_700_000_020, 0], [200**0.5, 1])(joined)
    model = nk.Model([times, small], [centred, nk.Dense(1)(times), joined])
    frame = pd.DataFrame({"time": TIMES[:, 0], "size": np.ones(5, "float32")})
    outputs = model.predict(frame)
    assert [y.dtype for y in outputs] == ["float32"] * 3
    assert_close(outputs[0][:, :1], SCALED, "float32")
    assert "float64" not in repr(nk.Sequential(nk.Input(C=1), nk.Standardize(2000, 10)))


def test_it_trains_saves_and_exports(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = nk.Sequential(nk.Input(C=1), CENTRE, nk.Dense(1), seed=0)
    nk.Trainer(model, "mse", nk.optim.sgd(0.5)).fit(TIMES, 3 * SCALED)
    nk.save(model, tmp_path / "model.nk")
    assert_close(nk.load(tmp_path / "model.nk").predict(TIMES), 3 * SCALED, "float32")
    nk.save(model, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {"input": TIMES.astype("float64")})[0], 3 * SCALED, "float32")


def test_differences_that_float64_would_lose_are_refused():
    nanoseconds = 1_700_000_000 * 10**9 + np.arange(0, 50, 10)
    for data in (nanoseconds[:, None], pd.DataFrame({"time": nanoseconds, "size": 0.5})):
        with pytest.raises(nk.DataError, match="Subtract their least"):
            nk.Standardize.from_data(data)
    model = nk.Sequential(nk.Input(C=1), nk.Standardize.from_data(TIMES * 10**9))
    assert_close(model.predict(TIMES * 10**9), SCALED, "float32")


def test_ids_that_float32_would_round_reach_their_own_rows():
    model = nk.Sequential(nk.Input(), nk.Embedding(2**24 + 2, 1, init="zeros"))
    table = np.zeros((2**24 + 2, 1), "float32")
    table[-1] = 1
    model.weights["embedding.table"] = table
    assert model.predict([2**24, 2**24 + 1]).tolist() == [[0], [1]]


def test_a_small_spread_over_many_rows_is_not_taken_for_a_constant():
    x = np.stack([1.7e9 + np.tile([-0.125, 0.125], 500_000), np.full(10**6, 0.1)], 1)
    layer = nk.Standardize.from_data(x)
    assert layer.mean == (1.7e9, 0.1) and layer.std == (0.125, 1)


@pytest.mark.parametrize(
    ("listed", "given"), [("f8", "f4"), ("f4", "f8"), ("f8", "f2"), ("f2", "f2"), ("f4", "f4")]
)
def test_a_fraction_is_its_category_in_any_precision(listed, given):
    categories = np.array([0.1, 0.2, -1], listed)
    model = nk.Sequential(nk.Input(name="dose", categories=categories, unknown=-1))
    column = np.array([0.2, 0.1, 0.3, 0.2], given)
    for data in (column, pd.DataFrame({"dose": column})):
        assert model.predict(data).tolist() == [1, 0, 2, 1]


def test_numbers_that_are_only_close_stay_apart():
    model = nk.Sequential(nk.Input(categories=[0.1, 0.1 + 1e-12, 2.0**24, -1], unknown=-1))
    assert model.predict([0.1 + 1e-12, 0.1 + 2e-12, 2.0**24 + 1]).tolist() == [1, 3, 3]
    with pytest.raises(nk.DataError, match="in float32 is each of"):
        model.predict(np.array([0.1], "float32"))
