"""First and last states of recurrent layers, and their dropout, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
from comparisons import assert_close, randomize
from sequence_oracles import direction, recurrent
from torch.func import functional_call

import netkiln as nk

KINDS = {"RNN": 1, "GRU": 1, "LSTM": 2}


@pytest.fixture(autouse=True)
def on_numpy():
    with nk.settings(engine="numpy"):
        yield


def with_states(layer, count, rng):
    inputs = [nk.Input(T=None, C=2), *(nk.Input(C=3) for _ in range(count))]
    return randomize(nk.Model(inputs, layer(*inputs), dtype="float64"), rng)


def weights_of(model):
    return list(map(torch.tensor, model.weights.values()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("directions", [1, 2])
def test_states_go_in_and_out_as_in_pytorch(kind, directions, rng):
    layer, parts = getattr(nk, kind)(3, return_state=True), KINDS[kind]
    model = with_states(
        nk.Bidirectional(layer) if directions == 2 else layer, directions * parts, rng
    )
    x, first = rng.normal(size=(4, 5, 2)), rng.normal(size=(directions * parts, 4, 3))

    weights = weights_of(model)
    named = direction(weights[: len(weights) // directions])
    if directions == 2:
        named |= direction(weights[len(weights) // 2 :], "_reverse")
    module = getattr(torch.nn, kind)(2, 3, batch_first=True, bidirectional=directions == 2).double()
    given = torch.tensor(first, requires_grad=True)
    state = given.unflatten(0, (directions, parts)).unbind(1)
    y, last = functional_call(module, named, (torch.tensor(x), state if parts == 2 else state[0]))
    y.sum().backward()

    found, *ends = model.predict([x, *first])
    assert_close(found, y.detach())
    assert_close(ends, torch.stack(last if parts == 2 else [last], 1).flatten(0, 1).detach())

    @nk.compile(x="N T C", states="S N C")
    def gradient(x, states):
        each = (nk.ops.slice(states, "S", i, i + 1).squeeze("S") for i in range(len(first)))
        return nk.grad(model(x, *each)[0].sum(), states)

    assert_close(gradient(x, first), given.grad)


def test_a_stream_reads_the_first_state_only_where_a_row_begins(rng):
    model, x = with_states(nk.LSTM(3), 1, rng), rng.normal(size=(2, 4, 2))
    stream, (old, new) = nk.Stream(model), rng.normal(size=(2, 2, 3))
    stream.feed([x[:, :2], old])
    stream.reset([False, True])
    y = stream.feed([x[:, 2:], new])
    assert_close(y[0], model.predict([x, old])[0, 2:])
    assert_close(y[1], model.predict([x[:, 2:], new])[1])


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ([nk.Input(C=4)], "Dense"),
        ([nk.Input(T=None, C=3)], "LastStep"),
        ([nk.Input(C=3)] * 2, "up to 1"),
    ],
)
def test_a_state_that_does_not_fit_is_named(states, message):
    with pytest.raises(nk.errors.Error, match=message):
        nk.GRU(3)(nk.Input(T=None, C=2), *states)


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_takes_rows_of_the_kernels_out_for_a_whole_sequence(kind, rng):
    model = with_states(getattr(nk, kind)(2, dropout=0.2, recurrent_dropout=0.5), 0, rng)
    x, oracle = rng.normal(size=(1, 4, 2)), recurrent(getattr(torch.nn, kind))
    kernel, bias, hidden, *rest = weights_of(model)
    assert_close(model.predict(x), oracle(torch.tensor(x), kernel, bias, hidden, *rest))

    kept = torch.tensor(list(itertools.product([0.0, 1.0], repeat=4)), dtype=torch.float64)
    cases = [
        oracle(torch.tensor(x), kernel * k[:2] / 0.8, bias, hidden * k[2:] / 0.5, *rest)
        for k in kept[..., None]
    ]
    y = nk.compile(x="N T C", seed=0)(lambda x: model(x, training=True))(x.repeat(1000, 0))
    errors = np.abs(y[:, None] - torch.cat(cases).numpy()).max((2, 3))
    assert errors.min(1).max() < 1e-7
    drawn = kept.numpy()[errors.argmin(1)]
    drawn = drawn[drawn[:, :2].any(1)]  # without inputs, there may be nothing to tell h by
    assert np.abs(drawn.mean(0) - [0.8 / 0.96, 0.8 / 0.96, 0.5, 0.5]).max() < 0.06


def test_truncation_takes_a_first_state_unless_it_sums_up_a_sequence(rng):
    model = with_states(nk.GRU(3), 1, rng)
    x, h = rng.normal(size=(2, 8, 2)), rng.normal(size=(2, 3))
    trainer = nk.Trainer(model, "mse", nk.optim.sgd(0))
    assert trainer.fit([x, h], model.predict([x, h]), truncate=3)["loss"][0] < 1e-20
    past, future = nk.Input(T=None, C=2), nk.Input(T=None, C=2)
    _, summary = nk.GRU(3, return_state=True)(past)
    model = nk.Model([past, future], nk.GRU(3, name="decoder")(future, summary))
    with pytest.raises(nk.UsageError, match="'decoder' starts from a state that sums up"):
        nk.Trainer(model, "mse").fit([x, x], np.ones((2, 8, 3)), truncate=3)
