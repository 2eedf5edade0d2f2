"""The table of operators, and how one is called.

An operator is a function whose positional parameters are the node's inputs and whose keywords are
its attributes. What was an attribute in one opset and is an input in the next is one parameter.
A keyword `node` gets the `NodeInfo`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from netkiln.errors import FormatError
from netkiln.interop.onnx.positional import from_array, numbered
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Formula
from netkiln.serialization.kinds import checked
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class NodeInfo(NamedTuple):
    opset: int
    outputs: int
    training: bool = False


class Operator:
    """`static` inputs must be known at import, and arrive as Python lists or numbers.

    `weights` gives the name under which a constant input is trained. A function with `**settings`
    passes them on to the function `shared`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static: str = "",
        weights: Mapping[int, str] | None = None,
        shared: Callable[..., Any] | None = None,
    ) -> None:
        self.function, self.weights = function, weights or {}
        own = _parameters(function)
        self._inputs = [x for x in own if x.kind in (x.POSITIONAL_OR_KEYWORD, x.VAR_POSITIONAL)]
        named = [x for x in [*own, *_parameters(shared or function)] if x.kind is x.KEYWORD_ONLY]
        self._by_name = {x.name: x for x in [*self._inputs, *named]}
        self._takes_context = self._by_name.pop("node", None) is not None
        self.static = {at: x.name for at, x in enumerate(self._inputs) if x.name in static.split()}

    def check_attributes(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            if name not in self._by_name:
                raise FormatError(f"Its attribute {name!r} is not supported.")
            if name != "body":
                checked(f"Its attribute {name!r}", value, self._by_name[name].annotation)

    def check(self, operands: Sequence[Any], attributes: Mapping[str, Any]) -> None:
        """Whether the function can be called with these, going by its signature."""
        self.check_attributes(attributes)
        repeats = self._inputs[-1].kind is inspect.Parameter.VAR_POSITIONAL
        if not operands or (len(operands) > len(self._inputs) and not repeats):
            raise FormatError(f"It cannot take {len(operands)} inputs.")
        given = set(attributes)
        for index, x in enumerate(operands):
            parameter = self._inputs[min(index, len(self._inputs) - 1)]
            what = f"Its input {parameter.name!r}"
            if parameter.name in attributes:
                raise FormatError(f"{what} is also given as an attribute.")
            if x is None:
                checked(what, x, parameter.annotation)
            elif index in self.static and isinstance(x, np.ndarray):
                checked(what, x.tolist(), parameter.annotation)
            given.add(parameter.name)
        for name, x in self._by_name.items():
            if name not in given and x.default is x.empty and x.kind is not x.VAR_POSITIONAL:
                raise FormatError(f"It lacks its input or attribute {name!r}.")

    def __call__(
        self,
        operands: Sequence[Tensor | Array | None],
        attributes: Mapping[str, Any],
        context: NodeInfo,
    ) -> list[Tensor]:
        self.check(operands, attributes)
        arguments = [self._argument(index, x) for index, x in enumerate(operands)]
        extra = {"node": context} if self._takes_context else {}
        results = members(self.function(*arguments, **attributes, **extra))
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


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """One without an annotation is a tensor."""
    found = inspect.signature(
        function, eval_str=True, locals={"Size": int | Formula}
    ).parameters.values()
    return [x.replace(annotation=Tensor) if x.annotation is x.empty else x for x in found]


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **options: Any) -> Callable[[Function], Function]:
    """Register a function for these kinds of node, with the options of `Operator`."""

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, **options)))
        return function

    return register


def one_of(attribute: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise FormatError(f"{attribute}={value!r} is not supported, only {choices}.")


def together(what: str, *columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    if len(set(map(len, columns))) > 1:
        raise FormatError(f"Its {what} do not agree in number: {list(map(len, columns))}.")
    return list(zip(*columns))
