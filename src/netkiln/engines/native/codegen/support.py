"""The functions that are the same in every module, as LLVM IR."""

from __future__ import annotations

from netkiln.engines.native.target import Target

DISPATCH = """
define internal void @dispatch(ptr %kernel, ptr %arguments, i64 %units, i64 %pieces,
                               ptr %scratch, ptr %pool, ptr %ticks, i64 %number) noinline {
entry:
  %timed = icmp ne ptr %ticks, null
  br i1 %timed, label %start, label %choose
start:
  %now = call i64 @llvm.readcyclecounter()
  br label %choose
choose:
  %began = phi i64 [0, %entry], [%now, %start]
  %no.pool = icmp eq ptr %pool, null
  %one.piece = icmp eq i64 %pieces, 1
  %alone = or i1 %no.pool, %one.piece
  br i1 %alone, label %direct, label %shared
direct:
  store i64 -1, ptr %scratch
  call void %kernel(ptr %arguments, i64 0, i64 %units, ptr %scratch)
  br label %done
shared:
  %launch = load ptr, ptr %pool
  call void %launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %units, i64 %pieces, ptr %scratch)
  br label %done
done:
  br i1 %timed, label %stop, label %leave
stop:
  %ended = call i64 @llvm.readcyclecounter()
  %counter = getelementptr i64, ptr %ticks, i64 %number
  %earlier = load i64, ptr %counter
  %spent = sub i64 %ended, %began
  %sum = add i64 %earlier, %spent
  store i64 %sum, ptr %counter
  br label %leave
leave:
  ret void
}
"""

# A holder that has lost its core gets it back sooner if the waiters yield.
ACQUIRE = """
define internal void @acquire(ptr %lock, ptr %yield.core) noinline {
entry:
  br label %look
look:
  %tries = phi i64 [0, %entry], [%more, %wait], [0, %yield]
  %held = load atomic i64, ptr %lock monotonic, align 8
  %free = icmp eq i64 %held, 0
  br i1 %free, label %take, label %wait
take:
  %was = atomicrmw xchg ptr %lock, i64 1 acquire
  %won = icmp eq i64 %was, 0
  br i1 %won, label %leave, label %wait
wait:
  %more = add i64 %tries, 1
  %long = icmp sgt i64 %more, 10000
  br i1 %long, label %yield, label %look
yield:
  call void %yield.core()
  br label %look
leave:
  ret void
}
"""

UNPACK = """
%handed = load [5 x ptr], ptr %arguments
%arrays = extractvalue [5 x ptr] %handed, 0
%bindings = extractvalue [5 x ptr] %handed, 1
%workspace = extractvalue [5 x ptr] %handed, 2
%all.ticks = extractvalue [5 x ptr] %handed, 3
%pool = extractvalue [5 x ptr] %handed, 4
"""
# Where all threads run the same kernels, only the caller times them. Its scratch is the workspace.
CALLERS_TICKS = """
%is.caller = icmp eq ptr %scratch, %workspace
%ticks = select i1 %is.caller, ptr %all.ticks, ptr null
"""
ALL_TICKS = "%ticks = getelementptr i64, ptr %all.ticks, i64 0"

# `open` starts the journals, and `undo` puts back what they have saved.
RUN = """
define i64 @run(ptr %arrays, ptr %bindings, ptr %workspace, ptr %pool, ptr %ticks) {{
  %mode = call i64 @flush_denormals()
  {open}
  %status = call i64 @drive0(ptr %arrays, ptr %bindings, ptr %workspace, ptr %pool, ptr %ticks)
  call void @restore_mode(i64 %mode)
  %failed = icmp ne i64 %status, 0
  br i1 %failed, label %undo, label %leave
undo:
  {undo}
  br label %leave
leave:
  ret i64 %status
}}
"""

BLOCK = 256
"""The bytes that a journal saves at a time."""


def journal_bytes(size: int) -> int:
    """For a state of this size. Only what is saved is ever touched."""
    return 8 + -(-size // BLOCK) * (8 + 8 + BLOCK)


# A journal has a count of entries, each block's entry number, and the entries: a block's number and
# its bytes. A block is saved if it has a number below the count whose entry names it, so only the
# count is ever cleared. A count of -1 says that a plain copy of the whole state follows instead.
JOURNAL = f"""
%Entry = type {{ i64, [{BLOCK} x i8] }}

define internal ptr @entries(ptr %journal, i64 %size) {{
  %raised = add i64 %size, {BLOCK - 1}
  %blocks = udiv i64 %raised, {BLOCK}
  %entries = getelementptr [1 x i64], ptr %journal, i64 %blocks, i64 1
  ret ptr %entries
}}

define internal void @save(ptr %journal, ptr %state, i64 %size, i64 %start, i64 %length) {{
entry:
  %first = udiv i64 %start, {BLOCK}
  %end = add i64 %start, %length
  %entries = call ptr @entries(ptr %journal, i64 %size)
  %so.far = load i64, ptr %journal
  %is.whole = icmp slt i64 %so.far, 0
  br i1 %is.whole, label %leave, label %look
look:
  %block = phi i64 [%first, %entry], [%next, %move.on]
  %offset = mul i64 %block, {BLOCK}
  %count = load i64, ptr %journal
  %number.at = getelementptr [1 x i64], ptr %journal, i64 %block, i64 1
  %number = load i64, ptr %number.at
  %exists = icmp ult i64 %number, %count
  br i1 %exists, label %compare, label %copy
compare:
  %named.at = getelementptr %Entry, ptr %entries, i64 %number
  %named = load i64, ptr %named.at
  %is.saved = icmp eq i64 %named, %block
  br i1 %is.saved, label %move.on, label %copy
copy:
  %new = getelementptr %Entry, ptr %entries, i64 %count
  store i64 %block, ptr %new
  store i64 %count, ptr %number.at
  %more = add i64 %count, 1
  store i64 %more, ptr %journal
  %to = getelementptr i64, ptr %new, i64 1
  %from = getelementptr i8, ptr %state, i64 %offset
  %rest = sub i64 %size, %offset
  %bytes = call i64 @llvm.smin(i64 %rest, i64 {BLOCK})
  call void @llvm.memcpy(ptr %to, ptr %from, i64 %bytes, i1 false)
  br label %move.on
move.on:
  %next = add i64 %block, 1
  %reached = add i64 %offset, {BLOCK}
  %again = icmp slt i64 %reached, %end
  br i1 %again, label %look, label %leave
leave:
  ret void
}}

define internal void @save_whole(ptr %journal, ptr %state, i64 %size) {{
entry:
  %count = load i64, ptr %journal
  switch i64 %count, label %rest [i64 -1, label %leave  i64 0, label %copy]
copy:
  store i64 -1, ptr %journal
  %to = getelementptr i64, ptr %journal, i64 1
  call void @llvm.memcpy(ptr %to, ptr %state, i64 %size, i1 false)
  br label %leave
rest:
  call void @save(ptr %journal, ptr %state, i64 %size, i64 0, i64 %size)
  br label %leave
leave:
  ret void
}}

define internal void @restore(ptr %journal, ptr %state, i64 %size) {{
entry:
  %count = load i64, ptr %journal
  %entries = call ptr @entries(ptr %journal, i64 %size)
  switch i64 %count, label %one [i64 -1, label %whole  i64 0, label %leave]
whole:
  %copy = getelementptr i64, ptr %journal, i64 1
  call void @llvm.memcpy(ptr %state, ptr %copy, i64 %size, i1 false)
  br label %leave
one:
  %number = phi i64 [0, %entry], [%next, %one]
  %block.at = getelementptr %Entry, ptr %entries, i64 %number
  %block = load i64, ptr %block.at
  %offset = mul i64 %block, {BLOCK}
  %from = getelementptr i64, ptr %block.at, i64 1
  %to = getelementptr i8, ptr %state, i64 %offset
  %rest = sub i64 %size, %offset
  %bytes = call i64 @llvm.smin(i64 %rest, i64 {BLOCK})
  call void @llvm.memcpy(ptr %to, ptr %from, i64 %bytes, i1 false)
  %next = add i64 %number, 1
  %again = icmp slt i64 %next, %count
  br i1 %again, label %one, label %leave
leave:
  ret void
}}
"""

# `hook` is null or an `interrupt_hook`. `since` holds the time of the last look, at first zero.
_IS_INTERRUPTED = """
define internal i1 @is_interrupted(ptr %hook, ptr %since) noinline {{
entry:
  %is.deaf = icmp eq ptr %hook, null
  br i1 %is.deaf, label %no, label %time
time:
  %now = call i64 @llvm.readcyclecounter()
  %last = load i64, ptr %since
  %spent = sub i64 %now, %last
  %is.due = icmp ugt i64 %spent, {period}
  br i1 %is.due, label %due, label %no
due:
  store i64 %now, ptr %since
  %is.first = icmp eq i64 %last, 0
  br i1 %is.first, label %no, label %identify
identify:
  %fields = load {{ i64, ptr, ptr, ptr, ptr }}, ptr %hook
  %main = extractvalue {{ i64, ptr, ptr, ptr, ptr }} %fields, 0
  %this.thread = extractvalue {{ i64, ptr, ptr, ptr, ptr }} %fields, 1
  %take.gil = extractvalue {{ i64, ptr, ptr, ptr, ptr }} %fields, 2
  %take.signal = extractvalue {{ i64, ptr, ptr, ptr, ptr }} %fields, 3
  %release.gil = extractvalue {{ i64, ptr, ptr, ptr, ptr }} %fields, 4
  %me = call i64 %this.thread()
  %is.main = icmp eq i64 %me, %main
  br i1 %is.main, label %ask, label %no
ask:
  %gil = call i32 %take.gil()
  %answer = call i32 %take.signal()
  call void %release.gil(i32 %gil)
  %yes = icmp ne i32 %answer, 0
  ret i1 %yes
no:
  ret i1 false
}}
"""


def interrupt_function(target: Target) -> str:
    """It asks Python some times a second, as taking the GIL may mean waiting for it."""
    # The counter of an x86 ticks with its cycles, and that of an ARM from 24 MHz up.
    return _IS_INTERRUPTED.format(period=2**22 if target.is_arm else 2**28)


_X86 = """
define internal i64 @flush_denormals() noinline {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %old = load i32, ptr %slot
  %new = or i32 %old, 32832 ; FTZ and DAZ
  store i32 %new, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  %mode = zext i32 %old to i64
  ret i64 %mode
}
define internal void @restore_mode(i64 %mode) noinline {
  %slot = alloca i32
  %old = trunc i64 %mode to i32
  store i32 %old, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
"""

_ARM = """
define internal i64 @flush_denormals() noinline {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %new = or i64 %mode, 16777216 ; FZ
  call void @llvm.aarch64.set.fpcr(i64 %new)
  ret i64 %mode
}
define internal void @restore_mode(i64 %mode) noinline {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
"""


def mode_functions(target: Target) -> str:
    """Denormals slow a step many times over. Flushing gives the old mode, to be restored."""
    return _ARM if target.is_arm else _X86
