"""ONNX Runtime, for inference, on a graph with static shapes and its largest operators."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from benchmarks import layers
from benchmarks.libraries import Call
from benchmarks.workloads import Array, Problem, Stage, Weights

_OPSETS = [helper.make_opsetid("", 23)]  # The first with Attention.
_OPTIONS = onnxruntime.SessionOptions()


def version() -> str:
    return str(onnxruntime.__version__)


def use_threads(count: int) -> None:
    _OPTIONS.intra_op_num_threads = count


def inference(problem: Problem) -> Call:
    return _session(model_of(problem).SerializeToString(), problem)


def int8(problem: Problem) -> Call:
    """Dynamic quantization. Its convolutions are faster in floats, and so stay."""
    with tempfile.TemporaryDirectory() as folder:
        path, kinds = Path(folder, "model.onnx"), ["MatMul", "LSTM", "Gather"]
        # Without VNNI, weights of the whole range would saturate its sums.
        quantize_dynamic(model_of(problem), path, kinds, reduce_range=True)
        return _session(path.read_bytes(), problem)


def _session(model: bytes, problem: Problem) -> Call:
    session = onnxruntime.InferenceSession(model, _OPTIONS, providers=["CPUExecutionProvider"])
    outputs, feed = [session.get_outputs()[0].name], {"x": problem.x}
    return lambda: session.run(outputs, feed)[0]


class _Graph:
    """Calling it adds a node, whose operands are earlier results or constant arrays."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *operands: str | Array, **attributes: Any) -> str:
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        result = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [result], **attributes))
        return result

    def _constant(self, values: Array) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(values, name))
        return name


def model_of(problem: Problem) -> onnx.ModelProto:
    node, example = _Graph(), problem.x
    x = node("Transpose", "x", perm=[0, 3, 1, 2]) if "H" in problem.axes else "x"
    for stage in problem.stages:
        x = _apply(node, stage, x)
    element = helper.np_dtype_to_tensor_dtype(example.dtype)
    graph = helper.make_graph(
        node.nodes,
        "workload",
        [helper.make_tensor_value_info("x", element, example.shape)],
        [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None)],
        node.constants,
    )
    ir_version = helper.find_min_ir_version_for(_OPSETS)
    return helper.make_model(graph, opset_imports=_OPSETS, ir_version=ir_version)


def _apply(node: _Graph, stage: Stage, x: str) -> str:
    weights = stage.weights
    match stage.layer:
        case layers.ReLU():
            return node("Relu", x)
        case layers.Rescale(factor):
            floats = node("Cast", x, to=onnx.TensorProto.FLOAT)
            return node("Mul", floats, np.array(factor, np.float32))
        case layers.Flatten():
            return node("Flatten", node("Transpose", x, perm=[0, 2, 3, 1]))
        case layers.Dense():
            return node("Add", node("MatMul", x, weights["kernel"]), weights["bias"])
        case layers.Conv(stride=stride):
            kernel = weights["kernel"].transpose(3, 2, 0, 1)
            return node("Conv", x, kernel, weights["bias"], strides=[stride] * 2)
        case layers.MaxPool(window):
            return node("MaxPool", x, kernel_shape=[window] * 2, strides=[window] * 2)
        case layers.LSTM(units):
            return _lstm(node, units, weights, x)
        case layers.LastStep():
            return node("Gather", x, np.array(-1), axis=1)
        case layers.Euclidean():
            centers = weights["centers"]
            cross = node("Gemm", x, -2 * centers, (centers**2).sum(0))
            squares = node("Add", cross, node("ReduceSumSquare", x, np.array([1])))
            return node("Sqrt", node("Relu", squares))
        case layers.Embedding():
            return node("Gather", weights["table"], x)
        case layers.TransformerBlock(heads):
            return _transformer_block(node, heads, weights, x)
    raise NotImplementedError(stage.layer)


def _lstm(node: _Graph, units: int, weights: Weights, x: str) -> str:
    def in_onnx_order(gates: Array) -> Array:
        i, f, g, o = np.split(gates.T, 4)
        return np.concatenate([i, o, f, g])[None]

    kernel, recurrent, bias = (in_onnx_order(weights[k]) for k in ("kernel", "recurrent", "bias"))
    biases = np.hstack([bias, np.zeros_like(bias)])
    steps = node("Transpose", x, perm=[1, 0, 2])
    states = node("LSTM", steps, kernel, recurrent, biases, hidden_size=units)
    return node("Transpose", node("Squeeze", states, np.array([1])), perm=[1, 0, 2])


def _transformer_block(node: _Graph, heads: int, weights: Weights, x: str) -> str:
    def dense(name: str, x: str) -> str:
        return node("Add", node("MatMul", x, weights[f"{name}.kernel"]), weights[f"{name}.bias"])

    def norm(name: str, x: str) -> str:
        gain, bias = weights[f"{name}.gain"], weights[f"{name}.bias"]
        return node("LayerNormalization", x, gain, bias, epsilon=layers.NORM_EPSILON)

    normal = norm("norm1", x)
    parts = zip(np.hsplit(weights["qkv.kernel"], 3), np.split(weights["qkv.bias"], 3))
    projected = [node("Add", node("MatMul", normal, kernel), bias) for kernel, bias in parts]
    attended = node("Attention", *projected, is_causal=1, q_num_heads=heads, kv_num_heads=heads)
    x = node("Add", x, dense("out", attended))
    return node("Add", x, dense("down", node("Gelu", dense("up", norm("norm2", x)))))
