"""What the shared properties do not cover of the recurrent, attention and embedding layers."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from comparisons import assert_close, randomize

import netkiln as nk
from netkiln import ops
from netkiln.ir.graph import ordered
from netkiln.ir.primitives import Broadcast, Contract, Scan


def build(*layers, **sizes):
    example = nk.Input(**(sizes or {"T": None, "C": 4}))
    return nk.Sequential(example, *layers, seed=0, dtype="float64")


@pytest.fixture
def reference_engine():
    """For tests of how layers are put together, which need no generated code."""
    with nk.settings(engine="numpy"):
        yield


def test_embedding_matches_pytorch_and_finite_differences(rng):
    model = build(nk.Embedding(6, 3), T=None, dtype="int32")
    ids, table = rng.integers(5, size=(3, 7)), model.weights["embedding.table"]

    @nk.compile(ids="N T")
    def step(ids):
        loss = ops.sin(model(ids)).sum()
        return loss, nk.grad(loss, model.variables["embedding.table"])

    loss, gradient = step(ids)
    theirs = torch.tensor(table, requires_grad=True)
    expected = torch.nn.functional.embedding(torch.tensor(ids), theirs).sin().sum()
    expected.backward()
    assert_close(loss, expected.detach())
    assert_close(gradient, theirs.grad)

    direction, losses = rng.normal(size=table.shape), []
    for h in (1e-6, -1e-6):
        model.weights["embedding.table"] = table + h * direction
        losses.append(step(ids)[0])
    assert (gradient * direction).sum() == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("bad", [3, -1, 0.5, np.nan])
def test_an_id_out_of_range_is_an_error(bad):
    model = build(nk.Embedding(3, 2), T=2)
    with pytest.raises(nk.DataError, match=rf"embedding.*0\.\.2, but is {bad}"):
        model.predict(np.array([[2, bad]], float))


def test_a_padding_id_masks_its_steps(reference_engine):
    model = build(nk.Embedding(4, 3, padding=-1), nk.GRU(2), nk.LastStep(), T=None, dtype="int32")
    y = model.predict(np.array([[-1, 2, -1, 3, -1], [-1] * 5]))
    assert_close(y, [model.predict(np.array([2, 3])), [0, 0]])


def test_a_column_of_ids_gives_one_vector_each(reference_engine):
    model = build(nk.Embedding(4, 3), C=1, dtype="int32")
    assert_close(model.predict(np.array([[3], [0]])), model.weights["embedding.table"][[3, 0]])


def test_learned_positions_count_steps_and_not_padding():
    model = build(nk.LearnedPositions(3), T=None, C=1)
    step, x = nk.compile(x="N T? C")(lambda x: model(x)), np.zeros((1, 5, 1))
    y = step(nk.Masked(x, [[False, True, False, True, True]]))
    assert_close(y[0, [1, 3, 4]], model.weights["learned_positions.table"])
    with pytest.raises(nk.DataError, match="3 positions, but a sequence has 4 steps"):
        step(nk.Masked(x, [[False, True, True, True, True]]))


@dataclass(frozen=True)
class Leaky(nk.Recurrent):
    def project(self, scope, x):
        return scope.layer("input", nk.Dense(self.units, bias=False))(x)

    def step(self, scope, state, x):
        state = scope.weight("decay", 0.5, C=self.units) * state + x
        return state, 2 * state


@pytest.mark.parametrize(("merge", "share"), [("add", 1), ("mean", 0.5)])
def test_a_cell_of_ones_own_runs_in_both_directions(merge, share, reference_engine):
    model = build(nk.Bidirectional(Leaky(1), merge=merge, name="both"), T=None, C=1)
    model.weights.update({"both.forward.input.kernel": [[1]], "both.backward.input.kernel": [[10]]})
    forward, backward = np.array([4, 4, 3]), np.array([52.5, 25, 10])
    y = model.predict(np.array([[4.0], [2.0], [1.0]]))
    assert_close(y[:, 0], 2 * share * (forward + backward))


def test_both_directions_of_one_layer_object_are_shared():
    cell = nk.GRU(2)
    model = build(nk.Bidirectional(cell), nk.Bidirectional(cell))
    assert [name for name in model.weights if name.endswith("kernel")] == [
        "bidirectional.forward.kernel",
        "bidirectional.backward.kernel",
    ]
    assert not np.array_equal(*(x for k, x in model.weights.items() if k.endswith("kernel")))


def test_first_weights_of_an_lstm():
    weights = build(nk.LSTM(2, forget_bias=1.5)).weights
    assert weights["lstm.bias"].tolist() == [0, 0, 1.5, 1.5, 0, 0, 0, 0]
    assert_close(weights["lstm.recurrent"] @ weights["lstm.recurrent"].T, np.eye(2))


@pytest.mark.parametrize("layer", [nk.LSTM(3), nk.TransformerBlock(2, rotary=True)], ids=repr)
def test_the_order_of_axes_is_kept_and_other_axes_repeat(layer, rng, reference_engine):
    plain, other = randomize(build(layer), rng), build(layer, C=4, Sensor=2, T=None)
    other.weights.update(plain.weights)
    x = rng.normal(size=(3, 4, 2, 5))
    expected = plain.predict(x.transpose(0, 2, 3, 1).reshape(6, 5, 4))
    assert_close(other.predict(x), expected.reshape(3, 2, 5, -1).transpose(0, 3, 1, 2))


def test_repeat_time_takes_the_steps_of_a_second_input():
    vector, sequence = nk.Input(C=1), nk.Input(T=None, C=3)
    model = nk.Model([vector, sequence], nk.RepeatTime()(vector, sequence))
    step = nk.compile(a="N C", b="N T? C")(lambda a, b: model(a, b))
    y = step([[5.0], [7.0]], nk.Masked(np.full((2, 3, 3), np.nan), [[0, 1, 1], [1, 0, 0]]))
    assert y[..., 0].tolist() == [[0, 5, 5], [7, 0, 0]]


@pytest.mark.parametrize("causal", [False, True])
def test_cross_attention_has_a_mask_for_each_input(causal, rng):
    x, context = nk.Input(T=None, C=4), nk.Input(T=None, C=3)
    layer = nk.Attention(2, causal=causal, rotary=True)
    model = randomize(nk.Model([x, context], layer(x, context), dtype="float64"), rng)
    step = nk.compile(a="N T? C", b="N T? C")(lambda a, b: model(a, b))
    queries, keys = rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 5, 3))
    asks = np.array([[0, 1, 1], [1, 1, 1]], bool)
    answers = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 1, 1]], bool)
    queries[~asks], keys[~answers] = np.nan, np.nan
    y = step(nk.Masked(queries, asks), nk.Masked(keys, answers))
    with nk.settings(engine="numpy"):
        for row in range(2):
            alone = model.predict([queries[row, asks[row]], keys[row, answers[row]]])
            assert_close(y[row, asks[row]], alone)


def test_attention_to_an_empty_context_adds_nothing(rng, reference_engine):
    x, context = nk.Input(T=None, C=4), nk.Input(T=None, C=3)
    model = nk.Model([x, context], nk.Attention(2, bias=False)(x, context), seed=0)

    @nk.compile(a="N T? C", b="N T? C")
    def step(a, b):
        y = model(a, b)
        return y, nk.grad(y.sum(), a)

    keys = nk.Masked(rng.normal(size=(2, 3, 3)), [[1, 1, 0], [0, 0, 0]])
    for result in step(rng.normal(size=(2, 5, 4)), keys):
        assert result[0].all() and not result[1].any()


def test_attention_computes_no_mask_over_examples_queries_and_keys(prepared, reference_engine):
    model = build(nk.Attention(2, causal=True))
    step = nk.compile(x="N T C")(lambda x: nk.grad(model(x).sum(), x))
    step(nk.Masked(np.ones((3, 7, 4)), np.tri(3, 7, dtype=bool)))
    (program,) = prepared
    pairs = [x for x in ordered(program.roots) if x.dtype == "bool" and x.shape.count(7) == 2]
    assert [x.shape for x in pairs if not isinstance(x.op, Broadcast)] == [(7, 7)]


def test_dropout_in_a_block_acts_only_while_training(rng, reference_engine):
    noisy, plain = build(nk.TransformerBlock(2, dropout=0.5)), build(nk.TransformerBlock(2))
    x = rng.normal(size=(2, 5, 4))
    assert_close(noisy.predict(x), plain.predict(x))
    trained = nk.compile(x="N T C", seed=0)(lambda x: noisy(x, training=True))(x)
    assert np.abs(trained - plain.predict(x)).max() > 0.1


def test_a_loop_has_one_product_and_does_not_grow_with_the_length(prepared, reference_engine):
    model, sizes = build(nk.LSTM(3)), []
    step = nk.compile(x="N T C")(lambda x: nk.grad(model(x).sum(), list(model.variables.values())))
    for length in (3, 300):
        prepared.clear()
        step(np.ones((2, length, 4)))
        (program,) = prepared
        nodes = ordered(program.roots)
        bodies = [ordered(x.op.body.results) for x in nodes if isinstance(x.op, Scan)]
        assert sum(isinstance(x.op, Contract) for x in bodies[0]) == 1
        sizes.append([len(nodes), *map(len, bodies)])
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.LSTM(0), "units of LSTM"),
        (lambda: nk.LSTM(2, gate_activation="sigmod"), "Did you mean 'sigmoid'"),
        (lambda: nk.LSTM(2, bias=False, forget_bias=1), "bias=True"),
        (lambda: nk.GRU(2, recurrent_init="orthogonl"), "Did you mean 'orthogonal'"),
        (lambda: nk.Bidirectional(nk.Dense(2)), "takes a recurrent layer"),
        (lambda: nk.Bidirectional(nk.LSTM), r"Write LSTM\(\.\.\.\)"),
        (lambda: nk.Bidirectional(nk.GRU(2), merge="sum"), "'add'"),
        (lambda: nk.Attention(0), "heads of Attention"),
        (lambda: nk.TransformerBlock(2, dropout=1), "dropout of TransformerBlock"),
        (lambda: nk.Embedding(3, 2, padding=True), "padding of Embedding"),
        (lambda: build(nk.GRU(2), C=4), r"gru: Expected an axis T.*\(N, C=4\)"),
        (lambda: build(nk.Attention(2), C=4), "attention: Expected an axis T"),
        (lambda: build(nk.LastStep(), C=4), "last_step: Expected an axis T"),
        (lambda: build(nk.Attention(3)), "C=4.* 3 heads"),
        (lambda: build(nk.Attention(4, rotary=True)), "each head has 1"),
        (lambda: build(nk.Embedding(3, 2), C=4), "embedding: .*another name"),
        (lambda: build(nk.RepeatTime(2)), "has already"),
        (lambda: build(nk.RepeatTime(), C=4), "either a count"),
        (lambda: build(nk.Recurrent(2)), "must define step"),
    ],
)
def test_bad_settings_and_inputs_are_named(make, message):
    with pytest.raises(nk.Error, match=message):
        make()
