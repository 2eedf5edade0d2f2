"""Independent kernels run side by side."""

import itertools

import pytest
from generated_networks import towers
from plans import extents, planned, tensor
from small_limits import shrink_limits

import netkiln as nk
from netkiln.engines.native.compiler import plan
from netkiln.engines.native.kernels import Bucket, Fork, kernels, nests
from netkiln.engines.native.runner import bucket_of
from netkiln.engines.native.target import TARGETS
from netkiln.tensor.trace import tracing


def forks(result):
    return [x for x in nests(result.items) if isinstance(x, Fork)]


@tracing()
def trained_twins(count, batch=128):
    x, loss = tensor(N=1, C=64), 0
    networks = [[tensor(C=64, K=64) for _ in range(3)] for _ in range(count)]
    for network in networks:
        h = x
        for w in network:
            h = nk.ops.tanh(nk.ops.dot(h, w, "C")).rename(K="C")
        loss = loss + h.sum()
    weights = [w for network in networks for w in network]
    updates = [w - g for w, g in zip(weights, nk.grad(loss, weights))]
    return planned([], [x], weights, updates, batch=batch)


def test_twin_networks_keep_their_weights_on_a_thread_each():
    result = trained_twins(2)
    (fork,) = forks(result)
    slots = [{b.slot // 3 for b in side.reads if b.home == "state"} for side in fork.body]
    assert sorted(slots, key=min) == [{0}, {1}]
    assert len(list(kernels(fork.body))) == len(list(kernels(result.items)))


def test_the_two_threads_write_to_different_memory():
    result = trained_twins(2)
    taken = extents(result.arena, {"N": 128})
    first, second = ([taken[b] for b in x.writes if b in taken] for x in forks(result)[0].body)
    assert max(x.stop for x in first) <= min(x.start for x in second)


@pytest.mark.parametrize(("count", "batch"), [(1, 128), (2, 1), (2, 2**15)])
def test_one_network_tiny_ones_and_large_ones_do_not_fork(count, batch):
    assert not forks(trained_twins(count, batch))


def test_neither_side_touches_what_the_other_writes(monkeypatch):
    shrink_limits(monkeypatch)
    found = []
    for seed in range(12):
        program, _, _, sizes = towers(seed)
        found += forks(plan(program, TARGETS["avx2"], Bucket(bucket_of(sizes))))
    assert len(found) >= 6
    for fork in found:
        for one, other in itertools.permutations(fork.body):
            assert set(one.writes).isdisjoint(other.reads + other.writes)
