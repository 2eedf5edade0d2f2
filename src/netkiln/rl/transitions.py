"""What an agent sees and does, as named tensors, and the variables that keep them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.errors import FormatError
from netkiln.ir.graph import Array
from netkiln.support import trees
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import gather
from netkiln.tensor.variables import Variable

ROW = "Row"
FORBIDDEN = -1e30  # finite, so that a probability of 0 times its logarithm is 0


class Observation(NamedTuple):
    """What an agent knows before it acts. Every tensor has the axis N first.

    Args:
        inputs: The inputs of its network, in order.
        mask: Which actions are allowed, along C. None allows all.
        memory: The states of its recurrent layers.
    """

    inputs: tuple[Tensor, ...]
    mask: Tensor | None = None
    memory: tuple[Tensor, ...] = ()

    def allowed(self, scores: Tensor) -> Tensor:
        """The logits or values, with those of forbidden actions so low that none is chosen."""
        return scores if self.mask is None else ops.where(self.mask, scores, FORBIDDEN)


class Transition(NamedTuple):
    """One step for each position along N.

    Args:
        observation, next_observation: Before the step, and after it but ahead of any reset.
        action: Its parts lie along C: choices from 0, or floats with the bounds at -1 and 1.
        reward, discount: The step is worth `reward + discount * value(next_observation)`. The
            discount is 0 after termination, but not at a time limit.
        first: Whether it begins an episode. None says that each step stands alone.
        valid: False where an environment only reset. None where that cannot happen.
        output: The policy's or the Q values, by which the action was chosen, if they are known.
    """

    observation: Observation
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_observation: Observation
    first: Tensor | None = None
    valid: Tensor | None = None
    output: Tensor | None = None


def mapped(function: Any, tree: Any) -> Any:
    return trees.like(tree, map(function, trees.leaves(tree)))


def masked(x: Tensor, valid: Tensor | None) -> Tensor:
    return x if valid is None else ops.mask(x, valid)


def named(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested tuples, under their fields or places joined with dots."""
    if isinstance(tree, tuple):
        for name, part in zip(getattr(tree, "_fields", range(len(tree))), tree):
            yield from named(part, f"{path}.{name}" if path else str(name))
    elif tree is not None:
        yield path, tree


def zeros(dtype: str, **sizes: Any) -> Variable:
    """The system hands out its memory only as it is written."""
    empty = np.broadcast_to(np.zeros((), dtype), tuple(sizes.values()))
    return Variable(empty, tuple(sizes), dtype=dtype)


def variable_like(x: Tensor, **first: int) -> Variable:
    """Zeros with another axis in place of N."""
    return zeros(x.dtype, **first, **{axis: n for axis, n in x.extents.items() if axis != "N"})


def write(variable: Variable, rows: Tensor, values: Any, mode: Any = "set") -> None:
    variable.set(ops.put(variable, rows, values, variable.axes[0], mode))


def read(variable: Variable, rows: Tensor) -> Tensor:
    """Unchecked, as the library itself counts the rows."""
    return gather(variable.value, rows, variable.axes[0])


class Records:
    """Rows of variables for a tree of tensors, whose axis N picks the rows."""

    def __init__(self, like: Any, rows: int) -> None:
        self.tree = mapped(lambda x: variable_like(x, **{ROW: rows}), like)
        self.variables: dict[str, Variable] = dict(named(self.tree))

    def write(self, rows: Tensor, tree: Any) -> None:
        for variable, x in zip(self.variables.values(), trees.leaves(tree), strict=True):
            write(variable, rows, x)

    def read(self, rows: Tensor | None = None) -> Any:
        """Those rows, or all."""
        return mapped(lambda x: x.rename(Row="N") if rows is None else read(x, rows), self.tree)


def put_back(variables: Mapping[str, Variable], arrays: Mapping[str, Array]) -> None:
    """Assign saved arrays, but only if they fit the variables one for one."""
    wanted = {name: (x.cell.shape, x.dtype) for name, x in variables.items()}
    if wanted == {name: (x.shape, x.dtype.name) for name, x in arrays.items()}:
        for name, variable in variables.items():
            variable.assign(arrays[name])


def fill(variable: Variable, array: Array, name: str) -> None:
    """Put saved rows at the start of a variable."""
    shape = variable.cell.shape
    if array.ndim != len(shape) or array.shape[1:] != shape[1:] or array.shape[:1] > shape[:1]:
        raise FormatError(f"The saved {name} has the shape {array.shape}, where {shape} fits.")
    variable.cell.array[(slice(len(array)),) if shape else ()] = array
