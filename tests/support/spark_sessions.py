"""Real Spark on loopback, set up to cost little."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from pyspark.sql import SparkSession

on_one_worker = pytest.mark.xdist_group("spark")  # xdist starts its largest group first

JAVA = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:CompileThresholdScaling=5 -Xmn128m "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.extraJavaOptions": JAVA,
    "spark.executor.extraJavaOptions": JAVA,
    "spark.executor.memory": "512m",
    "spark.network.timeout": "600s",  # a busy machine must not count as a lost executor
    "spark.worker.timeout": "600",
    "spark.python.daemon.module": "spark_daemon",
    "spark.executorEnv.PYTHONPATH": str(Path(__file__).parent),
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
