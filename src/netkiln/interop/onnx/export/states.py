"""A model's recurrent states as further inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.graph.causality import starts_from_zeros
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.graph.streaming import first_chunk
from netkiln.ir.graph import Type
from netkiln.ir.sizes import symbol
from netkiln.module.recurrence import Carrier
from netkiln.tensor.core import Tensor


class ExportedStates:
    """Zeros start a sequence. Where a layer starts otherwise, a last state says who has begun."""

    def __init__(self, model: Model) -> None:
        _, last = first_chunk(model)
        self._network, self._carrier = network_of(model), Carrier(last)
        self._has_flag = not all(map(starts_from_zeros, last.values()))
        self.axes, self.types = list[tuple[str, ...]](), list[Type]()
        for name, sizes in self._carrier.sizes.items():
            extents = {BATCH: symbol(BATCH)} | dict(last[name].extents)
            self.axes.append(tuple(sizes))
            self.types.append(Type(tuple(extents[axis] for axis in sizes), last[name].dtype))
        if self._has_flag:
            self.axes.append((BATCH,))
            self.types.append(Type((symbol(BATCH),), "bool"))

    def run(self, tensors: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """The outputs and the next states, from the model's inputs and then the states."""
        count, flags = len(self._network.ports), []
        inputs, states = tensors[:count], tensors[count:]
        rows = inputs[0].extents[BATCH]
        if self._has_flag:
            *kept, has_begun = states
            states = [ops.mask(x, has_begun) for x in kept]
            flags = [has_begun | True]
        outputs, last = self._carrier.run(lambda: self._network.infer(*inputs), states, rows)
        return outputs, last + flags
