"""Penalties, limits, dropout rates and loss weights are read when a step runs."""

import copy
import pickle

import numpy as np
import pytest

import netkiln as nk
from netkiln import optim
from netkiln.ir.text import program_text
from netkiln.jit.traced import Traced
from netkiln.training.trainer import state_of

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = {"a": X[:, :1] * X[:, 1:2], "b": X[:, 2:]}
FIRST = {
    "ClipGlobalNorm.limit": 0.5,
    "ClipValue.limit": 0.1,
    "L1.strength": 0.01,
    "L2.strength": 0.02,
    "WeightDecay.strength": 0.03,
    "LearningRate.rate": 0.01,
    "dropout.rate": 0.25,
    "loss_weights.a": 1.0,
    "loss_weights.b": 0.5,
}
SECOND = {name: 0.7 * x for name, x in FIRST.items()}


def trainer_with(numbers, *more):
    norm, value, l1, l2, decay, rate, dropout, a, b = numbers.values()
    x = nk.Input(C=3)
    hidden = nk.Dropout(dropout)(nk.Dense(8, activation="tanh")(x))
    model = nk.Model(x, {"a": nk.Dense(1)(hidden), "b": nk.Dense(1)(hidden)}, seed=0)
    before = optim.ClipGlobalNorm(norm), optim.ClipValue(value), optim.L1(l1), optim.L2(l2)
    chain = optim.Optimizer(*before, optim.adamw(rate, weight_decay=decay), *more)
    return nk.Trainer(model, "mse", chain, loss_weights={"a": a, "b": b}, seed=0)


def trained(trainer, steps=3):
    losses = [trainer.step(X, Y) for _ in range(steps)]
    return losses, {name: x.tolist() for name, x in trainer.model.weights.items()}


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that is traced."""
    texts, trace = [], Traced.__init__

    def recording(self, *arguments, **keywords):
        trace(self, *arguments, **keywords)
        texts.append(program_text(self.program))

    monkeypatch.setattr(Traced, "__init__", recording)
    return texts


def test_they_are_listed_by_name_and_are_no_weights():
    trainer = trainer_with(FIRST)
    assert dict(trainer.settings) == FIRST and trainer.rate == 0.01
    assert not any("dropout" in name for name in [*trainer.model.weights, *trainer.model.variables])


@pytest.mark.parametrize("name", FIRST)
def test_assigning_one_gives_the_run_that_was_built_with_it(name):
    changed = trainer_with(FIRST)
    changed.settings[name] = SECOND[name]
    expected = trained(trainer_with(FIRST | {name: SECOND[name]}))
    assert trained(changed) == expected != trained(trainer_with(FIRST))


def test_other_numbers_need_no_other_program(programs):
    first, second = trainer_with(FIRST), trainer_with(SECOND)
    trained(first)
    for name, value in SECOND.items():
        first.settings[name] = value
    trained(first)
    assert len(programs) == 1
    trained(second)
    assert programs[1:] == programs[:1]


@pytest.mark.parametrize("name", ["WeightDecay.strength", "dropout.rate", "loss_weights.b"])
def test_a_schedule_gives_what_assigning_before_each_step_does(name):
    scheduled = trainer_with(FIRST, optim.Scheduled(name, optim.WarmUp(4, start=0.5)))
    by_hand = trainer_with(FIRST)
    for count in range(6):
        by_hand.settings[name] = FIRST[name] * min(1, 0.5 + count / 8)
        assert trained(scheduled, 1) == trained(by_hand, 1)
    assert scheduled.settings[name] == FIRST[name]


@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy"])
def test_changed_and_scheduled_numbers_resume(way, tmp_path):
    trainer = trainer_with(FIRST, optim.Scheduled("dropout.rate", optim.Linear(5)))
    for name, value in SECOND.items():
        trainer.settings[name] = value
    trained(trainer, 2)
    trainer.save(tmp_path / "run.nk")
    resumed = {
        "file": lambda: nk.Trainer.load(tmp_path / "run.nk"),
        "pickle": lambda: pickle.loads(pickle.dumps(trainer)),
        "deepcopy": lambda: copy.deepcopy(trainer),
    }[way]()
    assert dict(resumed.settings) == SECOND
    assert trained(resumed) == trained(trainer)


def test_a_state_without_them_starts_from_the_written_numbers():
    values, arrays = state_of(trainer_with(FIRST)).export()
    old = {k: x for k, x in arrays.items() if "::" not in k and not k.endswith(("limit", "ength"))}
    trainer = trainer_with(FIRST)
    trainer.settings["dropout.rate"] = trainer.settings["L2.strength"] = 0.9
    state_of(trainer).restore(values, old)
    assert len(arrays) - len(old) == 8 and dict(trainer.settings) == FIRST


def test_a_step_of_ones_own_reads_the_settings_of_the_model():
    model = nk.Sequential(nk.Input(C=1000), nk.Dropout(0.5), nk.Dense(1))
    twin, updater = model.copy(), optim.sgd().bind(model)
    dropout = model.cut("dropout")
    step = nk.compile(x="N C")(lambda x: dropout(x, training=True))
    updater.settings["dropout.rate"] = 0.75
    assert set(step(np.ones((1, 1000), "float32")).flat) == {0, 4}
    assert optim.sgd().bind(twin).settings["dropout.rate"] == 0.5


def test_sub_layers_that_share_a_name_keep_their_own_rates():
    class Twice(nk.Layer):
        def forward(self, scope, x):
            return scope.layer("d", nk.Dropout(0.75))(scope.layer("d", nk.Dropout(0.5))(x))

    model = nk.Sequential(nk.Input(C=200), Twice())
    step = nk.compile(x="N C")(lambda x: model(x, training=True))
    assert set(step(np.ones((1, 200), "float32")).flat) == {0, 8}


def test_a_huge_penalty_is_still_guarded():
    trainer = trainer_with(FIRST)
    trainer.settings["WeightDecay.strength"] = 1e38
    with pytest.raises(nk.DataError, match="would become"):
        trained(trainer)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("dropout.rate", 1, "dropout.rate must be .* below 1"),
        ("L2.strength", -1, "from 0 up"),
        ("loss_weights.a", np.nan, "finite"),
        ("dropout", 0.1, "dropout.rate"),
    ],
)
def test_bad_assignments_are_refused(name, value, message):
    trainer = trainer_with(FIRST)
    with pytest.raises(nk.UsageError, match=message):
        trainer.settings[name] = value
    assert dict(trainer.settings) == FIRST


def test_bad_schedules_are_refused():
    fade = optim.Scheduled("dropout.rate", optim.Linear(5))
    for plugins, message in [
        ([fade, fade], "twice"),
        ([optim.Scheduled("LearningRate.rate", optim.Linear(5))], "in the chain"),
        ([optim.Scheduled("drop.rate", optim.Linear(5))], "dropout.rate"),
    ]:
        with pytest.raises(nk.UsageError, match=message):
            trainer_with(FIRST, *plugins)
    with pytest.raises(nk.UsageError, match="Scheduled"):
        optim.Optimizer(fade).bind(trainer_with(FIRST).model, concurrent=True)


def test_each_trainer_has_the_settings_of_layers_to_itself():
    def pair(is_disturbed):
        model = nk.Sequential(nk.Input(C=3), nk.Dropout(0.5), nk.Dense(1), seed=0)
        fading = optim.Optimizer(optim.sgd(0), optim.Scheduled("dropout.rate", optim.Linear(2)))
        if is_disturbed:
            nk.Trainer(model, "mse", fading).fit(X, Y["a"], batch_size=4)
        trainer = nk.Trainer(model, "mse", optim.sgd(0), seed=0)
        if is_disturbed:
            nk.Trainer(model, "mse").settings["dropout.rate"] = 0.1
        return trainer.settings["dropout.rate"], trainer.step(X, Y["a"])

    assert pair(True) == pair(False)
