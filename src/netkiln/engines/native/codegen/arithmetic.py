"""The instructions for each elementwise function, on scalars and vectors alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netkiln.engines.native.codegen.builder import FunctionBuilder, Value, constant
from netkiln.ir.dtypes import FLOATS, SIGNED, itemsize

# For floats, signed integers, and the rest.
_OPCODES = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv",) * 3,
    "fmod": ("frem",) * 3,
    "and": ("and",) * 3,
    "or": ("or",) * 3,
    "xor": ("xor",) * 3,
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {
    "sqrt": "sqrt",
    "root": "sqrt",
    "floor": "floor",
    "round": "rint",
    "sin": "sin",
    "cos": "cos",
    "power": "pow",
}
_POLYNOMIALS = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf")


def apply(b: FunctionBuilder, function: str, *operands: Value) -> Value:
    """No multiplication is fused with an addition here, so a recomputed value has the same bits."""
    width = max(x.width for x in operands)
    if function == "where":
        return b.select(operands[0], *(b.splat(x, width) for x in operands[1:]))
    x, *others = operands = tuple(b.splat(x, width) for x in operands)
    is_float = x.dtype in FLOATS
    zero = constant(0, x.dtype, width)
    if function in _OPCODES:
        kind = 0 if is_float else 1 if x.dtype in SIGNED else 2
        return b.binary(_OPCODES[function][kind], *operands)
    if function in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[function], *operands)
    if (function, x.dtype) == ("erf", "float64"):
        return _libm_erf(b, x)
    if function in _POLYNOMIALS:
        result: Value = getattr(Transcendental(b, x), function)(x)
        return result
    match function:
        case "negative":
            return b.pure(f"fneg {x}", x.dtype, width, x) if is_float else b.binary("sub", zero, x)
        case "not":
            return b.binary("xor", x, constant(1 if x.dtype == "bool" else -1, x.dtype, width))
        case "relu":
            return b.select(apply(b, "less", x, zero), zero, x)
        case "abs" if is_float:
            return b.intrinsic("fabs", x)
        case "abs":
            return b.select(apply(b, "less", x, zero), apply(b, "negative", x), x)
        case "sign" if is_float:
            unit = b.intrinsic("copysign", constant(1, x.dtype, width), x)
            return b.select(b.binary("fcmp one", x, zero), unit, x)
        case "twice_sign":
            two = b.intrinsic("copysign", constant(2, x.dtype, width), x)
            return b.select(apply(b, "equal", x, zero), zero, two)
        case "sign":
            signs = (cast(b, apply(b, "less", *pair), x.dtype) for pair in ((zero, x), (x, zero)))
            return b.binary("sub", *signs)
        case "maximum" | "minimum":
            (y,) = others
            wins = apply(b, "less", *((y, x) if function == "maximum" else (x, y)))
            chosen = b.select(wins, x, y)
            return b.select(b.binary("fcmp uno", x, x), x, chosen) if is_float else chosen
        case "shift_left" | "shift_right":
            bits = constant(8 * itemsize(x.dtype) - 1, x.dtype, width)
            opcode = "shl" if function == "shift_left" else "ashr" if x.dtype in SIGNED else "lshr"
            return b.binary(opcode, x, b.binary("and", others[0], bits))
        case "floor_divide":
            return _floor_divide(b, x, others[0])
    raise NotImplementedError(function)


def twice_sign_between(b: FunctionBuilder, x: Value, y: Value, has_avx2: bool) -> Value:
    """twice_sign(x - y). AVX2 negates the bits of 2.0 as an integer, which gives those of -2.0."""
    if not (has_avx2 and x.dtype == "float32" and max(x.width, y.width) == 8):
        return apply(b, "twice_sign", apply(b, "subtract", x, y))
    # The difference must not be -0. The operand that changes less often sees to that.
    moving, invariant, two = (x, y, 2) if x.depth > y.depth else (y, x, -2)
    difference = apply(b, "add", moving, apply(b, "subtract", constant(0, x.dtype), invariant))
    bits = (b.convert("bitcast", z, "int32") for z in (constant(two, x.dtype, 8), difference))
    return b.convert("bitcast", b.intrinsic("x86.avx2.psign.d", *bits), x.dtype)


def accumulate(b: FunctionBuilder, function: str, total: Value, *factors: Value) -> Value:
    """Fold a term, or the product of two factors, into a running total."""
    if len(factors) == 2:
        return b.intrinsic("fmuladd", *(b.splat(x, total.width) for x in factors), total)
    return apply(b, function, factors[0], total)


def across_lanes(b: FunctionBuilder, function: str, x: Value) -> Value:
    """Reduce a vector whose width is a power of two."""
    while x.width > 1:
        half = x.width // 2
        x = apply(b, function, b.shuffle(x, x, range(half)), b.shuffle(x, x, range(half, x.width)))
    return x


def cast(b: FunctionBuilder, x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return apply(b, "not_equal", x, constant(0, x.dtype))
    old, new = (0 if name == "bool" else itemsize(name) for name in (x.dtype, dtype))
    if x.dtype in FLOATS and dtype in FLOATS:
        return b.convert("fpext" if new > old else "fptrunc", x, dtype)
    if (x.dtype, dtype) == ("float32", "int32"):  # LLVM would saturate one lane at a time
        lowest = constant(-(2**31), x.dtype, x.width)
        whole = b.convert("fptosi", b.select(apply(b, "less", lowest, x), x, lowest), dtype)
        fits = apply(b, "less", x, constant(2**31, x.dtype))
        whole = b.select(fits, whole, constant(2**31 - 1, dtype, x.width))
        return b.select(apply(b, "equal", x, x), whole, constant(0, dtype, x.width))
    if x.dtype in FLOATS:
        return b.intrinsic("fptosi.sat" if dtype in SIGNED else "fptoui.sat", x, dtype=dtype)
    if dtype in FLOATS:
        return b.convert("sitofp" if x.dtype in SIGNED else "uitofp", x, dtype)
    if old == new:
        return x._replace(dtype=dtype)
    return b.convert("trunc" if new < old else "sext" if x.dtype in SIGNED else "zext", x, dtype)


def _floor_divide(b: FunctionBuilder, x: Value, y: Value) -> Value:
    """Division by 0, and of the lowest value by -1, would trap."""
    zero, one = (constant(number, x.dtype, x.width) for number in (0, 1))
    by_zero = apply(b, "equal", y, zero)
    if x.dtype not in SIGNED:
        return b.select(by_zero, zero, b.binary("udiv", x, b.select(by_zero, one, y)))
    trivial = b.binary("or", by_zero, apply(b, "equal", y, constant(-1, x.dtype)))
    divisor = b.select(trivial, one, y)
    quotient = b.binary("sdiv", x, divisor)
    inexact = apply(b, "not_equal", b.binary("mul", quotient, divisor), x)
    rounded_up = b.binary("and", inexact, apply(b, "less", b.binary("xor", x, divisor), zero))
    floored = b.binary("sub", quotient, cast(b, rounded_up, x.dtype))
    return b.select(trivial, b.binary("mul", x, y), floored)


def _libm_erf(b: FunctionBuilder, x: Value) -> Value:
    b.declarations.add("declare double @erf(double) nounwind memory(none)")
    if x.width == 1:
        return b.pure(f"call double @erf({x})", x.dtype, 1, x)
    result = Value("poison", x.dtype, x.width)
    for lane in range(x.width):
        result = b.insert(result, _libm_erf(b, b.shuffle(x, x, [lane])), lane)
    return result


class _Format(NamedTuple):
    integer: str
    mantissa_bits: int
    bias: int
    exp_limit: float
    """exp is zero or infinite beyond plus or minus this."""
    exp_degree: int
    log_terms: int
    ln2_high: float
    """ln 2, with enough trailing zero bits that its product with any exponent is exact."""
    ln2_low: float


_FORMATS = {
    "float32": _Format("int32", 23, 127, 104, 7, 4, 0.693359375, -2.1219444005469058e-4),
    "float64": _Format("int64", 52, 1023, 746, 13, 10, 0.6931471803691238, 1.9082149292705877e-10),
}

# A weighted least-squares fit of -log(1 - erf(x)) / x on [0, 4], lowest power first.
_ERF = (
    1.12837918,
    0.63661886,
    0.102784596,
    -0.0191849825,
    -8.94860443e-05,
    0.00158472733,
    -0.000581787047,
    0.000101696878,
    -7.29606407e-06,
)


class Transcendental:
    """Polynomials, as LLVM has no vector exp or log. All pass NaN on and are good to a few ulp."""

    def __init__(self, builder: FunctionBuilder, like: Value) -> None:
        self.b, self.dtype, self.width = builder, like.dtype, like.width
        self.format = _FORMATS[like.dtype]
        self.overflow = (self.format.bias + 1.4) * math.log(2)
        """exp of this is infinite, while half of it is not."""

    def exp(self, x: Value) -> Value:
        power, rest = self.reduced(self.clamp(x, -self.format.exp_limit, self.format.exp_limit))
        # In two factors, each of which is a normal number.
        half = self.b.binary("ashr", power, self.integer(1))
        scale = self.power_of_two(half)
        other = self.power_of_two(self.b.binary("sub", power, half))
        return self.op("fmul", self.fma(rest, scale, scale), other)

    def expm1(self, x: Value) -> Value:
        power, rest = self.reduced(self.clamp(x, -40, self.overflow))
        half = self.power_of_two(self.b.binary("sub", power, self.integer(1)))
        return self.op("fmul", self.fma(half, rest, self.op("fsub", half, 0.5)), 2)

    def tanh(self, x: Value) -> Value:
        """g / (g + 1) for g = expm1(2|x|) / 2. It flattens out, so ln 2 needs no second part."""
        b, f = self.b, self.format
        size = self.at_most(b.intrinsic("fabs", x), 20)
        magic = 1.5 * 2**f.mantissa_bits + f.bias  # its low bits become a biased exponent
        shifted = self.fma(size, 2 / math.log(2), magic)
        r = self.fma(self.op("fsub", shifted, magic), -math.log(2) / 2, size)
        taylor = [2 ** (k - 1) / math.factorial(k) for k in range(2, f.exp_degree + 1)]
        rest = self.fma(self.op("fmul", r, r), self.polynomial(r, taylor), r)
        bits = b.binary(
            "shl", b.convert("bitcast", shifted, f.integer), self.integer(f.mantissa_bits)
        )
        scale = b.convert("bitcast", bits, self.dtype)
        grown = self.fma(scale, rest, self.fma(scale, 0.5, -0.5))
        return b.intrinsic("copysign", self.op("fdiv", grown, self.op("fadd", grown, 1)), x)

    def sigmoid(self, x: Value) -> Value:
        """0.5 / (0.5 + exp(-x) / 2). At the upper clamp that is denormal, and is flushed."""
        power, rest = self.reduced(self.clamp(self.op("fsub", -0.0, x), -40, self.overflow))
        half = self.power_of_two(self.b.binary("sub", power, self.integer(1)))
        return self.op("fdiv", 0.5, self.op("fadd", self.fma(rest, half, half), 0.5))

    def erf(self, x: Value) -> Value:
        size = self.at_most(self.b.intrinsic("fabs", x), 4)
        exponent = self.op("fmul", size, self.polynomial(size, [-c for c in _ERF]))
        return self.b.intrinsic("copysign", self.expm1(exponent), x)

    def log(self, x: Value) -> Value:
        """With x = 2^n m and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
        b, f = self.b, self.format
        sqrt_half = self.integer(np.array(0.5**0.5, self.dtype).view(f.integer).item())
        shifted = b.binary("sub", b.convert("bitcast", x, f.integer), sqrt_half)
        power = b.binary("ashr", shifted, self.integer(f.mantissa_bits))
        power = power if f.integer == "int32" else b.convert("trunc", power, "int32")
        n = b.convert("sitofp", power, self.dtype)
        fraction = b.binary("and", shifted, self.integer(2**f.mantissa_bits - 1))
        m = b.convert("bitcast", b.binary("add", fraction, sqrt_half), self.dtype)
        s = self.op("fdiv", self.op("fsub", m, 1), self.op("fadd", m, 1))
        square = self.op("fmul", s, s)
        series = self.polynomial(square, [2 / (2 * k + 3) for k in range(f.log_terms)])
        small = self.fma(self.op("fmul", s, square), series, self.op("fmul", n, f.ln2_low))
        result = self.fma(n, f.ln2_high, self.fma(s, 2, small))
        result = self.where("ueq", x, math.inf, x, result)
        return self.where("olt", x, 0, math.nan, self.where("oeq", x, 0, -math.inf, result))

    def log1p(self, x: Value) -> Value:
        rounded = self.op("fadd", x, 1)
        lost = self.op("fdiv", self.op("fsub", x, self.op("fsub", rounded, 1)), rounded)
        return self.op("fadd", self.log(rounded), self.where("uno", lost, 0, 0, lost))

    def reduced(self, x: Value) -> tuple[Value, Value]:
        """The integer n and the value exp(r) - 1, for x = n ln 2 + r."""
        f = self.format
        # Adding this leaves the rounded number in the low bits.
        magic = self.number(1.5 * 2**f.mantissa_bits)
        shifted = self.fma(x, 1 / math.log(2), magic)
        n = self.op("fsub", shifted, magic)
        r = self.fma(n, -f.ln2_low, self.fma(n, -f.ln2_high, x))
        taylor = [1 / math.factorial(k) for k in range(2, f.exp_degree + 1)]
        bits = [self.b.convert("bitcast", y, f.integer) for y in (shifted, magic)]
        power = self.b.binary("sub", *bits)
        return power, self.fma(self.op("fmul", r, r), self.polynomial(r, taylor), r)

    def power_of_two(self, n: Value) -> Value:
        biased = self.b.binary("add", n, self.integer(self.format.bias))
        bits = self.b.binary("shl", biased, self.integer(self.format.mantissa_bits))
        return self.b.convert("bitcast", bits, self.dtype)

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        result = self.number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.fma(result, x, coefficient)
        return result

    def clamp(self, x: Value, low: float, high: float) -> Value:
        return self.at_most(self.where("olt", x, low, low, x), high)

    def at_most(self, x: Value, high: float) -> Value:
        return self.where("ogt", x, high, high, x)

    def where(self, test: str, x: Value, limit: float, a: Value | float, b: Value) -> Value:
        return self.b.select(self.op(f"fcmp {test}", x, limit), self.number(a), b)

    def op(self, opcode: str, a: Value | float, b: Value | float) -> Value:
        return self.b.binary(opcode, self.number(a), self.number(b))

    def fma(self, *operands: Value | float) -> Value:
        return self.b.intrinsic("fmuladd", *map(self.number, operands))

    def number(self, x: Value | float) -> Value:
        return x if isinstance(x, Value) else constant(x, self.dtype, self.width)

    def integer(self, number: int) -> Value:
        return constant(number, self.format.integer, self.width)
