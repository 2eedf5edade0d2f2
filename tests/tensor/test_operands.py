"""What `nk.ops` does with operands that are no tensors, or that a dtype cannot hold."""

import inspect

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops

BYTES = np.array([200, 3], "uint8")


def run(function):
    with nk.settings(engine="numpy"):
        return nk.compile(x="C")(function)(BYTES)


TAKE_ANYTHING = {"constant", "arange", "recompute", "print"}


@pytest.mark.parametrize("name", sorted(set(ops.__all__) - TAKE_ANYTHING))
def test_an_array_in_place_of_a_tensor_is_refused(name):
    function = getattr(ops, name)
    _, *others = inspect.signature(function).parameters.values()
    needed = [x for x in others if x.default is x.empty and x.kind is not x.VAR_KEYWORD]

    def call(x):
        result = function(np.ones(2), *(x for _ in needed))
        return result.__enter__() if function is ops.only_if else result

    with pytest.raises(nk.Error):
        run(call)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.pad(x, "C", 1, 0, 0.5), "cannot hold the value 0.5"),
        (lambda x: ops.windows(x, {"C": 2}, padding=1, fill=-1), "cannot hold the value -1"),
        (lambda x: ops.unmask(ops.mask(x, x > 3), -np.inf), "cannot hold the value -inf"),
        (lambda x: ops.full_like(x, 256), "cannot hold the value 256"),
        (lambda x: ops.pad(x, "C", 1.5, 0), "negative or fractional"),
        (lambda x: ops.slice(x, "C", x.count("C")), "use nk.ops.take"),
        (lambda x: ops.take(x, 0, "C"), "indices of nk.ops.take must be a tensor"),
        (lambda x: ops.check(x > 0, "{x} is bad"), "a tensor for each field"),
        (lambda x: ops.check(x > 0, "{x} is bad", x=3), "a tensor for each field"),
        (lambda x: x @ x, "nk.ops.dot"),
    ],
)
def test_a_bad_operand_is_named(function, message):
    with pytest.raises(nk.Error, match=message):
        run(function)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x**2.0, [40_000, 9]),
        (lambda x: ops.dot(x, x, "C"), 40_009),
        (lambda x: 700 // x, [3, 233]),
        (lambda x: 7.5 % x, [7.5, 1.5]),
        (lambda x: ops.slice(x, "C", np.uint8(1), step=np.int64(-1)), [3, 200]),
    ],
)
def test_bytes_and_numpy_numbers_give_the_plain_result(function, expected):
    assert run(function).tolist() == expected
