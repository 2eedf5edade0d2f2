"""The code of the routines: a stable sort of each row, and running totals."""

from __future__ import annotations

import math

from netkiln.engines.native.codegen.builder import Body, Value, Values, constant
from netkiln.engines.native.codegen.memory import LANE, KernelBuilder
from netkiln.engines.native.kernels import Plan
from netkiln.engines.native.lower.routines import LANES, Routine
from netkiln.ir.along import Argsort
from netkiln.ir.dtypes import FLOATS, SIGNED, itemsize
from netkiln.ir.sizes import Size, product, symbol

SHORT_ROW = 64
"""Up to this length, comparing all pairs is faster than clearing and adding up a radix's counts."""
DIGITS = 256


def generate_routine(routine: Routine, plan: Plan) -> KernelBuilder:
    b = KernelBuilder(plan.target, plan.bucket, routine.writes)
    if isinstance(routine.op, Argsort):
        b.count(0, product(routine.source.shape[:-1]), _Sorter(b, routine).sort_row)
    else:
        _running_totals(b, routine)
    return b


def _running_totals(b: KernelBuilder, routine: Routine) -> None:
    """Columns that lie side by side are added up in one vector."""
    source, result = b.region(routine.source), b.region(routine.writes[0])
    shape, axis, dtype = routine.source.shape, routine.op.axis, source.dtype
    length, inner = shape[axis], product(shape[axis + 1 :])
    wide = "float64" if dtype in FLOATS else dtype

    def columns(first: Size, width: int) -> None:
        def add(turn: Size, totals: Values) -> Values:
            at = first + (length - 1 - turn if routine.op.reverse else turn) * inner
            at += symbol(LANE) if width > 1 else 0
            x = b.load(source, at, width)
            x = x if dtype == wide else b.convert("fpext", x, wide)
            total = b.binary("fadd" if dtype in FLOATS else "add", totals[0], x)
            rounded = total if dtype == wide else b.convert("fptrunc", total, dtype)
            b.store(rounded, result, at, width)
            return [total]

        b.count(0, length, add, [constant(0, wide, width)])

    def block(outer: Size, _: Values) -> None:
        def of_width(width: int) -> Body:
            return lambda column, _: columns(outer * length * inner + column, width)

        b.in_vectors(inner, 2 * LANES, of_width)

    b.count(0, product(shape[:axis]), block)


class _Sorter:
    """Values become unsigned keys of the same order. Keys and places move between two halves."""

    def __init__(self, b: KernelBuilder, routine: Routine) -> None:
        self.b, self.reverse, self.length = b, routine.op.reverse, routine.source.shape[-1]
        self.source = b.region(routine.source)
        self.result, self.keys, self.places = map(b.region, routine.writes)
        self.counts = b.scratch("int64", 8 * DIGITS)
        self.bits = 8 * itemsize(self.keys.dtype)

    def sort_row(self, row: Size, _: Values) -> None:
        b, start = self.b, row * self.length
        first = self.key(b.load(self.source, start))

        def enter(index: Size, varying: Values) -> Values:
            key = self.key(b.load(self.source, start + index))
            b.store(key, self.keys, index)
            b.store(self.place(index), self.places, index)
            return [b.binary("or", varying[0], b.binary("xor", key, first))]

        (varying,) = b.count(0, self.length, enter, [constant(0, first.dtype)])
        if b.bucket.least(self.length) <= SHORT_ROW:
            b.only_if([SHORT_ROW - self.length], lambda: self.by_ranks(start))
        if b.bucket.most(self.length) > SHORT_ROW:
            b.only_if([self.length - SHORT_ROW - 1], lambda: self.by_radix(start, varying))

    def key(self, x: Value) -> Value:
        b, dtype = self.b, self.keys.dtype
        top, ones = constant(-(2 ** (self.bits - 1)), dtype), constant(-1, dtype)
        if x.dtype in FLOATS:
            # Adding zero turns -0.0, which must tie with 0.0, into that.
            bits = b.convert("bitcast", b.binary("fadd", x, constant(0, x.dtype)), dtype)
            flips = b.binary("or", b.binary("ashr", bits, constant(self.bits - 1, dtype)), top)
            is_number = b.binary("fcmp ole", x, constant(math.inf, x.dtype))
            key = b.select(is_number, b.binary("xor", bits, flips), ones)
        elif x.dtype in SIGNED:
            key = b.binary("xor", x._replace(dtype=dtype), top)
        else:
            key = x if x.dtype == dtype else b.convert("zext", x, dtype)
        return b.binary("xor", key, ones) if self.reverse else key

    def place(self, index: Size) -> Value:
        whole, dtype = self.b.integer(index), self.places.dtype
        return whole if dtype == "int64" else self.b.convert("trunc", whole, dtype)

    def index(self, x: Value) -> Size:
        return self.b.named(x if x.dtype == "int64" else self.b.convert("zext", x, "int64"))

    def by_ranks(self, start: Size) -> None:
        """A value's rank is the number of those that go before it. Spare lanes count in vain."""
        b, length, dtype = self.b, self.length, self.places.dtype

        def rank(first: Size, _: Values) -> None:
            at = first + symbol(LANE)
            keys, places = b.load(self.keys, at, LANES), b.load(self.places, at, LANES)

            def compare(other: Size, ranks: Values) -> Values:
                key, place = (b.splat(b.load(x, other), LANES) for x in (self.keys, self.places))
                is_tied = b.binary("icmp eq", key, keys)
                wins_tie = b.binary("and", is_tied, b.binary("icmp slt", place, places))
                precedes = b.binary("or", b.binary("icmp ult", key, keys), wins_tie)
                return [b.binary("sub", ranks[0], b.convert("sext", precedes, dtype))]

            (ranks,) = b.count(0, length, compare, [constant(0, dtype, LANES)])
            b.store(ranks, self.places, length + at, LANES)

        def write(index: Size, _: Values) -> None:
            rank = self.index(b.load(self.places, length + index))
            b.store(self.place(index), self.result, start + rank)

        b.count(0, length, rank, step=LANES)
        b.count(0, length, write)

    def by_radix(self, start: Size, varying: Value) -> None:
        """Byte by byte from the lowest, but for those in which no bit is `varying`."""
        b = self.b

        def one_byte(shift: Value, half: Values) -> Values:
            shift = shift if self.bits == 64 else b.convert("trunc", shift, self.keys.dtype)
            digit = b.integer(self.digit(varying, shift))
            differs = b.binary("icmp ne", digit, constant(0))
            return b.when(differs, lambda: [self.distribute(b.named(half[0]), shift)], half)

        (half,) = b.loop(constant(0), constant(self.bits), one_byte, [constant(0)], step=8)

        def write(index: Size, _: Values) -> None:
            b.store(b.load(self.places, b.named(half) + index), self.result, start + index)

        b.count(0, self.length, write)

    def digit(self, key: Value, shift: Value) -> Size:
        b = self.b
        return self.index(b.binary("and", b.binary("lshr", key, shift), constant(255, key.dtype)))

    def distribute(self, half: Size, shift: Value) -> Value:
        """Move keys and places to the other half, in the order of one digit. Gives its start."""
        b, counts, other = self.b, self.counts, self.b.integer(self.length - half)

        def advance(key: Value) -> Value:
            digit = self.digit(key, shift)
            count = b.load(counts, digit)
            b.store(b.binary("add", count, constant(1)), counts, digit)
            return count

        def clear(digit: Size, _: Values) -> None:
            b.store(constant(0), counts, digit + symbol(LANE), LANES)

        def tally(index: Size, _: Values) -> None:
            advance(b.load(self.keys, half + index))

        def add_up(digit: Size, before: Values) -> Values:
            count = b.load(counts, digit)
            b.store(before[0], counts, digit)
            return [b.binary("add", before[0], count)]

        def move(index: Size, _: Values) -> None:
            key = b.load(self.keys, half + index)
            target = b.named(advance(key))
            b.store(key, self.keys, target)
            b.store(b.load(self.places, half + index), self.places, target)

        b.count(0, DIGITS, clear, step=LANES)
        b.count(0, self.length, tally)
        b.count(0, DIGITS, add_up, [other])
        b.count(0, self.length, move)
        return other
