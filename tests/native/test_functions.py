"""Every elementwise function and cast, on the values where implementations go wrong."""

import math

import numpy as np
import pytest
from elementwise_cases import edge_values, every_function

from netkiln import engines
from netkiln.config import Settings
from netkiln.ir import build
from netkiln.ir.dtypes import DTYPES, FLOATS
from netkiln.ir.graph import Program


def on_both_engines(results, parameters, arrays):
    program = Program(tuple(parameters), (), tuple(results))
    return [
        engines.prepare(program, [], {}, Settings(engine, 1, "host"))(arrays)
        for engine in ("native", "numpy")
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_and_casts_match_numpy_at_the_edges(dtype):
    results, parameters, arrays = every_function(dtype)
    for name, got, want in zip(results, *on_both_engines(results.values(), parameters, arrays)):
        if want.dtype.name in FLOATS:
            limits = np.finfo(want.dtype)
            np.testing.assert_allclose(got, want, 4 * limits.eps, limits.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "exact", "low", "high"),
    [
        ("exp", np.exp, -87, 88.7),
        ("expm1", np.expm1, -30, 88.7),
        ("log", np.log, 1e-37, 1e38),
        ("log1p", np.log1p, -0.999, 1e38),
        ("tanh", np.tanh, -30, 30),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), -80, 80),
        ("erf", np.vectorize(math.erf), -6, 6),
    ],
)
def test_polynomials_are_good_to_four_ulp(name, exact, low, high, dtype):
    sizes = np.geomspace(1e-30, 1e38, 20_001)
    points = np.concatenate(
        [np.linspace(-5, 5, 50_001), np.linspace(low, high, 20_001), sizes, -sizes]
    )
    x = points[(points >= low) & (points <= high)].astype(dtype)
    parameter = build.parameter(x.shape, dtype)
    (got,), _ = on_both_engines([build.apply(name, parameter)], [parameter], [x])
    want = exact(x.astype(np.longdouble))
    assert np.max(abs(got - want) / np.spacing(abs(want).astype(dtype))) <= 4


@pytest.mark.parametrize("first_varies", [False, True])
def test_twice_the_sign_of_a_difference_is_exact_at_ties_and_zeros(first_varies):
    values = edge_values("float32")
    values = values[np.isfinite(values)]
    rows, columns = parameters = [build.parameter(values.shape, "float32") for _ in range(2)]
    pair = [build.broadcast(x, values.shape * 2, [n]) for n, x in enumerate((rows, columns))]
    difference = build.apply("subtract", *pair[:: -1 if first_varies else 1])
    (got,), _ = on_both_engines([build.apply("twice_sign", difference)], parameters, [values] * 2)
    want = 2 * np.sign(values[:, None] - values)
    np.testing.assert_array_equal(got, -want if first_varies else want)
