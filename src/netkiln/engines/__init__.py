"""Engines turn a simplified program into something callable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netkiln.config import Settings, current
from netkiln.engines.base import Cell, Runner
from netkiln.engines.native.runner import NativeRunner
from netkiln.engines.reference import ReferenceRunner
from netkiln.errors import UsageError
from netkiln.ir.graph import Program


def prepare(
    program: Program, state: Sequence[Cell], sizes: Mapping[str, int], settings: Settings
) -> Runner:
    """A runner of `program` on `state`, for arguments whose symbols have these sizes."""
    if settings.engine == "numpy":
        return ReferenceRunner(program, state, sizes)
    if settings.engine == "jax":
        try:
            from netkiln.engines.xla.runner import XlaRunner
        except ModuleNotFoundError as error:
            raise UsageError(
                f'The engine "jax" needs the module {error.name}: pip install "netkiln[jax]".'
            ) from None
        return XlaRunner(program, state, sizes, settings)
    return NativeRunner(program, state, sizes, settings)


def is_on_device() -> bool:
    """Whether the settings in force make each runner a `DeviceRunner`."""
    return current().engine == "jax"
