"""The workers of one run: how they meet and what they send. Only this module knows of Gloo."""

from __future__ import annotations

import functools
import itertools
import json
import os
import socket
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import numpy as np
import safetensors.numpy

from netkiln.checkpoint.variables import prefixed, under
from netkiln.engines.base import aligned_empty
from netkiln.errors import (
    DataError,
    Diverged,
    Error,
    FileError,
    FormatError,
    ShapeError,
    UsageError,
    WorkerError,
)
from netkiln.ir.graph import Array
from netkiln.training.parallel.shared_memory import SharedSum, shared_sum

_KINDS = Diverged, DataError, ShapeError, UsageError, FormatError, FileError


class Message(NamedTuple):
    """A value that JSON can hold, and arrays by name. Reading one runs no code."""

    value: Any = None
    arrays: Mapping[str, Array] = {}

    def packed(self) -> bytes:
        arrays = {name: np.asarray(x, order="C") for name, x in self.arrays.items()}
        text = np.frombuffer(json.dumps(self.value).encode(), "uint8")
        return safetensors.numpy.save({"value": text} | prefixed("arrays/", arrays))

    def checksum(self) -> int:
        found = zlib.crc32(json.dumps(self.value).encode())
        for array in self.arrays.values():
            found = zlib.crc32(np.ascontiguousarray(array).data, found)
        return found

    @staticmethod
    def unpacked(data: bytes) -> Message:
        parts = safetensors.numpy.load(data)
        return Message(json.loads(parts["value"].tobytes()), under("arrays/", parts))


def describe_failure(error: BaseException, rank: int, size: int) -> str:
    kind = next((x.__name__ for x in _KINDS if isinstance(error, x)), None)
    cause = str(error) if isinstance(error, Error) else repr(error)
    return json.dumps([kind, f"Worker {rank} of {size} failed: {cause}"])


def described_failure(description: str | bytes) -> Error:
    """It keeps its kind, so that every worker undoes the same work and catches the same error."""
    kind, message = json.loads(description)
    return next((x for x in _KINDS if x.__name__ == kind), WorkerError)(message)


_FAILURE = "failure"


def torch_distributed() -> Any:
    try:
        from torch import distributed
    except ImportError:
        raise UsageError("Training in several processes needs PyTorch: pip install torch") from None
    return distributed


def _tensor(array: Array) -> Any:
    import torch

    return torch.from_numpy(array)


class Lost(WorkerError):
    """A worker died, hangs or never came. Unlike other failures, it may not happen again."""


class RepeatedSum(NamedTuple):
    """Each worker fills `own`, and all call `add`. Then `total`, which may be `own`, is to read."""

    own: Array
    total: Array
    add: Callable[[], None]


class Group:
    """All workers call the same methods in the same order, inside `with group:`.

    One that leaves the block by an error posts it in the store and hangs up. That ends the others'
    next call at once, with the same error. `host` is this worker's address, if that is known.
    """

    may_share_memory = True

    def __init__(
        self, store: Any, rank: int, size: int, timeout: float, host: str | None = None
    ) -> None:
        self.rank, self.size, self.is_first = rank, size, rank == 0
        self._store, self._timeout, self.is_broken = store, timeout, False
        """Whether it was another worker that ended the run."""
        self._shared: WeakSet[SharedSum] = WeakSet()
        if missing := self._roll_call("here"):
            raise Lost(
                f"Worker {', '.join(map(str, missing))} of {size} did not arrive within "
                f"{timeout:g} seconds. Every worker must call fit, or this one must pass "
                "parallel=False."
            )
        with ThreadPoolExecutor(1) as thread:
            self._gloo: Any = self._guarded(thread.submit(self._connect, host).result)

    def sum(self, buffer: Array) -> None:
        """Replace a flat array by the sum of all workers' arrays. All get the same bits."""
        self._guarded(lambda: self._gloo.allreduce([_tensor(buffer)]).wait())

    def repeated_sum(self, length: int, dtype: str) -> RepeatedSum:
        """A `sum` for every step. It goes through memory if all workers are on one host."""
        buffer = aligned_empty((length,), dtype, zeroed=True)
        place = self.values, self.rank, self.size, buffer, self._timeout
        if self.may_share_memory and (shared := self._guarded(lambda: shared_sum(*place))):
            self._shared.add(shared)
            return RepeatedSum(shared.own, shared.total, lambda: self._guarded(shared.add))
        return RepeatedSum(buffer, buffer, lambda: self.sum(buffer))

    def gather(self, message: Message) -> list[Message]:
        """The message of each worker."""
        data = np.frombuffer(message.packed(), "uint8")
        lengths = self._lengths(len(data))
        own, every = np.zeros(max(lengths), "uint8"), np.empty((self.size, max(lengths)), "uint8")
        own[: len(data)] = data
        parts = list(map(_tensor, every))
        self._guarded(lambda: self._gloo.allgather([parts], [_tensor(own)]).wait())
        return [Message.unpacked(row[:length].tobytes()) for row, length in zip(every, lengths)]

    def values(self, value: Any) -> list[Any]:
        return [message.value for message in self.gather(Message(value))]

    def arrays(self, own: Array) -> list[Array]:
        return [message.arrays["own"] for message in self.gather(Message(arrays={"own": own}))]

    def from_first(self, make: Callable[[], Message]) -> Message:
        """The message that the first worker makes."""
        data = np.frombuffer(bytearray(make().packed() if self.is_first else b""), "uint8")
        length = self._lengths(len(data))[0]
        data = data if self.is_first else np.empty(length, "uint8")
        self._guarded(lambda: self._gloo.broadcast([_tensor(data)]).wait())
        return Message.unpacked(data.tobytes())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        is_told = error is not None and not isinstance(error, Lost)
        was_broken = self.is_broken
        with suppress(RuntimeError):  # the store may be gone with the worker that held it
            if error is not None and not was_broken:
                self._store.compare_set(_FAILURE, "", describe_failure(error, self.rank, self.size))
        self._gloo = None
        for shared in self._shared:
            shared.close()
        with suppress(RuntimeError, Error):
            if is_told:  # the first worker may hold the store, so it stays until all have read it
                self._roll_call("told", waits=self.is_first and isinstance(error, Exception))
        self.is_broken = was_broken  # the first worker may close the store during that call

    def _lengths(self, own: int) -> list[int]:
        lengths = np.zeros(self.size, "int64")
        lengths[self.rank] = own
        self.sum(lengths)
        return [int(length) for length in lengths]

    def _roll_call(self, word: str, *, waits: bool = True) -> list[int]:
        """The workers that have not said the word in time."""
        keys = [f"{word}/{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + self._timeout * waits

        def call() -> list[int]:
            self._store.set(keys[self.rank], "")
            while not self._store.check(keys):
                if time.monotonic() >= deadline:
                    return [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                time.sleep(0.02)
            return []

        missing: list[int] = self._guarded(call)
        return missing

    def _connect(self, host: str | None) -> Any:
        """Gloo's threads inherit the scheduling policy of the thread that this runs on.

        Under the usual one its polling thread, once woken, displaces the thread whose lock it
        needs, and spins for a whole time slice. On busy cores that makes a sum ten times as slow.
        """
        with suppress(AttributeError, OSError):  # only Linux has this policy
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        gloo, timeout = torch_distributed().ProcessGroupGloo, timedelta(seconds=self._timeout)
        if not host or "GLOO_SOCKET_IFNAME" in os.environ:
            return gloo(self._store, self.rank, self.size, timeout)
        options = gloo._Options()  # noqa: SLF001
        devices = [gloo.create_device(hostname=host)]
        options._devices, options._timeout = devices, timeout  # noqa: SLF001
        return gloo(self._store, self.rank, self.size, options)

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (RuntimeError, OSError) as error:
            self.is_broken, cause = True, str(error).partition("\n")[0]
        raise self._posted_failure() or Lost(
            f"Worker {self.rank} of {self.size} lost another, which died or did not answer within "
            f"{self._timeout:g} seconds. The connection says: {cause}"
        )

    def _posted_failure(self) -> Error | None:
        with suppress(RuntimeError):
            if self._store.check([_FAILURE]):
                return described_failure(self._store.get(_FAILURE))
        return None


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
    if sys.platform == "win32":
        options["use_libuv"] = False  # PyTorch asks for it there too, but is built without
    return torch_distributed().TCPStore(
        host, port, timeout=waiting, wait_for_workers=False, **options
    )
