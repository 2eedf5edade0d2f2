"""`nk.grad` for tensors that a value was not plainly computed from."""

import numpy as np
import pytest
from tensor_oracles import close, compiled, draws

import netkiln as nk
from netkiln import ops


@pytest.mark.parametrize("inner", [nk.Conv(3, 2, activation="tanh"), nk.LSTM(3)], ids=repr)
@pytest.mark.parametrize("x", [draws(2, 5, 2), [draws(5, 2), draws(3, 2)]], ids=["array", "list"])
def test_an_activation_that_is_computed_again_gets_its_gradient(inner, x):
    source = nk.Input(T=None, C=2)
    features = inner(source)
    model = nk.Model(source, nk.Dense(1)(nk.GlobalMeanPool()(features)), seed=0, dtype="float64")
    front = model.cut(next(iter(model.layers)))
    found = compiled(lambda x: nk.grad(model(x).sum(), front(x)), "N T? C")(x)
    steps = len(front.predict(x)[0])
    close(found[0], np.tile(model.weights["dense.kernel"][:, 0] / steps, (steps, 1)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: nk.grad(x.sum(), y),
        lambda x, y: nk.grad(x.sum(), [x, 2 * y]),
        lambda x, y: nk.grad((2 * x).sum(), 3 * x),
        lambda x, y: nk.grad(x.sum(), ops.stop_gradient(x)),
        lambda x, y: nk.grad((x * ops.uniform(x)).sum(), x * ops.uniform(x)),
        lambda x, y: nk.grad((x * 2).sum(), ops.full_like(x, 2)),
        lambda x, y: nk.grad(x.sum(), {"w": nk.Weight(1.0)}),
    ],
)
def test_a_tensor_that_took_no_part_is_refused(function):
    with pytest.raises(nk.UsageError, match="which the value was not computed from"):
        compiled(function, "C", "C")(np.ones(2), np.ones(2))


def test_gradients_that_are_truly_zero():
    used, unused = nk.Weight(3.0), nk.Weight(1.0)

    def function(x, t):
        slope = nk.grad((used * x + t).sum(), x)
        curvature = nk.grad(slope.sum(), x)
        return (
            curvature,
            nk.grad(x.sum(), [x, t])[1],
            nk.grad(curvature.sum(), x),
            nk.grad(slope.sum(), t),
            nk.grad(ops.stop_gradient(x).sum(), x),
            nk.grad(ops.where(x > 0, 1.0, 0.0).sum(), x),
        ), nk.grad((used * x).sum(), {"used": used, "unused": unused})

    zeros, weights = compiled(function, "C", "C")(np.ones(2), np.ones(2))
    close(zeros, np.zeros((6, 2)))
    assert weights == {"used": 2, "unused": 0}
