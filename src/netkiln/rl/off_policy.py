"""What DQN and SAC share: acting into a replay buffer, and updating from it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from netkiln.checkpoint.variables import prefixed, under
from netkiln.errors import UsageError
from netkiln.ir.graph import Array
from netkiln.rl.agent import Agent
from netkiln.rl.replay import Replay
from netkiln.support.arguments import whole_number

STEPS_AT_A_TIME = 100


@dataclass(eq=False, repr=False, kw_only=True)
class Replaying(Agent):
    """The base of DQN and SAC. A subclass gives the actions to explore by, and the update.

    Args:
        replay_size, batch_size: The steps that the replay keeps, and that an update draws.
        warm_up, train_every, updates: After so many steps, and then every so many, so many updates.
        n_steps: How many rewards a return has before the target's estimate.
    """

    replay_size: int = 100_000
    batch_size: int = 64
    warm_up: int = 1000
    train_every: int = 1
    updates: int = 1
    n_steps: int = 1

    def _explore(self, observations: list[Array]) -> Array:
        raise NotImplementedError

    def _train(self, slots: Array, batch: list[Array]) -> None:
        raise NotImplementedError

    def _build(self) -> None:
        self._check(counts="replay_size batch_size train_every updates n_steps")
        whole_number("warm_up", self.warm_up, 0)
        if self._plan.is_recurrent:
            raise UsageError(
                f"{type(self).__name__} replays single steps, so its middleware cannot be "
                "recurrent. Use PPO, or stack frames with gymnasium.wrappers.FrameStackObservation."
            )
        self._updates = 0
        if self._task.is_open:  # a loaded agent acts on a machine that has no room for a replay
            self._replay = self._new_replay()
        self._batch_axes = ["N C", "N", "N", *self._plan.arguments, *self._plan.arguments]

    @functools.cached_property
    def _replay(self) -> Replay:
        return self._new_replay()

    def _new_replay(self) -> Replay:
        return Replay(self.replay_size, self._plan, self._actions, self.gamma, self.n_steps)

    def _advance(self, most: int) -> None:
        (environments,), replay = self._task.training(), self._replay
        if not environments.is_running:
            environments.reset(self._next_seed())
            replay.begin(environments.observations)
        end = self.steps + min(most, STEPS_AT_A_TIME)
        while self.steps < end:
            actions = self._explore(environments.observations)
            rewards, ends = environments.step(self._actions, actions)
            replay.add(environments, actions, rewards, ends)
            before = self.steps
            self.steps += environments.count - len(environments.idle)
            if ends:
                self._record(ends, self.steps)
            rounds = self.steps // self.train_every - before // self.train_every
            if rounds and self._is_warm():
                for slots, batch in replay.batches(
                    self._rng, rounds * self.updates, self.batch_size
                ):
                    self._train(slots, batch)
                    self._updates += 1

    def _progress(self) -> dict[str, Any]:
        return super()._progress() | {"updates": self._updates}

    def _replay_arrays(self) -> dict[str, Array]:
        return prefixed("replay.", self._replay.arrays())

    def _resume(self, values: Mapping[str, Any]) -> None:
        super()._resume(values)
        self._updates = whole_number("The number of updates", values["updates"], 0)
        if arrays := under("replay.", values):
            self._replay.restore(arrays)

    def _is_warm(self) -> bool:
        """An agent that was loaded without its replay gathers a new one first."""
        replay = self._replay
        return replay.transitions > 0 and min(self.steps, replay.written) >= self.warm_up
