"""Worked examples, precision and memory of the distance layers, and centers from data."""

import subprocess
import sys

import numpy as np
import pytest
from comparisons import assert_close

import netkiln as nk


def with_centers(kind, rows, dtype="float32", **settings):
    centers = np.transpose(rows)
    layer = kind(len(rows), init=nk.init.fixed(centers), name="layer", **settings)
    return nk.Sequential(nk.Input(C=len(centers)), layer, dtype=dtype)


def backward(model):
    @nk.compile(x="N C", g="N C_out")
    def step(x, g):
        y = model(x)
        total = (y * g.rename(C_out="C")).sum()
        return y, *nk.grad(total, [x, model.variables["layer.centers"]])

    return step


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_euclidean_gives_the_worked_example_of_bigdl(dtype):
    model = with_centers(nk.Euclidean, [[0, 0], [3, 4], [6, 8]], dtype)
    x, g = np.array([[3, 4], [0, 0]], dtype), np.array([[1, 1, 2], [1, 1, 1]], dtype)
    step = backward(model)
    for rows, to_centers in (
        (1, [[-0.6, 0, 1.2], [-0.8, 0, 1.6]]),
        (2, [[-0.6, 0.6, 1.8], [-0.8, 0.8, 2.4]]),
    ):
        y, gx, gw = step(x[:rows], g[:rows])
        assert y.tolist() == [[5, 0, 5], [0, 5, 10]][:rows] and y.dtype == dtype
        assert_close(gx, [[-0.6, -0.8], [-1.2, -1.6]][:rows], dtype)
        assert_close(gw, to_centers, dtype)
    assert model.predict([3, 4]).tolist() == [5, 0, 5]


def test_distances_far_from_the_origin_do_not_cancel():
    model = with_centers(nk.Euclidean, [[10_000, 10_001], [10_003, 10_004]])
    assert model.predict([10_000, 10_000]).tolist() == [1, 5]


def test_close_points_near_a_thousand_are_told_apart(rng):
    points = (1000 + rng.normal(0, 0.01 / np.sqrt(2 * 19), (30, 19))).astype("float32")
    differences = points[:, None].astype("float64") - points
    exact = np.linalg.norm(differences, axis=-1)
    assert np.median(exact) == pytest.approx(0.01, rel=0.1)
    y, gx, _ = backward(with_centers(nk.Euclidean, points))(points, np.ones((30, 30), "float32"))
    np.testing.assert_allclose(y, exact, rtol=1e-4, atol=0)
    assert_close(gx, (differences / (exact + np.eye(30))[..., None]).sum(1), "float32")


def test_nan_is_not_taken_for_a_distance_of_zero():
    source = nk.Input(C=2)
    outputs = [nk.Euclidean(2)(source), nk.Cosine(2)(source), nk.RBF(2)(source)]
    assert np.isnan(nk.Model(source, outputs).predict([np.nan, 1])).all()


MEMORY = """
import resource, sys
import numpy as np
import netkiln as nk

def run(n, c, k):
    model = nk.Sequential(nk.Input(C=c), nk.Euclidean(k), seed=0)

    @nk.compile(x="N C")
    def step(x):
        return nk.grad(model(x).sum(), [x, model.variables["euclidean.centers"]])

    with nk.settings(engine="native"):
        gx, gw = step(np.ones((n, c), "float32"))
    assert np.allclose(gx.sum(0), -gw.sum(1), rtol=1e-3) and gx.min() > 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024

before = run(2, 4, 3)
print(run(1024, 512, 4096) - before)
"""


def test_forward_and_backward_never_store_the_differences():
    # A child inherits its parent's peak, so a shell, which has none to speak of, forks this one.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", MEMORY]
    added = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert 8e6 < added < 200e6


def test_centers_start_within_one_over_the_root_of_the_inputs():
    centers = nk.Sequential(nk.Input(C=25), nk.Euclidean(400), seed=0).weights["euclidean.centers"]
    assert centers.shape == (25, 400)
    assert [centers.min(), centers.max()] == pytest.approx([-0.2, 0.2], abs=1e-3)


def test_cosine_gives_the_worked_example_and_zero_for_a_vector_of_zeros():
    step = backward(with_centers(nk.Cosine, [[4, 3], [0, 1], [0, 0]]))
    y, gx, gw = step([[3.0, 4], [0, 0]], np.ones((2, 3)))
    assert_close(y, [[0.96, 0.8, 0], [0, 0, 0]], "float32")
    assert gx[0].all() and not gx[1].any() and not gw[:, 2].any() and np.isfinite(gw).all()


def test_rbf_falls_to_exp_of_minus_a_half_at_its_width():
    model = with_centers(nk.RBF, [[0, 0], [3, 4]], width=5)
    assert_close(model.predict([3, 4]), [np.exp(-0.5), 1], "float32")


@pytest.mark.parametrize(("p", "expected"), [(1, 2), (2, 1.414214), (3, 1.259921)])
def test_pairwise_distance_gives_the_worked_example_and_no_gradient_at_zero(p, expected):
    sources = [nk.Input(C=2), nk.Input(C=2)]
    model = nk.Model(sources, nk.PairwiseDistance(p)(*sources))
    step = nk.compile(a="N C", b="N C")(lambda a, b: (y := model(a, b), nk.grad(y.sum(), a)))
    y, gradient = step([[3.0, 4], [1, 2]], [[4.0, 3], [1, 2]])
    assert_close(y, [expected, 0], "float32")
    assert gradient[1].tolist() == [0, 0]


def test_kmeans_finds_clusters_far_from_the_origin(rng):
    means = 1e6 + np.array([[0, 0, 9], [10, 0, 0], [20, 5, 0], [30, 0, 0]])
    rows = means[:, None] + rng.normal(0, 0.1, (4, 300, 3))
    init = nk.init.kmeans(rows.reshape(-1, 3), 4)
    model = nk.Sequential(nk.Input(C=3), nk.Euclidean(4, init=init), dtype="float64")
    centers = sorted(model.weights["euclidean.centers"].T.tolist())
    np.testing.assert_allclose(centers, rows.mean(1), rtol=0, atol=1e-6)


def test_centers_from_data_are_a_value_that_later_writes_leave_alone(rng):
    rows = rng.normal(size=(5, 3))
    first, second = (nk.Euclidean(5, init=nk.init.kmeans(rows, 5, iterations=0)) for _ in range(2))
    assert first == second and hash(first) == hash(second)
    assert first != nk.Euclidean(5, init=nk.init.kmeans(rows + 1, 5))
    assert nk.Layer.from_json(first.to_json()) == first
    assert repr(first) == "Euclidean(5, init=fixed(<values of shape (3, 5)>))"
    expected, rows[:] = sorted(rows.tolist()), 0
    model = nk.Sequential(nk.Input(C=3), first, dtype="float64")
    assert sorted(model.weights["euclidean.centers"].T.tolist()) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.Euclidean(0), "count of Euclidean .* 0"),
        (lambda: nk.Euclidean(2, init=np.eye(2)), r"Write nk.init.fixed\(array\)"),
        (lambda: nk.RBF(2, width=0), "width of RBF must be above 0"),
        (lambda: nk.PairwiseDistance(0.5), "p of PairwiseDistance .* from 1 up"),
        (lambda: nk.Cosine(2, name="c")(nk.Input(T=3)), "^c: Expected an axis C"),
        (
            lambda: nk.PairwiseDistance(name="d")(nk.Input(T=2, C=3), nk.Input(C=3)),
            r"^d: .*\(N, T=2, C=3\) and .*\(N, C=3\)",
        ),
        (
            lambda: nk.Sequential(nk.Input(C=2), nk.RBF(4, init=nk.init.kmeans(np.eye(3), 2))),
            r"'rbf.centers' has the shape \(2, 4\), but got .* \(3, 2\)",
        ),
        (lambda: nk.init.kmeans([[1, 2], [1, 2], [3, 4]], 3), "3 distinct rows .* only 2"),
        (lambda: nk.init.kmeans([1, 2, 3], 2), r"\(rows, features\), but got the shape \(3,\)"),
        (lambda: nk.init.kmeans([[np.nan], [1]], 1), "examples of init.kmeans must be finite"),
        (lambda: nk.init.fixed(["a"]), "values of init.fixed must hold real numbers"),
    ],
)
def test_bad_settings_and_inputs_are_named(make, message):
    with pytest.raises(nk.Error, match=message):
        make()
