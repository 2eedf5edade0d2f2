"""Running the barrier stage, from the driver."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark import cloudpickle
from pyspark.sql import Column, DataFrame, functions

from netkiln.errors import DataError, UsageError, WorkerError
from netkiln.spark.fields import numbered
from netkiln.spark.task import RESULT, Task
from netkiln.training.parallel.group import described_failure

SECONDS_FOR_EXECUTORS = 30
_JAVA_FRAME = re.compile(r"\s+(at \S+\(.*\)|\.\.\. \d+ more)$", re.MULTILINE)


def pickled(value: object) -> bytes:
    """Classes and functions of the user's program travel by value."""
    try:
        return bytes(cloudpickle.dumps(value))  # type: ignore[no-untyped-call]
    except Exception as error:
        raise UsageError(
            f"The {type(value).__name__} cannot be sent to the executors: {error}. Look for a "
            "layer, loss or plugin of yours that refers to the SparkSession, a file or a lock."
        ) from error


def worker_count(frame: DataFrame, wanted: int | None) -> int:
    """Spark itself would wait ten minutes for slots that are not there."""
    context: Any = frame.sparkSession.sparkContext._jsc.sc()  # noqa: SLF001
    if not context.isLocal() and context.conf().getBoolean(
        "spark.dynamicAllocation.enabled", False
    ):
        raise UsageError(
            "Spark cannot run all workers at once under dynamic allocation. Set "
            "spark.dynamicAllocation.enabled to false."
        )
    patience = 0 if context.isLocal() else SECONDS_FOR_EXECUTORS
    profile = context.resourceProfileManager().defaultResourceProfile()
    deadline = time.monotonic() + patience
    while (slots := int(context.maxNumConcurrentTasks(profile))) < (wanted or 1):
        if time.monotonic() >= deadline:
            raise UsageError(
                f"All {wanted or 1} workers must run at once, but the cluster has {slots} task "
                f"slots{f' after {patience} seconds' if patience else ''}. Lower numWorkers or "
                "spark.task.cpus, or add executors."
            )
        time.sleep(0.2)
    return wanted or slots


def run(task: Task, frame: DataFrame, columns: Sequence[Column], workers: int) -> bytes:
    """The first worker's result. Rows are dealt out in turn, which evens out the partitions.

    They arrive in any order, so each worker sorts its own: a seed, and a checkpoint within an
    epoch, must mean the same batches every time.
    """

    def function(batches: Any) -> Any:
        return task(batches)

    dealt = frame.select(*numbered(columns)).repartition(workers)
    ordered = dealt.sortWithinPartitions(functions.xxhash64(*dealt.columns))
    stage = ordered.mapInArrow(function, RESULT, barrier=True)
    try:
        results = stage.repartition(1).collect()  # Spark never retries a barrier that comes last
    except Exception as error:
        if "barrier task" not in (cause := _cause(error)):
            raise
        raise WorkerError(f"Spark has given up on the workers. {cause}") from None
    if not results:  # Spark starts no task for a frame that it knows to be empty
        raise DataError("There is nothing to train on: the DataFrame has no rows.")
    for result in results:
        if result.failure:
            raise described_failure(result.failure)
    return joined(results)


def joined(rows: Sequence[Any]) -> bytes:
    return b"".join(row.piece for row in sorted(rows, key=lambda row: row.number))


def _cause(error: Exception) -> str:
    text = str(error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else error)
    return _JAVA_FRAME.sub("", text).strip()
