"""One module for each library, imported only in that library's process.

A module has `version()`, and `train(problem)` or `inference(problem)` or both. These build the
network and return the `Call` that is timed: a train step gives the loss before its update, and an
inference gives the logits of the batch's first example, NumPy in and NumPy out.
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
    trains: bool = True
    tries_one_thread: bool = False
    """It runs on one thread and on all, through the module's `use_threads`; the better counts."""


LIBRARIES = {
    "netkiln": Library("netkiln", "netkiln"),
    "pytorch": Library("PyTorch", "pytorch", tries_one_thread=True),
    "compile": Library("torch.compile", "pytorch_compiled", tries_one_thread=True),
    "jax": Library("JAX", "jax"),
    "onnxruntime": Library("ONNX Runtime", "onnxruntime", trains=False, tries_one_thread=True),
}
