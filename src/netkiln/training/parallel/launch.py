"""How workers find each other: at a store that the first of them, or their launcher, holds."""

from __future__ import annotations

import functools
import itertools
import os
import socket
from datetime import timedelta
from typing import Any

from netkiln.errors import UsageError
from netkiln.training.parallel.group import Group, Lost, torch_distributed

_runs = itertools.count()


def open_store(host: str, timeout: float) -> Any:
    """A store that listens at this address alone, on a free `port`."""
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family)
    port = listener.getsockname()[1]
    return _store(host, port, timeout, is_master=True, master_listen_fd=listener.detach())


def reach_store(host: str, port: int, timeout: float) -> Any:
    try:
        store = _store(host, port, timeout / 2)  # PyTorch tries twice
    except RuntimeError:
        raise Lost(
            f"Worker 0 did not arrive at {host}:{port} within {timeout:g} seconds. It must be "
            "running, and this machine must be able to reach that port."
        ) from None
    store.set_timeout(timedelta(seconds=timeout))
    return store


def launched_group(timeout: float) -> Group:
    """The group that the variables of torchrun describe. Each call makes a new one."""
    try:
        rank, size, port = (int(os.environ[x]) for x in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        host = os.environ["MASTER_ADDR"]
    except (KeyError, ValueError) as error:
        raise UsageError(
            "With WORLD_SIZE set, fit needs it, RANK and MASTER_PORT as numbers, and MASTER_ADDR, "
            f"but met {error!r}. Start the program with torchrun, or pass parallel=False."
        ) from None
    if not 0 <= rank < size:
        raise UsageError(f"RANK must be from 0 to below WORLD_SIZE, {size}, but is {rank}.")
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        store = _lasting_store(host, port)
    else:
        store = reach_store(host, port, timeout)
    prefix = f"netkiln/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}"
    own = host if host in ("localhost", "127.0.0.1", "::1") else None
    return Group(torch_distributed().PrefixStore(prefix, store), rank, size, timeout, own)


@functools.cache
def _lasting_store(host: str, port: int) -> Any:
    """It outlives a run, since another worker may come to the next one first."""
    try:
        return _store(host, port, 300, is_master=True, multi_tenant=True)
    except RuntimeError as error:
        raise UsageError(f"Worker 0 cannot listen on MASTER_PORT {port}: {error}") from None


def _store(host: str, port: int, timeout: float, **options: Any) -> Any:
    waiting = timedelta(seconds=timeout)
    return torch_distributed().TCPStore(
        host, port, timeout=waiting, wait_for_workers=False, **options
    )
