"""Engines turn a simplified program into something callable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netkiln.config import Settings, current
from netkiln.engines.base import Cell, Runner
from netkiln.engines.native.runner import NativeRunner
from netkiln.engines.reference import ReferenceRunner
from netkiln.errors import UsageError
from netkiln.ir.graph import Program
from netkiln.ir.text import program_text


def prepare(
    program: Program, state: Sequence[Cell], sizes: Mapping[str, int], settings: Settings
) -> Runner:
    """A runner of `program` on `state`, for arguments whose symbols have these sizes."""
    runner: Runner
    if settings.engine == "numpy":
        runner = ReferenceRunner(program, state, sizes)
    elif settings.engine == "jax":
        try:
            from netkiln.engines.xla.runner import XlaRunner
        except ModuleNotFoundError as error:
            raise UsageError(
                f'The engine "jax" needs the module {error.name}: pip install jax'
            ) from None
        runner = XlaRunner(program, state, sizes, settings)
    else:
        runner = NativeRunner(program, state, sizes, settings)
    if dump := settings.dump:
        later = [stage for stage in dump.stages if stage != "ir"]
        where, texts = runner.stage_texts(later)
        texts["ir"] = program_text(program)
        missing = f'# The engine "{settings.engine}" has no such stage.'
        text = "".join(f"==== {x} ({where}) ====\n{texts.get(x, missing)}\n" for x in dump.stages)
        if hash(text) not in dump.printed:  # sizes of one bucket share their code
            dump.printed.add(hash(text))
            print(text, end="")
    return runner


def is_on_device() -> bool:
    """Whether the settings in force make each runner a `DeviceRunner`."""
    return current().engine == "jax"
