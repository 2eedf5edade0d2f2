"""The native engine against the NumPy engine, on generated programs."""

from dataclasses import replace

import numpy as np
import pytest
from generated_networks import attention, towers
from generated_programs import Generator, generated, generated_with_control
from small_limits import shrink_limits

import netkiln as nk
from netkiln import engines
from netkiln.config import Settings
from netkiln.engines.base import Cell, CheckFailed
from netkiln.engines.native import runner, target
from netkiln.engines.native.codegen.module import generate_module
from netkiln.engines.native.compiler import plan
from netkiln.engines.native.kernels import Bucket
from netkiln.engines.native.runner import bucket_of
from netkiln.engines.native.runtime import jit


def outcome(case, engine, threads=1, name="host"):
    program, arguments, state, sizes = case
    cells = [Cell(array) for array in state]
    run = engines.prepare(program, cells, sizes, Settings(engine, threads, name))
    if engine == "native":  # so that reading what nothing wrote gives NaN
        workspace = run.executable.take_workspace(run.workspace_bytes)
        workspace[:] = 255
        run.executable.idle.append(workspace)
    return run(arguments) + [cell.read() for cell in cells]


def check(seed, name="host", generate=generated):
    case = generate(seed)
    expected, found = outcome(case, "numpy"), outcome(case, "native", 1, name)
    for want, got in zip(expected, found, strict=True):
        tolerance = (1e-4 if want.dtype == "float32" else 1e-11) * max(1, abs(want).max())
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, equal_nan=False, strict=True)
    for threads in (2, 3, 16):
        for one, many in zip(found, outcome(case, "native", threads, name)):
            np.testing.assert_array_equal(many, one)


@pytest.mark.parametrize("seed", range(120))
def test_on_the_widest_target_with_the_same_bits_at_any_thread_count(seed):
    check(seed)


@pytest.mark.parametrize("seed", range(40))
def test_with_nested_loops_branches_and_indexed_writes(seed, monkeypatch):
    if seed % 4 == 0:
        shrink_limits(monkeypatch)
    check(seed, generate=generated_with_control)


@pytest.mark.parametrize("seed", [seed for seed in range(40, 70) if seed % 3])
def test_a_failed_check_undoes_what_was_written_in_place(seed):
    program, arguments, state, sizes = generated_with_control(seed, holds=False)
    cells = [Cell(array) for array in state]
    run = engines.prepare(program, cells, sizes, Settings("native", 2, "host"))
    for _ in range(2):  # the second call finds the journals of the first
        with pytest.raises(CheckFailed):
            run(arguments)
        for cell, array in zip(cells, state):
            np.testing.assert_array_equal(cell.read(), array)


@pytest.mark.parametrize("seed", range(200, 225))
@pytest.mark.parametrize("name", target.TARGETS)
def test_on_the_vectors_and_tiles_of_every_target(seed, name, monkeypatch):
    """Where this CPU lacks the target, LLVM expresses the same code in this CPU's instructions."""
    if name not in target.supported():
        host = target.resolve("host")
        stand_in = replace(
            target.TARGETS[name], triple=host.triple, cpu=host.cpu, features=host.features
        )
        monkeypatch.setattr(runner, "resolve", lambda _: stand_in)
    check(seed, name)


@pytest.mark.parametrize("seed", range(400, 430))
def test_on_the_paths_of_large_programs(seed, monkeypatch):
    shrink_limits(monkeypatch)
    check(seed)


@pytest.mark.parametrize("seed", range(12))
def test_generated_programs_with_many_distances(seed, monkeypatch):
    shrink_limits(monkeypatch)
    steps = [Generator.distance] * 4 + [Generator.transpose, Generator.unary, Generator.scan]
    check(seed, generate=lambda seed: generated(seed, steps))


@pytest.mark.parametrize("seed", range(20))
def test_generated_convolutions_with_pooling(seed, monkeypatch):
    shrink_limits(monkeypatch)
    steps = [Generator.image_block, Generator.keep]
    check(seed, generate=lambda seed: generated(seed, steps))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32", "int64"])
def test_a_large_transposition_goes_through_registers(dtype):
    step = nk.compile(x="N H W")(lambda x: x.transpose("N W H"))
    x = np.random.default_rng(0).integers(-2, 3, (5, 83, 150)).astype(dtype)
    np.testing.assert_array_equal(step(x), x.swapaxes(1, 2))


@pytest.mark.parametrize("seed", range(12))
def test_on_networks_that_threads_divide_among_them(seed, monkeypatch):
    shrink_limits(monkeypatch)
    check(seed, generate=towers)


@pytest.mark.parametrize("seed", [0, 2, 3, 7, 9, 10, 12, 13, 20, 26, 34, 44])
def test_on_attention_in_blocks(seed, monkeypatch):
    shrink_limits(monkeypatch)
    check(seed, generate=attention)


@pytest.mark.parametrize("seed", range(300, 308))
@pytest.mark.parametrize(("name", "machine"), [("avx512", 62), ("neon", 183)])
def test_other_targets_compile(seed, name, machine):
    program, _, _, sizes = generated(seed)
    bucket = Bucket(bucket_of(sizes))
    text = generate_module(plan(program, target.TARGETS[name], bucket), list(sizes))
    code = jit.compile_object(text, target.TARGETS[name])
    assert code[:4] == b"\x7fELF" and code[18] == machine


@pytest.mark.parametrize("batch", [1, 3, 11])
def test_few_examples_through_a_matrix_beyond_the_cache(batch):
    random = np.random.default_rng(batch)
    x, w = (random.standard_normal(shape, "float32") for shape in [(batch, 601), (601, 413)])
    step = nk.compile(x="N C", w="C K")(lambda x, w: nk.ops.dot(x, w, "C"))
    np.testing.assert_allclose(step(x, w), x.astype(float) @ w, rtol=0, atol=1e-4)


def test_large_arrays_behind_an_index_that_is_the_same_everywhere():
    @nk.compile(x="N C", head="", w="E C K", b="E N K")
    def step(x, head, w, b):
        return nk.ops.dot(x, nk.ops.take(w, head, "E"), "C") + nk.ops.take(b, head, "E")

    random = np.random.default_rng(0)
    x, w, b = (
        random.standard_normal(s, "float32") for s in [(64, 200), (4, 200, 512), (4, 64, 512)]
    )
    expected = x.astype(float) @ w[2] + b[2]
    np.testing.assert_allclose(step(x, np.array(2), w, b), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("function", ["sum", "max"])
def test_chunks_that_run_in_turn(function):
    step = nk.compile(x="N C", w="C K")(lambda x, w: getattr(x * w, function)("C"))
    random = np.random.default_rng(0)
    x, w = -random.random((260, 2100), "float32"), random.random((2100, 256), "float32")
    expected = [getattr(row[:, None].astype(float) * w, function)(0) for row in x[::37]]
    np.testing.assert_allclose(step(x, w)[::37], expected, rtol=1e-5)
    assert "3 times" in step.explain(x, w).kernels[0].schedule


@pytest.mark.parametrize(("batch", "units"), [(70, 8), (1100, 64)], ids=["side by side", "in turn"])
def test_chunks_inside_a_loop_that_threads_share_by_example(batch, units):
    @nk.compile(x="N T C", up="C K", down="K C")
    def step(x, up, down):
        def cell(h, x):
            h = nk.ops.tanh(nk.ops.dot(nk.ops.dot(h + x, up, "C"), down, "K") / 200)
            return h, h

        return nk.ops.scan(cell, nk.ops.full_like(x.sum("T"), 0), x)[0]

    random = np.random.default_rng(0)
    shapes = (batch, 2, units), (units, 2100), (2100, units)
    x, up, down = (random.standard_normal(shape, "float32") for shape in shapes)
    h, both = 0, up.astype(float) @ down / 200
    for column in x.swapaxes(0, 1):
        h = np.tanh((h + column) @ both)
    with nk.settings(threads=3):
        np.testing.assert_allclose(step(x, up, down), h, rtol=0, atol=1e-4)
        assert any("rows" in x.schedule for x in step.explain(x, up, down).kernels)


def test_chunks_in_turn_with_an_operand_that_is_the_same_in_each():
    step = nk.compile(x="N J C", w="K C")(lambda x, w: abs(x - w).sum("J C").transpose("N K"))
    random = np.random.default_rng(0)
    x, w = random.random((260, 131, 17), "float32"), random.random((256, 17), "float32")
    expected = abs(x[::37, :, None] - w.astype(float)).sum((1, 3))
    np.testing.assert_allclose(step(x, w)[::37], expected, rtol=1e-5)
