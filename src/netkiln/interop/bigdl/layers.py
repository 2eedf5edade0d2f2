"""The layers that BigDL's modules need besides the public ones. This needs no protobuf."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import numpy as np

from netkiln import ops
from netkiln.data.axes import axis_names
from netkiln.errors import ShapeError
from netkiln.interop.importing import common_start
from netkiln.ir.sizes import Size, product
from netkiln.layers.common import as_float
from netkiln.layers.dense import OUT
from netkiln.layers.distance import root
from netkiln.layers.embedding import Embedding
from netkiln.module.layer import Layer, Preprocessor, Scope
from netkiln.module.regularizers import Regularizer
from netkiln.support.arguments import look_up, real_number
from netkiln.tensor.core import Operand, Tensor

__all__ = [
    "Bilinear",
    "Function",
    "LookupTable",
    "Penalized",
    "Rename",
    "Reshape",
    "Select",
    "Weighted",
]


@dataclass(frozen=True)
class Rename(Preprocessor):
    """Give the axes these names, in order."""

    axes: str

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        names = axis_names(self.axes)
        if len(names) != len(x.axes):
            raise ShapeError(f"It takes an input with the axes ({', '.join(names)}), but got {x}.")
        return x.rename(**dict(zip(x.axes, names)))


@dataclass(frozen=True)
class Reshape(Preprocessor):
    """The same elements along `axes` of `sizes`: 0 copies the size in that place, -1 infers it."""

    axes: str
    sizes: tuple[int, ...]

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        old = x.node.shape
        new: list[Size] = [size or old[place] for place, size in enumerate(self.sizes)]
        if -1 in new:
            new[new.index(-1)] = product(old) // -product(new)
        # Axes that stay as they are keep their masks.
        front = common_start(old, new)
        back = common_start(old[front:][::-1], new[front:][::-1])
        before, after = x.axes[:front], x.axes[len(old) - back :]
        parts = {f"Part{place}": new[place] for place in range(front, len(new) - back)}
        y = x.merge(Whole=x.axes[front : len(old) - back]).split("Whole", **parts)
        return Rename(self.axes).forward(scope, y.transpose(*before, *parts, *after))


@dataclass(frozen=True)
class Select(Preprocessor):
    """One place of an axis, counted from 0 or from the end, without that axis."""

    axis: str
    index: int

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.slice(x, self.axis, self.index, self.index + 1 or None).squeeze(self.axis)


WEIGHTED: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "multiply": ("scale", lambda x, scale: x * scale),
    "add": ("bias", lambda x, bias: x + bias),
}


@dataclass(frozen=True)
class Weighted(Layer):
    """An elementwise function of the input and one weight, which has the input's `axes`."""

    function: str
    axes: str = ""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        name, function = look_up("BigDL function", self.function, WEIGHTED)
        sizes = {axis: x.size(axis) for axis in axis_names(self.axes)}
        return function(as_float(scope, x), scope.weight(name, int(name == "scale"), **sizes))


@dataclass(frozen=True)
class Bilinear(Layer):
    """y[k] = a . kernel[k] . b + bias[k], with `kernel` (units, size of a, size of b)."""

    units: int
    _: KW_ONLY
    bias: bool = True

    def forward(self, scope: Scope, a: Tensor, b: Tensor) -> Tensor:
        sizes = {OUT: self.units, "C": a.size("C"), "C_other": b.size("C")}
        partial = ops.dot(a, scope.weight("kernel", **sizes), "C")
        y = ops.dot(partial, b.rename(C="C_other"), "C_other").rename(**{OUT: "C"})
        return y + scope.weight("bias", 0, C=self.units) if self.bias else y


@dataclass(frozen=True, kw_only=True)
class LookupTable(Embedding):
    """An embedding whose row `fixed` does not train, and which shortens each row that it reads to
    `max_norm` in the p-norm. The gradient passes that by."""

    fixed: int | None = None
    max_norm: float | None = None
    p: float = 2.0

    def forward(self, scope: Scope, ids: Tensor) -> Tensor:
        rows = super().forward(scope, ids)
        values = ops.stop_gradient(rows)
        if self.fixed is not None:
            rows = ops.where(ids == self.fixed, values, rows)
        if self.max_norm is None:
            return rows
        norms = root((abs(values) ** self.p).sum("C"), self.p)
        limited = ops.where(
            norms > self.max_norm, values * (self.max_norm / (norms + 1e-7)), values
        )
        return limited + (rows - values)


Strengths: TypeAlias = tuple[tuple[float, float], ...]
"""Those of L1 and L2 for each of some equal blocks along a weight's last axis, such as gates."""


@dataclass(frozen=True)
class Penalized(Regularizer):
    """A layer whose weights, by name, get l1 * sign(w) + l2 * w added to their gradients."""

    strengths: tuple[tuple[str, Strengths], ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, pairs in self.strengths:
            for strength in itertools.chain(*pairs):
                real_number(f"A penalty on {name!r}", strength)

    def penalties(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {name: _penalty(weights[name], pairs) for name, pairs in self.strengths}


def _penalty(weight: Tensor, pairs: Strengths) -> Tensor:
    l1: Operand
    l2: Operand
    if len(set(pairs)) == 1:
        l1, l2 = pairs[0]
    else:
        axis = weight.axes[-1]
        columns = np.repeat(pairs, weight.size(axis) // len(pairs), 0).T
        l1, l2 = (ops.constant(x, axis, weight.dtype) for x in columns)
    return l1 * ops.sign(weight) + l2 * weight


def _masking(x: Tensor, value: float) -> Tensor:
    is_data = (x != value).astype(x.dtype).max(*x.axes[2:]) > 0
    return ops.where(is_data, x, 0)


def _normalized(x: Tensor, p: float, eps: float) -> Tensor:
    if p > 1e300:  # Scala's Double.MaxValue stands for infinity
        return x / (abs(x).max("C") + eps)
    return x / root((abs(x) ** p).sum("C") + eps, p)


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    squares = math.prod(((x * x).sum("C") + 1e-12 for x in (a, b)), start=1)
    return (a * b).sum("C") * squares**-0.5


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "abs": abs,
    "cosine": _cosine,
    "divide": lambda a, b: a / b,
    "dot": lambda a, b: ops.dot(a, b, "C"),
    "exp": ops.exp,
    "hard_shrink": lambda x, limit: ops.where(abs(x) > limit, x, 0),
    "hard_sigmoid": lambda x: ops.clip(0.2 * x + 0.5, 0, 1),
    "log": ops.log,
    "log_sigmoid": lambda x: -ops.softplus(-x),
    "masking": _masking,
    "minimum": lambda *x: functools.reduce(ops.minimum, x),
    "normalize": _normalized,
    "power": lambda x, power, scale, shift: (shift + scale * x) ** power,
    "soft_shrink": lambda x, limit: x - ops.clip(x, -limit, limit),
    "softplus": lambda x, beta: ops.softplus(beta * x) / beta,
    "softsign": lambda x: x / (1 + abs(x)),
    "tanh_shrink": lambda x: x - ops.tanh(x),
    "threshold": lambda x, limit, value: ops.where(x <= limit, value, x),
}


@dataclass(frozen=True)
class Function(Preprocessor):
    """A function of BigDL that no other layer computes. `settings` follow the inputs."""

    function: str
    settings: tuple[float, ...] = ()

    def forward(self, scope: Scope, *inputs: Tensor) -> Tensor:
        function = look_up("BigDL function", self.function, FUNCTIONS)
        return function(*(as_float(scope, x) for x in inputs), *self.settings)
