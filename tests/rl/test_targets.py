"""What an update is given: advantages, returns and statistics, exactly."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from rl_agents import LINEAR, MODES, Hoarder, Onlooker, Watch, drawn, quick, state, taught, vector
from rl_tasks import Anything, Count, thermostat

import netkiln as nk
from netkiln import rl

pytestmark = pytest.mark.usefixtures("uncompiled")
ENDINGS = [(False, True), (True, False), (True, True)]
KINDS = [None, *MODES]


def counting(mode, *settings):
    if mode is None:
        return lambda: Count(*settings)

    def make():  # in SameStep mode, Gymnasium does not copy the last observation before it resets
        return gym.wrappers.TransformObservation(Count(*settings), np.copy, None)

    return vector(make, mode)


def ticks(agent, count):
    """Let each environment step so many times, of which some may only reset."""
    agent.learn(0, progress=False)
    for _ in range(count):
        agent._advance(1)
    return agent


@pytest.mark.parametrize(
    ("discount", "reached", "ends", "expected"),
    [
        (0.9, 3, False, [3.85344, 2.852, 1.6]),
        (0, 3, True, [1.08, -1, 1.6]),
        (0.9, 5, True, [4.32, 3.5, 1.6]),
    ],
    ids=["unbroken", "terminated", "cut"],
)
def test_generalised_advantages(discount, reached, ends, expected):
    @nk.compile(discount="T", value="T", later="T", first="T")
    def estimates(discount, value, later, first):
        return rl.advantages(1 + 0 * value, discount, value, later, first, 0.8)

    columns = np.array([[0.9, discount, 0.9], [1, 2, 3], [2, reached, 4]])
    assert_allclose(estimates(*columns, np.array([True, False, ends])), expected, rtol=1e-6)


@pytest.mark.parametrize("mode", KINDS)
@pytest.mark.parametrize(("terminated", "truncated"), ENDINGS)
def test_only_a_time_limit_bootstraps_a_rollout(mode, terminated, truncated):
    env = counting(mode, 2, terminated, truncated)
    agent = Onlooker(env, envs=2, rollout=7, gae_lambda=0.5, **LINEAR)
    # The last observation is worth 10, the one before it 6, and the next episode's first 2.
    agent.network.weights.update({"value.value_head.kernel": [[4]], "value.value_head.bias": [2]})
    rollout, _, values = ticks(agent, 7).valid_steps()
    last = 1 if terminated else 10
    episodes = 2 if mode == "NextStep" else 3
    expected = [6.4 + 0.45 * (last - 6), last] * episodes + [6.4]
    assert_allclose(rollout.value_target, expected * 2, rtol=1e-6)
    assert_allclose(rollout.advantage, rollout.value_target - values, atol=1e-6)
    assert agent.steps == len(values)
    assert agent.curve.returns == agent.curve.lengths == [2] * 2 * episodes
    assert agent.curve.steps == [4 * (1 + i // 2) for i in range(2 * episodes)]


@pytest.mark.parametrize("mode", KINDS)
@pytest.mark.parametrize(("terminated", "truncated"), ENDINGS)
def test_only_a_time_limit_bootstraps_a_replay(mode, terminated, truncated):
    agent = Hoarder(counting(mode, 3, terminated, truncated), n_steps=2, replay_size=8, **LINEAR)
    agent.network.weights["q_head.bias"] = [0, 99]  # a return goes on only over best actions
    agent.learn(12, progress=False)
    batch, goes_on = drawn(agent.replay, 100), not terminated
    columns = (
        *batch.observation.inputs,
        batch.reward,
        batch.discount,
        *batch.next_observation.inputs,
    )
    expected = [[0, 1.9, 0.81, 2], [1, 1.9, 0.81 * goes_on, 3], [2, 1, 0.9 * goes_on, 3]]
    assert_allclose(np.unique(np.column_stack(columns), axis=0), expected, rtol=1e-6)


@pytest.mark.parametrize("mode", [None, "NextStep"])
def test_recurrent_training_sees_the_states_that_acting_had(mode):
    memory = rl.LSTMMiddleware([], units=4)
    settings = {"rollout": 7, "sequence_length": 2, "gae_lambda": 0, "gamma": 0.9, "envs": 2}
    agent = Onlooker(counting(mode, 5), middleware=memory, seed=0, **settings)
    unbroken, count = agent.network.predict(np.arange(6.0)[:, None])["value"], 0
    for _ in range(2):
        rollout, log_probabilities, values = ticks(agent, 7).valid_steps()
        times, count = rollout.observation.inputs[0][:, 0].astype(int), count + len(values)
        assert_allclose(values, unbroken[times], atol=1e-6)
        assert_allclose(rollout.value_target, 1 + 0.9 * unbroken[times + 1], atol=1e-6)
        assert_allclose(rollout.old_log_probability, log_probabilities, atol=1e-6)
    assert count == agent.steps


@pytest.mark.parametrize(("size", "length"), [(4, 1), (5, 1), (99, 1), (7, 3), (1, 2)])
def test_an_epoch_takes_each_step_once_in_whole_sequences(size, length):
    uses, sizes = nk.Weight(np.zeros(12), "Row"), Watch()

    def count(batch):
        rows = batch.action if batch.valid is None else nk.ops.mask(batch.action, batch.valid)
        starts = batch.action.split("N", N=None, T=length) - nk.ops.arange("T", length)
        nk.ops.check((starts % length == 0).all(), "A sequence is torn.")
        uses.set(nk.ops.put(uses, rows, 1, "Row", "add"))
        sizes(rows)

    @nk.compile()
    def epoch():
        x = nk.ops.arange("N", 12)
        rl.Rollout(rl.Observation((x,)), x, x, x, x, x, None, length).for_batches(size, count)

    epoch()
    assert uses.numpy().tolist() == [1] * 12 and len(sizes.latest) <= max(size, length)


def test_a_rollout_has_as_many_steps_however_the_environment_is_passed():
    agents = (taught(Onlooker(x, **LINEAR), 0) for x in (Count, Count(), vector(Count, "SameStep")))
    assert [len(agent.watch.latest[0].action) for agent in agents] == [1000] * 3


@pytest.mark.parametrize("mode", KINDS)
def test_a_step_that_only_resets_stays_out_of_the_statistics(mode):
    agent = ticks(Onlooker(counting(mode), normalize=True, envs=2, rollout=6, **LINEAR), 12)
    assert agent.steps == (16 if mode == "NextStep" else 24)
    assert_allclose(state(agent)["rewards/value"], [agent.steps, 1.45, 0.45**2])  # of 1 and 1.9
    found = [agent.network.weights[f"normalize_0.{x}"].item() for x in ("mean", "variance")]
    assert_allclose(found, [0.5, 0.25], rtol=1e-5)


@pytest.mark.parametrize(
    "flags",
    [gym.spaces.MultiBinary(2), gym.spaces.Box(0, 1, (2,), np.int8), gym.spaces.Discrete(2)],
)
def test_flags_and_categories_are_not_standardised(flags):
    seen = gym.spaces.Tuple([flags, gym.spaces.Box(0, 1)])
    names = quick(rl.PPO, Anything(seen)).network.weights
    assert [x for x in names if x.endswith(".mean")] == ["normalize_1.mean"]


@pytest.mark.parametrize("way", ["load_weights", "assign", "imitate", "file", "eye"])
def test_pretrained_weights_keep_the_statistics_that_they_were_trained_under(way, tmp_path):
    eye = nk.Sequential(nk.Input(C=1), nk.Dense(2), seed=0)
    settings = {"normalize": True, "rollout": 1, "embedders": {"heat": eye} if way == "eye" else {}}
    agent, other = (quick(Onlooker, thermostat, seed=seed, **settings) for seed in range(2))
    data = other.record(8, explore=True)
    if way in ("load_weights", "file"):
        agent.network.load_weights(other.network)
    elif way == "assign":
        agent.network.weights["policy.gaussian_head.kernel"] = np.ones((4, 2)) / 8
    elif way == "imitate":
        agent.imitate(data["observations"], data["actions"], epochs=1, progress=False)
    if way == "file":
        agent.save(tmp_path / "agent.nk")
        agent = rl.load(tmp_path / "agent.nk", thermostat)
    before = agent.act(data["observations"])
    assert_array_equal(taught(agent, 8).act(data["observations"]), before)
