"""Time netkiln, Stable-Baselines3 and SBX at equal settings: pip install -e ".[bench-rl]"."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile

from benchmarks import machine
from benchmarks.reinforcement import runs


def measured(library: str, case: str, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as empty_cache:
        command = [sys.executable, "-m", runs.__name__, library, case, str(steps)]
        output = subprocess.check_output(command, env=os.environ | {"NETKILN_CACHE": empty_cache})
    times: dict[str, float] = json.loads(output.splitlines()[-1])
    return times


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=runs.CASES, default=list(runs.CASES))
    parser.add_argument("--steps", type=int, help="default: those of a whole run of each case")
    options = parser.parse_args(arguments)
    print(machine.description())
    print(
        "| Case | Steps | Library | Whole run | Ratio | Second half | Ratio | In the environment |"
    )
    print("|---" * 8 + "|")
    for case in options.cases:
        steps, results = options.steps or runs.CASES[case].steps, []
        for library in runs.LIBRARIES:
            results.append(times := measured(library, case, steps))
            cells = [
                f"{times[x]:.2f} s | {times[x] / results[0][x]:.1f}" for x in ("whole", "late")
            ]
            share = f"{times['environment']:.2f} s, {times['environment'] / times['whole']:.0%}"
            print(f"| {case}", f"{steps:,}", library, *cells, f"{share} |", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
