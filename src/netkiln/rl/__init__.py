"""Reinforcement learning: networks made of embedders, middleware and heads, and agents."""

import importlib
from typing import TYPE_CHECKING, Any

from netkiln.rl.layers import (
    CategoricalHead,
    DenseMiddleware,
    DuelingQHead,
    GaussianHead,
    ImageEmbedder,
    InputEmbedder,
    LSTMMiddleware,
    QHead,
    SquashedGaussianHead,
    ValueHead,
    VectorEmbedder,
)

# Loading any model imports the layers, which a file may name. The rest is imported when it is used.
_MODULES = {
    "A2C": "a2c",
    "A3C": "a3c",
    "DQN": "dqn",
    "PPO": "ppo",
    "SAC": "sac",
    "Agent": "agent",
    "Environment": "envs",
    "LearningCurve": "curve",
    "load": "loading",
    "network": "networks",
}

if TYPE_CHECKING:
    from netkiln.rl import envs
    from netkiln.rl.a2c import A2C
    from netkiln.rl.a3c import A3C
    from netkiln.rl.agent import Agent
    from netkiln.rl.curve import LearningCurve
    from netkiln.rl.dqn import DQN
    from netkiln.rl.envs import Environment
    from netkiln.rl.loading import load
    from netkiln.rl.networks import network
    from netkiln.rl.ppo import PPO
    from netkiln.rl.sac import SAC
else:

    def __getattr__(name: str) -> Any:
        if name == "envs":
            return importlib.import_module(f"{__name__}.envs")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "A2C",
    "A3C",
    "DQN",
    "PPO",
    "SAC",
    "Agent",
    "CategoricalHead",
    "DenseMiddleware",
    "DuelingQHead",
    "Environment",
    "GaussianHead",
    "ImageEmbedder",
    "InputEmbedder",
    "LSTMMiddleware",
    "LearningCurve",
    "QHead",
    "SquashedGaussianHead",
    "ValueHead",
    "VectorEmbedder",
    "envs",
    "load",
    "network",
]
