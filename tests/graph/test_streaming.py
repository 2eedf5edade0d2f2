"""Streams, and the memory that they and truncated training are built on."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from comparisons import assert_close, randomize

import netkiln as nk
from netkiln import ops
from netkiln.module.recurrence import remembering


@dataclass(frozen=True)
class Function(nk.Layer):
    function: object

    def forward(self, scope, x):
        return self.function(x)


@dataclass(frozen=True)
class Clocked(nk.Recurrent):
    """Its state is a dict, with a learned start and a counter that is the same in all rows."""

    def initial(self, scope):
        return {"h": scope.weight("start", C=self.units), "clock": 0}

    def project(self, scope, x):
        return scope.layer("input", nk.Dense(self.units))(x)

    def step(self, scope, state, x):
        h = ops.tanh(x + state["h"] + 0.1 * state["clock"].astype(x.dtype))
        return {"h": h, "clock": state["clock"] + 1}, h


@dataclass(frozen=True)
class Counting(nk.Layer):
    def forward(self, scope, x):
        calls = scope.state("calls")
        return x + calls.set(calls + 1)


@dataclass(frozen=True)
class Peeking(nk.Recurrent):
    def project(self, scope, x):
        return x - x.mean("T")

    def step(self, scope, state, x):
        return state + x, state + x


def build(*layers, **sizes):
    example = nk.Input(**(sizes or {"T": None, "C": 3}))
    model = nk.Sequential(example, *layers, seed=0, dtype="float64")
    return randomize(model, np.random.default_rng(1))


@pytest.fixture(scope="module")
def stack():
    shared = nk.GRU(4)
    return build(nk.LSTM(4), shared, nk.LayerNorm(), shared, Clocked(3), nk.Dropout(0.5))


def test_steps_and_chunks_give_the_result_of_the_whole(stack, rng):
    x, stream = rng.normal(size=(2, 9, 3)), nk.Stream(stack)
    expected = stack.predict(x)
    assert_close(np.stack([stream.step(x[:, t]) for t in range(9)], 1), expected)
    stream.reset()
    chunks = [stream.feed(x[:, :4]), stream.step(x[:, 4])[:, None], stream.feed(x[:, 5:])]
    assert_close(np.concatenate(chunks, 1), expected)
    stream.reset()
    assert_close(stream.feed(x[0, :4].tolist()), expected[0, :4])
    assert_close(stream.step(x[0, 4]), expected[0, 4])


def test_rows_may_pause_and_start_again(stack, rng):
    x, stream = rng.normal(size=(3, 6, 3)), nk.Stream(stack)
    expected = stack.predict(x)
    first = stream.feed([x[0, :3], x[1, :0], x[2, :1]])
    assert [len(y) for y in first] == [3, 0, 1]
    assert_close(first[0], expected[0, :3])
    step = np.stack([np.full(3, np.nan), x[1, 0], x[2, 1]])
    y = stream.step(nk.Masked(step, [False, True, True]))
    assert_close(y, [np.zeros(3), expected[1, 0], expected[2, 1]])
    stream.reset([False, False, True])
    rest = stream.feed([x[0, 3:], x[1, 1:], x[0]])
    for y, row in zip(rest, (expected[0, 3:], expected[1, 1:], expected[0]), strict=True):
        assert_close(y, row)


def test_several_inputs_and_outputs_with_the_last_step(rng):
    series, static = nk.Input(C=3, T=None, name="series"), nk.Input(C=3, name="static")
    hidden = nk.RNN(4)(nk.Add()(series, static))
    decoded = nk.RNN(2)(nk.RepeatTime(3)(nk.LastStep()(hidden)))
    outputs = {"each": hidden, "so_far": nk.LastStep()(decoded)}
    model = nk.Model([series, static], outputs, seed=0, dtype="float64")
    x, s, stream = rng.normal(size=(2, 3, 5)), rng.normal(size=(2, 3)), nk.Stream(model)
    for t in range(5):
        y = stream.step({"series": x[..., t], "static": s})
        expected = model.predict([x[..., : t + 1], s])
        assert_close(y["each"], expected["each"][..., -1])
        assert_close(y["so_far"], expected["so_far"])


def test_layers_that_treat_each_step_alone_are_accepted(rng):
    folded = nk.Compose(nk.FoldTime(time_major=True), nk.Tanh(), nk.UnfoldTime(time_major=True))
    again = nk.Recompute(nk.RNN(2))
    layers = nk.Conv(2, 2), nk.BatchNorm(), nk.Dense(3), nk.Conv(2, 1), folded, again
    model, x = build(*layers, T=None, H=3, W=3, C=1), rng.normal(size=(2, 4, 3, 3, 1))
    stream = nk.Stream(model)
    assert_close(np.stack([stream.step(x[:, t]) for t in range(4)], 1), model.predict(x))


def running_sum(x):
    return ops.scan(lambda total, step: (total + step,) * 2, 0.0, x)[1]


def _sizes(x):
    return {axis: x.extents[axis] for axis in "NT"}


def regrouped(x):
    return x.merge(C="T C").split("C", C=3, T=None)


MIXING = {
    "bidirectional": nk.Bidirectional(nk.GRU(2)),
    "reverse": nk.LSTM(2, reverse=True),
    "attention": nk.Attention(1),
    "block": nk.TransformerBlock(1),
    "window": nk.Conv(2, 3, padding="same"),
    "causal stride": nk.Conv(2, 2, stride=2, padding="causal"),
    "stride": nk.Conv(2, 1, stride=2),
    "pool": nk.MaxPool(2),
    "positions": Function(lambda x: x + ops.positions(x, "T")),
    "flip": nk.ReverseTime(),
    "softmax": nk.Softmax("T"),
    "groups": nk.GroupNorm(1),
    "cell": Peeking(3),
    "writes": Counting(),
    "mean": Function(lambda x: x.mean("T")),
    "count": Function(lambda x: x * x.count("T")),
    "first": Function(lambda x: ops.slice(x, "T", 0, 1)),
    "shift": Function(lambda x: ops.pad(ops.slice(x, "T", stop=-1), "T", 1, 0)),
    "future": Function(lambda x: x - ops.slice(x, "T", -1).squeeze("T")),
    "pairs": Function(lambda x: x * x.rename(T="S")),
    "scan": Function(running_sum),
    "recomputed": Function(ops.recompute(running_sum)),
    "regrouped": Function(regrouped),
    "folded": Function(lambda x: x.merge(N="N T")),
    "misfolded": Function(lambda x: (x.merge(N="N T") + x.merge(N="T N")).split("N", **_sizes(x))),
    "noise": Function(lambda x: x + ops.normal(ops.constant([0.0, 0.0, 0.0], "C"))),
}


@pytest.mark.parametrize("kind", MIXING)
def test_a_layer_that_mixes_steps_is_refused_by_name(kind):
    culprit = replace(MIXING[kind], name="culprit")
    with pytest.raises(nk.UsageError, match="culprit"):
        nk.Stream(build(nk.GRU(3), culprit, nk.Tanh()))


def test_bad_input_leaves_the_state_as_it_was():
    model = nk.Sequential(nk.Input(T=None, dtype="int32"), nk.Embedding(5, 3), nk.GRU(2), seed=0)
    stream = nk.Stream(model)
    stream.step([1, 2])
    with pytest.raises(nk.DataError, match=r"embedding.*0\.\.4, but is 5"):
        stream.step([3, 5])
    with pytest.raises(nk.ShapeError, match=r"3 rows, but the stream has 2.*reset"):
        stream.step([1, 2, 3])
    with pytest.raises(nk.ShapeError, match=r"without T.*feed"):
        stream.step([[1], [2]])
    for rows in ([0, 1], [True]):
        with pytest.raises(nk.ShapeError, match="one bool for each"):
            stream.reset(rows)
    assert_close(stream.step([3, 4]), model.predict(np.array([[1, 3], [2, 4]]))[:, 1], "float32")


def test_inputs_must_have_the_same_steps():
    a, b = nk.Input(T=None, C=1, name="a"), nk.Input(T=None, C=1, name="b")
    stream = nk.Stream(nk.Model([a, b], [nk.RNN(1)(a), nk.RNN(1)(b)]))
    with pytest.raises(nk.ShapeError, match="same number of steps"):
        stream.feed([np.ones((1, 2, 1)), np.ones((1, 3, 1))])


def test_a_stream_needs_a_model_of_any_length():
    for sizes in ({"C": 3}, {"T": 4, "C": 3}):
        with pytest.raises(nk.UsageError, match="T=None"):
            nk.Stream(build(nk.Dense(2), **sizes))
    with pytest.raises(nk.UsageError, match="takes a model"):
        nk.Stream(nk.LSTM(2))


def test_memory_carries_values_but_no_gradient(rng):
    model, x = build(nk.RNN(4, bias=False)), rng.normal(size=(2, 6, 3))

    @nk.compile(head="N T? C", tail="N T? C")
    def second_chunk(head, tail):
        with remembering() as memory:
            model(head)
        with remembering(memory.last):
            return nk.grad(model(tail).sum(), model.variables["rnn.recurrent"])

    rnn = torch.nn.RNN(3, 4, bias=False, batch_first=True).double()
    rnn.weight_ih_l0.data = torch.tensor(model.weights["rnn.kernel"].T)
    rnn.weight_hh_l0.data = torch.tensor(model.weights["rnn.recurrent"].T)
    rnn(torch.tensor(x[:, 3:]), rnn(torch.tensor(x[:, :3]))[1].detach())[0].sum().backward()
    assert_close(second_chunk(x[:, :3], x[:, 3:]), rnn.weight_hh_l0.grad.T)
