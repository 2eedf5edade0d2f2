"""An environment on tensors as a `gymnasium.Env`. Importing this file imports Gymnasium."""

from __future__ import annotations

import copy
import functools
import math
import reprlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from netkiln import ops
from netkiln.data.arrays import clean
from netkiln.data.padding import Argument
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.jit.step import Step
from netkiln.rl.envs.dynamics import Dynamics, Parts
from netkiln.support import trees
from netkiln.support.arguments import listing
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable


class GymnasiumEnv(gymnasium.Env[Any, Any]):
    """One instance of `environment`. A step is one call of compiled code."""

    def __init__(self, environment: Any, render_mode: str | None = None) -> None:
        modes = ["rgb_array"] if hasattr(environment, "draw") else []
        if render_mode not in (None, "rgb_array"):
            raise UsageError(f'render_mode is None, "rgb_array" or "human", not {render_mode!r}.')
        if render_mode and not modes:
            raise UsageError(
                f"To be rendered, {type(environment).__name__} needs draw(self, state)."
            )
        self.environment, self.render_mode = environment, render_mode
        self.metadata = {"render_modes": modes, "render_fps": environment.render_fps}
        self.elapsed: int | None = None
        """The steps that the episode has had. None before the first one begins."""
        self._dynamics = dynamics = Dynamics(environment)
        # A space has a random generator, which a class attribute would share with all others.
        self.observation_space = copy.deepcopy(dynamics.observation_space)
        self.action_space = copy.deepcopy(dynamics.action_space)
        self._state = {
            name: Variable(np.zeros(x.node.shape, x.dtype), x.axes, dtype=x.dtype, name=name)
            for name, x in dynamics.types.items()
        }
        self._reset = Step(self._traced_reset, [])
        self._step = Step(self._traced_step, [Argument.parse("action", "C")])
        best = dynamics.action
        is_scalar = best.is_discrete and not best.shape
        choices = range(int(best.low[0]), int(best.high[0]) + 1) if is_scalar else ()
        self._choices = {x: np.array([x], "int64") for x in choices[:1024]}

    def __repr__(self) -> str:
        return f"{self.environment!r}.to_gymnasium()"

    __str__ = __repr__

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise UsageError(
                f"{self._dynamics.name} takes no options. Reset it, then set env.state."
            )
        super().reset(seed=seed)
        for step in (self._reset, self._step):
            step.seed, step.calls = int(self.np_random.integers(2**63)), 0
        arrays = self._reset()
        self.elapsed = 0
        return self._observation_and_info(arrays)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        elapsed = self._elapsed() + 1
        reward, terminated, *arrays = self._step(self._flat(action))
        self.elapsed, limit = elapsed, self.environment.time_limit
        observation, info = self._observation_and_info(arrays)
        return observation, float(reward), bool(terminated), elapsed >= (limit or math.inf), info

    def render(self) -> Any:
        if self.render_mode is None:
            raise UsageError('To render it, make it with to_gymnasium(render_mode="rgb_array").')
        image = self.environment.draw(self.state)
        if not isinstance(image, np.ndarray) or (image.shape[2:], image.dtype) != ((3,), "uint8"):
            raise ShapeError(
                f"{self._dynamics.name}.draw must give a uint8 array of the shape (height, width, "
                f"3), but gave {reprlib.repr(image)}."
            )
        return image

    @property
    def state(self) -> Any:
        """The state as `step` gets it, but of NumPy arrays. It may be assigned."""
        self._elapsed()
        return self._dynamics.arranged({name: x.numpy()[()] for name, x in self._state.items()})

    @state.setter
    def state(self, state: Any) -> None:
        try:
            form = self._dynamics.arranged(self._dynamics.types)
            given = dict(zip(self._state, _leaves(state, form)))
        except (LookupError, TypeError):
            raise ShapeError(
                f"The state has the parts {listing(self._state)}, not {reprlib.repr(state)}."
            ) from None
        arrays = {k: clean(given[k], f"The {k}", x.dtype) for k, x in self._state.items()}
        for name, variable in self._state.items():
            if arrays[name].shape != variable.cell.shape:
                raise ShapeError(
                    f"The {name} is {variable}, not of the shape {arrays[name].shape}."
                )
        for name, variable in self._state.items():
            variable.assign(arrays[name])
        self.elapsed = self.elapsed or 0

    def __getstate__(self) -> dict[str, Any]:
        """Traces and code are made again."""
        made = ("_dynamics", "_state", "_reset", "_step", "_choices", "_judge")
        return {name: x for name, x in vars(self).items() if name not in made} | {
            "arrays": {name: x.numpy() for name, x in self._state.items()},
            "draws": (self._step.seed, self._step.calls),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        GymnasiumEnv.__init__(self, saved["environment"], saved["render_mode"])
        vars(self).update({name: x for name, x in saved.items() if name not in ("arrays", "draws")})
        self._step.seed, self._step.calls = saved["draws"]
        for name, array in saved["arrays"].items():
            self._state[name].cell.write(array)

    def _elapsed(self) -> int:
        if self.elapsed is None:
            raise gymnasium.error.ResetNeeded(f"Call reset() on {self} first.")
        return self.elapsed

    def _traced_reset(self) -> list[Tensor]:
        return self._entered(self._dynamics.reset(), None)

    def _traced_step(self, action: Tensor) -> list[Tensor]:
        state: Parts = {name: x.value for name, x in self._state.items()}
        state, reward, terminated = self._dynamics.step(state, action)
        seen = self._entered(state, terminated)
        self._dynamics.check_reward(reward)
        return [reward, terminated, *seen]

    def _entered(self, state: Parts, terminated: Tensor | None) -> list[Tensor]:
        seen = self._dynamics.see(state)
        self._dynamics.check_seen(seen, terminated)
        for name, variable in self._state.items():
            variable.set(state[name])
        return trees.leaves(seen)

    def _observation_and_info(self, arrays: list[Array]) -> tuple[Any, dict[str, Any]]:
        info = {"action_mask": arrays[-1].view("int8")} if self._dynamics.has_masks else {}
        return _in_space(self.observation_space, iter(arrays)), info

    def _flat(self, action: Any) -> Array:
        if isinstance(action, int | np.integer) and action in self._choices:
            return self._choices[action]  # type: ignore[index]
        best, array = self._dynamics.action, np.asarray(action)
        if array.dtype.kind in "biuf" and array.size == len(best.low):
            array = array.ravel()
            if best.is_discrete:
                fits = ((best.low <= array) & (array <= best.high) & (array % 1 == 0)).all()
            else:  # as in Gymnasium, an environment clips to its own bounds
                fits = all(map(math.isfinite, array.tolist()))
            if fits:
                return array.astype(self._dynamics.action_dtype)
        raise DataError(
            f"{self._dynamics.name} acts in {self.action_space}, not {reprlib.repr(action)}."
        )


class GymnasiumGoalEnv(GymnasiumEnv):
    """It also judges any goals, one pair or a batch, as those of Gymnasium-Robotics do."""

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        return self._judged(achieved_goal, desired_goal)[0]

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        return self._judged(achieved_goal, desired_goal)[1]

    def compute_truncated(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        """No goal truncates an episode: only time does."""
        return np.zeros_like(self._judged(achieved_goal, desired_goal)[1])[()]

    def _judged(self, *goals: Any) -> list[Any]:
        field, shapes = self._dynamics.goal, [np.shape(x) for x in goals]
        rank = len(field.shape)
        if any(shape[len(shape) - rank :] != field.shape for shape in shapes):
            raise ShapeError(f"Goals must end in the shape {field.shape}, but have {shapes}.")
        arrays = np.broadcast_arrays(*goals)
        batch = arrays[0].shape[: arrays[0].ndim - rank]
        if 0 in batch:
            return [np.zeros(batch, "float32"), np.zeros(batch, "bool")]
        rows = (x.reshape(math.prod(batch), -1).astype(field.dtype) for x in arrays)
        return [x.reshape(batch)[()] for x in self._judge(*rows)]

    @functools.cached_property
    def _judge(self) -> Step:
        def judge(*goals: Tensor) -> Any:
            found = ops.scan(lambda _, x: (None, self._dynamics.judge(*x)), None, goals, "N")[1]
            self._dynamics.check_reward(found[0], "compute_reward")
            return found

        return Step(judge, [Argument.parse(name, "N C") for name in ("achieved", "desired")])


def _leaves(state: Any, form: Any) -> list[Any]:
    """The form says where the arrays begin, which may be given as lists."""
    if not isinstance(form, dict | list | tuple):
        return [] if form is None else [state]
    if len(state) != len(form):
        raise IndexError
    keys = form if isinstance(form, dict) else range(len(form))
    return [x for key in keys for x in _leaves(state[key], form[key])]


def _in_space(space: Any, arrays: Iterator[Array]) -> Any:
    if isinstance(space, gymnasium.spaces.Box):
        return np.asarray(next(arrays), space.dtype)
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _in_space(part, arrays) for key, part in space.spaces.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_in_space(part, arrays) for part in space.spaces)
    array = np.asarray(next(arrays), space.dtype)
    return int(array) if isinstance(space, gymnasium.spaces.Discrete) else array
