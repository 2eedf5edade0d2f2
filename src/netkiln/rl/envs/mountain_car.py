"""Driving a weak car out of a valley (Moore, 1990)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.ir.graph import Array
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.canvas import BLUE, INK, ORANGE, Canvas
from netkiln.rl.spaces import gymnasium
from netkiln.tensor.core import Tensor

LEFT, RIGHT = -1.2, 0.6


class CarState(NamedTuple):
    position: Tensor
    velocity: Tensor


@dataclass(frozen=True)
class MountainCar(Environment):
    """Rock a car up the right hill: push left (0), not at all (1) or right (2). Each step costs 1.

    Args:
        force, gravity: What the motor and the steepest slope add to the velocity in one step.
        max_speed: The farthest that it moves in one step.
        goal: The position at which the episode terminates. The track ends at -1.2 and 0.6.
        time_limit: The steps after which an episode is truncated.
    """

    force: float = 0.001
    gravity: float = 0.0025
    max_speed: float = 0.07
    goal: float = 0.5
    time_limit: int | None = 200

    @property
    def observation_space(self) -> Any:
        low, high = np.array([[LEFT, -self.max_speed], [RIGHT, self.max_speed]], "float32")
        return gymnasium().spaces.Box(low, high)

    @property
    def action_space(self) -> Any:
        return gymnasium().spaces.Discrete(3)

    def reset(self) -> CarState:
        return CarState(0.2 * ops.uniform() - 0.6, ops.constant(0.0))

    def step(self, state: CarState, action: Tensor) -> tuple[CarState, Tensor | float, Tensor]:
        state, has_arrived = self._drive(state, action - 1)
        return state, -1.0, has_arrived

    def _drive(self, state: CarState, throttle: Tensor) -> tuple[CarState, Tensor]:
        position, velocity = state
        velocity += self.force * throttle - self.gravity * ops.cos(3 * position)
        velocity = ops.clip(velocity, -self.max_speed, self.max_speed)
        position = ops.clip(position + velocity, LEFT, RIGHT)
        velocity = ops.where(position == LEFT, ops.maximum(velocity, 0), velocity)  # a wall
        return CarState(position, velocity), (position >= self.goal) & (velocity >= 0)

    def observe(self, state: CarState) -> Tensor:
        return ops.stack(state, "C")

    def draw(self, state: Any) -> Array:
        def height(x: Any) -> Any:
            return np.sin(3 * x) / 3

        canvas = Canvas((LEFT - 0.1, -0.45), (RIGHT + 0.1, 0.55))
        canvas.rod((self.goal, 0), (self.goal, height(self.goal) + 0.15), 0.01, ORANGE)
        canvas.disc((state.position, height(state.position) + 0.05), 0.05, BLUE)
        canvas.fill(canvas.y < height(canvas.x), INK)
        return canvas.image


@dataclass(frozen=True)
class MountainCarContinuous(MountainCar):
    """Rock a car up the right hill with a throttle from -1 to 1, which costs. The goal earns 100.

    Args:
        force, gravity, max_speed, goal, time_limit: As for `MountainCar`.
    """

    force: float = 0.0015
    goal: float = 0.45
    time_limit: int | None = 999

    @property
    def action_space(self) -> Any:
        return gymnasium().spaces.Box(-1, 1, (1,))

    def step(self, state: CarState, action: Tensor) -> tuple[CarState, Tensor, Tensor]:
        throttle = action.squeeze("C")
        state, has_arrived = self._drive(state, ops.clip(throttle, -1, 1))
        return state, 100 * has_arrived - 0.1 * throttle**2, has_arrived
