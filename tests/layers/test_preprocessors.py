from dataclasses import dataclass

import numpy as np
import pytest
from comparisons import assert_close

import netkiln as nk

FOLD, UNFOLD = nk.FoldTime(time_major=True), nk.UnfoldTime(time_major=True)
SERIES, IMAGE, VOLUME = (
    {"C": 12, "T": 5},
    {"C": 2, "H": 2, "W": 3},
    {"C": 2, "D": 3, "H": 2, "W": 2},
)


def numbered(count, sizes):
    shape = count, *(size or 5 for size in sizes.values())
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def to_rows(x):
    """DL4J's [N, F, T] to [T * N, F]."""
    return np.array([x[n, :, t] for t in range(x.shape[2]) for n in range(len(x))])


def to_series(rows, count):
    return np.array([rows[n::count].T for n in range(count)])


DL4J = {
    "CnnToFeedForward": (IMAGE, [nk.Flatten()], lambda x: x.reshape(6, 12)),
    "FeedForwardToCnn": ({"C": 12}, [nk.Unflatten(**IMAGE)], lambda x: x.reshape(6, 2, 2, 3)),
    "RnnToFeedForward": ({"C": 12, "T": None}, [FOLD], to_rows),
    "FeedForwardToRnn": (
        {"C": 4},
        [nk.UnfoldTime(3, time_major=True), nk.Permute("C T")],
        lambda x: to_series(x, 2),
    ),
    "FeedForwardToRnn of plain rows": (
        {"C": 4},
        [nk.UnfoldTime(1), nk.Permute("C T")],
        lambda x: x[..., None],
    ),
    "CnnToRnn": (
        IMAGE,
        [nk.Flatten(), nk.UnfoldTime(2, time_major=True), nk.Permute("C T")],
        lambda x: to_series(x.reshape(6, 12), 3),
    ),
    "RnnToCnn": (SERIES, [FOLD, nk.Unflatten(**IMAGE)], lambda x: to_rows(x).reshape(30, 2, 2, 3)),
    "RnnToCnn and back": (
        {"C": 12, "T": None},
        [FOLD, nk.Unflatten(**IMAGE), nk.Flatten(), UNFOLD, nk.Permute("C T")],
        lambda x: x,
    ),
    "Cnn3DToFeedForward": (VOLUME, [nk.Flatten()], lambda x: x.reshape(6, 24)),
    "FeedForwardToCnn3D": (
        {"C": 24},
        [nk.Unflatten(D=3, H=2, W=2, C=None)],
        lambda x: x.reshape(6, 3, 2, 2, 2),
    ),
    "TensorFlowCnnToFeedForward": (
        IMAGE,
        [nk.Permute("H W C"), nk.Flatten()],
        lambda x: x.transpose(0, 2, 3, 1).reshape(6, 12),
    ),
    "zeroMean": ({"C": 3}, [nk.Lambda(lambda x: x - x.mean("N"))], lambda x: x - x.mean(0)),
}


@pytest.mark.parametrize("name", DL4J)
def test_the_preprocessors_of_dl4j(name):
    sizes, layers, oracle = DL4J[name]
    x = numbered(6, sizes)
    model = nk.Sequential(nk.Input(**sizes), *layers)
    np.testing.assert_array_equal(model.predict(x), oracle(x), strict=True)


def test_folding_takes_the_mask_into_the_batch():
    x, valid = numbered(2, {"C": 2, "T": 3}), np.array([[1, 1, 0], [0, 1, 1]], bool)
    model = nk.Sequential(nk.Input(C=2, T=None), FOLD, nk.Rescale(1, 1))
    batch = nk.Masked(np.where(valid[:, None], x, np.nan), valid)
    np.testing.assert_array_equal(model.predict(batch), to_rows((x + 1) * valid[:, None]))


def test_unfolding_finds_the_sizes_of_its_own_fold():
    a, b = nk.Input(T=3, C=2), nk.Input(T=3, C=2)
    y = nk.UnfoldTime()(nk.Dense(4)(nk.FoldTime()(nk.Stack()(a, b))))
    assert y.type == nk.TensorType(("N", "T", "C"), (None, 3, 4))


ROUND_TRIPS = [
    nk.Compose(nk.FoldTime(), nk.Dense(3), nk.UnfoldTime()),
    nk.Compose(FOLD, nk.Unflatten(H=2, W=2, C=1), nk.Conv(3, 2), nk.Flatten(), UNFOLD),
]
ALONG_TIME = [
    *ROUND_TRIPS,
    nk.Compose(nk.Permute("C T"), nk.Pad((2, 1), fill=3), nk.Permute("T C")),
    nk.Compose(nk.Upsample(3), nk.Crop((1, 2))),
    nk.Compose(nk.Slice("T", -3), nk.Standardize([1, 2, 3, 4], 2), nk.Clip(-1), nk.L2Normalize()),
    nk.Compose(nk.Lambda(lambda x: (x, 2 * x)), nk.Stack(), nk.Unstack(2), nk.Multiply()),
    nk.Recompute(nk.Conv(2, 3, padding="same", activation="tanh")),
]


@pytest.mark.parametrize("layer", ALONG_TIME, ids=repr)
def test_padding_changes_no_value_or_gradient(layer, rng):
    x = nk.Input(T=None, C=4)
    y = nk.Conv(2, 2, padding="causal")(layer(x))  # which is wrong unless it gets the right mask
    pools = [pool()(y) for pool in (nk.GlobalMeanPool, nk.GlobalMaxPool, nk.GlobalSumPool)]
    model = nk.Model(x, nk.Concat()(pools), seed=0, dtype="float64")

    @nk.compile(x="N T? C")
    def step(x):
        y = model(x)
        return y, nk.grad((y * y).sum(), x)

    valid = np.array([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [1, 0, 1, 1, 1], [0, 0, 0, 0, 0]], bool)
    values = np.where(valid[..., None], rng.normal(size=(4, 5, 4)), np.nan)
    outputs, gradients = step(nk.Masked(values, valid))
    assert not outputs[3].any() and not gradients[~valid].any()
    for row in range(3):
        with nk.settings(engine="numpy"):
            output, gradient = step(values[row, valid[row]][None])
        assert_close(outputs[row], output[0])
        assert_close(gradients[row, valid[row]], gradient[0])


def test_upsampled_steps_line_up_with_left_padded_ones():
    x = nk.Input(T=6, C=1)
    model = nk.Model(x, nk.Add()(x, nk.Upsample(2)(nk.MaxPool(2)(x))))
    batch = nk.Masked(np.float32([[9, 9, 1, 2, 4, 3]])[..., None], [[0, 0, 1, 1, 1, 1]])
    assert model.predict(batch).ravel().tolist() == [0, 0, 3, 4, 8, 7]


def test_stack_pads_the_shorter_sequences_and_masks_the_padding():
    a, b = nk.Input(T=None, C=1), nk.Input(T=None, C=1)
    model = nk.Model([a, b], nk.Unstack(2)(nk.GlobalMeanPool()(nk.Stack()(a, b))))
    first, second = model.predict([[[[1], [3]], [[5]]], np.float32([[[1], [2], [6]]] * 2)])
    assert first.tolist() == [[2], [5]] and second.tolist() == [[3], [3]]
    first, second = model.predict([np.full((2, 3, 1), 7), np.full((2, 1, 1), 4)])
    assert first.tolist() == [[7], [7]] and second.tolist() == [[4], [4]]


def test_unstack_needs_equal_parts():
    model = nk.Sequential(nk.Input(), nk.Unstack(2))
    assert [y.tolist() for y in model.predict([1, 2, 3, 4])] == [[1, 2], [3, 4]]
    with pytest.raises(nk.ShapeError, match="unstack: A batch of 3 examples does not make 2 equal"):
        model.predict([1, 2, 3])


def test_a_chain_of_reshapes_costs_no_kernel(rng):
    there = nk.Compose(nk.FoldTime(), nk.Unflatten(H=2, W=3, C=2), nk.Permute("C H W"))
    back = nk.Compose(nk.Permute("H W C"), nk.Flatten(), nk.UnfoldTime())
    x = rng.normal(size=(8, 8, 12))
    plain, chained = (
        nk.Sequential(nk.Input(T=None, C=12), nk.Dense(12), *layers, nk.Dense(4)).explain(x)
        for layers in ([], [there, back])
    )
    assert len(chained.kernels) == len(plain.kernels)
    assert chained.workspace_bytes == plain.workspace_bytes


@pytest.mark.parametrize(
    ("sizes", "shape", "expected"),
    [
        ({"H": 2, "W": 3, "C": 4}, (2, 3, 4), [10, 11, 12, 13]),
        ({"C": 2, "H": 3, "W": 4}, (2, 3, 4), [5.5, 17.5]),
        ({"H": 8, "W": 8, "C": 8}, (8, 8, 8), 252 + np.arange(8)),
        ({"C": 8, "H": 8, "W": 8}, (8, 8, 8), 31.5 + 64 * np.arange(8)),
    ],
)
def test_the_declared_layout_decides_where_the_channels_are(sizes, shape, expected):
    image = np.arange(np.prod(shape)).reshape(shape)
    model = nk.Sequential(nk.Input(**sizes), nk.GlobalMeanPool())
    np.testing.assert_array_equal(model.predict(image), expected)
    statistics = nk.Standardize.from_data(image[None], " ".join(["N", *sizes]))
    np.testing.assert_array_equal(statistics.mean, expected)


def test_statistics_come_from_valid_positions(rng):
    rows = [rng.normal([1e6, 0, 0.1], [1, 5, 0], size=(length, 3)) for length in (4, 1, 6)]
    steps, valid = np.vstack(rows), np.arange(6) < [[4], [1], [6]]
    values = np.full((3, 6, 3), np.nan)
    values[valid] = steps
    for layer in (
        nk.Standardize.from_data(steps),
        nk.Standardize.from_data(rows, "N T C"),
        nk.Standardize.from_data(nk.Masked(values.swapaxes(1, 2), valid), "N C T"),
    ):
        np.testing.assert_allclose(layer.mean, steps.mean(0), rtol=1e-12)
        np.testing.assert_allclose(layer.std, [*steps.std(0)[:2], 1], rtol=1e-9)
    with pytest.raises(nk.DataError, match="NaN"):
        nk.Standardize.from_data(values, "N T C")
    with pytest.raises(nk.ShapeError, match="Name each of its axes"):
        nk.Standardize.from_data(values)


def test_one_hot():
    model = nk.Sequential(nk.Input(C=1, T=2, dtype="int64"), nk.OneHot(3))
    assert model.predict([[2, 0]]).tolist() == [[0, 1], [0, 0], [1, 0]]
    with pytest.raises(nk.DataError, match=r"one_hot: .* in 0\.\.2, but is 3"):
        model.predict([[3, 0]])


def test_no_gradient_passes_a_stop_and_none_at_length_zero_is_nan():
    x = nk.Input(C=2)
    model = nk.Model(x, [nk.Multiply()(x, nk.StopGradient()(x)), nk.L2Normalize(eps=0.5)(x)])

    @nk.compile(x="N C")
    def step(x):
        return [nk.grad(y.sum(), x) for y in model(x)]

    stopped, normalized = step(np.float32([[3, 4], [0, 0]]))
    assert stopped.tolist() == [[3, 4], [0, 0]] and normalized[1].tolist() == [2, 2]


@pytest.mark.parametrize(
    "asks",
    [
        lambda scope, x: x * scope.weight("gain", C=2),
        lambda scope, x: x * scope.state("gain", C=2),
        lambda scope, x: scope.layer("inner", nk.Dense(2))(x),
    ],
)
def test_a_preprocessor_gets_no_weights(asks):
    @dataclass(frozen=True)
    class Greedy(nk.Preprocessor):
        def forward(self, scope, x):
            return asks(scope, x)

    with pytest.raises(nk.UsageError, match="Greedy is a preprocessor, which never owns weights"):
        Greedy()(nk.Input(C=2))


@pytest.mark.parametrize(
    "kind", [nk.Add, nk.Subtract, nk.Multiply, nk.Mean, nk.Max, nk.Concat, nk.Stack]
)
def test_tensors_that_disagree_are_named_while_the_graph_is_built(kind):
    message = r"join: .*float32\(N, H=2, C=3\) and float32\(N, H=4, C=3\)"
    with pytest.raises(nk.ShapeError, match=message):
        kind(name="join")(nk.Input(H=2, C=3), nk.Input(H=4, C=3))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nk.Unflatten(H=5, W=2), r"unflatten: .* float32\(N, C=12\) into \(H=5, W=2\)"),
        (nk.Unflatten(H=5, W=None), "unflatten: Cannot split C=12"),
        (nk.Permute("H C"), r"permute: Expected an axis H, but got float32\(N, C=12\)"),
        (nk.FoldTime(), "fold_time: Expected an axis T"),
        (nk.UnfoldTime(), "unfold_time: No FoldTime"),
        (nk.Standardize([0, 1], 1), r"standardize: .*\(N, C=12\) and float32\(C=2\)"),
        (nk.Standardize([0, 1], 1, "H"), "standardize: Expected an axis H"),
        (nk.OneHot(3), "one_hot: Cannot squeeze C"),
        (nk.Pad(1), "pad: It works along D, H and W, or else T"),
        (nk.Upsample((2, 2), axes="C"), r"upsample: factor needs one value for each of \(C\)"),
        (nk.Crop(6, axes="C"), "crop: The slice .* is empty"),
        (nk.GlobalMaxPool("T"), "global_max_pool: Expected an axis T"),
        (nk.Subtract(), r"subtract: It takes the inputs \(first, second\), but got 1"),
        (nk.Compose(nk.ReLU(), nk.Compose(nk.Slice("T"))), "compose.compose.slice: Expected"),
    ],
    ids=repr,
)
def test_a_layer_that_does_not_fit_is_named_while_the_graph_is_built(layer, message):
    with pytest.raises(nk.Error, match=message):
        nk.Sequential(nk.Input(C=12), layer)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.Unflatten((2, 3)), "sizes by axis name"),
        (lambda: nk.Unflatten(H=-1), "H of Unflatten"),
        (lambda: nk.Clip(2, 1), "high of Clip"),
        (lambda: nk.Pad(-1), "margins of Pad"),
        (lambda: nk.Crop([(1, 2, 3)]), "margins of Crop"),
        (lambda: nk.Upsample(1.5), "factor of Upsample"),
        (lambda: nk.Slice("C", 0.5), "whole numbers"),
        (lambda: nk.Standardize(0, [1, 0]), "std of Standardize"),
        (lambda: nk.Standardize(np.zeros((2, 2)), 1), "Name its axes"),
        (lambda: nk.Lambda(nk.ReLU()), "is a layer already"),
        (lambda: nk.Compose([nk.ReLU()]), "Expected a layer"),
        (lambda: nk.Recompute(nk.ReLU), "got its class"),
    ],
)
def test_a_bad_setting_is_refused(make, message):
    with pytest.raises(nk.Error, match=message):
        make()
