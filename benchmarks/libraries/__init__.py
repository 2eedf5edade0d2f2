"""One module for each library, imported only in that library's process.

A module has `version()`, and a function of a problem for each of its tasks. These build the network
and return the `Call` that is timed. `train`, and `bfloat16` with rounded products, give a step's
loss before its update. `inference`, and `int8` with quantized weights, give the batch's logits,
NumPy in and NumPy out.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from numpy.typing import ArrayLike

Call = Callable[[], ArrayLike]

DEVICE_VARIABLE = "BENCHMARK_DEVICE"
ON_GPU = os.environ.get(DEVICE_VARIABLE) == "gpu"
"""If so, a train step also sends its batch to the GPU, and waits for the update to end."""


class Library(NamedTuple):
    """A library, and the module of this package that drives it."""

    title: str
    module: str
    tasks: tuple[str, ...]
    tries_one_thread: bool = False
    """It runs on one thread and on all, through the module's `use_threads`; the better counts."""


_BOTH = ("train", "inference")
LIBRARIES = {
    "netkiln": Library("netkiln", "netkiln", (*_BOTH, "bfloat16", "int8")),
    "pytorch": Library("PyTorch", "pytorch", (*_BOTH, "bfloat16"), tries_one_thread=True),
    "compile": Library(
        "torch.compile", "pytorch_compiled", (*_BOTH, "bfloat16"), tries_one_thread=True
    ),
    "jax": Library("JAX", "jax", _BOTH),
    "onnxruntime": Library(
        "ONNX Runtime", "onnxruntime", ("inference", "int8"), tries_one_thread=True
    ),
    "openvino": Library("OpenVINO", "openvino", ("inference",), tries_one_thread=True),
}
