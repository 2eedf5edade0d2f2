from dataclasses import dataclass

import numpy as np
import pytest
import torch
from comparisons import assert_close, assert_same_weights

import netkiln as nk
from netkiln.optim import Adam, ClipGlobalNorm, LearningRate, Optimizer, Plugin


@dataclass(frozen=True)
class Heavy(Plugin):
    decay: float = 0.9

    def delta(self, delta, update):
        velocity = update.slot("velocity")
        return velocity.set(self.decay * velocity.value + delta)


@dataclass(frozen=True)
class EverySecond(Plugin):
    def delta(self, delta, update):
        due, held = update.slot("due", axes="", dtype="bool"), update.slot("held")
        update.only_if(due.value)
        total = held + delta
        held.set(nk.ops.where(due, 0, total))
        due.set(~due)
        return total


class Problem:
    """Two weights whose gradients are a step's arguments, and their twins in PyTorch."""

    def __init__(self, optimizer, rng, dtype="float64"):
        self.rng, self.dtype = rng, dtype
        self.weights = {
            "a": nk.Weight(rng.normal(size=(3, 17)), "K C", dtype=dtype),
            "b": nk.Weight(rng.normal(), dtype=dtype),
        }
        self.twins = [torch.tensor(weight.numpy()) for weight in self.weights.values()]
        self.updater = optimizer.bind(self.weights)
        self.step = nk.compile(a="K C", b="")(self.traced)

    def traced(self, a, b):
        self.updater.minimize((self.weights["a"] * a).sum() + self.weights["b"] * b)

    def advance(self):
        scale = 10 ** self.rng.uniform(-3, 1)
        gradients = [self.rng.normal(0, scale, x.shape).astype(self.dtype) for x in self.twins]
        self.step(*gradients)
        for weight, twin, gradient in zip(self.weights.values(), self.twins, gradients):
            if not weight.frozen:
                twin.grad = torch.tensor(gradient) + (0 if twin.grad is None else twin.grad)

    def follow(self, peer, steps, before=lambda: None):
        for _ in range(steps):
            self.advance()
            before()
            peer.step()
            peer.zero_grad()
        for weight, twin in zip(self.weights.values(), self.twins):
            assert_close(weight.numpy(), twin, self.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("optimizer", "peer"),
    [
        (nk.optim.sgd(0.1), lambda w: torch.optim.SGD(w, 0.1)),
        (nk.optim.adam(0.1), lambda w: torch.optim.Adam(w, 0.1)),
        (
            nk.optim.adam(0.01, beta1=0, beta2=0.5, eps=0.1),
            lambda w: torch.optim.Adam(w, 0.01, (0.0, 0.5), 0.1),
        ),
        (Optimizer(Heavy(), LearningRate(0.1)), lambda w: torch.optim.SGD(w, 0.1, 0.9)),
    ],
)
def test_a_hundred_steps_follow_pytorch(rng, optimizer, peer, dtype):
    problem = Problem(optimizer, rng, dtype)
    problem.follow(peer(problem.twins), 100)


def test_clipping_by_the_global_norm_comes_before_the_next_plugin(rng):
    problem = Problem(Optimizer(ClipGlobalNorm(1.0), Heavy(), LearningRate(0.1)), rng)

    def clip():
        norm = torch.nn.utils.get_total_norm([twin.grad for twin in problem.twins])
        for twin in problem.twins:
            twin.grad /= norm.clamp(min=1)

    problem.follow(torch.optim.SGD(problem.twins, 0.1, 0.9), 30, clip)


def test_a_frozen_weight_keeps_its_bits_its_slots_and_its_step_count(rng, prepared):
    problem = Problem(nk.optim.adam(0.1), rng)
    peer, weight = torch.optim.Adam(problem.twins, 0.1), problem.weights["a"]
    problem.follow(peer, 5)
    weight.frozen, before = True, weight.numpy()
    problem.follow(peer, 5)
    np.testing.assert_array_equal(weight.numpy(), before)
    weight.frozen = False
    problem.follow(peer, 5)
    assert len(prepared) == 2


def test_a_weight_without_a_gradient_is_skipped():
    used, unused = nk.Weight(1.0), nk.Weight(1.0)

    class Decay(Plugin):
        def delta(self, delta, update):
            return delta + 0.5 * update.weight

    updater = Optimizer(Decay()).bind({"used": used, "unused": unused})
    nk.compile()(lambda: updater.minimize(2 * used))()
    assert (used.numpy(), unused.numpy()) == (-1.5, 1)


def test_changing_the_rate_never_recompiles(rng, prepared):
    problem = Problem(nk.optim.adam(0.1), rng)
    peer = torch.optim.Adam(problem.twins, 0.1)
    for rate in (0.1, 0.003, 0):
        problem.updater.rate = peer.param_groups[0]["lr"] = rate
        problem.follow(peer, 3)
        assert problem.updater.rate == rate
    assert len(prepared) == 1


def test_a_plugin_makes_the_rest_of_the_update_conditional(rng):
    problem = Problem(Optimizer(EverySecond(), nk.optim.adam(0.1)), rng)
    problem.follow(torch.optim.Adam(problem.twins, 0.1), 10, before=problem.advance)


def test_plugins_keep_their_slots_apart_and_see_names_and_steps():
    class Stamp(Plugin):
        def delta(self, delta, update):
            return delta * update.step * len(update.name)

    weight = nk.Weight(0.0)
    updater = Optimizer(Heavy(0.5), Optimizer(Heavy(0.5)), Stamp()).bind(
        {"ten": {"letter": weight}}
    )
    step = nk.compile()(lambda: updater.minimize(weight.value))
    step(), step()
    assert weight.numpy() == -(1 * 10 + 2 * 20)


def test_a_step_of_ones_own_equals_the_trainers(rng):
    model = nk.Sequential(nk.Input(C=4), nk.Dense(8), nk.Dropout(0.5), nk.Dense(3), seed=0)
    optimizer = Optimizer(ClipGlobalNorm(1.0), Heavy(), LearningRate(0.1))
    trainer = nk.Trainer(model.copy(), "cross_entropy", optimizer, seed=7)
    updater = optimizer.bind(model)

    @nk.compile(x="N C", y="N", seed=7)
    def step(x, y):
        loss = nk.losses.cross_entropy(model(x, training=True), y)
        updater.minimize(loss)
        return loss

    x, y = rng.normal(size=(6, 4)), rng.integers(3, size=6)
    for _ in range(3):
        assert step(x, y) == pytest.approx(trainer.step(x, y), rel=1e-5)
    for name, weight in model.weights.items():
        assert_close(weight, trainer.model.weights[name], "float32")


def test_a_weight_reached_by_two_names_gets_one_update():
    model = nk.Sequential(nk.Input(C=1), nk.Dense(1, init=1, bias=False))
    updater = nk.optim.sgd(0.25).bind({"plain": model, "nested": nk.Sequential(model, nk.ReLU())})
    nk.compile(x="N C")(lambda x: updater.minimize(model(x).sum()))([[1.0]])
    assert_same_weights(model.weights, {"dense.kernel": np.float32([[0.75]])})


class Collapsing(Plugin):
    def delta(self, delta, update):
        return delta.sum()


WEIGHT = nk.Weight([1.0, 2.0], "C", name="w")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nk.optim.sgd(-1), "learning rate .* from 0 up, but is -1"),
        (lambda: nk.optim.adam(beta2=1), "beta2 of Adam .* below 1"),
        (lambda: Optimizer(Adam), "made of plugins"),
        (lambda: nk.optim.sgd().bind(np.zeros(2)), "bound to a model.* ndarray"),
        (lambda: Optimizer(Plugin()).bind(WEIGHT), "must define delta"),
        (lambda: Optimizer(Collapsing()).bind(WEIGHT), r"^Collapsing: .*'w' must be .*C=2"),
        (lambda: Optimizer(Adam()).bind(WEIGHT).rate, "one LearningRate"),
        (lambda: nk.optim.sgd().bind(WEIGHT).minimize(1.0), r"under nk\.compile"),
        (
            lambda: nk.compile(x="")(lambda x: nk.optim.sgd().bind(WEIGHT).minimize(x))(1.0),
            "no gradient for any of the weights 'w'",
        ),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(nk.Error, match=message):
        mistake()
