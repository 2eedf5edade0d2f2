"""DL4J configurations that use most kinds of settings, each with further entries of its zip."""

from dl4j_files import array, chain, graph, layer, normalizer, of

STEP = of("StepSchedule", scheduleType="EPOCH", initialValue=0.1, decayRate=0.5, step=4.0)
MAP = of("MapSchedule", scheduleType="ITERATION", values={"0": 0.2, "9": 0.05})
ADAM = {"iupdater": of("Adam", learningRate=0.1, beta1=0.9, epsilon=0.01)}
SGD = {"iupdater": of("Sgd", learningRateSchedule=STEP)}
WINDOW = {"kernelSize": [2, 2], "stride": [1, 1], "padding": [0, 0], "convolutionMode": "Truncate"}
LOSS = of("LossMCXENT", weights=[1.0, 2.0])
DECAY = [of("WeightDecay", coeff=of("FixedSchedule", value=0.5), applyLR=True)]
PLANES = {"inputHeight": 4, "inputWidth": 4, "numChannels": 1}


def old(kind, **fields):
    rule = {"updater": "NESTEROVS", "learningRate": 0.1, "momentum": 0.9, "l2": 0.1, "dropOut": 0.5}
    return {kind: {"nin": 2, "nout": 2, "activationFunction": "tanh", **rule, **fields}}


DENSE = chain(
    layer("DenseLayer", 2, 2, of("ActivationLReLU", alpha=0.1), regularization=DECAY, **ADAM),
    layer("OutputLayer", 2, 2, "Softmax", lossFn=LOSS, idropout=of("Dropout", p=0.5), **ADAM),
    iterationCount=3,
)
IMAGES = chain(
    layer("ZeroPaddingLayer", padding=[1, 0, 1, 0]),
    layer("ConvolutionLayer", 1, 2, "ReLU", **WINDOW, **SGD),
    layer("BatchNormalization", 2, 2, eps=0.01, decay=0.9, useLogStd=True, **SGD),
    layer("SubsamplingLayer", poolingType="PNORM", pnorm=2, **WINDOW),
    layer("Upsampling2D", size=[2, 2]),
    layer("LocalResponseNormalization", n=3.0, k=2.0, alpha=0.1, beta=0.75),
    layer("PReLULayer", inputShape=[2, 6, 6], sharedAxes=[2, 3], **SGD),
    layer("GlobalPoolingLayer", poolingType="AVG", poolingDimensions=[2, 3]),
    layer("LossLayer", lossFn=of("LossMSE")),
    preprocessors={"0": of("FeedForwardToCnnPreProcessor", **PLANES)},
)
RNN = layer("SimpleRnn", 2, 2, "TanH", iupdater=of("RmsProp", learningRateSchedule=MAP))
SEQUENCES = chain(
    of("MaskZeroLayer", underlying=layer("EmbeddingSequenceLayer", 3, 2, **SGD), maskingValue=0.0),
    of("Bidirectional", fwd=RNN, bwd=RNN, mode="ADD"),
    of("FrozenLayer", layer=layer("GravesLSTM", 2, 2, "TanH", **SGD)),
    layer(
        "OutputLayer", 2, 2, "Softmax", lossFn=LOSS, gradientNormalization="ClipL2PerLayer", **SGD
    ),
    preprocessors={"3": of("RnnToFeedForwardPreProcessor")},
    backpropType="TruncatedBPTT",
    tbpttFwdLength=2,
)
OLD = chain(
    old("gravesBidirectionalLSTM"),
    old("dense", layerName="middle"),
    old("rnnoutput", lossFunction="MSE"),
    preprocessors={"1": {"rnnToFeedForward": {}}, "2": {"feedForwardToRnn": {}}},
)
GRAPH = graph(
    "a b",
    "out far",
    both=(of("MergeVertex", mergeAxis=1), "a", "b"),
    part=(of("SubsetVertex", **{"from": 1, "to": 2}), "both"),
    left=(layer("DenseLayer", 2, 2, **SGD), "a"),
    right=(layer("DenseLayer", 2, 2, **SGD), "b"),
    sum=(of("ElementWiseVertex", op="Add"), "part", "left"),
    stack=(of("StackVertex"), "sum", "right"),
    unit=(of("L2NormalizeVertex", dimension=[1], eps=1e-8), "stack"),
    half=(of("UnstackVertex", stackSize=2, **{"from": 1}), "unit"),
    same=(of("ReshapeVertex", newShape=[-1, 2], reshapeOrder="c"), "half"),
    far=(of("L2Vertex"), "same", "left"),
    out=(layer("OutputLayer", 2, 2, lossFn=of("LossL2"), **SGD), "same"),
)
HEADS = {"projectInput": True, "nheads": 2, "headSize": 1, "updater": ADAM["iupdater"]}
ATTENTION = graph(
    "x",
    "out",
    a=(layer("SelfAttentionLayer", 2, 2, scaled=True, **HEADS), "x"),
    b=(layer("RecurrentAttentionLayer", 2, 2, hasBias=True, **HEADS) | {"activation": "TANH"}, "a"),
    c=(layer("LearnedSelfAttentionLayer", 2, 2, nqueries=3, **HEADS), "b"),
    d=(of("AttentionVertex", ninQueries=2, ninKeys=2, ninValues=2, nout=2, **HEADS), "c", "a", "b"),
    out=(
        layer("RnnOutputLayer", 2, 2, lossFn=LOSS, idropout=of("GaussianDropout", rate=0.1), **SGD),
        "d",
    ),
)
STANDARDIZE = normalizer("STANDARDIZE", "?", 1, arrays=[[1, 2], [4, 8]] * 2)
MIN_MAX = normalizer("MULTI_MIN_MAX", "?iidd", 0, 2, -1, 0, 1, arrays=[[1, 2], [4, 8]] * 2)

NETWORKS = [
    (DENSE, {"normalizer": STANDARDIZE, "updaterState": array(range(24))}),
    (IMAGES, {}),
    (SEQUENCES, {}),
    (OLD, {}),
    (GRAPH, {"normalizer": MIN_MAX}),
    (ATTENTION, {}),
]
