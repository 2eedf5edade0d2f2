"""A prediction packs its weights once, and again whenever they have changed."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netkiln as nk
from netkiln.engines.native import runner, tuning

X = np.random.default_rng(0).standard_normal((8, 512), "float32")


def build(seed=0):
    return nk.Sequential(nk.Input(C=512), nk.Dense(512, bias=False), seed=seed)


def check(model, x=X):
    assert_allclose(model.predict(x), x @ model.weights["dense.kernel"], atol=1e-5)


def on_another_thread(model):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(nk.Trainer(model, "mse").step, X, X).result()


def on_the_engine(name):
    def train(model):
        pytest.importorskip(name)
        with nk.settings(engine=name):
            nk.Trainer(model, "mse").step(X, X)

    return train


def test_packing_is_left_out_of_later_calls():
    kernels = build().explain(X).kernels
    (packing,) = (x for x in kernels if x.work == "pack")
    assert packing.seconds == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.weights.update({"dense.kernel": np.eye(512)}),
        lambda model: model.load_weights(build(1)),
        lambda model: model.move_toward(build(1), 0.5),
        lambda model: model.reset(1),
        lambda model: nk.Trainer(model, "mse").fit(X, X, batch_size=2, epochs=2),
        on_another_thread,
        on_the_engine("numpy"),
        on_the_engine("jax"),
    ],
)
def test_a_change_by_any_route_is_seen(change):
    model = build()
    before = model.predict(X)
    change(model)
    check(model)
    assert abs(model.predict(X) - before).max() > 1e-3


def test_steps_predictions_and_sizes_may_alternate():
    model = build()
    trainer = nk.Trainer(model, "mse")
    for size in (5, 8, 6, 5):
        trainer.step(X, X)
        check(model, X[:size])
        check(model, X[:7])


def test_models_that_share_code_keep_their_own_weights():
    token = runner.shared_code.set({})
    try:
        for model in [build(0), build(1)] * 2:
            check(model)
    finally:
        runner.shared_code.reset(token)


def test_each_thread_sees_the_last_assignment():
    model = build()
    with ThreadPoolExecutor(4) as pool:
        for seed in range(3):
            model.reset(seed)
            list(pool.map(check, [model] * 20))


def test_large_weights_are_not_held_twice(monkeypatch, compilations):
    monkeypatch.setattr(tuning, "MAX_KEPT_BYTES", 512 * 512)
    assert build().explain(X).workspace_bytes < 512 * 512


def test_many_sizes_take_turns_in_a_few_copies(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_IDLE_BYTES", 3 * 2**20)
    made, allocate = [], runner.aligned_empty

    def noted(*arguments):
        array = allocate(*arguments)
        made.append(weakref.ref(array.base))
        return array

    monkeypatch.setattr(runner, "aligned_empty", noted)
    model, x = build(), np.tile(X, (4, 1))
    for size in (32, 16, 8, 4, 3, 2, 32, 3, 16, 8):
        check(model, x[:size])
    assert 2 <= sum(array() is not None for array in made) <= 3


@pytest.mark.parametrize("is_quantized", [False, True])
def test_layers_of_one_shape_share_code_but_each_packs_its_own_weights(is_quantized):
    layers = (nk.Dense(512, activation="relu") for _ in range(4))
    model = nk.Sequential(nk.Input(C=512), *layers, seed=0)
    model = model.quantized() if is_quantized else model
    with nk.settings(engine="numpy"):
        expected = model.predict(X)
    assert_allclose(model.predict(X), expected, atol=1e-5)


@pytest.mark.parametrize(("terms", "columns"), [(300, 530), (2101, 70)])
def test_one_example_skips_zeros_but_no_row_that_is_not_finite(
    terms, columns, monkeypatch, compilations, tmp_path
):
    layers = nk.Dense(terms, activation="relu"), nk.Dense(columns)
    model, x = nk.Sequential(nk.Input(C=512), *layers, seed=0), X[:1]
    work = [kernel.work for kernel in model.explain(x).kernels]
    assert sum("unless_zero" in text for text in work) == 1
    kernel = model.weights["dense_1.kernel"].copy()
    first, second = np.flatnonzero(model.cut("dense").predict(x) == 0)[[0, -1]]
    kernel[first, 3], kernel[second, 5] = np.inf, np.nan
    model.predict(x)
    model.weights["dense_1.kernel"] = kernel
    found = model.predict(x)
    assert np.flatnonzero(np.isnan(found)).tolist() == [3, 5]
    assert np.isnan(model.predict(x * np.nan)).all()
    monkeypatch.setattr(tuning, "WORTH_SKIPPING", np.inf)
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path / "other"))
    assert_array_equal(found, model.copy().predict(x))
