"""The native side of the thread team.

The caller runs the program, and hands out one kernel at a time as a job of equal pieces. Each
thread has a share of them, so that it meets the same data in kernel after kernel, and takes from
the others' shares when its own is done. A job ends when its pieces are done, not when all threads
have come, so a sleeping or descheduled worker holds nobody up.

A claim is an atomic decrement of a share's count. Only after a claim that found a piece does a
thread read the job, which cannot change until that piece is reported done.
"""

from __future__ import annotations

from netkiln.engines.native.codegen.denormals import mode_functions
from netkiln.engines.native.interface import ONE_PIECE_A_THREAD
from netkiln.engines.native.target import Target

# The team's memory, in 64-bit words. Words that threads contend for lie 128 bytes apart.
LAUNCH, THREADS, YIELD = 0, 1, 2
JOB, DONE, BUSY, SHARES, SHARE_WORDS = 16, 32, 48, 64, 16

PAUSES_BEFORE_YIELDING = 200
IDLE_ROUNDS_BEFORE_SLEEP = 2_000

_TEAM = """
%Job = type {{ ptr, ptr, i64, i64 }} ; kernel, arguments, units, pieces

define internal void @relax(ptr %team, i64 %rounds) {{
  %long = icmp sgt i64 %rounds, {pauses}
  br i1 %long, label %yield, label %pause
yield:
  %slot = getelementptr i64, ptr %team, i64 {YIELD}
  %function = load ptr, ptr %slot
  call void %function()
  ret void
pause:
  {pause}
  ret void
}}

; Run pieces, from this thread's share onwards, until none is left.
define internal void @drain(ptr %team, i64 %me, ptr %scratch) {{
entry:
  %threads.at = getelementptr i64, ptr %team, i64 {THREADS}
  %threads = load i64, ptr %threads.at
  %job.at = getelementptr i64, ptr %team, i64 {JOB}
  store i64 -1, ptr %scratch
  br label %look
look:
  %turn = phi i64 [0, %entry], [%turn, %run], [%next.turn, %move.on]
  %done = phi i64 [0, %entry], [%more.done, %run], [%done, %move.on]
  %unwrapped = add i64 %me, %turn
  %share = urem i64 %unwrapped, %threads
  %share.words = mul i64 %share, {SHARE_WORDS}
  %share.word = add i64 %share.words, {SHARES}
  %left.at = getelementptr i64, ptr %team, i64 %share.word
  %seen = load atomic i64, ptr %left.at monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %claim, label %move.on
claim:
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
  call void %kernel(ptr %arguments, i64 %begin, i64 %end, ptr %scratch)
  %more.done = add i64 %done, 1
  br label %look
move.on:
  %next.turn = add i64 %turn, 1
  %again = icmp slt i64 %next.turn, %threads
  br i1 %again, label %look, label %report
report:
  %done.at = getelementptr i64, ptr %team, i64 {DONE}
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

define void @launch(ptr %team, ptr %kernel, ptr %arguments, i64 %units, i64 %wanted,
                    ptr %scratch) {{
entry:
  %threads.at = getelementptr i64, ptr %team, i64 {THREADS}
  %threads = load i64, ptr %threads.at
  %one.each = icmp eq i64 %wanted, {ONE_PIECE_A_THREAD}
  %most = select i1 %one.each, i64 %threads, i64 %wanted
  %pieces = call i64 @llvm.smin(i64 %units, i64 %most)
  %job.0 = insertvalue %Job poison, ptr %kernel, 0
  %job.1 = insertvalue %Job %job.0, ptr %arguments, 1
  %job.2 = insertvalue %Job %job.1, i64 %units, 2
  %job = insertvalue %Job %job.2, i64 %pieces, 3
  %job.at = getelementptr i64, ptr %team, i64 {JOB}
  store %Job %job, ptr %job.at
  %done.at = getelementptr i64, ptr %team, i64 {DONE}
  store atomic i64 0, ptr %done.at monotonic, align 8
  br label %deal
deal:
  %share = phi i64 [0, %entry], [%next.share, %deal]
  %first = phi i64 [0, %entry], [%end, %deal]
  %next.share = add i64 %share, 1
  %end = call i64 @part(i64 %next.share, i64 %threads, i64 %pieces)
  %count = sub i64 %end, %first
  %share.words = mul i64 %share, {SHARE_WORDS}
  %share.word = add i64 %share.words, {SHARES}
  %left.at = getelementptr i64, ptr %team, i64 %share.word
  store atomic i64 %count, ptr %left.at release, align 8
  %more = icmp slt i64 %next.share, %threads
  br i1 %more, label %deal, label %help
help:
  call void @drain(ptr %team, i64 0, ptr %scratch)
  br label %wait
wait:
  %rounds = phi i64 [0, %help], [%more.rounds, %linger]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %finished = icmp eq i64 %done, %pieces
  br i1 %finished, label %leave, label %linger
linger:
  call void @relax(ptr %team, i64 %rounds)
  %more.rounds = add i64 %rounds, 1
  br label %wait
leave:
  ret void
}}

; Serve jobs, and return once the team has been idle for a while.
define void @work(ptr %team, i64 %me, ptr %scratch) {{
entry:
  %mode = call i64 @flush_denormals()
  %share.words = mul i64 %me, {SHARE_WORDS}
  %share.word = add i64 %share.words, {SHARES}
  %left.at = getelementptr i64, ptr %team, i64 %share.word
  %busy.at = getelementptr i64, ptr %team, i64 {BUSY}
  br label %poll
poll:
  %rounds = phi i64 [0, %entry], [0, %serve], [%more.rounds, %idle], [{pauses}, %tired]
  %left = load atomic i64, ptr %left.at monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %serve, label %idle
serve:
  call void @drain(ptr %team, i64 %me, ptr %scratch)
  br label %poll
idle:
  call void @relax(ptr %team, i64 %rounds)
  %more.rounds = add i64 %rounds, 1
  %patient = icmp slt i64 %rounds, {patience}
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


def generate_team(target: Target) -> str:
    pause = "@llvm.aarch64.hint(i32 1)" if target.is_arm else "@llvm.x86.sse2.pause()"
    return mode_functions(target) + _TEAM.format(
        pause=f"call void {pause}",
        pauses=PAUSES_BEFORE_YIELDING,
        patience=IDLE_ROUNDS_BEFORE_SLEEP,
        ONE_PIECE_A_THREAD=ONE_PIECE_A_THREAD,
        THREADS=THREADS,
        YIELD=YIELD,
        JOB=JOB,
        DONE=DONE,
        BUSY=BUSY,
        SHARES=SHARES,
        SHARE_WORDS=SHARE_WORDS,
    )
