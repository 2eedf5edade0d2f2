"""From a model's outputs to the columns that `transform` writes."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from pyspark.sql import Column, DataFrame, functions, types

from netkiln.data.axes import TensorType
from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.graph.prediction import BATCH_SIZE
from netkiln.ir.graph import Array
from netkiln.spark.cluster import task_settings
from netkiln.spark.fields import Decoder, Field, leave_categories_to_fields, numbered, selected
from netkiln.spark.udf import arrow_columns
from netkiln.support.trees import members
from netkiln.training.objective import Objective, output_names

_LOGARITHMS = "logarithms"
_SCORES = {
    ("logit", False): "logits",
    ("logit", True): "binary logits",
    ("probability", False): "probabilities",
    ("probability", True): "binary probabilities",
    ("margin", False): "margins",
    ("margin", True): "margins",
    ("distance", False): "distances",
    ("log estimate", False): _LOGARITHMS,
}
"""By the kind of an output and whether it has several labels. Saved stages hold these words."""


def scores_of(objective: Objective) -> dict[str, str]:
    """What those outputs hold that are not yet the prediction."""
    found = {}
    for name, taken in objective.taken.items():
        if taken and taken.is_direct and taken[:2] in _SCORES:
            found[name] = _SCORES[objective.meanings[name][:2]]
    return found


class Head(NamedTuple):
    """One output, and what it holds if it is a classifier's."""

    name: str
    output: TensorType
    scores: str | None
    is_logarithm: bool = False

    @property
    def _width(self) -> int | None:
        return self.output.sizes.get("C", 1)

    @property
    def _competes(self) -> bool:
        return self.scores is not None and "binary" not in self.scores and self._width != 1

    @property
    def rank(self) -> int:
        """That of one prediction: C is gone if it picks the class, or has one value."""
        axes = self.output.axes[1:]
        return len(axes) - ("C" in axes and (self._competes or self._width == 1))

    def spark_type(self) -> types.DataType:
        kind: types.DataType = types.DoubleType()
        for _ in range(self.rank):
            kind = types.ArrayType(kind)
        return kind

    @property
    def picks_one(self) -> bool:
        """Whether a row's prediction is the number of one class."""
        return self.scores is not None and not self.rank

    def column(self, y: Array | list[Array]) -> Any:
        rows = list(map(self._predictions, y)) if isinstance(y, list) else self._predictions(y)
        return _nested(rows, self.rank)

    def _predictions(self, y: Array) -> Array:
        """Of a batch or of one example, so axes count from the end."""
        axes = self.output.axes
        channel = axes.index("C") - len(axes) if "C" in axes else None
        if self._competes:
            best = (-y if self.scores == "distances" else y).argmax(channel)
            y = np.where(np.isnan(y).any(channel), np.nan, best)
        else:
            if self.scores:  # NaN is in no class
                y = np.heaviside(y - 0.5 * self.scores.endswith("probabilities"), 0)
            y = np.exp(y, dtype="float64") if self.is_logarithm else y
            y = y.squeeze(channel) if channel and self._width == 1 else y
        return np.asarray(y, "float64")

    @np.errstate(invalid="ignore")
    def probabilities(self, y: Array) -> Array:
        y = y.reshape(len(y), -1).astype("float64")
        if self.scores in ("probabilities", "binary probabilities"):
            return np.hstack([1 - y, y]) if self._width == 1 else y
        if self.scores == "binary logits":
            y = np.hstack([-y, y]) if self._width == 1 else y
            return np.asarray(np.exp(-np.logaddexp(0, -y)))
        y = -y * y if self.scores == "distances" else y
        return np.asarray(np.exp(y - np.logaddexp.reduce(y, 1, keepdims=True)))


def heads_of(model: Model, scores: Mapping[str, str], *, with_probabilities: bool) -> list[Head]:
    network = network_of(model)
    if not network.predictor.by_row:
        raise UsageError(f"On Spark each output must have a row for every example, but: {model}.")
    if network.predictor.mixes_examples:
        raise UsageError(
            f"In {model} the examples of a batch affect each other, but a DataFrame has no "
            "batches. Collect the rows that belong together, and call predict on them."
        )
    outputs = network.output_types
    heads = [
        Head(name, x, None, True)
        if scores.get(name) == _LOGARITHMS
        else Head(name, x, scores.get(name))
        for name, x in zip(output_names(outputs), members(outputs))
    ]
    (_, output, kind, _), *others = heads
    has_them = not others and kind not in (None, "margins") and set(output.axes) <= {"N", "C"}
    if with_probabilities and not has_them:
        raise UsageError(
            "probabilityCol needs one output along C alone, and a loss on probabilities such as "
            f'"cross_entropy". Leave it out for {model}.'
        )
    return heads


def labelled(numbers: Column, classes: Sequence[Any]) -> Column:
    """The labels of these class numbers, and null for NaN. Spark's evaluators need doubles."""
    are_doubles = all(type(x) in (int, float) and float(x) == x for x in classes)
    labels = functions.lit([float(x) if are_doubles else x for x in classes])
    return functions.get(labels, functions.nanvl(numbers, functions.lit(-1.0)).cast("int"))


@functools.lru_cache(maxsize=4)
def _unpickled(model: bytes) -> Model:
    """A process that Spark uses again keeps its models, and so their compiled code."""
    network: Model = pickle.loads(model)
    leave_categories_to_fields(network)
    return network


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Only the fields go to Python. Spark keeps the other columns, whatever their types."""

    model: bytes
    fields: Sequence[Field]
    heads: Sequence[Head]
    with_probabilities: bool
    engine: str

    def of(self, frame: DataFrame) -> list[Column]:
        """A column for each head, and then any for the probabilities."""
        given = functions.struct(*numbered([selected(frame, field) for field in self.fields]))
        kind = frame.select(given).schema[0].dataType
        return arrow_columns(self._stream, given, kind, self._spark_type())

    def _spark_type(self) -> types.StructType:
        kinds = [head.spark_type() for head in self.heads]
        kinds += [types.ArrayType(types.DoubleType())] * self.with_probabilities
        return types.StructType([types.StructField(f"_{i}", x) for i, x in enumerate(kinds)])

    def _stream(self, batches: Iterator[Any]) -> Iterator[Any]:
        model, decoders = _unpickled(self.model), list(map(Decoder, self.fields))
        names = self._spark_type().names
        for batch in filter(len, batches):
            with task_settings(self.engine):
                parts = [
                    self._columns(model, decoders, batch.slice(start, BATCH_SIZE).flatten())
                    for start in range(0, len(batch), BATCH_SIZE)
                ]
            columns = list(map(pyarrow.concat_arrays, zip(*parts)))
            yield pyarrow.StructArray.from_arrays(columns, names)

    def _columns(
        self, model: Model, decoders: Sequence[Decoder], given: Sequence[Any]
    ) -> list[Any]:
        network, count, inputs = network_of(model), len(given[0]), {}
        for port, decoder, column in zip(network.ports, decoders, given):
            inputs[port.name] = _filled_up(decoder(column).examples(decoder.shape))
        found, is_one = model.predict(inputs), isinstance(network.output_types, TensorType)
        ys = [y[:count] for y in ([found] if is_one else members(found))]
        arrays = list(map(Head.column, self.heads, ys))
        if self.with_probabilities:
            arrays.append(_nested(self.heads[0].probabilities(ys[0]), 1))
        return arrays


def _filled_up(examples: Array | list[Array]) -> Array | list[Array]:
    """With every batch of one size, one program serves for all."""
    if isinstance(examples, list):
        return examples + examples[:1] * (BATCH_SIZE - len(examples))
    if len(examples) == BATCH_SIZE:
        return examples
    return examples.take(np.arange(BATCH_SIZE), 0, mode="clip")


def _nested(rows: Array | list[Array], rank: int) -> Any:
    if isinstance(rows, list):
        kind = functools.reduce(lambda x, _: pyarrow.list_(x), range(rank), pyarrow.float64())
        return pyarrow.array([row.tolist() for row in rows], kind)
    array = pyarrow.array(rows.ravel())
    for size in reversed(rows.shape[1:]):
        offsets = np.arange(0, len(array) + 1, size, dtype="int32")
        array = pyarrow.ListArray.from_arrays(offsets, array)
    return array
