"""Let a kernel write its result over an input that nothing reads later.

The lines that it stores to are then in the cache already, and the workspace is smaller.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.planning.ordering import NEGLIGIBLE_BYTES
from netkiln.engines.native.schedule import Bucket, Item, Kernel, map_kernels


def overwrite_inputs(items: Sequence[Item], bucket: Bucket) -> list[Item]:
    writers = Counter(buffer for item in items for buffer in item.writes)
    last_user = {buffer: item for item in items for buffer in item.reads + item.writes}
    homes: dict[Buffer, Buffer] = {}
    for kernel in items:
        if not isinstance(kernel, Kernel) or kernel.scatters:
            continue
        spent = [x for x in _read_once(kernel) if last_user[x.buffer] is kernel]
        for place, _ in kernel.stores:
            if writers[place.buffer] == 1 and bucket.most_bytes(place.buffer) > NEGLIGIBLE_BYTES:
                old = next((x for x in spent if _can_share(x, place)), None)
                if old:
                    spent.remove(old)
                    homes[place.buffer] = homes.get(old.buffer, old.buffer)

    def moved(x: Expr) -> Expr:
        return e.load(homes[x.buffer], x.indices) if x.op == "load" and x.buffer in homes else x

    return map_kernels(items, lambda kernel: [kernel.changed(moved)])


def _read_once(kernel: Kernel) -> Iterator[Expr]:
    """The loads of the epilogue that are the kernel's only use of their buffer."""
    found = e.loads(kernel.epilogue)
    uses = Counter([*(x.buffer for x in found + e.loads(kernel.terms)), *kernel.writes])
    return (x for x in found if uses[x.buffer] == 1)


def _can_share(old: Expr, new: Expr) -> bool:
    """Each point must overwrite just the element that it has read."""
    return (
        (old.dtype, old.indices) == (new.dtype, new.indices)
        and all(x.buffer.home == "arena" and not x.buffer.carried for x in (old, new))
        and old.buffer.span_bytes == new.buffer.span_bytes
    )
