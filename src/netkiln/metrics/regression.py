"""Metrics of an output against a target of its shape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln.ir.graph import Array
from netkiln.losses.targets import elementwise_target
from netkiln.metrics.base import Comparison, Metric, ratio
from netkiln.tensor.core import Tensor

ROUNDING = 1e-14
"""How far, relatively, a weighted mean of equal values may miss them."""


@dataclass(frozen=True)
class R2(Metric):
    """1 - squared error / the target's squared spread, for each column along C, then averaged.

    A column whose target is constant scores 1 if it is met exactly, and else 0.
    """

    def statistics(self, batch: Comparison) -> dict[str, Tensor]:
        estimates = batch.meaning.estimates(batch.output)
        y = elementwise_target(estimates, batch.target).astype("float64")
        total_weight = batch.total_weight(y, "C")
        mean = ratio(batch.total(y, "C"), total_weight)
        return {
            "mass": total_weight,
            "mean": mean,
            "spread": batch.total((y - mean) ** 2, "C"),
            "error": batch.total((y - estimates) ** 2, "C"),
        }

    def merge(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        """Spreads are taken about each part's own mean, so nothing cancels far from zero."""
        merged = super().merge(old, new)
        shift, share = new["mean"] - old["mean"], ratio(new["mass"], merged["mass"])
        spread = merged["spread"] + shift * shift * old["mass"] * share
        return merged | {"mean": old["mean"] + shift * share, "spread": spread}

    def result(self, statistics: Mapping[str, Array]) -> float:
        error, spread = statistics["error"], statistics["spread"]
        is_constant = spread <= statistics["mass"] * (ROUNDING * statistics["mean"]) ** 2
        is_constant &= ~np.isnan(error)
        return float(np.where(is_constant, error == 0, 1 - ratio(error, spread)).mean())
