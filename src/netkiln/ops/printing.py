"""Showing values from inside a compiled step."""

from __future__ import annotations

import builtins
import math

from netkiln.ir import build
from netkiln.ir.graph import Node, next_serial
from netkiln.support import trees
from netkiln.tensor.core import Tensor
from netkiln.tensor.factors import joined
from netkiln.tensor.printouts import Printout, one_row
from netkiln.tensor.trace import active, is_tracing
from netkiln.tensor.variables import Variable

FEWEST_LINES, MOST_LINES = 10, 1000
ROOM = 2**20
"""The elements that one print may keep in a loop, with `LIKELY_SIZE` for each variable axis."""
LIKELY_SIZE = 32


def print(*values: object) -> None:
    """As Python's `print`, but each time the step runs, and with the values of tensors.

    The lines appear in running order when the call ends, also if a check has failed. Masked
    positions show as `--`. It changes no result and no gradient.

    Args:
        values: Tensors, also in tuples, lists and dicts. All else is fixed when the step is traced.

    >>> nk.compile(x="C")(lambda x: nk.ops.print("twice", 2 * x))(np.array([1.0, 3.0]))
    twice [2. 6.]
    """
    if not is_tracing():
        builtins.print(*(x.numpy() if isinstance(x, Variable) else x for x in values))
        return
    trace, parts, nodes = active("nk.ops.print"), list[str | int](), list[Node]()
    for x in (part for value in values for part in _parts(value)):
        own = _nodes(x) if isinstance(x, Tensor) else []
        parts.append(len(own) or str(x))
        nodes += own
    sizes = ([n if isinstance(n, int) else LIKELY_SIZE for n in x.shape] for x in nodes)
    limit = min(max(ROOM // max(sum(map(math.prod, sizes)), 1), FEWEST_LINES), MOST_LINES)
    runs = trace.condition or build.full((), True, "bool")
    rows = tuple(map(one_row, (runs, *nodes)))
    total = build.cast(runs, "int64")
    trace.printouts.append(Printout(tuple(parts), limit, (next_serial(),), total, rows))


def _parts(value: object) -> list[object]:
    """The tensors of a tuple, a list or a dict stand one after the other, each after its key."""
    is_tree = isinstance(value, tuple | list | dict)
    if not (is_tree and any(isinstance(x, Tensor) for x in trees.leaves(value))):
        return [value]
    if isinstance(value, dict):
        return [x for key, part in value.items() for x in (f"{key}:", *_parts(part))]
    return [x for part in trees.members(value) for x in _parts(part)]


def _nodes(x: Tensor) -> list[Node]:
    return [x.node, joined(x.factors).broadcast(x.extents)] if x.factors else [x.node]
