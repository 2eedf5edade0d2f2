"""A whole program as one module: its kernels, and the function `run` that calls them in order.

    i64 run(ptr arrays, ptr bindings, ptr workspace, ptr team, ptr ticks)

`arrays` is a Python tuple of the NumPy arguments and results. `bindings` holds the function that
yields the core, the sizes, the addresses of the state, and those of the constants. `workspace` is
the calling thread's scratch memory followed by the arena. `team` and `ticks` (a counter for each
kernel) may be null. The result is 0, or 1 more than the index of the check that failed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from netkiln.engines.native.codegen.builder import Value, Values, constant
from netkiln.engines.native.codegen.denormals import mode_functions
from netkiln.engines.native.codegen.integers import IndexBuilder
from netkiln.engines.native.codegen.kernel import SCRATCH_BYTES, SIGNATURE, generate_kernel
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.planning.plan import Plan
from netkiln.engines.native.schedule import Gate, Item, Kernel, Loop, Section
from netkiln.ir.sizes import symbol

# Reading an array's address here takes a nanosecond; asking Python for it takes a microsecond.
TUPLE_ITEMS, ARRAY_DATA = tuple.__basicsize__, object.__basicsize__

_DISPATCH = """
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
_ACQUIRE = """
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

_RUN = """
define i64 @run(ptr %arrays, ptr %bindings, ptr %workspace, ptr %team, ptr %ticks) {
  %mode = call i64 @flush_denormals()
  %status = call i64 @drive(ptr %arrays, ptr %bindings, ptr %workspace, ptr %team, ptr %ticks)
  call void @restore_mode(i64 %mode)
  ret i64 %status
}
"""


class Slots(NamedTuple):
    """Where things lie in `bindings`."""

    sizes: Sequence[str]
    states: int


def generate_module(plan: Plan, slots: Slots) -> str:
    driver = _Driver(plan, slots)
    driver.sequence(plan.items)
    bits = 8 * plan.target.vector_bytes
    attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    kernels = (
        f"define internal void {name}{SIGNATURE} {attributes} {{\n{body}\n}}"
        for body, name in driver.functions.items()
    )
    # The driver only moves addresses, and compiles fastest without optimisation.
    drive = (
        "define internal i64 @drive(ptr %arrays, ptr %bindings, ptr %workspace, ptr %team, "
        "ptr %ticks) noinline optnone {\n"
        f"top:\n%list = alloca i64, i64 {driver.most_arguments}, align 64\nbr label %entry\n"
        f"{driver.text()}\nret i64 0\n}}"
    )
    declarations = sorted(driver.declarations)
    return "\n".join([*declarations, *kernels, _DISPATCH, drive, mode_functions(plan.target), _RUN])


class _Driver(IndexBuilder):
    def __init__(self, plan: Plan, slots: Slots) -> None:
        super().__init__()
        self.plan, self.slots = plan, slots
        self.numbers: Mapping[Kernel, int] = {kernel: n for n, kernel in enumerate(plan.tilings)}
        self.functions: dict[str, str] = {}
        self.most_arguments = 1

    def unbound(self, name: str) -> Value:
        slot = self.offset(
            Value("%bindings", "pointer"), "int64", constant(1 + self.slots.sizes.index(name))
        )
        return self.pure(f"load i64, {slot}", "int64", 1)

    def sequence(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, Kernel):
                self.call(item)
            elif isinstance(item, Loop):
                self.repeat(item)
            elif isinstance(item, Section):
                self.locked(item)
            elif isinstance(item, Gate):
                self.gate(item)

    def locked(self, section: Section) -> None:
        lock, give_way = self.locate(section.lock), self.follow(Value("%bindings", "pointer"), 0)
        self.declarations.add(_ACQUIRE)
        self.do(f"call void @acquire({lock}, {give_way})")
        self.sequence(section.body)
        self.do(f"store atomic i64 0, {lock} release, align 8")

    def repeat(self, loop: Loop) -> None:
        def body(index: Value, _: Values) -> None:
            self.symbols[loop.counter] = index
            self.sequence(loop.body)

        self.loop(constant(0), self.integer(loop.count), body)

    def gate(self, gate: Gate) -> None:
        flag = self.effect(f"load i8, {self.locate(gate.flag)}", "uint8")
        failed = self.effect(f"icmp eq {flag}, 0", "bool")
        self.when(failed, lambda: self.do(f"ret i64 {gate.check + 1}\n{self.name('unreached')}:"))

    def call(self, kernel: Kernel) -> None:
        code = generate_kernel(kernel, self.plan.tilings[kernel], self.plan.bucket)
        name = self.functions.setdefault(code.body, f"@kernel{len(self.functions)}")
        self.declarations |= code.declarations
        self.most_arguments = max(self.most_arguments, len(code.arguments))
        for slot, what in enumerate(code.arguments):
            value = self.locate(what) if isinstance(what, Buffer) else self.integer(symbol(what))
            self.do(f"store {value}, {self.byte(Value('%list', 'pointer'), 8 * slot)}")
        self.do(
            f"call void @dispatch(ptr {name}, ptr %list, {self.integer(code.units)}, "
            f"i64 {self.plan.pieces[kernel]}, ptr %workspace, ptr %team, ptr %ticks, "
            f"i64 {self.numbers[kernel]})"
        )

    def locate(self, buffer: Buffer) -> Value:
        if buffer.home == "arena":
            offset = SCRATCH_BYTES + self.plan.arena.offsets[buffer]
            return self.byte(Value("%workspace", "pointer"), offset)
        if buffer.home == "array":
            array = self.follow(Value("%arrays", "pointer"), TUPLE_ITEMS + 8 * buffer.slot)
            return self.follow(array, ARRAY_DATA)
        first = 1 + len(self.slots.sizes) + (buffer.home == "constant") * self.slots.states
        return self.follow(Value("%bindings", "pointer"), 8 * (first + buffer.slot))

    def byte(self, base: Value, offset: int) -> Value:
        return self.effect(f"getelementptr i8, {base}, i64 {offset}", "pointer")

    def follow(self, base: Value, offset: int) -> Value:
        return self.effect(f"load ptr, {self.byte(base, offset)}", "pointer")
