"""Causal convolutions, attention and positions in chunks, against the whole sequence."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparisons import assert_close, randomize

import netkiln as nk
from netkiln import ops
from netkiln.engines.native.compiler import plan
from netkiln.engines.native.kernels import Branch, kernels
from netkiln.engines.native.target import resolve


@pytest.fixture(autouse=True)
def on_numpy():
    with nk.settings(engine="numpy"):
        yield


@dataclass(frozen=True)
class RunningMean(nk.Layer):
    def forward(self, scope, x):
        def advance(state, x):
            total, count = state
            means = (total + ops.cumsum(x, "T")) / (count + ops.positions(x, "T") + 1)
            return (total + x.sum("T"), count + x.count("T")), means.transpose(*x.axes)

        return scope.carry(advance, (0.0, 0), x)


def causal(*sizes, **more):
    return nk.Conv(*sizes, padding="causal", **more)


def block(**more):
    return nk.TransformerBlock(2, 6, causal=True, **more)


def residual(layer):
    x = nk.Input(T=None, C=4)
    return nk.Model(x, nk.Add()(x, layer(x)), dtype="float64")


STACKS = {
    "dilated": lambda: [residual(causal(4, 2, dilation=d, activation="tanh")) for d in (1, 2, 4)],
    "kinds": lambda: [
        causal(4, 3, groups=2),
        nk.DepthwiseConv(3, dilation=2, padding=((4, 0),)),
        nk.MaxPool(3, stride=1, padding="causal"),
        nk.MeanPool(4, stride=1, padding="causal"),
    ],
    "learned": lambda: [nk.LearnedPositions(40), block(), nk.Recompute(block())],
    "rotary": lambda: [nk.SinusoidalPositions(), nk.Attention(2, causal=True, rotary=True)],
    "window": lambda: [block(window=3, rotary=True), block(window=1), nk.GRU(3), causal(2, 2)],
    "own": lambda: [RunningMean(), nk.Dense(2)],
}


def build(*layers, **sizes):
    example = nk.Input(**(sizes or {"T": None, "C": 4}))
    model = nk.Sequential(example, *layers, seed=0, dtype="float64")
    return randomize(model, np.random.default_rng(1))


@pytest.mark.parametrize(
    ("kind", "engine"), [*((kind, "numpy") for kind in STACKS), ("window", "native")]
)
def test_any_chunks_with_holes_and_resets_give_the_whole(kind, engine, rng):
    model, pasts = build(*STACKS[kind]()), [np.zeros((0, 4))] * 3
    stream = nk.Stream(model, max_length=40)
    lengths = [9, 9, 9, 9] if engine == "native" else [1, 3, 1, 9, 2, 1, 1, 6, 1]
    for turn, length in enumerate(lengths):
        x, valid = rng.normal(size=(3, length, 4)), rng.random((3, length)) < 0.7
        if engine == "numpy" and turn % 3 < 2:  # no mask, or one on the right
            valid = np.sort(valid)[:, ::-1] | (turn % 3 == 0)
        if turn % 4 == 2:
            stream.reset(np.arange(3) == 1)
            pasts[1] = pasts[1][:0]
        with nk.settings(engine=engine):
            y = stream.feed(
                x if valid.all() else nk.Masked(np.where(valid[..., None], x, np.nan), valid)
            )
        pasts = [np.concatenate([past, row[own]]) for past, row, own in zip(pasts, x, valid)]
        ends = [x[len(x) - count :] for x, count in zip(model.predict(pasts), valid.sum(1))]
        assert_close(y[valid], np.concatenate(ends))


@pytest.mark.parametrize("call", ["step", "generate"])
def test_a_token_copies_no_cache(call, prepared):
    layers = nk.Embedding(16, 16), causal(16, 2, dilation=512), nk.Attention(2, causal=True)
    model = nk.Sequential(nk.Input(T=None, dtype="int32"), *layers)
    if call == "step":
        nk.Stream(model, max_length=512).step([1, 2])
        sizes = {"T": 1}
    else:
        model.generate([[1], [2]], 511, end=list(range(16)))
        sizes = {"N": 2, "T": 16, "T'": 1, "Place": 512}
    planned = plan(*prepared, resolve("host"), {axis: (n, n) for axis, n in sizes.items()})
    loops = [x for x in planned.items if isinstance(x, Branch) and x.repeats]
    assert len(loops) == (call == "generate")
    written = [planned.bucket.points(x.axes) for x in kernels(loops or planned.items)]
    assert max(written) == 2 * 2 * 512  # the scores, where each ring has 2 * 16 * 512 values


@pytest.mark.parametrize("window", [None, 66])
def test_a_long_cache_is_read_as_far_as_any_row_has_filled_it(window, rng):
    model, x = build(nk.Attention(2, causal=True, window=window)), rng.normal(size=(80, 4))
    stream, cuts = nk.Stream(model, max_length=80), [9, 10, 11, 33, 34, 40, 41, 70]
    chunks = [stream.feed([x[:0], part])[1] for part in np.split(x, cuts)]
    assert_close(np.concatenate(chunks), model.predict(x))


def test_a_row_that_is_masked_as_a_whole_waits(rng):
    model, x = build(*STACKS["window"]()), rng.normal(size=(2, 6, 4))
    stream = nk.Stream(model)
    stream.feed(x[:, :2])
    stream.feed(nk.Masked(x[:, 2:4], [False, True]))
    y, whole = stream.feed(np.stack([x[0, 2:4], x[1, 4:]])), model.predict(x)
    assert_close(y, [whole[0, 2:4], whole[1, 4:]])


def test_frames_of_any_size_and_tokens_with_padding(rng):
    video = nk.Conv(2, (3, 2), axes="T W", stride=(1, 2), padding=((2, 0), (1, 0)))
    model = build(video, T=None, W=None, C=1)
    stream = nk.Stream(model)
    for width in (4, 5):
        x = rng.normal(size=(2, 5, width, 1))
        stream.reset()
        assert_close(np.stack([stream.step(x[:, t]) for t in range(5)], 1), model.predict(x))
    with pytest.raises(nk.ShapeError, match=r"'W': 4.*reset"):
        stream.step(x[:, 0, :4])

    layers = nk.Embedding(5, 4, padding=0), nk.LearnedPositions(4), causal(4, 2), block()
    model, ids = build(*layers, T=None, dtype="int32"), np.array([[0, 3, 1, 0, 2], [4, 0, 0, 1, 1]])
    stream = nk.Stream(model)
    assert_close(
        np.concatenate([stream.feed(ids[:, :2]), stream.feed(ids[:, 2:])], 1), model.predict(ids)
    )


def test_a_window_is_a_band_in_pytorch(rng):
    model, x = build(nk.Attention(1, causal=True, window=3, bias=False)), rng.normal(size=(2, 7, 4))
    q, k, v, out = (
        torch.tensor(model.weights[f"attention.{name}.kernel"])
        for name in ("query", "key", "value", "output")
    )
    band, given = torch.ones(7, 7, dtype=torch.bool).tril().triu(-2), torch.tensor(x)
    expected = F.scaled_dot_product_attention(given @ q, given @ k, given @ v, band) @ out
    assert_close(model.predict(x), expected)
    with pytest.raises(nk.UsageError, match="causal=True"):
        nk.Attention(1, window=3)


def test_a_rotary_window_is_as_exact_after_a_billion_steps(rng):
    model = nk.Sequential(
        nk.Input(T=None, C=8), nk.Attention(1, causal=True, rotary=True, window=4)
    )

    @nk.compile(x="N T? C")
    def late(x):
        with nk.remembering() as memory:
            model(x)
        with nk.remembering(
            {name: y + 10**9 for name, y in memory.last.items() if y.dtype == "int64"}
        ):
            return model(x)

    x = rng.normal(size=(1, 9, 8)).astype("float32")
    assert_close(late(x)[:, 3:], model.predict(x)[:, 3:], "float32")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (block(), r"attention.* room for 5 steps.* come to 6.*max_length"),
        (nk.LearnedPositions(5), "5 positions.* 6 steps"),
    ],
)
def test_a_full_cache_is_an_error_that_changes_nothing(layer, message, rng):
    model, x = build(causal(4, 2), layer), rng.normal(size=(2, 6, 4))
    stream = nk.Stream(model, max_length=5)
    stream.feed(x[:, :4])
    with pytest.raises(nk.DataError, match=message):
        stream.feed(x[:, 4:] + 1)
    assert_close(stream.step(x[:, 4]), model.predict(x[:, :5])[:, 4])
    with pytest.raises(nk.DataError, match=message):
        stream.step(x[:, 5])
    stream.reset([True, False])
    y = stream.step(nk.Masked(x[:, 0], [True, False]))
    assert_close(y[0], model.predict(x[0, :1])[0])


def test_truncated_training_carries_what_has_a_bound(rng):
    model = build(
        nk.SinusoidalPositions(), causal(4, 3), block(window=4, rotary=True), RunningMean()
    )
    x, y = rng.normal(size=(2, 2, 9, 4))
    trainer = nk.Trainer(model, "mse", nk.optim.sgd(0.0))
    assert_close(
        trainer.fit(x, y, truncate=3, progress=False)["loss"],
        [((model.predict(x) - y) ** 2).mean()],
    )


def test_the_gradient_of_a_chunk_stops_at_the_cache(rng):
    model, x = build(nk.Attention(1, causal=True, bias=False)), rng.normal(size=(2, 7, 4))
    names = [f"attention.{name}.kernel" for name in ("query", "key", "value", "output")]

    @nk.compile(early="N T? C", late="N T? C")
    def gradients(early, late):
        with nk.remembering(max_length=8) as memory:
            model(early)
        with nk.remembering(memory.last, max_length=8):
            return nk.grad(model(late).sum(), [model.variables[name] for name in names])

    q, k, v, out = weights = [
        torch.tensor(model.weights[name], requires_grad=True) for name in names
    ]
    for row, length in zip(torch.tensor(x), (3, 1)):
        early, late = row[:4], row[4 : 4 + length]
        keys, values = (torch.cat([(early @ w).detach(), late @ w]) for w in (k, v))
        sees = torch.ones(length, 4 + length, dtype=torch.bool).tril(4)
        (F.scaled_dot_product_attention(late @ q, keys, values, sees) @ out).sum().backward()
    for found, weight in zip(gradients(x[:, :4], [x[0, 4:], x[1, 4:5]]), weights):
        assert_close(found, weight.grad)


@dataclass(frozen=True)
class Carrying(nk.Layer):
    function: object

    def forward(self, scope, x):
        return scope.carry(self.function, 0.0, x)


def test_a_carry_answers_only_for_itself():
    total = Carrying(lambda state, x: (state + x.sum("T"),) * 2)
    stream = nk.Stream(build(total, T=None))
    assert [stream.feed([1.0, 2.0]), stream.step(4.0)] == [3, 7]
    x = nk.Input(T=None)
    with pytest.raises(nk.UsageError, match="see the last one"):
        nk.Stream(nk.Model(x, nk.Add()(x, total(x))))
    with pytest.raises(nk.UsageError, match="same size"):
        nk.Stream(build(Carrying(lambda state, x: (x, x + state))))
    with pytest.raises(nk.UsageError, match=r"returns \(state, output\)"):
        build(Carrying(lambda state, x: x))
    numbered = nk.Lambda(lambda x: x * ops.positions(x, "T"), name="culprit")
    with pytest.raises(nk.UsageError, match="culprit"):
        nk.Stream(build(nk.MaskSteps(), nk.SinusoidalPositions(), numbered))


def test_a_copy_goes_its_own_way():
    stream = nk.Stream(build(RunningMean(), T=None))
    stream.step(2.0)
    twin = copy.copy(stream)
    assert [twin.step(4.0), stream.step(8.0), twin.step(6.0)] == [3, 5, 4]


def test_what_cannot_fit_in_memory_is_refused():
    layers = nk.Embedding(4, 4), nk.Attention(2, causal=True)
    model = nk.Sequential(nk.Input(T=None, dtype="int32"), *layers)
    with pytest.raises(nk.UsageError, match=r"GiB.*Lower max_length"):
        nk.Stream(model, max_length=10**20).step([1])
    for settings in ({"steps": 10**20}, {"steps": 1, "beams": 10**20}):
        with pytest.raises(nk.UsageError, match=r"GiB.*fewer steps"):
            model.generate([1], **settings)


def test_a_stream_without_caches_is_traced_once_for_all_batch_sizes():
    traces = []
    stream = nk.Stream(build(nk.Lambda(lambda x: traces.append(x) or x), nk.GRU(2)))
    traces.clear()
    for rows in (2, 3, 5, 2):
        stream.reset()
        assert stream.step(np.ones((rows, 4))).shape == (rows, 2)
    assert len(traces) == 1
