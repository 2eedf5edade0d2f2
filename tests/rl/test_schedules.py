"""What changes over a run: rates, clipping, the KL bound, and the draws of exploration."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from rl_agents import LINEAR, assert_same_network, quick, state, taught
from rl_tasks import Anything, Count, Reach

import netkiln as nk
from netkiln import rl
from netkiln.rl.clock import Clock
from netkiln.rl.noise import HeldNoise

pytestmark = pytest.mark.usefixtures("uncompiled")


@dataclass(eq=False, kw_only=True)
class Sliding(rl.OnPolicy):
    """Each update of 4 steps moves a bias by just its rate, and notes a schedule from 3 to 1."""

    envs: int = 1
    rollout: int = 4

    def build(self):
        super().build()
        self.noted = nk.Weight(0.0)

    def update(self, rollout):
        self.minimize("network", -self.network.variables["value.value_head.bias"].sum())
        self.noted.set(self.scheduled((3, 1)))


def updates(agent, steps, **arguments):
    """The rate and the scheduled value of each."""
    found = []

    def note(agent):
        found.append([agent.network.weights["value.value_head.bias"].item(), agent.noted.numpy()])

    note(agent)
    agent.learn(steps, callbacks=note, every=4, progress=False, **arguments)
    biases, noted = np.array(found).T
    return np.diff(biases), noted[1:]


def sliding(**settings):
    return Sliding(Count, optimizer=nk.optim.sgd(1.0), **settings, **LINEAR)


def test_schedules_span_the_run_and_the_last_update_counts():
    assert_allclose(updates(sliding(), 16), [[1, 0.75, 0.5, 0.25], [3, 2.5, 2, 1.5]])


@pytest.mark.parametrize("anneal", [True, False])
def test_rate_counts_beside_an_optimizer(anneal):
    assert_allclose(updates(sliding(rate=0.5, anneal=anneal), 8)[0], [0.5, 0.25 if anneal else 0.5])


def test_a_resumed_run_goes_on_with_its_schedules(tmp_path):
    path = tmp_path / "agent.nk"
    taught(sliding(), 16, callbacks=lambda x: x.steps == 8 and x.save(path), every=4)
    assert_allclose(updates(rl.load(path, Count), 8)[0], [0.5, 0.25])
    assert_allclose(updates(rl.load(path, Count, rate=4), 8)[0], [2, 1])
    assert_allclose(updates(rl.load(path, Count), 8, total=32)[0], [0.75, 0.625])


def test_a_loop_of_calls_neither_restarts_the_rate_nor_starves():
    agent = sliding()
    rates = np.concatenate([updates(agent, 4)[0] for _ in range(12)])
    assert rates[0] == 1 and (abs(rates[1:] - 0.5) < 0.01).all()
    with pytest.raises(nk.UsageError, match="48 steps already"):
        agent.learn(4, total=40)


def test_target_kl_ends_the_updates_on_each_rollout():
    def learned(**settings):
        return taught(quick(rl.PPO, Reach, rate=0.05, **settings), 64)

    assert_same_network(learned(epochs=3, target_kl=1e-7), once := learned(epochs=1))
    with pytest.raises(AssertionError):
        assert_same_network(learned(epochs=3, target_kl=1e3), once)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (
            rl.PPO,
            "policy_loss value_loss entropy kl clip_fraction explained_variance gradient_norm",
        ),
        (rl.DQN, "q_loss q epsilon gradient_norm rate steps_per_second"),
        (
            rl.SAC,
            "q_loss q actor_loss entropy temperature actor_gradient_norm critics_gradient_norm",
        ),
    ],
)
def test_updates_leave_their_signals_on_the_curve(kind, names):
    signals = taught(quick(kind, Reach if kind is rl.SAC else Anything, envs=8), 32).curve.signals
    for name in names.split():
        assert signals[name].steps == [32] and np.isfinite(signals[name].values).all()


def test_updates_come_at_their_pace_with_any_number_of_environments():
    for envs in (1, 8):
        agent = taught(quick(rl.DQN, Count, envs=envs, warm_up=9, train_every=3, updates=1), 16)
        assert nk.compile()(lambda agent=agent: agent.update_count)() == 3  # at 9, 12 and 15
        assert len(state(agent)["replay.reward/value"]) == 16


def test_held_noise_is_white_at_each_step_and_lasts_for_each_length_equally():
    clock = Clock(0)

    @nk.compile()
    def draw():
        noise, like = HeldNoise(clock, 2000, 8), nk.ops.constant(0.0).expand(N=2000, C=2)
        clock.ticks.set(clock.ticks + 1)
        return nk.ops.concat([noise.normal(like), (noise.uniform(like) - 0.5) * 12**0.5])

    x = np.array([draw() for _ in range(32)])
    assert_allclose(np.cov(x.reshape(-1, 4).T), np.eye(4), atol=0.03)
    assert_allclose([x.mean(), np.mean(x[..., :2] ** 4) / 3], [0, 1], atol=0.04)
    assert abs(np.mean(x[:, 1:] * x[:, :-1])) < 0.02  # of neighbouring environments
    for lag in (1, 2, 5, 8):
        expected = np.mean([max(1 - lag / length, 0) for length in (1, 2, 4, 8)])
        assert np.mean(x[lag:] * x[:-lag]) == pytest.approx(expected, abs=0.02)
