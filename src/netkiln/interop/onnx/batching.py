"""The inputs of an imported ONNX model, its batch, and the names of its axes.

The names change no result. They are what layers that are added to the model, or to a cut, see.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence

from netkiln.data.axes import BATCH
from netkiln.errors import FormatError, UsageError
from netkiln.graph.causality import mixed_sizes
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.interop.importing import Inputs, Sizes, by_name, sizes_of
from netkiln.interop.onnx.layer import UNIT
from netkiln.interop.onnx.source import Flowing, GraphDef, InputDef, NodeDef
from netkiln.ir import primitives as p
from netkiln.ir.along import AlongAxis
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import ordered
from netkiln.ir.sizes import Formula, Shape, substitute, symbol, symbols_of
from netkiln.module.composite import claim
from netkiln.support.trees import members
from netkiln.tensor.core import placeholder
from netkiln.tensor.trace import tracing

SPACE = {1: ["T"], 2: ["H", "W"], 3: ["D", "H", "W"]}
CHANNELS_FIRST = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "BatchNormalization")
CHANNELS_LAST = ("MatMul", "Gemm", "RNN", "GRU", "LSTM")


def channels_first(rank: int) -> list[str | None]:
    return [None, "C", *SPACE.get(rank - 2, [None] * (rank - 2))]


def output_axes(
    step: NodeDef, shape: Shape, operands: Sequence[Flowing], *, by_example: bool, unit_batch: bool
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


def _inherited(step: NodeDef, shape: Shape, x: Flowing) -> Sequence[str | None]:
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


class Batching(enum.Enum):
    AXIS = "An axis of the file is the batch, and may have any size."
    UNIT = "The file's batch is fixed at one, and the graph repeats for each example."
    NONE = "The file has no batch: its arrays are one example, for which the graph repeats."


def described(graph: GraphDef, given: Inputs) -> tuple[GraphDef, dict[str, tuple[str, ...]]]:
    """The graph with the sizes that a user gives its inputs, and the names of their axes."""
    chosen = {k: sizes_of(x) for k, x in by_name(given, [x.name for x in graph.inputs]).items()}
    if len({BATCH in sizes for sizes in chosen.values()}) > 1:
        raise UsageError(f"Either every input has the batch axis {BATCH}, or none has.")
    fixed: dict[int | str, int] = {}
    inputs = [_sized(x, chosen[x.name], fixed) if x.name in chosen else x for x in graph.inputs]
    # A size that has one name in the file is fixed for all inputs.
    inputs = [x._replace(sizes=x.sizes and [fixed.get(n, n) for n in x.sizes]) for x in inputs]
    return graph._replace(inputs=inputs), {name: tuple(sizes) for name, sizes in chosen.items()}


def _sized(x: InputDef, given: Sizes, fixed: dict[int | str, int]) -> InputDef:
    own = [""] * len(given) if x.sizes is None else x.sizes
    pairs = list(zip(own, given.values()))
    if len(own) != len(given) or any(isinstance(a, int) and b not in (None, a) for a, b in pairs):
        axes = ", ".join(f"{axis}={size}" if size else axis for axis, size in given.items())
        raise UsageError(
            f"The input {x.name!r} has the shape {own}, which the axes ({axes}) do not fit. Name "
            "each axis, in the file's order."
        )
    fixed |= {name: size for name, size in pairs if name and size}
    return x._replace(sizes=[size or name for name, size in pairs])


def batch_size(x: InputDef, names: Mapping[str, tuple[str, ...]]) -> int | None:
    """The size of the axis that would be the batch: None if it varies, and 0 if there is none."""
    sizes = x.sizes or []
    if x.name in names:
        at = names[x.name].index(BATCH) if BATCH in names[x.name] else None
    else:
        is_batch = [str(size).lower().startswith(("batch", "n_batch")) for size in sizes]
        at = 0 if sizes and (is_batch[0] or not any(is_batch)) else None
    return 0 if at is None else size if isinstance(size := sizes[at], int) else None


def candidates(graph: GraphDef, names: Mapping[str, tuple[str, ...]]) -> list[Batching]:
    """The ways to try, best first."""
    sizes = {x.name: batch_size(x, names) for x in graph.inputs}
    insists = any(BATCH in axes for axes in names.values())
    firsts = {x.sizes[0] for x in graph.inputs if x.sizes and isinstance(x.sizes[0], str)} - {""}
    # As with (steps, rows, ...) and (rows,): one input's first axis is another's later one.
    disagree = (
        not insists
        and len(firsts) > 1
        and any(size in firsts for x in graph.inputs for size in (x.sizes or [])[1:])
    )
    if len(set(sizes.values())) == 1 and 0 not in sizes.values() and not disagree:
        best = Batching.UNIT if 1 in sizes.values() else Batching.AXIS
        return [best] if insists else [best, Batching.NONE]
    if insists:
        found = ", ".join(f"{name!r} has {_described(size)}" for name, size in sizes.items())
        raise UsageError(f"All inputs need the same batch axis {BATCH}, but {found}.")
    return [Batching.NONE]


def _described(size: int | None) -> str:
    return "a variable one" if size is None else f"one of size {size}" if size else "none"


def make_inputs(
    graph: GraphDef, names: Mapping[str, tuple[str, ...]], batching: Batching
) -> dict[str, Flowing]:
    """Variable sizes that have one name in the file get one axis name, and so are equal."""
    variable = {
        size: axis
        for x in graph.inputs
        for size, axis in zip(x.sizes or (), names.get(x.name, ()))
        if isinstance(size, str) and size and axis != BATCH
    }
    taken, found = {BATCH, *variable.values()}, {}
    for x in graph.inputs:
        if not isinstance(x.dtype, str):
            continue
        if x.sizes is None:
            raise FormatError(
                f'The input {x.name!r} has no shape. Name its axes: inputs={{{x.name!r}: "N C"}}.'
            )
        sizes = x.sizes
        axes = list(names.get(x.name) or _default_axes(graph, x, batching))
        for at, size in enumerate(sizes):
            if x.name not in names and isinstance(size, str) and axes[at] != BATCH:
                known = variable.get(size)
                is_new = known is None or known in axes[:at]
                axes[at] = known if known and not is_new else claim(axes[at], taken)
                variable.setdefault(size or f"{x.name} {at}", axes[at])
            elif axes[at] in axes[:at]:  # a variable size brought this name from another input
                axes[at] = claim(axes[at], {*taken, *axes})
        own = {a: s if isinstance(s, int) else None for a, s in zip(axes, sizes) if a != BATCH}
        shape = tuple(own.get(axis) or symbol(axis) for axis in axes)
        if batching is Batching.UNIT:
            shape = tuple(1 if axis == BATCH else size for axis, size in zip(axes, shape))
            axes = [UNIT if axis == BATCH else axis for axis in axes]
        found[x.name] = Flowing(Input(dtype=x.dtype, name=x.name, **own), tuple(axes), shape)  # type: ignore[arg-type]
    return found


def _default_axes(graph: GraphDef, x: InputDef, batching: Batching) -> tuple[str, ...]:
    sizes = x.sizes or []
    names: list[str | None] = [None] * len(sizes)
    if batching is Batching.NONE:
        return completed(names)
    if any(step.kind in CHANNELS_FIRST and step.inputs[:1] == [x.name] for step in graph.steps):
        names = channels_first(len(sizes))[: len(sizes)]
    elif len(sizes) == 2:
        names[1] = "C" if x.dtype in FLOATS and isinstance(sizes[1], int) else "T"
    elif len(sizes) == 3:
        names[1:] = "T", "C"
    return completed([BATCH, *names[1:]])


def is_no_batch(model: Model, size: int | None) -> bool:
    """Whether it sums or loops along N, as a time-major model does, or refuses the file's size."""
    with tracing() as trace:
        outputs = network_of(model).infer(
            *(placeholder(port.type) for port in network_of(model).ports)
        )
    slacks = (substitute(x.slack, {BATCH: size}) for x in trace.requirements if size)
    if any(isinstance(slack, int) and slack < 0 for slack in slacks):
        return True
    nodes = ordered(y.node for y in members(outputs))
    sums_and_loops = (
        x for x in nodes if isinstance(x.op, p.Reduce | p.Contract | p.Scan | AlongAxis)
    )
    return any(BATCH in symbols_of(*mixed_sizes(node)) for node in sums_and_loops)
