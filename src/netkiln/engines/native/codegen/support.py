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

# Only the calling thread, whose scratch memory is the workspace's, times a parallel-for.
UNPACK = """
%handed = load [5 x ptr], ptr %arguments
%arrays = extractvalue [5 x ptr] %handed, 0
%bindings = extractvalue [5 x ptr] %handed, 1
%workspace = extractvalue [5 x ptr] %handed, 2
%all.ticks = extractvalue [5 x ptr] %handed, 3
%pool = extractvalue [5 x ptr] %handed, 4
%is.caller = icmp eq ptr %scratch, %workspace
%ticks = select i1 %is.caller, ptr %all.ticks, ptr null
"""

RUN = """
define i64 @run(ptr %arrays, ptr %bindings, ptr %workspace, ptr %pool, ptr %ticks) {
  %mode = call i64 @flush_denormals()
  %status = call i64 @drive0(ptr %arrays, ptr %bindings, ptr %workspace, ptr %pool, ptr %ticks)
  call void @restore_mode(i64 %mode)
  ret i64 %status
}
"""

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
