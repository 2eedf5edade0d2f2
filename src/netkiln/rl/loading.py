"""`load`, which knows every kind of agent."""

from __future__ import annotations

import os
from typing import Any

from netkiln.checkpoint.loops import restore
from netkiln.errors import Error, FormatError
from netkiln.rl import a3c, dqn, ppo, sac  # noqa: F401 (they define the kinds)
from netkiln.rl.agent import Agent
from netkiln.rl.saving import built


def load(path: str | os.PathLike[str], env: Any = None) -> Agent:
    """The agent that `agent.save` wrote to a path. It acts at once, and learns on in new episodes.

    A file holds an environment's id but no code: for any other environment, pass `env`. Define or
    import your own layers and subclasses first.
    """
    values = restore({}, path)
    try:
        if "agent" not in values:
            raise FormatError("It holds the state of a loop, but no agent. Use nk.restore.")
        agent: Agent = built(values["agent"], Agent, env)
        agent._resume(values)  # noqa: SLF001
    except (Error, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = error if isinstance(error, Error) else f"Its parts do not fit together: {error!r}"
        raise FormatError(f"Cannot load {str(path)!r}. {cause}") from error
    del values  # a replay is large, and the file is read again
    restore(agent._objects(), path)  # noqa: SLF001
    if env is not None:
        agent._task.training()  # noqa: SLF001 - so that other spaces are refused now
    return agent
