"""Layers that run a cell along time."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import numpy as np

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.errors import UsageError
from netkiln.init import Init, resolve
from netkiln.ir.graph import Array
from netkiln.layers.activations import Activation, activate, check_activation
from netkiln.layers.dense import OUT
from netkiln.layers.time import step_at
from netkiln.module.layer import Layer, Scope, checked_layer
from netkiln.module.recurrence import memory_for
from netkiln.support import trees
from netkiln.support.arguments import look_up, real_number, whole_number
from netkiln.tensor.core import Tensor, broadcast


@dataclass(frozen=True)
class Recurrent(Layer):
    """A layer that runs `step` along T and gives every output. Subclass it for a cell of your own.

    A masked step leaves the state as it is. With `reverse` it runs from the last step to the
    first, and each output stays at the place of its input.
    """

    units: int
    _: KW_ONLY
    reverse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number(f"units of {type(self).__name__}", self.units)

    def project(self, scope: Scope, x: Tensor) -> Any:
        """The part of a step that needs no state, for all steps at once. By default, nothing."""
        return x

    def initial(self, scope: Scope) -> Any:
        """The first state: a tensor, or a tuple or dict of them. By default, `units` zeros."""
        return ops.constant(0, dtype=scope.dtype).expand(C=self.units)

    def step(self, scope: Scope, state: Any, x: Any) -> tuple[Any, Tensor]:
        """The next state and the output, from the state and one step of what `project` gave."""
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
            key = memory.claim(scope._path)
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
    def _opposite(self) -> Recurrent:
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

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation)
        resolve(self.init)
        resolve(self.recurrent_init)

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
    """h = activation(x . kernel + h . recurrent + bias) at each step along T."""

    def step(self, scope: Scope, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = activate(self.activation, scope, x + _times(state, self._recurrent(scope)))
        return h, h


@dataclass(frozen=True, kw_only=True)
class LSTM(_Gated):
    """c = f * c + i * activation(g) and h = o * activation(c) at each step along T. It gives h.

    i, f, g and o are the blocks of x . kernel + h . recurrent + bias, in this order, and all but g
    pass through `gate_activation`. The bias of f starts at `forget_bias`. With `peephole`, i and f
    also see the old c, and o the new one, through a weight for each unit.
    """

    gates: ClassVar[int] = 4

    gate_activation: Activation = "sigmoid"
    forget_bias: float = 0.0
    peephole: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.gate_activation)
        if real_number("forget_bias of LSTM", self.forget_bias) and not self.bias:
            raise UsageError("forget_bias of LSTM sets a bias, so it needs bias=True.")

    def initial(self, scope: Scope) -> tuple[Tensor, Tensor]:
        return super().initial(scope), super().initial(scope)

    def step(
        self, scope: Scope, state: tuple[Tensor, Tensor], x: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        def gate(name: str, z: Tensor, c: Tensor) -> Tensor:
            if self.peephole:
                z = z + c * scope.weight(f"{name}_peephole", 0, C=self.units)
            return _gate(self.gate_activation, scope, z)

        h, c = state
        i, f, g, o = self._blocks(x + _times(h, self._recurrent(scope)))
        c = gate("forget", f, c) * c + gate("input", i, c) * activate(self.activation, scope, g)
        h = gate("output", o, c) * activate(self.activation, scope, c)
        return (h, c), h

    def _bias_init(self) -> Init:
        return functools.partial(_by_block, (0, self.forget_bias, 0, 0))


@dataclass(frozen=True, kw_only=True)
class GRU(_Gated):
    """h = z * h + (1 - z) * n at each step along T, with the blocks r, z and n in this order.

    r and z are gate_activation(x . kernel + h . recurrent + bias). Inside the activation of n, the
    recurrent term is r * (h . recurrent + recurrent_bias), as in PyTorch, or (r * h) . recurrent
    if `reset_after` is false, as in the original paper.
    """

    gates: ClassVar[int] = 3

    gate_activation: Activation = "sigmoid"
    reset_after: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.gate_activation)

    def step(self, scope: Scope, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        gate = functools.partial(_gate, self.gate_activation, scope)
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
    """A recurrent layer run in both directions, with the weights `forward.*` and `backward.*`.

    `merge` is "concat" (forward first), "add", "multiply" or "mean". With `last`, T is dropped,
    and each direction gives its output once it has seen the whole sequence.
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
        backward = scope.layer("backward", self.layer._opposite)(x)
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


def _gate(activation: Activation, scope: Scope, x: Tensor) -> Tensor:
    if isinstance(activation, Layer):
        gated: Tensor = scope.layer("gate_activation", activation)(x)
        return gated
    return activate(activation, scope, x)


def _by_block(values: tuple[float, ...], rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.repeat(values, shape[0] // len(values))
