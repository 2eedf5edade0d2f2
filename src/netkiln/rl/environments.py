"""Several environments that step together, with one meaning for the end of an episode."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln.errors import DataError, UsageError
from netkiln.ir.graph import Array
from netkiln.rl.actions import Actions
from netkiln.rl.spaces import Spaces, action_of, checked, fields_of, gymnasium


class End(NamedTuple):
    """The end of an episode, with its true last observation. A time limit has not `terminated`."""

    place: int
    terminated: bool
    observation: list[Array]
    score: float
    length: int


class Environments:
    """`observations` has an array for each field, with a row for each environment.

    After a step, `idle` lists those that ignored their action and only began a new episode, and
    `resetting` those that will do so in the next.
    """

    def __init__(self, envs: Sequence[Any], count: int, observed: Any, acted: Any) -> None:
        self.envs, self.count = envs, count
        self.fields = fields_of(observed)
        self.spaces = Spaces(self.fields, action_of(acted))
        self.observations: list[Array] = []
        self.idle: Sequence[int] = ()
        self.resetting: Sequence[int] = ()
        self.is_running = False

    def reset(self, seed: int) -> None:
        self._scores, self._starts, self._clock = [0.0] * self.count, [0] * self.count, 0
        self.observations = self._reset(seed)
        self.is_running = True

    def step(self, actions: Actions, rows: Array) -> tuple[list[float], list[End]]:
        raise NotImplementedError

    def overlaps(self, other: Environments) -> bool:
        return any(x.unwrapped is y.unwrapped for x in self.envs for y in other.envs)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _reset(self, seed: int) -> list[Array]:
        raise NotImplementedError

    def _end(self, place: int, terminated: bool, observation: Any) -> End:
        last = [checked(field, field.pick(observation), ()) for field in self.fields]
        return self._close_episode(place, terminated, last)

    def _close_episode(self, place: int, terminated: bool, last: list[Array]) -> End:
        length = self._clock - self._starts[place]
        end = End(place, bool(terminated), last, self._scores[place], length)
        self._scores[place], self._starts[place] = 0.0, self._clock
        return end


class Separate(Environments):
    """Plain environments, stepped in a loop that costs less than Gymnasium's vector classes."""

    def __init__(self, envs: Sequence[Any]) -> None:
        super().__init__(envs, len(envs), envs[0].observation_space, envs[0].action_space)
        field = self.fields[0]
        self._shape = (self.count, *field.shape)
        self._is_one_array = not field.path and field.dtype == "float32"

    def step(self, actions: Actions, rows: Array) -> tuple[list[float], list[End]]:
        observations, rewards, ends, scores = [], list[float](), [], self._scores
        self._clock += 1
        for place, (env, action) in enumerate(zip(self.envs, actions.one_by_one(rows))):
            observation, reward, terminated, truncated, _ = env.step(action)
            rewards.append(reward := _reward(reward))
            scores[place] += reward
            if terminated or truncated:
                ends.append(self._end(place, terminated, observation))
                observation = env.reset()[0]
            observations.append(observation)
        self.observations = self._batched(observations)
        return rewards, ends

    def _reset(self, seed: int) -> list[Array]:
        return self._batched([env.reset(seed=seed + i)[0] for i, env in enumerate(self.envs)])

    def _batched(self, observations: list[Any]) -> list[Array]:
        if self._is_one_array:  # the common case in a microsecond, and all doubt to the full check
            try:
                batch = np.array(observations)
            except ValueError:
                batch = np.empty(0)
            is_usual = batch.dtype.kind == "f" and batch.shape == self._shape
            if is_usual and float(np.vdot(batch, batch)) < 1e38:
                return [batch.astype("float32", copy=False)]
        return [checked(x, list(map(x.pick, observations)), [self.count]) for x in self.fields]


class Vector(Environments):
    """A Gymnasium vector environment, in any of its three modes of resetting."""

    def __init__(self, env: Any) -> None:
        super().__init__([env], env.num_envs, env.single_observation_space, env.single_action_space)
        # Vector environments of one class may share their metadata, so the attribute comes first.
        mode = env.metadata.get("autoreset_mode", "NextStep")
        mode = getattr(env.unwrapped, "autoreset_mode", mode)
        self._mode = gymnasium().vector.AutoresetMode(mode).value

    def step(self, actions: Actions, rows: Array) -> tuple[list[float], list[End]]:
        observation, given, terminated, truncated, info = self.envs[0].step(actions.in_space(rows))
        self._clock += 1
        self.observations, self.idle = self._batched(observation), self.resetting
        rewards = [_reward(reward) for reward in given]
        for place in self.idle:
            rewards[place], self._starts[place] = 0.0, self._clock
        self._scores = [score + reward for score, reward in zip(self._scores, rewards)]
        ended = np.logical_or(terminated, truncated)
        places = np.flatnonzero(ended).tolist()
        if self._mode == "SameStep":
            return rewards, [self._end(i, terminated[i], info["final_obs"][i]) for i in places]
        ends = [
            self._close_episode(i, terminated[i], [x[i] for x in self.observations]) for i in places
        ]
        if self._mode == "NextStep":
            self.resetting = places
        elif places:
            self.observations = self._batched(self.envs[0].reset(options={"reset_mask": ended})[0])
        return rewards, ends

    def _reset(self, seed: int) -> list[Array]:
        self.resetting = []
        return self._batched(self.envs[0].reset(seed=seed)[0])

    def _batched(self, observation: Any) -> list[Array]:
        return [checked(field, field.pick(observation), [self.count]) for field in self.fields]


def opened(source: Any, count: int | None, usual: int) -> Environments:
    """`count` environments, or the `usual` number, of an id or a function; or the one given."""
    gym = gymnasium()
    is_recipe = isinstance(source, str) or callable(source)
    first = _made(source) if is_recipe else source
    if isinstance(first, gym.vector.VectorEnv):
        environments: Environments = Vector(first)
    elif isinstance(first, gym.Env):
        envs = [first, *(_made(source) for _ in range((count or usual) - 1 if is_recipe else 0))]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError("The function must make a new environment each time it is called.")
        environments = Separate(envs)
    else:
        raise UsageError(
            'Expected an id such as "CartPole-v1", a Gymnasium environment, or a function that '
            f"makes one, but got {first!r}."
        )
    if count not in (None, environments.count):
        raise UsageError(
            f"envs is {count}, but the environment given runs {environments.count}. Leave out "
            "envs, or pass a function that makes one environment."
        )
    return environments


def _made(source: Any) -> Any:
    if not isinstance(source, str):
        return source()
    try:
        return gymnasium().make(source)
    except gymnasium().error.Error as error:
        raise UsageError(f"Cannot make the environment {source!r}: {error}") from None


def _reward(value: Any) -> float:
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
