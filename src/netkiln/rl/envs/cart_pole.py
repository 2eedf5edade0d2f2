"""Balancing a pole on a cart (Barto, Sutton and Anderson, 1983)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.ir.graph import Array
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.canvas import BLUE, INK, ORANGE, Canvas
from netkiln.rl.spaces import gymnasium
from netkiln.tensor.core import Tensor


class CartPoleState(NamedTuple):
    position: Tensor
    velocity: Tensor
    angle: Tensor
    angular_velocity: Tensor


@dataclass(frozen=True)
class CartPole(Environment):
    """Push a cart left (0) or right (1) to keep a pole upright. Each step earns 1.

    Args:
        gravity, cart_mass, pole_mass, force: In metres, kilograms and seconds.
        length: Half the length of the pole.
        dt: The seconds of one step.
        max_position, max_angle: The episode terminates beyond these. The angle is in radians.
        time_limit: The steps after which an episode is truncated.

    >>> env = nk.rl.envs.CartPole(length=0.6).to_gymnasium()
    >>> observation, info = env.reset(seed=0)
    >>> env.step(1)[1:4]
    (1.0, False, False)
    """

    gravity: float = 9.8
    cart_mass: float = 1.0
    pole_mass: float = 0.1
    length: float = 0.5
    force: float = 10.0
    dt: float = 0.02
    max_position: float = 2.4
    max_angle: float = math.radians(12)
    time_limit: int | None = 500

    render_fps = 50

    @property
    def observation_space(self) -> Any:
        high = np.array([2 * self.max_position, np.inf, 2 * self.max_angle, np.inf], "float32")
        return gymnasium().spaces.Box(-high, high)

    @property
    def action_space(self) -> Any:
        return gymnasium().spaces.Discrete(2)

    def reset(self) -> CartPoleState:
        return CartPoleState(*(0.1 * ops.uniform() - 0.05 for _ in range(4)))

    def step(self, state: CartPoleState, action: Tensor) -> tuple[CartPoleState, float, Tensor]:
        position, velocity, angle, spin = state
        sin, cos = ops.sin(angle), ops.cos(angle)
        mass = self.cart_mass + self.pole_mass
        share = self.pole_mass / mass

        push = ops.where(action == 1, self.force, -self.force) / mass
        push += share * self.length * spin**2 * sin
        turning = (self.gravity * sin - push * cos) / (self.length * (4 / 3 - share * cos**2))
        acceleration = push - share * self.length * turning * cos

        state = CartPoleState(
            position + self.dt * velocity,
            velocity + self.dt * acceleration,
            angle + self.dt * spin,
            spin + self.dt * turning,
        )
        has_failed = (abs(state.position) > self.max_position) | (abs(state.angle) > self.max_angle)
        return state, 1.0, has_failed

    def observe(self, state: CartPoleState) -> Tensor:
        return ops.stack(state, "C")

    def draw(self, state: Any) -> Array:
        x, reach, pole = state.position, self.max_position + 0.4, 2 * self.length
        canvas = Canvas((-reach, -0.5), (reach, pole + 0.5))
        canvas.rod((-self.max_position, -0.15), (self.max_position, -0.15), 0.01, INK)
        canvas.fill((abs(canvas.x - x) < 0.25) & (abs(canvas.y) < 0.12), BLUE)
        tip = x + pole * np.sin(state.angle), pole * np.cos(state.angle)
        canvas.rod((x, 0), tip, 0.04, ORANGE)
        return canvas.image
