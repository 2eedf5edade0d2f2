"""Engines turn a simplified program into something callable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netkiln.config import Settings
from netkiln.engines.base import Cell, Runner
from netkiln.engines.native.runner import NativeRunner
from netkiln.engines.reference import ReferenceRunner
from netkiln.ir.graph import Program


def prepare(
    program: Program, state: Sequence[Cell], sizes: Mapping[str, int], settings: Settings
) -> Runner:
    """A runner of `program` on `state`, for arguments whose symbols have these sizes."""
    if settings.engine == "numpy":
        return ReferenceRunner(program, state, sizes)
    return NativeRunner(program, state, sizes, settings)
