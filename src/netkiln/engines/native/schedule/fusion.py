"""Fusion: join each kernel to its producers, where it reads what the same point wrote."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.ir.sizes import Size, symbol


@dataclass(eq=False)
class _Group:
    """An item with its place among the others. Sets of original items are bit masks."""

    item: k.Item
    position: int
    members: int
    ancestors: int = 0
    needs: set[_Group] = field(default_factory=set)
    feeds: set[_Group] = field(default_factory=set)
    merged_into: _Group | None = None

    def current(self) -> _Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def fuse(plan: k.Plan) -> None:
    plan.items = without_dead_stores(fused(plan.items, plan.bucket))


def fused(items: Sequence[k.Item], bucket: k.Bucket) -> list[k.Item]:
    groups: list[_Group] = []
    writers: defaultdict[Buffer, list[_Group]] = defaultdict(list)
    readers: defaultdict[Buffer, list[_Group]] = defaultdict(list)
    gates: list[_Group] = []
    inherited = _carried_into(items)
    new_state = {b for x in items if any(b.home == "state" for b in x.writes) for b in x.reads}
    for position, item in enumerate(items):
        if isinstance(item, k.Nest):
            item = replace(item, body=fused(item.body, bucket))
        group = _Group(item, position, 1 << position)
        reads, writes = set(item.reads) - inherited, item.writes
        producers = [writer for buffer in reads for writer in writers[buffer]]
        # New state that joined what a gate needs could not be written in place.
        waits = isinstance(item, k.Gate) or not new_state.isdisjoint(writes)
        earlier = gates[-1:] if waits else []
        for buffer in writes:
            if buffer.is_overwritten:
                earlier += readers[buffer] + writers[buffer]
                earlier += gates if buffer.home == "state" else []
            elif isinstance(item, k.Loop):
                earlier += writers[buffer]
        _link(group, {other.current() for other in producers + earlier})
        groups.append(group)
        if isinstance(item, k.Gate):
            gates.append(group)
        for buffer in reads:
            readers[buffer].append(group)
        for buffer in writes:
            writers[buffer].append(group)
        for producer in sorted({x.current() for x in producers}, key=lambda x: -x.position):
            _try_to_merge(producer.current(), group.current())
    needs = {x.item: [y.item for y in x.needs] for x in groups if not x.merged_into}
    return in_running_order(needs, bucket)


def _carried_into(items: Sequence[k.Item]) -> set[Buffer]:
    """This block's own carries: it reads one step of them and writes the next."""
    inner = {buffer for item in items if isinstance(item, k.Nest) for buffer in item.writes}
    return {buffer for item in items for buffer in item.writes if buffer.carried} - inner


def _link(group: _Group, needs: Iterable[_Group]) -> None:
    for other in needs:
        group.needs.add(other)
        other.feeds.add(group)
        group.ancestors |= other.ancestors | other.members


def _try_to_merge(first: _Group, second: _Group) -> None:
    if not (isinstance(first.item, k.Kernel) and isinstance(second.item, k.Kernel)):
        return
    if first not in second.needs or any(x.ancestors & first.members for x in second.needs):
        return
    merged = merge(first.item, second.item)
    if merged is None:
        return
    first.item, second.merged_into = merged, first
    first.members |= second.members
    for other in second.needs:
        other.feeds.discard(second)
    _link(first, second.needs - {first})
    for other in second.feeds:
        other.needs.discard(second)
        other.needs.add(first)
        first.feeds.add(other)
    pending = [first]
    while pending:
        group = pending.pop()
        known = group.ancestors | group.members
        for other in group.feeds:
            if known & ~other.ancestors:
                other.ancestors |= known
                pending.append(other)


def merge(first: k.Kernel, second: k.Kernel) -> k.Kernel | None:
    """One kernel that does the work of a producer and of its consumer, if there is one."""
    if (first.reduction and second.reduction) or first.scatters or second.scatters:
        return None
    is_size = not (first.axes or first.reads) and any(x.op == "index" for x in first.expressions)
    if is_size and not set(second.reads) <= set(first.writes):
        return None  # else the gradient of a mean would wait for the mean
    if any(b.is_overwritten and b in second.reads + second.writes for b in first.writes):
        return None
    written = {b for b in first.writes if b.home == "arena" and not (b.carried or b.is_overwritten)}
    if any(x.buffer in written for x in e.loads(second.terms)):
        return None
    links = [x for x in e.loads(second.epilogue) if x.buffer in written]
    names = _matching_axes(first, second, links[0]) if links else None
    if names is None:
        return None
    axes = {names[name]: size for name, size in second.axes.items()}
    renamed = second.changed(e.substitution({old: symbol(new) for old, new in names.items()}))
    values = {place: value for place, value in first.stores if place.buffer in written}
    if any(x.buffer in written and x not in values for x in e.loads(renamed.epilogue)):
        return None
    # Only the epilogue changes: the same load may be where the consumer's own result goes.
    inlined = e.transformed(renamed.epilogue, lambda x: values.get(x, x))
    merged = k.Kernel(
        axes if second.reduction else first.axes,
        first.stores
        + tuple(store._replace(value=inlined[store.value]) for store in renamed.stores),
        first.reduction or renamed.reduction,
        tuple(dict.fromkeys(first.origins + second.origins)),
    )
    depths = [x.depth for x in merged.expressions]
    if len(depths) > tuning.MAX_EXPRESSIONS or max(depths) > tuning.MAX_DEPTH:
        return None
    return merged if _may_update_in_place(merged) else None


def _matching_axes(first: k.Kernel, second: k.Kernel, link: Expr) -> dict[str, str] | None:
    """The producer's name for each of the consumer's axes, if they correspond one to one."""
    place = next(store.place for store in first.stores if store.buffer is link.buffer)
    own: dict[Size, str] = {symbol(name): name for name in first.axes}
    other: dict[Size, str] = {symbol(name): name for name in second.axes}
    names = {
        other[b]: own[a] for a, b in zip(place.indices, link.indices) if a in own and b in other
    }
    renamed = {names[name]: size for name, size in second.axes.items() if name in names}
    is_one_to_one = len(names) == len(second.axes) == len(renamed)
    return names if is_one_to_one and renamed == first.axes else None


def _may_update_in_place(kernel: k.Kernel) -> bool:
    """Each point must read no old state but the element that it overwrites."""
    places = {store.buffer: store.place for store in kernel.stores if store.buffer.is_overwritten}
    return all(places.get(x.buffer, x) is x for x in e.loads(kernel.terms + kernel.epilogue))


def without_dead_stores(items: Sequence[k.Item]) -> list[k.Item]:
    read = {buffer for item in items for buffer in item.reads}

    def pruned(kernel: k.Kernel) -> list[k.Item]:
        stores = tuple(s for s in kernel.stores if s.buffer.home != "arena" or s.buffer in read)
        return [replace(kernel, stores=stores)] if stores else []

    result = k.map_kernels(items, pruned)
    dropped = len(list(k.kernels(result))) < len(list(k.kernels(items)))
    return without_dead_stores(result) if dropped else result


def in_running_order(needs: Mapping[k.Item, Collection[k.Item]], bucket: k.Bucket) -> list[k.Item]:
    """The order given, but that an item which takes no more memory runs as soon as it can.

    A weight's gradient and update so follow the layer's own gradient, which is then still in
    cache, and whose space is then free for the next layer's.
    """
    items = list(needs)
    reads = {item: {b for b in item.reads if b.home == "arena"} for item in items}
    readers = Counter(buffer for buffers in reads.values() for buffer in buffers)

    def can_wait(item: k.Item) -> bool:
        taken = sum(bucket.most_bytes(buffer) for buffer in set(item.writes) if buffer in readers)
        freed = sum(bucket.most_bytes(buffer) for buffer in reads[item] if readers[buffer] == 1)
        return isinstance(item, k.CriticalSection) or taken > freed + tuning.NEGLIGIBLE_BYTES

    followers: dict[k.Item, list[int]] = {item: [] for item in items}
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
