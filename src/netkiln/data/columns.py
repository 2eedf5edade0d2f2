"""Picking rows out of one input, target or weight, as the user holds it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from netkiln.data.arrays import clean
from netkiln.data.feed import AnyPort
from netkiln.data.padding import Masked, Padded
from netkiln.data.ports import Port
from netkiln.data.targets import has_steps, is_ragged
from netkiln.ir.graph import Array


class Column:
    """A plain array."""

    row_bytes: float = math.inf
    """Masked rows count as endless, so that each batch is padded by itself."""

    def __init__(self, port: AnyPort, value: Any) -> None:
        array: Any = port.rows(value)
        self._port, self._values = port, array
        self.row_bytes = 8 * math.prod(array.shape[1:]) or 1

    def __len__(self) -> int:
        return len(self._values)

    def select(self, rows: slice | Array) -> Any:
        """These rows, ready for a step."""
        block: Any = self._port.converted(_picked(self._values, rows))
        return block if block.flags.carray else clean(block.copy(), self._port.label)

    @staticmethod
    def cut(block: Any, size: int) -> Iterable[Any]:
        if isinstance(block, Padded) or len(block) <= size:
            return (block,)
        whole = len(block) - len(block) % size
        batches = block[:whole].reshape(-1, size, *block.shape[1:])
        return chain(batches, [block[whole:]] if whole < len(block) else [])


class MaskedColumn(Column):
    def __init__(self, port: AnyPort, value: Masked) -> None:
        self._port, self._values, self._valid = port, value.values, value.valid
        if len(self._valid) != len(self._values) or not len(self._values):
            port.rows(value)  # which says what is wrong

    def select(self, rows: slice | Array) -> Any:
        batch = Masked(_picked(self._values, rows), self._valid[rows])
        return self._port.converted(self._port.rows(batch))


class RaggedColumn(Column):
    """A list of examples. A batch is padded to its longest, or with `fixed_room` to the set's."""

    def __init__(self, port: AnyPort, value: Any, *, fixed_room: bool) -> None:
        self._port, self._values = port, port.sequences(value)
        if fixed_room:
            self._values.keep_room()

    def select(self, rows: slice | Array) -> Any:
        port, batch = self._port, self._values[rows]
        return port.converted(batch) if isinstance(port, Port) else port.listed(batch)


def columns_of(ports: Sequence[AnyPort], values: Sequence[Any]) -> list[Column]:
    """Lists beside padded arrays are padded as far as their longest example, so that both agree."""
    ragged = [is_ragged(value, port.argument) for port, value in zip(ports, values)]
    mixed = any(has_steps(port.argument) and not listed for port, listed in zip(ports, ragged))
    return [
        RaggedColumn(port, value, fixed_room=mixed)
        if listed
        else (MaskedColumn if isinstance(value, Masked) else Column)(port, value)
        for port, value, listed in zip(ports, values, ragged)
    ]


def _picked(array: Array, rows: slice | Array) -> Array:
    if isinstance(rows, slice) or not (array.flags.c_contiguous and array.flags.aligned):
        return array[rows]
    return array.take(rows, 0)  # faster, but it would first copy any other array whole
