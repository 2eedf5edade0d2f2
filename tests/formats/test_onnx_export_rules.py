"""The export rule of each primitive in ONNX Runtime, against the NumPy engine."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from generated_programs import generated, generated_with_control
from ir.test_rules import PRIMITIVES

from netkiln.engines.reference import Interpreter
from netkiln.interop.onnx.export.emitter import FUNCTIONS, Emitter, described
from netkiln.interop.onnx.export.rules import RULES, translate
from netkiln.interop.onnx.export.writing import assembled
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.along import Argsort, Cumsum
from netkiln.ir.dtypes import DTYPES, FLOATS
from netkiln.ir.graph import Region
from netkiln.ir.quantization import ByteContract
from netkiln.ir.sizes import symbol


def both_ways(roots, given, sizes=None):
    """Pairs of ONNX Runtime's result and NumPy's."""
    g = Emitter()
    values = {x: g.input(g.claim("x"), x.type) for x in given}
    outputs = [described(g.claim("y"), x.type) for x in roots]
    for output, value in zip(outputs, translate(g, roots, values)):
        g.add("Identity", [g.dense(value)], [output.name])
    model = assembled(g, "test", outputs)
    onnx.checker.check_model(model, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    found = session.run(None, {values[x].name: array for x, array in given.items()})
    with np.errstate(all="ignore"):
        expected = Interpreter(sizes or {}).run(roots, given)
    return zip(found, (expected[x] for x in roots), strict=True)


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        positive = np.array([0, 1e-20, 1e-6, 0.5, 1, 1.5, 2.5, 5.9, 30, 300, 3e9, 1e19, np.inf])
        return np.array([*positive, *-positive, np.nan], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, -(2**31) - 9, -7, -1, 0, 1, 2, 7, 33, 2**31 + 9, high]
    return np.array([x for x in values if low <= x <= high], dtype)


def test_every_primitive_and_function_has_an_export_rule():
    assert set(RULES) == {*PRIMITIVES, Argsort, Cumsum, ByteContract} - {p.Parameter}
    assert set(FUNCTIONS) == set(p.ELEMENTWISE)


UNARY = "negative abs sign sqrt exp expm1 log log1p relu tanh sigmoid erf sin cos floor round not"
UNARY += " root twice_sign"


@pytest.mark.parametrize("function", p.ELEMENTWISE)
def test_a_function_at_the_edges_of_each_dtype(function):
    for dtype in p.ELEMENTWISE[function]:
        values = edge_values(dtype)
        values = values[abs(values) < 1e3] if function in ("sin", "cos") else values
        arrays = [values] if function in UNARY.split() else np.meshgrid(values, values)
        if function == "where":
            arrays = [np.tri(len(values), dtype=bool), *arrays]
        given = {build.parameter(x.shape, x.dtype.name): x for x in arrays}
        ((found, expected),) = both_ways([p.Elementwise(function)(*given)], given)
        if expected.dtype.kind == "f":
            limit = 8 * np.finfo(dtype).eps
            floor = limit if function in ("sigmoid", "sin", "cos") else np.finfo(dtype).tiny
            np.testing.assert_allclose(found, expected, limit, floor, strict=True)
        else:
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_saturate_and_wrap(dtype):
    values = edge_values(dtype)
    x = build.parameter(values.shape, dtype)
    for found, expected in both_ways([p.Cast(new)(x) for new in DTYPES], {x: values}):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_and_reductions_in_each_dtype(dtype, rng):
    t = symbol("T")
    x, ids = build.parameter((2, t), dtype), build.parameter((2, 3), "int64")
    windows = (p.Window(1, t, (t + 1) // 2, 3, 2, 1, 1),)
    roots = [
        p.Pad(1, 1, 1, t + 3, 1)(x),
        p.Pad(1, 2 * t, -2, 2 * t + 1, 1)(x),
        p.Slice(1, t - 1, -1, t)(x),
        p.Slice(1, t - 1, -2, (t + 1) // 2)(x),
        p.Windows(windows, 1)(x),
        p.Concat(0)(x, build.full((1, t), 1, dtype)),
        p.Gather(1)(x, ids),
        p.Reduce("maximum", (1,))(x),
        p.Reduce("minimum", (0,))(x),
        p.Barrier()(p.StopGradient()(x), ids),
        *p.Recompute(Region((x,), (build.transpose(x, [1, 0]),))).results(x),
    ]
    if dtype != "bool":
        roots += [
            p.Reduce("add", (0, 1))(x),
            p.Contract((0, 1), (2, 1), (2, 0))(x, x),
            p.OverlapAdd(windows)(roots[4]),
            build.scatter_add(roots[6], ids, 1, t),
        ]
    values, valid = p.Slice(1, 1, 1, 3)(x), build.apply("not_equal", ids, 4)
    roots += [build.scatter(f, x, ids, values, 1, valid) for f in ("set", "maximum", "minimum")]
    given = {x: rng.integers(0, 200, (2, 5)).astype(dtype), ids: np.array([[9, -1, 0], [2, 2, 4]])}
    for found, expected in both_ways(roots, given, {"T": 5}):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(("carries", "reverse"), list(itertools.product([0, 1], [False, True])))
def test_a_loop_without_a_sequence_or_without_a_carry(carries, reverse):
    x, step = build.parameter((symbol("T"),), "float32"), build.parameter((), "float32")
    body = Region((step,), (build.apply("add", step, 1), step))
    operand = p.Reduce("add", (0,))(x) if carries else x
    roots = p.Scan(body, symbol("T"), carries, 1 - carries, reverse).results(operand)
    for found, expected in both_ways(roots, {x: np.arange(4, dtype="float32")}, {"T": 4}):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("seed", range(80))
def test_generated_programs_with_their_gradients(seed):
    program, arguments, state, sizes = (generated if seed < 60 else generated_with_control)(seed)
    given = dict(zip((*program.arguments, *program.state), (*arguments, *state)))
    for found, expected in both_ways(program.roots, given, sizes):
        limit = (1e-4 if expected.dtype == "float32" else 1e-11) * max(1, abs(expected).max())
        np.testing.assert_allclose(found, expected, 0, limit, equal_nan=False, strict=True)
