"""Agents as users meet them: spaces, files, callbacks and bad input."""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import matplotlib
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from rl_tasks import Anything, Count, Reach, Recall

import netkiln as nk
from benchmarks.reinforcement import learning
from examples import atari
from netkiln import rl

pytestmark = pytest.mark.usefixtures("uncompiled")
REPLAYING = {"warm_up": 10, "train_every": 10, "updates": 2, "batch_size": 8}
QUICK = {
    rl.PPO: {"rollout": 4, "epochs": 2},
    rl.A2C: {},
    rl.A3C: {"workers": 2},
    rl.DQN: REPLAYING | {"n_steps": 2, "prioritized": True, "dueling": True, "target_every": 3},
    rl.SAC: REPLAYING,
}
LOPSIDED = spaces.Box(np.array([[0.1, -3]]), np.array([[0.2, 7]]), dtype=np.float64)


def quick(kind, env=None, **settings):
    env = env or ("Pendulum-v1" if kind is rl.SAC else "CartPole-v1")
    return kind(env, **{"seed": 0, **QUICK[kind], **settings})


def assert_same_weights(first, second):
    for name, value in first.network.weights.items():
        assert_array_equal(second.network.weights[name], value)


@pytest.mark.parametrize(
    ("kind", "space"),
    [
        (rl.DQN, spaces.Discrete(3, start=-1)),
        (rl.PPO, spaces.MultiDiscrete([[2, 3]], start=[[4, -2]], dtype=np.int16)),
        (rl.A2C, spaces.MultiBinary(3)),
        (rl.A3C, spaces.Box(-np.inf, np.inf, (2,))),
        (rl.PPO, LOPSIDED),
        (rl.SAC, LOPSIDED),
    ],
    ids=str,
)
def test_actions_lie_in_their_space_and_the_policy_gives_them(kind, space):
    def make():
        inner = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2, 2), np.float64)])
        return Anything(spaces.Dict(x=inner, bits=spaces.MultiBinary(2)), space)

    agent = quick(kind, make)
    agent.learn(64, progress=False)
    seen = make().reset(seed=0)[0]
    for action in (agent.act(seen, explore=True), best := agent.act(seen)):
        assert action in space and action.dtype == space.dtype
    served = agent.policy.predict({"x.0": seen["x"][0], "x.1": seen["x"][1], "bits": seen["bits"]})
    assert served.shape == space.shape
    assert_allclose(served, best, atol=1e-6)
    assert agent.evaluate(11).shape == (11,)


@pytest.mark.parametrize("kind", [rl.PPO, rl.A2C, rl.DQN, rl.SAC])
def test_a_seed_repeats_a_run_whatever_is_evaluated_meanwhile(kind):
    env = Reach if kind is rl.SAC else Anything
    first, second, other = quick(kind, env), quick(kind, env), quick(kind, env, seed=1)
    first.learn(110, progress=False)
    second.learn(110, callbacks=[lambda agent: agent.evaluate(1)], every=100, progress=False)
    assert_same_weights(first, second)
    with pytest.raises(AssertionError):
        assert_same_weights(quick(kind, env), other)


@pytest.mark.parametrize("kind", QUICK)
def test_a_loaded_agent_acts_and_learns_on_as_the_saved_one(kind, tmp_path):
    path, agent = tmp_path / "agent.nk", quick(kind, **({"workers": 1} if kind is rl.A3C else {}))
    agent.learn(100, progress=False)
    agent.save(path, replay=kind in (rl.DQN, rl.SAC))
    loaded = rl.load(path)
    assert type(loaded) is kind and (loaded.steps, loaded.curve) == (agent.steps, agent.curve)
    seen = gym.make(agent.env).reset(seed=0)[0]
    assert_allclose(loaded.policy.predict(seen), agent.act(seen), atol=1e-6)
    agent.close()  # so that both begin new episodes
    for each in (agent, loaded):
        each.learn(100, progress=False)
    assert_same_weights(agent, loaded)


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
    assert loaded._replay.transitions == 0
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
    assert_same_weights(agent, loaded)

    class Hidden(rl.A2C):
        def __init__(self, env, tag="", **settings):
            super().__init__(env, **settings)

    with pytest.raises(nk.UsageError, match=r"Cannot save Hidden.*dataclass"):
        Hidden(Count).save(path)
    values = nk.restore({}, path)
    nk.save(values | {"agent": values["agent"] | {"kind": "Gone"}}, path, format="nk")
    with pytest.raises(nk.FormatError, match=r"needs the agent Gone.*define it first"):
        rl.load(path)


@pytest.mark.parametrize("kind", [rl.PPO, rl.DQN, rl.SAC])
def test_a_model_among_the_settings_is_saved_with_its_sharing_and_freezing(kind, tmp_path):
    def make():
        seen = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Box(-1, 1, (2,)))
        return Anything(seen, spaces.Box(-1, 1, (1,)) if kind is rl.SAC else None)

    encoder = nk.Sequential(nk.Input(C=2), nk.Dense(4, name="old"), nk.Dense(4), seed=3, name="eye")
    encoder.freeze("old")
    before = dict(encoder.weights)
    agent = quick(kind, make, embedders={"a": encoder, "b": encoder}, merge=nk.Add())
    agent.learn(32, progress=False)
    agent.save(tmp_path / "agent.nk", replay=kind is not rl.PPO)
    loaded = rl.load(tmp_path / "agent.nk", make)
    agent.close()
    for each in (agent, loaded):
        each.learn(32, progress=False)
    assert_same_weights(agent, loaded)
    twin = loaded.embedders["a"]
    assert twin is loaded.embedders["b"]
    assert_array_equal(twin.weights["old.kernel"], before["old.kernel"])
    assert_array_equal(twin.weights["dense.kernel"], encoder.weights["dense.kernel"])
    assert not np.array_equal(twin.weights["dense.kernel"], before["dense.kernel"])


def test_a_kept_agent_opens():
    """The file is a promise: it is never written again."""
    agent = rl.load(Path(__file__).with_name("agent-v1.nk"), Count)
    assert (agent.steps, agent.gamma, agent._replay.transitions) == (20, 0.5, 20)
    assert_allclose(agent.network.predict([1]), [1.3811499, 0.8448073], rtol=1e-5)
    assert len(agent.learn(10, progress=False).returns) == 15


def test_a_squashed_policy_spans_bounds_whose_width_overflows():
    agent = rl.SAC(Anything(None, spaces.Box(-3e38, 3e38, (1,))), seed=0)
    assert_allclose(agent.policy.predict([1, 0, 1]), agent.act([1, 0, 1]), rtol=1e-4)


def test_a_recurrent_policy_gives_the_actions_of_a_whole_episode(tmp_path, rng):
    agent = quick(rl.PPO, Reach, middleware=rl.LSTMMiddleware([4], units=4))
    agent.network.weights["policy.gaussian_head.bias"] = [3]
    agent.save(tmp_path / "agent.nk")
    seen = rng.normal(size=(4, 1))
    for each in (agent, agent, rl.load(tmp_path / "agent.nk")):
        each.reset()
        assert_allclose([each.act(x) for x in seen], agent.policy.predict(seen), atol=1e-6)


def test_callbacks_progress_and_the_curve(capsys):
    matplotlib.use("agg")
    agent, steps = quick(rl.A2C, Count), []
    watching = [lambda x: steps.append(x.steps), lambda x: x.steps > 250 and x.stop()]
    curve = agent.learn(1000, callbacks=watching, every=100)
    assert steps == [120, 200, 320]
    assert "return 2" in capsys.readouterr().err
    assert_array_equal(curve.plot().axes[0].lines[1].get_ydata(), [2] * 160)


def test_one_environment_serves_for_training_and_evaluation():
    agent = quick(rl.DQN, Count(7))
    agent.learn(300, callbacks=[lambda x: x.evaluate(2)], every=100, progress=False)
    assert set(agent.curve.returns) == {7}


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


def test_a_reward_may_be_an_array_of_one_number_and_an_observation_float64():
    def loosely(x, reward, *rest):
        return x.astype("float64"), np.array([reward]), *rest

    first, second = (quick(rl.A2C, x) for x in (lambda: Faulty(loosely), lambda: Count(50)))
    for agent in (first, second):
        agent.learn(40, progress=False)
    assert_same_weights(first, second)


class Faulty(Count):
    def __init__(self, fault):
        super().__init__(50)
        self.fault = fault

    def step(self, action):
        result = super().step(action)
        return self.fault(*result) if self.buffer[0] == 2 else result


@pytest.mark.parametrize("kind", [rl.PPO, rl.DQN, rl.A3C])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda x, _, *rest: (x, np.nan, *rest), nk.DataError, "reward.*nan.*TransformReward"),
        (lambda x, *rest: (x * np.nan, *rest), nk.DataError, "NaN.*TransformObservation"),
        (lambda x, *rest: (np.ones(2), *rest), nk.ShapeError, r"shape \(1,\).*\(2,\)"),
        (lambda x, *rest: (np.array([1e39]), *rest), nk.DataError, "beyond float32"),
        (lambda x, *rest: ([None], *rest), nk.DataError, "real numbers"),
        (lambda x, *rest: ([1, [2]], *rest), nk.ShapeError, "differ in size"),
        (lambda *result: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_fault_of_the_environment_reaches_the_caller(kind, fault, error, message):
    agent, untouched = (quick(kind, lambda: Faulty(fault)) for _ in range(2))
    with pytest.raises(error, match=message):
        agent.learn(1000, progress=False)
    assert_same_weights(agent, untouched)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rl.DQN("Pendulum-v1"), "needs a Discrete.*Use SAC or PPO"),
        (lambda: rl.SAC("CartPole-v1"), "needs a Box.*Use DQN or PPO"),
        (lambda: rl.SAC(Anything(None, spaces.Box(0, np.inf))), "finite bounds"),
        (lambda: rl.PPO(Anything(spaces.Text(3))), "Text.*ObservationWrapper"),
        (lambda: rl.PPO(Anything(None, spaces.Box(0, 3, dtype=int))), "ActionWrapper"),
        (lambda: rl.PPO("CartPool-v1"), "Did you mean.*CartPole"),
        (lambda: rl.PPO(3), "Expected an id"),
        (lambda: rl.PPO(Count(), envs=4), "envs is 4"),
        (lambda: rl.PPO(lambda env=Count(): env), "a new environment each time"),  # noqa: B008
        (lambda: rl.A3C(Count()), "environments of its own"),
        (lambda: rl.PPO(Count, gamma=1.5), "gamma must lie between 0 and 1"),
        (lambda: rl.DQN(Count, double="no"), "double must be True or False"),
        (lambda: rl.PPO(Count, epochs=0), "epochs must be a whole number"),
        (lambda: rl.PPO(Count, heads={"policy": rl.CategoricalHead(3)}), "must give C=2"),
        (lambda: rl.DQN(Recall, middleware=rl.LSTMMiddleware()), "recurrent. Use PPO"),
        (lambda: rl.DQN(Count, replay_size=10**13), "GiB are free. Lower replay_size"),
        (lambda: rl.DQN(Count, replay_size=5).learn(1), "replay_size must be at least"),
        (lambda: rl.DQN(Count).act([np.inf]), "infinity"),
        (lambda: rl.DQN(Recall).act(3), "holds 3, which lies outside its space"),
        (lambda: rl.DQN(Recall).act(0.5), "holds 0.5, which lies outside its space"),
        (lambda: rl.PPO(Count, heads={"value": rl.QHead(2)}), "'value' must give one value"),
        (lambda: rl.SAC(Reach, heads={"q": rl.QHead(2)}), "'q' must give one value"),
        (lambda: rl.PPO(Count, middleware=rl.DenseMiddleware), "got its class"),
        (lambda: rl.PPO(Count, layout=("C",)), "layout is a string"),
        (lambda: rl.PPO(Count, optimizer=nk.optim.Optimizer(nk.optim.Adam())), "anneal=False"),
        (lambda: setattr(rl.PPO(Count), "clip", 0.1), "clip is fixed.*Pass clip= to PPO"),
        (lambda: rl.PPO(Count).save("unwritten.nk", replay=True), "has no replay"),
        (lambda: rl.ImageEmbedder("huge"), "Unknown scheme"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(nk.Error, match=message):
        build()


def test_the_atari_example_runs_on_a_stand_in_game(monkeypatch, tmp_path, capsys):
    def game(name, training):
        env = Anything(spaces.Box(0, 255, (36, 36), np.uint8))
        return gym.wrappers.FrameStackObservation(env, 4)

    monkeypatch.setattr(atari, "game", game)
    atari.main(["--steps", "8", "--output", str(tmp_path / "atari.nk")])
    assert "Mean score" in capsys.readouterr().out
    assert rl.load(tmp_path / "atari.nk").steps == 8


def test_the_learning_benchmark_fails_when_a_target_is_missed(monkeypatch):
    for target, status in [(1, 0), (475, 1)]:
        monkeypatch.setattr(
            learning, "TASKS", {"x": learning.Task(rl.A2C, "CartPole-v1", 8, target)}
        )
        assert learning.main(["--seeds", "0"]) == status
