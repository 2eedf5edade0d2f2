"""Time netkiln's JAX engine beside PyTorch and plain JAX on a GPU, all in true float32."""

from __future__ import annotations

import argparse
import math
import os
import sys

import netkiln as nk
from benchmarks import BenchmarkError, measure, report
from benchmarks.libraries import DEVICE_VARIABLE, LIBRARIES
from benchmarks.workloads import WORKLOADS

TRAINING = [name for name, library in LIBRARIES.items() if "train" in library.tasks]
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""Else the first process that uses JAX takes most of the GPU's memory."""
TRUE_FLOAT32 = {"NETKILN_PRECISION": "float32", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
TITLES = {
    "gpu": "Median time of a train step on the GPU, from a batch to its loss in the host's memory.",
    "cpu": "Median time of a train step on the CPU, with netkiln on JAX's CPU backend.",
}


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.rounds < 1 or not 0 < options.seconds < math.inf:
        parser.error("--rounds and --seconds must be positive")
    chosen = {"NETKILN_ENGINE": "jax", "NETKILN_DEVICE": options.device}
    plan = measure.Plan(
        workloads=[WORKLOADS[name] for name in options.workloads],
        libraries=[name for name in TRAINING if name in options.libraries],
        rounds=options.rounds,
        seconds=options.seconds,
        environment={**chosen, **SHARING, **TRUE_FLOAT32, DEVICE_VARIABLE: options.device},
    )
    try:
        hardware = f" GPU: {_gpu(options.libraries)}." if options.device == "gpu" else ""
        results = measure.steady(plan, "train")
    except BenchmarkError as error:
        sys.exit(str(error))
    results.peak = 0  # it is the CPU's
    report.show(TITLES[options.device] + hardware, results, markdown=options.markdown)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", choices=TITLES, default="gpu", help="where all libraries run (default: gpu)")
    for name, choices in (("--workloads", list(WORKLOADS)), ("--libraries", TRAINING)):
        add(
            name, nargs="+", choices=choices, default=choices, metavar="NAME", help="of %(choices)s"
        )
    add("--rounds", type=int, default=7, help="turns of each library (default: %(default)s)")
    add("--seconds", type=float, default=0.3, help="length of a turn (default: %(default)s)")
    add("--markdown", action="store_true", help="print the table as Markdown")
    return parser


def _gpu(libraries: list[str]) -> str:
    """The name of the GPU, which every chosen library must be able to use."""
    from netkiln.engines.xla.devices import describe, find_device

    os.environ.update(SHARING)
    try:
        device = find_device("gpu")
    except nk.UsageError as error:
        raise BenchmarkError(f"{error}\nFor this benchmark, that is --device cpu.") from None
    if not {"pytorch", "compile"}.isdisjoint(libraries):
        import torch

        if not torch.cuda.is_available():
            raise BenchmarkError(
                f"PyTorch {torch.__version__} cannot use the GPU. Install a build that can, or "
                "pass --libraries netkiln jax."
            )
    return describe(device)


if __name__ == "__main__":
    main()
