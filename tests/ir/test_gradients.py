"""Every gradient rule against central differences in float64."""

import numpy as np
import pytest
from tensor_oracles import check_gradients, close, draws, padded, run

import netkiln as nk
from netkiln import ops
from netkiln.ir import primitives as p
from netkiln.ir.gradients import PARTIALS
from netkiln.tensor.core import elementwise

X, W = ("N T? C", draws(2, 4, 2)), ("C K", draws(2, 2) / 2)


def score(*tensors):
    """A scalar that treats every element differently."""
    total = 0
    for x in tensors:
        for number, axis in enumerate(x.axes):
            x = x * (1 + ops.positions(x, axis).astype("float64") / (number + 3))
        total = total + ops.sin(x).sum()
    return total


def dense(x, w):
    return ops.dot(x, w, "C").rename(K="C")


def test_every_elementwise_function():
    def function(a, b):
        results = [ops.where(a < b, a, b * b), a * a]
        for name, partials in PARTIALS.items():
            first = abs(a) if name in ("sqrt", "root", "log", "log1p", "power") else a
            if name != "where":
                results.append(elementwise(name, *(first, b)[: len(partials)]))
        return score(*results)

    check_gradients(function, a=("C", [-1.3, -0.4, 0.6, 1.7]), b=("C", [0.8, -0.9, 1.4, -1.1]))


def views(x, w):
    return score(x.transpose("C", ...).expand(K=3), x.merge(C="C T"), w.split("C", A=1, C=2) * x)


def cuts(x, w):
    gates = ops.slice(x, "C", 0, 1) * ops.slice(x, "C", 1, 2)
    joined = ops.concat([ops.slice(x, "T", -2, None, -2), x * 2], "T")
    return score(gates, ops.pad(joined, "T", 1, 2, 0.5), w)


def reductions(x, w):
    return score(x.sum("N"), x.max("T", "C"), x.min("T"), dense(x, w), ops.dot(x, x, "C"))


def windows(x, w):
    patches = ops.windows(x, {"T": 2, "C": 2}, stride=(2, 1), dilation=(2, 1), padding=1, fill=1)
    return score(patches, ops.overlap_add(x * w.rename(K="KT"), "T", stride=2))


def look_ups(x, w):
    repeated = ops.constant([1, 1, 0], "S")
    return score(ops.take(w, repeated, "C"), ops.take(x, x.argmax("T"), "T"))


def scan(x, w, reverse=False):
    def cell(carry, step):
        h, c, count = carry
        c = c * ops.sigmoid(dense(h, w)) + dense(step, w) / count
        return (ops.tanh(c) + w.sum("K"), c, count + 1), (h, step, w)

    (h, _, _), outputs = ops.scan(cell, (w.max("K"), 0.0, 1), x, reverse=reverse)
    return score(h, *outputs)


def reversed_scan(x, w):
    return scan(x, w, reverse=True)


def scan_whose_carries_swap(x, w):
    last, _ = ops.scan(lambda c, step: ((c[1], c[0] * step), None), (w.sum("K"), x.sum("T")), x)
    return score(last[0])


def nested_scan(x, w):
    def cell(h, step):
        last, parts = ops.scan(lambda a, b: (ops.tanh(a * b + w.sum("C")), a), h, step, "C")
        return last, parts

    return score(*ops.scan(cell, w.sum("C"), x))


def recomputed(x, w):
    inner = ops.recompute(lambda y: (ops.tanh(dense(y, w)), y, y.argmax("C")))
    outer = ops.recompute(lambda y: inner(y * y)[0] + inner(y)[1])
    return score(outer(x)) + ops.recompute(scan)(x, w)


def recomputed_in_a_scan(x, w):
    cell = ops.recompute(lambda h, step: (ops.tanh(dense(h + step, w)), h))
    return score(*ops.scan(cell, 0.0, x))


def gradient_in_a_scan(x, w):
    def cell(h, step):
        return h - 0.1 * nk.grad(ops.tanh(dense(h, w) - step).sum(), h), None

    return score(ops.scan(cell, x.mean("T"), x)[0])


FIRST = [views, cuts, reductions, windows, look_ups, scan, nested_scan, recomputed_in_a_scan]


@pytest.mark.parametrize(
    "function", [*FIRST, reversed_scan, scan_whose_carries_swap, recomputed, gradient_in_a_scan]
)
def test_first_derivatives(function):
    check_gradients(function, x=X, w=W)


@pytest.mark.parametrize("function", FIRST)
def test_second_derivatives(function):
    check_gradients(lambda x, w: score(*nk.grad(function(x, w) / 8, [x, w])), x=X, w=W)


def test_second_derivatives_do_not_see_the_padding():
    rows = [draws(length, 2) for length in (3, 1, 0)]

    @nk.compile(x=X[0], w=W[0])
    def step(x, w):
        _, states = ops.scan(lambda h, s: (ops.tanh(dense(h + s, w)),) * 2, 0.0, x)
        loss = ops.log(abs(states * w.sum("K"))).mean("T").sum()
        return nk.grad((nk.grad(loss, x) ** 2).sum(), w)

    close(step(padded(rows, 4, "holes"), W[1]), sum(step(row[None], W[1]) for row in rows[:2]))


def test_casts_stops_ties_and_kinks():
    def function(x):
        values = [
            (x.astype("float32") * 3).sum(),
            (x * ops.stop_gradient(x) + x.astype("int32")).sum(),
            ops.maximum(x, 2).sum(),
            x.max(),
            ops.relu(x).sum(),
            (x ** ops.full_like(x, 0) + ops.full_like(x, 0) ** (x + 1)).sum(),
        ]
        return [nk.grad(value, x) for value in values]

    expected = [[3, 3, 3], [0, 2, 2], [0, 0.5, 0.5], [0, 1, 0], [0, 1, 1], [0, 0, 0]]
    close(run(function, x=("C", np.array([0.0, 2, 2]))), expected)


def test_a_gradient_at_a_view_or_a_constant_that_a_cell_reads():
    def function(x):
        view, constant = x.sum("T").expand(K=2), ops.constant([1, 2], "K", "float64")
        total, _ = ops.scan(lambda h, step: (h + step * view * constant, None), 0.0, x)
        return nk.grad(total.sum(), [view, constant])

    close(run(function, x=("T", np.array([1.0, 2]))), [[3, 6], [9, 9]])


def test_the_gradient_of_a_look_up_scatters():
    def function(x):
        gradient = nk.grad(ops.take(x, ops.constant([2, 0, 2], "K"), "C").sum(), x)
        assert isinstance(gradient.node.op, p.Scatter)
        return gradient

    close(run(function, x=("C", np.zeros(3))), [1, 0, 2])
