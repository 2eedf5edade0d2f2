"""LLVM IR to object code, and object code to callable addresses."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

import llvmlite.binding as llvm

from netkiln.engines.native.target import Target

LOCK = threading.RLock()
"""Held while planning and compiling, and across a fork, so that a child finds LLVM at rest."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    _initialise()
    backend = llvm.Target.from_triple(target.triple)
    return backend.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def compile_object(text: str, target: Target) -> bytes:
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with LOCK, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()  # bad IR would abort the process
        with _machine(target) as machine:
            module.triple, module.data_layout = target.triple, str(machine.target_data)
            return bytes(machine.emit_object(module))


class Library:
    """Loaded object code. It is unloaded when this object goes."""

    def __init__(self, code: bytes, target: Target) -> None:
        with LOCK:
            self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self.engine.finalize_object()

    def address(self, name: str) -> int:
        with LOCK:
            return int(self.engine.get_function_address(name))
