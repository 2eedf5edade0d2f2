"""`generate`, against searches in Python that predict each whole sequence anew."""

import itertools

import numpy as np
import pytest
import torch
from comparisons import randomize
from scipy.special import log_softmax
from sequence_oracles import transformer_block

import netkiln as nk
from netkiln.ir import primitives as p
from netkiln.ir.graph import ordered

COUNT = 7
PROMPTS = [[1, 2, 3, 4, 5], [6], [3, 3]]


@pytest.fixture(autouse=True)
def on_numpy():
    with nk.settings(engine="numpy"):
        yield


def tokens(name=None):
    return nk.Input(T=None, dtype="int32", name=name)


def built(inputs, y):
    model = nk.Model(inputs, y, seed=0, dtype="float64")
    return randomize(model, np.random.default_rng(2))


def language_model(*layers, **embedding):
    x = tokens()
    return built(x, nk.Compose(nk.Embedding(COUNT, 4, **embedding), *layers, nk.Dense(COUNT))(x))


def with_table(logits, *layers):
    """Its logits depend on the last token alone."""
    model = nk.Sequential(tokens(), nk.Embedding(*np.shape(logits)), *layers)
    model.weights["embedding.table"] = logits
    return model


def last_logits(model, *others):
    def predict(ids):
        y = model.predict([*others, np.array(ids)] if others else np.array(ids))
        return y[-1] if y.ndim == 2 else y

    return predict


def greedy(logits_after, prompt, steps, end=None):
    new = []
    while len(new) < steps and new[-1:] != [end]:
        new.append(int(logits_after(prompt + new).argmax()))
    return new


def searched(logits_after, prompt, steps, end, width, penalty=1.0):
    beams, ended = [(0.0, [])], []
    for length in range(1, steps + 1):
        longer = [
            (total + value, [*new, token])
            for total, new in beams
            for token, value in enumerate(log_softmax(logits_after(prompt + new)))
        ]
        longer.sort(reverse=True)
        best = [x for x in longer[:width] if x[1][-1] == end or length == steps]
        ended += [(total / length**penalty, new) for total, new in best]
        beams = [x for x in longer if x[1][-1] != end][:width]
    return max(ended)[1]


def lists(rows):
    return [row.tolist() for row in rows]


def test_greedy_tokens_are_those_of_a_transformer_in_pytorch():
    model = language_model(nk.LearnedPositions(12), nk.TransformerBlock(2, 6, causal=True))
    table, places, *block, kernel, bias = map(torch.tensor, model.weights.values())

    def logits_after(ids):
        x = (table[ids] + places[: len(ids)])[None]
        return (transformer_block(2)(x, *block) @ kernel + bias)[0, -1].detach()

    expected = [greedy(logits_after, x, 8) for x in PROMPTS]
    assert len({*itertools.chain(*expected)}) > 2
    with nk.settings(engine="native"):
        assert lists(model.generate(PROMPTS, 8)) == expected
        # A row that has ended takes no more positions.
        end = expected[0][0]
        assert lists(model.generate(PROMPTS, 11, end=end)) == [
            greedy(logits_after, x, 11, end) for x in PROMPTS
        ]
    with pytest.raises(nk.DataError, match="12 positions"):
        model.generate(PROMPTS, 9)


MODELS = {
    "mixed": lambda: language_model(
        nk.Conv(4, 2, dilation=2, padding="causal"),
        nk.Attention(1, causal=True, rotary=True, window=3),
    ),
    "last step": lambda: language_model(nk.LSTM(8), nk.LastStep()),
}


@pytest.mark.parametrize("kind", MODELS)
def test_prompts_may_be_padded_anywhere_or_stand_alone(kind):
    model = MODELS[kind]()
    expected = [greedy(last_logits(model), x, 5) for x in PROMPTS]
    ids = np.array([[1, 2, 3, 4, 5], [-1, -1, -1, -1, 6], [3, -1, -1, 3, -1]])
    assert lists(model.generate(nk.Masked(ids, ids >= 0), 5)) == expected
    assert model.generate(PROMPTS[0], 5).tolist() == expected[0]
    assert model.generate([], 5) == []


@pytest.mark.parametrize("decoder", ["attention", "recurrent"])
def test_an_encoder_is_read_whole_and_outside_the_loop(decoder, prepared):
    source, target, embed = tokens("source"), tokens("target"), nk.Embedding(COUNT, 4)
    x, y = (nk.SinusoidalPositions()(embed(ids)) for ids in (source, target))
    if decoder == "attention":
        x = nk.Bidirectional(nk.GRU(2), name="encoder")(x)
        y = nk.TransformerBlock(2, 6, causal=True)(y, x)
    else:
        y = nk.LSTM(5)(y, *nk.LSTM(5, return_state=True, name="encoder")(x)[1:])
    model = built([source, target], nk.Dense(COUNT)(y))
    x = {"source": PROMPTS, "target": [[0], [0, 1], [0]]}
    found, widely = model.generate(x, 4), model.generate(x, 3, end=2, beams=2)

    loops = [n.op for x in prepared for n in ordered(x.roots) if isinstance(n.op, p.While)]
    inside = {
        node.origin
        for loop in loops
        for node in ordered(loop.body.results)
        if isinstance(node.op, p.Contract | p.Scan)
    }
    assert "dense" in inside and not any("encoder" in x or "cross.key" in x for x in inside)
    for text, start, row, best in zip(*x.values(), found, widely):
        logits_after = last_logits(model, np.array(text))
        assert row.tolist() == greedy(logits_after, start, 4)
        assert best.tolist() == searched(logits_after, start, 3, 2, 2)


def test_beams_take_their_caches_with_them():
    model = language_model(nk.Attention(2, causal=True, rotary=True))
    expected = [searched(last_logits(model), x, 5, 0, 3) for x in PROMPTS]
    assert expected != [greedy(last_logits(model), x, 5, 0) for x in PROMPTS]
    with nk.settings(engine="native"):
        assert lists(model.generate(PROMPTS, 5, end=0, beams=3)) == expected


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_a_search_agrees_with_one_in_python(penalty, rng):
    logits = 1.5 * rng.normal(size=(COUNT, COUNT))
    model, prompts = with_table(logits), [[x] for x in range(COUNT)]
    for width in (2, 9):
        expected = [searched(lambda ids: logits[ids[-1]], x, 6, 0, width, penalty) for x in prompts]
        assert (
            lists(model.generate(prompts, 6, end=0, beams=width, length_penalty=penalty))
            == expected
        )


SHARES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 0, "top_k": 3}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, SHARES * [0, 1, 0, 1, 0]),
        ({"top_k": 99, "top_p": 1}, SHARES),
        ({"top_p": 0.7}, SHARES * [0, 1, 0, 1, 1]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, SHARES * [0, 1, 0, 1, 0]),
    ],
)
@pytest.mark.parametrize("last", [(), (nk.Softmax(),)], ids=["logits", "probabilities"])
def test_draws_have_the_worked_shares(settings, weights, last):
    model = with_table(np.log([SHARES] * 5) + 3, *last)
    ids = np.array(model.generate(np.zeros((2000, 1), int), 2, seed=0, **settings))
    shares, expected = np.bincount(ids.flat, minlength=5) / ids.size, weights / np.sum(weights)
    assert np.abs(shares - expected).max() < 0.025 and not shares[expected == 0].any()
    assert abs((ids[:, 0] == ids[:, 1]).mean() - (expected**2).sum()) < 0.04


def test_a_seed_repeats_and_other_settings_share_the_program(prepared):
    model = with_table(np.zeros((COUNT, COUNT)))
    a, b, c = (model.generate([0], 20, top_k=7, seed=seed).tolist() for seed in (1, 1, 2))
    assert a == b != c
    ended = model.generate([0, 1, 2], 50, end=[3, 4], temperature=2, top_p=0.9, seed=1).tolist()
    assert [x in (3, 4) for x in ended] == [False] * (len(ended) - 1) + [True]
    assert len(prepared) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0}, "steps"),
        ({"end": COUNT}, "only 7 tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"beams": 2, "temperature": 1}, "draws nothing"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(nk.UsageError, match=message):
        with_table(np.eye(COUNT)).generate([0], **{"steps": 2, **settings})


def test_models_and_prompts_that_cannot_go_on_are_refused():
    with pytest.raises(nk.UsageError, match="culprit"):
        language_model(nk.Attention(1, name="culprit")).generate([0], 2)
    with pytest.raises(nk.UsageError, match="input of tokens"):
        nk.Sequential(nk.Input(T=None, C=2), nk.GRU(2)).generate(np.ones((1, 2)), 2)
    with pytest.raises(nk.DataError, match="start token"):
        language_model(padding=0).generate([[1], [0]], 2)
    with pytest.raises(nk.DataError, match="start token"):
        language_model().generate([[1], []], 2)
    with pytest.raises(nk.DataError, match="largest logit is nan"):
        with_table(-np.ones((2, 2)), nk.Lambda(nk.ops.sqrt)).generate([0], 2)


def test_tokens_that_the_input_cannot_hold_are_refused():
    model = nk.Sequential(nk.Input(T=None, dtype="uint8"), nk.Embedding(300, 4), nk.Dense(300))
    with pytest.raises(nk.UsageError, match="300 tokens, more than the uint8"):
        model.generate([1, 2], 3)
