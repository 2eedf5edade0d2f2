"""Bringing batch norms up to date within a step, where its update has left them far behind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netkiln import ops
from netkiln.ir.graph import Node, dependents, ordered, rewrite
from netkiln.module.norms import NormStatistics, outrun
from netkiln.optim.guard import all_of, is_sound
from netkiln.tensor.control import assume
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import active


def catch_up(
    norms: Sequence[NormStatistics], moved: Mapping[Node, Node], is_made: Tensor | None
) -> None:
    """Give them what the forward pass would have written, had it read the `moved` weights.

    That takes a second pass and is seldom needed, so it is left to the fallback program.
    """
    nodes = ordered(x.node for norm in norms for x in norm)
    following = dependents(nodes, moved)
    behind = {i: outrun(*norm) for i, norm in enumerate(norms) if norm.mean.node in following}
    if not behind:
        return
    if not active("An update").is_fallback:
        assume(all_of(~x for x in behind.values()))
        return
    kept = {x: x for x in nodes if x not in following}
    again = rewrite([x.node for i in behind for x in norms[i]], {**kept, **moved})
    for i, is_due in behind.items():
        pairs = [(x, Tensor(again[x.node], x.axes)) for x in norms[i]]
        is_due = is_due & all_of(is_sound(new, x).all() for x, new in pairs)
        for x, new in pairs:
            x.set(ops.where(is_due if is_made is None else is_due & is_made, new, x))
