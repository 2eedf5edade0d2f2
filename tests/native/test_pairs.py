"""Attention's scores, and other tables of all pairs, exist one block of rows at a time."""

import math

import numpy as np
import pytest
from generated_networks import attention
from plans import arena_bytes, planned, tensor
from small_limits import shrink_limits

import netkiln as nk
from netkiln.engines.native.compiler import plan
from netkiln.engines.native.kernels import Bucket, Loop, nests
from netkiln.engines.native.runner import bucket_of
from netkiln.engines.native.target import TARGETS
from netkiln.ir.sizes import evaluate, product
from netkiln.tensor.trace import tracing

ops = nk.ops


def loops(result):
    return [x for x in nests(result.items) if isinstance(x, Loop) and "block" in x.counter]


@tracing()
def own_attention(length, mask=None, hidden=-math.inf, returns_weights=False):
    q, k, v = (tensor(N=1, T=length, C=16) for _ in range(3))
    scores = ops.dot(q, k.rename(T="S"), "C") / 4
    if mask:
        steps = ops.positions(q, "T")
        scores = ops.where(mask(steps, steps.rename(T="S")), scores, hidden)
    weights = ops.softmax(scores, "S")
    loss = ops.tanh(ops.dot(weights, v.rename(T="S"), "S").mean("T")).sum()
    return planned([*nk.grad(loss, [q, k, v]), *[weights] * returns_weights], [q, k, v], batch=4)


def pairs_scored(loop):
    axes = next(x for x in loop.body if x.reduction).axes
    return sum(evaluate(product(axes.values()), {loop.counter: n}) for n in range(loop.count))


def test_a_users_attention_and_its_gradient_take_memory_in_proportion_to_the_length():
    short, long = own_attention(256), own_attention(2560)
    assert len(loops(long)) == 2 and arena_bytes(long) <= 12 * arena_bytes(short)


@pytest.mark.parametrize(
    ("mask", "hidden", "tiles"),
    [
        (lambda t, s: t >= s, -math.inf, 36),
        (lambda t, s: ~(s > t), -math.inf, 36),
        (lambda t, s: t + 1 >= s, -math.inf, 64),
        (lambda t, s: t <= s, -math.inf, 64),
        (lambda t, s: t >= s, -5.0, 64),
    ],
    ids=["causal", "negated", "one ahead", "reversed", "merely damped"],
)
def test_only_tiles_that_count_for_nothing_are_left_out(mask, hidden, tiles):
    found = loops(own_attention(512, mask, hidden))
    assert [pairs_scored(loop) for loop in found] == [tiles * 64 * 64] * 2


def test_a_table_that_is_small_or_is_a_result_is_made_once():
    assert not loops(own_attention(32)) and not loops(own_attention(512, returns_weights=True))


def test_uneven_blocks_need_a_large_table_or_a_causal_mask():
    assert not loops(own_attention(200)) and not loops(own_attention(40, lambda t, s: t >= s))
    assert loops(own_attention(1000)) and loops(own_attention(200, lambda t, s: t >= s))


def test_a_wide_layer_is_no_table():
    x, up, down = tensor(N=1, C=8), tensor(C=8, K=2048), tensor(K=2048, O=8)
    with tracing():
        y = ops.dot(ops.tanh(ops.dot(x, up, "C")), down, "K")
        assert not loops(planned([y], [x, up, down], batch=4096))


def test_most_generated_attention_is_blocked(monkeypatch):
    shrink_limits(monkeypatch)
    cases = map(attention, range(16))
    plans = (plan(x, TARGETS["avx2"], Bucket(bucket_of(sizes))) for x, _, _, sizes in cases)
    assert sum(bool(loops(x)) for x in plans) >= 8


def trainer(**options):
    model = nk.Sequential(nk.Input(T=None, C=32), nk.Attention(4, **options), seed=0)
    return nk.Trainer(model, "mse", nk.optim.sgd(1.0), seed=0)


def test_the_layer_trains_on_ten_times_the_length_in_twelve_times_the_workspace():
    causal, batches = trainer(causal=True), (np.ones((2, n, 32), "float32") for n in (64, 640))
    short, long = (causal.explain(x, x).workspace_bytes for x in batches)
    assert long <= 12 * short


def test_the_layer_agrees_with_numpy_under_padding_and_dropout():
    x = np.random.default_rng(0).standard_normal((2, 200, 32), "float32")
    given, found = nk.Masked(x, np.arange(200) < np.array([[200], [131]])), []
    for engine in ("numpy", "native"):
        with nk.settings(engine=engine):
            one = trainer(causal=True, rotary=True, dropout=0.2)
            one.step(given, x)
            found.append(dict(one.model.weights))
    assert "past" in str(one.explain(given, x))
    for name, expected in found[0].items():
        np.testing.assert_allclose(found[1][name], expected, rtol=0, atol=1e-6)
