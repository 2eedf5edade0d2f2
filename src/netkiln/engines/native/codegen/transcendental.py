"""exp, log, tanh and their relatives as polynomials, since LLVM has no vector forms of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netkiln.engines.native.codegen.builder import FunctionBuilder, Value, constant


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
    """Functions of float values of one type. All pass NaN on, and are good to a few ulp."""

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
        size = self.b.intrinsic("fabs", x)
        power, rest = self.reduced(self.op("fmul", self.at_most(size, 20), 2))
        scale = self.power_of_two(power)
        grown = self.fma(scale, rest, self.op("fsub", scale, 1))
        return self.b.intrinsic("copysign", self.op("fdiv", grown, self.op("fadd", grown, 2)), x)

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
        return self.b.binary("sub", *bits), self.fma(
            self.op("fmul", r, r), self.polynomial(r, taylor), r
        )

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
