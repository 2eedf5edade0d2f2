"""Windows over a series hold what slicing gives, copy nothing, and never leak into validation."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from worker_threads import fit_all

import netkiln as nk
from netkiln.data.timeline import timeline_in

FRAME = pd.DataFrame(
    {
        "time": pd.date_range("2020-01-01", periods=300, freq="h"),
        "load": np.sin(np.arange(300) / 5),
        "heat": np.arange(300) / 300,
        "mode": np.resize(["on", "off", "idle"], 300),
    }
)


@pytest.mark.parametrize(("length", "horizon", "stride"), [(4, 0, 1), (4, 3, 2), (1, 1, 5)])
def test_windows_are_the_slices_of_each_recording(rng, length, horizon, stride):
    series = [rng.normal(size=(n, 2)) for n in (17, 1, 9)]
    targets = [x[:, 0] * 2 for x in series]
    windows = nk.Windows(series, length, targets, horizon=horizon, stride=stride)
    pairs = [
        (x[i : i + length], y[i + length : i + length + horizon] if horizon else y[i + length - 1])
        for x, y in zip(series, targets)
        for i in range(0, len(x) - length - horizon + 1, stride)
    ]
    for found, expected in zip((windows.x, windows.y), map(np.array, zip(*pairs))):
        assert found.shape == expected.shape
        for index in (..., -1, [2, 0], (slice(1, 3), ..., None)):
            np.testing.assert_array_equal(found[index], expected[index])


def test_a_recording_may_have_one_label():
    windows = nk.Windows([np.zeros((5, 3)), np.ones((4, 3))], 3, [7, 9])
    assert np.asarray(windows.y).tolist() == [7, 7, 7, 9, 9]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas])
def test_windows_with_gaps_can_be_left_out(kind):
    frame = FRAME[:12].copy()
    frame.loc[4, "load"], frame.loc[11, "mode"] = np.nan, None
    assert nk.Windows(kind(frame), 2, horizon=1, dropna=True).starts.tolist() == [0, 1, 5, 6, 7, 8]


def forecaster(**declared):
    model = nk.Sequential(nk.Input(T=8, **declared), nk.Flatten(), nk.Dense(2), seed=0)
    return nk.Trainer(model, "mse", seed=0)


def test_training_on_windows_is_training_on_their_copy():
    windows = nk.Windows(FRAME[["load", "heat"]], 8, FRAME["load"], horizon=2)
    lazy, plain, x, y = forecaster(C=2), forecaster(C=2), windows.x[:], windows.y[:]
    early, late = windows.split(0.2)
    scores = lazy.fit(windows.x, windows.y, validation=0.2)
    assert scores["val_loss"] == [lazy.evaluate(late.x, late.y)["loss"]]
    assert scores["loss"] == plain.fit(early.x[:], early.y[:])["loss"]
    assert lazy.evaluate(windows.x, windows.y) == plain.evaluate(x, y)
    for count in (20, 300):  # columns go by name, also among others
        shuffled = nk.Windows(FRAME.iloc[:count, ::-1], 8, horizon=2).x
        np.testing.assert_array_equal(
            lazy.model.predict(shuffled), plain.model.predict(x[: count - 9])
        )


def test_one_frame_feeds_numbers_and_categories():
    numbers = nk.Input(T=8, columns=["load"])
    mode = nk.Input(T=8, name="mode", categories=["on", "off", "idle"])
    model = nk.Model([numbers, mode], nk.Concat()(numbers, nk.OneHot(3)(mode)))
    steps = np.c_[FRAME["load"], np.eye(3)[np.arange(300) % 3]].astype("float32")
    np.testing.assert_array_equal(model.predict(nk.Windows(FRAME, 8).x), nk.Windows(steps, 8).x)


def test_a_lone_column_needs_no_axis_of_channels():
    windows = nk.Windows(FRAME["load"], 8, horizon=2)
    trainer = forecaster(C=1)
    assert trainer.evaluate(windows.x, windows.y) == trainer.evaluate(
        windows.x[..., None], windows.y
    )


def test_a_long_series_is_not_copied(rng):
    windows = nk.Windows(rng.normal(size=(20_000, 4)).astype("float32"), 250)
    model = nk.Sequential(nk.Input(T=250, C=4), nk.LastStep(), seed=0)
    trainer = nk.Trainer(nk.Sequential(nk.Input(T=250, C=4), model, nk.Dense(4)), "mse")
    tracemalloc.start()
    trainer.fit(windows.x, windows.y, validation=0.2, batch_size=256)
    np.testing.assert_array_equal(model.predict(windows.x), windows.y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * windows.x.size / 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((3, 100)), 8), "longest series has 3"),
        ((FRAME[::-1], 8), "dates of series do not rise"),
        ((pd.concat([FRAME, FRAME]).sort_values("time"), 8), "several series as a list"),
        ((FRAME.set_index("time")[::-1], 8), "dates of series do not rise"),
        ((pl.from_pandas(FRAME[::-1]), 8), "dates of series do not rise"),
        ((FRAME.set_index("time").to_period()[::-1], 8), "dates of series do not rise"),
        ((pd.concat(dict.fromkeys("ab", FRAME.set_index("time"))), 8), "several series as a list"),
        ((FRAME, 8, "load"), r"Pass series\['load'\]"),
        ((FRAME, 8, FRAME["load"][1:]), "unshifted"),
        (([FRAME, FRAME], 8, [1, 2, 3]), "For 2 recordings"),
        (([np.ones((9, 2)), np.ones((9, 3))], 8), "one shape in all recordings"),
        (([FRAME, FRAME.drop(columns="heat")], 8), "'heat'"),
    ],
)
def test_bad_series_are_named(arguments, message):
    with pytest.raises(nk.Error, match=message):
        nk.Windows(*arguments)


@pytest.mark.parametrize("lengths", [[200], [90, 3, 120], [9] * 20, [12, 100, 11, 10, 12, 9]])
def test_a_split_has_no_step_on_both_sides(lengths):
    series = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    whole = nk.Windows(series, 6, horizon=3)
    early, late = (np.c_[part.x[:], part.y[:]] for part in whole.split(0.25))
    assert not np.isin(early, late).any()
    assert len(late) == pytest.approx(len(whole) / 4, rel=0.1)
    for steps in series:
        assert early[np.isin(early, steps)].max(initial=-1) < late[np.isin(late, steps)].min(
            initial=999
        )


# Each step is one-hot and the weights start at zero, so they tell which steps were trained on. The
# validation loss is exactly 1 only if the share has none of those.
STEPS = np.eye(120, dtype="float32")
COPIES = {
    "Windows": lambda: nk.Windows(STEPS, 5).x,
    "recordings": lambda: nk.Windows(np.split(STEPS, 2), 5).x,
    "a sliding view": lambda: sliding_window_view(STEPS, (5, 120))[:, 0],
    "a stack": lambda: np.stack([STEPS[i : i + 5] for i in range(0, 116, 2)]),
}


def counter():
    dense = nk.Dense(1, bias=False, init="zeros")
    model = nk.Sequential(nk.Input(T=5, C=120), nk.GlobalSumPool(), dense)
    return nk.Trainer(model, "mse", nk.optim.sgd(0.05), seed=0)


def validation_loss(trainer, x, share):
    return trainer.fit(x, np.ones(len(x)), validation=share)["val_loss"][-1]


@pytest.mark.parametrize("kind", COPIES)
def test_the_validation_share_is_the_latest_windows_alone(kind):
    trainer, x = counter(), COPIES[kind]()
    assert [validation_loss(trainer, x, share) for share in (0.2, 0.2, 0.3)] == [1, 1, 1]
    (weights,) = trainer.model.weights.values()
    assert weights[:40].all() and not weights[-12:].any()


def test_a_share_that_was_trained_on_is_refused():
    trainer, x = counter(), nk.Windows(STEPS, 5).x
    trainer.fit(x[::4], np.ones(len(x[::4])))
    with pytest.raises(nk.UsageError, match=r"trained on steps of all but.*validation=\(x, y\)"):
        validation_loss(trainer, x, 0.2)


def test_a_series_that_repeats_itself_still_has_a_share():
    windows, trainer = nk.Windows(np.resize([0.0, 1, 3, 2, 5], 400), 8, horizon=2), forecaster(C=1)
    for _ in range(2):
        assert trainer.fit(windows.x, windows.y, validation=0.2)["val_loss"]


def test_workers_with_series_of_their_own_split_each_by_time():
    shards = [nk.Windows(x, 5).x for x in (STEPS[:65], STEPS[60:])]  # one window is in both
    arguments = [{"x": x, "y": np.ones(len(x)), "validation": 0.2} for x in shards]
    workers = [counter(), counter()]
    with nk.settings(engine="numpy"):
        assert [x["val_loss"] for x in fit_all(workers, arguments, sharded=True)] == [[1], [1]]


def test_ordinary_rows_are_not_taken_for_windows(rng):
    padded = rng.integers(1, 9, (200, 12)) * (np.arange(12) < rng.integers(1, 5, (200, 1)))
    bits = rng.integers(2, size=(500, 3))
    tables = [padded, padded[:, ::-1], bits, bits[np.lexsort(bits.T)], np.ones((50, 4))]
    tables += [np.eye(50), np.eye(50)[::-1], rng.integers(2, size=(300, 5000))]
    assert not any(map(timeline_in, tables))


def test_stacked_windows_of_several_recordings_are_told_apart(rng):
    windows = nk.Windows([rng.normal(size=(n, 3)) for n in (80, 50)], 10, stride=3)
    for rows in (windows.x[:], windows.x[:].reshape(-1, 30)):
        np.testing.assert_array_equal(timeline_in(rows).split(0.3), windows.x.timeline.split(0.3))


def test_lags_and_channels_first_are_windows_too(rng):
    series = rng.normal(size=(90, 2))
    lags = pd.DataFrame({k: pd.Series(series[:, 0]).shift(k) for k in range(6)}).dropna().values
    among_others = np.c_[np.zeros((85, 9)), lags, rng.normal(size=85)]
    expected = nk.Windows(series, 6).x.timeline.split(0.3)
    for rows in (sliding_window_view(series, 6, 0), lags, among_others, among_others[:, ::-1]):
        np.testing.assert_array_equal(timeline_in(rows).split(0.3), expected)


def test_a_step_takes_windows_as_one_batch():
    windows = nk.Windows(FRAME["load"], 8, horizon=2)
    lazy, plain = forecaster(C=1), forecaster(C=1)
    for _ in range(2):
        assert lazy.step(windows.x, windows.y) == plain.step(windows.x[..., None], windows.y[:])
    with pytest.raises(nk.UsageError, match=r"Pass windows\.x"):
        lazy.model.predict(windows)


def test_a_table_encoder_takes_windows_of_raw_rows():
    with nk.settings(engine="numpy"):
        steps = nk.TableEncoder(FRAME).predict(FRAME)
        found = nk.TableEncoder(FRAME, T=8).predict(nk.Windows(FRAME, 8).x)
    np.testing.assert_array_equal(found, nk.Windows(steps, 8).x)


@pytest.mark.parametrize(("columns", "horizon"), [(["load"], 2), (["load", "heat"], 1)])
def test_a_target_needs_no_axis_for_a_lone_column_or_step(columns, horizon):
    windows = nk.Windows(FRAME["load"], 8, FRAME[columns], horizon=horizon)
    trainer, flat = forecaster(C=1), windows.y[:].reshape(-1, 2)
    assert trainer.evaluate(windows.x, windows.y) == trainer.evaluate(windows.x, flat)
    assert trainer.fit(windows.x, windows.y, validation=0.2)["val_loss"]


@pytest.mark.parametrize("use", [lambda t, x: t.fit(x, x), lambda t, x: t.model.predict(x)])
def test_the_windows_themselves_are_no_input(use):
    with pytest.raises(nk.UsageError, match=r"Pass windows\.x"):
        use(forecaster(C=1), nk.Windows(FRAME["load"], 8))
