"""Padding never changes a result: random stacks of layers against each sequence alone."""

from dataclasses import dataclass

import numpy as np
import pytest
from comparisons import randomize

import netkiln as nk
from netkiln import ops
from netkiln.jit.traced import WithMask

WIDTH, ROOM, LENGTHS = 4, 13, (13, 10, 6, 2, 1, 0)


@dataclass(frozen=True)
class Contrast(nk.Layer):
    """A user's layer with no word on masks, and a logarithm that is infinite on zeros."""

    def forward(self, scope, x):
        gain = scope.weight("gain", 1, C=x.size("C"))
        energy = ops.log((x * x).sum("C"))
        return gain * (x - 0.5 * x.mean("T")) + 0.1 * energy * ops.positions(x, "T") / x.count("T")


@dataclass(frozen=True)
class Minimal(nk.Recurrent):
    def initial(self, scope):
        return scope.weight("start", C=self.units)

    def step(self, scope, state, x):
        keep = scope.layer("gate", nk.Dense(self.units, activation="sigmoid"))(
            ops.concat([x, state])
        )
        state = keep * state + (1 - keep) * x
        return state, state


BODIES = [
    lambda: nk.Conv(WIDTH, 3, stride=2),
    lambda: nk.Conv(WIDTH, 4, stride=2, padding="same", activation="tanh"),
    lambda: nk.Conv(WIDTH, 2, dilation=2, padding="causal"),
    lambda: nk.DepthwiseConv(3, padding="same"),
    lambda: nk.ConvTranspose(WIDTH, 3, stride=2),
    lambda: nk.MaxPool(2),
    lambda: nk.MeanPool(3, stride=2, padding="same"),
    lambda: nk.RNN(WIDTH),
    lambda: nk.LSTM(WIDTH, peephole=True),
    lambda: nk.GRU(WIDTH, reset_after=False, reverse=True),
    lambda: nk.Bidirectional(nk.LSTM(WIDTH // 2)),
    lambda: nk.Bidirectional(Minimal(WIDTH), merge="mean"),
    lambda: nk.Attention(2),
    lambda: nk.Attention(1, causal=True, rotary=True),
    lambda: nk.TransformerBlock(2, 5, causal=True),
    lambda: nk.LearnedPositions(128),
    nk.SinusoidalPositions,
    nk.ReverseTime,
    nk.LayerNorm,
    lambda: nk.GroupNorm(2),
    lambda: nk.Euclidean(WIDTH),
    lambda: nk.Softmax("T"),
    Contrast,
]
HEADS = [
    lambda: nk.Dense(2),
    nk.LastStep,
    lambda: nk.Bidirectional(nk.GRU(2), last=True),
    nk.GlobalMeanPool,
    nk.GlobalMaxPool,
]
DEPTH = 3
STACKS_A_ROUND = -(-len(BODIES) // DEPTH)


def stack(number):
    """Each round of stacks deals out a new shuffle of all the layers."""
    deal, place = divmod(number, STACKS_A_ROUND)
    order = np.resize(np.random.default_rng(deal).permutation(len(BODIES)), DEPTH * STACKS_A_ROUND)
    bodies = [BODIES[index]() for index in order[DEPTH * place : DEPTH * (place + 1)]]
    return [*bodies, HEADS[number % len(HEADS)]()]


def layouts(rng):
    right = np.arange(ROOM) < np.array(LENGTHS)[:, None]
    return {"right": right, "left": right[:, ::-1], "anywhere": rng.permuted(right, axis=1)}


def check(number, engine, sides):
    rng, layers = np.random.default_rng(number), stack(number)
    model = nk.Sequential(nk.Input(T=None, C=WIDTH), *layers, seed=number, dtype="float64")
    weights = list(randomize(model, rng).variables.values())

    @nk.compile(x="N T? C")
    def step(x):
        y = model(x)
        return WithMask(y), nk.grad(ops.sin(y).sum(), [x, *weights])

    sequences = [rng.normal(size=(length, WIDTH)) for length in LENGTHS]
    with nk.settings(engine="numpy"):
        alone = [_alone(step, x) for x in sequences]
    assert alone[0], f"{layers} leave nothing of the longest sequence"

    for side in sides:
        valid, batch = layouts(rng)[side], np.full((len(LENGTHS), ROOM, WIDTH), np.nan)
        batch[valid] = np.concatenate(sequences)
        with nk.settings(engine=engine):
            y, (of_x, *of_weights) = step(nk.Masked(batch, valid))
        what = f"{layers}, padded {side}"
        assert not of_x[~valid].any(), what
        for row, (output, expected) in enumerate(zip(y.rows(), alone, strict=True)):
            if expected:
                _assert_close(output, expected[0].values[0], what)
                _assert_close(of_x[row, valid[row]], expected[1][0][0], what)
            else:
                assert not y.values[row].any() and not of_x[row].any(), what
        for index, gradient in enumerate(of_weights, 1):
            _assert_close(gradient, sum(x[1][index] for x in alone if x), what)


def _alone(step, x):
    """None for a sequence that is empty, or shorter than a window."""
    try:
        return step(x[None])
    except nk.ShapeError:
        return None


def _assert_close(actual, expected, what):
    """Some gradients, such as that of a bias before a softmax over T, are zero but for rounding."""
    np.testing.assert_allclose(actual, expected, 1e-8, 1e-10, False, what, strict=True)


@pytest.mark.parametrize("number", range(STACKS_A_ROUND))
def test_in_compiled_code(number):
    check(number, nk.config.current().engine, ["right", "left"])


@pytest.mark.parametrize("number", range(STACKS_A_ROUND, 4 * STACKS_A_ROUND))
def test_on_the_reference_engine(number):
    check(number, "numpy", ["right", "left", "anywhere"])
