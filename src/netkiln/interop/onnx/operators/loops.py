"""Scan, and Loop with a number of rounds that is known."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from netkiln import ops
from netkiln.errors import FormatError
from netkiln.interop.onnx.operators.table import operator, together
from netkiln.interop.onnx.positional import (
    dim,
    dim_names,
    dims,
    expanded,
    matched,
    numbered,
    position,
    shape_of,
)
from netkiln.ir.sizes import Size
from netkiln.tensor.core import Tensor

Ints = Sequence[int] | None
STEP = "Step"


@operator("Scan")
def scan(
    *operands: Tensor,
    body: Callable[[Sequence[Tensor]], list[Tensor]],
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> list[Tensor]:
    def in_order(x: Tensor) -> Tensor:
        return x.transpose(..., *dim_names(len(dims(x))))

    def cell(carries: list[Tensor], steps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        # The scan may reorder a carry's axes, which go by position here.
        results = body([*map(in_order, carries), *steps])
        kept = [expanded(y, shape_of(x)) for x, y in zip(first, results)]
        return kept, list(map(numbered, results[len(carries) :]))

    first, given = list(operands[:-num_scan_inputs]), operands[-num_scan_inputs:]
    axes = scan_input_axes or [0] * len(given)
    sequences = [
        x.rename(**{dim(x, at): STEP}) for x, at in together("sequences and axes", given, axes)
    ]
    sequences = [matched(x, STEP, sequences[0].extents[STEP]) for x in sequences]
    last, stacks = ops.scan(cell, first, _directed(sequences, scan_input_directions), STEP)
    outputs = list(map(in_order, last))
    for y, at in zip(
        _directed(stacks, scan_output_directions), scan_output_axes or [0] * len(stacks)
    ):
        order = sorted(set(dims(y)) - {STEP})
        order.insert(position(at, len(order) + 1), STEP)
        outputs.append(y.transpose(..., *order))
    return outputs


@operator("Loop", static="count")
def loop(
    count: Size | list[Size] | None,
    condition: Tensor | None,
    *first: Tensor,
    body: Callable[[Sequence[Tensor]], list[Tensor]],
) -> list[Tensor]:
    def checked(values: Sequence[Tensor]) -> list[Tensor]:
        goes_on, *carries, number = values
        if condition is not None:
            ops.check(goes_on, "It ends before its count of rounds, which is not supported.")
        return body([number, goes_on, *carries])

    if count is None:
        raise FormatError("It has no count of rounds.")
    numbers = ops.arange("Dim0", count[0] if isinstance(count, list) else count).astype("int64")
    start = ops.constant(True) if condition is None else condition.squeeze()
    return scan(start, *first, numbers, body=checked, num_scan_inputs=1)[1:]


def _directed(sequences: list[Tensor], directions: Ints) -> list[Tensor]:
    pairs = together("sequences and directions", sequences, directions or [0] * len(sequences))
    return [ops.flip(x, STEP) if backward else x for x, backward in pairs]
