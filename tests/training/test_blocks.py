"""`fit` lets native code run through blocks of batches, which changes nothing but its speed."""

import _thread
import cProfile
import pstats
import threading
import time

import numpy as np
import pytest
from training_runs import assert_same_run

import netkiln as nk
from netkiln.callbacks import Callback

X = np.random.default_rng(0).normal(size=(2000, 4))
Y = X[:, :3].argmax(1)


class ByStep(Callback):
    """It makes `fit` take each step in a call of its own."""

    def on_step_end(self, trainer, loss):
        pass


def new_trainer(*layers, optimizer="adam"):
    model = nk.Sequential(nk.Input(C=4), nk.Dense(8), *layers, nk.Dense(3), seed=0)
    return nk.Trainer(model, "cross_entropy", optimizer, metrics=["accuracy"], seed=2**64 - 1)


def always_dropping(x):
    return x * (nk.ops.uniform(x) < 0.9)


@pytest.mark.parametrize("rows", [2000, 1993, 1992])
@pytest.mark.parametrize("norm", [nk.ReLU(), nk.BatchNorm()], ids=["plain", "norm"])
def test_blocks_give_the_bits_of_single_steps(rows, norm):
    data = {"x": X[:rows], "y": Y[:rows], "sample_weight": abs(X[:rows, 0]), "batch_size": 8}
    fast, slow = (new_trainer(norm, nk.Dropout(0.3), nk.Lambda(always_dropping)) for _ in "ab")
    fast.fit(**data, epochs=2, validation=(X, Y))
    slow.fit(**data, epochs=2, validation=(X, Y), callbacks=[ByStep()])
    assert_same_run(fast, slow)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint64", ">i4", "float16", "object"])
def test_blocks_are_converted_as_batches_are(dtype):
    x, y = np.asfortranarray(X.astype(">f4"))[::-1], Y.astype(dtype)[::-1]
    odd, plain = new_trainer(), new_trainer()
    odd.fit(x, y, shuffle=False, validation=(x, y))
    plain.fit(X[::-1], Y[::-1], shuffle=False, validation=(X[::-1], Y[::-1]), callbacks=[ByStep()])
    assert_same_run(odd, plain)


def test_the_guard_skips_just_the_bad_steps_of_a_block():
    x = X.copy()
    x[[800, 808, 1500, 1999]] = np.inf
    chain = nk.optim.Optimizer(nk.optim.SkipNonFinite(), nk.optim.adam())
    fast, slow = (new_trainer(nk.Dropout(0.1), optimizer=chain) for _ in "ab")
    fast.fit(x, Y, batch_size=8, epochs=2, shuffle=False)
    slow.fit(x, Y, batch_size=8, epochs=2, shuffle=False, callbacks=[ByStep()])
    assert fast.updater.skipped == 8
    assert_same_run(fast, slow)


def test_a_failed_check_ends_a_block_at_its_step():
    x = X.copy()
    x[1001] = np.nan
    broken, short = new_trainer(nk.Dropout(0.1)), new_trainer(nk.Dropout(0.1))
    with pytest.raises(nk.DataError, match="loss is nan at step 126,"):
        broken.fit(x, Y, batch_size=8, shuffle=False)
    short.fit(X[:1000], Y[:1000], batch_size=8, shuffle=False)
    assert broken.steps == 125
    for name, value in short.model.weights.items():
        np.testing.assert_array_equal(broken.model.weights[name], value)


@pytest.mark.parametrize("norm", [nk.ReLU(), nk.BatchNorm()], ids=["plain", "norm"])
def test_python_calls_do_not_grow_with_the_steps(norm):
    trainer, profile = new_trainer(norm), cProfile.Profile()
    x, y = np.tile(X, (40, 1)), np.tile(Y, 40)
    trainer.fit(x, y, batch_size=8, validation=(x, y))
    profile.runcall(trainer.fit, x, y, batch_size=8, validation=(x, y))
    assert pstats.Stats(profile).total_calls < 10_000  # as many as there are steps


@pytest.mark.parametrize("way", ["stop", "ctrl-c"])
def test_slow_steps_on_small_rows_do_not_make_fit_deaf(way):
    trainer = new_trainer(nk.Dense(1500), nk.Dense(1500))
    trainer.fit(X[:8], Y[:8], batch_size=8)
    x, y, asked = np.tile(X, (100, 1)), np.tile(Y, 100), []

    def ask():
        while trainer.steps < 10:
            time.sleep(0.01)
        asked.append(trainer.steps)
        (trainer.stop if way == "stop" else _thread.interrupt_main)()

    threading.Thread(target=ask, daemon=True).start()
    try:
        trainer.fit(x, y, batch_size=8)
    except KeyboardInterrupt:
        assert way == "ctrl-c"
    assert trainer.steps - asked[0] < 300  # of milliseconds each, where 2,700 fit in the cache


def test_a_step_with_a_loop_of_its_own_runs_in_blocks():
    def halved(x):
        return x * nk.ops.while_loop(lambda k: k > 0.3, lambda k: k / 2, nk.ops.constant(1.0))

    fast, slow = (new_trainer(nk.Lambda(halved)) for _ in "ab")
    fast.fit(X, Y, validation=(X, Y))
    slow.fit(X, Y, validation=(X, Y), callbacks=[ByStep()])
    assert_same_run(fast, slow)
