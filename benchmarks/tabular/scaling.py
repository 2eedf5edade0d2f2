"""CPU time and peak memory of `TabularRegressor` as the rows grow, each size in a new process.

    python -m benchmarks.tabular.scaling [ROWS ...] [--effort 1]

The table is made up: twelve numbers, one with gaps, and categories of 8 and rows / 50 values.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import netkiln as nk
from netkiln.sklearn import TabularRegressor

TEST_ROWS = 5000


def measure(rows: int, effort: float) -> str:
    rng, total = np.random.default_rng(0), rows + TEST_ROWS
    x = rng.normal(size=(total, 12))
    day, shop = rng.integers(8, size=total), rng.integers(rows // 50, size=total)
    y = x[:, 0] * x[:, 1] + (x[:, 2] > 0) + np.sin(day) + np.sin(shop) + rng.normal(0, 0.5, total)
    x[::10, 3] = np.nan
    frame = pd.DataFrame(x).rename(columns=str)
    frame = frame.assign(day=pd.Categorical(day), shop=pd.Categorical(shop))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with nk.settings(threads=1):
        model = TabularRegressor(effort=effort, random_state=0).fit(frame[:rows], y[:rows])
    seconds = time.process_time() - start
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    score = model.score(frame[rows:], y[rows:])
    return f"{rows:,} rows: {seconds:.1f} s, {megabytes:.0f} MB more, R² {score:.3f} of at most 0.9"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--effort", type=float, default=1)
    arguments = parser.parse_args()
    for rows in arguments.rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, rows, arguments.effort).result(), flush=True)


if __name__ == "__main__":
    main()
