"""Distances that run as products are as exact as sums of true differences."""

import numpy as np
import pytest

import netkiln as nk

N, C, K = 150, 101, 131


@nk.compile(x="N C", centers="C K", weights="N K")
def distances(x, centers, weights):
    squares = ((x - centers) ** 2).sum("C").transpose("N K")
    return squares, *nk.grad((squares * weights).sum(), [x, centers])


def drawn(kind):
    random = np.random.default_rng(0)
    x, centers, weights = (random.standard_normal(s, "float32") for s in [(N, C), (C, K), (N, K)])
    if kind == "close":  # every size of gap, down to none
        x[:K] = centers.T + x[:K] * np.append(np.logspace(0, -7, K - 1), 0)[:, None]
    elif kind == "offset":
        x, centers = x + 1e6, centers + 1e6
    elif kind == "clusters":
        x[::2] += 1e4
        centers[:, ::3] += 1e4
    elif kind == "outlier":
        centers[:, 5] = 1e12
    elif kind == "huge":
        x[3], centers[:, 4], x[9] = 1e30, 1e30, -3e38
    elif kind == "not finite":
        x[1, 2], x[3, 4], x[5, 9] = np.nan, np.inf, -np.inf
        centers[4, 7], centers[8, 9] = np.inf, np.nan
    elif kind == "infinite weight":
        weights[2, 3], weights[7, 11] = np.inf, np.nan
    return x, centers, weights


KINDS = ["plain", "close", "offset", "clusters", "outlier"]


def test_the_distances_and_both_gradients_skip_the_pairs_that_are_far_apart():
    assert sum("rarely" in x.work for x in distances.explain(*drawn("plain")).kernels) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_where_many_pairs_are_near_neither_products_nor_mending_run(kind):
    kernels = distances.explain(*drawn(kind)).kernels
    ran = [x for x in kernels if x.seconds > 0 and x.flops >= N * C * K]
    is_plain = ["sum(subtract multiply)" in x.work for x in ran if "rarely" not in x.work]
    assert is_plain == [kind in ("clusters", "outlier")] * 3
    assert any("rarely" in x.work for x in ran) == (kind == "close")


@pytest.mark.parametrize(
    "formula",
    [lambda x, c: ((c - x) * (c - x)).mean("C"), lambda x, c: nk.ops.dot(gap := x - c, gap, "C")],
)
def test_other_spellings_are_recognized(formula):
    step = nk.compile(x="N C", c="C K")(formula)
    assert any("rarely" in x.work for x in step.explain(*drawn("plain")[:2]).kernels)


@pytest.mark.parametrize("kind", KINDS)
def test_each_distance_and_each_points_gradient_keeps_its_digits(kind):
    x, centers, weights = arguments = drawn(kind)
    gaps = x.astype(float)[:, :, None] - centers
    weights /= np.sqrt((gaps**2).sum(1)) + 1e-30  # as a root's gradient, in which near pairs count
    squares, by_x, by_center = distances(*arguments)
    np.testing.assert_allclose(squares, (gaps**2).sum(1), rtol=4e-6)
    terms = 2 * gaps * weights[:, None]
    assert (abs(by_x - terms.sum(2)) <= 2e-6 * abs(terms).sum(2).max(1, keepdims=True)).all()
    assert (abs(by_center + terms.sum(0)) <= 2e-6 * abs(terms).sum(0).max(0)).all()


@pytest.mark.parametrize("shift", [0, 20])
@pytest.mark.parametrize("kind", ["huge", "not finite", "infinite weight"])
def test_what_is_not_finite_stays_where_it_arises(kind, shift):
    _, centers, weights = arguments = drawn(kind)
    centers[:, ::2] += shift  # two clusters
    weights /= 1000
    with nk.settings(engine="numpy"):
        expected = distances(*arguments)
    for found, wanted in zip(distances(*arguments), expected):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["close", "clusters"])
def test_an_examples_bits_do_not_depend_on_the_others(kind):
    x, centers, weights = drawn(kind)
    before = distances(x, centers, weights)
    x[1::2] = np.nan
    for found, wanted in zip(distances(x, centers, weights)[:2], before):
        np.testing.assert_array_equal(found[::2], wanted[::2])


def test_few_examples_keep_to_differences():
    x, centers, weights = drawn("plain")
    assert not any(
        "rarely" in k.work for k in distances.explain(x[:8], centers, weights[:8]).kernels
    )
