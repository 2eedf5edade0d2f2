"""Optimizers: chains of plugins that turn each gradient into what its weight loses."""

from netkiln.optim.chain import Optimizer
from netkiln.optim.plugin import Plugin, Update
from netkiln.optim.recipes import adam, sgd
from netkiln.optim.rules import Adam, ClipGlobalNorm, LearningRate
from netkiln.optim.updater import Updater

__all__ = [
    "Adam",
    "ClipGlobalNorm",
    "LearningRate",
    "Optimizer",
    "Plugin",
    "Update",
    "Updater",
    "adam",
    "sgd",
]
