"""Check that the libraries agree, then time them in alternating rounds, one process at a time."""

from __future__ import annotations

import itertools
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from benchmarks import BenchmarkError, machine
from benchmarks.libraries import LIBRARIES
from benchmarks.worker import Worker
from benchmarks.workloads import Array, Workload

T = TypeVar("T")

PAUSE = 0.25
"""Seconds for the last library's threads to stop spinning; OpenMP's may take 0.2."""
TOLERANCES = {"train": 1e-4, "inference": 1e-4, "bfloat16": 0.02, "int8": 0.1}
"""For each task, how far two libraries' results may differ, as a share of the largest."""
AVX2_ENVIRONMENT = {
    "NETKILN_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


@dataclass(frozen=True)
class Plan:
    """What to measure, and for how long."""

    workloads: Sequence[Workload]
    libraries: Sequence[str]
    rounds: int
    seconds: float
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    """The median seconds of each library, and the operations done in that time, if counted."""

    name: str
    seconds: dict[str, float]
    flops: int | None = None


@dataclass
class Results:
    """The measurements of one run."""

    rows: list[Row] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    peak: float = 0.0


def steady(plan: Plan, task: str) -> Results:
    """Time a train step or an inference, in processes that last for the whole run."""
    results, loop = Results(), machine.FmaLoop()
    with _workers(plan.libraries, plan.environment) as workers:
        results.versions = {worker.library: worker.ask("version") for worker in workers}
        for workload in plan.workloads:
            print(f"{workload.name}: building", file=sys.stderr)
            for worker in workers:  # Building is not timed here, so all may compile at once.
                worker.send("load", task, workload)
            check_agreement(workload, {x.label: x.receive()[1] for x in workers}, task)

            print(f"{workload.name}: timing", file=sys.stderr)
            samples = defaultdict(list)
            for worker in _alternate(workers, plan.rounds):
                time.sleep(PAUSE)
                samples[worker].append(worker.ask("time", plan.seconds))
            seconds: dict[str, float] = {}
            for worker, times in samples.items():
                median = statistics.median(times)
                seconds[worker.library] = min(median, seconds.get(worker.library, median))
            flops = workload.batch * workload.inference_flops()
            flops = workload.train_flops() if task in ("train", "bfloat16") else flops
            results.rows.append(Row(workload.name, seconds, flops))
            if task in ("train", "inference"):  # the peak is that of float32
                time.sleep(PAUSE)
                results.peak = max(results.peak, loop.peak())
    return results


def startup(plan: Plan) -> Results:
    """Time from building a model to the end of its first step, in a new process each time."""
    results = Results()
    for workload in plan.workloads:
        samples: dict[str, dict[str, list[float]]] = {
            state: defaultdict(list) for state in ("empty", "warm")
        }
        losses = {}
        for library in _alternate(plan.libraries, plan.rounds):
            print(f"{workload.name}: {LIBRARIES[library].title}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as folder:
                environment = {**plan.environment, **_caches_in(folder)}
                for state, times in samples.items():
                    with closing(Worker(library, machine.cores(), environment)) as worker:
                        results.versions[library] = worker.ask("version")
                        seconds, first = worker.ask("load", "train", workload)
                    times[library].append(seconds)
                    losses[f"{worker.label}, {state} cache"] = first
            check_agreement(workload, losses)
        for state, times in samples.items():
            medians = {library: statistics.median(times[library]) for library in plan.libraries}
            results.rows.append(Row(f"{workload.name}, {state} cache", medians))
    return results


def check_agreement(workload: Workload, results: Mapping[str, Array], task: str = "train") -> None:
    """Fail unless all got the same losses, before and after updates, or the same logits."""
    for pair in itertools.combinations_with_replacement(results, 2):
        if not _agree(results[pair[0]], results[pair[1]], TOLERANCES[task]):
            listing = "".join(
                f"\n  {label}: {np.array2string(results[label], threshold=12)}"
                for label in dict.fromkeys(pair)
            )
            raise BenchmarkError(
                f"On {workload.name}, results from the same weights must be finite and agree, "
                f"but the first calls gave:{listing}"
            )


def _agree(expected: Array, found: Array, tolerance: float) -> bool:
    if expected.shape != found.shape or not np.isfinite([expected, found]).all():
        return False
    # Rounding can tip a ReLU or a maximum, and Adam makes a full step of the smallest gradient.
    # So later losses may also differ by a small share of what the updates have gained.
    allowed = tolerance * np.abs(expected[0]).max() + 0.02 * np.abs(expected - expected[0])
    return bool((np.abs(found - expected) <= allowed).all())


@contextmanager
def _workers(libraries: Iterable[str], environment: Mapping[str, str]) -> Iterator[list[Worker]]:
    everything = machine.cores()
    with ExitStack() as stack:
        yield [
            stack.enter_context(closing(Worker(library, threads, environment)))
            for library in libraries
            for threads in (
                {1, everything} if LIBRARIES[library].tries_one_thread else {everything}
            )
        ]


def _alternate(players: Sequence[T], rounds: int) -> Iterator[T]:
    """Everyone once in each round, and another one first each time."""
    for start in range(rounds):
        for offset in range(len(players)):
            yield players[(start + offset) % len(players)]


def _caches_in(folder: str) -> dict[str, str]:
    return {
        "NETKILN_CACHE": f"{folder}/netkiln",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/pytorch",
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
