"""`model.quantized()`: a copy with int8 weights, for prediction."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_digits

import netkiln as nk
from netkiln.interop.bigdl.layers import Penalized


@dataclass(frozen=True)
class Bilinear(nk.Layer):
    """A user's layer, with the weight on the left and its channels first."""

    def forward(self, scope, x):
        weight = scope.weight("form", Out=6, Other=x.size("C"), C=x.size("C"))
        return nk.ops.dot(nk.ops.dot(weight, x, "C"), x.rename(C="Other"), "Other").rename(Out="C")


def dense():
    return nk.Sequential(nk.Input(C=50), nk.Dense(70, activation="relu"), nk.Dense(9), seed=0)


def images():
    return nk.Sequential(
        nk.Input(H=10, W=9, C=5),
        nk.Conv(18, 3, padding="same", activation="relu"),
        nk.MaxPool(2),
        nk.Conv(8, 3, groups=2, stride=2, padding="same"),
        nk.DepthwiseConv(2),
        nk.ConvTranspose(6, 2, stride=2),
        seed=0,
    )


def sequences():
    return nk.Sequential(
        nk.Input(T=None, C=40),
        nk.Conv(16, 3, padding="causal"),
        nk.LSTM(20),
        nk.GRU(12, reset_after=False),
        nk.Attention(2, causal=True),
        seed=0,
    )


def own():
    return nk.Sequential(nk.Input(C=33), Bilinear(), seed=0)


def data(model, batch=5):
    shape = [size or 7 for size in model.inputs[0].type.shape[1:]]
    return np.random.default_rng(0).standard_normal((batch, *shape), "float32")


def assert_close(found, expected, share):
    assert_allclose(found, expected, atol=share * abs(expected).max())


@pytest.mark.parametrize("build", [dense, images, sequences, own])
def test_every_matrix_is_int8_and_all_engines_stay_close_to_floats(build, tmp_path):
    import onnxruntime

    model = build()
    small, x = model.quantized(), data(model)
    assert all(small.weights[k].dtype == "int8" for k, w in model.weights.items() if w.ndim > 1)
    assert all(w.dtype == "float32" for w in model.weights.values())
    with nk.settings(engine="numpy"):
        expected = small.predict(x)
        assert_close(expected, model.predict(x), 0.04)
    assert any("dot_int8" in kernel.work for kernel in small.explain(x).kernels)
    for engine in ("native", "jax"):  # a last bit may tip a value to the next level
        with nk.settings(engine=engine):
            assert_close(small.predict(x), expected, 0.005)
    nk.save(small, tmp_path / "small.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "small.onnx")
    assert_close(session.run(None, {"input": x})[0], expected, 0.005)


@pytest.mark.parametrize("build", [dense, images])
def test_a_row_is_the_same_in_any_batch_and_keeps_its_nan(build):
    small = build().quantized()
    x = data(small)
    alone = small.predict(x[0])
    x[1] *= 1e30
    x[2].flat[3], x[3].flat[3], x[4].flat[3] = np.nan, np.inf, -np.inf
    y = small.predict(x)
    assert_allclose(y[0], alone, atol=1e-6)
    assert np.isfinite(y[1]).all() and not any(np.isfinite(row).any() for row in y[2:])
    assert_array_equal(small.predict(np.zeros_like(x)), 0)


def test_a_step_depends_neither_on_padding_nor_on_later_steps():
    small = sequences().quantized()
    x = data(small, 2)
    x[0, 4:] *= 1000
    with nk.settings(engine="numpy"):
        short = small.predict(x[0, :4])
        assert_allclose(small.predict([x[0, :4], x[1]])[0], short, atol=1e-6)
        assert_allclose(small.predict(x)[0, :4], short, atol=1e-6)


def test_a_stream_gives_what_the_whole_sequence_does():
    small = nk.Sequential(nk.Input(T=None, C=40), nk.LSTM(64), seed=0).quantized()
    x, stream = data(small), nk.Stream(small)
    steps = [stream.step(x[:, t]) for t in range(x.shape[1])]
    assert_allclose(np.stack(steps, 1), small.predict(x), atol=1e-6)


def test_a_nan_among_the_weights_comes_through():
    model = dense()
    kernel = model.weights["dense_1.kernel"].copy()
    kernel[3, 2], kernel[:, 4] = np.nan, 0
    model.weights["dense_1.kernel"] = kernel
    y = model.quantized().predict(data(model))
    assert np.isnan(y).all(0).tolist() == [column == 2 for column in range(9)]


def test_it_saves_at_a_quarter_of_the_size_and_survives_every_copy(tmp_path):
    layers = nk.Embedding(2000, 128), nk.Dense(512, activation="relu"), nk.Dense(256)
    model = nk.Sequential(nk.Input(T=None, dtype="int32"), *layers, seed=0)
    small, ids = model.quantized(), np.arange(12).reshape(3, 4)
    sizes = []
    for x in (model, small):
        nk.save(x, path := tmp_path / "model.nk")
        sizes.append(path.stat().st_size)
    assert sizes[1] < 0.27 * sizes[0]
    assert small.explain(ids).workspace_bytes < 2000 * 128 * 4
    expected = small.predict(ids)
    assert_close(expected, model.predict(ids), 0.04)
    whole = small.cut("dense_1"), nk.Sequential(small), small.quantized()
    for twin in (nk.load(path), pickle.loads(pickle.dumps(small)), small.copy(), *whole):
        assert_array_equal(twin.predict(ids), expected)


def test_shared_and_nested_layers_stay_so(tmp_path):
    x, shared, inner = nk.Input(C=50), nk.Dense(50), dense()
    small = nk.Model(x, inner(shared(shared(x))), seed=0).quantized()
    assert sum(w.dtype == "int8" for w in small.weights.values()) == 3
    assert inner.weights["dense.kernel"].dtype == "float32"
    nk.save(small, tmp_path / "small.nk")
    with nk.settings(engine="numpy"):
        found = nk.load(tmp_path / "small.nk").predict(data(small))
        assert_array_equal(found, small.predict(data(small)))


@pytest.mark.parametrize("is_penalized", [False, True])
def test_training_it_is_an_error_but_scoring_is_not(is_penalized):
    layer = Penalized(nk.Dense(9), (("kernel", ((0.1, 0.1),)),)) if is_penalized else nk.Dense(9)
    small = nk.Sequential(nk.Input(C=50), layer, seed=0).quantized()
    x, y, before = data(small), np.zeros(5, int), dict(small.weights)
    trainer = nk.Trainer(small, "cross_entropy")
    for train in (trainer.fit, trainer.step):
        with pytest.raises(nk.UsageError, match="quantized model cannot be trained"):
            train(x, y)
    with pytest.raises(nk.UsageError, match="quantized model cannot be trained"):
        small.move_toward(small.copy(), 0.5)
    with pytest.raises(nk.UsageError, match="quantized model cannot draw"):
        small.reset()
    assert np.isfinite(trainer.evaluate(x, y)["loss"])
    for name, weight in small.weights.items():
        assert_array_equal(weight, before[name])


def test_frozen_it_passes_the_gradient_of_floats_to_layers_before_it():
    changes = []
    for middle in (dense(), dense().quantized()):
        middle.freeze()
        model = nk.Sequential(nk.Input(C=3), nk.Dense(50, name="own"), middle, seed=0)
        before = model.weights["own.kernel"]
        with nk.settings(engine="numpy"):
            trainer = nk.Trainer(model, "mse", nk.optim.sgd(1.0))
            gradient = trainer.gradients(data(model), np.ones((5, 9)))["own.kernel"]
            trainer.step(data(model), np.ones((5, 9)))
        changes.append(model.weights["own.kernel"] - before)
        assert_close(changes[-1], -gradient, 1e-4)
    assert_close(changes[1], changes[0], 0.2)


def test_weights_load_into_floats_by_their_values():
    model, other = dense(), dense()
    small = model.quantized()
    for source in (small, dict(small.weights)):
        other.reset(1)
        other.load_weights(source, strict=True)
        assert_close(other.weights["dense.kernel"], model.weights["dense.kernel"], 0.004)
    with pytest.raises(nk.UsageError, match="quantized here, but not in the source"):
        small.load_weights(model)


def test_keep_leaves_layers_in_floats():
    small = dense().quantized(keep="dense_1")
    assert [name for name, w in small.weights.items() if w.dtype == "int8"] == ["dense.kernel"]


@pytest.mark.parametrize("load", [load_digits, load_breast_cancer])
def test_accuracy_holds_on_raw_data(load):
    """The second set has areas in the thousands beside fractions."""
    x, y = load(return_X_y=True)
    layers = nk.Dense(64, activation="relu"), nk.Dense(10)
    model = nk.Sequential(nk.Input(C=x.shape[1]), *layers, seed=0)
    nk.Trainer(model, "cross_entropy", seed=0).fit(x, y, epochs=30)
    full, small = ((m.predict(x).argmax(1) == y).mean() for m in (model, model.quantized()))
    assert full > 0.9 and small > full - 0.01
