"""Gradients of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any, TypeVar, overload

from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.autodiff import all_cotangents
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node, ordered
from netkiln.ir.numbering import Numbering
from netkiln.ops.structure import full_like
from netkiln.tensor.core import Tensor, masked_by
from netkiln.tensor.nans import nan_guard
from netkiln.tensor.taps import dropped_losses, probes
from netkiln.tensor.trace import active, once_per_trace
from netkiln.tensor.variables import Variable

Key = TypeVar("Key")


@overload
def grad(value: Tensor, wrt: Tensor) -> Tensor: ...
@overload
def grad(value: Tensor, wrt: Sequence[Tensor]) -> list[Tensor]: ...
@overload
def grad(value: Tensor, wrt: Mapping[Key, Tensor]) -> dict[Key, Tensor]: ...
def grad(value: Tensor, wrt: Any) -> Any:
    """The gradient of the scalar `value` with respect to `wrt`: a tensor, a list or a dict.

    It has the mask of the tensor, and can be differentiated again. A tensor that was computed twice
    in the same way counts as one. One that took no part in the scalar is an error, but for
    weights and arguments beside others that did: they get zeros.

    >>> nk.compile(x="C")(lambda x: nk.grad((x**2).sum(), x))(np.array([1.0, 3.0]))
    array([2., 6.])
    """
    if isinstance(wrt, Mapping):
        return dict(zip(wrt, grad(value, list(wrt.values()))))
    if not isinstance(wrt, Sequence):
        return grad(value, [wrt])[0]
    _check_types(value, wrt)
    history = _history(value.node)
    groups = [[node for node in _versions(x) if node in history] for x in wrt]
    uses_some = any(groups)
    for x, group in zip(wrt, groups):
        if not group and not (uses_some and _is_given(x)):
            group += _twins(x, history)
    found = _gradients(value, wrt, groups)
    gradients = [full_like(x, 0) if g is None else g for x, g in zip(wrt, found)]
    for gradient in gradients:
        _differentiated().setdefault(gradient.node, []).append(value.node)
    return gradients


def gradients_or_none(value: Tensor, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """With None for a source that no gradient reaches."""
    _check_types(value, sources)
    return _gradients(value, sources, list(map(_versions, sources)))


def _check_types(value: Tensor, sources: Sequence[Tensor]) -> None:
    if not isinstance(value, Tensor) or value.axes or value.dtype not in FLOATS:
        raise ShapeError(
            f"A gradient is taken of a float tensor without axes, but got {value!r}. "
            "Reduce it with .mean() or .sum()."
        )
    for x in sources:
        if not isinstance(x, Tensor) or x.dtype not in FLOATS:
            way = ' Make the weight with dtype="float32".' if isinstance(x, Variable) else ""
            raise ShapeError(f"A gradient is taken with respect to a float tensor, not {x!r}.{way}")


def _gradients(
    value: Tensor, sources: Sequence[Tensor], groups: Sequence[Sequence[Node]]
) -> list[Tensor | None]:
    """Each source's gradient is the sum of those at the nodes that stand for it."""
    nodes = [node for group in groups for node in group]
    found = all_cotangents([(value.node, build.full((), 1, value.dtype))], nodes)
    if guard := nan_guard("nk.grad"):
        guard.check_gradients(found)
    results: list[Tensor | None] = []
    for x, group in zip(sources, groups):
        terms = [_arranged_like(x, found[node]) for node in group if node in found]
        if terms and isinstance(x, Variable) and (name := dropped_losses().get(x.cell)):
            raise UsageError(
                f"A layer adds the loss {name!r}, which the gradient for {x.name!r} would leave "
                "out. Call the model as `outputs, added = model.with_losses(x, training=True)`, "
                "and add `sum(added.values())` to your loss. nk.Trainer does so by itself."
            )
        results.append(masked_by(sum(terms[1:], terms[0]), x.factors) if terms else None)
    return results


def _arranged_like(x: Tensor, gradient: Node) -> Tensor:
    _, places = probes().get(x.node, (None, range(len(x.axes))))
    return Tensor(gradient, [x.axes[place] for place in places]).transpose(*x.axes)


def _versions(x: Tensor) -> list[Node]:
    """A variable's gradient is taken at whichever of its values the forward pass read."""
    latest = x.node
    if not isinstance(x, Variable):
        return [probes()[latest][0] if latest in probes() else latest]
    # One with a second operand hands its gradient on to an earlier one.
    return [node for node in active("nk.grad").versions[x.cell] if len(node.operands) < 2]


def _is_given(x: Tensor) -> bool:
    """Whether it is a variable or an argument, whose padding may have been cleared."""
    node = x.node
    for _ in x.factors:
        node = node.operands[1] if node.op == p.FUNCTIONS["where"] else node
    return isinstance(x, Variable) or isinstance(node.op, p.Parameter)


@once_per_trace
def _differentiated() -> dict[Node, list[Node]]:
    """For each gradient so far, the values that it was taken of."""
    return {}


def _history(value: Node) -> set[Node]:
    """All that took part in a value. The slope of a line no longer reads x, but x took part."""
    earlier, found, pending = _differentiated(), set[Node](), [value]
    while pending:
        new = set(ordered(pending, stop=found)) - found
        found |= new
        pending = [x for node in new for x in earlier.get(node, ())]
    return found


def _twins(x: Tensor, history: Set[Node]) -> list[Node]:
    """The nodes that are x, computed once more. Equal constants are no such thing."""
    numbers, twins = Numbering(), []
    if any(isinstance(node.op, p.Parameter) for node in ordered([x.node])):
        twins = [
            node for node in ordered(history, stop=history) if numbers[node] == numbers[x.node]
        ]
    if not twins:
        name = f"the weight {x.name!r}" if isinstance(x, Variable) else "the tensor"
        raise UsageError(
            f"nk.grad got {name} {x}, which the value was not computed from. Compute the value "
            "from that very tensor. For an activation inside a model, take it and the output of "
            "the model from one call of model.activations(x)."
        )
    return twins
