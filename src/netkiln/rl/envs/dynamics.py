"""Calling the functions of an environment, and checking what they give."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.dtypes import FLOATS, promote
from netkiln.ops.operands import blaming, check_fill, labelled
from netkiln.rl.spaces import LARGEST, SpaceField, action_of, fields_of, gymnasium
from netkiln.support import trees
from netkiln.support.arguments import listing
from netkiln.tensor.core import Tensor, as_tensor, broadcast
from netkiln.tensor.named import common_dtype
from netkiln.tensor.trace import tracing

Parts = dict[str, Tensor]
"""The tensors of a state, by names such as "state.angle"."""


class Seen(NamedTuple):
    """An observation, as a tensor for each field of its space, and which actions are allowed."""

    inputs: tuple[Tensor, ...]
    mask: Tensor | None


class Dynamics:
    """One instance of an environment, whose functions give tensors of fixed, known types.

    Args:
        environment: An `Environment`.
    """

    def __init__(self, environment: Any) -> None:
        self.environment, self.name = environment, type(environment).__name__
        self.observation_space = _space(environment, "observation_space")
        self.action_space = _space(environment, "action_space")
        with blaming(self.name):
            self.fields, self.action = (
                fields_of(self.observation_space),
                action_of(self.action_space),
            )
        self.action_dtype = "int64" if self.action.is_discrete else "float32"
        self.has_masks = hasattr(environment, "action_mask")
        if self.has_masks and not self.action.is_discrete:
            raise UsageError(f"{self.name} has an action_mask, but its actions are not discrete.")
        with tracing():
            self.try_out()

    def try_out(self) -> None:
        """Find the types of the state, and trace each function, so that a mistake shows now."""
        action = ops.constant(np.zeros(len(self.action.low)), "C", self.action_dtype)
        self._example, self.types = self._find_types(_shaped(action, self.action.shape))
        self.see(self.step(self.reset(), action)[0])
        if hasattr(self.environment, "compute_reward"):
            goal = ops.constant(np.zeros(math.prod(self.goal.shape)), "C")
            self.judge(goal, goal)

    def with_fields(self, values: Mapping[str, Tensor]) -> Dynamics:
        """The same for an instance whose differing fields have these values."""
        other = copy.copy(self)
        other.environment = copy.copy(self.environment)
        for name in cached_names(self.environment):
            del vars(other.environment)[name]
        for name, x in values.items():
            object.__setattr__(other.environment, name, x)
        return other

    def arranged(self, parts: Mapping[str, Any]) -> Any:
        """The state as the environment holds it."""
        return trees.like(self._example, (parts[name] for name in self.types))

    def reset(self) -> Parts:
        with self._calling("reset") as reset:
            return self._fitted(reset())

    def step(self, parts: Parts, action: Tensor) -> tuple[Parts, Tensor, Tensor]:
        """The action is flat, along C."""
        with self._calling("step") as step:
            state, reward, terminated = _three(
                step(self.arranged(parts), _shaped(action, self.action.shape))
            )
            return self._fitted(state), _reward(reward), _flag(terminated)

    def see(self, parts: Parts) -> Seen:
        """The inputs keep the dtypes that the environment gave them."""
        with self._calling("observe") as observe:
            observation = observe(self.arranged(parts))
            inputs = tuple(_input(field, observation) for field in self.fields)
        if not self.has_masks:
            return Seen(inputs, None)
        with self._calling("action_mask") as action_mask:
            mask = _tensor("The mask", action_mask(self.arranged(parts)))
            size = sum(self.action.counts)
            if mask.dtype != "bool" or mask.node.shape != (size,):
                raise ShapeError(
                    f"The mask must be a bool tensor along C={size}, with a place for each choice "
                    f"of {self.action_space}, but is {mask}."
                )
            return Seen(inputs, Tensor(mask.node, ("C",)))

    def judge(self, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
        """The reward for two goals, which are flat along C, and whether the episode terminates."""
        goals = [_shaped(x, self.goal.shape).astype(self.goal.dtype) for x in (achieved, desired)]
        with self._calling("compute_reward") as compute_reward:
            reward = _reward(compute_reward(*goals))
        if not hasattr(self.environment, "compute_terminated"):
            return reward, _flag(False)
        with self._calling("compute_terminated") as compute_terminated:
            return reward, _flag(compute_terminated(*goals))

    @property
    def goal(self) -> SpaceField:
        named = {field.name: field for field in self.fields}
        goals = [named[x].shape for x in ("achieved_goal", "desired_goal") if x in named]
        if len(goals) < 2 or goals[0] != goals[1]:
            raise UsageError(
                f"{self.name} has a compute_reward, so its observation_space must be a Dict with "
                "arrays of one shape under 'achieved_goal' and 'desired_goal', but is "
                f"{self.observation_space}."
            )
        return named["desired_goal"]

    # The checks of values work on one instance, and on all of them along further axes in front.

    def check_reward(self, reward: Tensor, function: str = "step") -> None:
        with labelled(f"{self.name}.{function}"):
            ops.check(ops.isfinite(reward), f"The reward is {{x}}. {_NOT_FINITE}", x=reward)

    def check_seen(self, seen: Seen, terminated: Tensor | None = None) -> None:
        with labelled(f"{self.name}.observe"):
            for field, x in zip(self.fields, seen.inputs):
                _check_input(field, x)
        if seen.mask is not None:
            ends = [0, *itertools.accumulate(self.action.counts)]
            parts = [ops.slice(seen.mask, "C", *x).any("C") for x in itertools.pairwise(ends)]
            has_choice = functools.reduce(Tensor.__and__, parts)
            with labelled(f"{self.name}.action_mask"):
                ops.check(
                    has_choice if terminated is None else has_choice | terminated,
                    "The mask allows no action, but the episode has not terminated. Let step "
                    "terminate it in such a state, or allow an action that does nothing.",
                )

    @contextmanager
    def _calling(self, function: str) -> Iterator[Any]:
        with labelled(f"{self.name}.{function}"):
            yield getattr(self.environment, function)

    def _find_types(self, action: Tensor) -> tuple[Any, Parts]:
        """As in a loop, a tensor of the first state keeps its type, and a number takes a step's."""
        with self._calling("reset") as reset:
            first = reset()
            given = named_parts(first)
            types = {name: _tensor(f"The {name}", x) for name, x in given.items()}
        numbers = [name for name, x in given.items() if not isinstance(x, Tensor)]
        for _ in numbers:  # each round may hand a type on to one more of them
            with self._calling("step") as step:
                state = trees.like(first, types.values())
                later = named_parts(_three(step(state, action))[0])
                wider = {
                    name: _widened(types[name], _tensor(f"The {name}", later.get(name, False)))
                    for name in numbers
                }
            if all(x.node.type == types[name].node.type for name, x in wider.items()):
                break
            types |= wider
        return trees.like(first, types), types

    def _fitted(self, state: Any) -> Parts:
        given = named_parts(state)
        if given.keys() != self.types.keys():
            raise ShapeError(
                f"The state must keep the parts that reset gives it, {listing(self.types)}, but "
                f"now has {listing(given)}."
            )
        parts = {}
        for name, wanted in self.types.items():
            x = _tensor(f"The {name}", given[name])
            if not isinstance(given[name], Tensor):
                check_fill(given[name], wanted)
                x = as_tensor(given[name], wanted.dtype)
            elif (x.extents, x.dtype) != (wanted.extents, wanted.dtype):
                raise ShapeError(
                    f"The {name} starts as {wanted}, but becomes {x}. It must keep its axes and "
                    "its dtype: change those in reset, or here with astype, squeeze or sum."
                )
            parts[name] = broadcast(x, wanted.extents)
        return parts


_NOT_FINITE = (
    "NaN, infinity and values beyond float32 cannot be learned from. Look for a division by "
    "zero, or bound the state with nk.ops.clip."
)


def cached_names(environment: Any) -> list[str]:
    """What one instance has worked out from its own fields holds for no other."""
    kind = type(environment)
    return [
        x for x in vars(environment) if isinstance(getattr(kind, x, 0), functools.cached_property)
    ]


def named_parts(tree: Any, name: str = "state") -> dict[str, Any]:
    """The leaves of a tree, in order, by names such as "state.angle" and "state.0"."""
    if not isinstance(tree, Mapping | list | tuple):
        return {} if tree is None else {name: tree}
    keys = tree if isinstance(tree, Mapping) else getattr(tree, "_fields", range(len(tree)))
    parts = (named_parts(x, f"{name}.{key}") for key, x in zip(keys, trees.members(tree)))
    return {path: x for part in parts for path, x in part.items()}


def _space(environment: Any, name: str) -> Any:
    if not hasattr(type(environment), name) and not hasattr(environment, name):
        raise UsageError(
            f"{type(environment).__name__} needs an {name}, as a class attribute or a property."
        )
    space = getattr(environment, name)
    if not isinstance(space, gymnasium().Space):
        raise UsageError(
            f"The {name} of {type(environment).__name__} must be one of gymnasium.spaces, but is "
            f"{space!r}. A method that gives one needs @property."
        )
    return space


def _axes(rank: int) -> tuple[str, ...]:
    return ("C",) if rank == 1 else tuple(f"C{axis}" for axis in range(rank))


def _shaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.split("C", **dict(zip(_axes(len(shape)), shape))) if shape else x.squeeze("C")


def _tensor(what: str, x: Any) -> Tensor:
    if isinstance(x, Real | np.bool_):
        return as_tensor(x, common_dtype(x))  # type: ignore[arg-type]
    if not isinstance(x, Tensor):
        raise UsageError(
            f"{what} must be a tensor or a number, but is a {type(x).__name__}. Make a tensor with "
            'nk.ops.stack(parts, "C") or nk.ops.constant(array, axes). A state holds several in a '
            "NamedTuple or a dict."
        )
    if x.factors:
        raise ShapeError(f"{what} is masked. Fill its masked places with nk.ops.unmask.")
    return x


def _widened(old: Tensor, new: Tensor) -> Tensor:
    return broadcast(old.astype(promote([old.dtype, new.dtype])), new.extents | old.extents)


def _three(returned: Any) -> Any:
    if type(returned) not in (tuple, list) or len(returned) != 3:
        raise UsageError(
            f"It must return (state, reward, terminated), but returned {returned!r}. The "
            "observation comes from observe, and truncation from time_limit."
        )
    return returned


def _reward(x: Any) -> Tensor:
    reward = _tensor("The reward", x)
    if reward.axes:
        raise ShapeError(f"The reward must have no axes, but is {reward}. Add it up with .sum().")
    return reward.astype("float32")


def _flag(x: Any) -> Tensor:
    flag = _tensor("Whether it has terminated", x)
    if flag.axes or flag.dtype != "bool":
        raise ShapeError(
            f"Whether it has terminated must be one bool, but is {flag}. It comes after the "
            "reward. Reduce one that has axes with .any() or .all()."
        )
    return flag


def _what(field: SpaceField) -> str:
    return f"The observation {field.name!r}" if field.path else "The observation"


def _input(field: SpaceField, observation: Any) -> Tensor:
    if field.path and isinstance(observation, Tensor):
        raise ShapeError(
            "The observation must be a dict or a tuple, as its space is, not a tensor."
        )
    x = _tensor(_what(field), field.pick(observation))
    if x.node.shape != field.shape:
        raise ShapeError(
            f"{_what(field)} must have the shape {field.shape} of its space, but is {x}. Its axes "
            "count in their order, which transpose changes."
        )
    return Tensor(x.node, _axes(len(field.shape)))


def _check_input(field: SpaceField, x: Tensor) -> None:
    what = _what(field).replace("{", "{{").replace("}", "}}")
    if field.dtype == "float32":
        if x.dtype in FLOATS:
            ops.check(abs(x) <= float(LARGEST), f"{what} holds {{x}}. {_NOT_FINITE}", x=x)
    elif field.counts or x.dtype not in ("uint8", "bool"):
        whole = x.astype("int64")
        low, high = (
            ops.constant(np.resize(bound, math.prod(field.shape)), "C", "int64")
            for bound in (field.starts or 0, np.add(field.starts or 0, field.counts or 256))
        )
        is_inside = (whole >= _shaped(low, field.shape)) & (whole < _shaped(high, field.shape))
        ops.check(
            is_inside & (whole == x),
            f"{what} holds {{x}}, which lies outside its space. Mend the environment, or its "
            "observation_space.",
            x=x,
        )
