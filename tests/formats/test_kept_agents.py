"""The agents that release 0.1.0 saved open whole, act as they did, and learn on.

Like all in `kept`, the files and what the release gave for them are never written again.
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from comparisons import assert_close
from numpy.testing import assert_allclose, assert_array_equal
from rl_agents import arrays_in, state, stored
from rl_tasks import Count, Film, thermostat

import netkiln as nk
from netkiln import rl
from netkiln.support.trees import leaves, members

KEPT = Path(__file__).parent / "kept"
OUTPUTS = json.loads((KEPT / "outputs-0.1.json").read_text())
ACTIONS = json.loads((KEPT / "agents-0.1.json").read_text())
ENVS = {"subclass": thermostat, "frames": Film}


@dataclass(kw_only=True)
class Labelled(rl.PPO):
    """It has flags under `normalize`, a Box far from [-1, 1], and `rate` beside `optimizer`."""

    label: str = ""

    def __post_init__(self):
        super().__post_init__()
        self.scratch = nk.Weight(1.0)


@pytest.fixture(autouse=True)
def uncompiled():
    with nk.settings(engine="numpy"):
        yield


def opened(name, path=None):
    return rl.load(path or KEPT / f"agent-{name}-0.1.nk", ENVS.get(name))


def eight_observations(agent):
    def rows(field):
        x = np.arange(8 * int(np.prod(field.shape))).reshape(8, *field.shape)
        return np.sin(x * 1.7) if field.dtype == "float32" else (x * 53 % 251).astype(field.dtype)

    columns = {field.name: rows(field) for field in agent._spaces.fields}
    each = zip(*columns.values())
    return columns, [dict(zip(columns, x)) if x[1:] else x[0] for x in each]


@pytest.mark.parametrize("name", ACTIONS)
def test_it_acts_as_it_did_also_when_saved_again(name, tmp_path):
    opened(name).save(tmp_path / "again.nk")
    for agent in (opened(name), opened(name, tmp_path / "again.nk")):
        columns, observations = eight_observations(agent)
        assert_allclose(agent.policy.predict(columns).ravel(), ACTIONS[name]["best"], 1e-6, 1e-6)
        for kind, explore in [("best", False), ("drawn", True)]:
            agent.reset()
            actions = [agent.act(x, explore=explore) for x in observations]
            assert_allclose(np.ravel(actions), ACTIONS[name][kind], 1e-6, 1e-6)


@pytest.mark.parametrize("kind", ["DQN", "SAC", "PPO", "A2C", "A3C"])
def test_its_network_gives_what_it_gave(kind):
    agent = opened(kind.lower())
    size = agent.network.inputs[0].type.sizes["C"]
    found = agent.network.predict(np.sin(np.arange(2.0 * size)).reshape(2, size))
    assert (type(agent).__name__, agent.steps) == (kind, OUTPUTS[kind]["steps"])
    assert_close(np.concatenate(members(found), None), OUTPUTS[kind]["saved"], "float32")


@pytest.mark.parametrize("name", ACTIONS)
def test_every_array_arrives_and_it_learns_on(name):
    agent, kept = opened(name), arrays_in(KEPT / f"agent-{name}-0.1.nk")
    before, steps = state(agent), agent.steps
    for key, array in kept.items():
        if not key.startswith("replay.") and not (agent.anneal and key.endswith(".rate")):
            assert_array_equal(before[key], array, err_msg=key)
    agent.learn(40, progress=False)
    assert agent.steps == steps + 40
    moved = [abs(x - before[f"network/{key}"]).max() for key, x in agent.network.weights.items()]
    assert max(moved) > 0 and np.isfinite(moved).all()


@pytest.mark.parametrize("name", [name for name, x in ACTIONS.items() if "replay" in x])
def test_each_transition_and_priority_arrives_also_when_saved_again(name, tmp_path):
    """The ring of "frames" has wrapped around. The release gave a checksum of its sorted rows."""
    opened(name).save(tmp_path / "again.nk", replay=True)
    for agent in (opened(name), opened(name, tmp_path / "again.nk")):
        agent.learn(0, progress=False)
        columns = leaves(stored(agent.replay))
        columns += [state(agent)["replay.priorities/value"]] if agent.prioritized else []
        table = np.column_stack([x.reshape(len(x), -1) for x in columns]).astype("float32")
        checksum = zlib.crc32(b"".join(sorted(row.tobytes() for row in table)))
        assert [len(table), checksum] == ACTIONS[name]["replay"]


def test_a_subclass_keeps_its_settings_and_the_rate_that_it_really_had():
    agent = opened("subclass")
    assert (type(agent), agent.label, agent.rate) == (Labelled, "warm", 0.02)


def test_the_first_kept_agent_opens():
    agent = rl.load(KEPT / "agent-v1.nk", Count)
    assert (agent.steps, agent.gamma, len(agent.replay)) == (20, 0.5, 20)
    assert_allclose(agent.network.predict([1]), [1.3811499, 0.8448073], rtol=1e-5)
    assert len(agent.learn(10, progress=False).returns) == 15
