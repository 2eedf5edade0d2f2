"""Time exported models on one example and one thread: C source, objects, and emx-onnx-cgen's C."""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import netkiln as nk
from benchmarks import BenchmarkError
from benchmarks.libraries import netkiln as ours
from benchmarks.libraries import onnxruntime as theirs
from benchmarks.workloads import WORKLOADS, Array, Problem

Repeat = Callable[[int], Array]
"""Predicts so many times, and gives the output."""

DEFAULT = ["mlp-tiny", "mlp-rl", "lenet", "lstm", "euclid"]
CC = os.environ.get("CC", "cc")

_LOOP = """
{head}
void repeat(long count, const void *x, void *y) {{
    while (count--) {call};
}}
"""
_OUR_LOOP = _LOOP.format(
    head='#include "model.h"\nstatic model_state state;', call="model_predict(&state, x, y)"
)
_THEIR_LOOP = _LOOP.format(head="void model(const void *, void *);", call="model(x, y)")
# Weights as constants and no heap, as ours has them. Both make it faster.
_EMX = ["--model-name=model", "--large-weight-threshold=0", "--large-temp-threshold=0"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deployment", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=DEFAULT, metavar="NAME")
    add("--flags", default="-O2", help="for the C compiler (default: --flags=%(default)s)")
    add("--rounds", type=int, default=9, help="turns of each (default: %(default)s)")
    add("--seconds", type=float, default=0.05, help="length of a turn (default: %(default)s)")
    options = parser.parse_args(arguments)
    print("| workload | emx-onnx-cgen | C source | times as fast | `predict` | object |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in options.workloads:
        problem = dataclasses.replace(WORKLOADS[name], batch=1).draw()
        with tempfile.TemporaryDirectory() as folder, nk.settings(threads=1):
            try:
                players = _players(problem, Path(folder), options.flags.split())
            except BenchmarkError as error:
                sys.exit(f"{name}: {error}")
            found = _microseconds(players, options.rounds, options.seconds)
        peer = min(value for player, value in found.items() if player.startswith("emx"))
        cells = [f"{x:,.2f} µs" for x in (peer, found["c"], found["predict"], found["o"])]
        cells.insert(2, f"{peer / found['c']:.1f}")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def _players(problem: Problem, folder: Path, flags: list[str]) -> dict[str, Repeat]:
    """The peer gets our ONNX file and one with the largest operators. The faster counts."""
    model = ours.model_of(problem)
    expected = model.predict(problem.x)

    def predict(count: int) -> Array:
        for _ in range(count):
            y = model.predict(problem.x)
        return np.asarray(y)

    def linked(source: Path, loop: str) -> Repeat:
        library = source.with_name(f"{source.name}.so")
        y: Array = np.zeros_like(expected)
        (folder / "loop.c").write_text(loop)
        _run(CC, *flags, "-fPIC", "-shared", source, folder / "loop.c", "-lm", "-o", library)
        function = ctypes.CDLL(str(library)).repeat
        function.argtypes = ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p

        def repeat(count: int) -> Array:
            function(count, problem.x.ctypes.data, y.ctypes.data)
            return y

        return repeat

    players: dict[str, Repeat] = {"predict": predict}
    for suffix in "co":
        nk.save(model, folder / f"model.{suffix}")
        players[suffix] = linked(folder / f"model.{suffix}", _OUR_LOOP)
    nk.save(model, folder / "emx.onnx")
    (folder / "emx_large.onnx").write_bytes(theirs.model_of(problem).SerializeToString())
    for name, pinned in (("emx", ["--input-dim=N=1"]), ("emx_large", [])):
        source, graph = folder / f"{name}.c", folder / f"{name}.onnx"
        _run(sys.executable, "-m", "emx_onnx_cgen", "compile", *_EMX, *pinned, graph, source)
        players[name] = linked(source, _THEIR_LOOP)
    for name, player in players.items():
        if not abs(player(1) - expected).max() <= 1e-4 * abs(expected).max():
            raise BenchmarkError(f"The results of {name} differ from those of predict.")
    return players


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"{done.args} failed:\n{done.stdout}{done.stderr}")


def _microseconds(players: dict[str, Repeat], rounds: int, seconds: float) -> dict[str, float]:
    """The median of alternating rounds."""

    def timed(name: str, count: int) -> float:
        start = time.perf_counter()
        players[name](count)
        return (time.perf_counter() - start) / count

    counts = {name: 1 + int(seconds / timed(name, 1)) for name in players}
    counts = {name: 1 + int(seconds / timed(name, count)) for name, count in counts.items()}
    samples = [{name: timed(name, counts[name]) for name in players} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(x[name] for x in samples) for name in players}


if __name__ == "__main__":
    main()
