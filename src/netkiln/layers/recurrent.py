"""Recurrent layers, and the layers that drop, add, reverse or mask the time axis."""

import copy
import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import ShapeError, UsageError
from netkiln.init import Init
from netkiln.ir.graph import Array
from netkiln.layers.activations import Activation, activate
from netkiln.layers.dense import OUT
from netkiln.module.layer import Layer, Scope, checked_layer, context_of
from netkiln.module.recurrence import memory_for
from netkiln.ops.masks import mark_padding
from netkiln.support import trees
from netkiln.support.arguments import Count, Finite, look_up
from netkiln.tensor.core import Tensor, broadcast, masked_by
from netkiln.tensor.factors import eliminated


@dataclass(frozen=True)
class Recurrent(Layer):
    """A layer that runs `step` along T and gives every output. Subclass it for a cell of your own.

    Args:
        units: The size of C in the state, which a masked step leaves as it is.
        reverse: Whether it runs from the last step. Each output stays at the place of its input.
    """

    units: Count
    _: KW_ONLY
    reverse: bool = False

    def project(self, scope: Scope, x: Tensor) -> Any:
        """The part of a step that needs no state, for all steps of x at once. By default, x.

        Weights come from `scope`, as in `forward`.
        """
        return x

    def initial(self, scope: Scope) -> Any:
        """The first state: a tensor, or a tuple or dict. By default, zeros of `scope.dtype`."""
        return ops.constant(0, dtype=scope.dtype).expand(C=self.units)

    def step(self, scope: Scope, state: Any, x: Any) -> tuple[Any, Tensor]:
        """The next state and the output, with the weights of `scope`.

        Args:
            state, x: The state so far, and one step of what `project` gave.
        """
        raise UsageError(f"{type(self).__name__} must define step(self, scope, state, x).")

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x.index("T")
        memory, first = memory_for(x), self.initial(scope)
        first = trees.like(first, (_for_each_example(state, x) for state in trees.leaves(first)))
        if memory:
            if self.reverse:
                raise UsageError(
                    "It runs backwards in time, so it cannot carry its state from one chunk of a "
                    "sequence to the next. Pass whole sequences, or use a forward layer."
                )
            key = memory.claim(context_of(scope).path)
            first = memory.recall(key, first)
        cell = functools.partial(self.step, scope)
        y: Tensor
        last, y = ops.scan(cell, first, self.project(scope, x), reverse=self.reverse)
        if memory:
            memory.keep(key, first, last)
        if not isinstance(y, Tensor):
            raise UsageError(f"The output of step must be one tensor, but is {y!r}.")
        return y.transpose(*(axis for axis in x.axes if axis in y.axes), ...)

    @functools.cached_property
    def _opposite(self) -> Self:
        """The other direction. It is one object, so it is shared wherever this layer is."""
        return replace(copy.deepcopy(self), reverse=not self.reverse)


@dataclass(frozen=True, kw_only=True)
class _Gated(Recurrent):
    """`kernel` (in, out), `recurrent` (units, out) and `bias` have a block of `units` per gate."""

    gates: ClassVar[int] = 1

    activation: Activation = "tanh"
    bias: bool = True
    init: Init = "glorot_uniform"
    recurrent_init: Init = "orthogonal"

    def project(self, scope: Scope, x: Tensor) -> Tensor:
        width = self.gates * self.units
        y = _times(x, scope.weight("kernel", self.init, C=x.size("C"), **{OUT: width}))
        return y + scope.weight("bias", self._bias_init(), C=width) if self.bias else y

    def _bias_init(self) -> Init:
        return 0

    def _recurrent(self, scope: Scope) -> Tensor:
        sizes = {"C": self.units, OUT: self.gates * self.units}
        return scope.weight("recurrent", self.recurrent_init, **sizes)

    def _blocks(self, x: Tensor) -> list[Tensor]:
        starts = range(0, x.size("C"), self.units)
        return [ops.slice(x, "C", start, start + self.units) for start in starts]


@dataclass(frozen=True, kw_only=True)
class RNN(_Gated):
    """h = activation(x . kernel + h . recurrent + bias) at each step along T.

    Args:
        activation, bias: As for `Dense`.
        init, recurrent_init: The first values of `kernel` (in, units) and of `recurrent`.
    """

    def step(self, scope: Scope, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = activate(self.activation, scope, x + _times(state, self._recurrent(scope)))
        return h, h


@dataclass(frozen=True, kw_only=True)
class LSTM(_Gated):
    """Long short-term memory: c = f * c + i * activation(g), h = o * activation(c). It gives h.

    i, f, g and o are the blocks of x . kernel + h . recurrent + bias at each step along T.

    Args:
        gate_activation: What i, f and o pass through.
        forget_bias: The first value of the bias of f.
        peephole: Whether i and f also see the old c, and o the new one, by a weight for each unit.
        units, reverse, activation, bias, init, recurrent_init: As for `RNN`.

    >>> nk.LSTM(64)(nk.Input(T=None, C=8)).type
    float32(N, T, C=64)
    """

    gates: ClassVar[int] = 4

    gate_activation: Activation = "sigmoid"
    forget_bias: Finite = 0.0
    peephole: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.forget_bias and not self.bias:
            raise UsageError("forget_bias of LSTM sets a bias, so it needs bias=True.")

    def initial(self, scope: Scope) -> tuple[Tensor, Tensor]:
        return super().initial(scope), super().initial(scope)

    def step(
        self, scope: Scope, state: tuple[Tensor, Tensor], x: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        def gate(name: str, z: Tensor, c: Tensor) -> Tensor:
            if self.peephole:
                z = z + c * scope.weight(f"{name}_peephole", 0, C=self.units)
            return activate(self.gate_activation, scope, z, "gate_activation")

        h, c = state
        i, f, g, o = self._blocks(x + _times(h, self._recurrent(scope)))
        c = gate("forget", f, c) * c + gate("input", i, c) * activate(self.activation, scope, g)
        h = gate("output", o, c) * activate(self.activation, scope, c)
        return (h, c), h

    def _bias_init(self) -> Init:
        return functools.partial(_by_block, (0, self.forget_bias, 0, 0))


@dataclass(frozen=True, kw_only=True)
class GRU(_Gated):
    """Gated recurrent unit: h = z * h + (1 - z) * activation(n) at each step along T.

    r, z and n are the blocks of x . kernel + h . recurrent + bias, in this order.

    Args:
        gate_activation: What r and z pass through.
        reset_after: Whether the recurrent term of n is r * (h . recurrent + recurrent_bias), as in
            PyTorch, and not (r * h) . recurrent, as in the original paper.
        units, reverse, activation, bias, init, recurrent_init: As for `RNN`.
    """

    gates: ClassVar[int] = 3

    gate_activation: Activation = "sigmoid"
    reset_after: bool = True

    def step(self, scope: Scope, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        gate = functools.partial(activate, self.gate_activation, scope, name="gate_activation")
        recurrent, (r, z, n) = self._recurrent(scope), self._blocks(x)
        if self.reset_after:
            past_r, past_z, past_n = self._blocks(_times(state, recurrent))
            if self.bias:
                past_n = past_n + scope.weight("recurrent_bias", 0, C=self.units)
            n = n + gate(r + past_r) * past_n
        else:
            split = 2 * self.units
            past_r, past_z = self._blocks(_times(state, ops.slice(recurrent, OUT, stop=split)))
            n = n + _times(gate(r + past_r) * state, ops.slice(recurrent, OUT, split))
        n = activate(self.activation, scope, n)
        h = n + gate(z + past_z) * (state - n)
        return h, h


MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "concat": lambda a, b: ops.concat([a, b]),
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "mean": lambda a, b: 0.5 * (a + b),
}


@dataclass(frozen=True)
class Bidirectional(Layer):
    """A recurrent `layer` run in both directions, with the weights `forward.*` and `backward.*`.

    Args:
        merge: "concat" (forward first), "add", "multiply" or "mean".
        last: Whether to drop T, and give each direction's output after the whole sequence.
    """

    layer: Recurrent
    _: KW_ONLY
    merge: str = "concat"
    last: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        look_up("merge of Bidirectional", self.merge, MERGES)
        if not isinstance(checked_layer(self.layer), Recurrent) or self.layer.reverse:
            raise UsageError(
                "Bidirectional takes a recurrent layer that runs forwards, such as nk.LSTM(64), "
                f"but got {self.layer!r}."
            )

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        forward = scope.layer("forward", self.layer)(x)
        backward = scope.layer("backward", self.layer._opposite)(x)  # noqa: SLF001
        if self.last:
            forward, backward = step_at(forward, -1), step_at(backward, 0)
        return MERGES[self.merge](forward, backward)


def _for_each_example(state: Tensor | float, x: Tensor) -> Tensor | float:
    """So that a cell can join its state to its input, which never broadcasts."""
    if not isinstance(state, Tensor) or BATCH not in x.axes:
        return state
    return broadcast(state, {BATCH: x.extents[BATCH], **state.extents})


def _times(x: Tensor, matrix: Tensor) -> Tensor:
    return ops.dot(x, matrix, "C").rename(**{OUT: "C"})


def _by_block(values: tuple[float, ...], rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.repeat(values, shape[0] // len(values))


@dataclass(frozen=True)
class LastStep(Layer):
    """The last valid step of each sequence, without the axis T."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return step_at(x, -1)


@dataclass(frozen=True)
class ReverseTime(Layer):
    """The valid steps of each sequence in reverse order. The padding stays where it is."""

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return ops.flip(x, "T")


@dataclass(frozen=True)
class RepeatTime(Layer):
    """Repeat along a new axis T: `count` times, or once for each step of a second input."""

    count: Count | None = None

    def forward(self, scope: Scope, x: Tensor, sequence: Tensor | None = None) -> Tensor:
        if "T" in x.axes:
            raise ShapeError(f"It adds the axis T, which {x} has already. Put LastStep first.")
        if self.count is not None and sequence is None:
            y = x.expand(T=self.count)
        elif self.count is None and sequence is not None:
            sequence.index("T")
            y = x.expand(T=sequence.extents["T"])
            features = [axis for axis in sequence.axes if axis == "C" or axis not in y.axes]
            y = masked_by(y, eliminated(sequence.factors, features))
        else:
            raise UsageError(
                "It needs either a count, as in RepeatTime(5)(x), or a sequence whose steps it "
                "follows, as in RepeatTime()(x, sequence)."
            )
        return y.transpose(*([BATCH] if BATCH in y.axes else []), "T", ...)


@dataclass(frozen=True)
class MaskSteps(Layer):
    """Mask each step whose features all equal `value`, so that later layers skip it."""

    value: Finite = 0.0

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x.index("T")
        features = [axis for axis in x.axes if axis not in (BATCH, "T")]
        differs = x != self.value
        return mark_padding(x, differs.any(*features) if features else differs)


def step_at(x: Tensor, index: int) -> Tensor:
    """One of each row's own steps, counted from the end if negative."""
    return ops.slice(x, "T", index, index + 1 or None).squeeze("T")
