"""The classes that only imported models and trainers hold, under the names that files know."""

from netkiln.formats.dl4j.attention import Attention, LearnedAttention, RecurrentAttention
from netkiln.formats.dl4j.batch_norm import BatchNorm
from netkiln.formats.dl4j.functions import Function, Shaped
from netkiln.formats.dl4j.loss import Loss
from netkiln.formats.dl4j.noise import Noise, RReLU
from netkiln.formats.dl4j.plugins import Adam, BatchSize, Renormalize, Schedule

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
