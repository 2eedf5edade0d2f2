"""Reinforcement learning: networks made of embedders, middleware and heads, and agents."""

import importlib
from typing import TYPE_CHECKING, Any

from netkiln.rl.layers import (
    CategoricalHead,
    DenseMiddleware,
    DeterministicHead,
    DuelingQHead,
    GaussianHead,
    ImageEmbedder,
    InputEmbedder,
    LSTMMiddleware,
    QHead,
    QuantileHead,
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
    "CSVLog": "callbacks",
    "Checkpoint": "callbacks",
    "Evaluate": "callbacks",
    "TensorBoard": "callbacks",
    "TD3": "td3",
    "QRDQN": "qrdqn",
    "OnPolicy": "on_policy",
    "OffPolicy": "off_policy",
    "Observation": "transitions",
    "Transition": "transitions",
    "Replay": "replay",
    "Sample": "replay",
    "Rollout": "rollouts",
    "advantages": "rollouts",
    "Categorical": "distributions",
    "Gaussian": "distributions",
    "chosen": "distributions",
    "Noise": "noise",
    "Signal": "curve",
    "load": "loading",
    "network": "networks",
}

if TYPE_CHECKING:
    from netkiln.rl import envs
    from netkiln.rl.a2c import A2C
    from netkiln.rl.a3c import A3C
    from netkiln.rl.agent import Agent
    from netkiln.rl.callbacks import Checkpoint, CSVLog, Evaluate, TensorBoard
    from netkiln.rl.curve import LearningCurve, Signal
    from netkiln.rl.distributions import Categorical, Gaussian, chosen
    from netkiln.rl.dqn import DQN
    from netkiln.rl.envs import Environment
    from netkiln.rl.loading import load
    from netkiln.rl.networks import network
    from netkiln.rl.noise import Noise
    from netkiln.rl.off_policy import OffPolicy
    from netkiln.rl.on_policy import OnPolicy
    from netkiln.rl.ppo import PPO
    from netkiln.rl.qrdqn import QRDQN
    from netkiln.rl.replay import Replay, Sample
    from netkiln.rl.rollouts import Rollout, advantages
    from netkiln.rl.sac import SAC
    from netkiln.rl.td3 import TD3
    from netkiln.rl.transitions import Observation, Transition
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
    "QRDQN",
    "SAC",
    "TD3",
    "Agent",
    "CSVLog",
    "Categorical",
    "CategoricalHead",
    "Checkpoint",
    "DenseMiddleware",
    "DeterministicHead",
    "DuelingQHead",
    "Environment",
    "Evaluate",
    "Gaussian",
    "GaussianHead",
    "ImageEmbedder",
    "InputEmbedder",
    "LSTMMiddleware",
    "LearningCurve",
    "Noise",
    "Observation",
    "OffPolicy",
    "OnPolicy",
    "QHead",
    "QuantileHead",
    "Replay",
    "Rollout",
    "Sample",
    "Signal",
    "SquashedGaussianHead",
    "TensorBoard",
    "Transition",
    "ValueHead",
    "VectorEmbedder",
    "advantages",
    "chosen",
    "envs",
    "load",
    "network",
]
