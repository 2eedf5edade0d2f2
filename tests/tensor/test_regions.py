"""Scan and recompute, apart from their gradient rules."""

import numpy as np
import pytest
import torch
from tensor_oracles import close, draws, padded, run

import netkiln as nk
from netkiln import ops
from netkiln.tensor.variables import Variable


def test_an_lstm_cell_matches_pytorch_on_a_padded_batch():
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(2, 3, bias=False).double()
    weights = [nk.Weight(w.detach().numpy(), "K C", dtype="float64") for w in lstm.parameters()]

    def cell(carry, step):
        h, c = carry
        gates = (step + ops.dot(h, weights[1], "C")).rename(K="C")
        i, f, g, o = (ops.slice(gates, "C", start, start + 3) for start in range(0, 12, 3))
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(c)
        return (h, c), h

    def function(x):
        zeros = ops.constant(np.zeros(3), "C")
        (_, c), states = ops.scan(cell, (zeros, zeros), ops.dot(x, weights[0], "C"))
        return states, c, nk.grad(states.sum() + c.sum(), weights)

    rows = [draws(length, 2) for length in (4, 2, 1)]
    batch = padded(rows, 5, "holes")
    states, last, gradients = run(function, x=("N T? C", batch))
    for number, row in enumerate(rows):
        expected, (_, c) = lstm(torch.tensor(row))
        (expected.sum() + c.sum()).backward()
        close(states[number][batch.valid[number]], expected.detach())
        close(last[number], c[0].detach())
    for gradient, weight in zip(gradients, lstm.parameters()):
        close(gradient, weight.grad)


def test_masked_steps_leave_the_carry_as_it_is():
    def cell(carry, step):
        total = carry["total"] + step[0] * step[1]
        return {"total": total, "steps": carry["steps"] + 1}, carry["steps"]

    def function(x, scale):
        last, steps = ops.scan(cell, {"total": 0.1, "steps": 0}, (x, scale), reverse=True)
        return last["total"], ops.unmask(last["steps"], -1), steps

    x = nk.Masked([[1, np.nan, 2], [3, 3, 3]], [[1, 0, 1], [0, 0, 0]])
    total, count, steps = run(function, x=("N T", x), scale=("T", [10.0, np.inf, 100]))
    close(total, [210.1, 0], 1e-13)
    assert (count.tolist(), steps.tolist()) == ([2, -1], [[1, 0, 0], [0, 0, 0]])


def test_a_cell_may_attend_over_another_padded_sequence():
    @nk.compile(x="N T?", memory="N S?")
    def step(x, memory):
        def cell(h, query):
            weights = ops.softmax(memory * (query + h), "S")
            return (weights * memory).sum("S"), weights

        last, weights = ops.scan(cell, 0.0, x)
        return last, weights.max("T", "S"), nk.grad(last.sum(), memory).sum("S")

    x, memory = [draws(3), draws(1), draws(2)], [draws(2), draws(4), draws(0)]
    found = np.array(step(x, padded(memory, 4, "left")))
    for number in range(2):
        close(found[:, [number]], step(x[number][None], memory[number][None]))
    close(found[:, 2], [0, 0, 0])


def test_a_check_in_a_cell_gates_the_step_and_skips_masked_steps():
    calls = Variable(0)

    def cell(total, step):
        ops.check(total + step < 10, "The total reached {total}.", total=total + step)
        return total + step, None

    @nk.compile(x="N T?")
    def step(x):
        calls.assign(calls + 1)
        ops.scan(cell, 0, x)

    step(nk.Masked([[4, 5, 6]], [[1, 1, 0]]))
    with pytest.raises(nk.DataError, match="The total reached 15"):
        step([[4, 5, 6]])
    assert calls.numpy() == 1


def test_draws_differ_at_each_step_of_each_loop():
    def function(x):
        def outer(carry, _):
            return carry, ops.scan(lambda c, _: (c, ops.uniform(C=4)), 0, x.rename(T="S"), "S")[1]

        return [ops.scan(outer, 0, x)[1] for _ in range(2)]

    assert len(np.unique(run(function, x=("T", np.zeros(5))))) == 2 * 5 * 5 * 4


def test_a_recomputed_block_draws_the_same_twice_and_writes_once():
    calls, scale = Variable(0), nk.Weight(2.0)

    @ops.recompute
    def dropout(x):
        calls.assign(calls + 1)
        ops.check(x > 0, "Not positive.")
        return ops.where(ops.uniform(x) < 0.5, x * scale, 0)

    @nk.compile(x="C", seed=0)
    def step(x):
        y = dropout(x)
        return y, nk.grad(y.sum(), [x, scale])

    y, (dx, dscale) = step(np.ones(200, "float32"))
    close(dx, y)
    close(dscale, y.sum() / 2)
    assert 70 < dscale < 130
    with pytest.raises(nk.DataError, match="Not positive"):
        step(np.zeros(200, "float32"))
    assert calls.numpy() == 1


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (lambda h, x: h + x, r"returns \(carry, output\)"),
        (lambda h, x: ((h, h), None), "arranged like the first"),
        (lambda h, x: (h, "x"), "must be made of tensors, but has a str"),
        (lambda h, x: (ops.concat([h, h]), None), "C has two sizes"),
        (lambda h, x: (h, x.expand(T=2)), "T stands twice"),
    ],
)
def test_a_cell_that_breaks_the_rules_is_told_so(cell, message):
    with pytest.raises(nk.Error, match=message):
        run(lambda x: ops.scan(cell, x.sum("T"), x), x=("T C", np.ones((3, 2))))
