"""What generated code and its caller agree on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, ordered

T = TypeVar("T")

SCRATCH_BYTES = 2**20
"""Each thread's memory for packed operands and a tile's results."""

ONE_PIECE_A_THREAD = 0

LAUNCH, THREADS = 0, 1
"""The first words of a thread pool: its function that runs a kernel, and its size."""

SMALLER = "Use a smaller batch or shorter sequences."


def in_binding_order(
    yield_core: T,
    sizes: Iterable[T],
    offsets: Iterable[T],
    state: Iterable[T],
    constants: Iterable[T],
    interrupt_hook: T | int = 0,
) -> list[T | int]:
    """The words that a caller binds to compiled code.

    `yield_core` is the system's function for that, and `offsets` are those of the arena's buffers.
    Loops listen for Ctrl-C through `interrupt_hook`, unless it is null.
    """
    return [yield_core, *sizes, *offsets, *state, *constants, interrupt_hook]


def array_constants(roots: Sequence[Node]) -> list[p.Constant]:
    """The constants that live in memory, in the order of their slots."""
    found: list[p.Constant] = []
    for node in ordered(roots):
        if isinstance(node.op, p.Constant) and node.op.value.size > 1:
            found.append(node.op)
        elif isinstance(node.op, p.MultiResult):
            found += array_constants(node.op.body.results)
    return list(dict.fromkeys(found))
