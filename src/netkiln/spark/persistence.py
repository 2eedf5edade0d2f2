"""Saving as Spark does: a folder with the parameters, and here a .nk file inside a Parquet table.

So it goes wherever Spark can write, and it holds no code.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from netkiln.errors import FormatError
from netkiln.spark.cluster import joined
from netkiln.spark.params import Columns
from netkiln.spark.task import pieces

T = TypeVar("T", bound="Saved")


class Saved(Columns, MLWritable, MLReadable[Any]):
    def write(self) -> MLWriter:
        """The writer that `save` uses, as in `write().overwrite().save(path)`."""
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """The reader that `load` uses."""
        return _Reader(cls)

    def _store(self, path: Path) -> dict[str, Any]:
        """Write the file, and give what goes with it as JSON."""
        raise NotImplementedError

    @classmethod
    def _restore(cls, path: Path, details: dict[str, Any]) -> Self:
        raise NotImplementedError


class _Writer(MLWriter):
    def __init__(self, instance: Saved) -> None:
        """What cannot be saved is refused here, before anything is overwritten."""
        super().__init__()
        self._instance = instance
        self._details, self._data = _with_file(
            lambda path: (instance._store(path), path.read_bytes())
        )

    def saveImpl(self, path: str) -> None:
        instance, spark = self._instance, self.sparkSession
        values = {x.name: value for x, value in instance._paramMap.items() if x.name != "trainer"}
        extra = {"netkiln": self._details}
        DefaultParamsWriter.saveMetadata(instance, os.fspath(path), spark, extra, values)
        table = spark.createDataFrame(pieces(self._data), "number int, piece binary")
        table.coalesce(1).write.parquet(os.path.join(path, "data"))


class _Reader(MLReader[T]):
    def __init__(self, kind: type[T]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> T:
        spark, kind = self.sparkSession, self._kind
        metadata = DefaultParamsReader.loadMetadata(path, spark)
        if metadata["class"] != (name := f"{kind.__module__}.{kind.__name__}"):
            raise FormatError(f"{os.fspath(path)!r} holds a {metadata['class']}, not a {name}.")
        data = joined(spark.read.parquet(os.path.join(path, "data")).collect())

        def restore(file: Path) -> T:
            file.write_bytes(data)
            return kind._restore(file, metadata["netkiln"])

        instance: T = _with_file(restore)
        instance._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(instance, metadata)
        return instance


def _with_file(use: Callable[[Path], Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return use(Path(folder) / "data.nk")
