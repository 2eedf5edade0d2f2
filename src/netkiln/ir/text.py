"""Programs as text, for people and for cache keys."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from netkiln.ir.graph import Node, Program, Region, Type, ordered
from netkiln.ir.primitives import Constant
from netkiln.ir.sizes import Shape


def program_text(program: Program) -> str:
    """Equal for programs that compute the same thing the same way, in any process."""
    groups = {
        "check": program.checks,
        "return": program.results,
        "update": tuple(x for pair in program.updates.items() for x in pair),
    }
    for number, (lock, guarded) in enumerate(program.locks.items()):
        groups[f"lock{number}"] = (lock, *guarded)
    header = f"{len(program.arguments)} arguments, {len(program.state)} states"
    return "\n".join([header, *_lines((*program.arguments, *program.state), groups)])


def _lines(parameters: Sequence[Node], groups: dict[str, tuple[Node, ...]]) -> Iterator[str]:
    names = {x: f"%{index}" for index, x in enumerate(parameters)}
    yield from (f"{name}: {x.type}" for x, name in names.items())
    for node in ordered(x for group in groups.values() for x in group):
        if node in names:
            continue
        names[node] = f"%{len(names)}"
        kind: type = type(node.op)
        values = [getattr(node.op, name) for name in _shown_fields(kind)]
        regions = [value for value in values if isinstance(value, Region)]
        words = [repr(value) for value in values if not isinstance(value, Region)]
        if isinstance(node.op, Constant) and not node.shape and not math.isnan(node.op.value):
            words = [repr(node.op.value.item())]  # NaN keeps its digest, which has its bits
        words += [names[x] for x in node.operands]
        call = f"{kind.__name__}({', '.join(words)})"
        comment = node.origin and f"  # {node.origin!r}"
        yield f"{names[node]}: {_type_text(node.shape, node.dtype)} = {call}{comment}"
        for region in regions:
            yield from (f"    {x}" for x in _lines(region.parameters, {"yield": region.results}))
    yield from (f"{word} {', '.join(names[x] for x in xs)}" for word, xs in groups.items() if xs)


@functools.cache
def _shown_fields(primitive: type) -> list[str]:
    return [field.name for field in dataclasses.fields(primitive) if field.repr]


@functools.lru_cache(1024)
def _type_text(shape: Shape, dtype: str) -> str:
    return repr(Type(shape, dtype))
