"""The instructions for each elementwise function, on scalars and vectors alike."""

from __future__ import annotations

from netkiln.engines.native.codegen.builder import FunctionBuilder, Value, constant
from netkiln.engines.native.codegen.transcendental import Transcendental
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
        return b.binary(
            _OPCODES[function][0 if is_float else 1 if x.dtype in SIGNED else 2], *operands
        )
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
