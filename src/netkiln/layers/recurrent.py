"""Recurrent layers, and the layers that drop, add, reverse or mask the time axis."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import ShapeError, UsageError
from netkiln.init import Init
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.layers.activations import Activation, activate
from netkiln.layers.dense import OUT, dropped
from netkiln.module.layer import Layer, Scope, checked_layer
from netkiln.module.recurrence import memory_for
from netkiln.ops.masks import mark_padding
from netkiln.support import trees
from netkiln.support.arguments import Count, Finite, Probability, look_up
from netkiln.tensor.core import Tensor, masked_by
from netkiln.tensor.factors import eliminated


@dataclass(frozen=True)
class Recurrent(Layer):
    """A layer that runs `step` along T and gives every output. Subclass it for a cell of your own.

    Further inputs are its first state, in the order of `initial`, which gives any that are missing.

    Args:
        units: The size of C in the state, which a masked step leaves as it is.
        reverse: Whether it runs from the last step. Each output stays at the place of its input.
        return_state: Whether the parts of the last state follow as further outputs.
    """

    units: Count
    _: KW_ONLY
    reverse: bool = False
    return_state: bool = False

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

    def forward(self, scope: Scope, x: Tensor, *state: Tensor) -> Any:
        x.index("T")
        if self.reverse and memory_for(x):
            raise UsageError(
                "It runs backwards in time, so it cannot carry its state from one chunk of a "
                "sequence to the next. Pass whole sequences, or use a forward layer."
            )
        initial = _started_from(self.initial(scope), state)
        cell, steps = self._cell(scope, x), self.project(scope, x)

        def advance(first: Any, x: Tensor) -> tuple[Any, Any]:
            last, y = ops.scan(cell, first, steps, reverse=self.reverse)
            if not isinstance(y, Tensor):
                raise UsageError(f"The output of step must be one tensor, but is {y!r}.")
            y = y.transpose(*(axis for axis in x.axes if axis in y.axes), ...)
            return last, (y, *trees.leaves(last)) if self.return_state else y

        return scope.carry(advance, initial, x)

    def _cell(self, scope: Scope, x: Tensor) -> Callable[[Any, Any], tuple[Any, Tensor]]:
        return functools.partial(self.step, scope)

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
    dropout: Probability = 0.0
    recurrent_dropout: Probability = 0.0

    def project(self, scope: Scope, x: Tensor) -> Tensor:
        width = self.gates * self.units
        if self.dropout and scope.training:
            x = x * _dropout_factors(scope, x, x.size("C"), "dropout", self.dropout)
        y = _times(x, scope.weight("kernel", self.init, C=x.size("C"), **{OUT: width}))
        return y + scope.weight("bias", self._bias_init(), C=width) if self.bias else y

    def _cell(self, scope: Scope, x: Tensor) -> Callable[[Any, Any], tuple[Any, Tensor]]:
        if not (self.recurrent_dropout and scope.training):
            return super()._cell(scope, x)
        kept = _dropout_factors(scope, x, self.units, "recurrent_dropout", self.recurrent_dropout)
        return functools.partial(self.step, scope, kept=kept)

    def step(
        self, scope: Scope, state: Any, x: Any, kept: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """`kept` is what dropout multiplies h by on its way into the recurrent product."""
        return super().step(scope, state, x)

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
        dropout, recurrent_dropout: The rates at which features of x, and of h, are left out of
            their products while training. A sequence loses the same features at every step.
    """

    def step(
        self, scope: Scope, state: Tensor, x: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        h = activate(self.activation, scope, x + _times(state, self._recurrent(scope), kept))
        return h, h


@dataclass(frozen=True, kw_only=True)
class LSTM(_Gated):
    """Long short-term memory: c = f * c + i * activation(g), h = o * activation(c). It gives h.

    i, f, g and o are the blocks of x . kernel + h . recurrent + bias at each step along T.

    Args:
        gate_activation: What i, f and o pass through.
        forget_bias: The first value of the bias of f.
        peephole: Whether i and f also see the old c, and o the new one, by a weight for each unit.
        units, reverse, return_state, activation, bias, init, recurrent_init: As for `RNN`.
        dropout, recurrent_dropout: As for `RNN`. The state is h, then c.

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
        self, scope: Scope, state: tuple[Tensor, Tensor], x: Tensor, kept: Tensor | None = None
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        def gate(name: str, z: Tensor, c: Tensor) -> Tensor:
            if self.peephole:
                z = z + c * scope.weight(f"{name}_peephole", 0, C=self.units)
            return activate(self.gate_activation, scope, z, "gate_activation")

        h, c = state
        i, f, g, o = self._blocks(x + _times(h, self._recurrent(scope), kept))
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
        units, reverse, return_state, activation, bias, init, recurrent_init: As for `RNN`.
        dropout, recurrent_dropout: As for `RNN`.
    """

    gates: ClassVar[int] = 3

    gate_activation: Activation = "sigmoid"
    reset_after: bool = True

    def step(
        self, scope: Scope, state: Tensor, x: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        gate = functools.partial(activate, self.gate_activation, scope, name="gate_activation")
        recurrent, (r, z, n) = self._recurrent(scope), self._blocks(x)
        if self.reset_after:
            past_r, past_z, past_n = self._blocks(_times(state, recurrent, kept))
            if self.bias:
                past_n = past_n + scope.weight("recurrent_bias", 0, C=self.units)
            n = n + gate(r + past_r) * past_n
        else:
            split = 2 * self.units
            past_r, past_z = self._blocks(
                _times(state, ops.slice(recurrent, OUT, stop=split), kept)
            )
            n = n + _times(gate(r + past_r) * state, ops.slice(recurrent, OUT, split), kept)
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

    Further inputs and outputs are the layer's states: those of the forward direction come first.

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

    def forward(self, scope: Scope, x: Tensor, *state: Tensor) -> Any:
        half, odd = divmod(len(state), 2)
        if odd:
            raise UsageError(f"It takes as many states for each direction, but got {len(state)}.")
        opposite = self.layer._opposite  # noqa: SLF001
        forward, *ahead = trees.members(scope.layer("forward", self.layer)(x, *state[:half]))
        backward, *behind = trees.members(scope.layer("backward", opposite)(x, *state[half:]))
        if self.last:
            forward, backward = step_at(forward, -1), step_at(backward, 0)
        y = MERGES[self.merge](forward, backward)
        return (y, *ahead, *behind) if ahead else y


def _started_from(initial: Any, given: Sequence[Tensor]) -> Any:
    """A layer's own first state with its first parts replaced, but for the rows that are masked."""
    parts = trees.leaves(initial)
    if len(given) > len(parts):
        raise UsageError(
            f"It takes a sequence and up to {len(parts)} first states, but got {len(given)}."
        )
    for index, (own, new) in enumerate(zip(parts, given)):
        needed = own.extents if isinstance(own, Tensor) else {}
        if "T" in new.axes or not needed.items() <= new.extents.items():
            way_out = "Take its LastStep" if "T" in new.axes else "A Dense layer can resize it"
            raise ShapeError(f"Its state is {own} for each example, but got {new}. {way_out}.")
        if isinstance(own, Tensor) and own.dtype in FLOATS:
            new = new.astype(own.dtype)
        parts[index] = ops.unmask(new, own)
    return trees.like(initial, parts)


def _dropout_factors(scope: Scope, x: Tensor, features: int, name: str, rate: float) -> Tensor:
    """One for each feature of each sequence in x."""
    sizes = {axis: size for axis, size in x.extents.items() if axis != "T"} | {"C": features}
    return dropped(scope, ops.constant(1, dtype=scope.dtype).expand(**sizes), name, rate)


def _times(x: Tensor, matrix: Tensor, kept: Tensor | None = None) -> Tensor:
    return ops.dot(x if kept is None else x * kept, matrix, "C").rename(**{OUT: "C"})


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
