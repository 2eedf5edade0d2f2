"""What metrics take an output for under a loss of one's own."""

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.losses import binary_cross_entropy, cross_entropy, mse, prototype

CHANCES, LOGITS, DISTANCES = [0.1, 0.2, 0.8, 0.9], [-2, -1, 0.2, 0.3], [3, 2.2, 1.8, 0.1]
TO_CENTERS = [[0.1, 2], [1, 3], [2, 0.1], [3, 1]]


def scores(outputs, loss, *layers, metrics=("accuracy", "f1", "auc")):
    x = np.reshape(outputs, (4, -1))
    passing = nk.Dense(x.shape[1], init=nk.init.fixed(np.eye(x.shape[1])))
    model = nk.Sequential(nk.Input(C=x.shape[1]), passing, *layers)
    with nk.settings(engine="numpy"):
        found = nk.Trainer(model, loss, metrics=list(metrics)).evaluate(x, np.array([0, 0, 1, 1]))
    return [value for name, value in found.items() if name != "loss"]


def log_loss(p, t):
    return -(t * ops.log(p) + (1 - t) * ops.log(1 - p))


CASES = {
    "negated": (TO_CENTERS, lambda o, t: cross_entropy(-o, t)),
    "scaled twice": (TO_CENTERS, lambda o, t: prototype(2 * o, t), nk.Lambda(lambda d: d / 2)),
    "shifted": (DISTANCES, lambda o, t: binary_cross_entropy(2 - o, t)),
    "log loss": (CHANCES, log_loss),
    "log loss of the complement": (CHANCES[::-1], lambda o, t: log_loss(1 - o, t)),
    "clipped": (CHANCES, log_loss, nk.Clip(0, 1)),
    "smoothed": (LOGITS, log_loss, nk.Sigmoid(), nk.Rescale(0.98, 0.01)),
    "msle": (CHANCES, lambda o, t: (ops.log1p(o) - ops.log1p(t)) ** 2),
    "poisson": (CHANCES, lambda o, t: o - t * ops.log(o)),
    "dice": (CHANCES, lambda o, t: 1 - 2 * (o * t).sum() / (o.sum() + t.sum())),
    "mse first": (LOGITS, lambda o, t: 0.001 * mse(o, t) + binary_cross_entropy(o, t)),
    "mse last": (LOGITS, lambda o, t: binary_cross_entropy(o, t) + 0.001 * mse(o, t)),
    "softplus": (LOGITS, lambda o, t: ops.softplus(o) - o * t),
    "contrastive": (DISTANCES, lambda o, t: t * o**2 + (1 - t) * ops.relu(4 - o) ** 2),
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_that_its_loss_finds_right_gets_full_marks(case):
    assert scores(*CASES[case]) == [1, 1, 1]


def test_an_output_that_is_scaled_with_its_target_is_judged_as_it_is():
    found = scores(CHANCES, lambda o, t: mse(100 * o, 100 * t), metrics=["mae"])
    assert found == pytest.approx([0.15])


def trainer_behind_a_sigmoid(pooling):
    model = nk.Sequential(nk.Input(T=6, C=1), nk.Dense(1), nk.Sigmoid(), nk.Lambda(pooling))
    return nk.Trainer(model, "binary_cross_entropy")


@pytest.mark.parametrize(
    "pooling",
    [
        lambda p: ops.relu(p).mean("T"),
        lambda p: 0.98 * p.max("T") + 0.01,
        lambda p: 1 - ops.exp(ops.log1p(-p).sum("T")),
        lambda p: (p * p).sum("T") / p.sum("T"),
    ],
)
def test_pooled_probabilities_are_not_taken_for_logits(pooling):
    with pytest.raises(nk.UsageError, match="a second time"):
        trainer_behind_a_sigmoid(pooling)


@pytest.mark.parametrize(
    "pooling",
    [
        lambda p: p.max("T") + -0.5,
        lambda p: ops.exp(ops.log1p(p).sum("T")),
        lambda p: 8 * (p * p).sum("T") / p.sum("T"),
    ],
)
def test_what_leaves_the_range_of_probabilities_may_be_a_logit(pooling):
    with nk.settings(engine="numpy"):
        assert (
            trainer_behind_a_sigmoid(pooling).evaluate(np.ones((2, 6, 1)), np.ones(2))["loss"] > 0
        )
