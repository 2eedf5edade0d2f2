"""Choose the order in which a block's items run."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Mapping

from netkiln.engines.native.schedule import Bucket, Item, Section

NEGLIGIBLE_BYTES = 4096


def in_running_order(needs: Mapping[Item, Collection[Item]], bucket: Bucket) -> list[Item]:
    """The order given, but that an item which takes no more memory runs as soon as it can.

    A weight's gradient and update so follow the layer's own gradient, which is then still in
    cache, and whose space is then free for the next layer's.
    """
    items = list(needs)
    reads = {item: {b for b in item.reads if b.home == "arena"} for item in items}
    readers = Counter(buffer for buffers in reads.values() for buffer in buffers)

    def can_wait(item: Item) -> bool:
        taken = sum(bucket.most_bytes(buffer) for buffer in set(item.writes) if buffer in readers)
        freed = sum(bucket.most_bytes(buffer) for buffer in reads[item] if readers[buffer] == 1)
        return isinstance(item, Section) or taken > freed + NEGLIGIBLE_BYTES

    followers: dict[Item, list[int]] = {item: [] for item in items}
    for position, item in enumerate(items):
        for earlier in needs[item]:
            followers[earlier].append(position)
    waiting = [len(needs[item]) for item in items]
    ready = sorted((can_wait(item), i) for i, item in enumerate(items) if not waiting[i])
    order = []
    while ready:
        item = items[heapq.heappop(ready)[1]]
        order.append(item)
        readers.subtract(reads[item])
        for position in followers[item]:
            waiting[position] -= 1
            if not waiting[position]:
                heapq.heappush(ready, (can_wait(items[position]), position))
    assert len(order) == len(items), "fusion made a cycle"
    return order
