"""L-BFGS: SciPy's search, on a compiled loss and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln.errors import DataError, Diverged, UsageError
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.jit.step import Compiled, Step
from netkiln.optim import recipes
from netkiln.optim.binding import Binding, Trainable
from netkiln.optim.updater import binding_of
from netkiln.support.arguments import real_number, whole_number
from netkiln.support.interrupts import holding_interrupts
from netkiln.support.limits import require_memory
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import active
from netkiln.tensor.variables import Weight
from netkiln.training.history import History
from netkiln.training.objective import Losses
from netkiln.training.programs import Programs, Tensors
from netkiln.training.trainer import Trainer, state_of

Evaluate = Callable[[], tuple[Any, Mapping[str, Array]]]
"""The loss at the weights as they are, and its gradients by name."""


def lbfgs(
    model: Trainable,
    loss: Losses | Step | None,
    *data: Any,
    iterations: int = 1000,
    memory: int = 20,
    tolerance: float = 1e-9,
) -> History:
    """Minimize a loss on all the data at once, and give its value at the start and each iteration.

    It ends early when no step lowers the loss. However it ends, by Ctrl-C too, the weights are the
    best that it has seen. Frozen ones stay as they are.

    Args:
        model: A model or, with a compiled loss, also a weight or a dict of models and weights.
        loss, *data: A loss as for `Trainer`, then x, y and any sample weights: the model runs as in
            prediction. Or a function of `nk.compile` that gives a scalar, then its arguments.
        iterations: The most to take. Each evaluates the loss once, or a few times.
        memory: The number of past steps from which it estimates the curvature.
        tolerance: It ends when no element of the gradient is larger.

    >>> model = nk.Sequential(nk.Input(C=1), nk.Dense(1))
    >>> history = nk.lbfgs(model, "mse", np.array([[0], [1], [2]]), np.array([1, 3, 5]))
    >>> model.predict([10]).round(2)
    array([21.], dtype=float32)
    """
    try:
        from scipy.optimize import minimize
    except ImportError:
        raise UsageError("lbfgs needs SciPy: pip install scipy") from None
    options = {
        "maxiter": whole_number("iterations", iterations),
        "maxcor": (memory := whole_number("memory", memory)),
        "gtol": real_number("tolerance", tolerance, 0),
        "ftol": 0,  # it is absolute below 1, and would stop a loss that is on its way to 0
        "maxls": 50,
        "maxfun": 2**31 - 1,
    }
    prepare = _of_step if isinstance(loss, Step) else _of_targets
    search = _Search(*prepare(model, loss, data))
    size = 8 * memory * (2 * search.best.point.size + 11 * memory)  # SciPy's workspace
    require_memory(size, f"A memory of {memory:,} steps", "Lower memory.")
    losses = [search.best.loss]
    with holding_interrupts() as hold:
        try:
            minimize(
                search.at,
                search.best.point,
                jac=True,
                method="L-BFGS-B",
                callback=lambda _: losses.append(search.best.loss),
                options=options,
            )
        finally:
            with hold:
                search.assign(search.best.point)
    return History(loss=losses)


class _Point(NamedTuple):
    point: Array
    loss: float
    gradient: Array


class _Search:
    """The weights that the loss depends on as one vector, and the best value of it so far."""

    def __init__(self, weights: Mapping[str, Weight], evaluate: Evaluate) -> None:
        loss, gradients = evaluate()
        if not gradients:
            raise UsageError("All weights that the loss depends on are frozen. Unfreeze some.")
        self._evaluate, self._weights = evaluate, {name: weights[name] for name in gradients}
        self._ends = np.cumsum([x.size for x in gradients.values()])
        point = _flat([x.numpy() for x in self._weights.values()])
        self.best = _Point(point, float(loss), _flat(list(gradients.values())))
        if not _is_finite(self.best):
            raise Diverged(
                f"At the first weights the loss is {loss}, and it or its gradient is not finite. "
                "Look for NaN or infinity in the data, and for a root or a logarithm of zero."
            )

    def assign(self, point: Array) -> None:
        for weight, part in zip(self._weights.values(), np.split(point, self._ends)):
            with np.errstate(over="ignore"):
                weight.cell.write(part.reshape(weight.cell.shape).astype(weight.dtype))

    def at(self, point: Array) -> tuple[float, Array]:
        best = self.best
        if np.array_equal(point, best.point):
            return best.loss, best.gradient.copy()
        self.assign(point)
        try:
            loss, gradients = self._evaluate()
            found = _Point(point.copy(), float(loss), _flat(list(gradients.values())))
        except DataError:  # the data has passed its checks, so the weights are at fault
            found = best._replace(loss=math.nan)
        if _is_finite(found) and all(np.isfinite(x.numpy()).all() for x in self._weights.values()):
            self.best = found if found.loss <= best.loss else best
            return found.loss, found.gradient.copy()
        # SciPy would stop here. It gets a parabola whose least value is a quarter of the way out.
        return best.loss + abs(float(best.gradient @ (point - best.point))), -3 * best.gradient


def _flat(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.ravel(x) for x in arrays], dtype="float64")


def _is_finite(found: _Point) -> bool:
    return math.isfinite(found.loss) and bool(np.isfinite(found.gradient).all())


def _with_gradients(binding: Binding, loss: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    if any(len(versions) > 1 for versions in active("lbfgs").versions.values()):
        raise UsageError(
            "The loss writes to weights or state, which would also keep what trial steps wrote. "
            "Compute only the loss, and call a model without training=True."
        )
    return loss, binding.gradients(loss)


def _of_step(model: Any, loss: Any, data: Sequence[Any]) -> tuple[Mapping[str, Weight], Evaluate]:
    if len(data) != len(loss.arguments):
        names = ", ".join(argument.name for argument in loss.arguments)
        raise UsageError(f"The loss takes the arguments ({names}), but got {len(data)} values.")
    binding = binding_of(recipes.sgd().bind(model))
    step = Compiled(
        lambda *tensors: _with_gradients(binding, loss.function(*tensors)),
        loss.arguments,
        loss.seed,
    )
    return binding.weights, lambda: step.run(data, loss.calls)  # any draws are the same each time


def _of_targets(
    model: Any, loss: Any, data: Sequence[Any]
) -> tuple[Mapping[str, Weight], Evaluate]:
    if not isinstance(model, Model) or not 1 + (loss is not None) <= len(data) <= 3:
        raise UsageError(
            'Write lbfgs(model, "mse", x, y), or give a function of nk.compile and its arguments.'
        )
    programs = Programs(state_of(Trainer(model, loss, recipes.sgd(), seed=0)))
    feed, earlier = programs.training_feed, programs.feed.provenance.snapshot()
    try:
        batch = feed.batch(*data, *[None] * (3 - len(data)))
        step = programs.compiled(_mean_loss).step_for(batch)
        step.run(batch)
    except BaseException:
        earlier()  # the model has learned no column names from data that it refused
        raise
    feed.sample(batch)
    return programs.binding.weights, lambda: step.run(batch)


def _mean_loss(programs: Programs, batch: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    losses = programs.objective.losses(programs.compare(batch, training=False)).values()
    return _with_gradients(programs.binding, programs.objective.total(x.mean for x in losses))
