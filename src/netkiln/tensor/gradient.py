"""Gradients of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, overload

from netkiln.errors import ShapeError
from netkiln.ir import build
from netkiln.ir.autodiff import all_cotangents
from netkiln.ir.graph import FLOATS, Node
from netkiln.tensor.core import Tensor, masked_by
from netkiln.tensor.structure import full_like
from netkiln.tensor.trace import active
from netkiln.tensor.variables import Variable

Key = TypeVar("Key")


@overload
def grad(value: Tensor, wrt: Tensor) -> Tensor: ...
@overload
def grad(value: Tensor, wrt: Sequence[Tensor]) -> list[Tensor]: ...
@overload
def grad(value: Tensor, wrt: Mapping[Key, Tensor]) -> dict[Key, Tensor]: ...
def grad(value: Tensor, wrt: Any) -> Any:
    """The gradient of a scalar with respect to a tensor, or a list or dict of them.

    It has the mask of the tensor, is zero for what the scalar does not depend on, and can be
    differentiated again.
    """
    if isinstance(wrt, Mapping):
        return dict(zip(wrt, grad(value, list(wrt.values()))))
    if not isinstance(wrt, Sequence):
        return grad(value, [wrt])[0]
    found = gradients_or_none(value, wrt)
    return [full_like(x, 0) if g is None else g for x, g in zip(wrt, found)]


def gradients_or_none(value: Tensor, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """As `grad`, but with None for a source that the value does not depend on."""
    if not isinstance(value, Tensor) or value.axes or value.dtype not in FLOATS:
        raise ShapeError(
            f"A gradient is taken of a float tensor without axes, but got {value!r}. "
            "Reduce it with .mean() or .sum()."
        )
    for x in sources:
        if not isinstance(x, Tensor) or x.dtype not in FLOATS:
            raise ShapeError(f"A gradient is taken with respect to a float tensor, not {x!r}.")
    versions = [_versions(x) for x in sources]
    nodes = [node for group in versions for node in group]
    found = all_cotangents([(value.node, build.full((), 1, value.dtype))], nodes)
    if finder := active("nk.grad").nan_finder:
        finder.check_gradients(found)
    results: list[Tensor | None] = []
    for x, group in zip(sources, versions):
        terms = [Tensor(found[node], x.axes) for node in group if node in found]
        results.append(masked_by(sum(terms[1:], terms[0]), x.factors) if terms else None)
    return results


def _versions(x: Tensor) -> list[Node]:
    """A variable's gradient is taken at whichever of its values the forward pass read."""
    latest = x.node
    return list(active("nk.grad").versions[x.cell]) if isinstance(x, Variable) else [latest]
