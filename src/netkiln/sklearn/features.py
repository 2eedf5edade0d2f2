"""An estimator's X: a raw table, which is encoded, or plain numbers, which need only a scale."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_array, validate_data

from netkiln.config import settings
from netkiln.data.cells import NUMBER, Cells, text_of
from netkiln.data.frames import as_python, column_names
from netkiln.data.mixed import by_place, numbers_of
from netkiln.data.profiles import is_id, kind_of
from netkiln.errors import UsageError
from netkiln.graph.encoder import TableEncoder
from netkiln.graph.model import Model
from netkiln.ir.graph import Array

FLOATS = np.float64, np.float32
"""As everywhere in scikit-learn, float32 stays and all else becomes float64."""
VALUES_AT_ONCE = 2**18
FAR_OUT, SAMPLE = 100, 512
"""A column with a range of so many median distances, which so many rows measure, has outliers."""


def fit_encoder(
    estimator: Any, X: Any, weights: Array | None = None, **options: Any
) -> TableEncoder:
    """The encoder of the rows with a weight. It sets `n_features_in_` and `feature_names_in_`."""
    X = as_table(X)
    validate_data(estimator, X, skip_check_array=True)
    if weights is not None and not weights.all():
        X = _safe_indexing(X, np.flatnonzero(weights))
    return TableEncoder(X, **options)


def encoded(estimator: Any, compact: Model, X: Any) -> Array:
    """What an encoder's `compact` model gives for X. A frame's columns go by name."""
    X = as_table(X)
    if column_names(X) is None or not hasattr(estimator, "feature_names_in_"):
        validate_data(estimator, X, reset=False, skip_check_array=True)
    with settings(engine="numpy"):  # its statistics are constants, so each fit would compile anew
        return np.asarray(compact.predict(X, batch_size=VALUES_AT_ONCE // X.shape[1] + 1))


def as_table(X: Any) -> Any:
    """A frame as it is, or else a dense matrix of any values, with scikit-learn's own errors."""
    if column_names(X) is not None and len(X.shape) == 2:
        return X
    if isinstance(X, Mapping):
        raise UsageError("X must be a data frame or a matrix, but is a dict. Make a frame of it.")
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "US":
        X = np.array(X, object)  # as text, None would be the word "None"
    if isinstance(X, np.ma.MaskedArray):  # scikit-learn would take the values under the mask
        X = np.where(np.ma.getmaskarray(X), np.nan if X.dtype.kind in "biuf" else None, X.data)  # type: ignore[arg-type]
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")


def are_plain_numbers(X: Any, is_strict: bool) -> bool:
    """Whether X is all finite numbers and, if that `is_strict`, has no ids and no far outliers."""
    if sparse.issparse(X):
        return True
    X = as_table(X)
    if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        return _are_tame(X, is_strict)
    for name, cells in _columns(X):
        if not len(cells):
            return True
        if kind_of(cells) != (NUMBER, ()):
            return False
        numbers = cells.numbers()
        if not _are_tame(numbers[:, None], is_strict):
            return False
        if is_strict and X.shape[1] > 1 and is_id(name, cells, numbers):
            return False
    return True


def as_numbers(estimator: Any, X: Any, is_first: bool, fills: Array | None) -> Any:
    """X as a dense or sparse matrix of floats. NaN takes its column's fill, if there are any."""
    X = X if sparse.issparse(X) else as_table(X)
    validate_data(estimator, X, reset=is_first, skip_check_array=True)
    if not sparse.issparse(X) and not _is_typed(X):
        X = np.stack([numbers_of(cells, NUMBER) for _, cells in _columns(X)], 1)
    finite = True if fills is None else "allow-nan"
    x = check_array(X, "csr", dtype=FLOATS, ensure_all_finite=finite, input_name="X")
    if sparse.issparse(x) and not x.has_canonical_format:
        (x := x.copy()).sum_duplicates()
    if fills is None or not (gaps := np.isnan(x.data if sparse.issparse(x) else x)).any():
        return x
    if not sparse.issparse(x):
        return np.where(gaps, fills.astype(x.dtype), x)
    (x := x.copy()).data[gaps] = fills[x.indices[gaps]]
    return x


def plain_labels(classes: Array) -> list[Any]:
    """An estimator's `classes_` as a model holds them: what is no number is text."""
    labels = classes if classes.dtype.kind in "Mm" else map(as_python, classes)
    return [x if isinstance(x, int | float) else text_of(x) for x in labels]


def _columns(X: Any) -> Iterator[tuple[Any, Cells]]:
    for name, column in zip(column_names(X) or range(X.shape[1]), by_place(X, "X")):
        yield name, Cells(column, f"X, in column {name!r},")


def _is_typed(X: Any) -> bool:
    """Whether its dtypes say that it holds numbers."""
    columns = [X.ravel()[:0]] if isinstance(X, np.ndarray) else by_place(X[:0], "X")
    return all(Cells(column, "X").typed_kind == NUMBER for column in columns)


def _are_tame(x: Array, is_strict: bool) -> bool:
    with np.errstate(all="ignore"):
        ranges = x.max(0).astype("float64") - x.min(0)
    if not (is_finite := bool(np.isfinite(ranges).all())) or not is_strict:
        return is_finite
    sample = x[:: len(x) // SAMPLE + 1].astype("float64")
    distances = np.sort(abs(sample - np.median(sample, 0)), 0)
    others = np.count_nonzero(distances, 0)  # of many columns, most values are 0
    usual = np.take_along_axis(distances, len(sample) - 1 - others[None] // 2, 0)[0]
    return not ((others > 0) & (ranges / FAR_OUT > usual)).any()
