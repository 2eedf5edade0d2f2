"""The command line: `netkiln summary FILE`, `netkiln convert IN OUT` and `netkiln train ENV`."""

from __future__ import annotations

import argparse
import ast
import importlib
import io
import json
import os
import statistics
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from netkiln.checkpoint.loops import restore
from netkiln.errors import Error, FormatError, UsageError
from netkiln.files import FORMATS, load, save
from netkiln.graph.model import Model
from netkiln.support.disk import checked_path

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0, or 1 after a message. A wrong command line exits with 2."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe may not take the table's rule
    try:
        _import(options.modules)
        if options.command == "train":
            _train(options)
        elif options.command == "summary":
            print(_loaded(options).summary())
        else:
            _convert(options)
    except Error as error:
        print(f"netkiln: {error}", *getattr(error, "__notes__", ()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    importing = argparse.ArgumentParser(add_help=False)
    importing.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that defines layers, agents or environments of your own",
    )
    reading = argparse.ArgumentParser(add_help=False, parents=[importing])
    reading.add_argument(
        "source", metavar="FILE", help="a .nk, ONNX, DL4J or BigDL model, or an agent"
    )
    reading.add_argument("--format", choices=FORMATS, help="its format, if its name does not tell")
    reading.add_argument(
        "--input",
        nargs=2,
        action="append",
        metavar=("NAME", "AXES"),
        help='the axes of an input, with any sizes: --input x "N C H=28 W=28"; once for each',
    )
    parser = argparse.ArgumentParser(
        "netkiln", description="Inspect and convert model files, and train agents."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("summary", parents=[reading], help="print the layers of a model")
    _describe_convert(commands.add_parser("convert", parents=[reading], help="write it anew"))
    _describe_train(commands.add_parser("train", parents=[importing], help="train agents"))
    return parser


def _describe_convert(convert: argparse.ArgumentParser) -> None:
    convert.description = "Write a model as .nk or ONNX, or as C or an object file with its header."
    add, writable = convert.add_argument, [name for name, x in FORMATS.items() if x.save]
    add("target", metavar="OUT", help="the file to write: x.nk, x.onnx, x.c or x.o")
    add("--to", choices=writable, help="its format, if its name does not tell")
    add("--masks", action="store_true", help="give each exported sequence a mask input")
    add("--states", action="store_true", help="have the export carry recurrent states")
    add("--max-length", type=_count, metavar="N", help="the steps that its attention has room for")
    add(
        "--size",
        action="append",
        type=_size,
        metavar="AXIS=N",
        help="for C and objects, the size of an axis that varies: --size T=32; once for each",
    )
    add("--cpu", help="the CPU of an object, as in cortex-a72 or avx2; by default this one")
    add("--triple", help="its system, as in aarch64-linux-gnu; by default this one")


def _describe_train(train: argparse.ArgumentParser) -> None:
    train.description = "Train an agent for each seed. Run it again to go on where it was stopped."
    add = train.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, or a compiled environment such as CartPole")
    add("--agent", default="ppo", help="ppo (the default), a2c, a3c, dqn, qrdqn, sac or td3")
    add("--steps", type=_count, required=True, metavar="N", help="those of each whole run")
    add(
        "--seeds",
        type=int,
        default=1,
        metavar="K",
        help="how many runs, from the seed 0; default 1",
    )
    add("--out", required=True, metavar="DIR", help="the folder for the agents, a CSV and a plot")
    pairs: dict[str, Any] = {
        "nargs": "+",
        "action": "extend",
        "type": _pairs,
        "metavar": "NAME=VALUE",
    }
    add("--set", default=[], help="settings of the agent, as in rate=3e-4", **pairs)
    add("--env-kwargs", default=[], help="arguments of the environment, also as JSON", **pairs)
    add("--episodes", type=int, default=10, metavar="E", help="of the final evaluation; default 10")
    add("--save-every", type=float, default=30, metavar="SECONDS", help="default 30")


def _count(text: str) -> int:
    """A whole number, which may be written as 1e6."""
    with suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")


def _size(text: str) -> tuple[str, int]:
    axis, equals, count = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form T=32")
    return axis, _count(count)


def _pairs(text: str) -> dict[str, Any]:
    name, equals, value = text.partition("=")
    found = {name: _value(value)} if equals and name.isidentifier() else _value(text)
    if not (isinstance(found, dict) and all(isinstance(x, str) for x in found)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME=VALUE nor a JSON object")
    return found


def _value(text: str) -> Any:
    """What Python or JSON would read, or else the text."""
    for read in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text


def _import(modules: Sequence[str]) -> None:
    for name in modules:
        sys.path.append(os.getcwd())  # an installed script does not look there by itself
        try:
            importlib.import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot import the module {name!r}: {error}.") from None


def _loaded(options: argparse.Namespace) -> Model:
    """Of an agent's file, it is the policy."""
    inputs = options.input and dict(options.input)
    try:
        return load(options.source, format=options.format, inputs=inputs)
    except FormatError:
        if not _holds_agent(options.source):
            raise
    from netkiln import rl

    return rl.load(options.source).policy


def _holds_agent(path: str) -> bool:
    with suppress(Error):
        return "agent" in restore({}, path)
    return False


def _convert(options: argparse.Namespace) -> None:
    names = "masks", "states", "max_length", "cpu", "triple"
    given = {name: getattr(options, name) for name in names}
    sizes = options.size and dict(options.size)
    save(_loaded(options), options.target, format=options.to, sizes=sizes, **given)


def _train(options: argparse.Namespace) -> None:
    from netkiln.experiments import EVALUATION, Experiment  # the agents are slow to import

    settings, env_kwargs = (
        {name: x for pairs in given for name, x in pairs.items()}
        for given in (options.set, options.env_kwargs)
    )
    experiment = Experiment(
        checked_path(options.out), options.env, options.agent, settings, env_kwargs
    )
    agents = experiment.run(
        options.steps, options.seeds, episodes=options.episodes, seconds=options.save_every
    )
    scores = {seed: x.curve.signals[EVALUATION].values[-1] for seed, x in agents.items()}
    for seed, score in scores.items():
        print(f"seed {seed}: {score:.5g} after {agents[seed].steps:,} steps")
    if len(scores) > 1:
        print(f"median: {statistics.median(scores.values()):.5g}")
    experiment.report(agents)
