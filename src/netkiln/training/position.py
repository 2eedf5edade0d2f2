"""How far a trainer has come."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from netkiln.checkpoint.variables import prefixed, under
from netkiln.data.batches import Plan
from netkiln.ir.graph import Array
from netkiln.metrics.base import Metric
from netkiln.serialization.kinds import checked
from netkiln.tensor.variables import Variable
from netkiln.training.accumulator import MetricAccumulator


class Epoch(NamedTuple):
    """The number of finished epochs, and the plan of the next one if it has begun."""

    finished: int = 0
    plan: Plan | None = None


class Position:
    """The counters are variables of the step, so they change in one go with the weights.

    `epoch` is replaced whole. So an interrupt between any two instructions leaves a valid position.
    """

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self.steps = Variable(0, dtype="int64", name="steps")
        self.steps_in_epoch = Variable(0, dtype="int64", name="steps_in_epoch")
        self.epoch, self.tally = Epoch(), MetricAccumulator(metrics)
        self.carried: dict[str, Array] = {}
        """The state of the recurrent layers between two chunks."""

    def begin(self, plan: Plan) -> int:
        """Open an epoch, or go on with the open one. It gives the number of steps that are done."""
        if self.epoch.plan != plan:
            self.epoch = Epoch(self.epoch.finished)
            self.tally.reset()
            self.steps_in_epoch.assign(0)
            self.carried = {}
            self.epoch = Epoch(self.epoch.finished, plan)
        return int(self.steps_in_epoch.numpy())

    def finish(self) -> None:
        self.epoch = Epoch(self.epoch.finished + 1)

    def mark(self) -> Callable[[], None]:
        """A function that comes back to this position."""
        counts = [(x.cell, x.cell.read()) for x in (self.steps, self.steps_in_epoch)]
        epoch, carried, rewind_tally = self.epoch, self.carried, self.tally.mark()

        def rewind() -> None:
            for cell, count in counts:
                cell.write(count)
            rewind_tally()
            self.epoch, self.carried = epoch, carried

        return rewind

    def arrays(self) -> dict[str, Array]:
        arrays = {"steps": self.steps.numpy()}
        if self.epoch.plan is not None:
            arrays["steps_in_epoch"] = self.steps_in_epoch.numpy()
            arrays |= prefixed("tally/", self.tally.arrays())
            arrays |= prefixed("carried/", self.carried)
        return arrays

    def restore(self, epoch: Epoch, arrays: Mapping[str, Array]) -> None:
        counts = ["steps"] if epoch.plan is None else ["steps", "steps_in_epoch"]
        checked("Its position", arrays, dict.fromkeys(counts, object))
        self.steps.assign(arrays["steps"])
        self.steps_in_epoch.assign(0 if epoch.plan is None else arrays["steps_in_epoch"])
        self.tally.reset(under("tally/", arrays))
        self.epoch, self.carried = epoch, under("carried/", arrays)
