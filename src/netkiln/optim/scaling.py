"""Plugins without memory: rates, clipping and penalties."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from netkiln import ops
from netkiln.errors import UsageError
from netkiln.optim import fields
from netkiln.optim.guard import LARGEST_GRADIENT
from netkiln.optim.plugin import Adaptive, Plugin
from netkiln.optim.statistics import norm
from netkiln.optim.update import Update, chain_of
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class LearningRate(Plugin):
    """rate * delta. `trainer.rate` and `updater.rate` change it later."""

    rate: float

    def __post_init__(self) -> None:
        if isinstance(self.rate, Plugin):
            raise UsageError(
                f"The learning rate is a number, but got {self.rate!r}. A schedule multiplies the "
                "rate: write adam(1e-3, schedule=...), or put it after LearningRate in a chain."
            )
        object.__setattr__(self, "rate", real_number("The learning rate", self.rate, 0))

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return update.scaled(delta, update.setting("rate", self.rate, least=0))

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class Scale(Plugin):
    """factor * delta. Under `Only` it gives some layers a multiple of the learning rate."""

    factor: float

    def __post_init__(self) -> None:
        fields.reals(self, "factor", least=-math.inf)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return update.scaled(delta, update.setting("factor", self.factor))

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class TrustRatio(Adaptive):
    """delta * coefficient * norm(weight) / norm(delta), as in LAMB and LARS.

    Where either norm is zero the delta passes unchanged.
    """

    coefficient: float = 1.0

    def __post_init__(self) -> None:
        fields.reals(self, "coefficient")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        size, move = norm(update.weight), norm(delta)
        chain_of(update).bound.premises.append(size <= LARGEST_GRADIENT)
        return delta * ops.where((size == 0) | (move == 0), 1, self.coefficient * size / move)

    def largest_delta(self, largest: float) -> float:
        return self.coefficient * LARGEST_GRADIENT


@dataclass(frozen=True)
class _Clip(Plugin):
    limit: float

    def __post_init__(self) -> None:
        fields.reals(self, "limit")

    def _limit(self, update: Update) -> Tensor:
        limit = update.setting("limit", self.limit, least=0)
        chain_of(update).bound.premises.append(limit >= 0)
        return limit

    def _factor(self, update: Update, *deltas: Tensor) -> Tensor:
        size = norm(*deltas)
        limit = self._limit(update).astype(size.dtype)
        return ops.where(size > limit, limit / size, 1)


@dataclass(frozen=True)
class ClipValue(_Clip):
    """Hold each element between -limit and limit."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        limit = self._limit(update)
        return ops.clip(delta, -limit, limit)

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class ClipNorm(_Clip):
    """Scale each weight's delta, so that its own Euclidean norm is at most `limit`."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return delta * self._factor(update, delta)

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class ClipGlobalNorm(_Clip):
    """Scale all deltas by one factor, so that their joint Euclidean norm is at most `limit`."""

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        widest = max(updates.values(), key=lambda x: x.weight.dtype == "float64")
        factor = self._factor(widest, *deltas.values())
        return {name: delta * factor for name, delta in deltas.items()}

    def largest_delta(self, largest: float) -> float:
        return largest


@dataclass(frozen=True)
class _Penalty(Plugin):
    strength: float

    def __post_init__(self) -> None:
        fields.reals(self, "strength")

    @property
    def _ceiling(self) -> float:
        """What the NaN guard takes the strength to stay below. It is alike for all usual ones."""
        return max(10.0, self.strength)

    def _strength(self, update: Update) -> Tensor:
        strength = update.setting("strength", self.strength, least=0)
        chain_of(update).bound.premises.append((strength >= 0) & (strength <= self._ceiling))
        return strength


@dataclass(frozen=True)
class L1(_Penalty):
    """delta + strength * sign(weight): first in a chain, the penalty strength * sum(abs(w))."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        return delta + self._strength(update) * ops.sign(update.weight)

    def largest_delta(self, largest: float) -> float:
        return largest + self._ceiling


@dataclass(frozen=True)
class L2(_Penalty):
    """delta + strength * weight: first in a chain, the penalty strength / 2 * sum(w^2)."""

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        strength = self._strength(update)
        chain_of(update).bound.decays.append(strength)
        return delta + strength * update.weight

    def largest_delta(self, largest: float) -> float:
        return largest + self._ceiling * LARGEST_GRADIENT  # a weight that decays stays as small


@dataclass(frozen=True)
class WeightDecay(L2):
    """delta + strength * weight: just before the learning rate, the decoupled decay of AdamW."""
