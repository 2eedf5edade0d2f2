"""The layers of agents' networks. A file knows each of them by its name here."""

from netkiln.rl.layers.embedders import ImageEmbedder, InputEmbedder, VectorEmbedder
from netkiln.rl.layers.ends import BestAction, Normalize
from netkiln.rl.layers.heads import (
    CategoricalHead,
    DeterministicHead,
    DuelingQHead,
    GaussianHead,
    QHead,
    QuantileHead,
    SquashedGaussianHead,
    ValueHead,
)
from netkiln.rl.layers.middleware import DenseMiddleware, LSTMMiddleware

__all__ = [
    "BestAction",
    "CategoricalHead",
    "DenseMiddleware",
    "DeterministicHead",
    "DuelingQHead",
    "GaussianHead",
    "ImageEmbedder",
    "InputEmbedder",
    "LSTMMiddleware",
    "Normalize",
    "QHead",
    "QuantileHead",
    "SquashedGaussianHead",
    "ValueHead",
    "VectorEmbedder",
]
