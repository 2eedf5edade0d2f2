"""Real Spark on loopback, set up to cost little."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
import pyspark
import pytest
from pyspark.sql import SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

on_one_worker = pytest.mark.xdist_group("spark")  # xdist starts its largest group first

JAVA = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:CompileThresholdScaling=5 -Xmn128m "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
_PATHS = str(Path(__file__).parent), os.environ.get("PYTHONPATH")
SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.extraJavaOptions": JAVA,
    "spark.executor.extraJavaOptions": JAVA,
    "spark.executor.memory": "512m",
    "spark.network.timeout": "600s",  # a busy machine must not count as a lost executor
    "spark.worker.timeout": "600",
    "spark.python.daemon.module": "spark_daemon",
    "spark.executorEnv.PYTHONPATH": os.pathsep.join(filter(None, _PATHS)),
    "spark.log.level": "WARN",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.codegen.wholeStage": "false",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "300",
}


@contextmanager
def session(master, folder, cores_a_task=1):
    """The JVM outlives a session and keeps its first settings, so every session gives them all."""
    environment = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    settings = SETTINGS | {"spark.sql.warehouse.dir": str(folder), "spark.task.cpus": cores_a_task}
    with (
        mock.patch.dict(os.environ, environment),
        SparkSession.builder.master(master).config(map=settings).getOrCreate() as spark,
    ):
        yield spark


def frame_of(spark, **columns):
    lists = {k: x.tolist() if isinstance(x, np.ndarray) else x for k, x in columns.items()}
    table = pyarrow.table(lists)
    if pyspark.__version__.startswith("3."):
        schema = from_arrow_schema(table.schema, prefer_timestamp_ntz=False)
        return spark.createDataFrame(table.to_pylist(), schema)
    return spark.createDataFrame(table)
