"""Mistakes get an nk.Error that says what was wrong."""

import numpy as np
import pytest
from tensor_oracles import compiled

import netkiln as nk
from netkiln import ops

WEIGHT = nk.Weight(np.ones(4), "C", name="bias")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else -x, "nk.ops.where"),
        (lambda x: float(x), "has no value"),
        (lambda x: x[0], "nk.ops.slice or nk.ops.take"),
        (lambda x: x + np.ones(3), "nk.ops.constant"),
        (lambda x: x + WEIGHT, r"C has two sizes.*C=3.*C=4"),
        (lambda x: x.sum("H"), r"Expected an axis H, but got float32\(N, T, C=3\)"),
        (lambda x: x.sum(0), "no axis name"),
        (lambda x: x.size("T"), r'x\.count\("T"\)'),
        (lambda x: x.rename(T="C"), "C stands twice"),
        (lambda x: x.transpose("C", "N"), "must name every axis"),
        (lambda x: x.split("C", A=2, B=None), "Cannot split C=3"),
        (lambda x: x.split("T", A=2, B=None), "Cannot split T=5"),
        (lambda x: x.squeeze("C"), "size is not 1"),
        (lambda x: x & x, "takes integers or bools"),
        (lambda x: x.astype("complex64"), "not supported"),
        (lambda x: ops.where(x, 1, 0), "must be a bool tensor"),
        (lambda x: ops.concat([x, x.sum("N")]), "all other axes must be the same"),
        (lambda x: ops.slice(x, "T", 5), "of T=5 is empty"),
        (lambda x: ops.pad(x, "T", -1, 0), "cannot be negative"),
        (lambda x: ops.windows(x, {"T": 6}), "spans 6 along T.*only 5"),
        (lambda x: ops.windows(x, {"T": 2}, stride=0), "stride must be a whole number"),
        (lambda x: ops.windows(x, {"T": 2}, padding="full"), "not 'full'"),
        (lambda x: ops.overlap_add(x, "T"), "Expected an axis KT"),
        (lambda x: ops.overlap_add(x.rename(C="KT"), "T", extra=1), "below the stride"),
        (lambda x: ops.overlap_add(x.rename(C="KT"), "T", padding=4), "leaves nothing"),
        (lambda x: ops.take(x, ops.constant(3), "C"), r"0\.\.2, but is 3"),
        (lambda x: ops.take(x, ops.constant(0.5), "C"), "whole number.*but is 0.5"),
        (lambda x: ops.mask(x, x), "mask must be a bool tensor"),
        (lambda x: ops.mask(x, WEIGHT > 0), r"mask bool\(C=4\) does not fit"),
        (lambda x: ops.unmask(x, WEIGHT), "Cannot fill"),
        (lambda x: ops.scan(lambda c, s: (c, s), 0, ()), "needs a sequence"),
        (lambda x: ops.scan(lambda c, s: (c, s), 0, (x, ops.arange("T", 2))), "T has two sizes"),
        (lambda x: nk.grad(x, x), r"\.mean\(\) or \.sum\(\)"),
        (lambda x: WEIGHT.assign(x), "'bias'.*cannot take"),
        (lambda x: WEIGHT.numpy(), "no array while a step is traced"),
        (lambda x: {"x": 1}, "returned a int"),
    ],
)
def test_a_mistake_in_a_step(function, message):
    with pytest.raises(nk.Error, match=message):
        compiled(function, "N T? C")(np.ones((2, 5, 3), "float32"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((np.ones(3),), r"'x' must have the axes \(N, C\), but has the shape \(3,\)"),
        ((np.ones((0, 3)),), "'x' is empty along N"),
        (([[1], [2, 3]],), "'x' is not a rectangular array"),
        (([["a"]],), "'x' must hold real numbers"),
        ((), r"takes the arguments \(x\)"),
    ],
)
def test_a_mistake_in_a_call(values, message):
    with pytest.raises(nk.Error, match=message):
        nk.compile(x="N C")(lambda x: x)(*values)


def test_tensors_belong_to_their_own_step():
    kept = []
    compiled(kept.append, "")(1.0)
    with pytest.raises(nk.UsageError, match="another step"):
        compiled(lambda x: x + kept[0], "")(1.0)
    with pytest.raises(nk.UsageError, match="only inside"):
        WEIGHT + 1
