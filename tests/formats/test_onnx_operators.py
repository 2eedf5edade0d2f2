"""The onnx package's own node test cases, for every operator that the import claims."""

import collections
import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import netkiln as nk
from netkiln.interop.onnx.converting import STRUCTURAL
from netkiln.interop.onnx.operators import OPERATORS

CLAIMED = sorted({*OPERATORS, *STRUCTURAL})
DOCS = (Path(__file__).parents[2] / "docs" / "onnx-import.md").read_text()
DTYPES = {"bool", "uint8", "int32", "uint32", "int64", "float32", "float64"}

REFUSED = {
    "tf_crop_and_resize": "coordinate_transformation_mode='tf_crop_and_resize' is not",
    "maxpool_with_argmax": "Only its first 1 of 2 outputs",
    "batchnorm.*training_mode": "training_mode=1 is not",
    "^test_scan_sum$": "Its batched form of opset 8 is not",
    "^test_loop11$": "Its input 'starts' depends on the data",
    "^test_if$": "Its condition depends on the data",
}
"""Cases that use what is not supported, by a pattern of their names, and what they are told."""
DISPUTED = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
"""It counts taps beyond the padding, which ONNX Runtime and the other cases do not."""
RANDOM = "training_dropout(?!_zero_ratio)"


@functools.cache
def cases_by_operator():
    """The cases that are one node."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    found = collections.defaultdict(list)
    for case in cases:
        nodes = case.model.graph.node
        if len(nodes) == 1 and nodes[0].op_type in CLAIMED and not nodes[0].domain:
            found[nodes[0].op_type].append(case)
    return found


def arrays_of(case):
    inputs, outputs = case.data_sets[0]
    plain = [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in inputs]
    return plain, [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in outputs]


def static_inputs(case):
    (node,) = case.model.graph.node
    static = OPERATORS[node.op_type].static if node.op_type in OPERATORS else {}
    return {name for index, name in enumerate(node.input) if index in static}


def exclusion(case):
    inputs, outputs = arrays_of(case)
    if not all(getattr(x, "dtype", np.dtype(object)).name in DTYPES for x in inputs + outputs):
        return "dtype"
    names = [x.name for x in case.model.graph.input]
    data = [x for name, x in zip(names, inputs) if name not in static_inputs(case)]
    if any(x.size == 0 for x in data + outputs):
        return "empty"
    if DISPUTED in case.name:
        return "disputed"
    if re.search(RANDOM, case.name):
        return "random"
    return "refused" if any(re.search(pattern, case.name) for pattern in REFUSED) else None


def load(case, path):
    """The model with its shape operands as constants, and its other inputs."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feed = dict(zip([x.name for x in model.graph.input], arrays_of(case)[0]))
    for name in sorted(static_inputs(case) & set(feed)):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(feed.pop(name)), name))
    if not feed:  # a model needs an input
        feed["unused"] = np.zeros((), "float32")
        model.graph.input.append(
            onnx.helper.make_tensor_value_info("unused", TensorProto.FLOAT, [])
        )
    onnx.save(model, path)
    return nk.load(path), feed


@pytest.mark.parametrize("operator", CLAIMED)
def test_node_cases(operator, tmp_path):
    assert f"`{operator}`" in DOCS
    assert cases_by_operator()[operator] or operator == "Erfc"  # which is not in the standard
    for case in cases_by_operator()[operator]:
        if exclusion(case) == "refused":
            message = next(
                text for pattern, text in REFUSED.items() if re.search(pattern, case.name)
            )
            with pytest.raises(nk.FormatError, match=re.escape(message)):
                load(case, tmp_path / "case.onnx")
        elif exclusion(case) is None:
            check(case, tmp_path / "case.onnx")


def check(case, path):
    model, feed = load(case, path)
    with nk.settings(engine="numpy"):
        found = model.predict(feed)
    found = list(found.values()) if isinstance(found, dict) else [found]
    for actual, expected in zip(found, arrays_of(case)[1], strict=True):
        compare = np.testing.assert_array_equal
        if expected.dtype.kind == "f":
            compare = functools.partial(np.testing.assert_allclose, rtol=case.rtol, atol=case.atol)
        compare(actual, expected, err_msg=case.name, strict=True)


def test_the_docs_give_the_counts():
    cases = [case for found in cases_by_operator().values() for case in found]
    counts = collections.Counter(map(exclusion, cases))
    assert counts[None] >= 500
    # Each release of the package brings new cases, so the docs name the one that they count.
    if f"onnx {onnx.__version__}" in DOCS:
        assert f"{counts[None]} cases pass" in DOCS
        assert all(f"| {count} |" in DOCS for reason, count in counts.items() if reason)
