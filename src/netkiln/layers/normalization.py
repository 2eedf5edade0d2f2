"""Layers that bring values to a mean of zero and a variance of one."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from netkiln import ops
from netkiln.data.axes import BATCH, axis_names
from netkiln.errors import UsageError
from netkiln.ir.graph import ordered
from netkiln.layers.common import as_float, refuse_one_value, space_or_time, spatial_axes
from netkiln.layers.convolution import GROUP, in_groups
from netkiln.module.layer import Layer, Scope
from netkiln.module.norms import FAR, MASS, UNSEEN
from netkiln.support.arguments import Count, NonNegative
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import active
from netkiln.tensor.variables import Weight

SETTLED = 0.95
"""From this mass on, the weights are known to move slowly enough for the momentum."""
_ONE_VALUE = (
    "It normalizes over one value for each channel, so nothing can be learned through it. Use a "
    "batch size above 1 (for each worker), freeze the layer, or use nk.LayerNorm."
)


@dataclass(frozen=True, kw_only=True)
class Norm(Layer):
    """A layer that computes centered / sqrt(variance + eps) * scale + bias."""

    eps: NonNegative = 1e-5
    scale: bool = True
    bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps == 0:
            raise UsageError(f"eps of {type(self).__name__} must be above 0, to keep off 0 / 0.")

    def _weights(self, scope: Scope, x: Tensor, axes: Sequence[str]) -> dict[str, Weight]:
        wanted = {"scale": 1} if self.scale else {}
        wanted |= {"bias": 0} if self.bias else {}
        return {
            name: scope.weight(name, first, **{axis: x.size(axis) for axis in axes})
            for name, first in wanted.items()
        }

    def _standardized(self, centered: Tensor, variance: Tensor) -> Tensor:
        return centered * (variance + self.eps) ** -0.5

    def _affine(self, scope: Scope, y: Tensor, axes: Sequence[str] = ("C",)) -> Tensor:
        weights = self._weights(scope, y, axes)
        y = y * weights["scale"] if self.scale else y
        return y + weights["bias"] if self.bias else y


@dataclass(frozen=True)
class LayerNorm(Norm):
    """(x - mean) / sqrt(variance + eps) * scale + bias, with statistics and weights over `axes`.

    Args:
        eps, scale, bias: The variance's offset, and whether to learn each of the two weights.
    """

    axes: str = "C"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not axis_names(self.axes):
            raise UsageError(f'axes of {type(self).__name__} must name an axis, such as "C".')

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, axes = as_float(scope, x), axis_names(self.axes)
        refuse_one_value(scope, x, axes, "Leave the layer out, or give it more than one value.")
        centered = self._centered(x, axes)
        return self._affine(scope, self._standardized(centered, (centered**2).mean(*axes)), axes)

    def _centered(self, x: Tensor, axes: Sequence[str]) -> Tensor:
        return x - x.mean(*axes)


@dataclass(frozen=True, kw_only=True)
class RMSNorm(LayerNorm):
    """x / sqrt(mean(x^2) + eps) * scale, with the mean and the weight over `axes`."""

    eps: NonNegative = 1e-6
    bias: bool = False

    def _centered(self, x: Tensor, axes: Sequence[str]) -> Tensor:
        return x


@dataclass(frozen=True)
class GroupNorm(Norm):
    """Normalize each run of channels in each example, then scale and shift along C.

    Args:
        groups: The number of runs. One for each channel makes it instance normalization.
        axes: The axes of the statistics, beside a run. None is those that `Conv` slides along.
        eps, scale, bias: As for `LayerNorm`.
    """

    groups: Count
    _: KW_ONLY
    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        has_places = self.axes or spatial_axes(x) or "T" in x.axes
        axes = dict.fromkeys([*space_or_time(x, self.axes), "C"] if has_places else ["C"])
        x = in_groups(as_float(scope, x), self.groups)
        refuse_one_value(scope, x, axes, "Use fewer groups.")
        centered = x - x.mean(*axes)
        y = self._standardized(centered, (centered**2).mean(*axes))
        return self._affine(scope, y.merge(C=[GROUP, "C"]))


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Norm):
    """Normalize each channel over all other axes, then scale and shift it.

    Training uses the statistics of the batch's valid positions, and updates the running `mean` and
    (unbiased) `variance`, whose first values then count for nothing. Prediction uses those, and so
    does training after `model.freeze` of the layer.

    Args:
        momentum: The share of the way that the running statistics move toward a batch's.
        eps, scale, bias: As for `LayerNorm`.
    """

    momentum: NonNegative = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.momentum > 1:
            raise UsageError(f"momentum of BatchNorm must be at most 1, but is {self.momentum}.")

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, others = as_float(scope, x), [axis for axis in x.axes if axis != "C"]
        self._weights(scope, x, ["C"])  # so that they are listed before the statistics
        running_mean = scope.state("mean", 0, C=x.size("C"))
        running_variance = scope.state("variance", 1, C=x.size("C"))
        mass = scope.state(MASS, UNSEEN)
        if not scope.training or running_mean.frozen or running_variance.frozen:
            return self._affine(scope, self._by_running(x - running_mean, running_variance))
        if not others:
            raise UsageError(f"Batch statistics need an axis besides C, but the input is {x}.")

        mean, count = x.mean(*others), x.count(*others).astype(x.dtype)
        is_first = (mass > 0) & ((running_mean == 0) & (running_variance == 1)).all()
        ops.check((count.max() != 1) | ~is_first, _ONE_VALUE)
        centered = x - mean
        variance, gap = (centered**2).mean(*others), ops.stop_gradient(mean) - running_mean
        # One value has no statistics. The running ones stand in, unless they may be stale.
        stand_in = ops.stop_gradient(self._by_running(gap, running_variance))
        is_fresh = ((mass == 0) | (mass >= SETTLED)) & (abs(stand_in) < 3)
        stand_in = ops.where((count == 1) & is_fresh, stand_in, 0)
        if self.momentum:
            is_own, kept, jump = is_first | (mass > 2 * UNSEEN), mass.value, None
            if _follows_variables(x):
                # Far from zero, a small step of the weights shifts the mean by many deviations.
                # Elsewhere a gap more likely shows a batch of unlike rows.
                spread = ops.maximum(variance, running_variance) + self.eps
                is_far = (running_mean**2).sum() > FAR**2 * spread.sum()
                examples = ops.unmask(x).count(BATCH if BATCH in others else others[0])
                chance = 4 * spread / examples  # two standard errors
                may_jump = is_far & is_own & (mass < SETTLED) & (count > 1)
                jump = ops.where(may_jump, 1 - chance / ops.maximum(gap**2, chance), 0)
                kept = kept * (1 - jump.mean())
            gathered = ops.where(is_own, kept + self.momentum * (1 - kept), 0)
            share = self.momentum / ops.where(is_own, gathered, 1)
            for running, new, own in (
                (running_mean, mean, share if jump is None else ops.maximum(share, jump)),
                (running_variance, self._tracked(variance, count), share),
            ):
                running.set(ops.where(count > 1, (1 - own) * running + own * new, running))
            mass.set(ops.where(count.max() > 1, gathered, mass))
        factor = ops.where(count == 1, 0, self._standardized(ops.full_like(mean, 1), variance))
        return self._affine(scope, centered * factor + stand_in)

    def _tracked(self, variance: Tensor, count: Tensor) -> Tensor:
        """What the running variance moves toward, from the batch's biased one."""
        return variance * (count / ops.maximum(count - 1, 1))

    def _by_running(self, centered: Tensor, variance: Tensor) -> Tensor:
        return self._standardized(centered, variance)


@dataclass(frozen=True)
class LocalResponseNorm(Layer):
    """x / (k + alpha * m)^beta, where m is the mean of x^2 over neighbouring channels.

    Args:
        window: Their number. It reads zeros beyond the ends, and further down if it is even.
        alpha, beta, k: The constants of the formula, as in PyTorch.
    """

    window: Count = 5
    _: KW_ONLY
    alpha: NonNegative = 1e-4
    beta: NonNegative = 0.75
    k: NonNegative = 1.0

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, margins = as_float(scope, x), (self.window // 2, (self.window - 1) // 2)
        squares = ops.windows(x * x, {"C": self.window}, padding=(margins,)).mean("KC")
        return x * (self.k + self.alpha * squares) ** -self.beta


def _follows_variables(x: Tensor) -> bool:
    """Whether it is computed from weights or state, and not from the data alone."""
    variables = {versions[0] for versions in active("A layer").versions.values()}
    return not variables.isdisjoint(ordered([x.node]))
