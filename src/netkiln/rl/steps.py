"""Compiled steps for networks with any number of inputs, with or without memory."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netkiln import Model, Tensor, compile, remembering, settings
from netkiln.rl.networks import Plan
from netkiln.rl.types import Array, Step


def compiled(function: Callable[..., Any], *axes: str, seed: int = 0) -> Step:
    """`nk.compile`, with the axes of the arguments by position."""
    named = {f"x{place}": names for place, names in enumerate(axes)}

    def by_name(**tensors: Tensor) -> Any:
        return function(*tensors.values())

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in named]
    by_name.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return compile(seed=seed, **named)(by_name)


class Reader:
    """Runs a network on what an agent has seen: the observation's arrays, then any states."""

    def __init__(self, network: Model, plan: Plan) -> None:
        self.network, self.fields = network, len(plan.fields)
        self.is_recurrent = plan.is_recurrent
        self._states: dict[str, Tensor] = {}
        if self.is_recurrent:
            blank = [np.zeros((1, 1, *x.shape), x.dtype) for x in plan.fields]
            for array, field in zip(blank, plan.fields):
                array += np.reshape(field.starts, field.shape) if field.starts else 0
            with settings(engine="numpy"):
                compiled(self._find_states, *plan.arguments)(*blank)
        self.arguments = [*plan.arguments, *(" ".join(x.axes) for x in self._states.values())]

    def __call__(self, seen: Sequence[Tensor], training: bool = False) -> tuple[Any, list[Tensor]]:
        """The outputs, and the states that follow."""
        observations, states = seen[: self.fields], seen[self.fields :]
        if not self.is_recurrent:
            return self.network(*observations, training=training), []
        with remembering(dict(zip(self._states, states))) as memory:
            outputs = self.network(*observations, training=training)
        return outputs, [memory.last[name].transpose(*x.axes) for name, x in self._states.items()]

    def first_states(self, count: int) -> list[Array]:
        sizes = ([x.size(axis) for axis in x.axes[1:]] for x in self._states.values())
        return [np.zeros((count, *shape), "float32") for shape in sizes]

    def one_step(self, observations: list[Array], states: list[Array]) -> list[Array]:
        """The arguments for a single step of each row."""
        return [x[:, None] for x in observations] + states if states else observations

    def _find_states(self, *observations: Tensor) -> None:
        with remembering() as memory:
            self.network(*observations)
        self._states = {name: x.transpose("N", ...) for name, x in memory.last.items()}
