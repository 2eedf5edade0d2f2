"""Gradients that come from outside a step, as arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from netkiln.data.arrays import clean
from netkiln.data.padding import Argument
from netkiln.errors import ShapeError
from netkiln.jit.step import Step
from netkiln.support import forks
from netkiln.support.arguments import look_up
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Weight


class GradientFeed:
    """Calls `update` on arrays, through one compiled step for each set of names."""

    def __init__(
        self,
        weights: Mapping[str, Weight],
        update: Callable[[Mapping[str, Tensor]], None],
        concurrent: bool,
    ) -> None:
        self.weights, self.update, self.concurrent = weights, update, concurrent
        self._steps: dict[tuple[str, ...], Step] = {}
        self._turn = nullcontext() if concurrent else forks.new_lock()

    def __reduce__(self) -> Any:
        return GradientFeed, (self.weights, self.update, self.concurrent)

    def __call__(self, gradients: Mapping[str, Any]) -> None:
        arrays = {name: self._array(name, value) for name, value in gradients.items()}
        names = tuple(sorted(arrays))
        step = self._steps.get(names) or self._steps.setdefault(names, self._step(names))
        with self._turn:
            step(*map(arrays.get, names))

    def _array(self, name: str, value: Any) -> Any:
        weight = look_up("weight", name, self.weights)
        like = weight.cell
        is_clean = type(value) is np.ndarray and value.dtype == like.dtype
        array = value if is_clean else clean(value, f"The gradient of {name!r}", weight.dtype)
        if array.shape != like.shape:
            raise ShapeError(
                f"The gradient of {name!r} must have the shape {like.shape}, but has the shape "
                f"{array.shape}. Its axes are ({', '.join(weight.axes)})."
            )
        return array

    def _step(self, names: tuple[str, ...]) -> Step:
        arguments = [Argument(name, self.weights[name].axes, frozenset()) for name in names]
        return Step(lambda *tensors: self.update(dict(zip(names, tensors))), arguments)
