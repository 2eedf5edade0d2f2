"""Stretches of experience under the current policy: their advantages, and batches of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from netkiln import ops
from netkiln.rl.transitions import Observation, mapped
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import gather


class Rollout(NamedTuple):
    """What an on-policy agent learns from. Along N each environment's steps follow each other.

    Args:
        observation, action, first, valid: As in a `Transition`.
        old_log_probability: That of the action, under the policy that took it.
        advantage, value_target: The generalised advantage, and that plus the old value.
        length: So many steps in a row are one sequence, through which memory is carried.
    """

    observation: Observation
    action: Tensor
    old_log_probability: Tensor
    advantage: Tensor
    value_target: Tensor
    first: Tensor
    valid: Tensor | None
    length: int

    def for_batches(self, size: int, function: Callable[[Rollout], object]) -> None:
        """Shuffle the sequences, and call a function on each batch of at most about `size` steps.

        The batches are of one size, and the last is filled up with steps that are not `valid`.
        """
        sequences = self.action.size("N") // self.length
        count = min(math.ceil(self.action.size("N") / size), sequences)
        each = math.ceil(sequences / count)
        order = ops.permutation("Sequence", sequences)

        def one_batch(number: Tensor, _: None) -> None:
            places = number * each + ops.arange("N", each)
            rows = gather(order, places, "Sequence") * self.length + ops.arange("T", self.length)
            exists = (places < sequences).expand(T=self.length).merge(N="N T")
            function(self._at(rows.merge(N="N T"), exists if sequences % each else None))

        ops.fori_loop(0, math.ceil(sequences / each), one_batch)

    def _at(self, rows: Tensor, exists: Tensor | None) -> Rollout:
        steps = mapped(lambda x: gather(x.rename(N="Row"), rows, "Row"), self[:-1])
        batch = Rollout._make([*steps, self.length])
        if exists is None:
            return batch
        return batch._replace(valid=exists if batch.valid is None else exists & batch.valid)


def in_sequences(rollout: Rollout, longest: int) -> Rollout:
    """The rollout with its sequences cut into equal ones of at most so many steps."""
    steps = rollout.length
    parts = math.ceil(steps / longest)
    length = math.ceil(steps / parts)
    if length * parts > steps:
        time, envs = ops.arange("T", length * parts), rollout.action.size("N") // steps
        rows = ops.arange("N", envs) * steps + ops.minimum(time, steps - 1)
        exists = (time < steps).expand(N=envs)
        rollout = rollout._at(rows.merge(N="N T"), exists.merge(N="N T"))  # noqa: SLF001
    return rollout._replace(length=length)


def advantages(
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    next_value: Tensor,
    first: Tensor,
    gae_lambda: float = 0.95,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016) for steps along T.

    Args:
        reward, discount, first: As in a `Transition`.
        value, next_value: Those of its two observations.
        gae_lambda: 0 takes the error of one step, and 1 the whole return.

    >>> @nk.compile(reward="T", first="T")
    ... def returns(reward, first):
    ...     return nk.rl.advantages(reward, 0.5 + 0 * reward, 0 * reward, 0 * reward, first, 1)
    >>> returns(np.ones(3), np.array([True, False, True])).tolist()
    [1.5, 1.0, 1.0]
    """

    def back(later: Tensor, step: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        error, discount, first = step
        advantage = error + discount * gae_lambda * later
        return ops.where(first, 0, advantage), advantage

    errors = reward + discount * next_value - value
    estimates: Tensor = ops.scan(back, 0.0, (errors, discount, first), reverse=True)[1]
    return ops.stop_gradient(estimates)
