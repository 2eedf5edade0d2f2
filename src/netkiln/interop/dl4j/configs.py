"""The objects of a DL4J configuration, and what they are read as: specs and runs of parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from netkiln.data.axes import BATCH
from netkiln.errors import FormatError, UsageError
from netkiln.interop.dl4j.formulas import Function, RReLU
from netkiln.ir.graph import Array
from netkiln.layers import activations
from netkiln.layers.values import Clip
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer
from netkiln.serialization.kinds import by_key, checked
from netkiln.support.arguments import whole_number

KINDS = by_key(
    {
        bool: """applyLR avgPoolIncludePadInDivisor collapseDimensions hasBias hasLayerNorm
            hasMiniBatchDimension isNCDHW legacyBatchScaledL2 lockGammaBeta miniBatch minibatch
            minimize ncdhw precise projectInput scaled useBias useDropConnect useLogStd
            useRegularization additive applyToBias applyToBiases""",
        int: """depth depthMultiplier epochCount from headSize inputDepth inputHeight inputWidth
            iterationCount maxIter mergeAxis nheads nin ninKeys ninQueries ninValues nout nqueries
            numChannels numIterations stackSize tbpttFwdLength to tsLength numberOfTrials""",
        float: """adamMeanDecay adamVarDecay alpha beta beta1 beta2 biasL1 biasL2 biasLearningRate
            decay decayRate dropOut eps epsilon gamma gradientNormalizationThreshold initialValue k
            l l1Bias l2Bias lambda learningRate maskingValue max momentum n negativeSlope p pnorm
            power rate rho rmsDecay scaleFactor shiftFactor stddev step stepSize theta threshold u
            value lower upper mean std min maxNorm probabilityOfSuccess weightRetainProb""",
        str: """backpropType cnn2dDataFormat convolutionMode dataFormat format gradientNormalization
            inputName layerName learningRatePolicy mode op optimizationAlgo outputFormat poolingType
            reshapeOrder rnnDataFormat""",
        dict: "layerConf learningRateSchedule vertices",
        list: "reconstructionDistributions regularization regularizationBias",
        list[int]: """cropping decoderLayerSizes dimension distributionSizes encoderLayerSizes
            inputShape newShape permutationIndices poolingDimensions sharedAxes targetShape
            toShape dimensions""",
        list[int] | int: "dilation kernelSize padding size stride",
        list[str]: "networkInputs networkOutputs params topologicalOrderStr",
        list[dict]: "confs",  # type: ignore[type-arg]
        dict[str, float]: "values",
        dict[str, list[str]]: "vertexInputs",
        list | dict: "inputPreProcessors",
        float | dict: "l1 l2",
        list[float] | dict: "weights",
    }
)
"""Objects are not listed, since `Config` checks them."""


class Fields:
    """A table of the configuration, which insists on the kind of each value that is read."""

    def __init__(self, kind: str, fields: Any, kinds: Mapping[str, Any] = KINDS) -> None:
        self.kind, self._kinds = kind, kinds
        self.fields: dict[str, Any] = checked(f"The {kind}", fields, dict)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise FormatError(f"The {self.kind} lacks the setting {key!r}.")
        return value

    def get(self, key: str, default: Any = None, kind: Any = None) -> Any:
        """A setting, or the default if it is absent, null or "NaN"."""
        kind = kind or self._kinds.get(key, object)
        value = self.fields.get(key)
        if value is None or value == "NaN" or value != value:
            return default
        return checked(f"The setting {key!r} of the {self.kind}", value, kind)


Names: TypeAlias = tuple[str, ...]
Role: TypeAlias = Literal["weight", "bias", "scale", "statistic"]

CUSTOM: dict[str, Callable[[Config], Layer]] = {}

_FORMAT_KEYS = {
    1: ("rnnDataFormat", "cnn2dDataFormat", "dataFormat", "format"),
    2: ("cnn2dDataFormat", "dataFormat", "format"),
    3: ("dataFormat",),  # a 3D layer also inherits the key of 2D ones, which it ignores
}
_PLACES: dict[int, Names] = {0: (), 1: ("T",), 2: ("H", "W"), 3: ("D", "H", "W")}


class Unsupported(Exception):
    """A part that cannot be translated. All of a file's are gathered into one error."""


class Spec(NamedTuple):
    """One layer of the new model, with what it needs of its input."""

    layer: Layer | Callable[[Names], Layer | None] | None
    """A function gets the axes of one example of the input."""
    axes: Names | None = None
    """DL4J knows axes by position, and these are their names here."""
    sizes: Mapping[str, int] = {}
    keeps: Literal["channels", "rank", "nothing"] = "nothing"
    """What the specs after it can still tell about the network's input."""
    time: Literal["fold", "unfold", "rows"] | None = None
    """Whether it hides T in the batch, brings it back, or needs the batch as DL4J has it."""
    passes: int | None = None
    """An input with so many axes to an example goes by untouched."""
    strict: bool = True
    """If not, it takes any axes, and `axes` are only a guess for the network's input."""
    label: str = ""
    """The end of its name, unless it is the layer itself."""
    others: tuple[Mapping[str, int], ...] = ()
    """The sizes of its further inputs, if they have its `axes` but sizes of their own."""


class Block(NamedTuple):
    """A run of the flat vector of parameters. Updater state is cut and converted the same way."""

    config: Config
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    role: Role
    arrays: Callable[[Array], Mapping[str, Array]]
    """By the names of the weights within the layer."""
    pretraining: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Findings:
    """What the objects of one layer or vertex add up to."""

    network: Fields
    settings: Fields = field(default_factory=lambda: Fields("vertex", {}))
    """The NeuralNetConfiguration around the layer."""
    blocks: list[Block] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """What would act in training only."""
    output: Config | None = None
    frozen: bool = False


class Config(Fields):
    """A Java object as JSON: a layer, or anything else that goes by the name of its class."""

    def __init__(self, data: Any, findings: Findings, prefix: str = "") -> None:
        if isinstance(data, str):
            data = {data: {}}
        if not isinstance(data, dict) or not ("@class" in data or len(data) == 1):
            raise FormatError(f"Its configuration has {str(data)[:60]} in place of an object.")
        pair = (data["@class"], data) if "@class" in data else next(iter(data.items()))
        self._class, self.findings, self._prefix = str(pair[0]), findings, prefix
        super().__init__(self._class.rpartition(".")[2], pair[1])
        if self.custom():  # its settings may mean anything
            self._kinds = {"nin": int, "layerName": str}

    def activation(self, key: str = "activationFn") -> Layer | None:
        """The activation under a key, as a layer. The identity is None."""
        function = self.child(self.get(key) or self.get(key.replace("Fn", "Function"), "identity"))
        if custom := function.custom():
            return custom(function)
        if make := _ACTIVATIONS.get(function.key("activation")):
            return make(function)
        self.findings.unsupported.append(f"activation {function.kind}")
        return None

    def parameter(
        self,
        name: str | None,
        shape: Sequence[int],
        order: Literal["C", "F"] = "C",
        *,
        role: Role = "weight",
        convert: Callable[[Array], Array] | None = None,
    ) -> None:
        """See `Source.parameter`."""

        def named(array: Array) -> dict[str, Array]:
            return {name: convert(array) if convert else array} if name else {}

        self.block(shape, order, role, named, pretraining=name is None and role != "statistic")

    def named_activation(self, key: str = "activationFn") -> Layer | str | None:
        """As a user would write it, by its name if it has one."""
        layer = self.activation(key)
        return layer and next((k for k, x in activations.NAMED.items() if x == layer), layer)

    def block(
        self,
        shape: Sequence[int],
        order: Literal["C", "F"],
        role: Role,
        named: Callable[[Array], Mapping[str, Array]],
        pretraining: bool = False,
    ) -> None:
        def arrays(run: Array) -> dict[str, Array]:
            return {self._prefix + k: x for k, x in named(run.reshape(shape, order=order)).items()}

        sizes = tuple(whole_number(f"A size of the {self.kind}", x) for x in shape)
        self.findings.blocks.append(Block(self, sizes, order, role, arrays, pretraining))

    def spec(self, layer: Layer, axes: Names = ("C",)) -> Spec:
        """The spec of a layer whose input has these axes, and "nin" channels."""
        return Spec(layer, axes, {"C": self["nin"]})

    def child(self, data: Any, prefix: str = "") -> Config:
        return Config(data, self.findings, self._prefix + prefix)

    def key(self, affix: str) -> str:
        """The kind as both styles of JSON spell it. A user's namesake of a class has no key."""
        if "." in self._class and not self._class.startswith(("org.deeplearning4j.", "org.nd4j.")):
            return ""
        return self.kind.lower().removeprefix(affix).removesuffix(affix) or affix

    def custom(self) -> Callable[[Config], Layer] | None:
        """Older files know a class by its simple name alone."""
        if "." in self._class:
            return CUSTOM.get(self._class) or CUSTOM.get(self.kind)
        return next((x for k, x in CUSTOM.items() if k.rpartition(".")[2] == self.kind), None)

    @property
    def is_before_beta3(self) -> bool:
        """Whether a layer with weights is from before 1.0.0-beta3. No file states its release."""
        flag = self.findings.network.get("legacyBatchScaledL2")
        return "regularization" not in self.fields and flag is None

    @property
    def is_before_beta2(self) -> bool:
        """Only those list their penalties by parameter, and only some of those name no class."""
        lists = "l1ByParam" in self.findings.settings.fields
        return self.is_before_beta3 and (lists or "." not in self._class)

    def axes(self, places: int) -> Names:
        """The axes of one example that has so many besides C, in the declared order."""
        declared = next((x for key in _FORMAT_KEYS[places] if (x := self.get(key))), "")
        flags = (self.get(key) for key in ("ncdhw", "isNCDHW"))
        return axes_of(places, last=declared in ("NWC", "NHWC", "NDHWC") or False in flags)


def axes_of(places: int, *, last: bool = False) -> Names:
    if places not in _PLACES:
        raise Unsupported(f"arrays of rank {places + 2}")
    return (*_PLACES[places], "C") if last else ("C", *_PLACES[places])


def axes_at(axes: Names, places: Sequence[int]) -> list[str]:
    """DL4J counts axes from the batch, and `axes` are those of one example."""
    if not all(-len(axes) <= place <= len(axes) for place in places):
        raise FormatError(f"It names the axes {list(places)} of (N, {', '.join(axes)}).")
    return [(BATCH, *axes)[place] for place in places]


def chained(*layers: Layer | None) -> Layer:
    parts = [layer for layer in layers if layer is not None]
    return parts[0] if len(parts) == 1 else Compose(*parts)


def _relu(config: Config) -> Layer:
    threshold, slope = config.get("threshold", 0), config.get("negativeSlope", 0)
    below = Function("relu", (threshold, slope)) if threshold or slope else activations.ReLU()
    return below if config.get("max") is None else chained(below, Clip(high=config["max"]))


def _rrelu(config: Config) -> Layer:
    low, high = config.get("l", 1 / 8), config.get("u", 1 / 3)
    return activations.LeakyReLU((low + high) / 2) if config.findings.frozen else RReLU(low, high)


_ACTIVATIONS: dict[str, Callable[[Config], Layer | None]] = {
    "identity": lambda _: None,
    "linear": lambda _: None,
    "cube": lambda _: Function("cube"),
    "elu": lambda x: activations.ELU(x.get("alpha", 1.0)),
    "gelu": lambda x: Function("precise_gelu" if x.get("precise") else "gelu"),
    "hardsigmoid": lambda _: Function("hard_sigmoid"),
    "hardtanh": lambda _: Clip(-1, 1),
    "leakyrelu": lambda _: activations.LeakyReLU(),
    "lrelu": lambda x: activations.LeakyReLU(x.get("alpha", 0.01)),
    "mish": lambda _: Function("mish"),
    "rationaltanh": lambda _: Function("rational_tanh"),
    "rectifiedtanh": lambda _: Function("rectified_tanh"),
    "relu": _relu,
    "relu6": lambda _: Clip(0, 6),
    "rrelu": _rrelu,
    "selu": lambda _: Function("selu"),
    "sigmoid": lambda _: activations.Sigmoid(),
    "softmax": lambda _: activations.Softmax(),
    "softplus": lambda _: activations.Softplus(),
    "softsign": lambda _: Function("softsign"),
    "swish": lambda _: activations.SiLU(),
    "tanh": lambda _: activations.Tanh(),
    "thresholdedrelu": lambda x: Function("thresholded_relu", (x.get("theta", 1.0),)),
}


Builder = TypeVar("Builder", bound=Callable[["Source"], Layer])


class Source:
    """A layer of a DL4J file: `source["nin"]` reads its JSON, and `kind` is its class's name.

    The loader makes one from the layer's `config`, for a function that `register` has.
    """

    def __init__(self, config: Config) -> None:
        self._config, self.kind = config, config.kind

    def __getitem__(self, key: str) -> Any:
        return self._config[key]

    def get(self, key: str, default: Any = None) -> Any:
        """The setting under a key, or the default if it is absent, null or "NaN"."""
        return self._config.get(key, default)

    def activation(self, key: str = "activationFn") -> Layer | None:
        """The activation under a key, as a layer. The identity is None."""
        return self._config.activation(key)

    def parameter(
        self,
        name: str | None,
        shape: Sequence[int],
        order: Literal["C", "F"] = "C",
        *,
        role: Role = "weight",
        convert: Callable[[Array], Array] | None = None,
    ) -> None:
        """Claim the next run of the file's parameters for the layer's weight of this name.

        Args:
            name: That of the weight. With None the run is skipped.
            shape, order: How it lies in the file.
            role: "weight", "bias", "scale" or "statistic". It picks the penalty and the updater.
            convert: Rearranges the array. None takes it as it is.
        """
        self._config.parameter(name, shape, order, role=role, convert=convert)


def register(java_class: str) -> Callable[[Builder], Builder]:
    """Decorate a function from a `Source` to the layer that stands for a Java class of your own.

    `java_class` is the full or simple name of a layer, an activation, a preprocessor or a vertex.
    """
    if not isinstance(java_class, str):
        raise UsageError('register takes the name of a Java class: @register("com.acme.MyLayer").')

    def keep(builder: Builder) -> Builder:
        CUSTOM[java_class] = lambda config: builder(Source(config))
        return builder

    return keep
