"""Recording steps, learning from them offline, and imitating them."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from rl_agents import Hoarder, assert_same_network, quick, stored, taught, vector
from rl_tasks import Anything, Count, Film, Reach, Recall, thermostat

import netkiln as nk
from netkiln import rl
from netkiln.support.trees import leaves

pytestmark = pytest.mark.usefixtures("uncompiled")
SPACES = Count.observation_space, Count.action_space
DATA = {
    "observations": [[0], [1], [10], [11], [20], [21]],
    "actions": [0, 1, 1, 0, 0, 1],
    "rewards": [1, 2, 3, 4, 5, 6],
    "terminations": [0, 1, 0, 0, 0, 0],
    "truncations": [0, 0, 0, 1, 0, 0],
}


def held(agent, data):
    """The transitions that it learns from."""
    agent.learn(0, data=data, progress=False)
    return stored(agent._recording[1])


@pytest.mark.parametrize("mode", [None, "NextStep"])
def test_a_recording_has_each_environments_steps_together(mode):
    env = vector(lambda: Count(3, True), mode) if mode else lambda: Count(3, True)
    data = quick(rl.A2C, env, envs=2).record(9)
    assert data["observations"].ravel().tolist() == [0, 1, 2, 0, 1, 0, 1, 2, 0]
    assert_array_equal(data["next_observations"], data["observations"] + 1)
    assert np.flatnonzero(data["terminations"]).tolist() == [2, 7]
    assert np.flatnonzero(data["truncations"]).tolist() == [4, 8]
    assert data["rewards"].tolist() == [1] * 9 and data["actions"].shape == (9,)


def test_without_next_observations_a_step_that_was_cut_leads_nowhere():
    steps = held(quick(rl.DQN, SPACES, gamma=0.5), DATA)
    assert steps.reward.tolist() == [1, 2, 3, 5] and steps.discount.tolist() == [0.5, 0, 0.5, 0.5]
    assert steps.next_observation.inputs[0][[0, 2, 3], 0].tolist() == [1, 11, 21]


def test_data_as_users_hold_it_gives_the_same_transitions(tmp_path, rng):
    pandas = pytest.importorskip("pandas")
    agent = quick(rl.SAC, thermostat)
    data = agent.record(12, explore=True)
    expected = held(agent, data)
    assert_allclose(expected.action, (data["actions"] - [23, 1.45]) / [7, 1.55], atol=1e-5)

    def each(function):
        return {
            name: {k: function(v) for k, v in x.items()} if isinstance(x, dict) else function(x)
            for name, x in data.items()
        }

    names = {"terminations": "terminals", "truncations": "timeouts"}
    rows = {
        name: [dict(zip(x, row)) for row in zip(*x.values())] if isinstance(x, dict) else list(x)
        for name, x in data.items()
    }
    order = rng.permutation(12)
    for given, places in [
        (each(np.ndarray.tolist), ...),
        (each(np.float64), ...),
        (each(lambda x: x.reshape(12, -1)), ...),
        ({names.get(name, name): x for name, x in data.items()} | {"infos": None}, ...),
        (rows, ...),
        (pandas.DataFrame(rows), ...),
        (each(lambda x: x[order]), order),
    ]:
        for found, wanted in zip(leaves(held(agent, given)), leaves(expected), strict=True):
            assert_allclose(found, wanted[places], atol=1e-6)
    np.savez(tmp_path / "steps.npz", **DATA)
    assert len(held(quick(rl.DQN, SPACES), np.load(tmp_path / "steps.npz")).reward) == 4


def test_images_and_masks_are_held_as_they_were_recorded(rng):
    agent = quick(rl.DQN, Film, layout="C H W", embedders=rl.InputEmbedder())
    for data in [agent.record(12, seed=seed) for seed in range(2)]:  # one replaces the other
        data["masks"] = np.eye(2)[rng.integers(2, size=12)]
        steps = held(agent, data)
        assert_array_equal(steps.observation.inputs[0], data["observations"]["screen"])
        assert_array_equal(steps.next_observation.inputs[0], data["next_observations"]["screen"])
        assert_array_equal(steps.observation.mask, data["masks"])
        expected = np.where(data["truncations"][:, None], 1, np.roll(data["masks"], -1, 0))
        assert_array_equal(steps.next_observation.mask, expected)


@pytest.mark.parametrize("kind", [rl.DQN, rl.TD3])
def test_offline_learning_goes_on_across_a_file_and_then_online(kind, tmp_path):
    env = Count if kind is rl.DQN else Reach
    whole, agent = (quick(kind, env, prioritized=False) for _ in range(2))
    data = quick(kind, env, seed=1).record(12, explore=True)
    taught(agent, 3, data=data, total=6).save(tmp_path / "agent.nk")
    agent = taught(rl.load(tmp_path / "agent.nk", env), 3, data=data)
    assert_same_network(agent, taught(whole, 6, data=data))
    assert (agent.steps, agent.curve.returns, len(agent.replay)) == (6, [], 0)
    assert len(taught(agent, 14).replay) == 14 and not agent.is_offline


def test_masks_in_a_recording_leave_an_environment_without_them_as_it_was():
    agent = taught(quick(Hoarder, Count), 3)
    agent.update = lambda batch: None
    taught(agent, 1, data=DATA | {"masks": np.ones((6, 2))}).close()
    assert len(taught(agent, 3).replay) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [1, 2]}, "rewards must hold 6 numbers"),
        ({"rewards": [1, 2, np.nan, 4, 5, 6]}, "rewards holds nan in row 2"),
        ({"terminations": list("abcdef")}, "terminations must hold 6 numbers"),
        ({"actions": [0, 1, 2, 0, 0, 0]}, r"action \[2\] in row 2 lies outside its space"),
        ({"actions": [0.5] * 6}, "lies outside its space"),
        ({"actions": [0] * 5}, "There must be 6 actions"),
        ({"actions": np.eye(2)[[0] * 6]}, r"shape \(\) of its space"),
        ({"actions": [[0], [1, 1], 0, 0, 0, 0]}, "There must be 6 actions"),
        ({"next_observations": [[0]]}, "a row for each of 6 steps"),
        ({"observations": [[np.inf]] * 6}, "infinity"),
        ({"truncations": [1] * 6, "terminations": [0] * 6}, "Add next_observations"),
        ({"masks": np.ones((6, 3))}, "must have 2 entries"),
        ({"rewards": None}, "data needs 'rewards'"),
    ],
)
def test_bad_data_is_named(change, message):
    data = {name: x for name, x in (DATA | change).items() if x is not None}
    with pytest.raises(nk.Error, match=message):
        quick(rl.DQN, SPACES).learn(1, data=data)


def test_an_agent_without_a_replay_points_to_imitation():
    with pytest.raises(nk.UsageError, match=r"agent\.imitate"):
        quick(rl.PPO, SPACES).learn(1, data=DATA)


@pytest.mark.parametrize(
    ("kind", "space", "actions"),
    [
        (rl.PPO, spaces.Box(16, 30), [[18], [24.4]]),
        (rl.A2C, spaces.MultiDiscrete([2, 3], start=[4, 0]), [[5, 0], [4, 2]]),
        (rl.SAC, spaces.Box(16, 30), [[18], [24.4]]),
        (rl.TD3, spaces.Box(-2, 0, ()), [-0.5, -1.5]),
        (rl.QRDQN, spaces.Discrete(3, start=1), [3, 1]),
    ],
)
def test_a_clone_takes_the_recorded_actions(kind, space, actions):
    seen = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 9)])
    agent, observations = quick(kind, Anything(seen, space)), [(0, [1.0]), (1, [0.0])]
    history = agent.imitate(observations, actions, epochs=80, rate=0.05, progress=False)
    assert len(history["loss"]) == 80
    assert_allclose(agent.act(observations), actions, rtol=0.03)


def test_a_recurrent_clone_learns_from_episodes_of_any_length():
    agent = quick(rl.PPO, Recall, middleware=rl.LSTMMiddleware([], units=4))
    episodes, actions = [[0, 2, 2], [1, 2]], [[0, 0, 0], [1, 1]]
    agent.imitate(episodes, actions, epochs=30, rate=0.1, progress=False)
    assert [agent.policy.predict(x).tolist() for x in episodes] == actions
    with pytest.raises(nk.UsageError, match="imitates episodes"):
        agent.imitate(np.zeros(3), np.zeros(3))
