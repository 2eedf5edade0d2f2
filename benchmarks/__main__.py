"""Time netkiln beside its peers, after checking that all compute the same."""

from __future__ import annotations

import argparse
import math
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import BenchmarkError, chart, machine, measure, report
from benchmarks.libraries import LIBRARIES
from benchmarks.random_networks import random_workloads
from benchmarks.workloads import WORKLOADS

TITLES = {
    "train": "Median time of a train step.",
    "inference": "Median time of one example's inference.",
    "batch": "Median time of a batch's inference.",
    "int8": "Median time of inference with int8 weights, for one example and for a batch.",
    "bfloat16": "Median time of a train step with bfloat16 products, in PyTorch under autocast.",
    "startup": "Median time from building the model to the end of the first train step.",
}
TASKS = {mode: mode for mode in TITLES} | {"batch": "inference", "startup": "train"}
RANDOM_NETWORKS = 30
AVX2_LIBRARIES = ["netkiln", "pytorch", "compile"]


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    plan = _plan(parser, options)
    try:
        if options.mode == "startup":
            results = measure.startup(plan)
        else:
            results = measure.steady(plan, TASKS[options.mode])
    except BenchmarkError as error:
        sys.exit(str(error))
    report.show(TITLES[options.mode], results, markdown=options.markdown)
    if options.chart:
        chart.draw(results, options.chart)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--mode", choices=TITLES, default="train", help="what to time (default: train)")
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        metavar="NAME",
        default=list(WORKLOADS),
        help="of %(choices)s (default: all)",
    )
    add(
        "--libraries",
        nargs="+",
        choices=LIBRARIES,
        metavar="NAME",
        help="of %(choices)s (default: all that apply; startup leaves out the slow compile)",
    )
    add(
        "--random",
        type=int,
        metavar="SEED",
        help=f"train {RANDOM_NETWORKS} random networks beside PyTorch, in place of the workloads",
    )
    add("--rounds", type=int, help="turns of each library (default: 7, or 3 for startup)")
    add("--seconds", type=float, default=0.3, help="length of a turn (default: %(default)s)")
    add("--avx2", action="store_true", help="hold netkiln and PyTorch to AVX2, and run only them")
    add("--markdown", action="store_true", help="print the table as Markdown")
    add("--chart", type=Path, metavar="FILE", help="also draw the result into this picture")
    return parser


def _plan(parser: argparse.ArgumentParser, options: argparse.Namespace) -> measure.Plan:
    is_startup = options.mode == "startup"
    possible = [
        name
        for name, library in LIBRARIES.items()
        if TASKS[options.mode] in library.tasks and (name in AVX2_LIBRARIES or not options.avx2)
    ]
    chosen = options.libraries or [name for name in possible if name != "compile" or not is_startup]
    rounds = (3 if is_startup else 7) if options.rounds is None else options.rounds
    if unfit := [name for name in chosen if name not in possible]:
        parser.error(f"{unfit[0]} cannot run with these options; choose from {', '.join(possible)}")
    if rounds < 1 or not 0 < options.seconds < math.inf:
        parser.error(f"--rounds and --seconds must be positive, not {rounds} and {options.seconds}")
    if options.avx2 and not machine.widest_vectors().name.startswith("AVX"):
        parser.error(f"--avx2 needs a CPU with AVX2; this one has {machine.widest_vectors().name}")
    if options.mode == "bfloat16" and (options.avx2 or not machine.has_bfloat16()):
        parser.error("--mode bfloat16 needs a CPU with bfloat16 products, and no --avx2")
    if options.chart and chosen == ["netkiln"]:
        parser.error("--chart draws speeds relative to a peer; name one with --libraries")
    workloads = [WORKLOADS[name] for name in options.workloads]
    if options.mode == "inference":
        workloads = [replace(x, batch=1) for x in workloads]
    elif options.mode in ("batch", "int8"):
        sizes = (
            (x, n)
            for x in workloads
            for n in ((1, x.batch) if options.mode == "int8" else (x.batch,))
        )
        workloads = [replace(x, name=f"{x.name}, {n}", batch=n) for x, n in sizes]
    if options.random is not None:
        if options.mode != "train" or options.libraries:
            parser.error("--random times train steps beside PyTorch; drop --mode and --libraries")
        workloads, chosen = (
            random_workloads(RANDOM_NETWORKS, options.random),
            ["netkiln", "pytorch"],
        )
    return measure.Plan(
        workloads=workloads,
        libraries=[name for name in possible if name in chosen],
        rounds=rounds,
        seconds=options.seconds,
        environment=measure.AVX2_ENVIRONMENT if options.avx2 else {},
    )


if __name__ == "__main__":
    main()
