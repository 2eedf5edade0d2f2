"""The variables of a quantized weight: its int8 levels under its own name, and their scales."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from netkiln.data.axes import Axes, TensorType
from netkiln.engines.base import Cell
from netkiln.errors import FormatError, UsageError
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Node
from netkiln.ir.quantization import from_levels, to_levels
from netkiln.module.store import WeightStore, abstract_variable, is_abstract
from netkiln.tensor.variables import Variable, Weight, set_trained_on, trained_on

SCALE = ".scale"


class Levels(Variable):
    """A weight in int8. The variable whose name adds `SCALE` to its own gives it its size."""

    def __init__(self, value: Any, axes: Axes = "", *, dtype: Any = None, name: str = "") -> None:
        super().__init__(np.zeros((1,) * np.ndim(value)), axes, name=name)
        self.cell = Cell(np.asarray(value, "int8"))


class _Dequantized(Weight):
    """What a layer gets for such a weight: floats, which `ops.dot` sees through."""

    def __init__(self, levels: Variable, scale: Variable) -> None:
        vars(self).update(vars(levels), _parts=(levels, scale))

    @property
    def node(self) -> Node:  # type: ignore[override]
        return from_levels(*(x.node for x in vars(self)["_parts"]))

    @property
    def dtype(self) -> str:
        return str(vars(self)["_parts"][1].dtype)


def dequantized(store: WeightStore, name: str, sizes: Mapping[str, int]) -> Weight | None:
    """The weight of this name and these sizes, if the store has it in int8."""
    levels = store.declared[name].variable if name in store.declared else None
    if not isinstance(levels, Levels) or list(levels.extents.items()) != list(sizes.items()):
        return None
    return _Dequantized(levels, store.declared[name + SCALE].variable)


def scale_axes(variables: Mapping[str, Variable]) -> dict[str, int]:
    """The names of the quantized weights, each with the axis along which its scales run."""
    return {
        name: _scale_axis(x, variables[name + SCALE])
        for name, x in variables.items()
        if isinstance(x, Levels)
    }


def _scale_axis(levels: Variable, scale: Variable) -> int:
    pairs = enumerate(zip(levels.cell.shape, scale.cell.shape))
    return max((size, axis) for axis, (whole, size) in pairs if size == whole)[1]


def with_levels(variables: Mapping[str, Variable], axes: Mapping[str, int]) -> dict[str, Variable]:
    """The variables with the weights of `axes` quantized, under each name that they have."""
    parts = {}
    for name, axis in axes.items():
        x = variables.get(name)
        if not isinstance(x, Weight) or x.dtype not in FLOATS or not 0 <= axis < len(x.axes):
            raise FormatError(f"It has {name!r} quantized along axis {axis}, but no such weight.")
        parts[x] = _quantized(x, axis)
    found = dict(variables)
    for name, x in variables.items():
        if isinstance(x, Weight) and x in parts:
            found[name], found[name + SCALE] = parts[x]
    return found


def _quantized(x: Weight, axis: int) -> tuple[Variable, Variable]:
    shape = tuple(size if place == axis else 1 for place, size in enumerate(x.cell.shape))
    levels = abstract_variable(Levels, TensorType(x.axes, x.cell.shape, "int8"), x.name)
    scale = abstract_variable(Variable, TensorType(x.axes, shape, x.dtype), x.name + SCALE)
    for part, array in zip((levels, scale), () if is_abstract() else to_levels(x.numpy(), axis)):
        part.assign(array)
        set_trained_on(part, trained_on(x))
    return levels, scale


def as_floats_for(own: Mapping[str, Variable], source: Mapping[str, Any]) -> Mapping[str, Any]:
    """Weights to load, with the quantized ones multiplied out where `own` has floats."""
    found = dict(source) if any(name + SCALE in source for name in own) else source
    for name, x in own.items():
        is_quantized = name + SCALE in source and getattr(source.get(name), "dtype", "") == "int8"
        if isinstance(x, Levels) and name in source and not is_quantized:
            raise UsageError(
                f"{name!r} is quantized here, but not in the source. Load the weights into the "
                "model that this one came from, and call its quantized() again."
            )
        if is_quantized and not isinstance(x, Levels) and isinstance(found, dict):
            parts = found[name], found.pop(name + SCALE)
            levels, scale = (y.numpy() if isinstance(y, Variable) else y for y in parts)
            found[name] = levels * scale
    return found


def refuse_to_train(variables: Mapping[str, Variable]) -> None:
    for name, x in variables.items():
        if isinstance(x, Levels) and not x.frozen:
            raise UsageError(
                f"A quantized model cannot be trained: {name!r} is int8. Train the model that it "
                "came from, and call quantized() again. To train other layers beside it, freeze it."
            )


def refuse_to_draw(*_: Any) -> NoReturn:
    raise UsageError("A quantized model cannot draw new weights. Reset the one that it came from.")
