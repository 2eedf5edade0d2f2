"""Preprocessors that change values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from netkiln import ops
from netkiln.data.axes import axis_names
from netkiln.errors import UsageError
from netkiln.layers.degenerate import refuse_one_value
from netkiln.layers.shaping import as_float
from netkiln.module.layer import Layer, Preprocessor, Scope
from netkiln.support.arguments import real_number, whole_number
from netkiln.tensor.core import Tensor

LARGE_OFFSET = 2**10
"""In units of the result. Beyond it, float32 would keep fewer than four digits of that."""


@dataclass(frozen=True)
class Rescale(Preprocessor):
    """x * scale + offset, as floats."""

    scale: float
    offset: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("scale of Rescale", self.scale)
        real_number("offset of Rescale", self.offset)

    @property
    def _has_large_offset(self) -> bool:
        return abs(self.offset) > LARGE_OFFSET

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        if self._has_large_offset:
            return (x.astype("float64") * self.scale + self.offset).astype(scope.dtype)
        return as_float(scope, x) * self.scale + self.offset


@dataclass(frozen=True)
class Clip(Preprocessor):
    """x held between `low` and `high`, as floats. None is no bound."""

    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        low = float("-inf") if self.low is None else real_number("low of Clip", self.low)
        if self.high is not None:
            real_number("high of Clip", self.high, low)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.clip(as_float(scope, x), self.low, self.high)


@dataclass(frozen=True)
class OneHot(Preprocessor):
    """Each whole number from 0 to size - 1 as a vector along `axis`. Any other is an error.

    The axis comes last, or takes the place of one of that name and of size 1.
    """

    size: int
    axis: str = "C"

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("size of OneHot", self.size)
        axis_names([self.axis])

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        if self.axis not in x.axes:
            return ops.one_hot(x, self.size, self.axis, scope.dtype)
        vectors = ops.one_hot(x.squeeze(self.axis), self.size, self.axis, scope.dtype)
        return vectors.transpose(*x.axes)


@dataclass(frozen=True)
class L2Normalize(Preprocessor):
    """x / max(|x|, eps), with the Euclidean length |x| taken over `axes`."""

    axes: str = "C"
    eps: float = 1e-12

    def __post_init__(self) -> None:
        super().__post_init__()
        if not axis_names(self.axes):
            raise UsageError('axes of L2Normalize must name an axis, such as "C".')
        real_number("eps of L2Normalize", self.eps, 1e-18)  # its square is still a float32

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        refuse_one_value(scope, x, axis_names(self.axes), "Leave the layer out.")
        # The bound goes under the root, whose slope at zero is infinite.
        return x / ops.sqrt(ops.clip((x * x).sum(*axis_names(self.axes)), self.eps**2))


@dataclass(frozen=True)
class StopGradient(Preprocessor):
    """x itself, but no gradient flows back through it."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.stop_gradient(x)


@dataclass(frozen=True)
class Lambda(Preprocessor):
    """A function on tensors as a layer: `Lambda(lambda a, b: abs(a - b))`."""

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.function, Layer):
            raise UsageError(f"{self.function} is a layer already. Use it without Lambda.")
        if not callable(self.function):
            raise UsageError(f"Lambda takes a function on tensors, but got {self.function!r}.")

    def __repr__(self) -> str:
        function = getattr(self.function, "__name__", repr(self.function))
        return f"Lambda({function}, name={self.name!r})" if self.name else f"Lambda({function})"

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        return self.function(*inputs)
