"""The instructions that multiply two vectors of words and add up each lane's parts."""

from __future__ import annotations

import llvmlite.binding as llvm

from netkiln.engines.native.codegen.builder import FunctionBuilder, Value, constant
from netkiln.engines.native.lower.words import BYTES
from netkiln.engines.native.target import Target


def add_dot(
    b: FunctionBuilder, target: Target, function: str, total: Value, *words: Value
) -> Value:
    """`total` plus the function of two words, at any width."""
    lanes, width = target.vector_bytes // 4, total.width
    if width == lanes:
        add = _add_bytes if function == BYTES else _add_halves
        return add(b, target, total, *(b.splat(x, width) for x in words))
    result = Value("poison", total.dtype, width)
    for start in range(0, width, lanes):
        picks = [min(start + lane, width - 1) for lane in range(lanes)]
        parts = (b.shuffle(x, x, picks) if x.width > 1 else x for x in (total, *words))
        part = add_dot(b, target, function, *(b.splat(x, lanes) for x in parts))
        part = b.shuffle(part, part, [lane % lanes for lane in range(width)])
        kept = [lane + width * (lane >= start) for lane in range(width)]
        result = b.shuffle(result, part, kept) if start else part
    return result


def _add_bytes(b: FunctionBuilder, target: Target, total: Value, x: Value, y: Value) -> Value:
    """The bytes of x have seven bits, so they are signed or unsigned alike, and none saturates."""
    lanes, bits = total.width, 32 * total.width
    if target.has("avx512vnni", "avxvnni"):
        # Intel Macs have an older LLVM, where it takes the bytes as words.
        factors = _as(b, "i8", 4, x, y) if llvm.llvm_version_info >= (22,) else [x, y]
        return _call(b, f"x86.avx512.vpdpbusd.{bits}", total, total, *factors)
    if target.has("dotprod"):
        return _call(b, "aarch64.neon.sdot.v4i32.v16i8", total, total, *_as(b, "i8", 4, x, y))
    if target.has_avx2:
        names = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        if bits == 512:
            names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
        ones = Value("splat (i16 1)", "i16", 2 * lanes)
        pairs = _call(b, f"x86.{names[0]}", ones, *_as(b, "i8", 4, x, y))
        return b.binary("add", total, _call(b, f"x86.{names[1]}", total, pairs, ones))
    halves = (_signed_halves(b, z, 8) for z in _as(b, "i16", 2, x, y))
    pairs = b.binary("add", *(b.binary("mul", *factors) for factors in zip(*halves)))
    low, high = _signed_halves(b, b.pure(f"bitcast {pairs} to {x.type}", "int32", lanes, pairs), 16)
    return b.binary("add", total, b.binary("add", low, high))


def _add_halves(b: FunctionBuilder, target: Target, total: Value, x: Value, y: Value) -> Value:
    name = (
        "aarch64.neon.bfdot.v4f32.v8bf16" if target.has("bf16") else "x86.avx512bf16.dpbf16ps.512"
    )
    return _call(b, name, total, total, *_as(b, "bfloat", 2, x, y))


def bfloat16_bits(b: FunctionBuilder, x: Value) -> Value:
    """The upper half of a float32, rounded to the nearest even, in the lower half of an int32."""

    def op(opcode: str, bits: Value, number: int) -> Value:
        return b.binary(opcode, bits, constant(number, "int32", x.width))

    bits = b.convert("bitcast", x, "int32")
    raised = b.binary("add", op("add", bits, 0x7FFF), op("and", op("lshr", bits, 16), 1))
    is_nan = b.binary("fcmp uno", x, x)
    return b.select(is_nan, constant(0x7FC0, "int32", x.width), op("lshr", raised, 16))


def _signed_halves(b: FunctionBuilder, x: Value, bits: int) -> tuple[Value, Value]:
    shift = constant(bits, x.dtype, x.width)
    return b.binary("ashr", b.binary("shl", x, shift), shift), b.binary("ashr", x, shift)


def _as(b: FunctionBuilder, part: str, count: int, *words: Value) -> list[Value]:
    width = count * words[0].width
    return [b.pure(f"bitcast {x} to <{width} x {part}>", part, width, x) for x in words]


def _call(b: FunctionBuilder, name: str, like: Value, *operands: Value) -> Value:
    call = f"call {like.type} @llvm.{name}({', '.join(map(str, operands))})"
    return b.pure(call, like.dtype, like.width, *operands)
