"""Compiled steps for networks with any number of inputs, with or without memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netkiln.data.padding import Argument
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.ir.graph import Array
from netkiln.jit.step import Step
from netkiln.module.recurrence import Carrier, remembering
from netkiln.ops.operands import explaining_tensors
from netkiln.rl.networks import Trunk
from netkiln.tensor.core import Tensor, placeholder
from netkiln.tensor.trace import tracing


def compiled(function: Callable[..., Any], *axes: str, seed: int) -> Step:
    """`nk.compile`, with the axes of the arguments by position."""
    arguments = [Argument.parse(f"x{place}", names) for place, names in enumerate(axes)]
    return Step(explaining_tensors()(function), arguments, seed)


class Runner:
    """Runs a network on what an agent has seen: the observation's arrays, then any states."""

    def __init__(self, network: Model, plan: Trunk) -> None:
        self.network, self.fields, self._carrier = network, len(plan.fields), Carrier({})
        if plan.is_recurrent:
            with tracing(), remembering() as memory:
                network(*(placeholder(port.type) for port in network_of(network).ports))
            self._carrier = Carrier(memory.last)
        self.arguments = [*plan.arguments, *(" ".join(x.axes) for x in self._carrier.arguments)]

    def __call__(self, seen: Sequence[Tensor], training: bool = False) -> tuple[Any, list[Tensor]]:
        """The outputs, and the states that follow."""
        run = functools.partial(self.network, *seen[: self.fields], training=training)
        states = seen[self.fields :]
        return self._carrier.run(run, states, seen[0].extents["N"]) if states else (run(), [])

    def first_states(self, count: int) -> list[Array]:
        shapes = ([size or count for size in x.values()] for x in self._carrier.sizes.values())
        return [np.zeros(shape, "float32") for shape in shapes]

    def one_step(self, observations: list[Array], states: list[Array]) -> list[Array]:
        """The arguments for a single step of each row."""
        return [x[:, None] for x in observations] + states if states else observations
