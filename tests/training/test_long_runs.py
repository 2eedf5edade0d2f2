"""What a run of native steps keeps to: the same bits from one seed, and the same memory."""

import subprocess
import sys

import pytest

TRAINER = """
import numpy as np
import netkiln as nk

model = nk.Sequential(
    nk.Input(H=8, W=8, C=3),
    nk.Conv(16, 3, activation="relu"),
    nk.BatchNorm(),
    nk.Dropout(0.2),
    nk.Dense(5),
    seed=1,
)
trainer = nk.Trainer(model, "cross_entropy", nk.optim.adam(1e-3), seed=2)
rng = np.random.default_rng(0)
x, y = rng.normal(size=(512, 8, 8, 3)), rng.integers(5, size=512)
"""

DIGEST = """
import hashlib

with nk.settings(engine="native", threads=2):
    losses = trainer.fit(x, y, epochs=2, batch_size=256, progress=False)["loss"]
    assert "2 threads" in str(trainer.explain(x[:256], y[:256]))
print(losses, hashlib.sha256(b"".join(map(bytes, model.weights.values()))).hexdigest())
"""

GROWTH = """
import os

def resident_after(steps):
    for step in range(steps):
        rows = slice(5 + step % 4)
        trainer.step(x[rows], y[rows])
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

with nk.settings(engine="native", threads=1):
    before, blocks = resident_after(600), sys.getallocatedblocks()  # past the record's first rows
    print(resident_after(10_000) - before, sys.getallocatedblocks() - blocks)
"""


def output_of(script):
    command = [sys.executable, "-c", f"import sys{TRAINER}{script}"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_one_seed_and_thread_count_give_the_same_bits_in_two_processes():
    assert output_of(DIGEST) == output_of(DIGEST)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_ten_thousand_steps_do_not_grow_the_process():
    resident_bytes, python_blocks = map(int, output_of(GROWTH).split())
    assert resident_bytes < 2**18 and python_blocks < 1000
