"""The way from a user's (x, y, sample_weight) to the arguments of a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netkiln.arguments import look_up
from netkiln.errors import UsageError
from netkiln.graph.inputs import Port, common_length, in_order, read_inputs
from netkiln.tensor.core import Tensor
from netkiln.tensor.padded import Masked, Padded, is_list
from netkiln.tensor.step import Argument, Step
from netkiln.tensor.trees import map_members
from netkiln.training.targets import SampleWeight, Target, rank_of

AnyPort: TypeAlias = Port | Target | SampleWeight
Batch: TypeAlias = Sequence[Any]
"""An array or a `Padded` for each input, then for each target, then for any of their weights."""


class Tensors(NamedTuple):
    """A batch inside a step."""

    inputs: Sequence[Tensor]
    targets: Sequence[Tensor]
    weights: Sequence[Tensor]
    states: Mapping[str, Tensor]


class Feed:
    def __init__(self, inputs: Sequence[Port], targets: Sequence[Target]) -> None:
        self.inputs, self.targets = inputs, targets
        self.ports: list[AnyPort] = [*inputs, *targets]
        self._targets = [target.name for target in targets]
        self._is_plain = len(self.ports) == 2 and not inputs[0].reader

    def batch(self, x: Any, y: Any, sample_weight: Any = None) -> Batch:
        if self._is_plain and sample_weight is None and type(x) is type(y) is np.ndarray:
            source, target = self.ports  # the usual call, kept short
            if x.ndim == len(source.argument.axes) and x.dtype.names is None is y.dtype.names:
                batch = source.converted(source.rows(x)), target.rows(y)
                if len(x) == len(y):
                    return batch
        ports, values = self.assign(x, y, sample_weight, may_be_bare=True)
        rows = [port.rows(value) for port, value in zip(ports, values)]
        common_length(ports, rows)
        return [port.converted(part) for port, part in zip(ports, rows)]

    def assign(
        self, x: Any, y: Any, sample_weight: Any, *, may_be_bare: bool = False
    ) -> tuple[list[AnyPort], list[Any]]:
        """Each value as it was given, with the port that it enters through."""
        if y is None:
            raise UsageError("The target y is missing. To learn the input itself, pass it twice.")
        values = [*read_inputs(x, self.inputs), *in_order(y, self._targets, "target")]
        if may_be_bare and all(map(Port.is_bare, self.inputs, values)):
            values, sample_weight = map_members(_as_batch, values), _as_batch(sample_weight)
        ports = self.ports
        if sample_weight is not None:
            weights = self._weights(sample_weight, values[0])
            ranks = [rank_of(weight, "sample_weight") for weight in weights]
            ports, values = [*ports, *map(SampleWeight, self.targets, ranks)], values + weights
        return ports, values

    def _weights(self, given: Any, first_input: Any) -> list[Any]:
        if not isinstance(given, Mapping):
            return [given] * len(self.targets)
        for name in given:
            look_up("trained output", name, dict.fromkeys(self._targets))
        ones = np.broadcast_to(1.0, _length(first_input))
        return [given.get(name, ones) for name in self._targets]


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
        ports = [*feed.ports, *map(SampleWeight, feed.targets, ranks)]
        a, b, c = len(feed.inputs), len(feed.ports), len(ports)

        def traced(*given: Tensor) -> Any:
            states = dict(zip(names, given[c:]))
            return function(Tensors(given[:a], given[a:b], given[b:c], states))

        return Step(traced, [*(port.argument for port in ports), *self._states], self._seed)


def _as_batch(example: Any) -> Any:
    if isinstance(example, Mapping):
        return map_members(_as_batch, example)
    if isinstance(example, Masked):
        return Masked(example.values[None], example.valid[None])
    return None if example is None else [example]


def _length(value: Any) -> int:
    value = value.values if isinstance(value, Masked) else value
    return len(value) if is_list(value) else len(np.atleast_1d(value))


def values_of(rows: Any) -> Any:
    return rows.values if isinstance(rows, Padded) else rows
