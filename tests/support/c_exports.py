"""Compiling exported models, and calling them from a C program."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import netkiln as nk

needs_gcc = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc and binutils on Linux"
)

WARNINGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
DTYPES = {"float": "float32", "double": "float64"}


class Call(NamedTuple):
    status: int
    outputs: list[np.ndarray]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return done.stdout


def parameters(path):
    """The name, C type and size of each input, and of each output, as the header states them."""
    text = path.with_suffix(".h").read_text()
    listed = re.search(r"^int \w+_predict\(\w+ \*state, (.*)\);", text, re.MULTILINE)[1]
    found = {True: [], False: []}
    for const, type, name in re.findall(r"(const )?(\w+) \*(\w+)", listed):
        size = int(re.search(rf"_{name.upper()}_SIZE (\d+)", text)[1])
        found[bool(const)].append((name, type, size))
    return found[True], found[False]


def dtype_of(type):
    return np.dtype(DTYPES.get(type, type.removesuffix("_t")))


def caller(path):
    """C that runs the self-test, and then calls from stdin. All memory has just its stated size."""
    prefix, (inputs, outputs) = path.stem, parameters(path)
    names = ", ".join(name for name, _, _ in inputs + outputs)
    made = "".join(f"{t} *{x} = malloc({n} * sizeof *{x});" for x, t, n in inputs + outputs)
    read = "".join(
        f"if (fread({x}, sizeof *{x}, {n}, stdin) != {n}) {{ exit(3); }}" for x, _, n in inputs
    )
    written = "".join(f"fwrite({x}, sizeof *{x}, {n}, stdout);" for x, _, n in outputs)
    freed = "".join(f"free({x});" for x, _, _ in inputs + outputs)
    return f"""
#include "{prefix}.h"
static void call_{prefix}(void) {{
    {prefix}_state *state = malloc({prefix.upper()}_STATE_BYTES);
    {made}
    if ({prefix}_state_bytes() > sizeof *state) exit(4);
    memset(state, 0xff, sizeof *state);
    if ({prefix}_self_test(state, {names})) {{ fputs("{prefix}: self-test", stderr); exit(5); }}
    for (int command; (command = getchar()) != '.';) {{
        if (command == 'r') {{ {prefix}_reset(state); continue; }}
        {read}
        putchar({prefix}_predict(state, {names}));
        {written}
    }}
    free(state); {freed}
}}
"""


def call_all(jobs, flags=SANITIZERS):
    """`jobs` has for each saved file its calls: lists of inputs, or "reset"."""
    folder = next(iter(jobs)).parent
    main = "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n"
    main += "".join(map(caller, jobs))
    main += f"int main(void) {{ {''.join(f'call_{x.stem}();' for x in jobs)} return 0; }}\n"
    (folder / "main.c").write_text(main)
    run("gcc", *WARNINGS, "-c", "main.c", cwd=folder)
    run("gcc", *WARNINGS, *flags, *jobs, "main.o", "-lm", "-o", "main", cwd=folder)
    script = b""
    for path, calls in jobs.items():
        inputs, _ = parameters(path)
        for call in calls:
            script += b"r" if isinstance(call, str) else b"p"
            for x, (_, type, size) in (
                () if isinstance(call, str) else zip(call, inputs, strict=True)
            ):
                script += np.asarray(x, dtype_of(type)).reshape(size).tobytes()
        script += b"."
    printed, place = run(folder / "main", input=script, env={"ASAN_OPTIONS": "detect_leaks=0"}), 0
    results = {path: [] for path in jobs}
    for path, calls in jobs.items():
        for _ in (x for x in calls if not isinstance(x, str)):
            results[path].append(Call(printed[place], []))
            place += 1
            for _, type, size in parameters(path)[1]:
                results[path][-1].outputs.append(
                    np.frombuffer(printed, dtype_of(type), size, place)
                )
                place += size * dtype_of(type).itemsize
    return results


def exported(model, path: Path, calls, flags=SANITIZERS, **options):
    """The result of each call of one model."""
    nk.save(model, path, **options)
    return call_all({path: calls}, flags)[path]
