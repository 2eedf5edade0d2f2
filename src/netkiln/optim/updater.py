"""An optimizer bound to weights, with its state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Protocol, TypeAlias, runtime_checkable

from netkiln import ops
from netkiln.arguments import listing, real_number
from netkiln.errors import UsageError
from netkiln.layers.labels import labelled
from netkiln.optim.plugin import Plugin, Update
from netkiln.tensor.core import Tensor
from netkiln.tensor.gradient import gradients_or_none
from netkiln.tensor.trace import active, tracing
from netkiln.tensor.variables import Variable, Weight


@runtime_checkable
class HasVariables(Protocol):
    @property
    def variables(self) -> Mapping[str, Variable]: ...


Trainable: TypeAlias = "HasVariables | Weight | Mapping[str, Trainable]"


class Updater:
    """What `Optimizer.bind` gives. `state` holds its slots, step counts and settings by name."""

    def __init__(self, optimizer: Plugin, trainable: Trainable) -> None:
        self.optimizer = optimizer
        self._weights = _by_name(trainable)
        self.state = {
            f"{name}:step": Variable(0, dtype="int64", name=f"{name}:step")
            for name in self._weights
        }
        with tracing():  # a dry run, in which the plugins make their state
            self._apply({name: weight.value for name, weight in self._weights.items()})

    def minimize(self, loss: Tensor) -> None:
        """Inside a compiled step, update the weights by the gradient of a scalar.

        A weight that is frozen, or that the loss does not depend on, is skipped altogether.
        """
        active("updater.minimize")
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
        self._apply(gradients)

    @property
    def rate(self) -> float:
        """The rate of the chain's `LearningRate`. Setting it never recompiles."""
        return float(self._rate().numpy())

    @rate.setter
    def rate(self, value: float | Tensor) -> None:
        self._rate().assign(value if isinstance(value, Tensor) else real_number("rate", value, 0))

    def _rate(self) -> Variable:
        rates = [x for key, x in self.state.items() if key[0] == ":" and key.endswith(".rate")]
        if len(rates) != 1:
            raise UsageError(
                f"rate needs a chain with one LearningRate, but {self.optimizer} uses {len(rates)}."
            )
        return rates[0]

    def _apply(self, gradients: Mapping[str, Tensor]) -> None:
        if not gradients:
            return
        with labelled("optimizer"):
            counts = {name: self.state[f"{name}:step"] for name in gradients}
            updates = {
                name: Update(name, self._weights[name].value, counts[name] + 1, self.state)
                for name in gradients
            }
            for name, delta in self.optimizer.deltas(gradients, updates).items():
                update = updates[name]
                with nullcontext() if update._condition is None else ops.only_if(update._condition):
                    self._weights[name].set(update.weight - delta)
                    counts[name].set(update.step)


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
