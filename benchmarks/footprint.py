"""What netkiln costs a process: its import, its memory, deep networks, and surplus threads.

Run it with `python -m benchmarks.footprint`. Each figure is the median over new processes, in
alternating rounds, each with an empty compile cache. A probe imports only what it measures.
"""

from __future__ import annotations

import importlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ROUNDS = 3


def import_seconds(module: str) -> float:
    return timeit.timeit(lambda: importlib.import_module(module), number=1)


def peak_mebibytes(library: str) -> float:
    step = _train_step(library, "mlp-rl")
    for _ in range(200):
        step()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def first_step_seconds(depth: int) -> float:
    import numpy as np

    import netkiln as nk

    def first_step(depth: int) -> None:
        layers = (nk.Dense(64, activation="relu") for _ in range(depth))
        model = nk.Sequential(nk.Input(C=64), *layers, seed=0)
        nk.Trainer(model, "cross_entropy").step(np.ones((32, 64)), np.zeros(32, int))

    first_step(1)  # loads the compiler, which would flatter the ratio
    return timeit.timeit(lambda: first_step(depth), number=1)


def step_milliseconds(workload: str, threads_a_core: int) -> float:
    """The mean, since threads that wait for a core cost most in a few slow steps."""
    import netkiln as nk

    with nk.settings() as usual, nk.settings(threads=min(256, usual.threads * threads_a_core)):
        step = _train_step("netkiln", workload)
        step()
        count, seconds = timeit.Timer(step).autorange()
    return 1e3 * seconds / count


def idle_milliseconds() -> float:
    """The CPU time of the second after a step."""
    _train_step("netkiln", "mlp-rl")()
    start = time.process_time()
    time.sleep(1)
    return 1e3 * (time.process_time() - start)


def _train_step(library: str, workload: str) -> Any:
    from benchmarks.workloads import WORKLOADS

    module = importlib.import_module(f"benchmarks.libraries.{library}")
    return module.train(WORKLOADS[workload].draw())


class Probe(NamedTuple):
    function: Callable[..., float]
    arguments: tuple[object, ...] = ()

    def run(self) -> float:
        name = self.function.__name__
        source = f"from benchmarks.footprint import {name}; print({name}(*{self.arguments!r}))"
        with tempfile.TemporaryDirectory() as cache:
            output = subprocess.check_output(
                [sys.executable, "-c", source],
                cwd=Path(__file__).parents[1],
                env=os.environ | {"NETKILN_CACHE": cache},
            )
        return float(output.split()[-1])


COMPARISONS: dict[str, list[Probe]] = {
    "import, s: netkiln, PyTorch": [Probe(import_seconds, (x,)) for x in ("netkiln", "torch")],
    "peak memory on mlp-rl, MiB: netkiln, PyTorch": [
        Probe(peak_mebibytes, (x,)) for x in ("netkiln", "pytorch")
    ],
    "build, compile and one step, s: 200 layers, 20": [
        Probe(first_step_seconds, (depth,)) for depth in (200, 20)
    ],
    **{
        f"a step of {name}, ms: 8 threads a core, 1": [
            Probe(step_milliseconds, (name, threads)) for threads in (8, 1)
        ]
        for name in ("mlp-rl", "lstm")
    },
}


def main() -> None:
    from benchmarks import report  # not above, where every probe would import it

    rows = []
    for title, probes in COMPARISONS.items():
        rounds = [[probe.run() for probe in probes] for _ in range(ROUNDS)]
        first, second = map(statistics.median, zip(*rounds))
        rows.append([title, f"{first:.3g}", f"{second:.3g}", f"{first / second:.2f}"])
    idle = f"CPU time in the second after a step: {Probe(idle_milliseconds).run():.1f} ms."
    report.show_rows(["comparison", "first", "second", "ratio"], rows, idle)


if __name__ == "__main__":
    main()
