"""Exported models in ONNX Runtime, against the models themselves."""

import sys
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from comparisons import assert_close, randomize
from layers.test_properties import CASES

import netkiln as nk
from benchmarks.properties import Manhattan
from netkiln.graph.network import network_of

ops = nk.ops


@pytest.fixture(autouse=True)
def on_numpy():
    with nk.settings(engine="numpy"):
        yield


class Exported:
    def __init__(self, model, folder, **options):
        nk.save(model, folder / "model.onnx", **options)
        self.graph = onnx.load(folder / "model.onnx").graph
        onnx.checker.check_model(folder / "model.onnx", full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", settings)
        self.inputs = [x.name for x in self.graph.input]
        self.outputs = [x.name for x in self.graph.output]
        self.kinds = [node.op_type for node in self.graph.node]

    def __call__(self, *arrays):
        return self.session.run(None, dict(zip(self.inputs, arrays, strict=True)))


def built(layer, sizes, rng, dtype="float32"):
    inputs = [nk.Input(**x) for x in sizes]
    return randomize(nk.Model(inputs, layer(*inputs), seed=0, dtype=dtype), rng)


def drawn(model, rng, batch, length):
    """An input that leads to a large offset takes float64, whatever the model's dtype."""
    types = [port.type for port in network_of(model).ports]
    shapes = ([size or length for size in x.shape[1:]] for x in types)
    return [rng.normal(size=(batch, *shape)).astype(x.dtype) for x, shape in zip(types, shapes)]


def assert_matches(model, exported, rng):
    for batch, length in [(1, 9), (4, 6)]:
        xs = drawn(model, rng, batch, length)
        (found,), expected = exported(*xs), model.predict(xs if len(xs) > 1 else xs[0])
        assert found.dtype == expected.dtype
        assert_close(found, expected, model.dtype)


@dataclass(frozen=True)
class Dilation(nk.Layer):
    """A use of windows that is neither a convolution nor a pool."""

    def forward(self, scope, x):
        shape = scope.weight("shape", nk.init.uniform(-1, 1), KT=3, C=x.size("C"))
        return (ops.windows(x, {"T": 3}, stride=2, padding="same", fill=-1) + shape).max("KT")


@dataclass(frozen=True)
class Saliency(nk.Layer):
    def forward(self, scope, x):
        body = nk.Compose(nk.Conv(4, 2, stride=2), nk.GRU(3), nk.MaxPool(2))
        return nk.grad(scope.layer("body", body)(x).sum(), x)


SERIES, IMAGE = {"T": None, "C": 3}, {"H": None, "W": None, "C": 4}
LAYERS = [
    *((case.layer, case.inputs) for case in CASES),
    (Manhattan(4), [{"C": 5}]),
    (Dilation(), [SERIES]),
    (Saliency(), [SERIES]),
    (nk.StopGradient(), [SERIES]),
    (nk.Conv(2, 3, stride=2, padding="same"), [IMAGE]),
    (nk.MaxPool(3, stride=2, padding="same"), [IMAGE]),
    (nk.MeanPool(3, stride=2, padding="same"), [IMAGE]),
    (nk.ConvTranspose(2, 2, stride=3, padding="same"), [IMAGE]),
    (nk.Slice("T", None, None, -2), [SERIES]),
]
SEQUENCES = [x for x in LAYERS if SERIES.keys() == x[1][0].keys() and x[1][-1].get("T", 0) is None]


def for_layers(layers):
    return pytest.mark.parametrize(("layer", "sizes"), layers, ids=[repr(x) for x, _ in layers])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@for_layers(LAYERS)
def test_every_layer_matches_at_two_batch_sizes_and_lengths(layer, sizes, dtype, rng, tmp_path):
    model = built(layer, sizes, rng, dtype)
    assert_matches(model, Exported(model, tmp_path), rng)


def weight_count(model):
    return sum(x.numpy().size for x in model.variables.values() if isinstance(x, nk.Weight))


@for_layers([(case.layer, case.inputs) for case in CASES] + [(Manhattan(4), [{"C": 5}])])
def test_every_weight_and_nothing_else_comes_back_trainable(layer, sizes, rng, tmp_path):
    nk.save(model := built(layer, sizes, rng), tmp_path / "model.onnx")
    assert weight_count(nk.load(tmp_path / "model.onnx")) == weight_count(model)


@for_layers(SEQUENCES)
def test_every_sequence_layer_matches_whatever_the_padding_holds(layer, sizes, rng, tmp_path):
    model = built(layer, sizes, rng)
    exported, xs = Exported(model, tmp_path, masks=True), drawn(model, rng, 4, 9)
    rows = ["111111111", "111110000", "001011101", "000000000"]
    masks = [np.array([[c == "1" for c in row[: x.shape[1]]] for row in rows]) for x in xs]
    for x, valid in zip(xs, masks):
        x[~valid] = np.nan
    masked = list(map(nk.Masked, xs, masks))
    expected = model.predict(masked if len(xs) > 1 else masked[0])
    assert_close(exported(*xs, *masks)[0], expected, "float32")


def test_ids_match_and_one_out_of_range_is_an_error_that_names_the_layer(rng, tmp_path):
    ids = nk.Input(T=None, dtype="int64")
    outputs = [nk.Embedding(7, 3, padding=0, name="words")(ids), nk.OneHot(7)(ids)]
    model = nk.Model(ids, outputs, seed=0)
    exported = Exported(model, tmp_path)
    for shape in [(1, 4), (3, 6)]:
        x = rng.integers(0, 7, shape)
        for found, expected in zip(exported(x), model.predict(x), strict=True):
            np.testing.assert_array_equal(found, expected)
    exported = Exported(model.cut("words"), tmp_path, masks=True)
    x = np.array([[1, 2**31 + 5, -1]])
    assert not exported(x, np.array([[True, False, False]]))[0][0, 1:].any()
    for valid in ([True, True, False], [True, False, True]):
        with pytest.raises(Exception, match=r"words.*out of range"):
            exported(x, np.array([valid]))


@pytest.mark.parametrize(
    ("layer", "length", "message"),
    [
        (nk.MaxPool(3, stride=2), 2, "max_pool.*window spans 3 along T"),
        (nk.MeanPool(3), 2, "mean_pool.*window spans 3 along T"),
        (nk.LearnedPositions(1), 2, "learned_positions"),
    ],
)
def test_a_length_that_the_model_refuses_is_an_error(layer, length, message, rng, tmp_path):
    model = built(layer, [SERIES], rng)
    with pytest.raises(Exception, match=message):
        Exported(model, tmp_path)(*drawn(model, rng, 2, length))


def test_inputs_that_share_a_size_are_not_broadcast(rng, tmp_path):
    exported = Exported(built(nk.Add(), [SERIES, SERIES], rng), tmp_path)
    for shape, axis in ((1, 4, 3), "N"), ((2, 1, 3), "T"):
        with pytest.raises(Exception, match=f"input and input_1 differ in the size of {axis}"):
            exported(np.ones((2, 4, 3), "float32"), np.ones(shape, "float32"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "layer", [nk.MaxPool(2), nk.MaxPool(3, stride=2, padding="same"), nk.GlobalMaxPool()]
)
def test_a_maximum_passes_on_nan_and_makes_none(layer, dtype, rng, tmp_path):
    model = built(layer, [SERIES], rng, dtype)
    (x,) = drawn(model, rng, 7, 6)
    x[range(6), range(6)], x[6, :2] = np.nan, [[np.inf], [-np.inf]]
    np.testing.assert_array_equal(Exported(model, tmp_path)(x)[0], model.predict(x))


def test_an_image_network_uses_the_operators_of_onnx_and_transposes_only_at_its_ends(rng, tmp_path):
    model = nk.Sequential(
        nk.Input(H=12, W=12, C=2),
        nk.Conv(4, 3, padding="same", activation="relu"),
        nk.BatchNorm(),
        nk.MaxPool(2),
        nk.DepthwiseConv(3, padding=1),
        nk.Conv(4, 1, groups=2),
        nk.MeanPool(2),
        nk.ConvTranspose(3, 3, stride=2),
        seed=0,
    )
    exported = Exported(randomize(model, rng), tmp_path)
    assert_matches(model, exported, rng)
    windowed = [kind for kind in exported.kinds if "Conv" in kind or "Pool" in kind]
    largest = ["MaxPool", "AveragePool"]  # the second looks for NaN
    assert windowed == ["Conv", *largest, "Conv", "Conv", "AveragePool", "ConvTranspose"]
    assert {"Pad", "Expand", "MatMul"}.isdisjoint(exported.kinds)
    assert exported.kinds.count("Transpose") == 2 + 4  # and one for each kernel


def test_inputs_outputs_and_weights_keep_their_names(rng, tmp_path):
    pixels, speed = nk.Input(C=4, dtype="uint8", name="pixels"), nk.Input(C=3, name="speed")
    shared = nk.Dense(2, name="both")
    q = nk.Add()(shared(nk.Dense(3)(nk.Rescale(0.1)(pixels))), shared(speed))
    model = nk.Model([pixels, speed], {"q": q, "again": q, "speed": speed}, seed=0)
    exported = Exported(model, tmp_path)
    assert (exported.inputs, exported.outputs) == (["pixels", "speed"], ["q", "again", "speed_1"])
    assert [x.shape for x in exported.session.get_inputs()] == [["N", 4], ["N", 3]]
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in exported.graph.initializer}
    for name, weight in model.weights.items():
        np.testing.assert_array_equal(stored[name], weight, strict=True)
    xs = rng.integers(0, 256, (2, 4), "uint8"), rng.normal(size=(2, 3)).astype("float32")
    for found, expected in zip(exported(*xs), model.predict(xs).values(), strict=True):
        assert_close(found, expected, "float32")


@pytest.mark.parametrize("sizes", [{"columns": ["age", "pay"]}, {"C": 2}])
def test_the_names_of_columns_come_back_and_decide(sizes, rng, tmp_path):
    frame = pd.DataFrame(rng.normal(size=(8, 2)), columns=["age", "pay"])
    model = nk.Sequential(nk.Input(**sizes), nk.Dense(1), seed=0)
    nk.Trainer(model, "mse").fit(frame, np.ones((8, 1)), epochs=1, progress=False)
    nk.save(model, tmp_path / "model.onnx")
    again = nk.load(tmp_path / "model.onnx")
    for x in frame[["pay", "age"]], frame.to_numpy():
        assert_close(again.predict(x), model.predict(frame), "float32")


def test_an_output_whose_length_changes_comes_with_its_mask(rng, tmp_path):
    model = nk.Sequential(nk.Input(**SERIES, name="x"), nk.Conv(2, 3, stride=2), seed=0)
    exported, (x,) = Exported(model, tmp_path, masks=["x"]), drawn(model, rng, 3, 9)
    assert (exported.inputs, exported.outputs) == (["x", "x_mask"], ["output", "output_mask"])
    y, valid = exported(x, np.arange(9) < np.array([[9], [6], [3]]))
    for row, length in enumerate([9, 6, 3]):
        assert_close(y[row, valid[row]], model.predict(x[row, :length]), "float32")


def test_lengths_are_tied_only_where_the_model_ties_them(rng, tmp_path):
    a, b, memory = (nk.Input(T=None, C=4) for _ in range(3))
    model = nk.Model([a, b, memory], nk.Attention(2)(nk.Add()(a, b), memory), seed=0)
    exported = Exported(model, tmp_path)
    assert [x.shape[1] for x in exported.session.get_inputs()] == ["T", "T", "t_2"]
    xs = [rng.normal(size=(2, length, 4)).astype("float32") for length in (3, 3, 7)]
    assert_close(exported(*xs)[0], model.predict(xs), "float32")


def test_unstacked_parts_are_numbered_outputs(rng, tmp_path):
    model = built(nk.Unstack(2), [SERIES], rng)
    exported = Exported(model, tmp_path)
    assert exported.outputs == ["output_0", "output_1"]
    for batch in (2, 6):
        (x,) = drawn(model, rng, batch, 3)
        np.testing.assert_array_equal(exported(x), np.split(x, 2))


def test_a_layer_that_draws_while_predicting_takes_a_key(tmp_path):
    model = nk.Sequential(nk.Input(C=500), nk.Lambda(lambda x: x + ops.normal(x)))
    exported, x = Exported(model, tmp_path), np.zeros((4, 500), "float32")
    assert exported.inputs[1] == "random_key"
    first, second = (exported(x, np.array([1, call], "uint32"))[0] for call in (0, 1))
    assert abs(first.std() - 1) < 0.05 and abs(np.corrcoef(first.flat, second.flat)[0, 1]) < 0.1


@dataclass(frozen=True)
class Counting(nk.Layer):
    def forward(self, scope, x):
        calls = scope.state("calls", nk.init.constant(0))
        return x + calls.set(calls + 1)


@pytest.mark.parametrize(
    ("sizes", "layer", "masks", "message"),
    [
        (SERIES, Counting(), False, "changes 'counting.calls' while it predicts"),
        ({"C": 3}, nk.Tanh(), True, "no input has T"),
        (SERIES, nk.Tanh(), ["y"], "Unknown sequence input 'y'.*'x'"),
        (SERIES, nk.Tanh(), 1, "masks is True, False or the names"),
    ],
)
def test_a_refusal_leaves_the_earlier_file(sizes, layer, masks, message, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(nk.UsageError, match=message):
        nk.save(nk.Sequential(nk.Input(**sizes, name="x"), layer), path, masks=masks)
    assert path.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [path]


def test_masks_are_for_onnx_and_a_missing_folder_is_a_file_error(tmp_path):
    model = nk.Sequential(nk.Input(**SERIES), nk.Tanh())
    with pytest.raises(nk.UsageError, match="masks is for ONNX"):
        nk.save(model, tmp_path / "model.nk", masks=True)
    with pytest.raises(nk.FileError, match="nothing has changed"):
        nk.save(model, tmp_path / "absent" / "model.onnx")


def test_without_the_package_the_message_has_the_command(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "netkiln.interop.onnx.export.writing", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(nk.UsageError, match="pip install onnx"):
        nk.save(nk.Sequential(nk.Input(C=2), nk.Tanh()), tmp_path / "model.onnx")
