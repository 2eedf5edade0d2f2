"""Two one-core workers against one on `lenet`, and what that projects to on a cluster."""

from __future__ import annotations

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import netkiln as nk
from benchmarks import machine
from benchmarks.libraries.netkiln import model_of
from benchmarks.workloads import LEARNING_RATE, WORKLOADS
from netkiln.training.parallel.exchange import Exchange
from netkiln.training.parallel.group import launched_group
from netkiln.training.parallel.settings import TIMEOUT, Joined

LENET = WORKLOADS["lenet"]
AVERAGE_EVERY = 20
LINK_BYTES_A_SECOND = 10e9 / 8
"""The projection assumes 10 Gbit/s Ethernet, unless loopback itself is slower."""


class Case(NamedTuple):
    batch: int = LENET.batch
    average_every: int | None = None
    shares_memory: bool = True
    """Otherwise the sums go through Gloo on loopback, as they would between machines."""

    @property
    def mode(self) -> str:
        mode = f"average every {self.average_every}" if self.average_every else "synchronous"
        return mode if self.shares_memory else f"{mode}, by TCP"


CASES = (
    *(Case(LENET.batch * factor) for factor in (1, 2, 4)),
    Case(average_every=AVERAGE_EVERY),
    Case(shares_memory=False),
)


class Timing(NamedTuple):
    """Seconds a step. `exchange` is the part of `two` in the sum, or waiting there for the peer.

    `apart` is the slower of two processes that each take half a batch and never talk.
    """

    one: float
    two: float
    exchange: float
    apart: float


class Stopwatch(nk.callbacks.Callback):
    """Times an epoch and the sums within it, but not the start of the workers."""

    def __init__(self) -> None:
        self.sums: list[float] = []

    def on_fit_begin(self, trainer: nk.Trainer) -> None:
        self.sums.clear()
        self.start = perf_counter()

    def on_fit_end(self, trainer: nk.Trainer) -> None:
        self.seconds = perf_counter() - self.start, sum(self.sums)


def step_seconds(
    trainer: nk.Trainer, batch: int, steps: int, parallel: Any = False
) -> tuple[float, float]:
    """All of a step, and its part in sums."""
    rng, watch = np.random.default_rng(0), Stopwatch()
    x = rng.standard_normal((batch * steps, *LENET.shapes[0]), "float32")
    y = rng.integers(10, size=len(x))
    with mock.patch.object(Exchange, "sum", timed(Exchange.sum, watch.sums)):
        trainer.fit(x, y, batch_size=batch, parallel=parallel, callbacks=[watch], progress=False)
    return watch.seconds[0] / steps, watch.seconds[1] / steps


def compare(case: Case, rows: int, rounds: int) -> list[Timing]:
    """Alone and together in turns, since the speed of a shared host drifts."""
    batch, optimizer, timings = case.batch, nk.optim.adam(LEARNING_RATE), []
    trainer = nk.Trainer(model_of(LENET.draw()), "cross_entropy", optimizer, seed=0)
    for steps in [1] + [max(1, rows // batch)] * rounds:  # the first compiles
        one = step_seconds(trainer, batch, steps)[0] if os.environ["RANK"] == "0" else 0.0
        parallel = Joined(group=launched_group(TIMEOUT), average_every=case.average_every)
        parallel.group.may_share_memory = case.shares_memory
        two, exchange = step_seconds(trainer, batch, steps, parallel)
        with launched_group(TIMEOUT) as group:
            apart = max(group.values(step_seconds(trainer, batch // 2, steps)[0]))
        timings.append(Timing(one, two, exchange, apart))
    return timings[1:]


def timed(function: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = perf_counter()
        result = function(*arguments)
        spent.append(perf_counter() - start)
        return result

    return call


def bare_sum_seconds(floats: int) -> float:
    with launched_group(TIMEOUT) as group:
        buffer, spent = np.zeros(floats, "float32"), list[float]()
        for _ in range(100):
            timed(group.sum, spent)(buffer)
    return statistics.median(spent)


def parameters() -> int:
    return sum(x.size for stage in LENET.draw().stages for x in stage.weights.values())


def work(rows: int, rounds: int) -> None:
    results = {
        "timings": [compare(case, rows, rounds) for case in CASES],
        "sums": [bare_sum_seconds(floats) for floats in (16, parameters())],
    }
    print(json.dumps(results))


def measured(rows: int, rounds: int) -> dict[str, Any]:
    """What the first of two workers finds, each of them pinned to a core."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    launch |= {"WORLD_SIZE": "2", "NETKILN_THREADS": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __spec__.name, "--worker"]
    command += [f"--rows={rows}", f"--rounds={rounds}"]
    workers = [
        subprocess.Popen(command, env=os.environ | launch | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    outputs = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        raise SystemExit("A worker failed.")
    results: dict[str, Any] = json.loads(outputs[0])
    return results


def ring_seconds(nodes: int, size: float, latency: float, bandwidth: float) -> float:
    """Gloo's sum goes twice round a ring, and each hop carries 1 / nodes of the buffer."""
    return 2 * (nodes - 1) * (latency + size / nodes / bandwidth)


def report(results: dict[str, Any]) -> None:
    print("| Batch | Mode | One worker | Two | Compute | Exchange | Speed-up | Range | Limit |")
    print("|---" * 9 + "|")
    medians = {}
    for case, rounds in zip(CASES, results["timings"]):
        one, two, exchange, _ = medians[case] = Timing(*np.median(rounds, 0))
        times = (f"{1e3 * x:.2f} ms" for x in (one, two, two - exchange, exchange))
        ratios = [x[0] / x[1] for x in rounds]
        speed = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        limit = f"{statistics.median(x[0] / x[3] for x in rounds):.2f} |"
        print(f"| {case.batch}", case.mode, *times, speed, limit, sep=" | ")

    (small, whole), size = results["sums"], 4 * parameters()
    latency, bandwidth = small / 2, min(LINK_BYTES_A_SECOND, size / max(whole - small, 1e-9))
    print(f"\nA sum by TCP takes {1e3 * small:.2f} ms for 64 B, {1e3 * whole:.2f} ms for {size:,}.")
    print(
        f"\nA projection, not a measurement: {LENET.batch} rows a node, {1e3 * latency:.2f} ms a "
        f"hop, {bandwidth / 1e9:.2f} GB/s.\n"
    )
    print("| Nodes | Mode | Compute | Exchange a step | Rows a second, against one node |")
    print("|---" * 5 + "|")
    alone, doubled = medians[Case()].one, medians[Case(2 * LENET.batch)]
    for nodes in (16, 256):
        synchronous = ring_seconds(nodes, size, latency, bandwidth)
        averaged = ring_seconds(nodes, 3 * size, latency, bandwidth)  # with Adam's two moments
        for mode, compute, exchange in (
            ("synchronous", doubled.two - doubled.exchange, synchronous),
            (f"average every {AVERAGE_EVERY}", alone, averaged / AVERAGE_EVERY),
        ):
            times = (f"{1e3 * x:.1f} ms" for x in (compute, exchange))
            gain = nodes * alone / (compute + exchange)
            print(f"| {nodes}", mode, *times, f"{gain:.0f} times |", sep=" | ")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2560, help="of a round; default: %(default)s")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.worker:
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, {cores[int(os.environ["RANK"]) % len(cores)]})
        work(options.rows, options.rounds)
    else:
        print(machine.description(), end="\n\n")
        report(measured(options.rows, options.rounds))


if __name__ == "__main__":
    main()
