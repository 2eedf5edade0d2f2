"""Which rows a run of release 0.1 held out. Its file does not say, so this weighs the evidence."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netkiln.data.batches import Table
from netkiln.data.feed import Batch
from netkiln.errors import DataError, UsageError
from netkiln.graph.sketches import LegacyRun
from netkiln.ir.graph import Array
from netkiln.optim.rules import Adam
from netkiln.training.programs import Programs
from netkiln.training.state import TrainState

MAX_SCORED_ROWS, MAX_PERMUTED_ROWS = 8192, 10_000_000
"""They bound the search to a second or two."""


class OldShare(NamedTuple):
    """Whether each row can be held out, and whether the run had no rows besides these."""

    unseen: Array
    is_whole: bool


class ShareFinder:
    """Looks for the split of an old run in the rows of one call of `fit`."""

    def __init__(self, run: LegacyRun, state: TrainState, fraction: float, size: int) -> None:
        self._run, self._state, self._fraction, self._size = run, state, fraction, size

    def find(self, table: Table | None, counts: Sequence[int]) -> OldShare:
        """`counts` are the rows of each worker. The scores are of use where one has them all."""
        if not table or len(counts) > 1:
            return self._by_epoch_length(counts)
        programs = Programs(self._state)
        if proven := self._by_noted_score(programs, table) or self._by_losses(programs, table):
            return proven
        found = self._by_epoch_length(counts)
        if found.is_whole and self._surprise_adam(programs, table, ~found.unseen):
            raise _unknown("some rows seem to have moved, as their gradients are unlike the run's")
        return found

    def _surprise_adam(self, programs: Programs, table: Table, trained: Array) -> bool:
        """Whether these rows have far larger gradients than Adam's mean of the last batches allows.

        They do if the model knows its own rows by heart, and others have come among them.
        """
        adam, slots, size = programs.binding.plugins[0], self._state.updater.state, self._size
        rows = np.random.default_rng(0).permutation(np.flatnonzero(trained))
        steps, is_warm = len(rows) // size, self._state.steps.cell.item() >= 30
        if not (isinstance(adam, Adam) and is_warm and steps >= 4):
            return False
        function, squares = programs.compiled(Programs.gradients), []
        for own in np.split(rows[: min(steps, 9) * size], min(steps, 9)):
            gradients = function.step_for(batch := table.take(own)).run(batch)
            squares.append(sum(np.square(x, dtype="float64").sum() for x in gradients.values()))
        means = [slots[key].numpy() for x in gradients if (key := f"{x}:0.mean") in slots]
        if sum(x.size for x in means) < len(rows) / 4:  # too few to learn them by heart
            return False
        weights = (1 - adam.beta1) * adam.beta1 ** np.arange(steps)
        least = steps * weights.var() * np.median(squares)  # the noise of an epoch cancels in part
        return bool(30 * sum(np.square(x, dtype="float64").sum() for x in means) < least)

    def _order(self, count: int) -> Array:
        seed = np.random.SeedSequence(self._run.seed, spawn_key=(0, 0))
        return np.random.default_rng(seed).permutation(count)

    def _share(self, held: Array, before: int, count: int) -> OldShare:
        """The run had `before` rows, so any further ones are new."""
        unseen = np.arange(count) >= before
        unseen[held[held < count]] = True
        return OldShare(unseen, before <= count)

    def _held(self, count: int) -> int:
        return round(self._fraction * count)

    def _fits(self, trained: int, size: int) -> bool:
        """Whether an epoch of the run can have had so many rows."""
        run = self._run
        return trained == run.rows if run.rows else math.ceil(trained / size) == run.steps_per_epoch

    def _counts(self, count: int) -> Iterator[int]:
        """How many rows the run may have had, likely ones first."""
        trained = self._run.rows or (self._run.steps_per_epoch - 0.5) * self._size
        centre = round(trained / (1 - self._fraction))
        reach = min(MAX_PERMUTED_ROWS // (4 * max(count, centre)), 512)
        near = [x + side * gap for gap in range(reach) for x in (count, centre) for side in (-1, 1)]
        return (x for x in dict.fromkeys([count, *near]) if 0 < self._held(x) < x)

    def _by_noted_score(self, programs: Programs, table: Table) -> OldShare | None:
        """The weights of the best epoch give its validation score again, on the same rows alone."""
        if not self._run.scores:
            return None
        counts = (x for x in self._counts(table.count) if x <= table.count)
        likely = [
            x for x in counts if x == table.count or self._fits(x - self._held(x), self._size)
        ]
        for before in likely[:64]:
            held = self._order(before)[: self._held(before)]
            rows = table.part(np.isin(np.arange(table.count), held), programs.feed.scoring_size)
            scores = programs.evaluate(rows.batches())
            for name, noted in self._run.scores:
                is_precise = name.endswith("loss") and noted > 0  # accuracies meet by chance
                if is_precise and math.isclose(abs(scores.get(name, 0)), noted, rel_tol=3e-6):
                    return self._share(held, before, table.count)
        return None

    def _by_losses(self, programs: Programs, table: Table) -> OldShare | None:
        """A model that knows its rows by heart does worse on the start of the right permutation."""
        count = table.count
        places = np.unique(np.linspace(0, count - 1, min(count, MAX_SCORED_ROWS)).astype("int64"))
        losses = [_loss_of(programs, table.take(slice(i, i + 1))) for i in places]
        _, which, ties = np.unique(losses, return_inverse=True, return_counts=True)
        ranks = np.full(count, np.nan)
        ranks[places] = (ties.cumsum() - ties / 2)[which]
        found = [self._best_cut(ranks, x) for x in self._counts(count)] if len(ties) > 1 else []
        if not found:
            return None
        best, before, _ = max(found, key=lambda x: x[0])
        is_likely = self._fits(before - self._held(before), self._size)
        if best < (3.5 if before == count else 4.3 if is_likely else 5.5):
            return None  # of many counts, some stand out by chance
        # Close counts give much the same permutation. Only rows on which they agree are safe.
        shares = [self._share(held, x, count) for z, x, held in found if z > best - 1 / best]
        unseen = np.logical_and.reduce([x.unseen for x in shares])
        old = places[places < before]
        if not _is_even(ranks[old], unseen[old]):
            raise _unknown("some of its rows seem to have moved")
        return OldShare(unseen, all(x.is_whole for x in shares))

    def _best_cut(self, ranks: Array, before: int) -> tuple[float, int, Array]:
        """The z score of a rank-sum test for the rows held out of so many, the count, and those."""
        order = self._order(before)
        at = np.flatnonzero(order < len(ranks))
        at = at[~np.isnan(ranks[order[at]])]
        own, held = ranks[order[at]], self._held(before)
        if len(own) < 8 or not own.std():
            return 0.0, before, order[:held]
        sizes = np.arange(1, len(own))
        spread = own.std() * np.sqrt(sizes * (len(own) - sizes) / (len(own) - 1))
        scores = (own - own.mean()).cumsum()[:-1] / spread
        asked = float(scores[np.clip(np.searchsorted(at, held) - 1, 0, len(scores) - 1)])
        best = float(scores.max())
        if best > 5.5 and best**2 - max(asked, 0) ** 2 > 12:  # it had a share of another size
            safe = np.argmax((scores > 0) & (scores**2 >= best**2 - 4))
            return best, before, order[: at[safe] + 1]
        if 0 < before - self._run.rows < held:
            held = before - self._run.rows
        return asked, before, order[:held]

    def _by_epoch_length(self, counts: Sequence[int]) -> OldShare:
        """Without proof, only a resumed run is taken at its word, and rows far beyond its own."""
        run, size, count = self._run, self._size, sum(counts)
        kept = count - sum(map(self._held, counts))
        is_resumed = self._state.seed == run.seed and self._state.steps.cell.item() > 0
        shares = [self._share(self._order(x)[: self._held(x)], x, x).unseen for x in counts]
        unseen = np.concatenate(shares)  # right for the run's own rows, and harmless for new ones
        if is_resumed and self._fits(kept, size):
            return OldShare(unseen, True)
        sizes = size, 16, 32, 64, 128, 256
        if any(self._fits(count, x) and not self._fits(kept, x) for x in sizes):
            raise _unknown("it seems to have trained on all of these")
        most = run.rows or run.steps_per_epoch * size
        unseen[: math.ceil(most / (1 - self._fraction))] = False  # others may be appended ones
        if unseen.sum() < self._held(count) / 8:
            raise _unknown("these may be its rows, with some added, dropped or moved")
        return OldShare(unseen, False)


def _loss_of(programs: Programs, row: Batch) -> float:
    try:
        return programs.evaluate([row])["loss"]
    except DataError:  # alone, a row may have nothing to score
        return 0.0


def _is_even(ranks: Array, held: Array) -> bool:
    """Whether held rows do worse all along. They do not beyond a row that was put in or dropped."""
    if held.all() or not held.any():
        return False
    own = ranks[held]
    if own.std() == 0 or len(own) < 8:
        return True
    sizes = np.arange(1, len(own))
    drift = (own - own.mean()).cumsum()[:-1] / np.sqrt(sizes * (len(own) - sizes) / len(own))
    return bool(np.abs(drift).max() < 4 * ranks.std())


def _unknown(cause: str) -> UsageError:
    return UsageError(
        "A validation share needs rows that the model was never trained on, but it comes from a "
        f"run of netkiln 0.1, which chose its share by the rows' places, and {cause}. Resume it "
        "with nk.Trainer.load and that run's rows, batch_size and validation, for one epoch or "
        "more: after that, rows may change. Or pass rows that you know to be new as "
        "validation=(x, y)."
    )
