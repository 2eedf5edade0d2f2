"""Environments that are written on tensors, and so run inside an agent's compiled loop."""

from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.cart_pole import CartPole
from netkiln.rl.envs.pendulum import Pendulum

__all__ = ["CartPole", "Environment", "Pendulum"]
