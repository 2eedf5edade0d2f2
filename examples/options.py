"""The command line that the examples share."""

from __future__ import annotations

import argparse


def length_and_seed(
    description: str | None, arguments: list[str] | None, unit: str, default: int
) -> tuple[int, int]:
    """How many of a unit such as "epochs" to train for, and the seed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(f"--{unit}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    options = vars(parser.parse_args(arguments))
    if options[unit] < 1 or options["seed"] < 0:
        parser.error(f"--{unit} must be at least 1, and --seed at least 0")
    return options[unit], options["seed"]
