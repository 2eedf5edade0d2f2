"""A plan for people: its schedule as pseudocode, and its kernels as rows of `explain`."""

from __future__ import annotations

import itertools
import random
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from netkiln.engines.base import KernelProfile
from netkiln.engines.native import expression as e
from netkiln.engines.native import kernels as k
from netkiln.engines.native.expression import Buffer, Expr
from netkiln.engines.native.lower.routines import Routine
from netkiln.engines.native.lower.words import PARTS, word_function
from netkiln.engines.native.schedule.pairs import BLOCK
from netkiln.engines.native.schedule.splitting import CHUNK
from netkiln.ir.sizes import Size, evaluate, product, symbols_of, terms_of

SAMPLES = 200
_OPERATORS = {"add": " + ", "subtract": " - ", "multiply": " * ", "divide": " / "}


def schedule_text(plan: k.Plan) -> str:
    """Loops in the style of Python. Buffers are named by home, and numbered as in the program."""
    names: dict[Buffer, str] = {}
    temporaries = itertools.count()

    def name(x: Buffer) -> str:
        if x not in names:
            names[x] = f"tmp{next(temporaries)}" if x.home == "arena" else f"{x.home}{x.slot}"
        return names[x]

    def lines(items: Sequence[k.Item]) -> Iterator[str]:
        for item in items:
            match item:
                case Routine(op=op):
                    yield f"{name(item.writes[0])} = {op}({name(item.source)})"
                case k.Kernel():
                    notes = [" + ".join(item.origins)]
                    notes += [_schedule(item, plan.tilings[item])] if plan.tilings else []
                    notes += [f"{plan.pieces[item]} pieces"] if item in plan.pieces else []
                    notes += ["journaled"] if item in plan.journaled else []
                    kind = "pack" if isinstance(item, k.Packer) else "for"
                    head = f"{kind} {_ranges(item.axes)}:" if item.axes else "once:"
                    yield f"{head}  # {'; '.join(filter(None, notes))}".rstrip(" #")
                    yield from _indented(_statements(item, name))
                case k.Gate(flag, check):
                    yield f"if not {name(flag)}[]: fail(check={check})"
                case k.Blocks(_, counter, count, derived):
                    values = "".join(f", {name} = {size}" for name, size in derived.items())
                    yield f"loop {counter} < {count}{values}:"
                case k.Loop(_, counter, count):
                    yield f"loop {counter} < {count}:"
                case k.Branch(_, flag, wanted, repeats):
                    keyword = "while" if repeats else "if"
                    yield f"{keyword} {'' if wanted else 'not '}{name(flag)}[]:"
                case k.ParallelFor(_, batch, unit, first, rows):
                    yield f"parallel for {first}, {rows} in split({batch}, unit={unit}):"
                case k.CriticalSection(_, lock):
                    yield f"with lock({name(lock)}):"
                case k.Nest():
                    yield "side by side:" if isinstance(item, k.Fork) else "on one thread:"
            yield from _indented(lines(item.body) if isinstance(item, k.Nest) else ())

    text = list(lines(plan.items))
    for buffer, (size, below) in plan.arena.items():
        after = f", after {', '.join(map(name, below))}" if below else ""
        text.append(f"# {name(buffer)}: {size} bytes{after}")
    return "\n".join(text)


def _statements(kernel: k.Kernel, name: Callable[[Buffer], str]) -> Iterator[str]:
    """A kernel's body. A value that is used twice gets a line of its own."""
    uses = Counter(y for x in kernel.expressions for y in x.operands)
    uses.update(store.value for store in kernel.stores)
    texts: dict[Expr, str] = {}

    def define(roots: list[Expr]) -> Iterator[str]:
        for x in (x for x in e.walk(roots) if x not in texts):
            operands, indices = [texts[y] for y in x.operands], ", ".join(map(str, x.indices))
            match x.op:
                case "load":
                    texts[x] = f"{name(x.buffer)}[{indices}]"
                case "apply" if x.detail in _OPERATORS:
                    texts[x] = f"({_OPERATORS[x.detail].join(operands)})"
                case "apply":
                    function = x.dtype if x.detail == "cast" else x.detail
                    texts[x] = f"{function}({', '.join(operands)})"
                case "guard":
                    texts[x] = f"({operands[0]} if min({indices}) >= 0 else {operands[1]})"
                case "lookup":
                    texts[x] = f"({operands[1]} with {x.detail} = clamp({operands[0]}, {indices}))"
                case "literal":
                    texts[x] = str(np.array(x.detail, x.dtype))
                case "reduced":
                    texts[x] = f"total{indices}"
                case _:
                    texts[x] = f"({indices})"
            if x.operands and uses[x] > 1:
                yield f"v{len(texts)} = {texts[x]}"
                texts[x] = f"v{len(texts)}"

    if reduction := kernel.reduction:
        yield f"total = {reduction.function} over {_ranges(reduction.axes)}:"
        yield from _indented([*define(kernel.terms), texts[reduction.term]])
    yield from define([x for store in kernel.stores for x in store])
    yield from (f"{texts[place]} = {texts[value]}" for place, value in kernel.stores)


def _ranges(axes: Mapping[str, Size]) -> str:
    return ", ".join(f"{axis} < {size}" for axis, size in axes.items())


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def report(plan: k.Plan, sizes: Mapping[str, int]) -> list[KernelProfile]:
    """The kernels in running order, without their times."""
    pieces = dict(plan.pieces)
    for x in (item for item in k.nests(plan.items) if isinstance(item, k.ParallelFor)):
        sizes = {**sizes, x.first: 0, x.rows: evaluate(x.batch, sizes)}
        for kernel in k.kernels(x.body) if x in plan.pieces else ():
            pieces[kernel] = max(sizes[x.rows] // x.unit, pieces.get(kernel, 1))
    for loop in (item for item in k.nests(plan.items) if isinstance(item, k.Loop)):
        if not symbols_of(loop.count) - sizes.keys():  # a turn in the middle stands for all
            sizes = {**sizes, loop.counter: (evaluate(loop.count, sizes) - 1) // 2}
        if isinstance(loop, k.Blocks):
            sizes = {**sizes, **{name: evaluate(x, sizes) for name, x in loop.derived.items()}}
    exact = k.Bucket({name: (size, size) for name, size in sizes.items()})

    def profile(kernel: k.Kernel, loops: Mapping[str, Size]) -> KernelProfile:
        count = exact.points(loops)
        return KernelProfile(
            " + ".join(kernel.origins),
            _work(kernel),
            _schedule(kernel, plan.tilings[kernel]) + (f", {count} times" if count > 1 else ""),
            count * _flops(kernel, loops, sizes),
            pieces.get(kernel, 1),
            seconds=0,
        )

    return [profile(kernel, loops) for kernel, loops in k.with_loops(plan.items)]


def _functions(roots: list[Expr]) -> Counter[str]:
    return Counter(x.detail if x.op == "apply" else x.op for x in e.walk(roots) if x.operands)


def _work(kernel: k.Kernel) -> str:
    if isinstance(kernel, Routine):
        return type(kernel.op).__name__.lower()
    steps = ["pack"] if isinstance(kernel, k.Packer) else []
    if kernel.reduction:
        name = {"add": "sum"}.get(kernel.reduction.function, kernel.reduction.function)
        steps.append(f"{name}({' '.join(_functions(kernel.terms))})")
    steps += _functions(kernel.epilogue)
    updated = sum(buffer.home == "state" for buffer in kernel.writes)
    return (" ".join(steps) or "copy") + (f"; updates {updated} in place" if updated else "")


def _schedule(kernel: k.Kernel, tiling: k.Tiling) -> str:
    text = "x".join(map(_extent, kernel.axes.values())) or "1"
    if kernel.reduction is None:
        return text
    text += f" over {'x'.join(map(_extent, kernel.reduction.axes.values()))}"
    text += f", {'dot ' if tiling.along_terms else ''}tile {tiling.tile_rows}x{tiling.span}"
    return text + (", packed" if tiling.panels or tiling.strips else "")


def _extent(size: Size) -> str:
    if CHUNK in symbols_of(size):
        return CHUNK
    if any(name.startswith(BLOCK) for name in symbols_of(size)):
        return "past"
    text = re.sub(r"rows[\d_]+", "rows", str(size))
    return text if len(terms_of(size)) == 1 else f"({text})"


def _flops(kernel: k.Kernel, loops: Mapping[str, Size], sizes: Mapping[str, int]) -> int:
    each: float = _functions(kernel.epilogue).total()
    if kernel.reduction:
        operations = 1 + _functions([kernel.reduction.unguarded()[1]]).total()
        operations *= PARTS.get(word_function(kernel) or "", 1)
        each += operations * _mean_terms(kernel.reduction, {**loops, **kernel.axes}, sizes)
    points, turns = product(kernel.axes.values()), range(evaluate(loops.get(CHUNK, 1), sizes))
    return round(each * statistics.fmean(evaluate(points, {**sizes, CHUNK: n}) for n in turns))


def _mean_terms(
    reduction: k.Reduction, axes: Mapping[str, Size], sizes: Mapping[str, int]
) -> float:
    """The terms that count at one point; an estimate where that differs from point to point."""
    conditions, rng, found = reduction.unguarded()[0], random.Random(0), []
    varies = conditions or not symbols_of(*reduction.axes.values()).isdisjoint(axes)
    for _ in range(SAMPLES if varies else 1):
        at = dict.fromkeys(symbols_of(*conditions), 0) | dict(sizes)
        for axis, extent in {**axes, **reduction.axes}.items():
            at[axis] = rng.randrange(evaluate(extent, at))
        counts = all(evaluate(condition, at) >= 0 for condition in conditions)
        found.append(counts * evaluate(product(reduction.axes.values()), at))
    return statistics.fmean(found)
