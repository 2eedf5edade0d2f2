"""Tensor operations against NumPy and PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensor_oracles import close, compiled, draws, run

from netkiln import ops


def agree(cases, tolerance=1e-9, **arguments):
    """`cases` pairs a function on tensors with its expected array. One program runs them all."""
    axes, arrays = zip(*arguments.values())
    found = compiled(lambda *tensors: [function(*tensors) for function, _ in cases], *axes)(*arrays)
    for actual, (_, expected) in zip(found, cases, strict=True):
        close(actual, np.asarray(expected), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_functions(dtype, tolerance):
    x = (draws(3, 7) * 3).astype(dtype)
    t = torch.tensor(x, dtype=torch.float64)
    names = "exp expm1 sin cos tanh sigmoid erf relu sign floor round"
    cases = [(getattr(ops, name), getattr(torch, name)(t)) for name in names.split()]
    for name in ("log", "log1p", "sqrt"):
        cases.append((lambda x, f=name: getattr(ops, f)(abs(x)), getattr(torch, name)(t.abs())))
    for name in ("softmax", "log_softmax", "logsumexp"):
        cases.append((lambda x, f=name: getattr(ops, f)(x * 64), getattr(torch, name)(t * 64, 1)))
    cases += [
        (lambda x: ops.softplus(x * 64), np.logaddexp(t.numpy() * 64, 0)),
        (lambda x: ops.clip(x, -1, 2), t.clip(-1, 2)),
        (lambda x: ops.isnan(ops.log(x)), x < 0),
        (lambda x: ops.isfinite(1 / ops.relu(x)), x > 0),
        (lambda x: x**3 + x**-2 + abs(x) ** 1.5 + 2**x, t**3 + t**-2 + t.abs() ** 1.5 + 2**t),
        (lambda x: x % 2 + x // 2, t % 2 + t // 2),
    ]
    agree(cases, tolerance, x=("N C", x))


def test_operators_broadcast_by_name():
    a, b = draws(2, 3), draws(4, 3)
    left, right = a[:, :, None], b.T[None]
    cases = [
        (lambda a, b: a - b, left - right),
        (lambda a, b: b / a, (right / left).transpose(2, 1, 0)),
        (lambda a, b: (a > b) ^ (a <= 0), (left > right) ^ (left <= 0)),
        (
            lambda a, b: ops.where(a < b, a, ops.maximum(b, 0)),
            np.where(left < right, left, right.clip(0)),
        ),
        (lambda a, b: ops.dot(a, b, "C"), a @ b.T),
        (lambda a, b: ops.dot(a, b, ""), left * right),
        (lambda a, b: ops.dot(a, a, "C"), (a * a).sum(1)),
    ]
    agree(cases, a=("N C", a), b=("K C", b))


def test_integers_and_promotion():
    i, x = np.array([-7, 0, 5], "int32"), np.array([1, 2, 250], "uint8")

    def function(i, x):
        return i // 2, i % 3, i / 2, i << 2, i >> 1, ~i, x.sum(), x * 0.5, x + 300, (i > 0).sum()

    found = run(function, i=("C", i), x=("C", x))
    expected = i // 2, i % 3, i / 2, i << 2, i >> 1, ~i, 253, x / 2, [301, 302, 550], 1
    for actual, wanted in zip(found, expected, strict=True):
        close(actual, wanted)
    assert [found[index].dtype for index in (0, 2, 6, 7)] == [
        "int32",
        "float32",
        "int64",
        "float32",
    ]


def test_reductions_and_changes_of_axes():
    x = draws(2, 3, 4)
    cases = [
        (lambda x: x.sum("N", "C"), x.sum((0, 2))),
        (lambda x: x.mean("T"), x.mean(1)),
        (lambda x: x.max() - x.min("T C"), x.max() - x.min((1, 2))),
        (lambda x: x.argmax("T"), x.argmax(1)),
        (lambda x: (x > 0).any("T") & ~(x > 0).all("T"), (x > 0).any(1) & ~(x > 0).all(1)),
        (lambda x: x.count("N", "T"), 6),
        (lambda x: x.transpose("C", ...), x.transpose(2, 0, 1)),
        (lambda x: x.merge(K="C T"), x.transpose(0, 2, 1).reshape(2, 12)),
        (lambda x: x.split("C", A=2, B=None), x.reshape(2, 3, 2, 2)),
        (lambda x: x.expand(K=1, L=2).squeeze("K"), np.stack([x, x], -1)),
        (
            lambda x: x.rename(T="S").sum("C") * ops.positions(x, "T"),
            x.sum(2)[..., None] * np.arange(3),
        ),
        (
            lambda x: ops.pad(x, "T", 1, 2, 7),
            np.pad(x, [(0, 0), (1, 2), (0, 0)], constant_values=7),
        ),
        (lambda x: ops.concat([x, -x.transpose("C", ...)], "T"), np.concatenate([x, -x], 1)),
        (lambda x: ops.take(x, ops.constant([[3, 0]], "A B"), "C"), x[..., [[3, 0]]]),
        (lambda x: ops.take(x, x.argmax("C"), "C"), x.max(2)),
        (lambda x: ops.one_hot(x.argmax("C"), 4), np.eye(4)[x.argmax(2)]),
    ]
    agree(cases, x=("N T? C", x))


def test_slices_of_a_variable_axis_are_those_of_python():
    x = np.arange(5.0)
    settings = itertools.product([None, 1, -2, 7, -7], [None, 3, -1, 7, -7], [1, -2])
    cases = [(lambda x, s=s: ops.slice(x, "T", *s), x[slice(*s)]) for s in settings]
    cases = [case for case in cases if case[1].size]
    cases.append((lambda x: ops.slice(x, "T", 2) - ops.slice(x, "T", None, -2), [2, 2, 2]))
    agree(cases, x=("T?", x))


@pytest.mark.parametrize(("stride", "dilation", "padding", "extra"), [(1, 1, 0, 0), (2, 2, 1, 1)])
def test_convolution_and_its_transpose(stride, dilation, padding, extra):
    x, kernel = draws(2, 3, 7, 6), draws(3, 3, 3, 2)
    settings = {"stride": stride, "dilation": dilation, "padding": padding}
    both = torch.tensor(x), torch.tensor(kernel)

    def convolution(x, kernel):
        patches = ops.windows(x, {"H": 3, "W": 2}, **settings)
        return ops.dot(patches, kernel, "C KH KW").transpose("N", "K", ...)

    def transposed(x, kernel):
        taps = ops.dot(x.rename(C="K"), kernel, "K")
        return ops.overlap_add(taps, "H W", extra=extra, **settings).transpose("N", "C", ...)

    cases = [
        (convolution, F.conv2d(*both, **settings)),
        (transposed, F.conv_transpose2d(*both, output_padding=extra, **settings)),
    ]
    agree(cases, x=("N C H? W", x), kernel=("K C KH KW", kernel))


def test_named_paddings():
    def taps(**settings):
        return lambda x: ops.windows(x, {"T": 3}, fill=-1, **settings)

    cases = [
        (taps(padding="same", stride=2), [[1, 2, 3], [3, 4, -1]]),
        (taps(padding="causal", stride=3), [[-1, -1, 1], [2, 3, 4]]),
        (taps(padding=[(1, 0)], stride=2), [[-1, 1, 2], [2, 3, 4]]),
    ]
    agree(cases, x=("T?", np.arange(1.0, 5)))
