"""Ready-made chains. Each has the formula and the defaults of PyTorch, or else of Optax."""

from __future__ import annotations

from collections.abc import Callable

from netkiln.errors import UsageError
from netkiln.optim.chain import Optimizer
from netkiln.optim.plugin import Plugin
from netkiln.optim.rules import (
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AMSGrad,
    Lion,
    Momentum,
    Muon,
    Nadam,
    RMSProp,
)
from netkiln.optim.scaling import L2, LearningRate, TrustRatio, WeightDecay
from netkiln.support.arguments import real_number


def sgd(
    rate: float = 0.01,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    schedule: Plugin | None = None,
) -> Optimizer:
    """Gradient descent, plain or with momentum.

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        momentum, nesterov: As for `Momentum`.
    """
    return Optimizer(*_momentum(momentum, nesterov), *_rate(rate, schedule))


def adagrad(rate: float = 0.01, *, eps: float = 1e-10, schedule: Plugin | None = None) -> Optimizer:
    """Adagrad (Duchi et al., 2011).

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        eps: As for `Adagrad`.
    """
    return Optimizer(Adagrad(eps), *_rate(rate, schedule))


def rmsprop(
    rate: float = 0.01,
    *,
    decay: float = 0.99,
    eps: float = 1e-8,
    momentum: float = 0.0,
    centered: bool = False,
    schedule: Plugin | None = None,
) -> Optimizer:
    """RMSProp (Tieleman and Hinton, 2012).

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        decay, eps, centered: As for `RMSProp`.
        momentum: The decay of a `Momentum` behind it.
    """
    return Optimizer(RMSProp(decay, eps, centered), *_momentum(momentum), *_rate(rate, schedule))


def adadelta(
    rate: float = 1.0, *, decay: float = 0.9, eps: float = 1e-6, schedule: Plugin | None = None
) -> Optimizer:
    """Adadelta (Zeiler, 2012).

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        decay, eps: As for `Adadelta`.
    """
    return Optimizer(Adadelta(decay, eps), *_rate(rate, schedule))


def adam(
    rate: float = 1e-3,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    schedule: Plugin | None = None,
) -> Optimizer:
    """Adam (Kingma and Ba, 2015).

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        beta1, beta2, eps: As for `Adam`.

    >>> nk.optim.adam(0.01)
    Optimizer(Adam(beta1=0.9, beta2=0.999, eps=1e-08), LearningRate(rate=0.01))
    """
    return Optimizer(Adam(beta1, beta2, eps), *_rate(rate, schedule))


def amsgrad(
    rate: float = 1e-3,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    schedule: Plugin | None = None,
) -> Optimizer:
    """AMSGrad (Reddi et al., 2018).

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        beta1, beta2, eps: As for `Adam`.
    """
    return Optimizer(AMSGrad(beta1, beta2, eps), *_rate(rate, schedule))


def adamax(
    rate: float = 2e-3,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    schedule: Plugin | None = None,
) -> Optimizer:
    """Adamax (Kingma and Ba, 2015).

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        beta1, beta2, eps: As for `Adam`.
    """
    return Optimizer(Adamax(beta1, beta2, eps), *_rate(rate, schedule))


def nadam(
    rate: float = 2e-3,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    schedule: Plugin | None = None,
) -> Optimizer:
    """Nadam (Dozat, 2016), with Optax's formula.

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        beta1, beta2, eps: As for `Adam`.
    """
    return Optimizer(Nadam(beta1, beta2, eps), *_rate(rate, schedule))


def adamw(
    rate: float = 1e-3,
    *,
    weight_decay: float = 0.01,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    schedule: Plugin | None = None,
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        weight_decay: The strength of `WeightDecay`, on all weights.
        beta1, beta2, eps: As for `Adam`.
    """
    return Optimizer(Adam(beta1, beta2, eps), *_decay(weight_decay), *_rate(rate, schedule))


def lion(
    rate: float = 1e-4,
    *,
    weight_decay: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.99,
    schedule: Plugin | None = None,
) -> Optimizer:
    """Lion (Chen et al., 2023).

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        weight_decay: The strength of `WeightDecay`, on all weights.
        beta1, beta2: As for `Lion`.
    """
    return Optimizer(Lion(beta1, beta2), *_decay(weight_decay), *_rate(rate, schedule))


def muon(
    rate: float = 1e-3,
    *,
    weight_decay: float = 0.0,
    momentum: float = 0.95,
    schedule: Plugin | None = None,
) -> Optimizer:
    """Muon (Jordan et al., 2024) for matrices and Nadam for other weights, as in Optax.

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        weight_decay: The strength of `WeightDecay`, on all weights.
        momentum: The decay of `Muon`.
    """
    return Optimizer(Muon(momentum), *_decay(weight_decay), *_rate(rate, schedule))


def lamb(
    rate: float = 1e-3,
    *,
    weight_decay: float = 0.0,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-6,
    schedule: Plugin | None = None,
) -> Optimizer:
    """LAMB (You et al., 2020): AdamW with a trust ratio for each weight.

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        weight_decay: The strength of `WeightDecay`, on all weights.
        beta1, beta2, eps: As for `Adam`.
    """
    rule = Adam(beta1, beta2, eps), *_decay(weight_decay), TrustRatio()
    return Optimizer(*rule, *_rate(rate, schedule))


def lars(
    rate: float = 1.0,
    *,
    weight_decay: float = 0.0,
    trust: float = 1e-3,
    momentum: float = 0.9,
    schedule: Plugin | None = None,
) -> Optimizer:
    """LARS (You et al., 2017): momentum with a trust ratio for each weight.

    Args:
        rate, schedule: The learning rate, and a plugin that multiplies it, such as `Cosine(1000)`.
        weight_decay, trust, momentum: The numbers of `L2`, `TrustRatio` and `Momentum`.
    """
    rule = *_decay(weight_decay, L2), TrustRatio(trust)
    return Optimizer(*rule, *_rate(rate, schedule), *_momentum(momentum))


def _rate(rate: float, schedule: Plugin | None) -> list[Plugin]:
    if not isinstance(schedule, Plugin | None):
        raise UsageError(
            f"schedule is a plugin such as Cosine(1000), but got {schedule!r}. For a formula of "
            "your own, derive a class from nk.optim.Schedule."
        )
    return [LearningRate(rate)] if schedule is None else [LearningRate(rate), schedule]


def _momentum(momentum: float, nesterov: bool = False) -> list[Plugin]:
    if real_number("momentum", momentum, 0, below=1):
        return [Momentum(momentum, nesterov)]
    if nesterov:
        raise UsageError("nesterov=True needs a momentum, such as momentum=0.9.")
    return []


def _decay(strength: float, kind: type[L2] = WeightDecay) -> list[Plugin]:
    return [kind(strength)] if real_number("weight_decay", strength, 0) else []


_ALL = sgd, adagrad, rmsprop, adadelta, adam, amsgrad, adamax, nadam, adamw, lion, muon, lamb, lars
NAMED: dict[str, Callable[[], Optimizer]] = {recipe.__name__: recipe for recipe in _ALL}
