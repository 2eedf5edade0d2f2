"""Each elementwise function in C99, with the engines' results on NaN, overflow and zero."""

from __future__ import annotations

from collections.abc import Sequence
from string import Template

import numpy as np

from netkiln.interop.c.syntax import INDENT, c_type, number
from netkiln.ir.dtypes import FLOATS, SIGNED, itemsize
from netkiln.ir.primitives import COMPARISONS

_OPERATORS = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/"},
    **{"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="},
}
_LIBM = {
    **{name: name for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf")},
    **{name: name for name in ("sin", "cos", "floor", "fmod")},
    **{"root": "sqrt", "round": "rint", "power": "pow", "abs": "fabs"},
}

# Bodies on the operands a, b and c. $T is their type, $U its unsigned twin and $f libm's suffix.
_OF_FLOATS = {
    "negative": "return -a;",
    "relu": "return a < 0 ? 0 : a;",
    "sigmoid": "return 1 / (1 + exp$f(-a));",
    "sign": "return a > 0 ? 1 : a < 0 ? -1 : a;",
    "twice_sign": "return a == 0 ? 0 : copysign$f(2, a);",
    "maximum": "return ((a > b) | (a != a)) ? a : b;",
    "minimum": "return ((a < b) | (a != a)) ? a : b;",
    "where": "return a ? b : c;",
}
# A call of libm would take longer than a small layer's product, and stop a loop's vectors. Nor may
# these branch, so they clamp and choose on the bits. Both use exp(-size) = scale * (1 + rest).
_DECAY = """\
union {{ float real; uint32_t bits; }} x = {{a}}, size, scale, y;
const int32_t whole = (int32_t)(x.bits & 0x7fffffff), limit = {limit};
size.bits = (uint32_t)(whole < limit ? whole : limit);
{doubling}const int32_t n = (int32_t)(size.real * 1.44269504f + 0.5f);
const float r = (float)n * 0.693359375f - size.real - (float)n * 2.12194440e-4f;
const float high = 4.16666679e-2f + r * (8.33333377e-3f + r * (1.38888892e-3f + r * 1.984127e-4f));
const float rest = r + r * r * (0.5f + r * (0.166666672f + r * high));
scale.bits = (uint32_t)(127 - n) << 23;
{result}
y.bits |= (0 - (uint32_t)(whole > 0x7f800000)) & 0x7fc00000; /* NaN */
return y.real;"""
_OF_FLOAT32 = _OF_FLOATS | {
    "tanh": _DECAY.format(
        limit="0x41200000 /* 10 */",
        doubling="size.real *= 2;\n",
        result="const float less = scale.real * rest + (scale.real - 1);\n"
        "y.real = less / (less + 2);\n"
        "y.bits = (y.bits & 0x7fffffff) | (x.bits & 0x80000000);",
    ),
    "sigmoid": _DECAY.format(
        limit="0x42b00000 /* 88, where scale is 0 */",
        doubling="",
        result="const uint32_t is_negative = 0 - (x.bits >> 31);\n"
        "size.real = scale.real * rest + scale.real;\n"
        "y.bits = (size.bits & is_negative) | (0x3f800000 & ~is_negative);\n"
        "y.real /= 1 + size.real;",
    ),
}
# Signed overflow is undefined, so they wrap as unsigned numbers.
_OF_INTEGERS = {
    **{name: f"return ($T)(($U)a {sign} ($U)b);" for name, sign in _OPERATORS.items()},
    **{name: f"return a {_OPERATORS[name]} b;" for name in COMPARISONS},
    "and": "return a & b;",
    "or": "return a | b;",
    "xor": "return a ^ b;",
    "not": "return ($T)~a;",
    "negative": "return ($T)(0 - ($U)a);",
    "abs": "return a;",
    "sign": "return a > 0;",
    "maximum": "return a > b ? a : b;",
    "minimum": "return a < b ? a : b;",
    "where": "return a ? b : c;",
    "shift_left": "return ($T)(($U)a << (b & $last_bit));",
    "shift_right": "return a >> (b & $last_bit);",
    "floor_divide": "return b ? a / b : 0;",
}
_OF_SIGNED = _OF_INTEGERS | {
    "abs": "return a < 0 ? ($T)(0 - ($U)a) : a;",
    "sign": "return (a > 0) - (a < 0);",
    "shift_right": "return a < 0 ? ~(~a >> (b & $last_bit)) : a >> (b & $last_bit);",
    "floor_divide": (
        "if (b == 0 || b == -1) return ($T)(($U)a * ($U)b);\n"
        "return a / b - (a % b != 0 && (a < 0) != (b < 0));"
    ),
    # The four bytes of a have seven bits, and those of b a sign.
    "dot_int8": (
        "return (a & 127) * (int8_t)b + (a >> 8 & 127) * (int8_t)(b >> 8)\n"
        f"{INDENT}+ (a >> 16 & 127) * (int8_t)(b >> 16) + (a >> 24) * (b >> 24);"
    ),
}
_BODIES = {
    "float32": _OF_FLOAT32,
    "float64": _OF_FLOATS,
    "bool": _OF_INTEGERS | {"not": "return !a;"},
}

_ON_INDICES = {
    "larger": "return a > b ? a : b;",
    "smaller": "return a < b ? a : b;",
    "quotient": "return a / b - (a % b < 0);",
}


class Functions:
    """Gives the text of calls, and collects the definitions that those need."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def apply(self, function: str, dtype: str, *operands: str) -> str:
        """`dtype` is that of the last operand. Integers' operators would draw warnings."""
        suffix = "f" if dtype == "float32" else ""
        if dtype in FLOATS and function in _OPERATORS:
            return f"({operands[0]} {_OPERATORS[function]} {operands[1]})"
        bodies = _BODIES.get(dtype, _OF_SIGNED if dtype in SIGNED else _OF_INTEGERS)
        if function not in bodies:
            return f"{_LIBM[function]}{suffix}({_listed(operands)})"
        own, bits = c_type(dtype), 8 * itemsize(dtype)
        body = Template(bodies[function]).substitute(
            T=own, U=f"uint{bits}_t", f=suffix, last_bit=bits - 1
        )
        types = ["int", own, own] if function == "where" else [own] * len(operands)
        result = "uint8_t" if function in COMPARISONS else own
        return self._call(f"{function}_{dtype}", result, types, body, operands)

    def cast(self, operand: str, old: str, new: str) -> str:
        if new == "bool":
            body = "return a != 0;"
        elif old in FLOATS and new not in FLOATS:
            limits = np.iinfo(new)
            low, high = (number(x, new) for x in (limits.min, limits.max))
            floor, ceiling = (number(float(x), old) for x in (limits.min, limits.max + 1))
            inside = f"a == a ? ({c_type(new)})a : 0"
            body = f"return a <= {floor} ? {low} : a >= {ceiling} ? {high} : {inside};"
        else:
            return f"({c_type(new)}){operand}"
        return self._call(f"{new}_from_{old}", c_type(new), [c_type(old)], body, [operand])

    def on_indices(self, function: str, a: str, b: str) -> str:
        return self._call(function, "long", ["long"] * 2, _ON_INDICES[function], [a, b])

    def clamped(self, index: str, length: str) -> str:
        """No look-up leaves its array, even before a check has reported the index."""
        body = "return a < 0 ? 0 : a < b ? (long)a : b - 1;"
        return self._call("clamped", "long", ["int64_t", "long"], body, [index, length])

    def argsort(self, dtype: str, reverse: bool, places: str, *operands: str) -> str:
        """Of a row, into its places, with its length. Shell's sort needs no memory."""
        x, y = ("a[moved]", "a[b[at - gap]]")[:: -1 if reverse else 1]
        less = f"{x} < {y}" + (f" || (isnan({y}) && !isnan({x}))" if dtype in FLOATS else "")
        more = f"{y} < {x}" + (f" || (isnan({x}) && !isnan({y}))" if dtype in FLOATS else "")
        body = _ARGSORT.substitute(P=c_type(places), less=less, more=more)
        name = f"argsort_{dtype}_{'down' if reverse else 'up'}_{places}"
        types = [f"const {c_type(dtype)} *", f"{c_type(places)} *", "long"]
        return self._call(name, "void", types, body, operands)

    def _call(
        self, name: str, result: str, types: Sequence[str], body: str, operands: Sequence[str]
    ) -> str:
        listed = ", ".join(f"{type} {x}" for type, x in zip(types, "abc")).replace("* ", "*")
        lines = "".join(f"{INDENT}{line}\n" for line in body.splitlines())
        self.definitions[name] = f"static inline {result} {name}({listed}) {{\n{lines}}}"
        return f"{name}({_listed(operands)})"


_ARGSORT = Template("""\
long gap = 1;
for (long at = 0; at < c; at++) b[at] = ($P)at;
while (gap < c / 3) gap = 3 * gap + 1;
for (; gap > 0; gap /= 3) {
    for (long next = gap; next < c; next++) {
        const $P moved = b[next];
        long at = next;
        for (; at >= gap; at -= gap) {
            const int is_less = $less;
            const int is_more = $more;
            if (is_more || (!is_less && moved > b[at - gap])) break;
            b[at] = b[at - gap];
        }
        b[at] = moved;
    }
}""")


def bare(text: str) -> str:
    """Without parentheses that enclose all of it."""
    depth = 0
    for place, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if depth == 0:
            return text[1:-1] if 0 < place == len(text) - 1 else text
    return text


def _listed(operands: Sequence[str]) -> str:
    return ", ".join(map(bare, operands))
