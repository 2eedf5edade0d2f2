"""The random draws that an agent explores by, which may last for several steps."""

from __future__ import annotations

import math

from netkiln import ops
from netkiln.ops.random import bits, gaussian, mix, unit_interval
from netkiln.rl.clock import Clock
from netkiln.tensor.core import Tensor


class Noise:
    """Fresh draws in every step."""

    def uniform(self, like: Tensor) -> Tensor:
        """Draws between 0 and 1, with the axes of the tensor `like`."""
        return ops.uniform(like)

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal draws, with the axes of the tensor `like`."""
        return gaussian(self.uniform(like), self.uniform(like))


class HeldNoise(Noise):
    """Each environment keeps its draws for 1, 2, 4, ... steps, each length for an equal time.

    That is pink noise (Eberhard et al., 2023), and for discrete actions the extended
    epsilon-greedy of Dabney et al. (2021). Any one draw is distributed as a fresh one.
    """

    def __init__(self, clock: Clock, envs: int, persistence: int) -> None:
        self._clock, self._count = clock, 0
        longest = int(math.log2(persistence))
        with clock.drawing("noise", timeless=True):
            own = bits({"N": envs})
        time = clock.ticks.astype("uint32") + own  # so that the environments do not keep in step
        octave = mix(own ^ mix(time >> longest)) % (longest + 1)
        self._hold = mix(time >> octave << octave)

    def uniform(self, like: Tensor) -> Tensor:
        self._count += 1
        with self._clock.drawing("noise", timeless=True):
            own = bits(like.extents)
        return unit_interval(mix(mix(own + self._count) ^ self._hold), "float32")
