"""The command line: `netkiln summary FILE` and `netkiln convert IN OUT`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from netkiln.errors import Error, UsageError
from netkiln.files import FORMATS, load, save
from netkiln.graph.model import Model


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0, or 1 after a message. A wrong command line exits with 2."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe may not take the table's rule
    try:
        model = _loaded(options)
        if options.command == "summary":
            print(model.summary())
        else:
            save(
                model, options.target, format=options.to, masks=options.masks, states=options.states
            )
    except Error as error:
        print(f"netkiln: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    reading = argparse.ArgumentParser(add_help=False)
    reading.add_argument("source", metavar="FILE", help="a .nk, ONNX, DL4J or BigDL model")
    reading.add_argument("--format", choices=FORMATS, help="its format, if its name does not tell")
    reading.add_argument(
        "--input",
        nargs=2,
        action="append",
        metavar=("NAME", "AXES"),
        help='the axes of an input, with any sizes: --input x "N C H=28 W=28"; once for each',
    )
    reading.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that defines layers of your own which the file needs",
    )
    parser = argparse.ArgumentParser("netkiln", description="Inspect and convert model files.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("summary", parents=[reading], help="print the layers of a model")
    convert = commands.add_parser("convert", parents=[reading], help="write it as .nk or ONNX")
    convert.add_argument("target", metavar="OUT", help="the file to write: x.nk or x.onnx")
    writable = [name for name, format in FORMATS.items() if format.save]
    convert.add_argument("--to", choices=writable, help="its format, if its name does not tell")
    convert.add_argument("--masks", action="store_true", help="give ONNX sequences a mask input")
    convert.add_argument(
        "--states", action="store_true", help="have an ONNX file take and give recurrent states"
    )
    return parser


def _loaded(options: argparse.Namespace) -> Model:
    for name in options.modules:
        sys.path.append(os.getcwd())  # an installed script does not look there by itself
        try:
            importlib.import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot import the module {name!r}: {error}.") from None
    return load(options.source, format=options.format, inputs=options.input and dict(options.input))
