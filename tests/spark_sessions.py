"""Real Spark on loopback, set up to cost little."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
from pyspark.sql import SparkSession

on_one_worker = pytest.mark.xdist_group("spark")

JAVA = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.extraJavaOptions": JAVA,
    "spark.executor.extraJavaOptions": JAVA,
    "spark.network.timeout": "600s",  # a busy machine must not count as a lost executor
    "spark.worker.timeout": "600",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "300",
}


@contextmanager
def session(master, folder, **more):
    environment = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    settings = SETTINGS | {"spark.sql.warehouse.dir": str(folder)} | more
    with (
        mock.patch.dict(os.environ, environment),
        SparkSession.builder.master(master).config(map=settings).getOrCreate() as spark,
    ):
        yield spark
