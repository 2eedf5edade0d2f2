"""A thread takes its rows through a whole chain of kernels."""

from dataclasses import replace

import numpy as np
import pytest
from generated_networks import towers
from generated_programs import Generator, generated
from plans import planned, tensor
from small_limits import shrink_limits

import netkiln as nk
from netkiln.engines.native.compiler import plan
from netkiln.engines.native.kernels import APART, Branch, Bucket, Gate, ParallelFor, kernels, nests
from netkiln.engines.native.runner import bucket_of
from netkiln.engines.native.target import TARGETS
from netkiln.tensor.trace import tracing

ops = nk.ops


def chains(items):
    return [x for x in nests(items) if isinstance(x, ParallelFor)]


def products(items):
    return [x for x in kernels(items) if x.reduction and x.reduction.term.detail == "multiply"]


@tracing()
def trained(batch, width=64, between=lambda h: h):
    h = x = tensor(N=1, C=width)
    weights = [tensor(C=width, K=width) for _ in range(3)]
    for w in weights:
        h = between(ops.tanh(ops.dot(h, w, "C")).rename(K="C"))
    loss = ops.logsumexp(h, "C").mean()
    updates = [w - g for w, g in zip(weights, nk.grad(loss, weights))]
    return planned([loss], [x], weights, updates, [ops.isfinite(loss)], batch=batch).items


@pytest.mark.parametrize(("batch", "blocks"), [(128, 2), (300, 2), (1024, 4)])
def test_threads_meet_only_to_add_up_the_gradients(batch, blocks):
    items = trained(batch)
    (chain,) = chains(items)
    assert chain.batch == blocks and len(products([chain])) == len(products(items)) == 8


def test_the_check_still_comes_before_any_update():
    items = trained(256)
    gate = next(number for number, item in enumerate(items) if isinstance(item, Gate))
    assert chains(items[:gate])
    assert not any(buffer.home == "state" for item in items[:gate] for buffer in item.writes)


def test_a_chain_ends_where_examples_mix():
    assert len(chains(trained(512, between=lambda h: h - h.mean("N")))) > 1


@pytest.mark.parametrize(("batch", "width"), [(32, 64), (256, 2), (256, 1024)])
def test_few_rows_little_work_and_large_weights_are_not_chained(batch, width):
    assert not products(chains(trained(batch, width)))


def test_chains_form_inside_loops_too(monkeypatch):
    shrink_limits(monkeypatch)
    cases = map(towers, range(0, 12, 3))
    plans = (plan(x, TARGETS["avx2"], Bucket(bucket_of(sizes))) for x, _, _, sizes in cases)
    assert any(chains(x.body) for one in plans for x in one.items if isinstance(x, Branch))


def test_a_chained_step_has_the_same_bits_at_any_thread_count():
    random, found = np.random.default_rng(0), []
    x, y = random.standard_normal((1001, 20), "float32"), random.integers(3, size=1001)
    for engine, threads in [("numpy", 1), *(("native", count) for count in (1, 2, 3, 16))]:
        with nk.settings(engine=engine, threads=threads):
            layers = nk.Dense(70, activation="tanh"), nk.Dense(50, activation="tanh"), nk.Dense(3)
            model = nk.Sequential(nk.Input(C=20), *layers, seed=0)
            trainer = nk.Trainer(model, "cross_entropy", nk.optim.sgd(1.0))
            trainer.step(x, y)
            found.append(np.concatenate([w.ravel() for w in model.weights.values()]))
    assert "over rows" in str(trainer.explain(x, y))
    np.testing.assert_allclose(found[1], found[0], rtol=0, atol=1e-6)
    assert all(np.array_equal(other, found[1]) for other in found[2:])


@pytest.mark.parametrize("name", TARGETS)
def test_totals_that_are_kept_apart_are_not_summed_by_blocks(name, monkeypatch):
    """Here a chain runs along the channels of a convolution that takes Winograd's method."""
    shrink_limits(monkeypatch)
    program, _, _, sizes = generated(11, [Generator.image_block, Generator.keep])
    target = replace(TARGETS[name], panel_bytes=16_384)
    found = kernels(plan(program, target, Bucket(bucket_of(sizes))).items)
    apart = [x for x in found if x.reduction and APART in x.reduction.axes]
    assert apart and all(any(y.op == "reduced" and y.indices for y in x.expressions) for x in apart)
