"""Hindsight replay (Andrychowicz et al., 2017): steps are stored again with other goals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netkiln.errors import DataError, UsageError
from netkiln.ir.graph import Array
from netkiln.jit.step import Step
from netkiln.rl.actors import arguments_for
from netkiln.rl.batches import EnvBatch
from netkiln.rl.replay import Ring
from netkiln.rl.spaces import SpaceField
from netkiln.rl.transitions import Observation, Transition
from netkiln.support import trees

RELABEL_STEPS = 200
GOALS = "achieved_goal", "desired_goal"


class Hindsight:
    """It works between the calls of the loop, since an environment's rewards are NumPy's."""

    def __init__(self, fields: Sequence[SpaceField], goals: int, gamma: float, seed: int) -> None:
        places = {field.name: place for place, field in enumerate(fields)}
        if not places.keys() >= set(GOALS):
            raise UsageError(
                f"hindsight needs a Dict of observations with the arrays {GOALS[0]!r} and "
                f"{GOALS[1]!r}, but its parts are {list(places)}."
            )
        self._achieved, self._desired = (places[name] for name in GOALS)
        self._goals, self._gamma, self._seed = goals, gamma, seed
        self._waiting = np.zeros(0, "int64")
        """The numbers of the steps whose episodes are running."""
        self._seen: int | None = None
        """The number of the first step that is new."""
        self._arrivals = np.zeros(2, "int64")
        """How many steps that reached their real goal went on, and how many terminated."""

    def open(self, envs: EnvBatch, ring: Ring) -> None:
        self._reward, self._terminated = map(
            envs.attribute, ("compute_reward", "compute_terminated")
        )
        if self._reward is None:
            raise UsageError(
                "hindsight needs an environment with the method compute_reward(achieved_goal, "
                "desired_goal, info), as those of Gymnasium-Robotics have."
            )
        self._ring = ring
        self._read = Step(ring.read, arguments_for(["N"], any_count=True))
        if self._seen is None or self._seen > ring.written.cell.item():
            self._waiting, self._seen = self._waiting[:0], ring.written.cell.item()

    def relabel(self) -> None:
        """Add the steps of the episodes that have ended, each with goals from later in its own."""
        ring, written = self._ring, self._ring.written.cell.item()
        numbers = np.concatenate([self._waiting, np.arange(self._seen or 0, written)])
        numbers = numbers[numbers >= written - ring.capacity]
        # Following each link to its end, by doubling, gives the last step of each episode.
        last = np.searchsorted(
            numbers, numbers + abs(ring.gaps.cell.array[numbers % ring.capacity])
        )
        for _ in range(len(numbers).bit_length()):
            last = last[last]
        assert ring.latest is not None
        has_ended = ~np.isin(numbers[last], ring.latest.numpy())
        order = np.argsort(last[has_ended], kind="stable")
        rows, episode = numbers[has_ended][order] % ring.capacity, last[has_ended][order]
        if len(rows):
            steps = np.arange(len(rows)).repeat(self._goals)
            ends = np.searchsorted(episode, episode[steps], "right")
            later = np.random.default_rng([self._seed, written]).integers(steps, ends)
            ring.extend(self._with_goals(self._read(rows), steps, later))
        self._waiting, self._seen = numbers[~has_ended], ring.written.cell.item()

    def arrays(self) -> dict[str, Array]:
        if self._seen is None:
            return {}
        return {"waiting": np.append(self._waiting, self._seen), "arrivals": self._arrivals}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        if "waiting" in arrays:
            self._waiting, self._seen = arrays["waiting"][:-1], int(arrays["waiting"][-1])
            self._arrivals = arrays["arrivals"]

    def _with_goals(self, played: Any, steps: Array, later: Array) -> Transition:
        achieved = played.next_observation.inputs[self._achieved]
        rewards = _computed(self._reward, achieved, played.observation.inputs[self._desired])
        if not (is_same := np.isclose(rewards, played.reward, 1e-3, 1e-4)).mean() > 0.9:
            row = is_same.argmin()
            raise DataError(
                f"hindsight needs rewards that follow from the goals, but a step paid "
                f"{played.reward[row]:g} where compute_reward gives {rewards[row]:g}. Remove any "
                "wrapper that changes rewards or goals, or give it a compute_reward of its own."
            )
        again = trees.like(played, (x[steps] for x in trees.leaves(played)))
        goals = achieved[later]
        rewards = _computed(self._reward, achieved[steps], goals)
        if self._terminated is None:
            terminates = (rewards == 0) & self._ends_on_arrival(played, achieved)
        else:
            terminates = _computed(self._terminated, achieved[steps], goals) > 0

        def aiming(seen: Observation) -> Observation:
            inputs = (goals if i == self._desired else x for i, x in enumerate(seen.inputs))
            return seen._replace(inputs=tuple(inputs))

        relabelled: Transition = again._replace(
            observation=aiming(again.observation),
            next_observation=aiming(again.next_observation),
            reward=rewards,
            discount=np.where(terminates, np.float32(0), again.discount),
        )
        return relabelled

    def _ends_on_arrival(self, played: Any, achieved: Array) -> bool:
        """Whether a goal is where steps cost nothing, and each real arrival so far terminated."""
        if _computed(self._reward, achieved, achieved).any():
            return False
        has_ended = played.discount[played.reward == 0] == 0
        went_on, ended = self._arrivals = self._arrivals + np.bincount(has_ended, minlength=2)
        return bool(ended and not went_on)


def _computed(function: Any, achieved: Array, desired: Array) -> Array:
    """One number for each pair of goals, from a function that takes batches or only one pair."""
    try:
        found = np.asarray(function(achieved, desired, np.array([{}] * len(achieved))), "float32")
    except (AttributeError, LookupError, TypeError, ValueError):
        found = np.empty(0)
    try:
        if found.shape != (len(achieved),) or len(achieved) in achieved.shape[1:]:
            found = np.array([function(*pair, {}) for pair in zip(achieved, desired)], "float32")
    except KeyError as error:
        raise UsageError(
            f"hindsight keeps no info, but the environment's {function.__name__} reads {error} "
            "from it. Put that into the goals."
        ) from None
    return found.reshape(len(achieved))
