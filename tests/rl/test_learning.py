"""Short seeded runs on the native engine. The long ones are in benchmarks/reinforcement."""

import pytest
from rl_tasks import Quadrant, Reach, Recall

from netkiln import rl


def score(agent, steps, episodes):
    agent.learn(steps, progress=False)
    return agent.evaluate(episodes).mean()


@pytest.mark.parametrize(("kind", "steps"), [(rl.PPO, 10_240), (rl.A2C, 20_000)])
def test_the_pole_stays_up_far_longer_than_by_chance(kind, steps):
    assert score(kind("CartPole-v1", seed=0), steps, 8) > 100


@pytest.mark.parametrize(("kind", "steps"), [(rl.PPO, 20_480), (rl.SAC, 1500)])
def test_continuous_actions_are_learned(kind, steps):
    assert score(kind(Reach, seed=0, rate=3e-3), steps, 40) > -0.15  # ignoring the input gets -0.5


def test_concurrent_workers_learn():
    class Repeat(Recall):
        def step(self, action):
            return 2, float(action == self.cue), True, False, {}

    assert score(rl.A3C(Repeat, seed=0), 8000, 40) == 1


def test_dqn_learns_from_pixels():
    settings = {"warm_up": 100, "train_every": 4, "updates": 1, "batch_size": 32, "rate": 1e-3}
    agent = rl.DQN(Quadrant, seed=0, prioritized=True, replay_size=4000, **settings)
    assert isinstance(agent.network.layers["image_embedder"], rl.ImageEmbedder)
    assert score(agent, 1200, 100) >= 0.95


def test_recurrent_ppo_remembers():
    agent = rl.PPO(
        Recall, seed=0, middleware=rl.LSTMMiddleware([], units=16), shared=True, rate=1e-2
    )
    assert score(agent, 8192, 100) == 1
