"""The functions that are the same in every module, as LLVM IR."""

# Reading an array's address here takes a nanosecond; asking Python for it takes a microsecond.
TUPLE_ITEMS, ARRAY_DATA = tuple.__basicsize__, object.__basicsize__
TUPLE_LENGTH = object.__basicsize__

DISPATCH = """
define internal void @dispatch(ptr %kernel, ptr %arguments, i64 %units, i64 %pieces,
                               ptr %scratch, ptr %team, ptr %ticks, i64 %number) noinline {
entry:
  %timed = icmp ne ptr %ticks, null
  br i1 %timed, label %start, label %choose
start:
  %now = call i64 @llvm.readcyclecounter()
  br label %choose
choose:
  %began = phi i64 [0, %entry], [%now, %start]
  %no.team = icmp eq ptr %team, null
  %one.piece = icmp eq i64 %pieces, 1
  %alone = or i1 %no.team, %one.piece
  br i1 %alone, label %direct, label %shared
direct:
  store i64 -1, ptr %scratch
  call void %kernel(ptr %arguments, i64 0, i64 %units, ptr %scratch)
  br label %done
shared:
  %launch = load ptr, ptr %team
  call void %launch(ptr %team, ptr %kernel, ptr %arguments, i64 %units, i64 %pieces, ptr %scratch)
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

# A holder that has lost its core gets it back sooner if the waiters give way.
ACQUIRE = """
define internal void @acquire(ptr %lock, ptr %give.way) noinline {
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
  call void %give.way()
  br label %look
leave:
  ret void
}
"""

# Only the calling thread, whose scratch memory is the workspace's, times the kernels of a share.
UNPACK = """
%handed = load [5 x ptr], ptr %arguments
%arrays = extractvalue [5 x ptr] %handed, 0
%bindings = extractvalue [5 x ptr] %handed, 1
%workspace = extractvalue [5 x ptr] %handed, 2
%all.ticks = extractvalue [5 x ptr] %handed, 3
%team = extractvalue [5 x ptr] %handed, 4
%is.caller = icmp eq ptr %scratch, %workspace
%ticks = select i1 %is.caller, ptr %all.ticks, ptr null
"""

RUN = f"""
; The data of an array in the frame, or null where it has None, as it has in its first place.
define internal ptr @data(ptr %frame, i64 %place) noinline {{
entry:
  %items = getelementptr i8, ptr %frame, i64 {TUPLE_ITEMS}
  %none = load ptr, ptr %items
  %item = getelementptr ptr, ptr %items, i64 %place
  %array = load ptr, ptr %item
  %is.none = icmp eq ptr %array, %none
  br i1 %is.none, label %absent, label %present
absent:
  ret ptr null
present:
  %data.at = getelementptr i8, ptr %array, i64 {ARRAY_DATA}
  %data = load ptr, ptr %data.at
  ret ptr %data
}}

define i64 @run(ptr %frame) {{
entry:
  %bindings = call ptr @data(ptr %frame, i64 1)
  %workspace = call ptr @data(ptr %frame, i64 2)
  %team = call ptr @data(ptr %frame, i64 3)
  %ticks = call ptr @data(ptr %frame, i64 4)
  %calls.at = getelementptr i8, ptr %frame, i64 {TUPLE_ITEMS + 5 * 8}
  %calls = load ptr, ptr %calls.at
  %count.at = getelementptr i8, ptr %calls, i64 {TUPLE_LENGTH}
  %count = load i64, ptr %count.at
  %mode = call i64 @flush_denormals()
  %items = getelementptr i8, ptr %calls, i64 {TUPLE_ITEMS}
  br label %next
next:
  %done = phi i64 [0, %entry], [%more, %passed]
  %item = getelementptr ptr, ptr %items, i64 %done
  %arrays = load ptr, ptr %item
  %failed = call i64 @drive0(ptr %arrays, ptr %bindings, ptr %workspace, ptr %team, ptr %ticks)
  %holds = icmp eq i64 %failed, 0
  br i1 %holds, label %passed, label %leave
passed:
  %more = add i64 %done, 1
  %again = icmp slt i64 %more, %count
  br i1 %again, label %next, label %leave
leave:
  call void @restore_mode(i64 %mode)
  %scaled = mul i64 %failed, %count
  %both = add i64 %scaled, %done
  %status = select i1 %holds, i64 0, i64 %both
  ret i64 %status
}}
"""
