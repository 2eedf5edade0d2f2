"""What one run of a Python function records: reads, writes, checks and assumptions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from netkiln.engines.base import Cell
from netkiln.errors import Error, ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, current_origin
from netkiln.ir.sizes import Size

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
    locks: dict[Cell, Cell] = field(default_factory=dict)
    """The lock of each variable that is written."""
    gradients: set[Node] = field(default_factory=set)
    """What updaters were given, which is computed outside of any lock."""
    concurrent: set[bool] = field(default_factory=set)
    """For the updaters that ran, whether they were bound as concurrent."""
    checks: list[Check] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    assumptions: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)
    """Python values that the trace depends on, each with the way to look it up again."""
    condition: Node | None = None
    """A scalar that must hold for writes to take effect."""
    key: Node = field(default_factory=lambda: build.parameter((2,), "uint32"))
    """The random key of one call."""
    draws: int = 0
    in_loop: bool = False
    is_fallback: bool = False
    """Whether this is the program for calls in which something that `assume` said is false."""
    debug_nans: bool = False
    nan_finder: Any = None
    remembered: dict[Hashable, Any] = field(default_factory=dict)

    def read(self, cell: Cell) -> Node:
        if cell not in self.versions:
            self.versions[cell] = [build.parameter(cell.shape, cell.dtype)]
        return self.versions[cell][-1]

    def write(self, cell: Cell, value: Node, lock: Cell) -> None:
        old, self.locks[cell] = self.read(cell), lock
        if self.condition is not None:
            value = build.apply("where", build.broadcast(self.condition, old.shape, ()), value, old)
        self.versions[cell].append(p.StopGradient()(value))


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
