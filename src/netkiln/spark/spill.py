"""A worker's rows on its local disk. The system keeps as many of them in memory as fit."""

from __future__ import annotations

import math
import os
import tempfile
from typing import Any

import numpy as np

from netkiln.ir.graph import Array
from netkiln.spark.fields import Field
from netkiln.spark.rows import Decoder, Rows
from netkiln.support.disk import explained

VALUES_AT_ONCE = 2**22
"""A batch of sparse vectors may be far larger once it is dense."""


class Spill:
    """One field. Its file has no name, so nothing is left of it even if the process is killed."""

    def __init__(self, field: Field, rank: int) -> None:
        folders = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
        folder = folders[rank % len(folders)] or tempfile.gettempdir()
        self._failure = f"Cannot keep this worker's rows in {folder!r} (spark.local.dir)"
        with explained(self._failure):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._decoder, self._sizes, self._dtype = Decoder(field), list[Array](), np.dtype("float32")
        self._rows_at_once = math.ceil(VALUES_AT_ONCE / math.prod(filter(None, field.shapes[0])))

    def add(self, column: Any) -> None:
        for start in range(0, len(column), self._rows_at_once):
            values, sizes = self._decoder(column.slice(start, self._rows_at_once))
            self._dtype = values.dtype
            if None in self._decoder.shape:
                self._sizes.append(sizes)
            with explained(self._failure):
                self._file.write(values.data)

    def examples(self) -> Array | list[Array]:
        """All rows, mapped into memory. Nothing can be added afterwards."""
        with explained(self._failure), self._file as file:
            file.flush()
            values = np.memmap(file, self._dtype, "r") if file.tell() else np.empty(0, self._dtype)
        sizes = np.concatenate(self._sizes or [np.empty((0, 0), "int64")])
        return Rows(np.asarray(values), sizes).examples(self._decoder.shape)
