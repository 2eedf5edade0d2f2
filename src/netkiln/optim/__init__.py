"""Optimizers: chains of plugins that turn each gradient into what its weight loses."""

from netkiln.optim.adaptive import Adadelta, Adagrad, Adam, Adamax, AMSGrad, Nadam, RMSProp
from netkiln.optim.averaging import Average
from netkiln.optim.chain import Only, Optimizer
from netkiln.optim.clipping import ClipGlobalNorm, ClipNorm, ClipValue
from netkiln.optim.gating import Accumulate, SkipNonFinite
from netkiln.optim.momentum import Lion, Momentum
from netkiln.optim.orthogonal import Muon
from netkiln.optim.penalties import L1, L2, WeightDecay
from netkiln.optim.plugin import Plugin, Update
from netkiln.optim.recipes import (
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    amsgrad,
    lamb,
    lars,
    lion,
    muon,
    nadam,
    rmsprop,
    sgd,
)
from netkiln.optim.scaling import LearningRate, Scale, TrustRatio
from netkiln.optim.schedules import (
    Cosine,
    Exponential,
    Linear,
    OneCycle,
    Plateau,
    Schedule,
    StepDecay,
    WarmUp,
)
from netkiln.optim.updater import Updater

__all__ = [
    "L1",
    "L2",
    "AMSGrad",
    "Accumulate",
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "Average",
    "ClipGlobalNorm",
    "ClipNorm",
    "ClipValue",
    "Cosine",
    "Exponential",
    "LearningRate",
    "Linear",
    "Lion",
    "Momentum",
    "Muon",
    "Nadam",
    "OneCycle",
    "Only",
    "Optimizer",
    "Plateau",
    "Plugin",
    "RMSProp",
    "Scale",
    "Schedule",
    "SkipNonFinite",
    "StepDecay",
    "TrustRatio",
    "Update",
    "Updater",
    "WarmUp",
    "WeightDecay",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "amsgrad",
    "lamb",
    "lars",
    "lion",
    "muon",
    "nadam",
    "rmsprop",
    "sgd",
]
