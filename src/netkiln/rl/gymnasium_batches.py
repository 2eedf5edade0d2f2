"""Gymnasium's environments as a batch: several plain ones, or a vector one."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netkiln.errors import UsageError
from netkiln.ir.graph import Array
from netkiln.rl import masks
from netkiln.rl.actions import Actions
from netkiln.rl.batches import ENDED, EnvBatch, Episode, ended
from netkiln.rl.spaces import Spaces, checked, gymnasium

RESET = "observation", "info"
STEP = "observation", "reward", "terminated", "truncated", "info"
RECORDED_STEPS = "episode_lengths"
"""Where `RecordEpisodeStatistics` counts. It goes on over a reset that only costs a game a life."""


class GymnasiumBatch(EnvBatch):
    """What the two kinds check alike."""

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


class Separate(GymnasiumBatch):
    """Plain environments, stepped in a loop that costs less than Gymnasium's vector classes."""

    def __init__(self, envs: Sequence[Any]) -> None:
        first = envs[0]
        super().__init__(envs, len(envs), Spaces.of(first.observation_space, first.action_space))
        field = self.spaces.fields[0]
        self._is_one_array = not field.path and field.dtype == "float32"
        self._steps = [env.step for env in envs]
        self._has_recorder = _attribute(first, RECORDED_STEPS) is not None
        limit = gymnasium().wrappers.TimeLimit
        self.has_time_limit = any(isinstance(x, limit) for x in _layers(first))

    def step(self, actions: Actions, rows: Array) -> tuple[list[Array], Array, list[Episode]]:
        results = [step(action) for step, action in zip(self._steps, actions.one_by_one(rows))]
        observations, rewards, terminated, truncated, infos = _columns(results, STEP)
        self.seen = reached = self._batched(observations, infos, self.envs)
        outcome, episodes = self._outcome(rewards, terminated, truncated), []
        if any(terminated) or any(truncated):
            self.seen = [x.copy() for x in reached]
            for place in ended(outcome):
                episodes += self._begin_anew(place, infos[place])
        if self.has_masks:
            self._to_act_on(self.seen)
        return reached, outcome, episodes

    def attribute(self, name: str) -> Any:
        return _attribute(self.envs[0], name)

    def _reset(self, seed: int) -> list[Array]:
        results = [env.reset(seed=seed + i) for i, env in enumerate(self.envs)]
        observations, infos = _columns(results, RESET)
        self._find_masks(_mask_of(self.envs[0], infos[0]) is not None)
        return self._to_act_on(self._batched(observations, infos, self.envs))

    def _begin_anew(self, place: int, last_info: Any) -> list[Episode]:
        """The episode that ended, unless that was only a life."""
        env, counted, recorded = self.envs[place], self._episode(place), _recorded(place, last_info)
        observation, info = env.reset()
        for rows, row in zip(self.seen, self._batched([observation], [info], [env])):
            rows[place] = row[0]
        if recorded or not self._has_recorder:
            return [recorded or counted]
        return [counted] if (_attribute(env, RECORDED_STEPS) or 0) < counted.length else []

    def _batched(self, observations: Any, infos: Any, envs: Sequence[Any]) -> list[Array]:
        fields, count = self.spaces.fields, len(envs)
        seen = _plain_floats(observations, (count, *fields[0].shape)) if self._is_one_array else []
        seen = seen or [checked(x, list(map(x.pick, observations)), [count]) for x in fields]
        if self.has_masks:
            seen.append(self._masks(list(map(_mask_of, envs, infos))))
        elif infos[0] and masks.KEY in infos[0]:
            self._refuse_late_mask()
        return seen


class Vector(GymnasiumBatch):
    """A Gymnasium vector environment, in any of its three modes of resetting."""

    def __init__(self, env: Any) -> None:
        spaces = Spaces.of(env.single_observation_space, env.single_action_space)
        super().__init__([env], env.num_envs, spaces)
        self._env, self._inner = env, env.unwrapped
        # Vector environments of one class may share their metadata, so the attribute comes first.
        mode = env.metadata.get("autoreset_mode", "NextStep")
        mode = getattr(self._inner, "autoreset_mode", mode)
        self._mode = gymnasium().vector.AutoresetMode(mode).value
        self.may_idle = self._mode == "NextStep"
        self.has_time_limit = bool(env.spec and env.spec.max_episode_steps)
        self._resetting: list[int] = []
        self._doubtful: list[Episode] = []
        self._has_recorder = self._members_have(RECORDED_STEPS)
        has_own_method = _attribute(env, masks.METHOD) is not None
        self._has_method = has_own_method or self._members_have(masks.METHOD)

    def step(self, actions: Actions, rows: Array) -> tuple[list[Array], Array, list[Episode]]:
        observation, rewards, terminated, truncated, info = self._env.step(actions.in_space(rows))
        self.seen = reached = self._batched(observation, info)
        outcome, episodes = self._outcome(rewards, terminated, truncated), []
        if idle := self._resetting:
            outcome[:, idle], self._scores[idle], self._starts[idle] = 0, 0, self._ticks
            episodes = self._settled()
        places, goes_on = ended(outcome), outcome[ENDED] == 0
        infos = {place: _info_at(info, place) for place in places}
        episodes += [x for place in places for x in self._finish(place, infos[place])]
        if self.may_idle:
            self._resetting = places
        elif places:
            if self._mode == "SameStep":
                reached = self._with_last(reached, infos)
            else:
                self._reset_others(goes_on)
            episodes += self._settled()
        self._to_act_on(self.seen, goes_on if self.may_idle else slice(None))
        return reached, outcome, episodes

    def attribute(self, name: str) -> Any:
        """One in a worker process is made again here, since an error there would end it."""
        own = _attribute(self._env, name)
        if own is not None or not self._members_have(name):
            return own
        if hasattr(self._inner, "envs"):
            return _attribute(self._inner.envs[0], name)
        with self._inner.env_fns[0]() as env:
            return _attribute(env, name)

    def _members_have(self, name: str) -> bool:
        """Asking a worker process for what it lacks would end it."""
        return hasattr(self._inner, "call") and all(self._inner.call("has_wrapper_attr", name))

    def _reset(self, seed: int) -> list[Array]:
        self._resetting, self._doubtful = [], []
        observation, info = self._env.reset(seed=seed)
        self._find_masks(self._has_method or _entry(info, masks.KEY, 0) is not None)
        return self._to_act_on(self._batched(observation, info))

    def _reset_others(self, goes_on: Array) -> None:
        before = self.seen
        self.seen = self._batched(*self._env.reset(options={"reset_mask": ~goes_on}))
        for rows, kept in zip(self.seen, before):
            rows[goes_on] = kept[goes_on]

    def _with_last(self, seen: list[Array], infos: Mapping[int, Any]) -> list[Array]:
        """With the last observations of episodes in place of the first of those that follow."""
        reached = [x.copy() for x in seen]
        for place, info in infos.items():
            for rows, field in zip(reached, self.spaces.fields):
                rows[place] = checked(field, field.pick(info.get("final_obs")), ())
            if self.has_masks:
                reached[-1][place] = self._masks([(info.get("final_info") or {}).get(masks.KEY)])[0]
        return reached

    def _finish(self, place: int, info: Mapping[str, Any]) -> list[Episode]:
        """The episode that ended. If that may be only a life, it waits for the reset."""
        counted = self._episode(place)
        recorded = _recorded(place, info.get("final_info")) or _recorded(place, info)
        if recorded or not self._has_recorder:
            return [recorded or counted]
        self._doubtful.append(counted)
        return []

    def _settled(self) -> list[Episode]:
        doubtful, self._doubtful = self._doubtful, []
        steps = self._inner.call(RECORDED_STEPS) if doubtful else ()
        return [x for x in doubtful if steps[x.place] < x.length]

    def _batched(self, observation: Any, info: Any) -> list[Array]:
        seen = [checked(x, x.pick(observation), [self.count]) for x in self.spaces.fields]
        if not self.has_masks:
            if _entry(info, masks.KEY, 0) is not None:
                self._refuse_late_mask()
            return seen
        given = [_entry(info, masks.KEY, place) for place in range(self.count)]
        if self._has_method and any(x is None for x in given):
            own = _mask_of(self._env, None)
            given = self._inner.call(masks.METHOD) if own is None else own
        return [*seen, self._masks(given)]


def _columns(results: Sequence[Any], names: Sequence[str]) -> Iterator[Any]:
    if not isinstance(results[0], (tuple, list)) or len(results[0]) != len(names):
        raise UsageError(
            f"An environment's {'step' if names is STEP else 'reset'} must give "
            f"({', '.join(names)}), as in Gymnasium, but gave {reprlib.repr(results[0])}."
        )
    return zip(*results)


def _plain_floats(observations: Any, shape: tuple[int, ...]) -> list[Array]:
    """The common case in a microsecond. In any doubt it gives nothing."""
    try:
        batch = np.array(observations)
    except ValueError:
        return []
    is_plain = batch.dtype.kind == "f" and batch.shape == shape
    is_finite = is_plain and float(np.vdot(batch, batch)) < 1e38
    return [batch.astype("float32", copy=False)] if is_finite else []


def _recorded(place: int, info: Any) -> Episode | None:
    """What `RecordEpisodeStatistics` gives under any key. It sees the rewards of inner wrappers."""
    for x in (info or {}).values():
        if isinstance(x, Mapping) and x.get("r") is not None and x.get("l") is not None:
            return Episode(place, float(np.ravel(x["r"])[0]), int(np.ravel(x["l"])[0]))
    return None


def _info_at(info: Any, place: int) -> Mapping[str, Any]:
    """One environment's part of a vector's info, which is a dict of arrays or a list of dicts."""
    keys = info if isinstance(info, Mapping) else info[place]
    return {key: _entry(info, key, place) for key in keys if not str(key).startswith("_")}


def _entry(info: Any, key: str, place: int) -> Any:
    if not isinstance(info, Mapping):
        return info[place].get(key)
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][place]):
        return None
    if isinstance(values := info[key], Mapping):
        return _info_at(values, place)
    has_rows = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    return values[place] if has_rows and place < len(values) else None


def _layers(env: Any) -> Iterator[Any]:
    """Its wrappers from the outside in, and then the environment itself."""
    yield env
    if env is not env.unwrapped:
        yield from _layers(env.env)


def _attribute(env: Any, name: str) -> Any:
    return next((getattr(x, name) for x in _layers(env) if hasattr(x, name)), None)


def _mask_of(env: Any, info: Any) -> Any:
    if info and masks.KEY in info:
        return info[masks.KEY]
    own = _attribute(env, masks.METHOD)
    return own() if callable(own) else own
