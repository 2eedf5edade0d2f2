"""Swinging a pendulum up."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.ir.graph import Array
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.canvas import INK, ORANGE, Canvas
from netkiln.rl.spaces import gymnasium
from netkiln.tensor.core import Tensor


class PendulumState(NamedTuple):
    angle: Tensor
    angular_velocity: Tensor


def wrapped(angle: Tensor) -> Tensor:
    """The same direction, from -pi to pi."""
    return angle - math.tau * ops.round(angle / math.tau)


@dataclass(frozen=True)
class Pendulum(Environment):
    """Swing a rod upright, to the angle 0, with a weak motor. Angle, speed and torque all cost.

    Args:
        gravity, mass, length, max_torque, max_speed: In metres, kilograms, seconds and radians.
        dt: The seconds of one step.
        time_limit: The steps after which an episode is truncated.
    """

    gravity: float = 10.0
    mass: float = 1.0
    length: float = 1.0
    max_torque: float = 2.0
    max_speed: float = 8.0
    dt: float = 0.05
    time_limit: int | None = 200

    @property
    def observation_space(self) -> Any:
        high = np.array([1, 1, self.max_speed], "float32")
        return gymnasium().spaces.Box(-high, high)

    @property
    def action_space(self) -> Any:
        return gymnasium().spaces.Box(-self.max_torque, self.max_torque, (1,))

    def reset(self) -> PendulumState:
        return PendulumState(math.pi * (2 * ops.uniform() - 1), 2 * ops.uniform() - 1)

    def step(self, state: PendulumState, action: Tensor) -> tuple[PendulumState, Tensor, bool]:
        angle, spin = state
        torque = ops.clip(action.squeeze("C"), -self.max_torque, self.max_torque)
        cost = wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2

        inertia = self.mass * self.length**2 / 3
        weight = self.mass * self.gravity * self.length / 2 * ops.sin(angle)
        spin += self.dt * (weight + torque) / inertia
        spin = ops.clip(spin, -self.max_speed, self.max_speed)
        return PendulumState(wrapped(angle + self.dt * spin), spin), -cost, False

    def observe(self, state: PendulumState) -> Tensor:
        return ops.stack([ops.cos(state.angle), ops.sin(state.angle), state.angular_velocity], "C")

    def draw(self, state: Any) -> Array:
        canvas = Canvas((-1.3, -1.3), (1.3, 1.3), width=320)
        canvas.rod((0, 0), (-np.sin(state.angle), np.cos(state.angle)), 0.08, ORANGE)
        canvas.disc((0, 0), 0.04, INK)
        return canvas.image
