"""Living in a process: forks, spawned workers, pools, other libraries, exit, and freed code."""

import dataclasses
import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import in_a_process

import netkiln as nk
from netkiln.engines.native import compiler, target
from netkiln.engines.native.runtime import jit, pool

X = np.random.default_rng(0).standard_normal((256, 300)).astype("float32")

PRELUDE = """
        import atexit, multiprocessing, os, threading
        import numpy as np, netkiln as nk
        x = np.random.default_rng(0).standard_normal((256, 300)).astype("float32")
        model = nk.Sequential(nk.Input(C=300), nk.Dense(300), seed=0)
"""


@pytest.fixture(autouse=True)
def _native():
    with nk.settings(engine="native", threads=2):
        yield


def wide():
    """Large enough for the pool."""
    return nk.Sequential(nk.Input(C=300), nk.Dense(300), seed=0)


def check_prediction(model):
    want = X @ model.weights["dense.kernel"] + model.weights["dense.bias"]
    np.testing.assert_allclose(model.predict(X), want, atol=1e-4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
def test_a_child_works_whatever_the_other_threads_were_doing_at_the_fork():
    source = """
        import time
        from netkiln.engines.native.runtime import jit
        trainer, want = nk.Trainer(model.copy(), "mse"), model.predict(x)

        def child():
            assert (model.predict(x) == want).all() and trainer.step(x, x) > 0
            assert any(thread.name == "netkiln-1" for thread in threading.enumerate())

        def fork_during(work, child=child):
            started, ended = threading.Event(), threading.Event()
            thread = threading.Thread(target=work, args=(started.set, ended))
            thread.start()
            started.wait()
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            ended.set(), thread.join(), process.join(100)
            print(process.exitcode, end=" ")

        def compiling(started, ended):
            with jit.LOCK:
                started(), time.sleep(0.1)

        def training(started, ended):
            while not ended.is_set():
                trainer.step(x, x), started()

        parent, pause = os.getpid(), []

        @nk.compile(x="N C")
        def slow(x):
            if os.getpid() == parent:
                pause[0](), pause[1].wait()
            return model(x)

        def tracing(*events):
            pause.extend(events), slow(x)

        fork_during(compiling)
        fork_during(tracing, lambda: slow(x))
        for _ in range(3):
            fork_during(training)
        print((model.predict(x) == want).all())
    """
    assert in_a_process(PRELUDE + source) == "0 0 0 0 0 True"


def test_spawned_workers_take_models_and_trainers(tmp_path):
    source = """
        if __name__ == "__main__":
            trainer = nk.Trainer(model, "mse")
            trainer.step(x, x)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print((pool.apply(model.predict, [x]) == model.predict(x)).all())
                print(pool.apply(trainer.step, [x, x]) == trainer.step(x, x))
    """
    assert in_a_process(PRELUDE + source, tmp_path / "main.py").split() == ["True", "True"]


def test_the_interpreter_exits_cleanly_while_daemon_threads_run_and_compile():
    source = """
        from netkiln.engines.native import target
        from netkiln.engines.native.runtime.pool import generate_pool
        from netkiln.engines.native.runtime import jit

        def forever(work):
            def repeat():
                while True:
                    work(), going.set()

            going = threading.Event()
            threading.Thread(target=repeat, daemon=True).start()
            going.wait()

        trainer, want = nk.Trainer(model.copy(), "mse"), model.predict(x)
        atexit.register(lambda: print((model.predict(x) == want).all()))
        forever(lambda: trainer.step(x, x))
        host = target.resolve("host")
        forever(lambda: jit.compile_object(generate_pool(host), host))
    """
    assert in_a_process(PRELUDE + source) == "True"


def test_exit_waits_for_llvm_and_a_later_exit_handler_can_still_compile():
    source = """
        import atexit, threading, time

        def last():  # registered first, so it runs after netkiln's
            print("exit")
            late.set(), thread.join()

        atexit.register(last)
        import netkiln as nk
        from netkiln.engines.native.runtime import jit

        def work():
            with jit._using_llvm():
                inside.set(), jit._exiting.wait(), time.sleep(0.1), print("compiled")
            late.wait()
            print(nk.compile(x="")(lambda x: x + 1)(1))

        jit.EXIT_SECONDS = 0.1
        inside, late = threading.Event(), threading.Event()
        thread = threading.Thread(target=work, daemon=True)
        thread.start(), inside.wait()
    """
    assert in_a_process(source).split() == ["compiled", "exit", "2"]


def test_a_pool_of_threads_builds_compiles_and_trains_as_one_thread_does():
    def train(_):
        with nk.settings(engine="native", threads=2):
            trainer = nk.Trainer(wide(), "mse")
            return [trainer.step(X, X) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(8))) == [train(0)] * 8


def test_it_runs_beside_pytorch_and_jax_and_leaves_their_denormals_alone():
    import jax
    import torch

    model, tiny = wide(), torch.full((1000,), 1e-37)
    want, kernel = model.predict(X), model.weights["dense.kernel"]

    def ours():
        with nk.settings(engine="native", threads=2):
            return model.predict(X)

    libraries = (
        ours,
        lambda: torch.tensor(X) @ torch.tensor(kernel),
        lambda: jax.numpy.dot(X, kernel),
    )
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(lambda call: np.asarray(call()), libraries * 5):
            np.testing.assert_allclose(got, want, atol=1e-2)
    assert (tiny * 1e-3).all()


def test_idle_workers_go_to_sleep_and_wake_for_the_next_call():
    model = wide()
    for _ in range(2):
        with nk.settings(threads=3):
            check_prediction(model)
        deadline = time.monotonic() + 100
        while len(pool.pool_of(3).sleepers) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_it_works_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(pool, "_pools", {})
    monkeypatch.setattr(threading.Thread, "start", refuse)
    check_prediction(wide())
    assert pool._pools


def test_a_dropped_model_frees_its_code_and_its_weights(monkeypatch):
    check_prediction(wide())  # the pool's code stays for good
    engines, real = [], jit.llvm.create_mcjit_compiler

    def recording(*arguments):
        engines.append(real(*arguments))
        return engines[-1]

    monkeypatch.setattr(jit.llvm, "create_mcjit_compiler", recording)
    trainer = nk.Trainer(wide(), "mse")
    trainer.step(X, X), trainer.model.predict(X)
    weight = weakref.ref(trainer.model.variables["dense.kernel"].cell)
    assert [engine.closed for engine in engines] == [False, False]
    del trainer
    gc.collect()
    assert [engine.closed for engine in engines] == [True, True] and weight() is None


@pytest.mark.parametrize(
    ("name", "triple"),
    [
        ("avx2", "x86_64-pc-windows-msvc-elf"),
        ("avx2", "x86_64-apple-darwin23"),
        ("neon", "aarch64-pc-windows-msvc-elf"),
        ("neon", "arm64-apple-darwin23"),
    ],
)
def test_code_compiles_for_other_systems(name, triple, prepared):
    with nk.settings(engine="numpy"):
        nk.Trainer(wide(), "mse", "sgd").step(X, X)
    other = dataclasses.replace(target.TARGETS[name], triple=triple)
    assert b"run" in compiler.compile_program(*prepared, other, {"N": (129, 256)}).code
    assert b"launch" in jit.compile_object(pool.generate_pool(other), other)


def test_two_hundred_batch_sizes_or_lengths_need_at_most_sixteen_compilations(compilations):
    model = nk.Sequential(nk.Input(T=None, C=2), nk.GlobalSumPool())
    for _ in range(2):
        for length in range(1, 201):
            rows = [np.ones((length, 2)), np.ones((1, 2))]
            np.testing.assert_array_equal(model.predict(rows), [[length] * 2, [1, 1]])
    assert len(compilations) <= 16
    compilations.clear()
    trainer = nk.Trainer(nk.Sequential(nk.Input(C=1), nk.Dense(1)), "mse", "sgd")
    for size in range(1, 4000, 20):
        trainer.step(np.ones((size, 1)), np.ones((size, 1)))
    assert len(compilations) <= 16
