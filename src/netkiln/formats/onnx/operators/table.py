"""The table of operators, and how one is called.

An operator is a function whose positional parameters are the node's inputs and whose keywords are
its attributes. What was an attribute in one opset and is an input in the next is one parameter.
A keyword `node` gets the `Context`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from netkiln.errors import FormatError
from netkiln.formats.onnx.positional import from_array, numbered
from netkiln.ir.graph import Array
from netkiln.layers.node import leaves
from netkiln.tensor.core import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Context(NamedTuple):
    opset: int
    outputs: int
    training: bool = False


class Operator:
    """`static` inputs must be known at import, and arrive as Python lists or numbers.

    `weights` gives the name under which a constant input is trained.
    """

    def __init__(
        self, function: Callable[..., Any], static: str, weights: Mapping[int, str]
    ) -> None:
        self.function, self.weights = function, weights
        self._parameters = list(inspect.signature(function).parameters)
        self.static = {self._parameters.index(name): name for name in static.split()}

    def unknown(self, attributes: Collection[str]) -> list[str]:
        """An operator with `**settings` leaves it to the function that it passes them to."""
        known = attributes if "settings" in self._parameters else self._parameters
        return [name for name in attributes if name not in known or name == "node"]

    def __call__(
        self,
        operands: Sequence[Tensor | Array | None],
        attributes: Mapping[str, Any],
        context: Context,
    ) -> list[Tensor]:
        arguments = [self._argument(index, x) for index, x in enumerate(operands)]
        extra = {"node": context} if "node" in self._parameters else {}
        results = leaves(self.function(*arguments, **attributes, **extra))
        if len(results) < context.outputs:
            raise FormatError(f"Only its first {len(results)} of {context.outputs} outputs exist.")
        return [numbered(y) for y in results[: context.outputs]]

    def _argument(self, index: int, x: Tensor | Array | None) -> Any:
        if isinstance(x, np.ndarray):
            return x.tolist() if index in self.static else from_array(x)
        if x is not None and index in self.static:
            raise FormatError(
                f"Its input {self.static[index]!r} depends on the data, but must be a constant or "
                "follow from sizes."
            )
        return x


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, static: str = "", weights: Mapping[int, str] | None = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, static, weights or {})))
        return function

    return register


def one_of(attribute: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise FormatError(f"{attribute}={value!r} is not supported, only {choices}.")
