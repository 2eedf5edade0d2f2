"""Which chains can run on several threads at once."""

from __future__ import annotations

from collections.abc import Mapping

from netkiln.errors import UsageError
from netkiln.ir.graph import Node, ordered
from netkiln.optim.update import COUNT
from netkiln.tensor.trace import Lock, Trace
from netkiln.tensor.variables import Variable, Weight

REFUSAL = "This optimizer cannot be bound with concurrent=True"


def refuse_unsafe(
    update: Trace, weights: Mapping[str, Weight], state: Mapping[str, Variable]
) -> None:
    """Insist that, in the trace of an update, each weight needs only what its own lock guards.

    Gradients and settings need no lock, and a schedule can bear a stale count of updates.
    """
    names = {weight.lock: name for name, weight in weights.items()}
    count = state[COUNT].cell if COUNT in state else None
    written = {cell: lock for cell, lock in update.locks.items() if cell is not count}
    if not set(written.values()) <= names.keys():
        raise UsageError(
            f"{REFUSAL}: a plugin writes a variable that is not one of its slots, so no weight's "
            "lock guards it. Keep the state in update.slot."
        )
    needs: dict[Node, set[Lock]] = {update.versions[x][0]: {lock} for x, lock in written.items()}
    for node in ordered(update.versions[cell][-1] for cell in update.locks):
        needs.setdefault(node, set()).update(*(needs[x] for x in node.operands))
    for node in ordered(update.versions[cell][-1] for cell in written):
        if len(needs[node]) > 1:
            first, second = sorted(names[lock] for lock in needs[node])[:2]
            raise UsageError(
                f"{REFUSAL}: {node.origin} combines the state of {first!r} with that of "
                f"{second!r}, and each changes under a lock of its own. Put {node.origin} first "
                "in the chain, where it sees only gradients."
            )
    for cell, lock in update.locks.items():
        others = sorted(names[x] for x in needs[update.versions[cell][-1]] - {lock})
        if others and cell is count:
            raise UsageError(
                f"{REFUSAL}: its schedule counts updates, but whether one takes place depends on "
                f"state that only the lock of {others[0]!r} guards. In place of Accumulate, use a "
                "larger batch."
            )
        if others:
            raise UsageError(
                f"{REFUSAL}: the update of {names[lock]!r} depends on the state of {others[0]!r}, "
                "which changes under another lock."
            )
