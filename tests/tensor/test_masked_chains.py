"""Random chains of masked operations give each row what PyTorch gives it alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensor_oracles import close, compiled, padded

import netkiln as nk
from netkiln import ops
from netkiln.jit.traced import WithMask

C = 2
LINKS = []


def link(function):
    """A link draws its settings, and gives (on a batch, on one row), each taking x and weights."""
    LINKS.append(function)
    return function


def pick(random, *options):
    return options[random.integers(len(options))]


def slide(random):
    taps, stride, dilation = pick(random, 1, 2, 3, 4), pick(random, 1, 2, 3), pick(random, 1, 1, 2)
    padding = pick(random, "valid", "same", "same", "causal", [(1, 2)])
    return taps, {"stride": stride, "dilation": dilation, "padding": padding}


def margins(length, taps, stride, dilation, padding):
    span = (taps - 1) * dilation + 1
    if padding == "same":
        needed = max((-(-length // stride) - 1) * stride + span - length, 0)
        return span, needed // 2, needed - needed // 2
    return span, *{"valid": (0, 0), "causal": (span - 1, 0)}.get(str(padding), padding[0])


def unfolded(x, taps, settings, fill):
    span, before, after = margins(len(x), taps, **settings)
    x = F.pad(x, (0, 0, before, after), value=fill)
    if len(x) < span:
        return x[:0, :, None].expand(0, C, taps)
    return x.unfold(0, span, settings["stride"])[..., :: settings["dilation"]]


def dense(x, w):
    return ops.dot(x, w, "C").rename(K="C")


@link
def convolution(random):
    taps, settings = slide(random)
    kernel = random.normal(size=taps)

    def batch(x, w):
        weights = ops.constant(kernel, "KT", "float64") * w
        return ops.dot(ops.windows(x, {"T": taps}, **settings), weights, "KT C").rename(K="C")

    return batch, lambda x, w: unfolded(x, taps, settings, 0) @ torch.tensor(kernel) @ w


@link
def max_pool(random):
    taps, settings = slide(random)
    return (
        lambda x, w: ops.windows(x, {"T": taps}, fill=-3, **settings).max("KT"),
        lambda x, w: unfolded(x, taps, settings, -3).max(2).values,
    )


@link
def transposed_convolution(random):
    taps, settings = slide(random)
    kernel, stride = random.normal(size=taps), settings["stride"]

    def alone(x, w):
        span, before, after = margins(len(x) * stride, taps, **settings)
        length = (len(x) - 1) * stride + span - before - after
        length = len(x) * stride if settings["padding"] in ("same", "causal") else length
        weights = torch.tensor(kernel) * w[..., None]
        full = F.conv_transpose1d(x.T, weights, None, stride, dilation=settings["dilation"]).T
        return F.pad(full, (0, 0, 0, stride))[before : before + max(length, 0)]

    def batch(x, w):
        return ops.overlap_add(dense(x, w * ops.constant(kernel, "KT", "float64")), "T", **settings)

    return batch, alone


@link
def cut(random):
    start, stop = (pick(random, None, None, 0, 1, 3, -1, -2, -5) for _ in range(2))
    step = pick(random, 1, 1, 2, -1, -2)
    return (
        lambda x, w: ops.slice(x, "T", start, stop, step),
        lambda x, w: x[list(range(len(x)))[start:stop:step]],
    )


@link
def mirror(random):
    return lambda x, w: x * ops.tanh(ops.flip(x, "T")), lambda x, w: x * x.flip(0).tanh()


@link
def pad(random):
    before, after = pick(random, 0, 1, 2), pick(random, 0, 1, 2)
    return (
        lambda x, w: ops.pad(x, "T", before, after, 0.5),
        lambda x, w: F.pad(x, (0, 0, before, after), value=0.5),
    )


@link
def shift_and_add(random):
    def batch(x, w):
        return x + ops.concat([ops.slice(x, "T", -1), ops.slice(dense(x, w), "T", None, -1)], "T")

    return batch, lambda x, w: x + torch.cat([x[-1:], (x @ w)[:-1]])


@link
def join(random):
    return (
        lambda x, w: ops.concat([ops.slice(x, "T", step=2), ops.sin(x)], "T"),
        lambda x, w: torch.cat([x[::2], x.sin()]),
    )


@link
def singular_at_zero(random):
    return (
        lambda x, w: ops.log(abs(dense(x + 0.3, w))) / ops.sqrt(1 + (w * x).sum("K") ** 2),
        lambda x, w: ((x + 0.3) @ w).abs().log() / (1 + (w.sum(1) * x) ** 2).sqrt(),
    )


@link
def statistics(random):
    def batch(x, w):
        spread = x.max("T") - x.min("T") + ops.logsumexp(x, "T")
        return ops.sin(x - x.mean("T") + spread / x.count("T")) + ops.positions(x, "T")

    def alone(x, w):
        spread = x.max(0).values - x.min(0).values + x.logsumexp(0)
        return (x - x.mean(0) + spread / len(x)).sin() + torch.arange(len(x))[:, None]

    return batch, alone


@link
def look_up(random):
    def batch(x, w):
        best = ops.take(x, (x.sum("C") + ops.positions(x, "T") * 0.001).argmax("T"), "T")
        return x * ops.tanh(ops.take(x, x.count("T") - 1, "T")) - best

    def alone(x, w):
        best = x[(x.sum(1) + torch.arange(len(x)) * 0.001).argmax()]
        return x * x[-1].tanh() - best

    return batch, alone


@link
def causal_attention(random):
    def batch(x, w):
        keys = x.rename(T="S")
        allowed = ops.positions(x, "T") >= ops.positions(keys, "S")
        scores = ops.where(allowed, ops.dot(dense(x, w), keys, "C"), -np.inf)
        return x + ops.dot(ops.softmax(scores, "S"), keys, "S")

    def alone(x, w):
        return x + F.scaled_dot_product_attention(x @ w, x, x, is_causal=True, scale=1)

    return batch, alone


@link
def recurrence(random):
    reverse = pick(random, False, True)

    def batch(x, w):
        def cell(h, step):
            h = ops.tanh(step + dense(h, w))
            return h, h

        first = w.sum("K")
        last, states = ops.scan(cell, first, x, reverse=reverse)
        return states + last

    def alone(x, w):
        h, states = w.sum(1), []
        for step in x.flip(0) if reverse else x:
            h = (step + h @ w).tanh()
            states.append(h)
        return torch.stack(states[::-1] if reverse else states) + h

    return batch, alone


@link
def fold(random):
    def batch(x, w):
        frames = ops.recompute(lambda y: ops.softmax(dense(y, w)))(x.merge(N="N T"))
        return x + frames.split("N", N=None, T=x.extents["T"])

    return batch, lambda x, w: x + (x @ w).softmax(1)


def check_chain(seed, first, side):
    random = np.random.default_rng(seed)
    chain = [make(random) for make in (first, pick(random, *LINKS), pick(random, *LINKS))]
    random.shuffle(chain)

    def on_batch(x, w):
        y = x
        for batch, _ in chain:
            y = batch(y, w)
        return WithMask(y.transpose("N", "T", "C")), nk.grad(ops.sin(y).sum(), [x, w])

    step = compiled(on_batch, pick(random, "N T? C", "N T? C", "N T C"), "C K")
    for length, lengths in ((9, [9, 0, 1, 4, 7, 2]), (2, [1, 0, 1, 1, 0, 1])):
        if length == 2 and "T" not in step.arguments[0].variable:
            break
        rows, w = [random.normal(size=(n, C)) for n in lengths], random.normal(size=(C, C))
        x = padded(rows, length, side, pick(random, np.nan, np.inf), seed)
        y, (dx, dw) = step(x, w)

        weights = torch.tensor(w, requires_grad=True)
        weights.grad = torch.zeros_like(weights)
        for number, (row, found) in enumerate(zip(rows, y.rows())):
            expected = source = torch.tensor(row, requires_grad=True)
            for _, alone in chain:
                expected = alone(expected, weights) if len(expected) else expected
            expected.sin().sum().backward()
            close(found, expected.detach(), 1e-8)
            close(y.values[number].sum(), found.sum())
            close(dx[number][x.valid[number]], source.grad, 1e-7)
        close(dx[~x.valid], np.zeros_like(dx[~x.valid]))
        close(dw, weights.grad, 1e-7)


@pytest.mark.parametrize("side", ["right", "holes"])
@pytest.mark.parametrize("first", LINKS, ids=lambda make: make.__name__)
def test_each_row_gets_what_it_gets_alone(first, side):
    check_chain(2 * LINKS.index(first) + (side == "holes"), first, side)
