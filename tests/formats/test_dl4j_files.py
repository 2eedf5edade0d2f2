"""Normalizers, classes of one's own, and the files that are refused."""

import contextlib
import struct
import zipfile

import numpy as np
import pytest
from dl4j_files import Writer, array, chain, graph, layer, normalizer, of, string

import netkiln as nk
from netkiln.interop.dl4j import archive, configs

DENSE = chain(layer("OutputLayer", 2, 2, lossFn=of("LossL2"), iupdater=of("NoOp")))
X = np.array([[1.0, 20.0], [3.0, 50.0]])


@pytest.fixture
def file(tmp_path):
    with nk.settings(engine="numpy"):
        yield Writer(tmp_path)


@pytest.mark.parametrize(
    ("stored", "scaled"),
    [
        (normalizer("STANDARDIZE", "?", 0, arrays=[[1, 2], [4, 8]]), (X - [1, 2]) / [4, 8]),
        (
            normalizer("MULTI_MIN_MAX", "?iidd", 0, 1, -1, -1, 1, arrays=[[1, 10], [5, 50]]),
            (X - [1, 10]) / [4, 40] * 2 - 1,
        ),
        (normalizer("IMAGE_MIN_MAX", "ddd", 1, 3, 255), X / 255 * 2 + 1),
    ],
    ids=["standardize", "min-max", "image"],
)
def test_the_normalizer_becomes_the_first_layer(file, stored, scaled):
    w, b = file.affine(2, 2)
    np.testing.assert_allclose(file.load(DENSE, normalizer=stored).predict(X), scaled @ w + b)
    np.testing.assert_allclose(nk.dl4j.load(file.path, normalize=False).predict(X), X @ w + b)


def test_labels_are_given_and_predicted_in_their_own_units(file):
    w, b = file.affine(2, 2)
    stored = normalizer("STANDARDIZE", "?", 1, arrays=[[0, 0], [1, 1], [5, 6], [2, 10]])
    trainer = nk.Trainer.load(file.write(DENSE, normalizer=stored))
    np.testing.assert_allclose(trainer.model.predict(X), (X @ w + b) * [2, 10] + [5, 6])
    expected = ((X @ w + b - (X - [5, 6]) / [2, 10]) ** 2).sum() / 2
    assert trainer.evaluate(X, X)["loss"] == pytest.approx(expected)


def test_a_hybrid_normalizer_scales_each_input_in_its_own_way(file):
    def ints(*values):
        return struct.pack(f">{len(values)}i", *values)

    standard, spanned = array([1, 2]) + array([4, 8]), array([1, 10]) + array([5, 50])
    statistics = ints(2, 0, 1) + standard + ints(2, 2) + spanned + ints(0)
    strategies = ints(1, 0) + ints(2, 1, 0, 2, 2) + struct.pack(">dd", -1, 1) + ints(0)
    joined = graph("a b c", "all", all=(of("MergeVertex"), *"abc"))
    path = file.write(joined, normalizer=normalizer("MULTI_HYBRID", "") + statistics + strategies)
    found = nk.load(path, inputs=["N C=2"] * 3).predict(dict.fromkeys("abc", X))
    expected = [(X - [1, 2]) / [4, 8], X, (X - [1, 10]) / [4, 40] * 2 - 1]
    np.testing.assert_allclose(found, np.hstack(expected))


def test_the_reshape_preprocessor_of_early_releases(file):
    reshape = {"reshape": {"fromShape": [1, 2], "toShape": [1, 1, 2, 1], "dynamic": True}}
    model = file.load(chain({"activation": {}}, preprocessors={0: reshape}))
    np.testing.assert_array_equal(model.predict(X), X.reshape(2, 1, 2, 1))


def test_a_java_object_is_never_opened(file):
    file.affine(2, 2)
    with pytest.raises(nk.FormatError, match=r"serialised Java object.*normalize=False"):
        nk.load(file.write(DENSE, normalizer=b"\xac\xed\0\5sr" + bytes(20)))
    with pytest.warns(UserWarning, match=r"Java object preprocessor\.bin"):
        nk.load(file.write(DENSE, preprocessor=b"\xac\xed\0\5sr"))
    with pytest.warns(UserWarning, match=r"Java object updater\.bin"):
        nk.Trainer.load(file.write(DENSE, updater=b"\xac\xed\0\5sr"))


def test_one_error_lists_every_unsupported_part(file):
    layers = (
        layer("CapsuleLayer", layerName="look"),
        layer("DenseLayer", 2, 2, {"@class": "com.acme.Wave"}),
        {"@class": "com.acme.DenseLayer", "layerName": "mine"},
    )
    network = chain(*layers, preprocessors={"2": {"@class": "com.acme.Blur"}})
    with pytest.raises(nk.FormatError) as error:
        nk.load(file.write(network, normalizer=normalizer("CUSTOM", "") + string("com.acme.Log")))
    listed = "'look' (CapsuleLayer), 'layer1' (activation Wave), 'mine' (Blur, DenseLayer)"
    assert f"{listed}, the normalizer (com.acme.Log)" in str(error.value)


def test_every_unsupported_part_of_a_composed_preprocessor_is_listed(file):
    both = of("ComposableInputPreProcessor", inputPreProcessors=[of("Blur"), of("Sharpen")])
    with pytest.raises(nk.FormatError, match=r"'layer0' \(Blur, Sharpen\)"):
        nk.load(file.write(chain(layer("DenseLayer", 2, 2), preprocessors={0: both})))


OLD_LAYERS = """autoEncoder convolution convolution1d gravesLSTM LSTM gravesBidirectionalLSTM output
    CenterLossOutputLayer rnnoutput loss dense subsampling subsampling1d batchNormalization
    localResponseNormalization activation VariationalAutoencoder dropout GlobalPooling zeroPadding
    embedding zeroPadding1d FrozenLayer Upsampling2D RnnLossLayer CnnLossLayer Bidirectional
    SimpleRnn ElementWiseMult MaskLayer MaskZeroLayer Cropping1D Cropping2D"""
NEW_LAYERS = """AutoEncoder ConvolutionLayer Convolution1DLayer Convolution1D Convolution2D
    Convolution3D Deconvolution2D Deconvolution3D DepthwiseConvolution2D SeparableConvolution2D
    Subsampling1DLayer Subsampling3DLayer Pooling1D Pooling2D ZeroPadding1DLayer ZeroPadding3DLayer
    Cropping3D Upsampling1D Upsampling3D Cnn3DLossLayer EmbeddingLayer EmbeddingSequenceLayer
    ElementWiseMultiplicationLayer FrozenLayerWithBackprop LastTimeStep TimeDistributed
    DropoutLayer"""
OLD_PREPROCESSORS = """cnnToFeedForward cnnToRnn composableInput feedForwardToCnn feedForwardToRnn
    rnnToFeedForward rnnToCnn reshape binomialSampling unitVariance zeroMean
    zeroMeanAndUnitVariance"""
VERTICES = """ElementWise Merge Subset Layer LastTimeStep ReverseTimeSeries DuplicateToTimeSeries
    Preprocessor Stack Unstack L2 Scale Shift L2Normalize Reshape PoolHelper Frozen"""


def test_every_spelling_of_a_kind_is_known(file):
    def is_known(configuration):
        try:
            nk.load(file.write(configuration))
        except nk.FormatError as error:  # the objects have no settings
            return "does not support" not in str(error)
        return True

    def before_a_layer(preprocessor):
        return chain({"activation": {}}, preprocessors={0: preprocessor})

    def as_vertex(vertex):
        return graph("x", "y", y=(SHIFT, "x")) | {"vertices": {"y": vertex}}

    networks = [
        *(chain({name: {}}) for name in OLD_LAYERS.split()),
        *(chain(of(name)) for name in NEW_LAYERS.split()),
        *(before_a_layer({name: {}}) for name in OLD_PREPROCESSORS.split()),
        *(before_a_layer(of(f"{name}PreProcessor")) for name in OLD_PREPROCESSORS.split()),
        *(as_vertex({f"{name}Vertex": {}}) for name in VERTICES.split()),
        *(as_vertex(of(f"{name}Vertex")) for name in VERTICES.split()),
    ]
    assert [x for x in networks if not is_known(x)] == []
    assert not any(is_known(make({"Odd": {}})) for make in (chain, before_a_layer, as_vertex))


def test_noise_that_is_left_out_is_told(file):
    file.affine(2, 2)
    noisy = layer("DenseLayer", 2, 2, idropout=of("Dropout", p="NaN", pschedule=of("MapSchedule")))
    with pytest.warns(UserWarning, match=r"'layer0' \(Dropout with a schedule\)"):
        nk.load(file.write(chain(noisy)))
    model = file.load(chain(layer("DenseLayer", 2, 2, idropout=of("Dropout", p=0.75))))
    assert model.layers["layer0_dropout"].rate == 0.25


@pytest.mark.parametrize("data", [{"@class": "com.acme.Twice", "by": 2}, {"Twice": {"by": 2}}])
def test_a_registered_class(file, monkeypatch, data):
    monkeypatch.setattr(configs, "CUSTOM", {})
    nk.dl4j.register("com.acme.Twice")(lambda found: nk.Rescale(found["by"]))
    model = file.load(
        chain(layer("ActivationLayer", activation=data), data, preprocessors={1: data})
    )
    np.testing.assert_allclose(model.predict(X), 8 * X)


def test_every_truncation_is_refused(file):
    file.affine(2, 2)
    data = file.write(DENSE).read_bytes()
    for size in range(4, len(data), 23):
        file.path.write_bytes(data[:size])
        with pytest.raises(nk.FormatError, match=r"model\.bin.*truncated"):
            nk.load(file.path)
    for size in range(1, len(whole := array(range(6))), 7):
        with pytest.raises(nk.FormatError, match=r"coefficients\.bin is truncated"):
            nk.load(file.write(DENSE, coefficients=whole[:size]))


def test_a_damaged_directory_never_hides_the_normalizer(file):
    file.affine(2, 2)
    stored = normalizer("IMAGE_MIN_MAX", "ddd", 1, 3, 255)
    expected, data = file.load(DENSE, normalizer=stored).predict(X), file.path.read_bytes()
    for place in range(data.index(b"PK\1\2"), len(data)):
        changed = b"\0" if data[place] else b"\x7f"
        file.path.write_bytes(data[:place] + changed + data[place + 1 :])
        with contextlib.suppress(nk.Error):
            np.testing.assert_array_equal(nk.load(file.path).predict(X), expected, str(place))


def nested(depth):
    return layer("MaskLayer") if not depth else of("FrozenLayer", layer=nested(depth - 1))


SHIFT = of("ShiftVertex", shiftFactor=1)


@pytest.mark.parametrize(
    ("configuration", "entries", "message"),
    [
        (DENSE, {"coefficients": array(range(7))}, "needs 6 values in coefficients.bin, but .* 7"),
        (chain(layer("DenseLayer", 10**9, 10**9)), {}, "needs 1,000,000,001,000,000,000 values"),
        (DENSE, {"coefficients": array(range(6)) + bytes(10**6)}, "1,000,000 bytes after its end"),
        (DENSE, {"coefficients": bytes(100)}, "holds no ND4J array"),
        (chain(nested(100)), {}, "nested more than 64 deep"),
        ({"model": 1}, {}, "no MultiLayerNetwork or ComputationGraph"),
        (chain(layer("DenseLayer", 2)), {}, "layer0: The DenseLayer lacks the setting 'nout'"),
        (chain(layer("DenseLayer", "2", 2)), {}, "'nin' of the DenseLayer must be a whole number"),
        ({"confs": [[]]}, {}, "'confs' of the network must be a list in which each is a table"),
        (graph("x", "a", a=(SHIFT, "b"), b=(SHIFT, "a")), {}, "do not lead to 'a', 'b'"),
        (
            chain(layer("DenseLayer", 1, 1), layer("DenseLayer", 3, 1)),
            {},
            r"'layer1' takes \(N, C=3\), but gets float..\(N, C=1\)",
        ),
    ],
)
def test_bad_contents(file, configuration, entries, message):
    file.affine(2, 2)
    with pytest.raises(nk.FormatError, match=message):
        nk.load(file.write(configuration, **entries))


def test_a_zip_that_inflates_too_far(file, monkeypatch):
    with zipfile.ZipFile(file.path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bomb:
        bomb.writestr("configuration.json", b" " * (64 * 2**20 + 1))
    with pytest.raises(nk.FormatError, match=r"configuration\.json inflates.*limit is 67,108,864"):
        nk.load(file.path)
    monkeypatch.setattr(archive, "MAX_INFLATED", 1000)
    with pytest.raises(nk.FormatError, match=r"It inflates to .* limit is 1,000"):
        nk.load(file.path)


def test_other_zips_and_missing_files(file, tmp_path):
    np.savez(tmp_path / "arrays.npz", x=X)
    with pytest.raises(nk.FormatError, match=r"no DL4J model: it has no configuration\.json"):
        nk.load(tmp_path / "arrays.npz")
    for load in (nk.load, nk.Trainer.load):
        with pytest.raises(FileNotFoundError, match=r"gone\.zip"):
            load(tmp_path / "gone.zip")


def test_a_sequence_of_ids_may_have_a_channel_axis(file):
    table, ids = file.draw(5, 3, order="F"), np.array([[4, 0, 2, 1], [3, 3, 1, 0]])
    path = file.write(chain(layer("EmbeddingSequenceLayer", 5, 3)))
    for axes, x in {"N T": ids, "N C T": ids[:, None]}.items():
        found = nk.load(path, inputs={"input": axes}).predict(x)
        np.testing.assert_array_equal(found, table[ids].transpose(0, 2, 1))


def test_an_image_of_the_wrong_size_is_refused(file):
    file.affine(4, 1)
    pool = of("SubsamplingLayer", poolingType="MAX", kernelSize=[2, 2], stride=[2, 2])
    flatten = of("CnnToFeedForwardPreProcessor", inputHeight=1, inputWidth=4, numChannels=1)
    model = file.load(chain(pool, layer("DenseLayer", 4, 1), preprocessors={1: flatten}))
    assert model.predict(np.ones((3, 1, 2, 9))).shape == (3, 1)
    with pytest.raises(nk.ShapeError, match="need H=1 here, but this input leads to 2"):
        model.predict(np.ones((3, 1, 4, 4)))
