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


def subtracting():
    inputs = [nk.Input(C=1), nk.Input(C=1)]
    return nk.Model(inputs, nk.Subtract()(*inputs))


@pytest.mark.parametrize("layer", [nk.ReLU(), nk.MeanPool(2), nk.Compose(nk.MaxPool(2), nk.ReLU())])
def test_the_digits_pass_any_layer_without_weights(layer):
    model = nk.Sequential(nk.Input(T=2, C=1), layer, CENTRE)
    assert_close(model.predict(np.repeat(TIMES, 2, 1)[..., None])[:, 0], SCALED, "float32")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: nk.Compose(x, nk.Dense(1, init="ones"))])
def test_a_lambda_takes_off_its_offset_before_rounding(wrap):
    model = nk.Sequential(nk.Input(C=1), wrap(nk.Lambda(lambda x: x - 1_700_000_000)))
    found = model.predict(TIMES)
    assert found.dtype == "float32" and found.ravel().tolist() == [0, 10, 20, 30, 40]


def on(*layers, **sizes):
    return nk.Sequential(nk.Input(**sizes), *layers)


STEPS = TIMES - TIMES[0]


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        (on(nk.LayerNorm(), C=5), TIMES.T, SCALED.T),
        (on(nk.LayerNorm(), C=5), -1e6 + STEPS.T / 7, SCALED.T),
        (on(nk.LayerNorm(), C=5), np.vstack([STEPS.T, TIMES.T]), SCALED.T.repeat(2, 0)),
        (on(nk.Recompute(nk.LayerNorm()), C=5, dtype="int64"), TIMES.T, SCALED.T),
        (on(on(nk.ReLU(), C=5), on(nk.GroupNorm(1), C=5), C=5), TIMES.T, SCALED.T),
        (on(nk.LayerNorm(), columns=list("abcde")), dict(zip("abcde", TIMES)), SCALED.T),
        (on(nk.Euclidean(1, init=nk.init.fixed([[1.7e9]])), C=1), TIMES, STEPS),
        (on(nk.Lambda(lambda x: x - x.mean("T")), T=None, C=1), [TIMES], [STEPS - 20]),
        (subtracting(), [TIMES * 1000 + STEPS, TIMES * 1000], STEPS),
    ],
)
def test_differences_are_taken_before_rounding(model, x, expected):
    found = np.asarray(model.predict(x))
    assert found.dtype == "float32"
    assert_close(found, np.asarray(expected), "float32")


@pytest.mark.parametrize("batch_size", [1, 16])
def test_training_does_not_feel_an_offset_that_a_layer_takes_off(batch_size, rng):
    def trained(x):
        model = nk.Sequential(nk.Input(T=3, C=4), nk.LayerNorm(), nk.GRU(2), seed=0)
        nk.Trainer(model, "mse", seed=0).fit(x, y, batch_size=batch_size, epochs=2, validation=None)
        return model.weights

    x, y = rng.normal(size=(32, 3, 4)), rng.normal(size=(32, 3, 2))
    shifted = trained(x + 1.7e9 * (np.arange(32) % 8 == 7)[:, None, None])
    for name, expected in trained(x).items():
        assert_close(shifted[name], expected, "float32")


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (on(nk.ReLU(), nk.BatchNorm(), C=1), TIMES * 1.0),
        (on(nk.Recompute(nk.BatchNorm()), C=1), 1e7 + STEPS / 70),
        (on(nk.BatchNorm(), columns=["t"]), {"t": TIMES[:, 0]}),
        (subtracting(), [TIMES * 10**9 + 5, TIMES * 10**9]),
    ],
)
def test_differences_that_a_running_mean_or_float64_cannot_hold_are_refused(model, x):
    with pytest.raises(nk.DataError, match='dtype="float64"'):
        model.predict(x)


@pytest.mark.parametrize("engine", ["native", "numpy", "jax"])
@pytest.mark.parametrize("count", [3, 10**6])
def test_the_gradient_of_a_frequent_id_loses_no_terms(engine, count):
    ids = np.zeros((8, 10**5), "int32")
    model = nk.Sequential(nk.Input(T=None, dtype="int32"), nk.Embedding(count, 1, init=0))
    with nk.settings(engine=engine):
        nk.Trainer(model, "mse", nk.optim.sgd(0.5)).step(ids, np.ones((*ids.shape, 1), "float32"))
    assert model.weights["embedding.table"][0, 0] == pytest.approx(1, rel=1e-6)


def test_training_refuses_them_too_and_float64_is_the_way_out():
    with pytest.raises(nk.DataError, match="takes differences"):
        nk.Trainer(nk.Sequential(nk.Input(C=1), nk.BatchNorm()), "mse").fit(TIMES, SCALED)
    model = nk.Sequential(nk.Input(C=5, dtype="float64"), nk.LayerNorm())
    assert_close(model.predict(TIMES.T), SCALED.T, "float32")


def test_large_values_pass_where_their_last_digits_do_not_matter():
    spread = np.random.default_rng(0).normal(1.7e9, 1e7, (64, 1))
    for layers, x in [
        ([nk.BatchNorm()], spread),
        ([nk.BatchNorm()], np.full((4, 1), 1_700_000_001)),
        ([nk.Dense(2), nk.BatchNorm()], TIMES),
        ([nk.Lambda(nk.ops.log), nk.BatchNorm()], TIMES),
        ([nk.Standardize.from_data(spread), nk.BatchNorm()], TIMES),
    ]:
        model = nk.Sequential(nk.Input(C=1), *layers)
        assert "float64" not in repr(model)
        assert np.array_equal(model.predict(x), model.predict(x.astype("float32")))


@pytest.mark.parametrize(
    "layers",
    [
        [nk.Rescale(10, 1_700_000_000)],
        [nk.Lambda(lambda x: x * 10 + 1_700_000_000), nk.Clip(0)],
    ],
)
def test_an_offset_that_is_added_to_an_output_keeps_the_digits(layers):
    x = np.arange(5)[:, None]
    assert np.array_equal(nk.Sequential(nk.Input(C=1), *layers).predict(x), TIMES)
    model = nk.Sequential(nk.Input(C=1), nk.Dense(1, init="zeros"), *layers)
    trainer = nk.Trainer(model, "mse", nk.optim.sgd(1e-3))
    assert trainer.evaluate(x, TIMES)["loss"] == 600
    trainer.fit(x, TIMES, epochs=100)
    assert abs(model.predict(x) - TIMES).max() < 0.1


def test_a_restore_takes_categories_in_another_precision(tmp_path):
    def model(categories):
        return nk.Sequential(nk.Input(categories=categories), nk.Embedding(2, 3))

    nk.save(source := model([0.1, 0.2]), tmp_path / "model.nk")
    nk.restore(twin := model(np.array([0.1, 0.2], "float32")), tmp_path / "model.nk")
    assert np.array_equal(twin.predict([0.2, 0.1]), source.predict([0.2, 0.1]))
    with pytest.raises(nk.UsageError, match="same order"):
        model(np.array([0.2, 0.1], "float32")).load_weights(source)
