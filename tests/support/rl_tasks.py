"""Tiny environments whose right answers are known."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Count(gym.Env):
    """The observation counts from 0, each step pays 1, and the episode ends at `length`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=2, terminated=False, truncated=True):
        self.length, self.flags = length, (terminated, truncated)
        self.buffer = np.zeros(1, "float32")  # handed out again and again, as some tasks do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[:] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        ended = bool(self.buffer[0] == self.length)
        return self.buffer, 1.0, *(ended and flag for flag in self.flags), {}


class Anything(gym.Env):
    """Random observations of one space, which insists on actions of another."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = observation_space or spaces.Box(-1, 1, (3,))
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        assert type(action) is int or action.dtype == self.action_space.dtype
        self.time += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.time == 5, {}


class Reach(gym.Env):
    """One step, whose best action in [1, 5] is 3 plus the observation."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(1, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 1).astype("float32")
        return self.place, {}

    def step(self, action):
        return self.place, -float(abs(action[0] - 3 - self.place[0])), True, False, {}


class Recall(gym.Env):
    """The last of four actions must repeat the first observation. Without memory it scores 0.5."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.time += 1
        return 2, float(self.time == 4 and action == self.cue), self.time == 4, False, {}


class Quadrant(gym.Env):
    """A bright square lies somewhere in one quarter of a noisy image. Chance scores 0.25."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = spaces.Discrete(4)
    corners: ClassVar = [(0, 0), (0, 18), (18, 0), (18, 18)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers(4)
        top, left = self.corners[self.answer] + self.np_random.integers(12, size=2)
        self.image = self.np_random.integers(32, size=(36, 36, 1), dtype="uint8")
        self.image[top : top + 6, left : left + 6] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.answer), True, False, {}


class Film(gym.Env):
    """Episodes of 9 steps. An observation has 4 frames, one of them new. `shown` keeps all."""

    action_space = spaces.Discrete(2)

    def __init__(self, axis=0, shown=None):
        self.axis, self.shown = axis, {} if shown is None else shown
        shape = (5, 6, 4) if axis else (4, 5, 6)
        self.observation_space = spaces.Dict(
            screen=spaces.Box(0, 255, shape, np.uint8), time=spaces.Box(0, 9, ())
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = [self.np_random.integers(256, size=(5, 6), dtype="uint8")] * 4
        return self.seen(), {}

    def step(self, action):
        before = self.seen()["screen"].tobytes()
        self.frames.append(self.np_random.integers(256, size=(5, 6), dtype="uint8"))
        self.shown[before] = self.seen()["screen"].tobytes()
        return self.seen(), float(action), False, len(self.frames) == 13, {}

    def seen(self):
        time = np.array(len(self.frames) - 4, "float32")
        return {"screen": np.stack(self.frames[-4:], self.axis), "time": time}


def thermostat():
    """Flags among its observations, and actions far from [-1, 1]."""
    seen = spaces.Dict(flags=spaces.MultiBinary(2), heat=spaces.Box(10, 40, (1,)))
    return Anything(seen, spaces.Box(np.float32([16, -0.1]), np.float32([30, 3])))
