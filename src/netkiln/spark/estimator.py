"""The stages of Spark ML: `Estimator` trains, and the `Model` that it gives predicts."""

from __future__ import annotations

import copy
import functools
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pyspark import ml
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, types

from netkiln import config
from netkiln.errors import FormatError, UsageError
from netkiln.files import load, save
from netkiln.graph.model import Model as Network
from netkiln.spark.cluster import Task, pickled, read_run, run, scratch_file, worker_count
from netkiln.spark.fields import Field, checked_frame, input_fields, selected, target_fields
from netkiln.spark.predictions import Prediction, heads_of, scores_of
from netkiln.spark.stage import Stage, column_name, parameter
from netkiln.support.arguments import real_number, whole_number
from netkiln.support.disk import PathLike, checked_path
from netkiln.training.history import History
from netkiln.training.parallel.settings import TIMEOUT
from netkiln.training.sources import TRAINING_BATCH_SIZE
from netkiln.training.trainer import Trainer, state_of


class Model(ml.Model, Stage):
    """Adds a column of predictions to a DataFrame: classes, if it was fitted with such a loss.

    `history` holds the scores of the fit. Made by hand, it writes the outputs as they are.

    Args:
        network: The `nk.Model`.
        featuresCol, predictionCol: The columns. None is "features" and "prediction".
    """

    __module__ = "netkiln.spark"  # which saved folders record

    def __init__(
        self,
        network: Network,
        *,
        featuresCol: str | None = None,
        predictionCol: str | None = None,
    ) -> None:
        if not isinstance(network, Network):
            raise UsageError(f"Model takes an nk.Model or nk.Sequential, but got {network!r}.")
        super().__init__()
        self.network, self.history, self._scores = network, History(), dict[str, str]()
        self.setParams(featuresCol=featuresCol, predictionCol=predictionCol)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        frame, probability = checked_frame(dataset), self._value("probabilityCol")
        added = list(filter(None, [self._value("predictionCol"), probability]))
        for index, name in enumerate(added):
            if name in (*frame.columns, *added[:index]):
                raise UsageError(
                    f"There is a column {name!r} already. Drop it, or choose another predictionCol "
                    "or probabilityCol."
                )
        fields = input_fields(self.network, frame, self._value("featuresCol"))
        heads = heads_of(self.network, self._scores, with_probabilities=bool(probability))
        prediction = Prediction(
            model=pickled(self.network),
            fields=fields,
            heads=heads,
            with_probabilities=bool(probability),
            engine=config.current().engine,
        )
        found = prediction.of([selected(frame, field) for field in fields])
        new = [found["prediction"].alias(added[0])]
        if probability:
            new.append(array_to_vector(found["probabilities"]).alias(probability))
        return frame.select("*", *new)

    def _store(self, path: Path) -> dict[str, Any]:
        save(self.network, path)
        return {"scores": self._scores, "history": self.history}

    @classmethod
    def _restore(cls, path: Path, details: dict[str, Any]) -> Self:
        model = cls(load(path))
        model._scores, model.history = details["scores"], History(details["history"])
        return model


def _trainer(what: str, value: Any) -> Trainer:
    if not isinstance(value, Trainer):
        raise UsageError(f"{what} must be an nk.Trainer(model, loss, optimizer), not {value!r}.")
    return value


def _folder(what: str, value: Any) -> str:
    path = checked_path(value)
    if "://" in os.fspath(value):
        raise UsageError(
            f"{what} must be a folder that every executor has mounted, not the address {value!r}."
        )
    return str(path.absolute())


class Estimator(ml.Estimator[Model], Stage):
    """Trains a copy of `trainer` on a DataFrame, in `numWorkers` tasks that run at once.

    The trainer itself does not change. None leaves a parameter at its default.

    Args:
        trainer, learningRate: The `nk.Trainer`, and a rate to replace its optimizer's.
        featuresCol, labelCol, weightCol: The columns to read: "features", "label" and none.
        predictionCol, probabilityCol: The columns to write: "prediction" and none.
        validationIndicatorCol: A column that is true in the rows for validation.
        numWorkers, timeout: The tasks (all slots), and the seconds to wait for one (300).
        epochs, batchSize: The passes (1), and the rows of a step over all workers (32).
        averageEvery: Take so many steps alone, then average the weights.
        checkpointDir, checkpointInterval: A shared folder to resume from, and its steps (1000).
    """

    __module__ = "netkiln.spark"  # which saved folders record

    trainer = parameter("trainer", _trainer, "the nk.Trainer, with its model, loss and optimizer")
    labelCol = parameter("labelCol", column_name, "the column of the target")
    weightCol = parameter("weightCol", column_name, "a column with the weight of each row")
    validationIndicatorCol = parameter(
        "validationIndicatorCol", column_name, "a column that is true in the rows for validation"
    )
    numWorkers = parameter("numWorkers", whole_number, "the number of tasks; unset, all slots")
    epochs = parameter("epochs", whole_number, "the number of passes over the rows")
    batchSize = parameter("batchSize", whole_number, "the rows of one step, over all workers")
    learningRate = parameter(
        "learningRate", functools.partial(real_number, least=0), "replaces the optimizer's rate"
    )
    averageEvery = parameter(
        "averageEvery", whole_number, "take so many steps alone, then average the weights"
    )
    checkpointDir = parameter(
        "checkpointDir", _folder, "a folder that all executors share, to resume from after a loss"
    )
    checkpointInterval = parameter(
        "checkpointInterval", whole_number, "the steps between checkpoints within an epoch"
    )
    timeout = parameter(
        "timeout", functools.partial(real_number, least=1), "the seconds to wait for another worker"
    )

    def __init__(
        self,
        trainer: Trainer | None = None,
        *,
        featuresCol: str | None = None,
        labelCol: str | None = None,
        predictionCol: str | None = None,
        probabilityCol: str | None = None,
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        numWorkers: int | None = None,
        epochs: int | None = None,
        batchSize: int | None = None,
        learningRate: float | None = None,
        averageEvery: int | None = None,
        checkpointDir: PathLike | None = None,
        checkpointInterval: int | None = None,
        timeout: float | None = None,
    ) -> None:
        given = dict(locals())
        super().__init__()
        self._setDefault(labelCol="label", epochs=1, batchSize=TRAINING_BATCH_SIZE)
        self._setDefault(checkpointInterval=1000, timeout=TIMEOUT)
        self.setParams(**{name: given[name] for name in given if self.hasParam(name)})

    def _fit(self, dataset: DataFrame) -> Model:
        frame, value = checked_frame(dataset), self._value
        trainer = copy.deepcopy(_trainer("trainer", value("trainer")))
        if value("learningRate") is not None:
            trainer.rate = value("learningRate")
        scores = scores_of(objective := state_of(trainer).objective)
        heads_of(trainer.model, scores, with_probabilities=bool(value("probabilityCol")))

        fields = input_fields(trainer.model, frame, value("featuresCol"))
        fields += target_fields(objective.targets, value("labelCol"))
        if weights := value("weightCol"):
            fields.append(Field((weights,), "the weights (weightCol)"))
        columns = [selected(frame, field) for field in fields]
        if indicator := value("validationIndicatorCol"):
            columns.append(selected(frame, Field((indicator,), "validationIndicatorCol")))
            if (kind := frame.schema[indicator].dataType) != types.BooleanType():
                raise UsageError(
                    f"The validationIndicatorCol {indicator!r} must be boolean, but is "
                    f"{kind.simpleString()}."
                )

        folder, name = value("checkpointDir"), f"netkiln-{secrets.token_hex(8)}.checkpoint"
        task = Task(
            trainer=pickled(trainer),
            fields=fields,
            validates=bool(indicator),
            engine=config.current().engine,
            epochs=value("epochs"),
            batch_size=value("batchSize"),
            average_every=value("averageEvery"),
            timeout=value("timeout"),
            checkpoint=folder and os.path.join(folder, name),
            checkpoint_steps=value("checkpointInterval"),
        )
        try:
            workers = worker_count(frame, value("numWorkers"))
            with scratch_file(run(task, frame, columns, workers)) as path:
                read_run(trainer, path)
        finally:
            if task.checkpoint:
                with suppress(OSError):
                    os.unlink(task.checkpoint)
        model = self._copyValues(Model(trainer.model))
        model._scores, model.history = scores, trainer.history  # noqa: SLF001
        return model

    def _store(self, path: Path) -> dict[str, Any]:
        _trainer("trainer", self._value("trainer")).save(path)
        try:
            Trainer.load(path)
        except FormatError:
            raise UsageError(
                "This estimator could not be loaded again, since its trainer has a loss or a "
                "metric of your own and a file holds no code. Its fitted model can be saved."
            ) from None
        return {}

    @classmethod
    def _restore(cls, path: Path, details: dict[str, Any]) -> Self:
        return cls(Trainer.load(path))
