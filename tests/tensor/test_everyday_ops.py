"""Sorting, running totals, segments, statistics and special functions, against NumPy and SciPy."""

import collections
import itertools

import numpy as np
import pytest
from elementwise_cases import edge_values
from tensor_oracles import check_gradients, close, compiled, draws, padded

import netkiln as nk
from netkiln import ops
from netkiln.ir.dtypes import DTYPES, FLOATS
from netkiln.jit.traced import WithMask

NAN, INF = np.nan, np.inf
equal = np.testing.assert_array_equal


@pytest.fixture(params=["numpy", "native", "jax"])
def engine(request):
    if request.param == "jax":
        pytest.importorskip("jax")
    with nk.settings(engine=request.param), np.errstate(all="ignore"):
        yield request.param


def awkward(dtype, *shape):
    """Ties, edges and NaNs of both signs, among values whose every byte varies."""
    random, edges = np.random.default_rng(shape), edge_values(dtype)
    if dtype in FLOATS:  # the compiled engines flush denormals
        edges = np.append(edges[~(abs(edges) < 1e-20)], np.array([0.0, -0.0, NAN, -NAN], dtype))
        spread = random.normal(size=shape)
    else:
        spread = random.integers(-(2**62), 2**62, shape)
    return np.where(random.random(shape) < 0.5, random.choice(edges, shape), spread.astype(dtype))


def falling(x, axis):
    """Ranks, in which NaN is the largest, can be negated where values cannot."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks, axis, stable=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sorting_is_stable_and_nan_is_the_largest(engine, dtype):
    def function(x):
        orders = [ops.argsort(x, axis, descending=d) for axis in "TC" for d in (False, True)]
        return orders, ops.sort(x, "T"), ops.top_k(x, 2, "T")

    step = compiled(function, "N T? C")
    for length in (2, 9, 64, 65, 1000) if dtype == "float32" else (100,):
        x = awkward(dtype, 2, length, 11)
        orders, values, (best, places) = step(x)
        wanted = [y for a in (1, 2) for y in (np.argsort(x, a, stable=True), falling(x, a))]
        for found, order in zip(orders, wanted, strict=True):
            assert found.dtype == "int64"
            equal(found, order)
        equal(values, np.sort(x, 1))
        equal(places, wanted[1][:, :2])
        equal(best, np.take_along_axis(x, places, 1))


def test_rows_that_need_other_passes_are_sorted_side_by_side():
    shifts = np.array([0, 8, 16, 50])[:, None]
    x = np.random.default_rng(0).integers(0, 200, (4, 300)) << shifts
    x = np.vstack([x, np.zeros(300, int), x[0] + x[2], -x[1]])
    equal(compiled(ops.argsort, "N C")(x), np.argsort(x, stable=True))
    equal(compiled(ops.argsort, "N C")(x[:, :1]), 0)


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "float64"])
def test_running_totals(engine, dtype):
    def function(x):
        return [ops.cumsum(x, axis, reverse=r) for axis in "NTC" for r in (False, True)]

    x = (draws(3, 37, 19) * (1e8 if dtype == "int32" else 1)).astype(dtype)
    wide = x.astype("float64" if dtype in FLOATS else "int64")
    wanted = [y for a in range(3) for y in (wide.cumsum(a), np.flip(np.flip(wide, a).cumsum(a), a))]
    for found, totals in zip(compiled(function, "N T? C")(x), wanted, strict=True):
        assert found.dtype == (dtype if dtype in FLOATS else "int64")
        close(found, totals.astype(found.dtype), 1e-7 if dtype == "float32" else 1e-13)


def test_a_long_running_total_does_not_drift(engine):
    x = np.full(1_000_000, 0.1, "float32")
    close(compiled(lambda x: ops.cumsum(x, "C"), "C")(x)[-1], 1e6 * float(x[0]), 1e-7)


def test_statistics(engine):
    def results(x, axis):
        return x.var(*axis), x.std(*axis, ddof=1), x.prod(*axis), x.argmin(*axis), x.var(), x.prod()

    x = draws(3, 7, 2)
    for found, wanted in zip(compiled(lambda x: results(x, ["T"]), "N T? C")(x), results(x, [1])):
        close(found, wanted)
    whole = compiled(lambda x: (x.prod(), x.argmin("C")), "C")(np.array([200, 3, 200, 3], "uint8"))
    assert whole == (360_000, 1)
    assert compiled(lambda x: x.argmin("C"), "C")(np.array([1, NAN, 0])) == 1


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e7), ("int64", 1_700_000_000_000)])
def test_the_variance_is_that_of_centred_values(engine, dtype, offset):
    spread = np.random.default_rng(0).integers(0, 5, 1001)
    step = compiled(lambda x: (x.var(), x.std(ddof=1)), "C")
    close(step((offset + spread).astype(dtype)), [spread.var(), spread.std(ddof=1)], 1e-6)
    close(step(np.array([offset], dtype))[0], 0)
    assert np.isnan(step(np.array([offset], dtype))[1])


def test_gradients_at_zeros_are_exact(engine):
    x = np.array([[2.0, 0, 3], [0, 0, 5], [4, 4, 4]])
    step = compiled(lambda x: [nk.grad(y.sum(), x) for y in (x.prod("C"), x.std("C"))], "N C")
    of_product, of_deviation = step(x)
    equal(of_product, [[0, 6, 0], [0, 0, 0], [16, 16, 16]])
    equal(of_deviation[2], 0)


SEGMENTS = np.array([3, 0, 3, 3, 1, 0])


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_segments(engine, dtype):
    def function(x, ids):
        reductions = ops.segment_sum, ops.segment_mean, ops.segment_max
        return [f(x, ids, "E", V=5) for f in reductions], ops.segment_max(x, ids, "E", fill=-7, E=5)

    x = (draws(6, 3) * 100 - 200).astype(dtype)
    results, filled = compiled(function, "E? C", "E?")(x, SEGMENTS)
    for found, reduce in zip(results, (np.sum, np.mean, np.max), strict=True):
        wanted = [reduce(x[i == SEGMENTS], 0) if i in SEGMENTS else [0] * 3 for i in range(5)]
        close(found, wanted, 1e-6)
    assert results[1].dtype == "float32"
    equal(filled, np.where(np.isin(range(5), SEGMENTS)[:, None], results[2], -7))


@pytest.mark.parametrize("wrong", [-1, 5, 0.5])
def test_a_segment_out_of_range_is_named(wrong):
    class Pool(nk.Layer):
        def forward(self, scope, x):
            return ops.segment_mean(x, x, "T", C=5)

    model = nk.Sequential(nk.Input(T=None), Pool(name="pool"))
    with pytest.raises(nk.DataError, match=rf"pool.*index into C .* 0\.\.4, but is {wrong}"):
        model.predict(np.array([[1, wrong]]))


def test_gradients_agree_with_finite_differences():
    def function(x, y):
        ids = ops.constant(SEGMENTS, "T")
        parts = [
            *(ops.cumsum(x, "T", reverse=True), ops.cumsum(x, "C") * y, ops.sort(x, "T") * y),
            *(ops.top_k(x, 3, "T")[0], ops.stack([x, x * y], "K") * ops.arange("K", 2)),
            *(f(x, ids, "T", V=5) for f in (ops.segment_sum, ops.segment_mean, ops.segment_max)),
            *(x.var("T"), x.std(ddof=1), x.prod("T"), ops.atan2(x, y), ops.lgamma(6 * x)),
        ]
        return sum(ops.sin(part).sum() for part in parts)

    check_gradients(function, x=("T C", draws(6, 2)), y=("T C", draws(6, 2, seed=1)))


def along_steps(x, ids):
    """Results with steps, then results without."""
    best, places = ops.top_k(x, 3, "T")
    steps = [
        *(ops.cumsum(x, "T"), ops.cumsum(x, "T", reverse=True), ops.cumsum(x, "C")),
        *(ops.sort(x, "T"), ops.sort(x, "T", descending=True), ops.sort(x, "C"), best, places),
        *(ops.argsort(x, "T"), ops.take(x, ops.argsort(ids, "T"), "T"), ops.lgamma(x)),
        *(ops.stack([x.sum("C"), ids], "K"), ops.atan2(x, ids)),
    ]
    reductions = ops.segment_sum, ops.segment_mean, ops.segment_max
    totals = [f(x, ids, "T", V=3) for f in reductions]
    return steps, [*totals, x.var("T"), x.std("T", "C", ddof=1), x.prod("T"), x.argmin("T")]


ROWS = [draws(n, 2) for n in (4, 1, 6, 2)]
IDS = [np.arange(len(row)) ** 2 % 3 for row in ROWS]


@pytest.mark.parametrize("sides", [("right", "right"), ("holes", "left")], ids=str)
def test_a_padded_row_gets_what_it_gets_alone(engine, sides):
    def function(x, ids):
        steps, totals = along_steps(x, ids)
        loss = sum(ops.sin(y).sum() for y in steps + totals)
        return list(map(WithMask, [*steps, nk.grad(loss, x)])), totals

    step = compiled(function, "N T? C", "N T?")
    steps, totals = step(padded(ROWS, 7, sides[0]), padded(IDS, 7, sides[1], junk=99))
    with nk.settings(engine="numpy"):
        for number, (row, ids) in enumerate(zip(ROWS, IDS)):
            own_steps, own_totals = step(row[None], ids[None])
            for found, alone in zip(steps, own_steps, strict=True):
                close(found.rows()[number], alone.values[0])
            for found, alone in zip(totals, own_totals, strict=True):
                close(found[number], alone[0])


def test_masked_features_keep_their_numbers_and_go_last():
    def function(x, allowed):
        x = ops.mask(x, allowed)
        return ops.unmask(ops.argsort(x), -1), [ops.unmask(y, -1) for y in ops.top_k(x, 2)]

    x, allowed = np.array([[9, NAN, 1, 5], [1, 2, 3, 4]]), np.array([[0, 1, 1, 1], [0, 0, 1, 0]])
    order, (best, places) = compiled(function, "N C", "N C")(x, allowed > 0)
    equal(order, [[2, 3, 1, -1], [2, -1, -1, -1]])
    equal(best, [[NAN, 5], [3, -1]])
    equal(places, [[1, 3], [2, -1]])


def test_an_empty_row_spoils_no_gradient():
    def function(x, ids):
        steps, totals = along_steps(x * weight, ids)
        return nk.grad(sum(y.sum() for y in steps + totals), weight)

    weight, step = nk.Weight(0.7, dtype="float64"), compiled(function, "N T? C", "N T?")
    rows = padded([ROWS[0], ROWS[0][:0]], 5, "left"), padded([IDS[0], IDS[0][:0]], 5, "left", 99)
    with nk.settings(engine="numpy"):
        close(step(*rows), step(ROWS[0][None], IDS[0][None]))


def test_permutations_are_fresh_uniform_and_the_same_on_every_engine(engine):
    def function(x):
        shuffles = ops.scan(lambda carry, _: (carry, ops.permutation("C", 4)), 0.0, x)[1]
        return shuffles, ops.permutation("T", x.extents["T"])

    step, x = compiled(function, "T?"), np.zeros(2400)
    (shuffles, long), (_, second) = step(x), step(x)
    equal(np.sort(long), range(2400))
    assert (long == second).mean() < 0.01
    counts = collections.Counter(map(tuple, shuffles))
    assert counts.keys() == set(itertools.permutations(range(4)))
    assert sum((n - 100) ** 2 / 100 for n in counts.values()) < 50  # chi-squared, p = 0.001
    with nk.settings(engine="numpy"):
        equal(compiled(function, "T?")(x)[1], long)


def test_a_loop_sorts_and_sums_its_carry(engine):
    def function(x):
        def cell(carry, step):
            return ops.cumsum(ops.sort(carry * step), "C"), None

        return ops.scan(cell, 1.0, x)[0]

    x, wanted = draws(40, 3, 70), 1.0
    for step in x.swapaxes(0, 1):
        wanted = np.sort(wanted * step).cumsum(1)
    close(compiled(function, "N T C")(x), wanted)


def test_each_turn_of_a_counted_loop_shuffles_afresh(engine):
    table = nk.Weight(np.zeros((3, 2048), "int64"), "K N")

    def turn(number, carry):
        table.set(ops.put(table, number, ops.permutation("N", 2048), "K"))
        return ops.cond(number > 0, lambda: ops.sort(carry), lambda: ops.cumsum(carry, "C"))

    x = draws(70)
    close(compiled(lambda x: ops.fori_loop(0, 3, turn, x), "C")(x), np.sort(x.cumsum()))
    orders = table.numpy()
    equal(np.sort(orders), [range(2048)] * 3)
    assert (orders[1:] == orders[:-1]).mean() < 0.01


def ulps(found, wanted):
    """Special values must be the same."""
    nearest = wanted.astype(found.dtype)
    is_plain = np.isfinite(nearest) & (nearest != 0)
    equal(found[~is_plain], nearest[~is_plain])
    return (abs(found - wanted) / np.spacing(abs(nearest)))[is_plain].max()


@pytest.mark.parametrize("dtype", FLOATS)
def test_atan2_is_accurate_in_every_quadrant(engine, dtype):
    special = np.array([0.0, -0.0, 1, -1, INF, -INF, NAN, 3e18, 1e-18])
    pairs = np.array(list(itertools.product(special, special))).T
    plain = draws(2, 20_000) * np.exp(2 * draws(2, 20_000, seed=1))
    y, x = np.hstack([pairs, plain, [[3e38], [2e38]]]).astype(dtype)
    found, wanted = compiled(ops.atan2, "C", "C")(y, x), np.arctan2(y, x, dtype="float64")
    assert found.dtype == dtype and ulps(found, wanted) <= 3
    equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


def test_the_gradient_of_atan2_on_the_axes_and_diagonals():
    y, x = np.array([[0.0, 0, 2, -2, 1, -1, 0], [2, -2, 0, 0, 1, 1, 0]])
    found = compiled(lambda y, x: nk.grad(ops.atan2(y, x).sum(), [y, x]), "C", "C")(y, x)
    close(found, np.array([x, -y]) / np.maximum(x**2 + y**2, 1), 1e-14)


@pytest.mark.parametrize("dtype", FLOATS)
def test_lgamma_and_its_gradient_are_accurate(engine, dtype):
    special = pytest.importorskip("scipy.special")
    torch = pytest.importorskip("torch")
    edges = [0, -0.0, 1, 2, -1, -2, -1e20, INF, -INF, NAN, 1e-30, -1e-30, 1e30, 3e38]
    near = np.add.outer([1, 2], np.outer([1, -1], np.logspace(-7, -1, 50))).ravel()
    x = np.r_[edges, near, np.linspace(-1.9, 12, 5000), np.logspace(-9, 12, 500)].astype(dtype)
    step = compiled(lambda x: (ops.lgamma(x), nk.grad(ops.lgamma(x).sum(), x)), "C")
    found, slope = step(x)
    assert found.dtype == dtype
    wanted = torch.lgamma(torch.from_numpy(x).double()).numpy()
    assert ulps(found, wanted) <= (1 if dtype == "float32" else 8)
    inner, tolerance = x[len(edges) :].astype("float64"), 1e-6 if dtype == "float32" else 1e-12
    close(slope[len(edges) :], special.digamma(inner), tolerance)
    # Below -2 it has zeros that no float lies on, near which only the absolute error is small.
    x = np.linspace(-50.01, -2.01, len(x)).astype(dtype)
    close(step(x)[0], special.gammaln(x.astype("float64")), tolerance)


@pytest.mark.parametrize("side", ["right", "holes"])
def test_an_exported_model_computes_the_same(side, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Everything(nk.Layer):
        def forward(self, scope, x):
            whole = abs(ops.where(ops.isfinite(x), x, 0).sum("C") * 9).astype("int64") % 3
            steps, totals = along_steps(x, whole)
            return [*steps, *totals, ops.cumsum(whole << 55, "T") % 7, ops.argsort(x > 0, "T")]

    source, rows = nk.Input(T=None, C=2, name="x"), [row.astype("float32") for row in ROWS]
    rows[2][:, 0] = NAN, 1, INF, 1, NAN, -INF
    model, x = nk.Model(source, Everything()(source)), padded(rows, 7, side)
    nk.save(model, tmp_path / "model.onnx", masks=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(None, {"x": x.values, "x_mask": x.valid})
    with nk.settings(engine="numpy"):
        wanted = model.predict(x)
    for index, own in enumerate(wanted):
        values = own.values if isinstance(own, nk.Masked) else own
        np.testing.assert_allclose(found[index], values, 1e-5, 1e-6, err_msg=str(index))


@pytest.mark.parametrize("function", [ops.cumsum, ops.sort])
def test_work_along_an_axis_is_never_cut_into_pieces(function):
    x = draws(600, 1).astype("float32")
    model = nk.Sequential(nk.Input(C=1), nk.Lambda(lambda x: function(x, "N")))
    close(model.predict(x), getattr(np, function.__name__)(x, axis=0), 1e-4)
    with pytest.raises(nk.UsageError, match="mixes or moves the steps"):
        nk.Stream(nk.Sequential(nk.Input(T=None, C=1), nk.Lambda(lambda x: function(x, "T")))).feed(
            x[None]
        )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.top_k(x, 4), "cannot find 4 values along C"),
        (lambda x: ops.top_k(x, 0), "k of top_k must be a whole number"),
        (lambda x: ops.sort(x, "T"), "Expected an axis T"),
        (lambda x: ops.stack([x, x], "C"), "Use concat"),
        (lambda x: ops.stack([x, x.sum("C")], "K"), "all other axes must be the same"),
        (lambda x: ops.segment_sum(x, x, "C"), "Name the one axis"),
        (lambda x: ops.segment_sum(x, x, "C", N=2), "N"),
        (lambda x: x.var(ddof=-1), "ddof must be"),
        (lambda x: ops.permutation("K", 0), "K"),
    ],
)
def test_bad_arguments_are_explained(function, message):
    with pytest.raises(nk.Error, match=message):
        compiled(function, "N C")(np.zeros((2, 3)))


def test_a_long_segment_keeps_its_digits(engine):
    @nk.compile(x="E", to="E")
    def step(x, to):
        return ops.segment_sum(x, to, "E", V=1), ops.segment_mean(x, to, "E", V=1)

    total, mean = step(np.full(100_000, 1000.1, "float32"), np.zeros(100_000, int))
    assert total.dtype == mean.dtype == "float32"
    np.testing.assert_allclose([total[0] / 100_000, mean[0]], 1000.1, rtol=2e-7)


def test_bools_number_segments_but_are_no_mask_for_put():
    x = np.array([1.0, 2.0, 4.0])
    equal(nk.compile(x="C")(lambda x: ops.segment_sum(x, x > 1, "C", C=2))(x), [1, 6])
    with pytest.raises(nk.errors.ShapeError, match="not a mask"):
        nk.compile(x="C")(lambda x: ops.put(x, x > 1, 0, "C"))(x)
