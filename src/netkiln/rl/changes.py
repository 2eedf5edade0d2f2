"""Telling whether an agent's weights were set from outside, as when trained ones are loaded."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable, Sequence

from netkiln.graph.model import Model
from netkiln.tensor.variables import Variable


class WeightWatch:
    """It watches the `network` that acts, and the first model of each pair in `targets`."""

    def __init__(self, network: Model, targets: Sequence[tuple[Model, Model]]) -> None:
        self._network, self._targets = network, targets
        self.accept()

    def accept(self) -> None:
        """The weights as they are now are the agent's own work."""
        # A bias that is set by hand makes no policy a trained one.
        self._kernels = _digest(x for x in self._network.variables.values() if x.axes[1:])
        self._sources = [_digest(model.variables.values()) for model, _ in self._targets]

    def follow(self) -> bool:
        """Give targets the weights that were set since. Says if the network's kernels were."""
        kernels, sources = self._kernels, self._sources
        self.accept()
        for (model, target), before, now in zip(self._targets, sources, self._sources):
            if before != now:
                target.load_weights(model)
        return kernels != self._kernels


def _digest(variables: Iterable[Variable]) -> int:
    return functools.reduce(lambda crc, x: zlib.crc32(x.cell.read().data, crc), variables, 0)
