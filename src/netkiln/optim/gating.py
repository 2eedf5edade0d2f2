"""Plugins that act across updates: accumulating them, skipping them, averaging their results."""

from __future__ import annotations

from dataclasses import dataclass

from netkiln import ops
from netkiln.optim import fields
from netkiln.optim.plugin import Plugin
from netkiln.optim.rows import AllRows
from netkiln.optim.statistics import bias_correction
from netkiln.optim.update import Term, Update, chain_of
from netkiln.tensor.core import Operand, Tensor

TERM = "term"
"""How the names of the slots start in which `Accumulate` holds the means of further outputs."""


@dataclass(frozen=True)
class Accumulate(Plugin):
    """Pass on the mean of every `count` deltas, each counting for the examples of its batch.

    In between, the rest of the chain stands still. `updater.flush()` passes on a group that is
    unfinished, as `fit` does at the end of each epoch.
    """

    count: int

    def __post_init__(self) -> None:
        fields.whole(self, "count")

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        chain = chain_of(update)
        rows, chain.rows = chain.rows, AllRows()  # it holds the rows of earlier batches too
        if chain.is_flush:  # only an earlier Accumulate can bring a delta
            arrives, chain.condition, chain.gate = chain.condition, None, None
        held, total = update.slot("held", axes="", dtype="int64"), update.slot("total")
        examples = update.slot("examples", axes="", dtype="float64")
        count, new = held + 1, chain.examples
        # A file of format 1 has not counted them.
        before = ops.where(examples == 0, held * ops.maximum(new, 1), examples)
        if chain.is_flush and arrives is not None:
            count, new, delta = held + arrives, new * arrives, ops.where(arrives, delta, 0)
            chain.terms = [Term(x, n * arrives) for x, n in chain.terms]
        due = count >= (1 if chain.is_flush else self.count)
        chain.examples = before + new
        share, correction = _share(new, before), None
        if chain.terms:
            share, correction = _by_term(update, new, before, count - held, count, due)
        rest = (1 - share) / ops.maximum(held, 1)  # `total` is the mean so far, times `held`
        mean = total * rest.astype(delta.dtype) + delta * share.astype(delta.dtype)
        mean = mean if correction is None else mean + correction
        total.set(ops.where(due, 0, mean * count.astype(delta.dtype)))
        held.set(ops.where(due, 0, count))
        examples.set(ops.where(due, 0, chain.examples))
        update.only_if(due)
        chain.rows = rows.chosen_by(mean)
        return mean

    def largest_delta(self, largest: float) -> float:
        return largest * self.count


def _by_term(
    update: Update, new: Tensor, before: Tensor, arrived: Tensor, count: Tensor, due: Tensor
) -> tuple[Tensor, Operand]:
    """A batch's share in the first output's mean, and what the other outputs' shares change.

    Once a batch has come without its terms, the rest of its group has one share for all.
    """
    chain, dtype, common = chain_of(update), update.weight.dtype, _share(new, before)
    terms, chain.terms = chain.terms, []
    held = update.slot(f"{TERM}_held", axes="", dtype="int64")
    with_terms = held + arrived * chain.has_terms
    chain.has_terms = are_whole = with_terms == count
    held.set(ops.where(due, 0, with_terms))
    counts = [
        update.slot(f"{TERM}{i}_examples", axes="", dtype="float64") for i in range(len(terms))
    ]
    first = _share(new - sum(x.examples for x in terms), before - sum(counts))
    first, changes = ops.where(are_whole, first, common), []
    for i, (term, seen) in enumerate(zip(terms, counts)):
        mean = update.slot(f"{TERM}{i}")
        share = ops.where(are_whole, _share(term.examples, seen), common)
        gap = term.delta - mean.value
        changes.append(gap * (share - first).astype(dtype))
        chain.terms.append(Term(mean.value + gap * share.astype(dtype), seen + term.examples))
        for slot, value in zip((mean, seen), chain.terms[-1]):
            slot.set(ops.where(due, 0, value))
    return first, sum(changes)


def _share(new: Tensor, before: Tensor) -> Tensor:
    return new / ops.where(before + new == 0, 1, before + new)


@dataclass(frozen=True)
class SkipNonFinite(Plugin):
    """Skip an update in which a delta, a weight or a slot would be NaN or infinite.

    Without it, such an update is an error. `updater.skipped` counts them.
    """

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        chain_of(update).bound.must_be_finite.append(delta)
        return delta

    def largest_delta(self, largest: float) -> float:
        return largest


AVERAGE_SLOT = "averaged_weight"


@dataclass(frozen=True)
class Average(Plugin):
    """Keep an unbiased running mean of each weight after its updates, for `updater.averaged()`.

    With a `decay` of None all updates count alike. It changes no delta, and may stand anywhere.
    """

    decay: float | None = 0.999

    def __post_init__(self) -> None:
        if self.decay is not None:
            fields.reals(self, "decay", below=1)

    def delta(self, delta: Tensor, update: Update) -> Tensor:
        if self.decay is None:
            share = 1 / update.step.astype(update.weight.dtype)
        else:
            share = (1 - self.decay) / bias_correction(update, self.decay)
        average = update.slot(AVERAGE_SLOT)
        update.afterwards(lambda weight: average.set(average + share * (weight - average)))
        return delta

    def largest_delta(self, largest: float) -> float:
        return largest
