"""What differs between systems and CPUs, as users meet it. `make test-platforms` runs it."""

import ctypes
import os
import socket
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netkiln as nk
from netkiln.engines.native import instructions, target
from netkiln.engines.native.runtime import jit

X = np.random.default_rng(0).standard_normal((256, 256), "float32")


def test_a_run_prints_and_saves_under_a_name_that_its_terminal_cannot_show(tmp_path):
    """Windows gives a program whose output is redirected a code page, and not UTF-8."""
    source = """if True:
        import numpy as np, netkiln as nk
        x = np.random.default_rng(0).standard_normal((200, 4))
        model = nk.Sequential(nk.Input(C=4), nk.Dense(2), seed=0)
        trainer = nk.Trainer(model, "cross_entropy", nk.optim.adam(0.1), metrics=["accuracy"])
        history = trainer.fit(x, (x[:, 0] > 0) * 1, epochs=4, batch_size=8, progress=True)
        assert history["accuracy"][-1] > 0.9
        print(model.summary())
        for _ in range(2):
            nk.save(model, "\\u6a21\\u578b.nk")
            bias = nk.load("\\u6a21\\u578b.nk").weights["dense.bias"]
            assert (bias == model.weights["dense.bias"]).all()
    """
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, cwd=tmp_path, env=variables
    )
    assert done.returncode == 0, done.stderr.decode("cp1252")
    assert b"Dense" in done.stdout and os.listdir(tmp_path) == ["\u6a21\u578b.nk"]


def test_a_function_may_have_a_frame_of_many_pages():
    """Windows probes it, through a function that the loader must find."""
    text = """define i64 @last(i64 %at) {
      %words = alloca i64, i64 9000
      %word = getelementptr i64, ptr %words, i64 %at
      store volatile i64 %at, ptr %word
      %read = load volatile i64, ptr %word
      ret i64 %read
    }"""
    host = target.resolve("host")
    library = jit.Library(jit.compile_object(text, host), host)
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("last"))(5) == 5


def offered(table):
    host = target.resolve("host")
    features = [*host.features.split(","), *instructions._unlisted(host)]
    return [name for name in table.get(host.name, ())[:1] if f"+{name}" in features]


def test_int8_uses_what_this_cpu_offers():
    model = nk.Sequential(nk.Input(C=256), nk.Dense(70), seed=0).quantized()
    with nk.settings(engine="numpy"):
        expected = model.predict(X)
    with nk.settings(engine="native"):
        assert_allclose(model.predict(X), expected, atol=1e-5)
        assert all(name in model.explain(X).engine for name in offered(instructions.FOR_BYTES))


def test_bfloat16_uses_what_this_cpu_offers():
    step, x = nk.compile(x="N C", w="C K")(lambda x, w: nk.ops.dot(x, w, "C")), X.round()
    with nk.settings(engine="native", precision="bfloat16"):
        assert_array_equal(step(x, x), x @ x)
        is_used = "bfloat16 in 1 of" in step.explain(x, x).engine
    assert is_used == bool(offered(instructions.FOR_BFLOAT16))


WORKER = """
import os
import numpy as np
import netkiln as nk

x, rank = np.random.default_rng(0).normal(size=(20, 4)), int(os.environ.get("RANK", 0))
model = nk.Sequential(nk.Input(C=4), nk.Dense(3), seed=rank)
trainer = nk.Trainer(model, "cross_entropy", "sgd", seed=rank)
trainer.fit(x, x[:, :3].argmax(1), batch_size=7, parallel="RANK" in os.environ)
"""


@pytest.mark.skipif(
    sys.platform == "linux" or not find_spec("torch"),
    reason="needs PyTorch; on Linux the test of torchrun does the same",
)
def test_workers_that_are_started_by_hand_find_each_other(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    variables = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    command = [sys.executable, "-c", WORKER + "nk.save(model, f'{rank}.nk')"]
    workers = [subprocess.Popen(command, cwd=tmp_path, env=variables | {"RANK": x}) for x in "01"]
    assert [worker.wait() for worker in workers] == [0, 0]
    exec(WORKER, alone := {})
    for rank in range(2):
        found = nk.load(tmp_path / f"{rank}.nk").weights["dense.kernel"]
        assert_allclose(found, alone["model"].weights["dense.kernel"], atol=1e-6)


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_a_store_listens_on_a_free_port():
    from netkiln.training.parallel.group import open_store, reach_store

    store = open_store("127.0.0.1", 100)
    store.set("word", "heard")
    assert reach_store("127.0.0.1", store.port, 100).get("word") == b"heard"
