"""The checks that `nk.settings(debug_nans=True)` puts around each layer, forward and backward.

A step reports the first of its checks that fails, and they are made in running order. So each may
take for granted that all before it hold. As all checks do, they skip masked positions.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from netkiln.errors import Diverged
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, current_origin, origin
from netkiln.tensor.control import check
from netkiln.tensor.core import Tensor, elementwise
from netkiln.tensor.factors import Factors
from netkiln.tensor.taps import on_own_node
from netkiln.tensor.trace import active, once_per_trace
from netkiln.tensor.variables import Variable

_FROM_INPUT = "Its input already holds NaN. Look at the data, or at the code that feeds it."
_FORWARD = "It is the first layer to give NaN."
_BACKWARD = (
    "Its backward pass is the first to give NaN. Look for a root, a logarithm or a division at "
    "zero, also in the branch that a `where` drops."
)
_FROM_OUTSIDE = (
    "The gradient of its output already holds NaN. That comes from the loss, or from other code "
    "outside this layer that uses the output."
)


class _Watch(NamedTuple):
    """A tensor, and what it means if its gradient is the first to hold NaN."""

    node: Node
    axes: tuple[str, ...]
    factors: Factors
    label: str
    message: str


class NanGuard:
    """Adds checks for NaN around the layers of one trace. A loop's gradients count as a whole."""

    def __init__(self) -> None:
        self._watches: list[_Watch] = []
        self._weights: set[Variable] = set()

    def entering(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """A layer's inputs on nodes of their own, whose gradients come from this layer alone."""
        own = tuple(x if isinstance(x, Variable) else on_own_node(x) for x in inputs)
        self._watch([x for x in own if not isinstance(x, Variable)], _BACKWARD)
        return own

    def leaving(
        self, inputs: Sequence[Tensor], variables: Mapping[str, Variable], outputs: Sequence[Tensor]
    ) -> None:
        _check_outputs(_floats(inputs), variables, _floats(outputs))
        # All uses add to a weight's gradient, and the backward pass reaches the first one last.
        if not active("A layer").in_loop:
            self._watch([x.value for x in variables.values() if x not in self._weights], _BACKWARD)
            self._weights.update(variables.values())
        self._watch(outputs, _FROM_OUTSIDE)

    def check_gradients(self, cotangents: Mapping[Node, Node]) -> None:
        for node, axes, factors, label, message in reversed(self._watches):
            if node in cotangents:
                gradient = Tensor(cotangents[node], axes, factors)
                with origin(label):
                    check(_is_clean(gradient), message, Diverged)

    def _watch(self, tensors: Iterable[Tensor], message: str) -> None:
        label = current_origin()
        self._watches += [
            _Watch(x.node, x.axes, x.factors, label, message) for x in _floats(tensors)
        ]


def nan_guard(caller: str = "A layer") -> NanGuard | None:
    """The guard of the step that is being traced, or None unless `debug_nans` is set."""
    return _guard() if active(caller).debug_nans else None


@once_per_trace
def _guard() -> NanGuard:
    return NanGuard()


def _check_outputs(
    inputs: Sequence[Tensor], variables: Mapping[str, Variable], outputs: Sequence[Tensor]
) -> None:
    if not outputs:
        return
    is_clean = functools.reduce(operator.and_, map(_is_clean, outputs))
    for x in inputs:
        if active("A layer").in_scan:  # the NaN may come from a later layer, a step earlier
            is_clean |= ~_is_clean(x)
        else:
            check(is_clean | _is_clean(x), _FROM_INPUT, Diverged)
    for name, variable in variables.items():
        quoted = repr(name).replace("{", "{{").replace("}", "}}")
        check(is_clean | _is_clean(variable), f"It gives NaN, as its {quoted} holds NaN.", Diverged)
    if not inputs:
        check(is_clean, _FORWARD, Diverged)
        return
    low = functools.reduce(functools.partial(elementwise, "minimum"), (x.min() for x in inputs))
    high = functools.reduce(functools.partial(elementwise, "maximum"), (x.max() for x in inputs))
    message = _FORWARD + " Its input runs from {low:g} to {high:g}."
    check(is_clean, message, Diverged, low=low, high=high)


def _is_clean(x: Tensor) -> Tensor:
    return ~(x != x).any()


def _floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.dtype in FLOATS]
