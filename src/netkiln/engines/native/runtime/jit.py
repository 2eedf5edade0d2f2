"""LLVM IR to object code, and object code to callable addresses."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import llvmlite.binding as llvm

from netkiln.engines.native.target import Target
from netkiln.support import forks

LOCK = forks.held_across_forks(threading.RLock())
"""Held while planning, and for every call of LLVM."""

EXIT_SECONDS = 2
SEPARATOR = b"\0the next object file\0"

_working, _exiting = threading.Condition(), threading.Event()
_helper = threading.local()
"""Has `is_one` on the threads that compile for the holder of `LOCK`."""
_unused: list[Any] = []
"""Engines whose library has gone, and that wait for a moment when `LOCK` is free."""


@atexit.register
def _let_llvm_finish() -> None:
    """The end of the process destroys LLVM's tables, under any daemon thread that is using them."""
    _exiting.set()
    with _working:
        pass


@contextlib.contextmanager
def _using_llvm() -> Iterator[None]:
    if hasattr(_helper, "is_one"):
        yield
        return
    with LOCK, _working:
        if _exiting.is_set() and threading.current_thread().daemon:
            _working.wait(EXIT_SECONDS)  # and no longer, since an exit handler may wait for it
        yield


class _ExceptForHelpers:
    """llvmlite's one lock, which our helpers pass: each has a context and a machine of its own."""

    def __init__(self, lock: Any) -> None:
        self.lock = lock

    def __enter__(self) -> None:
        if not hasattr(_helper, "is_one"):
            self.lock.__enter__()

    def __exit__(self, *error: object) -> None:
        if not hasattr(_helper, "is_one"):
            self.lock.__exit__(*error)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with contextlib.suppress(AttributeError):  # with another llvmlite, helpers just take turns
        emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory
        emit._lock = _ExceptForHelpers(emit._lock)  # noqa: SLF001


def _machine(target: Target, for_linker: bool = False) -> Any:
    _initialise()
    backend = llvm.Target.from_triple(target.triple)
    options = {"reloc": "pic", "codemodel": "small"} if for_linker else {"jit": True}
    return backend.create_target_machine(target.cpu, target.features, opt=2, **options)


def compile_object(text: str, target: Target) -> bytes:
    return bytes(_emit(text, target, llvm.TargetMachine.emit_object))


def compile_for_linker(text: str, target: Target) -> bytes:
    """Position-independent code in the format of the target's system: ELF, Mach-O or COFF."""
    return bytes(_emit(text, target, llvm.TargetMachine.emit_object, for_linker=True))


def compile_parts(
    write: Callable[[Callable[[str], None] | None], str], target: Target, threads: int
) -> bytes:
    """Modules that link to each other, compiled on threads while `write` goes on.

    It gives each but the last to the function that it gets, and returns the last.
    """
    if target.is_arm and "windows" in target.triple:
        # There code reaches only 4 GiB, and modules may be loaded further apart.
        return compile_object(write(None), target)
    parts: list[Future[bytes] | bytes] = []

    def start(text: str) -> None:
        with contextlib.suppress(RuntimeError):  # no thread starts once the interpreter is ending
            if threads > 1:
                return parts.append(helpers.submit(compile_object, text, target))
        return parts.append(compile_object(text, target))

    with _using_llvm():
        _initialise()
        helpers = ThreadPoolExecutor(threads, "netkiln-llvm", setattr, (_helper, "is_one", True))
        try:
            last = write(start)
            if not parts:
                return compile_object(last, target)
            start(last)
            return SEPARATOR.join(x.result() if isinstance(x, Future) else x for x in parts)
        finally:
            helpers.shutdown(cancel_futures=True)


def assembly(text: str, target: Target) -> str:
    return str(_emit(text, target, llvm.TargetMachine.emit_assembly))


def _emit(
    text: str, target: Target, emit: Callable[[Any, Any], Any], for_linker: bool = False
) -> Any:
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with (
        _using_llvm(),
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.verify()  # bad IR would abort the process
        with _machine(target, for_linker) as machine:
            module.triple, module.data_layout = target.triple, str(machine.target_data)
            return emit(machine, module)


class Library:
    """Loaded object code. It is unloaded when this object goes."""

    def __init__(self, code: bytes, target: Target) -> None:
        with _using_llvm():
            _unload()
            self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
            for part in code.split(SEPARATOR):
                self.engine.add_object_file(llvm.ObjectFileRef.from_data(part))
            self.engine.finalize_object()
        # At exit it stays, since daemon threads may still be in it.
        weakref.finalize(self, _unload, self.engine).atexit = False

    def address(self, name: str) -> int:
        with LOCK:
            return int(self.engine.get_function_address(name))


def _unload(*engines: Any) -> None:
    """The garbage collector calls this on any thread, which must not wait for a compilation."""
    _unused.extend(engines)
    if LOCK.acquire(blocking=False):
        try:
            while _unused:
                _unused.pop().close()
        finally:
            LOCK.release()
