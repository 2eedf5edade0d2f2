"""Time netkiln's agents beside Rejax, RLtools and Stable-Baselines3 at equal settings.

Each library has a process of its own for each number of threads, and its faster one counts. A first
run starts from an empty cache. Then the processes take turns at whole runs of fresh agents with new
seeds, whose medians give the ratios, without compilation. The exit status is 1 if one is missed.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple

from benchmarks import machine
from benchmarks.reinforcement.runs import LIBRARIES, Job, Result, set_up, timed_run


class Case(NamedTuple):
    """The peer's time must be at least `target` times ours."""

    title: str
    ours: Job
    peer: Job
    target: float


CASES = {
    "ppo-compiled": Case(
        "PPO, compiled CartPole",
        Job("netkiln", "PPO", compiled=True),
        Job("rejax", "PPO", compiled=True),
        target=2,
    ),
    "ppo-seeds": Case(
        "PPO, compiled CartPole, 8 seeds",
        Job("netkiln", "PPO", compiled=True, seeds=8),
        Job("rejax", "PPO", compiled=True, seeds=8),
        target=2,
    ),
    "sac-gymnasium": Case(
        "SAC, Gymnasium's Pendulum", Job("netkiln", "SAC"), Job("rltools", "SAC"), target=1
    ),
    "sac-compiled": Case(
        "SAC, compiled Pendulum (Gymnasium's for RLtools)",
        Job("netkiln", "SAC", compiled=True),
        Job("rltools", "SAC"),
        target=1.5,
    ),
    "ppo-gymnasium": Case(
        "PPO, Gymnasium's CartPole",
        Job("netkiln", "PPO"),
        Job("stable_baselines3", "PPO"),
        target=7,
    ),
}


class Timing(NamedTuple):
    """The runs of one process."""

    threads: int
    first: Result
    later: list[Result]

    @property
    def seconds(self) -> float:
        return median(x.learning for x in self.later)

    def cells(self) -> list[str]:
        times = [x.learning for x in self.later]
        return [
            str(self.threads),
            f"{self.first.compilation:.1f} s",
            f"{self.first.compilation + self.first.learning:.1f} s",
            f"{self.seconds:.2f} s ({min(times):.2f} to {max(times):.2f})",
            f"{median(x.score for x in self.later):.0f}",
        ]


def measure(
    jobs: Iterable[Job], thread_counts: list[int], rounds: int, fraction: float
) -> dict[Job, Timing]:
    """Each job's runs with its best number of threads."""
    runs: dict[tuple[Job, int], list[Result]] = {(x, n): [] for x in jobs for n in thread_counts}
    with ExitStack() as stack:
        workers = {}
        for key in runs:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            worker = ProcessPoolExecutor(1, get_context("spawn"), set_up, (*key, cache))
            workers[key] = stack.enter_context(worker)
        for turn in range(rounds + 1):
            for (job, threads), worker in workers.items():
                result = worker.submit(timed_run, job, job.steps(fraction), threads, turn).result()
                runs[job, threads].append(result)
                figures = "{:.2f} s + {:.2f} s, return {:.0f}".format(*result)
                print(f"Round {turn}, {job}, {threads=}: {figures}", file=sys.stderr)
    timings = [(job, Timing(n, first, later)) for (job, n), (first, *later) in runs.items()]
    return dict(sorted(timings, key=lambda x: -x[1].seconds))  # the last of a job's stays


def report(cases: Iterable[Case], timings: dict[Job, Timing]) -> bool:
    """Print the table, and tell whether every ratio in it reaches its target."""
    print("| Case | Library | Threads | Compilation | First run | Run | Return | Ratio | Target |")
    print("|---" * 9 + "|")
    reached = True
    for case in cases:
        title = case.title
        for job in [x for x in (case.ours, case.peer) if x in timings]:
            verdict = ["", ""]
            if job == case.peer and case.ours in timings:
                ratio = timings[job].seconds / timings[case.ours].seconds
                reached &= ratio >= case.target
                verdict = [f"{ratio:.2f}", f"{case.target}{', missed' * (ratio < case.target)}"]
            print("|", " | ".join([title, job.library, *timings[job].cells(), *verdict]), "|")
            title = ""
    return reached


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], help="default: 1 2")
    parser.add_argument("--rounds", type=int, default=5, help="after the first run; default: 5")
    parser.add_argument(
        "--fraction", type=float, default=1.0, help="of PPO's 204,800 steps and SAC's 10,000"
    )
    options = parser.parse_args(arguments)
    if min(options.rounds, options.fraction, *options.threads) <= 0:
        parser.error("--rounds, --fraction and --threads must be above 0")
    cases = [CASES[name] for name in options.cases]
    jobs = [x for case in cases for x in (case.ours, case.peer) if x.library in options.libraries]
    if not jobs:
        parser.error("none of these libraries takes part in these cases")
    peers = sorted({x.library for x in jobs} - {"netkiln"})
    print(machine.description(), *[f"{x} {version(x)}" for x in peers], sep="; ")
    steps = sorted({f"{x.steps(options.fraction):,} steps of {x.agent}" for x in jobs})
    print(*steps, f"rounds: {options.rounds}\n", sep="; ", flush=True)
    timings = measure(jobs, options.threads, options.rounds, options.fraction)
    return 0 if report(cases, timings) else 1


if __name__ == "__main__":
    sys.exit(main())
