"""Flushing denormal numbers to zero, without which a step slows many times over as values decay."""

from __future__ import annotations

from netkiln.engines.native.target import Target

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
    """`flush_denormals()` gives the thread's old mode, which `restore_mode` puts back."""
    return _ARM if target.is_arm else _X86
