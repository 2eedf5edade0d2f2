"""What DQN, SAC and TD3 share: acting into a replay, and updating from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from netkiln import ops
from netkiln.checkpoint.variables import under
from netkiln.errors import UsageError
from netkiln.ir.graph import Array
from netkiln.rl.agent import Agent
from netkiln.rl.batches import EnvBatch
from netkiln.rl.frames import SMALLER, frame_axis
from netkiln.rl.hindsight import RELABEL_STEPS, Hindsight
from netkiln.rl.loops import TICKS_AT_A_TIME, Loop, compiled
from netkiln.rl.recordings import Recording
from netkiln.rl.replay import Replay, Sample, ring_of
from netkiln.rl.run import Advance
from netkiln.rl.settings import Flag, Share, Whole
from netkiln.rl.transitions import Transition, zeros
from netkiln.support.arguments import Count, whole_number
from netkiln.support.limits import require_memory
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import tracing

ROW_BYTES = 16  # of a transition in a replay, without its observations and its action


@dataclass(eq=False, repr=False, kw_only=True)
class OffPolicy(Agent):
    """The base of DQN, SAC and TD3. A subclass defines `build`, `explore` and `update`.

    A float action must have finite bounds, and the best is the tanh of the network's output.
    `update_count` is a tensor of the updates so far. `is_offline` says if they are on recordings.

    Args:
        gamma: None is 0.99, or with `hindsight` 0.95, so that near goals stand out from far ones.
        replay_size, batch_size: The steps that the replay keeps, and that an update draws.
        warm_up, train_every, updates: After so many steps, and then every so many, so many updates.
        n_steps: How many rewards a return has before the target's estimate. None is usually 1.
        prioritized, alpha, beta: Draw by |error| ** alpha, and weight by probability ** -beta.
        hindsight, goals: Whether to replay each step for so many goals that its episode reached.
    """

    _squashes: ClassVar[bool] = True

    gamma: Share = None  # type: ignore[assignment]
    replay_size: Count = 100_000
    batch_size: Count = 64
    warm_up: Whole = 1000
    train_every: Count = 1
    updates: Count = 1
    n_steps: Count | None = None
    prioritized: Flag = False
    alpha: Share = 0.6
    beta: Share = 0.5
    hindsight: Flag = False
    goals: Count = 4

    def __post_init__(self) -> None:
        if self.gamma is None:
            self.gamma = 0.95 if self.hindsight else 0.99
        super().__post_init__()

    def update(self, batch: Sample) -> Tensor | None:
        """Learn from a `batch`. For a prioritized replay, give each transition's error."""
        raise UsageError(f"{type(self).__name__} must define update(self, batch).")

    def remember(self, transition: Transition) -> Tensor:
        self.replay.add(transition)
        steps, valid = self._clock.steps.value, transition.valid
        before = steps - (transition.reward.size("N") if valid is None else valid.sum())
        rounds = steps // self.train_every - before // self.train_every
        # An agent that was loaded without its replay gathers a new one first.
        is_warm = ops.minimum(steps, ring_of(self.replay).written) >= self.warm_up
        return self._owed.set(ops.where(is_warm, rounds * self.updates, 0)) > 0

    def train(self) -> None:
        ops.fori_loop(0, self._owed.value, lambda *_: self._update_from(self.replay))

    def _update_from(self, replay: Replay) -> None:
        batch = replay.sample(self.batch_size)
        errors = self.update(batch)
        if errors is not None:
            replay.prioritize(batch, errors)
        elif self.prioritized:
            raise UsageError("For a prioritized replay, update must give each transition's error.")
        self._update_count.set(self._update_count + 1)

    @property
    def update_count(self) -> Tensor:
        return self._update_count.value

    def _prepare(self) -> None:
        name, best = type(self).__name__, self._actions.best
        if self._plan.is_recurrent:
            raise UsageError(
                f"{name} replays single steps, so its middleware cannot be recurrent. Use PPO, or "
                "stack frames with gymnasium.wrappers.FrameStackObservation."
            )
        if not np.isfinite([best.low, best.high]).all():
            raise UsageError(f"{name} needs actions with finite bounds. For others, use PPO.")
        self._update_count, self._owed, self.is_offline = zeros("int64"), zeros("int64"), False
        self._clock.lag = self.train_every
        self._rows = self.replay_size * (1 + self.goals if self.hindsight else 1)
        self.n_steps = self.n_steps or self._usual_n_steps()
        self.replay = self._new_replay(self._rows, self.n_steps)
        self._hindsight = None
        if self.hindsight:
            self._hindsight = Hindsight(self._spaces.fields, self.goals, self.gamma, self._seed)
        self._recording: tuple[Any, Replay, Any] | None = None
        if self._task.is_open:  # a loaded agent acts on a machine that has no room for a replay
            self._require_room()

    def _usual_n_steps(self) -> int:
        return 1

    def _require_actions(self, discrete: bool) -> None:
        name, actions = type(self).__name__, self._actions
        if discrete and not (actions.is_discrete and actions.size == 1):
            raise UsageError(
                f"{name} needs a Discrete action space. Use SAC or PPO for a Box, and PPO for "
                "MultiDiscrete or MultiBinary."
            )
        if not discrete and actions.is_discrete:
            raise UsageError(f"{name} needs a Box of actions. Use DQN or PPO for discrete ones.")

    def _require_room(self) -> None:
        """The system hands out memory as it is first written, so too much would fail hours in."""
        each = ROW_BYTES + 8 * self._actions.size
        for field, axes in zip(self._plan.fields, self._plan.axes):
            size, axis = math.prod(field.shape) * np.dtype(field.dtype).itemsize, frame_axis(axes)
            each += size // field.shape[axes.index(axis)] if axis else 2 * size
        require_memory(self._rows * each, f"A replay of {self.replay_size:,} steps", SMALLER)

    def _new_replay(self, rows: int, n_steps: int) -> Replay:
        alpha = self.alpha if self.prioritized else 0
        return Replay(rows, n_steps=n_steps, alpha=alpha, beta=self.beta)

    def _new_loop(self, envs: EnvBatch) -> Loop:
        if self.replay_size < (least := envs.count * ((self.n_steps or 1) + 1)):
            raise UsageError(f"replay_size must be at least {least}, not {self.replay_size}.")
        self._require_room()
        loop = super()._new_loop(envs)
        with tracing():
            ring_of(self.replay).allocate(loop.collector.transition_like())
        if self._hindsight:
            self._hindsight.open(envs, ring_of(self.replay))
        return loop

    def _advance(self, most: int) -> None:
        before, self.is_offline = self.steps, False
        if not self._hindsight:
            super()._advance(most)
            return
        super()._advance(min(most, RELABEL_STEPS - before % RELABEL_STEPS))
        if self.steps // RELABEL_STEPS > before // RELABEL_STEPS:
            self._hindsight.relabel()

    def _offline(self, data: Mapping[str, Any]) -> Advance:
        recording = Recording(data, self._plan, self._actions, self.gamma, self._heeds())
        form, clock = (recording.size, recording.has_masks), self._clock
        if not self._recording or self._recording[0] != form:
            replay = self._new_replay(recording.size, 1)  # longer returns would be another policy's

            def update(*_: object) -> None:
                with clock.drawing("train"):
                    self._update_from(replay)
                clock.steps.set(clock.steps + 1)
                clock.ticks.set(clock.ticks + 1)

            self._recording = form, replay, compiled(lambda n: ops.fori_loop(0, n, update), [""])
        _, replay, updates = self._recording
        recording.fill(ring_of(replay), self._actor)
        self.is_offline, self._has_masks = True, recording.has_masks or self._has_masks
        return lambda most: updates.run([np.array(min(most, TICKS_AT_A_TIME))])

    def _replay_arrays(self) -> Mapping[str, Array]:
        waiting = self._hindsight.arrays() if self._hindsight else {}
        arrays = ring_of(self.replay).arrays()
        return {**arrays, **waiting} if arrays else {}

    def _progress(self) -> dict[str, Any]:
        return super()._progress() | {"updates": self._update_count.cell.item()}

    def _resume(self, values: Mapping[str, Any]) -> None:
        super()._resume(values)
        self._update_count.assign(whole_number("The number of updates", values["updates"], 0))
        ring_of(self.replay).keep(arrays := under("replay.", values))
        if self._hindsight:
            self._hindsight.restore(arrays)
