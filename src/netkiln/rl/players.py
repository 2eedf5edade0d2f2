"""Acting outside of training: for one observation, and for whole episodes."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.jit.step import Step, compiled_of
from netkiln.ops.operands import explaining_tensors
from netkiln.rl.actors import Actor, arguments_for
from netkiln.rl.batches import ENDED, VALID, EnvBatch, Episode
from netkiln.rl.masks import checked_masks, require_choice
from netkiln.rl.noise import Noise
from netkiln.rl.spaces import batch_of
from netkiln.tensor.core import Tensor

LATE = 2**62
"""A count of steps at which exploration has its final form."""


class Played(NamedTuple):
    """One step of some environments, and the memory with which they go on."""

    seen: list[Array]
    actions: Array
    reached: list[Array]
    outcome: Array
    episodes: list[Episode]
    memory: list[Array]


class Player:
    """Chooses the best actions for NumPy observations, or those that an agent explores by."""

    def __init__(
        self, actor: Actor, explore: Callable[[Tensor, Noise, Tensor], Tensor], seed: int
    ) -> None:
        self._actor, self._actions = actor, actor.actions
        self._memory: list[Array] = []

        def late(output: Tensor) -> Tensor:
            return explore(output, Noise(), ops.constant(LATE, dtype="int64"))

        self._best, self.exploring = self._step(self._actions.best.best, 0), self._step(late, seed)
        self._playing = self._step(late, seed)  # whole episodes leave the draws of `act` alone

    def act(self, observation: Any, explore: bool, mask: Any) -> Any:
        seen, is_batch = batch_of(self._actor.plan.fields, observation)
        count, actions = len(seen[0]), self._actions
        if mask is not None:
            if not actions.is_discrete:
                raise UsageError("A mask needs discrete actions, but this agent's are a Box.")
            masks = checked_masks(mask if is_batch else [mask], actions.choices, count)
            seen.append(require_choice(masks, actions.best.counts))
        memory = self._memory or self._actor.first_memory(count)
        if memory and len(memory[0]) != count:
            raise ShapeError(
                f"The agent remembers {len(memory[0])} episodes, but got {count} observations. "
                "Call agent.reset() first."
            )
        step = self.exploring if explore else self._best
        rows, *self._memory = step(*self._with_mask(seen), *memory)
        return actions.in_space(rows)[slice(None) if is_batch else 0]

    def forget(self, where: Any) -> None:
        self._memory = [] if where is None else self._memory
        for state in self._memory:
            if np.shape(where) != state.shape[:1]:
                raise ShapeError(
                    f"reset takes a flag for each of {len(state)} episodes: {where!r}."
                )
            state[np.asarray(where, bool)] = 0

    def play(self, envs: EnvBatch, seed: int, explore: bool) -> Iterator[Played]:
        """Without end, from environments that have just been reset."""
        step = self._playing if explore else self._best
        memory = self._actor.first_memory(envs.count)
        for number in itertools.count():
            seen, step.seed = envs.seen, seed % 2**64
            rows, *memory = compiled_of(step).run([*self._with_mask(seen), *memory], number)
            reached, outcome, episodes = envs.step(self._actions, rows)
            for state in memory:
                state[outcome[ENDED] >= outcome[VALID]] = 0
            yield Played(seen, self._actions.in_space(rows), reached, outcome, episodes, memory)

    def returns(
        self,
        envs: EnvBatch,
        seed: int,
        use_masks: bool | None,
        explore: bool,
        episodes: int,
        longest: float,
    ) -> Array:
        """Each environment has its quota, since the first episodes to end are the short ones.

        An episode of `longest` steps counts as it is, and its environment waits for all to restart.
        """
        found: list[list[float]] = [[] for _ in range(envs.count)]
        owed = [len(range(place, episodes, envs.count)) for place in range(envs.count)]
        cut = 0
        while playing := {place for place, count in enumerate(owed) if count}:
            envs.reset(seed, use_masks)
            for played in self.play(envs, seed, explore):
                too_long = envs.cut_at(longest)
                for episode in played.episodes + too_long:
                    if (place := episode.place) in playing:
                        found[place].append(episode.score)
                        owed[place] -= 1
                        cut += episode in too_long
                        if episode in too_long or not owed[place]:
                            playing.remove(place)
                if not playing:
                    break
            seed += envs.count
        if cut:
            warnings.warn(
                f"Of the {episodes} episodes, {cut} had not ended after {longest:,} steps, and "
                "count with their returns so far. Pass max_steps, or give the task a time limit.",
                RuntimeWarning,
                stacklevel=3,
            )
        return np.array([found[i % envs.count][i // envs.count] for i in range(episodes)])

    def catch_up(self, envs: EnvBatch, seed: int, longest: float) -> list[Array]:
        """Play as far into the episodes as training was before an evaluation. Gives the memory."""
        memory, has_ended = self._actor.first_memory(envs.count), np.zeros(envs.count, bool)
        steps, envs.lost_depth = int(min(envs.lost_depth, longest)), 0
        for played in itertools.islice(self.play(envs, seed, explore=True), steps):
            memory, has_ended = played.memory, has_ended | (played.outcome[ENDED] > 0)
            if has_ended.all():
                break
        return memory

    def _step(self, choose: Callable[[Tensor], Tensor], seed: int) -> Step:
        actor, has_masks = self._actor, self._actions.is_discrete

        def act(*leaves: Tensor) -> list[Tensor]:
            output, memory = actor.policy_output(actor.observation(leaves, has_masks))
            return [choose(output).transpose("N", "C"), *memory]

        arguments = arguments_for(actor.axes(has_masks), any_count=True)
        return Step(explaining_tensors()(act), arguments, seed)

    def _with_mask(self, seen: Sequence[Array]) -> Sequence[Array]:
        if not self._actions.is_discrete or len(seen) > len(self._actor.plan.fields):
            return seen
        return [*seen, np.ones((len(seen[0]), self._actions.choices), bool)]
