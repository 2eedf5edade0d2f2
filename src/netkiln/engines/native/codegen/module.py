"""A whole program as one module: its kernels, and the function `run` that calls them in order.

    i64 run((None, bindings, workspace, team, ticks, calls))

It takes one Python tuple, since ctypes is slow to convert each argument. `calls` is a tuple of
`count` tuples, each of the arguments and results of one run of the program. All else is a NumPy
array. `interface.py` describes the bindings. `workspace` is the calling thread's scratch memory
followed by the arena. `team` and `ticks` (a counter for each kernel) may be None. The result is 0
if all went well. If check c failed in call i, which ends the series, it is (c + 1) * count + i.
"""

from __future__ import annotations

from collections.abc import Sequence

from netkiln.engines.native.codegen import support
from netkiln.engines.native.codegen.bindings import GIVE_WAY, BoundBuilder, Slots, generate_place
from netkiln.engines.native.codegen.builder import METADATA, Value, Values, constant
from netkiln.engines.native.codegen.denormals import mode_functions
from netkiln.engines.native.codegen.kernel import SIGNATURE, KernelCode, generate_kernel
from netkiln.engines.native.codegen.teamwork import THREADS
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.planning.plan import Plan
from netkiln.engines.native.schedule import Gate, Item, Kernel, Loop, Section, Share
from netkiln.ir.sizes import Size, symbol

ITEMS_A_DRIVER = 64
"""Allocating a function's registers takes quadratic time, so a long program is a chain of them."""


def generate_module(plan: Plan, sizes: Sequence[str], states: int) -> str:
    slots = Slots(sizes, plan.arena, states)
    module = _Module(plan, slots)
    starts = range(0, max(len(plan.items), 1), ITEMS_A_DRIVER)
    for start in starts:
        driver, end = _Driver(module, "%workspace"), start + ITEMS_A_DRIVER
        driver.sequence(plan.items[start:end])
        rest = driver.effect(f"call {_drive(end)}", "int64") if end in starts else constant(0)
        module.definitions[driver.definition(_drive(start), f"ret {rest}")] = None
    fixed = support.DISPATCH, mode_functions(plan.target), support.RUN, METADATA
    return "\n".join([*module.definitions, generate_place(plan.arena, slots), *fixed])


def _drive(start: int) -> str:
    """The function that runs the items from this one on."""
    return f"i64 @drive{start}(ptr %arrays, ptr %bindings, ptr %workspace, ptr %team, ptr %ticks)"


class _Module:
    def __init__(self, plan: Plan, slots: Slots) -> None:
        self.plan, self.slots = plan, slots
        self.numbers = {kernel: number for number, kernel in enumerate(plan.tilings)}
        self.codes: dict[Kernel, KernelCode] = {}
        self.names: dict[str, str] = {}
        self.definitions: dict[str, None] = {}

    def code(self, kernel: Kernel) -> KernelCode:
        original = self.plan.originals.get(kernel, kernel)
        if original not in self.codes:
            self.codes[original] = generate_kernel(
                original, self.plan.tilings[original], self.plan.target, self.plan.bucket
            )
        own: dict[Buffer | str, Buffer] = dict(zip(original.buffers, kernel.buffers))
        code = self.codes[original]
        return code._replace(arguments=[own.get(x, x) for x in code.arguments])

    def define(self, code: KernelCode) -> str:
        """The name of the function with this code."""
        if code.body not in self.names:
            name = self.names[code.body] = f"@kernel{len(self.names)}"
            bits = 8 * self.plan.target.vector_bytes
            widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
            text = f"define internal void {name}{SIGNATURE} nounwind {widths} {{\n{code.body}\n}}"
            self.definitions |= dict.fromkeys([*sorted(code.declarations), text])
        return self.names[code.body]


class _Driver(BoundBuilder):
    """A function that calls kernels: the whole program's, or those of one thread's share."""

    def __init__(self, module: _Module, scratch: str) -> None:
        super().__init__(module.slots)
        self.module, self.plan, self.scratch = module, module.plan, scratch
        self.most_arguments = 1

    def definition(self, head: str, last: str, first: str = "") -> str:
        # It only moves addresses, and compiles fastest without optimisation.
        return (
            f"define internal {head} noinline optnone {{\ntop:\n"
            f"%list = alloca i64, i64 {self.most_arguments}, align 64\n{first}\n"
            f"br label %entry\n{self.text()}\n{last}\n}}"
        )

    def sequence(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, Kernel):
                self.call(item)
            elif isinstance(item, Loop):
                self.repeat(item)
            elif isinstance(item, Share):
                self.share(item)
            elif isinstance(item, Section):
                self.locked(item)
            elif isinstance(item, Gate):
                self.gate(item)

    def locked(self, section: Section) -> None:
        lock = self.locate(section.lock)
        give_way = self.follow(Value("%bindings", "pointer"), 8 * self.slots.of(GIVE_WAY))
        self.module.definitions[support.ACQUIRE] = None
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
        code = self.module.code(kernel)
        arguments = [
            self.locate(x) if isinstance(x, Buffer) else self.integer(symbol(x))
            for x in code.arguments
        ]
        ticks = f"ptr %ticks, i64 {self.module.numbers[kernel]}"
        self.dispatch(
            kernel,
            self.module.define(code),
            arguments,
            code.units,
            Value("%team", "pointer"),
            ticks,
        )

    def share(self, share: Share) -> None:
        """To the team it is one more kernel, whose units are groups of examples."""
        inner, units = _Driver(self.module, "%scratch"), share.batch // share.unit
        begin, end = (inner.named(Value(name, "int64")) for name in ("%begin", "%end"))
        is_last = inner.binary("icmp eq", inner.integer(end), inner.integer(units))
        stop = inner.select(is_last, inner.integer(share.batch), inner.integer(end * share.unit))
        inner.symbols[share.first] = inner.integer(begin * share.unit)
        inner.symbols[share.rows] = inner.binary("sub", stop, inner.symbols[share.first])
        inner.sequence(share.body)
        name = f"@share.{share.first}"
        self.module.definitions[
            inner.definition(f"void {name}{SIGNATURE}", "ret void", support.UNPACK)
        ] = None
        handed = [Value(x, "pointer") for x in ("%arrays", "%bindings", "%workspace", "%ticks")]
        team, nobody = Value("%team", "pointer"), Value("null", "pointer")
        threads = self.when(
            self.binary("icmp ne", team, nobody),
            lambda: [self.effect(f"load i64, {self.byte(team, 8 * THREADS)}", "int64")],
            [constant(1)],
        )
        # With many more threads than units, the caller runs the loop and they share its kernels.
        by_kernel = self.binary("icmp sge", threads[0], self.integer(2 * units))
        handed.append(self.select(by_kernel, team, nobody))
        self.dispatch(
            share, name, handed, units, self.select(by_kernel, nobody, team), "ptr null, i64 0"
        )

    def dispatch(
        self, item: Item, name: str, arguments: Values, units: Size, team: Value, ticks: str
    ) -> None:
        self.most_arguments = max(self.most_arguments, len(arguments))
        for slot, value in enumerate(arguments):
            self.do(f"store {value}, {self.byte(Value('%list', 'pointer'), 8 * slot)}")
        self.do(
            f"call void @dispatch(ptr {name}, ptr %list, {self.integer(units)}, "
            f"i64 {self.plan.pieces.get(item, 1)}, ptr {self.scratch}, {team}, {ticks})"
        )

    def locate(self, buffer: Buffer) -> Value:
        if buffer.home == "array":
            array = self.follow(Value("%arrays", "pointer"), support.TUPLE_ITEMS + 8 * buffer.slot)
            return self.follow(array, support.ARRAY_DATA)
        bound = self.follow(Value("%bindings", "pointer"), 8 * self.slots.of(buffer))
        if buffer.home != "arena":
            return bound
        offset = self.convert("ptrtoint", bound, "int64")
        return self.offset(Value("%workspace", "pointer"), "uint8", offset)

    def byte(self, base: Value, offset: int) -> Value:
        return self.effect(f"getelementptr i8, {base}, i64 {offset}", "pointer")

    def follow(self, base: Value, offset: int) -> Value:
        return self.effect(f"load ptr, {self.byte(base, offset)}", "pointer")
