"""Between Arrow columns and arrays, without a Spark session."""

import importlib
import sys

import numpy as np
import pyarrow
import pytest

import netkiln as nk
from netkiln.spark import fields
from netkiln.spark.fields import Field
from netkiln.spark.predictions import heads_of, scores_of

IMAGE = np.arange(6).reshape(2, 3)
DENSE = {"type": 1, "size": None, "indices": None, "values": [1.0, 2, 3]}
SPARSE = {"type": 0, "size": 3, "indices": [2], "values": [7.0]}


def spilled(batches, *shapes, dtype=None):
    kept = fields.Spill(Field(("x",), "the input", shapes, dtype), rank=0)
    for batch in batches:
        kept.add(pyarrow.array([batch[0], *batch])[1:])  # a slice, whose offset must count
    return kept.examples()


@pytest.mark.parametrize("row", [IMAGE.ravel(), IMAGE, IMAGE[..., None]], ids=np.ndim)
def test_a_row_is_flat_or_has_the_axes_of_the_input(row):
    found = spilled([[row.tolist()], [(row + 1).tolist()] * 2], (2, 3, 1), dtype="uint8")
    expected = np.array([IMAGE, IMAGE + 1, IMAGE + 1], "uint8")[..., None]
    np.testing.assert_array_equal(found, expected, strict=True)


def test_rows_are_on_disk_and_made_dense_a_few_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setattr(fields, "VALUES_AT_ONCE", 6)
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    empty = SPARSE | {"indices": [], "values": []}
    found = spilled([[SPARSE, DENSE, empty, SPARSE, SPARSE]], (3,), dtype="float32")
    assert found.tolist() == [[0, 0, 7], [1, 2, 3], [0, 0, 0], [0, 0, 7], [0, 0, 7]]
    while not isinstance(found, np.memmap):
        found = found.base
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path / "absent"))
    with pytest.raises(nk.FileError, match=r"spark\.local\.dir"):
        spilled([], (3,))


@pytest.mark.parametrize("flat", [False, True])
def test_sequences_keep_their_lengths(flat):
    rows = [IMAGE, IMAGE[:0], IMAGE[:1]]
    found = spilled([[(x.ravel() if flat else x).tolist() for x in rows]], (None, 3))
    assert [(x.shape, x.tolist()) for x in found] == [(x.shape, x.tolist()) for x in rows]


@pytest.mark.parametrize(
    ("rows", "shape"), [([2, 0], (2,)), ([[2], [0]], (2,)), ([[0, 0, 1], [1, 0, 0]], (2, 3))]
)
def test_a_target_holds_classes_or_a_value_for_each(rows, shape):
    assert spilled([rows], (3,), ()).shape == shape


@pytest.mark.parametrize(
    ("rows", "shape", "kind", "pattern"),
    [
        ([[1, 2], None], (2,), nk.DataError, "'x', for the input, holds a null"),
        ([[1, 2], [1, None]], (2,), nk.DataError, "holds a null"),
        ([DENSE, None], (3,), nk.DataError, "holds a null"),
        ([[1, 2], [1, 2, 3]], (2,), nk.ShapeError, r"shape \(3,\), but the input needs \(2,\)"),
        ([DENSE, SPARSE | {"size": 2**30}], (3,), nk.ShapeError, r"shape \(1073741824,\)"),
        ([[[1, 2, 3], [4]]], (2, 2), nk.ShapeError, "ragged row, .* lengths 3 and 1"),
        ([IMAGE.T.tolist()], (2, 3), nk.ShapeError, r"shape \(3, 2\)"),
        ([[1, 2, 3]], (None, 2), nk.ShapeError, r"needs \(None, 2\)"),
        ([[1, 300]], (2,), nk.DataError, "'x' must hold uint8 values, but holds 300"),
    ],
)
def test_bad_rows_are_refused(rows, shape, kind, pattern):
    with pytest.raises(kind, match=pattern):
        spilled([rows], shape, dtype="uint8")


@pytest.mark.parametrize(
    ("loss", "outputs", "predictions", "probabilities"),
    [
        ("cross_entropy", [[0, np.log(3)], [900, 0]], [1, 0], [[0.25, 0.75], [1, 0]]),
        ("binary_cross_entropy", [[np.log(3)], [-900]], [1, 0], [[0.25, 0.75], [1, 0]]),
        ("binary_cross_entropy", [[np.log(3), 0]], [[1, 0]], [[0.75, 0.5]]),
        ("prototype", [[np.log(3) ** 0.5, 0]], [1], [[0.25, 0.75]]),
        (lambda x, y: 2 * nk.losses.cross_entropy(x, y), [[0, np.log(3)]], [1], [[0.25, 0.75]]),
        ("hinge", [[0.1], [-2]], [1, 0], None),
        ("hinge", [[0, -1, 3]], [2], None),
        ("poisson", [[0.0], [-np.inf]], [1, 0], None),
        ("mse", [[0.5], [-2]], [0.5, -2], None),
        ("mse", [[0.5, 3]], [[0.5, 3]], None),
    ],
)
def test_the_loss_says_what_a_prediction_is(loss, outputs, predictions, probabilities):
    model = nk.Sequential(nk.Input(C=2), nk.Dense(len(outputs[0])))
    scores = scores_of(nk.Trainer(model, loss)._state.objective)
    (head,) = heads_of(model, scores, with_probabilities=bool(probabilities))
    assert head.column(np.array(outputs)).to_pylist() == predictions
    assert head.rank == np.ndim(predictions) - 1
    if probabilities:
        np.testing.assert_allclose(head.probabilities(np.array(outputs)), probabilities)


@pytest.mark.parametrize(("loss", "width"), [("cross_entropy", 3), ("binary_cross_entropy", 1)])
def test_an_output_that_is_nan_is_in_no_class(loss, width):
    model = nk.Sequential(nk.Input(C=2), nk.Dense(width))
    scores = scores_of(nk.Trainer(model, loss)._state.objective)
    (head,) = heads_of(model, scores, with_probabilities=True)
    outputs = np.array([[np.nan, 5, 0], [-1, -2, -3]])[:, :width]
    np.testing.assert_array_equal(head.column(outputs), [np.nan, 0])
    assert np.isnan(head.probabilities(outputs)).all(1).tolist() == [True, False]


def test_labels_become_the_numbers_of_their_classes():
    decode = fields.Decoder(Field(("y",), "the target", classes=("b", "a")))
    assert decode(pyarrow.array(["c", "a", "b", "a"])[1:]).values.tolist() == [1, 0, 1]
    with pytest.raises(nk.DataError, match="has 'c', but the model's classes are 'b', 'a'"):
        decode(pyarrow.array(["a", "c"]))
    with pytest.raises(nk.DataError, match="holds a null"):
        decode(pyarrow.array(["a", None]))


def test_a_model_that_mixes_rows_is_refused():
    model = nk.Sequential(nk.Input(C=2), nk.Lambda(lambda x: x - x.mean("N")))
    with pytest.raises(nk.UsageError, match="affect each other"):
        heads_of(model, {}, with_probabilities=False)


def test_classes_along_an_inner_axis(rng):
    model = nk.Sequential(nk.Input(C=3, H=2, W=4), nk.Conv(3, 1))
    (head,) = heads_of(model, {"output": "logits"}, with_probabilities=False)
    outputs = rng.normal(size=(5, 3, 2, 4))
    assert head.column(outputs).to_pylist() == outputs.argmax(1).tolist()
    assert head.spark_type().simpleString() == "array<array<double>>"


def test_an_output_that_the_loss_negates_is_written_as_it_is():
    model = nk.Sequential(nk.Input(C=2), nk.Dense(3))
    trainer = nk.Trainer(model, lambda output, target: nk.losses.cross_entropy(-output, target))
    assert scores_of(trainer._state.objective) == {}


@pytest.mark.parametrize("package", ["pyspark", "pyarrow"])
def test_a_missing_extra_names_the_install_command(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "netkiln.spark")
    with pytest.raises(ImportError, match=f"needs {package}: pip install pyspark pandas"):
        importlib.import_module("netkiln.spark")
