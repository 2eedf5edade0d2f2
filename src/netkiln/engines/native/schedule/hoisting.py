"""Work on weights alone: it leaves the loops and, where no call writes them, the calls too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.sizes import symbols_of


def hoist(plan: k.Plan) -> None:
    """A kernel that does the same at each step of a loop, as making words does, runs before it."""
    plan.items = _hoisted(plan.items, plan.bucket)


def _hoisted(items: Sequence[k.Item], bucket: k.Bucket) -> list[k.Item]:
    result: list[k.Item] = []
    for item in items:
        if isinstance(item, k.Nest):
            item = replace(item, body=_hoisted(item.body, bucket))
        if isinstance(item, k.Loop):
            same = list(_invariant(item.body, set(item.reads) - set(item.writes), bucket))
            item = replace(item, body=[x for x in item.body if x not in same])
            result += same
        result.append(item)
    return result


def constant_buffers(plan: k.Plan) -> set[Buffer]:
    """What is the same in each call until something else writes the state."""
    if plan.program.locks:  # it reads under one name what it writes under another
        return set()
    found = {x for item in plan.items for x in item.reads if x.home in ("state", "constant")}
    found -= {x for item in plan.items for x in item.writes}
    return found.union(*(x.writes for x in _invariant(plan.items, found, ())))


def packable_weights(plan: k.Plan) -> set[Buffer]:
    """Those of them that are worth a copy in the order in which tiles read them."""
    found = constant_buffers(plan)
    size = sum(plan.bucket.most_bytes(x) for x in found if x.home != "arena")
    if plan.program.updates or size > tuning.MAX_KEPT_BYTES:
        return {x for x in found if x.home == "arena" and x.dtype not in FLOATS}
    return found


def keep(plan: k.Plan) -> None:
    """Make those buffers only when `plan.stale` says so, and keep them in the workspace."""
    constant = constant_buffers(plan)
    kernels = (x for x in plan.items if isinstance(x, k.Kernel))
    once = [x for x in kernels if constant.issuperset(x.writes)]
    others = [x for x in plan.items if x not in once]
    made = {x for item in once for x in item.writes}
    kept = list(dict.fromkeys(x for item in others for x in item.reads if x in made))
    if sum(plan.tilings[kernel].cycles for kernel in once) < tuning.WORTH_KEEPING:
        return
    plan.stale = Buffer((), "bool", strides=())
    done = k.Kernel({}, (k.Store(e.load(plan.stale, [0]), e.literal(False, "bool")),))
    plan.items, plan.kept = [k.Branch([*once, done], plan.stale), *others], [plan.stale, *kept]
    plan.tilings[done] = k.Tiling(None, 1, 1, 0)
    plan.tilings = {kernel: plan.tilings[kernel] for kernel in k.kernels(plan.items)}


def _invariant(
    items: Sequence[k.Item], given: Collection[Buffer], sizes: Collection[str]
) -> Iterator[k.Kernel]:
    """The kernels that depend on just these buffers and sizes, and that alone write their own."""
    known, writers = set(given), Counter(x for item in items for x in set(item.writes))
    for item in items:
        if not isinstance(item, k.Kernel) or item.scatters or not known.issuperset(item.reads):
            continue
        axes = {**item.axes, **(item.reduction.axes if item.reduction else {})}
        axes |= item.terms_axes if isinstance(item, k.Packer) else {}
        used = symbols_of(*axes.values()).union(*(x.symbols for x in item.expressions))
        if used <= {*axes, *sizes} and all(
            x.home == "arena" and writers[x] == 1 and not (x.carried or x.is_overwritten)
            for x in item.writes
        ):
            known.update(item.writes)
            yield item
