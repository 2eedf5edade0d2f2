"""The running statistics of one pass over the data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from netkiln import ops
from netkiln.checkpoint.variables import prefixed
from netkiln.ir.graph import Array
from netkiln.metrics.base import Metric
from netkiln.tensor.core import Tensor, broadcast
from netkiln.tensor.named import joint_extents
from netkiln.tensor.variables import Variable
from netkiln.training.objective import Statistics


class MetricAccumulator:
    """The step itself adds each batch, so the sums cost no Python and never lag the weights.

    Only what a metric keeps for every position leaves the step, and must be handed to `keep`.
    """

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics = metrics
        self.keeps_values = any(metric.keeps_all for metric in metrics.values())
        self._sums: dict[str, Variable] = {}
        self._kept: list[Mapping[str, Array]] = []

    def add(self, statistics: Statistics, counts: Tensor | None = None) -> dict[str, Tensor]:
        """Inside a step, merge a batch in unless `counts` is false, and give what is to be kept."""
        kept: dict[str, Tensor] = {}
        for name, parts in statistics.items():
            if counts is not None:
                parts = {key: ops.where(counts, x, 0).astype(x.dtype) for key, x in parts.items()}
            if self._metrics[name].keeps_all:
                kept |= {f"{name}/{key}": x for key, x in parts.items()}
                continue
            extents = joint_extents(*parts.values())
            new = {key: broadcast(x.astype("float64"), extents) for key, x in parts.items()}
            sums = {
                key: self._sum(f"{name}/{key}", [x.size(a) for a in x.axes])
                for key, x in new.items()
            }
            old = {key: x.value for key, x in sums.items()}
            for key, merged in self._metrics[name].merge(old, new).items():
                sums[key].set(merged)
        return kept

    def keep(self, values: Mapping[str, Array]) -> None:
        if values:
            self._kept.append(values)

    def arrays(self) -> dict[str, Array]:
        keys = self._kept[0] if self._kept else ()
        kept = {key: np.concatenate([batch[key] for batch in self._kept]) for key in keys}
        return {key: x.numpy() for key, x in self._sums.items()} | kept

    def statistics(self) -> dict[str, dict[str, Array]]:
        return {name: {} for name in self._metrics} | _by_metric(self.arrays())

    def sum_of(self, path: str) -> float:
        return float(self._sums[path].cell.item()) if path in self._sums else 0.0

    def merged(self, tallies: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        """The `arrays` of a tally that has seen all that those of several have."""
        whole: dict[str, Array] = {}
        for name, metric in self._metrics.items():
            parts = [part for x in tallies if (part := _by_metric(x).get(name))]
            if parts and metric.keeps_all:
                parts = [{key: np.concatenate([x[key] for x in parts]) for key in parts[0]}]
            if parts:
                whole |= prefixed(f"{name}/", functools.reduce(metric.merge, parts))
        return {path: np.asarray(x) for path, x in whole.items()}

    def mark(self) -> Callable[[], None]:
        """A function that comes back to this moment. Kept values only grow, and need no copy."""
        sums, kept = {path: x.cell.read() for path, x in self._sums.items()}, self._kept
        count = len(kept)

        def rewind() -> None:
            self.reset(sums)
            self._kept = kept[:count]

        return rewind

    def reset(self, arrays: Mapping[str, Array] | None = None) -> None:
        """Start from nothing, or from what `arrays` gave."""
        self._kept, kept = [], {}
        for variable in self._sums.values():
            variable.cell.write(np.zeros(()))
        for path, array in (arrays or {}).items():
            if self._metrics[path.rpartition("/")[0]].keeps_all:
                kept[path] = array
            else:
                self._sum(path, list(array.shape)).assign(array)
        self.keep(kept)

    def _sum(self, path: str, shape: list[int]) -> Variable:
        if path not in self._sums:
            self._sums[path] = Variable(
                np.zeros(shape), "C" * len(shape), dtype="float64", name=path
            )
        return self._sums[path]


def _by_metric(arrays: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
    found: dict[str, dict[str, Array]] = {}
    for path, array in arrays.items():
        name, _, key = path.rpartition("/")
        found.setdefault(name, {})[key] = array
    return found
