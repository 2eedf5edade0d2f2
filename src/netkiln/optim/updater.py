"""An optimizer bound to weights, with its state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np

from netkiln import config, ops
from netkiln.data.arrays import clean
from netkiln.data.axes import BATCH
from netkiln.data.padding import Argument
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import INTEGERS
from netkiln.ir.graph import Node, ordered
from netkiln.ir.sizes import symbols_of
from netkiln.jit.step import Step
from netkiln.module.norms import norms_among
from netkiln.optim.binding import Binding, Trainable
from netkiln.optim.gating import AVERAGE_SLOT, Accumulate
from netkiln.optim.guard import quoted
from netkiln.optim.norms import catch_up
from netkiln.optim.plugin import Plugin
from netkiln.optim.settings import OUTSIDE, Settings
from netkiln.optim.update import COUNT
from netkiln.support import forks
from netkiln.support.arguments import listing, look_up, real_number
from netkiln.support.attributes import Guarded
from netkiln.tensor.core import Operand, Tensor
from netkiln.tensor.trace import active, is_tracing
from netkiln.tensor.variables import Variable, Weight


class Updater(Guarded):
    """What `Optimizer.bind` gives: the chain's state for some weights, and the ways to use it.

    `state` holds every variable, by these keys: `<weight>:step`, `<weight>:<place>.<slot>`,
    `:<place>.<setting>`, `::<layer>.<setting>` and, in a chain with a schedule, `:count`. A place
    is a plugin's position in the chain, such as `2`, or `2.0` in a nested chain.

    Args:
        optimizer, trainable, concurrent: As for `Optimizer.bind`.

    >>> weight = nk.Weight(1.0)
    >>> updater = nk.optim.sgd(0.25).bind(weight)
    >>> nk.compile()(lambda: updater.minimize(weight**2))()
    >>> float(weight.numpy())
    0.5
    """

    _fixed: ClassVar = {
        "optimizer concurrent": "Bind the optimizer again",
        "state": "Assign to its variables",
        "settings": "Write updater.settings[name] = number",
    }
    _elsewhere: ClassVar = {"lr learning_rate": "Write updater.rate = 1e-4"}

    def __init__(self, optimizer: Plugin, trainable: Trainable, concurrent: bool = False) -> None:
        self._binding = binding = Binding(optimizer, trainable, bool(concurrent))
        self.optimizer, self.concurrent, self.state = optimizer, binding.concurrent, binding.state
        self._weights = binding.weights
        self._feed = GradientFeed(self._weights, self._update_if_finite, self.concurrent)
        self._flush = GradientFeed({}, self._update_by_held, concurrent=False)

    def minimize(self, loss: Tensor, *, examples: Operand | None = None) -> None:
        """Inside a compiled step, update the weights by the gradient of a scalar.

        A weight that is frozen, or that the loss does not depend on, is skipped altogether.
        `Accumulate` weighs each loss by `examples`: by default, the count that its mean divides by.
        """
        active("updater.minimize")
        gradients = self._binding.gradients(loss)
        self._update_in_step(gradients, _count_of_mean(loss.node) if examples is None else examples)

    def flush(self) -> None:
        """Between steps, update by what `Accumulate` holds, if anything. `fit` ends epochs so."""
        if any(isinstance(plugin, Accumulate) for plugin in self._binding.plugins):
            self._flush({})

    @property
    def skipped(self) -> int:
        """The number of updates that `SkipNonFinite` has skipped since this was bound or loaded."""
        return int(self._binding.skipped.numpy())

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
        self._update_in_step(gradients)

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

    @property
    def settings(self) -> Settings:
        """The numbers of the plugins and of the layers, by name. Assigning never recompiles.

        >>> updater = nk.optim.adamw().bind(nk.Weight(1.0))
        >>> updater.settings["WeightDecay.strength"] = 0.1
        >>> updater.settings
        {'WeightDecay.strength': 0.1, 'LearningRate.rate': 0.001}
        """
        return self._binding.settings

    def current_rates(self) -> dict[str, float]:
        """Each weight's rate in its next update: the product of rates, scales and schedules."""
        with config.settings(engine="numpy"):  # a few scalars are not worth compiling
            return {name: float(x) for name, x in Step(self._binding.rates, ())().items()}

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
        recalibrate = self._binding.recalibrate
        statistics = {x: x.numpy() for x in self._binding.statistics.values() if recalibrate}
        self._binding.lent += 1
        try:
            for name in before:
                self._weights[name].assign(averages[name].numpy())
            if recalibrate:
                recalibrate()
            yield
        finally:
            self._binding.lent -= 1
            for name, value in before.items():
                self._weights[name].assign(value)
            for variable, value in statistics.items():
                variable.assign(value)
        if any(self.state[f"{name}:step"].numpy() != x for name, x in steps.items()):
            raise UsageError(
                "Updates were made inside updater.averaged(), and its end has put the weights "
                "back to before them. Train after the block."
            )

    def _settings(self) -> dict[str, Variable]:
        own = (key for key in self.state if key[0] == ":" and not key.startswith(OUTSIDE))
        return {key[1:]: self.state[key] for key in own if key != COUNT}

    def _rate(self) -> Variable:
        rates = [x for key, x in self._settings().items() if key.endswith(".rate")]
        if len(rates) != 1:
            keys = f" Assign to {listing(x.name for x in rates)} in the updater's state."
            raise UsageError(
                f"rate needs a chain with one LearningRate, but {self.optimizer} uses "
                f"{len(rates)}.{keys if rates else ''}"
            )
        return rates[0]

    def _update_in_step(self, gradients: Mapping[str, Tensor], examples: Operand = 1) -> None:
        norms = norms_among(self._binding.statistics)
        before = {x: x.node for k, x in self._weights.items() if norms and k in gradients}
        is_made = self._binding.update(gradients, examples)
        catch_up(norms, {old: x.node for x, old in before.items() if x.node is not old}, is_made)

    def _update_if_finite(self, gradients: Mapping[str, Tensor]) -> None:
        if not self._binding.skips:
            for name, gradient in gradients.items():
                message = f"The gradient of {quoted(name)} holds {{x}}. To skip such updates, put "
                ops.check(
                    ops.isfinite(gradient),
                    message + "SkipNonFinite() first.",
                    DataError,
                    x=gradient,
                )
        self._binding.update(gradients)

    def _update_by_held(self, _: object) -> None:
        self._binding.flush()


def binding_of(updater: Updater) -> Binding:
    return updater._binding  # noqa: SLF001


def _count_of_mean(loss: Node) -> Operand:
    """The divisor of the mean over the batch that is nearest to a loss, or else 1."""
    pending = [loss]
    for node in pending:
        if node.op == p.Elementwise("divide"):
            count = node.operands[1]
            while isinstance(count.op, p.Broadcast | p.Cast):
                count = count.operands[0]
            if (
                count.dtype in INTEGERS
                and not count.rank
                and any(map(_has_batch, ordered([count])))
            ):
                return Tensor(count, ())
        pending += [x for x in node.operands if not _has_batch(x) and x not in pending]
    return 1


def _has_batch(x: Node) -> bool:
    return BATCH in symbols_of(*([x.op.size] if isinstance(x.op, p.SizeOf) else x.shape))


class GradientFeed:
    """Calls `update` on arrays, through one compiled step for each set of names."""

    def __init__(
        self,
        weights: Mapping[str, Weight],
        update: Callable[[Mapping[str, Tensor]], None],
        concurrent: bool,
    ) -> None:
        self.weights, self.update, self.concurrent = weights, update, concurrent
        self._steps: dict[tuple[str, ...], Step] = {}
        self._turn = nullcontext() if concurrent else forks.new_lock()

    def __reduce__(self) -> Any:
        return GradientFeed, (self.weights, self.update, self.concurrent)

    def __call__(self, gradients: Mapping[str, Any]) -> None:
        arrays = {name: self._array(name, value) for name, value in gradients.items()}
        names = tuple(sorted(arrays))
        step = self._steps.get(names) or self._steps.setdefault(names, self._step(names))
        with self._turn:
            step(*map(arrays.get, names))

    def _array(self, name: str, value: Any) -> Any:
        weight = look_up("weight", name, self.weights)
        like = weight.cell
        is_clean = type(value) is np.ndarray and value.dtype == like.dtype
        array = value if is_clean else clean(value, f"The gradient of {name!r}", weight.dtype)
        if array.shape != like.shape:
            raise ShapeError(
                f"The gradient of {name!r} must have the shape {like.shape}, but has the shape "
                f"{array.shape}. Its axes are ({', '.join(weight.axes)})."
            )
        return array

    def _step(self, names: tuple[str, ...]) -> Step:
        arguments = [Argument(name, self.weights[name].axes, frozenset()) for name in names]
        return Step(lambda *tensors: self.update(dict(zip(names, tensors))), arguments)
