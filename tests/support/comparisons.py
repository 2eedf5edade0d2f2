"""Assertions that the tests of layers, models and training share."""

import numpy as np

TOLERANCE = {"float32": 1e-4, "float64": 1e-9}


def assert_close(actual, expected, dtype="float64", what=""):
    """Equal shapes, and values that agree to a share of the largest one."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, what
    limit = TOLERANCE[dtype] * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, equal_nan=False, err_msg=what)


def assert_same_weights(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def randomize(model, rng):
    """Move the weights off their first values, since zero biases hide mistakes."""
    for name, value in model.weights.items():
        model.weights[name] = value + rng.normal(0, 0.1, value.shape)
    return model
