"""Symbolic sizes behave as the integers that they stand for."""

import operator

import numpy as np
import pytest

from netkiln.ir import sizes
from netkiln.ir.sizes import symbol

N, T = symbol("N"), symbol("T")
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.maximum, max),
    (sizes.minimum, min),
]
DIVISIONS = [operator.floordiv, operator.mod, sizes.ceil_div]


def expression(random, values, depth):
    """A random formula, and its value in plain integers."""
    if depth == 0:
        number = int(random.integers(-4, 7))
        return [(N, values["N"]), (T, values["T"]), (number, number)][random.integers(3)]
    (a, x), (b, y) = (expression(random, values, random.integers(depth)) for _ in range(2))
    if y > 0 and random.random() < 0.5:
        divide = DIVISIONS[random.integers(len(DIVISIONS))]
        return divide(a, b), divide(x, y)
    symbolic, plain = OPERATIONS[random.integers(len(OPERATIONS))]
    return symbolic(a, b), plain(x, y)


def test_formulas_evaluate_as_integers_do_and_stay_within_their_bounds():
    random = np.random.default_rng(0)
    for _ in range(2000):
        values = {name: int(random.integers(1, 12)) for name in "NT"}
        formula, expected = expression(random, values, 4)
        assert sizes.evaluate(formula, values) == expected, formula
        assert sizes.evaluate(sizes.substitute(formula, {"N": values["N"]}), values) == expected
        low, high = sizes.bounds(formula, {name: (1, x + 2) for name, x in values.items()})
        assert low <= expected <= high, formula


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (N * T, T * N),
        ((T + 1) * (T - 1), T * T - 1),
        (T - T, 0),
        (N * T // T, N),
        (T // T, 1),
        (N * (T + 2) // (T + 2), N),
        ((N + 1) * (T // 2 + T) // (T // 2 + T), N + 1),
        ((T - 2) // 2 + 1, T // 2),
        (2 * T // 4, T // 2),
        (sizes.maximum(T + 1, T), T + 1),
    ],
    ids=str,
)
def test_equal_formulas_compare_and_hash_equal(a, b):
    assert a == b
    assert hash(a) == hash(b)


def test_a_coefficient_exists_only_for_a_fixed_step():
    assert sizes.coefficient(3 * N * T + N + T, "N") == 3 * T + 1
    assert sizes.coefficient(T, "N") == 0
    assert sizes.coefficient(N * N, "N") is None
    assert sizes.coefficient(N // 2, "N") is None
