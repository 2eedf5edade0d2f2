"""An agent in a file, a pickle or a copy goes on as it would have, and so does a run in pieces."""

import copy
import pickle
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from rl_agents import Drift, assert_same_network, assert_same_state, quick, state, stored, taught
from rl_tasks import Anything, Count

import netkiln as nk
from netkiln import rl

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize("kind", [rl.PPO, rl.A3C, rl.QRDQN, rl.SAC, rl.TD3])
def test_a_loaded_agent_acts_and_learns_on_as_the_saved_one(kind, tmp_path):
    path, agent = tmp_path / "agent.nk", quick(kind, **({"workers": 1} if kind is rl.A3C else {}))
    steps = {rl.PPO: 32, rl.A3C: 20}.get(kind, 10)  # so many make an update
    taught(agent, steps, total=80)
    agent.save(path, replay=issubclass(kind, rl.OffPolicy))
    loaded = rl.load(path)
    assert type(loaded) is kind and (loaded.steps, loaded.curve) == (agent.steps, agent.curve)
    seen = gym.make(agent.env).reset(seed=0)[0]
    assert_allclose(loaded.policy.predict(seen), agent.act(seen), atol=1e-6)
    agent.close()  # so that both begin new episodes
    assert_same_state(taught(agent, steps), taught(loaded, steps))


@pytest.mark.parametrize(
    ("kind", "env", "settings"),
    [
        (
            rl.PPO,
            Drift(),
            {"envs": 2, "clip": (0.3, 0.1), "middleware": rl.LSTMMiddleware([], units=2)},
        ),
        (rl.DQN, [Drift(), Drift(2.0)], {"replay_size": 17, "prioritized": True, "persistence": 4}),
    ],
    ids=["PPO", "DQN"],
)
def test_a_run_on_tensors_is_the_same_however_it_is_cut(kind, env, settings, tmp_path):
    whole, agent = taught(quick(kind, env, **settings), 32), quick(kind, env, **settings)
    taught(agent, 6, total=32, callbacks=lambda x: x.evaluate(1), every=4).close()
    taught(agent, 12).save(tmp_path / "agent.nk", replay=kind is not rl.PPO)
    assert_same_state(taught(pickle.loads(pickle.dumps(rl.load(tmp_path / "agent.nk"))), 14), whole)


def test_a_run_on_gymnasium_is_the_same_however_it_is_cut_into_calls():
    whole, agent = (quick(rl.PPO, Anything(), rollout=8) for _ in range(2))
    for _ in range(8):
        agent.learn(3, total=24, progress=False)
    assert_same_state(agent, taught(whole, 24))


@pytest.mark.parametrize(
    ("env", "duplicate"),
    [
        (Count(), copy.deepcopy),
        ((Count.observation_space, Count.action_space), lambda x: pickle.loads(pickle.dumps(x))),
    ],
)
def test_a_duplicate_has_all_and_shares_nothing(env, duplicate):
    data = {"data": quick(rl.DQN, Count).record(4)} if isinstance(env, tuple) else {}
    agent = taught(quick(rl.DQN, env), 10, **data)
    twin, before = duplicate(agent), state(agent)
    assert_same_state(twin, agent)
    assert taught(twin, 10, **data).steps == 20
    assert all(np.array_equal(x, before[name]) for name, x in state(agent).items())


def test_loading_replaces_settings(tmp_path):
    path, agent = tmp_path / "agent.nk", quick(rl.DQN, Count, env_kwargs={"length": 50}, gamma=0.5)
    taught(agent, 20).save(path, replay=True)

    def loaded(**settings):
        return rl.load(path, lambda: Count(50), **settings)

    assert_same_network(taught(loaded(rate=0), 10), agent)
    for settings, rate in [({"anneal": False}, agent.rate), ({"optimizer": nk.optim.sgd(7)}, 7)]:
        assert [x for k, x in state(loaded(**settings)).items() if k.endswith(".rate")] == [rate]
    smaller = taught(loaded(replay_size=12, gamma=0.75, envs=2, prioritized=False), 2)
    steps = stored(smaller.replay)
    assert sorted(steps.observation.inputs[0].flat) == [0, 0, *range(10, 20)]
    assert steps.discount.tolist() == [0.75] * 12
    with pytest.raises(nk.UsageError, match="Did you mean 'rate'"):
        loaded(rat=0.1)
    with pytest.raises(nk.FormatError, match="network"):
        loaded(middleware=rl.DenseMiddleware([5]))


def test_a_file_holds_an_id_with_its_arguments(tmp_path):
    quick(rl.A2C, env_kwargs={"max_episode_steps": 3}).save(tmp_path / "agent.nk")
    assert rl.load(tmp_path / "agent.nk").evaluate(2).tolist() == [3, 3]
    other = rl.load(tmp_path / "agent.nk", env_kwargs={"max_episode_steps": 4})
    assert other.evaluate(2).tolist() == [4, 4]
    assert rl.load(tmp_path / "agent.nk", "CartPole-v1").evaluate(1) == 3


def test_saved_arguments_go_only_to_the_function_that_had_them(tmp_path):
    quick(rl.A2C, Count, env_kwargs={"length": 3}, envs=4).save(tmp_path / "agent.nk")
    for env, length in [(Count, 3), (lambda: Count(4), 4), (Count(5), 5)]:
        assert rl.load(tmp_path / "agent.nk", env).evaluate(1) == length


def test_a_file_holds_neither_the_environment_nor_by_default_the_replay(tmp_path):
    path, agent = tmp_path / "agent.nk", quick(rl.DQN, Count)
    agent.learn(40, progress=False)
    agent.save(path)
    assert rl.load(path).act([1]) == agent.act([1])
    with pytest.raises(nk.UsageError, match=r"load\(path, env="):
        rl.load(path).learn(10)
    with pytest.raises(nk.ShapeError, match="same spaces"):
        rl.load(path, "CartPole-v1")
    loaded = rl.load(path, Count)
    assert len(loaded.replay) == 0
    assert len(loaded.learn(40, progress=False).returns) == 40
    with pytest.raises(nk.FormatError, match=r"nk\.rl\.load"):
        nk.load(path)
    for other, message in [(agent.policy, r"nk\.load"), ({}, "no agent"), ({"agent": 1}, "fit")]:
        nk.save(other, path)
        with pytest.raises(nk.FormatError, match=message):
            rl.load(path)


@dataclass(frozen=True)
class Doubling(rl.InputEmbedder):
    def embed(self, scope, x):
        return scope.layer("mix", nk.Dense(3))(2 * x)


@dataclass(kw_only=True)
class Tagged(rl.A2C):
    tag: str = ""
    rollout: int = 3


def test_a_subclass_is_loaded_as_itself_with_its_own_settings(tmp_path):
    path, agent = tmp_path / "agent", Tagged(Count, seed=0, embedders=Doubling())
    agent.learn(48, progress=False)
    agent.tag = "best"
    agent.save(path)
    loaded = rl.load(path)
    assert (type(loaded), loaded.tag, loaded.embedders) == (Tagged, "best", Doubling())
    assert_same_network(agent, loaded)

    class Hidden(rl.A2C):
        def __init__(self, env, tag="", **settings):
            super().__init__(env, **settings)

    with pytest.raises(nk.UsageError, match=r"Cannot save Hidden.*dataclass"):
        Hidden(Count).save(path)
    values = nk.restore({}, path)
    nk.save(values | {"agent": values["agent"] | {"kind": "Gone"}}, path, format="nk")
    with pytest.raises(nk.FormatError, match=r"needs the agent Gone.*define it first"):
        rl.load(path)


@pytest.mark.parametrize("kind", [rl.PPO, rl.SAC])
def test_a_model_among_the_settings_is_saved_with_its_sharing_and_freezing(kind, tmp_path):
    def make():
        seen = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Box(-1, 1, (2,)))
        return Anything(seen, spaces.Box(-1, 1, (1,)) if kind is rl.SAC else None)

    encoder = nk.Sequential(nk.Input(C=2), nk.Dense(4, name="old"), nk.Dense(4), seed=3, name="eye")
    encoder.freeze("old")
    before = dict(encoder.weights)
    agent = quick(kind, make, embedders={"a": encoder, "b": encoder}, merge=nk.Add(), envs=8)
    agent.learn(32, progress=False)
    agent.save(tmp_path / "agent.nk", replay=kind is not rl.PPO)
    loaded = rl.load(tmp_path / "agent.nk", make)
    agent.close()
    for each in (agent, loaded):
        each.learn(32, progress=False)
    assert_same_network(agent, loaded)
    twin = loaded.embedders["a"]
    assert twin is loaded.embedders["b"]
    assert_array_equal(twin.weights["old.kernel"], before["old.kernel"])
    assert_array_equal(twin.weights["dense.kernel"], encoder.weights["dense.kernel"])
    assert not np.array_equal(twin.weights["dense.kernel"], before["dense.kernel"])
