"""Executors that are processes of their own."""

import os
import signal

import numpy as np
from spark_sessions import frame_of, on_one_worker, session

import netkiln as nk
from netkiln.spark import Estimator

pytestmark = on_one_worker


def test_a_killed_worker_costs_only_the_steps_since_the_checkpoint(tmp_path):
    log, checkpoints = tmp_path / "steps", tmp_path / "checkpoints"

    class Assassin(nk.callbacks.Callback):
        def on_step_end(self, trainer, loss):
            from pyspark import TaskContext

            task = TaskContext.get()
            if task.partitionId() == 1:
                with open(log, "a") as file, nk.settings() as now:
                    print(trainer.steps, now.threads, file=file)
                if trainer.steps == 9 and not log.with_suffix(".killed").exists():
                    log.with_suffix(".killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)

    class Doomed(nk.Trainer):
        def fit(self, *data, callbacks=(), **options):
            return super().fit(*data, callbacks=[*callbacks, Assassin()], **options)

    def new(kind):
        model = nk.Sequential(nk.Input(C=3), nk.Dense(4, activation="tanh"), nk.Dense(1), seed=0)
        return kind(model, "mse", nk.optim.adam(0.05), seed=0)

    # With equal rows any order gives the same batches, so the run must equal an unbroken one.
    x, y = np.tile([1.0, -2, 0.5], (20, 1)), np.full(20, 3.0)
    with (
        session("local-cluster[2,2,512]", tmp_path, cores_a_task=2) as spark,
        nk.settings(engine="numpy"),
    ):
        frame = frame_of(spark, features=x, label=y)
        estimator = Estimator(new(Doomed), numWorkers=2, epochs=3, batchSize=4)
        fitted = estimator.setCheckpointDir(checkpoints).setCheckpointInterval(7).fit(frame)
        alone = new(nk.Trainer)
        alone.fit(x, y, epochs=3, batch_size=4)

    steps, threads = np.loadtxt(log, int).T
    assert steps.tolist() == [*range(1, 10), *range(8, 16)]
    assert set(threads) == {2}
    assert list(checkpoints.iterdir()) == []
    np.testing.assert_allclose(fitted.history["loss"], alone.history["loss"], atol=1e-5)
    for name, expected in alone.model.weights.items():
        np.testing.assert_allclose(fitted.network.weights[name], expected, atol=1e-5)
