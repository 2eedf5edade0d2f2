"""The ways to choose the next tokens from logits: by draws, or by a search.

Each is a carry of the generating loop. Its `ids` (N, Place) have -1 where no token stands.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from netkiln import ops
from netkiln.data.axes import BATCH
from netkiln.tensor.core import Tensor

PLACE, BEAM = "Place", "Beam"


class Rules(NamedTuple):
    """The settings of a call. They are arguments of the program, so it serves all their values."""

    steps: Tensor
    is_end: Tensor
    """A bool for each token, along C."""
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    length_penalty: Tensor


class Choice(NamedTuple):
    """What the model is to run on next, by row."""

    tokens: Tensor
    """They are masked in the rows that have ended."""
    parents: Tensor | None = None
    """The row that each goes on from, if not itself."""


class Sequences(NamedTuple):
    """One sequence for each prompt, to which a token is added at a time."""

    ids: Tensor
    done: Tensor

    def extended(self, tokens: Tensor, place: Tensor, rules: Rules) -> tuple[Sequences, Choice]:
        ids = ops.put(self.ids, place, ops.where(self.done, -1, tokens), PLACE)
        done = self.done | ops.take(rules.is_end, tokens, "C") | (place + 1 >= rules.steps)
        return Sequences(ids, done), Choice(ops.mask(tokens, ~done))


def drawn(logits: Tensor, rules: Rules, is_cut: bool) -> Tensor:
    """A token at the temperature: if `is_cut`, of the top k, and of the top p of their mass."""
    logits = (logits - logits.max("C")) / rules.temperature.astype(logits.dtype)
    if is_cut:
        ranked = ops.sort(logits, descending=True)
        is_top = ops.arange("C", logits.size("C")) < rules.top_k
        shares = ops.softmax(ops.where(is_top, ranked, -math.inf))
        is_kept = (ops.cumsum(shares, "C") - shares < rules.top_p) & is_top
        least = ops.where(is_kept, ranked, math.inf).min("C")
        logits = ops.where(logits >= least, logits, -math.inf)
    return ops.categorical(logits)


class Beams(NamedTuple):
    """The best sequence that has ended, and the likeliest that go on, for each prompt.

    Those are the model's rows, with each prompt's side by side.
    """

    ids: Tensor
    done: Tensor
    score: Tensor
    """The log probability of `ids`, over length ** length_penalty."""
    open_ids: Tensor
    totals: Tensor
    """The log probabilities of `open_ids`, along `BEAM`."""

    @staticmethod
    def start(empty: Sequences, width: int, dtype: str) -> Beams:
        """All beams are alike at first, so only one counts."""
        score = ops.full_like(empty.done.astype(dtype), -math.inf)
        totals = ops.where(ops.arange(BEAM, width) == 0, 0, score)
        open_ids = empty.ids.expand(**{BEAM: width}).transpose(BATCH, BEAM, PLACE)
        return Beams(*empty, score, open_ids, totals)

    def extended(self, logits: Tensor, place: Tensor, rules: Rules) -> tuple[Beams, Choice]:
        width, count = self.totals.size(BEAM), logits.size("C")
        sizes = {BATCH: self.totals.extents[BATCH], BEAM: width}
        candidates = self.totals + ops.log_softmax(logits).split(BATCH, **sizes)
        ends = rules.is_end | (place + 1 >= rules.steps)
        ending = ops.where(ends, candidates, -math.inf).merge(C=[BEAM, "C"])
        totals, picks = _largest(ops.where(ends, -math.inf, candidates).merge(C=[BEAM, "C"]), width)

        def ids_of(picks: Tensor) -> Tensor:
            return ops.put(
                ops.take(self.open_ids, picks // count, BEAM), place, picks % count, PLACE
            )

        def scored(total: Tensor, length: Tensor) -> Tensor:
            return total / (length.astype("float64") ** rules.length_penalty).astype(total.dtype)

        # An end counts only where it is among the best candidates, or the shortest would win.
        total = ending.max("C")
        score = scored(total, place + 1)
        wins = (total >= totals.min(BEAM)) & (score > self.score)
        ids = ops.where(wins, ids_of(ending.argmax("C")), self.ids)
        score = ops.where(wins, score, self.score)
        done = score >= scored(totals.max(BEAM), rules.steps)  # totals only fall

        tokens = ops.mask(picks % count, ~done)
        parents = ops.arange(BATCH, sizes[BATCH]) * width + picks // count
        choice = Choice(*(x.merge(N=[BATCH, BEAM]) for x in (tokens, parents)))
        return Beams(ids, done, score, ids_of(picks), totals), choice


def _largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `ops.top_k`, along `BEAM`. For a few of many, one pass for each is faster than a sort."""

    def pick(index: Tensor, carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rest, values, places = carry
        place = rest.argmax("C")
        values, places = (
            ops.put(values, index, rest.max("C"), BEAM),
            ops.put(places, index, place, BEAM),
        )
        return ops.put(rest, place, -math.inf, "C"), values, places

    zeros = ops.constant(0).expand(**{BATCH: x.extents[BATCH], BEAM: count})
    _, values, places = ops.fori_loop(
        0, count, pick, (x, zeros.astype(x.dtype), zeros.astype("int64"))
    )
    return values, places
