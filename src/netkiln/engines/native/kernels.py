"""The native engine's own IR: kernels, the loops around them, their tilings, and the plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

from netkiln.engines.native.expression import (
    Buffer,
    Expr,
    literal,
    loads,
    substitution,
    transformed,
    walk,
)
from netkiln.engines.native.target import Target
from netkiln.ir.graph import Program
from netkiln.ir.primitives import identity
from netkiln.ir.sizes import Range, Shape, Size, bounds, ceil_div, product, symbol, symbols_of

APART = "apart"
"""A reduction's first axis may have this name. Its steps are not combined: each gives a total."""


def total_apart(step: int, dtype: str) -> Expr:
    return Expr("reduced", dtype, None, (step,))


class Store(NamedTuple):
    """`place` is a load, or a lookup around one, that says where the value goes."""

    place: Expr
    value: Expr

    @property
    def target(self) -> Expr:
        return self.place.operands[1] if self.place.op == "lookup" else self.place

    @property
    def buffer(self) -> Buffer:
        return self.target.buffer


class Reduction(NamedTuple):
    function: str
    axes: Mapping[str, Size]
    term: Expr

    def unguarded(self) -> tuple[Shape, Expr]:
        """The conditions under which a term counts at all, and the term where they hold."""
        term = self.term
        nothing = literal(identity(self.function, term.dtype), term.dtype)
        if term.op == "guard" and term.operands[1] is nothing:
            return term.indices, term.operands[0]
        return (), term


@dataclass(frozen=True, eq=False)
class Kernel:
    """For each point of `axes`: reduce, work out every value, then do the stores."""

    axes: Mapping[str, Size]
    stores: tuple[Store, ...]
    reduction: Reduction | None = None
    origins: tuple[str, ...] = ()
    packed: Mapping[Expr, Buffer] = field(default_factory=dict)
    """Loads of the term that a `Packer` has laid out already."""

    @property
    def scatters(self) -> bool:
        """Points may store to the same place, so they run one after the other."""
        return any(store.place.op == "lookup" for store in self.stores)

    @property
    def epilogue(self) -> list[Expr]:
        """What is evaluated once for each point."""
        indices = [store.place.operands[0] for store in self.stores if store.place.operands]
        return [store.value for store in self.stores] + indices

    @property
    def terms(self) -> list[Expr]:
        return [self.reduction.term] if self.reduction else []

    @cached_property
    def expressions(self) -> list[Expr]:
        return walk([*self.terms, *(x for store in self.stores for x in store)])

    @cached_property
    def reads(self) -> list[Buffer]:
        found = [*(x.buffer for x in loads(self.terms + self.epilogue)), *self.packed.values()]
        return found + self.writes if self.scatters else found  # it keeps the other rows

    @property
    def writes(self) -> list[Buffer]:
        return [store.buffer for store in self.stores]

    @property
    def control_axes(self) -> frozenset[str]:
        """The axes that decide which terms count, or where to scatter. No tile spans them."""
        if self.reduction is None:
            lookups = (x.place.operands for x in self.stores if x.place.op == "lookup")
            found = (index.symbols | (self.axes.keys() - row.symbols) for index, row in lookups)
            return frozenset().union(*found)
        conditions, _ = self.reduction.unguarded()
        return symbols_of(*conditions, *self.reduction.axes.values()).intersection(self.axes)

    @property
    def buffers(self) -> list[Buffer]:
        found = dict.fromkeys(x.buffer for x in self.expressions if x.op == "load")
        return [*found, *self.packed.values()]

    def structure(self) -> Hashable:
        """Equal for kernels that differ only in their buffers."""
        numbers: dict[Hashable, int] = {}
        parts = []
        for x in self.expressions:
            is_load = x.op == "load"
            detail = numbers.setdefault(x.buffer, len(numbers)) if is_load else repr(x.detail)
            parts.append((x.op, x.dtype, detail, x.indices, *(numbers[y] for y in x.operands)))
            numbers[x] = len(numbers)
        roots = tuple(numbers[x] for group in (self.terms, *self.stores) for x in group)
        reduction = self.reduction and (self.reduction.function, *self.reduction.axes.items())
        return tuple(self.axes.items()), reduction, roots, *parts

    def changed(self, change: Callable[[Expr], Expr]) -> Kernel:
        new = transformed([*self.terms, *(x for store in self.stores for x in store)], change)
        return replace(
            self,
            stores=tuple(Store(new[place], new[value]) for place, value in self.stores),
            reduction=self.reduction and self.reduction._replace(term=new[self.reduction.term]),
        )

    def in_groups(
        self, steps: Mapping[str, int], totals: Mapping[tuple[int, ...], Expr], reduction: Reduction
    ) -> Kernel:
        """Each point does the stores of `steps` points, given the total at each offset."""
        stores: list[Store] = []
        for offsets, total in totals.items():
            at = {axis: symbol(axis) * steps[axis] + x for axis, x in zip(steps, offsets)}
            one = replace(self, reduction=None).changed(substitution(at))
            own = {Expr("reduced", total.dtype): total}
            stores += one.changed(partial(_replaced, own)).stores
        axes = {axis: size // steps.get(axis, 1) for axis, size in self.axes.items()}
        return Kernel(axes, tuple(stores), reduction, self.origins)


def _replaced(new: Mapping[Expr, Expr], x: Expr) -> Expr:
    return new.get(x, x)


@dataclass(frozen=True, eq=False)
class Packer(Kernel):
    """Fills whole buffers with the panels of loads, for a reduction over `terms_axes`."""

    terms_axes: Mapping[str, Size] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Nest:
    """Items that run in a loop, on a condition, on several threads or under a lock."""

    body: Sequence[Item]

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for item in self.body for buffer in item.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for item in self.body for buffer in item.writes]


@dataclass(frozen=True, eq=False)
class Loop(Nest):
    """Run the body `count` times, with the symbol `counter` counting from zero."""

    counter: str
    count: Size


@dataclass(frozen=True, eq=False)
class Blocks(Loop):
    """A loop over blocks of rows. Each turn defines the symbols for its start and length."""

    derived: Mapping[str, Size]


@dataclass(frozen=True, eq=False)
class Branch(Nest):
    """Run the body if the bool in `flag` is `wanted`: once or, if it `repeats`, while it is."""

    flag: Buffer
    wanted: bool = True
    repeats: bool = False

    @property
    def reads(self) -> list[Buffer]:
        return [self.flag, *super().reads]


@dataclass(frozen=True, eq=False)
class ParallelFor(Nest):
    """Threads each run the whole body, on `rows` of the `batch` examples from `first` on.

    Examples are dealt out `unit` at a time, and the last unit takes the remainder.
    """

    batch: Size
    unit: int
    first: str
    rows: str


@dataclass(frozen=True, eq=False)
class Fork(Nest):
    """The body is two plain nests, which two threads run side by side.

    With `enough_threads` or more, they run in turn instead, and all threads share each kernel.
    """

    enough_threads: int | None


@dataclass(frozen=True, eq=False)
class CriticalSection(Nest):
    """Run the body while holding a lock."""

    lock: Buffer


@dataclass(frozen=True, eq=False)
class Gate:
    """End the call unless the bool in `flag` is set."""

    flag: Buffer
    check: int

    @property
    def reads(self) -> list[Buffer]:
        return [self.flag]

    @property
    def writes(self) -> list[Buffer]:
        return []


Item: TypeAlias = Kernel | Nest | Gate


def may_end_call(item: Item) -> bool:
    """A gate does if its check fails, and a loop at Ctrl-C, unless it holds a lock."""
    if isinstance(item, Gate) or (isinstance(item, Branch) and item.repeats):
        return True
    return isinstance(item, Branch | Loop) and any(map(may_end_call, item.body))


def nests(items: Sequence[Item]) -> Iterator[Nest]:
    for item in items:
        if isinstance(item, Nest):
            yield item
            yield from nests(item.body)


def with_loops(items: Sequence[Item]) -> Iterator[tuple[Kernel, dict[str, Size]]]:
    """Each kernel, with the counters and counts of the loops around it."""
    for item in items:
        if isinstance(item, Nest):
            own = {item.counter: item.count} if isinstance(item, Loop) else {}
            yield from ((kernel, own | inner) for kernel, inner in with_loops(item.body))
        elif isinstance(item, Kernel):
            yield item, {}


def kernels(items: Sequence[Item]) -> Iterator[Kernel]:
    return (kernel for kernel, _ in with_loops(items))


def map_kernels(items: Sequence[Item], change: Callable[[Kernel], Sequence[Item]]) -> list[Item]:
    """Replace each kernel, in running order."""
    result: list[Item] = []
    for item in items:
        if isinstance(item, Kernel):
            result += change(item)
        elif isinstance(item, Nest):
            result.append(replace(item, body=map_kernels(item.body, change)))
        else:
            result.append(item)
    return result


class Bucket(dict[str, Range]):
    """The range of each symbolic size that one compilation serves."""

    def least(self, size: Size) -> int:
        """A lower bound of an extent."""
        return max(1, self._bounds(size)[0])

    def most(self, size: Size) -> int:
        return self._bounds(size)[1]

    def points(self, axes: Mapping[str, Size]) -> int:
        """The most that these loops run through."""
        return math.prod(map(self.most, axes.values()))

    def most_bytes(self, buffer: Buffer) -> int:
        """Without any padding of its rows."""
        return self.most(product(buffer.shape)) * buffer.itemsize

    def _bounds(self, size: Size) -> Range:
        # Loop indices, which the extent of a last chunk depends on, are not negative.
        return bounds(size, dict.fromkeys(symbols_of(size), (0, 2**62)) | self)


@dataclass(frozen=True)
class Tiling:
    """How a kernel's loops map onto vectors, registers and caches.

    Results are stored in vectors along the *column* axis. The columns' operand does not depend on
    the *row* axes, so a tile of rows by columns shares its loads. All other axes are *outer*. A
    *unit* of work is one tile of rows by one block of columns; threads divide a kernel by units.
    """

    column: str | None
    lanes: int
    """Elements in a whole vector."""
    block: int
    """Columns in a unit."""
    cycles: float
    rows: tuple[str, ...] = ()
    tile_rows: int = 1
    groups: int = 1
    """Runs of rows that each go through all blocks, so that a thread keeps to its own examples."""
    span: int = 1
    """Columns in a tile. A last tile that would stick out is shifted back, as is one of rows."""
    width: int = 1
    """Elements in an accumulator."""
    along_terms: bool = False
    """Accumulators run along the innermost reduced axis, one a column, as in a dot product."""
    panels: tuple[Expr, ...] = ()
    """Loads that are copied, for a block of columns, into the order in which tiles read them."""
    packs_once: bool = False
    """The panels are the same at each step of a loop, and are made before it."""
    strips: tuple[Expr, ...] = ()
    """Loads that are copied likewise for a tile of rows."""
    prefetched: tuple[Expr, ...] = ()
    """Loads and stores of the epilogue that would otherwise wait for memory."""
    prefetched_early: tuple[Expr, ...] = ()
    """Those that the epilogue of the tile above fetches instead."""
    streamed: tuple[Expr, ...] = ()
    """Loads of the term that come from memory as they lie, and are prefetched for a later tile."""
    unroll: int = 1
    """Terms in one turn of the innermost loop."""
    interleave: int = 1
    """Vectors that the epilogue works on at once."""
    flag: Expr | None = None
    """Only where it holds is a term, or the result of a column, worked out."""
    turned: Expr | None = None
    """With no reduction: a load that runs along the rows, and is transposed a tile at a time."""

    @property
    def offsets(self) -> list[int]:
        """The first column of each accumulator in a row of the tile."""
        if self.along_terms:
            return list(range(self.span))
        return [min(start, self.span - self.width) for start in range(0, self.span, self.width)]

    def grid(self, kernel: Kernel) -> dict[str, Size]:
        """The launch grid, whose points are the units. Panels change only up to "block"."""
        outer = {k: s for k, s in kernel.axes.items() if k != self.column and k not in self.rows}
        blocks = {"block": ceil_div(kernel.axes[self.column], self.block) if self.column else 1}
        if not self.rows:
            return outer | blocks
        reduced = kernel.reduction.axes if kernel.reduction else {}
        free = {axis: size for axis, size in outer.items() if axis not in kernel.control_axes}
        moving = [x.symbols for x in self.panels] or [frozenset(free)]
        slow = symbols_of(*reduced.values()).union(*moving)
        tiles = ceil_div(product(kernel.axes[axis] for axis in self.rows), self.tile_rows)
        first = {axis: size for axis, size in outer.items() if axis in slow}
        first["group"] = self.groups
        return first | blocks | free | {"tile": ceil_div(tiles, self.groups)} | outer


SIDE = 16
"""The rows of a register of Intel's matrix unit, and the words in each."""


@dataclass(frozen=True)
class MatrixTiling(Tiling):
    """A tile is one or two of those registers high and wide. Both of its operands are copied."""

    is_transposed: bool = False
    """The operand of the rows runs along them, and is turned over as it is copied."""


class Allocation(NamedTuple):
    """A buffer takes `size` bytes, from the end of the highest of those `below` it."""

    size: Size
    below: list[Buffer]


Arena: TypeAlias = dict[Buffer, Allocation]
"""Lowest first. Offsets follow from the true sizes, so a call takes only the memory it needs."""


@dataclass
class Plan:
    """What the passes work on. Nothing in it depends on the thread count, so no result does."""

    program: Program
    target: Target
    bucket: Bucket
    items: list[Item] = field(default_factory=list)
    """The schedule: kernels, and the loops and checks among them, in running order."""
    tilings: dict[Kernel, Tiling] = field(default_factory=dict)
    originals: dict[Kernel, Kernel] = field(default_factory=dict)
    """For a kernel, the first of the same structure. It has that one's tiling and code."""
    pieces: dict[Item, int] = field(default_factory=dict)
    """How finely threads divide each kernel or loop. The caller alone runs those not listed."""
    journaled: set[Kernel] = field(default_factory=set)
    """The kernels that write state while the call may still fail, and so save what was there."""
    journals: dict[Buffer, Buffer] = field(default_factory=dict)
    """Where each state's old contents are saved."""
    kept: list[Buffer] = field(default_factory=list)
    """The buffers that depend on the state alone, and stay in a workspace from call to call."""
    stale: Buffer | None = None
    """The one among them in which the caller says that they must be made again."""
    arena: Arena = field(default_factory=dict)
