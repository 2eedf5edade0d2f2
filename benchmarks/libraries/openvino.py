"""OpenVINO, for inference in float32, on the graph of ONNX Runtime and tuned for latency."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from benchmarks.libraries import Call, onnxruntime
from benchmarks.workloads import Problem

# Importing OpenVINO reports to its makers, through these two modules. It does without both.
sys.modules |= dict.fromkeys(["openvino_telemetry", "openvino.tools.ovc"])  # type: ignore[arg-type]
openvino = importlib.import_module("openvino")

# Left alone, it rounds to bfloat16 on CPUs that have that.
_SETTINGS: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}


def version() -> str:
    return str(openvino.__version__).partition("-")[0]


def use_threads(count: int) -> None:
    _SETTINGS["INFERENCE_NUM_THREADS"] = count


def inference(problem: Problem) -> Call:
    core = openvino.Core()
    model = core.read_model(onnxruntime.model_of(problem).SerializeToString())
    request = core.compile_model(model, "CPU", _SETTINGS).create_infer_request()
    return lambda: request.infer([problem.x], share_inputs=True)[0]
