"""What is learned from a raw DataFrame before training: its encoder, its classes and a network."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow
from pyspark.sql import Column, DataFrame, functions, types

from netkiln import optim
from netkiln.errors import DataError, UsageError
from netkiln.graph.encoder import TableEncoder
from netkiln.graph.model import Sequential
from netkiln.layers.dense import Dense
from netkiln.layers.values import Standardize
from netkiln.spark.fields import Field, cells, checked_frame, selected
from netkiln.training.callbacks import EarlyStopping
from netkiln.training.trainer import Trainer

SAMPLE_BYTES = 2**27
"""Of a larger table, the encoder sees a random sample of this size."""
MOST_CLASSES = 10_000
CLASSIFYING = "cross_entropy"
LOSSES = CLASSIFYING, "mse", "mae", "huber"
RATE, MOST_EPOCHS = 3e-3, 500
PATIENCE, PATIENT_STEPS = 10, 20_000
"""Training ends after so many epochs without a gain or, if that is sooner, so many steps."""
HOLD_OUT_FROM, HELD_OUT = 400, 0.1


def table_encoder(frame: DataFrame, *, kinds: Mapping[str, str] | None = None) -> TableEncoder:
    """The `nk.TableEncoder` of a Spark DataFrame, to build a model of your own on.

    It learns on the driver, from all rows or from a random sample of 128 MiB.

    Args:
        frame: The training rows, with their features alone.
        kinds: What some columns are, as for `nk.TableEncoder`.
    """
    frame = checked_frame(frame)
    columns = [cells(frame, name, "the encoder").alias(name) for name in frame.columns]
    texts = (x for x, kind in zip(columns, frame.schema) if kind.dataType == types.StringType())
    size = functions.octet_length(functions.concat_ws("", *texts)) + 8 * len(columns)
    (total,) = frame.agg(functions.sum(size)).collect()[0]
    if not total:
        raise DataError("There is nothing to train on: the DataFrame has no rows for it.")
    sample = frame.select(*columns).sample(fraction=min(1.0, SAMPLE_BYTES / total), seed=0)
    return TableEncoder(_collected(sample), kinds=kinds)


def _collected(frame: Any) -> Any:
    if hasattr(DataFrame, "toArrow"):
        return frame.toArrow()
    return pyarrow.Table.from_batches(frame._collect_as_arrow())  # noqa: SLF001


def classes_in(frame: DataFrame, label: str) -> list[Any]:
    """The labels in order. Training refuses any null or NaN, which is left out here."""
    rows = frame.select(cells(frame, label, "the target (labelCol)")).distinct().dropna()
    found = sorted(x for (x,) in rows.limit(MOST_CLASSES + 1).collect())
    if len(found) > MOST_CLASSES or any(isinstance(x, float) and x % 1 for x in found):
        raise DataError(
            f"The labelCol {label!r} has fractions, or more than {MOST_CLASSES:,} values, so these "
            'are no classes. To predict a number, set loss="mse".'
        )
    if len(found) < 2:
        raise DataError(f"The labelCol {label!r} needs two classes or more, but has {found}.")
    return found


class Scale(NamedTuple):
    """That of a target, which is learned in standard deviations from its mean."""

    mean: float
    std: float

    @staticmethod
    def of(frame: DataFrame, label: str) -> Scale:
        y = selected(frame, Field((label,), "the target (labelCol)"))
        if not isinstance(kind := frame.schema[label].dataType, types.NumericType):
            raise UsageError(
                f"The labelCol {label!r} must hold numbers, but is {kind.simpleString()}."
            )
        mean, std = frame.agg(functions.mean(y), functions.stddev_pop(y)).collect()[0]
        if mean is None or not math.isfinite(mean + std):
            raise DataError(f"The labelCol {label!r} has NaN, infinity or only nulls. Drop those.")
        return Scale(mean, std or 1.0)

    @property
    def dtype(self) -> str:
        """float32 would blur a target that lies far from zero."""
        return "float64" if abs(self.mean) > 1000 * self.std else "float32"

    def applied(self, column: Column) -> Column:
        return (column.cast("double") - self.mean) / self.std

    def undoing(self) -> Standardize:
        return Standardize([-self.mean / self.std], [1 / self.std])


def trainer_for(
    encoder: TableEncoder,
    layers: Sequence[int],
    target: Sequence[Any] | Scale,
    loss: str,
    rows: int,
    seed: int,
) -> Trainer:
    """As scikit-learn's estimators have it. A fixed prior counts for less as rows are added."""
    hidden = (Dense(units, activation="relu") for units in layers)
    if isinstance(target, Scale):
        model = Sequential(encoder, *hidden, Dense(1), seed=seed, dtype=target.dtype)
    else:
        model = Sequential(encoder, *hidden, Dense(len(target)), seed=seed)
        model.classes = target
    penalty = optim.Only("*kernel", optim.L2(min(3 / rows, 2**-6)))
    metrics = ["accuracy"] if model.classes else []
    optimizer = optim.Optimizer(penalty, optim.adam(RATE))
    return Trainer(model, loss, optimizer, metrics=metrics, seed=seed)


def until_it_stalls(rows: int, batch_size: int, has_validation: bool) -> dict[str, Any]:
    """The fields of a task that stops early. Few rows are too few to hold any out."""
    held_out = HELD_OUT if rows >= HOLD_OUT_FROM and not has_validation else None
    validates = has_validation or bool(held_out)
    stopping = EarlyStopping(
        "val_loss" if validates else "loss",
        patience=min(PATIENCE, math.ceil(PATIENT_STEPS * batch_size / rows)),
        min_delta=1e-3,
        restore_best=validates,
    )
    return {"epochs": MOST_EPOCHS, "held_out": held_out, "callbacks": [stopping]}
