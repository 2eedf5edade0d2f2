"""Which items of a block must run before which, for the passes that reorder them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from netkiln.engines.native import kernels as k
from netkiln.engines.native.expression import Buffer

T = TypeVar("T", bound=k.Item)


def dependencies(items: Iterable[T]) -> dict[T, list[T]]:
    """For each item, earlier ones that write what it touches, or read what it writes.

    Gates and loops keep their order, and state is written on the same side of each gate.
    """
    needs: dict[T, list[T]] = {}
    writer: dict[Buffer | None, T] = {}
    readers: defaultdict[Buffer | None, list[T]] = defaultdict(list)
    for item in items:
        reads, writes = list[Buffer | None](item.reads), list[Buffer | None](item.writes)
        if not isinstance(item, k.Kernel):
            writes.append(None)
        elif any(buffer.home == "state" for buffer in item.writes):
            reads.append(None)
        found = [writer[buffer] for buffer in reads + writes if buffer in writer]
        found += [other for buffer in writes for other in readers.pop(buffer, ())]
        needs[item] = list(dict.fromkeys(found))
        for buffer in reads:
            readers[buffer].append(item)
        writer |= dict.fromkeys(writes, item)
    return needs


def followers(needs: dict[T, list[T]]) -> dict[T, list[T]]:
    found: dict[T, list[T]] = {item: [] for item in needs}
    for item, earlier in needs.items():
        for other in earlier:
            found[other].append(item)
    return found
