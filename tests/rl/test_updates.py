"""One update of each algorithm, against PyTorch and worked values."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from rl_agents import LINEAR, taught
from rl_tasks import Anything, Count
from torch.distributions import Categorical, Normal

import netkiln as nk
from netkiln import rl
from netkiln.rl.transitions import mapped

pytestmark = pytest.mark.usefixtures("uncompiled")
PLAIN = LINEAR | {"anneal": False, "optimizer": nk.optim.sgd(0.1)}
STEERING = Anything(None, spaces.Box(-1, 3, (2,)))


def tensors(arrays):
    return mapped(lambda x: nk.ops.constant(x, ["N", "C"][: x.ndim]), arrays)


def update(agent, batch, count=0):
    """The agent's update of that number. Gives the errors."""

    @nk.compile()
    def step():
        agent._update_count.set(count)
        return agent.update(tensors(batch))

    return step()


def a_sample(rng, action, masks=(None, None)):
    now, later = (
        rl.Observation((rng.uniform(-1, 1, (8, 3)).astype("float32"),), mask) for mask in masks
    )
    reward, discount, weight = np.float32([rng.normal(0, 2, 8), [0.9, 0] * 4, rng.random(8)])
    batch = rl.Sample(now, action, reward, discount, later, weight, np.arange(8))
    return batch, mapped(torch.tensor, batch)


class Twin:
    """A model of linear heads in PyTorch. The model gets random weights first."""

    def __init__(self, model, rng):
        for name, x in model.weights.items():
            model.weights[name] = rng.normal(0, 0.5, x.shape)
        self.model = model
        self.weights = {k: torch.tensor(x, requires_grad=True) for k, x in model.weights.items()}

    def __call__(self, name, *inputs):
        return torch.cat(inputs, 1) @ self.weights[f"{name}.kernel"] + self.weights[f"{name}.bias"]

    def values(self, *inputs):
        return torch.cat([self(f"{q}.value_head", *inputs) for q in ("q1", "q2")], 1)

    def descend(self, loss):
        slopes = torch.autograd.grad(loss, list(self.weights.values()), retain_graph=True)
        self.weights = {k: x - 0.1 * dx for (k, x), dx in zip(self.weights.items(), slopes)}

    def move_toward(self, other, tau):
        self.weights = {k: x.lerp(other.weights[k], tau) for k, x in self.weights.items()}

    def check(self):
        for name, x in self.weights.items():
            assert_allclose(self.model.weights[name], x.detach(), atol=1e-5, err_msg=name)


def some_masks(rng, action):
    masks = rng.random((2, len(action), 3)) < 0.5
    masks[:, np.arange(len(action)), action[:, 0]] = True
    return masks


@pytest.mark.parametrize("kind", [rl.PPO, rl.A2C])
@pytest.mark.parametrize("is_discrete", [True, False])
def test_an_update_on_a_rollout_matches_pytorch(kind, is_discrete, rng):
    """Some actions are forbidden, and some steps are not valid."""
    env = Anything(None, spaces.Discrete(3)) if is_discrete else STEERING
    once = {"epochs": 1} if kind is rl.PPO else {}
    agent = kind(env, normalize=False, entropy_weight=0.1, **once, **PLAIN)
    twin, valid = Twin(agent.network, rng), np.arange(32) % 5 > 0
    x, point = (rng.normal(size=(32, size)).astype("float32") for size in (3, 2))
    action = rng.integers(3, size=(32, 1)) if is_discrete else point
    seen = rl.Observation((x,), some_masks(rng, action)[0] if is_discrete else None)
    columns = np.float32(rng.normal([[-1], [1], [0]], [[0.3], [2], [1]], (3, 32)))
    arrays = (seen, action, *columns, valid, valid)
    nk.compile()(lambda: agent.update(rl.Rollout(*tensors(arrays), 1)))()

    ((x,), mask, _), action, before, advantage, target, *_ = mapped(
        lambda x: torch.tensor(x[valid]), arrays
    )
    if is_discrete:
        policy = Categorical(logits=twin("policy.categorical_head", x).masked_fill(~mask, -np.inf))
        action = action[:, 0]
    else:
        deviation = twin.weights["policy.gaussian_head.log_std"].exp()
        policy = torch.distributions.Independent(
            Normal(twin("policy.gaussian_head", x), deviation), 1
        )
    gain = policy.log_prob(action) * advantage
    if kind is rl.PPO:
        ratio = (policy.log_prob(action) - before).exp()
        advantage = (advantage - advantage.mean()) / advantage.std(correction=0)
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    errors = twin("value.value_head", x)[:, 0] - target
    twin.descend((0.5 * errors**2 - gain - 0.1 * policy.entropy()).mean())
    twin.check()


@pytest.mark.parametrize(("double", "target"), [(True, 1 + 0.9 * 2), (False, 1 + 0.9 * 5)])
def test_an_update_of_dqn(double, target):
    agent = rl.DQN(Count, double=double, tau=0.5, target_every=2, dueling=False, **PLAIN)
    agent.network.weights.update({"q_head.kernel": [[0, 3]], "q_head.bias": [0.5, 0]})
    agent.target.weights.update({"q_head.kernel": [[5, 2]], "q_head.bias": [0, 0]})
    now, later = (rl.Observation((np.float32([[x]]),)) for x in (0, 1))
    reward, discount, weight = np.float32([[1], [0.9], [0.5]])
    batch = rl.Sample(now, np.array([[0]]), reward, discount, later, weight, np.array([0]))
    assert_allclose(update(agent, batch), [target - 0.5], rtol=1e-6)
    assert_allclose(agent.network.weights["q_head.bias"], [0.55, 0])  # Huber's slope is 1 here
    assert_array_equal(agent.target.weights["q_head.kernel"], [[5, 2]])
    update(agent, batch, count=1)
    assert_allclose(agent.target.weights["q_head.kernel"], [[2.5, 2.5]])


@pytest.mark.parametrize("is_offline", [False, True])
@pytest.mark.parametrize("quantiles", [None, 4])
def test_q_learning_under_masks_matches_pytorch(quantiles, is_offline, rng):
    kind, own = (rl.QRDQN, {"quantiles": quantiles}) if quantiles else (rl.DQN, {"dueling": False})
    agent = kind(Anything(None, spaces.Discrete(3)), conservatism=0.7, **own, **PLAIN)
    network, frozen = Twin(agent.network, rng), Twin(agent.target, rng)
    action, agent.is_offline = rng.integers(3, size=(8, 1)), is_offline
    batch, (now, action, reward, discount, later, weight, _) = a_sample(
        rng, action, some_masks(rng, action)
    )
    errors = update(agent, batch)

    def returns(twin, seen):
        return twin("quantile_head" if quantiles else "q_head", *seen.inputs).reshape(8, 3, -1)

    def allowed(seen):
        return returns(network, seen).mean(2).masked_fill(~seen.mask, -np.inf)

    reached = returns(frozen, later)[range(8), allowed(later).argmax(1)]
    target = (reward[:, None] + discount[:, None] * reached).detach()
    value = returns(network, now)[range(8), action[:, 0]]
    error = target[:, None] - value[:, :, None]
    losses = torch.nn.functional.huber_loss(error, 0 * error, reduction="none")
    if quantiles:
        losses = losses * abs(torch.tensor([[1], [3], [5], [7]]) / 8 - (error < 0).float())
    penalty = 0.7 * (allowed(now).logsumexp(1) - value.mean(1))
    network.descend((weight * losses.mean((1, 2)) + is_offline * penalty).mean())
    network.check()
    assert_allclose(errors, error.mean((1, 2)).detach(), atol=1e-5)


def fit_critics(critics, batch, next_value):
    target = (batch.reward + batch.discount * next_value).detach()
    errors = critics.values(*batch.observation.inputs, batch.action) - target[:, None]
    critics.descend((0.5 * batch.weight * (errors**2).sum(1)).mean())
    return abs(errors).mean(1).detach()


def cloning(action, batch, value):
    return 0.6 * abs(value).mean().detach() * ((action - batch.action) ** 2).mean()


@pytest.mark.parametrize("is_offline", [False, True])
def test_an_update_of_sac_matches_pytorch(is_offline, rng, monkeypatch):
    monkeypatch.setattr(nk.ops, "normal", lambda like: nk.ops.full_like(like, 0.7))
    agent = rl.SAC(STEERING, temperature=0.3, tau=0.25, conservatism=0.6, **PLAIN)
    actor, critics, targets = (Twin(x, rng) for x in (agent.network, agent.critics, agent.targets))
    arrays, batch = a_sample(rng, rng.uniform(-1, 1, (8, 2)).astype("float32"))
    agent.is_offline = is_offline
    errors = update(agent, arrays)

    def acting(twin, x):
        mean, log_std = (actor(f"squashed_gaussian_head.{name}", x) for name in ("mean", "log_std"))
        draw = mean + 0.7 * log_std.exp()
        density = Normal(mean, log_std.exp()).log_prob(draw) + 2 * draw.cosh().log()
        return draw.tanh(), density.sum(1), twin.values(x, draw.tanh()).amin(1)

    _, density, value = acting(targets, *batch.next_observation.inputs)
    assert_allclose(errors, fit_critics(critics, batch, value - 0.3 * density), atol=1e-5)
    action, density, value = acting(critics, *batch.observation.inputs)
    actor.descend((0.3 * density - value).mean() + is_offline * cloning(action, batch, value))
    targets.move_toward(critics, 0.25)
    for twin in (actor, critics, targets):
        twin.check()
    expected = np.log(0.3) + 0.1 * (density.mean().item() - 2)
    assert_allclose(agent.log_temperature.numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize(("count", "is_offline"), [(0, False), (1, False), (1, True)])
def test_an_update_of_td3_matches_pytorch(count, is_offline, rng, monkeypatch):
    monkeypatch.setattr(nk.ops, "normal", lambda like: nk.ops.constant([1.0, -9.0], "C") + 0 * like)
    agent = rl.TD3(STEERING, tau=0.25, conservatism=0.6, **PLAIN)
    models = agent.network, agent.target, agent.critics, agent.targets
    actor, frozen, critics, targets = twins = [Twin(x, rng) for x in models]
    arrays, batch = a_sample(rng, rng.uniform(-1, 1, (8, 2)).astype("float32"))
    agent.is_offline, (now,), (later,) = is_offline, batch[0].inputs, batch.next_observation.inputs
    errors = update(agent, arrays, count)

    smoothed = (frozen("deterministic_head", later).tanh() + torch.tensor([0.2, -0.5])).clamp(-1, 1)
    expected = fit_critics(critics, batch, targets.values(later, smoothed).amin(1))
    assert_allclose(errors, expected, atol=1e-5)
    if count:  # the actor and the targets wait for every second update
        action = actor("deterministic_head", now).tanh()
        value = critics.values(now, action)[:, 0]
        actor.descend(is_offline * cloning(action, batch, value) - value.mean())
        frozen.move_toward(actor, 0.25)
        targets.move_toward(critics, 0.25)
    for twin in twins:
        twin.check()


def test_the_target_of_dqn_starts_from_weights_that_were_loaded():
    settings = {"warm_up": 4, "train_every": 4, "updates": 1, "replay_size": 16, "n_steps": 1}
    agent = rl.DQN(Count, dueling=False, **settings, **LINEAR)
    agent.network.load_weights({"q_head.bias": [7, 8]})
    assert_array_equal(taught(agent, 8).target.weights["q_head.bias"], [7, 8])
