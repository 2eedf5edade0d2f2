"""Padded batches and lists of sequences, on their way through `predict`."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from comparisons import assert_close, randomize

import netkiln as nk

LENGTHS = [5, 3, 8, 2, 6]


def padded(rows, length=8, left=False):
    values = np.full((len(rows), length, *rows[0].shape[1:]), np.nan)
    valid = np.zeros(values.shape[:2], bool)
    for index, row in enumerate(rows):
        place = slice(length - len(row), None) if left else slice(len(row))
        values[index, place], valid[index, place] = row, True
    return nk.Masked(values, valid)


@pytest.fixture(scope="module")
def model():
    x = nk.Input(T=None, C=2)
    steps = nk.Conv(3, 2)(x)
    outputs = {"steps": steps, "mean": nk.GlobalMeanPool()(steps)}
    return randomize(nk.Model(x, outputs, seed=0), np.random.default_rng(0))


@pytest.fixture
def rows(rng):
    return [rng.normal(size=(length, 2)) for length in LENGTHS]


def convolved(model, row):
    (first, second), bias = model.weights["conv.kernel"], model.weights["conv.bias"]
    return row[:-1] @ first + row[1:] @ second + bias


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize("holder", [list, tuple, pd.Series, lambda x: np.array(x, object)])
def test_lists_in_give_lists_out(model, rows, holder, batch_size):
    outputs = model.predict(holder(rows), batch_size=batch_size)
    assert type(outputs["steps"]) is list and outputs["mean"].shape == (5, 3)
    for row, steps, mean in zip(rows, outputs["steps"], outputs["mean"], strict=True):
        assert_close(steps, convolved(model, row), "float32")
        assert_close(mean, convolved(model, row).mean(0), "float32")


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize("left", [False, True])
def test_masked_outputs_are_zero(model, rows, left, batch_size):
    outputs = model.predict(padded(rows, left=left), batch_size=batch_size)
    expected = np.nan_to_num(padded([convolved(model, row) for row in rows], 7).values)
    assert_close(outputs["steps"], expected, "float32")
    assert not outputs["steps"][expected == 0].any()


def test_a_row_without_output_is_empty_or_zero(model, rows):
    outputs = model.predict([[], rows[0], rows[1][:1]])
    assert [y.shape for y in outputs["steps"]] == [(0, 3), (4, 3), (0, 3)]
    assert not outputs["mean"][[0, 2]].any()


def test_a_bare_example_may_be_nested_lists_or_masked(model, rows):
    batch, expected = padded(rows), convolved(model, rows[0]).mean(0)
    for x in (rows[0].tolist(), nk.Masked(batch.values[0], batch.valid[0])):
        assert_close(model.predict(x)["mean"], expected, "float32")


def test_several_inputs_have_lengths_of_their_own(rows, rng):
    inputs = {"a": nk.Input(T=None, C=2), "b": nk.Input(T=None, C=2), "c": nk.Input(C=2)}
    model = nk.Model(inputs, nk.Add()(nk.Concat("T")(inputs["a"], inputs["b"]), inputs["c"]))
    a, b, c = rows[:4], [row[:3] for row in rows[1:]], rng.normal(size=(4, 2))
    outputs = model.predict({"a": a, "b": padded(b, 4), "c": c}, batch_size=2)
    for y, first, second, shift in zip(outputs, a, b, c, strict=True):
        assert_close(y, np.vstack([first, second]) + shift, "float32")


def test_padding_need_not_fit_an_integer_input():
    model = nk.Sequential(nk.Input(T=None, dtype="uint8"), nk.OneHot(3), nk.GlobalSumPool())
    valid = [[True, True, False], [False, True, False]]
    for x in ([[2, 2], [1]], nk.Masked([[2, 2, np.nan], [-1, 1, 999]], valid)):
        assert model.predict(x).tolist() == [[0, 0, 2], [0, 1, 0]]
    with pytest.raises(nk.DataError, match="'input' must hold uint8 values, but holds -1"):
        model.predict([[2, 2], [-1]])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (nk.Masked(np.ones((2, 4, 2)), np.ones((2, 3))), r"'input' .* mask must have .* \(2, 4\)"),
        (nk.Masked(np.ones((2, 4, 3)), np.ones((2, 4))), r"must be float32\(N, T, C=2\)"),
        ([np.ones((2, 3)), np.ones((4, 3))], r"must be float32\(N, T, C=2\)"),
        ([np.ones((2, 2)), np.ones((4, 3))], r"shapes \(2, 2\) and \(4, 3\) \(example 1\)"),
        ([np.ones((2, 2)), np.ones(4)], r"example 1 has the shape \(4,\)"),
    ],
)
def test_a_bad_batch_is_refused(model, x, message):
    with pytest.raises(nk.ShapeError, match=message):
        model.predict(x)


def test_sequences_need_a_variable_axis(rows):
    with pytest.raises(nk.DataError, match="declare T=None"):
        nk.Sequential(nk.Input(T=8, C=2), nk.ReLU()).predict(rows)


def test_one_long_sequence_pads_only_its_own_piece():
    model = nk.Sequential(nk.Input(T=None, C=2), nk.GlobalSumPool())
    rows = [np.ones((1, 2), "float32")] * 2000 + [np.ones((10_000, 2), "float32")]
    tracemalloc.start()
    try:
        with nk.settings(engine="numpy"):
            sums = model.predict(rows, batch_size=100)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sums[:, 0].tolist() == [1] * 2000 + [10_000]
    assert peak < len(rows) * rows[-1].nbytes / 20


def test_a_piece_may_hold_only_empty_sequences(model, rows):
    outputs = model.predict([[], [], rows[0]], batch_size=2)
    assert [y.shape for y in outputs["steps"]] == [(0, 3), (0, 3), (4, 3)]


@pytest.mark.parametrize("holder", [list, padded])
def test_the_pieces_of_inputs_that_pair_up_keep_one_length(rows, holder):
    inputs = [nk.Input(T=None, C=2), nk.Input(T=None, C=2)]
    outputs = nk.Model(inputs, nk.Add()(*inputs)).predict([rows, holder(rows)], batch_size=2)
    for y, row in zip(outputs, rows, strict=True):
        assert_close(y, 2 * row, "float32")


def test_flattened_sequences_come_back_without_padding(rows):
    outputs = nk.Sequential(nk.Input(C=2, T=None), nk.Flatten()).predict([x.T for x in rows])
    for y, row in zip(outputs, rows, strict=True):
        assert_close(y, row.T.ravel(), "float32")
