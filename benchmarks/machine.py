"""The host: its cores, its name, and how many multiply-adds it can do in a second."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir


class Vectors(NamedTuple):
    """An instruction set, and enough independent sums to hide its latency without spilling."""

    name: str
    lanes: int
    chains: int


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def widest_vectors() -> Vectors:
    if platform.machine() in ("aarch64", "arm64"):
        return Vectors("NEON", lanes=4, chains=24)
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        return Vectors("AVX-512", lanes=16, chains=24)
    if features.get("avx2"):
        return Vectors("AVX2", lanes=8, chains=12)
    return Vectors("SSE2", lanes=4, chains=12)


def has_bfloat16() -> bool:
    """Whether the CPU has instructions for products of bfloat16."""
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "bf16"}.isdisjoint(info.read_text().split())


def description() -> str:
    info = Path("/proc/cpuinfo")
    brand = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    core = llvm.get_host_cpu_name()
    cpu = f"{brand[1]} ({core})" if brand else core
    return (
        f"{cpu}, {cores()} cores, {widest_vectors().name}, "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    )


class FmaLoop:
    """Native code that does nothing but float32 multiply-adds in the widest registers."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.vectors = widest_vectors()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
        )
        module = llvm.parse_assembly(str(fma_module(self.vectors)))
        module.verify()
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_float)
        self.run = signature(self._engine.get_function_address("grow"))

    def peak(self, turns: int = 10_000_000, attempts: int = 5) -> float:
        """The best FLOP/s of all cores at once."""
        count, seconds = cores(), []
        with ThreadPoolExecutor(count) as pool:
            for _ in range(attempts):
                start = perf_counter()
                # The rate is lost in rounding, so the sums never overflow.
                list(pool.map(self.run, [turns] * count, [1e-9] * count))
                seconds.append(perf_counter() - start)
        return 2 * self.vectors.lanes * self.vectors.chains * turns * count / min(seconds)


def fma_module(vectors: Vectors) -> ir.Module:
    """`grow(turns, rate)` repeats `x += x * rate` on vectors of 1s, 2s, ... and sums them all."""
    scalar, counter = ir.FloatType(), ir.IntType(64)
    vector = ir.VectorType(scalar, vectors.lanes)
    module = ir.Module()
    fma_type = ir.FunctionType(vector, [vector] * 3)
    fma = ir.Function(module, fma_type, f"llvm.fmuladd.v{vectors.lanes}f32")
    function = ir.Function(module, ir.FunctionType(scalar, [counter, scalar]), "grow")
    turns, rate = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))

    emit = ir.IRBuilder(entry)
    rates = vector(None)
    for lane in range(vectors.lanes):
        rates = emit.insert_element(rates, rate, counter(lane))
    emit.branch(loop)

    emit.position_at_end(loop)
    turn, *chains = [emit.phi(kind) for kind in [counter] + [vector] * vectors.chains]
    grown = [emit.call(fma, [chain, rates, chain]) for chain in chains]
    for start, (chain, value) in enumerate(zip(chains, grown), 1):
        chain.add_incoming(vector([float(start)] * vectors.lanes), entry)
        chain.add_incoming(value, loop)
    following = emit.add(turn, counter(1))
    turn.add_incoming(counter(0), entry)
    turn.add_incoming(following, loop)
    emit.cbranch(emit.icmp_signed("<", following, turns), loop, done)

    emit.position_at_end(done)
    sums = functools.reduce(emit.fadd, grown)
    lanes = [emit.extract_element(sums, counter(lane)) for lane in range(vectors.lanes)]
    emit.ret(functools.reduce(emit.fadd, lanes))
    return module
