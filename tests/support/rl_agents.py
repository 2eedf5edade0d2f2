"""Agents that are quick to run on the NumPy engine, and ways to look into them."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from comparisons import assert_same_weights

import netkiln as nk
from netkiln import rl
from netkiln.checkpoint import container
from netkiln.rl.replay import ring_of
from netkiln.rl.transitions import mapped, zeros
from netkiln.support import trees

ENGINE = nk.config.current().engine
"""That of the whole run of tests."""
MODES = ["NextStep", "SameStep", "Disabled"]
SMALL = {"seed": 0, "middleware": rl.DenseMiddleware([4], activation="tanh")}
LINEAR = {"seed": 0, "middleware": rl.DenseMiddleware("empty"), "gamma": 0.9}
PACE = {"warm_up": 10, "train_every": 10, "updates": 1, "batch_size": 8}
REPLAYING = PACE | {"replay_size": 64, "persistence": 1}
DEEP_Q = REPLAYING | {"n_steps": 2, "target_every": 3}
QUICK = {
    rl.PPO: {"rollout": 4, "epochs": 1},
    rl.A3C: {"workers": 2, "rollout": 5},
    rl.A2C: {"rollout": 5},
    rl.QRDQN: DEEP_Q | {"quantiles": 3},
    rl.DQN: DEEP_Q,
    rl.SAC: REPLAYING,
    rl.TD3: REPLAYING,
}


def quick(kind, env=None, **settings):
    usual = next((x for base, x in QUICK.items() if issubclass(kind, base)), {})
    env = env or ("Pendulum-v1" if issubclass(kind, rl.SAC | rl.TD3) else "CartPole-v1")
    return kind(env, **SMALL | usual | settings)


def taught(agent, steps, **arguments):
    agent.learn(steps, progress=False, **arguments)
    return agent


def vector(make, mode, count=2, kind=gym.vector.SyncVectorEnv):
    return kind([make] * count, autoreset_mode=mode)


def arrays_in(path):
    return container.read(Path(path))["state"].arrays


def state(agent):
    """Every array of its file but the signals, which each call of `learn` ends with."""
    with tempfile.TemporaryDirectory() as folder:
        agent.save(path := Path(folder) / "agent.nk", replay=hasattr(agent, "replay"))
        arrays = arrays_in(path)
        return {name: np.array(arrays[name]) for name in sorted(arrays) if "signal" not in name}


def assert_same_state(first, second):
    assert_same_weights(state(first), state(second))


def assert_same_network(first, second):
    assert_same_weights(first.network.weights, second.network.weights)


def stored(replay):
    """All its transitions, by row."""
    return nk.compile(rows="N")(lambda rows: ring_of(replay).read(rows))(np.arange(len(replay)))


def drawn(replay, size):
    return nk.compile(seed=0)(lambda: replay.sample(size))()


@dataclass(frozen=True)
class Drift(rl.Environment):
    """The least task on tensors: from a random place, an action pushes on by so much."""

    push: float = 1.0
    time_limit = 5
    observation_space, action_space = gym.spaces.Box(0, 99), gym.spaces.Discrete(2)

    def reset(self):
        return nk.ops.uniform(C=1)

    def step(self, place, action):
        return place + self.push * action, place.sum(), False

    def observe(self, place):
        return place


class Watch:
    """It keeps tensors of a traced method, so that a test can read their latest values."""

    def __call__(self, tensors):
        if not hasattr(self, "variables"):
            self.variables = mapped(lambda x: zeros(x.dtype, **x.extents), tensors)
        for variable, x in zip(trees.leaves(self.variables), trees.leaves(tensors)):
            variable.set(x)

    @property
    def latest(self):
        return mapped(lambda x: x.numpy(), self.variables)


@dataclass(eq=False, kw_only=True)
class Hoarder(rl.OffPolicy):
    """It fills its replay by a policy that never learns, which is quick to trace."""

    replay_size: int = 64

    def build(self):
        self.network = self.make_network(q=rl.QHead(self.action_size))

    def train(self):
        pass


@dataclass(eq=False, kw_only=True)
class Onlooker(rl.OnPolicy):
    """In place of an update, `watch` gets the rollout with today's log probabilities and values."""

    def build(self):
        super().build()
        self.watch = Watch()

    def update(self, rollout):
        policy, value = self.assess(rollout)
        self.watch((rollout._replace(length=None), policy.log_probability(rollout.action), value))

    def valid_steps(self):
        rollout, *_ = found = self.watch.latest
        return found if rollout.valid is None else mapped(lambda x: x[rollout.valid], found)
