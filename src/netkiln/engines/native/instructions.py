"""Which of the CPU's instructions for narrow products a program may use.

Each must first give the exact result of a small product, once in each process. Programs in float32
use none, and never come here.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from netkiln.engines.native.target import Target
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Array, Node, Program, ordered
from netkiln.ir.quantization import ByteContract

Run: TypeAlias = Callable[[Program, Target, Sequence[Array]], list[Array]]

# By LLVM's names: one for the vectors of each target, then any for tiles, which needs the first.
FOR_BYTES = {"avx512": ("avx512vnni", "amx-int8"), "avx2": ("avxvnni",), "neon": ("dotprod",)}
FOR_BFLOAT16 = {"avx512": ("avx512bf16", "amx-bf16"), "neon": ("bf16",)}


def with_instructions(target: Target, program: Program, precision: str, run: Run) -> Target:
    """The target with those that the program can use, and that have proved themselves."""
    if precision == "bfloat16":
        target = _with_proven(target, FOR_BFLOAT16.get(target.name, ()), "float32", run)
    if any(x.dtype == "int8" for x in program.state) and _has_bytes(program.roots):
        target = _with_proven(target, FOR_BYTES.get(target.name, ()), "int32", run)
    return target


def _has_bytes(roots: Sequence[Node]) -> bool:
    return any(
        isinstance(x.op, ByteContract)
        or (isinstance(x.op, p.MultiResult) and _has_bytes(x.op.body.results))
        for x in ordered(roots)
    )


@functools.cache
def _with_proven(target: Target, names: tuple[str, ...], dtype: str, run: Run) -> Target:
    for name in names:
        if f"+{name}" not in target.features.split(",") + _unlisted(target):
            break
        if name.startswith("amx") and not _has_tiles():
            break
        wider = replace(target, instructions=(*target.instructions, name))
        wider = replace(wider, features=f"{target.features},+{name}")
        if not is_exact(wider, dtype, run):
            message = f"This CPU's {name} gave a wrong product, so netkiln does without it."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            break
        target = wider
    return target


def is_exact(target: Target, dtype: str, run: Run) -> bool:
    """Whole numbers up to 127 are exact in bfloat16 too, and their sums here in float32."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 128, (101, 203)).astype(dtype)
    y = rng.integers(-127, 128, (203, 107)).astype(dtype)
    x[0], y[:, 0], y[:, 1] = 127, 127, -127
    arguments = build.parameter(x.shape, dtype), build.parameter(y.shape, dtype)
    op = (ByteContract if dtype == "int32" else p.Contract)((0, 1), (1, 2), (0, 2))
    (found,) = run(Program(arguments, (), (op(*arguments),)), target, [x, y])
    return np.array_equal(found, np.einsum("ij,jk", x, y))


def _unlisted(target: Target) -> list[str]:
    """LLVM does not ask an Arm for these."""
    if not target.is_arm:
        return []
    if sys.platform == "darwin":
        return ["+dotprod"]
    info = Path("/proc/cpuinfo")
    words = info.read_text().split() if info.exists() else []
    return [name for word, name in (("asimddp", "+dotprod"), ("bf16", "+bf16")) if word in words]


def _has_tiles() -> bool:
    """Linux lends the tile registers to all threads of a process that asks, and to its forks."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    is_linux = sys.platform == "linux"
    return is_linux and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0
