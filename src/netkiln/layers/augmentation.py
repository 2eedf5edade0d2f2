"""Layers that change examples at random while a model trains."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import ShapeError, UsageError
from netkiln.layers.common import AxisNames, Counts, as_float, space_or_time
from netkiln.module.augmenting import Change, current
from netkiln.module.layer import Layer, Preprocessor, Scope
from netkiln.ops.sliding import PerAxis, per_axis
from netkiln.support.arguments import Finite, NonNegative, Rule, real_number, whole_number
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor, broadcast, drop_mask, masked_by
from netkiln.tensor.factors import eliminated
from netkiln.tensor.rows import gather, has_steps, iota, map_along

Move = Callable[[Tensor, Tensor], Tensor]
"""From the number of each step and the count of a row's steps, to the step that it reads."""


@dataclass(frozen=True)
class RandomFlip(Preprocessor):
    """While training, mirror each example along each of `axes`, with a probability of one half.

    Several inputs are flipped alike, and so is a target that has these axes.

    >>> nk.Sequential(nk.Input(H=1, W=3), nk.RandomFlip()).predict([[1, 2, 3]])
    array([[1., 2., 3.]], dtype=float32)
    """

    axes: AxisNames = "W"

    def forward(self, scope: Scope, x: Tensor, *others: Tensor) -> Any:
        axes, inputs = space_or_time(x, self.axes), [as_float(scope, y) for y in (x, *others)]
        if not scope.training:
            return _returned(inputs)
        return _moved(self, inputs, {axis: self._mirror(_draw(x) < 0.5) for axis in axes})

    def _mirror(self, flips: Tensor) -> Move:
        return lambda steps, count: ops.where(flips, count - 1 - steps, steps)


@dataclass(frozen=True)
class RandomShift(Preprocessor):
    """While training, move each example by up to `most` places each way: a crop after padding.

    Several inputs move alike. So does a target that has these axes, which is masked where it was
    moved away from.

    Args:
        most: One number, or one for each axis.
        axes: None is those that `Conv` slides along.
        fill: The value of the places that become empty.
    """

    most: Annotated[PerAxis, Rule(lambda what, x: [whole_number(what, n, 0) for n in members(x)])]
    _: KW_ONLY
    axes: str | None = None
    fill: Finite = 0.0

    def forward(self, scope: Scope, x: Tensor, *others: Tensor) -> Any:
        axes, inputs = space_or_time(x, self.axes), [as_float(scope, y) for y in (x, *others)]
        limits = dict(zip(axes, per_axis("most", self.most, axes)))
        if not scope.training:
            return _returned(inputs)
        moves = {axis: _ahead(_choice(x, 2 * n + 1) - n) for axis, n in limits.items() if n}
        return _moved(self, inputs, moves, self.fill)


@dataclass(frozen=True)
class RandomCrop(Preprocessor):
    """A window of each example: at a random place while training, and otherwise in the middle.

    Several inputs are cut alike.

    Args:
        size: One number, or one for each axis.
        axes: None is those that `Conv` slides along.

    >>> nk.Sequential(nk.Input(T=None), nk.RandomCrop(2)).predict([1, 2, 3, 4])
    array([2., 3.], dtype=float32)
    """

    size: Counts
    _: KW_ONLY
    axes: str | None = None

    def forward(self, scope: Scope, x: Tensor, *others: Tensor) -> Any:
        axes, inputs = space_or_time(x, self.axes), [as_float(scope, y) for y in (x, *others)]
        for axis, size in zip(axes, per_axis("size", self.size, axes)):
            if isinstance(length := x.extents[axis], int) and length < size:
                raise ShapeError(f"It cannot cut {size} places along {axis} out of {x}.")
            count = _steps(x, axis)[1]
            ops.check(count >= size, f"It cannot cut {size} places out of {{n}}.", n=count)
            if scope.training or not isinstance(length, int) or has_steps(x, axis):
                start = _choice(x, count - size + 1) if scope.training else (count - size) // 2
                places = start + ops.arange(axis, size)
                inputs = [ops.take(y, places, axis).transpose(*y.axes) for y in inputs]
            else:
                first = (length - size) // 2
                inputs = [ops.slice(y, axis, first, first + size) for y in inputs]

        def follow(target: Tensor, output: Tensor) -> Tensor:
            if _shared(axes, target):
                raise UsageError(
                    f"{self} cuts the input at random, which a target for {output} would not "
                    "match. Use nk.RandomShift, which moves the target too."
                )
            return target

        return _noted(Change(inputs, follow)) if scope.training else _returned(inputs)


@dataclass(frozen=True)
class Cutout(Preprocessor):
    """While training, blank a box of each example. Its middle may be anywhere, also at an edge.

    Args:
        size: One number, or one for each axis.
        axes: None is those that `Conv` slides along.
        fill: The value within the box.
    """

    size: Counts
    _: KW_ONLY
    axes: str | None = None
    fill: Finite = 0.0

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x, axes = as_float(scope, x), space_or_time(x, self.axes)
        sizes, inside = per_axis("size", self.size, axes), ops.constant(True)
        if not scope.training:
            return x
        for axis, size in zip(axes, sizes):
            steps, count = _steps(x, axis)
            offsets = steps - _choice(x, count) + size // 2
            inside = inside & (offsets >= 0) & (offsets < size)
        return ops.where(~inside, x, self.fill)


@dataclass(frozen=True)
class GaussianNoise(Preprocessor):
    """While training, add to each value a normal draw with the standard deviation `std`."""

    std: NonNegative

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        if not scope.training or not self.std:
            return x
        return x + scope.setting("std", self.std, least=0).astype(x.dtype) * ops.normal(x)


@dataclass(frozen=True)
class Mixup(Preprocessor):
    """While training, blend each example with another of its batch, and their losses likewise.

    The example's own share is the larger part of a draw from Beta(`alpha`, `alpha`) for the batch.
    Several inputs are blended alike. It needs a `Trainer`, which has the targets.
    """

    alpha: Annotated[float, Rule(real_number, least=1e-6)] = 0.2

    def forward(self, scope: Scope, x: Tensor, *others: Tensor) -> Any:
        inputs = [as_float(scope, y) for y in (x, *others)]
        if not scope.training:
            return _returned(inputs)
        if (changes := current.get()) is None:
            message = "Only an nk.Trainer can mix the targets too. In your own step, leave it out."
            ops.check(ops.constant(False), message, UsageError)
            return _returned(inputs)
        if any(change.share is not None for change in changes):
            raise UsageError("A model mixes its examples once. Give all inputs to one Mixup.")
        share = ops.sigmoid(abs(_log_gamma(self.alpha) - _log_gamma(self.alpha)))
        count = drop_mask(x).count(BATCH)
        distance = 1 + (ops.uniform(dtype="float64") * (count - 1)).astype(count.dtype)
        partners = (iota(BATCH, x.extents[BATCH]) + distance) % count

        def other(y: Tensor) -> Tensor:
            return map_along(y, BATCH, lambda part, _: gather(part, partners, BATCH))

        def follow(target: Tensor, output: Tensor) -> Tensor:
            # What a plain array holds at the other example's padding is no target.
            own = [a for a, n in output.extents.items() if a == "C" or target.extents.get(a) != n]
            return other(masked_by(target, eliminated(output.factors, own)))

        def blended(y: Tensor) -> Tensor:
            # Where the other example has padding, this one stays as it is.
            own, theirs = ops.unmask(y), other(y)
            step = ops.where(ops.valid(theirs), drop_mask(theirs) - own, 0)
            return masked_by(own + (1 - share).astype(y.dtype) * step, y.factors)

        return _noted(Change(list(map(blended, inputs)), follow, share))


def _returned(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _noted(change: Change) -> Any:
    if (changes := current.get()) is not None:
        changes.append(change)
    return _returned(change.results)


def _shared(axes: Iterable[str], target: Tensor) -> list[str]:
    """Those of a target. Its C holds classes or values, which are no places of the input."""
    return [axis for axis in axes if axis in target.axes and axis != "C"]


def _draw(x: Tensor) -> Tensor:
    """One for each example."""
    return ops.uniform(dtype="float64", **{a: n for a, n in x.extents.items() if a == BATCH})


def _choice(x: Tensor, count: Tensor | int) -> Tensor:
    """A whole number below `count` for each example."""
    return (_draw(x) * count).astype("int32")


def _ahead(offsets: Tensor) -> Move:
    return lambda steps, count: steps + offsets


def _steps(x: Tensor, axis: str) -> tuple[Tensor, Tensor]:
    """The number of each step of a row along an axis, and their count. Padding is no step."""
    steps = ops.positions(x, axis)
    return drop_mask(steps).astype("int32"), ops.unmask(steps.count(axis)).astype("int32")


def _sources(x: Tensor, axis: str, move: Move) -> tuple[Tensor, Tensor]:
    """The place that each place reads, and whether there is one. Padding stays where it is."""
    steps, count = _steps(x, axis)
    wanted = move(steps, count)
    exists = (wanted >= 0) & (wanted < count)
    if not has_steps(x, axis):
        return wanted, exists
    numbered, own = ops.positions(x, axis), iota(axis, x.extents[axis])
    places = masked_by(broadcast(own, numbered.extents), numbered.factors)
    found = ops.take(places, ops.where(exists, wanted, 0), axis)
    return ops.where(ops.valid(numbered), drop_mask(found), own), exists


def _moved(layer: Layer, inputs: list[Tensor], moves: dict[str, Move], fill: float = 0) -> Any:
    """Move the inputs along some axes, and tell the trainer how to move a target."""
    is_shift, sizes = isinstance(layer, RandomShift), inputs[0].extents

    def moved(x: Tensor) -> Tensor:
        for axis, move in moves.items():
            places, exists = _sources(x, axis, move)
            y = map_along(x, axis, lambda part, _: gather(part, places, axis))  # noqa: B023
            values = ops.where(exists, drop_mask(y), fill) if is_shift else drop_mask(y)
            factors = x.factors if has_steps(x, axis) else y.factors
            x = masked_by(values, factors).transpose(*x.axes)
        return x

    def follow(target: Tensor, output: Tensor) -> Tensor:
        for axis in _shared(moves, target):
            if is_shift and output.extents.get(axis) != sizes[axis]:
                raise UsageError(
                    f"{layer} moves the input along {axis}, which has another size in the output "
                    f"{output}, so the target cannot follow. Choose other axes, or leave it out."
                )
            places, exists = _sources(output, axis, moves[axis])
            values = gather(ops.unmask(target), places, axis).transpose(*target.axes)
            if target.factors:
                valid = ops.valid(target) | (iota(axis, target.extents[axis]) < 0)
                exists = exists & gather(valid, places, axis)
            target = ops.mask(values, exists) if is_shift or target.factors else values
        return target

    return _noted(Change(list(map(moved, inputs)), follow))


def _log_gamma(shape: float) -> Tensor:
    """The logarithm of a draw from Gamma(shape), by Marsaglia and Tsang's method.

    It takes the first try that is accepted, as 19 in 20 are.
    """
    d, z = shape + 2 / 3, ops.normal(dtype="float64", Try=8)
    v = ops.maximum(1 + z / (9 * d) ** 0.5, 1e-30) ** 3
    is_accepted = ops.log(ops.uniform(z)) < z * z / 2 + d * (1 - v + ops.log(v))
    drawn = gather(v, is_accepted.astype("int32").argmax("Try"), "Try")
    return ops.log(d * drawn) + ops.log(ops.uniform(dtype="float64")) / shape
