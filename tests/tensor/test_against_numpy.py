"""Every operator and reduction gives NumPy's values, for every dtype and on every engine."""

import operator

import numpy as np
import pytest
from elementwise_cases import edge_values
from tensor_oracles import check_gradients, compiled

import netkiln as nk
from netkiln import ops
from netkiln.ir.dtypes import DTYPES, FLOATS

COUNT = 400
NAMES = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt le gt ge eq ne"
OPERATORS = {name: (getattr(operator, name),) * 2 for name in NAMES.split()}
OPERATORS |= {name: (getattr(ops, name), getattr(np, name)) for name in ("maximum", "minimum")}
BITWISE = {"lshift", "rshift", "and_", "or_", "xor"}
NUMBERS = [True, 0, 1, 5, -3, 40, 300, 2**24 + 1, 2**40, 0.1, -2.5, 2.0, 1.7e9]


@pytest.fixture(params=["numpy", "native", "jax"])
def engine(request):
    if request.param == "jax":
        pytest.importorskip("jax")
    with nk.settings(engine=request.param), np.errstate(all="ignore"):
        yield request.param


def values(dtype, seed):
    """Edges, small numbers, and numbers that are close together but beyond float32's digits."""
    random, edges = np.random.default_rng(seed), edge_values(dtype)
    if dtype in FLOATS:  # the compiled engines flush denormals, which these would lead to
        edges = edges[~((edges != 0) & (abs(edges) < 1e-20) | np.isin(abs(edges), [17, 80]))]
    small = random.integers(-90, 90, COUNT) / 10
    pool = [random.choice(edges, COUNT), small, 123456789 + small, 1.7e9 + small]
    pool = [x if x.dtype == dtype or dtype in FLOATS else x.astype("int64") for x in pool]
    return random.choice(np.concatenate([x.astype(dtype) for x in pool]), COUNT)


def kind(x):
    return np.asarray(x).dtype.kind


def exponents(x):
    """NumPy refuses whole powers of integers below zero."""
    return x if kind(x) in "bu" else np.maximum(x, 0).astype(x.dtype)


def expected(name, a, b):
    """NumPy's result, but for the differences that the manual lists."""
    arrays = [x for x in (a, b) if isinstance(x, np.ndarray)]
    is_logic = name in ("and_", "or_", "xor", "maximum", "minimum")
    if kind(a) == kind(b) == "b" and not is_logic:
        a, b = (x.astype("int32") if isinstance(x, np.ndarray) else x for x in (a, b))
    if name == "pow" and type(b) is int and b < 0:
        b = float(b)
    if len(arrays) == 1 and kind(arrays[0]) in "iu":
        limits, number = np.iinfo(arrays[0].dtype), b if a is arrays[0] else a
        if type(number) is int and not limits.min <= number <= limits.max:
            a, b = np.int64(a), np.int64(b)
    result = OPERATORS[name][1](a, b)
    is_single = result.dtype.kind == "f" and all(x.dtype != "float64" for x in arrays)
    return result.astype("float32") if is_single else result


def assert_same(found, wanted, what):
    assert found.dtype == wanted.dtype, what
    if wanted.dtype.kind == "f":
        limits = np.finfo(wanted.dtype)
        np.testing.assert_allclose(found, wanted, 4 * limits.eps, limits.tiny, err_msg=str(what))
    else:
        np.testing.assert_array_equal(found, wanted, str(what))


def check_operators(a, b, pairs):
    """`pairs` gives the operands for a name, from a, b, and a as an exponent, then b as one."""
    arrays = a, b, exponents(a), exponents(b)

    def cases(*given):
        for name in OPERATORS:
            for index, (operands, plain) in enumerate(
                zip(pairs(name, *given), pairs(name, *arrays))
            ):
                if name not in BITWISE or "f" not in map(kind, plain):
                    yield (name, index), operands

    def function(*tensors):
        return [OPERATORS[name][0](*operands) for (name, _), operands in cases(*tensors)]

    found = compiled(function, *"CCCC")(*arrays)
    for result, (key, operands) in zip(found, cases(*arrays), strict=True):
        described = [getattr(x, "dtype", x) for x in operands]
        assert_same(result, expected(key[0], *operands), (key[0], described))


@pytest.mark.parametrize("first", DTYPES)
def test_operators_between_tensors(engine, first):
    """All pairs of dtypes are promoted before any engine sees them."""
    others = DTYPES if engine == "numpy" else [first]
    for seed, second in enumerate(others):
        a, b = values(first, seed), values(second, 100 + seed)
        check_operators(a, b, lambda name, a, b, _, power: [(a, power if name == "pow" else b)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_with_python_numbers_on_either_side(engine, dtype):
    numbers = NUMBERS if engine == "numpy" else [-2.5 if dtype in FLOATS else 5]

    def pairs(name, a, b, power, _):
        return [x for n in numbers for x in ((a, n), (n, power if name == "pow" else a))]

    check_operators(values(dtype, 0), values(dtype, 1), pairs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_and_functions_of_one_operand(engine, dtype):
    x = values(dtype, 2).reshape(-1, 4)
    whole = x if dtype != "bool" else x.astype("int32")
    single = dtype if dtype in FLOATS else "float32"
    cases = {
        name: (lambda y, name=name: getattr(y, name)("C"), getattr(x, name)(1))
        for name in ("max", "min", "any", "all", "argmax")
    }
    cases |= {"neg": (operator.neg, -whole), "abs": (abs, abs(whole)), "pos": (operator.pos, x)}
    if dtype != "bool":
        cases |= {n: (getattr(ops, n), getattr(np, n)(x)) for n in ("floor", "round", "sign")}
        cases["relu"] = ops.relu, np.maximum(x, 0)
    if dtype not in FLOATS:
        wide = x.astype("int64")
        terms = wide if dtype in ("bool", "uint8") else x
        cases |= {
            "invert": (operator.invert, ~x),
            "sum": (lambda y: y.sum("C"), wide.sum(1)),
            "mean": (lambda y: abs(y >> 1).mean("C"), abs(whole >> 1).mean(1).astype(single)),
            "dot": (lambda y: ops.dot(y, y, "C"), np.vecdot(terms, terms)),
        }
    found = compiled(lambda y: {name: f(y) for name, (f, _) in cases.items()}, "N C")(x)
    for name, (_, wanted) in cases.items():
        assert_same(found[name], wanted, name)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_arithmetic_on_integers_is_rounded_only_at_its_end(engine, dtype):
    def results(x, mean, floor):
        tenth = x / 10
        return [
            x - mean(x),
            tenth - 170_000_000,
            x * 0.5 - 850_000_000,
            tenth - mean(tenth),
            (x + 0.5) % 7,
            abs(-tenth) - floor(x / 1000) * 100,
            (x > mean(x)) * 1.0,
            (x / 2).astype("int64") % 100 * 1.0,
        ]

    x = (1_700_000_000 + np.array([[0, 10, 20, 30, 47]])).astype(dtype)
    step = compiled(lambda y: results(y, lambda z: z.mean("C"), ops.floor), "N C")
    for found, wanted in zip(step(x), results(x, np.mean, np.floor), strict=True):
        assert found.dtype == "float32"
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    centred = compiled(lambda y: y / 10 - (y / 10).mean("T"), "N T?")([x[0, :3], x[0, :2]])
    np.testing.assert_allclose(centred, [[-1, 0, 1], [-0.5, 0.5, 0]], atol=1e-5)


def test_a_quotient_of_integers_has_a_gradient_and_may_be_infinite():
    def function(x):
        half = x / 2
        return nk.grad(((half - 1) ** 2).sum(), half), 1 / x - 1, x.astype("float32") - 2**24

    with np.errstate(divide="ignore"):
        gradient, inverse, rounded = compiled(function, "C")(np.array([0, 4, 2**24 + 1]))
    np.testing.assert_allclose(gradient, [-2, 2, 2**24 - 1])
    assert inverse[:2].tolist() == [np.inf, -0.75] and rounded[2] == 0


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint32", "int64"])
@pytest.mark.parametrize("scalar", [np.int64, np.int32, np.uint32, np.uint8])
def test_numpy_integers_widen_as_they_do_in_numpy(dtype, scalar):
    def results(x):
        return [x * scalar(200), scalar(3) - x, x ** scalar(2), x << scalar(7)]

    x = values(dtype, 5)
    with nk.settings(engine="numpy"):
        for found, wanted in zip(compiled(results, "C")(x), results(x), strict=True):
            assert_same(found, wanted, dtype)


def test_the_gradients_of_remainders_and_quotients():
    check_gradients(
        lambda a, b: ((a % b) ** 2 + a // b * a + 7.3 % b + divmod(a, 0.7)[1]).sum(),
        a=("C", [5.3, -5.3, 5.3, -0.4]),
        b=("C", [1.5, 1.5, -1.5, -2.2]),
    )


def test_an_integer_has_no_negative_whole_power():
    for function in (lambda n: 2**n), (lambda n: n**n):
        with pytest.raises(nk.DataError, match=r"no whole power of -1\. Make the base a float"):
            compiled(function, "C")(np.array([2, -1]))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "uint32", "int64"])
def test_a_weight_keeps_a_dtype_of_integers(dtype):
    array = values(dtype, 3)
    weight = nk.Weight(array, "C")
    assert_same(weight.numpy(), array, dtype)
    compiled(lambda: weight.assign(weight ^ True))()
    assert_same(weight.numpy(), array ^ True, dtype)
    for value in 0.5, 2**70:
        with pytest.raises(nk.DataError, match=f"is {dtype}, which cannot hold"):
            compiled(lambda value=value: weight.assign(value))()
    with pytest.raises(nk.ShapeError, match='Make the weight with dtype="float32"'):
        compiled(lambda: nk.grad((weight * 1.0).sum(), weight))()


def test_python_numbers_and_floats_make_a_float32_weight():
    assert {nk.Weight(x, "C").dtype for x in ([1, 2], np.ones(2))} == {nk.Weight(0).dtype}
    assert nk.Weight(0).dtype == "float32"
    assert nk.Weight(2**24 + 1, dtype="int32").numpy() == 2**24 + 1


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_an_exported_model_computes_the_same(dtype, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Operators(nk.Layer):
        def forward(self, scope, x):
            y = ops.flip(x, "T")
            whole = [] if dtype in FLOATS else [x.sum("T"), x**5, x << y, x >> y, x == 0.5 + y]
            return [x % y, x // y, x.argmax("T"), *whole]

    source, x = nk.Input(T=None, dtype=dtype), values(dtype, 4).reshape(-1, 8)
    model = nk.Model(source, Operators()(source))
    nk.save(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(None, {session.get_inputs()[0].name: x})
    for index, pair in enumerate(zip(found, model.predict(x), strict=True)):
        assert_same(*pair, index)
