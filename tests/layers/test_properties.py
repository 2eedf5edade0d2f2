"""What must hold for every layer. A new layer needs only a line in CASES."""

import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import sequence_oracles as oracle
import torch
import torch.nn.functional as F
from comparisons import assert_close, randomize
from saved_models import assert_same_model

import netkiln as nk
from netkiln.data.padding import Argument
from netkiln.jit.step import Step

BATCH, LENGTH = 3, 9


class Case(NamedTuple):
    """`torch` takes the inputs, then the weights, as netkiln lays them out."""

    layer: nk.Layer
    inputs: list[dict[str, int | None]]
    torch: Callable | None


def channels_first(function):
    return lambda x, *weights: function(x.movedim(-1, 1), *weights).movedim(1, -1)


def conv(x, kernel, bias=None, pad=(), **settings):
    function = [F.conv1d, F.conv2d, F.conv3d][x.ndim - 3]
    return function(F.pad(x, pad), kernel.movedim((-1, -2), (0, 1)), bias, **settings)


def conv_last(**settings):
    return channels_first(functools.partial(conv, **settings))


def depthwise(x, kernel, bias, **settings):
    return conv(x, kernel.flatten(-2)[..., None, :], bias, groups=x.shape[1], **settings)


def transposed(x, kernel, bias=None, groups=1, crop=(), **settings):
    function = [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d][x.ndim - 3]
    kernel = torch.cat(kernel.movedim((-2, -1), (0, 1)).chunk(groups, 1))
    return F.pad(function(x, kernel, bias, groups=groups, **settings), [-n for n in crop])


def last(function, **settings):
    return channels_first(functools.partial(function, **settings))


def local_norm(x, size):
    return F.local_response_norm(x, size, alpha=2, k=2)


def batch_norm(x, *weights):
    return F.batch_norm(x, None, None, *weights, training=True)


def each_frame(function):
    return lambda x, *weights: function(x.flatten(0, 1), *weights).unflatten(0, x.shape[:2])


def piecewise_linear(x, slope, steps):
    """Each function's values at the ends of three bins, interpolated."""
    knots = F.pad(steps.cumsum(1), (0, 0, 1, 0))
    knots = knots - ((knots[:, 1:] + knots[:, :-1]) / 2).mean(1, keepdim=True)
    hats = F.relu(1 - abs(3 * x.clip(0, 1)[..., None] - torch.arange(4)))
    return ((x[..., None] - 0.5) * slope + (hats[..., None] * knots).sum(-2)).flatten(-2)


def gated(x, gate, bias, value, output):
    h = F.rms_norm(x, x.shape[-1:], eps=1)
    return x + (F.silu(h @ gate + bias) * (h @ value)) @ output


def ranks(x):
    """Of the edges -1, -1, 0, 2, the first two share the rank 0.5 of 0 to 3."""
    return (1.5 * (x + 1).clip(0, 1) + (x / 2).clip(0, 1)) / 2.5


VECTOR, SERIES, IMAGE = [{"C": 5}], [{"T": None, "C": 3}], [{"H": 7, "W": 6, "C": 3}]
PLANES, VIDEO = [{"C": 3, "H": 7, "W": 6}], [{"T": 2, "H": 5, "W": 4, "C": 3}]
VOLUME = [{"D": 4, "H": 5, "W": 6, "C": 2}]
TOKENS, QUERIES = [{"T": None, "C": 4}], [{"T": 5, "C": 4}]

CASES = [
    Case(nk.Dense(4, activation="tanh"), VECTOR, lambda x, w, b: torch.tanh(x @ w + b)),
    Case(nk.Dense(4, bias=False), SERIES, lambda x, w: x @ w),
    Case(nk.Dense(2), PLANES, lambda x, w, b: x.flatten(1) @ w + b),
    Case(nk.Dense(3), VIDEO, lambda x, w, b: x.flatten(2) @ w + b),
    Case(nk.Dense(4, flatten=False), PLANES, lambda x, w, b: conv(x, w[None, None], b)),
    Case(nk.Conv(4, 3, stride=2), SERIES, conv_last(stride=2)),
    Case(nk.Conv(2, 3, dilation=2, padding="causal"), SERIES, conv_last(dilation=2, pad=(4, 0))),
    Case(nk.Conv(4, 3, stride=2, padding="same"), IMAGE, conv_last(stride=2, pad=(0, 1, 1, 1))),
    Case(
        nk.Conv(5, [2, 3], stride=(2, 1), dilation=(1, 2), padding=(1, (0, 2))),
        PLANES,
        functools.partial(conv, stride=(2, 1), dilation=(1, 2), pad=(0, 2, 1, 1)),
    ),
    Case(nk.Conv(3, 2, padding=1, bias=False), VOLUME, conv_last(padding=1)),
    Case(nk.Conv(2, 3), VIDEO, each_frame(conv_last())),
    Case(nk.Conv(2, 2, axes="T H W"), VIDEO, conv_last()),
    Case(nk.Conv(2, 2), [{"H": 4, "W": 5}], lambda x, w, b: conv_last()(x[..., None], w, b)),
    Case(nk.Conv(6, 3, groups=3, stride=2), SERIES, conv_last(groups=3, stride=2)),
    Case(nk.Conv(6, (3, 2), groups=2), [{"C": 4, "H": 5, "W": 3}], lambda *x: conv(*x, groups=2)),
    Case(nk.Conv(4, 2, groups=2, padding=1), VOLUME, conv_last(groups=2, padding=1)),
    Case(nk.DepthwiseConv(3, padding="causal"), SERIES, last(depthwise, pad=(2, 0))),
    Case(nk.DepthwiseConv(3, multiplier=2, stride=2), PLANES, lambda *x: depthwise(*x, stride=2)),
    Case(nk.DepthwiseConv(2, multiplier=3, dilation=2), VOLUME, last(depthwise, dilation=2)),
    Case(
        nk.ConvTranspose(2, 3, stride=2, padding="same"),
        SERIES,
        last(transposed, stride=2, crop=(0, 1)),
    ),
    Case(
        nk.ConvTranspose(6, (3, 2), stride=(2, 3), padding=1, output_padding=(1, 2), groups=3),
        PLANES,
        functools.partial(transposed, stride=(2, 3), padding=1, output_padding=(1, 2), groups=3),
    ),
    Case(nk.ConvTranspose(3, 2, dilation=2, bias=False), VOLUME, last(transposed, dilation=2)),
    Case(nk.LayerNorm(), SERIES, lambda x, *weights: F.layer_norm(x, [3], *weights)),
    Case(nk.LayerNorm("W C", bias=False), IMAGE, lambda x, w: F.layer_norm(x, [6, 3], w)),
    Case(nk.RMSNorm(), VECTOR, lambda x, w: F.rms_norm(x, [5], w, 1e-6)),
    Case(nk.GroupNorm(2), [{"C": 6, "H": 3, "W": 5}], lambda x, *w: F.group_norm(x, 2, *w)),
    Case(nk.GroupNorm(3, scale=False, bias=False), SERIES, last(F.instance_norm)),
    Case(nk.GroupNorm(1), VIDEO, each_frame(channels_first(lambda x, *w: F.group_norm(x, 1, *w)))),
    Case(nk.BatchNorm(), VECTOR, batch_norm),
    Case(nk.BatchNorm(scale=False, bias=False), VECTOR, batch_norm),
    Case(nk.BatchNorm(bias=False), IMAGE, channels_first(batch_norm)),
    Case(nk.Euclidean(7), VECTOR, lambda x, w: torch.cdist(x, w.T)),
    Case(
        nk.Euclidean(2, squared=True),
        PLANES,
        lambda x, w: torch.cdist(x.movedim(1, -1), w.T).movedim(-1, 1) ** 2,
    ),
    Case(nk.Cosine(4), SERIES, lambda x, w: F.cosine_similarity(x[..., None], w, dim=-2)),
    Case(nk.RBF(3), VECTOR, lambda x, w, s: (-((torch.cdist(x, w.T) / s.exp()) ** 2) / 2).exp()),
    Case(nk.PairwiseDistance(), SERIES * 2, lambda a, b: F.pairwise_distance(a, b, eps=0)),
    Case(nk.PairwiseDistance(1), VECTOR * 2, lambda a, b: F.pairwise_distance(a, b, 1, eps=0)),
    Case(nk.PairwiseDistance(2.5), VECTOR * 2, lambda a, b: F.pairwise_distance(a, b, 2.5, eps=0)),
    Case(nk.MaxPool(2), IMAGE, channels_first(lambda x: F.max_pool2d(x, 2))),
    Case(nk.MaxPool(3, stride=2, padding=1), PLANES, lambda x: F.max_pool2d(x, 3, 2, 1)),
    Case(
        nk.MaxPool(2, padding="same"),
        SERIES,
        channels_first(lambda x: F.max_pool1d(x, 2, ceil_mode=True)),
    ),
    Case(nk.MeanPool((2, 2, 3)), VOLUME, channels_first(lambda x: F.avg_pool3d(x, (2, 2, 3)))),
    Case(
        nk.MeanPool(3, stride=2, padding=1),
        PLANES,
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ),
    Case(nk.Flatten(), IMAGE, lambda x: x.flatten(1)),
    Case(nk.Flatten(), [{"T": 4, "C": 3}], lambda x: x.flatten(1)),
    Case(nk.Flatten("C W"), IMAGE, lambda x: x.transpose(2, 3).flatten(2)),
    Case(nk.Unflatten(H=2, C=None), [{"C": 6, "W": 2}], lambda x: x.unflatten(1, (2, 3))),
    Case(nk.Permute("C H"), IMAGE, lambda x: x.transpose(1, 3)),
    Case(nk.FoldTime(), SERIES, lambda x: x.flatten(0, 1)),
    Case(nk.FoldTime(time_major=True), VIDEO, lambda x: x.transpose(0, 1).flatten(0, 1)),
    Case(nk.UnfoldTime(1), VECTOR, lambda x: x[:, None]),
    Case(nk.Pad((1, (0, 2)), fill=0.5), PLANES, lambda x: F.pad(x, (0, 2, 1, 1), value=0.5)),
    Case(nk.Pad((2, 0)), SERIES, lambda x: F.pad(x, (0, 0, 2, 0))),
    Case(nk.Crop((1, (2, 0))), IMAGE, lambda x: x[:, 1:-1, 2:]),
    Case(nk.Upsample((2, 3)), PLANES, lambda x: F.interpolate(x, scale_factor=(2, 3))),
    Case(nk.Upsample(2), SERIES, lambda x: x.repeat_interleave(2, 1)),
    Case(nk.Slice("C", 1, -1, 2), VECTOR, lambda x: x[:, 1:-1:2]),
    Case(
        nk.Standardize([1, 2, 3], 4), PLANES, lambda x: (x - torch.arange(1, 4)[:, None, None]) / 4
    ),
    Case(
        nk.ScaleColumns([(3, -1, 1, 0.5, 2, 3)], [(0, 4, 0.25)], ids=[4, 1]),
        VECTOR,
        lambda x: torch.stack(
            [
                3 * ((x[:, 3].clamp(-1, 1) - 0.5) / 2).asinh(),
                (x[:, 0] * torch.pi / 2).sin(),
                x[:, 4],
                x[:, 1],
            ],
            1,
        ),
    ),
    Case(nk.Clip(-0.5, 1), VECTOR, lambda x: x.clamp(-0.5, 1)),
    Case(nk.L2Normalize(), SERIES, lambda x: F.normalize(x, dim=2)),
    Case(nk.L2Normalize("C H W", eps=11), PLANES, lambda x: F.normalize(x, dim=(1, 2, 3), eps=11)),
    Case(nk.Lambda(abs), VECTOR, torch.abs),
    Case(nk.Subtract(), VECTOR * 2, torch.sub),
    Case(nk.Multiply(), [*SERIES, *SERIES, {"C": 3}], lambda a, b, c: a * b * c[:, None]),
    Case(nk.Mean(), VECTOR * 3, lambda *x: torch.stack(x).mean(0)),
    Case(nk.Max(), VECTOR * 3, lambda *x: torch.stack(x).amax(0)),
    Case(nk.Stack(), SERIES * 3, lambda *x: torch.cat(x)),
    Case(nk.Compose(nk.Stack(), nk.Unstack(2), nk.Subtract()), SERIES * 2, torch.sub),
    Case(nk.GlobalMeanPool(), VIDEO, lambda x: x.mean((2, 3))),
    Case(nk.GlobalMaxPool(), SERIES, lambda x: x.amax(1)),
    Case(nk.GlobalSumPool("C W"), PLANES, lambda x: x.sum((1, 3))),
    Case(
        nk.Compose(nk.Dense(4), nk.Compose(nk.Tanh(), nk.Dense(2, bias=False))),
        VECTOR,
        lambda x, w, b, v: torch.tanh(x @ w + b) @ v,
    ),
    Case(nk.Replicated(nk.Dense(2), 4), VECTOR, lambda x, w, b: (x @ w).movedim(0, 1) + b),
    Case(nk.PiecewiseLinearEmbedding(2, bins=3), VECTOR, piecewise_linear),
    Case(nk.QuantileTransform([[-1, -1, 0, 2]] * 3), SERIES, ranks),
    Case(nk.GatedBlock(), SERIES, gated),
    Case(nk.TabularNetwork(2, width=3, depth=1, dropout=0.2, bins=2), TOKENS, None),
    Case(nk.Sort(), VECTOR, lambda x: x.sort().values),
    Case(nk.Recompute(nk.GRU(3)), SERIES, oracle.recurrent(torch.nn.GRU)),
    Case(nk.Rescale(0.5, offset=-1), VECTOR, lambda x: x / 2 - 1),
    Case(nk.Dropout(0.3), VECTOR, None),
    Case(nk.RandomFlip(), [{"H": 2, "W": 3}], None),
    Case(nk.RandomShift(1), [{"H": 2, "W": 3}], None),
    Case(nk.RandomCrop(2), [{"H": 4, "W": 3}], None),
    Case(nk.Concat(), [{"C": 2}, {"C": 5}, {"C": 1}], lambda *x: torch.cat(x, 1)),
    Case(
        nk.Concat("H"),
        [{"H": 2, "C": 3}, {"C": 3, "H": 4}],
        lambda a, b: torch.cat([a, b.transpose(1, 2)], 1),
    ),
    Case(nk.Add(), [*SERIES, *SERIES, {"C": 3}], lambda a, b, c: a + b + c[:, None]),
    Case(nk.RNN(4, activation="relu"), SERIES, oracle.recurrent(torch.nn.RNN, nonlinearity="relu")),
    Case(nk.LSTM(5), SERIES, oracle.recurrent(torch.nn.LSTM)),
    Case(
        nk.LSTM(2, activation=nk.GELU(), gate_activation=nk.Tanh(), peephole=True),
        SERIES,
        oracle.peephole_lstm,
    ),
    Case(nk.GRU(4), SERIES, oracle.recurrent(torch.nn.GRU)),
    Case(nk.GRU(4, reset_after=False), SERIES, oracle.reset_before_gru),
    Case(
        nk.Bidirectional(nk.LSTM(2), last=True),
        SERIES,
        oracle.bidirectional(torch.nn.LSTM, lambda *y: torch.cat(y, -1), last=True),
    ),
    Case(
        nk.Bidirectional(nk.GRU(2, bias=False), merge="multiply"),
        SERIES,
        oracle.bidirectional(torch.nn.GRU, torch.mul),
    ),
    Case(nk.LastStep(), SERIES, lambda x: x[:, -1]),
    Case(nk.ReverseTime(), SERIES, lambda x: x.flip(1)),
    Case(nk.RepeatTime(4), VECTOR, lambda x: x[:, None].expand(-1, 4, -1)),
    Case(nk.LearnedPositions(12), SERIES, lambda x, table: x + table[:LENGTH]),
    Case(nk.SinusoidalPositions(), SERIES, oracle.sinusoidal),
    Case(nk.Attention(2), TOKENS, oracle.attention(2)),
    Case(nk.Attention(1, causal=True), QUERIES + TOKENS, oracle.attention(1, True, cross=True)),
    Case(nk.Attention(2, head_size=4, rotary=True, bias=False), SERIES, oracle.rotary_attention),
    Case(nk.TransformerBlock(2, causal=True), TOKENS, oracle.transformer_block(2)),
    Case(
        nk.TransformerBlock(2, 6, causal=True),
        QUERIES + TOKENS,
        oracle.transformer_block(2, cross=True),
    ),
    Case(nk.ReLU(), VECTOR, F.relu),
    Case(nk.LeakyReLU(0.2), VECTOR, lambda x: F.leaky_relu(x, 0.2)),
    Case(nk.PReLU(), PLANES, F.prelu),
    Case(nk.PReLU(""), SERIES, F.prelu),
    Case(nk.LocalResponseNorm(3, alpha=2, k=2), PLANES, lambda x: local_norm(x, 3)),
    Case(nk.LocalResponseNorm(2, alpha=2, k=2), SERIES, last(local_norm, size=2)),
    Case(nk.MaskSteps(), SERIES, lambda x: x * 1),
    Case(nk.MaxPool(2, stride=1, dilation=2), PLANES, lambda x: F.max_pool2d(x, 2, 1, 0, 2)),
    Case(nk.MeanPool(3, padding=1, count_padding=True), PLANES, lambda x: F.avg_pool2d(x, 3, 3, 1)),
    Case(nk.ELU(0.7), VECTOR, lambda x: F.elu(x, 0.7)),
    Case(nk.GELU(), VECTOR, F.gelu),
    Case(nk.GELU(approximate=True), VECTOR, lambda x: F.gelu(x, approximate="tanh")),
    Case(nk.SiLU(), VECTOR, F.silu),
    Case(nk.Sigmoid(), VECTOR, torch.sigmoid),
    Case(nk.Tanh(), VECTOR, torch.tanh),
    Case(nk.Softplus(), VECTOR, F.softplus),
    Case(nk.Softmax(), PLANES, lambda x: x.softmax(1)),
    Case(nk.LogSoftmax("T"), SERIES, lambda x: x.log_softmax(1)),
]


class Subject:
    """A case's layer in a float64 model, with a step that differentiates a random projection."""

    def __init__(self, case):
        self.case, self.rng = case, np.random.default_rng(0)
        inputs = [nk.Input(**sizes) for sizes in case.inputs]
        self.output = case.layer(*inputs)
        self.model = randomize(nk.Model(inputs, self.output, seed=0, dtype="float64"), self.rng)
        shapes = ([size or LENGTH for size in sizes.values()] for sizes in case.inputs)
        self.xs = [self.rng.normal(size=(BATCH, *shape)) for shape in shapes]
        self.weights = {k: x for k, x in self.model.variables.items() if isinstance(x, nk.Weight)}
        varying = frozenset({"N", "T"} if {"T": None}.items() <= case.inputs[0].items() else "N")
        arguments = [Argument(f"x{i}", x.type.axes, varying) for i, x in enumerate(inputs)]
        self.step = Step(self.traced, arguments, seed=0)

    def traced(self, *xs):
        y = self.model(*xs, training=True)
        projection = nk.ops.uniform(y) - 0.3
        return y, projection, nk.grad((y * projection).sum(), [*xs, *self.weights.values()])

    def run(self, xs):
        self.step.calls = 0  # the same draws each time
        return self.step(*xs)

    def predict(self, xs):
        return self.model.predict(xs if len(xs) > 1 else xs[0])

    def values(self):
        return [*self.xs, *(weight.numpy() for weight in self.weights.values())]

    def projected(self, values):
        self.model.weights.update(dict(zip(self.weights, values[len(self.xs) :])))
        y, projection, _ = self.run(values[: len(self.xs)])
        return (y * projection).sum()


subject_of = functools.cache(lambda index: Subject(CASES[index]))


def for_cases(condition=lambda case: True):
    indices = [index for index, case in enumerate(CASES) if condition(case)]
    return pytest.mark.parametrize("index", indices, ids=lambda index: repr(CASES[index].layer))


def test_every_public_layer_has_a_case():
    classes = (x for name in nk.__all__ if isinstance(x := getattr(nk, name), type))
    layers = {x for x in classes if issubclass(x, nk.Layer) and not issubclass(x, nk.Model)}
    layers -= {nk.Recurrent, nk.Embedding}  # a base, and a layer on ids: see test_sequences.py
    # A base, and layers with ids, several outputs or no gradient: see test_preprocessors.py.
    layers -= {nk.Preprocessor, nk.OneHot, nk.Unstack, nk.StopGradient}
    layers -= {nk.EmbedCategories}  # on ids: see graph/test_encoder.py
    layers -= {nk.Cutout, nk.GaussianNoise, nk.Mixup}  # see test_augmentation.py
    assert layers - {nk.Layer} == {type(case.layer) for case in CASES}


@for_cases()
def test_gradients_match_finite_differences(index):
    subject, h = subject_of(index), 1e-6
    values = subject.values()
    for position, gradient in enumerate(subject.run(subject.xs)[2]):
        direction = subject.rng.normal(size=gradient.shape)
        ahead, behind, _ = (
            subject.projected(
                [x + d * direction if i == position else x for i, x in enumerate(values)]
            )
            for d in (h, -h, 0)
        )
        slope = (ahead - behind) / (2 * h)
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-8)


@for_cases(lambda case: case.torch)
def test_value_and_gradients_match_pytorch(index):
    subject = subject_of(index)
    y, projection, gradients = subject.run(subject.xs)
    tensors = [torch.tensor(x, requires_grad=True) for x in subject.values()]
    expected = subject.case.torch(*tensors)
    assert_close(y, expected.detach())
    expected.backward(torch.tensor(projection))
    for gradient, tensor in zip(gradients, tensors, strict=True):
        assert_close(gradient, tensor.grad)


@for_cases()
def test_prediction_has_the_inferred_type_and_treats_each_example_alone(index):
    subject = subject_of(index)
    assert subject.case.layer.output_type(*subject.model.inputs) == subject.output.type
    y = subject.predict(subject.xs)
    assert y.dtype == "float64"
    for inferred, size in zip(subject.output.type.shape, y.shape, strict=True):
        assert inferred in (None, size)
    spoiled = [np.concatenate([x[-1:], np.full_like(x[1:], np.nan)]) for x in subject.xs]
    if len(y) == BATCH:  # else the layer moves rows into the batch
        assert_close(subject.predict(spoiled)[0], y[-1])


@for_cases()
def test_bytes_give_the_result_of_floats(index):
    case, subject = CASES[index], subject_of(index)
    inputs = [nk.Input(**sizes, dtype="uint8") for sizes in case.inputs]
    model = nk.Model(inputs, case.layer(*inputs), dtype="float64")
    model.weights.update(subject.model.weights)
    xs = [(np.abs(x) ** 5).clip(0, 255).astype("uint8") for x in subject.xs]
    with nk.settings(engine="numpy"):
        assert_close(model.predict(xs if len(xs) > 1 else xs[0]), subject.predict(xs))


@for_cases()
def test_a_layer_is_a_value(index):
    layer = CASES[index].layer
    for twin in (copy.deepcopy(layer), eval(repr(layer), vars(nk).copy())):
        assert twin == layer and hash(twin) == hash(layer)
    assert dataclasses.replace(layer, name="other") != layer
    assert sum(case.layer == layer for case in CASES if type(case.layer) is not type(layer)) == 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.name = "other"


@for_cases()
def test_a_layer_comes_back_from_json_a_file_and_a_pickle(index, tmp_path):
    subject, layer = subject_of(index), CASES[index].layer
    if isinstance(layer, nk.Lambda):
        with pytest.raises(nk.UsageError, match="Cannot save Lambda"):
            layer.to_json()
        return
    twin = nk.Layer.from_json(layer.to_json())
    assert twin == layer and hash(twin) == hash(layer)
    nk.save(subject.model, tmp_path / "model.nk")
    x = subject.xs if len(subject.xs) > 1 else subject.xs[0]
    for model in (nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(subject.model))):
        assert_same_model(model, subject.model, x)
