"""netkiln against itself: what `fit`, workers, a user's layer and larger problems cost.

Run it with `python -m benchmarks.properties`. Each pair is timed in alternating rounds.
"""

from __future__ import annotations

import functools
import statistics
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import netkiln as nk
from benchmarks import report
from benchmarks.workloads import Array

ROUNDS = 15
Call = Callable[[], object]


@dataclass(frozen=True)
class Manhattan(nk.Layer):
    count: int

    def forward(self, scope: nk.Scope, x: nk.Tensor) -> nk.Tensor:
        centers = scope.weight("centers", nk.init.uniform(-1, 1), C=x.size("C"), K=self.count)
        return abs(x - centers).sum("C").rename(K="C")


@dataclass(frozen=True)
class OwnEuclidean(Manhattan):
    def forward(self, scope: nk.Scope, x: nk.Tensor) -> nk.Tensor:
        centers = scope.weight("centers", nk.init.uniform(-1, 1), C=x.size("C"), K=self.count)
        return nk.ops.sqrt(((x - centers) ** 2).sum("C")).rename(K="C")


def time_ratio(call: Call, baseline: Call) -> float:
    """The median, over the rounds, of the call's time over the baseline's."""
    call(), baseline()
    repeats = max(1, round(0.03 / timeit.timeit(baseline, number=1)))
    return statistics.median(
        timeit.timeit(call, number=repeats) / timeit.timeit(baseline, number=repeats)
        for _ in range(ROUNDS)
    )


def setup(rows: int, axes: dict[str, Any], *layers: nk.Layer) -> tuple[nk.Trainer, Array, Array]:
    rng = np.random.default_rng(0)
    model = nk.Sequential(nk.Input(**axes), *layers, seed=0)
    x = rng.standard_normal((rows, *axes.values()), dtype=np.float32)
    return (
        nk.Trainer(model, "cross_entropy", nk.optim.adam(), seed=0),
        x,
        rng.integers(4, size=rows),
    )


def mlp(width: int, depth: int, classes: int) -> list[nk.Layer]:
    return [*(nk.Dense(width, activation="relu") for _ in range(depth)), nk.Dense(classes)]


def stepping(trainer: nk.Trainer, x: Array, y: Array) -> Call:
    return functools.partial(trainer.step, x, y)


def comparisons() -> Iterator[tuple[str, str]]:
    trainer, x, y = setup(256 * 100, {"C": 17}, *mlp(256, 2, 6))
    batches = list(zip(np.split(x, 100), np.split(y, 100)))
    fit = functools.partial(trainer.fit, x, y, batch_size=256, progress=False)
    ratio = time_ratio(fit, lambda: [trainer.step(*batch) for batch in batches])
    yield "`fit` over bare steps, mlp-rl", f"{ratio:.2f}"

    trainer, x, y = setup(64 * 2000, {"C": 8}, *mlp(64, 2, 4))
    fit = functools.partial(trainer.fit, x, y, batch_size=64, progress=False)
    ratio = time_ratio(fit, functools.partial(fit, workers=2))
    yield "one worker over two, mlp-tiny", f"{ratio:.2f}"

    def distances(layer: nk.Layer) -> Call:
        hidden = nk.Dense(128, activation="relu")
        return stepping(*setup(256, {"C": 64}, hidden, layer, nk.Rescale(-1)))

    built_in = distances(nk.Euclidean(1024))
    for name, own in (("Manhattan", Manhattan), ("Euclidean", OwnEuclidean)):
        ratio = time_ratio(distances(own(1024)), built_in)
        yield f"a user's {name} layer over `Euclidean`, euclid", f"{ratio:.2f}"

    def recurrent(steps: int) -> tuple[nk.Trainer, Array, Array]:
        return setup(32, {"T": steps, "C": 32}, nk.LSTM(128), nk.LastStep(), nk.Dense(10))

    def attending(steps: int) -> tuple[nk.Trainer, Array, Array]:
        layers = nk.Attention(4, causal=True), nk.LastStep(), nk.Dense(10)
        return setup(16, {"T": steps, "C": 128}, *layers)

    pairs = {
        "batch, mlp-rl": [setup(n, {"C": 17}, *mlp(256, 2, 6)) for n in (256, 2560)],
        "depth, 256 wide": [setup(256, {"C": 256}, *mlp(256, n, 6)) for n in (4, 40)],
        "length, lstm": [recurrent(64), recurrent(640)],
        "length, causal attention": [attending(64), attending(640)],
    }
    for what, (small, large) in pairs.items():
        ratio = time_ratio(stepping(*large), stepping(*small))
        before, after = (t.explain(x, y).workspace_bytes for t, x, y in (small, large))
        yield f"ten times the {what}", f"{ratio:.1f} (workspace {after / before:.1f})"


def main() -> None:
    report.show_rows(["comparison", "ratio of times"], comparisons())


if __name__ == "__main__":
    main()
