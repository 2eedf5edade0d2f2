"""Random nodes of every operator, against ONNX Runtime. `ONNX_SEEDS=1000` tries more of them."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx_nodes import CASES, SCHEMAS, Draw, opsets, write
from onnxruntime.capi import onnxruntime_pybind11_state as state

import netkiln as nk
from netkiln.interop.onnx.converting import STRUCTURAL
from netkiln.interop.onnx.operators import OPERATORS

SEEDS = int(os.environ.get("ONNX_SEEDS", "12"))
KINDS = sorted({*OPERATORS, *STRUCTURAL} - {"Erfc"})  # which is not in the standard
NOT_RUN = (state.Fail, state.InvalidArgument, state.NotImplemented, state.RuntimeException)
REFUSED = {"clip", "sparse_value", "value_string", "value_strings"}
"""The attributes that no case has, as the import does not take them."""


@pytest.fixture(autouse=True)
def on_numpy():
    with nk.settings(engine=os.environ.get("NETKILN_ENGINE", "numpy")), np.errstate(all="ignore"):
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "node.onnx"


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def nodes(kind, count):
    """The first nodes that ONNX Runtime runs, and that give no empty tensor."""
    # Where there are many attributes, there are many ways to combine them.
    count *= 1 + max(len(schema.attributes) for schema in SCHEMAS[kind].values()) // 3
    for seed in range(10 * count):
        d = Draw(kind, seed)
        model, feed = write(d, *CASES[kind](d))
        try:
            expected = run(model, feed)
        except NOT_RUN:
            continue
        if all(y.size for y in expected):
            yield model, feed, expected
            if not (count := count - 1):
                return
    pytest.fail(f"ONNX Runtime runs too few nodes of {kind}.")


def assert_gives(expected, model, feed, path):
    onnx.save(model, path)
    try:
        found = nk.load(path).predict(feed)
        found = list(found.values()) if isinstance(found, dict) else [found]
        for actual, wanted in zip(found, expected, strict=True):
            # Interpolated integers are cut off, so the last bit of a weight can cost one.
            is_cut = any(x.s in (b"linear", b"cubic") for x in model.graph.node[-1].attribute)
            if wanted.dtype.kind == "f" or is_cut:
                limit = {"float32": 2e-4, "float64": 1e-6}.get(wanted.dtype.name)
                np.testing.assert_allclose(actual, wanted, limit or 0, limit or 1, strict=True)
            else:
                np.testing.assert_array_equal(actual, wanted, strict=True)
    except Exception as error:
        error.add_note(onnx.printer.to_text(model)[:3000])
        raise


@pytest.mark.parametrize("kind", KINDS)
def test_a_node_gives_what_onnx_runtime_gives(kind, path):
    for model, feed, expected in nodes(kind, SEEDS):
        assert_gives(expected, model, feed, path)


@pytest.mark.parametrize("kind", KINDS)
def test_the_cases_have_every_attribute_and_input(kind):
    lacking = set()
    for seed in range(len(opsets(kind))):
        schema = Draw(kind, seed).schema
        lacking |= {*schema.attributes, *(x.name for x in schema.inputs)}
    for seed in range(500):
        d = Draw(kind, seed)
        (node,) = write(d, *CASES[kind](d))[0].graph.node
        lacking -= {x.name for x, given in zip(d.schema.inputs, node.input) if given}
        if (lacking := lacking - {x.name for x in node.attribute}) <= REFUSED:
            return
    pytest.fail(f"No case of {kind} has {lacking - REFUSED}.")


def from_sizes(model, feed):
    """Each small int64 initializer, as the same numbers by way of a variable size."""
    graph, chosen = model.graph, []
    steps = [helper.make_node("Size", ["ruler"], ["size"])]
    for x in graph.initializer:
        array = numpy_helper.to_array(x)
        if array.dtype == "int64" and array.ndim < 2 and np.all(abs(array) < 1000):
            chosen.append(x.name)
            steps.append(helper.make_node("Add", [f"{x.name} less", "size"], [x.name]))
            x.CopyFrom(numpy_helper.from_array(np.asarray(array - 7), f"{x.name} less"))
    graph.input.append(helper.make_tensor_value_info("ruler", onnx.TensorProto.FLOAT, [1, "size"]))
    steps += graph.node
    graph.ClearField("node")
    graph.node.extend(steps)
    feed["ruler"] = np.zeros((1, 7), "float32")
    return bool(chosen)


ON_SIZES = (
    "Add Sub Mul Div Mod Neg Max Min Equal Less LessOrEqual Greater GreaterOrEqual Cast Where "
    "Concat Gather ReduceProd Slice Pad Reshape Expand Tile Split Range Resize Trilu"
)


@pytest.mark.parametrize("kind", ON_SIZES.split())
def test_numbers_that_follow_from_sizes_give_the_same_or_an_error(kind, path):
    for model, feed, expected in nodes(kind, 4 * SEEDS):
        is_narrowed = kind == "Cast" and expected[0].dtype == "int32"  # a size stays int64
        if from_sizes(model, feed) and not is_narrowed:
            with suppress(nk.FormatError, nk.ShapeError):
                assert_gives(expected, model, feed, path)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_the_batch_first_layout_only_swaps_axes(kind, path):
    """ONNX Runtime does not have it."""
    swapped = ("x0", "x5", "x6")
    for model, feed, (y, *last) in nodes(kind, SEEDS // 4):
        graph, model.opset_import[0].version = model.graph, 14
        others = [x for x in graph.node[0].attribute if x.name != "layout"]
        graph.node[0].ClearField("attribute")
        graph.node[0].attribute.extend([*others, helper.make_attribute("layout", 1)])
        for x in graph.initializer:
            if x.name in swapped:
                x.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(x).swapaxes(0, 1), x.name))
        for x in graph.input:
            feed[x.name] = feed[x.name].swapaxes(0, 1) if x.name in swapped else feed[x.name]
            dtype = x.type.tensor_type.elem_type
            x.CopyFrom(helper.make_tensor_value_info(x.name, dtype, feed[x.name].shape))
        expected = [np.moveaxis(y, 2, 0), *(h.swapaxes(0, 1) for h in last)]
        assert_gives(expected, model, feed, path)


def resizing(opset, scale, length):
    inputs = "x, s" if opset == 10 else "x, , s"
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": {opset}]> g (float[1, {length}] x) => (float[] y)
        <float[2] s = {{1, {scale}}}> {{ y = Resize({inputs}) }}"""
    )


@pytest.mark.parametrize(
    ("opset", "scale", "length", "expected"),
    [(10, 0.6, 4, [0, 2]), (13, 0.7, 100, [round(n / 0.7 + 0.21) for n in range(70)])],
)
def test_resize_picks_these_pixels(opset, scale, length, expected, path):
    feed = {"x": np.arange(length, dtype="float32")[None]}
    assert_gives([np.float32([expected])], resizing(opset, scale, length), feed, path)


@pytest.mark.parametrize("scale", [0.7, 0.53, 1.05, 1 / 3, 0.7312345])
def test_a_variable_size_is_scaled_as_a_float32(scale, path):
    model = resizing(13, scale, "length")
    for length in 3, 20, 60, 100, 180, 700, 1000, 2100:
        feed = {"x": np.arange(length, dtype="float32")[None]}
        assert_gives(run(model, feed), model, feed, path)


def test_a_saved_resize_keeps_the_size_that_its_head_was_built_for():
    """Ten pixels by 0.7 gave six when it was saved, and a `Dense` of ones sums them."""
    model = nk.load(Path(__file__).parent / "kept" / "onnx-resize-1.nk")
    assert model.predict(np.arange(10)[None]) == sum([0, 2, 3, 4, 6, 7]) + 1
