"""The layer that a node of an ONNX graph becomes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.init import Init
from netkiln.interop.onnx import positional
from netkiln.interop.onnx.positional import EACH, dim_names, dims, hidden, named
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Size
from netkiln.module.imported_masks import (
    note_imported_mask,
    with_imported_mask,
    without_imported_mask,
)
from netkiln.module.layer import Layer, Scope, TypedLayer, context_of
from netkiln.module.store import ITSELF
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import look_up
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor, drop_mask

__all__ = ["OnnxMask", "OnnxNode"]

UNIT = "1"
"""In a list of axes: one of size one that only ONNX sees, such as a batch that is fixed at one."""

_FIRST_VALUES: dict[str, Init] = {"bias": 0, "peepholes": 0, "scale": 1, "slope": 0.25}
_FORM = {
    "operands": [Sequence | None],
    "outputs": [str | None],
    "attributes": [tuple[str, Any]],
    "sizes": [str],
    "opset": int,
}
_OPERANDS = {
    "input": tuple[str, str],
    "weight": tuple[str, str, str, Sequence[int], Sequence[int]],
    "state": tuple[str, str, str, Sequence[int], Sequence[int]],
    "constant": tuple[str, str, Sequence[int], Sequence | str],  # type: ignore[type-arg]
}
_PLACE = tuple[int, int]
_BODY = tuple[
    Sequence[str], int, Sequence[tuple[Layer, Sequence[_PLACE]]], Sequence[tuple[_PLACE, str]]
]


@dataclass(frozen=True)
class OnnxNode(TypedLayer):
    """One ONNX operator as a layer. `nk.load` makes these, and they need no onnx package.

    ONNX's axes go by position, so each input and each of the `outputs` lists its axes in ONNX's
    order, as in "N C H W". The layer repeats over any others. Each of the `operands` is one of

    - ("input", axes), the next input of the layer;
    - ("weight", name, dtype, shape, order), which is kept with its axes in that order, or the
      same with "state", for one that is not trained;
    - ("constant", dtype, shape, values), where values may be formulas of the variable `sizes`;
    - None, for one that is left out.

    The `body` of a loop is the axes of its parameters, the number of outer values that it reads,
    its layers with their inputs, and its results with their axes. A value is given as (source,
    output), where the sources count the parameters, the outer values and the layers.

    After its operands the layer takes those outer values, and then for each of `sizes` an input
    that has an axis of that name.

    It computes on the padding that an `OnnxMask` marks as on any values, and passes the mask on,
    unless its results are to be `unmasked`.
    """

    operator: str
    operands: tuple[Any, ...]
    outputs: tuple[str | None, ...]
    _: KW_ONLY
    attributes: tuple[tuple[str, Any], ...] = ()
    sizes: tuple[str, ...] = ()
    body: tuple[Any, ...] = ()
    opset: int = 23
    unmasked: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checked("OnnxNode", vars(self), _FORM)
        for spec in filter(None, self.operands):
            checked("An operand", spec, look_up("kind of operand", spec[0], _OPERANDS))
        checked("The body", self.body or ((), 0, (), ()), _BODY)

    def __repr__(self) -> str:
        settings = [f"{key}={value!r}" for key, value in self.attributes]
        return f"OnnxNode({', '.join([repr(self.operator), *settings])})"

    def forward(self, scope: Scope, *inputs: Tensor) -> Any:
        # The operators stay out of `import netkiln`.
        from netkiln.interop.onnx.operators import OPERATORS, NodeInfo

        operator = look_up("operator", self.operator, OPERATORS)
        count = sum(bool(spec) and spec[0] == "input" for spec in self.operands)
        end = count + (self.body[1] if self.body else 0)
        if len(inputs) != end + len(self.sizes):
            raise UsageError(f"It takes {end + len(self.sizes)} inputs, but got {len(inputs)}.")
        inputs = tuple(map(_unmasked, inputs))
        sizes = {axis: x.node.shape[x.index(axis)] for axis, x in zip(self.sizes, inputs[end:])}
        given = iter(inputs)
        operands = [_operand(scope, spec, given, sizes) for spec in self.operands]
        context = NodeInfo(self.opset, len(self.outputs), scope.training)
        attributes = dict(self.attributes)
        if self.body:
            attributes["body"] = functools.partial(self._run_body, scope, inputs[count:end])
        results = operator(operands, attributes, context)
        found = [_leaving(y, a, sizes) for y, a in zip(results, self.outputs) if a is not None]
        found = found if self.unmasked else list(map(with_imported_mask, found))
        return found[0] if len(found) == 1 else tuple(found)

    def _run_body(
        self, scope: Scope, outer: Sequence[Tensor], arguments: Sequence[Tensor]
    ) -> list[Tensor]:
        parameters, _, calls, results = self.body
        if len(arguments) != len(parameters):
            raise UsageError(f"Its body takes {len(parameters)} inputs, but gets {len(arguments)}.")
        given = (_leaving(x, axes, {}) for x, axes in zip(arguments, parameters))
        values = [[x] for x in (*given, *outer)]

        def value(source: int, output: int) -> Tensor:
            if not (0 <= source < len(values) and 0 <= output < len(values[source])):
                raise UsageError(f"Its body reads {(source, output)}, which nothing has given.")
            return values[source][output]

        for layer, places in calls:
            values.append(members(scope.layer(layer.name, layer)(*(value(*at) for at in places))))
        return [_entering(_unmasked(value(*at)), axes.split()) for at, axes in results]


@dataclass(frozen=True)
class OnnxMask(TypedLayer):
    """Its inputs, of which the first is zero at padding. What follows from them is masked there."""

    def forward(self, scope: Scope, marks: Tensor, *others: Tensor) -> Any:
        steps = ops.unmask(marks)
        for x in others:
            if not steps.extents.items() <= x.extents.items():
                raise ShapeError(f"The mask {steps} does not fit the input {x}.")
            if x.factors:
                message = "A step is padding in one input, but the mask input marks it as data."
                ops.check(ops.valid(x) | (steps == 0), message)
        inputs = (steps, *map(ops.unmask, others))
        note_imported_mask(inputs, steps != 0, marks.factors)
        return inputs if others else steps


def _unmasked(x: Tensor) -> Tensor:
    """Nested lists, as tokenizers give them, arrive with a mask that may well hide nothing."""
    x = without_imported_mask(x)
    if not x.factors:
        return x
    ops.check(
        ops.valid(x),
        "ONNX knows no masks, so the sequences of a batch must have one length. Pad them, and pass "
        "the mask or the lengths if the model has such an input. To generate, which needs masks, "
        "feed an nk.Stream instead.",
    )
    return drop_mask(x)


def _operand(
    scope: Scope, spec: Any, inputs: Iterator[Tensor], sizes: Mapping[str, Size]
) -> Tensor | Array | None:
    match spec:
        case None:
            return None
        case ("input", axes):
            return _entering(next(inputs), axes.split())
        case ("constant", dtype, shape, values):
            return positional.decode(dtype, shape, values, sizes)
        case (kind, name, dtype, shape, order) if sorted(order) == list(range(len(shape))):
            axes = dim_names(len(shape))
            # In PyTorch, a vector that is called a weight is a norm's scale.
            is_scale = name == ITSELF and context_of(scope).path.endswith(".weight")
            init = _FIRST_VALUES.get(name, "glorot_uniform" if len(shape) > 1 else int(is_scale))
            declare = scope.state if kind == "state" else scope.weight
            weight = declare(name, init, **{axes[at]: shape[at] for at in order})
            return weight.transpose(*axes).astype(dtype)
    raise UsageError(f"{spec!r} describes no operand.")


def _entering(x: Tensor, axes: list[str]) -> Tensor:
    if not set(axes) <= {*x.axes, UNIT}:
        raise ShapeError(f"Expected the axes ({', '.join(axes)}), but got {x}.")
    order = dim_names(len(axes))
    x = x.rename(**{a: order[axes.index(a)] if a in axes else EACH + a for a in x.axes})
    return x.expand(**{new: 1 for new in order if new not in x.axes}).transpose(..., *order)


def _leaving(y: Tensor, spec: str, sizes: Mapping[str, Size]) -> Tensor:
    """A word such as "+N" repeats y along a variable axis. "..." keeps the numbered names."""
    axes = dims(y) if spec == "..." else [word for word in spec.split() if word[0] != "+"]
    y = named(y, ["Unit" if axis == UNIT else axis for axis in axes])
    y = y.squeeze("Unit") if UNIT in axes else y
    y = y.rename(**{axis: axis.removeprefix(EACH) for axis in hidden(y)})
    return y.expand(**{word[1:]: sizes[word[1:]] for word in spec.split() if word[0] == "+"})
