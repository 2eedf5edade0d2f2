"""A function of a batch, compiled for each kind of sample weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from netkiln.data.feed import Batch, Feed, values_of
from netkiln.data.padding import Argument
from netkiln.data.ports import WeightPort
from netkiln.jit.step import Step
from netkiln.tensor.core import Tensor


class Tensors(NamedTuple):
    """A batch inside a step."""

    inputs: Sequence[Tensor]
    targets: Sequence[Tensor]
    weights: Sequence[Tensor]
    states: Mapping[str, Tensor]


class Variants:
    """A function of `Tensors`, compiled for each kind of targets and weights.

    A step takes the batch, then an array for each of `states`.
    """

    def __init__(
        self,
        function: Callable[[Tensors], Any],
        feed: Feed,
        seed: int,
        states: Sequence[Argument] = (),
    ) -> None:
        self._function, self._feed, self._seed, self._states = function, feed, seed, states
        self._plain, self._count = self._step(()), len(feed.ports)
        self._steps: dict[tuple[int, ...], Step] = {}

    def step_for(self, batch: Batch) -> Step:
        if len(batch) == self._count:
            return self._plain
        ranks = tuple([values_of(weight).ndim for weight in batch[self._count :]])
        return self._steps.get(ranks) or self._steps.setdefault(ranks, self._step(ranks))

    def _step(self, ranks: Sequence[int]) -> Step:
        feed, function, names = self._feed, self._function, [x.name for x in self._states]
        ports = [*feed.ports, *map(WeightPort, feed.targets, ranks)]
        a, b, c = len(feed.inputs), len(feed.ports), len(ports)

        def traced(*given: Tensor) -> Any:
            states = dict(zip(names, given[c:]))
            return function(Tensors(given[:a], given[a:b], given[b:c], states))

        return Step(traced, [*(port.argument for port in ports), *self._states], self._seed)
