"""State, checks, randomness and threads in compiled steps."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tensor_oracles import close, compiled, run

import netkiln as nk
from netkiln import ops


def test_reads_and_writes_keep_program_order():
    a, b = nk.Weight(2.0), nk.Weight(5.0)

    @nk.compile()
    def step():
        before, loss = a.value, a * a
        a.assign(b)
        b.assign(before)
        return before, a + 0, nk.grad(loss, a), nk.grad(loss + 3 * a, a)

    close(step(), [2, 5, 4, 7])
    close(step(), [5, 2, 10, 13])
    close([a.numpy(), b.numpy()], [2, 5])


def test_a_failed_check_writes_nothing_and_only_if_gates_both():
    early, late = nk.Weight(0.0), nk.Weight(0.0)

    @nk.compile(x="C", active="")
    def step(x, active):
        early.assign(early + 1)
        with ops.only_if(active):
            ops.check(x > 0, "Got {x}.", x=x)
            late.assign(late + x.sum())

    step([1, 2], True)
    step([1, -2], False)
    with pytest.raises(nk.DataError, match="Got -3"):
        step([1, -3], True)
    close([early.numpy(), late.numpy()], [2, 3])


def test_new_values_and_sizes_need_no_new_trace():
    weight, traces = nk.Weight(1.0), []
    step = compiled(lambda x: traces.append(x) or (x * weight).sum(), "N T?")
    for size in (1, 2, 3):
        weight.assign(size)
        assert step(np.ones((size, 4 - size))) == size * size * (4 - size)
    assert len(traces) == 1


def test_arrays_as_users_hold_them():
    a = np.arange(12, dtype="float32").reshape(3, 4)
    step = compiled(lambda x: ops.dot(x, ops.constant([1.0, 10], "C"), "C"), "N C")
    close(step(a[::-1, ::2]), [108, 64, 20])
    close(step(np.asfortranarray(a[:, :2])), [10, 54, 98])
    close(step(np.broadcast_to(a[1, :2], (3, 2))), [54, 54, 54])


def noise(seed):
    @nk.compile(seed=seed)
    def step():
        logits = ops.log(ops.constant([0.1, 0.2, 0.7], "C")).expand(K=20_000)
        draws = ops.uniform(K=20_000), ops.uniform(K=20_000), ops.normal(K=20_000)
        return *draws, ops.categorical(logits)

    return step


def test_draws_repeat_for_a_seed_and_are_fresh_otherwise():
    step = noise(1)
    first, second = step(), step()
    assert np.array_equal(first, noise(1)())
    series = [*first[:3], *second[:3], *noise(2)()[:3], np.roll(first[0], 1)]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.03


def test_draws_have_their_distributions():
    uniform, _, normal, classes = noise(0)()
    assert uniform.min() > 0 and uniform.max() < 1
    close(np.histogram(uniform, 10, (0, 1))[0] / len(uniform), [0.1] * 10, 0.008)
    close([(normal**power).mean() for power in (1, 2, 3, 4)], [0, 1, 0, 3], 0.06)
    close(np.bincount(classes) / len(classes), [0.1, 0.2, 0.7], 0.01)


def test_threads_trace_at_the_same_time():
    together = threading.Barrier(3, timeout=60)

    def work(number):
        weight = nk.Weight(float(number))

        def function(x):
            together.wait()
            weight.assign(weight + x.sum())
            together.wait()

        run(function, x=("N T?", [[1.0], [2.0, 3.0]]))
        return weight.numpy()

    with ThreadPoolExecutor(3) as pool:
        close(list(pool.map(work, range(3))), [6, 7, 8])


def test_threads_that_share_a_step_lose_no_write():
    count = nk.Weight(0.0)
    step = compiled(lambda: count.assign(count + 1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: step(), range(200)))
    assert count.numpy() == 200
