"""Values for all pairs of rows, such as attention's scores, exist one block of rows at a time.

The kernels that *make* such a table, and those that *reduce* it, run in a loop over blocks. Where
other work lies between two reductions, as between a network's forward pass and its gradient, each
gets a loop of its own that makes the table anew. Columns that a causal mask rules out for a whole
block are left out.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.lower.indexing import unravel
from netkiln.engines.native.schedule import fusion
from netkiln.engines.native.schedule.order import dependencies
from netkiln.ir.primitives import identity
from netkiln.ir.sizes import Shape, Size, ceil_div, maximum, minimum, product, row_major, symbol

BLOCK = "block_"

Roles: TypeAlias = dict[str, str]
"""For each axis of the first product, the axis of another kernel that runs along with it."""


def block_pairs(plan: k.Plan) -> None:
    names: dict[Shape, int] = {}  # equal kernels share their code only under equal names

    def block(given: Sequence[k.Item]) -> list[k.Item]:
        items = [replace(x, body=block(x.body)) if isinstance(x, k.Branch) else x for x in given]
        seeds = [x for x in items if isinstance(x, k.Kernel) and _compares_pairs(x, plan.bucket)]
        for seed in seeds:
            if seed in items and (table := _Table.around(seed, items, plan.bucket)):
                number = names.setdefault(tuple(seed.axes.values()), len(names))
                items = table.blocked(items, number) or items
        return items

    plan.items = block(plan.items)
    if names:
        plan.items = fusion.without_dead_stores(plan.items)


def _own_axes(kernel: k.Kernel) -> list[str]:
    """Those along which just one of the term's operands moves."""
    found = e.loads(kernel.terms)
    return [axis for axis in kernel.axes if sum(axis in x.symbols for x in found) == 1]


def _compares_pairs(kernel: k.Kernel, bucket: k.Bucket) -> bool:
    """A layer's weights are the same for all examples, and seldom as many as those."""
    operands, own = e.loads(kernel.terms), _own_axes(kernel)
    if len(operands) != 2 or any(x.buffer.home == "state" for x in operands):
        return False
    is_square = len(own) == 2 and kernel.axes[own[0]] == kernel.axes[own[1]]
    size = bucket.points(kernel.axes) * operands[0].buffer.itemsize
    largest = max(bucket.most_bytes(x.buffer) for x in operands)
    is_large = size > max(tuning.PAIRS_BYTES, tuning.PAIRS_GROWTH * largest)
    return is_large and (is_square or len(own) < len(kernel.axes))


@dataclass
class _Table:
    """The kernels that touch one table of pairs, or the values of the same shape around it."""

    bucket: k.Bucket
    sizes: Mapping[str, Size]
    row: str
    column: str
    roles: dict[k.Kernel, Roles]
    makers: dict[Buffer, k.Kernel]
    reducers: list[k.Kernel]

    @classmethod
    def around(cls, seed: k.Kernel, items: Sequence[k.Item], bucket: k.Bucket) -> _Table | None:
        """The columns are what the first reduction runs over, and the rows the longest other."""
        own = sorted(_own_axes(seed), key=lambda axis: -bucket.most(seed.axes[axis]))
        for row, column in itertools.permutations(own, 2):
            table = cls(bucket, seed.axes, row, column, {}, {}, [])
            is_long = bucket.least(seed.axes[row]) >= tuning.PAIRS_ROWS // 2
            if is_long and table.grow(seed, items) and table.keeps(table.reducers[0], row):
                return table if table.pays(seed) else None
        return None

    def pays(self, seed: k.Kernel) -> bool:
        """In a small table, uneven blocks or a lone head lose more than the cache gains."""
        rows, first = self.sizes[self.row], self.reducers[0]
        if self.bucket.most_bytes(seed.writes[0]) > tuning.LARGE_PAIRS_BYTES:
            return True
        has_several = self.bucket.most(rows) > tuning.PAIRS_ROWS
        if has_several and _is_causal(self, list(self.recipe(first)), [first]):
            return True
        heads = product(n for role, n in self.sizes.items() if role not in (self.row, self.column))
        return rows % tuning.PAIRS_ROWS == 0 and self.bucket.least(heads) > 1

    def keeps(self, kernel: k.Kernel, role: str) -> bool:
        return self.roles[kernel].get(role) in kernel.axes

    def grow(self, seed: k.Kernel, items: Sequence[k.Item]) -> bool:
        """Follow the table to its readers, and their other such operands to their makers."""
        writes = Counter(buffer for item in items for buffer in item.writes)
        writers = {buffer: item for item in items for buffer in item.writes}
        self.roles[seed] = {axis: axis for axis in seed.axes}
        pending, followed = [seed], {seed}
        for kernel in pending:
            if self.keeps(kernel, self.row) and self.keeps(kernel, self.column):
                if not all(_is_temporary(b) and writes[b] == 1 for b in kernel.writes):
                    return False
                self.makers |= dict.fromkeys(kernel.writes, kernel)
            pair = {self.roles[kernel][role] for role in (self.row, self.column)}
            for x in (x for x in kernel.expressions if x.op == "load" and pair <= x.symbols):
                if not (_is_temporary(x.buffer) and x.buffer in writers):
                    continue
                # A mask that several layers share ties no tables together.
                is_own = x.buffer in kernel.writes and (kernel in followed or kernel.reduction)
                readers = [y for y in items if x.buffer in y.reads] if is_own else []
                for other in (writers[x.buffer], *readers):
                    if not isinstance(other, k.Kernel) or other.scatters:
                        return False
                    if other not in self.roles or (other in readers and other not in followed):
                        pending.append(other)
                    if not self.learn_roles(other, kernel, x):
                        return False
                    followed.update([other] * (other in readers))
        self.reducers = [x for x in k.kernels(items) if x in self.roles]
        self.reducers = [x for x in self.reducers if x not in self.makers.values()]
        aligned = (self.is_aligned(x, role) for x in self.roles for role in (self.row, self.column))
        return bool(self.reducers) and all(aligned)

    def dimensions(self, kernel: k.Kernel, x: Expr) -> dict[str, int]:
        """Those of a load that just follow an axis of the table."""
        at: dict[Size, str] = {symbol(axis): role for role, axis in self.roles[kernel].items()}
        return {at[index]: number for number, index in enumerate(x.indices) if index in at}

    def learn_roles(self, other: k.Kernel, kernel: k.Kernel, x: Expr) -> bool:
        """From where `other` touches the buffer that `kernel` does at `x`."""
        place = next(y for y in other.expressions if y.op == "load" and y.buffer is x.buffer)
        axes = {**other.axes, **(other.reduction.axes if other.reduction else {})}
        names: dict[Size, str] = {symbol(axis): axis for axis in axes}
        roles = self.roles.setdefault(other, {})
        for role, number in self.dimensions(kernel, x).items():
            axis = names.get(place.indices[number])
            if axis and axes[axis] == self.sizes[role] and axis not in roles.values():
                roles.setdefault(role, axis)
        return self.row in roles and self.column in roles

    def made_along(self, buffer: Buffer) -> dict[str, int]:
        maker = self.makers[buffer]
        return self.dimensions(maker, next(x.place for x in maker.stores if x.buffer is buffer))

    def is_aligned(self, kernel: k.Kernel, role: str) -> bool:
        """Whether along this axis it takes just what was made at its own position."""
        made = (x for x in kernel.expressions if x.op == "load" and x.buffer in self.makers)
        return all(
            self.dimensions(kernel, x).get(role) == self.made_along(x.buffer).get(role)
            for x in made
        )

    def recipe(self, kernel: k.Kernel) -> dict[k.Kernel, None]:
        """The makers that it needs, and then itself."""
        found: dict[k.Kernel, None] = {}

        def visit(x: k.Kernel) -> None:
            for maker in (self.makers[b] for b in x.reads if b in self.makers):
                if maker not in found:
                    visit(maker)
            found[x] = None

        visit(kernel)
        return found

    def blocked(self, items: Sequence[k.Item], number: int) -> list[k.Item] | None:
        """A maker also stays where it is, if something else reads its values."""
        stages = self.stages([y for x in items for y in self.with_rest_apart(x)])
        loops = [x for x in stages if isinstance(x, list)]
        if len(loops) > tuning.MAX_REMAKINGS or not self.has_steady_operands(stages):
            return None
        result: list[k.Item] = []
        for x in stages:
            result += _Loop(self, x, number).items() if isinstance(x, list) else [x]
        makers, read = set(self.makers.values()), set[Buffer]()
        for item in result[::-1]:
            if item in makers and read.isdisjoint(item.writes):
                result.remove(item)
            else:
                read.update(item.reads)
        return result

    def with_rest_apart(self, item: k.Item) -> list[k.Item]:
        """The epilogue leaves a reducer that adds up all blocks, or that would write in place."""
        if not (isinstance(item, k.Kernel) and item.reduction and item in self.reducers):
            return [item]
        reduced = Expr("reduced", item.reduction.term.dtype)
        (first, *others), in_place = item.stores, any(x.is_overwritten for x in item.writes)
        is_bare = not others and first.value is reduced and _is_temporary(first.buffer)
        if is_bare or (self.keeps(item, self.row) and not in_place):
            return [item]
        totals = e.load(Buffer(tuple(item.axes.values()), reduced.dtype), map(symbol, item.axes))
        bare = replace(item, stores=(k.Store(totals, reduced),))
        self.reducers[self.reducers.index(item)], self.roles[bare] = bare, self.roles[item]
        rest = replace(item, reduction=None).changed(lambda x: totals if x is reduced else x)
        return [bare, rest]

    def stages(self, items: Sequence[k.Item]) -> list[k.Item | list[k.Kernel]]:
        """The items, with the reducers gathered into as few lists as their order allows."""
        result: list[k.Item | list[k.Kernel]] = []
        needs, makers = dependencies(items), set(self.makers.values())
        stage, later = list[k.Kernel](), dict[k.Item, None]()
        for item in items:
            if item in self.reducers:
                assert isinstance(item, k.Kernel)
                recipe = self.recipe(item)
                waits = any(y in later and y not in recipe for x in recipe for y in needs[x])
                if waits or not all(self.may_follow(x, y) for x in recipe for y in stage):
                    result += [stage, *later]
                    stage, later = [], {}
                stage.append(item)
                if item is self.reducers[-1]:
                    result += [stage, *later]
                    stage, later = [], {}
            elif any(x in later or x in stage for x in needs[item]) or (stage and item in makers):
                later[item] = None
            else:
                result.append(item)
        return result

    def may_follow(self, kernel: k.Kernel, reducer: k.Kernel) -> bool:
        """Whether all that it takes from the reducer is there when a block of rows is done."""
        if any(b in reducer.reads + reducer.writes for b in kernel.writes if b not in self.makers):
            return False
        places = {store.buffer: store.place for store in reducer.stores}
        for x in (x for x in e.loads(kernel.terms + kernel.epilogue) if x.buffer in places):
            made = self.dimensions(reducer, places[x.buffer])
            kept = {role for role in self.sizes if self.keeps(reducer, role)} | {self.row}
            if kept != made.keys() or not made.items() <= self.dimensions(kernel, x).items():
                return False
        return True

    def has_steady_operands(self, stages: Sequence[k.Item | list[k.Kernel]]) -> bool:
        """Whether no maker's operand is overwritten before the last loop has made the table."""
        read: set[Buffer] = set()
        last = max(number for number, x in enumerate(stages) if isinstance(x, list))
        for stage in stages[: last + 1]:
            for x in stage if isinstance(stage, list) else [stage]:
                if not read.isdisjoint(x.writes):
                    return False
                read.update(x.reads if x in self.makers.values() else ())
        return True


def _is_temporary(buffer: Buffer) -> bool:
    return buffer.home == "arena" and not (buffer.carried or buffer.is_overwritten)


class _Loop:
    """Some reducers of a table and their makers, a block at a time."""

    def __init__(self, table: _Table, reducers: list[k.Kernel], number: int) -> None:
        self.table, self.reducers, self.number = table, reducers, number
        self.kernels = list({x: None for reducer in reducers for x in table.recipe(reducer)})
        self.outer = {
            role: size
            for role, size in table.sizes.items()
            if role not in (table.row, table.column) and self.is_independent(role)
        }
        self.counter, self.first, self.turn = (f"{x}{number}" for x in (BLOCK, "head", "next"))
        self.units = product(self.outer.values())
        position = unravel(symbol(self.first) + symbol(self.turn), tuple(self.outer.values()))
        self.position = dict(zip(self.outer, position))
        self.unit = max(1, table.bucket.least(self.units) // tuning.ENOUGH_UNITS)
        self.count = ceil_div(table.sizes[table.row], tuning.PAIRS_ROWS)
        self.derived: dict[str, Size] = {}
        self.start, self.rows = self.cut()
        self.columns = table.sizes[table.column]
        if _is_causal(table, self.kernels, reducers):
            self.columns = minimum(self.columns, self.start + self.rows)
        self.blocks: dict[Buffer, Buffer] = {}

    def is_independent(self, role: str) -> bool:
        """Whether no kernel mixes the values along this axis. A maker may lack it."""
        table = self.table
        having = (x for x in self.kernels if x in self.reducers or role in table.roles[x])
        is_aligned = all(table.is_aligned(x, role) for x in self.kernels)
        return is_aligned and all(table.keeps(x, role) for x in having)

    def cut(self) -> tuple[Size, Size]:
        """A block's first row and its length, which is whole tiles in all but the first."""
        most, whole, turn = (
            tuning.PAIRS_ROWS,
            self.table.sizes[self.table.row],
            symbol(self.counter),
        )
        if whole % most == 0:
            return turn * most, most
        if isinstance(whole, int) and whole < most:
            return 0, whole
        grain = most // 2
        grains = ceil_div(whole, grain)
        start, stop = (
            maximum(whole - grain * ((self.count - n) * grains // self.count), 0)
            for n in (turn, turn + 1)
        )
        first, rows = f"{BLOCK}start{self.number}", f"rows_{self.number}"
        self.derived = {first: start, rows: stop - start}
        self.table.bucket[rows] = most // 2, most
        return symbol(first), symbol(rows)

    def items(self) -> list[k.Item]:
        table = self.table
        before, body = list[k.Item](), list[k.Item]()
        for kernel in self.kernels:
            roles = table.roles[kernel]
            if not table.keeps(kernel, table.row):
                clear, kernel = _accumulating(kernel)
                before.append(self.narrowed(clear, roles, in_block=False))
            body.append(self.narrowed(kernel, roles))
        body = fusion.fused(body, table.bucket)
        items = [*before, k.Blocks(body, self.counter, self.count, self.derived)]
        if self.outer:
            share = f"heads{len(table.bucket)}"
            table.bucket[share] = 1, table.bucket.most(self.units)
            turns = k.Loop(items, self.turn, symbol(share))
            items = [k.ParallelFor([turns], self.units, self.unit, self.first, share)]
        return items

    def narrowed(self, kernel: k.Kernel, roles: Roles, in_block: bool = True) -> k.Kernel:
        row, column = roles[self.table.row], roles[self.table.column]
        values = {roles[role]: index for role, index in self.position.items() if role in roles}
        extents = {row: self.rows, column: self.columns} if in_block else {}
        whole = e.substitution(values | {row: self.start + symbol(row)})

        def change(x: Expr) -> Expr:
            if x.op != "load" or x.buffer not in self.table.makers:
                return whole(x)
            along = self.table.made_along(x.buffer)
            gone = [along.get(role) for role in (self.table.row, self.table.column, *self.outer)]
            others = [n for n in range(len(x.indices)) if n not in gone]
            # A thread keeps to the block of its first head. With the rows in the vectors,
            # a reduction over the columns needs no shuffles.
            sizes = self.table.sizes[self.table.column], tuning.PAIRS_ROWS
            shape = (self.units // self.unit, *(x.buffer.shape[n] for n in others), *sizes)
            block = Buffer(shape, x.dtype, strides=row_major(shape))
            own = symbol(self.first) // self.unit if self.outer else 0
            at = own, *(whole(x).indices[n] for n in others), symbol(column), symbol(row)
            return e.load(self.blocks.setdefault(x.buffer, block), at)

        def remaining(axes: Mapping[str, Size]) -> dict[str, Size]:
            return {axis: extents.get(axis, n) for axis, n in axes.items() if axis not in values}

        reduction = kernel.reduction
        reduction = reduction and reduction._replace(axes=remaining(reduction.axes))
        return replace(kernel, axes=remaining(kernel.axes), reduction=reduction).changed(change)


def _accumulating(kernel: k.Kernel) -> tuple[k.Kernel, k.Kernel]:
    """A bare reduction as a kernel that clears its totals, and one that adds a block to them."""
    assert kernel.reduction
    function, ((so_far, reduced),) = kernel.reduction.function, kernel.stores
    nothing = e.literal(identity(function, reduced.dtype), reduced.dtype)
    clear = k.Kernel(kernel.axes, (k.Store(so_far, nothing),), None, kernel.origins)
    return clear, replace(kernel, stores=(k.Store(so_far, e.apply(function, so_far, reduced)),))


def _is_causal(table: _Table, kernels: Sequence[k.Kernel], reducers: Sequence[k.Kernel]) -> bool:
    """Whether each term is nothing where its column comes after its row."""
    known: dict[Buffer | Expr, float | None] = {}
    for kernel in kernels:
        row, column = (symbol(table.roles[kernel][role]) for role in (table.row, table.column))
        for x in e.walk(kernel.terms + kernel.epilogue):
            if x.op == "apply":
                operands = [known[y] for y in x.operands]
                order = _order(x, column - row)
                known[x] = _folded(x.detail, operands) if order is None else order
            else:
                known[x] = x.detail if x.op == "literal" else known.get(x.detail)
        if kernel not in reducers:
            known |= {store.buffer: known[store.value] for store in kernel.stores}
        elif (r := kernel.reduction) is None or known[r.term] != identity(r.function, r.term.dtype):
            return False
    return True


def _order(x: Expr, lead: Size) -> bool | None:
    """The result of comparing two positions, given that `lead` is positive."""
    if x.detail not in ("less", "less_equal") or any(y.op != "index" for y in x.operands):
        return None
    a, b = (y.indices[0] for y in x.operands)
    return {lead: False, -lead: True}.get(a - b)


def _folded(function: str, operands: Sequence[float | None]) -> float | None:
    """The result, where the operands that are known decide it. The others count as finite."""
    match function, operands:
        case "where", [condition, a, b]:
            return (a if a == b else None) if condition is None else a if condition else b
        case "multiply" | "and", [a, b] if a == 0 or b == 0:
            return 0
        case ("divide", [0, _]) | ("add" | "subtract", [0, 0]) | ("negative", [0]):
            return 0
        case ("add", [a, None] | [None, a]) | ("subtract", [a, None]) if a == -math.inf:
            return a
        case "multiply" | "divide", [a, b] if a == -math.inf and b is not None and b > 0:
            return a
        case "exp", [a] if a == -math.inf:
            return 0
        case "not", [a] if a is not None:
            return not a
        case "cast", [a] if a in (0, 1):
            return a
    return None
