"""LLVM IR to object code, and object code to callable addresses."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm

from netkiln.engines.native.target import Target
from netkiln.support import forks

LOCK = forks.held_across_forks(threading.RLock())
"""Held while planning, and for every call of LLVM."""

EXIT_SECONDS = 2

_working, _exiting = threading.Condition(), threading.Event()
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
    with LOCK, _working:
        if _exiting.is_set() and threading.current_thread().daemon:
            _working.wait(EXIT_SECONDS)  # and no longer, since an exit handler may wait for it
        yield


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    _initialise()
    backend = llvm.Target.from_triple(target.triple)
    return backend.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def compile_object(text: str, target: Target) -> bytes:
    return bytes(_emit(text, target, llvm.TargetMachine.emit_object))


def assembly(text: str, target: Target) -> str:
    return str(_emit(text, target, llvm.TargetMachine.emit_assembly))


def _emit(text: str, target: Target, emit: Callable[[Any, Any], Any]) -> Any:
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with (
        _using_llvm(),
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.verify()  # bad IR would abort the process
        with _machine(target) as machine:
            module.triple, module.data_layout = target.triple, str(machine.target_data)
            return emit(machine, module)


class Library:
    """Loaded object code. It is unloaded when this object goes."""

    def __init__(self, code: bytes, target: Target) -> None:
        with _using_llvm():
            _unload()
            self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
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
