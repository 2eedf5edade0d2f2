"""`TrainState`: all that a training run needs to go on bit for bit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.checkpoint.container import Part
from netkiln.checkpoint.variables import (
    arrays_of,
    check_fit,
    frozen_names,
    prefixed,
    set_frozen,
    under,
    with_later_slots,
)
from netkiln.data.batches import Plan
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.ir.graph import Array
from netkiln.metrics.base import Metric
from netkiln.optim.updater import Updater
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor, broadcast
from netkiln.tensor.named import joint_extents
from netkiln.tensor.variables import Variable, Weight
from netkiln.training.objective import Objective, Statistics

_ZERO = np.zeros((), "int64")


class Epoch(NamedTuple):
    """The number of finished epochs, and the plan of the next one if it has begun."""

    finished: int = 0
    plan: Plan | None = None


class TrainState:
    """The weights, the optimizer's state, the position in the data, and what goes with them.

    `export` and `restore` are the one way to and from plain values: for files, for other workers
    and for Spark. The counters are variables of the step, so they change in one go with the
    weights, and `epoch` is replaced whole. So an interrupt at any point leaves a valid state.
    """

    def __init__(self, model: Model, objective: Objective, updater: Updater, seed: int) -> None:
        self.model, self.objective, self.updater, self.seed = model, objective, updater, seed
        self.steps = Variable(0, dtype="int64", name="steps")
        """It also numbers the random draws."""
        self.steps_in_epoch = Variable(0, dtype="int64", name="steps_in_epoch")
        self.epoch, self.scores = Epoch(), MetricAccumulator(objective.scores)
        self.carried: dict[str, Array] = {}
        """The state of the recurrent layers between two chunks."""
        self.notes: dict[str, dict[str, Array]] = {}
        """What the built-in callbacks remember."""
        self.truncate: int | None = None
        """The default of `fit`, which a trainer from a DL4J file may bring along."""
        self.stopping, self.stride = False, 1
        """Not exported: whether `fit` is to stop, and its steps since it last called callbacks."""

    def variables(self, *, frozen: bool = True) -> dict[str, Variable]:
        """Those of the model and of the optimizer. Frozen ones and their slots may be left out."""
        model = {name: x for name, x in self.model.variables.items() if frozen or not x.frozen}
        found = {f"model/{name}": x for name, x in model.items()}
        for key, x in self.updater.state.items():
            if frozen or key.startswith(":") or key.rpartition(":")[0] in model:
                found[f"optimizer/{key}"] = x
        return found

    def begin_epoch(self, plan: Plan) -> int:
        """Open an epoch, or go on with the open one. It gives the number of steps that are done."""
        if self.epoch.plan != plan:
            self.epoch = Epoch(self.epoch.finished)
            self.scores.reset()
            self.steps_in_epoch.cell.write(_ZERO)
            self.carried = {}
            self.epoch = Epoch(self.epoch.finished, plan)
        return int(self.steps_in_epoch.cell.item())

    def has_passed(self, interval: int) -> bool:
        """Whether the count of steps has just reached a multiple of the interval."""
        return bool(self.steps.cell.item() % interval < self.stride)

    def export(self, *, with_model: bool = True) -> Part:
        """Plain values and arrays, as docs/saving.md has them. A file holds the model apart."""
        values: dict[str, Any] = {"seed": self.seed, "truncate": self.truncate}
        values |= {"epochs": self.epoch.finished, "plan": self.epoch.plan, "notes": (*self.notes,)}
        arrays = prefixed("optimizer/", arrays_of(self.updater.state))
        arrays["position/steps"] = self.steps.numpy()
        if self.epoch.plan is not None:
            arrays["position/steps_in_epoch"] = self.steps_in_epoch.numpy()
            arrays |= prefixed("position/tally/", self.scores.arrays())
            arrays |= prefixed("position/carried/", self.carried)
        for number, note in enumerate(self.notes.values()):
            arrays |= prefixed(f"notes/{number}/", note)
        if with_model:
            values["frozen"] = frozen_names(self.model.variables)
            values["seen"] = network_of(self.model).provenance.as_json()
            arrays |= prefixed("model/", arrays_of(self.model.variables))
        return Part(values, arrays)

    def restore(self, values: Any, arrays: Mapping[str, Array], *, with_model: bool = True) -> None:
        """Take over what `export` gave, for a trainer of the same build. Go on with `fit`."""
        finished, plan = whole_number("The number of epochs", values["epochs"], 0), values["plan"]
        slots = with_later_slots(self.updater.state, under("optimizer/", arrays))
        check_fit(self.updater.state, slots, "the optimizer")
        position = under("position/", arrays)
        counts = ["steps"] if plan is None else ["steps", "steps_in_epoch"]
        checked("Its position", position, dict.fromkeys(counts, object))
        self.truncate = checked("Its truncation", values.get("truncate"), int | None)
        if with_model:
            for name, variable in self.model.variables.items():
                variable.assign(arrays[f"model/{name}"])
            set_frozen(self.model.variables, values["frozen"])
            provenance = network_of(self.model).provenance
            provenance.forget()
            provenance.adoption(values["seen"], "The model")()
        for name, variable in self.updater.state.items():
            variable.assign(slots[name])
        self.steps.assign(position["steps"])
        self.steps_in_epoch.assign(0 if plan is None else position["steps_in_epoch"])
        self.scores.reset(under("tally/", position))
        self.seed, self.epoch = values["seed"], Epoch(finished, plan and tuple(plan))
        self.carried = under("carried/", position)
        self.notes = {key: under(f"notes/{i}/", arrays) for i, key in enumerate(values["notes"])}

    def mark(self, *, with_variables: bool = True) -> Callable[[], None]:
        """A function that rolls back to this moment.

        Unlike `export`, it leaves values on their device, and copies no frozen weight.
        """
        variables = list(self.variables().values()) if with_variables else []
        frozen = {x.lock for x in variables if isinstance(x, Weight) and x.frozen}
        changing = [x for x in variables if x.lock not in frozen]  # slots share their weight's lock
        values = [(x.cell, x.cell.remember()) for x in (*changing, self.steps, self.steps_in_epoch)]
        epoch, carried, rewind_scores = self.epoch, self.carried, self.scores.mark()

        def rewind() -> None:
            for cell, value in values:
                cell.write(value())
            rewind_scores()
            self.epoch, self.carried = epoch, carried

        return rewind


class MetricAccumulator:
    """The running statistics of the losses and metrics over one pass through the data.

    The step itself adds each batch, so the sums cost no Python and never lag the weights.
    Only what a metric keeps for every position leaves the step, and must be handed to `keep`.
    """

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics = metrics
        self.keeps_values = any(metric.keeps_all for metric in metrics.values())
        self.sums: dict[str, Variable] = {}
        self._kept: list[Mapping[str, Array]] = []

    def add(self, statistics: Statistics, counts: Tensor | None = None) -> dict[str, Tensor]:
        """Inside a step, merge a batch in unless `counts` is false, and give what is to be kept."""
        kept: dict[str, Tensor] = {}
        for name, parts in statistics.items():
            if counts is not None:
                parts = {key: ops.where(counts, x, 0).astype(x.dtype) for key, x in parts.items()}
            if self._metrics[name].keeps_all:
                kept |= {f"{name}/{key}": x for key, x in parts.items()}
                continue
            extents = joint_extents(*parts.values())
            new = {key: broadcast(x.astype("float64"), extents) for key, x in parts.items()}
            sums = {
                key: self.sum_variable(f"{name}/{key}", [x.size(a) for a in x.axes])
                for key, x in new.items()
            }
            old = {key: x.value for key, x in sums.items()}
            for key, merged in self._metrics[name].merge(old, new).items():
                sums[key].set(merged)
        return kept

    def keep(self, values: Mapping[str, Array]) -> None:
        if values:
            self._kept.append(values)

    def arrays(self) -> dict[str, Array]:
        keys = self._kept[0] if self._kept else ()
        kept = {key: np.concatenate([batch[key] for batch in self._kept]) for key in keys}
        return {key: x.cell.read() for key, x in self.sums.items()} | kept

    def statistics(self) -> dict[str, dict[str, Array]]:
        return {name: {} for name in self._metrics} | _by_metric(self.arrays())

    def sum_of(self, path: str) -> float:
        return float(self.sums[path].cell.item()) if path in self.sums else 0.0

    def merged(self, others: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        """The `arrays` of an accumulator that has seen all that those of several have."""
        whole: dict[str, Array] = {}
        for name, metric in self._metrics.items():
            parts = [part for x in others if (part := _by_metric(x).get(name))]
            if parts and metric.keeps_all:
                parts = [{key: np.concatenate([x[key] for x in parts]) for key in parts[0]}]
            if parts:
                whole |= prefixed(f"{name}/", functools.reduce(metric.merge, parts))
        return {path: np.asarray(x) for path, x in whole.items()}

    def mark(self) -> Callable[[], None]:
        """A function that comes back to this moment. Kept values only grow, and need no copy."""
        sums, kept = {path: x.cell.read() for path, x in self.sums.items()}, self._kept
        count = len(kept)

        def rewind() -> None:
            self.reset(sums)
            self._kept = kept[:count]

        return rewind

    def reset(self, arrays: Mapping[str, Array] | None = None) -> None:
        """Start from nothing, or from what `arrays` gave."""
        self._kept, kept = [], {}
        for variable in self.sums.values():
            variable.cell.write(_ZERO)
        for path, array in (arrays or {}).items():
            if self._metrics[path.rpartition("/")[0]].keeps_all:
                kept[path] = array
            else:
                self.sum_variable(path, list(array.shape)).assign(array)
        self.keep(kept)

    def sum_variable(self, path: str, shape: list[int]) -> Variable:
        if path not in self.sums:
            self.sums[path] = Variable(
                np.zeros(shape), "C" * len(shape), dtype="float64", name=path
            )
        return self.sums[path]


def _by_metric(arrays: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
    found: dict[str, dict[str, Array]] = {}
    for path, array in arrays.items():
        name, _, key = path.rpartition("/")
        found.setdefault(name, {})[key] = array
    return found
