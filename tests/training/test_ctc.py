"""CTC against PyTorch, and other targets with axes of their own."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparisons import assert_close

import netkiln as nk

RNG = np.random.default_rng(0)
LOGITS, STEPS = RNG.normal(0, 2, (5, 7, 5)), np.array([7, 5, 3, 7, 1])
LOGITS[3] = 0  # all paths tie
LABELS = [[1, 2, 2, 3], [3, 3, 3], [], [2, 1], [1]]
ROWS = [row[:count] for row, count in zip(LOGITS, STEPS)]


@pytest.fixture(autouse=True)
def reference_engine():
    with nk.settings(engine="numpy"):
        yield


def peer(logits, steps=STEPS, blank=0):
    labels = torch.tensor([label for row in LABELS for label in row])
    log_p, counts = logits.log_softmax(2).transpose(0, 1), list(map(len, LABELS))
    return F.ctc_loss(log_p, labels, steps.tolist(), counts, blank, reduction="none")


def passing(loss, steps=None, *layers):
    model = nk.Sequential(nk.Input(T=steps, C=5), nk.Dense(5), *layers, dtype="float64")
    model.weights["dense.kernel"] = np.eye(5)
    return nk.Trainer(model, loss, nk.optim.sgd(0))


@pytest.mark.parametrize(("engine", "blank"), [("numpy", -1), ("native", 0)])
def test_values_and_gradients_match_pytorch(engine, blank):
    @nk.compile(x="N T? C", y="N L?")
    def step(x, y):
        losses = nk.losses.ctc(x, y, blank=blank, reduce=False)
        return losses, nk.grad(losses.sum(), x)

    twin = torch.tensor(LOGITS, requires_grad=True)
    expected = peer(twin, blank=blank % 5)
    expected.sum().backward()
    with nk.settings(engine=engine):
        losses, gradient = step(ROWS, LABELS)
    assert_close(losses, expected.detach())
    assert_close(gradient, twin.grad)


def test_a_trainer_takes_labels_of_any_length_however_they_are_padded(tmp_path):
    weights, losses = RNG.random(5), peer(torch.tensor(LOGITS)).numpy()
    left = [np.pad(row, (4 - len(row), 0), constant_values=-1) for row in LABELS]
    padded_rows = np.array([np.pad(row, ((7 - len(row), 0), (0, 0))) for row in ROWS])
    masked = nk.Masked(padded_rows, np.arange(7)[::-1] < STEPS[:, None])
    passing(partial(nk.losses.ctc, blank=0)).save(tmp_path / "run.nk")
    for trainer, x, y in [
        (nk.Trainer.load(tmp_path / "run.nk"), ROWS, LABELS),
        (passing("ctc"), masked, nk.Masked(left, np.array(left) >= 0)),
        (passing(lambda x, y: nk.losses.ctc(x, y, reduce=False)), masked, LABELS),
    ]:
        history = trainer.fit(x, y, batch_size=2, sample_weight=weights, validation=(x, y))
        assert history["loss"] == pytest.approx([np.average(losses, weights=weights)])
        assert history["val_loss"] == pytest.approx([losses.mean()])


def test_the_output_may_have_a_fixed_length():
    expected = peer(torch.tensor(LOGITS), np.full(5, 7)).mean().item()
    assert passing("ctc", 7).evaluate(LOGITS, LABELS)["loss"] == pytest.approx(expected)


def test_a_loss_of_ones_own_declares_the_axes_of_its_target():
    @nk.losses.target_axes("N L? C")
    def chamfer(output, target):
        return ((output - target) ** 2).sum("C").min("T").mean("L")

    points = [RNG.normal(size=(count, 5)) for count in (1, 9, 2, 4, 3)]
    gaps = [((a[:, None] - b) ** 2).sum(2).min(0).mean() for a, b in zip(ROWS, points)]
    scores = passing(chamfer).evaluate(ROWS, points, batch_size=2)
    assert scores["loss"] == pytest.approx(np.mean(gaps))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: passing("ctc").step(ROWS[2:3], [[1, 1, 2]]), "has 3 steps, but its labels need 4"),
        (lambda: passing("ctc").step(ROWS[:1], np.array([[1, 0]])), "A label is 0, the blank"),
        (lambda: passing("ctc").step(ROWS[:1], [[5]]), "whole number in 0..4, but is 5"),
        (lambda: passing("ctc").step(ROWS, np.ones(5)), r"must have the axes \(N, L\)"),
        (lambda: passing("ctc").fit(ROWS, LABELS, truncate=2), "has axes of its own"),
        (lambda: passing("ctc", None, nk.Softmax()), "output of a softmax"),
        (lambda: passing("ctc", None, nk.LastStep()).step(ROWS, LABELS), r"logits \(N, T, C\)"),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises(nk.Error, match=message):
        use()
