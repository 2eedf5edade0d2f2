"""What counts as an episode, on the curve and in an evaluation."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from rl_agents import MODES, Hoarder, quick, stored, taught, vector
from rl_tasks import Count

from netkiln import rl
from netkiln.rl import agent as agents

pytestmark = pytest.mark.usefixtures("uncompiled")


def idler(env):
    return quick(Hoarder, env)


class Lives(gym.Wrapper):
    """Every second step ends an episode, but only the end of the game really resets it."""

    is_over = True

    def reset(self, **arguments):
        if self.is_over:
            self.seen = self.env.reset(**arguments)[0].copy()
        return self.seen, {}

    def step(self, action):
        seen, reward, _, self.is_over, info = self.env.step(action)
        self.seen = seen.copy()
        return self.seen, reward, bool(seen[0] % 2 == 0), self.is_over, info


def recorded(key="episode"):
    return wrappers.TransformReward(wrappers.RecordEpisodeStatistics(Count(6), 9, key), np.negative)


WRAPPED = {"rewards": recorded, "key": lambda: recorded("own"), "lives": lambda: Lives(recorded())}


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("name", WRAPPED)
def test_recorded_statistics_take_the_place_of_wrapped_rewards(name, mode):
    agent = taught(idler(vector(WRAPPED[name], mode) if mode else WRAPPED[name]()), 24)
    assert agent.curve.returns == agent.curve.lengths == [6] * 4
    assert agent.evaluate(3).tolist() == [6] * 3


@pytest.mark.parametrize("mode", [None, *MODES])
def test_an_episode_that_the_recorder_does_not_see_end_still_counts(mode):
    def make():
        return wrappers.TimeLimit(wrappers.RecordEpisodeStatistics(Count(9)), 3)

    assert idler(vector(make, mode) if mode else make).evaluate(3).tolist() == [3] * 3


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_vector_may_have_the_recorder_and_give_a_list_of_infos(mode):
    env = vector(lambda: wrappers.TransformObservation(Count(3), np.copy, None), mode)
    env = wrappers.vector.TransformReward(wrappers.vector.RecordEpisodeStatistics(env), np.negative)
    agent = taught(idler(wrappers.vector.DictInfoToList(env)), 12)
    steps = stored(agent.replay)
    assert agent.curve.returns == [3] * 4 and steps.reward.tolist() == [-1] * 12
    assert steps.next_observation.inputs[0].ravel().tolist() == [1, 1, 2, 2, 3, 3] * 2


@pytest.mark.parametrize("mode", [None, *MODES])
def test_episodes_finish_though_evaluation_shares_their_environment(mode):
    env, scores = vector(lambda: Count(14), mode) if mode else Count(14), []
    agent = taught(idler(env), 30, callbacks=lambda x: scores.extend(x.evaluate(1)), every=10)
    assert agent.curve.returns == [14] * 2 and scores == [14] * 3


def test_evaluation_ends_without_a_time_limit(monkeypatch):
    monkeypatch.setattr(agents, "LONGEST_EPISODE", 20)
    with pytest.warns(RuntimeWarning, match="3 had not ended after 20 steps.*max_steps"):
        assert quick(rl.DQN, Count(-1)).evaluate(3).tolist() == [20] * 3
    assert quick(rl.DQN, wrappers.TimeLimit(Count(-1), 30)).evaluate(1) == 30
    with pytest.warns(RuntimeWarning, match="after 4 steps"):
        assert quick(rl.DQN, rl.envs.CartPole()).evaluate(2, max_steps=4).tolist() == [4, 4]


def test_cutting_one_episode_drops_no_other():
    """The ones that were running would be the longer ones."""

    class Growing(Count):
        def reset(self, **arguments):
            self.length += 2
            return super().reset(**arguments)

    env = gym.vector.SyncVectorEnv([lambda: Count(-1), lambda: Growing(0)])
    with pytest.warns(RuntimeWarning, match="Of the 4 episodes, 2 had"):
        assert idler(env).evaluate(4, max_steps=5).tolist() == [5, 2, 5, 4]


def test_evaluation_opens_no_more_environments_than_training_and_closes_only_its_own():
    made = []

    class Tracked(Count):
        closed = False

        def close(self):
            self.closed = True

    def make():
        made.append(Tracked())
        return made[-1]

    agent = rl.A2C(make, envs=1)
    agent.evaluate(3)
    agent.evaluate(3, env=make)
    agent.evaluate(3, env=lambda: made[0])
    assert [x.closed for x in made] == [False, False, True]
