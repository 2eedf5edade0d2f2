"""`ops.print` shows what Python's `print` would in the same program on arrays."""

import numpy as np
import onnx
import pytest

import netkiln as nk
from netkiln import ops


@pytest.fixture(params=["numpy", "native", "jax"])
def engine(request):
    if request.param == "jax":
        pytest.importorskip("jax")
    with nk.settings(engine=request.param):
        yield


def shown(x):
    ops.print("x", x.sum())
    return x


def test_lines_come_once_and_in_order_from_loops_branches_and_gradients(engine, capsys):
    def cell(product, value):
        ops.print("step", value, product)
        return product * value, None

    def turn(i, total):
        ops.cond(i == 1, lambda: ops.print("one"), lambda: ops.print("turn", i))
        return total + ops.scan(cell, 1.0, x_of[0], reverse=True)[0]

    @nk.compile(x="T?")
    def step(x):
        x_of[:] = [ops.recompute(shown)(x)]
        gradient = nk.grad(ops.fori_loop(0, 2, turn, 0.0), x)
        ops.print({"gradient": gradient})
        return gradient

    x_of = []
    lines = ["x 5.0", "turn 0", "step 3.0 1.0", "step 2.0 3.0", "one"]
    lines += ["step 3.0 1.0", "step 2.0 3.0", "gradient: [6. 4.]"]
    for _ in range(2):
        assert step(np.array([2.0, 3.0])).tolist() == [6, 4]
        assert capsys.readouterr().out.splitlines() == lines


def test_fit_prints_at_each_step_and_gives_the_same_weights(engine, capsys):
    x, results = np.arange(12, dtype="float32").reshape(6, 2), []
    for function in (shown, lambda x: x):
        model = nk.Sequential(nk.Input(C=2), nk.Lambda(function), nk.Dense(1), seed=0)
        nk.Trainer(model, "mse").fit(x, x[:, 0], batch_size=1, shuffle=False)
        results.append(model.weights["dense.kernel"])
    assert capsys.readouterr().out.splitlines() == [f"x {total}" for total in x.sum(1)]
    np.testing.assert_array_equal(*results)


@pytest.fixture
def reference():
    with nk.settings(engine="numpy"):
        yield


def test_a_step_that_fails_has_printed_what_led_to_it(reference, capsys):
    model = nk.Sequential(nk.Input(C=1), nk.Lambda(shown), nk.Dense(1))
    with pytest.raises(nk.DataError, match="loss is nan"):
        nk.Trainer(model, "mse").fit(np.array([[1], [np.nan]]), [0, 0], batch_size=1, shuffle=False)
    assert capsys.readouterr().out == "x 1.0\nx nan\n"


def test_a_long_loop_keeps_its_first_lines_and_counts_the_rest(capsys):
    def inner(i, _):
        with ops.only_if(i % 2 == 0):
            ops.print(i)

    nk.compile()(lambda: ops.fori_loop(0, 3, lambda *_: ops.fori_loop(0, 900, inner)))()
    *lines, last = capsys.readouterr().out.splitlines()
    assert lines == [str(i) for _ in range(3) for i in range(0, 900, 2)][:1000]
    assert last.startswith("... and 350 later lines")


def test_padding_shows_as_dashes(reference, capsys):
    nk.compile(x="N T?")(lambda x: ops.print("rows", x))([[1, 2], [3]])
    assert capsys.readouterr().out == "rows\n[[1 2]\n [3 --]]\n"


def test_pythons_print_points_to_it_and_an_export_leaves_it_out(reference, capsys, tmp_path):
    nk.compile(x="N C")(lambda x: print(x))(np.ones((1, 2)))
    assert "nk.ops.print(x)" in capsys.readouterr().out
    nk.save(nk.Sequential(nk.Input(C=2), nk.Lambda(shown), nk.Dense(1)), tmp_path / "model.onnx")
    assert len(onnx.load(tmp_path / "model.onnx").graph.output) == 1
