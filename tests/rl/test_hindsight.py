"""Hindsight replay: each step is stored again, for goals that its own episode reached later."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from rl_agents import Hoarder, assert_same_state, quick, stored, taught, vector
from rl_tasks import Count

import netkiln as nk
from netkiln import rl
from netkiln.rl import off_policy

pytestmark = pytest.mark.usefixtures("uncompiled")
PARTS = "achieved_goal", "desired_goal", "observation"


@pytest.fixture(autouse=True)
def soon_relabelled(monkeypatch):
    monkeypatch.setattr(off_policy, "RELABEL_STEPS", 10)


class Walk(gym.Env):
    """It achieves (the number of its episode, the time), and never the goal (-1, -1)."""

    observation_space = spaces.Dict({name: spaces.Box(-1, 1e6, (2,)) for name in PARTS})
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.length = np.float32([self.np_random.integers(10**6), 0]), 3
        self.length += int(self.place[0]) % 3
        return self.seen(), {}

    def step(self, action):
        self.place = self.place + np.float32([0, 1])
        return self.seen(), -1.0, False, bool(self.place[1] == self.length), {}

    def seen(self):
        return dict(zip(PARTS, [self.place, np.float32([-1, -1]), self.place]))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


class OneByOne(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info.get("bonus", 0) - float(any(achieved_goal != desired_goal))

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


def learner(env, **settings):
    return quick(Hoarder, env, hindsight=True, goals=3, **settings)


WAYS = {
    "batched": Walk,
    "one by one": OneByOne,
    **{x: functools.partial(vector, Walk, x, 3) for x in ("NextStep", "SameStep")},
    "async": functools.partial(vector, OneByOne, "Disabled", 3, gym.vector.AsyncVectorEnv),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("way", WAYS)
def test_goals_come_from_later_in_the_same_episode(way):
    agent = taught(learner(WAYS[way]), 20)
    agent.close()
    steps = stored(taught(agent, 10).replay)
    agent.close()
    (before, goal, _), (after, next_goal, _) = steps.observation[0], steps.next_observation[0]
    is_new, is_reached = goal[:, 0] >= 0, (after == goal).all(1)
    assert_array_equal(goal, next_goal)
    assert (after - before == [0, 1]).all()
    assert (goal[is_new, 0] == after[is_new, 0]).all() and (goal[is_new] >= after[is_new]).all()
    assert_array_equal(steps.reward, is_reached - 1.0)
    assert_allclose(steps.discount, 0.95 * ~is_reached)
    assert set(np.unique(before[is_new], axis=0, return_counts=True)[1]) == {3}
    assert (~is_new).sum() == agent.steps and is_new.sum() >= 3 * 15
    assert 0.3 < is_reached[is_new].mean() < 0.7


@pytest.mark.parametrize("terminates", [True, False])
def test_without_compute_terminated_an_arrival_does_what_the_real_ones_did(terminates):
    class Arriving(Walk):
        compute_terminated = None

        def step(self, action):
            seen, *_ = super().step(action)
            has_arrived = bool(self.place[1] == 3)
            return seen, has_arrived - 1.0, has_arrived and terminates, has_arrived, {}

        def seen(self):
            return super().seen() | {"desired_goal": np.float32([self.place[0], 3])}

    steps = stored(taught(learner(Arriving), 10).replay)
    assert len(steps.reward) == 10 + 3 * 9
    assert_allclose(steps.discount, 0.95 * ~(terminates & (steps.reward == 0)))


def test_hindsight_on_tensors_is_right_in_a_wrapped_ring_and_across_a_file(tmp_path):
    settings = {"envs": 2, "replay_size": 12, "anneal": False}
    whole, agent = (learner(rl.envs.BitFlipping(3), **settings) for _ in range(2))
    taught(agent, 14).save(tmp_path / "agent.nk", replay=True)
    assert_same_state(taught(rl.load(tmp_path / "agent.nk"), 16), taught(whole, 30))
    steps = stored(whole.replay)
    achieved, desired, _ = steps.next_observation.inputs
    is_reached = (achieved == desired).all(1)
    assert_array_equal(steps.reward, is_reached - 1.0)
    assert_allclose(steps.discount, 0.95 * ~is_reached)
    assert len(is_reached) == 48 and is_reached.sum() > 12


class NeedsInfo(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["distance"]


class Unjudged(Walk):
    compute_reward = None


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Count, "needs a Dict of observations with the arrays 'achieved_goal'"),
        (Unjudged, "needs an environment with the method compute_reward"),
        (NeedsInfo, "keeps no info.*reads 'distance'"),
        (
            lambda: gym.wrappers.ClipReward(Walk(), -0.5, 0),
            "paid -0.5 where compute_reward gives -1",
        ),
    ],
)
def test_a_task_that_hindsight_cannot_judge_is_refused(env, message):
    with pytest.raises(nk.Error, match=message):
        taught(learner(env), 10)
