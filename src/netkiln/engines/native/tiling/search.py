"""Tiling: try all register tiles that fit, then choose the cache block and the unrolling."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import UNLESS_ZERO, Buffer, Expr
from netkiln.engines.native.lower.words import word_function
from netkiln.engines.native.schedule.hoisting import packable_weights
from netkiln.engines.native.target import Target
from netkiln.engines.native.tiling import costs
from netkiln.engines.native.tiling.costs import AccessAnalysis
from netkiln.engines.native.tiling.matrices import matrix_tiling
from netkiln.engines.native.tiling.sparse import sparse_tiling
from netkiln.ir.sizes import ceil_div, product, symbols_of


def tile(plan: k.Plan) -> None:
    """Kernels of one structure share a tiling. Weights are packed once, before a loop or a call."""
    by_structure: dict[Hashable, list[k.Kernel]] = {}
    weights = packable_weights(plan)

    def tiled(kernel: k.Kernel) -> list[k.Kernel]:
        invariant = _invariant_loads(kernel, plan, weights.__contains__)
        key = kernel.structure(), *(x in invariant for x in e.loads(kernel.terms))
        if key in by_structure:
            original = by_structure[key][-1]
            own, tiling = (
                dict(zip(original.expressions, kernel.expressions)),
                plan.tilings[original],
            )
            tiling = replace(tiling, panels=tuple(own[x] for x in tiling.panels))
        else:
            tiling = _tiling_on_weights(kernel, plan, invariant)
        parts = _with_packer(kernel, tiling, plan)
        plan.originals.update(zip(parts, by_structure.setdefault(key, parts)))
        return parts

    def block(items: Sequence[k.Item]) -> list[k.Item]:
        result: list[k.Item] = []
        for item in items:
            if isinstance(item, k.CriticalSection | k.Branch):
                item = replace(item, body=block(item.body))
            elif isinstance(item, k.Nest) and any(isinstance(x, k.Blocks) for x in k.nests([item])):
                # Weights that change are packed by each thread, or they would cross cores twice.
                made = {kernel: tiled(kernel) for kernel in k.kernels(item.body)}
                result += [packer for parts in made.values() for packer in parts[:-1]]
                (item,) = k.map_kernels([item], {x: y[-1:] for x, y in made.items()}.__getitem__)
            elif isinstance(item, k.Nest):
                item = _tile_loop(item, plan, result)
            result += tiled(item) if isinstance(item, k.Kernel) else [item]
        return result

    plan.items = block(plan.items)
    plan.tilings = {kernel: plan.tilings[kernel] for kernel in k.kernels(plan.items)}


def _tile_loop(loop: k.Nest, plan: k.Plan, before: list[k.Item]) -> k.Nest:
    """The kernels that pack its weights are added to `before`."""
    written = set(loop.writes)

    def tiled(kernel: k.Kernel) -> list[k.Item]:
        invariant = _invariant_loads(kernel, plan, lambda buffer: buffer not in written)
        tiling = choose_tiling(kernel, plan.target, plan.bucket, invariant)
        *packers, kernel = _with_packer(kernel, tiling, plan)
        before.extend(packers)
        return [kernel]

    return replace(loop, body=k.map_kernels(loop.body, tiled))


def _invariant_loads(kernel: k.Kernel, plan: k.Plan, stays: Callable[[Buffer], bool]) -> list[Expr]:
    reduced = kernel.reduction.axes if kernel.reduction else {}
    known = {*kernel.axes, *reduced, *plan.bucket}
    extents = symbols_of(*reduced.values(), *kernel.axes.values())
    return [x for x in e.loads(kernel.terms) if stays(x.buffer) and x.symbols | extents <= known]


def _tiling_on_weights(kernel: k.Kernel, plan: k.Plan, weights: Collection[Expr]) -> k.Tiling:
    """A small matrix of floats keeps a copy only if each call would make one, for few rows."""
    is_large = any(plan.bucket.most_bytes(x.buffer) > tuning.STREAMED_BYTES for x in weights)
    offered = weights if is_large or word_function(kernel) else ()
    tiling = choose_tiling(kernel, plan.target, plan.bucket, offered)
    others = kernel.axes.keys() - {tiling.column}
    rows = plan.bucket.points({axis: kernel.axes[axis] for axis in others})
    if tiling.packs_once or rows > tuning.MIN_GROUP_ROWS:
        return tiling
    once = [x in weights and others.isdisjoint(x.symbols) for x in tiling.panels]
    return replace(tiling, packs_once=bool(once) and all(once) and not kernel.control_axes)


def _with_packer(kernel: k.Kernel, tiling: k.Tiling, plan: k.Plan) -> list[k.Kernel]:
    """The kernel, after the one that packs its panels if it `packs_once`. Each gets its tiling."""
    if not tiling.packs_once:
        plan.tilings[kernel] = tiling
        return [kernel]
    assert tiling.column and kernel.reduction
    columns, reduced = kernel.axes[tiling.column], kernel.reduction.axes
    vectors = ceil_div(columns, tiling.span), *reduced.values(), len(tiling.offsets)
    count = math.prod(map(plan.bucket.most, vectors))
    packed = {x: Buffer((count * tiling.width,), x.dtype, strides=(1,)) for x in tiling.panels}
    stores = tuple(k.Store(e.load(buffer, [0]), x) for x, buffer in packed.items())
    packer = k.Packer({tiling.column: columns}, stores, None, kernel.origins, {}, reduced)
    kernel = replace(kernel, packed=packed)
    plan.tilings[packer] = replace(tiling, rows=(), cycles=4 * count * len(packed))
    plan.tilings[kernel] = tiling
    return [packer, kernel]


def choose_tiling(
    kernel: k.Kernel, target: Target, bucket: k.Bucket, invariant: Collection[Expr] = ()
) -> k.Tiling:
    """`invariant` loads read the same values at each step of the loop that the kernel is in."""
    if kernel.reduction and kernel.reduction.term.detail == UNLESS_ZERO:
        flag, term = kernel.reduction.term.operands
        product_alone = replace(kernel, reduction=kernel.reduction._replace(term=term))
        dense = choose_tiling(product_alone, target, bucket, invariant)
        return dense if dense.along_terms else replace(dense, flag=flag)
    facts = AccessAnalysis(kernel, target, bucket)
    free = [axis for axis in kernel.axes if axis not in kernel.control_axes]
    columns: list[str | None] = [*reversed(free)] or [None]
    bases = [
        k.Tiling(
            column,
            facts.lanes,
            min(facts.count([column]), tuning.MAX_ELEMENTWISE_BLOCK),
            costs.epilogue_cycles(facts, column),
        )
        for column in columns
    ]
    if kernel.reduction is None:
        plain = min(bases, key=lambda tiling: tiling.cycles)
        turned = (tiling for base in bases for tiling in _transposing(facts, base))
        is_long = plain.cycles >= tuning.WORTH_UNROLLING
        return unrolled(facts, next(turned, plain) if is_long else plain)
    if sparse := sparse_tiling(facts, bases):
        return sparse
    if matrices := matrix_tiling(facts, bases, invariant):
        return unrolled(facts, blocked(facts, matrices))
    options = (
        best
        for base in bases
        for rows in _row_choices(facts, free, base.column)
        for form in _forms(facts, replace(base, rows=rows), invariant)
        if (best := _best_tile(facts, form))
    )
    return unrolled(facts, blocked(facts, min(options, key=lambda tiling: tiling.cycles)))


def _transposing(facts: AccessAnalysis, base: k.Tiling) -> Iterator[k.Tiling]:
    """Where just one load runs across the columns, it is read in squares that lie in registers."""
    kernel, lanes = facts.kernel, facts.lanes
    across = [x for x in facts.in_epilogue if x.step(base.column) not in (0, 1)]
    if len(across) != 1 or kernel.scatters or _least_columns(facts, base) < lanes:
        return
    (x,) = across
    nested = [y for y in kernel.expressions if y.op in ("guard", "lookup")]
    if x.load.buffer in kernel.writes or x.load in e.loads(nested):
        return
    for axis, size in kernel.axes.items():
        if x.step(axis) == 1 and facts.bucket.least(size) >= lanes:
            block = min(-(-base.block // lanes) * lanes, 4 * lanes)
            square = replace(base, rows=(axis,), tile_rows=lanes, span=lanes, width=lanes)
            yield replace(square, block=block, turned=x.load, cycles=base.cycles / 3)


def _row_choices(
    facts: AccessAnalysis, free: list[str], column: str | None
) -> Collection[tuple[str, ...]]:
    """All axes that share an operand of the columns, or just the last, whose rows lie evenly."""
    operands = facts.column_operands(column)
    choices = (tuple(axis for axis in free if not x.moves_with([axis])) for x in operands)
    rows = max(choices, key=facts.count, default=())
    # An operand that is looked up anew for each term still gains accumulators from rows.
    is_gathered = any(facts.innermost in x.indirect for x in operands)
    return dict.fromkeys([rows, rows[-1:], *((x,) for x in free if is_gathered and x != column)])


def _least_columns(facts: AccessAnalysis, tiling: k.Tiling) -> int:
    return facts.bucket.least(facts.kernel.axes[tiling.column]) if tiling.column else 1


def _forms(
    facts: AccessAnalysis, base: k.Tiling, invariant: Collection[Expr]
) -> Iterator[k.Tiling]:
    """Vectors along the columns, without and with panels, and then along the terms."""
    plain = replace(base, width=min(facts.lanes, _least_columns(facts, base)))
    yield plain

    safe = [x for x in facts.column_operands(base.column) if facts.always_in_bounds(x)]
    others = facts.extents.keys() - {base.column}
    once = [x for x in safe if x.load in invariant and not x.moves_with(others)]
    if once and not facts.kernel.control_axes:
        yield replace(plain, panels=tuple(x.load for x in once), packs_once=True)
    if shared := [x for x in safe if base.rows and not x.moves_with(base.rows)]:
        yield replace(plain, panels=tuple(x.load for x in shared))

    if facts.innermost not in symbols_of(*facts.conditions):
        # One long sum keeps the ports busy only with an accumulator of several vectors.
        widest = min(facts.reduced[facts.innermost], facts.lanes * (1 if base.column else 4))
        yield replace(base, along_terms=True, width=1 << widest.bit_length() - 1)


def _best_tile(facts: AccessAnalysis, form: k.Tiling) -> k.Tiling | None:
    """No tile is larger than the smallest problem of the bucket."""
    model, rows = costs.TileCosts(facts, form), form.rows
    is_even = len(rows) == 1 and all(isinstance(x.step(rows[0]), int) for x in facts.in_term)
    least_rows = facts.bucket.least(product(facts.kernel.axes[axis] for axis in rows))
    most_rows = min(least_rows, tuning.MAX_TILE_ROWS if is_even else tuning.MAX_ROW_POINTERS)
    step, least = 1 if form.along_terms else form.width, _least_columns(facts, form)
    found = []
    for span in {min(least, step * (count + 1)) for count in range(tuning.MAX_TILE_VECTORS)}:
        for tile_rows in range(1, most_rows + 1):
            if (cycles := model.cycles(tile_rows, span)) is None:
                break
            found.append((cycles, span, tile_rows))
    if not found:
        return None
    cycles, span, tile_rows = min(found)
    return replace(form, tile_rows=tile_rows, span=span, cycles=cycles)


def blocked(facts: AccessAnalysis, tiling: k.Tiling) -> k.Tiling:
    """The block's operand stays in the second-level cache while all the rows pass by."""
    if tiling.column is None:
        return tiling
    columns, rows = facts.count([tiling.column]), facts.count(tiling.rows)
    tiles = -(-columns // tiling.span)
    operands = max(1, len(facts.column_operands(tiling.column)))
    tile_bytes = operands * facts.terms * max(tiling.span, _stored_span(tiling)) * facts.itemsize
    widest = tuning.MAX_BLOCK if tiling.rows else 4 * facts.lanes
    widest //= facts.reduced.get(k.APART, 1)
    fitting = min(facts.target.panel_bytes // tile_bytes, widest // tiling.span)
    blocks = -(-tiles // max(1, fitting))

    # Each group packs the panels again, which costs little if it has more rows than they do.
    groups = min(max(1, rows // max(tuning.MIN_GROUP_ROWS, facts.terms)), tuning.MAX_GROUPS)
    groups = 1 << groups.bit_length() - 1
    has_one_group = groups == 1 and rows * columns == facts.points
    if tiling.panels and has_one_group and tiles * tile_bytes > 4 * tuning.FIRST_CACHE_BYTES:
        blocks += blocks % 2  # so that two threads do not pack the same panel

    per_block = -(-tiles // blocks)
    if tiling.cycles >= tuning.LARGE_CYCLES:
        row_tiles = -(-facts.points // columns // tiling.tile_rows)
        per_block = max(1, min(per_block, tiles // -(-tuning.ENOUGH_UNITS // row_tiles)))
    streams = _epilogue_streams(facts, tiling)
    # An optimizer's epilogue is long and divides, so memory has time to deliver during it.
    state = tuple(x for x in streams if x.buffer.is_overwritten)
    others = tuple(x for x in streams if x not in state)
    return replace(
        tiling,
        block=per_block * tiling.span,
        groups=groups if blocks > 1 else 1,
        strips=_strips(facts, tiling, per_block),
        prefetched=others if facts.terms >= tuning.MIN_PREFETCH_TERMS else (),
        prefetched_early=state,
        streamed=_streamed(facts, tiling),
    )


def _stored_span(tiling: k.Tiling) -> int:
    """A panel holds whole vectors, even where the last one overlaps its neighbour."""
    return 0 if tiling.along_terms else len(tiling.offsets) * tiling.width


def _strips(facts: AccessAnalysis, tiling: k.Tiling, tiles: int) -> tuple[Expr, ...]:
    """A tile that takes a few elements from each of many lines soon loses them."""
    if len(tiling.rows) != 1 or tiling.along_terms or facts.terms < tuning.MIN_STRIP_TERMS:
        return ()
    found = tuple(
        x.load
        for x in facts.in_term
        if x.step(tiling.rows[0]) == 1
        and not x.moves_with([tiling.column])
        and _repays_a_copy(facts.stride_bytes(x), tiles)
        and facts.always_in_bounds(x)
    )
    size = len(found) * facts.terms * tiling.tile_rows * facts.itemsize
    return found if size <= tuning.STRIP_BYTES else ()


def _repays_a_copy(stride_bytes: int, tiles: int) -> bool:
    """Lines that lie far apart are lost sooner: they collide, or take a page each."""
    return stride_bytes >= CACHE_LINE and tiles > (4 if stride_bytes < tuning.FAR_BYTES else 2)


def _streamed(facts: AccessAnalysis, tiling: k.Tiling) -> tuple[Expr, ...]:
    """A tile takes a slice from each of more rows than a hardware prefetcher can follow."""
    if tiling.along_terms or facts.count([tiling.column]) * facts.itemsize < tuning.FAR_BYTES:
        return ()
    return tuple(
        x.load
        for x in facts.column_operands(tiling.column)
        if x.load not in tiling.panels
        and x.step(tiling.column) == 1
        and not x.is_looked_up
        and facts.bucket.most_bytes(x.load.buffer) > tuning.STREAMED_BYTES
    )


def _epilogue_streams(facts: AccessAnalysis, tiling: k.Tiling) -> tuple[Expr, ...]:
    least = facts.target.panel_bytes // 2
    large = (x for x in facts.in_epilogue if facts.bucket.most_bytes(x.load.buffer) >= least)
    direct = (x for x in large if not x.is_looked_up)
    streams = (x for x in direct if x.step(tiling.column) == 1 and x.moves_with(tiling.rows))
    return tuple(dict.fromkeys(x.load for x in streams))


def unrolled(facts: AccessAnalysis, tiling: k.Tiling) -> k.Tiling:
    if tiling.cycles < tuning.WORTH_UNROLLING:
        return tiling
    unroll, interleave = _terms_a_turn(facts, tiling), _vectors_at_once(facts, tiling)
    return replace(tiling, unroll=unroll, interleave=interleave)


def _terms_a_turn(facts: AccessAnalysis, tiling: k.Tiling) -> int:
    """A product's tile issues nearly all that a core can, so even its loop counters take time.

    Longer terms gain nothing, and their copies would spill registers.
    """
    reduction = facts.kernel.reduction
    if not reduction or tiling.along_terms or tiling.tile_rows == 1 or tiling.width < tiling.lanes:
        return 1
    if not facts.has_short_term or facts.innermost in symbols_of(*facts.conditions):
        return 1
    length = reduction.axes[facts.innermost]
    most = facts.reduced[facts.innermost]
    if most >= tuning.LONG_LOOP:
        return 4
    otherwise = 2 if most >= tuning.LONG_LOOP // 2 else 1
    return next((copies for copies in (4, 3, 5, 7, 2) if length % copies == 0), otherwise)


def _vectors_at_once(facts: AccessAnalysis, tiling: k.Tiling) -> int:
    """Two chains side by side hide each other's latency."""
    length = facts.kernel.axes[tiling.column] if tiling.column else 1
    is_long = facts.count([tiling.column]) >= 32 * tiling.lanes
    has_chain = any(e.instructions(x) >= tuning.LONG_CHAIN for x in e.walk(facts.kernel.epilogue))
    return 2 if has_chain and (is_long or length % (2 * tiling.lanes) == 0) else 1
