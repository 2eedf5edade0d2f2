"""Loops and branches that write, on every engine."""

import importlib.util
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from processes import in_a_process
from tensor_oracles import check_gradients, close, draws, run

import netkiln as nk
from netkiln import ops
from netkiln.errors import Diverged

ENGINES = ["native", "numpy", *(["jax"] if importlib.util.find_spec("jax") else [])]
ADAM = nk.optim.adam(0.01)


@pytest.fixture(params=ENGINES)
def engine(request):
    with nk.settings(engine=request.param):
        yield


def test_a_counted_loop_runs_as_range_does(engine):
    step = nk.compile(a="", b="")(lambda a, b: ops.fori_loop(a, b, lambda i, s: s * 2 + i, 0))
    assert [step(a, b) for a, b in [(0, 4), (3, 3), (5, 2), (-2, 0)]] == [11, 0, 0, -5]


def test_a_while_loop_with_a_branch(engine):
    @nk.compile(n="")
    def collatz(n):
        def turn(carry):
            n = carry["n"]
            following = ops.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n)
            return {"n": following, "steps": carry["steps"] + 1}

        return ops.while_loop(lambda x: x["n"] != 1, turn, {"n": n, "steps": 0})["steps"]

    assert [collatz(n) for n in (1, 6, 27)] == [0, 8, 111]


def test_a_number_takes_the_type_that_the_body_gives_it():
    found = run(lambda x: ops.fori_loop(0, 3, lambda i, s: s + x, 0.1), x=("C", np.ones(2)))
    close(found, [3.1, 3.1], 1e-15)


def test_a_branch_that_is_not_taken_does_no_work_and_no_check(engine):
    @nk.compile(x="")
    def step(x):
        def endless():
            ops.check(x > 100, "Never.")
            return ops.while_loop(lambda y: y == y, lambda y: y * 1.5, x)

        return ops.cond(x > 0, endless, lambda: x - 1)

    assert step(-1.0) == -2
    with pytest.raises(nk.DataError, match="Never"):
        step(1.0)


def test_writes_in_nested_loops_and_branches(engine):
    table, count = nk.Weight(np.zeros((4, 2)), "R C"), nk.Weight(np.int64(0))

    @nk.compile(n="")
    def step(n):
        def write(i, j):
            table.set(ops.put(table, j, i + count, "R", "add"))
            count.set(count + 1)

        def inner(i, _):
            ops.fori_loop(0, i, lambda j, _: ops.cond((i + j) % 2 == 1, lambda: write(i, j)))

        before = table.sum()
        ops.fori_loop(0, n, inner)
        return before, table.sum()

    expected, writes = np.zeros((4, 2)), 0
    for _ in range(2):
        before = expected.sum()
        for i, j in [(1, 0), (2, 1), (3, 0), (3, 2), (4, 1), (4, 3)]:
            expected[j] += i + writes
            writes += 1
        assert step(5) == (before, expected.sum())
    close(table.numpy(), expected)


def test_only_if_holds_inside_a_loop(engine):
    total = nk.Weight(0.0)

    @nk.compile(x="")
    def step(x):
        with ops.only_if(x > 0):
            ops.fori_loop(0, 3, lambda i, _: total.assign(total + x))

    step(-1.0), step(2.0)
    assert total.numpy() == 6


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_writes(reverse, engine):
    total = nk.Weight(1.0)

    def function(x):
        return ops.scan(lambda h, x: (h + x, total.set(total * 2 + x)), 0.0, x, reverse=reverse)

    last, outputs = run(function, x=("T", np.array([1, 2, 3], "float32")))
    close(outputs, [25, 12, 5] if reverse else [3, 8, 19])
    assert last == 6 and total.numpy() == outputs.max()


def test_each_turn_draws_anew_and_alike_on_all_engines():
    def function(x):
        def row(i, x):
            return ops.fori_loop(0, 2, lambda j, x: ops.put(x, 2 * i + j, ops.uniform(), "C"), x)

        return ops.fori_loop(0, 5, row, x)

    found = []
    for name in ENGINES:
        with nk.settings(engine=name):
            found.append(run(function, x=("C", np.zeros(10))).tolist())
    assert len(set(found[0])) == 10 and all(x == found[0] for x in found)


def test_masks_pass_through_loops_and_branches():
    x = nk.Masked(np.array([[1, np.nan], [2, 3]]), np.array([[True, False], [True, True]]))

    @nk.compile(x="N T", flag="")
    def step(x, flag):
        total = ops.fori_loop(0, 2, lambda i, s: s + x, 0.0)
        return ops.cond(flag, lambda: total, lambda: ops.unmask(total)).mean("T")

    close(step(x, True), [2, 5])
    close(step(x, False), [1, 5])


@pytest.mark.parametrize("count", [0, 1, 7, 12])
def test_gradients_through_a_counted_loop_with_a_branch(count):
    def function(x, w):
        def turn(i, h):
            row = ops.take(w, i % 3, "R")
            return ops.cond(i % 2 == 0, lambda: ops.tanh(h * row + x), lambda: h * 0.9 + row)

        turns = (x.sum() * 0).astype("int64") + count
        return (ops.fori_loop(0, turns, turn, x) ** 2).sum()

    check_gradients(function, x=("C", draws(2)), w=("R C", draws(3, 2)))


def test_a_second_derivative_through_a_counted_loop(engine):
    def function(x):
        slope = nk.grad(ops.fori_loop(0, 4, lambda i, y: y * x, x), x)
        return slope, nk.grad(slope, x)

    close(run(function, x=("", np.float64(2))), (80, 160))


def test_a_gradient_counts_each_value_of_a_weight_that_a_loop_writes():
    weight = nk.Weight(1.0)

    def function(x):
        def turn(i, total):
            return total + weight.set(weight + 1) * 0 + weight * weight * x

        return nk.grad(ops.fori_loop(0, 3, turn, 0.0), weight)

    assert run(function, x=("", np.float32(1))) == 2 * (2 + 3 + 4)


def learner(optimizer=ADAM, layers=()):
    model = nk.Sequential(
        nk.Input(C=12), nk.Dense(32, activation="tanh"), *layers, nk.Dense(3), seed=0
    )
    updater = optimizer.bind(model)

    def update(x, y):
        updater.minimize(((model(x, training=True) - y) ** 2).mean())

    @nk.compile(xs="B N C", ys="B N C")
    def many(xs, ys):
        ops.fori_loop(
            0, xs.size("B"), lambda i, _: update(*(ops.take(x, i, "B") for x in (xs, ys)))
        )

    def values():
        return [x.numpy() for x in (*model.variables.values(), *updater.state.values())]

    return nk.compile(x="N C", y="N C")(update), many, values


XS, YS = (draws(100, 16, size).astype("float32") for size in (12, 3))


@pytest.mark.parametrize("layers", [[], [nk.BatchNorm()]], ids=["dense", "normalized"])
def test_updates_in_a_loop_give_the_bits_of_as_many_calls(layers):
    (one, _, expected), (_, many, found) = learner(layers=layers), learner(layers=layers)
    for x, y in zip(XS, YS):
        one(x, y)
    many(XS, YS)
    np.testing.assert_equal(found(), expected())


def test_only_the_turn_that_is_not_finite_is_skipped(engine):
    made = (
        learner(nk.optim.Optimizer(nk.optim.SkipNonFinite(), ADAM), layers=[nk.BatchNorm()])
        for _ in range(2)
    )
    (one, _, expected), (_, many, found) = made
    xs = XS[:6].copy()
    xs[3, 0, 0] = np.nan
    for x, y in zip(xs, YS):
        one(x, y)
    many(xs, YS[:6])
    for got, want in zip(found(), expected()):
        close(got, want, 1e-4)


def test_divergence_names_its_turn_and_writes_nothing(engine):
    _, many, values = learner()
    many(XS[:6], YS[:6])
    before, xs = values(), XS[:6].copy()
    xs[3, 0, 0] = np.nan
    with pytest.raises(Diverged, match=r"would become nan .* turn 3 of fori_loop"):
        many(xs, YS[:6])
    np.testing.assert_equal(values(), before)


def test_debug_nans_names_the_layer_and_the_turn():
    xs = XS[:6].copy()
    xs[4, 0, 0] = np.nan
    with nk.settings(debug_nans=True), pytest.raises(Diverged, match=r"dense.*Its input.*turn 4"):
        learner()[1](xs, YS[:6])


def test_an_update_in_a_branch_by_a_loss_from_outside(engine):
    weight = nk.Weight(3.0)
    updater = nk.optim.sgd(0.25).bind({"w": weight})

    @nk.compile(flag="")
    def step(flag):
        loss = weight**2
        ops.cond(flag, lambda: updater.minimize(loss))

    step(False), step(True), step(False)
    assert weight.numpy() == 1.5


def test_a_failed_check_gives_the_values_of_its_turn_and_undoes_the_call(engine):
    table = nk.Weight(np.arange(600.0).reshape(200, 3), "R C")

    @nk.compile(rows="K")
    def step(rows):
        def write(i, j):
            table.set(ops.put(table, rows + 70 * i + j, -1, "R"))

        ops.fori_loop(0, 9, lambda i, _: ops.fori_loop(0, 2, lambda j, _: write(i, j)))

    with pytest.raises(nk.DataError, match=r"0\.\.199, but is 200\..*turn 1 of .*turn 2 of"):
        step(np.array([0, 59, 1]))
    close(table.numpy(), np.arange(600.0).reshape(200, 3))


def test_rows_are_written_without_touching_the_others():
    table, at = nk.Weight(np.zeros((100_000, 4)), "R C"), nk.Weight(np.int64(0))

    def append(x):
        old = ops.take(table, at, "R")
        table.set(ops.put(table, at, old + x, "R"))
        ops.check(ops.isfinite(ops.take(table, at, "R") - old), "It is not finite.")
        at.set(at + 1)

    def gated(x):
        with ops.only_if(x.sum() > 0):
            append(x), append(x)

    def looped(x):
        ops.fori_loop(0, 3, lambda i, _: ops.cond(i != 1, lambda: append(x)))

    def scanned(x):
        table.set(
            ops.scan(lambda t, i: (ops.put(t, i, x, "R"), None), table, ops.arange("T", 2))[0]
        )

    for function in (append, gated, looped, scanned):
        step = nk.compile(x="C")(function)
        step(np.ones(4))
        assert not any("00000" in x.schedule for x in step.explain(np.ones(4)).kernels)
    with pytest.raises(nk.DataError, match="not finite"):
        nk.compile(x="C")(append)(np.full(4, np.inf))
    assert table.numpy().sum() == 20 and at.numpy() == 5


Pair = namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: ops.fori_loop(0, 2, lambda i, c: {"h": c["h"].sum()}, {"h": x}),
            r"carry\['h'\] of fori_loop starts as .*C=3.*, but a turn makes it",
        ),
        (
            lambda x: ops.while_loop(lambda c: c.b.all(), lambda c: Pair(x, x), Pair(x, x > 0)),
            r"carry\.b of while_loop starts as .*bool",
        ),
        (lambda x: ops.fori_loop(0, 2, lambda i, c: (c, c), x), "arranged like the first"),
        (lambda x: ops.fori_loop(0, 2.5, lambda i, c: c, x), "whole numbers"),
        (lambda x: ops.fori_loop(0, 2, lambda i, c: c, np.ones(3)), "a tensor or a number"),
        (lambda x: ops.while_loop(lambda c: c > 0, lambda c: c, x), r"without axes.*\.any\(\)"),
        (lambda x: ops.cond(x.sum() > 0, lambda: [x], lambda: [x > 0]), r"result\[0\] of cond is"),
        (lambda x: ops.cond(x.sum() > 0, lambda: x, lambda: (x, x)), "arranged alike"),
        (lambda x: ops.cond(x.sum() > 0, x, x), "are functions"),
        (
            lambda x: nk.grad(ops.while_loop(lambda c: c < 9, lambda c: c * 2, x.sum()), x),
            "No gradient flows through while_loop",
        ),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(nk.Error, match=message):
        run(function, x=("C", np.ones(3)))


@pytest.mark.parametrize("name", ENGINES)
def test_ctrl_c_ends_an_endless_loop_and_its_handler_sees_nothing_written(name):
    printed = in_a_process(f"""
        import signal, threading, time, numpy as np, netkiln as nk
        w = nk.Weight(np.ones((256, 256)), "C K")
        @nk.compile(n="")
        def step(n):
            def turn(i):
                w.set(nk.ops.tanh(nk.ops.dot(w, w.rename(C="K", K="J"), "K").rename(J="K")) / 2)
                return i + 1
            nk.ops.fori_loop(0, 2, lambda _, i: nk.ops.while_loop(lambda i: i != n, turn, i), 0)
        sent, seen = [], []
        def press():
            for _ in range(2):
                time.sleep(0.5)
                sent.append(time.perf_counter())
                signal.raise_signal(signal.SIGINT)
                while len(seen) < len(sent):
                    time.sleep(0.01)
        def handler(*_):
            seen.append(time.perf_counter() - sent[-1] < 1 and (w.numpy() == 1).all())
            if len(seen) == 2:
                raise KeyboardInterrupt
        with nk.settings(engine={name!r}, threads=2):
            step(0)
            signal.signal(signal.SIGINT, handler)
            threading.Thread(target=press).start()
            try:
                step(-1)
            except KeyboardInterrupt:
                print(all(seen), (w.numpy() == 1).all())
    """)
    assert printed == "True True"


@dataclass(frozen=True)
class Refine(nk.Layer):
    """A few steps toward a fixed point, with every kind of control flow."""

    def forward(self, scope, x):
        gain = scope.weight("gain", nk.init.uniform(-1, 1), C=x.size("C"))

        def turn(i, h):
            h = ops.tanh(h * gain + x)
            return ops.cond(i % 2 == 0, lambda: h, lambda: ops.put(h, 0, 0.5, "C"))

        halvings = ops.while_loop(lambda n: n > 1, lambda n: n / 2, ops.constant(6.0))
        return ops.fori_loop(0, 4, turn, x) * halvings


def test_a_layer_with_loops_trains_and_exports(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = nk.Sequential(nk.Input(C=12), nk.Dense(8), Refine(), nk.Dense(1), seed=0)
    x = XS.reshape(-1, 12)
    trainer = nk.Trainer(model, "mse", nk.optim.adam(0.01), seed=0)
    losses = trainer.fit(x, np.tanh(x[:, :1]), epochs=4)["loss"]
    assert losses[-1] < losses[0] / 10
    nk.save(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    close(session.run(None, {session.get_inputs()[0].name: x[:5]})[0], model.predict(x[:5]), 1e-5)


def test_a_concurrent_updater_is_refused_inside_a_loop():
    weight = nk.Weight(3.0)
    updater = ADAM.bind({"w": weight}, concurrent=True)
    with pytest.raises(nk.UsageError, match="concurrent=True cannot write inside a loop"):
        run(lambda: ops.fori_loop(0, 2, lambda i, _: updater.minimize(weight**2)))


@pytest.mark.parametrize(
    "region",
    [
        lambda x, body: ops.fori_loop(0, 5, lambda i, _: body()),
        lambda x, body: ops.while_loop(lambda i: i < 5, lambda i: body() or i + 1, 0),
        lambda x, body: ops.cond(x > 9, body),
        lambda x, body: ops.cond(x > 9, lambda: None, body),
    ],
)
def test_a_tensor_cannot_leave_a_body_through_a_python_variable(region):
    def step(x):
        total = x

        def add():
            nonlocal total
            total += 1

        region(x, add)
        return total

    with pytest.raises(nk.errors.UsageError, match="inside a loop or a branch"):
        nk.compile(x="")(step)(1.0)


def test_a_carry_that_starts_as_a_bool_takes_the_type_of_a_number():
    step = nk.compile()(lambda: ops.fori_loop(0, 2, lambda i, s: (0.5, 7), (False, False)))
    assert step() == (0.5, 7)


@pytest.mark.parametrize("loops", [False, True])
def test_a_stream_refuses_a_recurrent_layer_in_a_loop_or_a_branch(loops):
    @dataclass(frozen=True)
    class Nested(nk.Layer):
        def forward(self, scope, x):
            gru = scope.layer("gru", nk.GRU(2))
            if loops:
                return ops.fori_loop(0, 2, lambda i, h: gru(h), x)
            return ops.cond(x.mean() > 0, lambda: gru(x), lambda: x)

    model = nk.Sequential(nk.Input(T=None, C=2), nk.GRU(2), Nested())
    with pytest.raises(nk.errors.UsageError, match="cannot carry its state"):
        nk.Stream(model).step(np.ones((1, 2), "float32"))


def test_recurrent_state_is_remembered_from_turn_to_turn():
    model = nk.Sequential(nk.Input(T=None, C=2), nk.GRU(3), seed=0)

    def chunk(x, states):
        with nk.remembering(states) as memory:
            model(x)
        return memory.last

    @nk.compile(x="N T? C")
    def thrice(x):
        return ops.fori_loop(0, 2, lambda i, states: chunk(x, states), chunk(x, None))

    x = np.ones((2, 2, 2), "float32")
    (state,) = thrice(x).values()
    close(state, model.predict(np.tile(x, (1, 3, 1)))[:, -1])


def test_nested_loops_that_write_are_traced_once_more_for_each_level():
    count, other, tracings = nk.Weight(np.int64(0)), nk.Weight(np.int64(0)), []

    def nest(depth):
        if depth:
            return ops.fori_loop(0, 2, lambda i, _: nest(depth - 1))
        tracings.append(depth)
        if len(tracings) == 2:  # what one tracing wrote is only a guess for the next
            other.set(other)
        return count.set(count + 1)

    @nk.compile()
    def step():
        nest(5)
        return count + other

    assert step() == 32 and len(tracings) < 16  # and not 2 ** 5
