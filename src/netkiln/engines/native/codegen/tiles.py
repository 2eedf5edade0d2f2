"""The one generator of register-tiled reductions.

Dense and convolutional layers, their gradients, attention, pairwise distances and plain sums all
differ only in their term and its strides.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netkiln.engines.native.codegen import arithmetic
from netkiln.engines.native.codegen.builder import Value, Values, constant
from netkiln.engines.native.codegen.evaluation import Point, in_lanes
from netkiln.engines.native.codegen.memory import KernelBuilder
from netkiln.engines.native.codegen.packing import Panel, Strip
from netkiln.engines.native.expression import walk
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.engines.native.schedule import Bucket, Kernel
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.primitives import identity
from netkiln.ir.sizes import Size, substitute, symbols_of

PREFETCH_BYTES = 256

Position = Mapping[str, Size]


class TileGenerator:
    def __init__(self, b: KernelBuilder, kernel: Kernel, tiling: Tiling, bucket: Bucket) -> None:
        reduction = kernel.reduction
        assert reduction
        self.b, self.tiling, self.function, self.axes = (
            b,
            tiling,
            reduction.function,
            reduction.axes,
        )
        self.conditions, self.term = reduction.unguarded()
        self.panels = [
            Panel(b, x, reduction.axes, bucket, tiling, kernel.packed.get(x)) for x in tiling.panels
        ]
        self.strips = [Strip(b, x, reduction.axes, bucket, tiling) for x in tiling.strips]
        self.start = constant(
            identity(self.function, self.term.dtype), self.term.dtype, tiling.width
        )
        self.is_float_sum = self.function == "add" and self.term.dtype in FLOATS
        self.subtracts = any(x.detail == "subtract" for x in walk([self.term]))

    def reduce(self, at: Position, rows: Sequence[Position], column: Size, tile: Size) -> Values:
        """One result for each row and each of the tiling's offsets, from `column` on."""
        b, tiling, names = self.b, self.tiling, list(self.axes)

        def nest(depth: int, at: Position, totals: Values) -> Values:
            """Each condition is tested in the outermost loop that decides it."""
            later, just_bound = set(names[depth:]), names[depth - 1 : depth]
            decided = (
                substitute(condition, at)
                for condition in self.conditions
                if later.isdisjoint(symbols_of(condition))
                and symbols_of(condition) >= {*just_bound}
            )
            return b.only_if(decided, lambda: descend(depth, at, totals), totals)

        def descend(depth: int, at: Position, totals: Values) -> Values:
            if depth == len(names):
                return step(at, tiling.width, totals)
            axis, extent = names[depth], substitute(self.axes[names[depth]], at)
            if tiling.along_terms and axis == names[-1]:
                return b.in_vectors(
                    extent,
                    tiling.width,
                    lambda k, w, xs: step({**at, axis: in_lanes(k)}, w, xs),
                    totals,
                )
            unroll = tiling.unroll if axis == names[-1] else 1
            return b.unrolled(
                extent, unroll, lambda k, xs: nest(depth + 1, {**at, axis: k}, xs), totals
            )

        def step(at: Position, width: int, totals: Values) -> Values:
            for x in tiling.streamed:
                ahead = {str(tiling.column): column + PREFETCH_BYTES // x.buffer.itemsize}
                b.prefetch(x, {**at, **rows[0], **ahead}, str(tiling.column), tiling.span)
            vectors = range(len(tiling.offsets))
            shared = [
                {p.load: p.value(at, tile, vector) for p in self.panels} for vector in vectors
            ]
            results, remaining = [], iter(totals)
            for number, row in enumerate(rows):
                own = {strip.load: strip.value(at, number) for strip in self.strips}
                for offset, given in zip(tiling.offsets, shared):
                    here = {**at, **row}
                    if tiling.column:
                        start = column + offset
                        here[tiling.column] = start if tiling.along_terms else in_lanes(start)
                    results.append(
                        self.add_term(Point(b, here, width, given | own), next(remaining))
                    )
            return results

        totals = nest(0, at, [self.start] * (len(rows) * len(tiling.offsets)))
        if tiling.along_terms:
            return [arithmetic.across_lanes(b, self.function, total) for total in totals]
        return totals

    def add_term(self, point: Point, total: Value) -> Value:
        b = self.b
        if point.width == total.width:
            return arithmetic.accumulate(b, self.function, total, *self.factors(point))
        # The end of a dot product fills only some lanes.
        term, lanes = b.splat(point.value(self.term), point.width), range(total.width)
        if point.width == 1:
            widened = b.insert(self.start, term, 0)
        else:
            start = constant(identity(self.function, term.dtype), term.dtype, term.width)
            widened = b.shuffle(term, start, [min(lane, term.width) for lane in lanes])
        return arithmetic.accumulate(b, self.function, total, widened)

    def factors(self, point: Point) -> Values:
        """The term, or two values whose product it is."""
        if self.is_float_sum and self.term.detail == "multiply":
            return [*map(point.value, self.term.operands)]
        if self.is_float_sum and self.subtracts and self.b.target.has_avx2:
            # The adders are busy with the term, so the multipliers sum it, with the same bits.
            one = self.b.intrinsic("arithmetic.fence", constant(1, self.term.dtype))
            return [point.value(self.term), one]
        return [point.value(self.term)]
