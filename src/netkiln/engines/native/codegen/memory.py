"""The instructions for a kernel's expressions, with vector loads and stores at any stride."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple, TypeAlias

from netkiln.engines.base import CACHE_LINE
from netkiln.engines.native.codegen import arithmetic, dots
from netkiln.engines.native.codegen.builder import IndexBuilder, Value, constant, type_text
from netkiln.engines.native.expression import RARELY, UNLESS_ZERO, Buffer, Expr
from netkiln.engines.native.kernels import Bucket, Store
from netkiln.engines.native.lower.words import PARTS
from netkiln.engines.native.target import Target
from netkiln.ir.sizes import Size, coefficient, substitute, symbol, symbols_of, terms_of

Position: TypeAlias = Mapping[str, Size]

LANE = "lane"
"""The symbol for an element's position in its vector."""


class Storage(NamedTuple):
    """Memory that holds one dtype."""

    base: Value
    dtype: str
    changes: bool = True
    """Whether the kernel reads what it wrote there, so that loads must stay where they stand."""


class KernelBuilder(IndexBuilder):
    """Builds `void kernel(ptr arguments, i64 begin, i64 end, ptr scratch)`.

    `arguments` lists the buffers and sizes that it uses, in order of first use. Kernels that differ
    only in those have the same text, and are compiled once.
    """

    def __init__(self, target: Target, bucket: Bucket, accumulated: Collection[Buffer]) -> None:
        super().__init__()
        self.target, self.bucket = target, bucket
        self.arguments: list[Buffer | str] = []
        self.known: dict[Hashable, Value] = {}
        """Arguments, and addresses without their constant. Each symbol here has one meaning."""
        self.accumulated = accumulated
        self.journal: Buffer | None = None
        self.scratch_bytes = CACHE_LINE  # the first line says which panels the rest holds

    def argument(self, what: Buffer | str, dtype: str) -> Value:
        if what not in self.known:
            slot = self.offset(
                Value("%arguments", "pointer"), "int64", constant(len(self.arguments))
            )
            self.arguments.append(what)
            self.known[what] = self.pure(f"load {type_text(dtype)}, {slot}", dtype, 1)
        return self.known[what]

    def unbound(self, name: str) -> Value:
        return self.argument(name, "int64")

    def region(self, buffer: Buffer) -> Storage:
        return Storage(self.argument(buffer, "pointer"), buffer.dtype, buffer in self.accumulated)

    def scratch(self, dtype: str, size_bytes: int) -> Storage:
        """Memory that belongs to the running thread."""
        base = self.offset(Value("%scratch", "pointer"), "uint8", constant(self.scratch_bytes))
        self.scratch_bytes += -(-size_bytes // CACHE_LINE) * CACHE_LINE
        return Storage(base, dtype)

    def per_lane(self, size: Size, width: int) -> Size:
        """`size`, with `LANE` standing for a vector of this width."""
        if width == 1:
            return substitute(size, {LANE: 0})
        lanes = f"<{', '.join(f'i64 {lane}' for lane in range(width))}>"
        self.symbols[f"{LANE}{width}"] = Value(lanes, "int64", width)
        return substitute(size, {LANE: symbol(f"{LANE}{width}")})

    def stride(self, offset: Size, width: int) -> Size | None:
        """From one lane to the next; None where that varies."""
        if width == 1:
            return 0
        if any(
            name in self.symbols and self.symbols[name].width > 1 for name in symbols_of(offset)
        ):
            return None
        return coefficient(offset, LANE)

    def load(
        self, region: Storage, offset: Size, width: int = 1, mask: Value | None = None
    ) -> Value:
        """A value that is the same in every lane comes as a scalar.

        Masked lanes read the region's first element. LLVM's own masked loads would be faster, but
        some of them abort its code generator.
        """
        dtype, stride = _in_memory(region.dtype), self.stride(offset, width)

        def at(pointer: Value, width: int) -> Value:
            instruction = f"load {type_text(dtype, width)}, {pointer}, align 1"
            if region.changes:
                return self.effect(instruction, dtype, width)
            return self.read(instruction, dtype, width, pointer)

        if mask is None and stride in (0, 1):
            value = at(self.pointer(region, offset), width if stride else 1)
        else:
            value = Value("poison", dtype, width)
            for lane, pointer in enumerate(self.pointers(region, offset, width, mask)):
                value = self.insert(value, at(pointer, 1), lane)
        if dtype != region.dtype:
            return self.binary("icmp ne", value, constant(0, dtype, value.width))
        return value

    def store(self, value: Value, region: Storage, offset: Size, width: int = 1) -> None:
        value, stride = self.splat(value, width), self.stride(offset, width)
        if value.dtype == "bool":
            value = self.convert("zext", value, "uint8")
        if width == 1 or stride == 1:
            self.do(f"store {value}, {self.pointer(region, offset)}, align 1")
            return
        for lane in range(width):
            one = self.shuffle(value, value, [lane])
            pointer = self.pointer(region, substitute(offset, {LANE: lane}))
            self.do(f"store {one}, {pointer}, align 1")

    def save(self, buffer: Buffer, offset: Size, width: int) -> None:
        """Put into the journal, if there is one, what a store would overwrite."""
        if self.journal is None:
            return
        journal, base = self.region(self.journal).base, self.region(buffer).base
        run = width if self.stride(offset, width) == 1 else 1
        for lane in range(0, width, run):
            start = self.integer(substitute(offset, {LANE: lane}) * buffer.itemsize)
            place = f"{start}, i64 {run * buffer.itemsize}"
            self.do(f"call void @save({journal}, {base}, i64 {buffer.span_bytes}, {place})")

    def prefetch(self, load: Expr, at: Position, axis: str, count: int) -> None:
        """Fetch `count` elements along an axis into the second-level cache. Any address is safe."""
        for start in range(0, count, CACHE_LINE // load.buffer.itemsize):
            offset = substitute(load.indices[0], {**at, axis: at[axis] + start})
            pointer = self.pointer(self.region(load.buffer), offset)
            self.do(f"call void @llvm.prefetch({pointer}, i32 0, i32 2, i32 1)")

    def pointer(self, region: Storage, offset: Size) -> Value:
        """To the first lane."""
        dtype, terms = _in_memory(region.dtype), dict(terms_of(offset))
        displacement = terms.pop((), 0)
        key = region.base, dtype, *terms.items()
        if key not in self.known:
            moving = substitute(offset, {LANE: 0}) - displacement
            self.known[key] = self.address(region.base, dtype, moving)
        return self.offset(self.known[key], dtype, constant(displacement))

    def pointers(
        self, region: Storage, offset: Size, width: int, mask: Value | None
    ) -> list[Value]:
        """To each lane."""
        if mask is None and self.stride(offset, width) is not None:
            return [self.pointer(region, substitute(offset, {LANE: n})) for n in range(width)]
        offsets = self.splat(self.integer(self.per_lane(offset, width)), width)
        if mask is not None:
            offsets = self.select(mask, offsets, constant(0, "int64", width))
        lanes = (self.shuffle(offsets, offsets, [lane]) for lane in range(width))
        return [self.offset(region.base, _in_memory(region.dtype), lane) for lane in lanes]


def _in_memory(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def in_lanes(start: Size) -> Size:
    """The position of an axis along which a vector runs."""
    return start + symbol(LANE)


class Point:
    """Evaluates expressions at one position of the loops. Those in `given` are known already."""

    def __init__(
        self,
        builder: KernelBuilder,
        at: Position,
        width: int,
        given: Mapping[Expr, Value] | None = None,
        mask: Value | None = None,
    ) -> None:
        self.b, self.at, self.width, self.mask = builder, at, width, mask
        self.known = dict(given or {})

    def value(self, x: Expr) -> Value:
        if x not in self.known:
            self.known[x] = self.compute(x)
        return self.known[x]

    def offset(self, load: Expr) -> Size:
        return substitute(load.indices[0], self.at)

    def store(self, store: Store, value: Value) -> None:
        point = self.looked_up(store.place) if store.place.op == "lookup" else self
        offset = point.offset(store.target)
        self.b.save(store.buffer, offset, self.width)
        self.b.store(value, self.b.region(store.buffer), offset, self.width)

    def compute(self, x: Expr) -> Value:
        b = self.b
        match x.op:
            case "literal":
                return constant(x.detail, x.dtype)
            case "index":
                return arithmetic.cast(b, b.integer(self.per_lane(x.indices[0])), x.dtype)
            case "load":
                return b.load(b.region(x.buffer), self.offset(x), self.width, self.mask)
            case "apply" if x.detail == "cast":
                return arithmetic.cast(b, self.value(x.operands[0]), x.dtype)
            case "apply" if x.detail == "twice_sign" and x.operands[0].detail == "subtract":
                left, right = map(self.value, x.operands[0].operands)
                return arithmetic.twice_sign_between(b, left, right, b.target.has_avx2)
            case "apply" if x.detail in (RARELY, UNLESS_ZERO):
                return arithmetic.apply(
                    b, "where", *map(self.value, x.operands), constant(0, x.dtype)
                )
            case "apply" if x.detail == "bfloat16":
                return dots.bfloat16_bits(b, self.value(x.operands[0]))
            case "apply" if x.detail in PARTS:
                zero = constant(0, x.dtype, self.width)
                return dots.add_dot(b, b.target, x.detail, zero, *map(self.value, x.operands))
            case "apply":
                return arithmetic.apply(b, x.detail, *map(self.value, x.operands))
            case "lookup":
                return self.looked_up(x).value(x.operands[1])
            case "guard":
                return self.guarded(x)
        raise NotImplementedError(x.op)

    def per_lane(self, index: Size) -> Size:
        return self.b.per_lane(substitute(index, self.at), self.width)

    def looked_up(self, x: Expr) -> Point:
        b, index = self.b, arithmetic.cast(self.b, self.value(x.operands[0]), "int64")
        index = arithmetic.apply(b, "minimum", index, b.integer(x.indices[0] - 1))
        index = arithmetic.apply(b, "maximum", index, constant(0))
        outer = {y: value for y, value in self.known.items() if x.detail not in y.symbols}
        return Point(b, {**self.at, x.detail: b.named(index)}, self.width, outer, self.mask)

    def guarded(self, x: Expr) -> Value:
        """A branch where all lanes hold, and slow masked loads for the vectors at an edge."""
        b, (inside, outside) = self.b, x.operands
        holds = b.all_hold(map(self.per_lane, x.indices))
        if holds is None:
            return self.value(inside)

        def under(mask: Value | None) -> Value:
            value = Point(b, self.at, self.width, self.known, mask).value(inside)
            return b.splat(value, self.width)

        otherwise = b.splat(self.value(outside), self.width)
        if holds.width > 1 and self.mask is not None:
            return b.select(holds, under(b.binary("and", self.mask, holds)), otherwise)
        if holds.width > 1:
            some, mask = b.across("or", holds), holds
            holds = b.across("and", mask)
            (otherwise,) = b.when(
                b.binary("xor", some, holds),
                lambda: [b.select(mask, under(mask), otherwise)],
                [otherwise],
            )
        return b.when(holds, lambda: [under(self.mask)], [otherwise])[0]
