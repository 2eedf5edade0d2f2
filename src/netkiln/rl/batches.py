"""Several environments that Python steps together, with one meaning for the end of an episode."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln.errors import DataError, UsageError
from netkiln.ir.graph import Array
from netkiln.jit.step import Step
from netkiln.rl import masks
from netkiln.rl.actions import Actions
from netkiln.rl.actors import arguments_for
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.instances import Instances
from netkiln.rl.spaces import Spaces, checked, gymnasium
from netkiln.support import trees

REWARD, TERMINATED, ENDED, VALID = range(4)


class Episode(NamedTuple):
    """One that has ended, in the environment at some place."""

    place: int
    score: float
    length: int


class EnvBatch:
    """`seen` is what to act on: an array for each field and any mask, with a row for each.

    A step gives what was reached ahead of any reset, the `outcome`, and the episodes that ended.
    Its rows are REWARD, TERMINATED, ENDED and VALID, which is 0 in a step that only resets.
    """

    may_idle = False

    def __init__(self, envs: Sequence[Any], count: int, spaces: Spaces) -> None:
        self.envs, self.count, self.spaces = envs, count, spaces
        self.seen: list[Array] = []
        self.has_masks = self.is_running = self.has_time_limit = False
        self.lost_depth = 0
        """How far the episodes had come that an evaluation cut short."""

    def reset(self, seed: int, use_masks: bool | None) -> None:
        """With `use_masks` None, it does if the environment gives any."""
        self._scores, self._starts = np.zeros(self.count), np.zeros(self.count, "int64")
        self._ticks, self._use_masks = 0, use_masks if self.spaces.action.is_discrete else False
        self.seen = self._reset(seed)
        self.is_running = True

    def step(self, actions: Actions, rows: Array) -> tuple[list[Array], Array, list[Episode]]:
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
        return list(map(self._episode, np.flatnonzero(self._ticks - self._starts >= longest)))

    def overlaps(self, other: EnvBatch) -> bool:
        return any(x.unwrapped is y.unwrapped for x in self.envs for y in other.envs)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _reset(self, seed: int) -> list[Array]:
        raise NotImplementedError

    def _outcome(self, rewards: Any, terminated: Any, truncated: Any) -> Array:
        outcome = np.empty((4, self.count), "float32")
        try:
            if not abs(sum(rewards)) < 1e38:
                raise ValueError
            self._scores += rewards
        except (TypeError, ValueError):
            self._scores += (rewards := [_reward(x) for x in rewards])
        self._ticks += 1
        outcome[REWARD], outcome[VALID] = rewards, 1
        if any(terminated) or any(truncated):
            outcome[TERMINATED] = np.ravel(terminated).astype(bool)
            outcome[ENDED] = np.logical_or(outcome[TERMINATED], np.ravel(truncated))
        else:
            outcome[TERMINATED:VALID] = 0
        return outcome

    def _episode(self, place: int, statistics: Any = None) -> Episode:
        """`statistics` are those of `RecordEpisodeStatistics`, which sees rewards unwrapped."""
        score, length = self._scores[place], self._ticks - self._starts[place]
        self._scores[place], self._starts[place] = 0, self._ticks
        if isinstance(statistics, Mapping) and {"r", "l"} <= statistics.keys():
            score, length = (np.ravel(statistics[key])[0] for key in "rl")
        return Episode(place, float(score), int(length))

    def _find_masks(self, are_given: bool) -> None:
        self.has_masks = are_given if self._use_masks is None else self._use_masks

    def _masks(self, given: Sequence[Any]) -> Array:
        """An environment that gives none in some step allows everything."""
        choices = sum(self.spaces.action.counts)
        rows = [np.ones(choices, bool) if x is None else x for x in given]
        return masks.checked_masks(rows, choices, len(rows))

    def _to_act_on(self, seen: list[Array], places: Any = slice(None)) -> list[Array]:
        if self.has_masks:
            masks.require_choice(seen[-1][places], self.spaces.action.counts)
        return seen

    def _refuse_late_mask(self) -> None:
        if self._use_masks is None:
            raise UsageError(
                f"The environment gives info[{masks.KEY!r}] in step, but not in reset. Give it "
                "there too, or pass masks=True or masks=False to the agent."
            )


class Separate(EnvBatch):
    """Plain environments, stepped in a loop that costs less than Gymnasium's vector classes."""

    def __init__(self, envs: Sequence[Any]) -> None:
        first, wrappers = envs[0], gymnasium().wrappers
        super().__init__(envs, len(envs), Spaces.of(first.observation_space, first.action_space))
        field = self.spaces.fields[0]
        self._shape = (self.count, *field.shape)
        self._is_one_array = not field.path and field.dtype == "float32"
        self._steps = [env.step for env in envs]
        self._recorders = [_wrapper(env, wrappers.RecordEpisodeStatistics) for env in envs]
        self.has_time_limit = _wrapper(first, wrappers.TimeLimit) is not None

    def step(self, actions: Actions, rows: Array) -> tuple[list[Array], Array, list[Episode]]:
        results = [step(action) for step, action in zip(self._steps, actions.one_by_one(rows))]
        observations, rewards, terminated, truncated, infos = zip(*results)
        self.seen = reached = self._batched(observations, infos, self.envs)
        outcome, episodes = self._outcome(rewards, terminated, truncated), []
        if any(terminated) or any(truncated):
            self.seen = [x.copy() for x in reached]
            for place in outcome[ENDED].nonzero()[0].tolist():
                episodes += self._begin_anew(place, infos[place])
        if self.has_masks:
            self._to_act_on(self.seen)
        return reached, outcome, episodes

    def attribute(self, name: str) -> Any:
        return _attribute(self.envs[0], name)

    def _reset(self, seed: int) -> list[Array]:
        observations, infos = zip(*(env.reset(seed=seed + i) for i, env in enumerate(self.envs)))
        self._find_masks(_mask_of(self.envs[0], infos[0]) is not None)
        return self._to_act_on(self._batched(observations, infos, self.envs))

    def _begin_anew(self, place: int, info: Any) -> list[Episode]:
        """The episode that ended, unless the recorder counts on, as over the lives of a game."""
        env, recorder = self.envs[place], self._recorders[place]
        episode = self._episode(place, info and info.get("episode"))
        observation, info = env.reset()
        for rows, row in zip(self.seen, self._batched([observation], [info], [env])):
            rows[place] = row[0]
        return [] if recorder and recorder.episode_lengths >= episode.length else [episode]

    def _batched(self, observations: Any, infos: Any, envs: Sequence[Any]) -> list[Array]:
        seen = None
        if self._is_one_array:  # the common case in a microsecond, and all doubt to the full check
            try:
                batch = np.array(observations)
            except ValueError:
                batch = np.empty(0)
            is_usual = batch.dtype.kind == "f" and batch.shape[1:] == self._shape[1:]
            if is_usual and len(batch) == len(envs) and float(np.vdot(batch, batch)) < 1e38:
                seen = [batch.astype("float32", copy=False)]
        if seen is None:
            fields = self.spaces.fields
            seen = [checked(x, list(map(x.pick, observations)), [len(envs)]) for x in fields]
        if self.has_masks:
            seen.append(self._masks(list(map(_mask_of, envs, infos))))
        elif infos[0] and masks.KEY in infos[0]:
            self._refuse_late_mask()
        return seen


class Vector(EnvBatch):
    """A Gymnasium vector environment, in any of its three modes of resetting."""

    def __init__(self, env: Any) -> None:
        spaces = Spaces.of(env.single_observation_space, env.single_action_space)
        super().__init__([env], env.num_envs, spaces)
        # Vector environments of one class may share their metadata, so the attribute comes first.
        mode = env.metadata.get("autoreset_mode", "NextStep")
        mode = getattr(env.unwrapped, "autoreset_mode", mode)
        self._mode = gymnasium().vector.AutoresetMode(mode).value
        self.may_idle, self._resetting = self._mode == "NextStep", list[int]()
        self.has_time_limit = bool(env.spec and env.spec.max_episode_steps)

    def step(self, actions: Actions, rows: Array) -> tuple[list[Array], Array, list[Episode]]:
        observation, rewards, terminated, truncated, info = self.envs[0].step(
            actions.in_space(rows)
        )
        self.seen = reached = self._batched(observation, info)
        outcome, idle = self._outcome(rewards, terminated, truncated), self._resetting
        if idle:
            outcome[:, idle], self._scores[idle], self._starts[idle] = 0, 0, self._ticks
        places, episodes = outcome[ENDED].nonzero()[0].tolist(), []
        if self._mode == "SameStep" and places:
            reached = [x.copy() for x in reached]
        for place in places:
            final = _entry(info, "final_info", place) or {}
            episodes.append(
                self._episode(place, _entry(info, "episode", place) or final.get("episode"))
            )
            if self._mode == "SameStep":
                last = _entry(info, "final_obs", place)
                for rows, field in zip(reached, self.spaces.fields):
                    rows[place] = checked(field, field.pick(last), ())
                if self.has_masks:
                    reached[-1][place] = self._masks([final.get(masks.KEY)])[0]
        if self.may_idle:
            self._resetting = places
            self._to_act_on(self.seen, outcome[ENDED] == 0)
            return reached, outcome, episodes
        if self._mode == "Disabled" and places:
            self.seen = self._batched(
                *self.envs[0].reset(options={"reset_mask": outcome[ENDED] > 0})
            )
            if self.has_masks:
                self.seen[-1][outcome[ENDED] == 0] = reached[-1][outcome[ENDED] == 0]
        self._to_act_on(self.seen)
        return reached, outcome, episodes

    def attribute(self, name: str) -> Any:
        """Asking a worker process for what it lacks would end it."""
        inner = self.envs[0].unwrapped
        if hasattr(inner, name) or not hasattr(inner, "call"):
            return getattr(inner, name, None)
        if not inner.call("has_wrapper_attr", name)[0]:
            return None
        return lambda *arguments: inner.call(name, *arguments)[0]

    def _reset(self, seed: int) -> list[Array]:
        self._resetting = []
        observation, info = self.envs[0].reset(seed=seed)
        self._has_method = self._use_masks is not False and bool(self.attribute(masks.METHOD))
        self._find_masks(self._has_method or _entry(info, masks.KEY, 0) is not None)
        return self._to_act_on(self._batched(observation, info))

    def _batched(self, observation: Any, info: Any) -> list[Array]:
        seen = [checked(x, x.pick(observation), [self.count]) for x in self.spaces.fields]
        if not self.has_masks:
            if _entry(info, masks.KEY, 0) is not None:
                self._refuse_late_mask()
            return seen
        inner, given = (
            self.envs[0].unwrapped,
            [_entry(info, masks.KEY, i) for i in range(self.count)],
        )
        if self._has_method and any(x is None for x in given):
            own = getattr(inner, masks.METHOD, None)
            given = own() if own else inner.call(masks.METHOD)
        return [*seen, self._masks(given)]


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
        episodes = list(map(self._episode, outcome[ENDED].nonzero()[0].tolist()))
        return self._arrays(step.reached), outcome, episodes

    def attribute(self, name: str) -> Any:
        first = self.environments[0]
        return getattr(first.to_gymnasium(), name) if hasattr(first, name) else None

    def _reset(self, seed: int) -> list[Array]:
        self._find_masks(self.instances.has_masks)
        self._first.seed, self._first.calls, self._next.seed, self._next.calls = seed, 0, seed, 1
        return self._arrays(self._first())

    def _arrays(self, seen: Any) -> list[Array]:
        if self.has_masks and seen.mask is None:
            return [*seen.inputs, self._masks([None] * self.count)]
        return trees.leaves(seen if self.has_masks else seen.inputs)


def _entry(info: Any, key: str, place: int) -> Any:
    """One environment's part of a vector's info, which is a dict of arrays or a list of dicts."""
    if not isinstance(info, Mapping):
        return info[place].get(key)
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][place]):
        return None
    if not isinstance(values := info[key], Mapping):
        return values[place]
    return {name: _entry(values, name, place) for name in values if not str(name).startswith("_")}


def _wrappers(env: Any) -> Iterator[Any]:
    while env is not env.unwrapped:
        yield env
        env = env.env


def _wrapper(env: Any, kind: type) -> Any:
    return next((x for x in _wrappers(env) if isinstance(x, kind)), None)


def _attribute(env: Any, name: str) -> Any:
    owners = (x for x in (*_wrappers(env), env.unwrapped) if hasattr(x, name))
    return getattr(next(owners, None), name, None)


def _mask_of(env: Any, info: Any) -> Any:
    if info and masks.KEY in info:
        return info[masks.KEY]
    method = _attribute(env, masks.METHOD)
    return method() if callable(method) else None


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
