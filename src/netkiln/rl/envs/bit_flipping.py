"""The task for which hindsight replay was made (Andrychowicz and others, 2017)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.ir.graph import Array
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.canvas import BLUE, ORANGE, PAPER, enlarged
from netkiln.rl.spaces import gymnasium
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor


class BitsState(NamedTuple):
    bits: Tensor
    goal: Tensor


@dataclass(frozen=True)
class BitFlipping(Environment):
    """Flip one bit at a time until all are those of a random goal. Any other step costs 1.

    Args:
        bits: How many there are. Chance finds the goal less and less often.
        time_limit: The steps after which an episode is truncated. None is as many as `bits`.
    """

    bits: int = 12

    render_fps = 4

    def __post_init__(self) -> None:
        whole_number("bits of BitFlipping", self.bits)
        if self.time_limit is None:
            object.__setattr__(self, "time_limit", self.bits)
        super().__post_init__()

    @property
    def observation_space(self) -> Any:
        spaces, names = gymnasium().spaces, ["observation", "achieved_goal", "desired_goal"]
        return spaces.Dict({name: spaces.MultiBinary(self.bits) for name in names})

    @property
    def action_space(self) -> Any:
        return gymnasium().spaces.Discrete(self.bits)

    def reset(self) -> BitsState:
        bits, chance = ops.uniform(C=self.bits) < 0.5, ops.uniform(C=self.bits)
        differs = (chance < 0.5) | (chance == chance.min())  # in one place at least
        return BitsState(bits, bits ^ differs)

    def step(self, state: BitsState, action: Tensor) -> tuple[BitsState, Tensor, Tensor]:
        state = BitsState(state.bits ^ (ops.arange("C", self.bits) == action), state.goal)
        return state, self.compute_reward(*state), self.compute_terminated(*state)

    def observe(self, state: BitsState) -> dict[str, Tensor]:
        return {"observation": state.bits, "achieved_goal": state.bits, "desired_goal": state.goal}

    def compute_reward(self, achieved_goal: Tensor, desired_goal: Tensor) -> Tensor:
        return ops.where(self.compute_terminated(achieved_goal, desired_goal), 0.0, -1.0)

    def compute_terminated(self, achieved_goal: Tensor, desired_goal: Tensor) -> Tensor:
        return (achieved_goal == desired_goal).all()

    def draw(self, state: Any) -> Array:
        goal = np.where(state.goal[:, None], ORANGE, PAPER)
        return enlarged([goal, np.where(state.bits[:, None], BLUE, PAPER)])
