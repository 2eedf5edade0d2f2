"""`load`, which knows every kind of agent."""

from __future__ import annotations

import os
from typing import Any

from netkiln.rl import a3c, ppo, qrdqn, sac  # noqa: F401 (they define the kinds)
from netkiln.rl.agent import Agent
from netkiln.rl.saving import restored


def load(path: str | os.PathLike[str], env: Any = None, **settings: Any) -> Agent:
    """The agent that `agent.save` wrote to a path. It acts at once, and learns on.

    Define or import your own layers, environments and subclasses first.

    Args:
        path, env: A file holds an id or an `Environment`, but no code. Pass any other again.
        settings: They replace those saved, such as `rate=1e-4`, but cannot change the networks.
    """
    agent: Agent = restored(path, Agent, env, settings)
    return agent
