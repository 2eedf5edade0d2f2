"""A user's agent on each base learns, reports and is saved like the library's own."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from rl_agents import LINEAR, Drift, assert_same_state, quick, taught
from rl_tasks import Anything, Count

import netkiln as nk
from netkiln import rl

pytestmark = pytest.mark.usefixtures("uncompiled")


@dataclass(kw_only=True)
class Online(rl.Agent):
    """Q-learning from a replay of its own, with parts under names that a file uses too."""

    learning_rate: float = 0.5

    def build(self):
        self.network = self.make_network(q=rl.QHead(self.action_size))
        self.replay, self.ticks = rl.Replay(8), nk.Weight(0.0)
        self._means = {"reward": [nk.Weight(0.0)]}
        self.bind("network", self.network, nk.optim.sgd(self.learning_rate))
        self.bind("mean", self._means["reward"][0], nk.optim.sgd(0.25))

    def remember(self, transition):
        self.replay.add(transition)
        self.ticks.set(self.ticks + 1)
        return self.steps > 2

    def train(self):
        batch = self.replay.sample(4)
        error = rl.chosen(self.network(*batch.observation.inputs), batch.action) - batch.reward
        self.minimize("network", (error**2).mean())
        self.minimize("mean", -self._means["reward"][0])
        self.report(error=abs(error))


@dataclass(kw_only=True)
class Reinforce(rl.OnPolicy):
    rollout: int = 2

    def update(self, rollout):
        policy, _ = self.assess(rollout)
        loss = -(policy.log_probability(rollout.action) * rollout.advantage).mean()
        self.minimize("network", loss)
        self.report(error=loss)


@dataclass(kw_only=True)
class Bandit(rl.OffPolicy):
    replay_size: int = 8
    warm_up: int = 2

    def build(self):
        self.network = self.make_network(q=rl.QHead(self.action_size))
        self.bind("network", self.network)

    def update(self, batch):
        error = rl.chosen(self.network(*batch.observation.inputs), batch.action) - batch.reward
        self.minimize("network", (error**2).mean())
        self.report(error=abs(error))


def paying():
    """The second action pays 1, and the first nothing."""
    return Anything(Count.action_space)


@pytest.mark.parametrize("kind", [Online, Reinforce, Bandit])
def test_it_learns_and_goes_on_from_its_file(kind, tmp_path):
    agent = taught(quick(kind, paying, gamma=0, rate=0.2), 32, total=64)
    assert agent.evaluate(1) == 5 and agent.curve.signals["error"].steps == [32]
    agent.save(tmp_path / "agent.nk", replay=kind is not Reinforce)
    agent.close()
    loaded = rl.load(tmp_path / "agent.nk", paying)
    assert type(loaded) is kind
    assert_same_state(taught(loaded, 16), taught(agent, 16))


@pytest.mark.parametrize("env", [Count, Drift()], ids=["python", "tensors"])
def test_its_own_chains_parts_and_replay_are_kept(env, tmp_path):
    agent = taught(Online(env, anneal=False, learning_rate=0.0, **LINEAR), 6)
    agent.save(tmp_path / "agent.nk", replay=True)
    agent = taught(rl.load(tmp_path / "agent.nk", env), 1)
    assert (agent.learning_rate, agent.ticks.numpy(), len(agent.replay)) == (0, 7, 7)
    assert_allclose(agent._means["reward"][0].numpy(), 5 * 0.25)  # none in the first two steps
    assert not np.any(agent.network.weights["q_head.bias"])


@pytest.mark.parametrize("env", [Count, Drift()], ids=["python", "tensors"])
def test_remember_may_give_a_plain_bool_but_not_nothing(env):
    def giving(value):
        class Own(Online):
            def remember(self, transition):
                super().remember(transition)
                return value

        return taught(Own(env, anneal=False, **LINEAR), 2)._means["reward"][0].numpy()

    assert (giving(True), giving(False)) == (0.5, 0)
    with pytest.raises(nk.UsageError, match="remember must give whether to train"):
        giving(None)


@pytest.mark.parametrize(
    ("base", "hooks", "message"),
    [
        (rl.Agent, {"build": lambda self: None}, "build must set self.network"),
        (rl.Agent, {"build": Bandit.build}, r"must define remember\(self, transition\)"),
        (rl.OnPolicy, {}, r"must define update\(self, rollout\)"),
        (rl.OffPolicy, {"build": Bandit.build}, r"must define update\(self, batch\)"),
        (Bandit, {"update": lambda self, x: self.minimize("net", x.reward)}, "'network'"),
        (Bandit, {"update": lambda self, x: self.report(loss=1.0)}, "must be a tensor"),
    ],
)
def test_a_missing_or_wrong_hook_is_named(base, hooks, message):
    with pytest.raises(nk.UsageError, match=message):
        type("Own", (base,), hooks)(Count, **LINEAR).learn(1)
