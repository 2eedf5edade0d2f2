"""`netkiln train`."""

import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_equal

import netkiln as nk
from netkiln.cli import main


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def train(arguments):
    return main(["train", *arguments.split()])


def files():
    return {x: (x.read_bytes(), x.stat().st_mtime_ns) for x in Path().rglob("*") if x.is_file()}


def test_a_run_leaves_agents_a_table_and_a_plot_and_goes_on_only_when_asked_for_more(capsys):
    command = "CartPole --agent a2c --out a/run --set rate=1e-3 anneal=false --env-kwargs gravity=5"
    assert train(f"{command} --steps 2e3 --seeds 2") == 0
    printed, before = capsys.readouterr().out, files()
    assert {x.name for x in before} == {
        "0.nk",
        "1.nk",
        "curves.csv",
        "curves.png",
        "experiment.json",
    }
    table = pd.read_csv("a/run/curves.csv")
    for seed in range(2):
        agent = nk.rl.load(f"a/run/{seed}.nk")
        assert (agent.seed, agent.rate, agent.anneal, agent.env.gravity) == (seed, 1e-3, False, 5)
        assert f"seed {seed}: {agent.evaluate().mean():.5g} after 2,000 steps" in printed
        assert list(table.query("seed == @seed and name == 'return'").value) == agent.curve.returns

    for less in ("--steps 2000 --seeds 2", "--steps 1000"):
        assert train(f"{command} {less}") == 0
        assert (capsys.readouterr().out, files()) == (printed, before)

    assert train(f"{command} --steps 3000 --seeds 3") == 0
    evaluations = pd.read_csv("a/run/curves.csv").query("name == 'evaluation'")
    assert list(evaluations.groupby("seed").step.agg(list)) == [[2000, 3000], [2000, 3000], [3000]]
    assert Path("a/run/curves.png").read_bytes() != before[Path("a/run/curves.png")][0]


def test_a_folder_of_anything_else_is_refused_and_left_alone(capsys):
    command = "Pendulum-v1 --agent a2c --steps 200 --episodes 1 --out run"
    assert main(["train", *command.split(), "--env-kwargs", '{"g": 2}']) == 0
    before = files()
    for other in ("", "--env-kwargs g=3", "--env-kwargs g=2 --set gamma=0.5"):
        assert train(f"{command} {other}") == 1
        assert (
            "'run' holds another experiment: Pendulum-v1 --agent a2c --env-kwargs g=2."
            in capsys.readouterr().err
        )
    assert train(f"{command} --env-kwargs g=2") == 0
    assert files() == before
    Path("run/experiment.json").write_text("[]")
    assert train(f"{command} --env-kwargs g=2") == 1
    assert "experiment.json" in capsys.readouterr().err
    Path("run/experiment.json").unlink()
    assert train(f"{command} --env-kwargs g=2") == 1
    assert "did not write" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Cartpole", "Did you mean 'CartPole'"),
        ("Absent-v0", "Absent"),
        ("CartPole --agent pp0", "Did you mean 'ppo'"),
        ("CartPole --agent sac", "Box"),
        ("CartPole --set gama=0.9", "Did you mean 'gamma'"),
        ("CartPole --set gamma=high", "gamma"),
        ("CartPole --set seed=3", "--seeds"),
        ("CartPole --env-kwargs colour=red", "colour"),
        ("CartPole --seeds 0", "--seeds"),
        ("CartPole --save-every -1", "seconds"),
    ],
)
def test_a_mistake_is_one_message_and_makes_no_folder(arguments, message, capsys):
    assert train(f"{arguments} --steps 100 --out run") == 1
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_an_agent_of_ones_own_is_imported_and_a_failing_seed_is_named(capsys):
    Path("own_agents.py").write_text(
        "import netkiln as nk\n"
        "class Unlucky(nk.rl.A2C):\n"
        "    def learn(self, steps, total, callbacks, progress):\n"
        "        if self.seed == 1: raise nk.DataError('It diverged.')\n"
        "        return super().learn(steps, callbacks=callbacks, progress=progress)\n"
    )
    assert train("CartPole --import own_agents --agent Unlucky --steps 80 --seeds 2 --out run") == 1
    assert "It diverged. That was the seed 1." in capsys.readouterr().err
    assert nk.rl.load("run/0.nk").steps == 80


@pytest.mark.parametrize(("agent", "steps"), [("ppo", 40_000), ("dqn", 12_000)])
def test_a_killed_run_ends_as_an_unbroken_one(agent, steps):
    command = f"CartPole --agent {agent} --steps {steps} --seeds 2"
    assert train(f"{command} --out whole") == 0
    program = [sys.executable, "-m", "netkiln", "train", *command.split()]
    with subprocess.Popen([*program, "--out", "cut", "--save-every", "0"]) as process:
        try:
            while not (Path("cut/0.nk").exists() and nk.rl.load("cut/0.nk").steps > steps // 4):
                assert process.poll() is None
                time.sleep(0.01)
        finally:
            process.kill()
    assert nk.rl.load("cut/0.nk").steps < steps
    Path("cut/.0.nk.0123abcd.tmp").write_text("as a kill in the middle of a save leaves it")
    assert train(f"{command} --out cut") == 0
    assert {x.name for x in Path("cut").iterdir()} == {x.name for x in Path("whole").iterdir()}
    for seed in range(2):
        cut, whole = (nk.rl.load(f"{folder}/{seed}.nk") for folder in ("cut", "whole"))
        assert cut.curve == whole.curve
        assert_equal(dict(cut.network.weights), dict(whole.network.weights))
