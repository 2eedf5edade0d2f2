"""Nodes, and the programs and regions that are made of them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from netkiln.ir.sizes import Shape

Array: TypeAlias = NDArray[Any]

_serials = itertools.count()
_origin: ContextVar[str] = ContextVar("netkiln.origin", default="")


class Type(NamedTuple):
    shape: Shape
    dtype: str

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Primitive:
    """An operation with its attributes. Calling one on nodes gives a node."""

    def infer(self, *operands: Node) -> Type:
        """The result's type. Users' mistakes are caught earlier, so this only asserts."""
        raise NotImplementedError

    def __call__(self, *operands: Node) -> Node:
        return Node(self, operands)


class Node:
    """An immutable value. Nodes compare by identity, and `serial` is their program order."""

    __slots__ = ("dtype", "op", "operands", "origin", "serial", "shape")

    def __init__(self, op: Primitive, operands: tuple[Node, ...]) -> None:
        self.op, self.operands = op, operands
        self.shape, self.dtype = op.infer(*operands)
        self.serial, self.origin = next(_serials), _origin.get()

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.type}>"


Make: TypeAlias = Callable[[Primitive, tuple[Node, ...]], Node]


@dataclass(frozen=True, eq=False)
class Region:
    """A function of its parameters alone: the body of a loop or of a recomputed block."""

    parameters: tuple[Node, ...]
    results: tuple[Node, ...]

    def inline(self, arguments: Sequence[Node], make: Make = Node) -> list[Node]:
        copies = rewrite(self.results, dict(zip(self.parameters, arguments, strict=True)), make)
        return [copies[result] for result in self.results]


@dataclass(frozen=True, eq=False)
class Program:
    """A pure function of `arguments` and `state`.

    It gives `results`, and in `updates` the next value of each state that changes. `checks` are
    scalar predicates: unless all hold, no update takes effect.

    `locks` lets calls run at the same time. It maps an int64 scalar of the state, which is zero
    at rest, to the state that it guards: that is read and updated in one atomic step. No value
    may depend on what two locks guard, and no check on what one does. A variable that is also
    read without its lock stands in `state` a second time.
    """

    arguments: tuple[Node, ...]
    state: tuple[Node, ...]
    results: tuple[Node, ...]
    updates: Mapping[Node, Node] = field(default_factory=dict)
    checks: tuple[Node, ...] = ()
    locks: Mapping[Node, tuple[Node, ...]] = field(default_factory=dict)

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*self.checks, *self.results, *self.updates.values())


@contextmanager
def origin(label: str) -> Iterator[None]:
    """Label the nodes made in this block, for errors and profiles."""
    token = _origin.set(label)
    try:
        yield
    finally:
        _origin.reset(token)


def next_serial() -> int:
    """A number above the serial of every node so far, and below that of every later one."""
    return next(_serials)


def current_origin() -> str:
    return _origin.get()


def ordered(roots: Iterable[Node], stop: Iterable[Node] = ()) -> list[Node]:
    """Every node that the roots need, operands first, not looking behind those in `stop`."""
    seen, ends = set(roots), set(stop)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if node not in ends:
            for operand in node.operands:
                if operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
    return sorted(seen, key=operator.attrgetter("serial"))


def dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and those of the ordered `nodes` that are computed from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def rewrite(
    roots: Iterable[Node], replacements: Mapping[Node, Node], make: Make = Node
) -> dict[Node, Node]:
    """Build the graph again with `make`, and map each old node to its new one."""
    copies = dict(replacements)
    fresh = [node for node in ordered(roots, stop=replacements) if node not in copies]
    for label, nodes in itertools.groupby(fresh, operator.attrgetter("origin")):
        with origin(label):
            for node in nodes:
                copies[node] = make(node.op, tuple([copies[x] for x in node.operands]))
    return copies
