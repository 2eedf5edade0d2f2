"""The state that layers carry from one chunk of a sequence to the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.data.padding import Argument
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.graph import ordered
from netkiln.ir.sizes import Size, symbols_of
from netkiln.support import trees
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor, broadcast
from netkiln.tensor.named import joint_extents
from netkiln.tensor.trace import active

MAX_LENGTH = 1024
"""The steps that a cache has room for, unless the user says."""

Advance: TypeAlias = Callable[[Any, Tensor], tuple[Any, Any]]
"""From a state and a chunk to the next state and the chunk's output."""

_current: ContextVar[RecurrentMemory | None] = ContextVar("netkiln.memory", default=None)


class RecurrentMemory:
    """The first and the last state of each layer that carries one, for one pass through a model.

    Both map names, which begin with the layer's path, to tensors. `last` has no masks, and a row
    that took no step keeps its first state there. Without a `max_length`, a layer that would have
    to keep all its past keeps none.
    """

    def __init__(self, first: Mapping[str, Tensor], max_length: Size | None) -> None:
        self.first, self.max_length, self.trace = first, max_length, active("Carrying state")
        self.body = self.trace.tensors
        """Tells apart the loop or branch, if any, in which it was opened."""
        self.last: dict[str, Tensor] = {}
        self.initial: dict[str, Tensor | float] = {}
        """What each state is at the start of a sequence."""
        self.met_fixed_length = False
        self.takes_any_length = False
        """Whether a T of fixed size, too, is a chunk of a longer sequence."""
        self._uses: Counter[str] = Counter()

    @contextmanager
    def opened(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def names(self, path: str, initial: Any) -> list[str]:
        """Those of the states of one use of a layer. Two uses share weights, but not state."""
        use, self._uses[path] = self._uses[path], self._uses[path] + 1
        return [f"{path}:{use}:{index}" for index, _ in enumerate(trees.leaves(initial))]

    def advance(self, names: Sequence[str], function: Advance, initial: Any, x: Tensor) -> Any:
        """The output for a chunk, from the states of these names, which then move on."""
        self.initial.update(zip(names, trees.leaves(initial)))
        first = [
            _filled_in(ops.stop_gradient(self.first[name]), own) if name in self.first else own
            for name, own in zip(names, trees.leaves(initial))
        ]
        last, output = _advanced(function, trees.like(initial, first), x)
        self.last.update(zip(names, map(_filled_in, last, first)))
        return output


def carry(path: str, function: Advance, initial: Any, x: Tensor) -> Any:
    """`Scope.carry`, for the layer at this path."""
    x.index("T")
    initial = trees.like(initial, (_for_each_example(state, x) for state in trees.leaves(initial)))
    if memory := memory_for(x):
        return memory.advance(memory.names(path, initial), function, initial, x)
    return _advanced(function, initial, x)[1]


@contextmanager
def remembering(
    first: Mapping[str, Tensor] | None = None, *, max_length: int | None = MAX_LENGTH
) -> Iterator[RecurrentMemory]:
    """Inside a step, have layers start from the state in `first` and leave theirs in `last`.

        with nk.remembering(states) as memory:  # no states for the first chunk
            y = model(x)
        return y, memory.last                   # the states for the next chunk

    A layer starts from its own initial state if `first` lacks its names, and in the rows where
    they are masked. No gradient flows into `first`. Both are dicts of tensors by the same names.
    A layer that runs backwards, as in `Bidirectional`, raises. `max_length` is as for `Stream`;
    with None, attention without a window sees each chunk alone.

    T must be a variable axis of the step. A layer that runs along steps of another origin, as a
    decoder does after `RepeatTime(5)`, has a whole sequence before it, and carries nothing.
    """
    room = None if max_length is None else whole_number("max_length", max_length)
    memory = RecurrentMemory(first or {}, room)
    with memory.opened():
        yield memory
    if memory.met_fixed_length and not memory.last:
        raise UsageError(
            'No state was carried: for that, T must be a variable axis of the step, as in "N T? C".'
        )


class Carrier:
    """Passes a model's state from one chunk to the next, as a list of tensors with N first.

    It is made from `memory.last` of a trial pass. A step takes `arguments` after its inputs, runs
    the model through `run`, and returns the next states.
    """

    def __init__(self, last: Mapping[str, Tensor], max_length: Size | None = None) -> None:
        self.max_length = max_length
        self.sizes = {name: {BATCH: None} | x.type.sizes for name, x in last.items()}
        """Those of each state by axis, with N first. None is a size that may vary."""
        self.arguments = [
            Argument(name, tuple(sizes), frozenset(x for x in sizes if sizes[x] is None))
            for name, sizes in self.sizes.items()
        ]

    def run(
        self, function: Callable[[], Any], states: Sequence[Tensor], rows: Size
    ) -> tuple[Any, list[Tensor]]:
        """What `function` gives from these states, none at first, and the next for `rows` rows."""
        memory = RecurrentMemory(dict(zip(self.sizes, states)), self.max_length)
        with memory.opened():
            result = function()
        last = []
        for name, sizes in self.sizes.items():
            x = memory.last[name]
            if extra := [axis for axis in x.axes if axis not in sizes]:
                raise ShapeError(
                    f"The state {name!r} is the same along {extra[0]}, but the mask of the input "
                    "differs along it. Mask whole steps, or fill in the missing values."
                )
            last.append(broadcast(x, {BATCH: rows, **x.extents}).transpose(*sizes))
        return result, last


def memory_for(x: Tensor) -> RecurrentMemory | None:
    """The open memory, if x is a chunk of a longer sequence."""
    memory, trace = _current.get(), active("A layer")
    if not memory or memory.trace is not trace:
        return None
    is_nested = trace.tensors is not memory.body
    if is_nested and trace.in_scan:
        return None
    if memory.takes_any_length or varies_with_time(x.extents["T"]):
        if is_nested:
            raise UsageError(
                "A layer inside a loop or a branch cannot carry its state to the next chunk. Call "
                "it outside, or pass whole sequences."
            )
        return memory
    memory.met_fixed_length |= not any(varies_with_time(*y.shape) for y in ordered([x.node]))
    return None


def varies_with_time(*sizes: Size) -> bool:
    """Arguments whose T differs from the first one's have the symbols T', T'' and so on."""
    return any(name.rstrip("'") == "T" for name in symbols_of(*sizes))


def _advanced(function: Advance, state: Any, x: Tensor) -> tuple[list[Tensor], Any]:
    """The leaves of the next state, and the output."""
    returned = function(state, x)
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    last = trees.leaves(returned[0]) if is_pair else []
    is_alike = is_pair and trees.outline(returned[0]) == trees.outline(state)
    if not is_alike or not all(isinstance(part, Tensor) for part in last):
        raise UsageError(
            "The function of carry returns (state, output), with tensors arranged like the first "
            f"state, {state!r}, but it returned {returned!r}."
        )
    return last, returned[1]


def _for_each_example(state: Tensor | float, x: Tensor) -> Tensor | float:
    """So that a layer can join its state to its input, which never broadcasts."""
    if not isinstance(state, Tensor) or BATCH not in x.axes:
        return state
    return broadcast(state, {BATCH: x.extents[BATCH], **state.extents})


def _filled_in(x: Tensor, fill: Tensor | float) -> Tensor:
    if isinstance(fill, Tensor):
        x = broadcast(x, joint_extents(x, fill))
    return ops.unmask(x, fill)
