"""The order of the calls in a graph, and the names of its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from netkiln.errors import UsageError
from netkiln.graph.inputs import Input
from netkiln.module.layer import (
    Call,
    Node,
)
from netkiln.module.naming import claim, distinct_names


def calls_between(inputs: Sequence[Input], outputs: Iterable[Node]) -> list[Call]:
    """The calls that the outputs need, in the order in which they were made."""
    found: set[Call] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node.call is None and node not in inputs:
            raise UsageError(f"The outputs depend on {node}, which is not among the inputs.")
        if node.call is not None and node.call not in found:
            found.add(node.call)
            pending += node.call.inputs
    return sorted(found, key=lambda call: call.serial)


def name_inputs(inputs: Sequence[Input]) -> list[str]:
    if len(set(inputs)) < len(inputs):
        raise UsageError("The same Input stands twice among the inputs.")
    taken = distinct_names("inputs", (x.name for x in inputs))
    return [x.name or claim("input", taken) for x in inputs]
