"""Playing whole episodes."""

from __future__ import annotations

import math

import numpy as np

from netkiln.ir.graph import Array
from netkiln.jit.step import Step
from netkiln.rl.actions import Actions
from netkiln.rl.environments import Environments
from netkiln.rl.steps import Runner


def play(
    environments: Environments, choose: Step, runner: Runner, actions: Actions, episodes: int
) -> Array:
    """Their returns. Each environment has its quota, since the first to end are the short ones."""
    count = environments.count
    returns = np.empty((math.ceil(episodes / count), count))
    done, missing = [0] * count, episodes
    states = runner.first_states(count)
    while missing:
        rows, *states = choose(*runner.one_step(environments.observations, states))
        _, ends = environments.step(actions, rows)
        for state in states:
            state[[*environments.idle, *(end.place for end in ends)]] = 0
        for end in ends:
            if done[end.place] * count + end.place < episodes:
                returns[done[end.place], end.place] = end.score
                done[end.place] += 1
                missing -= 1
    return returns.ravel()[:episodes]
