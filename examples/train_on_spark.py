"""Train the demo's network from a Parquet file on Spark, and in one process for comparison."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import pyarrow
from pyarrow import parquet
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.sql import DataFrame, SparkSession

import netkiln as nk
from examples import datasets
from examples.classify_images import lenet
from examples.options import length_and_seed
from netkiln.spark import Estimator


def frame_of(spark: SparkSession, split: datasets.Split, path: Path) -> DataFrame:
    """Each image is a flat array, which the estimator gives the shape of the model's input."""
    pixels = pyarrow.array(split.images.ravel().astype("int16"))
    images = pyarrow.FixedSizeListArray.from_arrays(pixels, split.images[0].size)
    table = pyarrow.table({"pixels": images, "label": split.labels.astype("float64")})
    parquet.write_table(table, path, row_group_size=5000)
    return spark.read.parquet(str(path))


def accuracies(
    spark: SparkSession, data: datasets.Dataset, folder: Path, epochs: int, seed: int
) -> tuple[float, float]:
    """On the test images: that of two workers, and that of one process."""
    train = frame_of(spark, data.train, folder / "train.parquet")
    test = frame_of(spark, data.test, folder / "test.parquet")
    trainer = nk.Trainer(lenet(data, seed), "cross_entropy", metrics=["accuracy"], seed=seed)

    estimator = Estimator(trainer, featuresCol="pixels", numWorkers=2, epochs=epochs, batchSize=64)
    predicted = estimator.fit(train).transform(test)
    together = MulticlassClassificationEvaluator(metricName="accuracy").evaluate(predicted)

    trainer.fit(*data.train, epochs=epochs, batch_size=64)
    return together, trainer.evaluate(*data.test)["accuracy"]


def main(arguments: list[str] | None = None) -> None:
    epochs, seed = length_and_seed(__doc__, arguments, "epochs", default=3)
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    data = datasets.best_available()
    with builder.getOrCreate() as spark, tempfile.TemporaryDirectory() as folder:
        together, alone = accuracies(spark, data, Path(folder), epochs, seed)
    print(f"Test accuracy on {data.name}: {together:.2%} on Spark, {alone:.2%} in one process")


if __name__ == "__main__":
    main()
