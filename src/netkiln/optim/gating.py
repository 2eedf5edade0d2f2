"""Plugins that decide whether the rest of the chain runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass

from netkiln import ops
from netkiln.optim import fields
from netkiln.optim.plugin import Plugin, Update
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Accumulate(Plugin):
    """Pass on the mean of every `count` deltas. In between, the rest of the chain stands still."""

    count: int

    def __post_init__(self) -> None:
        fields.whole(self, "count")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        held, total = update.slot("held", axes="", dtype="int64"), update.slot("total")
        due, summed = held + 1 >= self.count, total + delta
        held.set(ops.where(due, 0, held + 1))
        total.set(ops.where(due, 0, summed))
        update.only_if(due)
        return summed * (1 / self.count)


@dataclass(frozen=True)
class SkipNonFinite(Plugin):
    """If any delta holds a NaN or an infinity, leave all weights and later plugins as they are."""

    def deltas(
        self, deltas: Mapping[str, Tensor], updates: Mapping[str, Update]
    ) -> Mapping[str, Tensor]:
        finite = functools.reduce(operator.and_, (ops.isfinite(x).all() for x in deltas.values()))
        for update in updates.values():
            update.only_if(finite)
        return deltas
