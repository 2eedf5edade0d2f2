"""Whole fits of `netkiln.sklearn.Classifier` beside `MLPClassifier`, at equal settings.

    python -m benchmarks.scikit_learn [CASE ...] [--rounds 3] [--threads 1]

Each round is a new process with an empty compile cache. It fits netkiln, which compiles, then
scikit-learn, then a new netkiln estimator, which finds its code in the cache.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from sklearn.datasets import load_digits, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import netkiln as nk
from netkiln.sklearn import Classifier

RATE, ALPHA = 1e-3, 1e-4


class Case(NamedTuple):
    data: str
    layers: tuple[int, ...]
    batch_size: int
    epochs: int
    dtype: str


CASES = {
    "digits": Case("digits", (100,), 200, 200, "float64"),
    "digits-32": Case("digits", (100,), 32, 50, "float64"),
    "table": Case("table", (100,), 200, 30, "float64"),
    "table-float32": Case("table", (100,), 200, 30, "float32"),
    "table-32": Case("table", (64, 64), 32, 10, "float32"),
    "table-wide": Case("table", (256, 256), 200, 5, "float32"),
}


def dataset(case: Case) -> list[Any]:
    if case.data == "digits":
        x, y = load_digits(return_X_y=True)
    else:
        x, y = make_classification(25_000, 30, n_informative=15, n_classes=5, random_state=0)
    return list(train_test_split(scale(x).astype(case.dtype), y, test_size=0.2, random_state=0))


def estimators(case: Case, seed: int) -> dict[str, Any]:
    """Both run all epochs with Adam. MLPClassifier divides its penalty by the batch size."""
    common = {"batch_size": case.batch_size, "max_iter": case.epochs, "random_state": seed}
    own: dict[str, Any] = {"learning_rate": RATE, "l2": ALPHA / case.batch_size, **common}
    own |= {"tol": None, "standardize": False}
    peer = {"learning_rate_init": RATE, "alpha": ALPHA, "n_iter_no_change": case.epochs}
    return {
        "cold": Classifier(case.layers, **own),
        "peer": MLPClassifier(case.layers, **common, **peer),
        "warm": Classifier(case.layers, **own),
    }


def one_round(case: Case, seed: int, threads: int) -> dict[str, tuple[float, float]]:
    """The seconds of each fit, and its accuracy on held-out rows."""
    x, x_test, y, y_test = dataset(case)
    results = {}
    warnings.simplefilter("ignore", ConvergenceWarning)
    with (
        tempfile.TemporaryDirectory() as cache,
        threadpool_limits(threads),
        nk.settings(threads=threads),
    ):
        os.environ["NETKILN_CACHE"] = cache
        for name, estimator in estimators(case, seed).items():
            start = time.perf_counter()
            estimator.fit(x, y)
            results[name] = time.perf_counter() - start, estimator.score(x_test, y_test)
    return results


def measured(name: str, rounds: int, threads: int) -> str:
    """A row of the table: median times, and mean accuracies over the rounds' seeds."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        runs = [pool.submit(one_round, CASES[name], i, threads).result() for i in range(rounds)]
    peer, warm, cold = (statistics.median(x[k][0] for x in runs) for k in ("peer", "warm", "cold"))
    accuracies = (statistics.mean(x[k][1] for x in runs) for k in ("peer", "warm"))
    times = (f"{own:.2f} s ({peer / own:.1f}x)" for own in (warm, cold))
    return f"| {' | '.join([name, f'{peer:.2f} s', *times, *(f'{x:.3f}' for x in accuracies)])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if set(options.cases) - set(CASES) or min(options.rounds, options.threads) < 1:
        parser.error(f"The cases are {', '.join(CASES)}, and rounds and threads start at 1.")
    print("| Case | MLPClassifier | Warm cache | Empty cache | Its accuracy | netkiln's |")
    print("|---|---|---|---|---|---|")
    for name in options.cases or CASES:
        print(measured(name, options.rounds, options.threads), flush=True)


if __name__ == "__main__":
    main()
