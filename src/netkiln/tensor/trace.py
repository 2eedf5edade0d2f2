"""What tracing a function records (reads, writes, checks), and the locks on its writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakSet

import numpy as np

from netkiln.engines.base import Cell
from netkiln.errors import Error, ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, Program, current_origin, dependents, ordered, rewrite
from netkiln.ir.sizes import Size
from netkiln.support import forks

_active: ContextVar[Trace | None] = ContextVar("netkiln.trace", default=None)
Function = TypeVar("Function", bound=Callable[..., Any])


class Check(NamedTuple):
    """`holds` is elementwise. `values`, of its shape, fill in `message` at the first failure."""

    holds: Node
    message: str
    values: Mapping[str, Node]
    error: type[Error] | None
    """None for an assumption, whose failure makes the call run the fallback program."""
    origin: str


class Requirement(NamedTuple):
    """`slack`, a formula of sizes, must not be negative. `sizes` fill in `message`."""

    slack: Size
    message: str
    sizes: Mapping[str, Size]
    origin: str


@dataclass
class Trace:
    versions: dict[Cell, list[Node]] = field(default_factory=dict)
    """Each value that a variable has had, starting with the one that it enters with."""
    locks: dict[Cell, Lock] = field(default_factory=dict)
    """The lock of each variable that is written."""
    gradients: set[Node] = field(default_factory=set)
    """What updaters were given, which is computed outside of any lock."""
    concurrent: set[bool] = field(default_factory=set)
    """For the updaters that ran, whether they were bound as concurrent."""
    checks: list[Check] = field(default_factory=list)
    taps: list[Any] = field(default_factory=list)
    """The added losses and watched outputs of the passes through models that are under way."""
    printouts: list[Any] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    assumptions: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)
    """Python values that the trace depends on, each with the way to look it up again."""
    condition: Node | None = None
    """A scalar that must hold for writes to take effect."""
    key: Node = field(default_factory=lambda: build.parameter((2,), "uint32"))
    """The random key of one call."""
    draws: int = 0
    loops: int = 0
    loop_writes: dict[int, list[Cell]] = field(default_factory=dict)
    """For the number of a loop, the variables that it wrote when it was last traced."""
    in_loop: bool = False
    in_scan: bool = False
    """Whether the loop may go on after a failed check, so that no check may rely on another."""
    sound: Node | None = None
    """In the body of a loop or a branch, and only there: whether all checks before it hold."""
    turn_start: dict[Cell, Node] = field(default_factory=dict)
    """In a loop, the values with which the turn began."""
    tensors: list[Any] | None = None
    """In the body of a loop or a branch, the tensors that were made in it."""
    is_fallback: bool = False
    """Whether this is the program for calls in which something that `assume` said is false."""
    debug_nans: bool = False
    recomputes: bool = True
    """Whether `ops.recompute` makes a block, rather than just calling its function."""
    remembered: dict[Hashable, Any] = field(default_factory=dict)

    def read(self, cell: Cell) -> Node:
        if cell not in self.versions:
            self.versions[cell] = [build.parameter(cell.shape, cell.dtype)]
        return self.versions[cell][-1]

    def first(self, cell: Cell) -> Node:
        """The value with which the call began or, in a loop, the turn."""
        return self.turn_start.get(cell, self.versions[cell][0])

    def write(self, cell: Cell, value: Node, lock: Lock) -> None:
        old, self.locks[cell] = self.read(cell), lock
        if self.condition is not None:
            value = build.apply("where", build.broadcast(self.condition, old.shape, ()), value, old)
        self.advance(cell, value)

    def advance(self, cell: Cell, value: Node) -> None:
        """A value in a body cannot be seen from outside, so the one before gets its gradient."""
        heirs = () if self.sound is None else (self.read(cell),)
        self.versions[cell].append(p.StopGradient()(value, *heirs))


@contextmanager
def tracing() -> Iterator[Trace]:
    """Record into a new trace. Each thread has its own."""
    trace = Trace()
    token = _active.set(trace)
    try:
        yield trace
    finally:
        _active.reset(token)


def is_tracing() -> bool:
    return _active.get() is not None


def active(what: str) -> Trace:
    trace = _active.get()
    if trace is None:
        raise UsageError(f"{what} works only inside a layer or a function under nk.compile.")
    return trace


def note_tensor(tensor: Any) -> None:
    """Tell the body that is being traced, if any, of a new tensor."""
    trace = _active.get()
    if trace is not None and trace.tensors is not None:
        trace.tensors.append(tensor)


def once_per_trace(function: Function) -> Function:
    """Give the same nodes for the same arguments, so that equal masks are seen to be equal."""

    @functools.wraps(function)
    def remembering(*arguments: Hashable) -> Any:
        trace, key = _active.get(), (function, arguments)
        remembered = {} if trace is None else trace.remembered
        if key not in remembered:
            remembered[key] = function(*arguments)
        return remembered[key]

    return cast(Function, remembering)


def require(slack: Size, message: str, **sizes: Size) -> None:
    """Insist that `slack` is not negative: now, or before each call if it is symbolic."""
    if not isinstance(slack, int):
        requirement = Requirement(slack, message, sizes, current_origin())
        active("An axis of variable size").requirements.append(requirement)
    elif slack < 0:
        raise ShapeError(message.format(**sizes))


class Lock(Cell):
    """The word that compiled code holds while it changes the variables that name it."""

    def __init__(self) -> None:
        super().__init__(np.zeros((), "int64"))
        _every_lock.add(self)

    def __reduce__(self) -> Any:
        """A copy starts free, whoever holds the original."""
        return "COMMON_LOCK" if self is COMMON_LOCK else (Lock, ())


_every_lock: WeakSet[Lock] = WeakSet()

COMMON_LOCK = Lock()
"""Guards all state that belongs to no weight, so that a sum and its count change together."""


def _free_every_lock() -> None:
    for lock in _every_lock:
        lock.array[...] = 0


forks.in_each_child(_free_every_lock)  # the threads that hold locks do not exist there


def with_locks(
    program: Program, cells: list[Cell], locks: Mapping[Cell, Lock], unlocked: Collection[Node]
) -> tuple[Program, list[Cell]]:
    """Let the updates of the cells of each lock start from the values read under that lock.

    All else reads without a lock: results, checks, the updates of other locks' cells, and the
    `unlocked` nodes, which are the gradients. So no value needs two locks, and a thread that runs
    alone computes what the program did before.
    """
    groups: dict[Lock, dict[Node, Cell]] = {}
    for old, cell in zip(program.state, cells):
        if old in program.updates:
            groups.setdefault(locks[cell], {})[old] = cell
    state, updates, guarded = dict(zip(program.state, cells)), dict[Node, Node](), {}
    for lock, group in groups.items():
        word, fresh = build.parameter((), "int64"), {x: build.parameter(*x.type) for x in group}
        roots = [program.updates[old] for old in group]
        nodes = ordered(roots, stop=unlocked)
        inside = dependents((x for x in nodes if x not in unlocked), group)
        copies = rewrite(roots, {x: x for x in nodes if x not in inside} | fresh)
        updates |= {fresh[old]: copies[new] for old, new in zip(group, roots)}
        state |= {word: lock} | {fresh[old]: cell for old, cell in group.items()}
        guarded[word] = tuple(fresh.values())
    locked = replace(program, state=tuple(state), updates=updates, locks=guarded)
    return locked, list(state.values())
