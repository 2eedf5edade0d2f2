"""ONNX files that are damaged or not supported, and graphs that no exporter here writes."""

import math
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

import netkiln as nk

KERNEL = np.arange(12, dtype="float32").reshape(4, 3)
X = np.ones((2, 4), "float32")


@pytest.fixture(autouse=True)
def on_numpy():
    with nk.settings(engine="numpy"):
        yield


def tensor(name, shape=None, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def write(path, nodes, initializers=(), inputs=None, **arrays):
    stored = [*initializers, *(numpy_helper.from_array(np.array(x), k) for k, x in arrays.items())]
    graph = helper.make_graph(nodes, "g", inputs or [tensor("x", ["n", 4])], [tensor("y")], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "model.onnx"


PRODUCT = [node("MatMul", ["x", "w"], ["y"], name="product")]


def test_one_error_lists_all_that_is_not_supported(path):
    nodes = [
        node("Det", ["x"], ["a"], name="first"),
        node("Relu", ["a"], ["b"], name="innocent"),
        node("Det", ["b"], ["c"], name="second"),
        node("Relu", ["c"], ["d"], name="odd", leak=1),
        node("Fused", ["d"], ["e"], name="foreign", domain="com.example"),
        node("Reshape", ["x", "shape"], ["f"], name="dynamic"),
        node("Add", ["x", "bytes"], ["g"], name="narrow"),
        node("Det", ["x"], ["unused"], name="dead"),
        node("Sum", ["e", "f", "g", "text"], ["y"]),
    ]
    inputs = [
        tensor("x", ["n", 4]),
        tensor("shape", ["n"], TensorProto.INT64),
        tensor("text", ["n"], TensorProto.STRING),
    ]
    with pytest.raises(nk.FormatError) as caught:
        nk.load(write(path, nodes, inputs=inputs, bytes=np.int8(1)))
    assert str(caught.value).splitlines()[1:] == [
        "  input 'text': The element type string is not supported.",
        "  Det 'first', 'second': This operator is not supported.",
        "  Relu 'odd': Its attribute 'leak' is not supported.",
        "  com.example.Fused 'foreign': This operator is not supported.",
        "  Reshape 'dynamic': Its input 'shape' depends on the data, but must be a constant or "
        "follow from sizes.",
        "  Add 'narrow': It reads 'bytes'. The element type int8 is not supported.",
    ]


def test_a_file_that_is_cut_anywhere_is_refused(path):
    data = write(path, PRODUCT, w=KERNEL).read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(nk.FormatError, match="cut short"):
            nk.load(path)
    with pytest.raises(nk.FileError):
        nk.load(path.with_name("missing.onnx"))


@pytest.mark.parametrize("dims", [(4, 4), (10**6, 10**6), (-1, 3)])
def test_values_that_do_not_fit_their_shape_are_refused(path, dims):
    kernel = numpy_helper.from_array(KERNEL, "w")
    kernel.dims[:] = dims
    with pytest.raises(nk.FormatError, match=r"'w'.* shape"):
        nk.load(write(path, PRODUCT, [kernel]))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (PRODUCT, "MatMul 'product': .* sizes 4 and 3"),
        ([node("Add", ["x", "y"], ["y"])], "It reads 'y', which no earlier node gives"),
        ([node("Relu", ["x"], ["z"])], "output 'y'"),
        ([node("Softmax", ["x"], ["y"], axis=2)], "no axis 2"),
        ([node("Conv", ["x"], ["y"])], "Conv 'y'"),
    ],
)
def test_a_graph_that_does_not_fit_together_is_refused(path, nodes, message):
    with pytest.raises(nk.FormatError, match=message):
        nk.load(write(path, nodes, w=KERNEL.T))


def external(location, **entries):
    kernel = TensorProto(name="w", dims=KERNEL.shape, data_type=TensorProto.FLOAT)
    kernel.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        kernel.external_data.add(key=key, value=str(value))
    return [kernel]


def test_external_data_is_read_from_the_models_folder_only(path):
    inside, outside = path.with_name("w.bin"), path.parent.with_name("w.bin")
    inside.write_bytes(b"head" + KERNEL.tobytes())
    outside.write_bytes(KERNEL.tobytes())
    path.with_name("link.bin").symlink_to(outside)
    model = nk.load(write(path, PRODUCT, external("w.bin", offset=4, length=48)))
    np.testing.assert_array_equal(model.predict(X), X @ KERNEL)
    for location in "../w.bin", outside, "link.bin":
        with pytest.raises(nk.FormatError, match="outside the model's folder"):
            nk.load(write(path, PRODUCT, external(location)))
    for entries in {"offset": 8}, {"offset": -4}, {"length": 44}:
        with pytest.raises(nk.FormatError, match="cut short"):
            nk.load(write(path, PRODUCT, external("w.bin", **entries)))
    with pytest.raises(nk.FileError, match=r"absent\.bin"):
        nk.load(write(path, PRODUCT, external("absent.bin")))


def nested(depth):
    nodes = [node("Neg", ["x"], ["y0"])]
    for level in range(depth):
        taken = helper.make_graph(nodes, "taken", [], [tensor(f"y{level}")])
        other = helper.make_graph([node("Det", ["x"], ["z"])], "other", [], [tensor("z")])
        nodes = [node("If", ["yes"], [f"y{level + 1}"], then_branch=taken, else_branch=other)]
    return [*nodes, node("Identity", [f"y{depth}"], ["y"])]


def test_branches_are_resolved_up_to_the_stated_depth(path):
    np.testing.assert_array_equal(nk.load(write(path, nested(16), yes=True)).predict(X), -X)
    with pytest.raises(nk.FormatError, match="nested more than 16 deep"):
        nk.load(write(path, nested(17), yes=True))


def test_a_huge_constant_takes_no_memory_at_import(path):
    nodes = [node("ConstantOfShape", ["shape"], ["c"]), node("Add", ["x", "c"], ["y"])]
    model = nk.load(write(path, nodes, shape=[10**6, 10**6, 1, 1]))
    assert model.outputs.type.shape[:2] == (10**6, 10**6)


def test_constants_are_not_weights_and_outlast_a_reset(path):
    nodes = [
        node("Mul", ["x", "gain"], ["a"]),
        node("MatMul", ["a", "w"], ["b"], name="fc"),
        node("Add", ["b", "offset"], ["c"], name="fc_add"),
        node("Add", ["c", "forbidden"], ["d"]),
        node("Mul", ["d", "half"], ["y"]),
    ]
    vectors = {"gain": [1, 2, 3, 4], "offset": [1, 2, 3], "forbidden": [0, 0, -1e9], "half": 0.5}
    model = nk.load(write(path, nodes, w=KERNEL, **{k: np.float32(x) for k, x in vectors.items()}))
    assert list(model.weights) == ["fc.kernel", "fc_add.bias"]
    model.reset(seed=0)
    expected = (X * [1, 2, 3, 4] @ model.weights["fc.kernel"] + [0, 0, -1e9]) / 2
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "computed"), [("float16", "float32"), ("float64", "float64")])
def test_other_floats(path, dtype, computed):
    inputs = [tensor("x", ["n", 4], onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))]
    kernel = (KERNEL.astype("float64") / 3).astype(dtype)
    found = nk.load(write(path, PRODUCT, inputs=inputs, w=kernel)).predict(X)
    np.testing.assert_allclose(found, X @ kernel.astype(computed), rtol=1e-14, strict=True)


def test_an_input_without_a_shape_needs_its_axes_named(path):
    write(path, PRODUCT, inputs=[tensor("x")], w=KERNEL)
    with pytest.raises(nk.FormatError, match="Name its axes"):
        nk.load(path)
    model = nk.load(path, inputs={"x": "N C"})
    np.testing.assert_array_equal(model.predict(X), X @ KERNEL)
    with pytest.raises(nk.ShapeError, match=r"product: .* sizes 5 and 4"):
        model.predict(np.ones((2, 5)))


def test_inputs_may_have_one_variable_size_at_different_places(path):
    inputs = [tensor("x", ["n", 1, 1, "k"]), tensor("z", ["n", 1, "k", 1])]
    model = nk.load(write(path, [node("Mul", ["x", "z"], ["y"])], inputs=inputs))
    x, z = KERNEL[:, None, None], KERNEL[:, None, :, None]
    np.testing.assert_array_equal(model.predict([x, z]), x * z)


def test_names_stay_text(path):
    name = "{0} [bold]/../x"
    nodes = [node("Gather", ["w", "x"], ["y"], name=name)]
    model = nk.load(write(path, nodes, inputs=[tensor("x", ["n"], TensorProto.INT64)], w=KERNEL))
    assert "{0} [bold].x" in model.summary()
    with pytest.raises(nk.DataError, match=r"\{0\} \[bold\]\.x: .* is 4"):
        model.predict(np.array([-4, 4]))


def keras_loop(path, limit):
    """A simple recurrent layer and a GELU's Erfc, as Keras writes them."""
    cell = [
        node("Gather", ["steps", "round"], ["step"]),
        node("MatMul", ["h", "kernel"], ["recurrent"], name="cell"),
        node("Add", ["step", "recurrent"], ["total"]),
        node("Erfc", ["total"], ["next"]),
        node("Less", ["round", "limit"], ["goes_on"]),
    ]
    inputs, outputs = ["round", "going", "h", "kernel"], ["goes_on", "next", "kernel", "next"]
    body = helper.make_graph(cell, "body", list(map(tensor, inputs)), list(map(tensor, outputs)))
    nodes = [
        node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        node("Shape", ["x"], ["count"], start=1, end=2),
        node("Gather", ["steps", "zero"], ["first"]),
        node("Loop", ["count", "yes", "first", "w"], ["a", "b", "all"], name="rnn", body=body),
        node("Transpose", ["all"], ["y"], perm=[1, 0, 2]),
    ]
    arrays = {"w": KERNEL[:3] / 9, "yes": True, "zero": 0, "limit": limit}
    return nk.load(write(path, nodes, inputs=[tensor("x", ["n", "t", 3])], **arrays))


def test_a_loop_runs_to_its_count_on_weights_that_it_carries(path, rng):
    x, model = rng.normal(size=(2, 4, 3)), keras_loop(path, limit=3)
    states = [x[:, 0]]
    for step in x.swapaxes(0, 1):
        states.append(np.vectorize(math.erfc)(step + states[-1] @ KERNEL[:3] / 9))
    np.testing.assert_allclose(model.predict(x), np.stack(states[1:], 1), atol=1e-5)
    assert list(model.weights) == ["rnn.cell.kernel"]
    with pytest.raises(nk.DataError, match="ends before its count"):
        model.predict(np.ones((2, 5, 3)))


def test_constants_that_double_again_and_again_take_no_memory(path):
    nodes = [node("Concat", [f"c{i}", f"c{i}"], [f"c{i + 1}"], axis=0) for i in range(26)]
    nodes += [node("ReduceSum", ["c26"], ["total"]), node("Add", ["x", "total"], ["y"])]
    tracemalloc.start()
    try:
        nk.load(write(path, nodes, c0=KERNEL))
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (node("MatMul", ["x"], ["y"]), "lacks its input or attribute 'b'"),
        (node("Size", ["x"], ["y"], start=1), "attribute 'start' is not supported"),
        (node("Relu", ["x", "x"], ["y"]), "cannot take 2 inputs"),
        (node("Softmax", ["x"], ["y"], axis=[1]), "'axis' must be a whole number or null"),
        (node("Reshape", ["x", "w"], ["y"]), "'shape' must be a list in which each is a whole"),
    ],
)
def test_a_malformed_node_is_explained(path, wrong, message):
    with pytest.raises(nk.FormatError, match=message):
        nk.load(write(path, [wrong], w=KERNEL))
