"""DL4J's batch normalization, in the ways of its releases."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from netkiln.interop.dl4j.configs import Config, Step
from netkiln.interop.dl4j.functions import TINY
from netkiln.ir.graph import Array
from netkiln.layers import normalization
from netkiln.layers.values import Rescale
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer
from netkiln.tensor.core import Tensor


@dataclass(frozen=True, kw_only=True)
class BatchNorm(normalization.BatchNorm):
    """Its running variance moves toward the batch's biased one. With `holds_eps`, as before
    1.0.0-beta2, it moves toward that plus eps, and is used as it is."""

    holds_eps: bool = False

    def _tracked(self, variance: Tensor, count: Tensor) -> Tensor:
        return variance + self.eps if self.holds_eps else variance

    def _by_running(self, centered: Tensor, variance: Tensor) -> Tensor:
        return centered * (variance + (TINY if self.holds_eps else self.eps)) ** -0.5


def batch_norm(config: Config) -> Step:
    """DL4J stores an activation for it, but never applies it."""
    size, learns = config["nout"], not config.get("lockGammaBeta")
    gamma, beta = config.get("gamma", 1), config.get("beta", 0)
    has_constants = not learns and gamma != 1 and beta != 0  # DL4J ignores either one alone
    if learns:
        config.parameter("scale", (size,), role="scale")
        config.parameter("bias", (size,), role="scale")

    def variance(stored: Array) -> Array:
        return np.power(100.0, stored.astype("float64")) if config.get("useLogStd") else stored

    prefix = "norm." * has_constants
    config.parameter(f"{prefix}mean", (size,), role="statistic")
    config.parameter(f"{prefix}variance", (size,), role="statistic", convert=variance)
    forgets = config.is_before_beta3 and not config.get("minibatch", True)  # later ones ignore it
    layer: Layer = BatchNorm(
        momentum=1 if forgets else 1 - config.get("decay", 0.9),
        eps=max(config.get("eps", 1e-5), TINY),
        scale=learns,
        bias=learns,
        holds_eps=config.is_before_beta2,
    )
    if has_constants:
        layer = Compose(replace(layer, name="norm"), Rescale(gamma, beta))
    return Step(layer, sizes={"C": size}, keeps="channels")
