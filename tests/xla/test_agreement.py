"""The JAX engine against the NumPy engine: on generated programs, at the edges, and on windows."""

import inspect
import itertools

import numpy as np
import pytest
from elementwise_cases import every_function
from generated_programs import generated, generated_with_control

import netkiln as nk
from netkiln import engines
from netkiln.engines.base import Cell
from netkiln.engines.xla import devices, functions, lowering, runner
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.autodiff import gradients
from netkiln.ir.dtypes import DTYPES, FLOATS
from netkiln.ir.graph import Primitive, Program
from netkiln.ir.simplify import simplify

# `make test-jax` takes all the seeds that the native engine is tested on.
SEEDS = [*range(120), *range(200, 225)] if nk.config.current().engine == "jax" else []
PRIMITIVES = [
    kind
    for _, kind in inspect.getmembers(p, inspect.isclass)
    if issubclass(kind, Primitive) and kind not in (Primitive, p.MultiResult, p.Parameter)
]


def outcome(engine, program, arguments, state=(), sizes=None):
    cells = [Cell(array) for array in state]
    with nk.settings(engine=engine) as settings:
        run = engines.prepare(program, cells, sizes or {}, settings)
    return run(arguments) + [cell.read() for cell in cells]


def check(*case):
    for want, got in zip(outcome("numpy", *case), outcome("jax", *case), strict=True):
        tolerance = {"float32": 1e-4, "float64": 1e-11}.get(want.dtype.name, 0)
        atol = tolerance * max(1, abs(want).max())
        np.testing.assert_allclose(got, want, rtol=0, atol=atol, equal_nan=False, strict=True)


@pytest.mark.parametrize("seed", SEEDS[:40] or range(1, 9))
def test_nested_loops_branches_and_indexed_writes(seed):
    check(*generated_with_control(seed))


def with_gradients(rng, function, *shapes, dtype="float64"):
    """A program of the function's value and gradients, and arguments for it."""
    sources = [build.parameter(shape, dtype) for shape in shapes]
    y = function(*sources)
    arguments = (*sources, build.parameter(*y.type))
    results = (y, *gradients([(y, arguments[-1])], sources))
    arrays = [rng.normal(size=x.shape).astype(dtype) for x in arguments]
    return simplify(Program(arguments, (), results)), arrays


def window(axis, length, taps, stride=1, dilation=1, before=0, after=0):
    positions = (length + before + after - (taps - 1) * dilation - 1) // stride + 1
    return p.Window(axis, length, positions, taps, stride, dilation, before)


def hlo(program, precision="float32"):
    job = runner.Job.of(program, {}, devices.find_device("auto"), precision)
    with devices.using(job.device):
        return runner.lowered(job).as_text()


def test_every_primitive_and_function_has_a_rule():
    source = inspect.getsource(lowering.Lowering.evaluate)
    assert [kind for kind in PRIMITIVES if f"case p.{kind.__name__}(" not in source] == []
    assert functions.FUNCTIONS.keys() == p.ELEMENTWISE.keys()


@pytest.mark.parametrize("seed", [*SEEDS, 400, 401])
def test_on_generated_programs(seed):
    check(*generated(seed))


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_and_casts_match_numpy_at_the_edges(dtype):
    results, parameters, arrays = every_function(dtype)
    program = Program(tuple(parameters), (), tuple(results.values()))
    outcomes = (outcome(engine, program, arrays) for engine in ("jax", "numpy"))
    for name, got, want in zip(results, *outcomes):
        if want.dtype.name in FLOATS:
            limits = np.finfo(want.dtype)
            np.testing.assert_allclose(got, want, 4 * limits.eps, limits.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_primitives_that_move_and_sum_keep_integers_exact(dtype, rng):
    x, indices = build.parameter((3, 40), dtype), build.parameter((3, 5), dtype)
    sliding = (window(1, 40, 3, stride=2, before=1),)
    patches = p.Windows(sliding, 7)(x)
    results = [
        *(build.reduce(function, patches, [2]) for function in p.REDUCTIONS),
        p.OverlapAdd(sliding)(patches),
        p.Contract((0, 1, 2), (0, 1), (2,))(patches, p.Slice(1, 39, -2, 20)(x)),
        p.Pad(1, 99, -2, 100, 3)(x),
        build.scatter_add(p.Gather(1)(x, indices), indices, 1, 4),
        p.Barrier()(x, indices),
    ]
    limits = np.iinfo(dtype)
    arrays = [rng.integers(limits.min, limits.max, y.shape, dtype) for y in (x, indices)]
    case = Program((x, indices), (), tuple(results)), arrays
    for want, got in zip(outcome("numpy", *case), outcome("jax", *case)):
        np.testing.assert_array_equal(got, want, strict=True)


# Labels: 0 batch, 1 and 2 space, 3 channels, 4 and 5 taps, 6 filters.
@pytest.mark.parametrize(
    ("kernel", "result", "fill", "convolutions"),
    [
        pytest.param((4, 5, 3, 6), (0, 1, 2, 6), 0, 3, id="plain"),
        pytest.param((6, 5, 3, 4), (6, 2, 3, 0, 1), 0, 3, id="depthwise, in another order"),
        pytest.param((4, 5, 3, 6), (0, 1, 2, 6), 0.5, 3, id="padded with a number"),
        pytest.param((1, 4, 5, 3), (0, 1, 2), 0, 0, id="a kernel for each position"),
    ],
)
def test_a_convolution_and_its_gradients_are_operators(kernel, result, fill, convolutions, rng):
    sliding = window(1, 10, 3, stride=3, before=1), window(2, 7, 2, dilation=2, after=2)

    def convolve(x, weights):
        return p.Contract(tuple(range(6)), kernel, result)(p.Windows(sliding, fill)(x), weights)

    sizes = 2, sliding[0].positions, sliding[1].positions, 4, 3, 2, 5
    case = with_gradients(rng, convolve, (2, 10, 7, 4), tuple(sizes[label] for label in kernel))
    check(*case)
    assert hlo(case[0]).count("stablehlo.convolution") == convolutions


@pytest.mark.parametrize(
    ("sliding", "function", "fill"),
    [
        ((window(1, 23, 2, 2), window(2, 6, 3, 3)), "maximum", -np.inf),
        ((window(2, 6, 3, 2, before=1, after=1), window(1, 23, 2, 1, 3)), "minimum", 0),
        ((window(1, 23, 18, 2, after=3),), "maximum", -np.inf),
        ((window(1, 23, 3, 4, before=2),), "add", 0),
        ((window(1, 23, 3), window(1, 21, 2, 2)), "add", 0),
    ],
    ids=["tiles", "overlapping", "many taps", "gaps", "one axis twice"],
)
def test_pooling_and_its_gradient_which_goes_to_the_first_of_equals(sliding, function, fill, rng):
    def pool(x):
        patches = x
        for group in [sliding] if len({w.axis for w in sliding}) > 1 else zip(sliding):
            patches = p.Windows(group, fill)(patches)
        return build.reduce(function, patches, range(x.rank, patches.rank))

    program, arrays = with_gradients(rng, pool, (2, 23, 6, 3))
    check(program, [x.round() for x in arrays])


@pytest.mark.parametrize(("function", "axes"), [("add", [1]), ("maximum", [0, 2])])
def test_pairwise_terms_are_reduced_without_being_stored(function, axes, rng):
    shape = 40, 70, 110

    def distances(x, centers):
        pair = build.broadcast(x, shape, [0, 1]), build.broadcast(centers, shape, [2, 1])
        return build.reduce(function, build.apply("abs", build.apply("subtract", *pair)), axes)

    program, arrays = with_gradients(rng, distances, shape[:2], shape[:0:-1])
    check(program, arrays)
    with nk.settings(engine="jax") as settings:
        profile = engines.prepare(program, [], {}, settings).profile(arrays)
    assert profile.workspace_bytes < 2 * np.prod(shape)  # a quarter of the terms' bytes


def test_products_are_true_float32_unless_less_is_allowed(rng):
    def layers(x, kernel, matrix):
        y = p.Contract((0, 1, 2), (2, 3), (0, 1, 3))(p.Windows((window(1, 9, 3),))(x), kernel)
        return p.Contract((0, 1, 2), (2, 3), (0, 1, 3))(y, matrix)

    program, _ = with_gradients(rng, layers, (2, 9), (3, 4), (4, 5), dtype="float32")
    for precision, (operator, count) in itertools.product(
        ["float32", "tf32"], [("convolution", 3), ("dot_general", 3)]
    ):
        lines = [x for x in hlo(program, precision).splitlines() if f"stablehlo.{operator}" in x]
        assert [x.count("HIGHEST") for x in lines] == [2 * (precision == "float32")] * count
