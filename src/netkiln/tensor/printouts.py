"""What `ops.print` is to show, on its way out of loops and branches to the results of a step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.along import Cumsum
from netkiln.ir.graph import Node
from netkiln.ir.sizes import Size


class Printout(NamedTuple):
    """One call of `ops.print` in the source, with a row for each time that it may have run."""

    parts: tuple[str | int, ...]
    """Text, or for a tensor the number of its nodes: its values, and any mask."""
    limit: int
    """The rows that a loop of unknown length keeps."""
    places: tuple[int, ...]
    """The serials of the loops around it, the outermost first, and then its own."""
    total: Node
    """The number of times that it ran."""
    rows: tuple[Node, ...]
    """Whether each row is to be shown, its turn in each loop, then the nodes of the tensors."""

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.total, *self.rows

    def on(self, nodes: Iterator[Node]) -> Printout:
        """The same outside a region, which has given its `nodes` as these."""
        return self._replace(total=next(nodes), rows=tuple(next(nodes) for _ in self.rows))

    def in_turn(self, loop: int, turn: Node) -> Printout:
        """The same as part of one turn of a loop."""
        shown, *rest = self.rows
        turns = build.broadcast(build.cast(turn, "int64"), shown.shape, ())
        return self._replace(places=(loop, *self.places), rows=(shown, turns, *rest))

    def over_steps(self, stacks: Iterator[Node], length: Size) -> Printout:
        """The same outside a scan, which has stacked its `nodes`."""
        stacked = self.on(stacks)
        rows = (build.reshape(x, (length * x.shape[1], *x.shape[2:])) for x in stacked.rows)
        return self._replace(total=build.reduce("add", stacked.total, [0]), rows=tuple(rows))

    def carries(self) -> list[tuple[Node, Node, Node]]:
        """For a `While` that gathers the rows shown: each first value, parameter and next value."""
        total, shown = build.parameter((), "int64"), self.rows[0]
        before = build.broadcast(build.apply("subtract", total, 1), shown.shape, ())
        places = build.apply("add", before, Cumsum(0)(build.cast(shown, "int64")))
        fits = build.apply("and", shown, build.apply("less", places, self.limit))
        found = [(build.zeros_like(total), total, build.apply("add", total, self.total))]
        for x in self.rows:
            kept = build.parameter((self.limit, *x.shape[1:]), x.dtype)
            following = build.scatter("set", kept, places, x, valid=fits)
            found.append((build.zeros_like(kept), kept, following))
        return found


def one_row(x: Node) -> Node:
    return p.StopGradient()(build.reshape(x, (1, *x.shape)))
