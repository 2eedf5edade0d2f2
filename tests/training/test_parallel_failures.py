"""What goes wrong on one worker ends the run on all, with its cause, and harms nothing."""

import copy
import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
from comparisons import assert_same_weights
from training_runs import X, Y, new_trainer, state_of
from worker_threads import fit_all, outcomes

import netkiln as nk
from netkiln.training.parallel.group import Group, torch_distributed

FIT = {"x": X, "y": Y, "batch_size": 4, "shuffle": False, "validation": (X, Y)}


@pytest.fixture(autouse=True)
def reference_engine():
    with nk.settings(engine="numpy"):
        yield


@pytest.fixture(params=[True, False], ids=["memory", "tcp"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(Group, "may_share_memory", request.param)


def failures(trainers, arguments, **settings):
    def work(rank, parallel):
        trainers[rank].fit(**FIT | arguments[rank], parallel=parallel)

    return outcomes(len(trainers), work, **settings)


def assert_all(errors, kind, pattern):
    for error in errors:
        with pytest.raises(kind, match=pattern):
            raise error


class AtStep(nk.callbacks.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, trainer, loss):
        if trainer.steps == self.step:
            self.action(trainer)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize("average_every", [None, 2])
def test_a_bad_label_on_one_worker_takes_all_back_to_the_start(average_every, either_way):
    trainers, bad = [new_trainer() for _ in range(3)], np.where(np.arange(10) == 8, 7, Y)
    errors = failures(trainers, [{}, {"y": bad}, {}], sharded=True, average_every=average_every)
    assert_all(errors, nk.DataError, r"0\.\.1, but is 7")
    assert_all(errors[::2], nk.DataError, "Worker 1 of 3 failed")
    for trainer in trainers:
        assert_same_weights(state_of(trainer), state_of(new_trainer()))


@pytest.mark.parametrize("average_every", [None, 2])
def test_an_infinite_loss_leaves_all_at_the_step_before(average_every):
    trainers, expected = ([new_trainer(), new_trainer()] for _ in range(2))
    x = np.where(np.arange(10)[:, None] == 7, np.inf, X)
    settings = {"sharded": True, "average_every": average_every}
    assert_all(failures(trainers, [{}, {"x": x}], **settings), nk.DataError, "nan at step 4")
    stop = AtStep(2 if average_every else 3, nk.Trainer.stop)
    fit_all(expected, FIT | {"callbacks": [stop]}, **settings)
    for trainer in trainers:
        assert_same_weights(state_of(trainer), state_of(expected[0]))


def test_a_gradient_that_does_not_exist_leaves_finite_weights():
    model = nk.Sequential(nk.Input(C=4), nk.Dense(1, bias=False), seed=0)
    trainer = nk.Trainer(model, lambda output, target: nk.ops.sqrt(abs(output)), seed=0)
    trainers = [copy.deepcopy(trainer) for _ in range(2)]
    errors = failures(trainers, [{}, {"x": 0 * X}], sharded=True)
    assert_all(errors, nk.DataError, "'dense.kernel' would become nan in step 1")
    for worker in trainers:
        assert_same_weights(worker.model.weights, model.weights)


def test_an_error_in_a_callback_is_told_to_the_others(either_way):
    trainers = [new_trainer(), new_trainer()]
    told, own = failures(trainers, [{}, {"callbacks": [AtStep(2, lambda _: 1 / 0)]}])
    assert isinstance(own, ZeroDivisionError)
    assert_all([told], nk.WorkerError, "Worker 1 of 2 failed: ZeroDivisionError")
    assert trainers[0].steps == 2
    assert_same_weights(*map(state_of, trainers))


@pytest.mark.parametrize(
    ("second", "kind", "pattern"),
    [
        ({"x": X[:, :3]}, nk.ShapeError, r"shape \(10, 3\)"),
        ({"x": X + 1}, nk.UsageError, "different data as x and y.*sharded=True"),
        ({"x": X[:9], "y": Y[:9]}, nk.UsageError, "different data"),
        ({"epochs": 2}, nk.UsageError, "epochs is 1 on worker 0 and 2 on worker 1"),
        ({"epochs": -1}, nk.UsageError, "epochs must be a whole number"),
        ({"validation": None}, nk.UsageError, "validation is given on worker 0"),
        ({"workers": 2}, nk.UsageError, "workers does not work across processes"),
        ({"truncate": 2}, nk.UsageError, "truncate does not work across processes"),
    ],
)
def test_calls_that_do_not_fit_are_refused(second, kind, pattern):
    assert_all(failures([new_trainer(), new_trainer()], [{}, second]), kind, pattern)


def test_iterables_in_different_orders_are_refused():
    batches = [(X[:5], Y[:5]), (X[5:], Y[5:])]
    each = [{"x": x, "y": None, "batch_size": None} for x in (batches, batches[::-1])]
    assert_all(failures([new_trainer(), new_trainer()], each), nk.UsageError, "different data")


def test_different_models_are_refused():
    models = [nk.Sequential(nk.Input(C=4), nk.Dense(units)) for units in (2, 3)]
    errors = failures([nk.Trainer(model, "cross_entropy") for model in models], [{}, {}])
    assert_all(errors, nk.UsageError, "dense.kernel is .*2.* on worker 0 and .*3.* on worker 1")


@pytest.mark.parametrize("data", [{"x": X[:0], "y": Y[:0]}, {"x": [], "y": None}])
def test_no_data_on_any_worker_is_refused(data):
    errors = failures([new_trainer(), new_trainer()], [data, data], sharded=True)
    assert_all(errors, nk.DataError, "nothing to train on")


def test_a_worker_that_never_arrives_is_named():
    with pytest.raises(nk.WorkerError, match=r"Worker 0, 2 of 3 did not arrive within 0\.1 sec"):
        Group(torch_distributed().HashStore(), 1, 3, 0.1, "127.0.0.1")


def test_a_store_that_closes_as_a_worker_leaves_does_not_hide_whose_failure_it_was():
    """On Spark only that worker reports it."""
    group = Group(torch_distributed().HashStore(), 0, 1, 5, "127.0.0.1")
    group._store = mock.Mock(**{"check.side_effect": RuntimeError("Connection was closed")})
    with pytest.raises(ZeroDivisionError), group:
        raise ZeroDivisionError
    assert group._store.check.called
    assert not group.is_broken


def test_a_worker_that_hangs_is_given_up(either_way):
    trainers, given_up = [new_trainer(), new_trainer()], threading.Event()

    def work(rank, parallel):
        hang = AtStep(1, lambda _: given_up.wait())
        parallel.group._gloo.set_timeout(timedelta(seconds=1))
        parallel.group._timeout = 1
        try:
            trainers[rank].fit(**FIT, callbacks=[hang][:rank], parallel=parallel)
        finally:
            given_up.set()

    assert_all(outcomes(2, work), nk.WorkerError, "lost another, which died or did not answer")
    assert_same_weights(*map(state_of, trainers))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_launched_worker_waits_only_for_the_stated_time(rank, monkeypatch):
    with socket.socket() as unused:  # bound, so that it stays ours, but not listening
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1] if rank else free_port()
        launch = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        for name, value in launch.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(nk.WorkerError, match=f"Worker {1 - rank} .*not arrive.* within 1 sec"):
            new_trainer().fit(**FIT, parallel=nk.DataParallel(timeout=1))


def test_a_process_that_was_not_launched_trains_alone(monkeypatch):
    trainers = [new_trainer() for _ in range(4)]
    trainers[0].fit(**FIT)
    trainers[1].fit(**FIT, parallel=nk.DataParallel(sharded=True, average_every=2))
    monkeypatch.setenv("WORLD_SIZE", "2")
    trainers[2].fit(**FIT)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    trainers[3].fit(**FIT, parallel=False)
    for trainer in trainers[1:]:
        assert_same_weights(state_of(trainer), state_of(trainers[0]))
    with pytest.raises(nk.UsageError, match="RANK and MASTER_PORT"):
        trainers[0].fit(**FIT)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    launch = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in launch.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(nk.UsageError, match="pip install torch"):
        new_trainer().fit(**FIT, parallel=True)


@pytest.mark.parametrize("bad", [{"average_every": 0}, {"timeout": 0}, {"timeout": None}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(nk.UsageError, match=next(iter(bad))):
        nk.DataParallel(**bad)


SCRIPT = """
import os, sys
import numpy as np
import netkiln as nk

x = np.random.default_rng(0).normal(size=(20, 4))
rank = int(os.environ.get("RANK", 0))
model = nk.Sequential(nk.Input(C=4), nk.Dense(8, activation="tanh"), nk.Dense(3), seed=rank)
trainer = nk.Trainer(model, "cross_entropy", nk.optim.adam(0.01), seed=rank)
for _ in range(2):
    trainer.fit(x, x[:, :3].argmax(1), batch_size=7)
"""


def test_torchrun_runs_an_unchanged_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT + "nk.save(model, f'{rank}.nk')")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "train.py"]
    subprocess.run(launch, cwd=tmp_path, env=os.environ | {"NETKILN_ENGINE": "numpy"}, check=True)
    exec(SCRIPT, alone := {})
    first, second = (nk.load(tmp_path / f"{rank}.nk").weights for rank in range(2))
    assert_same_weights(first, second)
    for name, expected in alone["model"].weights.items():
        np.testing.assert_allclose(first[name], expected, atol=1e-5)
