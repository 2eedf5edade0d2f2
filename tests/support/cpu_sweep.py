"""Compiles programs for each CPU whose name reaches LLVM. A fault of LLVM ends the process.

Run as a script, it takes many programs, and the CPUs that its arguments name, or else all.
"""

import sys
from dataclasses import replace

import pytest
from elementwise_cases import every_function
from generated_networks import attention, towers
from generated_programs import generated, generated_with_control
from small_limits import shrink_limits

from netkiln.engines.native import compiler, cpus, instructions, target
from netkiln.engines.native.runner import bucket_of
from netkiln.engines.native.runtime import jit, pool
from netkiln.ir import build
from netkiln.ir.dtypes import DTYPES
from netkiln.ir.graph import Program
from netkiln.ir.primitives import Contract

NAMES = [*cpus.TUNED, "neon"]


def module(program, chosen, sizes=None):
    return dict(compiler.stage_texts(program, chosen, bucket_of(sizes or {}), ["llvm"]))["llvm"]


def dense_layer(chosen):
    """A module, with the features that it needs besides the CPU's own."""
    x, w = build.parameter((32, 20), "float32"), build.parameter((20, 16), "float32")
    y = build.apply("tanh", Contract((0, 1), (1, 2), (0, 2))(x, w))
    yield module(Program((x, w), (), (y,)), chosen), ""


def many_modules(chosen):
    yield from dense_layer(chosen)
    yield pool.generate_pool(chosen), ""
    for dtype in DTYPES:
        results, parameters, _ = every_function(dtype)
        yield module(Program(tuple(parameters), (), tuple(results.values())), chosen), ""
    count = 6 if chosen.is_arm else 2  # it is on Arm that models were found to be incomplete
    for seed in range(count):
        with pytest.MonkeyPatch.context() as patches:
            if seed % 2:
                shrink_limits(patches)
            for generate in (generated, generated_with_control, towers, attention):
                program, _, _, sizes = generate(seed)
                yield module(program, chosen, sizes), ""
    for table, dtype in [(instructions.FOR_BYTES, "int32"), (instructions.FOR_BFLOAT16, "float32")]:
        names = table.get(chosen.name, ())
        for used in (names[:n] for n in range(len(names) + 1)):
            proofs = []
            instructions.is_exact(chosen, dtype, lambda x, *_, to=proofs: [to.append(x)])
            features = "".join(f",+{name}" for name in used)
            yield module(*proofs, replace(chosen, instructions=used)), features


def sweep(names, modules):
    texts = {}
    for name in names:
        print(name, end=" ", flush=True)
        chosen = target.named(name)
        if chosen.name not in texts:
            texts[chosen.name] = list(modules(chosen))
        for text, features in texts[chosen.name]:
            wider = replace(chosen, features=(chosen.features + features).lstrip(","))
            assert jit.compile_object(text, wider)


if __name__ == "__main__":
    sweep(sys.argv[1:] or NAMES, many_modules)
    print()
