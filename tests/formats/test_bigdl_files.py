"""Real BigDL files, the ways in which weights are stored, and files that are refused."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from bigdl_files import graph, module, write
from comparisons import assert_close
from corpus import BIGDL, MISSING
from formats.test_bigdl_modules import applied, chain, conv, keras, linear, pairs, recurrent, t

import netkiln as nk

# The number of weights, their sum, and the outputs for sin(0), sin(1), ..., by a separate reader.
REAL = {
    "bigdl_lenet.model": (21773, 8.2394, [-1.571249, -1.533414, -1.708688, -1.645227, -1.597782]),
    "small_seq.model": (
        12,
        -0.3154,
        [[0.170283, -1.10283, 0.039675], [-0.206243, 1.116743, 0.041147]],
    ),
    "nnframes_keras/module": (14, 2.1110, [0.572512, -0.220360]),
    "particle_sequence": (10653, 105.5733, [0.045157, 0.665996, 0.288848]),
}


@pytest.mark.skipif(not BIGDL.exists(), reason=MISSING)
@pytest.mark.parametrize("name", REAL)
def test_a_real_model_predicts_survives_round_trips_and_trains(name, tmp_path):
    model, (count, total, expected) = nk.load(BIGDL / name), REAL[name]
    assert sum(x.size for x in model.weights.values()) == count
    assert sum(x.sum() for x in model.weights.values()) == pytest.approx(total, abs=1e-3)
    shape = model.inputs[0].type.shape[1:]
    x = np.sin(np.arange(np.prod(shape))).reshape(1, *shape).astype("float32")
    nk.save(model, tmp_path / "x.nk")
    nk.save(model, tmp_path / "x.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "x.onnx").run(None, {"input": x})
    for found in (model.predict(x), nk.load(tmp_path / "x.nk").predict(x), exported):
        np.testing.assert_allclose(found, [expected], rtol=0, atol=1e-5)
    trainer = nk.Trainer(model, loss="mse", optimizer=nk.optim.sgd(0.01), seed=0)
    trainer.step(x, np.zeros_like(exported))
    assert np.mean(model.predict(x) ** 2) < np.mean(exported**2) - 1e-5


@pytest.mark.skipif(not BIGDL.exists(), reason=MISSING)
def test_a_real_merge_of_two_branches_opens_from_its_folder():
    """BigDL 2.4.0 gave these outputs, on the modules inside the Keras-style layers."""
    model = nk.load(BIGDL / "inclusive")
    assert [x.type.shape[1:] for x in model.inputs] == [(801, 19), (14,)]
    assert sum(x.size for x in model.weights.values()) == 12203
    x = [0.1 * np.sin(np.arange(np.prod(s))).reshape(s) for s in ((1, 801, 19), (1, 14))]
    np.testing.assert_allclose(model.predict(x), [[1.352665e-8, 0.9596665, 0.0403335]], rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("names", [("x.bigdl", None), ("x.model", "x.bin"), ("module", "weight")])
def test_each_way_of_storing_weights(dtype, legacy, names, rng, tmp_path):
    m, x = linear(3, 2, name="fc.1"), rng.normal(size=(4, 3))
    model = nk.load(write(m, tmp_path / names[0], dtype, legacy, names[1] and tmp_path / names[1]))
    assert model.dtype == dtype and list(model.weights) == ["fc.1.kernel", "fc.1.bias"]
    assert_close(model.predict(x), applied(m, t(x)), dtype)


def test_layers_keep_their_names_and_shared_weights_stay_shared(tmp_path):
    first, other = linear(3, 3, name="tower"), linear(3, 3)
    twin = module("Linear", parameters=first.parameters, name="twin", **first.attributes)
    head = keras("Dense", chain(other, module("Tanh")), name="head")
    root = chain(module("ParallelTable", first, twin), module("CAddTable", name="tower"), head)
    model = nk.load(write(root, tmp_path / "x.model"))
    assert list(model.layers) == ["tower", "tower_1", "head", "head_Tanh"]
    assert list(model.weights) == ["tower.kernel", "tower.bias", "head.kernel", "head.bias"]


CONV = conv(
    "SpatialConvolution", (1, 2, 3, 3, 3), 3, 2, **pairs(kernel=(3, 3), stride=(1, 1), pad=(0, 0))
)
CNN = chain(module("Tanh"), CONV, module("View", sizes=[12]), linear(12, 2))


@pytest.mark.parametrize(
    ("root", "inputs", "expected"),
    [
        (CNN, None, [{"C": 3, "H": None, "W": None}]),
        (CNN, {"pixels": "N C H=4 W=5"}, [{"C": 3, "H": 4, "W": 5}]),
        (recurrent("LSTM")[0], None, [{"T": None, "C": 3}]),
        (module("TimeDistributed", layer=linear(4, 2)), None, [{"T": None, "C": 4}]),
        (module("ConcatTable", module("Identity"), linear(4, 2)), None, [{"C": 4}]),
        (
            graph(
                ["b", "a"],
                ["end", "b"],
                module("Input", name="a"),
                linear(2, 1, name="b"),
                linear(5, 1, name="end", sources=["a"]),
            ),
            None,
            [{"C": 2}, {"C": 5}],
        ),
    ],
)
def test_inputs_follow_from_the_first_modules(root, inputs, expected, tmp_path):
    model = nk.load(write(root, tmp_path / "x.model"), inputs=inputs)
    assert [dict(x.type.sizes) for x in model.inputs] == [{"N": None, **x} for x in expected]


def declaring(m, *shapes):
    m.shapes = shapes
    return m


def merged(*branches):
    """A Sequential that starts with a Merge. Both declare the branches' outputs as their inputs."""
    work = chain(module("ParallelTable", *(x.children[0] for x in branches)), module("CAddTable"))
    shapes = [(2,)] * len(branches)
    merge = declaring(keras("Merge", work, layers=list(branches)), *shapes)
    return declaring(keras("Sequential", chain(merge)), *shapes)


def test_the_branches_of_a_merge_tell_its_inputs(rng, tmp_path):
    a, b = linear(3, 2), linear(4, 2)
    first, second = (declaring(keras("Dense", m), (size,)) for m, size in ((a, 3), (b, 4)))
    plain = declaring(keras("Input", module("Identity")), (2,))
    write(merged(merged(first, plain), second), tmp_path / "x.bigdl")
    x, y, z = (rng.normal(size=(5, size)) for size in (3, 2, 4))
    expected = applied(a, t(x)) + t(y) + applied(b, t(z))
    assert_close(nk.load(tmp_path).predict([x, y, z]), expected)


def test_an_image_of_the_wrong_size_is_an_error_and_not_a_larger_batch(tmp_path):
    model = nk.load(write(CNN, tmp_path / "x.model"))
    assert model.predict(np.ones((2, 3, 4, 5))).shape == (2, 2)
    with pytest.raises(nk.ShapeError, match="View"):
        model.predict(np.ones((2, 3, 5, 6)))


def test_one_error_lists_all_that_is_not_supported(tmp_path):
    loop = module("Recurrent", name="r", topology=module("LSTMPeephole", name="c"), bnorm=True)
    quantized = module("quantized.Linear", name="q")
    root = chain(module("Maxout", name="m"), chain(linear(2, 2), quantized), keras("LSTM", loop))
    with pytest.raises(nk.FormatError) as caught:
        nk.load(write(root, tmp_path / "x.model"))
    for part in (
        "'m' (Maxout)",
        "nn.quantized.Linear",
        "'c' (LSTMPeephole)",
        "batch normalization",
    ):
        assert part in str(caught.value)


def test_what_only_training_would_use_is_named_in_a_warning(tmp_path):
    root = recurrent("GRU", dropout=True)[0]
    with pytest.warns(UserWarning, match=r"dropout inside .*GRU") as caught:
        nk.load(write(root, tmp_path / "x.model"))
    assert caught[0].filename == __file__


def nested(depth):
    return chain(nested(depth - 1)) if depth else linear(2, 2)


def changed(m, **attributes):
    m.attributes |= attributes
    return m


@pytest.mark.parametrize(
    ("root", "message"),
    [
        (changed(linear(3, 2, name="fc"), outputSize=10**9), r"'fc' \(Linear\).*1000000000, 3"),
        (changed(linear(3, 2), withBias=False), "call for parameters"),
        (chain(linear(3, 2), linear(4, 2, name="next")), r"'next'.*takes 4 features"),
        (chain(linear(3, 2), module("ELU")), "lacks the attribute 'alpha'"),
        (chain(linear(3, 2), module("CAddTable")), "takes a table"),
        (chain(linear(3, 2), module("Select", dimension=1, index=1)), "along the batch axis"),
        (chain(linear(3, 2), module("Narrow", dimension=2, offset=2, length=2)), "of only 2"),
        (module("Tanh"), "inputs="),
        (
            graph(["a"], ["b"], linear(2, 2, name="a"), linear(2, 2, name="b", sources=["b"])),
            "loop",
        ),
        (nested(41), "nested more than 40 deep"),
        (nested(200), "nested more than 40 deep"),
    ],
)
def test_a_model_that_does_not_fit_together_is_refused(root, message, tmp_path):
    with pytest.raises(nk.FormatError, match=message):
        nk.load(write(root, tmp_path / "x.model"))


def test_every_truncation_is_refused_and_damage_never_escapes_as_another_error(rng, tmp_path):
    path = tmp_path / "x.model"
    whole = write(chain(linear(3, 2), module("Tanh")), path).read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(nk.FormatError, match=r"x\.model"):
            nk.load(path)
    refused = 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([rng.integers(256)]) + whole[place + 1 :])
        try:
            nk.load(path)
        except nk.FormatError:
            refused += 1
    assert refused > len(whole) / 2


def test_a_missing_or_damaged_weight_file_is_refused(tmp_path):
    weights = tmp_path / "x.bin"
    path, whole = write(linear(3, 2), tmp_path / "x.model", weights=weights), weights.read_bytes()
    for data in (whole[:-1], whole[:30] + bytes([whole[30] ^ 1]) + whole[31:]):
        weights.write_bytes(data)
        with pytest.raises(nk.FormatError, match=r"x\.bin.*truncated or damaged"):
            nk.load(path)
    weights.unlink()
    with pytest.raises(nk.FormatError, match="put its weight file beside it"):
        nk.load(path)


def test_java_objects_missing_files_and_writing_are_refused(tmp_path):
    path = tmp_path / "x.model"
    with pytest.raises(FileNotFoundError):
        nk.load(path)
    path.write_bytes(b"\xac\xed\x00\x05sr")
    with pytest.raises(nk.FormatError, match=r"Java-serialised.*saveModule"):
        nk.load(path)
    with pytest.raises(nk.UsageError, match="only read"):
        nk.save(nk.Sequential(nk.Input(C=1), nk.Tanh()), path)


def test_without_protobuf_a_converted_model_opens_and_the_original_names_the_extra(tmp_path):
    nk.save(nk.load(write(CNN, tmp_path / "x.model")), tmp_path / "x.nk")
    script = "import sys; sys.modules['google'] = None; import netkiln as nk; "
    script += "print(nk.load('x.nk')); nk.load('x.model')"
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "C=2" in run.stdout and "pip install protobuf" in run.stderr
