from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from comparisons import assert_close

import netkiln as nk
from netkiln.graph.network import network_of

GRID = np.arange(12, dtype="float32").reshape(3, 4)


@pytest.fixture(scope="module")
def linear():
    model = nk.Sequential(nk.Input(C=2), nk.Dense(1))
    model.weights["dense.kernel"] = [[1], [10]]
    return model


@pytest.fixture(scope="module")
def forked():
    pixels, speed = nk.Input(H=1, W=2, dtype="uint8", name="pixels"), nk.Input(C=1, name="speed")
    joined = nk.Concat()([nk.Flatten()(pixels), speed])
    return nk.Model([pixels, speed], {"joined": joined, "sum": nk.Dense(1, init=1)(joined)})


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (GRID[::-1, ::2], [108, 64, 20]),
        (np.asfortranarray(GRID[:, :2]), [10, 54, 98]),
        (np.broadcast_to(GRID[1, :2], (3, 2)), [54, 54, 54]),
        *((GRID[:, :2].astype(dtype), [10, 54, 98]) for dtype in ("f8", "f2", ">f4", "i8", "u1")),
        (GRID[:, :2] > 0, [10, 11, 11]),
        (GRID[:, :2].tolist(), [10, 54, 98]),
        (pd.DataFrame({"a": [0, 4, 8], "b": [1.0, 5, 9]}), [10, 54, 98]),
        ({"input": GRID[:, :2]}, [10, 54, 98]),
    ],
)
def test_data_as_users_hold_it(linear, x, expected):
    np.testing.assert_array_equal(linear.predict(x), np.float32(expected)[:, None], strict=True)


def test_one_bare_example_gives_one_bare_result(linear, forked):
    assert linear.predict(GRID[1, :2]).tolist() == linear.predict([4, 5]).tolist() == [54]
    outputs = forked.predict({"speed": [0.5], "pixels": [[1, 2]]})
    assert {k: y.tolist() for k, y in outputs.items()} == {"joined": [1, 2, 0.5], "sum": [3.5]}


@pytest.mark.parametrize("batch_size", [3, 256, None])
def test_several_inputs_and_outputs_in_batches_of_any_size(forked, rng, batch_size):
    pixels, speed = rng.integers(256, size=(7, 1, 2)), rng.normal(size=(7, 1))
    joined = np.hstack([pixels[:, 0], speed])
    for x in ([pixels, speed], {"speed": speed, "pixels": pixels}):
        outputs = forked.predict(x, batch_size=batch_size)
        assert_close(outputs["joined"], joined, "float32")
        assert_close(outputs["sum"], joined.sum(1, keepdims=True), "float32")


def test_a_model_that_reduces_the_batch_gets_it_whole():
    @dataclass(frozen=True)
    class Total(nk.Layer):
        def forward(self, scope, x):
            return x.sum("N")

    assert nk.Sequential(nk.Input(C=1), Total()).predict(np.ones((5, 1)), batch_size=2) == [5]


MIXING = {
    "centered": (lambda x: x - x.mean("N"), lambda x: x - x.mean(0)),
    "softmax": (lambda x: nk.ops.softmax(x * 0, "N"), lambda x: x * 0 + 1 / len(x)),
    "numbered": (lambda x: x + nk.ops.positions(x, "N"), lambda x: 2 * x),
    "counted": (lambda x: x / x.count("N"), lambda x: x / len(x)),
    "pairs": (lambda x: abs(x - x.rename(N="M")).max("M"), lambda x: np.maximum(x, x[::-1])),
    "recomputed": (nk.ops.recompute(lambda x: x - x.max("N")), lambda x: x - x.max()),
}


@pytest.mark.parametrize(("function", "expected"), MIXING.values(), ids=MIXING)
def test_a_model_that_mixes_examples_gets_its_whole_batch(function, expected):
    model, x = nk.Sequential(nk.Input(C=1), nk.Lambda(function)), np.arange(512.0)[:, None]
    assert_close(model.predict(x), expected(x), "float32")


def test_a_batch_size_that_is_given_is_kept():
    model = nk.Sequential(nk.Input(C=1), nk.Lambda(MIXING["centered"][0]))
    assert model.predict(np.arange(512.0)[:, None], batch_size=256)[0] == -127.5


def test_ordinary_layers_are_not_taken_to_mix_examples():
    frames = nk.FoldTime(), nk.Conv(2, 3), nk.BatchNorm(), nk.UnfoldTime(), nk.GlobalMaxPool()
    steps = nk.SinusoidalPositions(), nk.TransformerBlock(2, 4), nk.Bidirectional(nk.LSTM(2))
    ends = nk.Dropout(0.5), nk.ReverseTime(), nk.Recompute(nk.GRU(2)), nk.LastStep(), nk.Softmax()
    video = nk.Sequential(nk.Input(T=None, H=4, W=4, C=1), *frames, *steps, *ends)
    text = nk.Sequential(nk.Input(T=None, dtype="int32"), nk.Embedding(5, 4), *steps, *ends)
    pair = nk.Input(C=2), nk.Input(C=2)
    twins = nk.Model(pair, nk.Unstack(2)(nk.Dense(3)(nk.Stack()(*pair))))
    assert [network_of(model).predictor.batch_size for model in (video, text, twins)] == [256] * 3


def test_zero_rows_give_empty_results(linear, forked):
    for x in ([], np.zeros((0, 2)), pd.DataFrame(GRID[:0, :2]), torch.zeros(0, 2)):
        y, one = linear.predict(x), linear.predict(GRID[:, :2])
        assert (y.shape, y.dtype) == ((0, *one.shape[1:]), one.dtype)
    outputs = forked.predict({"pixels": np.zeros((0, 1, 2)), "speed": []})
    assert {name: y.shape for name, y in outputs.items()} == {"joined": (0, 3), "sum": (0, 1)}
    with pytest.raises(nk.ShapeError):
        forked.predict({"pixels": np.zeros((1, 1, 2)), "speed": []})

    steps = nk.Input(T=None, C=2)
    tags = nk.Conv(4, 3)(steps)
    model, x = nk.Model(steps, [tags, nk.LastStep()(tags)]), np.zeros((0, 5, 2))
    for given in (x, nk.Masked(x, np.zeros((0, 5), bool))):
        assert [y.shape for y in model.predict(given)] == [(0, 3, 4), (0, 4)]
    for given in ([], pd.Series([], dtype=object), pa.array([], pa.list_(pa.float32()))):
        each, last = model.predict(given)
        assert each == [] and last.shape == (0, 4)


def test_a_table_of_zero_rows_gives_an_empty_result():
    size, kind = nk.Input(columns=["a", "b"]), nk.Input(name="kind", categories=["x", "y"])
    model = nk.Model([size, kind], nk.Concat()(size, nk.OneHot(2)(kind)))
    frame = pd.DataFrame({"a": [1.0], "b": [2], "kind": ["x"]})[:0]
    for table in (frame, pa.Table.from_pandas(frame), frame.to_dict("list"), []):
        assert model.predict(table).shape == (0, 4)


def test_batch_size_and_length_vary_within_one_program(prepared):
    model = nk.Sequential(nk.Input(T=None, C=1), nk.Conv(1, 2, init=1))
    for count, length in [(1, 2), (3, 5), (4, 6)]:
        assert model.predict(np.ones((count, length, 1))).sum() == 2 * count * (length - 1)
    assert len(prepared) == 1


def test_explain_times_a_call(linear):
    assert linear.explain(GRID[:, :2]).seconds > 0


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((3, 4)), r"'input' must be float32\(N, C=2\), but has the shape \(3, 4\)"),
        (np.zeros((3, 1, 2)), r"has the shape \(3, 1, 2\)"),
        (np.zeros(3), r"has the shape \(3,\)"),
        (1.0, r"has the shape \(\)"),
        (np.zeros((0, 3)), r"has the shape \(0, 3\)"),
        ([[1, 2], [3]], "'input' is not a rectangular array"),
        (np.array([["a", "b"]]), "'input' must hold real numbers"),
        (None, "'input' must be an array, but is a NoneType"),
    ],
)
def test_a_bad_array_is_refused(linear, x, message):
    with pytest.raises(nk.Error, match=message):
        linear.predict(x)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"pixels": [[[1, 2]]]}, "'speed' is missing"),
        ({"pixels": [[[1, 2]]], "speed": [[1]], "sped": [[1]]}, "'sped' is unknown"),
        (np.zeros((2, 1, 2)), "2 inputs 'pixels', 'speed', but got 1"),
        ([[[[1, 2]]], [[1], [2]]], "'speed' has 2 examples, but 'pixels' has 1"),
        ([[[[0.5, 2]]], [[1]]], "'pixels' must hold uint8 values, but holds 0.5"),
        ([[[[256, 2]]], [[1]]], "'pixels' must hold uint8 values, but holds 256"),
    ],
)
def test_bad_inputs_are_named(forked, x, message):
    with pytest.raises(nk.Error, match=message):
        forked.predict(x)


def test_zero_rows_give_an_empty_result_unless_it_would_hold_a_mean_of_nothing():
    folded = nk.Sequential(nk.Input(T=None, C=2), nk.FoldTime())
    assert folded.predict(np.zeros((0, 3, 2))).shape == folded.predict([]).shape == (0, 2)
    stream = nk.Stream(nk.Sequential(nk.Input(T=None, C=2), nk.GRU(4)))
    assert stream.step(np.zeros((0, 2))).shape == (0, 4)
    assert stream.feed(np.zeros((0, 3, 2))).shape == (0, 3, 4)
    with pytest.raises(nk.ShapeError, match="is empty"):
        nk.Sequential(nk.Input(C=2), nk.Lambda(lambda x: x.mean("N"))).predict(np.zeros((0, 2)))
