"""Masks of allowed actions: a forbidden one is never taken, however the masks are given."""

import functools
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from rl_agents import MODES, Hoarder, Onlooker, quick, stored, taught, vector
from rl_tasks import Count, Reach

import netkiln as nk
from netkiln import rl

pytestmark = pytest.mark.usefixtures("uncompiled")
ALLOWED = np.array([[0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 0]], "int8")


class Doors(gym.Env):
    """It shows the time, and allows that row of ALLOWED. At 3 it is cut. Anything else fails."""

    observation_space, action_space = spaces.Box(0, 3), spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), self.info()

    def step(self, action):
        assert ALLOWED[self.time, action - 5]
        self.time += 1
        return np.float32([self.time]), 1.0, False, self.time == 3, self.info()

    def info(self):
        return {"action_mask": ALLOWED[self.time]}


class AskedDoors(Doors):
    def info(self):
        return {}

    def action_masks(self):
        return ALLOWED[self.time].astype(bool).tolist()


@dataclass(frozen=True)
class DoorsOnTensors(rl.Environment):
    observation_space, action_space = Doors.observation_space, Doors.action_space
    time_limit = 3

    def reset(self):
        return 0

    def step(self, time, action):
        is_allowed = (self.action_mask(time) & (nk.ops.arange("C", 3) == action - 5)).any()
        return time + 1, nk.ops.where(is_allowed, 1.0, -100.0), False

    def observe(self, time):
        return time.astype("float32").expand(C=1)

    def action_mask(self, time):
        return nk.ops.take(nk.ops.constant(ALLOWED > 0, "Row C"), time, "Row")


class WrapperAsks(gym.vector.VectorWrapper):
    def action_masks(self):
        return ALLOWED[list(self.unwrapped.get_attr("time"))]


class SilentDoors(Doors):
    def info(self):
        return {}


def listed(mode):
    return gym.wrappers.vector.DictInfoToList(vector(Doors, mode))


WAYS = {
    "info": Doors,
    "method": lambda: gym.wrappers.PassiveEnvChecker(AskedDoors()),
    "tensors": DoorsOnTensors,
    "adapter": lambda: DoorsOnTensors().to_gymnasium(),
    "async": lambda: vector(AskedDoors, "NextStep", kind=gym.vector.AsyncVectorEnv),
    "wrapper": lambda: WrapperAsks(vector(SilentDoors, "NextStep")),
    **{f"info-{x}": functools.partial(vector, Doors, x) for x in MODES},
    **{f"method-{x}": functools.partial(vector, AskedDoors, x) for x in MODES},
    **{f"list-{x}": functools.partial(listed, x) for x in MODES},
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("way", WAYS)
def test_masks_reach_exploration_evaluation_and_the_replay(way):
    agent = taught(quick(Hoarder, WAYS[way]), 12)
    assert agent.curve.returns == agent.evaluate(4, explore=True).tolist() == [3] * 4
    agent.close()
    steps = stored(agent.replay)
    now, later = (
        x.inputs[0][:, 0].astype(int) for x in (steps.observation, steps.next_observation)
    )
    assert_array_equal(steps.observation.mask, ALLOWED[now])
    is_unknown = (later == 3) & (way == "method-SameStep")  # it has reset before it can be asked
    assert_array_equal(steps.next_observation.mask, ALLOWED[later] | is_unknown[:, None])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (rl.PPO, {"middleware": rl.LSTMMiddleware([], units=2), "entropy_weight": 0.1}),
        (rl.A3C, {"persistence": 4}),
        (rl.QRDQN, {}),
    ],
)
def test_a_trained_agent_acts_and_is_served_under_masks(kind, settings, tmp_path, rng):
    taught(quick(kind, Doors, envs=4, **settings), 40).save(tmp_path / "agent.nk")
    agent, seen = rl.load(tmp_path / "agent.nk"), rng.random((30, 1), "float32")
    masks = np.eye(3, dtype=bool)[allowed := rng.integers(3, size=30)]
    assert all(np.isfinite(x.values).all() for x in agent.curve.signals.values())
    for explore in (False, True):
        assert_array_equal(agent.act(seen, mask=masks, explore=explore), allowed + 5)
    with pytest.raises(nk.UsageError, match=r"trained with action masks.*mask=info"):
        agent.act(seen)
    inputs = {"observation": seen, "action_mask": masks}
    assert_array_equal(agent.policy.predict(inputs), allowed + 5)
    nk.save(agent.policy, tmp_path / "policy.onnx")
    served = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    batch = {name: x[None] if kind is rl.PPO else x for name, x in inputs.items()}
    assert_array_equal(served.run(None, batch)[0].ravel(), allowed + 5)


@pytest.mark.parametrize("mode", [None, "NextStep"])
def test_a_recurrent_update_has_the_probabilities_among_the_allowed(mode):
    env, memory = vector(Doors, mode) if mode else Doors, rl.LSTMMiddleware([], units=2)
    agent = Onlooker(env, envs=2, rollout=5, middleware=memory, sequence_length=2, seed=0)
    agent.network.weights["policy.categorical_head.kernel"] = np.zeros((2, 3))
    rollout, log_probabilities, _ = taught(agent, 10).valid_steps()
    expected = np.where(rollout.observation.inputs[0][:, 0] == 2, np.log(0.5), 0)
    assert_allclose([log_probabilities, rollout.old_log_probability], [expected] * 2, atol=1e-6)


@pytest.mark.parametrize(
    ("form", "mode"), [(np.concatenate, None), (lambda x: tuple(map(np.int8, x)), "SameStep")]
)
def test_each_part_of_a_compound_action_has_its_mask(form, mode):
    class Compound(Doors):
        action_space = spaces.MultiDiscrete([2, 3], start=[0, 5])

        def step(self, action):
            assert action[0] == self.time % 2
            return super().step(action[1])

        def info(self):
            return {"action_mask": form([np.eye(2)[self.time % 2], ALLOWED[self.time]])}

    agent = taught(quick(rl.A2C, vector(Compound, mode) if mode else Compound, envs=2), 12)
    assert agent.curve.returns == [3] * 4
    assert agent.act([0], mask=([0, 1], [0, 0, 1])).tolist() == [1, 7]


def test_the_last_step_may_allow_nothing():
    class Closing(Doors):
        def info(self):
            return {"action_mask": ALLOWED[self.time] * (self.time < 3)}

    agent = taught(quick(rl.DQN, Closing), 20)
    assert max(agent.curve.signals["q_loss"].values) < 10


def test_masks_can_be_ignored_and_may_come_with_a_new_environment(tmp_path):
    class Lenient(SilentDoors):
        def step(self, action):
            return np.float32([0]), 1.0, True, False, {}

    taught(quick(Hoarder, Lenient), 12).save(tmp_path / "agent.nk", replay=True)
    agent = taught(rl.load(tmp_path / "agent.nk", Doors), 12)
    assert stored(agent.replay).observation.mask.sum(1).tolist() == [3] * 12 + [1, 1, 2] * 4
    with pytest.raises(AssertionError):
        rl.load(tmp_path / "agent.nk", Doors, masks=False).learn(30, progress=False)


@pytest.mark.parametrize("mode", [None, "SameStep"])
@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ([0, 1, 0], [0, 0, 0], "allows no action, though the episode goes on"),
        ([0, 1], [0, 1], "must have 3 entries"),
        ([0, 1, 0], [0, -np.inf, 0], "1 or True where an action is allowed"),
        (None, [1, 1, 1], "in step, but not in reset"),
    ],
)
def test_a_bad_mask_is_named(first, later, message, mode):
    class Bad(SilentDoors):
        def step(self, action):
            return np.float32([0]), 1.0, False, False, {"action_mask": np.array(later)}

        def info(self):
            return {"action_mask": np.array(first)} if first else {}

    with pytest.raises(nk.Error, match=message):
        quick(Hoarder, vector(Bad, mode) if mode else Bad).learn(4, progress=False)


def test_a_bad_mask_of_act_is_named():
    with pytest.raises(nk.UsageError, match="needs discrete actions"):
        quick(rl.SAC, Reach).act([0], mask=[1])
    for mask, message in [([0, 0], "allows no action"), (1, "2 entries"), ("10", "2 entries")]:
        with pytest.raises(nk.Error, match=message):
            quick(rl.DQN, Count).act([0], mask=mask)
