"""A native loop that runs a program on one batch after another of some arrays, without the GIL."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from netkiln.engines.native.runtime import jit
from netkiln.engines.native.runtime.cache import CachedCode, cached
from netkiln.engines.native.target import resolve
from netkiln.ir.graph import Array

# `arrays` has `width` addresses, and then the bytes by which each moves on after a call of `run`.
# If call i fails, the result is its status * count + i.
_SWEEP = """
define i64 @sweep(ptr %run, ptr %arrays, i64 %width, i64 %count, ptr %bindings, ptr %workspace,
                  ptr %pool) {
entry:
  br label %call
call:
  %i = phi i64 [0, %entry], [%i.next, %moved]
  %status = call i64 %run(ptr %arrays, ptr %bindings, ptr %workspace, ptr %pool, ptr null)
  %is.good = icmp eq i64 %status, 0
  br i1 %is.good, label %move, label %failed
move:
  %k = phi i64 [0, %call], [%k.next, %move]
  %address.at = getelementptr i64, ptr %arrays, i64 %k
  %stride.at = getelementptr i64, ptr %address.at, i64 %width
  %address = load i64, ptr %address.at
  %stride = load i64, ptr %stride.at
  %address.next = add i64 %address, %stride
  store i64 %address.next, ptr %address.at
  %k.next = add i64 %k, 1
  %more.arrays = icmp ult i64 %k.next, %width
  br i1 %more.arrays, label %move, label %moved
moved:
  %i.next = add i64 %i, 1
  %more.calls = icmp ult i64 %i.next, %count
  br i1 %more.calls, label %call, label %done
failed:
  %scaled = mul i64 %status, %count
  %code = add i64 %scaled, %i
  ret i64 %code
done:
  ret i64 0
}
"""

_POINTER, _WORD = ctypes.c_void_p, ctypes.c_int64
_TYPE = ctypes.CFUNCTYPE(_WORD, _POINTER, _POINTER, _WORD, _WORD, _POINTER, _POINTER, _POINTER)


@functools.cache
def _library() -> jit.Library:
    target = resolve("host")
    entry = cached(f"sweep {target}", lambda: CachedCode(jit.compile_object(_SWEEP, target), {}))
    return jit.Library(entry.code, target)


@functools.cache
def sweep_function() -> Callable[..., int]:
    with jit.LOCK:  # of two libraries, the cache would keep only one alive
        return _TYPE(_library().address("sweep"))


class Sweep:
    """Calls of the code at an address on the `count` equal parts of each array, from `first` on."""

    def __init__(
        self,
        code: int,
        arrays: Sequence[Array],
        results: Sequence[Array],
        count: int,
        first: int = 0,
    ) -> None:
        self._code, self._arrays, self._results = code, arrays, results
        self._count, self._first = count, first

    def __len__(self) -> int:
        return self._count - self._first

    def __getitem__(self, rest: slice) -> Sweep:
        return Sweep(self._code, self._arrays, self._results, self._count, self._first + rest.start)

    def run(self, frame: tuple[Any, ...]) -> int:
        """It takes and gives what a program's `run_tuple` does."""
        strides = [x.nbytes // self._count for x in self._arrays] + [0] * len(self._results)
        arrays = zip((*self._arrays, *self._results), strides)
        words = [x.ctypes.data + self._first * stride for x, stride in arrays] + strides
        table = (ctypes.c_uint64 * len(words))(*words)
        memories = [x if x is None else x.ctypes.data for x in frame[1:4]]
        return sweep_function()(self._code, table, len(strides), len(self), *memories)
