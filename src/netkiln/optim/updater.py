"""An optimizer bound to weights, with its state."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol, TypeAlias, runtime_checkable

from netkiln import config, ops
from netkiln.arguments import listing, look_up, real_number
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.layers.labels import labelled
from netkiln.optim.averaging import AVERAGE_SLOT
from netkiln.optim.concurrency import refuse_unsafe
from netkiln.optim.feeding import GradientFeed
from netkiln.optim.gating import SkipNonFinite
from netkiln.optim.plugin import COUNT, Plugin, Update
from netkiln.tensor.core import Tensor, filled, placeholder
from netkiln.tensor.gradient import gradients_or_none
from netkiln.tensor.step import Step
from netkiln.tensor.trace import active, is_tracing, tracing
from netkiln.tensor.variables import Variable, Weight


@runtime_checkable
class HasVariables(Protocol):
    @property
    def variables(self) -> Mapping[str, Variable]: ...


Trainable: TypeAlias = "HasVariables | Weight | Mapping[str, Trainable]"


class Updater:
    """What `Optimizer.bind` gives: the chain's state for some weights, and the ways to use it.

    `state` holds every variable, by these keys: `<weight>:step`, `<weight>:<place>.<slot>`,
    `:<place>.<setting>` and, in a chain with a schedule, `:count`. A place is a plugin's position
    in the chain, such as `2`, or `2.0` in a nested chain.
    """

    def __init__(self, optimizer: Plugin, trainable: Trainable, concurrent: bool = False) -> None:
        self.optimizer, self.concurrent = optimizer, bool(concurrent)
        self._weights = _by_name(trainable)
        self._lent = 0
        """The number of open `averaged` blocks."""
        self.state = {
            f"{name}:step": Variable(0, dtype="int64", name=f"{name}:step")
            for name in self._weights
        }
        for weight, step in zip(self._weights.values(), self.state.values()):
            step.lock = weight.lock
        with tracing() as trace:  # a dry run, in which plugins make state for frozen weights too
            self._write({name: placeholder(x.type) for name, x in self._weights.items()})
        if concurrent:
            refuse_unsafe(trace, self._weights, self.state)
        self._feed = GradientFeed(self._weights, self._update_if_finite, self.concurrent)

    def minimize(self, loss: Tensor) -> None:
        """Inside a compiled step, update the weights by the gradient of a scalar.

        A weight that is frozen, or that the loss does not depend on, is skipped altogether.
        """
        active("updater.minimize")
        self._update(self._gradients(loss))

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
                return {name: x._rate for name, x in self._run_chain(values)[1].items()}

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
        if not any(isinstance(plugin, SkipNonFinite) for plugin in self.optimizer._walk()):
            for name, gradient in gradients.items():
                quoted = repr(name).replace("{", "{{").replace("}", "}}")
                message = f"The gradient of {quoted} holds {{x}}. To skip such updates, put "
                ops.check(
                    ops.isfinite(gradient),
                    message + "SkipNonFinite() first.",
                    DataError,
                    x=gradient,
                )
        self._update(gradients)

    def _update(self, given: Mapping[str, Tensor]) -> None:
        trace = active("An update")
        gradients = {
            name: ops.stop_gradient(filled(given[name]).astype(x.dtype).transpose(*x.axes))
            for name, x in self._weights.items()
            if name in given and not x.frozen
        }
        trace.gradients.update(x.node for x in gradients.values())
        trace.concurrent.add(self.concurrent)
        self._write(gradients)

    def _write(self, gradients: Mapping[str, Tensor]) -> None:
        with labelled("optimizer"):
            deltas, updates = self._run_chain(gradients)
            for name, update in updates.items():
                with _only_if_any([update]):
                    weight = self._weights[name].set(update.weight - deltas[name])
                    self.state[f"{name}:step"].set(update.step)
                    for function in update._afterwards:
                        function(weight)
            if updates and COUNT in self.state:
                with _only_if_any(list(updates.values())):
                    self.state[COUNT].set(self.state[COUNT] + 1)

    def _run_chain(
        self, gradients: Mapping[str, Tensor]
    ) -> tuple[Mapping[str, Tensor], dict[str, Update]]:
        updates = {name: Update(name, self._weights, self.state) for name in gradients}
        return self.optimizer.deltas(gradients, updates) if updates else {}, updates


def _only_if_any(updates: list[Update]) -> AbstractContextManager[None]:
    conditions = [x._condition for x in updates if x._condition is not None]
    if len(conditions) < len(updates):
        return nullcontext()
    return ops.only_if(functools.reduce(operator.or_, conditions))


def _by_name(trainable: Any) -> dict[str, Weight]:
    """Each weight once, under the first name that it has."""
    names: dict[Weight, str] = {}
    for name, weight in _walk(trainable, ""):
        names.setdefault(weight, name)
    weights = {name: weight for weight, name in names.items()}
    if len(weights) < len(names):
        raise UsageError(f"Two of the weights {listing(names.values())} have one name.")
    return weights


def _walk(trainable: Any, path: str) -> Iterator[tuple[str, Weight]]:
    if isinstance(trainable, Weight):
        yield path or trainable.name, trainable
    elif isinstance(trainable, HasVariables):
        yield from _walk(trainable.variables, path)
    elif isinstance(trainable, Mapping):
        for key, part in trainable.items():
            if type(part) is not Variable:
                yield from _walk(part, f"{path}.{key}" if path else str(key))
    else:
        raise UsageError(
            "An optimizer is bound to a model, an nk.Weight, or a dict of those, but got a "
            f"{type(trainable).__name__}."
        )
