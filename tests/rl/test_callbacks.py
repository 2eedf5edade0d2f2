"""Evaluation, checkpoints and logs of agents, alone and in a population."""

import csv
import os
import struct
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest

import netkiln as nk
from netkiln.rl import Checkpoint, CSVLog, Evaluate, TensorBoard


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def an_agent(seed=0):
    return nk.rl.A2C(nk.rl.envs.CartPole(), envs=4, seed=seed)


def learn(agent, steps, *callbacks):
    return agent.learn(steps, total=20_000, callbacks=callbacks, progress=False)


def scoring(agent, *scores):
    agent.evaluate = Mock(side_effect=[np.array([x]) for x in scores])
    return agent


def rows_of(curve, kind=float):
    columns = {"return": (curve.steps, curve.returns), "length": (curve.steps, curve.lengths)}
    columns |= {name: (x.steps, x.values) for name, x in curve.signals.items()}
    return Counter((x, name, kind(y)) for name, pair in columns.items() for x, y in zip(*pair))


def rows_in_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return Counter((int(x["step"]), x["name"], float(x["value"])) for x in csv.DictReader(file))


def masked_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def fields_of(message):
    from google.protobuf import empty_pb2, unknown_fields

    found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return {x.field_number: x.data for x in found}


def rows_in_events(folder):
    """As protobuf reads them, by the field numbers of TensorBoard's event.proto."""
    rows = Counter()
    for path in Path(folder).iterdir():
        assert "tfevents" in path.name
        with open(path, "rb") as file:
            while length := file.read(8):
                assert file.read(4) == masked_crc32c(length)
                event = file.read(*struct.unpack("<Q", length))
                assert file.read(4) == masked_crc32c(event)
                if 5 in (event := fields_of(event)):
                    value = fields_of(fields_of(event[5])[1])
                    rows[event[2], value[1].decode(), np.uint32(value[2]).view("f4")] += 1
    return rows


def test_evaluation_comes_at_its_interval_and_at_the_end_and_changes_no_learning():
    agent, alone = an_agent(), an_agent()
    curve = learn(agent, 5000, Evaluate(3, every=2000), Evaluate(1, every=9000, name="once"))
    learn(alone, 5000)
    assert curve.signals["evaluation"].steps == [2000, 4000, 5000]
    assert curve.signals["evaluation"].values[-1] == alone.evaluate(3).mean()
    assert curve.signals["once"].steps == [5000]
    assert curve.returns == alone.curve.returns


def test_the_best_agent_is_kept_also_after_a_resume():
    best = Evaluate(every=1000, best="new/best.nk")
    learn(scoring(an_agent(), np.nan, 5, 9, 7), 4000, Checkpoint("last.nk"), best)
    assert nk.rl.load("new/best.nk").steps == 3000
    agent = scoring(nk.rl.load("last.nk"), 8, np.nan, 10)
    learn(agent, 2000, best)
    assert nk.rl.load("new/best.nk").steps == 3000
    learn(agent, 1000, best)
    assert nk.rl.load("new/best.nk").curve == agent.curve


def test_a_best_that_could_not_be_saved_does_not_bar_the_next():
    agent, best = scoring(an_agent(), 1, 9, 5), Evaluate(best="best.nk")
    learn(agent, 1000, best)
    with pytest.raises(nk.FileError):
        learn(agent, 1000, Evaluate(best="best.nk/in_a_file.nk"))
    learn(agent, 1000, best)
    assert nk.rl.load("best.nk").steps == 3000


def test_a_run_that_a_score_stops_is_saved_and_logged_to_its_end():
    agent = scoring(an_agent(), 1, 6, 9)
    learn(
        agent,
        9000,
        Checkpoint("a.nk", steps=5000),
        CSVLog("a.csv"),
        Evaluate(every=1000, stop_at=5),
    )
    assert agent.steps == 2000
    assert nk.rl.load("a.nk").curve == agent.curve
    assert rows_in_csv("a.csv") == rows_of(agent.curve)


def test_checkpoints_go_by_steps_or_by_the_age_of_the_file():
    seen = []

    def look(agent):
        seen.append(nk.rl.load("a.nk").steps if Path("a.nk").exists() else None)
        if agent.steps == 3000:
            os.utime("a.nk", (0, 0))

    learn(an_agent(), 5000, look, Checkpoint("a.nk"), Checkpoint("all/{step:05d}.nk", steps=2000))
    assert [*seen, nk.rl.load("a.nk").steps] == [None, 1000, 1000, 3000, 3000, 5000]
    assert sorted(os.listdir("all")) == ["02000.nk", "04000.nk", "05000.nk"]


def test_logs_hold_each_row_once_over_several_calls_and_after_going_back():
    def learn_and_check(agent, steps, *others):
        curve = learn(agent, steps, CSVLog("logs/a.csv"), TensorBoard("events"), *others)
        assert len(curve.steps) > 10
        assert rows_in_csv("logs/a.csv") == rows_of(curve)
        assert rows_in_events("events") == rows_of(curve, np.float32)

    agent = an_agent()
    learn_and_check(agent, 2000, Checkpoint("early.nk"))
    files = os.listdir("events"), os.stat("logs/a.csv").st_ino
    learn_and_check(agent, 1500, Evaluate(1), lambda x: x.curve.record(x.steps, {'é, "x"': 1e-9}))
    assert (os.listdir("events"), os.stat("logs/a.csv").st_ino) == files  # they were appended to
    with open("logs/a.csv", "a") as file:
        file.write("3600,ret")
    learn_and_check(agent, 500)
    learn_and_check(nk.rl.load("early.nk"), 1000)


def test_a_full_disk_leaves_no_half_row():
    resource = pytest.importorskip("resource")
    agent, log, limits = an_agent(), CSVLog("a.csv"), resource.getrlimit(resource.RLIMIT_FSIZE)
    before = rows_of(learn(agent, 1000, log))
    learn(agent, 1000)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("a.csv") + 20, limits[1]))
    try:
        with pytest.raises(nk.FileError, match=r"a\.csv"):
            log(agent)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert rows_in_csv("a.csv") == before
    log(agent)
    assert rows_in_csv("a.csv") == rows_of(agent.curve)


def test_a_name_is_no_formula_in_a_csv():
    agent = an_agent()
    agent.curve.record(0, {"=1+1": -2})
    CSVLog("a.csv")(agent)
    assert Path("a.csv").read_text() == "step,name,value\n0,'=1+1,-2.0\n"


def test_tensorboard_gives_a_writer_each_row_once():
    agent, writer = an_agent(), Mock()
    for _ in range(2):
        learn(agent, 1500, TensorBoard(writer))
    calls = (x.args for x in writer.add_scalar.mock_calls)
    assert Counter((step, name, value) for name, value, step in calls) == rows_of(agent.curve)


def a_trainer():
    return nk.Trainer(nk.Sequential(nk.Input(C=1), nk.Dense(1), seed=0), "mse")


def test_fit_logs_to_a_folder_too():
    x, log = np.ones((4, 1)), TensorBoard("events")
    losses = a_trainer().fit(x, x, epochs=3, callbacks=[log])["loss"]
    assert list(rows_in_events("events")) == [
        (i + 1, "loss", np.float32(x)) for i, x in enumerate(losses)
    ]


@pytest.mark.parametrize(
    "callback", [CSVLog("a.csv"), Checkpoint("a.nk", replay=True), Checkpoint("a.nk", seconds=1)]
)
def test_what_is_for_agents_is_refused_by_fit(callback):
    with pytest.raises(nk.UsageError, match="for agents"):
        a_trainer().fit(np.ones((4, 1)), np.ones(4), callbacks=[callback])


@pytest.mark.parametrize(
    "callback", [Checkpoint("{epoch}.nk"), Checkpoint("a.nk", monitor="evaluation")]
)
def test_what_is_for_fit_is_refused_by_an_agent(callback):
    with pytest.raises(nk.UsageError, match="no epochs"):
        learn(an_agent(), 100, callback)


def test_each_member_of_a_population_gets_its_own_files():
    logs = [CSVLog("log.csv"), TensorBoard("events"), Checkpoint("all"), Evaluate(best="best.nk")]
    curves = nk.Population(map(an_agent, range(2))).learn(2000, callbacks=logs, progress=False)
    assert curves[0] != curves[1]
    assert [x.curve for x in nk.Population.load("all")] == curves
    for number, curve in enumerate(curves):
        assert rows_in_csv(f"log-{number}.csv") == rows_of(curve)
        assert rows_in_events(f"events/{number}") == rows_of(curve, np.float32)
        assert nk.rl.load(f"best-{number}.nk").curve == curve


def test_members_may_not_share_a_file_or_an_environment():
    population = nk.Population(map(an_agent, range(2)))
    with pytest.raises(nk.UsageError, match="each its own"):
        population.learn(100, each=[{"callbacks": [CSVLog(x)]} for x in ("a.csv", "./a.csv")])
    with pytest.raises(nk.UsageError, match="each its own"):
        population.learn(100, callbacks=Evaluate(env=gymnasium.make("CartPole-v1")))
