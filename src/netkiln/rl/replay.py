"""The replay buffer: a ring of observations, and the transitions that start at them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from netkiln.checkpoint.variables import under
from netkiln.errors import FormatError, UsageError
from netkiln.ir.graph import Array
from netkiln.rl.actions import Actions
from netkiln.rl.environments import End, Environments
from netkiln.rl.frames import stores
from netkiln.rl.networks import Trunk
from netkiln.rl.priorities import Priorities

COLUMNS = "actions", "rewards", "discounts", "later", "ready"
COLUMN_BYTES = 17  # of a slot, without its action


class Replay:
    """A slot holds one observation. Once it is `ready`, it also holds a transition.

    That is the action, the discounted rewards of up to `n_steps`, the slot `later` that they led
    to, and the discount of that slot's value, which is 0 after termination.
    """

    def __init__(
        self, capacity: int, plan: Trunk, actions: Actions, gamma: float, n_steps: int
    ) -> None:
        self.capacity, self.gamma, self.n_steps = capacity, gamma, n_steps
        try:
            self.stores = stores(capacity, plan.fields, plan.axes, COLUMN_BYTES + 4 * actions.size)
            self.actions = np.zeros((capacity, actions.size), actions.dtype)
            self.rewards, self.discounts = np.zeros((2, capacity), "float32")
            self.later, self.ready = np.zeros(capacity, "int64"), np.zeros(capacity, bool)
        except MemoryError:
            raise UsageError(
                f"A replay of {capacity:,} steps needs more memory than there is. Lower "
                "replay_size, or shrink the observations."
            ) from None
        self.written = self.transitions = 0
        self.priorities: Priorities | None = None

    def begin(self, observations: Sequence[Array]) -> None:
        """Start an episode in each environment, and drop what unfinished ones still owed."""
        count = len(observations[0])
        if self.capacity < (least := 4 * count * (self.n_steps + 1)):
            raise UsageError(f"replay_size must be at least {least} here, but is {self.capacity}.")
        self._open: list[list[int]] = [[] for _ in range(count)]
        self._now = [self._store([x[place] for x in observations]) for place in range(count)]

    def add(
        self, environments: Environments, actions: Array, rewards: list[float], ends: list[End]
    ) -> None:
        """The step that the environments have just taken."""
        ended = {end.place: end for end in ends} if ends else {}
        for place, slot in enumerate(self._now):
            observation = [x[place] for x in environments.observations]
            if place in environments.idle:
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
            has_begun = end and place not in environments.resetting
            self._now[place] = self._store(observation) if has_begun else reached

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
        return [store.take(slots) for store in self.stores]

    def arrays(self) -> dict[str, Array]:
        used = min(self.written, self.capacity)
        arrays = {name: getattr(self, name)[:used] for name in COLUMNS}
        for number, store in enumerate(self.stores):
            arrays |= {f"{number}.{name}": x for name, x in store.arrays(used).items()}
        if self.priorities:
            arrays["priorities"] = self.priorities.values()[:used]
            arrays["highest"] = np.array(self.priorities.highest)
        return arrays | {"written": np.array(self.written)}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        self.written = int(arrays["written"])
        used = min(self.written, self.capacity)
        for name in COLUMNS:
            getattr(self, name)[:used] = arrays[name]
        if used < 0 or ((self.later[:used] < 0) | (self.later[:used] >= used)).any():
            raise FormatError("Its replay refers to observations that it does not hold.")
        for number, store in enumerate(self.stores):
            store.restore(under(f"{number}.", arrays), used)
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
        slot = self.written % self.capacity
        if self.ready[slot]:
            self.ready[slot] = False
            self.transitions -= 1
            if self.priorities:
                self.priorities.remove(slot)
        for store, array in zip(self.stores, observation):
            store.put(slot, array, before)
        self.written += 1
        return slot

    def _complete(self, slot: int, later: int, discount: float) -> None:
        self.later[slot], self.discounts[slot], self.ready[slot] = later, discount, True
        self.transitions += 1
        if self.priorities:
            self.priorities.insert(slot)
