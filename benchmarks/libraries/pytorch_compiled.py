"""The PyTorch networks under torch.compile, with static shapes and C++ wrapper or CUDA graphs."""

from __future__ import annotations

import torch

from benchmarks.libraries import ON_GPU, Call, pytorch
from benchmarks.workloads import Problem

version = pytorch.version
use_threads = pytorch.use_threads


def train(problem: Problem) -> Call:
    return pytorch.train(problem, _compile)


def bfloat16(problem: Problem) -> Call:
    return pytorch.bfloat16(problem, _compile)


def inference(problem: Problem) -> Call:
    return pytorch.inference(problem, _compile)


def _compile(function: pytorch.Function) -> pytorch.Function:
    # Earlier workloads would count against the limit of recompilations, past which it runs eagerly.
    torch.compiler.reset()
    if ON_GPU:
        return torch.compile(function, dynamic=False, mode="reduce-overhead")
    return torch.compile(function, dynamic=False, options={"cpp_wrapper": True})
