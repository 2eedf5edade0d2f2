"""Every kind of array gives, at every entry, the result of the clean array."""

import decimal
import tempfile

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from comparisons import assert_same_weights

import netkiln as nk

pytestmark = pytest.mark.filterwarnings("error")

# Zeros and ones, which every dtype holds exactly.
X = np.float32([[0, 1, 1], [1, 0, 1], [1, 1, 0], [0, 0, 1], [1, 0, 0]])
Y, WEIGHTS = np.float32([0, 1, 1, 0, 1]), np.float32([1, 1, 0, 1, 1])


def mapped(a):
    with tempfile.TemporaryFile() as file:
        a.tofile(file)
        return np.memmap(file, a.dtype, "r", shape=a.shape)


def unaligned(a):
    return np.frombuffer(b"-" + a.tobytes(), a.dtype, offset=1).reshape(a.shape)


def in_pandas(*dtypes):
    def convert(a):
        columns = [pd.Series(x).astype(d) for x, d in zip(np.atleast_2d(a.T), dtypes * 3)]
        held = pd.concat(columns, axis=1) if a.ndim == 2 else columns[0]
        return held.set_axis(range(len(a), 0, -1))  # rows go by place, never by their index

    return convert


def in_polars(*dtypes):
    def convert(a):
        columns = [pl.Series(x).cast(d) for x, d in zip(np.atleast_2d(a.T), dtypes * 3)]
        return pl.DataFrame(dict(zip("abc", columns))) if a.ndim == 2 else columns[0]

    return convert


def in_arrow(a):
    return pa.table(dict(zip("abc", a.T))) if a.ndim == 2 else pa.chunked_array([a[:1], a[1:]])


DTYPES = "float64", "float16", "longdouble", "int8", "uint16", "int64", "uint64", "bool", "object"
KINDS = {
    **{dtype: lambda a, dtype=dtype: a.astype(dtype) for dtype in (*DTYPES, ">f4", ">i2")},
    "fortran": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "strided": lambda a: a.repeat(2, -1)[..., ::2],
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "unaligned": unaligned,
    "mapped": mapped,
    "masked array": lambda a: np.ma.array(a, mask=False),
    "structured": lambda a: np.rec.fromarrays(a.T) if a.ndim == 2 else a,
    "list": lambda a: a.tolist(),
    "tuple of rows": tuple,
    "memoryview": memoryview,
    "decimal": lambda a: np.frompyfunc(decimal.Decimal, 1, 1)(a.tolist()),
    "pandas": in_pandas("float64"),
    "pandas mixed": in_pandas("bool", "int64", "float32"),
    "pandas nullable": in_pandas("boolean", "Int64", "Float32"),
    "pandas categorical": in_pandas("category"),
    "pandas arrow": in_pandas("int32[pyarrow]", "double[pyarrow]"),
    "pandas of rows": lambda a: pd.Series(list(a)),
    "polars": in_polars(pl.Boolean, pl.Int64, pl.Float32),
    "polars decimal": in_polars(pl.Decimal(9, 2)),
    "polars of rows": lambda a: pl.Series(a.tolist()),
    "arrow": in_arrow,
    "arrow of rows": lambda a: pa.array(a.tolist()),
    "torch": torch.tensor,
    "torch with grad": lambda a: torch.tensor(a, requires_grad=True) * 1,
    "torch bfloat16": lambda a: torch.tensor(a).bfloat16(),
    "torch rows": lambda a: list(torch.tensor(a, requires_grad=True).bfloat16()),
    "jax": jnp.asarray,
    "jax bfloat16": lambda a: jnp.asarray(np.asarray(a, jnp.bfloat16)),
}
every_kind = pytest.mark.parametrize("held", KINDS.values(), ids=KINDS)


@pytest.fixture
def interpreted():
    with nk.settings(engine="numpy"):
        yield


@pytest.fixture(scope="module")
def model():
    return nk.Sequential(nk.Input(C=3), nk.Dense(2), seed=0)


@pytest.fixture(scope="module")
def summing():
    return nk.Sequential(nk.Input(T=None, C=3), nk.GlobalSumPool())


@pytest.fixture(scope="module")
def doubled():
    return nk.compile(x="N C")(lambda x: 2 * x.astype("float32"))


def run(model, held):
    trainer = nk.Trainer(model.copy(), "cross_entropy", nk.optim.sgd(0.5), seed=0)
    x, y, weights = map(held, (X, Y, WEIGHTS))
    scores = [
        trainer.step(x, y, weights),
        trainer.fit(x, y, sample_weight=weights, batch_size=2, validation=(x, y), progress=False),
        trainer.evaluate(x, y, sample_weight=weights),
    ]
    return scores, trainer.model.weights


@every_kind
def test_prediction_and_weights(model, held):
    np.testing.assert_array_equal(model.predict(held(X)), model.predict(X), strict=True)
    np.testing.assert_array_equal(model.predict(held(X[1])), model.predict(X[1]), strict=True)
    twin, values = model.copy(), {"dense.kernel": X[:3, :2].copy(), "dense.bias": Y[:2]}
    twin.weights.update({name: held(value) for name, value in values.items()})
    assert_same_weights(twin.weights, values)


@every_kind
def test_training(interpreted, model, held):
    (scores, weights), (expected_scores, expected_weights) = run(model, held), run(model, np.copy)
    assert scores == expected_scores
    assert_same_weights(weights, expected_weights)


@every_kind
def test_steps_masks_and_sequences(interpreted, doubled, summing, held):
    np.testing.assert_array_equal(doubled(held(X)), 2 * X, strict=True)
    assert summing.predict([held(X), held(X[:2])]).tolist() == [[3, 2, 3], [1, 1, 2]]
    assert summing.predict(nk.Masked(held(X), held(Y))).tolist() == [3, 1, 1]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series,
        pl.Series,
        pa.array,
        lambda x: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(x))),
    ],
)
def test_a_column_of_sequences(interpreted, summing, column):
    x = column([X.tolist(), [], X[:2].tolist()])
    assert summing.predict(x).tolist() == [[3, 2, 3], [0, 0, 0], [1, 1, 2]]
    trainer, y = nk.Trainer(nk.Sequential(summing, nk.Dense(1, init=1)), "mse"), [9, 0, 6]
    assert trainer.evaluate(x, y)["loss"] == 2.5  # an empty sequence has no loss


@pytest.mark.parametrize("held", [np.asarray, np.ndarray.tolist, torch.tensor])
def test_a_step_takes_one_bare_example(interpreted, model, held):
    bare, batched = (nk.Trainer(model.copy(), "cross_entropy") for _ in range(2))
    assert bare.step(held(X[1]), held(np.array(1))) == batched.step(X[1:2], [1])
    assert bare.step(held(X[0]), 0, 2.0) == batched.step(X[:1], [0], [2.0])
    assert_same_weights(bare.model.weights, batched.model.weights)
    with pytest.raises(nk.ShapeError, match=r"has the shape \(5,\)"):
        bare.step(held(Y), held(Y))


@pytest.mark.parametrize(
    ("x", "dtype", "message"),
    [
        ([[0.5, 1]], "uint8", "holds 0.5, which uint8 cannot"),
        (np.int8([[-1, 1]]), "uint8", "holds -1, which uint8 cannot"),
        ([[np.nan, 1]], "int32", "holds nan"),
        (np.uint64([[2**63, 1]]), "int64", "holds 9223372036854775808"),
        ([[2**70, 1]], "int64", r"holds 1\.18"),
        ([[2, 1]], "bool", "holds 2, which bool cannot"),
        ([[np.inf, -1e300]], "float32", r"holds -1e\+300, which float32 cannot"),
        ([[1j, 1]], "float32", "holds complex128 values"),
        ([[None, 1]], "float32", "has missing values"),
        (np.ma.array([[1, 2]], mask=[[0, 1]]), "float32", "has missing values"),
        ([np.ma.array([1, 2], mask=[0, 1])], "float32", "has missing values"),
        (pd.Series([1, None], dtype="Int64"), "float32", "has missing values"),
        (pd.DataFrame({"a": [1], "b": [None]}, dtype="Float64"), "float32", "'b', has missing"),
        (pl.DataFrame({"a": [1, 2], "b": [1, None]}), "float32", "'b', has missing"),
        (pa.table({"a": [1, 2], "b": [1, None]}), "float32", "'b', has missing"),
        (pd.DataFrame({"a": [1], "b": ["1"]}), "float32", "'b', must hold real numbers"),
        (pl.DataFrame({"a": [1.0], "b": pl.Series([1]).cast(pl.Date)}), "float32", "'b'.*datetime"),
        (pl.LazyFrame({"a": [1], "b": [1]}), "float32", r"LazyFrame\. Call its collect"),
        (scipy.sparse.eye_array(2), "float32", "Call its toarray"),
        (torch.eye(2).to_sparse(), "float32", "to_dense"),
        (iter([[1, 2]]), "float32", "must be an array, but is a list_iterator"),
        ([[{}, 2]], "float32", "holds a dict"),
    ],
)
def test_a_conversion_that_would_change_values_is_refused(x, dtype, message):
    with pytest.raises(nk.DataError, match=f"'input'.*{message}"):
        nk.Sequential(nk.Input(C=2, dtype=dtype), nk.Rescale(1)).predict(x)


def test_padding_need_not_fit_a_narrower_float(interpreted, summing):
    assert summing.predict(nk.Masked([[1, 2, 3], [1e300] * 3], [1, 0])).tolist() == [1, 2, 3]
