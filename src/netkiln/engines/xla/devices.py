"""Choosing a device, and keeping the values of cells on it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax
import numpy as np

from netkiln.engines.base import RESIDENCE, Cell
from netkiln.errors import UsageError
from netkiln.ir.graph import Array
from netkiln.support.limits import require_memory

Device: TypeAlias = Any

_PROCESS = os.getpid()
_SMALLER = "Use a smaller batch."


@functools.cache
def find_device(name: str) -> Device:
    try:
        return jax.local_devices(backend=None if name == "auto" else name)[0]
    except RuntimeError as error:
        raise UsageError(
            f"JAX cannot give the device {name!r}: {str(error).rstrip('.')}. A GPU needs its "
            'driver and a JAX built for it, such as pip install "jax[cuda13]". To do without, set '
            'device="cpu".'
        ) from None


def describe(device: Device) -> str:
    return "CPU backend" if device.platform == "cpu" else str(device.device_kind)


@contextmanager
def using(device: Device) -> Iterator[None]:
    """Where JAX may be called, with 64-bit types, whatever the user's own JAX code has set.

    JAX's checks for NaN would raise after the state was donated, and a trace would get into cells.
    """
    if os.getpid() != _PROCESS:
        raise UsageError(
            'The engine "jax" cannot be used in a fork of a process that has used it, where JAX '
            'would hang. Start processes with multiprocessing.get_context("spawn").'
        )
    try:
        with (
            jax.enable_x64(True),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
            jax.transfer_guard("allow"),
            jax.core.eval_context(),
        ):
            yield
    except jax.errors.JaxRuntimeError as error:
        if not any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")):
            raise
        raise UsageError(
            f"The {describe(device)} is out of memory. {_SMALLER} XLA says: {error}"
        ) from None


def check_room(device: Device, size: int) -> None:
    """Refuse a call before it starts. The CPU backend would use up the state, and then hang."""
    if device.platform == "cpu":
        require_memory(size, "This call", _SMALLER)
    elif size > (room := (device.memory_stats() or {}).get("bytes_limit", size)):
        raise UsageError(
            f"This call takes {size / 2**30:,.2f} GiB, but the {describe(device)} has only "
            f"{room / 2**30:,.2f} GiB. {_SMALLER}"
        )


class Resident:
    """The replica of a cell. A call that writes it uses up `array`, and puts the next one here."""

    def __init__(self, array: jax.Array, device: Device, is_newer: bool = False) -> None:
        self.array, self.device, self.is_newer = array, device, is_newer

    def fetch(self) -> Array:
        with RESIDENCE, using(self.device):
            return np.array(self.array)

    def copy(self) -> Resident:
        with RESIDENCE, using(self.device):
            return Resident(jax.device_put(self.array, self.device, may_alias=False), self.device)


def resident(cell: Cell, device: Device) -> Resident:
    """The cell's replica on this device, which is sent there if need be. Hold `RESIDENCE`."""
    replica = cell.replica
    if not isinstance(replica, Resident) or replica.device is not device:
        replica = Resident(jax.device_put(cell.read(), device), device)
        cell.settle(replica)
    return replica
