"""Parts of a model, weights from another, and models in service."""

import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from comparisons import assert_close, assert_same_weights, randomize

import netkiln as nk
from netkiln import engines


@pytest.fixture
def forked(rng):
    a, b = nk.Input(C=2, name="a"), nk.Input(C=3, name="b")
    left = nk.Dense(4)(a)
    right = nk.Compose(nk.Dense(5), nk.ReLU(), nk.Dense(4), name="tower")(nk.Dense(3)(b))
    return randomize(nk.Model([a, b], nk.Dense(1)(nk.Add()(left, right)), seed=0), rng)


def dense(model, name, x):
    return x @ model.weights[f"{name}.kernel"] + model.weights[f"{name}.bias"]


def test_layers_go_by_name_in_running_order(forked):
    assert list(forked.layers) == ["dense", "dense_1", "tower", "add", "dense_2"]
    assert forked.layers["dense_1"] == nk.Dense(3)
    assert list(nk.Sequential(forked, nk.Tanh()).layers) == [*forked.layers, "tanh"]


@pytest.mark.parametrize(
    ("nest", "prefix"),
    [
        (lambda model: model, ""),
        (lambda model: nk.Sequential(model, nk.Tanh()), ""),
        (lambda model: nk.Sequential(nk.Sequential(model, name="body"), nk.Tanh()), "body."),
    ],
)
def test_a_cut_keeps_names_shares_weights_and_drops_unused_inputs(forked, rng, nest, prefix):
    part, b = nest(forked).cut(f"{prefix}tower.relu"), rng.normal(size=(4, 3))
    names = ["dense_1.kernel", "dense_1.bias", "tower.dense.kernel", "tower.dense.bias"]
    assert list(part.weights) == [prefix + name for name in names]
    forked.weights["tower.dense.bias"] = np.arange(5)
    expected = np.maximum(dense(forked, "tower.dense", dense(forked, "dense_1", b)), 0)
    assert_close(part.predict({"b": b}), expected, "float32")
    assert_same_weights(pickle.loads(pickle.dumps(part)).weights, part.weights)


def test_a_cut_of_a_copy_has_the_weights_of_the_copy(forked):
    twin = nk.Sequential(forked, nk.Tanh()).copy()
    for name in ("dense", "tanh"):
        variable = twin.cut(name).variables["dense.kernel"]
        assert variable is twin.variables["dense.kernel"]
        assert variable is not forked.variables["dense.kernel"]


def test_a_shared_layer_is_cut_at_its_first_use():
    a, b, tower = nk.Input(C=2, name="a"), nk.Input(C=2, name="b"), nk.Dense(3, name="tower")
    assert nk.Model([a, b], nk.Subtract()(tower(a), tower(b))).cut("tower").inputs == (a,)


def test_a_new_head_trains_on_a_frozen_body(rng):
    old = nk.Sequential(nk.Input(C=3), nk.Dense(4), nk.Dense(4), nk.Dense(2), seed=0)
    before, body = dict(old.weights), old.cut("dense_1")
    body.freeze()
    new = nk.Sequential(body, nk.Dense(1, init=0, name="head"))
    trainer = nk.Trainer(new, loss="mse", optimizer=nk.optim.sgd(0.1))
    trainer.step(rng.normal(size=(4, 3)), rng.normal(size=4))
    assert_same_weights(old.weights, before)
    assert new.weights["head.kernel"].all()


def test_cutting_at_an_unknown_name_lists_the_layers(forked):
    with pytest.raises(nk.UsageError, match=r"Unknown layer 'towr'\. Did you mean 'tower'"):
        forked.cut("towr")


def classifier(classes, seed, *more):
    return nk.Sequential(nk.Input(C=3), nk.Dense(4), nk.Dense(classes), *more, seed=seed)


def test_load_weights_copies_what_fits_and_reports_the_rest(rng):
    source = randomize(classifier(2, 0, nk.Dense(1, bias=False, name="old")), rng)
    for given in (source, dict(source.weights)):
        model = classifier(5, 1, nk.Dense(1, bias=False, name="new"))
        before = dict(model.weights)
        loaded, skipped = model.load_weights(given)
        assert loaded == ["dense.kernel", "dense.bias"]
        assert list(skipped) == ["dense_1.kernel", "dense_1.bias", "new.kernel", "old.kernel"]
        assert "float32(C=5) here" in skipped["dense_1.bias"]
        assert_same_weights(model.weights, before | {k: source.weights[k] for k in loaded})
        assert model.variables["dense.bias"] is not source.variables["dense.bias"]


def test_load_weights_skips_a_kernel_whose_axes_are_in_another_order():
    model, source = (
        nk.Sequential(nk.Input(**sizes), nk.Conv(1, 2))
        for sizes in ({"H": 3, "W": 3}, {"W": 3, "H": 3})
    )
    assert list(model.load_weights(source).skipped) == ["conv.kernel"]


@pytest.mark.parametrize(
    ("source", "strict", "message"),
    [
        (classifier(2, 0), True, "not every weight fits: 'dense_1.kernel"),
        ({"other.bias": [1]}, False, "no weight fits"),
        ({"dense.bias": np.ones(4), "dense_1.bias": ["a"] * 5}, False, "must hold real numbers"),
        ("model.nk", False, "nk.load"),
    ],
)
def test_a_failed_load_changes_nothing(source, strict, message):
    model = classifier(5, 1)
    before = dict(model.weights)
    with pytest.raises(nk.Error, match=message):
        model.load_weights(source, strict=strict)
    assert_same_weights(model.weights, before)


@pytest.mark.parametrize("masked", [False, True])
def test_after_a_warmup_predict_prepares_nothing(masked, monkeypatch):
    model = nk.Sequential(nk.Input(T=None, C=1), nk.GlobalSumPool())
    model.warmup([1, 2], T=3, masked=masked)
    monkeypatch.setattr(engines, "prepare", None)
    x = np.ones((2, 3, 1))
    if masked:
        assert model.predict([x[0], x[1, :2]]).tolist() == [[3], [2]]
        assert model.predict(nk.Masked(x[:1], [[1, 0, 0]])).tolist() == [[1]]
    else:
        assert model.predict(x).tolist() == [[3], [3]] and model.predict(x[0]).tolist() == [3]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({}, "which are: 'T'"), ({"T": 3, "C": 1}, "It got: 'T', 'C'"), ({"T": [0]}, "T of warmup")],
)
def test_a_warmup_needs_the_variable_sizes(sizes, message):
    with pytest.raises(nk.UsageError, match=message):
        nk.Sequential(nk.Input(T=None, C=1), nk.ReLU()).warmup(**sizes)


def test_release_frees_the_workspace():
    model = nk.Sequential(nk.Input(C=2), nk.Dense(4096, activation="tanh"), nk.Dense(2), seed=0)
    x = np.ones((256, 2), "float32")
    with nk.settings(engine="native", threads=1):  # a new worker would keep its scratch memory
        model.warmup(256)
        tracemalloc.start()
        try:
            before, held = model.predict(x), tracemalloc.get_traced_memory()[0]
            model.release()
            gc.collect()
            left = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert held > 2**20 and left < held / 10
        np.testing.assert_array_equal(model.predict(x), before)


def test_release_reaches_the_steps_that_use_the_weights_and_no_others(prepared):
    model = nk.Sequential(nk.Input(C=2), nk.Dense(4096, activation="tanh"), nk.Dense(2), seed=0)
    x = np.ones((256, 2), "float32")
    with nk.settings(engine="native"):
        trainer, other = (nk.Trainer(m, "mse", seed=0) for m in (model, model.copy()))
        other.step(x, x)
        tracemalloc.start()
        try:
            trainer.step(x, x)
            held = tracemalloc.get_traced_memory()[0]
            prepared.clear()
            model.cut("dense").release()
            gc.collect()
            left = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert held > 2**22 and left < held / 10
        losses = [other.step(x, x) for _ in range(2)]
        assert not prepared
        assert [trainer.step(x, x) for _ in range(2)] == losses


def test_many_threads_predict_at_once_from_a_cold_start(rng):
    model = randomize(nk.Sequential(nk.Input(C=16), nk.Dense(64), nk.Dense(4), seed=0), rng)
    batches = [rng.normal(size=(count, 16)) for count in rng.integers(33, 65, size=300)]

    def serve(index):
        if index == 150:
            model.release()
        return model.predict(batches[index])

    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(batches, pool.map(serve, range(len(batches)))):
            assert_close(y, dense(model, "dense_1", dense(model, "dense", x)), "float32")


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: nk.Compose(nk.Recompute(x), name="encoder"), lambda x: x.layers[0].layer),
    ],
)
def test_the_nested_models_of_a_copy_are_on_its_own_weights(wrap, unwrap):
    encoder = nk.Sequential(nk.Input(C=3), nk.Dense(2), name="encoder")
    model = nk.Sequential(nk.Input(C=3), wrap(encoder), nk.Dense(1))
    assert unwrap(model.layers["encoder"]) is encoder
    for twin in (model.copy(), pickle.loads(pickle.dumps(model.copy()))):
        unwrap(twin.layers["encoder"]).weights["dense.bias"] = [1, 2]
        assert list(twin.weights.values())[1].tolist() == [1, 2]
        assert not encoder.weights["dense.bias"].any()


@pytest.mark.parametrize(
    ("sizes", "layers", "further"),
    [
        ({"C": 4}, [nk.GroupNorm(2)], "T"),
        ({"C": 4}, [nk.Flatten(), nk.Dense(2)], "T"),
        ({"C": 4}, [nk.Dense(2)], "H"),
        ({"C": 4}, [nk.RepeatTime(2), nk.GRU(2), nk.LastStep()], "T"),
        ({"T": 4, "C": 2}, [nk.Conv(2, 2), nk.MaxPool(2), nk.GlobalMeanPool()], "W"),
    ],
)
def test_a_nested_model_repeats_over_axes_that_it_does_not_declare(rng, sizes, layers, further):
    inner = randomize(nk.Sequential(nk.Input(**sizes), *layers, dtype="float64"), rng)
    outer = nk.Sequential(nk.Input(**{further: None}, **sizes), inner)
    examples = [rng.normal(size=(length, *sizes.values())) for length in (3, 5)]
    with nk.settings(engine="numpy"):
        for x, y in zip(examples, outer.predict(examples), strict=True):
            assert_close(y, inner.predict(x))
