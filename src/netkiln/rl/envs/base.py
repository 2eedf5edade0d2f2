"""`Environment`: a task that is written on tensors, and so runs inside compiled loops."""

from __future__ import annotations

import inspect
import math
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar

from netkiln.errors import UsageError
from netkiln.rl.spaces import gymnasium
from netkiln.serialization.equality import ByValue
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class Environment(ByValue):
    """A task on tensors: a frozen dataclass with two spaces and three functions, for one instance.

    A subclass has an `observation_space` and an `action_space`, which are Gymnasium's, and defines
    `reset`, `step` and `observe`. It may also define:

    - `action_mask(state)`: a bool tensor along C, true for the actions that are allowed.
    - `compute_reward(achieved_goal, desired_goal)` and `compute_terminated(...)`, for a goal task.
    - `draw(state)`: an RGB image of uint8, from the state as NumPy arrays. `render_fps` is the
      number of them that are shown in a second.

    Args:
        time_limit: The number of steps after which an episode is truncated. None is no limit.

    >>> from dataclasses import dataclass
    >>> from gymnasium.spaces import Discrete
    >>> @dataclass(frozen=True)
    ... class Corridor(nk.rl.Environment):
    ...     observation_space, action_space = Discrete(4), Discrete(2)
    ...     def reset(self):
    ...         return 0
    ...     def step(self, place, action):
    ...         return place + action, -1.0, place + action == 3
    ...     def observe(self, place):
    ...         return place
    >>> env = Corridor(time_limit=10).to_gymnasium()
    >>> env.reset(), env.step(1)
    ((0, {}), (1, -1.0, False, False, {}))
    """

    time_limit: int | None = field(default=None, kw_only=True)
    render_fps: ClassVar[int] = 30

    if TYPE_CHECKING:

        @property
        def observation_space(self) -> Any: ...

        @property
        def action_space(self) -> Any: ...

    def __init_subclass__(cls) -> None:
        """In a subclass, `time_limit = 200` is a new default, and the field stays a keyword."""
        super().__init_subclass__()
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # or dataclass makes its own
        if "__dataclass_fields__" in vars(cls):  # it is being made again, with slots
            return
        for inherited in fields(cls):
            default = vars(cls).get(inherited.name, inherited)
            if not isinstance(default, Field):
                cls.__annotations__ = {inherited.name: inherited.type} | inspect.get_annotations(
                    cls
                )
                setattr(cls, inherited.name, field(default=default, kw_only=inherited.kw_only))

    def __post_init__(self) -> None:
        for base in type(self).__mro__:
            if any(isinstance(x, Field) for x in vars(base).values()):
                raise UsageError(
                    f"{base.__name__} sets fields, so it needs @dataclass(frozen=True) above it."
                )
        if self.time_limit is not None:
            whole_number(f"time_limit of {type(self).__name__}", self.time_limit)
        for setting in fields(self):
            value = getattr(self, setting.name, None)
            kind = _NUMBERS.get(getattr(setting.type, "__name__", str(setting.type)))
            if kind and value is not None and (not isinstance(value, kind[0]) or math.isnan(value)):
                raise UsageError(
                    f"{setting.name} of {type(self).__name__} must be {kind[1]}, but is {value!r}. "
                    "For values that differ by instance, give an agent a list of environments."
                )

    def __repr__(self) -> str:
        given = [(x, repr(getattr(self, x.name))) for x in fields(self) if x.repr and x.init]
        given.sort(key=lambda pair: bool(pair[0].kw_only))
        shown = (f"{x.name}={text}" for x, text in given if text != repr(x.default))
        return f"{type(self).__name__}({', '.join(shown)})"

    def reset(self) -> Any:
        """The first state of an episode: tensors or numbers, in any tuples, lists and dicts."""
        raise UsageError(f"{type(self).__name__} must define reset(self), which gives a state.")

    def step(self, state: Any, action: Tensor) -> tuple[Any, Tensor | float, Tensor | bool]:
        """The next state, the reward, and whether the episode has terminated.

        Args:
            state: What `reset` or the last `step` gave, with tensors in place of numbers.
            action: In the units of its space. It has no axes for `Discrete`, and else the axis C,
                or C0, C1, ... for a space of several axes.
        """
        raise UsageError(f"{type(self).__name__} must define step(self, state, action).")

    def observe(self, state: Any) -> Any:
        """What the agent sees of a `state`: a tensor for each array of the observation space."""
        raise UsageError(f"{type(self).__name__} must define observe(self, state).")

    def to_gymnasium(self, render_mode: str | None = None) -> Any:
        """The same task as a `gymnasium.Env`, whose `state` can be read and set.

        Args:
            render_mode: None, "rgb_array", or "human", which opens a window and needs pygame.
        """
        wrappers = gymnasium().wrappers
        from netkiln.rl.envs.adapter import GymnasiumEnv, GymnasiumGoalEnv

        kind = GymnasiumGoalEnv if hasattr(self, "compute_reward") else GymnasiumEnv
        if render_mode == "human":
            return wrappers.HumanRendering(kind(self, "rgb_array"))
        return kind(self, render_mode)


_NUMBERS: dict[str, tuple[Any, str]] = {
    "float": (Real, "a number"),
    "int": (Integral, "a whole number"),
}
