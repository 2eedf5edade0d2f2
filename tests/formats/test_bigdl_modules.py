"""Each kind of BigDL module, in a generated file, against PyTorch or its formula."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bigdl_files import Module, graph, module, write
from comparisons import assert_close

import netkiln as nk
from netkiln.interop.bigdl.modules import WRAPPER
from netkiln.interop.bigdl.reader import RULES

RANDOM, NHWC = np.random.default_rng(0), ("format", 1)
t = torch.tensor


class Case(NamedTuple):
    """`torch` takes the inputs, then the module's own parameters as BigDL lays them out."""

    module: Module
    shapes: list[tuple[int, ...]]
    torch: Callable


def drawn(*shapes):
    return [RANDOM.normal(0, 0.5, shape) for shape in shapes]


def weighted(kind, *shapes, **attributes):
    return module(kind, parameters=drawn(*shapes), **attributes)


def linear(inputs, units, bias=True, **more):
    shapes = [(units, inputs), (units,)][: 1 + bias]
    return weighted("Linear", *shapes, inputSize=inputs, outputSize=units, withBias=bias, **more)


def applied(m, x):
    return F.linear(x, *map(t, m.parameters))


def pairs(**settings):
    return {key + side: n for key, pair in settings.items() for side, n in zip("HW", pair)}


def conv(kind, shape, inputs, filters, **settings):
    return weighted(kind, shape, (filters,), nInputPlane=inputs, nOutputPlane=filters, **settings)


def mean_pool(pad, ceil=False, counts=True, divide=True, **more):
    settings = pairs(k=(3, 3), d=(2, 2), pad=(pad, pad)) | more
    return module(
        "SpatialAveragePooling", ceilMode=ceil, countIncludePad=counts, divide=divide, **settings
    )


def batch_norm(kind, size, affine=True, **more):
    mean, variance = drawn(size)[0], np.exp(drawn(size)[0])
    settings = {"runningMean": mean, "runningVar": variance, "eps": 0.01, "momentum": 0.1} | more
    m = weighted(kind, *[size] * 2 * affine, nOutput=size, affine=affine, **settings)
    return m, lambda x, *weights: F.batch_norm(x, t(mean), t(variance), *weights, eps=0.01)


def last(function):
    return lambda x, *weights: function(x.movedim(-1, 1), *weights).movedim(1, -1)


def recurrent(kind, dropout=False, gate=("Sigmoid", torch.sigmoid)):
    """A module on 3 features with 4 units, and BigDL's formula for it."""
    widths = {"RnnCell": [1], "LSTM": [4], "GRU": [2, 1]}[kind]
    nodes, on_input, on_state = [module("Input", name="x"), module("Input", name="h")], [], []
    for index, width in enumerate(widths):
        sizes = [4] * width if dropout else [4 * width]
        ends = []
        for side, found, features in (("x", on_input, 3), ("h", on_state, 4)):
            if side == "x" and not dropout:
                ends.append("x")
                continue
            names = [f"{side}{index}{place}" for place in range(len(sizes))]
            bias = side == "x" or kind != "GRU"
            found += [
                linear(features, n, bias, name=k, sources=[side]) for n, k in zip(sizes, names)
            ]
            nodes += [module("JoinTable", name=side + "j", sources=names)] * (len(names) > 1)
            ends.append(side + "j" if len(names) > 1 else names[0])
        nodes.append(module("CAddTable", name=f"sum{index}", sources=ends))
    step = graph(["x", "h"], ["sum0"], *nodes, *on_input, *on_state)
    cell = module(kind, inputSize=3, hiddenSize=4, innerActivation=module(gate[0]), cell=step)
    cell.attributes["p"] = 0.5 * dropout
    on_input = on_input or [linear(3, 4 * sum(widths))]
    before = None if dropout else module("TimeDistributed", layer=on_input[0])

    def formula(xs):
        h = c = xs.new_zeros(len(xs), 4)
        outputs = []
        for x in xs.unbind(1):
            x = torch.cat([applied(m, x) for m in on_input], 1)
            past = torch.cat([applied(m, h) for m in on_state], 1)
            if kind == "LSTM":
                i, g, f, o = (x + past).chunk(4, 1)
                c = gate[1](i) * g.tanh() + gate[1](f) * c
                h = gate[1](o) * c.tanh()
            elif kind == "GRU":
                r, z = gate[1](x + past)[:, :8].chunk(2, 1)
                h = (1 - z) * (x[:, 8:] + applied(on_state[-1], r * h)).tanh() + z * h
            else:
                h = (x + past).tanh()
            outputs.append(h)
        return torch.stack(outputs, 1)

    return module("Recurrent", topology=cell, preTopology=before, bnorm=False), formula


def chain(*modules):
    return module("Sequential", *modules)


def bidirectional():
    (ahead, first), (back, second) = recurrent("LSTM"), recurrent("GRU")
    flip = module("Reverse", dim=2)
    both = chain(
        module("ConcatTable", module("Identity"), module("Identity")),
        module("ParallelTable", ahead, chain(flip, back, flip)),
        module("JoinTable", dimension=3, nInputDims=3),
    )
    m = module("BiRecurrent", both, birnn=both)
    return m, lambda x: torch.cat([first(x), second(x.flip(1)).flip(1)], 2)


def on(shapes, m, function):
    return Case(m, shapes, function)


def plain(kind, function, shapes=None, **attributes):
    return Case(module(kind, **attributes), shapes or VECTOR, function)


def hard_sigmoid(x):
    return (0.2 * x + 0.5).clamp(0, 1)


def keras(kind, child, package="bigdl.nn.keras", **more):
    return module(f"com.intel.analytics.{package}.{kind}", child, **more)


VECTOR, SERIES, IMAGE, PIXELS = [(5,)], [(6, 3)], [(4, 8, 7)], [(8, 7, 4)]
A, B, ABS = linear(5, 3), linear(3, 2, bias=False), module("Abs")
SCALE, SHIFT = (
    weighted("CMul", (1, 4, 1, 1), size=[1, 4, 1, 1]),
    weighted("CAdd", 7, size=[1, 1, 7]),
)
NORMS = batch_norm("SpatialBatchNormalization", 4, dataFormat=NHWC)

CASES = [
    Case(A, VECTOR, F.linear),
    Case(
        conv(
            "SpatialConvolution",
            (2, 3, 2, 3, 2),
            *(4, 6),
            nGroup=2,
            **pairs(kernel=(3, 2), stride=(2, 1), pad=(1, 0)),
        ),
        IMAGE,
        lambda x, w, b: F.conv2d(x, w.flatten(0, 1), b, (2, 1), (1, 0), groups=2),
    ),
    Case(
        conv(
            "SpatialShareConvolution",
            (1, 3, 2, 4, 5),
            *(4, 5),
            format=NHWC,
            **pairs(kernel=(3, 2), stride=(2, 1), pad=(-1, -1)),
        ),
        PIXELS,
        last(lambda x, w, b: F.conv2d(F.pad(x, (0, 1, 0, 1)), w[0].permute(3, 2, 0, 1), b, (2, 1))),
    ),
    Case(
        conv(
            "SpatialDilatedConvolution",
            (2, 4, 3, 2),
            *(4, 2),
            **pairs(k=(3, 2), d=(1, 2), pad=(0, 1), dilation=(2, 3)),
        ),
        IMAGE,
        lambda x, w, b: F.conv2d(x, w, b, (1, 2), (0, 1), (2, 3)),
    ),
    Case(
        weighted(
            "SpatialFullConvolution",
            *((2, 2, 3, 3, 2), 6),
            intParams=[4, 6, 2, 3, 3, 2, 0, 1, 2, 1, 2],  # widths come before heights
            noBias=False,
        ),
        IMAGE,
        lambda x, w, b: F.conv_transpose2d(x, w.flatten(0, 1), b, (2, 3), (1, 0), (1, 2), 2),
    ),
    Case(
        weighted(
            "TemporalConvolution",
            *((4, 6), 4),
            inputFrameSize=3,
            outputFrameSize=4,
            kernelW=2,
            strideW=2,
        ),
        SERIES,
        lambda x, w, b: F.linear(x.reshape(-1, 3, 6), w, b),
    ),
    plain("TemporalMaxPooling", last(lambda x: F.max_pool1d(x, 3)), SERIES, kW=3, dW=-1),
    *(
        plain(
            "SpatialMaxPooling",
            lambda x, k=k, pad=pad, ceil=ceil: F.max_pool2d(x, k, 2, pad, ceil_mode=ceil),
            IMAGE,
            ceil_mode=ceil,
            **pairs(k=k, d=(2, 2), pad=pad),
        )
        for k, pad, ceil in [
            ((3, 2), (1, 0), False),
            ((3, 3), (0, 0), True),
            ((3, 2), (1, 1), True),
        ]
    ),
    Case(mean_pool(1), IMAGE, lambda x: F.avg_pool2d(x, 3, 2, 1)),
    Case(mean_pool(1, ceil=True), IMAGE, lambda x: F.avg_pool2d(x, 3, 2, 1, True)),
    Case(mean_pool(1, True, False), IMAGE, lambda x: F.avg_pool2d(x, 3, 2, 1, True, False)),
    Case(mean_pool(0, divide=False), IMAGE, lambda x: 9 * F.avg_pool2d(x, 3, 2)),
    Case(mean_pool(-1), IMAGE, lambda x: F.avg_pool2d(F.pad(x, (1, 1, 0, 1)), 3, 2)),
    Case(mean_pool(0, globalPooling=True, format=NHWC), PIXELS, lambda x: x.mean((1, 2), True)),
    plain(
        "SpatialCrossMapLRN",
        lambda x: F.local_response_norm(x, 3, 0.5, 0.75, 2),
        IMAGE,
        **{"size": 3, "alpha": 0.5, "beta": 0.75, "k": 2.0},
    ),
    on(VECTOR, *batch_norm("BatchNormalization", 5)),
    on(IMAGE, *batch_norm("SpatialBatchNormalization", 4, affine=False)),
    Case(NORMS[0], PIXELS, last(NORMS[1])),
    *(on(SERIES, *recurrent(kind)) for kind in ("RnnCell", "LSTM", "GRU")),
    *(
        on(SERIES, *recurrent(kind, True, ("HardSigmoid", hard_sigmoid)))
        for kind in ("LSTM", "GRU")
    ),
    on(SERIES, *bidirectional()),
    Case(
        weighted("Euclidean", (5, 3), inputSize=5, outputSize=3),
        VECTOR,
        lambda x, w: torch.cdist(x, w.T),
    ),
    Case(
        weighted("Cosine", (3, 5), inputSize=5, outputSize=3),
        VECTOR,
        lambda x, w: F.normalize(x) @ F.normalize(w).T,
    ),
    Case(
        weighted("Bilinear", (2, 5, 3), 2, inputSize1=5, inputSize2=3, outputSize=2, biasRes=True),
        [(5,), (3,)],
        F.bilinear,
    ),
    plain("PairwiseDistance", lambda a, b: (a - b).norm(3, 1), VECTOR * 2, norm=3),
    plain("CosineDistance", F.cosine_similarity, VECTOR * 2),
    plain("DotProduct", lambda a, b: (a * b).sum(1), VECTOR * 2),
    plain("Normalize", lambda x: F.normalize(x, 3), IMAGE, p=3.0, eps=1e-14),
    plain("Normalize", lambda x: F.normalize(x, np.inf), p=float(np.finfo(float).max), eps=0.0),
    Case(
        module("Scale", cmul=SCALE, cadd=SHIFT),
        IMAGE,
        lambda x: x * t(SCALE.parameters[0]) + t(SHIFT.parameters[0]),
    ),
    Case(weighted("Mul", 1), SERIES, torch.mul),
    Case(weighted("Add", 5, inputSize=5), VECTOR, torch.add),
    Case(weighted("PReLU", 4, nOutputPlane=4), IMAGE, F.prelu),
    Case(weighted("PReLU", 1, nOutputPlane=0), SERIES, F.prelu),
    plain("ReLU", F.relu),
    plain("Tanh", torch.tanh),
    plain("Sigmoid", torch.sigmoid),
    plain("LeakyReLU", lambda x: F.leaky_relu(x, 0.3), negval=0.3),
    plain("ELU", lambda x: F.elu(x, 0.3), alpha=0.3),
    Case(
        chain(module("MulConstant", scalar=9.0), module("ReLU6")), VECTOR, lambda x: F.relu6(9 * x)
    ),
    plain("HardTanh", lambda x: x.clamp(-0.5, 1), minValue=-0.5, maxValue=1.0),
    plain("Clamp", lambda x: x.clamp(0, 1), minV=0, maxV=1),
    plain("AddConstant", lambda x: x + 2, constant_scalar=2.0),
    plain("Negative", torch.neg),
    plain("Dropout", lambda x: 0.75 * x, initP=0.25, scale=False),
    plain("Square", torch.square),
    plain("Power", lambda x: (1 + 2 * x) ** 3, power=3.0, scale=2.0, shift=1.0),
    Case(chain(ABS, module("Sqrt"), module("Log")), VECTOR, lambda x: x.abs().sqrt().log()),
    plain("Exp", torch.exp),
    plain("HardSigmoid", hard_sigmoid),
    plain("LogSigmoid", F.logsigmoid),
    plain("SoftPlus", lambda x: F.softplus(x, 2), beta=2.0),
    plain("SoftSign", F.softsign),
    plain("HardShrink", F.hardshrink, **{"lambda": 0.5}),
    plain("SoftShrink", F.softshrink, **{"lambda": 0.5}),
    plain("TanhShrink", F.tanhshrink),
    plain("Threshold", lambda x: F.threshold(x, 0.2, 7), th=0.2, v=7.0),
    Case(
        chain(module("Clamp", minV=0, maxV=1), module("Masking", maskValue=1.0)),
        [(20, 2)],
        lambda x: x.clamp(0, 1) * (x < 1).any(2, True),
    ),
    plain("SoftMax", lambda x: x.softmax(1), IMAGE),
    plain("com.intel.analytics.bigdl.dllib.nn.SoftMax", lambda x: x.softmax(3), IMAGE),
    plain("LogSoftMax", lambda x: x.log_softmax(1)),
    plain(
        "com.intel.analytics.zoo.keras.layers.internal.InternalSoftMax",
        lambda x: x.softmax(2),
        SERIES,
    ),
    Case(
        chain(swap := module("Transpose", size=1, permutation_0=[1, 3]), module("SoftMax"), swap),
        SERIES,
        lambda x: x.softmax(2),
    ),
    plain(
        "Transpose",
        lambda x: x.permute(0, 2, 3, 1),
        IMAGE,
        size=2,
        permutation_0=[2, 4],
        permutation_1=[2, 3],
    ),
    plain("Reshape", lambda x: x.reshape(-1, 2, 16, 7), IMAGE, size=[2, 16, 7], batchMode=2),
    plain("View", lambda x: x.flatten(1), IMAGE, sizes=[224]),
    plain("View", lambda x: x.flatten(0, 1), SERIES, sizes=[3]),
    plain("InferReshape", lambda x: x.flatten(2), IMAGE, size=[0, 0, -1], batchMode=False),
    plain("InferReshape", lambda x: x.reshape(-1, 9, 2), SERIES, size=[-1, 2], batchMode=True),
    plain("Select", lambda x: x[:, :, 1], SERIES, dimension=3, index=2),
    plain("Select", lambda x: x[:, -1], SERIES, dimension=2, index=-1),
    plain("Narrow", lambda x: x[:, 1:4], dimension=2, offset=2, length=3),
    plain("Narrow", lambda x: x[:, 2:-1], dimension=-1, offset=3, length=-2),
    plain("Squeeze", lambda x: x[..., 0], [(1, 3, 1)], dims=[3], batchMode=True),
    plain("Squeeze", lambda x: x[:, 0, :, 0], [(1, 3, 1)], dims=None, batchMode=False),
    plain("Unsqueeze", lambda x: x[:, None], SERIES, pos=1, numInputDims=2),
    plain("Sum", lambda x: x.sum(1), SERIES, dimension=1, nInputDims=2, sizeAverage=False),
    plain("Mean", lambda x: x.mean(2, True), IMAGE, dimension=3, nInputDims=-1, squeeze=False),
    plain("Mean", lambda x: x.mean(2), SERIES, dimension=-2, nInputDims=2),
    Case(
        chain(module("SplitTable", dimension=2, keepDim=True), module("SelectTable", index=3)),
        SERIES,
        lambda x: x[:, 2:3],
    ),
    plain("Max", lambda x: x.amax(2), SERIES, dim=2, numInputDims=2),
    plain(
        "Padding",
        lambda x: F.pad(x, (2, 0), value=3),
        dim=1,
        pad=-2,
        nInputDim=1,
        value=3.0,
        nIndex=1,
    ),
    plain(
        "SpatialZeroPadding",
        lambda x: F.pad(x, (1, 2, 3, 0)),
        IMAGE,
        padLeft=1,
        padRight=2,
        padTop=3,
        padBottom=0,
    ),
    plain("CAddTable", lambda a, b, c: a + b + c, SERIES * 3),
    plain("Replicate", lambda x: x[:, None].expand(-1, 4, -1), nFeatures=4, dim=1, nDim=1),
    plain("UpSampling1D", lambda x: x.repeat_interleave(2, 1), SERIES, length=2),
    plain("UpSampling2D", lambda x: F.interpolate(x, scale_factor=(2, 3)), IMAGE, size=[2, 3]),
    plain(
        "Cropping2D",
        lambda x: x[:, 1:, 2:-3],
        PIXELS,
        heightCrop=[1, 0],
        widthCrop=[2, 3],
        dataFormat=NHWC,
    ),
    Case(
        chain(module("DotProduct"), module("Reshape", size=[1], batchMode=2)),
        VECTOR * 2,
        lambda a, b: (a * b).sum(1, True),
    ),
    plain("CMulTable", torch.mul, VECTOR * 2),
    plain("CSubTable", torch.sub, VECTOR * 2),
    plain("CDivTable", torch.div, VECTOR * 2),
    plain("CMaxTable", torch.maximum, VECTOR * 2),
    plain("CMinTable", torch.minimum, VECTOR * 2),
    plain("CAveTable", lambda a, b: (a + b) / 2, VECTOR * 2),
    plain("JoinTable", lambda *x: torch.cat(x, 1), [(2,), (3,)], dimension=1, nInputDims=1),
    Case(
        module("Concat", ABS, module("Contiguous"), dimension=2),
        IMAGE,
        lambda x: torch.cat([x.abs(), x], 1),
    ),
    Case(module("TimeDistributed", layer=B), SERIES, lambda x: applied(B, x)),
    Case(
        module("TimeDistributed", layer=module("Reshape", size=[2, 14], batchMode=0)),
        [(3, 4, 7)],
        lambda x: x.reshape(-1, 3, 2, 14),
    ),
    Case(
        chain(module("MapTable", module=A), module("CSubTable")),
        VECTOR * 2,
        lambda a, b: applied(A, a) - applied(A, b),
    ),
    Case(
        chain(
            module("SplitTable", dimension=1, nInputDims=2),
            module(
                "ConcatTable",
                module("NarrowTable", offset=2, length=2),
                module("SelectTable", index=-1),
            ),
            module("FlattenTable"),
            module("JoinTable", dimension=2, nInputDims=0),
        ),
        SERIES,
        lambda x: x[:, [1, 2, 4]].flatten(1),
    ),
    Case(
        graph(
            ["b", "a"],
            ["end"],
            module("Input", name="a"),
            module("BifurcateSplitTable", name="b", dimension=2),
            module("CSubTable", name="end", sources=["a", "b"]),
            end_edges={"a": -1, "b": 2},
        ),
        [(5,), (3,)],
        lambda b, a: a - b[:, 2:],
    ),
    Case(
        keras("Dense", chain(A, keras("Activation", ABS, "bigdl.dllib.nn.internal")), layer=B),
        VECTOR,
        lambda x: applied(A, x).abs(),
    ),
]


@pytest.fixture(autouse=True)
def on_numpy():
    with nk.settings(engine="numpy"):
        yield


@pytest.mark.filterwarnings("ignore:Training will differ")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.module.kind.rpartition(".")[2])
def test_a_module_gives_its_formula_also_from_a_netkiln_file(case, rng, tmp_path):
    inputs = [nk.Input(**dict(zip("PQRS", shape))) for shape in case.shapes]
    model = nk.load(write(case.module, tmp_path / "x.model"), inputs=inputs)
    xs = [rng.normal(size=(3, *shape)) for shape in case.shapes]
    expected = case.torch(*map(t, [*xs, *case.module.parameters]))
    nk.save(model, tmp_path / "x.nk")
    for each in (model, nk.load(tmp_path / "x.nk")):
        assert_close(each.predict(xs if len(xs) > 1 else xs[0]), expected)


def test_a_lookup_table_counts_from_one_and_limits_its_rows(tmp_path):
    settings = {"maxNorm": 0.8, "normType": 2.0, "maskZero": True, "paddingValue": 3.0}
    m = weighted("LookupTable", (6, 4), nIndex=6, nOutput=4, **settings)
    model, ids = nk.load(write(m, tmp_path / "x.model")), np.array([[1, 6, 3, 2, 4, 5]])
    expected = F.embedding(t(ids - 1), t(m.parameters[0]), max_norm=0.8) * t(ids != 3)[..., None]
    assert_close(model.predict(ids), expected)
    with pytest.raises(nk.DataError, match="LookupTable"):
        model.predict([[0]])


def trained(root, x, tmp_path):
    """The model after a step toward larger outputs, and the weights that it had before."""
    nk.save(nk.load(write(root, tmp_path / "x.model")), tmp_path / "x.nk")
    model = nk.load(tmp_path / "x.nk")
    before = {name: array.copy() for name, array in model.weights.items()}
    nk.Trainer(model, loss="mse", optimizer=nk.optim.sgd(1.0)).step(x, model.predict(x) + 9)
    return model, before


@pytest.mark.parametrize("mask", [False, True])
def test_training_leaves_the_padding_row_alone_and_keeps_rows_short(mask, tmp_path):
    settings = {"maxNorm": 0.8, "normType": 2.0, "maskZero": mask, "paddingValue": 3.0}
    m, ids = weighted("LookupTable", (3, 4), name="m", nIndex=3, nOutput=4, **settings), [[1, 2, 3]]
    model, before = trained(m, np.array(ids), tmp_path)
    moved = before["m.table"][:2] + 2 * 9 / 12
    short = 0.8 * moved / np.linalg.norm(moved, axis=1, keepdims=True)
    np.testing.assert_allclose(model.predict(ids)[0], [*short, before["m.table"][2]], rtol=1e-6)


def penalties(root, x, tmp_path):
    """What a step without an error takes off each weight, and the weights."""
    nk.save(nk.load(write(root, tmp_path / "x.model")), tmp_path / "x.nk")
    model = nk.load(tmp_path / "x.nk")
    before = {name: array.copy() for name, array in model.weights.items()}
    nk.Trainer(model, loss="mse", optimizer=nk.optim.sgd(1.0)).step(x, model.predict(x))
    return {name: x - model.weights[name] for name, x in before.items()}, before


@pytest.mark.parametrize("uses", [1, 2])
def test_each_use_of_a_regularizer_adds_to_the_gradient(uses, rng, tmp_path):
    m = linear(3, 3, name="m", wRegularizer=("regularizer", 0.1, 0.2), bRegularizer=None)
    found, before = penalties(chain(*[m] * uses), rng.normal(size=(4, 3)), tmp_path)
    assert list(found) == ["m.kernel", "m.bias"]
    kernel = before["m.kernel"]
    assert_close(found["m.kernel"], uses * (0.1 * np.sign(kernel) + 0.2 * kernel))
    assert not found["m.bias"].any()


def test_a_regularizer_reaches_the_rows_of_a_large_table_that_were_not_read(tmp_path):
    settings = {"maxNorm": float("inf"), "wRegularizer": ("regularizer", 0.0, 0.5)}
    m = weighted("LookupTable", (5000, 16), name="m", nIndex=5000, nOutput=16, **settings)
    found, before = penalties(m, np.array([[1, 2]]), tmp_path)
    assert_close(found["m.table"], 0.5 * before["m.table"])


@pytest.mark.filterwarnings("ignore:Training will differ")
def test_each_gate_of_a_cell_has_the_regularizer_of_its_linear(rng, tmp_path):
    m = recurrent("LSTM", dropout=True)[0]
    m.name = "m"
    for part in m.attributes["topology"].attributes["cell"].children:
        if part.kind == "Linear":
            key = "wRegularizer" if part.name[0] == "h" else "bRegularizer"
            part.attributes[key] = "regularizer", 0.0, int(part.name[-1]) / 10
    found, before = penalties(m, rng.normal(size=(2, 5, 3)), tmp_path)
    for name in ("m.recurrent", "m.bias"):
        assert_close(found[name], np.repeat([0, 0.2, 0.1, 0.3], 4) * before[name])
    assert not found["m.kernel"].any()


def test_a_layer_that_is_not_trainable_is_frozen(rng, tmp_path):
    root = chain(keras("Dense", A, name="fixed", trainable=False), keras("Dense", B, name="free"))
    model, before = trained(root, rng.normal(size=(4, 5)), tmp_path)
    assert [k for k, x in model.weights.items() if (x != before[k]).any()] == ["free.kernel"]


def test_a_batch_norm_without_affine_has_only_statistics_of_its_own(rng, tmp_path):
    """They are empty in the file until its first batch."""
    empty = {"runningMean": b"", "runningVar": b""}
    a, b = (batch_norm("BatchNormalization", 3, False, name=x, **empty)[0] for x in "ab")
    x = rng.normal(size=(4, 5))
    model, before = trained(chain(A, a, b), x, tmp_path)
    assert list(before)[2:] == ["a.mean", "a.variance", "b.mean", "b.variance"]
    hidden = applied(A, t(x))
    assert_close(model.weights["a.mean"], 0.1 * hidden.mean(0))
    assert_close(model.weights["a.variance"], 0.9 + 0.1 * hidden.var(0))


def test_every_kind_has_a_case():
    def kinds(m):
        parts = (x for x in (*m.children, *m.attributes.values()) if isinstance(x, Module))
        return {m.kind.rpartition(".")[2]}.union(*map(kinds, parts))

    tested = set().union(*(kinds(case.module) for case in CASES), {"LookupTable", WRAPPER})
    assert set(RULES.values()) == {RULES[kind] for kind in tested & RULES.keys()}
