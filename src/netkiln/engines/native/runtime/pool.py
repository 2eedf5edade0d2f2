"""The thread pool. Its workers spin in native code while there is work, and sleep in Python.

The caller runs the program, and hands out one kernel at a time as a job of equal pieces. Each
thread has a share of them, so that it meets the same data in kernel after kernel, and steals from
the others' shares when its own is done. A job ends when its pieces are done, not when all threads
have come, so a sleeping or descheduled worker holds nobody up.

A claim is an atomic decrement of a share's count. Only after a claim that found a piece does a
thread read the job, which cannot change until that piece is reported done. Dealing releases
what a claim acquires, and reporting what the caller's wait does: on Arm nothing else orders memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading

from netkiln.engines.base import aligned_empty
from netkiln.engines.native import tuning
from netkiln.engines.native.codegen.support import mode_functions
from netkiln.engines.native.interface import LAUNCH, ONE_PIECE_A_THREAD, SCRATCH_BYTES, THREADS
from netkiln.engines.native.runtime import jit
from netkiln.engines.native.runtime.cache import CachedCode, cached
from netkiln.engines.native.target import Target, resolve
from netkiln.support import forks

# The pool's memory, in 64-bit words. Words that threads contend for lie 128 bytes apart.
YIELD, JOB, DONE, BUSY, SHARES, SHARE_WORDS = 2, 16, 32, 48, 64, 16

_POOL = f"""
%Job = type {{ ptr, ptr, i64, i64 }} ; kernel, arguments, units, pieces

define internal void @relax(ptr %pool, i64 %rounds) {{
  %long = icmp sgt i64 %rounds, {tuning.PAUSES_BEFORE_YIELDING}
  br i1 %long, label %yield, label %pause
yield:
  %slot = getelementptr i64, ptr %pool, i64 {YIELD}
  %function = load ptr, ptr %slot
  call void %function()
  ret void
pause:
  call void @PAUSE
  ret void
}}

; Run pieces, from this thread's share onwards, until none is left.
define internal void @drain(ptr %pool, i64 %me, ptr %scratch) {{
entry:
  %threads.at = getelementptr i64, ptr %pool, i64 {THREADS}
  %threads = load i64, ptr %threads.at
  %job.at = getelementptr i64, ptr %pool, i64 {JOB}
  store i64 -1, ptr %scratch
  br label %look
look:
  %turn = phi i64 [0, %entry], [%turn, %run], [%next.turn, %move.on]
  %done = phi i64 [0, %entry], [%more.done, %run], [%done, %move.on]
  %unwrapped = add i64 %me, %turn
  %share = urem i64 %unwrapped, %threads
  %left.at = getelementptr [{SHARE_WORDS} x i64], ptr %pool, i64 %share, i64 {SHARES}
  %seen = load atomic i64, ptr %left.at monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %claim, label %move.on
claim:
  call void @llvm.prefetch(ptr %job.at, i32 0, i32 3, i32 1)
  %left = atomicrmw sub ptr %left.at, i64 1 acquire
  %got = icmp sgt i64 %left, 0
  br i1 %got, label %run, label %move.on
run:
  %job = load %Job, ptr %job.at
  %kernel = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %units = extractvalue %Job %job, 2
  %pieces = extractvalue %Job %job, 3
  %next.share = add i64 %share, 1
  %share.end = call i64 @part(i64 %next.share, i64 %threads, i64 %pieces)
  %piece = sub i64 %share.end, %left
  %next.piece = add i64 %piece, 1
  %begin = call i64 @part(i64 %piece, i64 %pieces, i64 %units)
  %end = call i64 @part(i64 %next.piece, i64 %pieces, i64 %units)
  ; FETCH
  call void %kernel(ptr %arguments, i64 %begin, i64 %end, ptr %scratch)
  %more.done = add i64 %done, 1
  br label %look
move.on:
  %next.turn = add i64 %turn, 1
  %again = icmp slt i64 %next.turn, %threads
  br i1 %again, label %look, label %report
report:
  %done.at = getelementptr i64, ptr %pool, i64 {DONE}
  atomicrmw add ptr %done.at, i64 %done release
  ret void
}}

; Where part `index` of `parts` starts in `whole`. Rounding up leaves the caller's share not empty.
define internal i64 @part(i64 %index, i64 %parts, i64 %whole) {{
  %scaled = mul i64 %index, %whole
  %raised = add i64 %scaled, %parts
  %ceiling = sub i64 %raised, 1
  %start = udiv i64 %ceiling, %parts
  ret i64 %start
}}

define void @launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %units, i64 %wanted,
                    ptr %scratch) {{
entry:
  %threads.at = getelementptr i64, ptr %pool, i64 {THREADS}
  %threads = load i64, ptr %threads.at
  %one.each = icmp eq i64 %wanted, {ONE_PIECE_A_THREAD}
  %most = select i1 %one.each, i64 %threads, i64 %wanted
  %pieces = call i64 @llvm.smin(i64 %units, i64 %most)
  %job.0 = insertvalue %Job poison, ptr %kernel, 0
  %job.1 = insertvalue %Job %job.0, ptr %arguments, 1
  %job.2 = insertvalue %Job %job.1, i64 %units, 2
  %job = insertvalue %Job %job.2, i64 %pieces, 3
  %job.at = getelementptr i64, ptr %pool, i64 {JOB}
  store %Job %job, ptr %job.at
  %done.at = getelementptr i64, ptr %pool, i64 {DONE}
  store atomic i64 0, ptr %done.at monotonic, align 8
  br label %deal
deal:
  %share = phi i64 [0, %entry], [%next.share, %deal]
  %first = phi i64 [0, %entry], [%end, %deal]
  %next.share = add i64 %share, 1
  %end = call i64 @part(i64 %next.share, i64 %threads, i64 %pieces)
  %count = sub i64 %end, %first
  %left.at = getelementptr [{SHARE_WORDS} x i64], ptr %pool, i64 %share, i64 {SHARES}
  store atomic i64 %count, ptr %left.at release, align 8
  %more = icmp slt i64 %next.share, %threads
  br i1 %more, label %deal, label %help
help:
  call void @drain(ptr %pool, i64 0, ptr %scratch)
  br label %wait
wait:
  %rounds = phi i64 [0, %help], [%more.rounds, %linger]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %finished = icmp eq i64 %done, %pieces
  br i1 %finished, label %leave, label %linger
linger:
  call void @relax(ptr %pool, i64 %rounds)
  %more.rounds = add i64 %rounds, 1
  br label %wait
leave:
  ret void
}}

; Serve jobs, and return once the pool has been idle for a while.
define void @work(ptr %pool, i64 %me, ptr %scratch) {{
entry:
  %mode = call i64 @flush_denormals()
  %left.at = getelementptr [{SHARE_WORDS} x i64], ptr %pool, i64 %me, i64 {SHARES}
  %busy.at = getelementptr i64, ptr %pool, i64 {BUSY}
  br label %poll
poll:
  %rounds = phi i64 [0, %entry], [0, %serve], [%more.rounds, %idle],
                    [{tuning.PAUSES_BEFORE_YIELDING}, %tired]
  %left = load atomic i64, ptr %left.at monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %serve, label %idle
serve:
  call void @drain(ptr %pool, i64 %me, ptr %scratch)
  br label %poll
idle:
  call void @relax(ptr %pool, i64 %rounds)
  %more.rounds = add i64 %rounds, 1
  %patient = icmp slt i64 %rounds, {tuning.IDLE_ROUNDS_BEFORE_SLEEP}
  br i1 %patient, label %poll, label %tired
tired:
  %busy = load atomic i64, ptr %busy.at monotonic, align 8
  %needed = icmp ne i64 %busy, 0
  br i1 %needed, label %poll, label %leave
leave:
  call void @restore_mode(i64 %mode)
  ret void
}}
"""


def generate_pool(target: Target) -> str:
    if not target.is_arm:
        return mode_functions(target) + _POOL.replace("@PAUSE", "@llvm.x86.sse2.pause()")
    # Only after this barrier must an Arm core see code that another has loaded. It also takes about
    # as long as an x86's pause, whereas Arm's own hint for that takes no time.
    barrier = "@llvm.aarch64.isb(i32 15)"
    text = _POOL.replace("@PAUSE", barrier).replace("; FETCH", f"call void {barrier}")
    return mode_functions(target) + text


_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_pools: dict[int, ThreadPool] = {}
forks.in_each_child(_pools.clear)  # a child has none of its parent's threads


def pool_of(threads: int) -> ThreadPool:
    if threads not in _pools:
        with jit.LOCK:
            _pools[threads] = _pools.get(threads) or ThreadPool(threads)
    return _pools[threads]


@functools.cache
def _library() -> jit.Library:
    target = resolve("host")
    text = generate_pool(target)
    entry = cached(f"pool {target}", lambda: CachedCode(jit.compile_object(text, target), {}))
    return jit.Library(entry.code, target)


@functools.cache
def yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class ThreadPool:
    """Serves one call at a time: hold `lock`, and run between `wake` and `rest`."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        words = aligned_empty((SHARES + threads * SHARE_WORDS,), "int64")
        words[:] = 0
        words[LAUNCH] = _library().address("launch")
        words[THREADS], words[YIELD] = threads, yield_address()
        self.memory, self.words = words, words.data
        self.work = _WORK(_library().address("work"))
        self.sleepers: list[threading.Lock] = []
        # Where no more threads can start, the caller takes the shares of the missing workers.
        with contextlib.suppress(RuntimeError):
            for index in range(1, 1 if sys.is_finalizing() else threads):
                name = f"netkiln-{index}"
                threading.Thread(target=self.serve, args=(index,), name=name, daemon=True).start()

    def wake(self) -> None:
        self.words[BUSY] = 1
        while self.sleepers:
            self.sleepers.pop().release()

    def rest(self) -> None:
        self.words[BUSY] = 0

    def serve(self, index: int) -> None:
        scratch, alarm = aligned_empty((SCRATCH_BYTES,), "uint8"), threading.Lock()
        alarm.acquire()
        arguments = self.memory.ctypes.data, index, scratch.ctypes.data
        while True:
            self.work(*arguments)
            # Missing a wake-up here is harmless: the others take this worker's share for one call.
            if not self.words[BUSY]:
                self.sleepers.append(alarm)
                alarm.acquire()
