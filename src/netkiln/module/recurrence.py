"""The state that recurrent layers carry from one chunk of a sequence to the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.data.padding import Argument
from netkiln.errors import UsageError
from netkiln.ir.graph import ordered
from netkiln.ir.sizes import Size, symbols_of
from netkiln.support import trees
from netkiln.tensor.core import Tensor, broadcast
from netkiln.tensor.named import joint_extents
from netkiln.tensor.trace import Trace, active

_current: ContextVar[RecurrentMemory | None] = ContextVar("netkiln.memory", default=None)


class RecurrentMemory:
    """The first and the last state of each recurrent layer, for one pass through a model.

    Both map names, which begin with the layer's path, to tensors. `last` has no masks, and a row
    that took no step keeps its first state there.
    """

    def __init__(self, first: Mapping[str, Tensor], trace: Trace) -> None:
        self.first, self.trace = first, trace
        self.body = trace.tensors
        """Tells apart the loop or branch, if any, in which it was opened."""
        self.last: dict[str, Tensor] = {}
        self.met_fixed_length = False
        self.takes_any_length = False
        """Whether a T of fixed size, too, is a chunk of a longer sequence."""
        self._uses: Counter[str] = Counter()

    def claim(self, path: str) -> str:
        """A key for one use of a layer. Two uses share their weights, but not their state."""
        self._uses[path] += 1
        return f"{path}:{self._uses[path] - 1}"

    def recall(self, key: str, initial: Any) -> Any:
        """The state to start from, arranged like the layer's own `initial`."""
        states = []
        for index, own in enumerate(trees.leaves(initial)):
            kept = self.first.get(f"{key}:{index}")
            states.append(own if kept is None else _filled_in(ops.stop_gradient(kept), own))
        return trees.like(initial, states)

    def keep(self, key: str, first: Any, last: Any) -> None:
        for index, (old, new) in enumerate(zip(trees.leaves(first), trees.leaves(last))):
            self.last[f"{key}:{index}"] = _filled_in(new, old)


@contextmanager
def remembering(first: Mapping[str, Tensor] | None = None) -> Iterator[RecurrentMemory]:
    """Inside a step, have recurrent layers start from `first` and leave their state in `last`.

        with nk.remembering(states) as memory:  # no states for the first chunk
            y = model(x)
        return y, memory.last                   # the states for the next chunk

    A layer starts from its own initial state if `first` lacks its names, and in the rows where
    they are masked. No gradient flows into `first`. Both are dicts of tensors by the same names.
    A layer that runs backwards, as in `Bidirectional`, raises.

    T must be a variable axis of the step. A layer that runs along steps of another origin, as a
    decoder does after `RepeatTime(5)`, has a whole sequence before it, and carries nothing.
    """
    memory = RecurrentMemory(first or {}, active("Carrying state"))
    token = _current.set(memory)
    try:
        yield memory
    finally:
        _current.reset(token)
    if memory.met_fixed_length and not memory.last:
        raise UsageError(
            'No state was carried: for that, T must be a variable axis of the step, as in "N T? C".'
        )


class Carrier:
    """Passes a model's recurrent state from one compiled call to the next, as arguments.

    It is made from `memory.last` of a trial pass. A step takes `arguments` after its inputs, runs
    the model through `run`, and returns the next states.
    """

    def __init__(self, last: Mapping[str, Tensor]) -> None:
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
        with remembering(dict(zip(self.sizes, states))) as memory:
            result = function()
        last = {name: broadcast(x, {BATCH: rows, **x.extents}) for name, x in memory.last.items()}
        return result, [last[x.name].transpose(*x.axes) for x in self.arguments]


def memory_for(x: Tensor) -> RecurrentMemory | None:
    """The open memory, if x is a chunk of a longer sequence."""
    memory, trace = _current.get(), active("A recurrent layer")
    if not memory or memory.trace is not trace:
        return None
    is_nested = trace.tensors is not memory.body
    if is_nested and trace.in_scan:
        return None
    if memory.takes_any_length or _varies_with_time(x.extents["T"]):
        if is_nested:
            raise UsageError(
                "A recurrent layer inside a loop or a branch cannot carry its state to the next "
                "chunk. Call it outside, or pass whole sequences."
            )
        return memory
    memory.met_fixed_length |= not any(_varies_with_time(*y.shape) for y in ordered([x.node]))
    return None


def _varies_with_time(*sizes: Size) -> bool:
    """Arguments whose T differs from the first one's have the symbols T', T'' and so on."""
    return any(name.rstrip("'") == "T" for name in symbols_of(*sizes))


def _filled_in(x: Tensor, fill: Tensor | float) -> Tensor:
    if isinstance(fill, Tensor):
        x = broadcast(x, joint_extents(x, fill))
    return ops.unmask(x, fill)
