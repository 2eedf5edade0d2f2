"""A run that is saved, killed or interrupted goes on as if it had not been."""

import copy
import dis
import itertools
import os
import pickle
import signal
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from comparisons import assert_same_weights
from training_runs import DATA, X, Y, assert_same_run, new_trainer, state_of

import netkiln as nk
from netkiln.callbacks import Callback, Checkpoint, EarlyStopping
from netkiln.engines.base import RESIDENCE

TESTS = Path(__file__).parents[1]
LIBRARY = str(Path(nk.__file__).parent)


@pytest.fixture(scope="module")
def unbroken():
    trainer = new_trainer()
    trainer.fit(**DATA, epochs=5)
    return trainer


def in_new_process(code, folder):
    start = "import os, netkiln as nk\nfrom training_runs import *\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS / "support"), *sys.path])}
    return subprocess.run([sys.executable, "-c", start + code], cwd=folder, env=environment)


def test_two_epochs_and_three_in_a_new_process_equal_five(unbroken, tmp_path):
    trainer = new_trainer()
    trainer.fit(**DATA, epochs=2)
    trainer.save(tmp_path / "run.nk")
    code = "t = nk.Trainer.load('run.nk'); t.fit(**DATA, epochs=3); t.save('run.nk')"
    in_new_process(code, tmp_path).check_returncode()
    assert_same_run(nk.Trainer.load(tmp_path / "run.nk"), unbroken)
    assert_same_weights(nk.load(tmp_path / "run.nk").weights, unbroken.model.weights)


def test_a_run_killed_within_an_epoch_goes_on_from_its_checkpoint(unbroken, tmp_path):
    code = """
class Kill(nk.callbacks.Callback):
    def on_step_end(self, trainer, loss):
        if trainer.steps == 7:
            os._exit(9)
new_trainer().fit(**DATA, epochs=5, callbacks=[nk.callbacks.Checkpoint("run.nk", steps=4), Kill()])
"""
    assert in_new_process(code, tmp_path).returncode == 9
    trainer = nk.Trainer.load(tmp_path / "run.nk")
    assert (trainer.epochs, trainer.steps) == (1, 4)
    assert len(trainer.fit(**DATA, epochs=5 - trainer.epochs)["auc"]) == 4
    assert_same_run(trainer, unbroken)


def test_every_checkpoint_of_a_run_that_stops_early_leads_to_its_end(tmp_path):
    whole, stopping = new_trainer(), EarlyStopping(patience=2)
    saving = Checkpoint(tmp_path / "new {x}" / "{epoch}-{step}.nk", steps=3, epochs=1)
    whole.fit(**DATA, epochs=50, callbacks=[saving, stopping])
    files = list(tmp_path.glob("new {x}/*.nk"))
    assert 3 <= whole.epochs < 10 and len(files) == 2 * whole.epochs
    for file in files:
        trainer = nk.Trainer.load(file)
        assert file.stem == f"{trainer.epochs}-{trainer.steps}"
        trainer.fit(**DATA, epochs=50, callbacks=[stopping])
        assert_same_run(trainer, whole)


def test_a_file_of_version_1_goes_on_within_its_epoch():
    """The gradient of a bias before a batch norm is rounding noise, which Adam turns into full
    steps that differ between CPUs and engines. So both runs hold that bias at the file's value.
    """
    trainer, unbroken = nk.Trainer.load(TESTS / "training" / "trainer-v1.nk"), new_trainer()
    assert (trainer.epochs, trainer.steps) == (1, 4)
    names = "dense.bias", "batch_norm.mean", "batch_norm.variance"
    noisy = {name: trainer.model.weights[name] for name in names}

    class TakeNoise(Callback):
        def on_step_end(self, trainer, loss):
            if trainer.steps == 4:
                trainer.model.weights.update(noisy)

    for each in (trainer, unbroken):
        each.model.freeze("dense.bias")
    expected = unbroken.fit(**DATA, epochs=5, callbacks=[TakeNoise()])
    for name, values in trainer.fit(**DATA, epochs=4).items():
        assert values == pytest.approx(expected[name][1:], abs=1e-4), name


@cache
def leaving_a_with(code):
    """The offsets at which a block has ended, and its `__exit__` is yet to be called.

    Python runs no signal handler there. A tracer that did would leave a lock held for good.
    """
    steps, found = list(dis.get_instructions(code)), set()
    for i in range(len(steps)):
        if [(x.opname, x.argval) for x in steps[i : i + 3]] == [("LOAD_CONST", None)] * 3:
            found.update(x.offset for x in steps[max(i - 2, 0) : i + 5])
    return found


class Interrupter:
    """Calls `interrupt` before the nth instruction of the library's code."""

    def __init__(self, number, interrupt):
        self.count, self.number, self.interrupt = 0, number, interrupt

    def __call__(self, frame, event, argument):
        if event == "call" and not frame.f_code.co_filename.startswith(LIBRARY):
            return None
        frame.f_trace_opcodes = True
        self.count += event == "opcode" and frame.f_lasti not in leaving_a_with(frame.f_code)
        if self.count == self.number:
            sys.settrace(None)
            self.interrupt()
        return self


def test_ctrl_c_at_any_instruction_leaves_a_run_that_goes_on():
    trainer = new_trainer()
    first = trainer._state.export()

    def run(tracer):
        trainer._state.restore(*first)  # a new trainer would have to trace again
        sys.settrace(tracer)
        try:
            trainer.fit(**DATA, epochs=2, progress=False)
        finally:
            sys.settrace(None)

    run(None)
    expected, scores, handler = state_of(trainer), trainer.history, signal.getsignal(signal.SIGINT)
    run(counter := Interrupter(-1, None))
    for number in range(1, counter.count, counter.count // 200):
        with pytest.raises(KeyboardInterrupt):
            run(Interrupter(number, lambda: signal.raise_signal(signal.SIGINT)))
        assert signal.getsignal(signal.SIGINT) is handler and not RESIDENCE._is_owned(), number
        history = trainer.fit(**DATA, epochs=2 - trainer.epochs, progress=False)
        assert_same_weights(state_of(trainer), expected)
        assert all(x == scores[name][2 - len(x) :] for name, x in history.items()), number


def test_ctrl_c_waits_for_the_callbacks_of_an_epoch_but_a_second_does_not():
    def press(times, trainer, scores):
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        finished.append(times)

    trainer, finished = new_trainer(), []
    for times in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(**DATA, epochs=5, callbacks=[partial(press, times)])
    assert finished == [1] and trainer.epochs == 2 and len(trainer.history["loss"]) == 1


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, loss):
        if trainer.steps == self.step:
            trainer.stop()


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_pickled_trainer_goes_on_by_itself_from_within_an_epoch(unbroken, twin):
    first = new_trainer()
    first.fit(**DATA, epochs=5, callbacks=[StopAt(4)])
    for trainer in (twin(first), first):
        trainer.fit(**DATA, epochs=4)
        assert_same_run(trainer, unbroken)


def test_a_broken_epoch_starts_anew_on_other_batches():
    trainer = new_trainer()
    assert trainer.fit(**DATA, callbacks=[StopAt(2)])["loss"] == []
    trainer.fit(**DATA | {"batch_size": 2})
    assert (trainer.epochs, trainer.steps) == (1, 2 + 5)


def test_a_broken_epoch_on_an_iterable_goes_on():
    batches = [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)]
    options = {"validation": DATA["validation"]}
    whole, skipping, endless = new_trainer(), new_trainer(), new_trainer()
    whole.fit(batches, epochs=2, **options)
    for trainer, x, steps in ((skipping, batches, None), (endless, itertools.cycle(batches), 3)):
        trainer.fit(x, epochs=2, steps_per_epoch=steps, callbacks=[StopAt(4)], **options)
        trainer.fit(x, steps_per_epoch=steps, **options)
        assert_same_run(trainer, whole)


def test_own_functions_are_asked_for_again_and_the_rest_is_saved(tmp_path):
    def absolute(output, target):
        return abs(output - target)

    source, path = nk.Input(C=4), tmp_path / "run.nk"
    model = nk.Model(source, {"a": nk.Dense(1)(source), "b": nk.Dense(2)(source)})
    loss = {"a": absolute, "b": partial(nk.losses.cross_entropy, smoothing=0.3)}
    metrics = {"a": [absolute], "b": [nk.metrics.F1("micro")]}
    nk.Trainer(model, loss, metrics=metrics).save(path)
    with pytest.raises(nk.FormatError, match=r"'absolute'.*Trainer\.load\(path, loss=\.\.\.\)"):
        nk.Trainer.load(path)
    with pytest.raises(nk.FormatError, match=r"Trainer\.load\(path, metrics=\.\.\.\)"):
        nk.Trainer.load(path, loss=loss)
    plain = {"a": ["r2"], "b": metrics["b"]}
    for arguments, again in (((loss, metrics), True), ((loss | {"a": "mae"}, plain), False)):
        given = dict(zip(("loss", "metrics"), arguments))
        trainer = nk.Trainer(model, **given, loss_weights={"a": 3})
        trainer.rate = 0.25
        trainer.save(path)
        loaded, y = nk.Trainer.load(path, **(given if again else {})), {"a": X[:, 1], "b": Y}
        assert loaded.evaluate(X, y) == trainer.evaluate(X, y)
        assert (loaded.rate, loaded.seed) == (0.25, trainer.seed)


def test_files_that_do_not_fit_are_refused(tmp_path):
    trainer, path = new_trainer(), tmp_path / "run.nk"
    nk.save(trainer.model, path)
    with pytest.raises(nk.FormatError, match="holds a model, but no trainer"):
        nk.Trainer.load(path)
    trainer.fit(**DATA, callbacks=[StopAt(1)])
    trainer.save(path)
    with pytest.raises(nk.FormatError, match="within an epoch, whose scores are 'loss', 'acc"):
        nk.Trainer.load(path, metrics=["f1"])


def test_a_checkpoint_that_could_never_be_written_fails_before_the_first_step(tmp_path):
    model = nk.Sequential(nk.Input(C=4), nk.Dense(1, activation=lambda x: x * x))
    trainer = nk.Trainer(model, "mse")
    with pytest.raises(nk.UsageError, match="Cannot save"):
        trainer.fit(X, np.zeros(10), callbacks=[Checkpoint(tmp_path / "run.nk")])
    assert trainer.steps == 0


def test_a_group_that_the_first_release_left_unfinished_goes_on():
    trainer = nk.Trainer.load(TESTS / "formats" / "kept" / "run-accumulate-0.1.nk")
    trainer.fit(np.eye(40)[:16], np.ones(16), batch_size=4, shuffle=False)
    expected = [0.1 * 2 / 16] * 16 + [0] * 24  # one step of SGD on the mean of 16 one-hot rows
    assert trainer.steps == 4
    assert trainer.model.weights["dense.kernel"].ravel() == pytest.approx(expected)
