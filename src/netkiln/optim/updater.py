"""An optimizer bound to weights, with its state."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, runtime_checkable

from netkiln import config, ops
from netkiln.engines.base import Cell
from netkiln.errors import DataError, Diverged, ShapeError, UsageError
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS, INTEGERS
from netkiln.ir.graph import Node
from netkiln.jit.step import Step
from netkiln.ops.gradient import gradients_or_none
from netkiln.ops.labels import labelled
from netkiln.optim.averaging import AVERAGE_SLOT
from netkiln.optim.concurrency import refuse_unsafe
from netkiln.optim.feeding import GradientFeed
from netkiln.optim.gating import Accumulate, SkipNonFinite
from netkiln.optim.guard import LARGEST_DELTA, all_of, are_moderate, are_surely_sound, is_sound
from netkiln.optim.plugin import COUNT, Plugin, Update
from netkiln.support.arguments import listing, look_up, real_number
from netkiln.support.attributes import Guarded
from netkiln.tensor.control import assume
from netkiln.tensor.core import Operand, Tensor, as_tensor, fill_masked, placeholder
from netkiln.tensor.trace import active, is_tracing, tracing
from netkiln.tensor.variables import Variable, Weight

_NOT_SOUND = (
    "{name} would become {{new:g}} in {update}, which was therefore not made. Look for NaN, "
    "infinity or huge numbers in the data, or for a gradient that does not exist, as of sqrt at 0; "
    "lower the rate; or put nk.optim.SkipNonFinite() first in the optimizer."
)


@runtime_checkable
class HasVariables(Protocol):
    @property
    def variables(self) -> Mapping[str, Variable]: ...


Trainable: TypeAlias = "HasVariables | Weight | Mapping[str, Trainable]"


class Updater(Guarded):
    """What `Optimizer.bind` gives: the chain's state for some weights, and the ways to use it.

    `state` holds every variable, by these keys: `<weight>:step`, `<weight>:<place>.<slot>`,
    `:<place>.<setting>` and, in a chain with a schedule, `:count`. A place is a plugin's position
    in the chain, such as `2`, or `2.0` in a nested chain.
    """

    _fixed: ClassVar = {
        "optimizer concurrent": "Bind the optimizer again",
        "state": "Assign to its variables",
    }
    _elsewhere: ClassVar = {"lr learning_rate": "Write updater.rate = 1e-4"}

    def __init__(self, optimizer: Plugin, trainable: Trainable, concurrent: bool = False) -> None:
        self.optimizer, self.concurrent = optimizer, bool(concurrent)
        variables = _by_name(trainable)
        self._weights = {name: x for name, x in variables.items() if isinstance(x, Weight)}
        self._statistics = {name: x for name, x in variables.items() if name not in self._weights}
        """State that layers write themselves. An update that is not made takes that back too."""
        self._skips = any(isinstance(plugin, SkipNonFinite) for plugin in optimizer._walk())
        self._accumulates = any(isinstance(plugin, Accumulate) for plugin in optimizer._walk())
        self._skipped = Variable(0, dtype="int64", name="skipped")
        self._lent = 0
        """The number of open `averaged` blocks."""
        self.state = {
            f"{name}:step": Variable(0, dtype="int64", name=f"{name}:step")
            for name in self._weights
        }
        for weight, step in zip(self._weights.values(), self.state.values()):
            step.lock = weight.lock
        with tracing() as trace:  # a dry run, in which plugins make state for frozen weights too
            gradients = {name: placeholder(x.type) for name, x in self._weights.items()}
            self._write(gradients, self._updates(gradients))
        if concurrent:
            refuse_unsafe(trace, self._weights, self.state)
        self._feed = GradientFeed(self._weights, self._update_if_finite, self.concurrent)
        self._flush = GradientFeed({}, self._update_by_held, concurrent=False)

    def minimize(self, loss: Tensor, *, examples: Operand | None = None) -> None:
        """Inside a compiled step, update the weights by the gradient of a scalar.

        A weight that is frozen, or that the loss does not depend on, is skipped altogether.
        `Accumulate` weighs each loss by `examples`: by default, the count that its mean divides by.
        """
        active("updater.minimize")
        gradients = self._gradients(loss)
        self._update(gradients, _count_of_mean(loss.node) if examples is None else examples)

    def flush(self) -> None:
        """Between steps, update by what `Accumulate` holds, if anything. `fit` ends epochs so."""
        if self._accumulates:
            self._flush({})

    @property
    def skipped(self) -> int:
        """The number of updates that `SkipNonFinite` has skipped since this was bound or loaded."""
        return int(self._skipped.numpy())

    def _gradients(self, loss: Tensor) -> dict[str, Tensor]:
        trained = {name: weight for name, weight in self._weights.items() if not weight.frozen}
        found = gradients_or_none(loss, list(trained.values()))
        gradients = {name: g for name, g in zip(trained, found) if g is not None}
        if not gradients and self._weights:
            reached = gradients_or_none(loss, list(self._weights.values()))
            if all(g is None for g in reached):
                raise UsageError(
                    f"The loss has no gradient for any of the weights {listing(self._weights)}. "
                    "Bind the optimizer to the model that the loss is computed from."
                )
        return gradients

    def apply(self, gradients: Mapping[str, Any]) -> None:
        """Update some weights by gradients of your own: arrays from any thread, tensors in a step.

        Frozen weights are skipped. Nothing is written if a name or a shape is wrong, or if an array
        is not finite; that is an error unless the chain has `SkipNonFinite`.
        """
        if not isinstance(gradients, Mapping):
            raise UsageError(
                f"apply takes a dict of gradients by the names {listing(self._weights)}, but got a "
                f"{type(gradients).__name__}."
            )
        if not is_tracing():
            self._feed(gradients)
            return
        for name, gradient in gradients.items():
            weight = look_up("weight", name, self._weights)
            if not isinstance(gradient, Tensor) or gradient.extents != weight.extents:
                raise ShapeError(
                    f"Inside a step, the gradient of {name!r} must be a tensor {weight}, but is "
                    f"{gradient!r}."
                )
        self._update(gradients)

    def observe(self, scores: Mapping[str, float]) -> None:
        """Report scores such as {"val_loss": 0.3} between steps, to plugins such as `Plateau`.

        `fit` does so after each epoch. It changes only settings in `state`, and never recompiles.
        """
        if not isinstance(scores, Mapping):
            raise UsageError(f'observe takes a dict such as {{"val_loss": 0.3}}, not {scores!r}.')
        settings = self._settings()
        values = {key: float(x.numpy()) for key, x in settings.items()}
        for key, value in self.optimizer.observe(scores, values).items():
            settings[key].assign(value)

    @property
    def rate(self) -> float:
        """The rate of the chain's `LearningRate`, before any schedule. Setting never recompiles."""
        return float(self._rate().numpy())

    @rate.setter
    def rate(self, value: float | Tensor) -> None:
        self._rate().assign(value if isinstance(value, Tensor) else real_number("rate", value, 0))

    def current_rates(self) -> dict[str, float]:
        """Each weight's rate in its next update: the product of rates, scales and schedules."""

        def rates() -> dict[str, Tensor]:
            values = {name: weight.value for name, weight in self._weights.items()}
            with ops.only_if(ops.constant(False)):
                self._write(values, updates := self._updates(values))
            return {name: x._rate for name, x in updates.items()}

        with config.settings(engine="numpy"):  # a few scalars are not worth compiling
            return {name: float(x) for name, x in Step(rates, ())().items()}

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the weights the means that `Average` keeps, for the length of a `with` block.

        Predict, evaluate, copy or save the model inside it. Frozen weights stay as they are.
        """
        averages: dict[str, Variable] = {}
        for key, slot in self.state.items():
            name = key.rpartition(":")[0]
            if key.endswith(f".{AVERAGE_SLOT}") and averages.setdefault(name, slot) is not slot:
                raise UsageError(f"averaged needs one Average for a weight, but {name!r} has two.")
        if not averages:
            raise UsageError(f"averaged needs an Average in the chain, which is {self.optimizer}.")
        before = {
            name: self._weights[name].numpy()
            for name in averages
            if self.state[f"{name}:step"].numpy() and not self._weights[name].frozen
        }
        steps = {name: self.state[f"{name}:step"].numpy() for name in before}
        self._lent += 1
        try:
            for name in before:
                self._weights[name].assign(averages[name].numpy())
            yield
        finally:
            self._lent -= 1
            for name, value in before.items():
                self._weights[name].assign(value)
        if any(self.state[f"{name}:step"].numpy() != x for name, x in steps.items()):
            raise UsageError(
                "Updates were made inside updater.averaged(), and its end has put the weights "
                "back to before them. Train after the block."
            )

    def _settings(self) -> dict[str, Variable]:
        return {key[1:]: x for key, x in self.state.items() if key[0] == ":" and key != COUNT}

    def _rate(self) -> Variable:
        rates = [x for key, x in self._settings().items() if key.endswith(".rate")]
        if len(rates) != 1:
            keys = f" Assign to {listing(x.name for x in rates)} in the updater's state."
            raise UsageError(
                f"rate needs a chain with one LearningRate, but {self.optimizer} uses "
                f"{len(rates)}.{keys if rates else ''}"
            )
        return rates[0]

    def _update_if_finite(self, gradients: Mapping[str, Tensor]) -> None:
        if not self._skips:
            for name, gradient in gradients.items():
                message = f"The gradient of {_quoted(name)} holds {{x}}. To skip such updates, put "
                ops.check(
                    ops.isfinite(gradient),
                    message + "SkipNonFinite() first.",
                    DataError,
                    x=gradient,
                )
        self._update(gradients)

    def _update_by_held(self, _: object) -> None:
        zeros = {name: ops.full_like(x, 0) for name, x in self._weights.items() if not x.frozen}
        updates = self._updates(zeros)
        for update in updates.values():
            update._is_flush, update._condition = True, ops.constant(False)
        self._write_if_sound(zeros, updates)

    def _update(
        self, given: Mapping[str, Tensor], examples: Operand = 1, step: Tensor | None = None
    ) -> Tensor | None:
        """Gives whether it is not skipped, or None if it never is. `step` is for the error."""
        trace = active("An update")
        gradients = {
            name: ops.stop_gradient(fill_masked(given[name]).astype(x.dtype).transpose(*x.axes))
            for name, x in self._weights.items()
            if name in given and not x.frozen
        }
        trace.gradients.update(x.node for x in gradients.values())
        trace.concurrent.add(self.concurrent)
        return self._write_if_sound(gradients, self._updates(gradients, examples), step)

    def _updates(self, names: Iterable[str], examples: Operand = 1) -> dict[str, Update]:
        count = as_tensor(examples, "float64")
        if count.axes:
            raise ShapeError(f"examples is a number, or a tensor without axes, but is {examples}.")
        return {name: Update(name, self._weights, self.state, count) for name in names}

    def _write(self, gradients: Mapping[str, Tensor], updates: Mapping[str, Update]) -> None:
        with labelled("optimizer"):
            deltas = self.optimizer.deltas(gradients, updates) if updates else {}
            for name, update in updates.items():
                delta = math.prod(update._postponed, start=deltas[name])
                with _only_if_any([update]):
                    weight = self._weights[name].set(update.weight - delta)
                    self.state[f"{name}:step"].set(update.step)
                    for function in update._afterwards:
                        function(weight)
            if updates and COUNT in self.state:
                with _only_if_any(list(updates.values())):
                    self.state[COUNT].set(self.state[COUNT] + 1)

    def _write_if_sound(
        self,
        gradients: Mapping[str, Tensor],
        updates: Mapping[str, Update],
        step: Tensor | None = None,
    ) -> Tensor | None:
        """See `guard.py`."""
        trace = active("An update")
        before = {cell: versions[-1] for cell, versions in trace.versions.items()}
        before |= {
            x.cell: trace.versions[x.cell][0] for x in self._statistics.values() if x.cell in before
        }
        self._write(gradients, updates)
        written = _written(self._weights | self.state | self._statistics, before)
        seen = [delta for update in updates.values() for delta in update._must_be_finite]
        with labelled("optimizer"):
            if not trace.is_fallback:
                premises = [x for update in updates.values() for x in _premises(update)]
                premises += [are_moderate(gradients.values())] if gradients else []
                if all(update._largest <= LARGEST_DELTA for update in updates.values()):
                    written, seen = [x for x in written if x.name in self._statistics], []
                unbounded = [x for _, x, _ in written if x.dtype in FLOATS] + seen
                assume(all_of(premises) & are_surely_sound(unbounded))
                return None
            if not self._skips:
                for name, variable, old in (x for x in written if x.variable.dtype in FLOATS):
                    which = "this update" if step is None else "step {step}"
                    message = _NOT_SOUND.format(name=_quoted(name), update=which)
                    values = {"new": variable.value} | ({} if step is None else {"step": step})
                    ops.check(is_sound(variable, old), message, Diverged, **values)
                return None
            sound = [is_sound(x, old) for _, x, old in written if x.dtype in FLOATS]
            is_made = all_of(x.all() for x in [*sound, *map(ops.isfinite, seen)])
            trace.gradients.add(is_made.node)
            for _, variable, old in written:
                variable.set(ops.where(is_made, variable, old))
            self._skipped.set(self._skipped + ~is_made)
            return is_made


class _Write(NamedTuple):
    name: str
    variable: Variable
    old: Tensor


def _written(variables: Mapping[str, Variable], before: Mapping[Cell, Node]) -> list[_Write]:
    """Those whose value is no longer the one `before`, or else the one that the step began with."""
    versions = active("An update").versions
    return [
        _Write(name, x, Tensor(old, x.axes))
        for name, x in variables.items()
        if x.cell in versions and (old := before.get(x.cell, versions[x.cell][0])) is not x.node
    ]


def _premises(update: Update) -> list[Tensor]:
    """What `largest_delta` takes for granted. Among that, decay must make a weight smaller."""
    if not update._decay:
        return update._premises
    return [*update._premises, update._rate >= 0, update._rate * update._decay <= 1]


def _count_of_mean(loss: Node) -> Operand:
    """The divisor of the first mean among the scalars that a loss is made of, or else 1."""
    pending = [loss]
    for node in pending:
        if node.op == p.Elementwise("divide") and isinstance(node.operands[1].op, p.Cast):
            count = node.operands[1].operands[0]
            if count.dtype in INTEGERS:
                return Tensor(count, ())
        pending += [x for x in node.operands if not x.rank and x not in pending]
    return 1


def _quoted(name: str) -> str:
    """For the message of a check, which is a format string."""
    return repr(name).replace("{", "{{").replace("}", "}}")


def _only_if_any(updates: list[Update]) -> AbstractContextManager[None]:
    conditions = [x._condition for x in updates if x._condition is not None]
    if len(conditions) < len(updates):
        return nullcontext()
    return ops.only_if(functools.reduce(operator.or_, conditions))


def _by_name(trainable: Any) -> dict[str, Variable]:
    """Each variable once, under the first name that it has."""
    names: dict[Variable, str] = {}
    for name, variable in _walk(trainable, ""):
        names.setdefault(variable, name)
    variables = {name: variable for variable, name in names.items()}
    if len(variables) < len(names):
        raise UsageError(f"Two of the weights {listing(names.values())} have one name.")
    return variables


def _walk(trainable: Any, path: str) -> Iterator[tuple[str, Variable]]:
    if isinstance(trainable, Weight) or (path and isinstance(trainable, Variable)):
        yield path or trainable.name, trainable
    elif isinstance(trainable, HasVariables):
        yield from _walk(trainable.variables, path)
    elif isinstance(trainable, Mapping):
        for key, part in trainable.items():
            yield from _walk(part, f"{path}.{key}" if path else str(key))
    else:
        raise UsageError(
            "An optimizer is bound to a model, an nk.Weight, or a dict of those, but got a "
            f"{type(trainable).__name__}."
        )
