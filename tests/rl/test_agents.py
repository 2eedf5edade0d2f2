"""Agents as users meet them: spaces, acting, callbacks, failures and bad input."""

import signal
from dataclasses import dataclass

import gymnasium as gym
import matplotlib
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from rl_agents import (
    ENGINE,
    Drift,
    Hoarder,
    assert_same_network,
    assert_same_state,
    quick,
    state,
    taught,
)
from rl_tasks import Anything, Count, Reach, Recall, thermostat

import netkiln as nk
from benchmarks.reinforcement import learning
from examples import atari
from netkiln import rl

pytestmark = pytest.mark.usefixtures("uncompiled")
LOPSIDED = spaces.Box(np.array([[0.1, -3]]), np.array([[0.2, 7]]), dtype=np.float64)


@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")
@pytest.mark.parametrize(
    ("kind", "space"),
    [
        (rl.DQN, spaces.Discrete(3, start=-1)),
        (rl.PPO, spaces.MultiDiscrete([[2, 3]], start=[[4, -2]], dtype=np.int16)),
        (rl.A2C, spaces.MultiBinary(3)),
        (rl.A3C, spaces.Box(-np.inf, np.inf, (2,))),
        (rl.PPO, LOPSIDED),
        (rl.SAC, LOPSIDED),
        (rl.TD3, spaces.Box(-1, 3, ())),
    ],
    ids=str,
)
def test_actions_lie_in_their_space_and_the_policy_gives_them(kind, space):
    def make():
        inner = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2, 2), np.float64)])
        return Anything(spaces.Dict(x=inner, bits=spaces.MultiBinary(2)), space)

    agent = quick(kind, make)
    agent.learn(10 if hasattr(agent, "replay") else 40, progress=False)
    seen = make().reset(seed=0)[0]
    for action in (agent.act(seen, explore=True), best := agent.act(seen)):
        assert action in space and action.dtype == space.dtype
    served = agent.policy.predict({"x.0": seen["x"][0], "x.1": seen["x"][1], "bits": seen["bits"]})
    assert served.shape == space.shape
    assert_allclose(served, best, atol=1e-6)
    assert agent.evaluate(11).shape == (11,)


@pytest.mark.parametrize("kind", [rl.A2C, rl.DQN])
def test_a_seed_repeats_a_run_whatever_is_evaluated_meanwhile(kind):
    first, second, other = (quick(kind, Anything, seed=seed, envs=4) for seed in (0, 0, 1))
    first.learn(40, progress=False)
    second.learn(40, callbacks=[lambda agent: agent.evaluate(1)], every=16, progress=False)
    assert_same_network(first, second)
    with pytest.raises(AssertionError):
        assert_same_network(quick(kind, Anything), other)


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


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(16, 30, [23, 26.5, 30]), (5, np.inf, [6, 6.5, 9]), (-3e38, 3e38, [0, 0.5, 3])],
)
def test_the_output_of_a_policy_is_scaled_to_the_bounds(low, high, expected):
    agent = quick(rl.PPO, Anything(None, spaces.Box(low, high, (3,))))
    agent.network.weights["policy.gaussian_head.bias"] = [0, 0.5, 3]
    assert_allclose([agent.act([0, 0, 0]), agent.policy.predict([0, 0, 0])], [expected] * 2)


def test_a_batch_gets_the_actions_of_its_rows_however_it_is_held(rng):
    pandas = pytest.importorskip("pandas")
    seen = spaces.Tuple([spaces.Discrete(5)] * 3)
    agent, rows = quick(rl.SAC, Anything(seen, LOPSIDED)), rng.integers(5, size=(3, 3))
    expected, tuples = [agent.act(tuple(x)) for x in rows], list(map(tuple, rows))
    assert_array_equal(agent.act(rows[0]), expected[0])
    for batch in (tuples, rows, rows.tolist(), tuple(rows.T), pandas.Series(tuples)):
        assert_allclose(agent.act(batch), expected, rtol=1e-6)
    agent, env = quick(rl.PPO, thermostat), thermostat()
    dicts = [env.reset(seed=seed)[0] for seed in range(2)]
    for batch in (dicts, np.array(dicts), {key: [x[key] for x in dicts] for key in dicts[0]}):
        assert_allclose(agent.act(batch), list(map(agent.act, dicts)), rtol=1e-6)


def test_drawn_actions_follow_the_policy():
    agent = quick(rl.PPO, Anything(None, spaces.Discrete(3)))
    agent.network.weights["policy.categorical_head.bias"] = np.log([0.1, 0.2, 0.7])
    first, second = (agent.act(np.zeros((5000, 3)), explore=True) for _ in range(2))
    assert_allclose(np.bincount(first) / 5000, [0.1, 0.2, 0.7], atol=0.02)
    assert (first != second).any()


def test_each_episode_of_a_batch_has_its_own_memory(rng):
    agent, seen = quick(rl.PPO, Reach, middleware=rl.LSTMMiddleware([], units=4)), rng.random(2)
    first, second = (agent.act(seen[:, None]) for _ in range(2))
    agent.reset()
    agent.act(seen[:, None])
    agent.reset([True, False])
    assert_array_equal(agent.act(seen[:, None]), [first[0], second[1]])
    assert (first != second).all()
    with pytest.raises(nk.ShapeError, match=r"remembers 2 episodes.*reset\(\)"):
        agent.act([0.5])


@pytest.mark.parametrize("env", [Count, "Count-v0"])
def test_env_kwargs_reach_training_and_evaluation(env, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Count-v0", Count, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    agent = taught(quick(rl.A2C, env, env_kwargs={"length": 3}), 24)
    assert agent.curve.returns == agent.evaluate(8).tolist() == [3] * 8


@pytest.mark.parametrize("kind", [rl.PPO, rl.DQN, rl.SAC])
def test_dropout_and_batch_norm_work_in_updates_alone(kind):
    trunk = rl.DenseMiddleware([4], dropout=0.5, batch_norm=True)
    env = Reach if kind is rl.SAC else Anything
    agent, seen = quick(kind, env, middleware=trunk, envs=8), env().reset(seed=0)[0]

    def means():
        return [x for key, x in state(agent).items() if key.endswith("batch_norm.mean")]

    taught(agent, 8).evaluate(2)
    assert means() and not np.any(means())
    taught(agent, 24)
    assert all(x.any() for x in means())  # those of the targets too
    assert_allclose([agent.act(seen), agent.act(seen)], [agent.policy.predict(seen)] * 2, 1e-6)


@dataclass(eq=False, kw_only=True)
class Exploding(rl.DQN):
    """Its second update has no finite loss."""

    def update(self, batch):
        factor = nk.ops.where(self.update_count == 1, np.nan, 1.0)
        return super().update(batch._replace(reward=batch.reward * factor))


@pytest.mark.parametrize("env", [Count, Drift()], ids=["python", "tensors"])
def test_the_engines_learn_alike_and_a_loss_that_is_not_finite_spoils_nothing(env):
    expected = state(taught(quick(Exploding, env, anneal=False), 12))
    with nk.settings(engine=ENGINE):
        before = state(agent := taught(quick(Exploding, env, anneal=False), 12))
        with pytest.raises(nk.DataError, match="loss is nan, so the update was dropped"):
            agent.learn(100, progress=False)
    after = state(agent)
    for name in before:
        assert_allclose(before[name], expected[name], rtol=1e-4, atol=1e-6, err_msg=name)
        if env is not Count or name.startswith(("network", "target", "optimizer")):
            assert_array_equal(after[name], before[name], err_msg=name)
    assert len(agent.replay) == agent.steps


@pytest.mark.parametrize("env", [Count, Drift(time_limit=2)], ids=["python", "tensors"])
def test_ctrl_c_loses_no_episode_and_no_update(env):
    class Interrupting(list):
        def append(self, value):
            super().append(value)
            if len(self) == 9:
                signal.raise_signal(signal.SIGINT)

    agent = quick(rl.PPO, env, anneal=False)
    agent.curve.steps = Interrupting()
    with pytest.raises(KeyboardInterrupt):
        agent.learn(64, progress=False)
    assert agent.curve.lengths == [2] * (agent.steps // 2) and agent.steps >= 32
    assert_same_state(agent, taught(quick(rl.PPO, env, anneal=False), agent.steps))


def test_callbacks_progress_and_the_curve(capsys):
    matplotlib.use("agg")
    agent, steps = quick(rl.A2C, Count), []
    watching = [lambda x: steps.append(x.steps), lambda x: x.steps > 250 and x.stop()]
    curve = agent.learn(1000, callbacks=watching, every=100)
    assert steps == [104, 200, 304]
    assert "return 2" in capsys.readouterr().err
    assert_array_equal(curve.plot().axes[0].lines[1].get_ydata(), [2] * 152)


def test_a_reward_may_be_an_array_of_one_number_and_an_observation_float64():
    def loosely(x, reward, *rest):
        return x.astype("float64"), np.array([reward]), *rest

    first, second = (quick(rl.A2C, x) for x in (lambda: Faulty(loosely), lambda: Count(50)))
    for agent in (first, second):
        agent.learn(40, progress=False)
    assert_same_network(first, second)


class Faulty(Count):
    def __init__(self, fault):
        super().__init__(50)
        self.fault = fault

    def step(self, action):
        result = super().step(action)
        return self.fault(*result) if self.buffer[0] == 2 else result


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda x, _, *rest: (x, np.nan, *rest), nk.DataError, "reward.*nan.*TransformReward"),
        (lambda x, *rest: (x * np.nan, *rest), nk.DataError, "NaN.*TransformObservation"),
        (lambda x, *rest: (np.ones(2), *rest), nk.ShapeError, r"shape \(1,\).*\(2,\)"),
        (lambda x, *rest: (np.array([1e39]), *rest), nk.DataError, "beyond float32"),
        (lambda x, *rest: ([None], *rest), nk.DataError, "real numbers"),
        (lambda x, *rest: ([1, [2]], *rest), nk.ShapeError, "differ in size"),
        (lambda *result: result[:4], nk.UsageError, r"step must give \(observation, reward, term"),
        (lambda *result: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_fault_of_the_environment_reaches_the_caller(fault, error, message):
    agent = quick(Hoarder, Faulty(fault))
    with pytest.raises(error, match=message):
        agent.learn(1000, progress=False)
    assert agent.steps == len(agent.replay) == 1


def test_a_fault_in_a_worker_reaches_the_caller():
    agent, untouched = (quick(rl.A3C, lambda: Faulty(lambda *_: 1 / 0)) for _ in range(2))
    with pytest.raises(ZeroDivisionError):
        agent.learn(1000, progress=False)
    assert_same_network(agent, untouched)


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
        (lambda: rl.PPO(Count, gamma=1.5), "gamma of PPO must lie between 0 and 1"),
        (lambda: rl.DQN(Count, double="no"), "double of DQN must be True or False"),
        (lambda: rl.PPO(Count, epochs=0), "epochs of PPO must be a whole number"),
        (lambda: rl.PPO(Count, heads={"policy": rl.CategoricalHead(3)}), "must give C=2"),
        (lambda: rl.DQN(Recall, middleware=rl.LSTMMiddleware()), "recurrent. Use PPO"),
        (lambda: rl.DQN(Count, replay_size=10**13), "GiB are free. Lower replay_size"),
        (lambda: rl.DQN(Count, replay_size=3).learn(1), "replay_size must be at least"),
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
        (lambda: setattr(rl.PPO(Count), "lr", 0.1), "rate is fixed.*Pass rate= to PPO"),
        (lambda: rl.PPO(Count, clip=(0.2, 0.1, 0)), r"a pair \(first, last\)"),
        (lambda: rl.PPO(Count, heads={"valeu": rl.ValueHead()}), "Did you mean 'value'"),
        (lambda: rl.PPO(Count(), env_kwargs={"length": 3}), "need an id or a function"),
        (lambda: rl.PPO("CartPole-v1", env_kwargs={"size": 3}), "Cannot make.*size"),
        (lambda: rl.PPO(Count).act(np.ones((0, 1))), "batch of observations is empty"),
        (lambda: rl.PPO(Count).act(np.ones((3, 2))), r"must have the shape \(1,\)"),
        (lambda: rl.PPO(Count).learn(9, total=8), "total counts the whole run"),
        (lambda: rl.PPO(Count).learn(9, callbacks=[3]), "functions of the agent"),
        (lambda: rl.PPO((Count.observation_space, Count.action_space)).learn(9), "no environment"),
        (lambda: rl.TD3("CartPole-v1"), "needs a Box"),
        (lambda: rl.QRDQN(Count, dueling=True), "no dueling head"),
        (lambda: rl.Agent(Count), "only a base"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(nk.Error, match=message):
        build()


def test_the_atari_example_runs_on_a_stand_in_game(monkeypatch, tmp_path, capsys):
    def game(name, training):
        env = Anything(spaces.Box(0, 255, (36, 36), np.uint8))
        return gym.wrappers.FrameStackObservation(env, 4)

    def small(*arguments, real=rl.DQN, **settings):
        return real(*arguments, **settings | {"replay_size": 16, "batch_size": 2})

    monkeypatch.setattr(atari, "game", game)
    monkeypatch.setattr(rl, "DQN", small)
    atari.main(["--steps", "8", "--output", str(tmp_path / "atari.nk")])
    assert "Mean score" in capsys.readouterr().out
    assert rl.load(tmp_path / "atari.nk").steps == 8


def test_the_learning_benchmark_fails_when_a_target_is_missed(monkeypatch):
    for target, status in [(1, 0), (475, 1)]:
        monkeypatch.setattr(
            learning, "TASKS", {"x": learning.Task(rl.A2C, "CartPole-v1", 8, target)}
        )
        assert learning.main(["--seeds", "0"]) == status
