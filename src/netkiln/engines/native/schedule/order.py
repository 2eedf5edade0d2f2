"""Which items of a block must run before which, for the passes that reorder them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

from netkiln.engines.native import kernels as k
from netkiln.engines.native.expression import Buffer

T = TypeVar("T", bound=k.Item)


def _touched(item: k.Item) -> tuple[list[Buffer | None], list[Buffer | None]]:
    """What it reads and writes. None stands for whether the call goes on.

    So gates and loops keep their order, and state is written on the same side of each gate.
    """
    if not isinstance(item, k.Kernel):
        return [*item.reads], [*item.writes, None]
    writes_state = any(buffer.home == "state" for buffer in item.writes)
    return [*item.reads, *[None] * writes_state], [*item.writes]


class Footprint:
    """All that some items read and write."""

    def __init__(self) -> None:
        self.reads, self.writes = set[Buffer | None](), set[Buffer | None]()

    def add(self, item: k.Item) -> None:
        reads, writes = _touched(item)
        self.reads.update(reads)
        self.writes.update(writes)

    def precedes(self, item: k.Item) -> bool:
        """Whether a later item has to wait for one of them."""
        reads, writes = _touched(item)
        return not (self.writes.isdisjoint(reads + writes) and self.reads.isdisjoint(writes))


def dependencies(items: Iterable[T]) -> dict[T, list[T]]:
    """For each item, earlier ones that write what it touches, or read what it writes."""
    needs: dict[T, list[T]] = {}
    writer: dict[Buffer | None, T] = {}
    readers: defaultdict[Buffer | None, list[T]] = defaultdict(list)
    for item in items:
        reads, writes = _touched(item)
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


def strands(kernels: Sequence[k.Kernel], ties: Container[Buffer]) -> list[list[k.Kernel]]:
    """The groups of kernels that these buffers tie together."""
    groups = {kernel: [kernel] for kernel in kernels}
    users: dict[Buffer, k.Kernel] = {}
    for kernel in kernels:
        for buffer in (x for x in kernel.reads + kernel.writes if x in ties):
            first, second = groups[users.setdefault(buffer, kernel)], groups[kernel]
            if first is not second:
                first += second
                groups |= dict.fromkeys(second, first)
    return [group for kernel, group in groups.items() if group[0] is kernel]
