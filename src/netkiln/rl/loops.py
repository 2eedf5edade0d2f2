"""The loop of training: act, step, remember, and train when it is due.

A `Collector` has the first and the third as traced functions. Around an environment on tensors
they become one native loop. Around Gymnasium's, each runs as a compiled call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from netkiln import ops
from netkiln.errors import UsageError
from netkiln.ir.graph import Array
from netkiln.jit.step import Compiled
from netkiln.ops.operands import explaining_tensors
from netkiln.rl.actors import Actor, arguments_for, for_acting
from netkiln.rl.batches import ENDED, REWARD, TERMINATED, VALID, EnvBatch, OnTensors
from netkiln.rl.clock import Clock
from netkiln.rl.noise import HeldNoise, Noise
from netkiln.rl.transitions import Observation, Transition, mapped, named, variable_like, zeros
from netkiln.support import trees
from netkiln.support.interrupts import holding_interrupts
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Variable

TICKS_AT_A_TIME, STEPS_AT_A_TIME = 256, 4096
"""The most that one call takes, so that `stop` is heard and a failure undoes little."""

Recorder = Callable[[int, float, int], None]
"""It gets the agent's steps at the end of an episode, its return and its length."""


class Learner(Protocol):
    """The hooks of an agent."""

    gamma: float
    persistence: int

    def explore(self, output: Tensor, noise: Noise, steps: Tensor) -> Tensor: ...

    def remember(self, transition: Transition) -> Tensor: ...

    def train(self) -> None: ...


def compiled(
    function: Callable[..., Any], axes: Iterable[str] = (), tracer: Any = None
) -> Compiled:
    """A `tracer` is that of `Compiled`, and tells functions apart by their names."""
    named_tracer = tracer and (lambda form, make: tracer((function.__name__, form), make))
    return Compiled(explaining_tensors()(function), arguments_for(axes), 0, tracer=named_tracer)


class Collector:
    """What some environments show now, and the way from there to a learner's transitions."""

    def __init__(self, learner: Learner, actor: Actor, clock: Clock, envs: EnvBatch) -> None:
        self.learner, self.actor, self.actions, self.clock = learner, actor, actor.actions, clock
        self.count, self.has_masks, self.may_idle = envs.count, envs.has_masks, envs.may_idle
        self.seen: Any = actor.variables(envs.count, envs.has_masks)
        self._first = zeros("bool", N=envs.count)
        self._action = zeros(self.actions.dtype, N=envs.count, C=self.actions.size)
        outputs = for_acting(actor.network.outputs).type.sizes["C"]
        self._output = zeros("float32", N=envs.count, C=outputs)
        self._next_memory = [variable_like(x, N=envs.count) for x in self.seen.memory]

    @property
    def variables(self) -> dict[str, Variable]:
        return dict(named((self.seen, self._first)))

    def transition_like(self) -> Transition:
        """Tensors of the types that `observe` hands on."""
        number, flag = zeros("float32", N=self.count), self._first
        valid, seen = flag if self.may_idle else None, self.seen
        return Transition(seen, self._action, number, number, seen, flag, valid, self._output)

    def begin(self, seen: Sequence[Array], memory: Sequence[Array]) -> None:
        for variable, array in zip(trees.leaves(self.seen), [*seen, *memory], strict=True):
            variable.cell.write(array)
        self._first.cell.write(np.array(True))

    def act(self) -> Tensor:
        """The next action. Until it is taken, it may be chosen again by newer weights."""
        output, memory = self.actor.policy_output(mapped(lambda x: x.value, self.seen))
        for variable, x in zip([self._output, *self._next_memory], [output, *memory]):
            variable.set(x)
        persistence, clock = self.learner.persistence, self.clock
        with clock.drawing("act"):
            noise = HeldNoise(clock, self.count, persistence) if persistence > 1 else Noise()
            return self._action.set(self.learner.explore(output, noise, clock.steps.value))

    def observe(
        self,
        reached: Sequence[Tensor],
        following: Sequence[Tensor],
        outcome: Mapping[int, Tensor],
    ) -> Tensor:
        """Hand the step to the learner, and give whether it wants to train."""
        memory, valid = [x.value for x in self._next_memory], outcome.get(VALID)
        transition = Transition(
            observation=mapped(lambda x: x.value, self.seen),
            action=self._action.value,
            reward=outcome[REWARD],
            discount=ops.where(outcome[TERMINATED], 0.0, float(self.learner.gamma)),
            next_observation=self._with_a_choice([*reached, *memory]),
            first=self._first.value,
            valid=valid,
            output=self._output.value,
        )
        first = self._first.set(outcome[ENDED] if valid is None else outcome[ENDED] | ~valid)
        seen = self._with_a_choice([*following, *(ops.where(first, 0, x) for x in memory)])
        for variable, x in zip(trees.leaves(self.seen), trees.leaves(seen)):
            variable.set(x)
        clock = self.clock
        clock.steps.set(clock.steps + (self.count if valid is None else valid.sum()))
        clock.ticks.set(clock.ticks + 1)
        is_due = self.learner.remember(transition)
        if not isinstance(is_due, Tensor | bool):
            raise UsageError(f"remember must give whether to train now, but gave {is_due!r}.")
        return is_due if isinstance(is_due, Tensor) else ops.constant(is_due)

    def train(self) -> None:
        with self.clock.drawing("train"):
            self.learner.train()

    def _with_a_choice(self, leaves: Sequence[Tensor]) -> Observation:
        """The mask at the end of an episode may allow nothing, but values must stay finite."""
        seen = self.actor.observation(leaves, self.has_masks)
        return seen if seen.mask is None else seen._replace(mask=seen.mask | ~seen.mask.any("C"))


class PythonLoop:
    """Only the environments' own `step` runs in Python."""

    def __init__(self, collector: Collector, tracer: Any) -> None:
        self.collector, axes = collector, collector.actor.axes(collector.has_masks, False)

        def observe(outcome: Tensor, *seen: Tensor) -> tuple[Tensor, Tensor]:
            kinds = [REWARD, TERMINATED, ENDED, *([VALID] if collector.may_idle else [])]
            rows = {i: ops.slice(outcome, "Kind", i, i + 1).squeeze("Kind") for i in kinds}
            flags = {i: x if i == REWARD else x > 0 for i, x in rows.items()}
            is_due = collector.observe(seen[: len(axes)], seen[len(axes) :], flags)
            return collector.act(), is_due

        def train() -> Tensor:
            collector.train()
            return collector.act()

        self._act, self._train = compiled(collector.act, (), tracer), compiled(train, (), tracer)
        self._observe = compiled(observe, ["Kind N", *axes, *axes], tracer)

    @property
    def variables(self) -> dict[str, Variable]:
        """None is worth saving, as Gymnasium's environments start over."""
        return {}

    def run(self, envs: EnvBatch, steps: int, record: Recorder) -> None:
        """Take about so many steps. With 0 it only compiles."""
        outcome = np.zeros((4, envs.count), "float32")
        observe = self._observe.look_up([outcome, *envs.seen, *envs.seen])[1].run
        train, clock = self._train.look_up(())[1].run, self.collector.clock.steps.cell
        step, actions, rows = envs.step, self.collector.actions, self._act.run(())
        with holding_interrupts() as hold:
            for _ in range(min(math.ceil(steps / envs.count), TICKS_AT_A_TIME)):
                reached, outcome, episodes = step(actions, rows)
                with hold:
                    rows, is_due = observe([outcome, *reached, *envs.seen])
                    for episode in episodes:
                        record(clock.item(), episode.score, episode.length)
                    if is_due:
                        (rows,) = train(())


class NativeLoop:
    """Many steps of an environment on tensors, with their updates, are one call."""

    def __init__(self, collector: Collector, envs: OnTensors, tracer: Any) -> None:
        self.collector, self._instances, count = collector, envs.instances, envs.count
        self._score, self._length = zeros("float64", N=count), zeros("int64", N=count)
        self._most = min(math.ceil(STEPS_AT_A_TIME / count), TICKS_AT_A_TIME)
        self._run = compiled(self._ticks, [""], tracer)

    @property
    def variables(self) -> dict[str, Variable]:
        own = {f"env.{name}": x for name, x in self._instances.variables.items()}
        return own | {"score": self._score, "length": self._length} | self.collector.variables

    def run(self, envs: EnvBatch, steps: int, record: Recorder) -> None:
        """Take about so many steps. With 0 it only compiles."""
        start, ticks = self.collector.clock.steps.cell.item(), math.ceil(steps / envs.count)
        arrays, code = self._run.look_up([np.array(min(ticks, self._most))])
        with holding_interrupts() as hold, hold:
            scores, lengths = code.run(arrays)
            ended = lengths.nonzero()
            columns = (x.tolist() for x in (ended[0], scores[ended], lengths[ended]))
            for tick, score, length in zip(*columns):
                record(start + (tick + 1) * envs.count, score, length)

    def _ticks(self, count: Tensor) -> Any:
        """For each tick and instance, the return and length of any episode that ended there."""
        tables = (ops.constant(0, dtype=x.dtype) for x in (self._score, self._length))
        empty = [x.expand(Tick=self._most, N=self.collector.count) for x in tables]
        return ops.fori_loop(0, count, self._tick, empty)

    def _tick(self, tick: Tensor, tables: list[Tensor]) -> list[Tensor]:
        collector = self.collector
        action = collector.actions.best.in_space(collector.act())
        with collector.clock.drawing("step"):
            step = self._instances.step(action)
        ended = step.terminated | step.truncated
        score, length = self._score + step.reward, self._length + 1
        self._score.set(ops.where(ended, 0, score))
        self._length.set(ops.where(ended, 0, length))
        outcome = {REWARD: step.reward, TERMINATED: step.terminated, ENDED: ended}
        is_due = collector.observe(
            self._leaves(step.reached), self._leaves(step.following), outcome
        )
        ops.cond(is_due, collector.train)
        found = score, ops.where(ended, length, 0)
        return [ops.put(table, tick, x, "Tick") for table, x in zip(tables, found)]

    def _leaves(self, seen: Any) -> list[Tensor]:
        if not self.collector.has_masks:
            return list(seen.inputs)
        allowed = ops.full_like(self.collector.seen.mask.value, True)
        return [*seen.inputs, allowed if seen.mask is None else seen.mask]


Loop = PythonLoop | NativeLoop
