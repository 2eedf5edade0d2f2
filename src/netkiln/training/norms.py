"""Recalibrating batch norms after an epoch, as their running averages are of older weights."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from netkiln import ops
from netkiln.data.batches import Table
from netkiln.data.feed import Batch
from netkiln.errors import DataError
from netkiln.ir.graph import Array, ordered
from netkiln.layers.normalization import MASS, UNSEEN
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable, Weight
from netkiln.training.programs import Programs, Tensors

BATCHES = 32
"""How many are measured. A moving average with the default momentum is worth 19."""


def without_lone_row(table: Table, epoch: int, done: int) -> Iterator[Batch]:
    """The batches of an epoch, of which the last two share their rows if it would have one."""
    batches, size, whole = table.batches(epoch, done), table.batch_size, table.length - 2
    if table.count % size != 1 or size < 3 or whole < 0:
        return batches
    order = table.order(epoch)
    rows = (np.arange(table.count) if order is None else order)[whole * size :]
    halves = np.array_split(rows, 2)[max(done - whole, 0) :]
    return itertools.chain(itertools.islice(batches, max(whole - done, 0)), map(table.take, halves))


class NormStatistics(NamedTuple):
    mean: Variable
    variance: Variable
    mass: Variable

    @property
    def frozen(self) -> bool:
        return self.mean.frozen or self.variance.frozen


class Norms:
    """The batch norms of a model."""

    def __init__(self, programs: Programs) -> None:
        model = programs.state.model
        paths = [name.removesuffix(MASS) for name in model.variables if name.endswith(MASS)]
        names = "mean", "variance", MASS
        self.all = [
            NormStatistics(*(model.variables[path + name] for name in names)) for path in paths
        ]
        self._programs = programs

    @property
    def are_new(self) -> bool:
        """Whether any has yet to see a batch."""
        return any(0 < x.mass.cell.item() < 2 * UNSEEN for x in self.all)

    def measure(self, batch: Batch, number: int = 0) -> dict[int, tuple[Array, Array, bool]]:
        """Each norm's statistics on a batch, and whether they follow weights."""
        return dict(self._programs.compiled(_statistics).step_for(batch).run(batch, number))

    def recalibrate(
        self, batches: Iterable[Batch], pooled: Callable[[Array], Array], is_ample: bool
    ) -> None:
        """Set those that a layer has yet to estimate, or has estimated behind weights."""
        own = {i: x for i, x in enumerate(self.all) if x.mass.cell.item() and not x.frozen}
        sums = {i: np.zeros((BATCHES, 3, *x.mean.cell.shape)) for i, x in own.items()}
        for number, batch in enumerate(itertools.islice(batches, BATCHES if own else 0)):
            with contextlib.suppress(DataError):  # one value has no statistics
                for i, (*pair, follows) in (self.measure(batch, number) if batch else {}).items():
                    if i in own and (follows or own[i].mass.cell.item() < 2 * UNSEEN):
                        sums[i][number] = len(batch[0]) * np.array([*pair, np.ones_like(pair[0])])
        for norm, parts in zip(own.values(), map(pooled, sums.values())):
            *totals, rows = parts[np.isfinite(parts).all((1, 2))].sum(0)
            if rows.all():
                new, old = np.array(totals) / rows, np.array([x.numpy() for x in norm[:2]])
                if not is_ample:  # the average knows more, as far as chance explains the gap
                    noise = new[1] / rows + 1e-30
                    new += (old - new) * noise / np.maximum((new[0] - old[0]) ** 2, noise)
                for variable, value in zip(norm, (*new, 1)):
                    variable.assign(value)


def _statistics(programs: Programs, batch: Tensors) -> dict[int, tuple[Tensor, Tensor, Tensor]]:
    """From their start, statistics become those of the batch. All writes are taken back."""
    model = programs.state.model
    before = {x: x.value for x in model.variables.values()}
    weights = {value.node for x, value in before.items() if isinstance(x, Weight)}
    live = {i: x for i, x in enumerate(Norms(programs).all) if not x.frozen}
    for norm in live.values():
        for variable, first in zip(norm, (0, 1, UNSEEN)):
            variable.set(first)
    model(*batch.inputs, training=True)
    follows = {i: not weights.isdisjoint(ordered([x.mean.node])) for i, x in live.items()}
    found = {i: (x.mean.value, x.variance.value, ops.constant(follows[i])) for i, x in live.items()}
    for variable, value in before.items():
        if variable.node is not value.node:
            variable.set(value)
    return found
