"""Several batches of a table in one piece, which native code runs through without Python."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from netkiln.data.batches import Table
from netkiln.data.feed import Batch
from netkiln.data.padding import Padded

SECONDS = 0.05
"""How long a block should keep its taker busy, who meanwhile hears neither `stop` nor Ctrl-C."""
MAX_BYTES = 2**19
"""The rows must still be in the cache when their turn comes."""


class Block(list[Any]):
    """A batch that stands for `length` batches of equal size, one after the other."""

    def __init__(self, arrays: Batch, length: int) -> None:
        super().__init__(arrays)
        self.length = length

    def batches(self) -> Iterable[Batch]:
        return zip(*(x.reshape(self.length, -1, *x.shape[1:]) for x in self))


class Pace:
    """Cuts the epochs of one table into blocks, whose length follows the time that they take."""

    def __init__(self, table: Table) -> None:
        self._table, self._length, self._longest = table, 1, 0

    def blocks(self, epoch: int, done: int) -> Iterator[Batch]:
        """The batches of an epoch but for the first `done`: singly if they are large or masked."""
        table, size = self._table, self._table.batch_size
        order, whole, end = table.order(epoch), table.count // size, table.length
        while done < end:
            length, began = max(min(self._length, whole - done), 1), perf_counter()
            rows = slice(done * size, (done + length) * size)
            batch = table.take(rows if order is None else order[rows])
            if not self._longest:
                is_masked = any(isinstance(x, Padded) for x in batch)
                self._longest = 1 if is_masked else MAX_BYTES // sum(x.nbytes for x in batch) + 1
            yield Block(batch, length) if length > 1 else batch
            done += length
            fitting = SECONDS * length / max(perf_counter() - began, 1e-6)
            self._length = min(int(fitting), self._longest)
