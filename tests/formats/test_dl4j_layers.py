"""What no recorded file covers, against NumPy and PyTorch on DL4J's own layout of parameters."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dl4j_files import Writer, array, chain, graph, layer, of

import netkiln as nk

T = torch.tensor


@pytest.fixture
def file(tmp_path):
    with nk.settings(engine="numpy"):
        yield Writer(tmp_path)


def close(found, expected):
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(file, inputs, units, peephole=False):
    """A function on (N, C, T)."""
    w = file.draw(inputs, 4 * units, order="F")
    r, b = file.draw(units, 4 * units + 3 * peephole, order="F"), file.draw(4 * units)
    peep_f, peep_o, peep_i = r[:, 4 * units :].T if peephole else (0, 0, 0)

    def run(x):
        h = c = np.zeros((len(x), units))
        steps = []
        for step in np.moveaxis(x, 2, 0):
            g, f, o, i = np.split(step @ w + h @ r[:, : 4 * units] + b, 4, 1)
            c = sigmoid(f + c * peep_f) * c + sigmoid(i + c * peep_i) * np.tanh(g)
            steps.append(h := sigmoid(o + c * peep_o) * np.tanh(c))
        return np.stack(steps, 2)

    return run


def backwards(run, x):
    return run(x[..., ::-1])[..., ::-1]


ACTIVATIONS = {
    "Cube": ({}, lambda x: x**3),
    "ELU": ({"alpha": 0.5}, lambda x: F.elu(x, 0.5)),
    "GELU": ({}, lambda x: x * (1.702 * x).sigmoid()),
    "HardSigmoid": ({}, lambda x: F.hardsigmoid(1.2 * x)),
    "HardTanH": ({}, F.hardtanh),
    "LReLU": ({"alpha": 0.3}, lambda x: F.leaky_relu(x, 0.3)),
    "Mish": ({}, F.mish),
    "RectifiedTanh": ({}, lambda x: x.tanh().relu()),
    "ReLU": ({"max": 2, "negativeSlope": 0.1}, lambda x: F.leaky_relu(x, 0.1).clamp(max=2)),
    "ReLU6": ({}, F.relu6),
    "RReLU": ({}, F.rrelu),
    "SELU": ({}, F.selu),
    "SoftPlus": ({}, F.softplus),
    "SoftSign": ({}, F.softsign),
    "Swish": ({}, F.silu),
    "ThresholdedReLU": ({"theta": 1.5}, lambda x: F.threshold(x, 1.5, 0)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(file, name):
    (fields, expected), x = ACTIVATIONS[name], np.linspace(-7, 7, 30).reshape(3, 10)
    model = file.load(chain(layer("ActivationLayer", activation=of(f"Activation{name}", **fields))))
    close(model.predict(x), expected(T(x)))


def test_peepholes_and_their_bidirectional_sum(file, rng):
    first, ahead, behind = lstm(file, 3, 4, True), lstm(file, 4, 2, True), lstm(file, 4, 2, True)
    layers = layer("GravesLSTM", 3, 4, "TanH"), layer("GravesBidirectionalLSTM", 4, 2, "TanH")
    x = rng.normal(size=(2, 3, 5))
    close(file.load(chain(*layers)).predict(x), ahead(first(x)) + backwards(behind, first(x)))


def test_wrappers_on_padded_sequences_in_either_order(file, rng):
    ahead, behind = lstm(file, 3, 2), lstm(file, 3, 2)
    cell = layer("LSTM", 3, 2, "TanH", rnnDataFormat="NWC")
    inner = of("LastTimeStep", underlying=of("MaskZeroLayer", underlying=cell, maskingValue=9))
    model = file.load(chain(of("Bidirectional", fwd=inner, bwd=inner, mode="MUL")))
    x = rng.normal(size=(2, 3, 5))
    x[1, :, 3:] = 9
    expected = [ahead(s)[0, :, -1] * backwards(behind, s)[0, :, 0] for s in (x[:1], x[1:, :, :3])]
    close(model.predict(x.transpose(0, 2, 1)), expected)


def test_dense_layers_between_recurrent_ones_keep_masks_and_streams(file, rng):
    (w, b), run, (v, c) = file.affine(3, 4), lstm(file, 4, 2), file.affine(2, 3)
    layers = layer("DenseLayer", 3, 4), layer("LSTM", 4, 2, "TanH"), layer("RnnOutputLayer", 2, 3)
    steps = {"0": of("RnnToFeedForwardPreProcessor"), "1": of("FeedForwardToRnnPreProcessor")}
    model = file.load(chain(*layers, preprocessors=steps))
    x = rng.normal(size=(2, 3, 5))
    expected = np.einsum("nct,cd->ndt", run(np.einsum("nct,cd->ndt", x, w) + b[:, None]), v)
    expected += c[:, None]
    close(model.predict(x), expected)
    close(model.predict([x[0], x[1, :, :2]])[1], expected[1, :, :2])
    close(nk.Stream(model).step(x[..., 0]), expected[..., 0])


def test_folded_rows_come_out_with_the_example_running_fastest(file, rng):
    w, b = file.affine(3, 2)
    steps = {"0": of("RnnToFeedForwardPreProcessor")}
    x = rng.normal(size=(4, 3, 5))
    found = file.load(chain(layer("OutputLayer", 3, 2), preprocessors=steps)).predict(x)
    close(found, x.transpose(2, 0, 1).reshape(20, 3) @ w + b)


def test_a_video_goes_frame_by_frame(file, rng):
    b, w, run = file.draw(2), file.draw(2, 1, 2, 2), lstm(file, 12, 2)
    steps = {
        "0": of("RnnToCnnPreProcessor", inputHeight=3, inputWidth=4, numChannels=1),
        "1": of("CnnToRnnPreProcessor", inputHeight=2, inputWidth=3, numChannels=2),
    }
    conv = layer("ConvolutionLayer", 1, 2, kernelSize=[2, 2], stride=[1, 1])
    model = file.load(chain(conv, layer("LSTM", 12, 2, "TanH"), preprocessors=steps))
    x = rng.normal(size=(2, 12, 5))
    frames = [F.conv2d(T(x[..., t]).reshape(2, 1, 3, 4), T(w), T(b)).flatten(1) for t in range(5)]
    close(model.predict(x), run(np.stack(frames, 2)))


def test_time_distributed_and_repeat(file, rng):
    w, b = file.affine(3, 2)
    each = of("TimeDistributed", underlying=layer("DenseLayer", 3, 2))
    x = rng.normal(size=(4, 3))
    found = file.load(chain(of("RepeatVector", n=5), each)).predict(x)
    close(found, np.repeat((x @ w + b)[..., None], 5, 2))


@pytest.mark.parametrize("order", ["NCW", "NWC"])
def test_embedding_of_sequences(file, order):
    table, ids = file.draw(7, 3, order="F"), np.array([[0, 6, 2, 2], [1, 5, 4, 3]])
    model = file.load(chain(layer("EmbeddingSequenceLayer", 7, 3, outputFormat=order)))
    close(model.predict(ids), table[ids] if order == "NWC" else table[ids].transpose(0, 2, 1))


def test_embedding_with_bias_and_activation(file):
    (table, b), ids = file.affine(7, 3), np.array([[6.0], [0.0]])
    found = file.load(chain(layer("EmbeddingLayer", 7, 3, "TanH", hasBias=True))).predict(ids)
    close(found, np.tanh(table[[6, 0]] + b))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_image_layers_in_either_order(file, rng, order):
    window = {"kernelSize": [3, 2], "stride": [2, 1], "cnn2dDataFormat": order}
    b, w = file.draw(4), file.draw(3, 4, 3, 2)
    c, depth, point = file.draw(5), file.draw(2, 4, 3, 2), file.draw(5, 8, 1, 1)
    gamma, beta, mean, log_std = (file.draw(5) for _ in range(4))
    layers = (
        layer("Deconvolution2D", 3, 4, padding=[1, 0], **window),
        layer("SeparableConvolution2D", 4, 5, depthMultiplier=2, **window),
        layer("BatchNormalization", 5, 5, "Sigmoid", useLogStd=True, eps=0.1, cnn2DFormat=order),
        of("LocalResponseNormalization", n=3, k=2, alpha=0.1, beta=0.75, dataFormat=order),
        of("ZeroPaddingLayer", padding=[1, 0, 2, 3], dataFormat=order),
        of("SubsamplingLayer", poolingType="AVG", padding=[1, 1], **window),
        of("SubsamplingLayer", poolingType="PNORM", pnorm=2, **window),
    )
    x = rng.normal(size=(2, 3, 7, 4))
    y = F.conv_transpose2d(T(x), T(w), T(b), (2, 1), (1, 0))
    y = F.conv2d(y, T(depth).transpose(0, 1).reshape(8, 1, 3, 2), stride=(2, 1), groups=4)
    y = F.conv2d(y, T(point), T(c))
    y = F.batch_norm(y, T(mean), T(10**log_std) ** 2, T(gamma), T(beta), eps=0.1)
    y = F.pad(F.local_response_norm(y, 3, 0.3, 0.75, 2), (2, 3, 1, 0))
    y = F.lp_pool2d(F.avg_pool2d(y, (3, 2), (2, 1), 1), 2, (3, 2), (2, 1)).numpy()
    axes = (0, 1, 2, 3) if order == "NCHW" else (0, 2, 3, 1)
    close(file.load(chain(*layers)).predict(x.transpose(axes)), y.transpose(axes))


def test_volumes(file, rng):
    b, w = file.draw(2), file.draw(2, 3, 2, 2, 3)
    layers = (
        layer("Deconvolution3D", 3, 2, kernelSize=[2, 3, 2], stride=[1, 2, 1]),
        of("Cropping3D", cropping=[1, 0, 0, 2, 0, 0]),
        of("GlobalPoolingLayer", poolingType="SUM", collapseDimensions=False),
    )
    x = rng.normal(size=(2, 3, 2, 3, 4))
    y = F.conv_transpose3d(T(x), T(w).permute(4, 3, 0, 1, 2), T(b), (1, 2, 1))
    close(file.load(chain(*layers)).predict(x), y[:, :, 1:, :-2].sum((2, 3, 4), keepdim=True))


def test_layers_on_features(file, rng):
    (w, b), gain, (v, c), _ = file.affine(3, 4), file.draw(4), file.affine(4, 2), file.draw(4)
    factor, offset, slope, mean, variance = (file.draw(2, low=0) for _ in range(5))
    layers = (
        layer("DenseLayer", 3, 4, hasLayerNorm=True),
        of("FrozenLayer", layer=layer("AutoEncoder", 4, 2, "TanH", layerName="encoder")),
        layer("ElementWiseMultiplicationLayer", 2, 2),
        layer("PReLULayer", inputShape=[2]),
        layer("BatchNormalization", 2, 2, lockGammaBeta=True, gamma=1, beta=0),
    )
    model, x = file.load(chain(*layers)), rng.normal(size=(5, 3))
    y = (F.layer_norm(T(x @ w), [4], T(gain), T(b), 0) @ T(v) + T(c)).tanh() * T(factor) + T(offset)
    close(model.predict(x), F.batch_norm(F.prelu(y, T(slope)), T(mean), T(variance)))
    frozen = [name for name, weight in model.variables.items() if weight.frozen]
    assert frozen == ["encoder.kernel", "encoder.bias"]


def test_slopes_are_shared_and_stored_by_column(file, rng):
    slope, x = file.draw(2, 1, 4, order="F"), rng.normal(size=(2, 2, 3, 4))
    model = file.load(chain(layer("PReLULayer", inputShape=[2, 1, 4], sharedAxes=[2])))
    close(model.predict(x), np.where(x > 0, x, slope * x))


def vertex(kind, **fields):
    return of(f"{kind}Vertex", **fields)


def preprocessed(*parts):
    composed = of("ComposableInputPreProcessor", inputPreProcessors=parts)
    return vertex("Preprocessor", preProcessor=composed)


SIZES = {"inputHeight": 2, "inputWidth": 4, "numChannels": 3}
FLAT, SERIES, IMAGE = (5, 24), (5, 3, 4), (5, 3, 2, 4)
VERTICES = [
    (vertex("Subset", **{"from": 1, "to": 2}), [SERIES], lambda x: x[:, 1:3]),
    (vertex("Scale", scaleFactor=3), [FLAT], lambda x: 3 * x),
    (vertex("Shift", shiftFactor=3), [FLAT], lambda x: 3 + x),
    (vertex("Merge", mergeAxis=2), [SERIES] * 2, lambda *x: np.concatenate(x, 2)),
    (vertex("ElementWise", op="Subtract"), [FLAT] * 2, np.subtract),
    (vertex("ElementWise", op="Average"), [FLAT] * 3, lambda *x: np.mean(x, 0)),
    (vertex("ElementWise", op="Product"), [(5, 3, 1, 1), IMAGE], np.multiply),
    (vertex("Stack"), [SERIES] * 2, lambda *x: np.concatenate(x)),
    (vertex("Unstack", stackSize=5, **{"from": 3}), [FLAT], lambda x: x[3:4]),
    (vertex("L2"), [IMAGE] * 2, lambda a, b: np.linalg.norm((a - b).reshape(5, 1, -1), axis=2)),
    (vertex("L2Normalize"), [IMAGE], lambda x: F.normalize(T(x), dim=(1, 2, 3))),
    (vertex("PoolHelper"), [IMAGE], lambda x: x[..., 1:, 1:]),
    (vertex("Reshape", newShape=[-1, 6, 4]), [IMAGE], lambda x: x.reshape(5, 6, 4)),
    (
        vertex("Reshape", newShape=[5, 2, 6], reshapeOrder="f"),
        [SERIES],
        lambda x: x.reshape(5, 2, 6, order="F"),
    ),
    (vertex("LastTimeStep"), [SERIES], lambda x: x[..., -1]),
    (vertex("ReverseTimeSeries"), [SERIES], lambda x: x[..., ::-1]),
    (preprocessed(of("FeedForwardToRnnPreProcessor")), [FLAT], lambda x: x[..., None]),
    (
        preprocessed(
            of("FeedForwardToCnnPreProcessor", **SIZES),
            of("TensorFlowCnnToFeedForwardPreProcessor", **SIZES),
        ),
        [FLAT],
        lambda x: x.reshape(IMAGE).transpose(0, 2, 3, 1).reshape(FLAT),
    ),
    (
        preprocessed(of("FeedForwardToCnn3DPreProcessor", inputDepth=1, ncdhw=False, **SIZES)),
        [FLAT],
        lambda x: x.reshape(5, 1, 2, 4, 3),
    ),
    (
        preprocessed({"zeroMeanAndUnitVariance": {}}),
        [FLAT],
        lambda x: (x - x.mean(0)) / (x.std(0, ddof=1) + 1e-5),
    ),
    (preprocessed(of("ZeroMeanPrePreProcessor")), [FLAT], lambda x: x - x.mean(0)),
    (preprocessed(of("UnitVarianceProcessor")), [FLAT], lambda x: x / (x.std(0, ddof=1) + 1e-5)),
    (
        preprocessed(
            of("ReshapePreprocessor", targetShape=[6, 4]),
            of("PermutePreprocessor", permutationIndices=[2, 1]),
            of("KerasFlattenRnnPreprocessor", depth=4, tsLength=6),
        ),
        [FLAT],
        lambda x: x.reshape(5, 6, 4).transpose(0, 2, 1).reshape(FLAT),
    ),
]


@pytest.mark.parametrize(("part", "shapes", "expected"), VERTICES)
def test_vertices_and_preprocessors(file, rng, part, shapes, expected):
    names = "abc"[: len(shapes)]
    axes = {2: "C", 3: "CT", 4: "CHW"}
    inputs = {k: nk.Input(**dict(zip(axes[len(x)], x[1:]))) for k, x in zip(names, shapes)}
    path = file.write(graph(" ".join(names), "y", y=(part, *names)))
    xs = [rng.normal(size=shape) for shape in shapes]
    close(nk.load(path, inputs=inputs).predict(dict(zip(names, xs))), expected(*xs))


def test_sampling_draws_by_the_input(file):
    model = file.load(graph("x", "y", y=(preprocessed({"binomialSampling": {}}), "x")))
    found = model.predict(np.tile([0, 0.25, 1], (200, 1)))
    assert set(found.flat) == {0, 1}
    np.testing.assert_allclose(found.mean(0), [0, 0.25, 1], atol=0.1)


def test_an_encoder_and_a_decoder_with_lengths_of_their_own(file, rng):
    encode, decode = lstm(file, 3, 2), lstm(file, 6, 3)
    configuration = graph(
        "source target",
        "decoder thought",
        decoder=(layer("LSTM", 6, 3, "TanH"), "merge"),
        merge=(vertex("Merge"), "target", "repeat"),
        repeat=(vertex("DuplicateToTimeSeries", inputName="target"), "thought"),
        thought=(vertex("LastTimeStep", maskArrayInputName="source"), "encoder"),
        encoder=(layer("LSTM", 3, 2, "TanH"), "source"),
    )
    source, target = rng.normal(size=(2, 3, 5)), rng.normal(size=(2, 4, 7))
    found = file.load(configuration).predict({"source": source, "target": target})
    thought = encode(source)[..., -1:]
    close(found["thought"], thought[..., 0])
    close(found["decoder"], decode(np.concatenate([target, thought.repeat(7, 2)], 1)))


def test_consumers_are_visited_as_a_java_hash_set_holds_them(file, rng):
    """Vertex 16 falls into bucket 0, so its parameters come before those of vertex 1."""
    late, early = file.affine(2, 2), file.affine(2, 2)
    idle = {f"v{i}": (vertex("Scale", scaleFactor=1), f"v{i - 1}") for i in range(2, 16)}
    dense = layer("DenseLayer", 2, 2)
    model = file.load(graph("x", "v15 v16", v1=(dense, "x"), **idle, v16=(dense, "x")))
    close(model.weights["v1.kernel"], early[0])
    close(model.weights["v16.kernel"], late[0])


def test_a_cut_at_the_output_layer_gives_logits(file, rng):
    (w, b), x = file.affine(3, 4), rng.normal(size=(2, 3))
    model = file.load(chain(layer("OutputLayer", 3, 4, "Softmax", lossFn=of("LossMCXENT"))))
    close(model.predict(x), T(x @ w + b).softmax(1))
    close(model.cut("layer0").predict(x), x @ w + b)


def test_a_volume_goes_by_its_own_format(file, rng):
    b, w, x = file.draw(2), file.draw(2, 3, 2, 1, 2), rng.normal(size=(2, 3, 4, 2, 5))
    formats = {"dataFormat": "NDHWC", "cnn2dDataFormat": "NCHW"}
    conv = layer("Convolution3D", 3, 2, kernelSize=[2, 1, 2], stride=[1, 1, 1], **formats)
    found = file.load(chain(conv)).predict(np.moveaxis(x, 1, -1))
    close(found, F.conv3d(T(x), T(w), T(b)).movedim(1, -1))


def test_a_cut_at_an_autoencoder_gives_its_code(file, rng):
    (w, b), _, x = file.affine(3, 4), file.draw(3), rng.normal(size=(2, 3))
    model = file.load(chain(layer("AutoEncoder", 3, 4, "Sigmoid", lossFunction="MSE")))
    close(model.cut("layer0").predict(x), sigmoid(x @ w + b))


def test_early_releases_store_kernels_and_variances_otherwise(file, rng):
    b, w = file.draw(6), file.draw(2, 3, 2, 2)
    gamma, beta, mean, variance_and_eps = (file.draw(6, low=0.1) for _ in range(4))
    layers = (
        of("DepthwiseConvolution2D", nin=3, depthMultiplier=2, kernelSize=[2, 2], stride=[1, 1]),
        {"batchNormalization": {"nin": 6, "nout": 6, "eps": 0.1}},
    )
    x = rng.normal(size=(2, 3, 4, 5))
    y = F.conv2d(T(x), T(w).transpose(0, 1).reshape(6, 1, 2, 2), T(b), groups=3).movedim(1, -1)
    y = (y.numpy() - mean) / np.sqrt(variance_and_eps) * gamma + beta
    close(file.load(chain(*layers)).predict(x), np.moveaxis(y, -1, 1))


def batch_norm(release, **fields):
    """Each release's file differs from the others in keys that have nothing to do with it."""
    norm = of("BatchNormalization", nin=3, nout=3, eps=1e-3, decay=0.8, **fields)
    if release == "beta4":
        norm["regularization"] = []
    configuration = chain(norm, **{"legacyBatchScaledL2": False} if release == "beta3" else {})
    if release == "beta":
        configuration["confs"][0]["l1ByParam"] = {}
    return configuration


@pytest.mark.parametrize("dtype", ["FLOAT", "DOUBLE"])
@pytest.mark.parametrize("release", ["beta", "beta2", "beta3", "beta4"])
def test_batch_norm_adds_eps_in_prediction_from_beta2_on(file, release, dtype):
    variance = np.array([1e-3, 1e-9, 4])
    stored = array([np.ones(3), np.zeros(3), np.zeros(3), variance], dtype)
    found = file.load(batch_norm(release), coefficients=stored).predict(np.ones((1, 3)))
    close(found[0], (variance + 1e-3 * (release != "beta")) ** -0.5)


@pytest.mark.parametrize("start", [(0, 1), (0.5, 2e-3)])
@pytest.mark.parametrize("minibatch", [True, False])
@pytest.mark.parametrize("release", ["beta", "beta2", "beta3", "beta4"])
def test_batch_norm_moves_its_stored_statistics_as_its_release_did(
    file, rng, release, minibatch, start
):
    (mean, variance), held = start, 1e-3 * (release == "beta")
    stored = array(np.repeat([1, 0, mean, variance], 3))
    model = file.load(batch_norm(release, minibatch=minibatch), coefficients=stored)
    trainer = nk.Trainer(model, loss="mse", optimizer=nk.optim.sgd(1e-30))
    decay = 0.8 if minibatch or release in ("beta3", "beta4") else 0
    for x in rng.normal(0, 0.05, (2, 4, 3)):
        loss = np.mean((x - x.mean(0)) ** 2 / (x.var(0) + 1e-3))
        assert trainer.step(x, np.zeros_like(x)) == pytest.approx(loss)
        mean = decay * mean + (1 - decay) * x.mean(0)
        variance = decay * variance + (1 - decay) * (x.var(0) + held)
        close(model.predict(x), (x - mean) / np.sqrt(variance + 1e-3 - held))


def test_a_locked_gamma_and_beta_are_constants(file, rng):
    mean, variance, x = file.draw(3), file.draw(3, low=0), rng.normal(size=(2, 3))
    model = file.load(batch_norm("beta4", lockGammaBeta=True, gamma=2.0, beta=3.0))
    close(model.predict(x), 2 * (x - mean) / np.sqrt(variance + 1e-3) + 3)
    assert not any(isinstance(x, nk.Weight) for x in model.variables.values())


def in_training(model, x):
    return nk.compile(x="N C T")(lambda x: model(x, training=True))(x)


SELU = {"alpha": 1.6732632423543772, "lambda": 1.0507009873554804}


@pytest.mark.parametrize(
    ("kind", "fields", "variance"),
    [
        ("AlphaDropout", {"p": 0.7, **SELU}, 1),
        ("GaussianDropout", {"rate": 0.2}, 1.25),
        ("GaussianNoise", {"stddev": 0.5}, 1.25),
        ("SpatialDropout", {"p": 0.8}, 1.25),
    ],
)
def test_kinds_of_dropout_act_in_training_alone(file, rng, kind, fields, variance):
    path = file.write(chain(layer("DropoutLayer", idropout=of(kind, **fields))))
    model = nk.load(path, inputs="N C=100 T")
    x = rng.normal(size=(200, 100, 3)).astype("float32")
    y = in_training(model, x)
    close(model.predict(x), x)
    assert (y.mean(), y.var()) == pytest.approx((0, variance), abs=0.03)
    assert np.mean((y - x) ** 2) > 0.2
    if kind == "SpatialDropout":
        assert ((y == 0).any(2) == (y == 0).all(2)).all()


def test_rrelu_draws_its_slopes_in_training(file):
    activation = layer("ActivationLayer", activation=of("ActivationRReLU", l=0.2, u=0.4))
    model = nk.load(file.write(chain(activation)), inputs="N C=10 T")
    slopes = -in_training(model, -np.ones((100, 10, 5), "float32"))
    np.testing.assert_allclose(np.quantile(slopes, [0, 0.25, 1]), [0.2, 0.25, 0.4], atol=0.01)


def test_statistics_of_the_minibatch_span_all_rows(file):
    model = file.load(graph("x", "y", y=(preprocessed(of("ZeroMeanPrePreProcessor")), "x")))
    x = np.arange(600.0)[:, None]
    close(model.predict(x), x - x.mean())
