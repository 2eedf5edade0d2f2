"""The members of a population end as they would alone, whatever happens to the others."""

import _thread
import io
import os
import sys
import time
from dataclasses import InitVar, dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import pytest
from comparisons import assert_same_weights
from training_runs import assert_same_run

import netkiln as nk
from netkiln.callbacks import Checkpoint, EarlyStopping
from netkiln.engines.native import runner

X = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
Y = (X[:, 0] > 0).astype(int)
DATA = {"x": X, "y": Y, "batch_size": 8, "validation": (X[:32], 1 - Y[:32])}
FRAME = pd.DataFrame(X, columns=list("abcd"))
STOPPING = EarlyStopping(patience=3)


@pytest.fixture(autouse=True)
def two_threads():
    with nk.settings(threads=2):
        yield


def new_trainer(seed, rate=0.01):
    layers = nk.Dense(8), nk.BatchNorm(), nk.ReLU(), nk.Dropout(0.3), nk.Dense(2)
    model = nk.Sequential(nk.Input(C=4), *layers, seed=seed)
    return nk.Trainer(model, "cross_entropy", nk.optim.adam(rate), metrics=["f1"], seed=seed)


def new_population(count=4):
    return nk.Population(map(new_trainer, range(count)))


def alone(seed, rate=0.01, **arguments):
    trainer = new_trainer(seed, rate)
    trainer.fit(**DATA | arguments)
    return trainer


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_member_has_the_bits_that_it_has_alone(threads):
    each = [
        {},
        {"x": X[:48], "y": Y[:48], "validation": None},
        {"callbacks": [STOPPING], "epochs": 50},
        {"class_weight": [1, 3]},
    ]
    rates = 0.01, 0.01, 0.01, 0.1
    population = nk.Population(map(new_trainer, range(4), rates))
    with nk.settings(threads=threads):
        histories = population.fit(**DATA, epochs=3, each=each)
    assert histories == [trainer.history for trainer in population]
    assert 3 < population[2].epochs < 50
    for seed, own in enumerate(each):
        assert_same_run(population[seed], alone(seed, rates[seed], **{"epochs": 3} | own))


def test_an_architecture_is_compiled_once(monkeypatch):
    made, cached = [], runner.cached
    monkeypatch.setattr(runner, "cached", lambda *given: made.append(1) or cached(*given))
    alone(0)
    once = len(made)
    nk.Population(map(new_trainer, range(4), [0.1, 0.2, 0.3, 0.4])).fit(**DATA)
    assert len(made) == 2 * once


def test_seeds_and_rates_share_their_traces(prepared):
    alone(0)
    once = len(prepared)
    nk.Population(map(new_trainer, range(4), [0.1, 0.2, 0.3, 0.4])).fit(**DATA)
    assert len(prepared) == 2 * once


def gain(factor):
    @dataclass(frozen=True)
    class Gain(nk.Layer):
        def forward(self, scope, x):
            return factor * x

    return Gain()


@dataclass(frozen=True)
class Hidden(nk.Layer):
    factor: InitVar[float] = 1

    def __post_init__(self, factor):
        object.__setattr__(self, "factors", np.full(4, factor, "float32"))

    def forward(self, scope, x):
        return x * nk.ops.constant(self.factors, "C")


@dataclass(frozen=True)
class Uncompared:
    factor: float = field(compare=False)

    def __call__(self, output, target):
        return self.factor * nk.losses.mse(output, target)


def variant(layer=None, loss="mse", optimizer="sgd", frozen=None, columns=None):
    inner = nk.Sequential(nk.Input(C=4), nk.Dense(4, name="first"), seed=0)
    if columns:
        nk.Trainer(inner, "mse", seed=0).fit(FRAME[list(columns)], X)
    model = nk.Sequential(nk.Input(columns=list("abcd")), inner, layer or nk.ReLU(), seed=0)
    if frozen:
        model.freeze(frozen)
    return nk.Trainer(model, loss, optimizer, seed=0)


def test_members_that_differ_in_any_way_get_their_own_traces():
    differences = [
        {},
        *({"layer": make(k)} for make in (gain, nk.Rescale, nk.Dropout) for k in (0.2, 0.4)),
        *({"layer": nk.Lambda(lambda x, k=k: k * x)} for k in (2, 3)),
        *({"loss": partial(nk.losses.huber, delta=k)} for k in (0.1, 0.2)),
        *({"optimizer": nk.optim.sgd(0.1, momentum=k)} for k in (0.5, 0.9)),
        {"frozen": "first.bias"},
        {"columns": "abcd"},
        {"columns": "dcba"},
        {},
    ]
    population = nk.Population(variant(**own) for own in differences)
    population.fit(FRAME, X)
    for trainer, own in zip(population, differences):
        (single := variant(**own)).fit(FRAME, X)
        assert_same_run(trainer, single)


def test_what_a_dataclass_neither_saves_nor_compares_tells_members_apart():
    differences = [{"layer": Hidden(1)}, {"layer": Hidden(2)}]
    differences += [{"loss": Uncompared(k)} for k in (1, 2)]
    population = nk.Population(variant(**own) for own in differences)
    with nk.settings(engine="numpy"):
        population.fit(FRAME, X)
        for trainer, own in zip(population, differences):
            (single := variant(**own)).fit(FRAME, X)
            assert_same_run(trainer, single)


def test_a_member_whose_file_would_lack_an_array_is_not_saved(tmp_path):
    nk.Population([variant(Hidden())]).save(tmp_path / "default")
    with pytest.raises(nk.UsageError, match="'factors' is no field"):
        nk.Population([variant(Hidden(2))]).save(tmp_path / "other")


def test_a_shared_trace_falls_back_and_is_renewed_for_its_own_trainer():
    chain, x = nk.optim.Optimizer(nk.optim.SkipNonFinite(), nk.optim.adam()), X.copy()
    x[50] = np.inf
    population = nk.Population(variant(optimizer=chain) for _ in "ab")
    with nk.settings(threads=1):
        population.fit(x, X)
    (single := variant(optimizer=chain)).fit(x, X)
    for trainer in population[1], single:
        trainer.model.freeze("first.bias")
        trainer.fit(x, X)
    assert [trainer.updater.skipped for trainer in population] == [1, 2]
    assert_same_run(population[1], single)


def test_a_member_that_fails_leaves_the_others_alone():
    population = new_population(3)
    with pytest.warns(RuntimeWarning, match=r"numbered \[1\] failed.*DataError.*label"):
        histories = population.fit(**DATA, epochs=2, each=[{}, {"y": Y + 1}, {}])
    assert [len(history["loss"]) for history in histories] == [2, 0, 2]
    assert list(population.errors) == [1]
    population.fit(**DATA, epochs=2, resume=True)
    assert not population.errors
    for seed, trainer in enumerate(population):
        assert_same_run(trainer, alone(seed, epochs=2))


def test_if_all_fail_the_error_is_raised():
    with pytest.raises(nk.ShapeError):
        new_population(2).fit(X[:, :3], Y)


@pytest.fixture(scope="module")
def unbroken():
    return [alone(seed, epochs=30, callbacks=[STOPPING]) for seed in range(4)]


@pytest.mark.parametrize("way", ["memory", "save", "checkpoint"])
def test_after_ctrl_c_the_run_goes_on_bit_for_bit(way, unbroken, tmp_path):
    population, folder = new_population(), tmp_path / "run"

    def interrupt(trainer, scores):
        if trainer is population[2] and trainer.epochs == 2:
            _thread.interrupt_main()
            time.sleep(0.4)

    saving = [Checkpoint(folder)] if way == "checkpoint" else []
    with pytest.raises(KeyboardInterrupt), nk.settings(threads=1):
        population.fit(**DATA, epochs=30, callbacks=[STOPPING, interrupt, *saving])
    assert [x.epochs for x in population] == [unbroken[0].epochs, unbroken[1].epochs, 2, 0]
    if way == "save":
        population.save(folder)
    if way != "memory":
        population = nk.Population.load(folder)
    population.fit(**DATA, epochs=30, callbacks=[STOPPING], resume=True)
    for trainer, expected in zip(population, unbroken):
        assert_same_run(trainer, expected)


def test_a_saved_population_trains_on_and_its_members_open_alone(tmp_path):
    population = new_population(2)
    population.fit(**DATA)
    new_population(3).save(tmp_path)
    population.save(tmp_path)
    assert_same_weights(nk.load(tmp_path / "1.nk").weights, population[1].model.weights)
    loaded = nk.Population.load(tmp_path)
    loaded.fit(**DATA, epochs=2)
    assert len(loaded) == 2
    assert_same_run(loaded[1], alone(1, epochs=3))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_run_is_resumed_to_more_epochs_but_for_early_stops(is_saved, tmp_path):
    population, each = new_population(2), [{}, {"callbacks": [lambda x, _: x.stop()]}]
    population.fit(**DATA, epochs=2, each=each)
    population.fit(**DATA, epochs=1, resume=True)
    if is_saved:
        population.save(tmp_path)
        population = nk.Population.load(tmp_path)
    population.fit(**DATA, epochs=4, resume=True)
    assert [trainer.epochs for trainer in population] == [4, 1]
    assert_same_run(population[0], alone(0, epochs=4))


def test_a_folder_of_best_epochs_keeps_its_own_and_no_other_runs(tmp_path):
    nk.Population(map(new_trainer, (7, 8))).save(tmp_path)
    population, callbacks = new_population(2), [Checkpoint(tmp_path, monitor="loss", mode="max")]
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="failed"):
            population.fit(**DATA, epochs=3, callbacks=callbacks, each=[{}, {"y": Y + 1}])
        assert [(x.seed, x.epochs) for x in nk.Population.load(tmp_path)] == [(0, 1), (1, 0)]


def test_a_folder_that_is_not_whole_is_refused(tmp_path):
    with pytest.raises(nk.FileError, match=r"population\.json"):
        nk.Population.load(tmp_path)
    new_population(2).save(tmp_path)
    os.remove(tmp_path / "1.nk")
    with pytest.raises(nk.FileError, match=r"1\.nk"):
        nk.Population.load(tmp_path)
    (tmp_path / "population.json").write_text("[]")
    with pytest.raises(nk.FormatError):
        nk.Population.load(tmp_path)


def test_it_is_not_saved_while_members_run(tmp_path):
    population = new_population(2)
    with pytest.raises(nk.UsageError, match="while it runs"):
        population.fit(**DATA, callbacks=[lambda *_: population.save(tmp_path)])
    assert not os.listdir(tmp_path)
    population.save(tmp_path)


def test_stop_ends_all_members():
    population = new_population()
    with nk.settings(threads=1):
        histories = population.fit(**DATA, epochs=9, callbacks=[lambda *_: population.stop()])
    assert [trainer.epochs for trainer in population] == [1, 0, 0, 0]
    assert len(histories) == 4


def test_there_is_one_bar(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    new_population(2).fit(**DATA, callbacks=[lambda *_: time.sleep(0.3)])
    assert "/2 trainers" in screen.getvalue() and "epoch" not in screen.getvalue()


def test_what_members_cannot_share_is_refused(tmp_path):
    population, saving = new_population(2), {"callbacks": [Checkpoint(tmp_path / "a.nk")]}
    cases = {
        "one iterator": {"x": iter([(X, Y)])},
        "iterator or loader": {"x": {0: (X, Y)}.values()},
        "or loader": {**DATA, "validation": {0: (X, Y)}.values()},
        "same file": {**DATA, "each": [saving, saving]},
        "one folder": {**DATA, "callbacks": [Checkpoint(tmp_path / "{epoch}")]},
        "list of 2 dicts": {**DATA, "each": [{}]},
        "Member 1 has no data": {"each": [DATA, {}]},
        "'epoch'": {**DATA, "epoch": 3},
        "one process": {**DATA, "parallel": True},
    }
    for message, arguments in cases.items():
        with pytest.raises(nk.UsageError, match=message):
            population.fit(**arguments)
    with pytest.raises(nk.UsageError, match="same weights"):
        nk.Population([nk.Trainer(population[0].model, "mse") for _ in "ab"]).fit(X, Y)
    with pytest.raises(nk.UsageError, match="same object"):
        nk.Population([population[0]] * 2)
    with pytest.raises(nk.UsageError, match="Trainers, or of agents"):
        nk.Population([population[0].model])
    assert not any(trainer.steps for trainer in population) and not os.listdir(tmp_path)


def test_members_may_share_a_frozen_model():
    base = nk.Sequential(nk.Input(C=4), nk.Dense(8), seed=0)
    base.freeze()

    def build(seed):
        return nk.Trainer(nk.Sequential(base, nk.Dense(2), seed=seed), "cross_entropy", seed=seed)

    population, single = nk.Population(map(build, range(3))), build(2)
    population.fit(**DATA)
    single.fit(**DATA)
    assert_same_run(population[2], single)


def test_a_shared_model_does_not_take_the_column_names_of_whoever_comes_first():
    def sharing(first):
        base = nk.Sequential(first, nk.Dense(8), seed=0)
        base.freeze()
        return nk.Population(nk.Trainer(nk.Sequential(base, nk.Dense(4)), "mse") for _ in "ab")

    with pytest.raises(nk.UsageError, match="without column names"):
        sharing(nk.Input(C=4)).fit(FRAME, X)
    with nk.settings(engine="numpy"):
        assert all(x["loss"] for x in sharing(nk.Input(columns=list("abcd"))).fit(FRAME, X))


def test_agents_learn_as_they_do_alone(tmp_path):
    pytest.importorskip("gymnasium")
    agents = nk.Population([nk.rl.A2C("CartPole-v1", seed=seed) for seed in range(2)])
    curves, single = agents.learn(800), nk.rl.A2C("CartPole-v1", seed=1)
    assert curves[1].returns == single.learn(800, progress=False).returns
    agents.save(tmp_path)
    assert_same_weights(nk.Population.load(tmp_path)[1].network.weights, single.network.weights)
    pytest.importorskip("matplotlib")
    assert curves.plot().axes[0].lines[0].get_label() == "median of 2 agents"
