"""Files that DL4J wrote, against the results that it recorded."""

import contextlib
import json
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from corpus import DL4J, MISSING

import netkiln as nk
from netkiln.interop.dl4j import archive, configs, network
from netkiln.interop.dl4j.saved import BatchSize
from netkiln.optim.plugin import leaves
from netkiln.support.trees import members

MODELS = sorted(path.parent.name for path in DL4J.glob("*/model.zip"))
RECORDED = [name for name in MODELS if (DL4J / name / "reference.npz").exists()]

pytestmark = pytest.mark.skipif(not MODELS, reason=MISSING)

# A file does not state the size of its images, which is 28 but for these.
SIDES = {"100b7_cnn3d_training": 8, "071_cnn": 26, "100b7_graph_resnet_batchnorm": 3}


@dataclass(frozen=True)
class TwoActivations(nk.Layer):
    units: int
    first: nk.Layer
    second: nk.Layer

    def forward(self, scope, x):
        y, half = scope.layer("dense", nk.Dense(self.units))(x), self.units // 2
        first = scope.layer("first", self.first)(nk.ops.slice(y, "C", stop=half))
        return nk.ops.concat(
            [first, scope.layer("second", self.second)(nk.ops.slice(y, "C", half))]
        )


@pytest.fixture(autouse=True)
def custom_layer(monkeypatch):
    def build(layer):
        layer.parameter("dense.kernel", (layer["nin"], layer["nout"]), "F")
        layer.parameter("dense.bias", (layer["nout"],), role="bias")
        activations = layer.activation(), layer.activation("secondActivationFunction")
        return TwoActivations(layer["nout"], *activations)

    monkeypatch.setattr(configs, "CUSTOM", {})
    nk.dl4j.register("CustomLayer")(build)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training will differ")
        yield


@pytest.fixture
def numpy_engine():
    with nk.settings(engine="numpy"):
        yield


def opened(name, load=nk.load):
    reference = DL4J / name / "reference.npz"
    return load(DL4J / name / "model.zip"), np.load(reference) if reference.exists() else None


def named(name, flat):
    """A vector in DL4J's order, as arrays by the names of the weights."""
    with archive.opened(DL4J / name / "model.zip") as file:
        vertices, arrays = network.topology_of(file.configuration()).vertices, {}
    for vertex in vertices:
        for block in vertex.findings.blocks:
            run, flat = np.split(flat, [block.size])
            arrays |= {f"{vertex.name}.{key}": x for key, x in block.arrays(run).items()}
    return arrays


def example(name, model):
    sizes = {"T": 5} | dict.fromkeys("DHW", SIDES.get(name, 28))
    shape = [size or sizes.get(axis, 2) for axis, size in model.inputs[0].type.sizes.items()]
    return np.random.default_rng(0).random(shape, "float32")


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_outputs(name):
    model, record = opened(name)
    with nk.settings(engine="numpy") if "custom" in name else contextlib.nullcontext():
        found, expected = model.predict(record["input_0"]), record["output_0"]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 if "half" in name else 1e-5)
    assert model.dtype == ("float64" if "double" in name or "100a_graph" in name else "float32")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_survives_nk_and_onnx(name, tmp_path, numpy_engine):
    model, _ = opened(name)
    x = example(name, model).astype(model.dtype)
    outputs = members(model.predict(x))
    nk.save(model, tmp_path / "model.nk")
    for found, expected in zip(members(nk.load(tmp_path / "model.nk").predict(x)), outputs):
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(found, expected)
    nk.save(model, tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    for found, expected in zip(session.run(None, {model.inputs[0].name: x}), outputs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in MODELS if "vae" not in name])
def test_every_updater_state_fits(name, tmp_path, numpy_engine):
    trainer, _ = opened(name, nk.Trainer.load)
    trainer.save(tmp_path / "run.nk")
    again = nk.Trainer.load(tmp_path / "run.nk")
    assert (again.steps, again.updater.optimizer) == (trainer.steps, trainer.updater.optimizer)
    for key, slot in trainer.updater.state.items():
        np.testing.assert_array_equal(again.updater.state[key].numpy(), slot.numpy())
        assert not key.endswith("square") or slot.numpy().min() >= 0  # no mean among the squares


def penalty(trainer, batch):
    """DL4J's score has it, while here it acts on the gradient alone."""
    kernels = [x for name, x in trainer.model.weights.items() if not name.endswith("bias")]
    plugins = {
        type(x): x.strength for _, x in leaves(trainer.updater.optimizer) if hasattr(x, "strength")
    }
    l1, l2 = plugins.get(nk.optim.L1, 0), plugins.get(nk.optim.L2, 0)
    total = sum(l1 * abs(x).sum() + l2 / 2 * (x.astype("float64") ** 2).sum() for x in kernels)
    return total / batch if BatchSize() in trainer.updater.optimizer.plugins else total


@pytest.mark.parametrize("name", [name for name in RECORDED if name.endswith("_training")])
def test_recorded_training(name):
    trainer, record = opened(name, nk.Trainer.load)
    x, y, size = record["train_input_0"], record["train_labels_0"], int(record["train_batch_size"])
    scores = [
        penalty(trainer, len(x[i : i + size])) + trainer.step(x[i : i + size], y[i : i + size])
        for i in range(0, len(x), size)
    ]
    np.testing.assert_allclose(scores, record["train_scores"], rtol=0, atol=1e-5)
    for key, expected in named(name, record["params_after_training"]).items():
        np.testing.assert_allclose(trainer.model.weights[key], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", sorted({"100a_upsampling", "100b1_bilstm_training"} & {*RECORDED}))
def test_recorded_gradients(name, numpy_engine):
    trainer, record = opened(name, nk.Trainer.load)
    prefix = "grad_" if "grad_input_0" in record else ""
    x, y = record[f"{prefix}input_0"], record[f"{prefix}labels_0"]
    found = trainer.gradients(x, y)
    for key, expected in named(name, record["gradient"]).items():
        np.testing.assert_allclose(found[key] * len(x), expected, rtol=0, atol=1e-5)


@pytest.mark.skipif("100b7_char_lstm_tbptt" not in RECORDED, reason=MISSING)
def test_truncation_is_taken_over_without_the_defect(numpy_engine):
    trainer, record = opened("100b7_char_lstm_tbptt", nk.Trainer.load)
    x, y = record["train_input_0"], record["train_labels_0"]
    scores, penalties = [], [penalty(trainer, 32)]

    class Record(nk.callbacks.Callback):
        def on_step_end(self, trainer, loss):
            scores.append(loss + penalties[-1])
            penalties.append(penalty(trainer, 32))

    trainer.fit(x, y, shuffle=False, progress=False, callbacks=[Record()])
    np.testing.assert_allclose(scores, [*record["train_scores"][:2], 204.839], rtol=0, atol=2e-3)


def test_a_large_frozen_graph_without_a_stored_order():
    text = (DL4J / "100a_frozen_resnet_config" / "configuration.json").read_text()
    found = network.topology_of(json.loads(text))
    assert len(found.vertices) == 176 and found.size > 23e6
    assert any(vertex.findings.frozen for vertex in found.vertices)
