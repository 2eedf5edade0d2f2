"""The scores of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netkiln.arguments import look_up


class History(dict[str, list[float]]):
    """What `fit` gives: one value an epoch under "loss", each metric's name, and "val_" + those."""

    def __missing__(self, name: str) -> list[float]:
        return look_up("score", name, self)

    def record(self, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            self.setdefault(name, []).append(value)


class Means:
    """The means of several scores over all examples, however they were cut into batches."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._sums, self._count = names, [0.0] * len(names), 0

    def add(self, scores: Sequence[float], count: int) -> None:
        for index, score in enumerate(scores):
            self._sums[index] += float(score) * count
        self._count += count

    def result(self) -> dict[str, float]:
        return {name: total / self._count for name, total in zip(self._names, self._sums)}
