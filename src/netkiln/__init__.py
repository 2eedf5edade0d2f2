"""Neural networks whose whole training step compiles to one call of native vector code."""

import importlib
import typing

from netkiln import callbacks, init, losses, metrics, ops, optim
from netkiln.checkpoint.loops import restore
from netkiln.config import settings
from netkiln.data.axes import TensorType
from netkiln.data.padding import Masked
from netkiln.data.windows import Windows
from netkiln.errors import (
    DataError,
    Error,
    FileError,
    FormatError,
    ShapeError,
    UsageError,
    WorkerError,
)
from netkiln.files import from_torch, load, save
from netkiln.graph.encoder import TableEncoder
from netkiln.graph.ensemble import Ensemble
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model, Sequential
from netkiln.graph.streaming import Stream
from netkiln.jit.step import compile
from netkiln.layers.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from netkiln.layers.attention import Attention, TransformerBlock
from netkiln.layers.augmentation import (
    Cutout,
    GaussianNoise,
    Mixup,
    RandomCrop,
    RandomFlip,
    RandomShift,
)
from netkiln.layers.convolution import (
    Conv,
    ConvTranspose,
    DepthwiseConv,
    GlobalMaxPool,
    GlobalMeanPool,
    GlobalSumPool,
    MaxPool,
    MeanPool,
)
from netkiln.layers.dense import Dense, Dropout
from netkiln.layers.distance import RBF, Cosine, Euclidean, PairwiseDistance
from netkiln.layers.embedding import Embedding, LearnedPositions, SinusoidalPositions
from netkiln.layers.merging import Add, Concat, Max, Mean, Multiply, Stack, Subtract, Unstack
from netkiln.layers.normalization import BatchNorm, GroupNorm, LayerNorm, LocalResponseNorm, RMSNorm
from netkiln.layers.recurrent import (
    GRU,
    LSTM,
    RNN,
    Bidirectional,
    LastStep,
    MaskSteps,
    Recurrent,
    RepeatTime,
    ReverseTime,
)
from netkiln.layers.shaping import (
    Crop,
    Flatten,
    FoldTime,
    Pad,
    Permute,
    Slice,
    Unflatten,
    UnfoldTime,
    Upsample,
)
from netkiln.layers.tables import EmbedCategories, ScaleColumns
from netkiln.layers.tabular import (
    GatedBlock,
    PiecewiseLinearEmbedding,
    QuantileTransform,
    TabularNetwork,
)
from netkiln.layers.values import (
    Clip,
    L2Normalize,
    Lambda,
    OneHot,
    Rescale,
    Sort,
    Standardize,
    StopGradient,
)
from netkiln.module.composite import Compose, Recompute
from netkiln.module.layer import Layer, Node, Preprocessor, Scope
from netkiln.module.recurrence import remembering
from netkiln.module.replicated import Replicated
from netkiln.ops.gradient import grad
from netkiln.population import Population
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Weight
from netkiln.training.history import History
from netkiln.training.lbfgs import lbfgs
from netkiln.training.parallel.settings import DataParallel
from netkiln.training.trainer import Trainer

if typing.TYPE_CHECKING:
    from netkiln import dl4j, rl
else:

    def __getattr__(name):
        """Namespaces that most programs never use are imported when they are first named."""
        if name in ("dl4j", "rl"):
            return importlib.import_module(f"netkiln.{name}")
        raise AttributeError(f"module 'netkiln' has no attribute {name!r}")

    def __dir__():
        return __all__


__version__ = "0.2.0"
__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RBF",
    "RNN",
    "Add",
    "Attention",
    "BatchNorm",
    "Bidirectional",
    "Clip",
    "Compose",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Cosine",
    "Crop",
    "Cutout",
    "DataError",
    "DataParallel",
    "Dense",
    "DepthwiseConv",
    "Dropout",
    "EmbedCategories",
    "Embedding",
    "Ensemble",
    "Error",
    "Euclidean",
    "FileError",
    "Flatten",
    "FoldTime",
    "FormatError",
    "GatedBlock",
    "GaussianNoise",
    "GlobalMaxPool",
    "GlobalMeanPool",
    "GlobalSumPool",
    "GroupNorm",
    "History",
    "Input",
    "L2Normalize",
    "Lambda",
    "LastStep",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "LearnedPositions",
    "LocalResponseNorm",
    "LogSoftmax",
    "MaskSteps",
    "Masked",
    "Max",
    "MaxPool",
    "Mean",
    "MeanPool",
    "Mixup",
    "Model",
    "Multiply",
    "Node",
    "OneHot",
    "PReLU",
    "Pad",
    "PairwiseDistance",
    "Permute",
    "PiecewiseLinearEmbedding",
    "Population",
    "Preprocessor",
    "QuantileTransform",
    "RMSNorm",
    "RandomCrop",
    "RandomFlip",
    "RandomShift",
    "ReLU",
    "Recompute",
    "Recurrent",
    "RepeatTime",
    "Replicated",
    "Rescale",
    "ReverseTime",
    "ScaleColumns",
    "Scope",
    "Sequential",
    "ShapeError",
    "SiLU",
    "Sigmoid",
    "SinusoidalPositions",
    "Slice",
    "Softmax",
    "Softplus",
    "Sort",
    "Stack",
    "Standardize",
    "StopGradient",
    "Stream",
    "Subtract",
    "TableEncoder",
    "TabularNetwork",
    "Tanh",
    "Tensor",
    "TensorType",
    "Trainer",
    "TransformerBlock",
    "Unflatten",
    "UnfoldTime",
    "Unstack",
    "Upsample",
    "UsageError",
    "Weight",
    "Windows",
    "WorkerError",
    "callbacks",
    "compile",
    "dl4j",
    "from_torch",
    "grad",
    "init",
    "lbfgs",
    "load",
    "losses",
    "metrics",
    "ops",
    "optim",
    "remembering",
    "restore",
    "rl",
    "save",
    "settings",
]
