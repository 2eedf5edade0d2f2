"""The barrier stage: how the driver runs it, what each task does, and where a retry starts."""

from __future__ import annotations

import json
import logging
import pickle
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from py4j.protocol import Py4JJavaError
from pyarrow import compute
from pyspark import BarrierTaskContext, TaskContext, cloudpickle
from pyspark.sql import Column, DataFrame, functions

from netkiln import config
from netkiln.checkpoint import container
from netkiln.errors import DataError, Error, UsageError, WorkerError
from netkiln.graph.network import network_of
from netkiln.spark.fields import Field, Spill, leave_categories_to_fields, numbered
from netkiln.support.disk import explained
from netkiln.training.history import History
from netkiln.training.hooks import Callback, Saver
from netkiln.training.parallel.group import (
    Group,
    Lost,
    describe_failure,
    described_failure,
    open_store,
    reach_store,
    torch_distributed,
)
from netkiln.training.parallel.settings import Joined
from netkiln.training.trainer import Trainer, state_of

RESULT = "failure string, number int, piece binary"
_RESULT = pyarrow.schema({"failure": "string", "number": "int32", "piece": "binary"})
PIECE_BYTES = 2**25


def task_settings(engine: str) -> AbstractContextManager[Any]:
    """The driver's engine, on the cores that Spark gave this task."""
    context = TaskContext.get()
    cores = max(1, int(context.cpus())) if context else 1
    return config.settings(engine=engine, threads=min(cores, config.MAX_THREADS))


def pieces(data: bytes) -> list[tuple[int, bytes]]:
    """Spark cannot hold a value of any size."""
    return list(enumerate(data[i : i + PIECE_BYTES] for i in range(0, len(data), PIECE_BYTES)))


@dataclass(frozen=True, kw_only=True)
class Task:
    """Its batches have a column for each field, then any that says which rows are for validation.

    A failure that would happen again is a result, so that Spark tries again only for a lost worker.
    """

    trainer: bytes
    fields: Sequence[Field]
    validates: bool
    engine: str
    epochs: int
    batch_size: int
    average_every: int | None
    timeout: float
    checkpoint: str | None
    checkpoint_steps: int
    held_out: float | None = None
    """A share of the rows to validate on, where no column names any."""
    callbacks: Sequence[Callback] = ()

    def __call__(self, batches: Iterator[Any]) -> Iterator[Any]:
        with task_settings(self.engine):
            results = _Worker(self, BarrierTaskContext.get()).run(batches)
        for result in results:
            yield pyarrow.RecordBatch.from_pylist([result], _RESULT)


class _Worker:
    def __init__(self, task: Task, context: BarrierTaskContext) -> None:
        self._task, self._context, self._rank = task, context, context.partitionId()
        self._hosts = [x.address.rpartition(":")[0].strip("[]") for x in context.getTaskInfos()]
        path, steps = task.checkpoint, task.checkpoint_steps
        self._recovery = Recovery(Path(path), steps) if path else None

    def run(self, batches: Iterator[Any]) -> list[dict[str, Any]]:
        try:
            own = self._prepare(batches)
        except Exception as error:
            own = self._failure(error)
            for _ in batches:  # Spark keeps a process for the next task only if it has read all
                pass
        news = list(map(json.loads, self._context.allGather(json.dumps(own))))
        if failures := [x for x in news if "failure" in x]:
            return failures[: self._rank == 0]
        group = self._join(news[0]["port"])
        try:
            self._fit(group, news[0]["epochs"])
        except Lost:
            raise
        except Exception as error:
            return [] if group.is_broken else [self._failure(error)]
        if not group.is_first:
            return []
        with scratch_file() as path:
            write_run(self._trainer, path, self._recovery.earlier if self._recovery else {})
            run = path.read_bytes()
        return [{"number": number, "piece": piece} for number, piece in pieces(run)]

    def _prepare(self, batches: Iterator[Any]) -> dict[str, Any]:
        """The first worker tells the others where its store is, and how many epochs are left."""
        torch_distributed()
        self._trainer: Trainer = pickle.loads(self._task.trainer)
        leave_categories_to_fields(self._trainer.model)
        self._data = self._load(batches)
        if self._rank:
            return {}
        last = self._trainer.epochs + self._task.epochs
        if self._recovery:
            self._recovery.resume(self._trainer)
        self._store = open_store(self._hosts[0], self._task.timeout)
        return {"port": self._store.port, "epochs": last - self._trainer.epochs}

    def _join(self, port: int) -> Group:
        hosts, rank, timeout = self._hosts, self._rank, self._task.timeout
        store = reach_store(hosts[0], port, timeout) if rank else self._store
        return Group(store, rank, len(hosts), timeout, hosts[rank])

    def _fit(self, group: Group, epochs: int) -> None:
        task, ((x, y, weights), *validation) = self._task, self._data
        if weights is not None:  # as everywhere in Spark ML, their scale does not matter
            sums = group.values([float(np.sum(weights, dtype="float64")), len(weights)])
            total, count = np.sum(sums, 0)
            weights = np.multiply(weights, count / total) if 0 < total < np.inf else weights
        self._trainer.fit(
            x,
            y,
            sample_weight=weights,
            epochs=epochs,
            batch_size=task.batch_size,
            validation=validation[0] if validation else task.held_out,
            callbacks=[*task.callbacks, *([self._recovery] if self._recovery else [])],
            parallel=Joined(group=group, sharded=True, average_every=task.average_every),
            progress=False,
        )

    def _load(self, batches: Iterator[Any]) -> list[tuple[Any, ...]]:
        """(x, y, sample_weight) for training and then, if there is any, for validation."""
        fields, count = self._task.fields, 1 + self._task.validates
        sets = [[Spill(field, self._rank) for field in fields] for _ in range(count)]
        for batch in batches:
            for spills, part in zip(sets, self._split(batch)):
                for spill, column in zip(spills, part.columns):
                    spill.add(column)
        state, data = state_of(self._trainer), []
        sides = network_of(state.model).ports, state.objective.targets
        for spills in sets:
            arrays = (spill.examples() for spill in spills)
            x, y = ({port.name: next(arrays) for port in ports} for ports in sides)
            data.append((x, y, next(arrays, None)))
        return data

    def _split(self, batch: Any) -> list[Any]:
        if not self._task.validates:
            return [batch]
        if (held_out := batch.columns[-1]).null_count:
            raise DataError("The validationIndicatorCol holds a null. Make it true or false.")
        return [batch.filter(compute.invert(held_out)), batch.filter(held_out)]

    def _failure(self, error: Exception) -> dict[str, Any]:
        if not isinstance(error, Error):  # its traceback goes to the executor's log
            logging.getLogger("netkiln").error("Worker %d failed.", self._rank, exc_info=error)
        return {"failure": describe_failure(error, self._rank, len(self._hosts))}


def write_run(trainer: Trainer, path: Path, earlier: Mapping[str, list[float]]) -> None:
    """A .nk container of the state, and of the scores since the first attempt.

    Unlike `Trainer.save` it leaves out the build, which so may hold the user's own code.
    """
    scores = {name: np.array(earlier.get(name, []) + x) for name, x in trainer.history.items()}
    history = container.Part(list(scores), scores)
    container.write(path, {"state": state_of(trainer).export(), "history": history})


def read_run(trainer: Trainer, path: Path) -> None:
    parts = container.read(path)
    state_of(trainer).restore(*parts["state"])
    names, scores = parts["history"]
    trainer.history = History({name: scores[name].tolist() for name in names})


@contextmanager
def scratch_file(data: bytes = b"") -> Iterator[Path]:
    """Spark carries bytes, but containers are read from files and written to them."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "data.nk").write_bytes(data)
        yield path


@dataclass(frozen=True)
class Recovery(Saver):
    """Writes, after every `steps` steps and every epoch, what a retried stage goes on from."""

    path: Path
    steps: int
    earlier: History = field(default_factory=History)

    def resume(self, trainer: Trainer) -> None:
        if self.path.exists():
            read_run(trainer, self.path)
            self.earlier.update(trainer.history)

    def on_fit_begin(self, trainer: Trainer) -> None:
        with explained(f"Cannot make the checkpointDir {str(self.path.parent)!r}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        if state_of(trainer).has_passed(self.steps):
            self.on_epoch_end(trainer, {})

    def on_epoch_end(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        write_run(trainer, self.path, self.earlier)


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
    epoch, must mean the same batches every time. The hash alone ignores where a null stands.
    """

    def function(batches: Any) -> Any:
        return task(batches)

    dealt = frame.select(*numbered(columns)).repartition(workers)
    ordered = dealt.sortWithinPartitions(functions.xxhash64(*dealt.columns), *dealt.columns)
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
