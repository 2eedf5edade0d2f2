"""A table of a DL4J configuration, which insists on the kind of each value that is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from netkiln.errors import FormatError
from netkiln.serialization.kinds import by_key, checked

KINDS = by_key(
    {
        bool: """applyLR avgPoolIncludePadInDivisor collapseDimensions hasBias hasLayerNorm
            hasMiniBatchDimension isNCDHW legacyBatchScaledL2 lockGammaBeta miniBatch minibatch
            minimize ncdhw precise projectInput scaled useBias useDropConnect useLogStd
            useRegularization""",
        int: """depth depthMultiplier epochCount from headSize inputDepth inputHeight inputWidth
            iterationCount maxIter mergeAxis nheads nin ninKeys ninQueries ninValues nout nqueries
            numChannels numIterations stackSize tbpttFwdLength to tsLength""",
        float: """adamMeanDecay adamVarDecay alpha beta beta1 beta2 biasL1 biasL2 biasLearningRate
            decay decayRate dropOut eps epsilon gamma gradientNormalizationThreshold initialValue k
            l l1Bias l2Bias lambda learningRate maskingValue max momentum n negativeSlope p pnorm
            power rate rho rmsDecay scaleFactor shiftFactor stddev step stepSize theta threshold u
            value""",
        str: """backpropType cnn2dDataFormat convolutionMode dataFormat format gradientNormalization
            inputName layerName learningRatePolicy mode op optimizationAlgo outputFormat poolingType
            reshapeOrder rnnDataFormat""",
        dict: "layerConf learningRateSchedule vertices",
        list: "reconstructionDistributions regularization regularizationBias",
        list[int]: """cropping decoderLayerSizes dimension distributionSizes encoderLayerSizes
            inputShape newShape permutationIndices poolingDimensions sharedAxes targetShape
            toShape""",
        list[int] | int: "dilation kernelSize padding size stride",
        list[str]: "networkInputs networkOutputs topologicalOrderStr",
        list[dict]: "confs",  # type: ignore[type-arg]
        dict[str, float]: "values",
        dict[str, list[str]]: "vertexInputs",
        list | dict: "inputPreProcessors",
        float | dict: "l1 l2",
        list[float] | dict: "weights",
    }
)
"""Objects are not listed, since `Config` checks them."""


class Settings:
    def __init__(self, kind: str, fields: Any, kinds: Mapping[str, Any] = KINDS) -> None:
        self.kind, self._kinds = kind, kinds
        self._fields: dict[str, Any] = checked(f"The {kind}", fields, dict)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise FormatError(f"The {self.kind} lacks the setting {key!r}.")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        """A setting, or the default if it is absent, null or "NaN"."""
        return self._get(key, self._kinds.get(key, object), default)

    def _get(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self._fields.get(key)
        if value is None or value == "NaN" or value != value:
            return default
        return checked(f"The setting {key!r} of the {self.kind}", value, kind)
