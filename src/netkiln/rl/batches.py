"""Several environments that Python steps together, with one meaning for the end of an episode."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln.errors import DataError
from netkiln.ir.graph import Array
from netkiln.jit.step import Step
from netkiln.rl.actions import Actions
from netkiln.rl.actors import arguments_for
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.instances import Instances, Seen
from netkiln.rl.masks import checked_masks
from netkiln.rl.spaces import Spaces

REWARD, TERMINATED, ENDED, VALID = range(4)
"""The rows of a step's outcome. VALID is 0 where an environment only reset."""


class Episode(NamedTuple):
    """One that has ended, in the environment at some place."""

    place: int
    score: float
    length: int


class EnvBatch:
    """`seen` is what to act on: an array for each field and any mask, with a row for each."""

    may_idle = False
    """Whether an environment may spend a step on resetting."""

    def __init__(self, envs: Sequence[Any], count: int, spaces: Spaces) -> None:
        self.envs, self.count, self.spaces = envs, count, spaces
        self.seen: list[Array] = []
        self.has_masks = self.is_running = self.has_time_limit = False
        self.lost_depth = 0
        """How far the episodes had come that an evaluation cut short."""

    def reset(self, seed: int, use_masks: bool | None) -> None:
        """With `use_masks` None, it does if the environment gives any."""
        self._scores, self._starts = np.zeros(self.count), np.zeros(self.count, "int64")
        self._ticks = 0
        self._use_masks = use_masks if self.spaces.action.is_discrete else False
        self.seen = self._reset(seed)
        self.is_running = True

    def step(self, actions: Actions, rows: Array) -> tuple[list[Array], Array, list[Episode]]:
        """What was reached ahead of any reset, the outcome, and the episodes that ended."""
        raise NotImplementedError

    def attribute(self, name: str) -> Any:
        """That of the first environment, through any wrappers, or None."""
        raise NotImplementedError

    @property
    def depth(self) -> int:
        """The steps of the longest running episode."""
        return self._ticks - int(self._starts.min()) if self.is_running else self.lost_depth

    def cut_at(self, longest: float) -> list[Episode]:
        """The running episodes that have so many steps."""
        if self._ticks < longest:
            return []
        places = np.flatnonzero(self._ticks - self._starts >= longest)
        return list(map(self._episode, places.tolist()))

    def overlaps(self, other: EnvBatch) -> bool:
        return any(x.unwrapped is y.unwrapped for x in self.envs for y in other.envs)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _reset(self, seed: int) -> list[Array]:
        raise NotImplementedError

    def _outcome(self, rewards: Any, terminated: Any, truncated: Any) -> Array:
        """That of a step, which it also adds to the running episodes."""
        try:  # the common case at once, and all doubt to the full check
            if not abs(sum(rewards)) < 1e38:
                raise ValueError
            self._scores += rewards
        except (TypeError, ValueError):
            self._scores += (rewards := list(map(_checked_reward, rewards)))
        self._ticks += 1
        outcome = np.zeros((4, self.count), "float32")
        outcome[REWARD], outcome[VALID] = rewards, 1
        if any(terminated) or any(truncated):
            outcome[TERMINATED] = np.ravel(terminated).astype(bool)
            outcome[ENDED] = np.logical_or(outcome[TERMINATED], np.ravel(truncated))
        return outcome

    def _episode(self, place: int) -> Episode:
        """The one that is running there. The count starts again."""
        episode = Episode(place, float(self._scores[place]), int(self._ticks - self._starts[place]))
        self._scores[place], self._starts[place] = 0, self._ticks
        return episode

    def _find_masks(self, are_given: bool) -> None:
        self.has_masks = are_given if self._use_masks is None else self._use_masks

    def _masks(self, given: Sequence[Any]) -> Array:
        """An environment that gives none in some step allows everything."""
        choices = sum(self.spaces.action.counts)
        rows = [np.ones(choices, bool) if x is None else x for x in given]
        return checked_masks(rows, choices, len(rows))


class OnTensors(EnvBatch):
    """Environments on tensors. Training steps their `instances` in its own compiled loop."""

    def __init__(self, environments: Sequence[Environment]) -> None:
        self.environments, first = list(environments), environments[0]
        self.instances = Instances(environments)
        spaces = Spaces.of(first.observation_space, first.action_space)
        super().__init__([], len(environments), spaces)
        self.has_time_limit = all(x.time_limit for x in environments)
        self._first = Step(self.instances.reset, ())
        self._next = Step(self.instances.step, arguments_for(["N C"]))

    def step(self, actions: Actions, rows: Array) -> tuple[list[Array], Array, list[Episode]]:
        step = self._next(actions.in_space(rows).reshape(self.count, -1))
        outcome = self._outcome(step.reward, step.terminated, step.truncated)
        self.seen = self._arrays(step.following)
        return self._arrays(step.reached), outcome, list(map(self._episode, ended(outcome)))

    def attribute(self, name: str) -> Any:
        first = self.environments[0]
        return getattr(first.to_gymnasium(), name) if hasattr(first, name) else None

    def _reset(self, seed: int) -> list[Array]:
        self._find_masks(self.instances.has_masks)
        self._first.seed = self._next.seed = seed
        self._first.calls, self._next.calls = 0, 1
        return self._arrays(self._first())

    def _arrays(self, seen: Seen) -> list[Any]:
        if not self.has_masks:
            return list(seen.inputs)
        return [*seen.inputs, self._masks([None] * self.count) if seen.mask is None else seen.mask]


def ended(outcome: Array) -> list[int]:
    """The places of the environments whose episodes ended in a step."""
    places: list[int] = outcome[ENDED].nonzero()[0].tolist()
    return places


def _checked_reward(value: Any) -> float:
    try:
        reward = float(value.item() if type(value) is np.ndarray else value)
    except (TypeError, ValueError):
        reward = math.nan
    if not abs(reward) < 3e38:
        raise DataError(
            f"A reward must be one finite number within float32, but the environment gave "
            f"{value!r}. Mend it, or replace such values with gymnasium.wrappers.TransformReward."
        )
    return reward
