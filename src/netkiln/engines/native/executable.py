"""A program compiled for one target and one bucket of sizes, with its workspaces."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from netkiln.engines.base import aligned_empty
from netkiln.engines.native.interface import SMALLER, array_constants
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.runtime.cache import Entry, cached
from netkiln.engines.native.target import Target
from netkiln.ir.graph import Array, Program
from netkiln.ir.sizes import Range
from netkiln.ir.text import program_text
from netkiln.ir.validity import size_conditions
from netkiln.support import limits

LARGEST_EXACT_SIZE = 4

_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)
_PLACE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_made: WeakKeyDictionary[Program, dict[str, Executable]] = WeakKeyDictionary()


def size_range(size: int) -> Range:
    """Sizes share code up to the next power of two. The smallest each need their own tiles."""
    top = 1 << (size - 1).bit_length()
    return (size, size) if size <= LARGEST_EXACT_SIZE else (top // 2 + 1, top)


def bucket_of(sizes: Mapping[str, int]) -> dict[str, Range]:
    return {name: size_range(size) for name, size in sorted(sizes.items())}


def executable_for(program: Program, target: Target, sizes: Mapping[str, int]) -> Executable:
    bucket = bucket_of(sizes)

    def make() -> Entry:
        from netkiln.engines.native.compiler import compile_program

        return compile_program(program, target, bucket)

    with jit.LOCK:
        known, key = _made.setdefault(program, {}), f"{target} {bucket}"
        if key not in known:
            known[key] = Executable(
                program, target, cached(f"{key}\n{program_text(program)}", make)
            )
        return known[key]


class Executable:
    def __init__(self, program: Program, target: Target, entry: Entry) -> None:
        self.library = jit.Library(entry.code, target)
        self.run = _RUN(self.library.address("run"))
        self.place = _PLACE(self.library.address("place"))
        self.buffers: int = entry.facts["buffers"]
        self.is_shared: bool = entry.facts["is_shared"]
        self.constants = [op.value.copy() for op in array_constants(program.roots)]
        self.conditions = size_conditions(program.roots)
        self.idle: list[Array] = []
        """Each running call holds one."""

    def take_workspace(self, size: int) -> Array:
        try:
            workspace = self.idle.pop()
            if len(workspace) >= size:
                return workspace
            del workspace  # before a larger one is made
        except IndexError:
            pass
        with limits.room_for(size, "The workspace of this call", SMALLER):
            return aligned_empty((size,), "uint8")
