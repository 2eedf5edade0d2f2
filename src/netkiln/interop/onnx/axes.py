"""Names for the axes of an imported graph.

They change no result. They are what layers that are added to the model, or to a cut of it, see.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from netkiln.data.axes import BATCH
from netkiln.interop.onnx.layer import UNIT
from netkiln.interop.onnx.source import Flowing, Step
from netkiln.ir.sizes import Formula, Shape
from netkiln.module.naming import claim

SPACE = {1: ["T"], 2: ["H", "W"], 3: ["D", "H", "W"]}
CHANNELS_FIRST = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "BatchNormalization")
CHANNELS_LAST = ("MatMul", "Gemm", "RNN", "GRU", "LSTM")


def channels_first(rank: int) -> list[str | None]:
    return [None, "C", *SPACE.get(rank - 2, [None] * (rank - 2))]


def output_axes(
    step: Step, shape: Shape, operands: Sequence[Flowing], *, by_example: bool, unit_batch: bool
) -> tuple[str, ...]:
    """With `by_example` the batch is hidden from ONNX, which sees one of size 1 if `unit_batch`."""
    names: list[str | None] = [None] * len(shape)
    taken = {BATCH} if by_example else set()

    def give(index: int, name: str | None) -> None:
        if name and names[index] is None and name not in taken:
            names[index] = name
            taken.add(name)

    if unit_batch and shape[:1] == (1,):
        give(0, UNIT)
    for index, size in enumerate(shape):
        if isinstance(size, Formula) and str(size) in size.symbols:
            give(index, str(size))
    taken |= {BATCH, UNIT}
    if step.kind in CHANNELS_FIRST and len(shape) > 1:
        for index, name in enumerate(channels_first(len(shape))):
            give(index, name)
    if shape and (step.kind in CHANNELS_LAST or (len(shape) == 2 and step.kind != "Transpose")):
        give(-1, "C")
    if step.kind in ("Loop", "Scan") and len(shape) > 2:
        give(0, "T")
    for x in sorted(operands, key=lambda x: -len(x.axes)):
        for index, name in enumerate(_inherited(step, shape, x)):
            give(index, name)
    if shape and isinstance(shape[-1], int):
        give(-1, "C")
    return completed(names, taken)


def completed(names: Sequence[str | None], taken: Collection[str] = ()) -> tuple[str, ...]:
    """An axis without a name is called after its position."""
    used = {*taken, *filter(None, names)}
    return tuple(name or claim(f"A{index}", used) for index, name in enumerate(names))


def _inherited(step: Step, shape: Shape, x: Flowing) -> Sequence[str | None]:
    if step.kind == "Transpose":
        return [x.axes[at] for at in step.attributes.get("perm") or range(len(shape))[::-1]]
    if len(shape) == len(x.axes) and step.kind != "Reshape":
        return x.axes
    # Otherwise an axis lives on where its size does, in order.
    found: list[str | None] = []
    start = 0
    for size in shape:
        survives = size in x.shape[start:]
        start = x.shape.index(size, start) + 1 if survives else start
        found.append(x.axes[start - 1] if survives else None)
    return found
