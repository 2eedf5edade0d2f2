"""Sums through memory that all workers map, which they can if they run on one Linux host."""

from __future__ import annotations

import mmap
import os
import secrets
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from netkiln.ir.graph import Array

SPIN_SECONDS = 2e-3
"""How long a worker keeps its core while it waits. A core that has slept is slow to wake."""


class SharedSum:
    """Each worker fills its `own` row. In `add`, it sums one stretch of all rows into `total`.

    The workers wait for each other on sockets, with the first as the hub. Unlike flags in the
    memory, those order its reads and writes on every CPU, and close when a worker dies.
    """

    def __init__(self, rows: Array, rank: int, links: list[socket.socket]) -> None:
        *parts, self.total = rows
        self.own, self._is_hub, self._links = parts[rank], rank == 0, links
        *self._terms, self._stretch = np.array_split(rows, len(parts), axis=1)[rank]
        self.close = weakref.finalize(self, _close, links)

    def add(self) -> None:
        first, second, *others = self._terms
        self._meet()
        with np.errstate(all="ignore"):  # the update says what is not finite
            np.add(first, second, out=self._stretch)
            for term in others:
                self._stretch += term
        self._meet()

    def _meet(self) -> None:
        for action in (_hear, _tell) if self._is_hub else (_tell, _hear):
            for link in self._links:
                action(link)


def _close(links: list[socket.socket]) -> None:
    for link in links:
        link.close()


def _tell(link: socket.socket) -> None:
    link.send(b".", socket.MSG_NOSIGNAL)


def _hear(link: socket.socket) -> None:
    poller, deadline = select.poll(), time.perf_counter() + SPIN_SECONDS
    poller.register(link, select.POLLIN)
    while not poller.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()
    if not link.recv(1):
        raise ConnectionError("The connection was closed.")


def shared_sum(
    gather: Callable[[Any], list[Any]], rank: int, size: int, like: Array, timeout: float
) -> SharedSum | None:
    """A sum of flat arrays `like` this one, or None on all workers unless all can share memory.

    `gather` gives each worker's value. Neither the memory nor the socket that hands it out is a
    file, so a killed worker leaves nothing behind, and the size of /dev/shm does not matter.
    """
    with ExitStack() as setup, ExitStack() as lasting:
        name, links = None, []
        if rank == 0 and size > 1 and hasattr(os, "memfd_create"):
            with suppress(OSError):
                setup.callback(os.close, memory := os.memfd_create("netkiln"))
                os.ftruncate(memory, (size + 1) * like.nbytes)
                hub = setup.enter_context(socket.socket(socket.AF_UNIX))
                hub.bind(address := f"\0netkiln-{secrets.token_hex(16)}")
                hub.listen(size)
                hub.settimeout(timeout)
                name = address
        name = gather(name)[0]
        if name and rank and hasattr(os, "memfd_create"):
            with suppress(OSError):  # no other host has a socket of that name
                link = lasting.enter_context(socket.socket(socket.AF_UNIX))
                link.settimeout(timeout)
                link.connect(name)
                links += [link] * _is_same_user(link)
        if not name or not all(gather(rank == 0 or bool(links))):
            return None
        if rank:
            _, descriptors, *_ = socket.recv_fds(links[0], 1, 1)
            if not descriptors:
                raise ConnectionError("The connection was closed.")
            setup.callback(os.close, memory := descriptors[0])
        while rank == 0 and len(links) < size - 1:
            if _is_same_user(link := lasting.enter_context(hub.accept()[0])):
                link.settimeout(timeout)
                socket.send_fds(link, [b"."], [memory])
                links.append(link)
        rows = np.frombuffer(mmap.mmap(memory, 0), like.dtype).reshape(size + 1, -1)
        lasting.pop_all()
        return SharedSum(rows, rank, links)


def _is_same_user(link: socket.socket) -> bool:
    """Anyone on the host can reach such a socket, and gradients tell of the data."""
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
