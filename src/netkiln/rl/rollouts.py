"""Stretches of experience under the current policy, and their advantages."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from netkiln.ir.graph import Array
from netkiln.rl.actions import Actions
from netkiln.rl.environments import End, Environments
from netkiln.rl.steps import Runner


class Rollout(NamedTuple):
    """Flags and rewards are (step, environment). The other arrays have a row for each of those.

    `observations` and `states` go on with a row for each environment after the last step, and
    then with one for the true last observation of each episode in `cut`, which a time limit ended.
    """

    observations: list[Array]
    states: list[Array]
    actions: Array
    rewards: Array
    terminated: Array
    ended: Array
    valid: Array
    cut: list[int]
    ends: list[tuple[int, list[End]]]

    def advantages(self, values: Array, gamma: float, gae_lambda: float) -> tuple[Array, Array]:
        """Generalised advantages and the value targets, from the value of every row."""
        size, width = self.rewards.size, self.rewards.shape[1]
        following = values[width : size + width].copy()
        following[self.cut] = values[size + width :]
        following[self.terminated.ravel()] = 0
        deltas = self.rewards + (gamma * following - values[:size]).reshape(-1, width)
        decays = np.where(self.ended, np.float32(0), np.float32(gamma * gae_lambda))
        later = deltas[-1]
        for delta, decay in zip(deltas[-2::-1], decays[-2::-1]):
            delta += decay * later
            later = delta
        return deltas.ravel(), deltas.ravel() + values[:size]

    def sequences(self, length: int) -> tuple[Array, Array]:
        """The rows, as runs of at most `length` steps of one episode, and which are not padding."""
        steps, width = self.rewards.shape
        runs: list[list[int]] = []
        for place in range(width):
            run: list[int] = []
            for step in np.flatnonzero(self.valid[:, place]).tolist():
                run.append(step * width + place)
                if len(run) == length or self.ended[step, place] or step == steps - 1:
                    runs.append(run)
                    run = []
        longest = max(map(len, runs))
        rows = np.array([run + run[-1:] * (longest - len(run)) for run in runs])
        return rows, np.arange(longest) < np.array([[len(run)] for run in runs])


class Collector:
    """Plays in some environments, and carries their episodes on from one rollout to the next."""

    def __init__(self, environments: Environments, runner: Runner, actions: Actions) -> None:
        self.environments, self._runner, self._actions = environments, runner, actions

    def restart(self, seed: int) -> None:
        self.environments.reset(seed)
        self.reward_sums = np.zeros(self.environments.count)
        self._states = self._runner.first_states(self.environments.count)

    def collect(self, choose: Callable[..., list[Array]], steps: int) -> Rollout:
        environments, states, one_step = self.environments, self._states, self._runner.one_step
        width = environments.count
        terminated, ended, idle = np.zeros((3, steps, width), bool)
        seen, last_seen, actions, rewards, cut, all_ends = [], [], [], [], [], []
        for step in range(steps):
            seen.append(environments.observations + states)
            rows, *states = choose(*one_step(environments.observations, states))
            reward, ends = environments.step(self._actions, rows)
            actions.append(rows)
            rewards.append(reward)
            if ends:
                all_ends.append((step, ends))
            for end in ends:
                ended[step, end.place], terminated[step, end.place] = True, end.terminated
                if not end.terminated:
                    cut.append(step * width + end.place)
                    last = end.observation + [state[end.place].copy() for state in states]
                    last_seen.append([x[None] for x in last])
            for place in environments.idle:
                idle[step, place] = True
            for state in states:
                state[ended[step] | idle[step]] = 0
        self._states = states
        columns = zip(*seen, environments.observations + states, *last_seen)
        joined, fields = [np.concatenate(column) for column in columns], self._runner.fields
        return Rollout(
            *(joined[:fields], joined[fields:], np.concatenate(actions)),
            *(np.array(rewards, "float32"), terminated, ended, ~idle),
            *(cut, all_ends),
        )
