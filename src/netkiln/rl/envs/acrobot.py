"""Swinging up a double pendulum that has a motor only at its elbow (Sutton, 1996)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.ir.graph import Array
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.canvas import BLUE, INK, ORANGE, Canvas
from netkiln.rl.envs.pendulum import wrapped
from netkiln.rl.spaces import gymnasium
from netkiln.tensor.core import Tensor


class AcrobotState(NamedTuple):
    """The upper link's angle counts from hanging down, and the lower one's from the upper."""

    shoulder: Tensor
    elbow: Tensor
    shoulder_velocity: Tensor
    elbow_velocity: Tensor

    def moved(self, rates: "AcrobotState", dt: float) -> "AcrobotState":
        return AcrobotState(*(x + dt * rate for x, rate in zip(self, rates)))


@dataclass(frozen=True)
class Acrobot(Environment):
    """Swing the tip of two links above a line. The elbow turns back (0), rests (1) or turns on (2).

    Each step costs 1, but for the one that gets there.

    Args:
        gravity, torque, goal_height: In metres, kilograms and seconds.
        upper_mass, lower_mass, upper_length, lower_length: Each link's mass lies about its middle.
        inertia: The moment of inertia of each link about its middle.
        max_shoulder_speed, max_elbow_speed: In radians a second.
        dt: The seconds of one step.
        time_limit: The steps after which an episode is truncated.
    """

    gravity: float = 9.8
    torque: float = 1.0
    goal_height: float = 1.0
    upper_mass: float = 1.0
    lower_mass: float = 1.0
    upper_length: float = 1.0
    lower_length: float = 1.0
    inertia: float = 1.0
    max_shoulder_speed: float = 4 * math.pi
    max_elbow_speed: float = 9 * math.pi
    dt: float = 0.2
    time_limit: int | None = 500

    render_fps = 15

    @property
    def observation_space(self) -> Any:
        high = np.array([1, 1, 1, 1, self.max_shoulder_speed, self.max_elbow_speed], "float32")
        return gymnasium().spaces.Box(-high, high)

    @property
    def action_space(self) -> Any:
        return gymnasium().spaces.Discrete(3)

    def reset(self) -> AcrobotState:
        return AcrobotState(*(0.2 * ops.uniform() - 0.1 for _ in range(4)))

    def step(self, state: AcrobotState, action: Tensor) -> tuple[AcrobotState, Tensor, Tensor]:
        torque, dt = (action - 1) * self.torque, self.dt
        a = self._rates(state, torque)  # the classic Runge-Kutta method
        b = self._rates(state.moved(a, dt / 2), torque)
        c = self._rates(state.moved(b, dt / 2), torque)
        d = self._rates(state.moved(c, dt), torque)
        state = state.moved(a, dt / 6).moved(b, dt / 3).moved(c, dt / 3).moved(d, dt / 6)
        state = AcrobotState(
            wrapped(state.shoulder),
            wrapped(state.elbow),
            ops.clip(state.shoulder_velocity, -self.max_shoulder_speed, self.max_shoulder_speed),
            ops.clip(state.elbow_velocity, -self.max_elbow_speed, self.max_elbow_speed),
        )
        depth = self.upper_length * ops.cos(state.shoulder)
        depth += self.lower_length * ops.cos(state.shoulder + state.elbow)
        is_up = -depth > self.goal_height
        return state, ops.where(is_up, 0.0, -1.0), is_up

    def _rates(self, state: AcrobotState, torque: Tensor) -> AcrobotState:
        """Lagrange's equations, M q'' = f, solved for the accelerations."""
        shoulder, elbow, shoulder_spin, elbow_spin = state
        upper, lower = self.upper_length, self.lower_length
        coupling = self.lower_mass * upper * lower / 2

        m22 = self.inertia + self.lower_mass * lower**2 / 4
        m12 = m22 + coupling * ops.cos(elbow)
        m11 = 2 * m12 - m22 + self.inertia + (self.upper_mass / 4 + self.lower_mass) * upper**2

        swing = coupling * ops.sin(elbow)
        lower_pull = self.gravity * self.lower_mass * lower / 2 * ops.sin(shoulder + elbow)
        upper_pull = self.gravity * (self.upper_mass / 2 + self.lower_mass) * upper
        f1 = swing * elbow_spin * (elbow_spin + 2 * shoulder_spin)
        f1 -= upper_pull * ops.sin(shoulder) + lower_pull
        f2 = torque - swing * shoulder_spin**2 - lower_pull

        determinant = m11 * m22 - m12**2
        turning = (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant
        return AcrobotState(shoulder_spin, elbow_spin, *turning)

    def observe(self, state: AcrobotState) -> Tensor:
        directions = [f(x) for x in (state.shoulder, state.elbow) for f in (ops.cos, ops.sin)]
        return ops.stack([*directions, state.shoulder_velocity, state.elbow_velocity], "C")

    def draw(self, state: Any) -> Array:
        reach, lower = self.upper_length + self.lower_length + 0.2, state.shoulder + state.elbow
        joint = self.upper_length * np.array([np.sin(state.shoulder), -np.cos(state.shoulder)])
        tip = joint + self.lower_length * np.array([np.sin(lower), -np.cos(lower)])
        canvas = Canvas((-reach, -reach), (reach, reach), width=320)
        canvas.rod((-reach, self.goal_height), (reach, self.goal_height), 0.01, INK)
        canvas.rod((0, 0), joint, 0.08, BLUE)
        canvas.rod(joint, tip, 0.08, ORANGE)
        return canvas.image
