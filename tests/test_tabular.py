"""`TabularClassifier` and `TabularRegressor`. `make test-tabular` has the slow checks."""

import pickle

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from c_exports import exported
from scipy import special, stats
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import log_loss
from sklearn.utils import estimator_checks

import netkiln as nk
from benchmarks.tabular.__main__ import error_of, markdown
from benchmarks.tabular.tables import REPORT, TUNING
from netkiln.sklearn import TabularClassifier, TabularRegressor
from netkiln.sklearn.rows import Dataset
from netkiln.sklearn.tabular import blending, folds
from netkiln.sklearn.tabular.plan import plan_for
from netkiln.sklearn.tabular.tasks import Classification, Regression

QUICK = {"effort": 0.01, "random_state": 0}
CITIES = {"Oslo": 1.0, "Lima": -1.0, "Pune": 0.0}


def flats(rows, seed):
    """A raw frame, and a signal with a step, a product, a category and a telling gap."""
    rng = np.random.default_rng(seed)
    size, age, noise = rng.normal(size=(3, rows))
    city, is_gap = rng.choice(list(CITIES), rows), rng.random(rows) < 0.1
    frame = pd.DataFrame({"size": 1e6 + size, "age": np.where(is_gap, np.nan, age), "city": city})
    signal = 2 * (size > 0.5) + np.where(is_gap, -1, size * age) + frame["city"].map(CITIES)
    return frame.assign(noise=noise, lift=rng.random(rows) < 0.5), signal.to_numpy(), rng


def labelled(rows, seed):
    frame, signal, rng = flats(rows, seed)
    truth = special.expit(signal)
    return frame, np.where(rng.random(rows) < truth, "sold", "open"), truth


@pytest.fixture(scope="module")
def classifier():
    frame, y, _ = labelled(1400, 0)
    frame["note"] = [f"call {label} about flat {row}" for row, label in enumerate(y)]
    with pytest.warns(UserWarning, match="left out: 'note'"):
        return TabularClassifier(effort=0.5, random_state=0).fit(frame, y)


@pytest.fixture
def interpreted():
    with nk.settings(engine="numpy"):
        yield


def test_probabilities_come_near_the_true_ones(classifier):
    frame, y, truth = labelled(5000, 1)
    predicted = classifier.predict_proba(frame)[:, 1]
    assert list(classifier.classes_) == ["open", "sold"] and list(classifier.left_out_) == ["note"]
    assert log_loss(y, predicted) < log_loss(y, truth) + 0.03
    for rows in np.array_split(np.argsort(predicted), 5):
        assert predicted[rows].mean() == pytest.approx(truth[rows].mean(), abs=0.05)


def test_frames_go_by_name(classifier):
    frame = labelled(70, 1)[0]
    expected = classifier.predict_proba(frame)
    assert (classifier.predict_proba(frame.iloc[:, ::-1]) == expected).all()
    assert (classifier.predict_proba(pl.from_pandas(frame)) == expected).all()
    assert (classifier.predict_proba(frame[-1:]) == expected[-1:]).all()
    assert classifier.predict_proba(frame[:0]).shape == (0, 2)
    assert (pickle.loads(pickle.dumps(classifier)).predict_proba(frame) == expected).all()
    assert np.isfinite(classifier.predict_proba(frame.assign(city="Kyiv", size=1e300))).all()
    with pytest.raises(nk.Error, match="'city'"):
        classifier.predict(frame.drop(columns="city"))


def test_the_model_takes_raw_frames_in_every_format(classifier, tmp_path):
    frame = labelled(20, 1)[0]
    expected = pytest.approx(classifier.predict_proba(frame), abs=1e-5)
    nk.save(classifier.model_, tmp_path / "flats.nk")
    model = nk.load(tmp_path / "flats.nk")
    assert model.classes == ("open", "sold") and model.predict(frame) == expected
    nk.save(model, tmp_path / "flats.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "flats.onnx")
    columns = {k: x.to_numpy(object if k == "city" else "f8") for k, x in frame.items()}
    assert session.run(None, columns)[0] == expected
    ids = model.inputs[0]._reader.vocabularies["city"].categories
    cells = frame.assign(city=[ids.index(x) + 1 for x in frame["city"]], note=0).to_numpy("f8")
    calls = exported(model, tmp_path / "flats.c", [[row] for row in cells], flags=())
    assert np.array([call.outputs[0] for call in calls]) == expected


def test_regression_beats_trees_and_its_quantiles_hold():
    def drawn(rows, seed):
        frame, signal, rng = flats(rows, seed)
        spread = np.where(frame["lift"], 0.6, 0.2)
        return frame, 500 + 10 * (signal + spread * rng.normal(size=rows)), signal, spread

    (frame, y, _, _), (new, new_y, signal, spread) = drawn(1400, 0), drawn(4000, 1)
    fitted = TabularRegressor(effort=0.5, quantiles=[0.1, 0.9], random_state=0).fit(frame, y)
    trees = HistGradientBoostingRegressor().fit(frame.astype({"city": "category"}), y)
    assert fitted.score(new, new_y) > trees.score(new.astype({"city": "category"}), new_y)
    band = fitted.predict_quantiles(new)
    below = stats.norm.cdf((band - 500) / 10, signal[:, None], spread[:, None])
    assert below.mean(0) == pytest.approx([0.1, 0.9], abs=0.04)
    widths = np.diff(band)[:, 0]
    assert widths.min() >= 0 and widths[new["lift"]].mean() > 1.5 * widths[~new["lift"]].mean()
    with nk.settings(engine="numpy"):
        assert fitted.model_.predict(new[:9])[:, 0] == pytest.approx(fitted.predict(new[:9]))
        assert fitted.quantile_model_.predict(new[:9]) == pytest.approx(band[:9])


@pytest.mark.parametrize(
    "settings, weight, expected",
    [
        ({}, 3.5, 3.5 / 6.5),
        ({"class_weight": "balanced"}, 1, 0.5),
        ({"class_weight": {1: 9}}, 1, 0.75),
    ],
)
def test_weights_move_the_odds_of_a_single_column(interpreted, settings, weight, expected):
    x, y = np.tile([["a"], ["b"]], (200, 1)), np.repeat([0, 0, 0, 1], 100)
    fitted = TabularClassifier(**QUICK, **settings).fit(x, y, np.where(y, weight, 1))
    assert fitted.predict_proba(x[:2])[:, 1] == pytest.approx(expected, abs=0.04)


def test_categories_alone_are_learned(interpreted):
    x = np.random.default_rng(0).choice(list("abc"), (300, 2))
    y = x[:, 0] == x[:, 1]
    assert TabularClassifier(effort=0.03, random_state=0).fit(x, y).score(x, y) == 1


def test_twenty_rows_and_a_class_with_one_row(interpreted):
    x, y = np.r_[0:10, 30:39, 90][:, None] / 2, ["low"] * 10 + ["high"] * 9 + ["lone"]
    fitted = TabularClassifier(**QUICK).fit(x, y)
    assert list(fitted.predict([[2], [17], [45]])) == ["low", "high", "lone"]


def test_few_telling_columns_are_found_among_2000():
    x = np.random.default_rng(0).normal(size=(600, 2000))
    y = 2 * x[:, 7] + 2 * (x[:, 1500] > 0)
    assert TabularRegressor(**QUICK).fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.7


def test_whole_weights_of_few_rows_are_copies_in_any_order(interpreted):
    check = estimator_checks.check_sample_weight_equivalence_on_dense_data
    check("TabularRegressor", TabularRegressor(effort=0.003))


@pytest.mark.parametrize(
    "estimator, y, message",
    [
        (TabularClassifier(), [1, 1, 1, 1], "only one class"),
        (TabularClassifier(class_weight={0: 0}), [0, 1, 0, 1], "only one class"),
        (TabularClassifier(effort=0), [0, 1, 0, 1], "effort must be a number above 0"),
        (TabularClassifier(), [0, 1], "inconsistent numbers of samples"),
        (TabularRegressor(), [0, 1, np.nan, 1], "y contains NaN"),
        (TabularRegressor(quantiles=[0.9, 0.1]), [0, 1, 0, 1], "quantiles must rise"),
    ],
)
def test_a_fit_that_is_refused_changes_nothing(estimator, y, message):
    before = dict(vars(estimator))
    with pytest.raises(ValueError, match=message):
        estimator.fit([[0.5], [1.5], [2.5], [0.1]], y)
    assert vars(estimator) == before


def test_each_row_is_held_out_once_with_its_copies_but_for_the_only_one_of_a_class():
    y, rng = np.repeat([0, 1, 2], [50, 5, 1]), np.random.default_rng(0)
    rows = Dataset(rng.normal(size=(56, 4)), y, None)[np.repeat(np.arange(56), 2)]
    held = folds.deal(rows, Classification(3), 5, rng)
    assert sorted(np.concatenate(held)) == list(range(110))
    assert [np.bincount(rows.y[part]).tolist() for part in held] == [[20, 2]] * 5
    assert all((part[::2] + 1 == part[1::2]).all() for part in held)


def test_the_copies_of_a_weighted_row_hide_no_id(interpreted):
    frame, y, _ = labelled(100, 0)
    frame["key"] = [f"k{row}" for row in range(100)]
    with pytest.warns(UserWarning, match="left out: 'key'"):
        fitted = TabularClassifier(effort=0.002).fit(frame, y, sample_weight=2)
    assert (fitted.predict_proba(frame) == fitted.predict_proba(frame.drop(columns="key"))).all()


def test_held_out_rows_give_the_shares_and_the_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5000, 3))
    rows = Dataset(None, (logits + rng.gumbel(size=logits.shape)).argmax(1), np.ones(5000))
    assert blending.sharpness_of(2 * logits, rows) == pytest.approx(0.5, abs=0.03)
    guesses = rng.normal(size=(3, 5000, 1)) * np.array([1, 2, 10])[:, None, None]
    shares = blending.shares_of(guesses, Dataset(None, np.zeros(5000), rows.weights), Regression())
    assert shares == pytest.approx([0.8, 0.2, 0], abs=0.05)  # by the inverse of each variance


def test_the_work_grows_with_the_effort_and_at_most_linearly_with_the_rows():
    def work(rows, effort):
        plan = plan_for(rows, effort)
        return len(plan.recipes) * plan.rounds * plan.steps * plan.batch_size * plan.width**2

    assert work(1_000_000, 1) <= 10.1 * work(100_000, 1)
    for rows in (300, 5000, 100_000):
        ratios = [work(rows, effort) / work(rows, 1) / effort for effort in (0.1, 0.3, 3, 10)]
        assert ratios == pytest.approx([1] * 4, rel=0.1)


def test_replicas_are_the_layer_on_weights_of_their_own(interpreted):
    network, rng = nk.TabularNetwork(2, [3, 5], width=8), np.random.default_rng(0)
    packed = nk.Sequential(nk.Input(C=6), nk.Replicated(network, 3, name="all"), seed=0)
    first, second, _ = packed.weights["all.member.input.kernel"]
    assert (first != second).all()
    packed.weights.update({k: rng.normal(0, 0.3, x.shape) for k, x in packed.weights.items()})
    x, single = (
        np.c_[rng.random((4, 4)), [0, 1, 2, 1], [4, 0, 3, 1]],
        nk.Sequential(nk.Input(C=6), network),
    )
    for member in range(3):
        single.weights.update(
            {k: x[member] for k, x in zip(single.weights, packed.weights.values())}
        )
        assert packed.predict(x)[:, member] == pytest.approx(single.predict(x), abs=1e-6)
    assert packed.quantized().predict(x) == pytest.approx(packed.predict(x), abs=0.05)
    with pytest.raises(nk.UsageError, match="Ensemble"):
        nk.Replicated(single, 2)


def test_a_tied_value_keeps_its_rank_under_rounding(interpreted):
    x = np.repeat([1.0, 2.0, 3.0], [50, 30, 20])[:, None]
    ranks = nk.Sequential(nk.Input(C=1), nk.QuantileTransform.from_data(x, 100))
    assert ranks.predict([[2 - 1e-6], [2 + 1e-6]]) == pytest.approx(40 / 65, abs=0.01)


def test_the_benchmark():
    assert not {x.source for x in TUNING.values()} & {x.source for x in REPORT.values()}
    assert error_of(["a", "a", "b"], np.array([[0.9, 0.1], [0.2, 0.8], [0.5, 0.5]])) == 0.5

    def row(own, peer):
        common = {"seconds": 1, "rows": 9, "columns": 2}
        return {"netkiln": {"error": own, **common}, "HGB": {"error": peer, **common}}

    assert "error over theirs |  | 1.00 | 0.50 |" in markdown({"a": row(1, 8), "b": row(2, 1)})
