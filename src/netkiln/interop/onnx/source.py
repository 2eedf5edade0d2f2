"""An ONNX graph as plain values, and what its tensors are while it is imported."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from netkiln.errors import FormatError
from netkiln.ir.dtypes import DTYPE_TABLE, DTYPES
from netkiln.ir.graph import Array
from netkiln.ir.sizes import Shape
from netkiln.module.layer import Node

_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 "
    "uint64 complex64 complex128 bfloat16"
)
_WIDENED = {"float16": "float32", "bfloat16": "float32"}


def dtype_of(code: int) -> str:
    """The dtype in which values of this type are computed."""
    names = dict(enumerate(_NAMES.split())) | {x.onnx: name for name, x in DTYPE_TABLE.items()}
    if (name := names.get(code, f"number {code}")) not in (*DTYPES, *_WIDENED):
        raise FormatError(f"The element type {name} is not supported.")
    return _WIDENED.get(name, name)


PRODUCER, WEIGHT_MARK = "netkiln", "trainable"
"""Our own files have the mark as the doc string of each initializer that is a weight."""
TABLES = "netkiln.inputs"
"""The metadata in which they say, as JSON, how each input reads a table."""
CLASSES = "netkiln.classes"
"""That with the list of their class labels."""


class Unreadable(NamedTuple):
    """Stands for a value that is not supported. It is an error only if the outputs need it."""

    reason: str


class InputDef(NamedTuple):
    """An input. A variable size is a name, which may be empty."""

    name: str
    dtype: str | Unreadable
    sizes: list[int | str] | None
    columns: tuple[Any, ...] = ()


class NodeDef(NamedTuple):
    """A node of the file. An input or output that is left out has an empty name."""

    name: str
    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    def reads(self) -> Iterator[str]:
        """The tensors that it or its subgraphs use."""
        yield from filter(None, self.inputs)
        for graph in self.attributes.values():
            if isinstance(graph, GraphDef):
                yield from graph.outputs
                yield from (name for step in graph.steps for name in step.reads())


class GraphDef(NamedTuple):
    inputs: list[InputDef]
    initializers: dict[str, Array | Unreadable]
    steps: list[NodeDef]
    outputs: list[str]
    weights: frozenset[str] | None = None
    """The initializers that are trained, if the file tells."""

    def needed_steps(self) -> list[NodeDef]:
        """The steps that the outputs depend on, without the outputs that nothing reads."""
        needed, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                kept.append(step._replace(outputs=[x if x in needed else "" for x in step.outputs]))
                needed.update(step.reads())
        return kept[::-1]


class Origin(enum.Enum):
    CONSTANT = "It is never trained."
    STORED = "It comes from an initializer, and its use tells whether it is a weight."
    WEIGHT = "The file says that it is a weight."


class Known(NamedTuple):
    """A tensor whose value is known at import."""

    array: Array
    origin: Origin = Origin.CONSTANT

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> str:
        return "int64" if self.array.dtype == object else str(self.array.dtype.name)


class Flowing(NamedTuple):
    """A tensor that a layer gives, with its axes and sizes in ONNX's order.

    `is_inner` says that it comes after a weight or a reduction, and so after any preprocessing.
    """

    node: Node
    axes: tuple[str, ...]
    shape: Shape
    is_inner: bool = False

    @property
    def dtype(self) -> str:
        return self.node.type.dtype


Value: TypeAlias = Known | Flowing
