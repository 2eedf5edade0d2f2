"""Gather the work on state that threads share into one locked section for each lock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.schedule import Item, Section
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, dependents


def section_inputs(nodes: Sequence[Node], guarded: Sequence[Node]) -> set[Node]:
    """What sections read from outside. It is copied first, as a section may overwrite its home."""
    inside = dependents(nodes, guarded)
    found = set()
    for x in (x for node in inside for x in node.operands if x not in inside):
        source = x.operands[0] if isinstance(x.op, p.Broadcast) else x
        if not isinstance(source.op, p.Constant):
            found.add(source)
    return found


def in_sections(items: Sequence[Item], locks: Mapping[Buffer, Buffer]) -> list[Item]:
    """`locks` maps each guarded buffer to its lock. The sections come after all other work."""
    owners, free = dict(locks), []
    bodies: dict[Buffer, list[Item]] = {lock: [] for lock in locks.values()}
    for item in items:
        held = {owners[buffer] for buffer in item.reads + item.writes if buffer in owners}
        if held:
            (lock,) = held
            bodies[lock].append(item)
            owners |= dict.fromkeys(item.writes, lock)
        else:
            free.append(item)
    return free + [Section(body, lock) for lock, body in bodies.items() if body]
