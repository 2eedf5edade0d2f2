"""An estimator's y, as an array without gaps."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_regressor
from sklearn.utils.validation import check_array

from netkiln.data.frames import is_null
from netkiln.errors import DataError, UsageError
from netkiln.ir.graph import Array


def checked_targets(estimator: Any, y: Any) -> Array:
    """A dense array. Nullable integers and bools keep their type, which the classes take."""
    if y is None:
        raise UsageError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    if sparse.issparse(y):
        y = y.toarray()
    is_text_list = isinstance(y, list | tuple) and np.asarray(y).dtype.kind in "US"
    values = np.asanyarray(y, object if is_text_list else None)  # as text, NaN would be a word
    if values.ndim and (gaps := np.argwhere(_gaps(values))).size:
        raise DataError(
            f"Input y contains NaN or another missing value, first in row {gaps[0, 0]}. Leave out "
            "the rows without a target."
        )
    if values.dtype.kind in "Mm" and is_regressor(estimator):
        raise DataError(
            f"y holds times ({values.dtype}), but must hold numbers. Convert it to a unit of your "
            "choice, as with y.dt.total_seconds()."
        )
    y = np.asarray(values) if values.dtype.kind in "biu" else y  # scikit-learn would make floats
    return np.asarray(check_array(y, dtype=None, ensure_2d=False, input_name="y"))


def _gaps(values: Array) -> Array:
    if values.dtype.kind == "O":
        found = np.vectorize(lambda x: is_null(x) or x != x, otypes=[bool])(values)
    else:
        found = values != values
    return np.asarray(np.ma.filled(found, True))
