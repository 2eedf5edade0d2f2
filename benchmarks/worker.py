"""One library in a process of its own, which sleeps on a pipe between requests."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.libraries import LIBRARIES, Call
from benchmarks.workloads import Array, Workload

CHECKED_CALLS = 4
# Inherited, these would hold a peer to old kernels or to fewer threads.
_UNSET = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_NUM_THREADS", "MKL_NUM_THREADS"}


class Worker:
    """The parent's end. A request is the name of a method of `Runner`, with its arguments."""

    def __init__(self, library: str, threads: int, environment: Mapping[str, str]) -> None:
        self.library = library
        self.label = LIBRARIES[library].title
        if LIBRARIES[library].tries_one_thread:
            self.label += f", threads={threads}"
        inherited = {name: value for name, value in os.environ.items() if name not in _UNSET}
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, library, str(threads), str(theirs.fileno())],
                cwd=Path(__file__).parent.parent,
                env={**inherited, **environment},
                pass_fds=[theirs.fileno()],
                stdout=2,  # A library's chatter stays out of a redirected report.
            )

    def send(self, *request: object) -> None:
        try:
            self._pipe.send(request)
        except ConnectionError:
            raise self._stopped() from None

    def receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._stopped() from None

    def ask(self, *request: object) -> Any:
        self.send(*request)
        return self.receive()

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        self._pipe.close()

    def _stopped(self) -> BenchmarkError:
        return BenchmarkError(
            f"The process of {self.label} ended with status {self._process.wait()}. "
            "Mend the error above, or leave this library out with --libraries."
        )


class Runner:
    """The child's end."""

    call: Call

    def __init__(self, library: str, threads: int) -> None:
        self.module = importlib.import_module(f"benchmarks.libraries.{LIBRARIES[library].module}")
        if LIBRARIES[library].tries_one_thread:
            self.module.use_threads(threads)

    def version(self) -> str:
        return str(self.module.version())

    def load(self, task: str, workload: Workload) -> tuple[float, Array]:
        """The seconds from building to the end of the first call, and the first calls' results."""
        problem = workload.draw()
        start = perf_counter()
        self.call = getattr(self.module, task)(problem)
        results = [self.call()]
        seconds = perf_counter() - start
        results += [self.call() for _ in range(CHECKED_CALLS - 1)]
        return seconds, np.stack([np.asarray(result) for result in results])

    def time(self, seconds: float) -> float:
        """The median time of the calls that fit into `seconds`."""
        call, marks = self.call, [perf_counter()]
        end = marks[0] + seconds
        while marks[-1] < end or len(marks) <= 3:
            call()
            marks.append(perf_counter())
        return statistics.median(after - before for before, after in pairwise(marks))


def serve(runner: Runner, pipe: Connection) -> None:
    while True:
        try:
            method, *arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(getattr(runner, method)(*arguments))


if __name__ == "__main__":
    serve(Runner(sys.argv[1], int(sys.argv[2])), Connection(int(sys.argv[3])))
