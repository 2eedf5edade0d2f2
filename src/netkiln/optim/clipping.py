"""Plugins that limit the size of deltas."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from netkiln import ops
from netkiln.optim import fields
from netkiln.optim.plugin import Plugin, Update
from netkiln.optim.statistics import norm
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class _Clip(Plugin):
    limit: float

    def __post_init__(self) -> None:
        fields.reals(self, "limit")

    def _factor(self, *deltas: Tensor) -> Tensor:
        size = norm(*deltas)
        return ops.where(size > self.limit, self.limit / size, 1)


@dataclass(frozen=True)
class ClipValue(_Clip):
    """Hold each element between -limit and limit."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return ops.clip(delta, -self.limit, self.limit)

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class ClipNorm(_Clip):
    """Scale each weight's delta, so that its own Euclidean norm is at most `limit`."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return delta * self._factor(delta)

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class ClipGlobalNorm(_Clip):
    """Scale all deltas by one factor, so that their joint Euclidean norm is at most `limit`."""

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        factor = self._factor(*deltas.values())
        return {name: delta * factor for name, delta in deltas.items()}

    def largest_delta(self, largest: float) -> float:
        return largest
