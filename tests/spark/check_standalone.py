"""A standalone cluster of three hosts loses an executor. `make test-cluster` runs it, as root.

Run as a program, this file is the driver.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import pyspark
import pytest
from comparisons import assert_same_weights
from hosts import hosts
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.sql import SparkSession
from spark_sessions import JAVA, SETTINGS

import netkiln as nk
from examples import datasets
from examples.classify_images import lenet
from examples.train_on_spark import frame_of
from netkiln.spark import Estimator

EPOCH, INTERVAL, KILL_AT = 200, 40, 290
"""In steps. The kill comes in the middle of the second epoch, between two checkpoints."""
KEPT = "Java", "timeout", ".ui."
"""Of the tests' settings, those that suit a real cluster."""


class Watched(nk.Trainer):
    """Its first worker writes down each step, with the address of its host."""

    def fit(self, *data, callbacks=(), **options):
        log, is_first = self.log, pyspark.TaskContext.get().partitionId() == 0

        class Note(nk.callbacks.Callback):
            def on_step_end(self, trainer, loss):
                with open(log, "a") as file:
                    print(trainer.steps, os.environ["SPARK_LOCAL_IP"], file=file)
                while trainer.steps == 2 * EPOCH - 1 and log.with_suffix(".doomed").exists():
                    time.sleep(0.1)  # the kill is late on a busy machine

        return super().fit(*data, callbacks=[*callbacks, *[Note()] * is_first], **options)


def drive(master, folder):
    settings = {k: x for k, x in SETTINGS.items() if any(word in k for word in KEPT)}
    settings["spark.sql.warehouse.dir"] = str(folder)
    spark = SparkSession.builder.master(master).config(map=settings).getOrCreate()
    data, accuracies = datasets.fashion_mnist(), {}
    train, test = (
        frame_of(spark, datasets.Split(*(x[:rows] for x in split)), folder / f"{rows}.parquet")
        for split, rows in ((data.train, 64 * EPOCH), (data.test, 2000))
    )
    for run in ("unbroken", "broken"):
        trainer = Watched(lenet(data, 0), "cross_entropy", seed=0)
        trainer.log = folder / f"{run}.steps"
        estimator = Estimator(trainer, featuresCol="pixels", numWorkers=2, epochs=2, batchSize=64)
        estimator.setCheckpointDir(folder / "checkpoints").setCheckpointInterval(INTERVAL)
        fitted = estimator.fit(train)
        nk.save(fitted.network, folder / f"{run}.nk")
        evaluator = MulticlassClassificationEvaluator(metricName="accuracy")
        accuracies[run] = evaluator.evaluate(fitted.transform(test))
    (folder / "accuracies.json").write_text(json.dumps(accuracies))
    spark.stop()


def steps_in(log):
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [(int(step), address) for step, address in map(str.split, lines)]


@pytest.mark.timeout(1800)
def test_a_fit_that_loses_an_executor_ends_as_an_unbroken_one(tmp_path):
    home = Path(pyspark.__file__).parent

    def start(host, name, *command):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_HOME": str(home),
            "SPARK_LOCAL_IP": host.address,
            "SPARK_LOCAL_HOSTNAME": host.address,
            "SPARK_LOCAL_DIRS": str(tmp_path / host.name),
            "SPARK_DAEMON_JAVA_OPTS": f"{JAVA} -Dspark.worker.timeout=600",
            "SPARK_SCALA_VERSION": next(home.glob("jars/spark-core_*")).name[11:15],
        }
        return host.start(command, environment, tmp_path / f"{name}.log")

    def daemon(host, kind, *options):
        java_class = f"org.apache.spark.deploy.{kind.lower()}.{kind}"
        return start(host, host.name, home / "bin/spark-class", java_class, *options)

    with hosts(3) as (head, *nodes):
        master, log = f"spark://{head.address}:7077", tmp_path / "broken.steps"
        log.with_suffix(".doomed").touch()
        daemon(head, "Master")
        workers = [daemon(x, "Worker", "-c", 1, "-d", tmp_path / x.name, master) for x in nodes]
        driver = start(head, "driver", sys.executable, __file__, master, tmp_path)
        while driver.poll() is None and len(steps := steps_in(log)) < KILL_AT:
            time.sleep(0.05)
        if driver.returncode is None:  # the first worker's host has the store and the checkpoints
            (victim,) = (x for x in nodes if x.address == steps[-1][1])
            killed = victim.kill(sparing=[x.pid for x in workers])
            log.with_suffix(".doomed").unlink()
        assert driver.wait() == 0, (tmp_path / "driver.log").read_text()[-5000:]
        sent = [x.bytes_sent() for x in nodes]

    steps = [step for step, _ in steps_in(log)]
    last = next(a for a, b in itertools.pairwise(steps) if b <= a)
    accuracies = json.loads((tmp_path / "accuracies.json").read_text())
    print(f"\nSpark {pyspark.__version__}, killed after step {last}. Accuracy: {accuracies}")
    assert any("CoarseGrainedExecutorBackend" in x for x in killed)
    assert KILL_AT <= last < 2 * EPOCH
    resumed = steps[last] - 1
    assert last - INTERVAL <= resumed <= last
    assert steps == [*range(1, last + 1), *range(resumed + 1, 2 * EPOCH + 1)]
    assert min(sent) > 4 * EPOCH * 500_000  # the gradients crossed the network
    assert accuracies["broken"] == accuracies["unbroken"] > 0.75
    assert_same_weights(*(nk.load(tmp_path / f"{run}.nk").weights for run in accuracies))
    assert not list((tmp_path / "checkpoints").iterdir())


if __name__ == "__main__":
    drive(sys.argv[1], Path(sys.argv[2]))
