from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest
import torch
from comparisons import assert_close

import netkiln as nk
from netkiln import optim
from netkiln.optim import Cosine, Exponential, Linear, Only, Optimizer, Plateau, WarmUp


def moves(updater, weight, count):
    """How far each of the next updates takes the weight, with a gradient of one."""
    found = []
    for _ in range(count):
        weight.assign(0)
        updater.apply({weight.name: 1})
        found.append(-weight.numpy())
    return found


def factors(schedule, count):
    weight = nk.Weight(0, dtype="float64")
    return moves(optim.sgd(1, schedule=schedule).bind(weight), weight, count)


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (Cosine(30, 0.1), optax.cosine_decay_schedule(1, 30, 0.1)),
        (Linear(30, 0.2), optax.linear_schedule(1, 0.2, 30)),
        (Linear(30, power=1.5), optax.polynomial_schedule(1, 0, 1.5, 30)),
        (Exponential(0.5, 7), optax.exponential_decay(1, 7, 0.5)),
        (Exponential(0.5, 7, True), optax.exponential_decay(1, 7, 0.5, staircase=True)),
        (optim.StepDecay([4, 9], 0.3), optax.piecewise_constant_schedule(1, {4: 0.3, 9: 0.3})),
        (WarmUp(5, Cosine(25), 0.1), optax.warmup_cosine_decay_schedule(0.1, 1, 5, 30)),
        (optim.OneCycle(35), optax.cosine_onecycle_schedule(35, 1)),
    ],
    ids=lambda x: repr(x) if isinstance(x, optim.Schedule) else "",
)
def test_schedules_follow_optax(schedule, peer, prepared):
    with jax.enable_x64():
        expected = np.array(jax.vmap(peer)(np.arange(40.0)))
    assert_close(factors(schedule, 40), expected)
    assert len(prepared) == 1


@dataclass(frozen=True)
class InverseRoot(optim.Schedule):
    def factor(self, count):
        return (count + 1) ** -0.5


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (optim.StepDecay([2]), [1, 1, 0.1, 0.1]),
        (Exponential(0.5, 2), [1, 0.707107, 0.5, 0.353553]),
        (Linear(4, power=2), [1, 0.5625, 0.25, 0.0625, 0, 0]),
        (WarmUp(5, start=1 / 3), [0.333333, 0.466667, 0.6, 0.733333, 0.866667, 1, 1]),
        (Cosine(4), [1, 0.853553, 0.5, 0.146447, 0, 0]),
        (WarmUp(2, Cosine(4)), [0, 0.5, 1, 0.853553, 0.5, 0.146447, 0]),
        (optim.OneCycle(10), [0.04, 0.28, 0.76, 1]),
        (WarmUp(2, InverseRoot()), [0, 0.5, 1, 0.707107]),
    ],
)
def test_first_values(schedule, expected):
    with nk.settings(engine="numpy"):
        np.testing.assert_allclose(factors(schedule, len(expected)), expected, rtol=0, atol=1e-6)


def test_a_weight_that_thaws_joins_the_schedule_where_it_is():
    early, late = nk.Weight(0, name="early"), nk.Weight(0, name="late")
    updater = optim.sgd(1, schedule=Linear(8)).bind({"early": early, "late": late})
    late.frozen = True
    for _ in range(4):
        updater.apply({"early": 1, "late": 1})
    late.frozen = False
    assert moves(updater, late, 2) == [0.5, 0.375]


def test_current_rates_multiply_the_rate_the_scale_and_the_schedule():
    optimizer = Optimizer(optim.adam(0.5, schedule=Linear(4)), Only("b", optim.Scale(3)))
    updater = optimizer.bind({"a": nk.Weight(0), "b": nk.Weight(0)})
    updater.apply({"a": 1, "b": 1})
    updater.rate = 2
    before = {key: x.numpy() for key, x in updater.state.items()}
    assert updater.current_rates() == {"a": 1.5, "b": 4.5}
    assert {key: x.numpy() for key, x in updater.state.items()} == before


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_follows_pytorch(rng, mode, prepared):
    weight = nk.Weight(0, dtype="float64")
    plateau = Plateau("score", 0.5, patience=2, threshold=0.01, floor=0.002, mode=mode)
    updater = Optimizer(Only("*", optim.sgd(1, schedule=plateau))).bind(weight)
    inner = torch.optim.SGD([torch.zeros(())], 1.0)
    peer = torch.optim.lr_scheduler.ReduceLROnPlateau(inner, mode, 0.5, 2, 0.01, min_lr=0.002)
    trend = np.linspace(0, 3 if mode == "max" else -3, 60)
    for epoch, score in enumerate(10 + trend + rng.normal(0, 0.5, 60)):
        score = (-np.inf if mode == "max" else np.inf) if epoch % 20 == 0 else score
        updater.observe({"score": score, "other": 0})
        peer.step(score)
        assert moves(updater, weight, 1) == [inner.param_groups[0]["lr"]]
    assert (inner.param_groups[0]["lr"], len(prepared)) == (0.002, 1)
    with pytest.raises(nk.DataError, match="'score' is NaN"):
        updater.observe({"score": np.nan})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.adam(Cosine(9)), r"adam\(1e-3, schedule="),
        (lambda: optim.adam(schedule=lambda n: 1), "derive a class from nk.optim.Schedule"),
        (lambda: Cosine(0), "steps of Cosine .* from 1 up"),
        (lambda: optim.StepDecay(30), "staircase=True"),
        (lambda: WarmUp(5, Plateau()), "can follow WarmUp in the chain"),
        (lambda: Plateau("val_accuracy"), "whether 'val_accuracy' should fall"),
        (lambda: factors(optim.Schedule(), 1), "must define factor"),
        (
            lambda: Optimizer(Plateau()).bind(nk.Weight(0)).observe({"loss": 1.0}),
            "Plateau: Unknown score 'val_loss'.*'loss'",
        ),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(nk.Error, match=message):
        mistake()
