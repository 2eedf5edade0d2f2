"""Neural networks whose whole training step compiles to one call of native vector code."""

from netkiln import init, losses, metrics, ops, optim
from netkiln.config import settings
from netkiln.errors import DataError, Error, ShapeError, UsageError
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model, Sequential
from netkiln.graph.streaming import Stream
from netkiln.layers.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from netkiln.layers.attention import Attention, TransformerBlock
from netkiln.layers.base import Layer, Scope
from netkiln.layers.convolution import Conv, ConvTranspose, DepthwiseConv, MaxPool, MeanPool
from netkiln.layers.dense import Dense
from netkiln.layers.distance import RBF, Cosine, Euclidean, PairwiseDistance
from netkiln.layers.dropout import Dropout
from netkiln.layers.embedding import Embedding, LearnedPositions, SinusoidalPositions
from netkiln.layers.merging import Add, Concat
from netkiln.layers.node import Node
from netkiln.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from netkiln.layers.recurrent import GRU, LSTM, RNN, Bidirectional, Recurrent
from netkiln.layers.shaping import Flatten, Rescale
from netkiln.layers.time import LastStep, RepeatTime, ReverseTime
from netkiln.tensor.core import Tensor
from netkiln.tensor.gradient import grad
from netkiln.tensor.padded import Masked
from netkiln.tensor.step import compile
from netkiln.tensor.types import TensorType
from netkiln.tensor.variables import Weight
from netkiln.training.history import History
from netkiln.training.trainer import Trainer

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
    "Concat",
    "Conv",
    "ConvTranspose",
    "Cosine",
    "DataError",
    "Dense",
    "DepthwiseConv",
    "Dropout",
    "Embedding",
    "Error",
    "Euclidean",
    "Flatten",
    "GroupNorm",
    "History",
    "Input",
    "LastStep",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "LearnedPositions",
    "LogSoftmax",
    "Masked",
    "MaxPool",
    "MeanPool",
    "Model",
    "Node",
    "PairwiseDistance",
    "RMSNorm",
    "ReLU",
    "Recurrent",
    "RepeatTime",
    "Rescale",
    "ReverseTime",
    "Scope",
    "Sequential",
    "ShapeError",
    "SiLU",
    "Sigmoid",
    "SinusoidalPositions",
    "Softmax",
    "Softplus",
    "Stream",
    "Tanh",
    "Tensor",
    "TensorType",
    "Trainer",
    "TransformerBlock",
    "UsageError",
    "Weight",
    "compile",
    "grad",
    "init",
    "losses",
    "metrics",
    "ops",
    "optim",
    "settings",
]
