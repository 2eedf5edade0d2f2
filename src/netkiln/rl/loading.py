"""`load`, which knows every kind of agent."""

from __future__ import annotations

from typing import Any

from netkiln.formats.disk import PathLike
from netkiln.rl import saving
from netkiln.rl.a2c import A2C
from netkiln.rl.a3c import A3C
from netkiln.rl.agent import Agent
from netkiln.rl.dqn import DQN
from netkiln.rl.ppo import PPO
from netkiln.rl.sac import SAC


def load(path: PathLike, env: Any = None) -> Agent:
    """The agent that `agent.save` wrote. It acts at once, and learns on in new episodes.

    A file holds an environment's id but no code: for any other environment, pass `env`.
    """
    return saving.load(path, env, {kind.__name__: kind for kind in (A2C, A3C, DQN, PPO, SAC)})
