"""A run's state goes out as plain values and arrays, and comes back whole."""

import json

import numpy as np
import pytest

import netkiln as nk
from netkiln.training.trainer import state_of

X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
DATA = {"x": X, "y": X.sum(1), "batch_size": 8, "progress": False}


class StopAtSeven(nk.callbacks.Callback):
    def on_step_end(self, trainer, loss):
        if trainer.steps == 7:
            trainer.stop()


def new_trainer(seed):
    model = nk.Sequential(nk.Input(C=3), nk.Dense(4), nk.Dropout(0.5), nk.Dense(1), seed=seed)
    return nk.Trainer(model, "mse", seed=seed)


def assert_same_run(ours, theirs):
    assert ours.fit(**DATA) == theirs.fit(**DATA) and ours.steps == theirs.steps == 10
    np.testing.assert_equal(dict(ours.model.weights), dict(theirs.model.weights))


def test_another_trainer_goes_on_from_the_export_within_an_epoch():
    first, second = new_trainer(1), new_trainer(2)
    first.fit(**DATA, epochs=2, callbacks=[StopAtSeven()])
    values, arrays = state_of(first).export()
    state_of(second).restore(json.loads(json.dumps(values)), arrays)
    assert_same_run(first, second)


def test_the_checkpoint_of_spark_goes_on_and_is_refused_if_damaged(tmp_path):
    cluster, path = pytest.importorskip("netkiln.spark.cluster"), tmp_path / "run"
    first, second = new_trainer(2**64 - 1), new_trainer(2)
    (loss,) = first.fit(**DATA, epochs=2, callbacks=[StopAtSeven()])["loss"]
    cluster.write_run(first, path, {"loss": [np.nan]})
    cluster.read_run(second, path)
    np.testing.assert_equal(second.history["loss"], [np.nan, loss])
    assert_same_run(first, second)
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(nk.FormatError, match="damaged"):
        cluster.read_run(second, path)
