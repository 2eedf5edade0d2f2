"""An ensemble is an ordinary model, which gives the mean of its members."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_softmax

import netkiln as nk

X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
FRAME = pd.DataFrame(X, columns=list("abc"))


def models(*last, count=3, units=2, **options):
    return [
        nk.Sequential(nk.Input(C=3), nk.Dense(units), *last, seed=seed, **options)
        for seed in range(count)
    ]


def mean_of(members, x=X):
    return np.mean([member.predict(x) for member in members], axis=0)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_it_follows_its_members_and_counts_one_as_often_as_it_stands():
    a, b, _ = models(name="net")
    ensemble = nk.Ensemble([a, b, a])
    a.reset(7)
    assert_close(ensemble.predict(X), mean_of([a, b, a]))
    assert list(ensemble.weights)[::2] == ["member_0.dense.kernel", "member_1.dense.kernel"]
    assert (a.name, list(a.weights)) == ("net", ["dense.kernel", "dense.bias"])


def test_it_is_saved_copied_and_exported(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    members = models(nk.Softmax(), name="net")
    ensemble, expected = nk.Ensemble([*members, members[0]]), mean_of([*members, members[0]])
    nk.save(ensemble, tmp_path / "a.nk")
    nk.save(ensemble, tmp_path / "a.onnx")
    twins = nk.load(tmp_path / "a.nk"), pickle.loads(pickle.dumps(ensemble)), ensemble.copy()
    for twin in (*twins, copy.deepcopy(ensemble), nk.Ensemble([ensemble, twins[0]])):
        assert_close(twin.predict(X), expected)
    session = runtime.InferenceSession(tmp_path / "a.onnx")
    assert_close(session.run(None, {"input": X})[0], expected)


def test_several_inputs_and_outputs_and_sequences():
    def build(seed):
        steps, kind = nk.Input(T=None, C=3), nk.Input(categories=["u", "v"])
        state = nk.Concat()(nk.LastStep()(found := nk.GRU(2)(steps)), nk.Embedding(2, 2)(kind))
        outputs = {"each": found, "all": nk.Dense(1)(state)}
        return nk.Model({"steps": steps, "kind": kind}, outputs, seed=seed)

    members, x = [build(0), build(1)], {"steps": [X[:3], X[3:9]], "kind": ["v", "u"]}
    (a, b), mean = (member.predict(x) for member in members), nk.Ensemble(members).predict(x)
    assert_close(mean["all"], (a["all"] + b["all"]) / 2)
    assert_close(mean["each"][0], (a["each"][0] + b["each"][0]) / 2)


def test_columns_go_by_name_for_each_member(tmp_path):
    members, targets = models(count=2), pd.DataFrame(X[:, :2], columns=["p", "q"])
    for member, order in zip(members, ["abc", "cab"]):
        nk.Trainer(member, "mse").fit(FRAME[list(order)], targets)
    nk.save(ensemble := nk.Ensemble(members), tmp_path / "a.nk")
    expected = mean_of(members, FRAME)
    for model in ensemble, nk.load(tmp_path / "a.nk"):
        assert_close(model.predict(FRAME[list("bca")]), expected)
        loss = nk.Trainer(model, "mse").evaluate(FRAME, targets[["q", "p"]])["loss"]
        assert_close(loss, ((expected - X[:, :2]) ** 2).mean())


def test_a_validation_share_has_no_row_that_any_member_was_trained_on():
    members = models(count=2)
    for member, rows in zip(members, [X[:20], X[20:]]):
        nk.Trainer(member, "mse").fit(rows, rows[:, :2])
    with pytest.raises(nk.Error, match="trained on"):
        nk.Trainer(nk.Ensemble(members), "mse").fit(X, X[:, :2], validation=0.25)


@pytest.mark.parametrize("count", [1, 3, 130])
def test_a_mean_of_probabilities_is_no_logit(count):
    ensemble = nk.Ensemble(models(nk.Sigmoid(), count=count, units=1))
    with pytest.raises(nk.UsageError, match="output of a sigmoid"):
        nk.Trainer(ensemble, "binary_cross_entropy")


def test_metrics_read_logits_and_probabilities():
    y = X[:, 0] > 0
    for last, loss, threshold in ([], "binary_cross_entropy", 0), ([nk.Sigmoid()], "mse", 0.5):
        members = models(*last, units=1)
        scores = nk.Trainer(nk.Ensemble(members), loss, metrics=["accuracy", "mae"]).evaluate(X, y)
        mean = mean_of(members)[:, 0]
        assert_close(scores["accuracy"], ((mean > threshold) == y).mean())
        assert_close(scores["mae"], abs((mean if last else expit(mean)) - y).mean())


def test_log_probabilities_stay_normalized():
    members = models(nk.LogSoftmax())
    assert_close(nk.Ensemble(members).predict(X), log_softmax(mean_of(members), axis=1))


def test_members_that_have_no_mean_are_refused():
    (plain,), named = models(count=1), models(count=2)
    for member, names in zip(named, ["pq", "qp"]):
        nk.Trainer(member, "mse").fit(X, pd.DataFrame(X[:, :2], columns=list(names)))
    chooser = nk.Sequential(plain, nk.Lambda(lambda x: x.argmax("C")))
    cases = {
        "list of one or more": [],
        "trainer.model for": [nk.Trainer(plain, "mse")],
        "model 1 has the inputs": [plain, nk.Sequential(nk.Input(columns=["x", "y", "z"]), plain)],
        "model 1 has the outputs": [plain, *models(units=1)],
        "probabilities": [plain, *models(nk.Softmax())],
        "mean of floats": [chooser],
        "gives the columns": named,
    }
    for message, members in cases.items():
        with pytest.raises(nk.UsageError, match=message):
            nk.Ensemble(members)
