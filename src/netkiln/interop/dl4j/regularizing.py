"""A layer's weight noise and constraints, from DL4J's parameters and axes to the weights here."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from netkiln.interop.dl4j.configs import Block, Config, Findings, Unsupported
from netkiln.interop.dl4j.formulas import Constraint, Regularized, WeightNoise
from netkiln.module.layer import Layer

_KEYS = {
    "recurrent": "RW",
    "pointwise.kernel": "pW",
    "norm.scale": "g",
    "mean.kernel": "pZXMeanW",
    "mean.bias": "pZXMeanb",
    "queries": "Q",
    **{f"{name}.kernel": f"W{name[0]}" for name in ("query", "key", "value", "output")},
}
"""DL4J's names of the parameters that are not just "W" or "b"."""
_DISTRIBUTIONS = {
    "gaussian": ("normal", "mean", "std"),
    "normal": ("normal", "mean", "std"),
    "lognormal": ("log_normal", "mean", "std"),
    "uniform": ("uniform", "lower", "upper"),
    "binomial": ("bernoulli", "probabilityOfSuccess"),
}
_WITHOUT_NOISE = ("embedding", "elementwisemult", "prelu", "attention")
"""Layers with these words inherit the network's setting, but never apply it."""


def regularized(layer: Layer, findings: Findings) -> Layer:
    """The layer that owns the parameters, wrapped if any of them has noise or constraints."""
    noise, constraints = list[WeightNoise](), list[Constraint]()
    for block in findings.blocks:
        if not block.pretraining and block.role != "statistic":
            with _or_left_out(findings):
                noise += _noise(block)
            for data in block.config.get("constraints", (), list):
                with _or_left_out(findings):
                    constraints += _constraints(block, block.config.child(data))
    if findings.frozen or not (noise or constraints):
        return layer
    return Regularized(layer, tuple(noise), tuple(constraints))


@contextmanager
def _or_left_out(findings: Findings) -> Iterator[None]:
    try:
        yield
    except Unsupported as part:
        findings.left_out.append(str(part))


def _names(block: Block) -> list[str]:
    return list(block.arrays(np.broadcast_to(np.float32(0), block.size)))


def _key(block: Block) -> str:
    kind, path = block.config.key("layer"), _names(block)[0]
    name = re.sub(r"^(forward\.|backward\.)+", "", path)
    key = _KEYS.get(name, "b" if block.role == "bias" else "W")
    if kind == "batchnormalization":
        return "gamma" if name == "scale" else "beta"
    if kind == "gravesbidirectionallstm":
        return key + path[0].upper()
    if encoder := re.match(r"encoder_(\d+)\.", name):
        return f"e{encoder[1]}{key}"
    return key


def _noise(block: Block) -> list[WeightNoise]:
    layer, names = block.config, _names(block)
    if block.role == "scale" or any(word in layer.key("layer") for word in _WITHOUT_NOISE):
        return []
    if not layer.get("weightNoise"):  # before 1.0 it was a flag, for the weights of the input
        keep, is_on = layer.get("dropOut") or 1, layer.findings.settings.get("useDropConnect")
        applies = is_on and keep != 1 and _key(block).startswith("W")
        return [WeightNoise(name, "bernoulli", (keep,), False) for name in names if applies]
    noise = layer.child(layer["weightNoise"])
    if block.role == "bias" and not (noise.get("applyToBias") or noise.get("applyToBiases")):
        return []
    if noise.key("noise") == "weight":
        kind, settings = _distribution(noise)
        return [WeightNoise(name, kind, settings, noise.get("additive", True)) for name in names]
    if noise.key("noise") != "dropconnect":
        raise Unsupported(noise.kind)
    if noise.get("weightRetainProbSchedule"):
        raise Unsupported("DropConnect with a schedule")
    return [WeightNoise(name, "bernoulli", (noise["weightRetainProb"],), False) for name in names]


def _distribution(noise: Config) -> tuple[str, tuple[float, ...]]:
    data = noise.get("distribution", {}, dict)
    distribution = noise.child({"@class": data["type"], **data} if "type" in data else data)
    kind, *keys = _DISTRIBUTIONS.get(distribution.key("distribution"), ("",))
    if not kind or distribution.get("numberOfTrials", 1) != 1:
        raise Unsupported(f"weight noise from {distribution.kind}")
    return kind, tuple(distribution[key] for key in keys)


def _constraints(block: Block, constraint: Config) -> list[Constraint]:
    kind = constraint.key("constraint")
    if kind not in ("maxnorm", "minmaxnorm", "unitnorm", "nonnegative"):
        raise Unsupported(constraint.kind)
    keys = constraint.get("params", ())
    if block.config.custom() and set(keys) - {"W", "b"}:
        raise Unsupported(f"{constraint.kind} of {', '.join(keys)}")
    if _key(block) not in keys:
        return []
    if kind == "nonnegative":
        return [Constraint(((name, ()),)) for name in _names(block)]
    if kind == "unitnorm":
        limits = 1.0, 1.0, 1.0, 0.0
    else:
        high = constraint["maxNorm" if kind == "maxnorm" else "max"]
        rate, eps = constraint.get("rate", 1.0), constraint.get("epsilon", 1e-6)
        limits = constraint.get("min", 0.0), high, rate, eps
    return [Constraint(x, limits) for x in _norms(block, constraint.get("dimensions", ()))]


def _norms(
    block: Block, dimensions: Sequence[int]
) -> list[tuple[tuple[str, tuple[int, ...]], ...]]:
    """The weights that share their norms, each with the places of the axes that those run over.

    Each number is labelled by its norm, and the labels are rearranged as the numbers are.
    """
    shape = (1,) * (2 - len(block.shape)) + block.shape  # DL4J's vectors are rows
    over = {x + len(shape) * (x < 0) for x in dimensions or range(len(shape))}
    kept = [1 if place in over else size for place, size in enumerate(shape)]
    labels = np.broadcast_to(np.arange(math.prod(kept), dtype="int32").reshape(kept), shape)
    groups: dict[bytes, list[tuple[str, tuple[int, ...]]]] = {}
    for name, own in block.arrays(labels.ravel(block.order)).items():
        places = tuple(i for i in range(own.ndim) if not np.diff(own, axis=i).any())
        distinct = own.max(places)
        if len(np.unique(distinct)) < distinct.size:
            raise Unsupported(f"a constraint over the dimensions {list(dimensions)} of {name}")
        groups.setdefault(distinct.tobytes(), []).append((name, places))
    return list(map(tuple, groups.values()))
