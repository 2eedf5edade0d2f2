"""Making a program safe to run on several threads at once."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import numpy as np

from netkiln.engines.base import Cell
from netkiln.ir import build
from netkiln.ir.graph import Node, Program, dependents, ordered, rewrite
from netkiln.support import forks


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
