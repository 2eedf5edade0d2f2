"""The signals of a learning curve: recording, saving and drawing them."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import netkiln as nk
from netkiln.rl.curve import LearningCurve, LearningCurves, arrays_of_curve, curve_from

ODD_NAME = "=my/own signal.steps, 100%2F $é$"


@pytest.fixture(autouse=True)
def no_figure_left_open():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


def a_curve(scale=1.0):
    curve = LearningCurve([10, 30], [1.5 * scale, 2.5 * scale], [10, 20])
    curve.record(20, {"loss": np.float32(4 * scale), ODD_NAME: math.nan})
    curve.record(np.int64(40), {"loss": 2 * scale, "steps_per_second": 100})
    return curve


def test_a_curve_comes_back_from_a_file_and_from_a_pickle(tmp_path):
    nk.save(arrays_of_curve(a_curve()), tmp_path / "curve.nk")
    curve = curve_from(nk.restore({}, tmp_path / "curve.nk"))
    assert curve == a_curve() == pickle.loads(pickle.dumps(curve))
    assert list(curve.signals) == ["loss", ODD_NAME, "steps_per_second"]
    assert (curve.signals["loss"].steps, curve.signals["loss"].values) == ([20, 40], [4, 2])
    assert not any("/" in key for key in arrays_of_curve(curve))


def test_a_curve_without_episodes_opens_as_the_first_release_wrote_it():
    arrays = dict.fromkeys(["steps", "returns", "lengths"], np.array([]))
    assert curve_from(arrays) == LearningCurve()


@pytest.mark.parametrize("key", ["steps", "lengths", "signal.loss.steps"])
@pytest.mark.parametrize("damage", [None, 3, np.arange(3), np.ones(2), np.ones((2, 1), int)])
def test_damaged_arrays_are_refused(key, damage):
    with pytest.raises(nk.FormatError, match=key):
        curve_from(arrays_of_curve(a_curve()) | {key: damage})


def test_curves_are_equal_whatever_their_speed():
    curve = a_curve()
    curve.record(50, {"steps_per_second": 7})
    assert curve == a_curve()
    curve.record(50, {"loss": 7})
    assert curve != a_curve()


@pytest.mark.parametrize("bad", [{"x": [1, 2]}, {"x": "1"}, {"x": None}, {3: 1}, {"a\nb": 1}])
def test_a_bad_measurement_records_nothing(bad):
    curve = a_curve()
    with pytest.raises(nk.UsageError, match="signal"):
        curve.record(50, {"loss": 1} | bad)
    assert curve == a_curve()


@pytest.mark.parametrize("curves", [a_curve(), LearningCurves(map(a_curve, [0, 1, 5]))])
def test_the_plot_has_the_returns_and_then_the_chosen_signals(curves):
    figure = curves.plot()
    figure.canvas.draw()
    assert [x.get_title() for x in figure.axes] == ["", "loss", ODD_NAME, "steps_per_second"]
    top, loss = curves.plot(signals="loss").axes
    assert top.get_ylabel() == "return"
    assert_allclose(loss.lines[0].get_xydata()[[0, -1]], [[20, 4], [40, 2]])
    assert len(curves.plot(signals=[]).axes) == 1
    with pytest.raises(nk.UsageError, match="Did you mean 'loss'"):
        curves.plot(signals=["los"])


def test_a_curve_without_episodes_shows_its_signals_alone():
    curve = LearningCurve(signals=a_curve().signals)
    assert curve.plot().axes[0].get_title() == "loss"
    assert LearningCurves([curve, LearningCurve()]).plot().axes[0].get_title() == "loss"
