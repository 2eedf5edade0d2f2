"""LLVM functions that run a plan on one thread, at sizes and places that are known beforehand.

They need no bindings, no pool and no Python, and so can be linked into any program.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native import kernels as k
from netkiln.engines.native.codegen.builder import Value, Values, constant
from netkiln.engines.native.codegen.module import Driver, Module, Slots
from netkiln.engines.native.codegen.support import mode_functions
from netkiln.engines.native.expression import Buffer
from netkiln.ir.sizes import Size


class Place(NamedTuple):
    """Where a buffer lies: so many bytes on from a pointer, which is given as LLVM's text."""

    base: str
    offset: int = 0


class Standalone(Module):
    """A module whose own functions are all internal, so that several can be linked together."""

    def __init__(self, plan: k.Plan) -> None:
        super().__init__(plan, Slots((), plan), None)

    def scratch_bytes(self, items: Sequence[k.Item]) -> int:
        return max((self.code(x).scratch_bytes for x in k.kernels(items)), default=CACHE_LINE)

    def add_function(
        self,
        name: str,
        parameters: Sequence[str],
        items: Sequence[k.Item],
        places: Mapping[Buffer, Place],
    ) -> None:
        """`i64 name(pointers..., ptr %scratch)` gives 0, or c + 1 if check c failed."""
        driver, pointers = _Driver(self, places), [f"ptr {x}" for x in (*parameters, "%scratch")]
        driver.sequence(items)
        signature = f"({', '.join(pointers)})"
        self.definitions[driver.definition(f"i64 {name}.body{signature}", "ret i64 0")] = None
        self.definitions[_FLUSHING.format(name=name, signature=signature)] = None

    def text(self, public: Sequence[str]) -> str:
        own = self.parts.module([*self.definitions, mode_functions(self.plan.target)])
        return "\n".join([own.replace("define dso_local", "define internal"), *public])


_FLUSHING = """
define internal i64 {name}{signature} {{
  %mode = call i64 @flush_denormals()
  %status = call i64 {name}.body{signature}
  call void @restore_mode(i64 %mode)
  ret i64 %status
}}
"""


class _Driver(Driver):
    def __init__(self, module: Module, places: Mapping[Buffer, Place]) -> None:
        super().__init__(module, "%scratch")
        self.places = places

    def unbound(self, name: str) -> Value:
        return constant(self.plan.bucket[name][1])

    def locate(self, buffer: Buffer) -> Value:
        base, offset = self.places[buffer]
        return self.byte(Value(base, "pointer"), offset)

    def listen(self) -> None:
        """There is no Ctrl-C to listen for."""

    def dispatch(
        self, item: k.Item, name: str, arguments: Values, units: Size, pool: Value, ticks: str
    ) -> None:
        self.fill_list(arguments)
        self.do("store i64 -1, ptr %scratch")  # it holds no panels yet
        self.do(f"call void {name}(ptr %list, i64 0, {self.integer(units)}, ptr %scratch)")
