"""An agent's optimizers by name, under its settings `optimizer`, `rate` and `anneal`."""

from __future__ import annotations

from typing import Any

from netkiln import ops
from netkiln.errors import UsageError
from netkiln.optim import Optimizer, Updater, adam
from netkiln.optim.statistics import norm
from netkiln.optim.updater import binding_of
from netkiln.support.arguments import look_up
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable

DROPPED = (
    "The loss is {loss}, so the update was dropped. Lower the rate, or scale down the rewards and "
    "observations."
)


class Optimizers:
    """A `chain` and a `rate` replace those of every optimizer, unless they are None."""

    def __init__(self, chain: Any, rate: float | None, anneal: bool, concurrent: bool) -> None:
        if not isinstance(chain, Optimizer | None):
            raise UsageError(f"optimizer is a chain such as nk.optim.adam(1e-3), not {chain!r}.")
        self._chain, self._rate, self._anneal, self._concurrent = chain, rate, anneal, concurrent
        self.updaters: dict[str, Updater] = {}
        self._full_rates: dict[str, Variable] = {}
        """They are variables, so that agents of any rate share their code."""

    @property
    def rate(self) -> float | None:
        """The one that they all start from, if there is one."""
        rates = {x.cell.item() for x in self._full_rates.values()}
        return rates.pop() if len(rates) == 1 else None

    def bind(self, name: str, weights: Any, usual: Optimizer | None) -> None:
        chain = self._chain or usual or adam()
        updater = self.updaters[name] = chain.bind(weights, concurrent=self._concurrent)
        try:
            updater.rate = rate = updater.rate if self._rate is None else self._rate
        except UsageError:
            if self._rate is not None or self._anneal:
                raise UsageError(
                    f"rate and anneal need one LearningRate in the chain {chain}. Pass "
                    "anneal=False, and leave out rate."
                ) from None
        else:
            self._full_rates[name] = Variable(rate, dtype="float64")

    def minimize(self, name: str, loss: Tensor, remaining: Tensor) -> dict[str, Tensor]:
        """One update, when this share of the run is `remaining`. It gives its signals."""
        updater, signals = look_up("optimizer", name, self.updaters), {}
        ops.check(ops.isfinite(loss), DROPPED, loss=loss)
        if self._anneal:
            updater.rate = rate = self._full_rates[name] * remaining
            signals[f"{name}_rate" if self.rate is None else "rate"] = rate
        binding = binding_of(updater)
        gradients = binding.gradients(loss)
        if any(x.axes for x in gradients.values()):
            prefix = f"{name}_" if len(self.updaters) > 1 else ""
            signals[f"{prefix}gradient_norm"] = norm(*gradients.values())
        binding.update(gradients)
        return signals

    def reset_rates(self) -> None:
        """A file brings the rates of its last update, but the settings decide."""
        for name, rate in self._full_rates.items():
            self.updaters[name].rate = rate.cell.item()
