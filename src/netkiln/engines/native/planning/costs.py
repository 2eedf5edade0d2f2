"""Rough cycle counts, good enough to rank the ways of running one kernel."""

from __future__ import annotations

from enum import IntFlag

from netkiln.engines.native import expression as e
from netkiln.engines.native.expression import Expr
from netkiln.engines.native.planning.survey import Access, Survey
from netkiln.engines.native.planning.tiling import Tiling
from netkiln.engines.native.target import FIRST_CACHE_BYTES

ARITHMETIC_PORTS = LOAD_PORTS = 2
LATENCY = 4.4
"""Of one accumulation, with some slack: eight accumulators only just keep the ports busy."""
L2_BYTES = 18
"""What the second-level cache delivers in a cycle."""
FAR_LINE = 5
"""Cycles for a line from beyond that cache, where no hardware prefetcher follows the stride."""

_INSTRUCTIONS = {
    **dict.fromkeys(["divide", "sqrt", "root"], 10),
    **dict.fromkeys(["exp", "expm1", "log", "log1p"], 24),
    **dict.fromkeys(["tanh", "sigmoid", "erf"], 36),
    **dict.fromkeys(["sin", "cos", "power", "fmod", "floor_divide"], 300),
    **dict.fromkeys(["maximum", "minimum", "sign"], 3),
}


def instructions(x: Expr) -> int:
    return _INSTRUCTIONS.get(x.detail, 1) if x.op == "apply" else 0


def load_slots(access: Access, axis: str | None, width: int) -> float:
    """The load-port slots that a vector along an axis takes."""
    return 1 if access.step(axis) in (0, 1) else 2.5 * width


def epilogue_cycles(survey: Survey, column: str | None) -> float:
    extent = survey.count([column])
    width = min(extent, survey.lanes)
    slots = sum(load_slots(access, column, width) for access in survey.in_epilogue)
    arithmetic = sum(map(instructions, e.walk(survey.kernel.epilogue))) / ARITHMETIC_PORTS
    return survey.points / extent * (6 + -(-extent // width) * (slots + arithmetic))


class Each(IntFlag):
    """How often one step of a tile does something."""

    ONCE = 0
    ROW = 1
    COLUMN = 2
    CELL = ROW | COLUMN


class TileCosts:
    """The costs of the tiles of one form, which fixes all but their rows and span."""

    def __init__(self, survey: Survey, form: Tiling) -> None:
        assert survey.kernel.reduction
        self.survey, self.form = survey, form
        self.rows, self.columns = survey.count(form.rows), survey.count([form.column])
        self.slots, self.held, self.arithmetic = ([0.0] * (Each.CELL + 1) for _ in range(3))
        self.packing = self.read_in_place = self.far_lines = 0.0
        for access in survey.in_term:
            self.add_load(access)
        nodes = e.walk([survey.term])
        for x in nodes:
            each = Each.ROW * (not x.symbols.isdisjoint(form.rows)) + Each.COLUMN * (
                form.column in x.symbols
            )
            self.arithmetic[each] += instructions(x)
        is_sum = survey.kernel.reduction.function == "add"
        if not (is_sum and survey.term.detail == "multiply"):  # that one is a single instruction
            self.arithmetic[Each.CELL] += 1 if is_sum else 3
        functions = [x.detail for x in nodes if x.op == "apply"]
        self.temporaries = min(4, len(functions) + functions.count("abs")) or 1  # abs has a mask

    def add_load(self, access: Access) -> None:
        survey, form = self.survey, self.form
        each = Each.ROW * access.moves_with(form.rows) + Each.COLUMN * access.moves_with(
            [form.column]
        )
        is_invariant = not access.moves_with([survey.innermost])
        self.held[each] += is_invariant or each == Each.COLUMN
        if access.load in form.panels:
            self.slots[each] += 1
            copies = survey.count(survey.extents.keys() & access.load.symbols - {form.column})
            self.packing += self.packing_cycles(access) * (0.05 if form.packs_once else copies)
        elif not is_invariant:
            along = survey.innermost if form.along_terms else form.column
            self.slots[each] += load_slots(access, along, form.width)
            self.read_in_place += each == Each.COLUMN and not form.along_terms
            self.far_lines += each == Each.ROW and survey.leaps_through_memory(access)

    def packing_cycles(self, access: Access) -> float:
        """For each vector."""
        survey, form = self.survey, self.form
        if access.step(form.column) == 1:
            return 2
        in_squares = form.width == form.lanes <= survey.reduced[survey.innermost]
        return 4 if in_squares and access.step(survey.innermost) == 1 else 1.5 * form.width

    def cycles(self, rows: int, span: int) -> float | None:
        """For the whole kernel; None if the tile does not fit the registers or the cache."""
        survey, form = self.survey, self.form
        vectors = span if form.along_terms else -(-span // form.width)
        cells, vector_bytes = rows * vectors, form.width * survey.itemsize
        slots, held, arithmetic = (
            sum(n * count for n, count in zip(tally, (1, rows, vectors, cells)))
            for tally in (self.slots, self.held, self.arithmetic)
        )
        if rows == 1:  # the columns' operand goes straight from memory into the arithmetic
            held -= vectors * min(self.held[Each.COLUMN], 1)
        held -= min(self.held[Each.CELL], 1)  # one invariant may come from the stack likewise
        if cells > 1 and cells + held + self.temporaries > survey.target.registers:
            return None
        if survey.terms * vectors * vector_bytes * len(form.panels) > survey.target.panel_bytes:
            return None

        step = max(arithmetic / ARITHMETIC_PORTS, slots / LOAD_PORTS, LATENCY) + 0.03 * slots
        step += 0.2 if survey.has_short_term else 1  # the counters; a short term's loop is unrolled
        if survey.terms * self.columns * survey.itemsize > FIRST_CACHE_BYTES:
            step = max(step, self.slots[Each.COLUMN] * vectors * vector_bytes / L2_BYTES)
            # A narrow slice of each long row makes poor use of the caches.
            step += 0.3 * self.read_in_place * vectors * (span < self.columns)
        steps, overhead = survey.terms, 12.0 + cells + (len(form.rows) > 1) * 4 * rows
        if form.along_terms:
            inner = survey.reduced[survey.innermost]
            steps = steps // inner * -(-inner // form.width)
            overhead += cells * 1.5 * form.width.bit_length()
        else:  # an operand that differs in every cell streams best along few, long rows
            step += 0.5 * rows * self.slots[Each.CELL]

        column_tiles = -(-self.columns // span)
        tiles = survey.points // (self.rows * self.columns) * column_tiles * -(-self.rows // rows)
        packing = self.packing * survey.terms * vectors * column_tiles
        packing += FAR_LINE * self.far_lines * survey.terms * tiles / column_tiles
        return form.cycles + packing + tiles * (overhead + steps * step)
