"""The losses of metric learning, against PyTorch and in a trainer."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparisons import assert_close

import netkiln as nk


def assert_matches(step, peer, floats, *others):
    """`step` gives a loss and its gradients for `floats`, which are its first arguments."""
    tensors = [torch.tensor(x, requires_grad=True) for x in floats]
    expected = peer(*tensors, *map(torch.tensor, others))
    expected.backward()
    loss, gradients = step(*floats, *others)
    assert_close(loss, expected.detach())
    for gradient, tensor in zip(gradients, tensors, strict=True):
        assert_close(gradient, tensor.grad)


def differentiated(loss, x, y, **settings):
    @nk.compile(x=x, y=y)
    def step(x, y):
        value = loss(x, y, **settings)
        return value, nk.grad(value, [x])

    return step


def test_contrastive_is_the_squared_hinge_embedding_loss():
    def peer(d, same):
        return (F.hinge_embedding_loss(d, 2 * same - 1, 1.5, reduction="none") ** 2).mean()

    step = differentiated(nk.losses.contrastive, "N", "N", margin=1.5)
    assert_matches(step, peer, [np.array([0.3, 0.3, 2, 2, 0])], np.array([1, 0, 0, 1, 1]))
    with pytest.raises(nk.DataError, match=r"^contrastive: .* 1 \(same\) or 0 .* is -1"):
        step(np.ones(5), np.array([1, 0, -1, 1, 1]))


def test_triplet_matches_pytorch_also_where_two_points_coincide(rng):
    @nk.compile(a="N C", p="N C", n="N C")
    def step(a, p, n):
        loss = nk.losses.triplet(a, p, n, margin=0.7)
        return loss, nk.grad(loss, [a, p, n])

    a, p, n = rng.normal(size=(3, 11, 5))
    n[0] = a[0]
    assert_matches(step, functools.partial(F.triplet_margin_loss, margin=0.7, eps=0), [a, p, n])


def test_hard_triplet_takes_each_rows_hardest_partners(rng):
    def peer(x, labels):
        losses = []
        for row, label in enumerate(labels):
            distances, same = (x - x[row]).norm(dim=1), labels == label
            if same.sum() > 1:
                losses.append(F.relu(distances[same].max() - distances[~same].min() + 0.2))
        return torch.stack(losses).mean()

    step = differentiated(nk.losses.hard_triplet, "N C", "N", margin=0.2)
    x = rng.normal(size=(9, 3))
    assert_matches(step, peer, [x], np.array([4, 4, 70, 4, 2, 70, 9, 2, 2]))
    for labels in np.arange(9), np.zeros(9, int):
        loss, (gradient,) = step(x, labels)
        assert loss == 0 and not gradient.any()


def test_hard_triplet_never_picks_a_masked_row(rng):
    x, labels, valid = rng.normal(size=(7, 3)), np.array([0, 0, 1, 0, 1, 1, 0]), np.arange(7) != 3
    x[3] = np.nan

    @nk.compile(x="N C", labels="N", valid="N")
    def step(x, labels, valid):
        loss = nk.losses.hard_triplet(nk.ops.mask(x, valid), labels)
        return loss, nk.grad(loss, x)

    loss, gradient = step(x, labels, valid)
    expected, (rows,) = differentiated(nk.losses.hard_triplet, "N C", "N")(x[valid], labels[valid])
    assert_close(loss, expected)
    assert_close(gradient, np.insert(rows, 3, 0, axis=0))


def test_prototype_is_the_cross_entropy_of_negated_squares(rng):
    def peer(d, labels):
        return F.cross_entropy(-(d**2), labels) + 0.1 * F.nll_loss(-(d**2), labels)

    step = differentiated(nk.losses.prototype, "N C", "N", pull=0.1)
    assert_matches(step, peer, [rng.uniform(0, 40, (7, 3))], rng.integers(3, size=7))
    with pytest.raises(nk.DataError, match=r"^prototype: A label .* 0\.\.2, but is 3"):
        step(np.ones((7, 3)), np.full(7, 3))


@pytest.mark.parametrize(
    ("last", "loss"), [(nk.Euclidean(3), "prototype"), (nk.Dense(2), "hard_triplet")]
)
def test_a_trainer_separates_clusters(last, loss, rng):
    labels = np.arange(30) % 3
    x = np.eye(5)[labels] + rng.normal(0, 0.1, (30, 5))
    model = nk.Sequential(nk.Input(C=5), last, seed=0)
    trainer = nk.Trainer(model, loss=loss, optimizer=nk.optim.adam(0.05))
    losses = [trainer.step(x, labels) for _ in range(100)]
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nk.losses.contrastive, "^contrastive: The target must have the shape of the output"),
        (lambda x, y: nk.losses.triplet(x, x, y), "^triplet: .*same shape"),
        (lambda x, y: nk.losses.triplet(x, x, np.ones(3)), "^triplet: It works on tensors"),
        (lambda x, y: nk.losses.hard_triplet(x, x), r"^hard_triplet: .* labels \(N\), but got"),
        (lambda x, y: nk.losses.hard_triplet(x, y, margin=-1), "margin must be .* from 0 up"),
        (lambda x, y: nk.losses.hard_triplet(x, y / 0), "A label must be a number"),
    ],
)
def test_bad_input_is_named(loss, message):
    with pytest.raises(nk.Error, match=message):
        nk.compile(x="N C", y="N")(lambda x, y: loss(x, y))(np.ones((2, 3)), np.zeros(2))
