"""The replay buffer: a ring of transitions, which compiled steps add to and draw from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.checkpoint.variables import prefixed, under
from netkiln.errors import FormatError, UsageError
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Array
from netkiln.jit.step import Step
from netkiln.rl.actors import arguments_for
from netkiln.rl.distributions import chosen
from netkiln.rl.frames import Frames, frame_axis
from netkiln.rl.priorities import Priorities
from netkiln.rl.transitions import (
    Observation,
    Records,
    Transition,
    fill,
    masked,
    read,
    write,
    zeros,
)
from netkiln.support import trees
from netkiln.support.arguments import real_number, whole_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable

ROWS_AT_A_TIME = 1024
LEAST_ERROR = 1e-6  # so that every transition can be drawn again


class Sample(NamedTuple):
    """Transitions that were drawn from a replay, along N.

    Args:
        observation, action, reward, discount, next_observation: As in a `Transition`, but over up
            to `n_steps` steps.
        weight: A factor on each one's loss, which makes up for its priority.
        rows: Where they lie in the replay.
    """

    observation: Observation
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_observation: Observation
    weight: Tensor
    rows: Tensor


class Replay:
    """The latest transitions, for use inside compiled steps. The first `add` fixes their form.

    Args:
        capacity, n_steps: How many it keeps, and over how many steps a drawn one goes. As in
            Watkins's Q(lambda), it ends before a discrete action that is known not to be the best.
        alpha, beta: Draw by |error| ** alpha, and weight by probability ** -beta. 0 is uniform.

    >>> replay = nk.rl.Replay(100)
    >>> @nk.compile(x="N C", reward="N")
    ... def add_and_draw(x, reward):
    ...     seen = nk.rl.Observation((x,))
    ...     replay.add(nk.rl.Transition(seen, x, reward, 0 * reward, seen))
    ...     return replay.sample(3).reward
    >>> add_and_draw(np.ones((2, 4)), np.array([5.0, 5.0])).tolist(), len(replay)
    ([5.0, 5.0, 5.0], 2)
    """

    def __init__(
        self, capacity: int, *, n_steps: int = 1, alpha: float = 0.0, beta: float = 0.5
    ) -> None:
        self._ring = Ring(whole_number("capacity", capacity), real_number("alpha", alpha, 0) > 0)
        self._n_steps, self._alpha = whole_number("n_steps", n_steps), alpha
        self._beta = real_number("beta", beta, 0)

    def __len__(self) -> int:
        return len(self._ring)

    def add(self, transition: Transition) -> None:
        """Keep a `transition` of each environment, or any batch of them whose `first` is None."""
        self._ring.add(transition)

    def sample(self, size: int) -> Sample:
        """A batch of this `size`, drawn with replacement."""
        ring = self._ring
        if ring.records is None:
            raise UsageError("The replay has no transitions yet. Add some before you sample.")
        ops.check(ring.written > 0, "The replay is empty. Add some before you sample.", UsageError)
        if ring.priorities:
            rows, priorities = ring.priorities.sample(size)
            weight = (priorities.min() / priorities) ** self._beta
        else:
            count = ops.minimum(ring.written, ring.capacity)
            rows = (ops.uniform(N=size, dtype="float64") * count).astype("int64")
            weight = ops.constant(1.0).expand(N=size)

        def one_more(_: Tensor, so_far: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            last, reward, discount = so_far
            gap = ops.relu(read(ring.gaps, last))
            last = (last + gap) % ring.capacity
            step = ring.read(last)
            reward = ops.where(gap > 0, reward + discount * step.reward, reward)
            return last, reward, ops.where(gap > 0, discount * step.discount, discount)

        start = ring.read(rows)
        last, reward, discount = rows, start.reward, start.discount
        if self._n_steps > 1:
            last, reward, discount = ops.fori_loop(
                1, self._n_steps, one_more, (last, reward, discount)
            )
        reached = ring.read(last).next_observation
        return Sample(start.observation, start.action, reward, discount, reached, weight, rows)

    def prioritize(self, sample: Sample, error: Tensor) -> None:
        """Set the priority of each transition of a `sample` by its `error`, if `alpha` is not 0."""
        if self._ring.priorities:
            priorities = (abs(ops.stop_gradient(error)) + LEAST_ERROR) ** self._alpha
            self._ring.priorities.update(sample.rows, priorities)


def ring_of(replay: Replay) -> Ring:
    return replay._ring  # noqa: SLF001


class Ring:
    """The rows of a replay. The transition numbered n from the start lies in row n % capacity.

    A row's gap says how many rows on its episode continues, or is 0. It is negative if that is by
    a discrete action other than the best. Images are numbers of frames.
    """

    def __init__(self, capacity: int, prioritized: bool) -> None:
        self.capacity, self._prioritized = capacity, prioritized
        self.written = zeros("int64")
        self.records: Records | None = None
        self.latest: Variable | None = None
        """The number of each environment's last transition."""
        self.kept: Mapping[str, Array] = {}
        self._extend: Step | None = None

    def __len__(self) -> int:
        written = self.kept["written"] if self.kept else self.written.cell.item()
        return min(int(written), len(self.kept["gaps"]) if self.kept else self.capacity)

    def add(self, transition: Transition) -> None:
        """With `first`, a step goes on from its environment's last. Without, it stands alone."""
        first, valid, records = transition.first, transition.valid, self.allocate(transition)
        sign, transition = _sign_of_gap(transition), _stored(transition)
        count = transition.reward.count("N")
        message = f"A replay of {self.capacity} cannot take {{count}} transitions at once."
        ops.check(count <= self.capacity, message, UsageError, count=count)
        ranks = ops.positions(transition.reward, "N")
        numbers = self.written + (ranks if valid is None else ops.cumsum(valid, "N") - 1)
        rows, latest = numbers % self.capacity, numbers - 1
        if first is not None:
            if self.latest is None or self.latest.extents != first.extents:
                raise UsageError("A replay links the steps of the environments that it began with.")
            latest = self.latest.value
            goes_on = ~first & (latest >= self.written - self.capacity)
            write(self.gaps, ops.mask(latest % self.capacity, goes_on), sign * (numbers - latest))
            self.latest.set(masked(numbers, valid))
        if self.frames:
            transition = self._in_frames(transition, numbers, latest, valid)
        rows = masked(rows, valid)
        records.write(rows, transition)
        write(self.gaps, rows, 0)
        if self.priorities:
            self.priorities.update(rows, ops.full_like(rows, 0) + self.priorities.highest)
        self.written.set(self.written + (count if valid is None else valid.sum()))

    def extend(self, arrays: Transition) -> None:
        """Add transitions that NumPy holds, outside a step."""
        leaves = trees.leaves(arrays)
        if self._extend is None:

            def add(*leaves: Tensor) -> None:
                self.add(trees.like(arrays, leaves))

            self._extend = Step(add, arguments_for(self._axes, any_count=True))
        size = 1 if self.frames else min(ROWS_AT_A_TIME, self.capacity)
        for start in range(0, len(leaves[0]), size):  # images one by one, to share their frames
            self._extend(*(x[start : start + size] for x in leaves))

    def keep(self, arrays: Mapping[str, Array]) -> None:
        """Take saved arrays. They wait for the first `add`: to act, an agent needs no room."""
        if arrays and len({len(arrays[x]) for x in ("gaps", "action", "reward", "discount")}) > 1:
            raise FormatError("The columns of its replay differ in length.")
        self.kept = arrays

    def read(self, rows: Tensor) -> Transition:
        assert self.records
        found: Transition = self.records.read(rows)
        return _with_inputs(
            found,
            {
                place: [frames.images(x) for x in _inputs_at(found, place)]
                for place, frames in self.frames.items()
            },
        )

    def arrays(self) -> Mapping[str, Array]:
        """Views of the rows in use."""
        if self.records is None:
            return self.kept
        columns = {**self.records.variables, "gaps": self.gaps}
        if self.priorities:
            columns["priorities"] = self.priorities.levels[0]
        arrays = {name: x.cell.array[: len(self)] for name, x in columns.items()}
        for place, frames in self.frames.items():
            arrays |= prefixed(f"{place}.", frames.arrays())
        highest = {"highest": self.priorities.highest.numpy()} if self.priorities else {}
        latest = {} if self.latest is None else {"latest": self.latest.numpy()}
        return arrays | highest | latest | {"written": self.written.numpy()}

    def allocate(self, like: Transition) -> Records:
        """Make the rows for such transitions, if there are none yet."""
        if self.records:
            return self.records
        if like.first is not None:
            self.latest = Variable(np.full(like.first.size("N"), -self.capacity - 1), "N")
        like = _stored(like)
        self._axes = [" ".join(x.axes) for x in trees.leaves(like)]
        inputs = enumerate(like.observation.inputs)
        self.frames = {i: Frames(x, self.capacity) for i, x in inputs if frame_axis(x.axes[1:])}
        numbers = ops.full_like(like.reward, 0).astype("int32")
        stand_ins = {i: [numbers.expand(Frame=x.depth)] * 2 for i, x in self.frames.items()}
        records = Records(_with_inputs(like, stand_ins), self.capacity)
        self.gaps = zeros("int64", Row=self.capacity)
        self.priorities = Priorities(self.capacity) if self._prioritized else None
        if self.kept:
            self._restore(records, self.kept)
        self.records, self.kept = records, {}
        return records

    def _restore(self, records: Records, arrays: Mapping[str, Array]) -> None:
        """In a ring of another capacity, the latest rows that fit start again from row 0."""
        written, size = int(arrays["written"]), len(arrays["gaps"])
        order: Any = slice(None)
        if size != min(written, self.capacity):
            order = np.arange(written - min(size, self.capacity), written) % max(size, 1)
            written = len(order)
        for name, variable in {**records.variables, "gaps": self.gaps}.items():
            if name not in arrays and not name.endswith(".mask"):
                raise FormatError(f"The saved replay has no {name}.")
            everything = np.ones((size, *variable.cell.shape[1:]), bool)
            fill(variable, arrays.get(name, everything)[order], f"replay's {name}")
        for place, frames in self.frames.items():
            names = (f"{x}.inputs.{place}" for x in ("observation", "next_observation"))
            frames.restore(under(f"{place}.", arrays), np.stack([arrays[x][order] for x in names]))
        if self.priorities:
            self.priorities.restore(arrays.get("priorities", np.ones(size))[order])
            self.priorities.highest.cell.write(arrays.get("highest", np.ones(())))
        self.written.cell.write(np.array(written))
        if self.latest is not None:
            latest = arrays.get("latest", np.empty(0))
            goes_on = written == arrays["written"] and latest.shape == self.latest.cell.shape
            self.latest.cell.write(latest if goes_on else np.array(-self.capacity - 1))

    def _in_frames(
        self, transition: Transition, numbers: Tensor, latest: Tensor, valid: Tensor | None
    ) -> Transition:
        """The transition with numbers for its images. The frames of the rows it replaces go."""
        assert self.records
        before, replaced = (self.records.read(x % self.capacity) for x in (latest, numbers))
        is_replaced = numbers >= self.capacity
        stored = {}
        for place, frames in self.frames.items():
            image, next_image = _inputs_at(transition, place)
            own = frames.store(image, before.next_observation.inputs[place], valid)
            stored[place] = [own, frames.store(next_image, own, valid)]
            for old in _inputs_at(replaced, place):
                frames.release(old, is_replaced if valid is None else is_replaced & valid)
            frames.check_room(ops.minimum(self.written, self.capacity))
        return _with_inputs(transition, stored)


def _stored(transition: Transition) -> Transition:
    return transition._replace(first=None, valid=None, output=None)


def _sign_of_gap(transition: Transition) -> Tensor | int:
    output, action = transition.output, transition.action
    if output is None or action.dtype in FLOATS or action.size("C") > 1:
        return 1
    return ops.where(chosen(output, action) == output.max("C"), 1, -1)


def _inputs_at(transition: Transition, place: int) -> tuple[Tensor, Tensor]:
    return transition.observation.inputs[place], transition.next_observation.inputs[place]


def _with_inputs(transition: Transition, pairs: Mapping[int, list[Tensor]]) -> Transition:
    """The transition with other inputs, before and after the step, at some places."""

    def changed(observation: Observation, side: int) -> Observation:
        inputs = (pairs[i][side] if i in pairs else x for i, x in enumerate(observation.inputs))
        return observation._replace(inputs=tuple(inputs))

    return transition._replace(
        observation=changed(transition.observation, 0),
        next_observation=changed(transition.next_observation, 1),
    )
