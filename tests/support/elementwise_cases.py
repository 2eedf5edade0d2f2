"""Every elementwise function and cast, on the values where implementations go wrong."""

import itertools

import numpy as np

from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import DTYPES, FLOATS

ARITY = dict.fromkeys(p.COMPARISONS, 2) | {"where": 3, "fmod": 2}
ARITY |= dict.fromkeys(["add", "subtract", "multiply", "divide", "floor_divide", "power"], 2)
ARITY |= dict.fromkeys(["maximum", "minimum", "and", "or", "xor", "shift_left", "shift_right"], 2)


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        sizes = [0, 1e-30, 1e-7, 0.5, 1, 1.5, 2.5, 3, 17, 80, 300, 800, 3e9, 1e19, 1e30, np.inf]
        return np.array([*sizes, *(-size for size in sizes), -0.0, np.nan], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 31, 33, 64, high - 1, high]
    return np.array([value for value in values if value >= low], dtype)


def every_function(dtype):
    """The results by name, their parameters, and arrays for those."""
    pairs = np.array(list(itertools.product(edge_values(dtype), repeat=2)), dtype)
    arrays = [pairs[:, 0].copy(), pairs[:, 1].copy(), np.arange(len(pairs)) % 3 == 0]
    a, b, condition = parameters = [build.parameter(x.shape, x.dtype.name) for x in arrays]
    operands = {1: [a], 2: [a, b], 3: [condition, a, b]}
    results = {
        name: build.apply(name, *operands[ARITY.get(name, 1)])
        for name, dtypes in p.ELEMENTWISE.items()
        if dtype in dtypes
    }
    results |= {f"to {other}": p.Cast(other)(a) for other in DTYPES}
    return results, parameters, arrays
