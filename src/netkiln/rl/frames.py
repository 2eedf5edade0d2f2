"""The observations of a replay, by slot. Images that have frames in common share their memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from netkiln.errors import FormatError
from netkiln.ir.graph import Array
from netkiln.rl.spaces import SpaceField
from netkiln.support.limits import require_memory

FIRST_SLOTS = 256  # enough to tell, before the first update, how many frames a step adds


class WholeArrays:
    """Each slot holds a whole array."""

    def __init__(self, capacity: int, field: SpaceField) -> None:
        self._rows = np.zeros((capacity, *field.shape), field.dtype)

    def put(self, slot: int, array: Array, before: int | None) -> None:
        self._rows[slot] = array

    def take(self, slots: Array) -> Array:
        return self._rows.take(slots, 0)

    def arrays(self, used: int) -> dict[str, Array]:
        return {"rows": self._rows[:used]}

    def restore(self, arrays: Mapping[str, Array], used: int) -> None:
        self._rows[:used] = arrays["rows"]


class Frames:
    """An image is cut into frames along its first or last axis, and a slot holds their numbers.

    A frame is known again by its bytes, so it does not matter who stacked it, or in what order.
    """

    def __init__(self, capacity: int, field: SpaceField, axis: int) -> None:
        self._axis, self._depth = axis, field.shape[axis]
        shape = field.shape[:-1] if axis else field.shape[1:]
        self.pool = np.zeros((min(capacity + 1, FIRST_SLOTS) * self._depth, *shape), field.dtype)
        self._numbers = np.zeros((capacity, self._depth), "int64")
        self._used = 0
        self._users: list[int] = []
        self._free: list[int] = []

    def put(self, slot: int, array: Array, before: int | None) -> None:
        """`before` is the slot of the episode's previous observation."""
        earlier = [] if before is None else self._numbers[before].tolist()
        known, numbers = {self.pool[x].tobytes(): x for x in earlier}, []
        for frame in np.moveaxis(array, self._axis, 0):
            if (key := frame.tobytes()) not in known:
                known[key] = self._add(frame)
            numbers.append(known[key])
            self._users[known[key]] += 1
        dropped = self._numbers[slot].tolist() if slot < self._used else []
        self._numbers[slot], self._used = numbers, max(self._used, slot + 1)
        for number in dropped:
            self._users[number] -= 1
            if not self._users[number]:
                self._free.append(number)

    def take(self, slots: Array) -> Array:
        numbers = self._numbers[slots]
        if self._axis:
            return np.stack([self.pool.take(column, 0) for column in numbers.T], -1)
        return self.pool.take(numbers, 0)

    def arrays(self, used: int) -> dict[str, Array]:
        return {"frames": self.pool[: len(self._users)], "numbers": self._numbers[:used]}

    def restore(self, arrays: Mapping[str, Array], used: int) -> None:
        frames, self._numbers[:used], self._used = arrays["frames"], arrays["numbers"], used
        numbers = self._numbers[:used].ravel()
        if ((numbers < 0) | (numbers >= len(frames))).any():
            raise FormatError("Its replay refers to frames that it does not hold.")
        if len(frames) > len(self.pool):
            self._grow(len(frames))
        self.pool[: len(frames)] = frames
        users = np.bincount(numbers, minlength=len(frames))
        self._users, self._free = users.tolist(), np.flatnonzero(users == 0).tolist()

    def _add(self, frame: Array) -> int:
        if not self._free:
            if len(self._users) == len(self.pool):
                self._grow(len(self.pool))
            self._users.append(0)
            self._free.append(len(self._users) - 1)
        number = self._free.pop()
        self.pool[number] = frame
        return number

    def _grow(self, count: int) -> None:
        """At once to what a full replay will need, if it goes on as the `count` frames so far."""
        capacity, frame = len(self._numbers), self.pool[0]
        each = count / max(self._used, 1)
        check_memory(capacity, math.ceil(each * frame.nbytes))
        size = max(min(int(1.2 * each * capacity), capacity * self._depth), count) + self._depth
        pool = np.zeros((size, *frame.shape), frame.dtype)
        pool[: len(self.pool)] = self.pool
        self.pool = pool


def stores(
    capacity: int, fields: Sequence[SpaceField], axes: Sequence[tuple[str, ...]], others: int
) -> list[WholeArrays | Frames]:
    """One for each field, if they can fit in memory beside `others` bytes for each slot."""
    cuts = [
        None if len(field.shape) < 3 else -1 if names[0] == "H" else 0
        for field, names in zip(fields, axes)
    ]
    least = (
        math.prod(x.shape) // (1 if cut is None else x.shape[cut]) * np.dtype(x.dtype).itemsize
        for x, cut in zip(fields, cuts)
    )
    check_memory(capacity, sum(least) + others)
    return [
        WholeArrays(capacity, field) if cut is None else Frames(capacity, field, cut)
        for field, cut in zip(fields, cuts)
    ]


def check_memory(capacity: int, each: int) -> None:
    """The system hands out memory as it is first written, so too much would fail only hours in."""
    way_out = "Lower replay_size to fit in memory, or shrink the observations."
    require_memory(capacity * each, f"A replay of {capacity:,} steps", way_out)
