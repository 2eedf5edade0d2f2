"""An agent's network as a function of observations, with or without memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.data.padding import Argument
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.ir.graph import Array
from netkiln.module.layer import Node
from netkiln.module.recurrence import Carrier, remembering
from netkiln.rl.actions import Actions
from netkiln.rl.layers.ends import expected
from netkiln.rl.masks import KEY
from netkiln.rl.networks import Trunk
from netkiln.rl.transitions import Observation, mapped, zeros
from netkiln.tensor.core import Tensor, broadcast, placeholder
from netkiln.tensor.trace import tracing


def arguments_for(axes: Iterable[str], *, any_count: bool = False) -> list[Argument]:
    """Those of a step, from their axes. N has a fixed size unless it may have `any_count`."""
    variable = frozenset(["N"] if any_count else [])
    return [Argument(f"x{i}", tuple(names.split()), variable) for i, names in enumerate(axes)]


def for_acting(outputs: Any) -> Any:
    return outputs["policy"] if isinstance(outputs, Mapping) else outputs


class Actor:
    """Runs a network one step at a time."""

    def __init__(self, network: Model, plan: Trunk, actions: Actions) -> None:
        self.network, self.plan, self.actions = network, plan, actions
        self._policies: dict[bool, Model] = {}
        self._states: Mapping[str, Mapping[str, int | None]] = {}
        if plan.is_recurrent:
            with tracing(), remembering(max_length=None) as memory:
                network(*(placeholder(port.type) for port in network_of(network).ports))
            self._states = Carrier(memory.last).sizes

    def __call__(self, seen: Observation, training: bool = False) -> tuple[Any, tuple[Tensor, ...]]:
        """The network's outputs, and the memory that follows."""
        if not self.plan.is_recurrent:
            return self.network(*seen.inputs, training=training), ()
        with remembering(dict(zip(self._states, seen.memory)), max_length=None) as memory:
            memory.takes_any_length = True
            outputs = self.network(*(x.expand(T=1) for x in seen.inputs), training=training)
        last = zip(map(memory.last.__getitem__, self._states), seen.memory)
        states = tuple(broadcast(new, old.extents).transpose(*old.axes) for new, old in last)
        return mapped(lambda x: x.squeeze("T"), outputs), states

    def along(self, seen: Observation, first: Tensor, length: int) -> Any:
        """The outputs in training, for sequences of steps that follow each other along N."""
        if not seen.memory:
            return self(seen, training=True)[0]

        def step(memory: tuple[Tensor, ...], now: Any) -> Any:
            memory = mapped(lambda x: ops.where(now[1], 0, x), memory)
            return self(Observation(now[0], None, memory), training=True)[::-1]

        inputs, first, memory = mapped(
            lambda x: x.split("N", N=None, Step=length), (seen.inputs, first, seen.memory)
        )
        start = mapped(lambda x: ops.slice(x, "Step", 0, 1).squeeze("Step"), memory)
        outputs = ops.scan(step, start, (inputs, first), "Step")[1]
        return mapped(lambda x: x.merge(N="N Step"), outputs)

    def policy_output(self, seen: Observation) -> tuple[Tensor, tuple[Tensor, ...]]:
        """What to choose an action by, and the memory that follows."""
        outputs, memory = self(seen)
        return seen.allowed(expected(for_acting(outputs))), memory

    def model(self, last: Callable[[Node], Node] = lambda x: x, **more: Input) -> Model:
        """One on the same weights that gives the policy's output, after a `last` step."""
        inputs = self.plan.inputs()
        return Model(inputs | more, last(for_acting(self.network(*inputs.values()))), seed=0)

    def policy(self, has_masks: bool) -> Model:
        """From observations, and perhaps a mask, to the best actions."""
        if has_masks not in self._policies:
            masks, time = {}, {"T": None} if self.plan.is_recurrent else {}
            if has_masks:
                name = "mask" if KEY in self.plan.inputs() else KEY
                masks[name] = Input(**time, C=self.actions.choices, dtype="bool")
            best = self.actions.best
            self._policies[has_masks] = self.model(lambda x: best(x, *masks.values()), **masks)
        return self._policies[has_masks]

    def axes(self, has_masks: bool, has_memory: bool = True) -> list[str]:
        """Those of an observation's leaves."""
        axes = [" ".join(["N", *names]) for names in self.plan.axes]
        axes += ["N C"] if has_masks else []
        return axes + [" ".join(sizes) for sizes in self._states.values() if has_memory]

    def observation(self, leaves: Sequence[Tensor], has_masks: bool) -> Observation:
        """From its leaves, whose axes count by place."""
        named = [
            x.rename(**dict(zip(x.axes, names.split())))
            for x, names in zip(leaves, self.axes(has_masks))
        ]
        fields = len(self.plan.fields)
        mask = named[fields] if has_masks else None
        return Observation(tuple(named[:fields]), mask, tuple(named[fields + has_masks :]))

    def variables(self, count: int, has_masks: bool) -> Observation:
        """Zeros for what so many environments show."""
        inputs = (
            zeros(field.dtype, N=count, **dict(zip(axes, field.shape)))
            for field, axes in zip(self.plan.fields, self.plan.axes)
        )
        mask = zeros("bool", N=count, C=self.actions.choices) if has_masks else None
        memory = (zeros("float32", **{**sizes, "N": count}) for sizes in self._states.values())
        return Observation(tuple(inputs), mask, tuple(memory))

    def first_memory(self, count: int) -> list[Array]:
        shapes = ([size or count for size in x.values()] for x in self._states.values())
        return [np.zeros(shape, "float32") for shape in shapes]
