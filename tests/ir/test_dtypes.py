"""The table of dtypes, against NumPy and ONNX."""

import itertools

import numpy as np
import pytest

from netkiln.ir.dtypes import DTYPE_TABLE, DTYPES, FLOATS, promote

KINDS = {"b": "bool", "u": "unsigned", "i": "signed", "f": "float"}


@pytest.mark.parametrize("name", DTYPES)
def test_a_row_agrees_with_numpy(name):
    row, dtype = DTYPE_TABLE[name], np.dtype(name)
    assert (row.kind, row.itemsize) == (KINDS[dtype.kind], dtype.itemsize)
    assert np.can_cast(name, row.accumulator)


@pytest.mark.parametrize("name", DTYPES)
def test_a_row_agrees_with_onnx(name):
    helper = pytest.importorskip("onnx.helper")
    assert DTYPE_TABLE[name].onnx == helper.np_dtype_to_tensor_dtype(np.dtype(name))


def test_promotion_is_numpys_but_that_no_integer_widens_a_float():
    for names in itertools.product(DTYPES, repeat=3):
        floats = [name for name in names if name in FLOATS]
        assert promote(names) == np.result_type(*floats or names).name, names
