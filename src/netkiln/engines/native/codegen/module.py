"""A whole program as one LLVM module: its kernels, and three entry points.

    i64 place(ptr bindings)
    i64 run(ptr arrays, ptr bindings, ptr workspace, ptr pool, ptr ticks)
    i64 run_tuple((None, bindings, workspace, pool, ticks, calls))

`place` completes the bindings (see `interface.py`) with the arena's offsets, and gives the bytes of
workspace needed: the calling thread's scratch memory, then the arena.

`run` needs no Python. `arrays` lists the addresses of the arguments, then of the results. `pool`
and `ticks` (a counter for each kernel) may be null. It gives 0, or c + 1 if check c failed, or
`INTERRUPTED`. Unless it gives 0, the state is as it was.

`run_tuple` unpacks one Python tuple of NumPy arrays, since ctypes is slow to convert arguments. It
calls `run` for each of `count` tuples in `calls`; if call i fails, it gives status * count + i.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

from netkiln.engines.base import INTERRUPTED
from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.codegen import support
from netkiln.engines.native.codegen.builder import IndexBuilder, Value, Values, constant
from netkiln.engines.native.codegen.kernel import SIGNATURE, KernelCode, generate_kernel
from netkiln.engines.native.codegen.parts import Parts
from netkiln.engines.native.codegen.support import mode_functions
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.interface import (
    SCRATCH_BYTES,
    THREADS,
    array_constants,
    in_binding_order,
)
from netkiln.ir.sizes import Size, symbol

YIELD, HOOK = "yield", "interrupt hook"
NULL, BINDINGS = Value("null", "pointer"), Value("%bindings", "pointer")


class Slots:
    """Where things lie in `bindings`."""

    def __init__(self, sizes: Sequence[str], plan: k.Plan) -> None:
        state = [("state", n) for n in range(len(plan.program.state))]
        constants = [("constant", n) for n, _ in enumerate(array_constants(plan.program.roots))]
        bound: list[Hashable] = in_binding_order(YIELD, sizes, plan.arena, state, constants, HOOK)
        self.numbers = {x: number for number, x in enumerate(bound)}

    def of(self, x: str | Buffer) -> int:
        if isinstance(x, Buffer) and x.home != "arena":
            return self.numbers[x.home, x.slot]
        return self.numbers[x]


class BoundBuilder(IndexBuilder):
    """A function that has `%bindings`."""

    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self.slots = slots

    def word(self, x: str | Buffer) -> Value:
        return self.offset(BINDINGS, "int64", constant(self.slots.of(x)))

    def unbound(self, name: str) -> Value:
        return self.pure(f"load i64, {self.word(name)}", "int64", 1)


def generate_place(arena: k.Arena, slots: Slots) -> str:
    b = BoundBuilder(slots)

    def highest(values: Iterable[Value]) -> Value:
        higher = functools.partial(b.intrinsic, "smax")
        return functools.reduce(higher, [*values] or [constant(SCRATCH_BYTES)])

    ends: dict[Buffer, Value] = {}
    for buffer, (size, below) in arena.items():
        start = highest(ends[other] for other in below)
        b.do(f"store {start}, {b.word(buffer)}")
        ends[buffer] = b.binary("add", start, b.integer(size))
    covered = {other for _, below in arena.values() for other in below}
    top = highest(end for buffer, end in ends.items() if buffer not in covered)
    return f"define i64 @place(ptr %bindings) noinline optnone {{\n{b.text()}\nret {top}\n}}"


def generate_module(
    plan: k.Plan, sizes: Sequence[str], hand_over: Callable[[str], None] | None = None
) -> str:
    """`hand_over` gets most kernels as modules of their own, each as soon as it is written."""
    slots = Slots(sizes, plan)
    module = Module(plan, slots, hand_over)
    starts = range(0, max(len(plan.items), 1), tuning.ITEMS_A_DRIVER)
    for start in starts:
        module.parts.declare(_drive(start))
    for start in starts:
        driver, end = Driver(module, "%workspace"), start + tuning.ITEMS_A_DRIVER
        driver.sequence(plan.items[start:end])
        rest = driver.effect(f"call {_drive(end)}", "int64") if end in starts else constant(0)
        text = driver.definition(_drive(start), f"ret {rest}", linkage="dso_local")
        module.parts.add([support.DISPATCH, *module.definitions, text])
        module.definitions.clear()
    fixed = mode_functions(plan.target), generate_run(module)
    arrays = len(plan.program.arguments) + len(plan.program.results)
    entries = generate_place(plan.arena, slots), generate_run_tuple(arrays)
    return module.parts.module([*module.definitions, *entries, *fixed])


def generate_run(module: Module) -> str:
    opening, undoing = Driver(module, "%workspace"), Driver(module, "%workspace")
    for state, journal in module.plan.journals.items():
        opening.do(f"store i64 0, {opening.locate(journal)}")
        undoing.on_journal("restore", state)
    calls = {"open": "", "undo": ""}
    for name, driver in zip(calls, (opening, undoing)) if module.plan.journals else ():
        head = f"void @{name}_journals(ptr %bindings, ptr %workspace)"
        module.definitions[driver.definition(head, "ret void")] = None
        calls[name] = f"call {head}"
    return support.RUN.format(**calls)


def generate_run_tuple(arrays: int) -> str:
    """Reading an array's address here takes a nanosecond; asking Python takes a microsecond."""
    b, frame = IndexBuilder(), Value("%frame", "pointer")
    items, length, data = tuple.__basicsize__, object.__basicsize__, object.__basicsize__

    def data_or_null(array: Value) -> Value:
        return b.when(b.binary("icmp ne", array, none), lambda: [b.field(array, data)], [NULL])[0]

    def one_call(index: Value, _: Values) -> None:
        call = b.field(b.offset(calls, "pointer", index), items)
        for n in range(arrays):
            address = b.field(b.field(call, items + 8 * n), data)
            b.do(f"store {address}, {b.offset(addresses, 'pointer', constant(n))}")
        status = b.effect(f"call i64 @run({addresses}, {others})", "int64")
        code = b.binary("add", b.binary("mul", status, count), index)
        b.return_if(b.binary("icmp ne", status, constant(0)), code)

    addresses = b.effect(f"alloca ptr, i64 {arrays}", "pointer")
    none, *given, calls = (b.field(frame, items + 8 * n) for n in range(6))
    others, count = ", ".join(str(data_or_null(x)) for x in given), b.field(calls, length, "int64")
    b.loop(constant(0), count, one_call)
    return f"define i64 @run_tuple({frame}) {{\n{b.text()}\nret i64 0\n}}"


def _drive(start: int) -> str:
    """The function that runs the items from this one on."""
    return f"i64 @drive{start}(ptr %arrays, ptr %bindings, ptr %workspace, ptr %pool, ptr %ticks)"


class Module:
    """The kernels that drivers have asked for, each compiled once."""

    def __init__(self, plan: k.Plan, slots: Slots, hand_over: Callable[[str], None] | None) -> None:
        self.plan, self.slots = plan, slots
        self.parts = Parts(hand_over, support.JOURNAL if plan.journals else "")
        self.numbers = {kernel: number for number, kernel in enumerate(plan.tilings)}
        self.codes: dict[k.Kernel, KernelCode] = {}
        self.names: dict[str, str] = {}
        self.jobs = itertools.count()
        self.definitions: dict[str, None] = {}
        """What the driver under way needs in its own module."""

    def code(self, kernel: k.Kernel) -> KernelCode:
        if kernel.scatters and kernel in self.plan.journaled:
            return generate_kernel(kernel, self.plan, self.plan.journals[kernel.writes[0]])
        original = self.plan.originals.get(kernel, kernel)
        if original not in self.codes:
            self.codes[original] = generate_kernel(original, self.plan)
        own: dict[Buffer | str, Buffer] = dict(zip(original.buffers, kernel.buffers))
        code = self.codes[original]
        return code._replace(arguments=[own.get(x, x) for x in code.arguments])

    def define(self, code: KernelCode) -> str:
        """The name of the function with this code."""
        if code.body not in self.names:
            name = self.names[code.body] = f"@kernel{len(self.names)}"
            bits = 8 * self.plan.target.vector_bytes
            widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
            self.parts.declare(head := f"void {name}{SIGNATURE} nounwind {widths}")
            text = f"define dso_local {head} {{\n{code.body}\n}}"
            self.parts.add([*sorted(code.declarations), text])
        return self.names[code.body]


class Driver(BoundBuilder):
    """A function that calls kernels: the program's, or one thread's in a job of the pool."""

    def __init__(self, module: Module, scratch: str) -> None:
        super().__init__(module.slots)
        self.module, self.plan, self.scratch = module, module.plan, scratch
        self.most_arguments, self.listens = 1, False
        self.holds_lock = False

    def definition(self, head: str, last: str, first: str = "", linkage: str = "internal") -> str:
        if self.listens:
            first += "%since = alloca i64\nstore i64 0, ptr %since"
        # It only moves addresses, and compiles fastest without optimisation.
        return (
            f"define {linkage} {head} noinline optnone {{\ntop:\n"
            f"%list = alloca i64, i64 {self.most_arguments}, align 64\n{first}\n"
            f"br label %entry\n{self.text()}\n{last}\n}}"
        )

    def sequence(self, items: Sequence[k.Item]) -> None:
        for item in items:
            if isinstance(item, k.Kernel):
                self.call(item)
            elif isinstance(item, k.Loop):
                self.counted(item)
            elif isinstance(item, k.Branch):
                self.branch(item)
            elif isinstance(item, k.ParallelFor):
                self.parallel(item)
            elif isinstance(item, k.Fork):
                self.fork(item)
            elif isinstance(item, k.CriticalSection):
                self.locked(item)
            elif isinstance(item, k.Gate):
                self.gate(item)

    def locked(self, section: k.CriticalSection) -> None:
        lock = self.locate(section.lock)
        yield_core = self.field(BINDINGS, 8 * self.slots.of(YIELD))
        self.module.definitions[support.ACQUIRE] = None
        self.do(f"call void @acquire({lock}, {yield_core})")
        self.holds_lock = True
        self.sequence(section.body)
        self.holds_lock = False
        self.do(f"store atomic i64 0, {lock} release, align 8")

    def counted(self, loop: k.Loop) -> None:
        def body(index: Value, _: Values) -> None:
            self.symbols[loop.counter] = index
            if isinstance(loop, k.Blocks):
                self.symbols |= {name: self.integer(size) for name, size in loop.derived.items()}
            self.sequence(loop.body)

        self.loop(constant(0), self.integer(loop.count), body)

    def branch(self, branch: k.Branch) -> None:
        def turn() -> None:
            self.sequence(branch.body)
            if not self.holds_lock:
                self.listen()

        test = functools.partial(self.flag_is, branch.flag, branch.wanted)
        if branch.repeats:
            self.repeat(test, turn)
        else:
            self.when(test(), lambda: self.sequence(branch.body))

    def listen(self) -> None:
        """End the call if Ctrl-C was pressed."""
        self.listens, hook = True, self.field(BINDINGS, 8 * self.slots.of(HOOK))
        self.module.definitions[support.interrupt_function(self.plan.target)] = None
        is_heard = self.effect(f"call i1 @is_interrupted({hook}, ptr %since)", "bool")
        self.return_if(is_heard, constant(INTERRUPTED))

    def flag_is(self, flag: Buffer, wanted: bool) -> Value:
        byte = self.effect(f"load i8, {self.locate(flag)}", "uint8")
        return self.effect(f"icmp {'ne' if wanted else 'eq'} {byte}, 0", "bool")

    def gate(self, gate: k.Gate) -> None:
        self.return_if(self.flag_is(gate.flag, False), constant(gate.check + 1))

    def on_journal(self, function: str, state: Buffer) -> None:
        journal, memory = self.locate(self.plan.journals[state]), self.locate(state)
        self.do(f"call void @{function}({journal}, {memory}, i64 {state.span_bytes})")

    def call(self, kernel: k.Kernel) -> None:
        if kernel in self.plan.journaled and not kernel.scatters:
            for state in (x for x in kernel.writes if x.home == "state"):
                self.on_journal("save_whole", state)
        code = self.module.code(kernel)
        arguments = [
            self.locate(x) if isinstance(x, Buffer) else self.integer(symbol(x))
            for x in code.arguments
        ]
        ticks = f"ptr %ticks, i64 {self.module.numbers[kernel]}"
        name, pool = self.module.define(code), Value("%pool", "pointer")
        self.dispatch(kernel, name, arguments, code.units, pool, ticks)

    def parallel(self, parallel: k.ParallelFor) -> None:
        """To the pool it is one more kernel, whose units are groups of examples."""
        inner, units = Driver(self.module, "%scratch"), parallel.batch // parallel.unit
        begin, end = (inner.named(Value(name, "int64")) for name in ("%begin", "%end"))
        is_last = inner.binary("icmp eq", inner.integer(end), inner.integer(units))
        stop = inner.select(is_last, *map(inner.integer, (parallel.batch, end * parallel.unit)))
        inner.symbols[parallel.first] = inner.integer(begin * parallel.unit)
        inner.symbols[parallel.rows] = inner.binary("sub", stop, inner.symbols[parallel.first])
        inner.sequence(parallel.body)
        self.hand_out(parallel, inner, units, 2 * units, support.CALLERS_TICKS)

    def fork(self, fork: k.Fork) -> None:
        inner = Driver(self.module, "%scratch")
        begin, end = (inner.named(Value(name, "int64")) for name in ("%begin", "%end"))
        for side, is_mine in zip(fork.body, (-begin, end - 2)):
            assert isinstance(side, k.Nest)
            inner.only_if([is_mine], functools.partial(inner.sequence, side.body))
        self.hand_out(fork, inner, 2, fork.enough_threads or 2**31, support.ALL_TICKS)

    def hand_out(
        self, nest: k.Nest, inner: Driver, units: Size, enough_threads: Size, ticks: str
    ) -> None:
        """With enough threads, the caller runs all units of `inner` and they share its kernels."""
        name = f"@job{next(self.module.jobs)}"
        definition = inner.definition(f"void {name}{SIGNATURE}", "ret void", support.UNPACK + ticks)
        self.module.definitions[definition] = None
        handed = [Value(x, "pointer") for x in ("%arrays", "%bindings", "%workspace", "%ticks")]
        pool = Value("%pool", "pointer")
        has_pool = self.binary("icmp ne", pool, NULL)
        threads = self.when(
            has_pool, lambda: [self.field(pool, 8 * THREADS, "int64")], [constant(1)]
        )
        by_kernel = self.binary("icmp sge", threads[0], self.integer(enough_threads))
        handed.append(self.select(by_kernel, pool, NULL))
        by_unit = self.select(by_kernel, NULL, pool)
        self.dispatch(nest, name, handed, units, by_unit, "ptr null, i64 0")

    def dispatch(
        self, item: k.Item, name: str, arguments: Values, units: Size, pool: Value, ticks: str
    ) -> None:
        self.fill_list(arguments)
        self.do(
            f"call void @dispatch(ptr {name}, ptr %list, {self.integer(units)}, "
            f"i64 {self.plan.pieces.get(item, 1)}, ptr {self.scratch}, {pool}, {ticks})"
        )

    def fill_list(self, arguments: Values) -> None:
        self.most_arguments = max(self.most_arguments, len(arguments))
        for slot, value in enumerate(arguments):
            self.do(f"store {value}, {self.byte(Value('%list', 'pointer'), 8 * slot)}")

    def locate(self, buffer: Buffer) -> Value:
        if buffer.home == "array":
            return self.field(Value("%arrays", "pointer"), 8 * buffer.slot)
        if buffer.home != "arena":
            return self.field(BINDINGS, 8 * self.slots.of(buffer))
        offset = self.field(BINDINGS, 8 * self.slots.of(buffer), "int64")
        return self.offset(Value("%workspace", "pointer"), "uint8", offset)
