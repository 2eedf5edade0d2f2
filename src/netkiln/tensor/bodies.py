"""Tracing the body of a loop or a branch, whose writes and checks become values that it gives."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from netkiln.engines.base import Cell
from netkiln.errors import UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Node, next_serial, origin
from netkiln.ir.sizes import product
from netkiln.tensor.core import Tensor
from netkiln.tensor.printouts import Printout
from netkiln.tensor.taps import Tap, refuse_losses
from netkiln.tensor.trace import Check, Trace


class Expired(Tensor):
    """A tensor of a body that has ended. Outside, it would be computed once, whatever had run."""

    def __repr__(self) -> str:
        return "a tensor from inside a loop or a branch"

    @property
    def node(self) -> Node:  # type: ignore[override]
        raise UsageError(
            "A tensor that was made inside a loop or a branch is used outside it, or in a later "
            "turn. Return it as a carry or a result, or keep it in an nk.Weight."
        )


class Body:
    """One tracing of a body. The nodes from `start` on were made for it."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.sound = all_checks_hold(trace)
        self.start = next_serial()
        self.carried: dict[Cell, Node] = {}
        """In a loop, a parameter for the value of each variable that earlier turns have written."""
        self.written: dict[Cell, Node] = {}
        self.checks: list[Check] = []
        self.tensors: list[Tensor] = []
        self.taps: list[Tap] = []
        self.printouts: list[Printout] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep the writes, checks, taps and prints of a block from the trace."""
        trace = self.trace
        outer = trace.checks, trace.sound, trace.tensors, trace.taps, trace.printouts
        lengths = {cell: len(versions) for cell, versions in trace.versions.items()}
        trace.checks, trace.sound, trace.tensors = self.checks, self.sound, self.tensors
        trace.taps, trace.printouts = self.taps, self.printouts
        try:
            yield
        finally:
            trace.checks, trace.sound, trace.tensors, trace.taps, trace.printouts = outer
            for cell, versions in trace.versions.items():
                if len(versions) > (length := lengths.get(cell, 1)):
                    self.written[cell] = versions[-1]
                    del versions[length:]
        if self.written and True in trace.concurrent:
            raise UsageError(
                "A step whose updater is bound with concurrent=True cannot write inside a loop or "
                "a branch. Bind it without, or update once in each call."
            )

    @contextmanager
    def turn(self, key: Node, carried: Collection[Cell], is_scan: bool = False) -> Iterator[None]:
        """As `recording`, for a loop that writes these variables, and draws with this key."""
        trace = self.trace
        outer = trace.key, trace.in_loop, trace.in_scan, trace.turn_start
        with self.recording():
            for cell in carried:
                self.carried[cell] = build.parameter(cell.shape, cell.dtype)
                trace.advance(cell, self.carried[cell])
            trace.key, trace.in_loop, trace.in_scan = key, True, trace.in_scan or is_scan
            trace.turn_start = {cell: versions[-1] for cell, versions in trace.versions.items()}
            try:
                yield
            finally:
                trace.key, trace.in_loop, trace.in_scan, trace.turn_start = outer

    def changed(self) -> list[Cell]:
        """The variables that it has written, without those that it only carries."""
        return [c for c, x in self.written.items() if x.operands[0] is not self.carried.get(c)]

    def close(self) -> None:
        """Refuse any further use of its tensors, but for those that the trace itself keeps."""
        refuse_losses(self.taps, "a loop or a branch")
        kept = set(map(id, self.trace.remembered.values()))
        for x in self.tensors:
            if id(x) not in kept:
                x.__class__ = Expired

    def findings(self) -> list[Node]:
        """For each check, whether it holds, and then the values of its message: all scalars."""
        found = []
        for check in self.checks:
            with origin(check.origin):
                found += [verdict(check), *(_at_failure(check, x) for x in check.values.values())]
        return found

    def no_findings(self) -> list[Node]:
        """What stands for them where the body has not run."""
        return [
            build.full((), 1, x.dtype) for c in self.checks for x in (c.holds, *c.values.values())
        ]

    def checks_on(self, findings: Iterator[Node]) -> list[Check]:
        """The same checks outside the body, which has given its findings as these nodes."""
        return [
            x._replace(holds=next(findings), values={name: next(findings) for name in x.values})
            for x in self.checks
        ]


def all_checks_hold(trace: Trace) -> Node:
    """Those made so far, in this body and around it."""
    return all_of([*([trace.sound] if trace.sound else []), *map(verdict, trace.checks)])


def verdict(check: Check) -> Node:
    with origin(check.origin):
        return build.reduce("minimum", check.holds, range(check.holds.rank))


def all_of(conditions: Sequence[Node]) -> Node:
    return functools.reduce(p.FUNCTIONS["and"], conditions or [build.full((), True, "bool")])


def _at_failure(check: Check, x: Node) -> Node:
    if not x.rank:
        return x
    first = build.first_match(check.holds, build.full((), False, "bool"), range(x.rank), "int64")
    return p.Gather(0)(build.reshape(x, (product(x.shape),)), first)
