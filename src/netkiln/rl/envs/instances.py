"""`Instances`: many copies of an environment, stepped and reset inside a compiled program."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.dynamics import Dynamics, Parts, Seen, cached_names
from netkiln.serialization.equality import comparable
from netkiln.support import trees
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import tracing
from netkiln.tensor.variables import Variable

__all__ = ["Instances", "Seen", "Stepped"]

INSTANCE = "Instance_"
"""The axis of the instances while their functions run, which may use N for something else."""
NO_LIMIT = np.iinfo("int64").max


class Stepped(NamedTuple):
    """One step of each instance. Where an episode has ended, `following` begins the next."""

    reached: Seen
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    following: Seen


class Instances:
    """The state of several instances of an environment, and their steps along the axis N.

    Args:
        environments: One for each instance, of one class and with the same spaces. A field that
            differs between them is a number, and reaches their functions as a tensor.
    """

    def __init__(self, environments: Sequence[Environment]) -> None:
        self.environments, self.count = _checked(environments), len(environments)
        plain = Dynamics(environments[0])
        _check_same_spaces(environments)
        self._differing = _differing(environments)
        self._dynamics = _with_tensors(plain, self._differing)
        self.has_masks = self._dynamics.has_masks
        self._limits = [x.time_limit or NO_LIMIT for x in environments]
        self._elapsed = Variable(np.zeros(self.count, "int64"), [INSTANCE], name="elapsed")
        self._state = {
            name: Variable(
                np.zeros((self.count, *x.node.shape), x.dtype),
                [INSTANCE, *x.axes],
                dtype=x.dtype,
                name=name,
            )
            for name, x in self._dynamics.types.items()
        }
        self.variables: dict[str, Variable] = {"elapsed": self._elapsed, **self._state}

    def reset(self) -> Seen:
        """Start a new episode in every instance, inside a step."""
        state, seen = self._each(lambda dynamics, _: _start(dynamics), self._elapsed.value)
        self._dynamics.check_seen(seen)
        self._write(state, 0)
        return self._finished(seen)

    def step(self, action: Tensor) -> Stepped:
        """Take a step in every instance, and start a new episode where one ends.

        Args:
            action: Along N and C: flat, and in the units of its space.
        """
        wanted = {"N": self.count, "C": len(self._dynamics.action.low)}
        if action.extents != wanted:
            raise ShapeError(f"The actions must have the axes {wanted}, but are {action}.")
        action = action.rename(N=INSTANCE).astype(self._dynamics.action_dtype)
        elapsed = self._elapsed + 1
        truncated = elapsed >= ops.constant(self._limits, [INSTANCE], "int64")
        state = {name: x.value for name, x in self._state.items()}
        reached, reward, terminated, (state, following) = self._each(
            _step, state, action, truncated
        )
        self._dynamics.check_seen(reached, terminated)
        self._dynamics.check_reward(reward)
        self._dynamics.check_seen(following)
        self._write(state, ops.where(terminated | truncated, 0, elapsed))
        reward, terminated, truncated = _along_n((reward, terminated, truncated))
        return Stepped(
            self._finished(reached), reward, terminated, truncated, self._finished(following)
        )

    def judge(
        self, achieved: Tensor, desired: Tensor, instance: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The rewards and terminations of a goal task for any number of pairs of goals.

        Args:
            achieved, desired: Goals along N and C, flat.
            instance: Along N, the instance whose fields hold for each pair. None is the first.
        """
        goals = achieved.rename(N=INSTANCE), desired.rename(N=INSTANCE)
        rows = ops.arange("N", achieved.extents["N"]) * 0 if instance is None else instance
        reward, terminated = self._each(Dynamics.judge, *goals, rows=rows.rename(N=INSTANCE))
        self._dynamics.check_reward(reward, "compute_reward")
        return reward.rename(**{INSTANCE: "N"}), terminated.rename(**{INSTANCE: "N"})

    def _each(self, function: Callable[..., Any], *values: Any, rows: Tensor | None = None) -> Any:
        """`function(dynamics, *values)` for each instance, or for the instance of each row."""
        fields = {name: ops.constant(x, "Row") for name, x in self._differing.items()}
        fields = {
            name: x.rename(Row=INSTANCE) if rows is None else ops.take(x, rows, "Row")
            for name, x in fields.items()
        }

        def one(_: None, own: Any) -> tuple[None, Any]:
            return None, function(self._dynamics.with_fields(own[0]), *own[1])

        return ops.scan(one, None, (fields, values), INSTANCE)[1]

    def _write(self, state: Parts, elapsed: Tensor | int) -> None:
        self._elapsed.set(elapsed)
        for name, variable in self._state.items():
            variable.set(state[name])

    def _finished(self, seen: Seen) -> Seen:
        inputs = (x.astype(field.dtype) for x, field in zip(seen.inputs, self._dynamics.fields))
        return Seen(*_along_n((tuple(inputs), seen.mask)))


def _start(dynamics: Dynamics) -> tuple[Parts, Seen]:
    state = dynamics.reset()
    return state, dynamics.see(state)


def _step(dynamics: Dynamics, state: Parts, action: Tensor, truncated: Tensor) -> Any:
    state, reward, terminated = dynamics.step(state, action)
    reached = dynamics.see(state)
    following = ops.cond(terminated | truncated, lambda: _start(dynamics), lambda: (state, reached))
    return reached, reward, terminated, following


def _along_n(tree: Any) -> Any:
    tensors = (x.transpose(INSTANCE, ...).rename(**{INSTANCE: "N"}) for x in trees.leaves(tree))
    return trees.like(tree, tensors)


def _checked(environments: Sequence[Environment]) -> tuple[Environment, ...]:
    kinds = {type(x) for x in environments} if isinstance(environments, Sequence) else ()
    if len(kinds) != 1 or not isinstance(environments[0], Environment):
        names = ", ".join(sorted(x.__name__ for x in kinds))
        found = names if len(kinds) > 1 else reprlib.repr(environments)
        raise UsageError(
            f"Expected a list of environments of one class, such as [CartPole()], but got {found}."
        )
    return tuple(environments)


def _check_same_spaces(environments: Sequence[Environment]) -> None:
    distinct = {id(x): x for x in environments}.values()
    for name in ("observation_space", "action_space"):
        first, *others = (getattr(x, name) for x in distinct)
        if odd := [space for space in others if space != first]:
            raise UsageError(
                f"The instances of {type(environments[0]).__name__} need the same {name}, but "
                f"have {first} and {odd[0]}. Give them one value for the field that sets it."
            )


def _with_tensors(plain: Dynamics, differing: Mapping[str, Array]) -> Dynamics:
    """It works with numbers, so what fails as one field after another becomes a tensor is that."""
    dynamics = plain
    with tracing():
        for name, values in differing.items():
            dynamics = dynamics.with_fields({name: ops.constant(values[0])})
            try:
                dynamics.try_out()
            except Exception as error:
                raise UsageError(
                    f"{name} differs between the instances of {plain.name}, so it is a tensor, "
                    "which Python cannot use as a size, in an `if` or with `math`. Compute on it "
                    f"with nk.ops, or give all instances one value. {error}"
                ) from error
    return dynamics


def _differing(environments: Sequence[Environment]) -> dict[str, Array]:
    """The values of each field that is not the same in all."""
    first = environments[0]
    kinds = dict.fromkeys(vars(first)) | {x.name: x.type for x in dataclasses.fields(first)}
    found = {}
    for name in [x for x in kinds if x not in cached_names(first)]:
        values = [getattr(x, name, None) for x in environments]
        if all(x is values[0] or comparable(x) == comparable(values[0]) for x in values):
            continue
        if name == "time_limit":
            values = [x or NO_LIMIT for x in values]
        if odd := [x for x in values if not isinstance(x, Real | np.bool_)]:
            raise UsageError(
                f"{name} differs between the instances of {type(first).__name__}, so it must be a "
                f"number in each, but one has {odd[0]!r}. Give each number a field of its own."
            )
        array = np.array(values)
        is_float = kinds[name] in (float, "float") or array.dtype.kind == "f"
        found[name] = array.astype("float32") if is_float else array
    return found
