"""An agent in a .nk file: its policy as the file's model, and all else beside it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from netkiln.arguments import look_up, whole_number
from netkiln.errors import UsageError
from netkiln.formats.disk import PathLike
from netkiln.formats.models import Extra, opened, save_model
from netkiln.formats.variables import (
    arrays_of,
    check_fit,
    frozen_names,
    prefixed,
    set_frozen,
    under,
)
from netkiln.rl.curve import LearningCurve
from netkiln.rl.spaces import Field, Spaces
from netkiln.tensor.variables import Variable

if TYPE_CHECKING:
    from netkiln.rl.agent import Agent


def save(agent: Agent, path: PathLike, replay: bool) -> None:
    kind = type(agent)
    if not kind.__module__.startswith("netkiln."):
        raise UsageError(
            f"A file holds no code, so it cannot hold your own {kind.__name__}. Save its policy."
        )
    arrays = prefixed("variables/", arrays_of(_variables(agent)))
    arrays |= prefixed("curve/", {name: np.array(x) for name, x in vars(agent.curve).items()})
    if replay:
        if not hasattr(agent, "_replay"):
            raise UsageError(f"{kind.__name__} has no replay. Leave out replay=True.")
        arrays |= prefixed("replay/", agent._replay.arrays())
    fields, action, stack = agent._spaces
    saved = {
        "kind": kind.__name__,
        "env": agent.env if isinstance(agent.env, str) else None,
        "settings": {x.name: getattr(agent, x.name) for x in dataclasses.fields(agent)[1:]},
        "spaces": (tuple(map(tuple, fields)), action, stack),
        "frozen": frozen_names(_variables(agent)),
        "steps": agent.steps,
        "updates": getattr(agent, "_updates", 0),
        "draws": tuple(int(step.calls) for step in agent._steps),
        "generator": dict(agent._rng.bit_generator.state),
    }
    save_model(agent.policy, path, agent=Extra(saved, arrays))


def load(path: PathLike, env: Any, kinds: Mapping[str, type[Agent]]) -> Agent:
    with opened(path, "agent") as (_, (saved, arrays)):
        fields, action, stack = saved["spaces"]
        spaces = Spaces(tuple(Field(*field) for field in fields), action, stack)
        agent = look_up("agent", saved["kind"], kinds)(spaces, **saved["settings"])
        variables, values = _variables(agent), under("variables/", arrays)
        check_fit(variables, values, "the agent")
        for name, variable in variables.items():
            variable.assign(values[name])
        set_frozen(variables, saved["frozen"])
        agent.steps = whole_number("The number of steps", saved["steps"], 0)
        agent.curve = LearningCurve(**{k: x.tolist() for k, x in under("curve/", arrays).items()})
        agent._rng.bit_generator.state = saved["generator"]
        for step, calls in zip(agent._steps, saved["draws"], strict=True):
            step.calls = whole_number("The number of draws", calls, 0)
        if hasattr(agent, "_updates"):
            agent._updates = whole_number("The number of updates", saved["updates"], 0)
        if hasattr(agent, "_replay") and (replay := under("replay/", arrays)):
            agent._replay.restore(replay)
        # Gymnasium imports the module that an id names before a colon, and loading never imports.
        if isinstance(saved["env"], str) and ":" not in saved["env"]:
            agent.env = saved["env"]
    if env is not None:
        agent.env, agent._training = env, [agent._open(env, agent.envs)]
    return agent


def _variables(agent: Agent) -> dict[str, Variable]:
    groups = agent._variables().items()
    return {f"{group}/{name}": x for group, variables in groups for name, x in variables.items()}
