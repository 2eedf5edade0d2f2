"""Advantages, replay and updates, exactly."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from rl_tasks import Anything, Count

import netkiln as nk
from netkiln import rl
from netkiln.rl.priorities import Priorities
from netkiln.rl.rollouts import Rollout
from netkiln.support import limits

pytestmark = pytest.mark.usefixtures("uncompiled")
LINEAR = {"middleware": rl.DenseMiddleware("empty"), "seed": 0, "gamma": 0.9}
ENDINGS = [(False, True), (True, False), (True, True)]
MODES = [None, "NextStep", "SameStep", "Disabled"]


def counting(mode, *settings):
    if mode is None:
        return lambda: Count(*settings)

    def make():  # in SameStep mode, Gymnasium does not copy the last observation before it resets
        return gym.wrappers.TransformObservation(Count(*settings), np.copy, None)

    return gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)


def recorded(agent):
    """Replaces the agent's updates by a list of their arguments."""
    calls = []
    agent._update = lambda *batch: calls.append(batch)
    return calls


def stored(replay):
    slots = np.flatnonzero(replay.ready)
    now, later = (replay.observations(x)[0] for x in (slots, replay.later[slots]))
    return now, replay.rewards[slots], replay.discounts[slots], later


@pytest.mark.parametrize(
    ("ending", "expected"),
    [(None, [3.85344, 2.852, 1.6]), ("terminated", [1.08, -1, 1.6]), ("cut", [4.32, 3.5, 1.6])],
)
def test_generalised_advantages(ending, expected):
    ended, cut = np.array([[False], [bool(ending)], [False]]), [1] * (ending == "cut")
    rollout = Rollout([], [], None, np.ones((3, 1)), ended & (not cut), ended, None, cut, [])
    advantages, targets = rollout.advantages(np.array([1.0, 2, 3, 4, 5][: 4 + len(cut)]), 0.9, 0.8)
    assert_allclose(advantages, expected, rtol=1e-6)
    assert_allclose(targets, np.add(expected, [1, 2, 3]), rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("terminated", "truncated"), ENDINGS)
def test_only_a_time_limit_bootstraps_a_rollout(mode, terminated, truncated):
    agent = rl.A2C(counting(mode, 2, terminated, truncated), rollout=4, gae_lambda=0, **LINEAR)
    # The last observation is worth 10, the one before it 6, and the next episode's first 2.
    agent.network.weights.update({"value.value_head.kernel": [[4]], "value.value_head.bias": [2]})
    calls = recorded(agent)
    curve = agent.learn(64, progress=False)
    _, _, _, targets, _, seen = map(np.concatenate, zip(*calls))
    assert len(seen) == agent.steps == 64 and set(seen.flat) == {0, 1}
    assert_allclose(targets, np.where(seen[:, 0] == 0, 6.4, 1 if terminated else 10), rtol=1e-6)
    assert curve.returns == curve.lengths == [2] * 32 and curve.steps[-1] == 64


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("terminated", "truncated"), ENDINGS)
def test_only_a_time_limit_bootstraps_a_replay(mode, terminated, truncated):
    agent = rl.DQN(counting(mode, 3, terminated, truncated), n_steps=2, replay_size=30, **LINEAR)
    agent.learn(100, progress=False)
    found = np.unique(np.column_stack(stored(agent._replay)), axis=0)
    goes_on = not terminated
    expected = [[0, 1.9, 0.81, 2], [1, 1.9, 0.81 * goes_on, 3], [2, 1, 0.9 * goes_on, 3]]
    assert_allclose(found, expected, rtol=1e-6)


class Film(gym.Env):
    """Episodes of 9 steps. An observation has 4 frames, one of them new. `shown` keeps all."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, axis, shown):
        self.axis, self.shown = axis, shown
        shape = (5, 6, 4) if axis else (4, 5, 6)
        self.observation_space = gym.spaces.Dict(
            screen=gym.spaces.Box(0, 255, shape, np.uint8), time=gym.spaces.Box(0, 9, ())
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = [self.np_random.integers(256, size=(5, 6), dtype="uint8")] * 4
        return self.seen(), {}

    def step(self, action):
        before = self.seen()["screen"].tobytes()
        self.frames.append(self.np_random.integers(256, size=(5, 6), dtype="uint8"))
        self.shown[before] = self.seen()["screen"].tobytes()
        return self.seen(), 0.0, False, len(self.frames) == 13, {}

    def seen(self):
        time = np.array(len(self.frames) - 4, "float32")
        return {"screen": np.stack(self.frames[-4:], self.axis), "time": time}


def replaying(env, **settings):
    flat = rl.InputEmbedder()
    return rl.DQN(env, embedders=flat, n_steps=1, warm_up=10**6, **settings, **LINEAR)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("axis", "layout"), [(0, "C H W"), (-1, "H W C")])
def test_replay_stores_each_frame_once_whoever_stacked_it(mode, axis, layout, tmp_path):
    shown = {}
    make = functools.partial(Film, axis, shown)
    env = gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode) if mode else make
    agent = replaying(env, layout=layout, replay_size=61, prioritized=True)
    for turn in range(40):
        agent.learn(7, progress=False)
        if turn == 20:
            agent.save(tmp_path / "agent.nk", replay=True)
            agent = rl.load(tmp_path / "agent.nk", env)
        replay = agent._replay
        now, _, _, later = stored(replay)
        assert [shown[x.tobytes()] for x in now] == [x.tobytes() for x in later]
        assert len(now) == replay.transitions and now.dtype == np.uint8
        assert_array_equal(replay.priorities.values()[:61] > 0, replay.ready)
    kept = replay.arrays()["0.frames"]
    assert len(np.unique(kept, axis=0)) == len(kept) <= 61 + 3 * 3 + 1
    assert replay.transitions > 48


def test_frames_that_never_repeat_get_more_room_or_an_error_before_any_update(
    monkeypatch, tmp_path
):
    def make():
        return Anything(gym.spaces.Box(0, 255, (8, 8, 3), np.uint8))

    agent, short = (replaying(make, layout="H W C", replay_size=x) for x in (400, 200))
    agent.learn(100, progress=False)
    early = agent._replay.observations(np.arange(100))
    agent.learn(200, progress=False)
    assert_array_equal(agent._replay.observations(np.arange(100)), early)
    agent.save(tmp_path / "agent.nk", replay=True)
    for x, y in zip(stored(rl.load(tmp_path / "agent.nk")._replay), stored(agent._replay)):
        assert_array_equal(x, y)
    short.learn(400, progress=False)
    assert len(short._replay.arrays()["0.frames"]) == 3 * 201

    large = replaying(make, layout="H W C", replay_size=10**6)
    large.save(tmp_path / "large.nk")
    monkeypatch.setattr(limits, "free_memory", lambda: 150 * 10**6)  # for two frames a step
    with pytest.raises(nk.UsageError, match=r"takes 0\.18 GiB.*Lower replay_size"):
        replaying(make, layout="H W C", replay_size=10**6).learn(300, progress=False)

    monkeypatch.setattr(limits, "free_memory", lambda: 10**6)
    loaded, seen = rl.load(tmp_path / "large.nk", make), make().reset()[0]
    assert loaded.act(seen) == large.act(seen)  # only learning needs the room
    with pytest.raises(nk.UsageError, match="Lower replay_size"):
        loaded.learn(1, progress=False)


@pytest.mark.parametrize("mode", MODES)
def test_a_step_that_only_resets_stays_out_of_the_statistics(mode):
    agent = rl.A2C(counting(mode), normalize=True, **LINEAR)
    recorded(agent)
    agent.learn(64, progress=False)
    assert_allclose(agent._reward_scale.statistics, [64, 1.45, 0.45**2])  # of 1 and 1 + 0.9
    found = [agent.network.weights[f"normalize_0.{x}"].item() for x in ("mean", "variance")]
    assert_allclose(found, [0.5, 0.25], rtol=1e-5)


def test_slots_are_drawn_in_proportion_to_their_priorities(rng):
    priorities = Priorities(5000)
    priorities.update(np.array([0, 40, 77, 4999]), np.array([1.0, 2, 9, 3]))
    priorities.remove(77)
    priorities.insert(1500)
    slots, counts = np.unique(priorities.sample(rng, 30_000), return_counts=True)
    assert slots.tolist() == [0, 40, 1500, 4999]
    assert_allclose(counts / 30_000, np.array([1, 2, 9, 3]) / 15, atol=0.01)


@pytest.mark.parametrize(("double", "target"), [(True, 1 + 0.9 * 2), (False, 1 + 0.9 * 5)])
def test_an_update_of_dqn(double, target):
    agent = rl.DQN(Count, double=double, tau=0.5, optimizer=nk.optim.sgd(0.1), **LINEAR)
    agent.network.weights.update({"q_head.kernel": [[0, 3]], "q_head.bias": [0.5, 0]})
    agent._target.weights.update({"q_head.kernel": [[5, 2]], "q_head.bias": [0, 0]})
    batch = [np.float32([0.5]), np.int32([[0]]), *map(np.float32, ([1], [0.9], [[0]], [[1]]))]
    assert_allclose(agent._update(np.array(False), *batch), [target - 0.5], rtol=1e-6)
    assert_allclose(agent.network.weights["q_head.bias"], [0.55, 0])  # Huber's slope is 1 here
    assert_array_equal(agent._target.weights["q_head.kernel"], [[5, 2]])
    agent._update(np.array(True), *batch)
    assert_allclose(agent._target.weights["q_head.kernel"], [[2.5, 2.5]])


def test_the_target_of_dqn_starts_from_weights_that_were_loaded():
    agent = rl.DQN(Count, warm_up=4, train_every=4, updates=1, **LINEAR)
    agent.network.load_weights({"q_head.bias": [7, 8]})
    agent.learn(8, progress=False)
    assert_array_equal(agent._target.weights["q_head.bias"], [7, 8])


def test_an_update_of_ppo_matches_pytorch(rng):
    settings = {"normalize": False, "entropy_weight": 0.1, "optimizer": nk.optim.sgd(1.0)}
    agent = rl.PPO(Anything, **settings, **LINEAR)
    weights = {k: torch.tensor(x, requires_grad=True) for k, x in agent.network.weights.items()}
    action, x = rng.integers(2, size=(32, 1), dtype="int32"), rng.normal(size=(32, 3))
    before, advantage, target = rng.normal([[-0.7], [1], [0]], [[0.3], [2], [1]], (3, 32))
    agent._update(
        action, *np.float32([before, advantage, target]), np.ones(32, bool), np.float32(x)
    )

    def head(name):
        return torch.tensor(x).float() @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    policy = torch.distributions.Categorical(logits=head("policy.categorical_head"))
    ratio = (policy.log_prob(torch.tensor(action[:, 0])) - torch.tensor(before)).exp()
    advantage = torch.tensor((advantage - advantage.mean()) / advantage.std())
    loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    errors = head("value.value_head")[:, 0] - torch.tensor(target)
    (loss + 0.5 * errors.square().mean() - 0.1 * policy.entropy().mean()).backward()
    for name, weight in weights.items():
        assert_allclose(agent.network.weights[name], (weight - weight.grad).detach(), atol=1e-5)


def test_the_actor_and_the_temperature_of_sac_match_pytorch(rng, monkeypatch):
    def make():
        return Anything(action_space=gym.spaces.Box(-1, 3, (2,)))

    monkeypatch.setattr(nk.ops, "normal", lambda like: nk.ops.full_like(like, 0.7))
    agent = rl.SAC(make, temperature=0.3, optimizer=nk.optim.sgd(0.1), **LINEAR)
    actor = {k: torch.tensor(x, requires_grad=True) for k, x in agent.network.weights.items()}
    action, x, later = (rng.uniform(-1, 1, (8, size)).astype("float32") for size in (2, 3, 3))
    agent._update(action, *np.ones((2, 8), "float32"), x, later)
    weights = actor | {k: torch.tensor(x) for k, x in agent._critics.weights.items()}

    def head(name, x):
        return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    x = torch.tensor(x)
    mean, log_std = (head(f"squashed_gaussian_head.{name}", x) for name in ("mean", "log_std"))
    draw, normal = mean + 0.7 * log_std.exp(), torch.distributions.Normal(mean, log_std.exp())
    density = (normal.log_prob(draw) - (1 - draw.tanh() ** 2).log()).sum(1)
    first, second = (head(f"{q}.value_head", torch.cat([x, draw.tanh()], 1)) for q in ("q1", "q2"))
    (0.3 * density - torch.minimum(first, second)[:, 0]).mean().backward()
    for name, weight in actor.items():
        assert_allclose(
            agent.network.weights[name], (weight - 0.1 * weight.grad).detach(), atol=1e-5
        )
    expected = np.log(0.3) + 0.1 * (density.mean().item() - 2)
    assert_allclose(agent._log_temperature.numpy(), expected, rtol=1e-5)


def test_the_critics_of_sac_learn_from_the_smaller_target():
    def make():
        return Anything(action_space=gym.spaces.Box(-1, 1, (1,)))

    agent = rl.SAC(make, temperature=1e-12, tau=0.5, optimizer=nk.optim.sgd(1.0), **LINEAR)
    for model, biases in [(agent._critics, (0, 0)), (agent._targets, (7, 5))]:
        for name, bias in zip(["q1.value_head", "q2.value_head"], biases):
            model.weights.update({f"{name}.kernel": np.zeros((4, 1)), f"{name}.bias": [bias]})
    seen = np.zeros((2, 3), "float32")
    agent._update(*map(np.float32, ([[0], [0]], [1, 1], [0.9, 0])), seen, seen)
    assert_allclose(agent._critics.weights["q1.value_head.bias"], [(5.5 + 1) / 2])
    assert_allclose(agent._targets.weights["q1.value_head.bias"], [(7 + 3.25) / 2])


@pytest.mark.parametrize("mode", [None, "NextStep"])
def test_recurrent_training_sees_the_states_that_acting_had(mode):
    memory = rl.LSTMMiddleware([], units=4)
    settings = {"rollout": 7, "sequence_length": 2, "gae_lambda": 0, "gamma": 0.9}
    agent = rl.A2C(counting(mode, 5), middleware=memory, seed=0, **settings)
    calls = recorded(agent)
    agent.learn(112, progress=False)
    values = agent.network.predict(np.arange(6.0)[:, None])["value"]  # one unbroken episode
    assert sum(valid.sum() for _, _, _, _, valid, *_ in calls) == 112
    for action, _, _, target, valid, seen, *states in calls:
        times = seen[valid][:, 0].astype(int)
        assert_allclose(agent._assess(action, seen, *states)[1][valid], values[times], atol=1e-6)
        assert_allclose(target[valid], 1 + 0.9 * values[times + 1], atol=1e-6)
