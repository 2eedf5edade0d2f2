"""Checks on values, and writes that depend on a condition."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from string import Formatter

from netkiln.errors import DataError, Error, ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir.graph import current_origin
from netkiln.tensor.factors import selected
from netkiln.tensor.named import Named, broadcast_node, joint_extents
from netkiln.tensor.trace import Check, active


def check(holds: Named, message: str, error: type[Error] = DataError, /, **values: Named) -> None:
    """Make the step raise, and write nothing, unless `holds` is true wherever it is valid.

    Args:
        holds: A bool tensor.
        message, values: A format string, and tensors that fill it in where `holds` first fails.
        error: The class of the exception.
    """
    if not isinstance(holds, Named) or holds.dtype != "bool":
        raise ShapeError(f"A check needs a bool tensor, but got {holds!r}.")
    if not isinstance(message, str):
        raise UsageError(f"The message of a check is a string, not {message!r}.")
    fields = {name for _, name, _, _ in Formatter().parse(message) if name is not None}
    if not fields <= values.keys() or not all(isinstance(x, Named) for x in values.values()):
        raise UsageError(
            f"A check needs a tensor for each field of its message {message!r}, but got {values}. "
            "Write {{ and }} for plain braces."
        )
    trace, extents = active("nk.ops.check"), joint_extents(holds, *values.values())
    node = selected(broadcast_node(holds, extents), extents, holds.factors, True)
    if trace.condition is not None:
        is_skipped = build.broadcast(build.apply("not", trace.condition), node.shape, ())
        node = build.apply("or", node, is_skipped)
    nodes = {name: broadcast_node(x, extents) for name, x in values.items()}
    trace.checks.append(Check(node, message, nodes, error, current_origin()))


def assume(holds: Named) -> None:
    """Let the program rely on a scalar that is nearly always true.

    A call in which it is false writes nothing. The function is then traced again with
    `is_fallback` set, where it must do without, and that program runs in its place.
    """
    active("assume").checks.append(Check(holds.node, "", {}, None, current_origin()))


@contextmanager
def only_if(condition: Named) -> Iterator[None]:
    """Let the writes and checks of a `with` block take effect only if `condition` holds."""
    if not isinstance(condition, Named) or condition.dtype != "bool" or condition.axes:
        raise ShapeError(f"A condition must be a bool tensor without axes, but is {condition!r}.")
    trace = active("nk.ops.only_if")
    outer, node = trace.condition, selected(condition.node, (), condition.factors, False)
    trace.condition = node if outer is None else build.apply("and", outer, node)
    try:
        yield
    finally:
        trace.condition = outer
