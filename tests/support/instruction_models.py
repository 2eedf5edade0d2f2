"""The instructions for narrow products in plain LLVM, from their makers' pseudocode.

With them any CPU runs the very code that is generated for one that has the instructions.
"""

import re
from dataclasses import replace

from netkiln.engines.native import runner, target
from netkiln.engines.native.runtime import jit

WORDS, FLOATS = "<16 x i32>", "<16 x float>"


def _vector(name, lanes, parts, part, total, widen, multiply, add):
    """total + the sum over each lane's parts, the last first."""
    narrow, wide = f"<{lanes * parts} x {part}>", f"<{lanes} x {total}>"
    lines = [f"define internal {wide} @model.{name}({wide} %t{parts}, {narrow} %a, {narrow} %b) {{"]
    for n in reversed(range(parts)):
        picks = ", ".join(f"i32 {parts * lane + n}" for lane in range(lanes))
        for x, how in zip("ab", widen):
            lines.append(
                f"%{x}{n} = shufflevector {narrow} %{x}, {narrow} poison, <{lanes} x i32> <{picks}>"
            )
            lines.append(how.format(x=f"%{x}{n}", lanes=lanes))
        lines.append(f"%p{n} = {multiply} {wide} %a{n}.wide, %b{n}.wide")
        lines.append(f"%t{n} = {add} {wide} %t{n + 1}, %p{n}")
    return "\n".join([*lines, f"ret {wide} %t0", "}"])


_SIGNED = "{x}.wide = sext <{lanes} x i8> {x} to <{lanes} x i32>"
_UNSIGNED = _SIGNED.replace("sext", "zext")
_HALF = """{x}.low = zext <{lanes} x i16> {x} to <{lanes} x i32>
{x}.high = shl <{lanes} x i32> {x}.low, splat (i32 16)
{x}.wide = bitcast <{lanes} x i32> {x}.high to <{lanes} x float>"""


def _bytes(name, lanes, first=_SIGNED):
    return _vector(name, lanes, 4, "i8", "i32", (first, _SIGNED), "mul", "add")


def _halves(name, lanes):
    return _vector(name, lanes, 2, "i16", "float", (_HALF, _HALF), "fmul", "fadd")


def _each_row(head, body):
    return f"""define internal void @model.x86.{head} noinline {{
entry:
  br label %row
row:
  %r = phi i64 [0, %entry], [%next, %row]
  {body}
  %next = add i64 %r, 1
  %more = icmp slt i64 %next, 16
  br i1 %more, label %row, label %done
done:
  ret void
}}"""


def _row_of(name, register, row):
    return f"%{name} = getelementptr [16 x {WORDS}], ptr @tiles, i8 {register}, i64 {row}"


def _product(name, total, part, dot):
    lines = [_row_of("c.at", "%c", "%r"), _row_of("a.at", "%a", "%r")]
    lines += [f"%t0 = load {total}, ptr %c.at", f"%left = load {WORDS}, ptr %a.at"]
    for n in range(16):
        lines += [
            _row_of(f"b{n}.at", "%b", n),
            f"%b{n} = load {part}, ptr %b{n}.at",
            f"%w{n} = shufflevector {WORDS} %left, {WORDS} poison, {WORDS} splat (i32 {n})",
            f"%a{n} = bitcast {WORDS} %w{n} to {part}",
            f"%t{n + 1} = call {total} @model.{dot}({total} %t{n}, {part} %a{n}, {part} %b{n})",
        ]
    return _each_row(
        f"{name}(i8 %c, i8 %a, i8 %b)", "\n".join([*lines, _write(total, "%t16", "%c.at")])
    )


def _write(type, value, place):
    """Hardware faults unless it is set up. Here every result is then all ones, which is NaN."""
    return f"""%is.set = load i1, ptr @is.set
  %bits = bitcast {type} {value} to {WORDS}
  %written = select i1 %is.set, {WORDS} %bits, {WORDS} splat (i32 -1)
  store {WORDS} %written, ptr {place}, align 1"""


def _move(name, source, place):
    rows = _row_of("own", "%t", "%r")
    body = f"{rows}\n%far = mul i64 %r, %pitch\n%memory = getelementptr i8, ptr %at, i64 %far"
    body += f"\n%x = load {WORDS}, ptr {source}, align 1\n{_write(WORDS, '%x', place)}"
    return _each_row(f"{name}(i8 %t, ptr %at, i64 %pitch)", body)


_SHAPES = ", ".join(f"i8 {x}" for x in [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])
MODELS = "\n".join(
    [
        _bytes("x86.avx512.vpdpbusd.512", 16, _UNSIGNED),
        _bytes("x86.avx512.vpdpbusd.256", 8, _UNSIGNED),
        _bytes("aarch64.neon.sdot.v4i32.v16i8", 4),
        _bytes("signed", 16),
        _halves("x86.avx512bf16.dpbf16ps.512", 16),
    ]
)
TILES = "\n".join(
    [
        f"""@tiles = internal global [8 x [16 x {WORDS}]] zeroinitializer, align 64
@is.set = internal global i1 false
define internal void @model.x86.ldtilecfg(ptr %at) noinline {{
  %given = load <64 x i8>, ptr %at, align 1
  %same = icmp eq <64 x i8> %given, <{_SHAPES}>
  %all = call i1 @llvm.vector.reduce.and(<64 x i1> %same)
  store i1 %all, ptr @is.set
  ret void
}}
define internal void @model.x86.tilerelease() noinline {{
  store i1 false, ptr @is.set
  ret void
}}""",
        _each_row(
            "tilezero(i8 %t)",
            f"{_row_of('own', '%t', '%r')}\n{_write(WORDS, 'zeroinitializer', '%own')}",
        ),
        _move("tileloadd64", "%memory", "%own"),
        _move("tilestored64", "%own", "%memory"),
        _product("tdpbssd", WORDS, "<64 x i8>", "signed"),
        _product("tdpbf16ps", FLOATS, "<32 x i16>", "x86.avx512bf16.dpbf16ps.512"),
    ]
)
_MODELLED = re.compile(
    r"@llvm\.(x86\.(?:avx512\.vpdp|avx512bf16|tile|tdp|ldtile)|aarch64\.neon\.sdot)"
)


def modelled(text):
    """A module with the models in place of the instructions. It has tiles for one thread."""
    text = _MODELLED.sub(r"@model.\1", text).replace(" x bfloat>", " x i16>")
    return "\n".join([text, MODELS, TILES if "ldtilecfg" in text else ""])


def use_models(monkeypatch, name, *instructions):
    """Run on the host with the vectors of a target, and with models of these instructions."""
    host, compile_object = target.resolve("host"), jit.compile_object
    shape = replace(target.TARGETS[name], name=f"{name} in models", instructions=instructions)
    chosen = replace(shape, triple=host.triple, cpu="", features="")
    monkeypatch.setattr(runner, "with_instructions", lambda *_: chosen)
    monkeypatch.setattr(jit, "compile_object", lambda text, _: compile_object(modelled(text), host))
