"""What the estimator and its model share: parameters and saving in the manner of Spark ML.

A saved stage is a folder with the parameters, and a .nk file inside a Parquet table. So it goes
wherever Spark can write, and it holds no code.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from pyspark.errors import PySparkRuntimeError
from pyspark.ml.param import Param, Params
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import SparkSession

from netkiln.errors import FormatError, UsageError
from netkiln.spark.cluster import joined, pieces, scratch_file
from netkiln.spark.fields import refuse_connect
from netkiln.support.arguments import look_up

T = TypeVar("T", bound="Stage")


def parameter(name: str, check: Callable[[str, Any], Any], doc: str) -> Param[Any]:
    """`check` takes the name and a value, and gives the value. It never sees None."""
    return Param(Params._dummy(), name, doc, functools.partial(_checked, check, name))  # noqa: SLF001


def _checked(check: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    return None if value is None else check(name, value)


def column_name(what: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{what} must be the name of a column, but is {value!r}.")
    return value


class Stage(Params, MLWritable, MLReadable[Any]):
    """What an estimator shares with its model. Each parameter has its getX and setX."""

    featuresCol = parameter("featuresCol", column_name, "the column of the model's input")
    predictionCol = parameter("predictionCol", column_name, "the column to write predictions to")
    probabilityCol = parameter(
        "probabilityCol", column_name, "a column to write the classes' probabilities to"
    )

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in (name for name in dir(cls) if isinstance(getattr(cls, name, None), Param)):
            for verb, method in (("get", Stage._value), ("set", Stage._assigned)):
                setattr(
                    cls, verb + name[0].upper() + name[1:], functools.partialmethod(method, name)
                )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(featuresCol="features", predictionCol="prediction")

    def setParams(self, **values: Any) -> Self:
        """Set parameters by name, as `values`. None puts one back to its default."""
        known = {param.name: param for param in self.params}
        for name, value in values.items():
            if value is None:
                self.clear(look_up("parameter", name, known))
            else:
                self._set(**{look_up("parameter", name, known).name: value})
        return self

    def _assigned(self, name: str, value: Any) -> Self:
        return self.setParams(**{name: value})

    def _value(self, name: str) -> Any:
        param = self.getParam(name)
        value = self._paramMap.get(param)
        return self._defaultParamMap.get(param) if value is None else value

    def write(self) -> MLWriter:
        """The writer that `save` uses, as in `write().overwrite().save(path)`."""
        refuse_connect(_session())
        with scratch_file() as path:  # what cannot be saved fails before anything is overwritten
            details, data = self._store(path), path.read_bytes()
        values = {x.name: value for x, value in self._paramMap.items() if x.name != "trainer"}
        return _Writer(self, values, details, data)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """The reader that `load` uses."""
        refuse_connect(_session())
        return _Reader(cls, cls._restore)

    def _store(self, path: Path) -> dict[str, Any]:
        """Write the file, and give what goes with it as JSON."""
        raise NotImplementedError

    @classmethod
    def _restore(cls, path: Path, details: dict[str, Any]) -> Self:
        raise NotImplementedError


def _session() -> object:
    with suppress(PySparkRuntimeError):  # there is none yet
        return SparkSession.active()
    return None


class _Writer(MLWriter):
    def __init__(self, stage: Stage, values: dict[str, Any], details: Any, data: bytes) -> None:
        super().__init__()
        self._stage, self._values, self._details, self._data = stage, values, details, data

    def saveImpl(self, path: str) -> None:
        spark, extra = self.sparkSession, {"netkiln": self._details}
        DefaultParamsWriter.saveMetadata(self._stage, os.fspath(path), self.sc, extra, self._values)
        table = spark.createDataFrame(pieces(self._data), "number int, piece binary")
        table.coalesce(1).write.parquet(os.path.join(path, "data"))


class _Reader(MLReader[T]):
    def __init__(self, kind: type[T], restore: Callable[[Path, dict[str, Any]], T]) -> None:
        super().__init__()
        self._kind, self._restore = kind, restore

    def load(self, path: str) -> T:
        spark, kind = self.sparkSession, self._kind
        metadata = DefaultParamsReader.loadMetadata(os.fspath(path), self.sc)
        if metadata["class"] != (name := f"{kind.__module__}.{kind.__name__}"):
            raise FormatError(f"{os.fspath(path)!r} holds a {metadata['class']}, not a {name}.")
        with scratch_file(joined(spark.read.parquet(os.path.join(path, "data")).collect())) as file:
            stage = self._restore(file, metadata["netkiln"])
        stage._resetUid(metadata["uid"])  # noqa: SLF001
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage
