"""`Model`: the stage of Spark ML that predicts."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Self

from pyspark import ml
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, functions

from netkiln import config
from netkiln.errors import UsageError
from netkiln.files import load, save
from netkiln.graph.model import Model as Network
from netkiln.spark.cluster import pickled
from netkiln.spark.fields import checked_frame, input_fields
from netkiln.spark.predictions import Prediction, heads_of, labelled
from netkiln.spark.stage import Stage
from netkiln.training.history import History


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
        first, *_ = found = prediction.of(frame)
        if heads[1:]:
            first = functions.struct(*(x.alias(head.name) for x, head in zip(found, heads)))
        elif heads[0].picks_one and self.network.classes:
            first = labelled(first, self.network.classes)
        new = [first.alias(added[0])]
        if probability:
            new.append(array_to_vector(found[-1]).alias(probability))
        return frame.select("*", *new)

    def _store(self, path: Path) -> dict[str, Any]:
        save(self.network, path)
        return {"scores": self._scores, "history": self.history}

    @classmethod
    def _restore(cls, path: Path, details: dict[str, Any]) -> Self:
        model = cls(load(path))
        model._scores, model.history = details["scores"], History(details["history"])
        return model
