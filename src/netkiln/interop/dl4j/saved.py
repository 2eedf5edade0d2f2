"""The classes that only imported models and trainers hold, under the names that files know."""

from netkiln.interop.dl4j.attention import Attention, LearnedAttention, RecurrentAttention
from netkiln.interop.dl4j.batch_norm import BatchNorm
from netkiln.interop.dl4j.functions import Function, Shaped
from netkiln.interop.dl4j.loss import Loss
from netkiln.interop.dl4j.noise import Noise, RReLU
from netkiln.interop.dl4j.plugins import Adam, BatchSize, Renormalize, Schedule

__all__ = [
    "Adam",
    "Attention",
    "BatchNorm",
    "BatchSize",
    "Function",
    "LearnedAttention",
    "Loss",
    "Noise",
    "RReLU",
    "RecurrentAttention",
    "Renormalize",
    "Schedule",
    "Shaped",
]
