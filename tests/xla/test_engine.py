"""The JAX engine as users meet it: state on the device, checks, `fit`, limits and errors."""

import copy
import os
import signal
import sys
import threading
import time

import jax
import numpy as np
import pytest

import netkiln as nk
from netkiln.engines.xla import devices, runner
from netkiln.jit.queues import MAX_AHEAD, BatchedCalls

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(400, 5)).astype("float32"), _rng.integers(3, size=400)
QUIET = {"batch_size": 8, "progress": False}


@pytest.fixture(autouse=True)
def on_jax():
    with nk.settings(engine="jax"):
        yield


def new_trainer():
    layers = nk.Dense(6, activation="tanh"), nk.Dropout(0.3), nk.Dense(3)
    model = nk.Sequential(nk.Input(C=5), *layers, seed=0)
    return nk.Trainer(model, "cross_entropy", nk.optim.adam(0.01), metrics=["accuracy"], seed=0)


def noisy_total():
    total = nk.Weight(np.zeros(3), "C")

    @nk.compile(x="N", seed=3)
    def step(x):
        nk.ops.check(x >= 0, "x is {x}", x=x)
        nk.ops.check(x < 1000, "x is as large as {x}", x=x)
        total.assign(0.5 * total + (x * nk.ops.uniform(x)).sum())
        return total.value

    return step, total


def batches(count, bad=None):
    """They come in the same two arrays, as from a loader that reuses its buffers."""
    x, y = np.empty((8, 5), "float32"), np.empty(8, "int64")
    for number in range(count):
        x[:], y[:] = X[8 * number :][:8], 7 if number == bad else Y[8 * number :][:8]
        yield x, y


def assert_same_run(one, other):
    assert one.steps == other.steps
    for name, weight in one.model.weights.items():
        np.testing.assert_allclose(weight, other.model.weights[name], atol=2e-5)


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


def test_fit_gives_the_run_of_the_numpy_engine():
    ours, theirs = new_trainer(), new_trainer()
    found = ours.fit(X, Y, epochs=2, **QUIET)
    with nk.settings(engine="numpy"):
        expected = theirs.fit(X, Y, epochs=2, **QUIET)
    assert_same_run(ours, theirs)
    for name in expected:
        assert found[name] == pytest.approx(expected[name], abs=1e-5)


def test_a_run_moves_between_engines_and_through_a_file(tmp_path):
    moving, staying = new_trainer(), new_trainer()
    for engine, batch in zip(["native", "jax", "native", "jax", "numpy", "jax"] * 2, batches(12)):
        with nk.settings(engine=engine):
            loss = moving.step(*batch)
        with nk.settings(engine="numpy"):
            assert loss == pytest.approx(staying.step(*batch), abs=1e-5)
    moving.save(tmp_path / "device.nk")
    with nk.settings(engine="numpy"):
        loaded = nk.Trainer.load(tmp_path / "device.nk")
        loaded.save(tmp_path / "host.nk")
    assert (tmp_path / "host.nk").read_bytes() == (tmp_path / "device.nk").read_bytes()
    moving.step(X[:8], Y[:8])
    loaded.step(X[:8], Y[:8])
    assert_same_run(copy.deepcopy(moving), loaded)


def test_random_bits_are_those_of_the_other_engines():
    def draws(engine):
        step = nk.compile(x="N", seed=2**63 + 5)(lambda x: nk.ops.uniform(x, C=50))
        with nk.settings(engine=engine):
            return [step(np.zeros(7, "float32")) for _ in range(2)]

    np.testing.assert_array_equal(draws("jax"), draws("numpy"), strict=True)


def test_wide_types_work_and_leave_the_configuration_of_jax_alone():
    count = nk.Weight(1 + 2.0**-40, dtype="float64")
    step = nk.compile(x="N")(lambda x: (x + 1, count.set(count * 2)))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        larger, _ = step(np.array([2**60], "int64"))
    assert larger.tolist() == [2**60 + 1] and count.numpy() == 2 + 2.0**-39
    assert jax.numpy.ones(1).dtype == "float32"


@pytest.mark.parametrize("mode", [jax.debug_nans, jax.debug_infs, jax.disable_jit])
def test_the_debugging_modes_of_jax_lose_no_state(mode):
    total = nk.Weight(np.zeros(3), "C")
    step = nk.compile(x="C")(lambda x: total.set(total + x))
    with mode(True):
        step(np.array([1, np.nan, np.inf], "float32"))
    np.testing.assert_array_equal(total.numpy(), [1, np.nan, np.inf])


@pytest.mark.parametrize("level", ["disallow", "disallow_explicit"])
def test_a_guard_on_the_transfers_of_the_user_does_not_reach_netkiln(level):
    @nk.compile(limit="")
    def count(limit):  # its loop calls back to Python, on another thread
        return nk.ops.while_loop(lambda n: n < limit, lambda n: n + 1, 0 * limit)

    guarded, plain = new_trainer(), new_trainer()
    jax.config.update("jax_transfer_guard", level)
    try:
        guarded.fit(X[:64], Y[:64], **QUIET)
        found = guarded.model.predict(X[:8])
        assert count(100) == 100
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            jax.numpy.sin(X)
    finally:
        jax.config.update("jax_transfer_guard", "allow")
    plain.fit(X[:64], Y[:64], **QUIET)
    np.testing.assert_array_equal(found, plain.model.predict(X[:8]))


def test_a_step_runs_while_jax_traces_a_function_of_the_user():
    (step, total), (plain, _), x = noisy_total(), noisy_total(), np.ones(4, "float32")
    doubled = jax.jit(lambda factor: factor * step(x))(2.0)
    assert doubled.dtype == "float32" and doubled.tolist() == (2 * plain(x)).tolist()
    assert step(x).tolist() == total.numpy().tolist() == plain(x).tolist()


def test_state_is_donated_and_crosses_to_the_host_only_when_read(monkeypatch):
    (step, total), x = noisy_total(), np.ones(4, "float32")
    step(x)
    before, fetched = total.cell.replica.array, counted(monkeypatch, devices.Resident, "fetch")
    sent = counted(monkeypatch, jax, "device_put")
    kept = step(x)
    assert before.is_deleted() and total.extents == {"C": 3} and not fetched
    assert total.numpy().tolist() == total.numpy().tolist() == kept.tolist()
    expected = kept.copy()
    step(x)
    assert (len(fetched), len(sent)) == (1, 0)
    assert kept.flags.writeable and kept.tolist() == expected.tolist()
    total.assign([2, 4, 6])
    assert step(0 * x).tolist() == [1, 2, 3]


def test_a_failed_check_writes_nothing_and_names_its_value():
    step, total = noisy_total()
    before = step(np.ones(4, "float32"))
    for value, message in [(-2, "x is -2"), (1e4, "as large as 10000")]:
        with pytest.raises(nk.DataError, match=message):
            step(np.array([1, 1, value, 1], "float32"))
    assert (total.numpy().tolist(), step.calls) == (before.tolist(), 1)


def test_a_series_stops_at_its_first_failure():
    (step, total), (plain, want), series = noisy_total(), noisy_total(), BatchedCalls()
    with pytest.raises(nk.DataError, match="x is -7"):
        for value in [*range(20), -7, 1, 1e4]:
            series.add(step, [np.full(4, value, "float32")])
        series.flush()
    for value in range(20):
        plain(np.full(4, value, "float32"))
    assert (total.numpy().tolist(), step.calls) == (want.numpy().tolist(), 20)


def test_fit_runs_ahead_of_the_device_and_leaves_the_weights_there(monkeypatch):
    events, start = [], runner.XlaRunner.start

    class Status:
        def __init__(self, value):
            self.value = value

        def __int__(self):
            events.append("wait")
            return int(self.value)

    def recording(self, arguments, after):
        events.append("start")
        return Status(start(self, arguments, after and after.value))

    monkeypatch.setattr(runner.XlaRunner, "start", recording)
    fetched = counted(monkeypatch, devices.Resident, "fetch")
    new_trainer().fit(X, Y, epochs=2, **QUIET)
    assert events.index("wait") == MAX_AHEAD and events.count("start") == 100
    assert events.count("wait") <= 100 // (MAX_AHEAD // 2)
    assert {replica.array.size for (replica,) in fetched} == {1}  # counters and scores


@pytest.mark.parametrize("bad", [0, MAX_AHEAD // 2 - 1, MAX_AHEAD // 2, 29])
def test_nothing_after_a_failed_step_of_fit_is_applied(bad):
    ours, theirs, messages = new_trainer(), new_trainer(), []
    for engine, trainer in (("jax", ours), ("numpy", theirs)):
        with nk.settings(engine=engine), pytest.raises(nk.DataError, match="7") as caught:
            trainer.fit(batches(30, bad), progress=False)
        messages.append(str(caught.value))
    assert messages[0] == messages[1] and ours.steps == bad
    assert_same_run(ours, theirs)


def test_a_failed_step_is_reported_before_a_later_fault_of_the_source():
    def source():
        yield from batches(4, bad=2)
        raise OSError

    with pytest.raises(nk.DataError, match="7"):
        new_trainer().fit(source(), progress=False)


def test_a_bad_row_takes_the_first_epoch_back_to_values_kept_on_the_device():
    ours, theirs = new_trainer(), new_trainer()
    for trainer in (ours, theirs):
        trainer.step(X[:8], Y[:8])
    with pytest.raises(nk.DataError, match="7"):
        ours.fit(X, np.append(Y[:-1], 7), shuffle=False, **QUIET)
    assert_same_run(ours, theirs)


def test_weights_that_stop_being_finite_are_found_on_the_device():
    model = nk.Sequential(nk.Input(C=5), nk.Dense(1, bias=False), seed=0)
    trainer = nk.Trainer(model, lambda y, _: nk.ops.sqrt(y * y).mean(), nk.optim.sgd(0.01))
    x = np.concatenate([X[:16], 0 * X[:8], X[:16]])
    with pytest.raises(nk.DataError, match="would become nan in step 3"):
        trainer.fit(x, x[:, :1], shuffle=False, **QUIET)
    assert trainer.steps == 2 and np.isfinite(model.weights["dense.kernel"]).all()


def test_ctrl_c_just_after_the_state_was_donated_loses_nothing(monkeypatch):
    (step, total), (plain, _), x = noisy_total(), noisy_total(), np.ones(4, "float32")

    compiled = runner.compiled

    def interrupted(job):
        def call(*given):
            results = compiled(job)(*given)
            signal.raise_signal(signal.SIGINT)
            return results

        return call

    step(x)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "compiled", interrupted)
        step(x)
    plain(x)
    assert total.numpy().tolist() == plain(x).tolist()


def test_one_thread_reads_while_another_trains():
    (step, total), seen, done = noisy_total(), [], threading.Event()
    doubled = nk.compile()(lambda: 2 * total)

    def read():
        with nk.settings(engine="jax"):
            while not done.wait(0.001):
                seen.extend([doubled(), total.numpy()])

    doubled()
    reader, deadline = threading.Thread(target=read, daemon=True), time.monotonic() + 60
    reader.start()
    while reader.is_alive() and len(seen) < 40 and time.monotonic() < deadline:
        step(np.ones(4, "float32"))
    done.set()
    reader.join(10)
    assert len(seen) >= 40 and all(len(set(values)) == 1 for values in seen)


def test_compiled_programs_are_shared_and_bounded_and_many_sizes_get_a_warning(monkeypatch):
    monkeypatch.setattr(runner, "MANY_SIZES", 3)
    first, second = (nk.compile(x="N")(lambda x: x.sum() + 0.125) for _ in range(2))
    with pytest.warns(UserWarning, match=r"3 times .* \{'N': 3\}.* nk.Masked"):
        assert [first(np.ones(size)) for size in (1, 2, 3)] == [1.125, 2.125, 3.125]
    before = runner.compiled.cache_info()
    assert second(np.ones(2)) == 2.125
    after = runner.compiled.cache_info()
    assert (after.misses, after.maxsize) == (before.misses, runner.MAX_PROGRAMS)
    runner.compiled.cache_clear()
    assert first(np.ones(2)) == 2.125 and runner.compiled.cache_info().misses == 1


def test_explain_names_the_kernels_of_each_layer_and_changes_nothing():
    trainer, untouched = new_trainer(), new_trainer()
    for each in (trainer, untouched):
        each.step(X[:8], Y[:8])
    explanation = trainer.explain(X[:8], Y[:8])
    assert explanation.engine.startswith("jax") and explanation.seconds > 0
    assert "dense_1 gradient" in str(explanation) and "nan" not in str(explanation)
    assert any("tanh" in kernel.work for kernel in explanation.kernels)
    assert_same_run(trainer, untouched)


def test_concurrent_updates_are_refused():
    trainer = new_trainer()
    with pytest.raises(nk.UsageError, match=r"several threads at once.*one worker"):
        trainer.fit(X, Y, workers=2, **QUIET)
    assert_same_run(trainer, new_trainer())


def test_a_gpu_that_is_asked_for_is_used_or_named_as_missing():
    step, total = noisy_total()
    with nk.settings(device="gpu"):
        if jax.default_backend() == "gpu":
            step(np.ones(4, "float32"))
            assert total.cell.replica.device.platform == "gpu"
        else:
            with pytest.raises(nk.UsageError, match=r"device 'gpu'.*jax\[cuda13\]"):
                step(np.ones(4, "float32"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "native", "device": "gpu"}, 'needs the engine "jax"'),
        ({"device": "cuda"}, "Unknown device 'cuda'. Choose from auto, cpu, gpu"),
        ({"precision": "half"}, "Unknown precision 'half'. Choose from float32, bfloat16, tf32"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(nk.UsageError, match=message), nk.settings(**settings):
        pass


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.delitem(sys.modules, runner.__name__)
    with pytest.raises(nk.UsageError, match="module jax: pip install jax"):
        noisy_total()[0](np.ones(4, "float32"))


def test_a_forked_child_gets_an_error_in_place_of_a_hang(monkeypatch):
    monkeypatch.setattr(devices, "_PROCESS", os.getpid() + 1)
    with pytest.raises(nk.UsageError, match=r"fork.*spawn"):
        noisy_total()[0](np.ones(4, "float32"))


def test_a_call_too_large_for_the_device_is_named_and_loses_nothing():
    total = nk.Weight(1.0)

    @nk.compile(x="N")
    def step(x):
        cube = x * x.rename(N="A") * x.rename(N="B")
        total.assign(total + x.sum())
        return cube

    step(np.ones(2, "float32"))
    with pytest.raises(nk.UsageError, match=r"GiB.* smaller batch"):
        step(np.ones(2**16, "float32"))  # a petabyte
    assert total.numpy() == 3


@pytest.mark.parametrize("sizes", [{"C": 256}, {"H": 8, "W": 8, "C": 32}])
def test_bfloat16_rounds_the_factors_of_large_products_and_no_sum(sizes):
    layer = nk.Conv(64, 3) if "H" in sizes else nk.Dense(256)
    model = nk.Sequential(nk.Input(**sizes), layer, seed=0)
    x, rounded = np.random.default_rng(0).random((64, *sizes.values()), "float32"), model.copy()
    rounded.weights.update({k: w.astype(jax.numpy.bfloat16) for k, w in model.weights.items()})
    with nk.settings(engine="numpy"):
        expected, exact = rounded.predict(x.astype(jax.numpy.bfloat16)), model.predict(x)
    with nk.settings(engine="jax", precision="bfloat16"):
        np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)
        np.testing.assert_allclose(model.predict(x[:1]), exact[:1], atol=1e-5)
        loss = nk.Trainer(model, "mse").step(x, exact + 1)
    assert loss == pytest.approx(1, abs=1e-3) and abs(expected - exact).max() > 1e-3
