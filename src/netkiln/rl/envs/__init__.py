"""Environments that are written on tensors, and so run inside an agent's compiled loop."""

from netkiln.rl.envs.acrobot import Acrobot
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.bit_flipping import BitFlipping
from netkiln.rl.envs.cart_pole import CartPole
from netkiln.rl.envs.mountain_car import MountainCar, MountainCarContinuous
from netkiln.rl.envs.orchard import Orchard
from netkiln.rl.envs.pendulum import Pendulum

__all__ = [
    "Acrobot",
    "BitFlipping",
    "CartPole",
    "Environment",
    "MountainCar",
    "MountainCarContinuous",
    "Orchard",
    "Pendulum",
]
