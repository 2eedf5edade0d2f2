"""The replay buffer: a ring of frames, each stored once, and the transitions that start there."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from netkiln.errors import FormatError, UsageError
from netkiln.ir.graph import Array
from netkiln.rl.actions import Actions
from netkiln.rl.environments import End
from netkiln.rl.priorities import Priorities
from netkiln.rl.spaces import Spaces


class Replay:
    """A slot holds one frame of each field. Once it is `ready`, it also holds a transition.

    That is the action, the discounted rewards of up to `n_steps`, the slot `later` that they led
    to, and the discount of that slot's value, which is 0 after termination. Of a stack of frames a
    slot keeps the newest; `earlier` links lead to the others, and `newer` links back.
    """

    def __init__(
        self, capacity: int, spaces: Spaces, actions: Actions, gamma: float, n_steps: int
    ) -> None:
        self.capacity, self.stack, self.gamma, self.n_steps = capacity, spaces.stack, gamma, n_steps
        frames = [(x.shape[self.stack > 1 :], x.dtype) for x in spaces.fields]
        others = [((actions.size,), actions.dtype), *[((), "float32")] * 2, *[((), "int64")] * 3]
        self._columns = _allocated(capacity, [*frames, *others, ((), "bool")])
        *self.frames, self.actions, self.rewards, self.discounts = self._columns[:-4]
        self.later, self.earlier, self.newer, self.ready = self._columns[-4:]
        self.written = self.transitions = 0
        self.priorities: Priorities | None = None

    def begin(self, observations: Sequence[Array]) -> None:
        """Start an episode in each environment, and drop what unfinished ones still owed."""
        count = len(observations[0])
        if self.capacity < (least := 2 * count * (self.n_steps + self.stack) * (self.stack + 1)):
            raise UsageError(f"replay_size must be at least {least} here, but is {self.capacity}.")
        self._open: list[list[int]] = [[] for _ in range(count)]
        self._now = [self._store([x[place] for x in observations]) for place in range(count)]

    def add(
        self,
        actions: Array,
        rewards: Sequence[float],
        ends: Sequence[End],
        idle: Sequence[int],
        observations: Sequence[Array],
    ) -> None:
        """One step of all environments, and the observations that they act on next."""
        ended = {end.place: end for end in ends} if ends else {}
        for place, slot in enumerate(self._now):
            observation = [x[place] for x in observations]
            if place in idle:
                self._now[place] = self._store(observation)
                continue
            end, waiting = ended.get(place), self._open[place]
            reached = self._store(end.observation if end else observation, slot)
            reward = self.rewards[slot] = rewards[place]
            self.actions[slot] = actions[place]
            for age, earlier in enumerate(reversed(waiting), 1):
                self.rewards[earlier] += self.gamma**age * reward
            waiting.append(slot)
            while len(waiting) >= (1 if end else self.n_steps):
                discount = 0.0 if end and end.terminated else self.gamma ** len(waiting)
                self._complete(waiting.pop(0), reached, discount)
            self._now[place] = self._store(observation) if end else reached

    def batches(
        self, rng: np.random.Generator, count: int, size: int
    ) -> Iterator[tuple[Array, list[Array]]]:
        """Slots, with their actions, rewards, discounts, observations and later observations."""
        if self.priorities:
            draws: Iterator[Array] = (self.priorities.sample(rng, size) for _ in range(count))
        else:
            draws = iter(self._uniform(rng, count * size).reshape(count, size))
        for slots in draws:
            batch = [self.actions.take(slots, 0), self.rewards[slots], self.discounts[slots]]
            yield slots, batch + self.observations(slots) + self.observations(self.later[slots])

    def observations(self, slots: Array) -> list[Array]:
        if self.stack > 1:
            chain = [slots]
            while len(chain) < self.stack:
                chain.insert(0, self.earlier[chain[0]])
            slots = np.stack(chain, 1)
        return [x.take(slots, 0) for x in self.frames]

    def arrays(self) -> dict[str, Array]:
        used = min(self.written, self.capacity)
        arrays = {str(number): x[:used] for number, x in enumerate(self._columns)}
        if self.priorities:
            arrays["priorities"] = self.priorities.values()[:used]
            arrays["highest"] = np.array(self.priorities.highest)
        return arrays | {"written": np.array(self.written)}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        self.written = int(arrays["written"])
        used = min(self.written, self.capacity)
        for number, column in enumerate(self._columns):
            column[:used] = arrays[str(number)]
        links = np.stack([self.later[:used], self.earlier[:used], self.newer[:used]])
        if used < 0 or ((links < 0) | (links >= used)).any():
            raise FormatError("Its replay refers to frames that it does not hold.")
        self.transitions = int(self.ready.sum())
        if self.priorities:
            self.priorities.update(np.arange(used), arrays["priorities"])
            self.priorities.highest = float(arrays["highest"])

    def _uniform(self, rng: np.random.Generator, size: int) -> Array:
        used, found = min(self.written, self.capacity), np.empty(0, "int64")
        while len(found) < size:
            slots = (rng.random(size * used // self.transitions + 16) * used).astype("int64")
            found = np.concatenate([found, slots[self.ready[slots]]])
        return found[:size]

    def _store(self, observation: list[Array], before: int | None = None) -> int:
        """The slot of an observation, which shares what frames it can with the one before it."""
        if self.stack == 1:
            return self._push(observation)
        shared = self.stack - 1
        if before is None or not all(
            np.array_equal(old[0, 1:], new[:-1])
            for old, new in zip(self.observations(np.array([before])), observation)
        ):
            before, shared = None, 0
        for depth in range(shared, self.stack):
            slot = self._push([x[depth] for x in observation])
            self.newer[slot] = slot
            if before is not None:
                self.earlier[slot], self.newer[before] = before, slot
            before = slot
        return slot

    def _push(self, frame: list[Array]) -> int:
        slot = self.written % self.capacity
        if self.written >= self.capacity:
            user = slot
            for _ in range(self.stack):  # every transition whose stack holds the old frame
                if self.ready[user]:
                    self.ready[user] = False
                    self.transitions -= 1
                    if self.priorities:
                        self.priorities.remove(user)
                user = int(self.newer[user])
        for column, array in zip(self.frames, frame):
            column[slot] = array
        self.written += 1
        return slot

    def _complete(self, slot: int, later: int, discount: float) -> None:
        self.later[slot], self.discounts[slot], self.ready[slot] = later, discount, True
        self.transitions += 1
        if self.priorities:
            self.priorities.insert(slot)


def _allocated(capacity: int, columns: Sequence[tuple[tuple[int, ...], str]]) -> list[Array]:
    """The system hands out memory as it is first written, so too much would fail only hours in."""
    each = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in columns)
    memory = math.inf
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    needs = f"A replay of {capacity:,} steps needs {capacity * each / 2**30:,.1f} GiB"
    if capacity * each > memory:
        raise UsageError(
            f"{needs}, but this machine has {memory / 2**30:,.1f} GiB of memory. Lower replay_size "
            f"to well under {int(memory) // each:,}, or shrink the observations."
        )
    try:
        return [np.zeros((capacity, *shape), dtype) for shape, dtype in columns]
    except MemoryError:
        raise UsageError(
            f"{needs}, which is more memory than there is. Lower replay_size."
        ) from None
