"""Independent answers, and padded batches to ask about."""

import numpy as np

import netkiln as nk
from netkiln.data.padding import Argument
from netkiln.jit.step import Step


def run(function, **arguments):
    """Compile and call once. Each argument is (axes, value)."""
    step = nk.compile(seed=0, **{name: axes for name, (axes, _) in arguments.items()})(function)
    return step(**{name: value for name, (_, value) in arguments.items()})


def close(actual, expected, tolerance=1e-9):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


def draws(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def check_gradients(function, **arguments):
    """Compare the gradients of a scalar function with central differences, in float64."""

    def both(*tensors):
        value = function(*tensors)
        return value, nk.grad(value, tensors)

    step = compiled(both, *(axes for axes, _ in arguments.values()))
    arrays = [np.array(value, "float64") for _, value in arguments.values()]
    for array, gradient in zip(arrays, step(*arrays)[1]):
        expected = np.zeros_like(array)
        for index in np.ndindex(array.shape):
            middle = array[index]
            for sign in (1, -1):
                array[index] = middle + sign * 1e-6
                expected[index] += sign * step(*arrays)[0] / 2e-6
            array[index] = middle
        close(gradient, expected, 1e-6)


def compiled(function, *axes):
    """A step whose arguments go by position."""
    return Step(function, [Argument.parse(f"x{i}", text) for i, text in enumerate(axes)], seed=0)


def padded(rows, length, side, junk=np.nan, seed=0):
    """The rows in a batch, with junk on the "right", on the "left" or in "holes"."""
    random = np.random.default_rng(seed)
    values = np.full((len(rows), length, *rows[0].shape[1:]), junk, rows[0].dtype)
    valid = np.zeros((len(rows), length), bool)
    for number, row in enumerate(rows):
        places = {
            "right": np.arange(len(row)),
            "left": np.arange(length - len(row), length),
            "holes": np.sort(random.permutation(length)[: len(row)]),
        }[side]
        values[number, places], valid[number, places] = row, True
    return nk.Masked(values, valid)
