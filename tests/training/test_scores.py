"""Losses against PyTorch, metrics against scikit-learn, and the weights of both."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparisons import assert_close
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight

import netkiln as nk
from netkiln import losses
from netkiln.metrics import F1, Precision, Recall, TopK

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 2, (48, 4)).round(1)  # rounded, so that some scores tie
LABELS = np.where(RNG.random(48) < 0.5, LOGITS.argmax(1), RNG.integers(3, size=48))
SOFT = softmax(RNG.normal(size=(48, 4)), 1) * 0.5 + np.eye(4)[LABELS] * 0.5
SOFT[0] = 0, 0.25, 0.75, 0
BITS = (RNG.random((48, 4)) < expit(LOGITS)).astype(float)
WEIGHTS = RNG.random(48) * (RNG.random(48) > 0.1)


def passing(columns, loss, *layers, **options):
    """A trainer that does not learn, and whose output is its input."""
    dense = nk.Dense(columns)
    model = nk.Sequential(nk.Input(C=columns), dense, *layers, dtype="float64")
    model.weights["dense.kernel"] = np.eye(columns)
    return nk.Trainer(model, loss, nk.optim.sgd(0), **options)


@pytest.mark.parametrize(
    ("loss", "target", "peer"),
    [
        (losses.cross_entropy, SOFT, F.cross_entropy),
        *(
            (
                partial(losses.cross_entropy, smoothing=0.2),
                target,
                partial(F.cross_entropy, label_smoothing=0.2),
            )
            for target in (LABELS, SOFT)
        ),
        (losses.binary_cross_entropy, BITS, F.binary_cross_entropy_with_logits),
        (
            partial(losses.binary_cross_entropy, smoothing=0.2),
            SOFT,
            lambda x, y: F.binary_cross_entropy_with_logits(x, 0.8 * y + 0.1),
        ),
        (
            losses.kl_divergence,
            SOFT,
            lambda x, y: F.kl_div(x.log_softmax(1), y, reduction="sum") / 48,
        ),
        (losses.mae, BITS, F.l1_loss),
        (partial(losses.huber, delta=1.5), BITS, partial(F.huber_loss, delta=1.5)),
        (losses.hinge, BITS, lambda x, y: F.relu(1 - x * (2 * y - 1)).mean()),
    ],
)
def test_losses_and_their_gradients_match_pytorch(loss, target, peer):
    @nk.compile(x="N C", y="N C" if target.ndim == 2 else "N")
    def step(x, y):
        value = loss(x, y)
        return value, nk.grad(value, x)

    logits = LOGITS.copy()
    logits[:2] = [0, 1000, -1000, 0], [-800, -801, 0, 40]
    twin = torch.tensor(logits, requires_grad=True)
    expected = peer(twin, torch.tensor(target))
    expected.backward()
    value, gradient = step(logits, target)
    assert_close(value, expected.item())
    assert_close(gradient, twin.grad)


def test_a_forbidden_class_of_probability_zero_costs_nothing():
    @nk.compile(x="N C", y="N C")
    def step(x, y):
        return losses.cross_entropy(x, y), nk.grad(losses.kl_divergence(x, y), x)

    value, gradient = step([[0, -np.inf, 0]], [[1.0, 0, 0]])
    assert value == pytest.approx(np.log(2)) and gradient.tolist() == [[-0.5, 0, 0.5]]


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_metrics_of_many_classes_match_scikit_learn(weights):
    chosen = ["accuracy", TopK(2), "precision", "recall", "f1", "auc", "hinge"]
    chosen += [F1("micro"), Precision("weighted"), Recall("macro")]
    logits = LOGITS + RNG.normal(0, 0.01, LOGITS.shape)
    said, p, w = logits.argmax(1), softmax(logits, 1), {"sample_weight": weights}
    expected = {
        "loss": sk.log_loss(LABELS, p, **w),
        "accuracy": sk.accuracy_score(LABELS, said, **w),
        "top_2": sk.top_k_accuracy_score(LABELS, p, k=2, **w),
        "precision": sk.precision_score(LABELS, said, average="macro", **w),
        "recall": sk.recall_score(LABELS, said, average="macro", **w),
        "f1": sk.f1_score(LABELS, said, average="macro", **w),
        "auc": sk.roc_auc_score(LABELS, p, multi_class="ovr", **w),
        "hinge": sk.hinge_loss(LABELS, logits, **w),
        "f1_micro": sk.f1_score(LABELS, said, average="micro", **w),
        "precision_weighted": sk.precision_score(LABELS, said, average="weighted", **w),
        "recall_macro": sk.recall_score(LABELS, said, average="macro", **w),
    }
    trainer, expected = passing(4, "cross_entropy", metrics=chosen), pytest.approx(expected, 1e-9)
    assert trainer.evaluate(logits, LABELS, batch_size=13, **w) == expected
    history = trainer.fit(logits, LABELS, batch_size=13, epochs=2, **w)
    assert {name: values[1] for name, values in history.items()} == expected


@pytest.mark.parametrize("form", ["logit", "sigmoid", "pair", "multilabel"])
def test_binary_metrics_match_scikit_learn(form):
    columns = 4 if form == "multilabel" else 1
    x, y = LOGITS[:, :columns], BITS[:, :columns].squeeze()
    said, average = x.squeeze() > 0, "macro" if form == "multilabel" else "binary"
    expected = {
        "accuracy": (said == y).mean(),
        "precision": sk.precision_score(y, said, average=average),
        "recall": sk.recall_score(y, said, average=average),
        "f1": sk.f1_score(y, said, average=average),
        "auc": sk.roc_auc_score(y, x.squeeze()),
    }
    loss = {"sigmoid": "mse", "pair": "cross_entropy"}.get(form, "binary_cross_entropy")
    x = np.hstack([0 * x, 100 * x]) if form == "pair" else x  # probabilities that round to 1
    trainer = passing(x.shape[1], loss, *[nk.Sigmoid()] * (form == "sigmoid"), metrics=[*expected])
    scores = trainer.evaluate(x, y, batch_size=16)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, 1e-9)


DECISIONS = ["accuracy", "precision", "recall", "f1"]


def squared(output, target):
    return (output - target) ** 2


@pytest.mark.parametrize("loss", ["mse", "huber", squared, lambda x, y: 2 * losses.mae(x, y)])
@pytest.mark.parametrize("no", [0, -1])
def test_an_estimate_of_a_label_says_the_nearer_one(loss, no):
    x = no + (1 - no) * np.array([[0.1], [0.4], [0.6], [0.9], [0.3]])
    trainer = passing(1, loss, metrics=DECISIONS)
    scores = trainer.evaluate(x, [no, no, 1, 1, 1], batch_size=2)
    assert [scores[name] for name in DECISIONS] == pytest.approx([0.8, 1, 2 / 3, 0.8])


@pytest.mark.parametrize("loss", ["prototype", lambda d, y: losses.prototype(d, y, pull=0.1)])
def test_the_nearest_prototype_wins(loss):
    distances = abs(LOGITS + RNG.normal(0, 0.01, LOGITS.shape))
    said, p = distances.argmin(1), softmax(-(distances**2), 1)
    expected = {
        "accuracy": (said == LABELS).mean(),
        "top_2": sk.top_k_accuracy_score(LABELS, p, k=2),
        "f1": sk.f1_score(LABELS, said, average="macro"),
        "auc": sk.roc_auc_score(LABELS, p, multi_class="ovr"),
        "cross_entropy": -np.log(p[np.arange(48), LABELS]).mean(),
    }
    chosen = ["accuracy", TopK(2), "f1", "auc", "cross_entropy"]
    scores = passing(4, loss, metrics=chosen).evaluate(distances, LABELS)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, 1e-9)


def test_a_pair_is_the_same_within_half_the_margin():
    trainer = passing(1, partial(losses.contrastive, margin=2), metrics=["accuracy", "auc"])
    scores = trainer.evaluate([[0.1], [0.9], [1.1], [3]], [1, 1, 0, 0])
    assert (scores["accuracy"], scores["auc"]) == (1, 1)


def test_accuracy_in_ones_own_step_follows_the_loss():
    @nk.compile(d="N C", y="N")
    def step(d, y):
        return losses.prototype(d, y), nk.metrics.accuracy(d, y)

    assert step([[1.0, 2], [3, 0]], [0, 1])[1] == 1


def test_a_loss_as_a_metric_gets_the_form_that_it_takes():
    x, y = LOGITS[:, :1], BITS[:, :1]
    scores = passing(1, "binary_cross_entropy", metrics=["mse", "r2"]).evaluate(x, y)
    assert_close(scores["mse"], sk.brier_score_loss(y, expit(x)))
    assert_close(scores["r2"], sk.r2_score(y, expit(x)))
    scores = passing(1, "mse", nk.Sigmoid(), metrics=["binary_cross_entropy"]).evaluate(x, y)
    assert_close(scores["binary_cross_entropy"], sk.log_loss(y, expit(x)))
    scores = passing(4, "mse", nk.Softmax(), metrics=["cross_entropy"]).evaluate(LOGITS, SOFT)
    assert_close(scores["cross_entropy"], -(SOFT * np.log(softmax(LOGITS, 1))).sum(1).mean())


def ending_in(activation, tail):
    x = nk.Input(T=None, C=3)
    a, b = (nk.Dense(3, activation=activation)(x) for _ in range(2))
    return nk.Model(x, tail(a, b))


def attended(a, b):
    return nk.ops.dot(nk.ops.softmax(b.sum("C"), "T"), a, "T")


TAILS = {
    "global mean": lambda a, b: nk.GlobalMeanPool()(a),
    "global max": lambda a, b: nk.GlobalMaxPool()(a),
    "pools": lambda a, b: nk.MeanPool(3, padding="same")(nk.MaxPool(2)(a)),
    "mean": lambda a, b: nk.Mean()(a, b, a),
    "max": lambda a, b: nk.LastStep()(nk.Max()(a, b)),
    "blend": lambda a, b: nk.Lambda(lambda a, b: 0.3 * a + 0.7 * b)(a, b),
    "attended": lambda a, b: nk.Lambda(attended)(a, b),
    "block": lambda a, b: nk.Recompute(nk.Compose(nk.Dropout(0.5), nk.GlobalMeanPool()))(a),
    "nested": lambda a, b: nk.Sequential(nk.Input(T=None, C=3), nk.Clip(0.1), nk.ReverseTime())(a),
}


@pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)
def test_probabilities_are_known_behind_pools_and_means(tail):
    for activation, loss in ("sigmoid", "binary_cross_entropy"), ("softmax", "cross_entropy"):
        with pytest.raises(nk.UsageError, match=f"output of a {activation}, which it would apply"):
            nk.Trainer(ending_in(activation, tail), loss)
        nk.Trainer(ending_in("tanh", tail), loss)


@pytest.mark.parametrize("function", [lambda a, b: a - b, lambda a, b: 8 * a - 4, lambda a, b: -a])
def test_logits_may_be_made_of_sigmoids(function):
    model = ending_in("sigmoid", nk.Lambda(function))
    trainer, x = (
        nk.Trainer(model, "binary_cross_entropy", metrics=["accuracy"]),
        LOGITS[None, :, :3],
    )
    assert trainer.evaluate(x, model.predict(x) > 0)["accuracy"] == 1


@pytest.mark.parametrize("columns", [1, 4])
def test_an_output_of_nan_makes_every_score_nan(columns):
    chosen = [*DECISIONS, "auc", "r2", *[TopK(2)] * (columns > 1)]
    x, y = LOGITS[:, :columns].copy(), np.eye(4)[LABELS][:, :columns]
    x[20, 0] = np.nan
    scores = passing(columns, "mse", metrics=chosen).evaluate(x, y, batch_size=16)
    assert np.isnan(list(scores.values())).all()


def test_scores_that_are_undefined():
    trainer = passing(1, "binary_cross_entropy", metrics=["precision", "auc"])
    scores = trainer.evaluate(-abs(LOGITS[:16, :1]), np.zeros(16))
    assert scores["precision"] == 0 and np.isnan(scores["auc"])


def test_r2_is_exact_far_from_zero():
    y = 1e9 + LOGITS
    y[:, 0] = 0.1  # a constant column scores zero
    x, w = y + BITS, {"sample_weight": WEIGHTS}
    trainer = passing(4, "mse", metrics=["r2", "mae"])
    for given in ({}, w):
        expected = {
            "loss": sk.mean_squared_error(y, x, **given),
            "r2": sk.r2_score(y[:, 1:], x[:, 1:], **given) * 3 / 4,
            "mae": sk.mean_absolute_error(y, x, **given),
        }
        assert trainer.evaluate(x, y, batch_size=13, **given) == pytest.approx(expected, 1e-6)


BALANCED = compute_class_weight("balanced", classes=np.arange(4), y=LABELS)


def test_class_and_sample_weights_move_the_weights_as_in_pytorch():
    trainer = passing(4, "cross_entropy", metrics=["accuracy"])
    trainer.rate = 1
    for given, table in (("balanced", BALANCED), ({1: 3}, [1, 3, 1, 1]), (BALANCED, BALANCED)):
        trainer.model.weights.update({"dense.kernel": np.eye(4), "dense.bias": np.zeros(4)})
        bias = torch.zeros(4, dtype=torch.float64, requires_grad=True)
        each = F.cross_entropy(torch.tensor(LOGITS) + bias, torch.tensor(LABELS), reduction="none")
        weights = torch.tensor(np.take(table, LABELS) * WEIGHTS)
        expected = each @ weights / weights.sum()
        (each * weights).mean().backward()
        history = trainer.fit(
            LOGITS, LABELS, batch_size=48, class_weight=given, sample_weight=WEIGHTS
        )
        assert_close(history["loss"], [expected.item()])
        assert_close(trainer.model.weights["dense.bias"], -bias.grad)
        hits = LOGITS.argmax(1) == LABELS
        assert_close(history["accuracy"], [np.average(hits, weights=WEIGHTS)])


def test_balanced_weights_of_one_logit_spare_the_validation():
    x, y = LOGITS[:, :1], LABELS == 0
    table = compute_class_weight("balanced", classes=np.arange(2), y=y.astype(int))
    trainer = passing(1, "binary_cross_entropy")
    history = trainer.fit(x, y, batch_size=16, class_weight="balanced", validation=(x, y))
    assert_close(history["loss"], [sk.log_loss(y, expit(x), sample_weight=table[y.astype(int)])])
    assert_close(history["val_loss"], [sk.log_loss(y, expit(x))])


def test_weights_of_zero_give_no_loss_and_no_gradient():
    trainer = passing(4, "cross_entropy")
    assert np.isnan(trainer.step(LOGITS, LABELS, np.zeros(48)))
    assert np.isnan(trainer.step(LOGITS, nk.Masked(LABELS, np.zeros(48, bool))))
    assert not trainer.gradients(LOGITS, LABELS, np.zeros(48))["dense.bias"].any()


def test_several_weighted_losses():
    source = nk.Input(C=1)
    model = nk.Model(source, {name: nk.Dense(1, init=1, name=name)(source) for name in "ab"})
    trainer = nk.Trainer(model, {"a": "mae", "b": "mse"}, loss_weights={"b": 0.5})
    x, y = [[1.0], [2.0]], {"a": [0.0, 0.0], "b": [4.0, 3.0]}
    assert trainer.evaluate(x, y) == {"loss": 4, "a_loss": 1.5, "b_loss": 5}
    scores = trainer.evaluate(x, y, sample_weight={"b": [1, 3]})
    assert scores == {"loss": 3, "a_loss": 1.5, "b_loss": 3}
    gradients = trainer.gradients(x, y)
    assert (gradients["a.bias"], gradients["b.bias"]) == (1, -2)


def scalar_loss(output, target):
    return abs(output - target).mean()


def fit(loss="cross_entropy", y=LABELS, **options):
    passing(4, loss).fit(LOGITS, y, batch_size=48, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fit(sample_weight=-np.ones(48)), "^sample_weight: .*from 0 up, but is -1"),
        (lambda: fit(sample_weight=WEIGHTS * np.nan), "finite number.*but is nan"),
        (lambda: fit(sample_weight=WEIGHTS[1:]), "sample_weight has 47 examples"),
        (lambda: fit(sample_weight=BITS), r"each example, but has the shape \(48, 4\)"),
        (lambda: fit(sample_weight={"head": WEIGHTS}), "Unknown trained output 'head'"),
        (lambda: fit(scalar_loss, BITS, sample_weight=WEIGHTS), "Leave the mean to the trainer"),
        (lambda: fit(class_weight="balance"), "Did you mean 'balanced'"),
        (lambda: fit(class_weight={4: 1}), r"key 4, but the classes are 0\.\.3"),
        (lambda: fit(class_weight=[1, 2]), "or 4 numbers"),
        (lambda: fit(class_weight={0: -1}), "class weight must be a finite number from 0"),
        (lambda: fit("binary_cross_entropy", 2 * BITS), "from 0 to 1, but is 2"),
        (lambda: fit("kl_divergence", np.eye(4)[LABELS] * 5 - 1), "from 0 to 1, but is -1"),
        (lambda: passing(1, "binary_cross_entropy", nk.Sigmoid()), r"logits.*nk\.Sigmoid\(\)"),
        (lambda: passing(2, "binary_cross_entropy", nk.Softmax()), "softmax, which is no logit"),
        (
            lambda: passing(4, "hard_triplet", metrics=["accuracy"]).evaluate(LOGITS, LABELS),
            "trains embeddings",
        ),
        (lambda: passing(4, "kl_divergence", nk.Softmax()), r"logits.*nk\.Softmax\(\)"),
        (lambda: passing(4, "mse", loss_weights={"a": 1}), "Unknown trained output 'a'"),
        (lambda: passing(4, "mse", metrics=[F1]), r"Write F1\(\.\.\.\)"),
        (lambda: F1("mean"), "Unknown average 'mean'"),
        (lambda: TopK(0), "k of TopK"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(nk.Error, match=message):
        mistake()
