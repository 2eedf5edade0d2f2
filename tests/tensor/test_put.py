"""Writing at indices, on every engine."""

import importlib.util

import numpy as np
import pytest
from tensor_oracles import check_gradients, close, draws, run

import netkiln as nk
from netkiln import ops

ENGINES = ["native", "numpy", *(["jax"] if importlib.util.find_spec("jax") else [])]
MODES = {"set": lambda old, new: new, "add": np.add, "max": np.maximum, "min": np.minimum}


@pytest.fixture(params=ENGINES)
def engine(request):
    with nk.settings(engine=request.param):
        yield


@pytest.mark.parametrize("mode", MODES)
def test_repeated_indices_count_in_order(mode, engine):
    x, values = draws(19, 5), draws(4, 19, 3)
    at = np.random.default_rng(0).integers(0, 4, (3, 4))
    x[0, 0] = values[0, 1, 0] = np.nan
    expected = x.copy()
    for a, b in np.ndindex(at.shape):
        expected[:, at[a, b]] = MODES[mode](expected[:, at[a, b]], values[b, :, a])
    found = run(
        lambda x, at, v: ops.put(x, at, v, "R", mode),
        x=("C R", x),
        at=("A B", at),
        v=("B C A", values),
    )
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_an_index_that_is_repeated_along_an_axis(engine):
    def function(x, at, v):
        return ops.put(x, at.expand(K=40), v, "R", "add")

    close(run(function, x=("R", np.zeros(2)), at=("", 1), v=("K", np.ones(40))), [0, 40])


def test_axes_of_the_indices_pair_up(engine):
    found = run(lambda x, at: ops.put(x, at, 1, "T"), x=("T N", np.zeros((3, 2))), at=("N", [2, 0]))
    close(found, [[0, 1], [0, 0], [1, 0]])


def test_masked_indices_and_values_write_nothing(engine):
    valid = np.array([[True, False, True], [False, False, True]])
    at = nk.Masked(np.array([[0, 99, 1], [-5, 7, 1]]), valid)
    values = nk.Masked(np.where(valid, 2.0, np.nan), valid)
    found = run(
        lambda x, at, v: ops.put(x, at, v, "R", "add"),
        x=("R", np.ones(3)),
        at=("N T", at),
        v=("N T", values),
    )
    close(found, [3, 5, 1])


def test_indices_count_the_steps_of_a_masked_row():
    x = nk.Masked(np.ones((3, 3)), np.array([[0, 1, 1], [1, 0, 1], [0, 0, 0]], bool))
    close(run(lambda x: ops.put(x, 0, 5, "T"), x=("N T", x)), [[0, 5, 1], [5, 0, 1], [0, 0, 0]])


@pytest.mark.parametrize("mode", MODES)
def test_gradients(mode):
    def function(x, v):
        at = nk.ops.constant([2, 0, 2, 2], "K")
        return (ops.put(x, at, v, "R", mode) ** 3).sum()

    check_gradients(function, x=("C R", draws(3, 4)), v=("K C", draws(4, 3)))


def test_an_index_out_of_range_writes_nothing(engine):
    table = nk.Weight(np.zeros((4, 2)), "R C")
    step = nk.compile(at="N")(lambda at: table.set(ops.put(table, at, 1, "R")))
    with pytest.raises(nk.DataError, match=r"index into R must be .* 0\.\.3, but is 4"):
        step(np.array([0, 4]))
    assert not table.numpy().any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.put(x, 0, 1, "C", "sum"), "one of set, add, max, min"),
        (lambda x: ops.put(x, 0, x, "C"), "cannot take the values"),
        (lambda x: ops.put(x, 0, 0.5, "C"), "cannot hold the value 0.5"),
        (lambda x: ops.put(x, 0, x.sum() / 2, "C"), "cannot hold 1.5"),
        (lambda x: ops.put(x > 0, 0, True, "C", "add"), "cannot add"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(nk.Error, match=message):
        run(function, x=("C", np.arange(3)))
