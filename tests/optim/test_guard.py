"""No update leaves a weight or a slot that is not finite, and none is half made."""

from dataclasses import dataclass
from unittest.mock import Mock

import numpy as np
import pytest
from comparisons import assert_close, assert_same_weights
from training_runs import state_of
from worker_threads import fit_all

import netkiln as nk
from netkiln import optim
from netkiln.ir.graph import ordered
from netkiln.optim import Optimizer, SkipNonFinite, guard, recipes
from netkiln.optim.guard import LARGEST_GRADIENT

X = np.random.default_rng(0).normal(size=(8, 64)).astype("float32")
Y = X[:, 0]


def spoiled(value):
    x = X.copy()
    x[3, 5] = value
    return x


def trainer_of(optimizer, *layers, loss="mae"):
    """The first kernel is large enough to be judged by the factors of its gradient."""
    layers = layers or (nk.Dense(64, activation="tanh"),)
    model = nk.Sequential(nk.Input(C=64), *layers, nk.Dense(1), seed=0)
    return nk.Trainer(model, loss, optimizer, seed=0)


@dataclass(frozen=True)
class Root(optim.Plugin):
    def delta(self, delta, update):
        return nk.ops.sqrt(delta)


@dataclass(frozen=True)
class RootOfAdam(optim.Adam):
    def delta(self, delta, update):
        return nk.ops.sqrt(super().delta(delta, update))


FAULTS = {
    "infinity behind tanh": (optim.adam(), spoiled(np.inf), ()),
    "a square that overflows": (optim.adam(), spoiled(1e30), (nk.Dense(64),)),
    "a variance that overflows": (optim.sgd(), spoiled(1e30), (nk.BatchNorm(),)),
    "a huge rate": (optim.sgd(1e38), X * 100, (nk.Dense(64),)),
    "zero over zero": (optim.adam(eps=0), X * (np.arange(64) > 0), ()),
    "a plugin of one's own": (Optimizer(Root()), X, ()),
    "a subclass of a safe plugin": (Optimizer(RootOfAdam()), X, ()),
    "inside a group": (Optimizer(optim.Accumulate(3), optim.sgd()), spoiled(np.inf), ()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_update_that_would_not_be_finite_is_refused_or_skipped_whole(fault):
    optimizer, x, layers = FAULTS[fault]
    trainer = trainer_of(optimizer, *layers)
    before = state_of(trainer)
    with pytest.raises(nk.DataError, match=r"'\w+\.[\w:.]+' would become .* in step 1, which"):
        trainer.step(x, Y)
    assert_same_weights(state_of(trainer), before)

    trainer = trainer_of(Optimizer(SkipNonFinite(), optimizer), *layers)
    before = state_of(trainer) | {"position": np.array([0, 1])}
    trainer.step(x, Y)
    assert_same_weights(state_of(trainer), before)
    assert trainer.updater.skipped == 1


def test_a_skipped_batch_is_as_if_it_had_not_come_also_among_workers():
    def new():
        return trainer_of(Optimizer(SkipNonFinite(), optim.adam()), nk.Dense(4))

    good, bad, expected = (X, Y), (spoiled(1e30), Y), new()
    scores = expected.fit([good, good])
    alone, together = new(), [new(), new()]
    histories = [alone.fit([good, bad, good]), *fit_all(together, {"x": [good, bad, good]})]
    for trainer, history in zip([alone, *together], histories):
        assert (trainer.steps, trainer.updater.skipped) == (3, 1)
        assert history["loss"] == pytest.approx(scores["loss"])
        for name, value in expected.model.weights.items():
            assert_close(trainer.model.weights[name], value, "float32")


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_step_of_ones_own_is_guarded_too(concurrent):
    model = trainer_of("sgd").model
    updater, before = optim.adam().bind(model, concurrent=concurrent), dict(model.weights)
    step = nk.compile(x="N C")(lambda x: updater.minimize(model(x).mean()))
    with pytest.raises(nk.DataError, match="would become nan in this update"):
        step(spoiled(np.inf))
    with pytest.raises(nk.DataError, match=r"square' would become inf"):
        updater.apply({"dense_1.bias": [1e30]})
    assert_same_weights(model.weights, before)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("clip", [optim.ClipGlobalNorm(2), optim.ClipNorm(2), optim.ClipValue(2)])
def test_a_huge_gradient_that_is_clipped_makes_an_ordinary_update(clip, workers):
    model = nk.Sequential(nk.Input(C=1), nk.Dense(1, init=0, bias=False))
    trainer = nk.Trainer(model, lambda output, y: output * y, Optimizer(clip, optim.sgd(0.5)))
    y = np.array([[1.0], [1e25], [1.0], [1e25], [1.0]])
    trainer.fit(np.ones((5, 1)), y, batch_size=1, workers=workers)
    assert trainer.model.weights["dense.kernel"] == pytest.approx(-3.5) and trainer.steps == 5


def test_a_call_that_falls_back_makes_the_same_draws():
    weight = nk.Weight(0.0)
    updater = Optimizer(optim.ClipValue(1), optim.sgd()).bind(weight)

    def draws(factors):
        @nk.compile(factor="", seed=0)
        def step(factor):
            updater.minimize(weight * factor)
            return nk.ops.uniform()

        return [step(np.float32(x)) for x in factors]

    assert draws([1, 1e30, 1]) == draws([1, 1, 1])


@pytest.mark.parametrize("name", recipes.NAMED)
def test_the_largest_gradients_that_a_step_takes_on_trust_do_no_harm(name, rng, prepared):
    weight = nk.Weight(rng.normal(size=(2, 4)), "K C")
    updater = recipes.NAMED[name]().bind(weight)
    sizes = np.array([0, 1e-30, 1e-20, 1, LARGEST_GRADIENT / 3], "float32")
    with nk.settings(engine="numpy"):
        for _ in range(60):
            updater.apply({"weight": rng.choice(sizes, (2, 4)) * rng.choice([-1, 1], (2, 4))})
    assert all(np.isfinite(x.numpy()).all() for x in [weight, *updater.state.values()])
    assert len(prepared) == 1


@dataclass(frozen=True)
class Formula(optim.Plugin):
    function: object

    def delta(self, delta, update):
        return self.function(delta, update.slot("a"), update)


def own_adam(d, square, update):
    mean, share = update.slot("mean"), 1 - 0.999 ** update.step.astype("float32")
    mean, square = mean.set(0.9 * mean + 0.1 * d), square.set(0.999 * square + 0.001 * d**2)
    return mean / (nk.ops.sqrt(square / share) + 1e-8)


@pytest.mark.parametrize(
    ("function", "is_bounded"),
    [
        (lambda d, a, _: a.set(0.9 * a + d), True),
        (lambda d, a, _: d / (nk.ops.sqrt(a.set(a + d * d)) + 1e-8), True),
        (lambda d, a, update: update.setting("size", 0.1) * nk.ops.sign(d), True),
        (own_adam, True),
        (lambda d, a, _: a.set(1.1 * a + d), False),
        (lambda d, a, _: d / nk.ops.sqrt(a.set(a + d * d)), False),
        (lambda d, a, _: d / (nk.ops.sqrt(a.set(0.9 * a + d)) + 1), False),
        (lambda d, a, _: d + 0 * a.set(nk.ops.exp(d)), False),
        (lambda d, a, update: d - update.weight, False),
        (lambda d, a, update: [update.afterwards(lambda w: a.set(w * w)), d][1], False),
    ],
)
def test_a_plugin_is_bounded_by_its_formula_if_it_can_be(function, is_bounded, prepared):
    weight = nk.Weight([1.0, 2.0], "C")
    updater = Optimizer(Formula(function), optim.sgd()).bind(weight)
    with nk.settings(engine="numpy"):
        updater.apply({"weight": [1.0, 1.0]})
    (program,) = prepared
    checked = set(ordered(program.checks))
    assert checked.isdisjoint(x for x in program.updates.values() if x.rank) == is_bounded


def test_a_large_gradient_is_never_stored():
    with nk.settings(engine="native"):
        layers = nk.Dense(1024), nk.Dense(1024)
        assert trainer_of("adam", *layers).explain(X, Y).workspace_bytes < 1024 * 1024


@pytest.mark.parametrize(("factor", "is_moderate"), [(1e-3, True), (1e3, False)])
def test_a_scaled_gradient_is_bounded_with_its_factor(factor, is_moderate):
    @nk.compile(x="C", factor="")
    def are_moderate(x, factor):
        return guard._are_moderate([x * factor])

    assert are_moderate(np.float32([0, 1e14, 0]), np.float32(factor)) == is_moderate


@pytest.mark.parametrize(
    "layer", [nk.Dense(256), nk.Euclidean(256), nk.Euclidean(256, squared=True)], ids=repr
)
def test_a_gradient_that_is_not_stored_is_bounded_from_above(layer, monkeypatch):
    trainer = trainer_of(optim.sgd(0), layer)
    largest = max(abs(x).max() for x in trainer.gradients(1e3 * X, Y).values())
    monkeypatch.setattr(guard, "LARGEST_GRADIENT", 0.99 * float(largest))
    monkeypatch.setattr(guard, "refuse_unsound", fallback := Mock())
    trainer.step(1e3 * X, Y)
    assert fallback.called
