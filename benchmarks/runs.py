"""Whole runs of mlp-tiny at batch 32, one and many, beside an epoch as one `lax.scan` in JAX.

    python -m benchmarks.runs [--rows 32768] [--members 32] [--rounds 3]

Every epoch shuffles the rows, trains with Adam, sums loss and accuracy, and scores a validation set
of a quarter of the size. All start from the same weights. Times are medians of alternating rounds,
after a first epoch that compiles, with an empty cache, and is shown by itself.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import netkiln as nk
from benchmarks.machine import cores
from benchmarks.workloads import LEARNING_RATE, Array
from netkiln.data import batches
from netkiln.engines.native.runtime import sweep

BATCH, WIDTHS = 32, (8, 64, 64, 4)
UNROLLS = 1, 4

Run = Callable[[int], float]
"""Trains for so many more epochs, and gives the mean validation loss of its models."""


class Data(NamedTuple):
    x: Array
    y: Array
    validation: tuple[Array, Array]


def draw(rows: int) -> Data:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows + rows // 4, WIDTHS[0])).astype("float32")
    scores = np.sin(x) @ rng.normal(size=(WIDTHS[0], WIDTHS[-1]))
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1).astype("int32")
    return Data(x[:rows], y[:rows], (x[rows:], y[rows:]))


def new_model(seed: int) -> nk.Model:
    hidden = (nk.Dense(units, activation="relu") for units in WIDTHS[1:-1])
    return nk.Sequential(nk.Input(C=WIDTHS[0]), *hidden, nk.Dense(WIDTHS[-1]), seed=seed)


def netkiln_run(data: Data, members: int, side_by_side: bool) -> Run:
    optimizer = nk.optim.adam(LEARNING_RATE)
    trainers = [
        nk.Trainer(new_model(seed), "cross_entropy", optimizer, metrics=["accuracy"], seed=seed)
        for seed in range(members)
    ]
    population = nk.Population(trainers)
    arguments: dict[str, Any] = data._asdict() | {"batch_size": BATCH, "progress": False}

    def run(epochs: int) -> float:
        if side_by_side:
            population.fit(**arguments, epochs=epochs)
        for trainer in () if side_by_side else trainers:
            with nk.settings(threads=1):
                trainer.fit(**arguments, epochs=epochs)
        return statistics.mean(trainer.history["val_loss"][-1] for trainer in trainers)

    return run


def jax_run(data: Data, members: int, unroll: int) -> Run:
    """One call an epoch, on donated state. NumPy shuffles, as it is faster at that than JAX."""
    import jax
    import optax

    jax.config.update("jax_platforms", "cpu")
    optimizer, rng = optax.adam(LEARNING_RATE), np.random.default_rng(0)

    def scores(weights: Sequence[Any], x: Any, y: Any) -> Any:
        for kernel, bias in zip(weights[:-2:2], weights[1:-2:2]):
            x = jax.nn.relu(x @ kernel + bias)
        logits = x @ weights[-2] + weights[-1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        return losses.mean(), (logits.argmax(-1) == y).mean()

    def step(state: Any, batch: Any) -> Any:
        found, gradients = jax.value_and_grad(scores, has_aux=True)(state[0], *batch)
        deltas, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], deltas), moments), found

    def epoch(state: Any, order: Any, data: Data) -> Any:
        rows = order.reshape(-1, BATCH)
        state, found = jax.lax.scan(step, state, (data.x[rows], data.y[rows]), unroll=unroll)
        return state, [x.mean() for x in found], scores(state[0], *data.validation)

    weights = [list(new_model(seed).weights.values()) for seed in range(members)]
    states, on_device = [(x, optimizer.init(x)) for x in weights], jax.device_put(data)
    state = jax.tree.map(lambda *x: np.stack(x), *states) if members > 1 else states[0]
    compiled = jax.jit(jax.vmap(epoch, (0, 0, None)) if members > 1 else epoch, donate_argnums=0)
    state = jax.device_put(state)

    def run(epochs: int) -> float:
        nonlocal state
        for _ in range(epochs):
            orders = np.array([rng.permutation(len(data.x)) for _ in range(members)], "int32")
            state, _, (loss, _) = compiled(state, orders if members > 1 else orders[0], on_device)
        return float(np.mean(jax.block_until_ready((loss, state))[0]))

    return run


def timed(run: Run, epochs: int) -> tuple[float, float]:
    """The seconds of an epoch, and the loss."""
    start = time.perf_counter()
    loss = run(epochs)
    return (time.perf_counter() - start) / epochs, loss


def compare(title: str, runs: dict[str, Run], epochs: int, rounds: int) -> None:
    """Print a table, in which the first run is the one that the others are divided by."""
    first = {}
    for name, run in runs.items():
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ):
            os.environ["NETKILN_CACHE"] = cache
            first[name] = timed(run, 1)[0]
    results = [{name: timed(run, epochs) for name, run in runs.items()} for _ in range(rounds)]
    medians = {name: statistics.median(x[name][0] for x in results) for name in runs}
    print(f"| {title} | ms an epoch | ratio | compilation, s | validation loss |")
    print("|---|---|---|---|---|")
    for name, seconds in medians.items():
        ratio, loss = seconds / next(iter(medians.values())), results[-1][name][1]
        cells = f"{1e3 * seconds:.1f} | {ratio:.2f} | {first[name] - seconds:.1f} | {loss:.3f}"
        print(f"| {name} | {cells} |")
    print(flush=True)


def shares(run: Run, epochs: int) -> tuple[float, float, float]:
    """The shares of CPU time in compiled loops, in NumPy's work on rows, and in the rest."""
    spent = [0.0, 0.0]

    def counted(function: Callable[..., Any], place: int) -> Callable[..., Any]:
        def counting(*arguments: Any) -> Any:
            start, result = time.thread_time(), function(*arguments)
            spent[place] += time.thread_time() - start
            return result

        return counting

    loop = counted(sweep.sweep_function(), 0)
    with (
        mock.patch.object(sweep, "sweep_function", lambda: loop),
        mock.patch.object(batches, "shuffled", counted(batches.shuffled, 1)),
        mock.patch.object(batches, "_picked", counted(vars(batches)["_picked"], 1)),
    ):
        start = time.thread_time()
        run(epochs)
        total = time.thread_time() - start
    return spent[0] / total, spent[1] / total, 1 - sum(spent) / total


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in ("rows", 32_768), ("members", 32), ("rounds", 3), ("epochs", 20):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if min(vars(options).values()) < 1 or options.rows % BATCH or options.members < 2:
        parser.error(f"Each is at least 1, the members 2, and the rows a multiple of {BATCH}.")
    data, members = draw(options.rows), options.members
    print(f"{options.rows:,} rows, {cores()} cores\n")

    one = {"`Trainer.fit`": netkiln_run(data, 1, False)}
    one |= {f"JAX, `scan`, unroll={n}": jax_run(data, 1, n) for n in UNROLLS}
    compare("one model", one, options.epochs, options.rounds)
    many = {
        "`Population.fit`": netkiln_run(data, members, True),
        "`Trainer.fit` of each, on one thread": netkiln_run(data, members, False),
        "JAX, `scan` under `vmap`": jax_run(data, members, 1),
    }
    compare(f"{members} models", many, max(options.epochs // 10, 1), options.rounds)
    parts = "compiled loops", "NumPy's shuffling and gathering", "Python and all else"
    found = zip(parts, shares(one["`Trainer.fit`"], options.epochs))
    print("The time of `fit`:", ", ".join(itertools.starmap("{1:.1%} in {0}".format, found)))


if __name__ == "__main__":
    main()
