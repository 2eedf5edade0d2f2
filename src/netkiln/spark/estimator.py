"""`Estimator`: the stage of Spark ML that trains."""

from __future__ import annotations

import copy
import functools
import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pyspark import ml
from pyspark.sql import Column, DataFrame, types

from netkiln import config
from netkiln.data.tables import distinct
from netkiln.errors import FormatError, UsageError
from netkiln.graph.model import Sequential
from netkiln.spark import tables
from netkiln.spark.cluster import Task, pickled, read_run, run, scratch_file, worker_count
from netkiln.spark.fields import (
    Field,
    cells,
    checked_frame,
    input_fields,
    selected,
    target_fields,
    typed_column,
)
from netkiln.spark.model import Model
from netkiln.spark.predictions import heads_of, scores_of
from netkiln.spark.stage import Stage, column_name, parameter
from netkiln.support.arguments import listing, real_number, whole_number
from netkiln.support.disk import PathLike, checked_path
from netkiln.training.parallel.settings import TIMEOUT
from netkiln.training.sources import TRAINING_BATCH_SIZE
from netkiln.training.trainer import Trainer, state_of

_NAMES = types.StringType, types.BooleanType
"""Labels of these types can only be classes."""


def _trainer(what: str, value: Any) -> Trainer:
    if not isinstance(value, Trainer):
        raise UsageError(f"{what} must be an nk.Trainer(model, loss, optimizer), not {value!r}.")
    return value


def _each(check: Callable[[str, Any], Any], what: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise UsageError(f"{what} must be a list, but is {values!r}.")
    return [check(f"Each of {what}", x) for x in values]


def _columns(what: str, value: Any) -> list[str]:
    return list(distinct(what, _each(column_name, what, value)))


def _kinds(what: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise UsageError(f'{what} must be a dict, as {{"zip": "category"}}, but is {value!r}.')
    return dict(value)


def _loss(what: str, value: Any) -> str:
    if value not in tables.LOSSES:
        raise UsageError(
            f"{what} is one of {listing(tables.LOSSES)}, not {value!r}. A trainer takes any."
        )
    return str(value)


def _folder(what: str, value: Any) -> str:
    path = checked_path(value)
    if "://" in os.fspath(value):
        raise UsageError(
            f"{what} must be a folder that every executor has mounted, not the address {value!r}."
        )
    return str(path.absolute())


class Estimator(ml.Estimator[Model], Stage):
    """Trains a copy of `trainer` on a DataFrame, in `numWorkers` tasks that run at once.

    The trainer itself does not change. With `featuresCols` in its place, it builds a network for
    these raw columns, and stops early unless `epochs` is set. None leaves a default.

    Args:
        trainer, learningRate: The `nk.Trainer`, and a rate to replace its optimizer's.
        featuresCols, kinds: The raw columns, and what some of them are, as for `nk.TableEncoder`.
        layers, seed: The widths of that network's hidden layers ([128]), and its seed (0).
        loss: Its loss: "cross_entropy", as for strings and bools, or "mse", "mae" or "huber".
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
    featuresCols = parameter("featuresCols", _columns, "raw columns, to build a network for")
    kinds = parameter("kinds", _kinds, "what some of the featuresCols are")
    layers = parameter(
        "layers", functools.partial(_each, whole_number), "the widths of its hidden layers"
    )
    loss = parameter("loss", _loss, "its loss; unset, cross_entropy for strings and bools")
    seed = parameter("seed", functools.partial(whole_number, least=0), "its seed")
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
        featuresCols: list[str] | None = None,
        kinds: Mapping[str, str] | None = None,
        layers: list[int] | None = None,
        loss: str | None = None,
        seed: int | None = None,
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
        self._setDefault(checkpointInterval=1000, timeout=TIMEOUT, layers=[128], seed=0)
        self.setParams(**{name: given[name] for name in given if self.hasParam(name)})

    def _fit(self, dataset: DataFrame) -> Model:
        frame, value = checked_frame(dataset), self._value
        if value("featuresCols"):
            return self._fit_table(frame)
        if unused := [x for x in ("kinds", "layers", "loss", "seed") if self.isSet(x)]:
            raise UsageError(
                f"{listing(unused)} only goes with featuresCols. A trainer brings its own."
            )
        if value("trainer") is None:
            raise UsageError(
                "trainer must be an nk.Trainer(model, loss, optimizer), unless featuresCols lists "
                "raw columns to build one for."
            )
        return self._trained(copy.deepcopy(value("trainer")), frame)

    def _fit_table(self, frame: DataFrame) -> Model:
        value = self._value
        label, loss, features = value("labelCol"), value("loss"), value("featuresCols")
        if value("trainer") is not None:
            raise UsageError(
                "Give a trainer or featuresCols, not both. For raw columns, build a trainer's "
                "model on netkiln.spark.table_encoder(frame)."
            )
        if label in features:
            raise UsageError(f"The labelCol {label!r} is among the featuresCols. Leave it out.")
        if not loss and not isinstance(kind := self._label_type(frame), _NAMES):
            raise UsageError(
                f"The labelCol {label!r} is {kind.simpleString()}. Set loss to "
                '"cross_entropy" if it holds classes, or to "mse" to predict a number.'
            )
        training, loss = self._training_rows(frame), loss or tables.CLASSIFYING
        raw = training.select(*(cells(frame, x, "featuresCols").alias(x) for x in features))
        encoder, rows = tables.table_encoder(raw, kinds=value("kinds")), training.count()
        scale = None if loss == tables.CLASSIFYING else tables.Scale.of(training, label)
        target = scale or tables.classes_in(frame, label)
        trainer = tables.trainer_for(encoder, value("layers"), target, loss, rows, value("seed"))
        course = {}
        if not self.isSet("epochs"):
            has_validation = bool(value("validationIndicatorCol"))
            course = tables.until_it_stalls(rows, value("batchSize"), has_validation)
        model = self._trained(trainer, frame, scale, **course)
        if scale:
            model.network = Sequential(model.network, scale.undoing(), dtype=scale.dtype)
        return model

    def _trained(
        self, trainer: Trainer, frame: DataFrame, scale: tables.Scale | None = None, **course: Any
    ) -> Model:
        """`course` has further fields of the task."""
        value = self._value
        if value("learningRate") is not None:
            trainer.rate = value("learningRate")
        scores = scores_of(objective := state_of(trainer).objective)
        heads = heads_of(trainer.model, scores, with_probabilities=bool(value("probabilityCol")))
        fields = input_fields(trainer.model, frame, value("featuresCol"))
        classes = self._classes(trainer, frame) if heads[0].picks_one and not heads[1:] else ()
        fields += target_fields(objective.targets, value("labelCol"), classes)
        columns = [selected(frame, field) for field in fields]
        if scale:
            columns[-1] = scale.applied(columns[-1])
        if weights := self._weights():
            fields.append(weights)
            columns.append(selected(frame, weights))
        if (indicator := self._indicator(frame)) is not None:
            columns.append(indicator)

        folder, name = value("checkpointDir"), f"netkiln-{secrets.token_hex(8)}.checkpoint"
        task = Task(
            trainer=pickled(trainer),
            fields=fields,
            validates=indicator is not None,
            engine=config.current().engine,
            batch_size=value("batchSize"),
            average_every=value("averageEvery"),
            timeout=value("timeout"),
            checkpoint=folder and os.path.join(folder, name),
            checkpoint_steps=value("checkpointInterval"),
            **{"epochs": value("epochs")} | course,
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

    def _classes(self, trainer: Trainer, frame: DataFrame) -> tuple[Any, ...]:
        """The labels that the labelCol holds, or none if it holds the targets themselves."""
        model, kind = trainer.model, self._label_type(frame)
        if isinstance(kind, types.StringType) and not model.classes:
            model.classes = tables.classes_in(frame, self._value("labelCol"))
        classes = model.classes or ()
        are_texts = any(isinstance(x, str) for x in classes)
        is_label = isinstance(kind, _NAMES) or (
            isinstance(kind, types.NumericType) and not are_texts
        )
        return classes if is_label else ()

    def _label_type(self, frame: DataFrame) -> types.DataType:
        return typed_column(frame, self._value("labelCol"), "the target (labelCol)")[1]

    def _weights(self) -> Field | None:
        name = self._value("weightCol")
        return Field((name,), "the weights (weightCol)") if name else None

    def _indicator(self, frame: DataFrame) -> Column | None:
        if not (name := self._value("validationIndicatorCol")):
            return None
        column, kind = typed_column(frame, name, "validationIndicatorCol")
        if kind != types.BooleanType():
            raise UsageError(
                f"The validationIndicatorCol {name!r} must be boolean, but is "
                f"{kind.simpleString()}."
            )
        return column

    def _training_rows(self, frame: DataFrame) -> DataFrame:
        """Those that are neither for validation nor without weight."""
        weights, indicator = self._weights(), self._indicator(frame)
        rows = frame if indicator is None else frame.filter(~indicator)
        return rows.filter(selected(frame, weights).cast("double") != 0) if weights else rows

    def _store(self, path: Path) -> dict[str, Any]:
        if (trainer := self._value("trainer")) is None:
            return {"has_trainer": False}
        trainer.save(path)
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
        return cls(Trainer.load(path) if details.get("has_trainer", True) else None)
