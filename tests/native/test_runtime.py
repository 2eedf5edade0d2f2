"""Compiled code in a process: threads, buckets, state, bounds and the floating-point mode."""

import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from generated_programs import generated_with_control
from processes import in_a_process

import netkiln as nk
from netkiln import engines
from netkiln.config import Settings
from netkiln.engines.base import Cell, CheckFailed
from netkiln.engines.native import target, tuning
from netkiln.engines.native.compiler import compile_program
from netkiln.engines.native.interface import in_binding_order
from netkiln.engines.native.runner import bucket_of
from netkiln.engines.native.runtime import jit
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Program
from netkiln.ir.sizes import symbol

X = np.random.default_rng(0).standard_normal((300, 200)).astype("float32")


@pytest.fixture(autouse=True)
def _native():
    with nk.settings(engine="native"):
        yield


def gram():
    return nk.compile(x="N C")(lambda x: nk.ops.dot(x, x.rename(C="K"), "N"))


def test_batch_sizes_share_code(compilations):
    step = gram()
    for _ in range(2):
        for size in range(1, 301):
            np.testing.assert_allclose(step(X[:size, :9]), X[:size, :9].T @ X[:size, :9], atol=1e-3)
        assert len(compilations) == 11


def test_a_program_in_many_modules_has_the_same_code_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(tuning, "LINES_A_MODULE", 50)
    program, _, _, sizes = generated_with_control(3)
    codes = set()
    for threads in (1, 4):
        with nk.settings(threads=threads):
            codes.add(compile_program(program, target.resolve("host"), bucket_of(sizes)).code)
    (code,) = codes
    assert code.count(jit.SEPARATOR) > 3


def test_an_error_in_one_module_reaches_the_caller_and_leaves_no_thread():
    def write(hand_over):
        hand_over("nonsense")
        return ""

    with pytest.raises(RuntimeError, match="nonsense"):
        jit.compile_parts(write, target.resolve("host"), 2)
    assert not any(x.name.startswith("netkiln-llvm") for x in threading.enumerate())


def test_repeated_kernels_are_compiled_once(compilations):
    @nk.compile(x="N C", w="C K")
    def deep(x, w):
        for _ in range(20):
            x = nk.ops.tanh(nk.ops.dot(x, w, "C")).rename(K="C")
        return x

    assert len(deep.explain(X, X[:200]).kernels) == 20
    assert "".join(compilations).count("define dso_local void @kernel") == 1


def test_calls_from_many_threads_give_the_bits_of_one():
    step = gram()
    want = step(X)

    def call(threads):
        with nk.settings(threads=threads):
            return [step(X) for _ in range(20)]

    with ThreadPoolExecutor(6) as pool:
        for results in pool.map(call, [1, 2, 2, 3, 16, 16]):
            assert all(np.array_equal(got, want) for got in results)


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_locked_updates_from_eight_threads_all_count(engine):
    lock, weight, count = (
        build.parameter((), "int64"),
        *(build.parameter((50,), "float32") for _ in "ab"),
    )
    updates = {weight: build.apply("add", weight, count), count: build.apply("add", count, 1)}
    program = Program((), (lock, weight, count), (), updates, locks={lock: (weight, count)})
    cells = [Cell(np.zeros(x.shape, x.dtype)) for x in program.state]
    run = engines.prepare(program, cells, {}, Settings(engine, 1, "host"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: [run([]) for _ in range(500)], range(8)))
    assert [set(cell.read().flat) for cell in cells] == [{0}, {4000 * 3999 / 2}, {4000}]


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_a_series_of_calls_stops_at_the_first_failed_check(engine):
    x, total = (build.parameter((), "float32") for _ in "ab")
    checks = build.apply("less", x, 100), build.apply("less", 0, x)
    program = Program((x,), (total,), (), {total: build.apply("add", total, x)}, checks)
    cell = Cell(np.zeros((), "float32"))
    run = engines.prepare(program, [cell], {}, Settings(engine, 1, "host"))
    run.series([[np.array(value, "float32")] for value in (1, 2)])
    with pytest.raises(CheckFailed) as caught:
        run.series([[np.array(value, "float32")] for value in (4, 8, -1, 16)])
    assert (caught.value.index, caught.value.call, cell.read()) == (1, 2, 15)


@pytest.mark.parametrize("batch", [9, 30, 37])
def test_a_loop_gives_the_same_bits_however_threads_share_it(batch):
    model = nk.Sequential(nk.Input(T=5, C=7), nk.LSTM(90), nk.Dense(1), seed=0)
    x = X[:batch, :35].reshape(batch, 5, 7)
    trainer = nk.Trainer(model, "mse")
    found = {}
    for choice in ({"engine": "numpy"}, *({"threads": count} for count in (1, 2, 3, 16))):
        with nk.settings(**choice):
            found[str(choice)] = trainer.gradients(x, x[..., :1])["lstm.recurrent"]
    reference, first, *others = found.values()
    np.testing.assert_allclose(first, reference, atol=1e-5 * abs(reference).max())
    assert all(np.array_equal(other, first) for other in others)


@pytest.mark.parametrize(
    "unfit",
    [
        lambda x, n: p.Slice(0, 0, 1, n - 7)(x),
        lambda x, n: p.Slice(0, 2, 2, 4)(x),
        lambda x, n: p.Reshape((n // 2, 2))(x),
    ],
    ids=["empty", "beyond the end", "indivisible"],
)
def test_sizes_at_which_code_would_leave_its_arrays_are_refused(unfit):
    x = build.parameter((symbol("N"),), "float32")
    program, settings = Program((x,), (), (unfit(x, symbol("N")),)), Settings("native", 1, "host")
    engines.prepare(program, [], {"N": 10}, settings)
    with pytest.raises(nk.ShapeError, match="do not fit"):
        engines.prepare(program, [], {"N": 7}, settings)


def test_state_can_trade_places():
    a, b = nk.Weight(X[:50, :50], "H W"), nk.Weight(X[50:100, :50], "H W")

    @nk.compile()
    def trade():
        old = a.value
        a.assign(b)
        b.assign(old.rename(H="W", W="H"))
        return old - a

    np.testing.assert_array_equal(trade(), X[:50, :50] - X[50:100, :50])
    np.testing.assert_array_equal(a.numpy(), X[50:100, :50])
    np.testing.assert_array_equal(b.numpy(), X[:50, :50].T)


def test_state_can_be_replaced_by_its_own_transpose_or_square():
    a, b = (nk.Weight(X[:50, :50], "H W") for _ in "ab")

    @nk.compile()
    def step():
        a.assign(a.rename(H="W", W="H"))
        b.assign(nk.ops.dot(b.rename(W="K"), b.rename(H="K"), "K"))

    step()
    np.testing.assert_array_equal(a.numpy(), X[:50, :50].T)
    np.testing.assert_allclose(b.numpy(), X[:50, :50] @ X[:50, :50], atol=1e-4)


def test_denormals_are_flushed_inside_a_call_and_only_there():
    tiny = np.full(1_000_000, 1e-37, "float32")
    with nk.settings(threads=2):
        assert not nk.compile(x="N")(lambda x: x * 1e-3)(tiny).any()
    assert (tiny * np.float32(1e-3)).all()


def test_a_target_that_this_cpu_lacks_is_refused():
    missing = next(name for name in target.TARGETS if name not in target.supported())
    with nk.settings(target=missing), pytest.raises(nk.Error, match=f"cannot run .* {missing}"):
        gram()(X)


def test_explain_times_each_kernel_and_changes_nothing():
    w = nk.Weight(X[:200], "C K")

    @nk.compile(x="N C")
    def step(x):
        w.assign(w - nk.grad(nk.ops.tanh(nk.ops.dot(x, w, "C")).sum(), w))

    explanation = step.explain(X)
    assert len(explanation.kernels) >= 2 and all(x.seconds > 0 for x in explanation.kernels)
    assert "tanh" in str(explanation) and "updates 1 in place" in str(explanation)
    np.testing.assert_array_equal(w.numpy(), X[:200])


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect from the C library")
def test_generated_programs_touch_nothing_outside_any_buffer():
    assert (
        in_a_process(f"""
        import ctypes, mmap, sys, numpy as np
        sys.path.insert(0, {str(Path(__file__).parents[1] / "support")!r})
        from generated_programs import generated, generated_with_control
        from netkiln import engines
        from netkiln.config import Settings
        from netkiln.engines.base import Cell
        from netkiln.engines.native.interface import SCRATCH_BYTES
        from netkiln.engines.native.compiler import plan
        from netkiln.engines.native.runner import bucket_of
        from netkiln.engines.native.kernels import Bucket
        from netkiln.engines.native.runtime.pool import pool_of
        from netkiln.ir.sizes import evaluate

        def exact_bytes(buffer, sizes):
            last = sum((size - 1) * step for size, step in zip(buffer.shape, buffer.strides))
            return (evaluate(last, sizes) + 1) * buffer.itemsize

        def fenced(array, at_end):
            pages = -(-array.nbytes // mmap.PAGESIZE)
            memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), "uint8")
            for page in (0, pages + 1):
                address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
                assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
            start = mmap.PAGESIZE + at_end * (pages * mmap.PAGESIZE - array.nbytes)
            copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
            copy[...] = array
            return copy

        cases = [*map(generated, range(60)), *map(generated_with_control, range(1, 30))]
        for number, (program, arguments, state, sizes) in enumerate(cases):
            for at_end in (False, True):
                cells = [Cell(x) for x in state]
                for cell in cells:
                    cell.array = fenced(cell.array, at_end)
                run = engines.prepare(program, cells, sizes, Settings("native", 2, "host"))
                threads = 1 + number % 3
                pool = pool_of(threads) if threads > 1 else None
                arrays = [*arguments, *(np.zeros(*result) for result in run.results)]
                workspace = fenced(np.zeros(SCRATCH_BYTES, "uint8"), at_end)
                # Each buffer leaves the arena for memory of its own, of just its size.
                arena = plan(program, run.target, Bucket(bucket_of(sizes))).arena
                buffers = [fenced(np.zeros(exact_bytes(x, sizes), "uint8"), at_end) for x in arena]
                assert len(buffers) == run.executable.buffers
                offsets = [(x.ctypes.data - workspace.ctypes.data) % 2**64 for x in buffers]
                run.bindings[1 + len(sizes) :][: len(offsets)] = np.array(offsets, "uint64")
                arrays = tuple(fenced(x, at_end) for x in arrays)
                frame = None, run.bindings, workspace, pool and pool.memory, None, (arrays,)
                pool and pool.wake()
                assert run.executable.run(frame) == 0
                pool and pool.rest()
        print("fenced")
    """)
        == "fenced"
    )


def test_the_workspace_follows_the_true_batch_and_not_its_bucket():
    @nk.compile(x="N C")
    def step(x):
        y = nk.ops.exp(x)
        return (y / y.sum("C")).sum("N")

    arrays = [np.zeros((rows, 64), "float32") for rows in (288, 512, 320)]
    assert [float(step(x)[0]) for x in arrays] == [4.5, 8, 5]
    small, large, _ = (step.explain(x).workspace_bytes for x in arrays)
    assert small / large == pytest.approx(288 / 512, rel=0.01)


def test_a_check_at_the_end_of_a_long_program_still_gates_its_writes():
    total, turn = nk.Weight(np.zeros(3), "C"), np.roll(np.eye(3), 1, axis=1)

    @nk.compile(x="N C", w="C K")
    def step(x, w):
        for _ in range(151):
            x = nk.ops.dot(x, w, "C").rename(K="C")
        nk.ops.check(x >= 0, "It is negative.")
        total.assign(total + x.sum("N"))

    step([[1.0, 2.0, 3.0]], turn)
    with pytest.raises(nk.Error, match="It is negative"):
        step([[1.0, -2.0, 3.0]], turn)
    assert total.numpy().tolist() == [3, 1, 2]


def test_the_entry_point_takes_plain_pointers():
    x, total = build.parameter((symbol("N"),), "float32"), build.parameter((), "float32")
    added = build.apply("add", total, build.reduce("add", x, [0]))
    checks = (build.apply("less", added, 15),)
    program = Program((x,), (total,), (build.apply("multiply", x, 2),), {total: added}, checks)
    host = target.resolve("host")
    compiled = compile_program(program, host, {"N": (5, 8)})
    library, word = jit.Library(compiled.code, host), ctypes.c_int64
    place = ctypes.CFUNCTYPE(word, ctypes.c_void_p)(library.address("place"))
    run = ctypes.CFUNCTYPE(word, *[ctypes.c_void_p] * 5)(library.address("run"))

    state, given, result = (
        ctypes.c_float(1),
        (ctypes.c_float * 5)(*range(5)),
        (ctypes.c_float * 5)(),
    )
    words = in_binding_order(0, [5], [0] * compiled.facts["buffers"], [ctypes.addressof(state)], [])
    bindings = (word * len(words))(*words)
    workspace = ctypes.create_string_buffer(place(bindings))
    arrays = (ctypes.c_void_p * 2)(ctypes.addressof(given), ctypes.addressof(result))
    assert run(arrays, bindings, workspace, None, None) == 0
    assert list(result) == [0, 2, 4, 6, 8] and state.value == 11
    assert run(arrays, bindings, workspace, None, None) == 1 and state.value == 11
