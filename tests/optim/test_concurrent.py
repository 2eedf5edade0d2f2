import copy
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from comparisons import assert_close, assert_same_weights

import netkiln as nk
from netkiln import engines, optim
from netkiln.optim import Optimizer, Plugin
from netkiln.tensor.variables import Variable

THREADS = 8


def on_threads(work, count):
    """The results of `count` calls on each of eight threads that start together."""
    start, engine = threading.Barrier(THREADS), nk.config.current().engine

    def run(thread):
        start.wait()
        with nk.settings(engine=engine):
            return [work(thread) for _ in range(count)]

    with ThreadPoolExecutor(THREADS) as pool:
        return [x for results in pool.map(run, range(THREADS)) for x in results]


def arrays(updater):
    return {key: variable.numpy() for key, variable in updater.state.items()}


def test_eighty_thousand_unit_updates_all_count():
    weight = nk.Weight(np.zeros(2000), "C", name="w")
    updater = Optimizer().bind(weight, concurrent=True)
    step = nk.compile()(lambda: updater.minimize(weight.sum()))
    on_threads(lambda _: step(), 10_000)
    assert set(weight.numpy()) == {-80_000}
    assert updater.state["w:step"].numpy() == 80_000


@pytest.mark.parametrize("concurrent", [True, False])
def test_gradients_from_outside_all_count(concurrent):
    weights = {name: nk.Weight(np.zeros(20_000), "C") for name in "ab"}
    updater, ones = Optimizer().bind(weights, concurrent=concurrent), np.ones(20_000, "float32")
    on_threads(lambda thread: updater.apply(dict.fromkeys("ab"[: 1 + thread % 2], ones)), 500)
    assert [set(x.numpy()) for x in weights.values()] == [{-4000}, {-2000}]


class Tally(Plugin):
    """The n-th update moves by n * n, but only if the slot and the step count are in step."""

    def delta(self, delta, update):
        seen = update.slot("seen")
        return seen.set(seen + delta) * update.step


@pytest.mark.parametrize(("engine", "count"), [("native", 2000), ("numpy", 50)])
def test_a_weight_its_slots_and_its_step_count_change_together(engine, count):
    weight = nk.Weight(np.zeros(3000), "C", dtype="float64")
    updater = Optimizer(Tally()).bind(weight, concurrent=True)
    step = nk.compile()(lambda: updater.minimize(weight.sum()))
    with nk.settings(engine=engine):
        on_threads(lambda _: step(), count)
    assert set(weight.numpy()) == {-sum(n * n for n in range(1, THREADS * count + 1))}


def test_updaters_of_one_weight_share_its_lock():
    weight = nk.Weight(np.zeros(20_000), "C")
    updaters = [Optimizer().bind(weight, concurrent=True) for _ in range(2)]
    steps = [nk.compile()(lambda x=x: x.minimize(weight.sum())) for x in updaters]
    on_threads(lambda thread: steps[thread % 2](), 1000)
    assert set(weight.numpy()) == {-8000}


def test_other_state_of_a_concurrent_step_changes_in_one_piece():
    weight, other = nk.Weight(0.0), nk.Weight(np.zeros(20_000), "C")
    count, total = Variable(0, dtype="int64"), Variable(np.zeros(20_000), "C", dtype="float64")
    updater = Optimizer(optim.Exponential(1.0)).bind(weight, concurrent=True)

    @nk.compile()
    def step():
        updater.minimize(weight.value)
        total.set(total + count.set(count + 1))
        other.set(other + 1)

    on_threads(lambda _: step(), 1000)
    assert (weight.numpy(), count.numpy(), updater.state[":count"].numpy()) == (-8000, 8000, 8000)
    assert set(total.numpy()) == {8000 * 8001 / 2}
    assert set(other.numpy()) == {8000}


def test_calls_overlap_and_each_draws_its_own_numbers(monkeypatch):
    def drawing(concurrent):
        weight = nk.Weight(0.0)
        updater = Optimizer().bind(weight, concurrent=concurrent)
        return nk.compile(seed=3)(lambda: (updater.minimize(weight.value), nk.ops.uniform())[1])

    plain = drawing(False)
    expected = [plain() for _ in range(THREADS * 20)]
    together, prepare = threading.Barrier(THREADS, timeout=30), engines.prepare

    def meeting(*arguments):
        runner = prepare(*arguments)
        return lambda arrays: (together.wait(), runner(arrays))[1]

    monkeypatch.setattr(engines, "prepare", meeting)
    step = drawing(True)
    assert sorted(on_threads(lambda _: step(), 20)) == sorted(expected)
    assert step.calls == THREADS * 20


def test_a_step_with_a_plain_updater_too_still_loses_nothing():
    weights = [nk.Weight(np.zeros(3000), "C", dtype="float64") for _ in range(2)]
    updaters = [Optimizer(Tally()).bind(x, concurrent=x is weights[0]) for x in weights]

    @nk.compile()
    def step():
        for weight, updater in zip(weights, updaters):
            updater.minimize(weight.sum())

    on_threads(lambda _: step(), 500)
    assert [set(x.numpy()) for x in weights] == [{-sum(n * n for n in range(1, 4001))}] * 2


@pytest.mark.parametrize(
    "optimizer",
    [
        Optimizer(
            optim.SkipNonFinite(),
            optim.ClipGlobalNorm(0.5),
            optim.adamw(0.01, schedule=optim.Cosine(8)),
            optim.Average(0.9),
        ),
        Optimizer(optim.Accumulate(2), optim.lars(0.1, trust=0.1)),
    ],
)
def test_one_thread_gets_the_bits_of_a_plain_updater(rng, optimizer):
    x, y = rng.normal(size=(24, 5)).astype("float32"), rng.integers(3, size=24)

    def run(concurrent):
        layers = nk.Dense(40), nk.BatchNorm(), nk.ReLU(), nk.Dropout(0.3), nk.Dense(3)
        model = nk.Sequential(nk.Input(C=5), *layers, seed=0)
        target, updater = model.copy(), optimizer.bind(model, concurrent=concurrent)

        @nk.compile(x="N C", y="N", seed=1)
        def step(x, y):
            updater.minimize(nk.losses.cross_entropy(model(x, training=True), y))
            target.move_toward(model, 0.25)
            return model(x).sum()

        step(x, y)
        with pytest.raises(nk.Error, match=r"0\.\.2"):
            step(x, y + 1)
        after = [step(x, y) for _ in range(5)]
        return dict(model.weights), arrays(updater), dict(target.weights), {"after": after}

    for concurrent, plain in zip(run(True), run(False)):
        assert_same_weights(concurrent, plain)


def test_threads_train_a_model_together(rng):
    x, truth = rng.normal(size=(64, 4)), rng.normal(size=(4, 2))
    model = nk.Sequential(nk.Input(C=4), nk.Dense(2), seed=0)
    updater = optim.sgd(0.05).bind(model, concurrent=True)
    step = nk.compile(x="N C", y="N C")(lambda x, y: updater.minimize(nk.losses.mse(model(x), y)))
    on_threads(lambda thread: step(x[thread::8], x[thread::8] @ truth), 500)
    assert_close(model.weights["dense.kernel"], truth, "float32")


class Counting(Plugin):
    calls = Variable(0, dtype="int64")

    def delta(self, delta, update):
        return delta * self.calls.set(self.calls + 1)


@pytest.mark.parametrize(
    ("plugins", "reason"),
    [
        ((optim.Adam(), optim.ClipGlobalNorm(1)), "ClipGlobalNorm combines the state of 'a' with"),
        ((optim.L2(0.1), optim.ClipGlobalNorm(1)), "Put ClipGlobalNorm first"),
        ((optim.Accumulate(2), optim.Cosine(9)), "schedule counts updates"),
        ((Counting(),), "not one of its slots"),
    ],
)
def test_a_chain_that_would_need_two_locks_is_refused(plugins, reason):
    weights = {name: nk.Weight([1.0, 2.0], "C") for name in "ab"}
    Optimizer(*plugins).bind(weights)
    with pytest.raises(nk.Error, match=f"concurrent=True: .*{reason}"):
        Optimizer(*plugins).bind(weights, concurrent=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_free_locks_of_its_own(clone):
    weight = nk.Weight(0.0, name="w")
    updater = optim.sgd(1, momentum=0.5).bind(weight, concurrent=True)
    updater.apply({"w": 1})
    weight.lock.array[...] = 1
    twin, twins_updater = clone((weight, updater))
    assert twin.lock.array == 0
    assert twins_updater.state["w:0.velocity"].lock is twin.lock
    twins_updater.apply({"w": 1})
    assert (weight.numpy(), twin.numpy()) == (-1, -2.5)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_inherit_a_held_lock():
    weight = nk.Weight(0.0)
    weight.lock.array[...] = 1
    if (child := os.fork()) == 0:
        os._exit(int(weight.lock.array))
    assert os.waitpid(child, 0)[1] == 0
