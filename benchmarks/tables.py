"""A training step on a small and a large embedding table, beside PyTorch's sparse step.

    python -m benchmarks.tables [--rows 10000 1000000] [--batch 256] [--rounds 5]

The model is a table of 32 units and one dense layer. Every step has new ids, drawn evenly, so the
rows of the large table come from memory. Both libraries start from the same weights, and must end
at the same loss. Times are medians of alternating rounds, after a first one that is not counted.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

import netkiln as nk
from benchmarks import BenchmarkError
from benchmarks.machine import cores
from benchmarks.workloads import Array

UNITS, RATE = 32, 0.01

Run = Callable[[Array, Array], float]
"""Takes a step on each batch of ids and targets, and gives the mean loss."""


def new_trainer(rows: int, optimizer: str) -> nk.Trainer:
    table = nk.Embedding(rows, UNITS, sparse=optimizer == "adam")  # SGD needs no flag
    model = nk.Sequential(nk.Input(dtype="int64"), table, nk.Dense(1, bias=False), seed=0)
    return nk.Trainer(model, "mse", getattr(nk.optim, optimizer)(RATE))


def by_step(trainer: nk.Trainer) -> Run:
    return lambda ids, y: statistics.mean(map(trainer.step, ids, y))


def by_fit(trainer: nk.Trainer) -> Run:
    def run(ids: Array, y: Array) -> float:
        options = {"batch_size": ids.shape[1], "shuffle": False, "progress": False}
        return trainer.fit(ids.ravel(), y.reshape(-1, 1), **options)["loss"][0]

    return run


def in_pytorch(model: nk.Model, optimizer: str) -> Run:
    import torch

    table, kernel = (torch.tensor(x, requires_grad=True) for x in model.weights.values())
    optimizers: list[torch.optim.Optimizer] = [torch.optim.SGD([table, kernel], RATE)]
    if optimizer == "adam":
        optimizers = [torch.optim.SparseAdam([table], RATE), torch.optim.Adam([kernel], RATE)]

    def step(ids: Array, y: Array) -> float:
        vectors = torch.nn.functional.embedding(torch.from_numpy(ids), table, sparse=True)
        loss = torch.nn.functional.mse_loss(vectors @ kernel, torch.from_numpy(y))
        torch.autograd.backward(loss)
        for x in optimizers:
            x.step()
            x.zero_grad()
        return loss.item()

    return lambda ids, y: statistics.mean(map(step, ids, y))


def seconds_a_step(rows: int, optimizer: str, options: argparse.Namespace) -> list[float]:
    """Those of `Trainer.step`, of a whole call of `fit`, and of PyTorch."""
    trainer, rng = new_trainer(rows, optimizer), np.random.default_rng(0)
    runs = by_step(trainer), by_fit(new_trainer(rows, optimizer))
    times: dict[Run, list[float]] = {x: [] for x in (*runs, in_pytorch(trainer.model, optimizer))}
    for _ in range(1 + options.rounds):
        ids = rng.integers(rows, size=(options.steps, options.batch))
        y, losses = np.sin(ids[..., None], dtype="float32"), []
        for run, found in times.items():
            start = time.perf_counter()
            losses.append(run(ids, y))
            found.append((time.perf_counter() - start) / options.steps)
        if not np.allclose(losses, losses[-1], rtol=1e-2):
            raise BenchmarkError(f"With {optimizer} on {rows} rows the losses differ: {losses}.")
    return [statistics.median(found[1:]) for found in times.values()]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    for name, default in ("batch", 256), ("steps", 200), ("rounds", 5):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if min(*options.rows, options.batch, options.steps, options.rounds) < 1:
        parser.error("Each number is at least 1.")
    print(f"Microseconds a step at batch {options.batch}, {cores()} cores\n")
    print("| optimizer | rows | `step` | `fit` | PyTorch | `step` over the first table's |")
    print("|---|---|---|---|---|---|")
    for optimizer in ("sgd", "adam"):
        results = [seconds_a_step(rows, optimizer, options) for rows in options.rows]
        for rows, seconds in zip(options.rows, results):
            cells = " | ".join(f"{1e6 * x:.0f}" for x in seconds)
            print(f"| {optimizer} | {rows:,} | {cells} | {seconds[0] / results[0][0]:.2f} |")


if __name__ == "__main__":
    main()
