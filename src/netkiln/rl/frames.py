"""The images of a replay. Those that have frames in common share their memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from netkiln import ops
from netkiln.errors import FormatError, UsageError
from netkiln.ir.graph import Array
from netkiln.rl.transitions import fill, masked, read, write, zeros
from netkiln.support import limits
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import gather

FIRST_ROWS = 256  # enough to tell, before the first update, how many frames a step adds
SMALLER = "Lower replay_size to fit in memory, or shrink the observations."


def frame_axis(axes: tuple[str, ...]) -> str | None:
    """The axis along which an image with these axes, besides N, would be a stack of frames."""
    return None if len(axes) < 3 else axes[-1] if axes[0] == "H" else axes[0]


class Frames:
    """A pool of frames, each with a count of its `users`. An image is a list of their numbers.

    A frame is known again by its values, so it does not matter who stacked it, or in what order.
    """

    def __init__(self, like: Tensor, capacity: int) -> None:
        self._axes, self._capacity = like.axes, capacity
        self._axis = frame_axis(like.axes[1:]) or ""
        self._pixels = {axis: like.size(axis) for axis in like.axes[1:] if axis != self._axis}
        self.depth = like.size(self._axis)
        # Only the frames in use take memory, so there is room for all that could ever be.
        each = math.prod(self._pixels.values()) * np.dtype(like.dtype).itemsize
        free = 0.9 * limits.free_memory()
        free -= free % 2 ** (int(math.log2(free)) - 3)  # so that the compiled code is found again
        self._room = min(4 * self.depth * capacity, max(int(free / each), 1))
        self._pool = zeros(like.dtype, Row=self._room, **self._pixels)
        self._users, self._spare = zeros("int32", Row=self._room), zeros("int32", Row=self._room)
        self._made, self._spares = zeros("int64"), zeros("int64")

    def store(self, image: Tensor, known: Tensor, valid: Tensor | None) -> Tensor:
        """The numbers of its frames along Frame. It reuses those of the `known` that it equals."""
        frames, known = image.rename(**{self._axis: "Frame"}), known.rename(Frame="Other")
        is_old = (frames == read(self._pool, known)).all(*self._pixels)
        is_old &= read(self._users, known) > 0
        twin = (frames == frames.rename(Frame="Other")).all(*self._pixels).argmax("Other")
        is_new = ~is_old.any("Other") & (twin == ops.arange("Frame", self.depth))
        is_new = is_new if valid is None else is_new & valid
        fresh = self._allocate(is_new.transpose("N", "Frame"))
        write(self._pool, ops.mask(fresh, is_new), frames)
        old = gather(known, is_old.argmax("Other"), "Other")
        new = gather(fresh.rename(Frame="Other"), twin, "Other")
        numbers = ops.where(is_old.any("Other"), old, new).transpose("N", "Frame")
        write(self._users, masked(numbers, valid), 1, "add")
        return numbers

    def release(self, numbers: Tensor, where: Tensor) -> None:
        """Give up the frames of the images that are overwritten."""
        counts = where.expand(Frame=self.depth).merge(Use="N Frame")
        numbers = numbers.merge(Use="N Frame")

        def release_one(i: Tensor, _: None) -> None:
            number, is_used = gather(numbers, i, "Use"), gather(counts, i, "Use")
            write(self._users, ops.mask(number, is_used), -1, "add")
            is_free = is_used & (read(self._users, number) == 0)
            write(self._spare, ops.mask(self._spares.value, is_free), number)
            self._spares.set(self._spares + is_free)

        ops.fori_loop(0, numbers.count("Use"), release_one)

    def images(self, numbers: Tensor) -> Tensor:
        return read(self._pool, numbers).rename(Frame=self._axis).transpose(*self._axes)

    def check_room(self, rows: Tensor) -> None:
        """Refuse early if a full replay will not fit, going by the frames of so many rows."""
        needed = self._made * self._capacity // ops.maximum(rows, 1)
        self._require((rows < FIRST_ROWS) | (needed <= self._room))

    def arrays(self) -> dict[str, Array]:
        return {"frames": self._pool.cell.array[: self._made.cell.item()]}

    def restore(self, arrays: Mapping[str, Array], numbers: Array) -> None:
        """`numbers` are all that the replay's rows hold."""
        frames = arrays["frames"]
        if ((numbers < 0) | (numbers >= len(frames))).any():
            raise FormatError("The saved replay refers to frames that it does not hold.")
        if len(frames) > self._room:
            raise UsageError(f"The frames of the saved replay need more memory. {SMALLER}")
        users = np.bincount(numbers.ravel(), minlength=len(frames))
        fill(self._pool, frames, "frames")
        fill(self._users, users, "frames")
        fill(self._spare, spare := np.flatnonzero(users == 0), "frames")
        self._made.cell.write(np.array(len(frames)))
        self._spares.cell.write(np.array(len(spare)))

    def _allocate(self, wanted: Tensor) -> Tensor:
        """Numbers of free frames where they are wanted: first those that were used before."""
        rank = ops.cumsum(wanted.merge(Use="N Frame"), "Use")
        rank = rank.split("Use", N=wanted.extents["N"], Frame=self.depth)
        left, count = self._spares - rank, wanted.sum()
        numbers = ops.where(left >= 0, read(self._spare, left), self._made - left - 1)
        self._require(self._made.set(self._made + ops.relu(count - self._spares)) <= self._room)
        self._spares.set(ops.relu(self._spares - count))
        return numbers.astype("int32")

    def _require(self, fits: Tensor) -> None:
        what = f"A replay of {self._capacity:,} steps takes more memory than is free"
        ops.check(fits, f"{what}, as too few of its frames repeat. {SMALLER}", UsageError)
