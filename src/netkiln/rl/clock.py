"""Where a run stands. Schedules and draws follow from it, however the run is cut into calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias, get_args

from netkiln import ops
from netkiln.ops.random import call_key, drawing, step_key
from netkiln.rl.transitions import zeros
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable

Purpose: TypeAlias = Literal["act", "noise", "step", "train"]


class Clock:
    """`steps` counts over all environments, and `ticks` the times that they stepped together."""

    def __init__(self, seed: int, worker: int = 0) -> None:
        self.key = Variable(call_key(seed, worker), "Word")
        self.steps, self.ticks = zeros("int64"), zeros("int64")
        self.horizon = zeros("int64")
        """The steps at which schedules end."""
        self.lag = 0
        """The steps that an update gathers. Schedules go by the first, so the last one counts."""

    @property
    def remaining(self) -> Tensor:
        """The share of the run that is still to come."""
        done = (self.steps - self.lag).astype("float32") / ops.maximum(self.horizon, 1)
        return ops.clip(1 - done, 0, 1)

    @contextmanager
    def drawing(self, purpose: Purpose, *, timeless: bool = False) -> Iterator[None]:
        """Let the draws in a block follow from the seed, their purpose and the tick alone."""
        key = step_key(self.key.node, ops.constant(get_args(Purpose).index(purpose)).node)
        with drawing(key if timeless else step_key(key, self.ticks.node)):
            yield
